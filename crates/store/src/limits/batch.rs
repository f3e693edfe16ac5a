//! The requests of one turn of the event loop share a call: starting the script costs Redis about
//! as much as deciding one.

use super::decision::Deciding;
use super::{StoredClaim, StoredLimits, script};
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

    /// A time on the store's clock at which a call that is sent now has not yet timed out here.
    pub(super) fn deadline(&self, store: usize) -> u64 {
        let lead = self.clock_leads.borrow().get(&store).copied();
        lead.map_or(u64::MAX, |lead| {
            self.elapsed() + lead + self.link.timeout(store).as_millis() as u64
        })
    }

    fn send(self: &Rc<Self>, store: usize, batch: Batch) {
        let deadline = self.deadline(store);
        let call = batch.requests.call(deadline);
        let batch = Rc::new(batch);
        let limits = Rc::clone(self);
        let sent = Rc::clone(&batch);
        let on_reply = move |reply: Result<Value>| {
            let numbers = reply.and_then(|reply| Ok(from_redis_value::<Vec<u64>>(reply)?));
            if numbers == Err(CallError::TimedOut) {
                limits.undo_if_answered(&sent);
            }
            if let Ok([time, ..]) = numbers.as_deref() {
                let mut leads = limits.clock_leads.borrow_mut();
                let most = leads.entry(store).or_default();
                *most = time.saturating_sub(limits.elapsed()).max(*most);
            }
            limits.share_out(&sent, numbers);
        };
        if let Err(failure) = self.link.run_with_grace(store, call, on_reply) {
            self.share_out(&batch, Err(failure));
        }
    }

    /// The requests go on without the store now, so what it may yet charge them must be given back.
    fn undo_if_answered(self: &Rc<Self>, batch: &Rc<Batch>) {
        let mut claims: Vec<StoredClaim> = Vec::new();
        for part in &batch.parts {
            let all = part.deciding.claims.borrow();
            claims.extend(part.indices.iter().map(|&index| all[index].clone()));
        }
        let (limits, batch) = (Rc::clone(self), Rc::clone(batch));
        self.link.await_late_reply(move |reply| {
            let numbers = from_redis_value::<Vec<u64>>(reply).unwrap_or_default();
            let answers = batch.requests.read(&numbers).unwrap_or_default();
            for (mut claim, answer) in claims.into_iter().zip(answers) {
                claim.read_answer(answer);
                limits.take_back(&claim);
            }
        });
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
