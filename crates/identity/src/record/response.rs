//! What is kept of a response.

use super::key::SEAL_BYTES;
use limit_id_limiter::records::RESERVED_BYTES;

/// A header's name and value.
pub type Field<'a> = (&'a [u8], &'a [u8]);

/// Headers that are a secret, or true only of the moment or the message that carried them.
const NEVER_KEPT: [&str; 8] = [
    "Set-Cookie",
    "Upgrade",
    "Date",
    "Content-Length",
    "RateLimit",
    "RateLimit-Policy",
    "Idempotent-Replayed",
    "Idempotent-Body-Omitted",
];
const NEVER_KEPT_PREFIX: &str = "X-RateLimit-";
/// Headers that would mislead without the body.
const ABOUT_BODY: [&str; 6] = [
    "Content-Type",
    "Content-Encoding",
    "Content-Range",
    "Content-Digest",
    "Content-MD5",
    "Digest",
];

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Response<'a> {
    pub status: u16,
    /// `201 Created` as the upstream worded it, or empty.
    pub status_line: &'a [u8],
    /// Whether nginx is to make a relative `Location` absolute.
    pub completes_location: bool,
    pub headers: Vec<Field<'a>>,
    pub trailers: Vec<Field<'a>>,
    /// `None` if it was left out.
    pub body: Option<&'a [u8]>,
}

fn is_among(name: &[u8], names: &[&str]) -> bool {
    names
        .iter()
        .any(|other| name.eq_ignore_ascii_case(other.as_bytes()))
}

fn is_kept(name: &[u8]) -> bool {
    let prefix = name.get(..NEVER_KEPT_PREFIX.len());
    !is_among(name, &NEVER_KEPT)
        && !prefix.is_some_and(|prefix| is_among(prefix, &[NEVER_KEPT_PREFIX]))
}

impl<'a> Response<'a> {
    /// The forms in which to try to record this response, fullest first. Sealed, the last one takes
    /// no more than [`RESERVED_BYTES`].
    pub fn forms(mut self) -> impl Iterator<Item = Self> {
        self.headers.retain(|(name, _)| is_kept(name));
        self.trailers.retain(|(name, _)| is_kept(name));
        let whole = self.body.is_some().then(|| self.clone());
        if self.body != Some(&[]) {
            self.body = None;
            self.headers
                .retain(|(name, _)| !is_among(name, &ABOUT_BODY));
        }
        let bodiless = self.body.is_none().then(|| self.clone());
        whole
            .into_iter()
            .chain(bodiless)
            .chain(std::iter::once_with(|| self.least()))
    }

    /// The status, and as many headers as fit, `Location` first.
    fn least(mut self) -> Self {
        let mut headers = std::mem::take(&mut self.headers);
        headers.sort_by_key(|(name, _)| !is_among(name, &["Location"]));
        let mut least = Self {
            status_line: &[],
            trailers: Vec::new(),
            body: None,
            ..self
        };
        for header in headers {
            least.headers.push(header);
            if SEAL_BYTES + least.encoded_length() > RESERVED_BYTES {
                least.headers.pop();
            }
        }
        least
    }

    pub(super) fn encoded_length(&self) -> usize {
        let mut length = 0;
        self.write(&mut |bytes| length += bytes.len());
        length
    }

    pub(super) fn encode(&self, output: &mut Vec<u8>) {
        self.write(&mut |bytes| output.extend_from_slice(bytes));
    }

    fn write(&self, put: &mut impl FnMut(&[u8])) {
        let [low, high] = self.status.to_le_bytes();
        put(&[
            low,
            high,
            self.completes_location.into(),
            self.body.is_some().into(),
        ]);
        put_text(self.status_line, put);
        for fields in [&self.headers, &self.trailers] {
            put(&(fields.len() as u32).to_le_bytes());
            for (name, value) in fields {
                put_text(name, put);
                put_text(value, put);
            }
        }
        put(self.body.unwrap_or_default());
    }

    pub(super) fn decode(bytes: &'a [u8]) -> Option<Self> {
        let (&[low, high, completes_location, has_body], mut rest) = bytes.split_first_chunk()?;
        Some(Self {
            status: u16::from_le_bytes([low, high]),
            completes_location: completes_location != 0,
            status_line: take_text(&mut rest)?,
            headers: take_fields(&mut rest)?,
            trailers: take_fields(&mut rest)?,
            body: (has_body != 0).then_some(rest),
        })
    }
}

fn put_text(text: &[u8], put: &mut impl FnMut(&[u8])) {
    put(&(text.len() as u32).to_le_bytes());
    put(text);
}

fn take_length(bytes: &mut &[u8]) -> Option<usize> {
    Some(u32::from_le_bytes(*bytes.split_off(..4)?.first_chunk()?) as usize)
}

fn take_text<'a>(bytes: &mut &'a [u8]) -> Option<&'a [u8]> {
    let length = take_length(bytes)?;
    bytes.split_off(..length)
}

fn take_fields<'a>(bytes: &mut &'a [u8]) -> Option<Vec<Field<'a>>> {
    (0..take_length(bytes)?)
        .map(|_| Some((take_text(bytes)?, take_text(bytes)?)))
        .collect()
}
