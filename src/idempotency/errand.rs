//! What a store must be told even if it is down just now: a response to record, or a key to free.

use super::claim::Claim;
use crate::nginx;
use crate::nginx::upstream::Hold;
use crate::store::Store;
use limit_id_engine::records::Finish;
use limit_id_store::{Failure, Value};
use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::rc::Rc;

/// What a worker keeps for stores that are down.
const MAX_BACKLOG_BYTES: usize = 64 << 20;
const TRIES_A_TICK: usize = 1024;
/// A call that fails so often at a store that is up, perhaps for its size, gives way to a smaller one.
const MAX_FAILURES: u8 = 3;

thread_local! {
    static BACKLOG: RefCell<VecDeque<Errand>> = const { RefCell::new(VecDeque::new()) };
    static BACKLOG_BYTES: Cell<usize> = const { Cell::new(0) };
}

pub struct Errand {
    claim: Claim,
    store: &'static Store,
    /// The sealed forms of the response, fullest first. None frees the key.
    forms: VecDeque<Vec<u8>>,
    failures: u8,
    /// The steady time after which it no longer matters.
    deadline: u64,
}

impl Errand {
    pub fn finish(claim: Claim, store: &'static Store, forms: VecDeque<Vec<u8>>, hold: Hold) {
        if forms.is_empty() {
            return claim.report_loss("it could not be encrypted");
        }
        Self { claim, store, forms, failures: 0, deadline: nginx::clock().steady + claim.zone.policy.ttl }
            .run(Some(hold));
    }

    pub fn free(claim: Claim, store: &'static Store, hold: Option<Hold>) {
        let deadline = nginx::clock().steady + claim.zone.policy.lock_timeout;
        Self { claim, store, forms: VecDeque::new(), failures: 0, deadline }.run(hold);
    }

    fn run(self, hold: Option<Hold>) {
        let (store, records, attempt) = (self.store, self.claim.zone.stored(), &self.claim.attempt);
        let call = self.forms.front().map_or_else(|| records.free(attempt), |form| records.finish(attempt, form));
        let unsent = Rc::new(Cell::new(Some(self)));
        let sent = Rc::clone(&unsent);
        let on_reply = move |reply| {
            if let Some(errand) = sent.take() {
                errand.on_reply(reply, hold);
            }
        };
        if store.run(call, on_reply).is_err() {
            unsent.take().into_iter().for_each(Self::put_off);
        }
    }

    fn on_reply(mut self, reply: Result<Value, Failure>, hold: Option<Hold>) {
        let zone = self.claim.zone;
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
                self.claim.check_finish(finish);
            }
            Err(failure) if !failure.may_have_run() => self.put_off(),
            Err(_) if self.failures + 1 < MAX_FAILURES => Self { failures: self.failures + 1, ..self }.put_off(),
            Err(_) if self.forms.len() > 1 => {
                self.forms.pop_front();
                Self { failures: 0, ..self }.put_off();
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
            self.claim.report_loss(why);
        }
    }
}

pub fn try_again() {
    for _ in 0..BACKLOG.with_borrow(VecDeque::len).min(TRIES_A_TICK) {
        let Some(errand) = BACKLOG.with_borrow_mut(VecDeque::pop_front) else { return };
        BACKLOG_BYTES.set(BACKLOG_BYTES.get() - errand.size());
        if errand.store.is_down() { errand.put_off() } else { errand.run(None) }
    }
}
