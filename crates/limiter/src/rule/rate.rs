//! The leaky bucket, in whole numbers.

use super::{MAX_COUNT, Malformed, Unit};
use crate::clock::{DAY, SECOND};
use crate::units::{duration, time_unit, whole_number};

/// 14 bits: with 40 bits of milliseconds (34 years) it fills the 54 that a slot has for ticks.
const MAX_TICKS_PER_MS: u64 = (1 << 14) - 1;
const MAX_REQUESTS_PER_MS: u64 = 16_000;
const MAX_PERIOD: u64 = 3650 * DAY;
/// Leaves room for the time in a slot, and is exact in the doubles of a Redis script.
const MAX_CAPACITY: u64 = 1 << 52;

/// A rate as a fraction: a request adds so many ticks to a bucket, and a millisecond drains so
/// many.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Pace(u64);

impl Pace {
    fn of(requests: u64, period: u64) -> Self {
        let divisor = greatest_common_divisor(requests, period);
        let mut per_ms = requests / divisor;
        let mut per_request = period / divisor;
        if per_ms > MAX_TICKS_PER_MS {
            // The nearest slower fraction that fits: off by less than 1 in 8,000.
            per_request = scale(MAX_TICKS_PER_MS, period, requests);
            per_ms = scale(per_request, requests, period);
        }
        Self(per_ms << 48 | per_request)
    }

    /// The inverse of [`Self::to_bits`], for bits that may be damaged.
    #[inline]
    pub fn from_bits(bits: u64) -> Option<Self> {
        let pace = Self(bits);
        let valid =
            (1..=MAX_TICKS_PER_MS).contains(&pace.ticks_per_ms()) && pace.ticks_per_request() > 0;
        valid.then_some(pace)
    }

    #[inline]
    pub fn to_bits(self) -> u64 {
        self.0
    }

    #[inline]
    pub fn ticks_per_ms(self) -> u64 {
        self.0 >> 48
    }

    #[inline]
    pub fn ticks_per_request(self) -> u64 {
        self.0 & ((1 << 48) - 1)
    }

    /// As a configuration could have it. `None` for a rate that is no whole number in a day.
    pub fn written(self, unit: Unit) -> Option<String> {
        ["s", "m", "h", "d"].into_iter().find_map(|name| {
            let ticks = self.ticks_per_ms() * time_unit(name)?;
            let each = self.ticks_per_request();
            ticks
                .is_multiple_of(each)
                .then(|| format!("{}r/{name}", unit.written(ticks / each)))
        })
    }

    /// Milliseconds until `ticks` have drained.
    #[inline]
    pub fn time_to_drain(self, ticks: u64) -> u64 {
        ticks.div_ceil(self.ticks_per_ms())
    }

    pub fn is_faster_than(self, other: Self) -> bool {
        u128::from(self.ticks_per_ms()) * u128::from(other.ticks_per_request())
            > u128::from(other.ticks_per_ms()) * u128::from(self.ticks_per_request())
    }

    /// The debt in this pace's ticks of a key that owes `debt` at the pace `old`.
    ///
    /// Debt carries over in whole requests. A faster pace also drains, by at most `most_credit`,
    /// for the time that the oldest has waited, so an upgrade is felt at once. A slower one does
    /// not, or switching back and forth would earn requests.
    pub fn convert(self, debt: u64, old: Self, most_credit: u64) -> u64 {
        let requests = debt.div_ceil(old.ticks_per_request());
        let owed = requests
            .saturating_mul(self.ticks_per_request())
            .min(MAX_CAPACITY);
        if !self.is_faster_than(old) {
            return owed;
        }
        let waited = (requests * old.ticks_per_request() - debt) / old.ticks_per_ms();
        owed.saturating_sub((waited * self.ticks_per_ms()).min(most_credit))
    }

    /// The same number of requests as `ticks` at the pace `old`, rounded down.
    #[inline]
    pub fn rescale(self, ticks: u64, old: Self) -> u64 {
        if self == old {
            ticks
        } else {
            scale(ticks, self.ticks_per_request(), old.ticks_per_request())
        }
    }

