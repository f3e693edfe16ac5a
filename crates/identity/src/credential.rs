//! One spelling for each credential, whichever source carried it.

use crate::auth_name::signs_each_request;
use crate::fields::hex_pair;

/// A credential as it was sent, without the wrapping that its source adds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Credential<'t> {
    text: &'t [u8],
    form: Form,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Form {
    #[default]
    Plain,
    Quoted,
    Basic,
    /// As `Plain`, of a scheme that signs each request.
    Signed,
}

impl<'t> Credential<'t> {
    /// From a header, cookie or query argument.
    #[inline]
    pub fn bare(value: &'t [u8]) -> Self {
        match value {
            [first, .., last] if *first > b'+' && is_kept_last(*last) => Self {
                text: value,
                form: Form::Plain,
            },
            _ => Self::unwrapped(value),
        }
    }

    #[cold]
    fn unwrapped(value: &'t [u8]) -> Self {
        let form = if value.trim_ascii_start().starts_with(b"\"") {
            Form::Quoted
        } else {
            Form::Plain
        };
        Self {
            text: &value[inside_wrapping(value)],
            form,
        }
    }

    /// From an Authorization header. A value with no scheme is all credential.
    #[inline(always)]
    pub fn from_authorization(value: &'t [u8]) -> Self {
        match value.strip_prefix(b"Bearer ") {
            Some(token) => Self::bare(token),
            None => Self::of_any_scheme(value),
        }
    }

    #[cold]
    fn of_any_scheme(value: &'t [u8]) -> Self {
        let value = value.trim_ascii();
        let (scheme, rest) = value.split_at(
            value
                .iter()
                .position(u8::is_ascii_whitespace)
                .unwrap_or(value.len()),
        );
        if scheme.eq_ignore_ascii_case(b"basic") {
            return Self {
                text: rest.trim_ascii_start(),
                form: Form::Basic,
            };
        }
        if signs_each_request(scheme, rest) {
            return Self {
                form: Form::Signed,
                ..Self::unwrapped(rest)
            };
        }
        let has_scheme = !rest.is_empty() || scheme.eq_ignore_ascii_case(b"bearer");
        Self::unwrapped(if has_scheme { rest } else { value })
    }

    pub fn is_signed(self) -> bool {
        self.form == Form::Signed
    }

    /// The text as it was sent, which is also the canonical one unless [`Self::needs_rewrite`].
    #[inline]
    pub fn text(self) -> &'t [u8] {
        self.text
    }

    #[inline(always)]
    pub fn needs_rewrite(self) -> bool {
        self.form != Form::Plain
            || may_hold_escapes(self.text) && memchr::memchr2(b'%', b' ', self.text).is_some()
    }

    /// Turns `copy`, a copy of [`Self::text`], into the canonical spelling.
    pub fn rewrite(self, copy: &mut [u8]) -> &[u8] {
        let length = match self.form {
            Form::Plain | Form::Signed => percent_decode(copy, |_| true),
            Form::Quoted => {
                let length = unescape(copy);
                percent_decode(&mut copy[..length], |_| true)
            }
            Form::Basic => {
                // Any other `%` is one more character that base64 decoders skip.
                let length = percent_decode(copy, |byte| b"+/=".contains(&byte));
                canonical_base64(&mut copy[..length])
            }
        };
        let inside = inside_wrapping(&copy[..length]);
        let text = &mut copy[inside];
        // A query writes a space as a plus sign, and base64 in a query often leaves its plus signs
        // bare.
        text.iter_mut()
            .filter(|byte| **byte == b' ')
            .for_each(|byte| *byte = b'+');
        text
    }
}

/// Tokens seldom hold a byte as low as `%`, and the lowest takes few vector instructions to find.
#[inline(always)]
fn may_hold_escapes(text: &[u8]) -> bool {
    #[inline(always)]
    fn lower(lowest: &mut [u8; 16], block: &[u8; 16]) {
        for index in 0..16 {
            lowest[index] = lowest[index].min(block[index]);
        }
    }
    let Some(mut lowest) = text.last_chunk::<16>().copied() else {
        return true;
    };
    match text.as_chunks().0 {
        // Most keys need no loop.
        [first, second] => {
            lower(&mut lowest, first);
            lower(&mut lowest, second);
        }
        blocks => {
            for block in blocks {
                lower(&mut lowest, block);
            }
        }
    }
    lowest
        .iter()
        .fold(false, |found, &byte| found | (byte <= b'%'))
}

/// White space, a query's spelling of it, and quotes.
#[inline]
fn is_wrapping(byte: u8) -> bool {
    matches!(byte, 0..=b' ' | b'+' | b'"')
}

#[inline]
fn is_kept_last(byte: u8) -> bool {
    byte != b'=' && (byte > b'+' || !is_wrapping(byte))
}

/// What is left without wrapping at either end, and without base64 padding.
fn inside_wrapping(text: &[u8]) -> std::ops::Range<usize> {
    let end = text
        .iter()
        .rposition(|&byte| is_kept_last(byte))
        .map_or(0, |last| last + 1);
    text[..end]
        .iter()
        .take_while(|&&byte| is_wrapping(byte))
        .count()..end
}

/// Reads `\141` and `\a` as `a`, as Django and Flask do in a quoted cookie.
fn unescape(text: &mut [u8]) -> usize {
    let (mut read, mut length) = (0, 0);
    loop {
        let (byte, width) = match text[read..] {
            [
                b'\\',
                high @ b'0'..=b'3',
                middle @ b'0'..=b'7',
                low @ b'0'..=b'7',
                ..,
            ] => ((high & 7) << 6 | (middle & 7) << 3 | low & 7, 4),
            [b'\\', byte, ..] => (byte, 2),
            [byte, ..] => (byte, 1),
            [] => return length,
        };
        text[length] = byte;
        (read, length) = (read + width, length + 1);
    }
}

/// Decodes the `wanted` bytes until nothing is left to decode, in one pass: a credential that holds
/// `%41` is sent as it is in a header, and as `%2541` in a query.
fn percent_decode(text: &mut [u8], wanted: impl Fn(u8) -> bool) -> usize {
    let mut length = 0;
    for index in 0..text.len() {
        text[length] = text[index];
        length += 1;
        while let [.., b'%', high, low] = text[..length]
            && let Some(byte) = hex_pair(high, low).filter(|&byte| wanted(byte))
        {
            length -= 2;
            text[length - 1] = byte;
        }
    }
    length
}

/// Drops what base64 decoders ignore: all that follows the padding, characters outside the
/// alphabet, and the unused bits of the last character.
pub(super) fn canonical_base64(text: &mut [u8]) -> usize {
    const ALPHABET: &[u8; 64] = b"ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";
    let mut length = 0;
    for index in 0..text.len() {
        match text[index] {
            // Padding can only follow two or three characters of a group.
            b'=' if length % 4 >= 2 => break,
            byte if byte.is_ascii_alphanumeric() || matches!(byte, b'+' | b'/') => {
                text[length] = byte;
                length += 1;
            }
            _ => {}
        }
    }
    let used_bits = [0b11_1111, 0b11_1111, 0b11_0000, 0b11_1100][length % 4];
    if let Some(last) = text[..length].last_mut()
        && let Some(value) = memchr::memchr(*last, ALPHABET)
    {
        *last = ALPHABET[value & used_bits];
    }
    length
}
