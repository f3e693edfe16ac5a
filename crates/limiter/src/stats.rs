//! A zone's request counts, shared by its workers.

mod most_refused;

pub use most_refused::{MostRefused, Refused};

use crate::lock::Word;
use std::sync::atomic::Ordering::Relaxed;

/// Workers count in different cache lines, so that counting does not slow them down.
const STRIPES: usize = 16;
const STRIPE_WORDS: usize = 8;

/// What a limit did with a request: the values of `$limit_id_status`, least severe first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Status {
    Passed,
    DelayedDryRun,
    RejectedDryRun,
    Delayed,
    Rejected,
}

impl Status {
    pub const ALL: [Self; 5] = [
        Self::Passed,
        Self::DelayedDryRun,
        Self::RejectedDryRun,
        Self::Delayed,
        Self::Rejected,
    ];

    pub fn name(self) -> &'static str {
        [
            "PASSED",
            "DELAYED_DRY_RUN",
            "REJECTED_DRY_RUN",
            "DELAYED",
            "REJECTED",
        ][self as usize]
    }
}

/// Why a request was rejected, if not for its limit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cause {
    NoRoom,
    NoStore,
    Blocked,
    /// It got a 4xx, as for a missing key or a body that cannot be read.
    BadRequest,
    /// It got a 5xx, because the limit could not be applied.
    Error,
}

impl Cause {
    pub const ALL: [Self; 5] = [
        Self::NoRoom,
        Self::NoStore,
        Self::Blocked,
        Self::BadRequest,
        Self::Error,
    ];

    pub fn name(self) -> &'static str {
        ["no_room", "no_store", "blocked", "bad_request", "error"][self as usize]
    }
}

/// Up to eight counters.
#[derive(Clone, Copy)]
pub struct Counters<'m>(&'m [[Word; STRIPE_WORDS]; STRIPES]);

impl<'m> Counters<'m> {
    /// Takes the counters' words from the front of `memory`, and returns the rest.
    pub fn split_from(memory: &'m [Word]) -> Option<(Self, &'m [Word])> {
        let (stripes, rest) = memory.split_at_checked(STRIPES * STRIPE_WORDS)?;
        Some((Self(stripes.as_chunks().0.first_chunk()?), rest))
    }

    #[inline]
    pub fn add(self, counter: usize, amount: u64, process_id: u32) {
        self.word(counter, process_id).fetch_add(amount, Relaxed);
    }

    /// The word that this process adds to.
    #[inline]
    pub fn word(self, counter: usize, process_id: u32) -> &'m Word {
        &self.0[process_id as usize % STRIPES][counter % STRIPE_WORDS]
    }

    pub fn total(self, counter: usize) -> u64 {
        self.0
            .iter()
            .map(|stripe| stripe[counter % STRIPE_WORDS].load(Relaxed))
            .sum()
    }

    pub fn copy_from(self, other: Counters<'_>) {
        (0..STRIPE_WORDS).for_each(|counter| self.add(counter, other.total(counter), 0));
    }
}
