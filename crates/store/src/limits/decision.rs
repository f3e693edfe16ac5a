//! Deciding a request's stored claims: from memory, from leases, and with one call per server or
//! slot.

use super::StoredLimits;
use super::batch::Part;
use super::claim::{StoredClaim, StoredKey};
use super::script::Answer;
use crate::CallError;
use limit_id_limiter::{claim::Outcome, decide::Verdict};
use std::cell::{Cell, RefCell};
use std::rc::Rc;

/// A renewal that is under way knows nothing of a newcomer; the one after it does.
const MAX_WAITS_FOR_LEASE: u8 = 2;
/// The most calls that a decision waits for, one after the other.
pub const MAX_ROUND_TRIPS: u64 = MAX_WAITS_FOR_LEASE as u64 + 1;

#[derive(Default)]
pub(super) struct Deciding {
    pub claims: RefCell<Vec<StoredClaim>>,
    /// The verdict on the request's claims that were decided elsewhere.
    others: Verdict,
    waits_for_lease: Cell<u8>,
    calls: Cell<usize>,
    is_done: Cell<bool>,
    is_abandoned: Cell<bool>,
    wake: Cell<Option<Box<dyn FnOnce()>>>,
}

impl Deciding {
    fn verdict(&self) -> Verdict {
        let mut verdict = self.others;
        for claim in self.claims.borrow().iter() {
            if matches!(claim.outcome, Outcome::Exceeded | Outcome::Held) {
                verdict.note_refusal(claim.dry_run);
            }
        }
        verdict
    }

    pub fn fail(&self, key: StoredKey) {
        for claim in self.claims.borrow_mut().iter_mut() {
            claim.failed |= claim.key == key;
        }
    }
}

/// Claims that are being decided. If it is dropped with them, the provisional ones are given back.
pub struct Decision {
    limits: Rc<StoredLimits>,
    deciding: Rc<Deciding>,
}

impl Decision {
    /// The claims with their answers, in the order given, once all are in.
    pub fn take(&self) -> Option<Vec<StoredClaim>> {
        self.deciding
            .is_done
            .get()
            .then(|| self.deciding.claims.take())
    }

    /// The request goes on without the answers, so all their charges are to be given back.
    pub fn give_up(&self) {
        for claim in self.deciding.claims.borrow_mut().iter_mut() {
            claim.is_provisional = true;
        }
    }

    /// Has `wake` called when the last answer comes.
    pub fn when_done(&self, wake: impl FnOnce() + 'static) {
        self.deciding.wake.set(Some(Box::new(wake)));
    }
}

impl Drop for Decision {
    fn drop(&mut self) {
        self.deciding.is_abandoned.set(true);
        self.deciding.wake.take();
        if self.deciding.is_done.get() {
            self.limits.give_back_provisional(&self.deciding);
        }
    }
}

impl StoredLimits {
    /// Decides the claims all or nothing, but for those that fail. `others` is the verdict on the
    /// request's other claims. Each key may be claimed once.
    pub fn decide(self: &Rc<Self>, mut claims: Vec<StoredClaim>, others: Verdict) -> Decision {
        for claim in &mut claims {
            self.send_letters_about(claim.key);
            claim.may_lease &= self.zones[claim.key.zone].leases;
            if claim.may_lease {
                self.note_demand(claim);
            } else if claim.takes_slot() {
                claim.receipt = self.token();
            }
        }
        let deciding = Rc::new(Deciding {
            claims: RefCell::new(claims),
            others,
            ..Deciding::default()
        });
        self.advance(&deciding);
        Decision {
            limits: Rc::clone(self),
            deciding,
        }
    }

    pub(super) fn advance(self: &Rc<Self>, deciding: &Rc<Deciding>) {
        let mut lacks_lease = None;
        for claim in deciding
            .claims
            .borrow_mut()
            .iter_mut()
            .filter(|claim| claim.is_open())
        {
            if claim.may_lease
                && self.answer_from_lease(claim)
                && claim.is_open()
                && !self.is_down(claim.key)
            {
                lacks_lease = Some(claim.clone());
            } else if claim.is_open() && !claim.must_ask {
                self.answer_from_memory(claim);
            }
        }
        if deciding.verdict().refused {
            return self.finish(deciding);
        }
        match lacks_lease.filter(|_| deciding.waits_for_lease.get() < MAX_WAITS_FOR_LEASE) {
            Some(claim) => {
                deciding.waits_for_lease.update(|waits| waits + 1);
                self.wait_for_lease(&claim, deciding);
            }
            None => self.ask_stores(deciding),
        }
    }

