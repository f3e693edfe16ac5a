//! How long requests have waited, and how that ended.

use crate::lock::Word;
use std::sync::atomic::Ordering::Relaxed;

/// The upper bounds of the histogram, in milliseconds. One more bucket takes the rest.
pub const BOUNDS: [u64; 13] = [
    5, 10, 25, 50, 100, 250, 500, 1000, 2500, 5000, 10_000, 30_000, 60_000,
];
const NAMES: [&str; 4] = ["served", "timed_out", "displaced", "left"];
const SUM: usize = NAMES.len();
const BUCKETS: usize = SUM + 1;
pub(super) const WORDS: usize = BUCKETS + BOUNDS.len() + 1;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    Served,
    TimedOut,
    /// The queue was full, as it came or later.
    Displaced,
    /// Its client left, or it was refused for another reason.
    Left,
}

/// Of a zone that some line has `queue=` for.
pub struct QueueReport {
    pub depth: u64,
    pub results: Vec<(&'static str, u64)>,
    /// The milliseconds of all waits that have ended.
    pub waited: u64,
    /// How many of them lie under each of [`BOUNDS`] and over the one before it, and then the rest.
    pub buckets: Vec<u64>,
}

impl QueueReport {
    /// The lowest of [`BOUNDS`] within which that share of the waits ended, if there is one.
    pub fn bound_of(&self, percent: u64) -> Option<u64> {
        let wanted = (self.buckets.iter().sum::<u64>() * percent).div_ceil(100);
        let mut within = 0;
        let last = self.buckets.iter().position(|count| {
            within += count;
            within >= wanted.max(1)
        });
        BOUNDS.get(last?).copied()
    }
}

#[derive(Clone, Copy)]
pub struct Waits<'m>(pub(super) &'m [Word; WORDS]);

impl Waits<'_> {
    pub fn note(self, ending: Ending, milliseconds: u64) {
        self.0[ending as usize].fetch_add(1, Relaxed);
        self.0[SUM].fetch_add(milliseconds, Relaxed);
        self.0[BUCKETS + BOUNDS.partition_point(|&bound| bound < milliseconds)]
            .fetch_add(1, Relaxed);
    }

    pub fn count(self, ending: Ending) -> u64 {
        self.0[ending as usize].load(Relaxed)
    }

    pub fn copy_from(self, other: Waits<'_>) {
        for (word, other) in self.0.iter().zip(other.0) {
            word.store(other.load(Relaxed), Relaxed);
        }
    }

    pub fn report(self, depth: u64) -> QueueReport {
        let counts = self.0.each_ref().map(|word| word.load(Relaxed));
        let results = NAMES.into_iter().zip(counts).collect();
        QueueReport {
            depth,
            results,
            waited: counts[SUM],
            buckets: counts[BUCKETS..].to_vec(),
        }
    }
}
