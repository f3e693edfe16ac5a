//! What a Content-Type says. Its parameters are searched for, not parsed, since a lax parser finds
//! one where a strict parser sees the inside of another.

use super::{Result, Unreadable};

#[derive(Clone, Copy)]
pub enum Format {
    UrlEncoded,
    Multipart,
    Other,
    Unstated,
}

impl Format {
    pub fn of(content_type: &[u8]) -> Self {
        let starts_with =
            |essence: &[u8]| strip_word(content_type.trim_ascii_start(), essence).is_some();
        if starts_with(b"application/x-www-form-urlencoded") {
            Self::UrlEncoded
        } else if starts_with(b"multipart/form-data") {
            Self::Multipart
        } else if content_type.is_empty() {
            Self::Unstated
        } else {
            Self::Other
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Charset {
    Utf8,
    /// Some applications obey the label and others do not, so they agree only on ASCII.
    Legacy,
}

impl Charset {
    /// Checks the Content-Type of a request or of a part.
    pub fn of(content_type: &[u8]) -> Result<Self> {
        let Some(end) = memchr::memchr2(b';', b',', content_type) else {
            return Ok(Self::Utf8);
        };
        if content_type[end] == b',' {
            return Err(Unreadable::SeveralContentTypes);
        }
        after_each(&content_type[end..], b"charset").try_fold(
            Self::Utf8,
            |charset, rest| match rest.trim_ascii_start() {
                [b'=', value @ ..] => match &parameter_value(value)
                    .collect::<Vec<_>>()
                    .to_ascii_lowercase()[..]
                {
                    b"utf-8" | b"utf8" => Ok(charset),
                    b"us-ascii" | b"iso-8859-1" | b"windows-1252" => Ok(Self::Legacy),
                    _ => Err(Unreadable::Charset),
                },
                [b'*', ..] => Err(Unreadable::Charset),
                _ => Ok(charset),
            },
        )
    }

    pub fn check(self, value: &[u8]) -> Result<&[u8]> {
        if self == Self::Utf8 || value.is_ascii() {
            Ok(value)
        } else {
            Err(Unreadable::Charset)
        }
    }
}

/// The multipart boundary, if every parser would find the same one.
pub fn boundary(content_type: &[u8]) -> Option<String> {
    let boundary = multer::parse_boundary(str::from_utf8(content_type).ok()?).ok()?;
    let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"'()+_,-./:=?*".contains(&byte);
    // PHP takes what follows the first `=` after the word, wherever that stands.
    let is_only = after_each(content_type, b"boundary")
        .enumerate()
        .all(|(index, rest)| {
            let first = rest.iter().find(|byte| b"=;".contains(byte));
            if index == 0 {
                rest.starts_with(b"=")
            } else {
                first != Some(&b'=')
            }
        });
    (is_only && !boundary.is_empty() && boundary.bytes().all(is_allowed)).then_some(boundary)
}

/// What follows each occurrence of `word`, in any case.
pub fn after_each<'t>(text: &'t [u8], word: &'static [u8]) -> impl Iterator<Item = &'t [u8]> {
    memchr::memchr2_iter(word[0], word[0].to_ascii_uppercase(), text)
        .filter_map(|at| strip_word(&text[at..], word))
}

/// The value that starts `text`, without its quotes and backslashes. PHP accepts single quotes.
pub fn parameter_value(text: &[u8]) -> impl Iterator<Item = u8> {
    let (ends, value): (&[u8], _) = match text.trim_ascii_start() {
        [b'"', value @ ..] => (b"\"\r", value),
        [b'\'', value @ ..] => (b"'\r", value),
        value => (b";, \t\r", value),
    };
    value
        .iter()
        .copied()
        .take_while(move |byte| !ends.contains(byte))
        .filter(|&byte| byte != b'\\')
}

fn strip_word<'t>(text: &'t [u8], word: &[u8]) -> Option<&'t [u8]> {
    text.split_at_checked(word.len())
        .filter(|(start, _)| start.eq_ignore_ascii_case(word))
        .map(|(_, rest)| rest)
}
