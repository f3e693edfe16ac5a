//! The value in text that was copied from a request, a log or a mail.

use crate::identity::Identity;
use crate::nginx::Request;
use crate::tokens;
use limit_id_policy::config::Key;

/// Each is compared with every variable.
const MAX_COOKIES: usize = 200;

/// Without quotes, line breaks, and the name of a header, cookie or argument that is read.
pub fn unwrapped(request: Request<'_>, whole: &[u8]) -> Vec<u8> {
    let text = unquoted(whole);
    let text = header_value(request, text).unwrap_or(text);
    let text = unquoted(pair_value(request, text).unwrap_or(text));
    let is_token = |text: &[u8]| tokens::check(request.cycle(), text).is_some();
    // A browser pastes a line break as a space.
    let mut words = text.split(u8::is_ascii_whitespace).peekable();
    let scheme = words.next_if(|it| it.eq_ignore_ascii_case(b"bearer"));
    let joined = words.collect::<Vec<_>>().concat();
    let value = if is_token(&joined) {
        scheme.map_or(joined.clone(), |it| [it, b" ", &joined].concat())
    } else {
        text.iter()
            .copied()
            .filter(|it| !b"\r\n".contains(it))
            .collect()
    };
    if value.is_empty() {
        whole.to_vec()
    } else {
        value
    }
}

fn unquoted(text: &[u8]) -> &[u8] {
    match text.trim_ascii() {
        [b'"', inner @ .., b'"'] | [b'\'', inner @ .., b'\''] => inner.trim_ascii(),
        text => text,
    }
}

fn split_at(text: &[u8], separator: u8) -> Option<(&[u8], &[u8])> {
    let at = memchr::memchr(separator, text)?;
    Some((text[..at].trim_ascii(), text[at + 1..].trim_ascii()))
}

fn keys(request: Request<'_>) -> impl Iterator<Item = &Key> {
    request
        .main_conf::<Identity>()
        .keys
        .iter()
        .map(|key| &**key)
}

/// Of `NAME: VALUE`.
fn header_value<'t>(request: Request<'_>, text: &'t [u8]) -> Option<&'t [u8]> {
    // These start a label, whatever headers there are.
    let is_label = [&b"user:"[..], b"ip:", b"hash:"]
        .iter()
        .any(|it| text.starts_with(it));
    let (name, value) = split_at(text, b':').filter(|_| !is_label)?;
    let is_it = |header: &str| name.eq_ignore_ascii_case(header.as_bytes());
    let in_variable = name.iter().map(|&it| if it == b'-' { b'_' } else { it });
    let is_read = is_it("authorization")
        || is_it("cookie")
        || keys(request).any(|key| key.sent.headers.iter().any(|it| is_it(it)))
        || request.has_variable(
            &b"http_"
                .iter()
                .copied()
                .chain(in_variable)
                .collect::<Vec<_>>(),
        );
    is_read.then_some(value)
}

/// Of the first `NAME=VALUE` that is read, as a `Cookie` header has several.
fn pair_value<'t>(request: Request<'_>, text: &'t [u8]) -> Option<&'t [u8]> {
    let is_read = |name: &[u8]| {
        let mut fields =
            keys(request).flat_map(|key| key.sent.cookies.iter().chain(&key.sent.args));
        fields.any(|it| it.matches(name.iter().copied()))
            || [&b"cookie_"[..], b"arg_"]
                .iter()
                .any(|it| request.has_variable(&[*it, name].concat()))
    };
    let pairs = text
        .split(|&it| it == b';')
        .filter_map(|it| split_at(it, b'='));
    pairs
        .take(MAX_COOKIES)
        .find(|(name, value)| !value.is_empty() && is_read(name))
        .map(|(_, value)| value)
}
