//! What this process has learnt of tokens, by their keyed hash. Bad tokens are kept apart, so that
//! a flood of them pushes out no good one.

use super::{Rejection, TokenError};
use std::collections::HashMap;
use std::hash::{BuildHasherDefault, Hasher};
use std::ops::Range;

const MAX_GOOD: usize = 28_000;
const MAX_BAD: usize = 7_000;

pub struct Verified {
    /// In ms since 1970.
    pub valid: Range<u64>,
    pub claims: Box<[Option<Box<str>>]>,
}

#[derive(Default)]
pub struct Cache {
    good: HashMap<u64, Verified, BuildHasherDefault<AlreadyHashed>>,
    bad: HashMap<u64, Rejection, BuildHasherDefault<AlreadyHashed>>,
    /// When a token last failed to verify.
    pub latest_bad: u64,
}

impl Cache {
    #[inline]
    pub fn get(&self, id: u64) -> Option<&Verified> {
        self.good.get(&id)
    }

    pub fn knows(&self, id: u64) -> bool {
        self.good.contains_key(&id) || self.bad.contains_key(&id)
    }

    /// Verifies a token that [`Self::get`] lacks, unless it is known to be bad.
    #[cold]
    pub fn learn(
        &mut self,
        id: u64,
        now: u64,
        verify: impl FnOnce() -> Result<Verified, Rejection>,
    ) -> Result<&Verified, Rejection> {
        if let Some(&rejection) = self.bad.get(&id) {
            return Err(rejection);
        }
        let verified = match verify() {
            Ok(verified) if now < verified.valid.end => verified,
            outcome => {
                let rejection = outcome.err().unwrap_or((TokenError::Expired, 0));
                if self.bad.len() == MAX_BAD {
                    self.bad.clear();
                }
                self.bad.insert(id, rejection);
                self.latest_bad = now;
                return Err(rejection);
            }
        };
        if self.good.len() == MAX_GOOD {
            self.make_room(id, now);
        }
        Ok(self.good.entry(id).or_insert(verified))
    }

    /// Drops the expired tokens and every fourth of the others. The new id picks which.
    fn make_room(&mut self, id: u64, now: u64) {
        let mut turn = id;
        self.good.retain(|_, verified| {
            turn = turn.wrapping_add(1);
            now < verified.valid.end && !turn.is_multiple_of(4)
        });
    }
}

#[derive(Default)]
struct AlreadyHashed(u64);

impl Hasher for AlreadyHashed {
    fn write(&mut self, bytes: &[u8]) {
        self.0 = bytes.try_into().map_or(0, u64::from_ne_bytes);
    }

    fn finish(&self) -> u64 {
        self.0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn good() -> Result<Verified, Rejection> {
        Ok(Verified {
            valid: 0..10,
            claims: Box::default(),
        })
    }

    fn ids() -> impl Iterator<Item = u64> {
        (1..100_000_u64).map(|number| number.wrapping_mul(0x9E37_79B9_7F4A_7C15))
    }

    #[test]
    fn a_flood_of_bad_tokens_is_bounded_and_pushes_out_no_good_one() {
        let mut cache = Cache::default();
        assert!(cache.learn(0, 0, good).is_ok());
        for id in ids() {
            assert!(
                cache
                    .learn(id, 0, || Err((TokenError::Signature, 0)))
                    .is_err()
            );
            assert!(
                cache
                    .learn(id, 0, || unreachable!("verified twice"))
                    .is_err()
            );
        }
        assert!(cache.get(0).is_some());
        assert!(cache.bad.len() <= MAX_BAD);
    }

    #[test]
    fn good_tokens_are_bounded() {
        let mut cache = Cache::default();
        assert!(ids().all(|id| cache.learn(id, 0, good).is_ok()));
        assert!((MAX_GOOD / 2..=MAX_GOOD).contains(&cache.good.len()));
    }
}
