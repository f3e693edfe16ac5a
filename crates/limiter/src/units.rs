//! Numbers, sizes and times as nginx configs write them.

use crate::clock::{DAY, HOUR, MINUTE, SECOND};

/// Digits only: no sign, space or fraction.
pub fn whole_number(text: &str) -> Option<u64> {
    if !text.bytes().all(|byte| byte.is_ascii_digit()) {
        return None;
    }
    text.parse().ok()
}

/// `512`, `64k`, `10m` or `1g`, in bytes.
pub fn size(text: &str) -> Option<usize> {
    let (digits, unit) = split_digits(text);
    let shift = match unit {
        "" => 0,
        "k" | "K" => 10,
        "m" | "M" => 20,
        "g" | "G" => 30,
        _ => return None,
    };
    let bytes = whole_number(digits)?.checked_mul(1 << shift)?;
    usize::try_from(isize::try_from(bytes).ok()?).ok()
}

/// `90`, `500ms` or `1h 30m`, in milliseconds. Units go from larger to smaller.
pub fn duration(text: &str) -> Option<u64> {
    let mut rest = text;
    let mut total = 0u64;
    let mut previous_unit = u64::MAX;
    loop {
        let (digits, tail) = split_digits(rest);
        let unit_length = tail.bytes().take_while(u8::is_ascii_alphabetic).count();
        let (unit, tail) = tail.split_at(unit_length);
        let unit = time_unit(unit).filter(|&unit| unit < previous_unit)?;
        total = total.checked_add(whole_number(digits)?.checked_mul(unit)?)?;
        rest = tail.trim_start_matches(' ');
        previous_unit = unit;
        if rest.is_empty() {
            return Some(total);
        }
    }
}

pub(crate) fn time_unit(unit: &str) -> Option<u64> {
    Some(match unit {
        "ms" => 1,
        "" | "s" => SECOND,
        "m" => MINUTE,
        "h" => HOUR,
        "d" => DAY,
        "w" => 7 * DAY,
        "M" => 30 * DAY,
        "y" => 365 * DAY,
        _ => return None,
    })
}

fn split_digits(text: &str) -> (&str, &str) {
    text.split_at(text.bytes().take_while(u8::is_ascii_digit).count())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn times_read_as_nginx_reads_them() {
        assert_eq!(duration("90"), Some(90_000));
        assert_eq!(duration("1h 30m"), Some(5_400_000));
        assert_eq!(duration("1s500ms"), Some(1500));
        for bad in [
            "",
            "h",
            "1m1h",
            "1.5h",
            "-1s",
            "1x",
            "99999999999999999999y",
            "1 h",
        ] {
            assert_eq!(duration(bad), None, "{bad}");
        }
    }

    #[test]
    fn sizes_take_a_suffix_in_either_case() {
        assert_eq!(size("64k"), Some(65_536));
        assert_eq!(size("1G"), Some(1 << 30));
        for bad in ["", "m", "1mb", "+1m", "99999999999g"] {
            assert_eq!(size(bad), None, "{bad}");
        }
    }
}