    fn answer_from_memory(&self, claim: &mut StoredClaim) {
        if let Some((reading, banned_until)) = self.refusals.borrow().recall(claim, self.now()) {
            claim.reading = reading;
            claim.read_abuse(&[banned_until, 0]);
            if !claim.fits(reading) || banned_until > 0 {
                claim.outcome = Outcome::Exceeded;
            }
        }
    }

    fn ask_stores(self: &Rc<Self>, deciding: &Rc<Deciding>) {
        let refused_in_dry_run = deciding.verdict().refused_in_dry_run;
        let asked_at = self.now();
        let claims = deciding.claims.borrow();
        let mut parts = Vec::new();
        let mut open: Vec<usize> = (0..claims.len())
            .filter(|&index| claims[index].is_open())
            .collect();
        for &index in open.iter().filter(|&&index| claims[index].takes_slot()) {
            self.expect_slot(&claims[index]);
        }
        while let Some(&first) = open.first() {
            let key = claims[first].key;
            let indices = open
                .extract_if(.., |index| self.share_a_call(key, claims[*index].key))
                .collect();
            parts.push((
                self.zones[key.zone].store,
                Part {
                    deciding: Rc::clone(deciding),
                    indices,
                    asked_at,
                },
            ));
        }
        drop(claims);
        deciding.calls.set(parts.len());
        if parts.is_empty() {
            self.finish(deciding);
        }
        for (store, part) in parts {
            self.submit(store, part, refused_in_dry_run);
        }
    }

    /// Among shards, a script reaches only one identity's keys.
    fn share_a_call(&self, a: StoredKey, b: StoredKey) -> bool {
        let store = self.zones[a.zone].store;
        store == self.zones[b.zone].store && (a.id == b.id || !self.link.is_sharded(store))
    }

    pub(super) fn answered(
        self: &Rc<Self>,
        part: &Part,
        answers: Result<&[Answer<'_>], &CallError>,
    ) {
        let Part {
            deciding,
            indices,
            asked_at,
        } = part;
        let was_refused = answers
            .into_iter()
            .flatten()
            .any(|&(_, outcome, _)| outcome == Outcome::Exceeded);
        for (position, &index) in indices.iter().enumerate() {
            let claim = &mut deciding.claims.borrow_mut()[index];
            if let Ok(answers) = answers {
                claim.read_answer(answers[position]);
                self.refusals
                    .borrow_mut()
                    .note(claim, was_refused, *asked_at);
            } else {
                claim.failed = true;
            }
            match claim.outcome {
                _ if !claim.takes_slot() => {}
                Outcome::Charged => self.keep_slot(claim),
                _ if answers.is_err_and(CallError::may_have_run) => self.release_slot(claim),
                _ => self.forget_slot(claim),
            }
        }
        deciding.calls.update(|calls| calls - 1);
        if deciding.calls.get() == 0 {
            self.finish(deciding);
        }
    }

    /// Gives back what one lease or shard charged while another refused.
    fn finish(self: &Rc<Self>, deciding: &Deciding) {
        let verdict = deciding.verdict();
        for claim in deciding.claims.borrow_mut().iter_mut() {
            if claim.outcome == Outcome::Charged && !verdict.admits(claim.dry_run) {
                self.take_back(claim);
                claim.outcome = Outcome::Uncharged;
            }
        }
        deciding.is_done.set(true);
        if deciding.is_abandoned.get() {
            self.give_back_provisional(deciding);
        } else if let Some(wake) = deciding.wake.take() {
            wake();
        }
    }

    fn give_back_provisional(self: &Rc<Self>, deciding: &Deciding) {
        for claim in deciding.claims.take() {
            if claim.is_provisional {
                self.take_back(&claim);
            }
        }
    }
}
