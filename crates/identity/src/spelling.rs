//! `as=`: one spelling for each destination.

mod email;
mod phone;

pub use phone::Region;

use crate::body::{Found, Result, Unreadable};

/// The most text that one key's destinations may add up to, repeats included.
const MAX_RESPELLED: usize = 48 * 1024;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Spelling {
    Email,
    Phone,
    /// With the national forms of one country.
    PhoneIn(Region),
    Lower,
}

impl Spelling {
    pub fn named(name: &str) -> Option<Self> {
        match name {
            "email" => Some(Self::Email),
            "phone" => Some(Self::Phone),
            "lower" => Some(Self::Lower),
            _ => None,
        }
    }

    /// Whether its values are never shown.
    pub fn is_personal(self) -> bool {
        self != Self::Lower
    }

    /// Calls `found` with each destination in `value`, in canonical form. Destinations may repeat.
    pub fn each(self, value: &[u8], found: &mut Found<'_>) -> Result<()> {
        let text = str::from_utf8(value).map_err(|_| Unreadable::NotUtf8)?;
        let text = text.trim_matches(|letter: char| letter.is_whitespace() || is_invisible(letter));
        let mut has_any = false;
        let mut noting = |destination: &[u8]| {
            has_any = true;
            found(destination)
        };
        match self {
            Self::Email => email::each(text, &mut noting)?,
            Self::Phone => phone::each(text, None, &mut noting)?,
            Self::PhoneIn(region) => phone::each(text, Some(region), &mut noting)?,
            Self::Lower => {}
        }
        if has_any || text.is_empty() {
            Ok(())
        } else {
            found(folded(text).as_bytes())
        }
    }
}

/// Stops the respelling of a key's values once it has made far more text than it was given. An
/// untidy address has many readings, and Unicode maps some single characters to 18.
pub fn bounded(found: &mut Found<'_>) -> impl FnMut(&[u8]) -> Result<()> {
    let mut room = MAX_RESPELLED;
    move |destination| {
        room = room
            .checked_sub(destination.len())
            .ok_or(Unreadable::ValuesTooLong)?;
        found(destination)
    }
}

/// Joins what any language's case-blind comparison joins: `ſ` is `s`, `ı` and `İ` are `i`, `ß` is
/// `ss`.
pub(crate) fn fold_case(text: &str) -> impl Iterator<Item = char> {
    const DOT_ABOVE: char = '\u{307}';
    let letters = text
        .chars()
        .flat_map(char::to_lowercase)
        .flat_map(char::to_uppercase)
        .flat_map(char::to_lowercase);
    letters.filter(|&letter| letter != DOT_ABOVE)
}

fn folded(text: &str) -> String {
    let mut folded = String::with_capacity(text.len());
    push_folded(&mut folded, text);
    folded
}

fn push_folded(folded: &mut String, text: &str) {
    if text.is_ascii() {
        let start = folded.len();
        folded.push_str(text);
        folded[start..].make_ascii_lowercase();
    } else {
        folded.extend(fold_case(text));
    }
}

/// What one library or another trims or drops, and the direction marks that come with a pasted
/// contact.
fn is_invisible(letter: char) -> bool {
    letter.is_control()
        || matches!(letter, '\u{200B}'..='\u{200F}' | '\u{202A}'..='\u{202E}' | '\u{2060}' | '\u{2066}'..='\u{2069}' | '\u{FEFF}')
}
