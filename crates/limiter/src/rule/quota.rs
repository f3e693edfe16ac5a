//! A count that starts again with each window.

use super::{Anchor, Calendar, MAX_COUNT, Malformed, Period, Unit};
use crate::clock::DAY;
use crate::units::{duration, time_unit, whole_number};

const MAX_WINDOW: u64 = 3650 * DAY;

#[derive(Clone, Copy, Debug)]
pub enum Window<'c> {
    /// The same for every key.
    Calendar(Period, &'c Calendar),
    /// A month from the key's own day.
    Anchored(Anchor, &'c Calendar),
    /// So many milliseconds from the key's first counted request.
    FromFirstRequest(u64),
    /// Any span of so many milliseconds.
    Sliding(u64),
}

impl<'c> Window<'c> {
    pub fn by_calendar(period: Period, calendar: &'c Calendar) -> Self {
        if period == Period::Month && calendar.is_anchored() {
            Self::Anchored(Anchor::default(), calendar)
        } else {
            Self::Calendar(period, calendar)
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Quota<'c> {
    pub limit: u64,
    pub window: Window<'c>,
}

impl<'c> Quota<'c> {
    /// Reads `1000/day` or `3/1h`.
    pub fn parse(text: &str, calendar: &'c Calendar) -> Result<Self, Malformed> {
        let (limit, window) = text.split_once('/').ok_or(Malformed::Quota)?;
        let limit = whole_number(limit)
            .filter(|&limit| limit <= MAX_COUNT)
            .ok_or(Malformed::Quota)?;
        let window = match Period::named(window) {
            Some(period) => Window::by_calendar(period, calendar),
            None => duration(window)
                .filter(|length| (1..=MAX_WINDOW).contains(length))
                .map(Window::FromFirstRequest)
                .ok_or(Malformed::Quota)?,
        };
        Ok(Self { limit, window })
    }

    pub fn sliding(self) -> Self {
        Self {
            window: Window::Sliding(self.length()),
            ..self
        }
    }

    /// Tells the windows of plans apart, and is larger for a longer one. Never 0. Stores keep it.
    pub fn period(&self) -> u64 {
        match self.window {
            Window::Calendar(period, _) => 2 * period.usual_length() + 1,
            Window::Anchored(..) => 2 * Period::Month.usual_length() + 1,
            Window::FromFirstRequest(length) | Window::Sliding(length) => 2 * length,
        }
    }

    /// In milliseconds, and for a month the usual one.
    pub fn length(&self) -> u64 {
        self.period() / 2
    }

    pub fn of_period(limit: u64, period: u64, calendar: &'c Calendar) -> Self {
        let by_calendar = Period::ALL
            .into_iter()
            .find(|it| 2 * it.usual_length() + 1 == period);
        let window = by_calendar.map_or(Window::FromFirstRequest(period / 2), |it| {
            Window::by_calendar(it, calendar)
        });
        Self { limit, window }
    }

    /// As a configuration could have it.
    pub fn written(&self, unit: Unit) -> String {
        match self.window {
            Window::Calendar(period, _) => {
                format!("{}/{}", unit.written(self.limit), period.name())
            }
            Window::Anchored(..) => format!("{}/month", unit.written(self.limit)),
            Window::FromFirstRequest(length) | Window::Sliding(length) => {
                let fitting = ["d", "h", "m", "s"]
                    .into_iter()
                    .find(|it| time_unit(it).is_some_and(|it| length % it == 0));
                let name = fitting.unwrap_or("ms");
                format!(
                    "{}/{}{name}",
                    unit.written(self.limit),
                    length / time_unit(name).unwrap_or(1)
                )
            }
        }
    }

    /// The length in a [`Self::period`], if its window opens at a first request.
    pub(crate) fn length_of(period: u64) -> Option<u64> {
        period.is_multiple_of(2).then_some(period / 2)
    }

    /// The window that a first request at `now` falls in, as its start and end. A sliding one
    /// starts with its next eighth.
    #[inline]
    pub fn window_at(&self, now: u64) -> (u64, u64) {
        match self.window {
            Window::Calendar(period, calendar) => calendar.window(period, now),
            Window::Anchored(anchor, calendar) => anchor.window_at(calendar, now),
            Window::FromFirstRequest(length) => (now, now + length),
            Window::Sliding(length) => {
                let eighth = (length / 8).max(1);
                let start = now - now % eighth + eighth;
                (start, start + length)
            }
        }
    }

    /// When a key's window ends, given the end that is stored for it. The two differ once the
    /// stored one has passed, and when the limit has changed.
    #[inline]
    pub fn end_of_window(&self, stored_end: u64, now: u64) -> u64 {
        match self.window {
            Window::FromFirstRequest(length) if stored_end > now => stored_end.min(now + length),
            Window::Anchored(anchor, calendar) => anchor.end_of_window(calendar, stored_end, now),
            _ => self.window_at(now).1,
        }
    }

    /// When the window ends that follows one which ends at this time.
    pub fn end_after(&self, end: u64) -> u64 {
        match self.window {
            Window::Anchored(_, calendar) => calendar.month_after(end),
            _ => self.window_at(end).1,
        }
    }

    /// As one key has it. Only a month of a zone with `anchor=` changes.
    pub fn with_anchor(self, anchor: Anchor) -> Self {
        match self.window {
            Window::Anchored(_, calendar) => Self {
                window: Window::Anchored(anchor, calendar),
                ..self
            },
            _ => self,
        }
    }
}