    /// As [`Self::rescale`], but rounded up.
    pub(crate) fn rescale_up(self, ticks: u64, old: Self) -> u64 {
        let rounded_down = self.rescale(ticks, old);
        rounded_down.saturating_add(u64::from(old.rescale(rounded_down, self) < ticks))
    }
}

/// A rate as the operator wrote it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rate {
    pub requests: u64,
    /// In milliseconds.
    pub period: u64,
}

impl Rate {
    /// Reads `5r/s` or `10r/5m`. A bare number is per second, as with `limit_req_zone`.
    pub fn parse(text: &str) -> Result<Self, Malformed> {
        let (requests, period) = match text.split_once("r/") {
            Some((_, "")) => (text, None),
            Some((requests, period)) => (requests, time_unit(period).or_else(|| duration(period))),
            None => (text, Some(SECOND)),
        };
        let period = period
            .filter(|period| (1..=MAX_PERIOD).contains(period))
            .ok_or(Malformed::Rate)?;
        let allowed = 1..=MAX_COUNT.min(MAX_REQUESTS_PER_MS * period);
        let requests = whole_number(requests)
            .filter(|count| allowed.contains(count))
            .ok_or(Malformed::Rate)?;
        Ok(Self { requests, period })
    }
}

/// A rate with its `burst` and `delay`, which mean what they do in `limit_req`.
#[derive(Clone, Copy, Debug)]
pub struct Bucket {
    pub rate: Rate,
    pub pace: Pace,
    /// `burst` + 1 requests, in ticks.
    pub capacity: u64,
    /// A request that leaves more ticks than this waits for them to drain.
    pub undelayed: u64,
}

impl Bucket {
    /// `delay` is `None` for `nodelay`.
    pub fn new(rate: Rate, burst: u64, delay: Option<u64>) -> Result<Self, Malformed> {
        let pace = Pace::of(rate.requests, rate.period);
        let ticks = |requests: u64| {
            requests
                .saturating_add(1)
                .saturating_mul(pace.ticks_per_request())
        };
        if ticks(burst) > MAX_CAPACITY {
            return Err(Malformed::BurstForRate);
        }
        Ok(Self {
            rate,
            pace,
            capacity: ticks(burst),
            undelayed: delay.map_or(u64::MAX, ticks),
        })
    }
}

fn scale(value: u64, numerator: u64, denominator: u64) -> u64 {
    let scaled = u128::from(value) * u128::from(numerator) / u128::from(denominator);
    u64::try_from(scaled).unwrap_or(u64::MAX)
}

fn greatest_common_divisor(mut a: u64, mut b: u64) -> u64 {
    while b != 0 {
        (a, b) = (b, a % b);
    }
    a
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rates_take_a_unit_or_a_time() {
        for (text, requests, period) in [
            ("5r/s", 5, 1000),
            ("1r/d", 1, DAY),
            ("10r/5m", 10, 300_000),
            ("7", 7, 1000),
        ] {
            assert_eq!(Rate::parse(text), Ok(Rate { requests, period }));
        }
        for bad in [
            "",
            "r/s",
            "5r/",
            "0r/s",
            "5/s",
            "5r/0s",
            "-1r/s",
            "1.5r/s",
            "16000001r/s",
            "5r/day",
        ] {
            assert_eq!(Rate::parse(bad), Err(Malformed::Rate), "{bad}");
        }
    }

    #[test]
    fn a_rate_that_needs_rounding_is_barely_slower_and_never_faster() {
        for (requests, period) in [
            (1_000_003, 1000),
            (15_999_999, 1000),
            (899_999_963, 60_000),
            (100_003, DAY),
        ] {
            let pace = Pace::of(requests, period);
            assert_eq!(Pace::from_bits(pace.to_bits()), Some(pace));
            let kept = pace.ticks_per_ms() as f64
                / pace.ticks_per_request() as f64
                / (requests as f64 / period as f64);
            assert!(
                (0.9998..=1.0).contains(&kept),
                "{requests}/{period}: {kept}"
            );
        }
    }
}
