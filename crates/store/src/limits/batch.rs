//! The requests of one turn of the event loop share a call: starting the script costs Redis about
//! as much as deciding one.
//!
//! The store keeps each reply until this worker has it. If it never comes, the requests go on without
//! the store, and letters have that give back what it has charged them.

use super::decision::Deciding;
use super::{StoredLimits, script};
use crate::{CallError, Result, Value, from_redis_value};
use std::rc::Rc;

/// A batch goes out once it has so many, so that the store works on it while the next one fills.
const FULL_AT_CLAIMS: usize = 8;

/// Those of a request's claims that one script can reach.
pub(super) struct Part {
    pub deciding: Rc<Deciding>,
    pub indices: Vec<usize>,
    pub asked_at: u64,
}

#[derive(Default)]
pub(super) struct Batch {
    requests: script::Requests,
    parts: Vec<Part>,
}

impl StoredLimits {
    /// [`Limits::answered`] follows, at once if the store is down.
    pub(super) fn submit(self: &Rc<Self>, store: usize, part: Part, refused_in_dry_run: bool) {
        let mut batch = self.batches.borrow_mut().remove(&store).unwrap_or_default();
        let claims = part.deciding.claims.borrow();
        batch.requests.push(
            part.indices.iter().map(|&index| &claims[index]),
            refused_in_dry_run,
            &self.zones,
        );
        drop(claims);
        batch.parts.push(part);
        // The next request's keys are on another shard.
        if batch.requests.claims() >= FULL_AT_CLAIMS
            || self.link.is_sharded(store)
            || self.link.is_down(store)
        {
            self.send(store, batch);
        } else {
            self.batches.borrow_mut().insert(store, batch);
            (self.flush_soon)();
        }
    }

    /// Sends the decisions that have gathered.
    pub fn flush(self: &Rc<Self>) {
        for (store, batch) in self.batches.take() {
            self.send(store, batch);
        }
    }

    /// Not the cached time, which may be older than a timeout.
    fn elapsed(&self) -> u64 {
        self.started.elapsed().as_millis() as u64
    }

    /// The store's time, or a little less. `None` until it has answered.
    fn known_time(&self, store: usize) -> Option<u64> {
        Some(self.elapsed() + self.clock_leads.borrow().get(&store)?)
    }

    /// The store's time, as well as this worker knows it.
    pub(super) fn time_in(&self, store: usize) -> u64 {
        let known = self.known_time(store);
        known.unwrap_or_else(|| (self.clock)().wall)
    }

    /// A time on the store's clock at which a call that is sent now has not yet timed out here.
    pub(super) fn deadline(&self, store: usize) -> u64 {
        let timeout = self.link.timeout(store).as_millis() as u64;
        self.known_time(store).map_or(u64::MAX, |now| now + timeout)
    }

    fn send(self: &Rc<Self>, store: usize, batch: Batch) {
        let record = batch
            .requests
            .record(self.token(), self.link.is_sharded(store));
        let call = batch.requests.call(self.deadline(store), record.as_deref());
        let batch = Rc::new(batch);
        let limits = Rc::clone(self);
        let sent = Rc::clone(&batch);
        let on_reply = move |reply: Result<Value>| {
            let numbers = reply.and_then(|reply| Ok(from_redis_value::<Vec<u64>>(reply)?));
            if let Ok([time, ..]) = numbers.as_deref() {
                let mut leads = limits.clock_leads.borrow_mut();
                let most = leads.entry(store).or_default();
                *most = time.saturating_sub(limits.elapsed()).max(*most);
            }
            match (record, &numbers) {
                (Some(record), Ok(numbers)) if sent.requests.has_charges(numbers) => {
                    limits.drop_mark(store, record)
                }
                (Some(record), Err(why)) if why.may_have_run() => limits.undo(&sent, &record),
                _ => {}
            }
            limits.share_out(&sent, numbers);
        };
        if let Err(failure) = self.link.run(store, call, on_reply) {
            self.share_out(&batch, Err(failure));
        }
    }

    fn undo(&self, batch: &Batch, record: &str) {
        let parts = batch.parts.iter();
        let all = parts.flat_map(|part| part.indices.iter().map(move |&index| (part, index)));
        for (place, (part, index)) in all.enumerate() {
            let claim = &part.deciding.claims.borrow()[index];
            if claim.adds_to_count() {
                let call = batch.requests.undo(place, claim, record, &self.zones);
                self.tell_later(claim.key, &call);
            }
        }
    }

    fn share_out(self: &Rc<Self>, batch: &Batch, reply: Result<Vec<u64>>) {
        let answers = reply
            .as_ref()
            .map_err(CallError::clone)
            .and_then(|numbers| batch.requests.read(numbers));
        let mut first = 0;
        for part in &batch.parts {
            self.answered(
                part,
                answers
                    .as_ref()
                    .map(|answers| &answers[first..][..part.indices.len()]),
            );
            first += part.indices.len();
        }
    }
}
