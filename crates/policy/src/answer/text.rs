//! Writing text into memory that the caller provides.

use limit_id_limiter::{
    clock::{DAY, HOUR, MINUTE, SECOND},
    rule::Unit,
};
use std::fmt;

const UNITS: [(u64, &str); 5] = [
    (DAY, "day"),
    (HOUR, "hour"),
    (MINUTE, "minute"),
    (SECOND, "second"),
    (1, "millisecond"),
];

/// A buffer that is filled from the front. A piece that does not fit is dropped.
pub struct Text<'b> {
    buffer: &'b mut [u8],
    length: usize,
}

impl<'b> Text<'b> {
    #[inline]
    pub fn new(buffer: &'b mut [u8]) -> Self {
        Self { buffer, length: 0 }
    }

    #[inline]
    pub fn put(&mut self, piece: impl AsRef<[u8]>) -> &mut Self {
        let piece = piece.as_ref();
        if let Some(place) = self
            .buffer
            .get_mut(self.length..)
            .and_then(|free| free.get_mut(..piece.len()))
        {
            place.copy_from_slice(piece);
            self.length += piece.len();
        }
        self
    }

    #[inline]
    pub fn number(&mut self, number: u64) -> &mut Self {
        match number {
            0..10 => self.put([b'0' + number as u8]),
            10..100 => self.put([b'0' + number as u8 / 10, b'0' + number as u8 % 10]),
            _ => self.long_number(number),
        }
    }

    fn long_number(&mut self, number: u64) -> &mut Self {
        self.put(itoa::Buffer::new().format(number))
    }

    /// A count as a number in its unit: dollars have two to six decimals.
    pub fn amount(&mut self, count: u64, unit: Unit) -> &mut Self {
        self.number(count / unit.scale());
        if unit != Unit::Usd {
            return self;
        }
        let mut digits = itoa::Buffer::new();
        let fraction = &digits.format(unit.scale() + count % unit.scale())[1..];
        self.put(".")
            .put(&fraction[..fraction.trim_end_matches('0').len().max(2)])
    }

    /// `5`, `5 input tokens` or `$0.05`
    pub(super) fn quantity(&mut self, count: u64, unit: Unit) -> &mut Self {
        match unit {
            Unit::Requests => self.number(count),
            Unit::Tokens => self.count_of(count, "token"),
            Unit::InputTokens => self.count_of(count, "input token"),
            Unit::OutputTokens => self.count_of(count, "output token"),
            Unit::UncachedTokens => self.count_of(count, "uncached token"),
            Unit::Usd => self.put("$").amount(count, unit),
        }
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.length == 0
    }

    /// Hands out what was written, and goes on behind it.
    #[inline]
    pub fn take(&mut self) -> &'b [u8] {
        let (written, free) =
            std::mem::take(&mut self.buffer).split_at_mut(std::mem::take(&mut self.length));
        self.buffer = free;
        written
    }

    /// `a second` or `in 90 minutes`: exact, in the largest unit that divides it.
    pub(super) fn per(&mut self, milliseconds: u64) -> &mut Self {
        let (unit, name) = UNITS
            .into_iter()
            .find(|(unit, _)| milliseconds.is_multiple_of(*unit))
            .unwrap_or(UNITS[4]);
        if milliseconds == unit {
            self.per_unit(name)
        } else {
            self.put("in ").count_of(milliseconds / unit, name)
        }
    }

    pub(super) fn per_unit(&mut self, name: &str) -> &mut Self {
        self.put(if name == "hour" { "an " } else { "a " })
            .put(name)
    }

    /// `45 seconds` or `5 hours 3 minutes`: two units at most, rounded up.
    pub(super) fn span(&mut self, seconds: u64) -> &mut Self {
        let largest = |time: u64| UNITS[..3].iter().position(|(unit, _)| time >= *unit);
        let time = seconds.saturating_mul(SECOND);
        let Some(unit) = largest(time) else {
            return self.count_of(seconds, "second");
        };
        let time = time
            .checked_next_multiple_of(UNITS[unit + 1].0)
            .unwrap_or(time);
        let unit = largest(time).unwrap_or(unit);
        let ((large, large_name), (small, small_name)) = (UNITS[unit], UNITS[unit + 1]);
        self.count_of(time / large, large_name);
        match time % large / small {
            0 => self,
            rest => self.put(" ").count_of(rest, small_name),
        }
    }

    fn count_of(&mut self, count: u64, unit: &str) -> &mut Self {
        self.number(count).put(" ").put(unit);
        if count == 1 { self } else { self.put("s") }
    }

    /// `2027-01-01T00:00:00Z`
    pub fn date(&mut self, unix_seconds: u64) -> &mut Self {
        let instant = i64::try_from(unix_seconds)
            .ok()
            .and_then(|seconds| jiff::Timestamp::from_second(seconds).ok());
        let time = jiff::tz::Offset::UTC.to_datetime(instant.unwrap_or(jiff::Timestamp::MAX));
        let pair = |value: i16| [b'0' + (value as u8) / 10, b'0' + (value as u8) % 10];
        let mut date = *b"0000-00-00T00:00:00Z";
        date[0..2].copy_from_slice(&pair(time.year() / 100));
        date[2..4].copy_from_slice(&pair(time.year() % 100));
        for (at, value) in [
            (5, time.month()),
            (8, time.day()),
            (11, time.hour()),
            (14, time.minute()),
            (17, time.second()),
        ] {
            date[at..at + 2].copy_from_slice(&pair(value.into()));
        }
        self.put(date)
    }
}

impl fmt::Write for Text<'_> {
    fn write_str(&mut self, piece: &str) -> fmt::Result {
        self.put(piece);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn written(write: impl FnOnce(&mut Text<'_>)) -> String {
        let mut buffer = [0; 64];
        let mut text = Text::new(&mut buffer);
        write(&mut text);
        String::from_utf8_lossy(text.take()).into_owned()
    }

    #[test]
    fn a_wait_is_never_worded_shorter_than_it_is() {
        for (seconds, words) in [
            (1, "1 second"),
            (61, "1 minute 1 second"),
            (3600, "1 hour"),
            (3601, "1 hour 1 minute"),
            (86_399, "1 day"),
            (90_001, "1 day 2 hours"),
        ] {
            assert_eq!(written(|text| _ = text.span(seconds)), words);
        }
    }

    #[test]
    fn dates_are_rfc_3339() {
        assert_eq!(
            written(|text| _ = text.date(1_798_761_600)),
            "2027-01-01T00:00:00Z"
        );
        assert_eq!(
            written(|text| _ = text.date(u64::MAX)),
            "9999-12-30T22:00:00Z"
        );
    }
}
