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
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};
use tokio::sync::mpsc;

/// The bounds of a store's queue: calls without a reply, and the bytes of their arguments.
const MAX_CALLS: usize = 16_384;
const MAX_BYTES: usize = 64 << 20;
/// Longer than the kernel keeps trying on a connection whose other end has gone.
const GRACE: Duration = Duration::from_secs(30 * 60);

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
    Reply {
        number: u64,
        reply: Result<Value>,
    },
    /// The call has timed out. Its `Reply` still follows.
    Overdue {
        number: u64,
    },
    Health {
        store: usize,
        health: Health,
    },
}

#[derive(Clone, PartialEq, Eq)]
enum Health {
    /// Among shards, a script reaches only keys that share their hash tag.
    Up {
        is_sharded: bool,
    },
    /// Some of a cluster's shards answer.
    Partial(CallError),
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

type OnLateReply = Box<dyn FnOnce(Value)>;

#[derive(Default)]
struct StoreState {
    timeout: Duration,
    /// False until that is known.
    is_one_server: Cell<bool>,
    is_down: Cell<bool>,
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
    /// For calls that have timed out, and whose replies are still wanted.
    overdue: RefCell<HashMap<u64, OnLateReply>>,
    /// The call whose `on_reply` is being told that it is overdue.
    turning_overdue: Cell<Option<u64>>,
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
            overdue: RefCell::default(),
            turning_overdue: Cell::new(None),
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

    /// As [`Link::run`], but `on_reply` may call [`Link::await_late_reply`] after a timeout.
    pub(crate) fn run_with_grace(
        &self,
        store: usize,
        mut call: Call,
        on_reply: impl FnOnce(Result<Value>) + 'static,
    ) -> Result<()> {
        call.grace = GRACE;
        self.run(store, call, on_reply)
    }

    /// Has `on_late_reply` called if the call that has just timed out is answered after all.
    pub(crate) fn await_late_reply(&self, on_late_reply: impl FnOnce(Value) + 'static) {
        if let Some(number) = self.turning_overdue.take() {
            let overdue = &mut self.overdue.borrow_mut();
            overdue.insert(number, Box::new(on_late_reply));
        }
    }

    pub(crate) fn report_loss(&self, store: usize) {
        (self.observe)(store, Event::Lost);
    }

    pub(crate) fn store_count(&self) -> usize {
        self.queues.len()
    }

    pub fn is_down(&self, store: usize) -> bool {
        self.queues[store].is_down.get()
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
                Message::Overdue { number } => {
                    self.turning_overdue.set(Some(number));
                    self.deliver_reply(number, Err(CallError::TimedOut));
                    self.turning_overdue.set(None);
                }
                Message::Health { store, health } => {
                    let queue = &self.queues[store];
                    queue.is_down.set(matches!(health, Health::Down(_)));
                    queue
                        .is_one_server
                        .set(health == Health::Up { is_sharded: false });
                    match &health {
                        Health::Up { .. } => (self.observe)(store, Event::Up),
                        Health::Partial(why) | Health::Down(why) => {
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
            let overdue = self.overdue.borrow_mut().remove(&number);
            if let (Some(on_late_reply), Ok(reply)) = (overdue, reply) {
                on_late_reply(reply);
            }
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
        while !(self.pending.borrow().is_empty() && self.overdue.borrow().is_empty())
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
