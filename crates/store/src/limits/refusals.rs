//! Remembers the readings of refused requests for a moment, so that a flood does not reach the
//! store.

use super::claim::{Shape, StoredClaim, StoredKey, StoredRule};
use limit_id_limiter::{
    claim::{Outcome, Reading},
    clock::SECOND,
};
use std::collections::HashMap;

const MAX_KEYS: usize = 20_000;
/// Until the store has refused a key so often it is asked every time: a few refusals are no flood.
const FLOOD: u32 = 3;
/// A slot may come free at any moment.
const MAX_TRUST_IN_SLOTS: u64 = 50;

struct KnownRefusal {
    terms: StoredRule,
    reading: Reading,
    banned_until: u64,
    read_at: u64,
    refusals: u32,
}

impl KnownRefusal {
    /// For how many milliseconds the reading stands in for the store. Doubles with each refusal.
    fn trust(&self) -> u64 {
        let longest = if self.terms.shape == Shape::Concurrency {
            MAX_TRUST_IN_SLOTS
        } else {
            SECOND
        };
        if self.refusals < FLOOD {
            0
        } else {
            2u64.saturating_pow(self.refusals).min(longest)
        }
    }
}

#[derive(Default)]
pub(super) struct Refusals(HashMap<StoredKey, KnownRefusal>);

impl Refusals {
    /// What the store would read for the claim, as far as that is known, and when its ban ends.
    /// Only the store can start a ban, or tell a new value.
    pub fn recall(&self, claim: &StoredClaim, now: u64) -> Option<(Reading, u64)> {
        let refusal = self
            .0
            .get(&claim.key)
            .filter(|refusal| refusal.terms == claim.terms)?;
        let age = now.saturating_sub(refusal.read_at);
        let reading = refusal
            .terms
            .aged(refusal.reading, age)
            .filter(|_| age < refusal.trust())?;
        (claim.abuse.is_none() || refusal.banned_until > reading.now)
            .then_some((reading, refusal.banned_until))
    }

    /// Takes note of the store's answer, which was asked for at `asked_at`. The claims beside a
    /// refused one are remembered too, for the headers of the next refusal.
    pub fn note(&mut self, claim: &StoredClaim, request_was_refused: bool, asked_at: u64) {
        let refusals = match self.0.get(&claim.key) {
            Some(refusal) => refusal.refusals,
            None if request_was_refused && self.0.len() < MAX_KEYS => 0,
            None => return,
        };
        // A slot that was just taken is soon given back.
        if claim.outcome == Outcome::Charged && claim.takes_slot() {
            return self.forget(claim.key);
        }
        let refusals = refusals.saturating_add(request_was_refused.into());
        self.0.insert(
            claim.key,
            KnownRefusal {
                terms: claim.terms,
                reading: claim.reading_after(),
                banned_until: claim.banned_until(),
                read_at: asked_at,
                refusals,
            },
        );
    }

    pub fn forget(&mut self, key: StoredKey) {
        self.0.remove(&key);
    }

    pub fn forget_all(&mut self) {
        self.0.clear();
    }

    /// Keeps a refusal a little past its use, so that a flood that goes on is still known as one.
    pub fn sweep(&mut self, now: u64) {
        self.0.retain(|_, refusal| {
            now.saturating_sub(refusal.read_at) < refusal.trust() + SECOND / 2
        });
    }
}
