//! The time of a decision.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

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
        Self {
            steady: self.steady + milliseconds,
            wall: self.wall + milliseconds,
        }
    }
}

/// How long a step of the machine's date must last before it is believed.
const PROBATION: u64 = MINUTE;
/// Reading the two clocks one after the other makes them differ by about as much.
const TOLERANCE: u64 = 10;

/// The date as a fixed distance from the steady clock, in words that all processes share. A wrong
/// date that is soon put right then ends no window and expires no record.
pub struct Date {
    /// The date less the steady time, wrapping.
    offset: AtomicU64,
    /// The steady time since which the machine has told another date, or 0.
    doubted_since: AtomicU64,
}

impl Date {
    pub const fn unset() -> Self {
        Self {
            offset: AtomicU64::new(0),
            doubted_since: AtomicU64::new(0),
        }
    }

    pub fn set(&self, machine: Clock) {
        self.offset
            .store(machine.wall.wrapping_sub(machine.steady), Relaxed);
        self.doubted_since.store(0, Relaxed);
    }

    #[inline]
    pub fn at(&self, steady: u64) -> Clock {
        Clock {
            steady,
            wall: steady.wrapping_add(self.offset.load(Relaxed)),
        }
    }

    /// To be called often with the machine's clocks. Gives the milliseconds of a step that it now
    /// follows.
    pub fn follow(&self, machine: Clock) -> Option<i64> {
        let step = machine.wall.wrapping_sub(self.at(machine.steady).wall) as i64;
        match self.doubted_since.load(Relaxed) {
            0 if step.unsigned_abs() <= TOLERANCE => {}
            _ if step.unsigned_abs() <= TOLERANCE => self.doubted_since.store(0, Relaxed),
            0 => self.doubted_since.store(machine.steady, Relaxed),
            since if machine.steady.saturating_sub(since) >= PROBATION => {
                self.set(machine);
                return Some(step);
            }
            _ => {}
        }
        None
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_step_of_the_date_is_followed_only_once_it_has_lasted_a_minute() {
        for step in [40 * DAY as i64, -20_000] {
            let date = Date::unset();
            let start = Clock {
                steady: DAY,
                wall: 20_000 * DAY,
            };
            let stepped = |time| Clock {
                wall: start.after(time).wall.wrapping_add_signed(step),
                ..start.after(time)
            };
            date.set(start);
            for machine in [
                stepped(0),
                stepped(MINUTE - 1),
                start.after(MINUTE),
                stepped(MINUTE + 1),
            ] {
                assert_eq!(date.follow(machine), None);
                assert_eq!(
                    date.at(machine.steady),
                    start.after(machine.steady - start.steady)
                );
            }
            let machine = stepped(2 * MINUTE + 1);
            assert_eq!(
                (date.follow(machine), date.at(machine.steady)),
                (Some(step), machine)
            );
        }
    }
}
