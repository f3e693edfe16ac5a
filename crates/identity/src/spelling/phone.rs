//! The phone numbers in a text.

use crate::MAX_VALUES;
use crate::body::{Found, Result, Unreadable};
use phonenumber::{country, metadata::DATABASE};

/// With fewer digits, text that has letters is a name, such as `alice1`.
const FEWEST_DIGITS: usize = 7;
/// E.164.
const MOST_DIGITS: usize = 15;

/// With a prefix for dialling out, or a carrier's.
const MOST_DIALLED: usize = MOST_DIGITS + 5;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Region(country::Id);

impl Region {
    /// Also loads the numbering plans, so that no request waits for that.
    pub fn named(name: &str) -> Option<Self> {
        let name = name.to_ascii_uppercase();
        DATABASE.by_id(&name).and(name.parse().ok()).map(Self)
    }

    /// With its country's code and without a national prefix.
    fn international(self, digits: &[u8], has_code: bool) -> Option<Vec<u8>> {
        let digits = str::from_utf8(digits)
            .ok()
            .filter(|it| (FEWEST_DIGITS..=MOST_DIALLED).contains(&it.len()))?;
        let number = if has_code {
            phonenumber::parse(None, format!("+{digits}"))
        } else {
            phonenumber::parse(Some(self.0), digits)
        };
        let (code, national) = number
            .ok()
            .map(|number| (number.code().value(), number.national().to_string()))?;
        // As in +44 (0)20. In Italy, that zero is a part of the number.
        let dials_zero = DATABASE.by_code(&code)?.first()?.national_prefix() == Some("0");
        Some(
            format!(
                "{code}{}",
                national
                    .strip_prefix('0')
                    .filter(|_| dials_zero)
                    .unwrap_or(&national)
            )
            .into(),
        )
    }
}

/// Some applications keep all the digits. Others split a list, or drop an extension.
pub fn each(text: &str, region: Option<Region>, found: &mut Found<'_>) -> Result<()> {
    let ends_number =
        |letter: char| letter.is_alphabetic() || matches!(letter, ',' | ';' | '#' | '~' | '\n');
    let mut count = 0;
    for part in text.split(ends_number) {
        if let number = Number::in_text(part)
            && number.digits.len() >= FEWEST_DIGITS
        {
            count += 1;
            // Repeats cost no room, but reading each takes time.
            if count > MAX_VALUES && region.is_some() {
                return Err(Unreadable::TooManyValues);
            }
            number.report(region, found)?;
        }
    }
    let all = Number::in_text(text);
    let is_number = match all.digits.len() {
        0 => false,
        1..FEWEST_DIGITS => !text.contains(char::is_alphabetic),
        FEWEST_DIGITS..=MOST_DIGITS => true,
        _ => count == 0,
    };
    if is_number {
        all.report(region, found)
    } else {
        Ok(())
    }
}

struct Number {
    digits: Vec<u8>,
    /// Whether they were written as starting with a country's code.
    has_code: bool,
}

impl Number {
    fn in_text(text: &str) -> Self {
        let digits: Vec<u8> = text.chars().filter_map(digit).collect();
        let has_plus = text
            .chars()
            .take_while(|letter| !letter.is_numeric())
            .any(|letter| matches!(letter, '+' | '＋'));
        match digits.strip_prefix(b"00") {
            Some(rest) => Self {
                digits: rest.to_vec(),
                has_code: true,
            },
            None => Self {
                digits,
                has_code: has_plus,
            },
        }
    }

    fn report(&self, region: Option<Region>, found: &mut Found<'_>) -> Result<()> {
        let Some(whole) =
            region.and_then(|region| region.international(&self.digits, self.has_code))
        else {
            return found(&self.digits);
        };
        // It may also be another country's number whose plus sign was lost.
        if !self.has_code && self.digits[0] != b'0' && whole != self.digits {
            found(&self.digits)?;
        }
        found(&whole)
    }
}

/// libphonenumber reads the digits of every script. Unicode lays out each script's from 0 to 9.
fn digit(letter: char) -> Option<u8> {
    let place = ('\0'..=letter)
        .rev()
        .take_while(|earlier| earlier.is_numeric())
        .count()
        .checked_sub(1)?;
    Some(b'0' + (place % 10) as u8)
}
