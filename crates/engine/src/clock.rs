//! The time of a decision.

pub const SECOND: u64 = 1000;
pub const MINUTE: u64 = 60 * SECOND;
pub const HOUR: u64 = 60 * MINUTE;
pub const DAY: u64 = 24 * HOUR;

/// One instant on both of the machine's clocks, in milliseconds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Clock {
    /// Since boot. Rates use it, so that setting the date locks nobody out.
    pub steady: u64,
    /// Since 1970. Quotas use it, because their windows end at a date.
    pub wall: u64,
}

impl Clock {
    pub fn after(self, milliseconds: u64) -> Self {
        Self { steady: self.steady + milliseconds, wall: self.wall + milliseconds }
    }
}
