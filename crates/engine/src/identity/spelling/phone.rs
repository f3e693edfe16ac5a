//! The phone numbers in a text.

use crate::body::{Found, Unreadable};

/// With fewer digits, text that has letters is a name, such as `alice1`.
const FEWEST_DIGITS: usize = 7;
/// E.164.
const MOST_DIGITS: usize = 15;

/// Some applications keep all the digits. Others split a list, or drop an extension.
pub fn each(text: &str, found: &mut Found<'_>) -> Result<(), Unreadable> {
    let ends_number = |letter: char| letter.is_alphabetic() || matches!(letter, ',' | ';' | '#' | '~' | '\n');
    let mut has_number = false;
    for number in text.split(ends_number).map(digits).filter(|number| number.len() >= FEWEST_DIGITS) {
        has_number = true;
        found(&number)?;
    }
    let all = digits(text);
    let is_number = match all.len() {
        0 => false,
        1..FEWEST_DIGITS => !text.contains(char::is_alphabetic),
        FEWEST_DIGITS..=MOST_DIGITS => true,
        _ => !has_number,
    };
    if is_number { found(&all) } else { Ok(()) }
}

fn digits(text: &str) -> Vec<u8> {
    let mut digits: Vec<u8> = text.chars().filter_map(digit).collect();
    if digits.starts_with(b"00") {
        digits.drain(..2);
    }
    digits
}

/// libphonenumber reads the digits of every script. Unicode lays out each script's from 0 to 9.
fn digit(letter: char) -> Option<u8> {
    let place = ('\0'..=letter).rev().take_while(|earlier| earlier.is_numeric()).count().checked_sub(1)?;
    Some(b'0' + (place % 10) as u8)
}
