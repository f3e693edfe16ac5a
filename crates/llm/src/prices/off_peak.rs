//! The hours in which a provider has lower prices.

use serde_json::Value;

const MINUTES_A_DAY: u64 = 24 * 60;

/// In UTC.
#[derive(PartialEq, Eq)]
pub struct Window {
    /// Minutes of the day. It goes past midnight if its end is not after its start.
    start: u64,
    end: u64,
    /// A bit for each day, from 1 for Monday.
    weekdays: u8,
}

impl Window {
    /// From an `off_peak_pricing`. What cannot be read leaves the full price.
    pub fn all_in(pricing: &Value) -> Vec<Self> {
        let listed = pricing["windows"].as_array().into_iter().flatten();
        let mut windows = Vec::new();
        for window in listed.chain([pricing]) {
            let weekdays = window["weekdays"].as_array().map_or(u8::MAX, |days| {
                let days = days
                    .iter()
                    .filter_map(Value::as_u64)
                    .filter(|&day| day <= 7);
                days.fold(0, |all, day| all | 1 << day)
            });
            let hours = &window["hours_utc"];
            let hours = hours
                .as_array()
                .map_or(std::slice::from_ref(hours), Vec::as_slice);
            windows.extend(hours.iter().filter_map(|hours| {
                let (start, end) = hours.as_str()?.split_once('-')?;
                Some(Self {
                    start: minute(start)?,
                    end: minute(end)?,
                    weekdays,
                })
            }));
        }
        windows
    }

    /// `date` is in seconds since 1970, which began on a Thursday.
    pub fn holds_at(&self, date: u64) -> bool {
        let (day, minute) = (date / 60 / MINUTES_A_DAY, date / 60 % MINUTES_A_DAY);
        let is_within = if self.start < self.end {
            (self.start..self.end).contains(&minute)
        } else {
            minute >= self.start || minute < self.end
        };
        is_within && self.weekdays >> ((day + 3) % 7 + 1) & 1 == 1
    }
}

fn minute(time: &str) -> Option<u64> {
    let (hours, minutes) = time.split_once(':')?;
    Some(u64::from(hours.parse::<u8>().ok()?) * 60 + u64::from(minutes.parse::<u8>().ok()?))
}
