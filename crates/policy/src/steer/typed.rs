//! Times and amounts as people type them.

use limit_id_limiter::{clock::DAY, rule::Unit, units::duration};

const UNITS: [(&[&str], &str); 7] = [
    (&["second", "sec"], "s"),
    (&["minute", "min"], "m"),
    (&["hour", "hr"], "h"),
    (&["day"], "d"),
    (&["week"], "w"),
    (&["month"], "M"),
    (&["year"], "y"),
];

/// `7d`, `7 days` or `1 hour 30 min`, in milliseconds. A bare `7` is more likely days than seconds,
/// so it is refused.
pub fn time(text: &str) -> Result<u64, String> {
    let pieces = text
        .as_bytes()
        .chunk_by(|a, b| a.is_ascii_digit() == b.is_ascii_digit());
    let as_nginx = |piece| {
        let piece = str::from_utf8(piece).unwrap_or_default().trim();
        let word = piece.to_ascii_lowercase();
        let is_it = |names: &[&str]| names.contains(&word.strip_suffix('s').unwrap_or(&word));
        UNITS
            .iter()
            .find(|(names, _)| is_it(names))
            .map_or(piece, |&(_, unit)| unit)
    };
    let pieces: Vec<_> = pieces.map(as_nginx).collect();
    let has_units = pieces.len() % 2 == 0 && !pieces.contains(&"");
    duration(&pieces.concat())
        .filter(|time| has_units && (1..=3650 * DAY).contains(time))
        .ok_or_else(|| {
            "expected a time with its unit, above 0 and up to 10 years, such as 30m or 7 days"
                .to_owned()
        })
}

/// Drops a dollar sign where the unit is dollars, and commas between thousands, from the number
/// that the text starts with.
pub fn amount(text: &str, unit: Unit) -> String {
    let text = text
        .strip_prefix('$')
        .filter(|_| unit == Unit::Usd)
        .unwrap_or(text);
    let end = text.find(|it: char| !it.is_ascii_digit() && it != ',');
    let (number, rest) = text.split_at(end.unwrap_or(text.len()));
    let mut groups = number.split(',');
    let starts_well = |first: &str| (1..=3).contains(&first.len()) && !first.starts_with('0');
    if groups.next().is_some_and(starts_well) && groups.all(|group| group.len() == 3) {
        number.replace(',', "") + rest
    } else {
        text.to_owned()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_time_needs_its_unit() {
        for text in ["7d", "7 days", "1 Week", "6 days 24 hours", "604800s"] {
            assert_eq!(time(text), Ok(7 * DAY), "{text}");
        }
        assert_eq!(time("500ms"), Ok(500));
        for text in [
            "7", "1h 30", "1 2d", "days", "0 days", "1.5 days", "11 years", "",
        ] {
            assert!(time(text).is_err(), "{text}");
        }
    }

    #[test]
    fn a_comma_that_may_be_a_decimal_point_stays() {
        let read = ["$1,000.50", "$20/month", "1,50", "0,500"].map(|it| amount(it, Unit::Usd));
        assert_eq!(read, ["1000.50", "20/month", "1,50", "0,500"]);
        assert_eq!(amount("$5", Unit::Requests), "$5");
    }
}
