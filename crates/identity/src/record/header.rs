//! The `Idempotency-Key` header: a quoted string (RFC 8941), as the draft has it, or bare text.

pub const MAX_KEY_LENGTH: usize = 255;

/// Each message tells the client what to send instead.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum MalformedKey {
    #[error("The Idempotency-Key is empty. Send a unique value, such as a UUID.")]
    Empty,
    #[error(
        "The Idempotency-Key is longer than {MAX_KEY_LENGTH} characters. Send a shorter one, such as a UUID."
    )]
    TooLong,
    #[error(
        "The Idempotency-Key has a character that is not printable ASCII. Send a value such as a UUID."
    )]
    NotPrintable,
    #[error(
        "The Idempotency-Key starts with a quote but is not one quoted string. Send it bare, or quote all of it."
    )]
    BadQuoting,
    #[error("The request has several different Idempotency-Key headers. Send one.")]
    Several,
}

/// The key in a request's `Idempotency-Key` headers, if it has any. Quoted or bare, it is the same
/// key.
pub fn parse_key<'h>(
    values: impl IntoIterator<Item = &'h [u8]>,
) -> Result<Option<Vec<u8>>, MalformedKey> {
    values.into_iter().try_fold(None, |first, value| {
        let key = parse_value(value.trim_ascii())?;
        if first.is_some_and(|first| first != key) {
            Err(MalformedKey::Several)
        } else {
            Ok(Some(key))
        }
    })
}

fn parse_value(value: &[u8]) -> Result<Vec<u8>, MalformedKey> {
    if !value.iter().all(|byte| (b' '..=b'~').contains(byte)) {
        return Err(MalformedKey::NotPrintable);
    }
    let key = match value {
        [b'"', rest @ ..] => unquote(rest).ok_or(MalformedKey::BadQuoting)?,
        bare => bare.to_vec(),
    };
    match key.len() {
        0 => Err(MalformedKey::Empty),
        1..=MAX_KEY_LENGTH => Ok(key),
        _ => Err(MalformedKey::TooLong),
    }
}

/// `text` follows the opening quote.
fn unquote(mut text: &[u8]) -> Option<Vec<u8>> {
    let mut key = Vec::new();
    loop {
        let (byte, rest) = match text {
            [b'"'] => return Some(key),
            [b'\\', byte @ (b'"' | b'\\'), rest @ ..] => (byte, rest),
            [] | [b'"' | b'\\', ..] => return None,
            [byte, rest @ ..] => (byte, rest),
        };
        key.push(*byte);
        text = rest;
    }
}
