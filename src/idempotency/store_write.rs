//! What a store must be told even if it is down just now: a response to record, or a key to free.

use super::lock::Lock;
use super::zone::RecordZone;
use crate::nginx::exchange::Hold;
use crate::nginx::{self, Level};
use crate::store::Store;
use limit_id_limiter::records::Finish;
use limit_id_store::{CallError, Value};
use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::rc::Rc;

/// What a worker keeps for stores that are down.
const MAX_BACKLOG_BYTES: usize = 64 << 20;
const TRIES_A_TICK: usize = 1024;
/// A call that fails so often at a store that is up, perhaps for its size, gives way to a smaller
/// one.
const MAX_FAILURES: u8 = 3;

thread_local! {
    static BACKLOG: RefCell<VecDeque<StoreWrite>> = const { RefCell::new(VecDeque::new()) };
    static BACKLOG_BYTES: Cell<usize> = const { Cell::new(0) };
}

pub struct StoreWrite {
    lock: Lock,
    store: Rc<Store>,
    /// The sealed forms of the response, fullest first. Empty to free the key.
    forms: VecDeque<Vec<u8>>,
    failures: u8,
    /// The steady time after which it no longer matters.
    deadline: u64,
}

impl StoreWrite {
    pub fn finish(lock: Lock, store: Rc<Store>, forms: VecDeque<Vec<u8>>, hold: Hold) {
        if forms.is_empty() {
            return lock.zone.report_loss("it could not be encrypted");
        }
        let deadline = nginx::clock().steady + lock.zone.policy.ttl;
        Self {
            lock,
            store,
            forms,
            failures: 0,
            deadline,
        }
        .run(Some(hold));
    }

    pub fn free(lock: Lock, store: Rc<Store>, hold: Option<Hold>) {
        let deadline = nginx::clock().steady + lock.zone.policy.lock_timeout;
        Self {
            lock,
            store,
            forms: VecDeque::new(),
            failures: 0,
            deadline,
        }
        .run(hold);
    }

    fn run(self, hold: Option<Hold>) {
        let store = Rc::clone(&self.store);
        let records = self.lock.zone.stored();
        let attempt = &self.lock.attempt;
        let call = self.forms.front().map_or_else(
            || records.free(attempt),
            |form| records.finish(attempt, form),
        );
        let unsent = Rc::new(Cell::new(Some(self)));
        let sent = Rc::clone(&unsent);
        let on_reply = move |reply| {
            if let Some(write) = sent.take() {
                write.on_reply(reply, hold);
            }
        };
        if store.run(call, on_reply).is_err()
            && let Some(write) = unsent.take()
        {
            write.put_off();
        }
    }

    fn on_reply(mut self, reply: Result<Value, CallError>, hold: Option<Hold>) {
        let zone = Rc::clone(&self.lock.zone);
        let finish = match reply {
            Ok(_) if self.forms.is_empty() => return,
            reply => reply.and_then(|reply| zone.stored().finished(reply)),
        };
        match finish {
            Ok((Finish::NoRoom, _)) if self.forms.len() > 1 => {
                self.forms.pop_front();
                self.run(hold);
            }
            Ok((finish, usage)) => {
                zone.note_stored(usage);
                zone.check_finish(finish);
            }
            Err(failure) if !failure.may_have_run() => self.put_off(),
            Err(_) if self.failures + 1 < MAX_FAILURES => {
                self.failures += 1;
                self.put_off();
            }
            Err(_) if self.forms.len() > 1 => {
                self.forms.pop_front();
                self.failures = 0;
                self.put_off();
            }
            Err(failure) => self.give_up(&format!("its store failed: {failure}")),
        }
    }

    fn size(&self) -> usize {
        size_of::<Self>() + self.forms.iter().map(Vec::len).sum::<usize>()
    }

    fn put_off(self) {
        let bytes = BACKLOG_BYTES.get() + self.size();
        if bytes > MAX_BACKLOG_BYTES || nginx::clock().steady > self.deadline {
            return self.give_up("its store is down");
        }
        BACKLOG_BYTES.set(bytes);
        BACKLOG.with_borrow_mut(|backlog| backlog.push_back(self));
    }

    fn give_up(self, why: &str) {
        if !self.forms.is_empty() {
            self.lock.zone.report_loss(why);
        }
    }
}

pub fn try_again() {
    for _ in 0..BACKLOG.with_borrow(VecDeque::len).min(TRIES_A_TICK) {
        let Some(write) = BACKLOG.with_borrow_mut(VecDeque::pop_front) else {
            return;
        };
        BACKLOG_BYTES.set(BACKLOG_BYTES.get() - write.size());
        if write.store.is_down() {
            write.put_off()
        } else {
            write.run(None)
        }
    }
}

/// For a worker that exits: leaves its responses in the node's memory, from which another worker
/// moves them.
pub fn hand_over() {
    for write in BACKLOG.take() {
        if !write.forms.is_empty() {
            write.lock.finish_on_this_node(write.forms.clone());
            let zone = &write.lock.zone.name;
            let kept = "a response stays on this node until its store is back, \
                 unless the zone was resized";
            nginx::log(
                Level::Warn,
                format_args!("limit_id: zone \"{zone}\": {kept}"),
            );
        }
        // This may be the last worker.
        if !write.store.is_down() {
            write.run(None);
        }
    }
}

/// Moves some records from the node's memory to the zone's store.
pub fn move_to_store(zone: &Rc<RecordZone>) {
    let Some(store) = zone
        .store
        .as_ref()
        .filter(|store| !store.is_down() && zone.moving.get() == 0)
    else {
        return;
    };
    let finished = zone.memory.with(|memory| {
        memory
            .records
            .some_finished(nginx::clock().wall, nginx::process())
    });
    for (attempt, response) in finished.unwrap_or_default() {
        let owner = Rc::clone(zone);
        let sent = store.run(zone.stored().finish(&attempt, &response), move |reply| {
            owner.moving.update(|calls| calls - 1);
            // One that finds no room there goes on being replayed from here.
            if let Ok((finish @ (Finish::Recorded | Finish::Lost), _)) =
                reply.and_then(|it| owner.stored().finished(it))
            {
                owner.check_finish(finish);
                owner
                    .memory
                    .with(|memory| memory.records.forget(&attempt, nginx::process()));
            }
        });
        zone.moving
            .update(|calls| calls + usize::from(sent.is_ok()));
    }
}
