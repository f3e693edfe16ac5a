//! One spelling for each credential, whichever source carried it.

use super::fields::hex_pair;

/// A credential as it was sent, without the wrapping that its source adds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Credential<'t> {
    text: &'t [u8],
    is_basic: bool,
}

impl<'t> Credential<'t> {
    /// From a header, cookie or query argument.
    #[inline]
    pub fn bare(value: &'t [u8]) -> Self {
        Self { text: unwrap(value), is_basic: false }
    }

    /// From an Authorization header. A value with no scheme is all credential.
    #[inline]
    pub fn from_authorization(value: &'t [u8]) -> Self {
        if let Some(token) = value.strip_prefix(b"Bearer ") {
            return Self::bare(token);
        }
        let value = value.trim_ascii();
        let (scheme, rest) = value.split_at(value.iter().position(u8::is_ascii_whitespace).unwrap_or(value.len()));
        let is_basic = scheme.eq_ignore_ascii_case(b"basic");
        let has_scheme = !rest.is_empty() || is_basic || scheme.eq_ignore_ascii_case(b"bearer");
        Self { text: unwrap(if has_scheme { rest } else { value }), is_basic }
    }

    /// The text as it was sent, which is also the canonical one unless [`Self::needs_rewrite`].
    #[inline]
    pub fn text(self) -> &'t [u8] {
        self.text
    }

    #[inline]
    pub fn needs_rewrite(self) -> bool {
        self.is_basic || memchr::memchr2(b'%', b' ', self.text).is_some()
    }

    /// Turns `copy`, a copy of [`Self::text`], into the canonical spelling.
    pub fn rewrite(self, copy: &mut [u8]) -> &[u8] {
        let mut length = decode_fully(copy);
        if self.is_basic {
            length = canonical_base64(&mut copy[..length]);
        }
        let copy = &mut copy[..length];
        // A query writes a space as a plus sign, and base64 in a query often leaves its plus signs bare.
        let inner = copy.len() - copy.trim_ascii_start().len()..copy.trim_ascii_end().len();
        copy.get_mut(inner).into_iter().flatten().filter(|byte| **byte == b' ').for_each(|byte| *byte = b'+');
        unwrap(copy)
    }
}

/// Drops white space, quotes and base64 padding from the ends.
#[inline]
fn unwrap(mut text: &[u8]) -> &[u8] {
    while let [..=b' ' | b'"', rest @ ..] = text {
        text = rest;
    }
    while let [rest @ .., ..=b' ' | b'"' | b'='] = text {
        text = rest;
    }
    text
}

/// Percent-decodes until nothing is left to decode, in one pass: a credential that holds `%41` is
/// sent as it is in a header, and as `%2541` in a query.
fn decode_fully(text: &mut [u8]) -> usize {
    let mut length = 0;
    for index in 0..text.len() {
        text[length] = text[index];
        length += 1;
        while let [.., b'%', high, low] = text[..length]
            && let Some(byte) = hex_pair(high, low)
        {
            length -= 2;
            text[length - 1] = byte;
        }
    }
    length
}

/// Drops what base64 decoders ignore: all that follows the padding, characters outside the
/// alphabet, and the unused bits of the last character.
fn canonical_base64(text: &mut [u8]) -> usize {
    const ALPHABET: &[u8; 64] = b"ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";
    let mut length = 0;
    for index in 0..memchr::memchr(b'=', text).unwrap_or(text.len()) {
        text[length] = text[index];
        length += usize::from(text[index].is_ascii_alphanumeric() || b"+/-_".contains(&text[index]));
    }
    let used_bits = [0b11_1111, 0b11_1111, 0b11_0000, 0b11_1100][length % 4];
    if let Some(last) = text[..length].last_mut()
        && let Some(value) = memchr::memchr(*last, ALPHABET)
    {
        *last = ALPHABET[value & used_bits];
    }
    length
}
