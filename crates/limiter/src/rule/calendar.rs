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
    /// With `anchor=`, the same for [`Self::months_from`] each day.
    anchored: Option<Box<[Cell<[u64; 3]>; 31]>>,
}

impl PartialEq for Calendar {
    fn eq(&self, other: &Self) -> bool {
        self.zone == other.zone && self.is_anchored() == other.is_anchored()
    }
}

impl Calendar {
    pub fn utc() -> Self {
        Self {
            zone: TimeZone::UTC,
            latest: Default::default(),
            next: Default::default(),
            anchored: None,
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

    /// Its months then start on each key's own day.
    pub fn anchored(self) -> Self {
        Self {
            anchored: Some(Box::default()),
            ..self
        }
    }

    pub fn is_anchored(&self) -> bool {
        self.anchored.is_some()
    }

    /// Of the months that start on this day, or on a shorter month's last: the start and end of the
    /// one that holds `now`, and the end of the next.
    pub(super) fn months_from(&self, day: u8, now: u64) -> [u64; 3] {
        let latest = self
            .anchored
            .as_ref()
            .and_then(|it| it.get(usize::from(day) - 1));
        if let Some(known) = latest
            .map(Cell::get)
            .filter(|it| (it[0]..it[1]).contains(&now))
        {
            return known;
        }
        let usual = [0, 1, 2].map(|months| now + months * Period::Month.usual_length());
        let bounds = self.compute_months(day, now).unwrap_or(usual);
        if let Some(latest) = latest {
            latest.set(bounds);
        }
        bounds
    }

    #[cold]
    fn compute_months(&self, day: u8, now: u64) -> Option<[u64; 3]> {
        let first = self.date_at(now)?.first_of_month();
        let start = |months: i32| {
            let month = first.checked_add(months.months()).ok()?;
            let day = month.days_in_month().min(day as i8);
            self.start_of(month.with().day(day).build().ok()?)
        };
        let from = if start(0)? > now { -1 } else { 0 };
        Some([start(from)?, start(from + 1)?, start(from + 2)?])
    }

    /// A month after the end of an anchored window. A month's last day may stand for any later one.
    pub(super) fn month_after(&self, end: u64) -> u64 {
        let day = |date: Date| {
            if date == date.last_of_month() {
                31
            } else {
                date.day() as u8
            }
        };
        let bounds = self
            .date_at(end)
            .and_then(|date| self.compute_months(day(date), end));
        bounds.map_or(end + Period::Month.usual_length(), |[_, end, _]| end)
    }

    fn date_at(&self, time: u64) -> Option<Date> {
        let instant = Timestamp::from_millisecond(time.try_into().ok()?).ok()?;
        Some(self.zone.to_datetime(instant).date())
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
