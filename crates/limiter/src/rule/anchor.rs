//! `anchor=`: months that start on each key's own day.

use super::{Calendar, Malformed};
use crate::clock::{DAY, HOUR};
use crate::lock::Process;
use crate::table::Table;
use crate::units::whole_number;

/// 28 days, less what a change of clocks may take from them.
pub const SHORTEST_MONTH: u64 = 28 * DAY - 2 * HOUR;
/// That of a key whose day has just changed.
const LONGEST_MONTH: u64 = (28 + 31) * DAY;

/// What decides one key's windows.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Anchor {
    /// From 1 to 31. It is 0 in a rule that is no key's yet, which has the longest window of any.
    pub day: u8,
    /// Of the key's latest window, or 0.
    pub last_end: u64,
}

/// An empty one is 1.
pub fn parse_day(text: &str) -> Result<u8, Malformed> {
    match whole_number(text) {
        _ if text.is_empty() => Ok(1),
        Some(day @ 1..=31) => Ok(day as u8),
        _ => Err(Malformed::Day),
    }
}

impl Anchor {
    /// A counter ends with its window. So a mark beside it lasts for as long as that window can
    /// still lengthen the next.
    pub fn kept_in(marks: &Table<'_>, id: u64, now: u64) -> Option<Self> {
        let (day, end) = marks.mark(id, now)?;
        Some(Self {
            day: day as u8,
            last_end: end.saturating_sub(SHORTEST_MONTH),
        })
    }

    pub fn keep_in(self, marks: &Table<'_>, id: u64, now: u64, process: Process) {
        if Self::kept_in(marks, id, now) != Some(self) {
            let mark = (self.day.into(), self.last_end + SHORTEST_MONTH);
            marks.set_mark(id, mark, now, process);
        }
    }

    /// Its start and end. The start of an open window is not kept, and is off if the day has changed.
    #[inline(never)]
    pub(super) fn window_at(self, calendar: &Calendar, now: u64) -> (u64, u64) {
        if self.day == 0 {
            return (now, now + LONGEST_MONTH);
        }
        let [start, end, next] = calendar.months_from(self.day, now);
        if self.last_end > now {
            (
                start.min(self.last_end.saturating_sub(SHORTEST_MONTH)),
                self.last_end,
            )
        } else if end < self.last_end + SHORTEST_MONTH {
            (self.last_end, next)
        } else {
            (start, end)
        }
    }

    /// A counter's own end counts where no mark tells of it, as when `anchor=` has just been added.
    #[inline(never)]
    pub(super) fn end_of_window(self, calendar: &Calendar, stored_end: u64, now: u64) -> u64 {
        if self.last_end <= now && (now + 1..=now + LONGEST_MONTH).contains(&stored_end) {
            stored_end
        } else {
            self.window_at(calendar, now).1
        }
    }

    /// The start and end of the window at this time, and the end of the next.
    pub fn bounds(self, calendar: &Calendar, now: u64) -> [u64; 3] {
        let (start, end) = self.window_at(calendar, now);
        match calendar.months_from(self.day.max(1), now) {
            [_, usual, next] if usual == end => [start, end, next],
            _ => [
                start,
                end,
                Self {
                    last_end: end,
                    ..self
                }
                .window_at(calendar, end)
                .1,
            ],
        }
    }
}
