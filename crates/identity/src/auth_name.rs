//! Who a credential claims to be. Every name that a server might read is given, so a decoy buys
//! nothing.

use crate::body::{Found, Unreadable};
use crate::credential::canonical_base64;
use crate::fields::form_decoded;
use base64::Engine;
use base64::engine::general_purpose::STANDARD_NO_PAD;

/// Where a signed URL has the name, and whether a scope follows it.
const IN_QUERY: [(&[u8], bool); 3] = [
    (b"X-Amz-Credential", true),
    (b"AWSAccessKeyId", false),
    (b"oauth_consumer_key", false),
];

/// The scheme in lower case, and the rest.
fn split(header: &[u8]) -> (Vec<u8>, &[u8]) {
    let header = header.trim_ascii();
    let (scheme, rest) = header.split_at(
        header
            .iter()
            .position(u8::is_ascii_whitespace)
            .unwrap_or(header.len()),
    );
    (scheme.to_ascii_lowercase(), rest.trim_ascii_start())
}

fn before(end: u8, text: &[u8]) -> &[u8] {
    text.split(|&byte| byte == end).next().unwrap_or_default()
}

/// Whether the text after this scheme differs with each request.
pub(super) fn signs_each_request(scheme: &[u8], rest: &[u8]) -> bool {
    let starts = |start: &[u8]| {
        scheme
            .get(..start.len())
            .is_some_and(|it| it.eq_ignore_ascii_case(start))
    };
    let schemes: [&[u8]; 7] = [
        b"aws",
        b"goog",
        b"digest",
        b"hawk",
        b"hmac",
        b"signature",
        b"sharedkey",
    ];
    !rest.is_empty() && schemes.into_iter().any(starts)
        || starts(b"oauth") && memchr::memmem::find(rest, b"oauth_signature").is_some()
}

pub fn in_header(header: &[u8], found: &mut Found<'_>) -> Result<(), Unreadable> {
    let (scheme, rest) = split(header);
    let mut each = |wanted: &[u8], part: fn(&[u8]) -> &[u8]| {
        parameters(rest)
            .filter(|(name, _)| name.eq_ignore_ascii_case(wanted))
            .try_for_each(|(_, value)| found(part(&value)))
    };
    match &scheme[..] {
        b"basic" => {
            let mut encoded = rest.to_vec();
            let length = canonical_base64(&mut encoded);
            // Lenient decoders pass over one last character that makes no byte.
            let decoded = STANDARD_NO_PAD.decode(&encoded[..length - usize::from(length % 4 == 1)]);
            found(before(b':', &decoded.unwrap_or_default()))
        }
        b"digest" => {
            each(b"username", |name| name)?;
            each(b"username*", |extended| {
                extended
                    .splitn(3, |&byte| byte == b'\'')
                    .last()
                    .unwrap_or_default()
            })
        }
        b"oauth" => each(b"oauth_consumer_key", |name| name),
        b"hawk" => each(b"id", |name| name),
        b"aws" => found(before(b':', rest)),
        _ if scheme.starts_with(b"aws4-") => {
            // It has no quotes, so none may hide the key.
            let places = memchr::memmem::find_iter(&rest.to_ascii_lowercase(), b"credential=")
                .collect::<Vec<_>>();
            let key = |place: usize| {
                rest[place + "credential=".len()..]
                    .trim_ascii_start()
                    .split(|byte| b"/,= ".contains(byte))
                    .next()
            };
            places.into_iter().filter_map(key).try_for_each(found)
        }
        _ => Ok(()),
    }
}

pub fn in_query(query: &[u8], found: &mut Found<'_>) -> Result<(), Unreadable> {
    for pair in query.split(|&byte| byte == b'&') {
        let name = before(b'=', pair);
        let is_named = |(wanted, _): &(&[u8], bool)| {
            form_decoded(name)
                .map(|it| it.to_ascii_lowercase())
                .eq(wanted.iter().map(u8::to_ascii_lowercase))
        };
        if let Some((_, has_scope)) = IN_QUERY.into_iter().find(is_named) {
            let value: Vec<u8> =
                form_decoded(pair.get(name.len() + 1..).unwrap_or_default()).collect();
            found(if has_scope {
                before(b'/', &value)
            } else {
                &value
            })?;
        }
    }
    Ok(())
}

/// `name=value` and `name="value"`, between commas or spaces.
fn parameters(mut text: &[u8]) -> impl Iterator<Item = (&[u8], Vec<u8>)> {
    let is_gap = |byte: &u8| *byte == b',' || byte.is_ascii_whitespace();
    std::iter::from_fn(move || {
        let (start, rest) = text.split_at(memchr::memchr(b'=', text)?);
        let name = start.trim_ascii_end().rsplit(is_gap).next()?;
        let rest = rest[1..].trim_ascii_start();
        let mut bytes = rest.iter();
        let mut value = Vec::new();
        if rest.starts_with(b"\"") {
            bytes.next();
            while let Some(&byte) = bytes.next().filter(|&&byte| byte != b'"') {
                value.extend(if byte == b'\\' {
                    bytes.next().copied()
                } else {
                    Some(byte)
                });
            }
        } else {
            value.extend(bytes.by_ref().take_while(|byte| !is_gap(byte)));
        }
        text = bytes.as_slice();
        Some((name, value))
    })
}
