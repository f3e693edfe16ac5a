//! Members' names, as Go and .NET compare them: in any case.

use super::parser::{Name, as_masked};
use crate::spelling::fold_case;

/// A name to look for.
#[derive(Debug)]
pub struct Wanted {
    folded: String,
    /// The letters beyond ASCII that fold to a part of it, in order. Empty for a name in ASCII.
    letters: Vec<(char, String)>,
}

impl Wanted {
    pub fn new(name: &str) -> Self {
        /// No later letter has a case.
        const LAST_WITH_CASE: char = '\u{1f000}';
        let fold = |text: &str| -> String { fold_case(text).flat_map(as_masked).collect() };
        let folded = fold(name);
        let mut letters: Vec<(char, String)> = Vec::new();
        if !folded.is_ascii() {
            let has_case = |letter: &char| !letter.to_lowercase().eq(letter.to_uppercase());
            let candidates = ('\u{80}'..LAST_WITH_CASE)
                .filter(has_case)
                .chain(name.chars())
                .chain(folded.chars());
            letters.extend(
                candidates
                    .map(|letter| (letter, fold(letter.encode_utf8(&mut [0; 4]))))
                    .filter(|it: &(_, String)| folded.contains(&it.1)),
            );
            letters.sort();
        }
        Self { folded, letters }
    }

    #[inline(always)]
    pub fn is(&self, name: Name<'_>) -> bool {
        // The first letter tells most names apart.
        if let ([first @ ..0x80, ..], [wanted, ..]) = (name.text.as_bytes(), self.folded.as_bytes())
            && first.to_ascii_lowercase() != *wanted
            && !(name.has_escapes && *first == b'\\')
        {
            return false;
        }
        !name.has_escapes && name.text == self.folded
            || self.rest_after(name).is_some_and(<[u8]>::is_empty)
    }

    fn rest_after(&self, name: Name<'_>) -> Option<&[u8]> {
        name.letters()
            .try_fold(self.folded.as_bytes(), |rest, letter| {
                if letter.is_ascii() {
                    return rest.strip_prefix(&[(letter as u8).to_ascii_lowercase()]);
                }
                let folded = folded_to_ascii(letter).or_else(|| {
                    let index = self.letters.binary_search_by_key(&letter, |it| it.0).ok()?;
                    Some(&self.letters[index].1)
                })?;
                folded
                    .bytes()
                    .try_fold(rest, |rest, byte| rest.strip_prefix(&[byte]))
            })
    }
}

/// A short name in lower case.
#[derive(Default)]
pub struct FoldedName([u8; Self::MAX_LENGTH]);

impl FoldedName {
    pub const MAX_LENGTH: usize = 32;

    /// It gives nothing unless the name could be taken for a short word in ASCII.
    #[inline(always)]
    pub fn fold(&mut self, name: Name<'_>) -> &[u8] {
        let length = name.letters().try_fold(0, |length, letter| {
            let mut push = |length: usize, byte: u8| {
                *self.0.get_mut(length)? = byte.to_ascii_lowercase();
                Some(length + 1)
            };
            if letter.is_ascii() {
                push(length, letter as u8)
            } else {
                folded_to_ascii(letter)?.bytes().try_fold(length, push)
            }
        });
        &self.0[..length.unwrap_or(0)]
    }
}

/// The letters beyond ASCII that [`fold_case`] takes into it. That
/// function searches Unicode's tables three times for each letter.
#[inline]
fn folded_to_ascii(letter: char) -> Option<&'static str> {
    Some(match letter {
        'ß' | 'ẞ' => "ss",
        'İ' | 'ı' => "i",
        'ſ' => "s",
        '\u{212a}' => "k",
        '\u{307}' => "",
        'ﬀ' => "ff",
        'ﬁ' => "fi",
        'ﬂ' => "fl",
        'ﬃ' => "ffi",
        'ﬄ' => "ffl",
        'ﬅ' | 'ﬆ' => "st",
        _ => return None,
    })
}

#[cfg(test)]
mod tests {
    use crate::spelling::fold_case;

    #[test]
    fn the_short_table_agrees_with_unicode() {
        for letter in '\u{80}'..=char::MAX {
            let folded: String = fold_case(letter.encode_utf8(&mut [0; 4])).collect();
            let expected = folded.is_ascii().then_some(folded.as_str());
            assert_eq!(super::folded_to_ascii(letter), expected, "{letter}");
        }
    }
}
