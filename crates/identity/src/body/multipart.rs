//! `multipart/form-data`. Parsers agree on a well-formed body and on little else, so beside
//! multer's reading we check that the raw text leaves room for no other.

use std::convert::Infallible;
use std::future::ready;

use futures_util::{FutureExt, stream};
use memchr::{memchr, memchr_iter, memmem};
use multer::{Field, Multipart};

use super::Result;
use super::Unreadable::{self, MalformedMultipart};
use super::content_type::{self, Charset, after_each, parameter_value};
use crate::fields::{FieldName, form_decoded, significant};

/// Django, Flask and Go stop here too. A part costs far more to read than its bytes do.
const MAX_PARTS: usize = 1000;

/// Of all parts together. Headers cost far more to read than values do.
const MAX_HEADERS_LENGTH: usize = 512 << 10;

const BROKEN: Unreadable =
    MalformedMultipart("a part is cut short, has a bad header, or does not end its lines in CRLF");
const STRAY_BOUNDARY: Unreadable =
    MalformedMultipart("its boundary or a part's header stands outside its place");

/// Calls `found` with each part that has one of `names`, and with the index of that name.
pub fn read(
    names: &[FieldName],
    content_type: &[u8],
    body: &[u8],
    mut found: impl FnMut(usize, &[u8]) -> Result<()>,
) -> Result<()> {
    let boundary = content_type::boundary(content_type).ok_or(MalformedMultipart(
        "Content-Type does not name exactly one valid boundary",
    ))?;
    let delimiter = format!("--{boundary}");
    let mut start = 0;
    let mut raw_parts = memmem::find_iter(body, &delimiter)
        .chain([body.len()])
        .map(|end| &body[std::mem::replace(&mut start, end + delimiter.len())..end]);
    // Django reads the text before the first boundary, and after the last, as parts.
    let is_plain_text = |text: Option<&[u8]>| text.is_some_and(|text| memchr(b':', text).is_none());
    if !is_plain_text(raw_parts.next()) {
        return Err(STRAY_BOUNDARY);
    }

    let mut form = Multipart::new(
        stream::once(ready(Ok::<_, Infallible>(body.to_vec()))),
        boundary,
    );
    let mut headers_length = 0;
    while let Some(part) = at_once(form.next_field())? {
        if part.index() == MAX_PARTS {
            return Err(MalformedMultipart("it has more than 1000 parts"));
        }
        let head = raw_parts
            .next()
            .and_then(|raw| head_of(raw, &part))
            .ok_or(BROKEN)?;
        headers_length += head.len();
        if headers_length > MAX_HEADERS_LENGTH {
            return Err(MalformedMultipart("its parts have over 512 KiB of headers"));
        }
        if let Some(index) = which_name(head, names)? {
            found(index, charset_of(&part)?.check(&at_once(part.bytes())?)?)?;
        }
    }
    if is_plain_text(raw_parts.next()) && raw_parts.next().is_none() {
        Ok(())
    } else {
        Err(STRAY_BOUNDARY)
    }
}

/// The whole body is at hand, so multer never has to wait.
fn at_once<T>(step: impl Future<Output = multer::Result<T>>) -> Result<T> {
    step.now_or_never().and_then(Result::ok).ok_or(BROKEN)
}

/// The raw header lines of a part, if multer kept each one: of a repeated header it keeps the last.
fn head_of<'t>(raw: &'t [u8], part: &Field<'_>) -> Option<&'t [u8]> {
    let head = &raw[..memmem::find(raw, b"\r\n\r\n")?];
    let line_starts = || memchr_iter(b'\n', head);
    (line_starts().count() == part.headers().len()
        && line_starts().all(|at| head[..at].ends_with(b"\r")))
    .then_some(head)
}

/// Which of `names` the part has. Some parsers take a `name=` from anywhere in its headers.
fn which_name(head: &[u8], names: &[FieldName]) -> Result<Option<usize>> {
    const MAX_NAMES: usize = 8;
    let is_parameter = |rest: &&[u8]| {
        let before = &head[..head.len() - rest.len() - b"name".len()];
        !before.last().is_some_and(u8::is_ascii_alphabetic)
            && matches!(rest.trim_ascii_start(), [b'=' | b'*', ..])
    };
    let candidates: Vec<_> = after_each(head, b"name")
        .filter(is_parameter)
        .take(MAX_NAMES + 1)
        .collect();
    if !(1..=MAX_NAMES).contains(&candidates.len()) {
        return Err(MalformedMultipart("a part has no name, or many"));
    }
    candidates.iter().try_fold(None, |index, rest| {
        let value = rest
            .trim_ascii_start()
            .strip_prefix(b"=")
            .ok_or(MalformedMultipart("a part has an encoded name"))?;
        let name: Vec<u8> = parameter_value(value).collect();
        let readings: [Vec<u8>; 2] = [
            significant(name.iter().copied()).collect(),
            significant(form_decoded(&name)).collect(),
        ];
        let is_it =
            |wanted: &FieldName| readings.iter().any(|it| wanted.matches(it.iter().copied()));
        Ok(index.or_else(|| names.iter().position(is_it)))
    })
}

fn charset_of(part: &Field<'_>) -> Result<Charset> {
    let header = |name: &str| {
        part.headers()
            .get(name)
            .map(|value| value.as_bytes().trim_ascii())
    };
    let is_plain = |encoding: &[u8]| {
        ["7bit", "8bit", "binary"]
            .iter()
            .any(|plain| encoding.eq_ignore_ascii_case(plain.as_bytes()))
    };
    if !header("content-transfer-encoding").is_none_or(is_plain) {
        return Err(MalformedMultipart(
            "a field has a Content-Transfer-Encoding",
        ));
    }
    Charset::of(header("content-type").unwrap_or_default())
}
