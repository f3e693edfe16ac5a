//! What a replay has counted.

use limit_id_limiter::stats::Status;
use rustc_hash::FxHashMap;
use std::collections::BTreeMap;

const MOST_COLUMNS: usize = 75;

/// By [`Status`].
#[derive(Clone, Copy, Default)]
pub struct Counts([u64; Status::ALL.len()]);

impl Counts {
    pub fn add(&mut self, status: Status) {
        self.0[status as usize] += 1;
    }

    pub fn of(&self, status: Status) -> u64 {
        self.0[status as usize]
    }

    pub fn total(&self) -> u64 {
        self.0.iter().sum()
    }

    /// In a dry run too.
    pub fn refused(&self) -> u64 {
        self.of(Status::Rejected) + self.of(Status::RejectedDryRun)
    }

    pub fn delayed(&self) -> u64 {
        self.of(Status::Delayed) + self.of(Status::DelayedDryRun)
    }
}

pub struct Caller {
    pub label: Box<str>,
    pub counts: Counts,
    pub first_refused: u64,
}

#[derive(Default)]
pub struct ZoneTally {
    pub counts: Counts,
    pub callers: Vec<Caller>,
    pub by_id: FxHashMap<u64, usize>,
    pub chart: Chart,
    /// By their shares of `warn=`.
    pub warnings: BTreeMap<u64, u64>,
}

/// Refusals over time. Its columns widen as the log goes on.
#[derive(Default)]
pub struct Chart {
    pub columns: Vec<u64>,
    widenings: usize,
}

impl Chart {
    /// In milliseconds.
    pub fn width(&self) -> u64 {
        const SECONDS: [u64; 13] = [
            1,
            5,
            10,
            30,
            60,
            300,
            600,
            1800,
            3600,
            3 * 3600,
            6 * 3600,
            12 * 3600,
            24 * 3600,
        ];
        (1000 * SECONDS[self.widenings.min(SECONDS.len() - 1)])
            << self.widenings.saturating_sub(SECONDS.len() - 1)
    }

    /// `time` counts from the log's start.
    pub fn add(&mut self, time: u64, count: u64) {
        while time / self.width() >= MOST_COLUMNS as u64 {
            let narrow = self.width();
            self.widenings += 1;
            self.columns = self
                .columns
                .chunks((self.width() / narrow) as usize)
                .map(|some| some.iter().sum())
                .collect();
        }
        let column = (time / self.width()) as usize;
        self.columns.resize(self.columns.len().max(column + 1), 0);
        self.columns[column] += count;
    }
}
