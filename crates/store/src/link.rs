//! The bridge between an event loop that must never block and the thread that talks to the stores.
//!
//! Calls cross as owned data. Replies come back in an inbox, and a number pairs each with its
//! callback.

mod cluster;
mod connection;
mod dialer;
mod server;
mod thread;

use crate::{Call, CallError, Endpoint, Result, Value};
use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::ops::RangeInclusive;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};
use tokio::sync::mpsc;

/// The bounds of a store's queue: calls without a reply, and the bytes of their arguments.
const MAX_CALLS: usize = 16_384;
const MAX_BYTES: usize = 64 << 20;

/// What happened at a store, for logs and metrics.
#[derive(Clone, Copy, Debug)]
pub enum Event<'a> {
    Up,
    Down(&'a CallError),
    Answered,
    Failed(&'a CallError),
    /// A change for the store found no room to wait in.
    Lost,
}

enum Message {
    Reply { number: u64, reply: Result<Value> },
    Health { store: usize, health: Health },
}

#[derive(Clone, PartialEq, Eq)]
enum Health {
    /// Among shards, a script reaches only keys that share their hash tag.
    Up {
        is_sharded: bool,
    },
    /// Only the shards with these slots of a cluster answer.
    Partial(CallError, Vec<RangeInclusive<u16>>),
    Down(CallError),
}

struct Job {
    store: usize,
    number: u64,
    call: Call,
}

struct Inbox {
    messages: Mutex<Vec<Message>>,
    filled: Condvar,
    wake: Box<dyn Fn() + Send + Sync>,
}

impl Inbox {
    fn lock(&self) -> MutexGuard<'_, Vec<Message>> {
        self.messages.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn post(&self, messages: &mut Vec<Message>) {
        let mut inbox = self.lock();
        let was_empty = inbox.is_empty();
        inbox.append(messages);
        drop(inbox);
        if was_empty {
            self.filled.notify_one();
            (self.wake)();
        }
    }
}

struct PendingCall {
    store: usize,
    /// `None` for a poll, which counts toward nothing.
    bytes: Option<usize>,
    on_reply: Box<dyn FnOnce(Result<Value>)>,
}

#[derive(Default)]
struct StoreState {
    timeout: Duration,
    /// False until that is known.
    is_one_server: Cell<bool>,
    is_down: Cell<bool>,
    /// While a part of a cluster is down, the slots of the rest.
    slots_up: RefCell<Option<Vec<RangeInclusive<u16>>>>,
    calls: Cell<usize>,
    bytes: Cell<usize>,
}

type Observer = Box<dyn Fn(usize, Event<'_>)>;

/// The event loop's end. Stores are known by their index among the endpoints. Dropping it ends the
/// thread.
pub struct Link {
    jobs: mpsc::UnboundedSender<Job>,
    inbox: Arc<Inbox>,
    queues: Vec<StoreState>,
    pending: RefCell<HashMap<u64, PendingCall>>,
    last_number: Cell<u64>,
    observe: Observer,
}

impl Link {
    /// Starts the thread, which connects in the background. It calls `wake` when [`Link::deliver`]
    /// has work.
    pub fn start(
        endpoints: Vec<Endpoint>,
        wake: impl Fn() + Send + Sync + 'static,
        observe: impl Fn(usize, Event<'_>) + 'static,
    ) -> std::io::Result<Self> {
        let inbox = Arc::new(Inbox {
            messages: Mutex::default(),
            filled: Condvar::new(),
            wake: Box::new(wake),
        });
        let queues = endpoints
            .iter()
            .map(|endpoint| StoreState {
                timeout: endpoint.timeout,
                ..StoreState::default()
            })
            .collect();
        let jobs = thread::start(endpoints, Arc::clone(&inbox))?;
        let observe = Box::new(observe);
        Ok(Self {
            jobs,
            inbox,
            queues,
            pending: RefCell::default(),
            last_number: Cell::new(0),
            observe,
        })
    }

    /// Queues a call. Unless that fails, `on_reply` runs once in a later [`Link::deliver`], within
    /// the store's timeout. Calls to one server run in order, but for one that has to load its
    /// script.
    pub fn run(
        &self,
        store: usize,
        call: Call,
        on_reply: impl FnOnce(Result<Value>) + 'static,
    ) -> Result<()> {
        let queue = &self.queues[store];
        let number = self.last_number.get() + 1;
        let bytes = (!call.is_poll()).then(|| call.size());
        let queued = if queue.is_down.get() {
            Err(CallError::Down)
        } else if queue.calls.get() >= MAX_CALLS || queue.bytes.get() >= MAX_BYTES {
            Err(CallError::Busy)
        } else {
            self.jobs
                .send(Job {
                    store,
                    number,
                    call,
                })
                .map_err(|_| CallError::Down)
        };
        if let Err(failure) = queued {
            if bytes.is_some() {
                (self.observe)(store, Event::Failed(&failure));
            }
            return Err(failure);
        }
        self.last_number.set(number);
        if let Some(bytes) = bytes {
            queue.calls.update(|calls| calls + 1);
            queue.bytes.update(|queued| queued + bytes);
        }
        self.pending.borrow_mut().insert(
            number,
            PendingCall {
                store,
                bytes,
                on_reply: Box::new(on_reply),
            },
        );
        Ok(())
    }

    pub fn report_loss(&self, store: usize) {
        (self.observe)(store, Event::Lost);
    }

    pub(crate) fn store_count(&self) -> usize {
        self.queues.len()
    }

    pub fn is_down(&self, store: usize) -> bool {
        self.queues[store].is_down.get()
    }

    /// Whether the store is down, or the shard that has this id's keys.
    pub(crate) fn is_down_for(&self, store: usize, id: u64) -> bool {
        let lacks_slot = |up: &Vec<RangeInclusive<u16>>| {
            let slot = cluster::slot(crate::key(id, "", "").as_bytes());
            !up.iter().any(|slots| slots.contains(&slot))
        };
        let slots_up = self.queues[store].slots_up.borrow();
        self.is_down(store) || slots_up.as_ref().is_some_and(lacks_slot)
    }

    pub(crate) fn is_sharded(&self, store: usize) -> bool {
        !self.queues[store].is_one_server.get()
    }

    pub(crate) fn timeout(&self, store: usize) -> Duration {
        self.queues[store].timeout
    }

    /// Runs the callbacks of the replies that have come.
    pub fn deliver(&self) {
        let messages = std::mem::take(&mut *self.inbox.lock());
        for message in messages {
            match message {
                Message::Reply { number, reply } => self.deliver_reply(number, reply),
                Message::Health { store, health } => {
                    let queue = &self.queues[store];
                    queue.is_down.set(matches!(health, Health::Down(_)));
                    queue
                        .is_one_server
                        .set(health == Health::Up { is_sharded: false });
                    queue.slots_up.replace(match &health {
                        Health::Partial(_, slots) => Some(slots.clone()),
                        _ => None,
                    });
                    match &health {
                        Health::Up { .. } => (self.observe)(store, Event::Up),
                        Health::Partial(why, _) | Health::Down(why) => {
                            (self.observe)(store, Event::Down(why))
                        }
                    }
                }
            }
        }
    }

    fn deliver_reply(&self, number: u64, reply: Result<Value>) {
        let Some(PendingCall {
            store,
            bytes,
            on_reply,
        }) = self.pending.borrow_mut().remove(&number)
        else {
            return;
        };
        if let Some(bytes) = bytes {
            self.queues[store].calls.update(|calls| calls - 1);
            self.queues[store].bytes.update(|queued| queued - bytes);
            (self.observe)(
                store,
                reply
                    .as_ref()
                    .map_or_else(Event::Failed, |_| Event::Answered),
            );
        }
        on_reply(reply);
    }

    /// Blocks until every call is answered, those that callbacks add too. For a process that is
    /// exiting.
    pub fn drain(&self, patience: Duration) {
        let deadline = Instant::now() + patience;
        while !self.pending.borrow().is_empty()
            && let Some(left) = deadline.checked_duration_since(Instant::now())
        {
            drop(
                self.inbox
                    .filled
                    .wait_timeout_while(self.inbox.lock(), left, |messages| messages.is_empty()),
            );
            self.deliver();
        }
    }
}
