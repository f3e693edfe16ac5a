//! What a limit allows: the arithmetic, apart from where the counts are kept.

mod anchor;
mod calendar;
mod quota;
mod rate;
mod unit;

pub use anchor::{Anchor, SHORTEST_MONTH, parse_day};
pub use calendar::{Calendar, Period};
pub use quota::{Quota, Window};
pub use rate::{Bucket, Pace, Rate};
pub use unit::Unit;

use crate::units::whole_number;

/// The largest quota, and the largest cost.
pub const MAX_COUNT: u64 = 1_000_000_000_000;
/// The largest `burst`, `delay` and `concurrent`.
pub const MAX_AT_ONCE: u64 = 1_000_000_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Rate,
    Quota,
    Concurrency,
}

impl Kind {
    pub fn name(self) -> &'static str {
        match self {
            Self::Rate => "rate",
            Self::Quota => "quota",
            Self::Concurrency => "concurrency",
        }
    }

    /// Goes into the names of memory and of a store's keys. Counts under another name start again.
    pub fn name_in(self, unit: Unit) -> &'static str {
        match (self, unit) {
            (Self::Rate, Unit::Usd) => "rate-usd",
            (Self::Quota, Unit::Usd) => "quota-usd",
            _ => self.name(),
        }
    }
}

#[derive(Clone, Copy, Debug)]
#[repr(u8)]
pub enum Rule<'c> {
    Rate(Bucket),
    Quota(Quota<'c>),
    Concurrency(u64),
}

impl Rule<'_> {
    pub fn kind(&self) -> Kind {
        match self {
            Self::Rate(_) => Kind::Rate,
            Self::Quota(_) => Kind::Quota,
            Self::Concurrency(_) => Kind::Concurrency,
        }
    }

    /// How much a key may have spent at one time, in units.
    #[inline]
    pub fn capacity(&self) -> u64 {
        match self {
            Self::Rate(bucket) => bucket.capacity,
            Self::Quota(quota) => quota.limit,
            Self::Concurrency(limit) => *limit,
        }
    }

    /// How many units a cost of 1 is. A rate counts fractions of a request.
    #[inline]
    pub fn unit(&self) -> u64 {
        match self {
            Self::Rate(bucket) => bucket.pace.ticks_per_request(),
            Self::Quota(_) | Self::Concurrency(_) => 1,
        }
    }
}

/// What a value should have been.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Malformed {
    #[error(
        "expected a rate such as 5r/s, 30r/m, 100r/h, 1000r/d or 10r/5m, above 0 and at most 16000000r/s"
    )]
    Rate,
    #[error(
        "expected a count up to 1000000000000 and a window, such as 1000/day (second, minute, hour, day, week, month) or 3/1h (any time up to 10y)"
    )]
    Quota,
    #[error("expected a whole number from 0 to 1000000000")]
    AtOnce,
    #[error("expected a whole number from 0 to 1000000000000")]
    Cost,
    #[error("expected a whole number from 1 to 10000")]
    Weight,
    #[error("expected a day of the month from 1 to 31")]
    Day,
    #[error("the burst is too large for so slow a rate")]
    BurstForRate,
    #[error(
        "expected dollars with up to six decimals, as in quota=0.50/day (up to 1000000), rate=0.10r/m (up to 16 a second), burst=2 (up to 1000) or cost=0.05"
    )]
    Dollars,
}

/// Reads a `burst`, `delay` or `concurrent` value.
pub fn parse_at_once(text: &str) -> Result<u64, Malformed> {
    whole_number(text)
        .filter(|&count| count <= MAX_AT_ONCE)
        .ok_or(Malformed::AtOnce)
}

pub fn parse_cost(text: &str) -> Result<u64, Malformed> {
    whole_number(text)
        .filter(|&cost| cost <= MAX_COUNT)
        .ok_or(Malformed::Cost)
}
