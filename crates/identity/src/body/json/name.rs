//! Members' names, as Go and .NET compare them: in any case.

/// A short name in lower case, without its escapes.
#[derive(Default)]
pub struct FoldedName {
    bytes: [u8; Self::MAX_LENGTH],
    length: usize,
}

impl FoldedName {
    pub const MAX_LENGTH: usize = 32;

    /// Folds a name that has its quotes. It gives nothing unless the name could be taken for a
    /// short word in ASCII, which a few bytes tell.
    #[inline]
    pub fn fold(&mut self, quoted: &str) -> &[u8] {
        self.length = 0;
        match self.push_all(&quoted[1..quoted.len() - 1]) {
            Some(()) => &self.bytes[..self.length],
            None => &[],
        }
    }

    #[inline]
    fn push_all(&mut self, name: &str) -> Option<()> {
        let mut letters = name.chars();
        while let Some(mut letter) = letters.next() {
            if letter == '\\' {
                let (code, rest) = letters.as_str().strip_prefix('u')?.split_at_checked(4)?;
                letter = char::from_u32(u32::from_str_radix(code, 16).ok()?)?;
                letters = rest.chars();
            }
            if letter.is_ascii() {
                self.push((letter as u8).to_ascii_lowercase())?;
            } else {
                let folded = folded_to_ascii(letter)?;
                folded.bytes().try_for_each(|byte| self.push(byte))?;
            }
        }
        Some(())
    }

    #[inline]
    fn push(&mut self, byte: u8) -> Option<()> {
        *self.bytes.get_mut(self.length)? = byte;
        self.length += 1;
        Some(())
    }
}

/// The letters beyond ASCII that [`fold_case`](crate::spelling::fold_case) takes into it. That
/// function searches Unicode's tables three times for each letter.
#[inline]
pub(super) fn folded_to_ascii(letter: char) -> Option<&'static str> {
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
