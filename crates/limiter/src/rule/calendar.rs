//! Calendar windows in a time zone.

use crate::clock::{DAY, HOUR, MINUTE, SECOND};
use jiff::{Timestamp, ToSpan, civil::Date, tz::TimeZone};
use std::cell::Cell;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Period {
    Second,
    Minute,
    Hour,
    Day,
    Week,
    Month,
}

impl Period {
    pub const ALL: [Self; 6] = [
        Self::Second,
        Self::Minute,
        Self::Hour,
        Self::Day,
        Self::Week,
        Self::Month,
    ];

    pub fn named(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|period| period.name() == name)
    }

    pub fn name(self) -> &'static str {
        ["second", "minute", "hour", "day", "week", "month"][self as usize]
    }

    pub(super) fn usual_length(self) -> u64 {
        [SECOND, MINUTE, HOUR, DAY, 7 * DAY, 30 * DAY][self as usize]
    }
}

#[derive(Debug)]
pub struct Calendar {
    zone: TimeZone,
    /// The last window of each period, so that only a window's first request does date arithmetic.
    latest: [Cell<(u64, u64)>; Period::ALL.len()],
    /// The same for [`Self::end_of_next`].
    next: [Cell<(u64, u64)>; Period::ALL.len()],
}

impl PartialEq for Calendar {
    fn eq(&self, other: &Self) -> bool {
        self.zone == other.zone
    }
}

impl Calendar {
    pub fn utc() -> Self {
        Self {
            zone: TimeZone::UTC,
            latest: Default::default(),
            next: Default::default(),
        }
    }

    /// Looks an IANA name up in the system's time zone database.
    pub fn named(name: &str) -> Option<Self> {
        let zone = TimeZone::get(name).ok().filter(|zone| !zone.is_unknown())?;
        Some(Self {
            zone,
            ..Self::utc()
        })
    }

    /// The start and end of the window that holds `now`.
    #[inline]
    pub fn window(&self, period: Period, now: u64) -> (u64, u64) {
        let latest = &self.latest[period as usize];
        let (start, end) = latest.get();
        if !(start..end).contains(&now) {
            latest.set(self.compute(period, now));
        }
        latest.get()
    }

    /// The end of the window that follows the one that ends at `end`.
    pub fn end_of_next(&self, period: Period, end: u64) -> u64 {
        let next = &self.next[period as usize];
        if next.get().0 != end {
            next.set((end, self.compute(period, end).1));
        }
        next.get().1
    }

    #[cold]
    fn compute(&self, period: Period, now: u64) -> (u64, u64) {
        let instant = i64::try_from(now)
            .ok()
            .and_then(|now| Timestamp::from_millisecond(now).ok());
        let window = instant.and_then(|instant| match period {
            Period::Second | Period::Minute | Period::Hour => self.by_clock(period, instant),
            Period::Day | Period::Week | Period::Month => self.by_date(period, instant),
        });
        window.unwrap_or((now, now + period.usual_length()))
    }

    fn by_clock(&self, period: Period, now: Timestamp) -> Option<(u64, u64)> {
        let length = period.usual_length() as i64;
        let offset = i64::from(self.zone.to_offset(now).seconds()) * SECOND as i64;
        let start = now.as_millisecond() - (now.as_millisecond() + offset).rem_euclid(length);
        // Where clocks move by half an hour, the windows on both sides stop at the change.
        let changed = self
            .zone
            .preceding(now.checked_add(1.nanosecond()).ok()?)
            .next();
        let changes = self.zone.following(now).next();
        let earliest = changed.map_or(i64::MIN, |change| change.timestamp().as_millisecond());
        let latest = changes.map_or(i64::MAX, |change| change.timestamp().as_millisecond());
        Some((
            start.max(earliest).try_into().ok()?,
            (start + length).min(latest).try_into().ok()?,
        ))
    }

    fn by_date(&self, period: Period, now: Timestamp) -> Option<(u64, u64)> {
        let today = self.zone.to_datetime(now).date();
        let (first, length) = match period {
            Period::Month => (today.first_of_month(), 1.month()),
            Period::Week => (
                today
                    .checked_sub(today.weekday().to_monday_zero_offset().days())
                    .ok()?,
                1.week(),
            ),
            _ => (today, 1.day()),
        };
        let window = (
            self.start_of(first)?,
            self.start_of(first.checked_add(length).ok()?)?,
        );
        (window.1 > now.as_millisecond().try_into().ok()?).then_some(window)
    }

    fn start_of(&self, date: Date) -> Option<u64> {
        self.zone
            .to_timestamp(date.into())
            .ok()?
            .as_millisecond()
            .try_into()
            .ok()
    }
}
