//! The values that the client itself sent for a key. Every one counts, so a decoy buys nothing.

use super::{BodyReader, Caller, Failure, Ids};
use crate::config::Key;
use crate::{Body, OutOfMemory, View};
use limit_id_identity::{
    Class, MAX_VALUES, auth_name,
    body::{Fields, Found, Unreadable, check_headers},
    credential::Credential,
    fields::{form_decoded, same_header},
    spelling,
};

/// Up to [`MAX_VALUES`] ids.
pub(super) struct Distinct([u64; MAX_VALUES], usize);

impl Default for Distinct {
    fn default() -> Self {
        Self([0; MAX_VALUES], 0)
    }
}

impl Distinct {
    pub fn add(&mut self, id: u64) -> Result<(), Unreadable> {
        if !self.0[..self.1].contains(&id) {
            *self.0.get_mut(self.1).ok_or(Unreadable::TooManyValues)? = id;
            self.1 += 1;
        }
        Ok(())
    }

    pub fn into_ids<'r>(mut self, request: impl View<'r>) -> Result<Ids<'r>, OutOfMemory> {
        Ids::sorted(request, &mut self.0[..self.1])
    }
}

/// What a key that reads the body has found. The body never changes, so neither does this.
pub(super) struct BodyValues<'r> {
    key: &'r Key,
    ids: Result<Ids<'r>, Failure<'r>>,
    next: Option<&'r BodyValues<'r>>,
}

/// The ids of all that the client sent for the key, whether confirmed or not.
pub fn sent_ids<'r>(
    caller: Caller<'r, impl View<'r>>,
    key: &'r Key,
) -> Result<Ids<'r>, Failure<'r>> {
    if key.sent.body.is_some() {
        return caller
            .request
            .logged_ids(key)
            .map_or_else(|| remembered_ids(caller, key), Ok);
    }
    match key
        .takes_credentials_as_sent()
        .then(|| only_credential(caller.request, key))
        .flatten()
    {
        Some(b"") => Ok(Ids::None),
        Some(text) => Ok(Ids::One(caller.hasher.hash(Class::Sent, text))),
        None => all_ids(caller, key),
    }
}

/// The same without the values from the body, which are no credentials.
pub fn credential_ids<'r>(
    caller: Caller<'r, impl View<'r>>,
    key: &'r Key,
) -> Result<Ids<'r>, Failure<'r>> {
    if key.sent.body.is_none() {
        return sent_ids(caller, key);
    }
    let mut ids = Distinct::default();
    each_value(caller.request, key, None, &mut |value| {
        ids.add(caller.hasher.hash(Class::Sent, value))
    })?;
    Ok(ids.into_ids(caller.request)?)
}

/// The request's one credential, which is empty if it has none. `None` if there are several, or
/// if it is not in its canonical spelling.
#[inline]
pub(super) fn only_credential<'r>(request: impl View<'r>, key: &Key) -> Option<&'r [u8]> {
    let (mut only, mut count) = (Credential::default(), 0);
    each_credential(request, key, |_, credential| {
        (only, count) = (credential, count + 1)
    });
    (count == 0 || count == 1 && !only.needs_rewrite()).then_some(only.text())
}

fn all_ids<'r>(caller: Caller<'r, impl View<'r>>, key: &'r Key) -> Result<Ids<'r>, Failure<'r>> {
    let mut ids = Distinct::default();
    each_sent(caller.request, key, &mut |value| {
        ids.add(caller.hasher.hash(Class::Sent, value))
    })?;
    Ok(ids.into_ids(caller.request)?)
}

fn remembered_ids<'r>(
    caller: Caller<'r, impl View<'r>>,
    key: &'r Key,
) -> Result<Ids<'r>, Failure<'r>> {
    let bodies = &caller.request.notes_or_new()?.bodies;
    if let Some(known) = std::iter::successors(bodies.get(), |body| body.next)
        .find(|body| std::ptr::eq(body.key, key))
    {
        return known.ids;
    }
    let ids = all_ids(caller, key);
    if !matches!(ids, Err(Failure::NeedsBody(_))) {
        bodies.set(Some(caller.request.put(BodyValues {
            key,
            ids,
            next: bodies.get(),
        })?));
    }
    ids
}

/// How a source writes its values.
#[derive(Clone, Copy)]
enum Written<'t> {
    Header(&'t [u8]),
    Cookie(&'t [u8]),
    Query(&'t [u8]),
}

/// The values in headers, cookies and the query: each as it is written, and as a credential.
#[inline]
fn each_credential<'r>(
    request: impl View<'r>,
    key: &Key,
    mut found: impl FnMut(Written<'r>, Credential<'r>),
) {
    let sent = &key.sent;
    if let Some(value) = request.authorization().filter(|_| sent.authorization) {
        let credential = Credential::from_authorization(value);
        found(Written::Header(credential.text()), credential);
    }
    if !(sent.headers.is_empty() && sent.cookies.is_empty()) {
        for (name, value) in request.headers() {
            if sent
                .headers
                .iter()
                .any(|wanted| same_header(name, wanted.as_bytes()))
            {
                found(Written::Header(value), Credential::bare(value));
            } else if name.eq_ignore_ascii_case(b"cookie") {
                for value in sent
                    .cookies
                    .iter()
                    .flat_map(|cookie| cookie.in_cookies(value))
                {
                    found(Written::Cookie(value), Credential::bare(value));
                }
            }
        }
    }
    if !sent.args.is_empty() {
        for value in request
            .queries()
            .flat_map(|query| sent.args.iter().flat_map(move |arg| arg.in_query(query)))
        {
            found(Written::Query(value), Credential::bare(value));
        }
    }
}

/// Calls `found` with each value that the client sent for the key, in its one canonical spelling.
pub fn each_sent<'r>(
    request: impl View<'r>,
    key: &'r Key,
    found: &mut Found<'_>,
) -> Result<(), Failure<'r>> {
    each_value(request, key, key.sent.body.as_ref(), found)
}

fn each_value<'r>(
    request: impl View<'r>,
    key: &'r Key,
    body: Option<&Fields>,
    found: &mut Found<'_>,
) -> Result<(), Failure<'r>> {
    let mut result: Result<(), Failure<'r>> = Ok(());
    let found: &mut Found<'_> = if key.spelling.is_some() {
        &mut spelling::bounded(found)
    } else {
        found
    };
    each_credential(request, key, |written, credential| {
        // It is new in each request, and so would never meet a limit.
        let is_ignored = credential.is_signed() && key.address().is_some();
        if credential.is_signed() && !key.sent.auth_name && !key.has_met_signature.replace(true) {
            let counted = if is_ignored {
                "by its address"
            } else {
                "as a new caller"
            };
            let advice =
                "for AWS, Digest, Hawk and OAuth, write auth_name in place of authorization";
            request.fault(
                None,
                format_args!(
                    "\"${}\" met a scheme that signs each request, and so counts each {counted}; {advice}",
                    key.name
                ),
            );
        }
        if is_ignored {
            return;
        }
        result = result.and_then(|()| match key.spelling {
            Some(spelling) => Ok(spelling.each(written.decoded(request)?, found)?),
            None if credential.needs_rewrite() => Ok(unless_empty(
                credential.rewrite(request.copy(credential.text())?),
                found,
            )?),
            None => Ok(unless_empty(credential.text(), found)?),
        });
    });
    result?;
    let mut add = |value: &[u8]| each_spelling(key, value, found);
    if key.sent.auth_name {
        auth_name::in_header(request.authorization().unwrap_or_default(), &mut add)?;
        request
            .queries()
            .try_for_each(|query| auth_name::in_query(query, &mut add))?;
    }
    let Some(fields) = body else {
        return Ok(());
    };
    each_in_body(
        request,
        BodyReader {
            name: &key.name,
            max_body: key.max_body,
        },
        fields,
        &mut add,
    )
}

/// For a value without the wrapping of any source, as a body has it.
pub(super) fn each_spelling(
    key: &Key,
    value: &[u8],
    found: &mut Found<'_>,
) -> Result<(), Unreadable> {
    match (key.spelling, Credential::bare(value)) {
        (Some(spelling), _) => spelling.each(value, found),
        (None, credential) if credential.needs_rewrite() => {
            unless_empty(credential.rewrite(&mut credential.text().to_vec()), found)
        }
        (None, credential) => unless_empty(credential.text(), found),
    }
}

fn unless_empty(value: &[u8], found: &mut Found<'_>) -> Result<(), Unreadable> {
    if value.is_empty() {
        Ok(())
    } else {
        found(value)
    }
}

impl Written<'_> {
    /// As the application gets it.
    fn decoded<'r>(self, request: impl View<'r>) -> Result<&'r [u8], OutOfMemory> {
        let (Self::Header(text) | Self::Cookie(text) | Self::Query(text)) = self;
        let (decoded, mut length) = (request.copy(text)?, 0);
        let push = |byte| {
            // Decoding never lengthens a text.
            decoded[length] = byte;
            length += 1;
        };
        match self {
            Self::Header(_) => text.iter().copied().for_each(push),
            Self::Query(_) => form_decoded(text).for_each(push),
            // A plus sign in a cookie is no space.
            Self::Cookie(_) => text
                .split_inclusive(|&byte| byte == b'+')
                .flat_map(|piece| {
                    let before = piece.strip_suffix(b"+");
                    form_decoded(before.unwrap_or(piece)).chain(before.map(|_| b'+'))
                })
                .for_each(push),
        }
        Ok(&decoded[..length])
    }
}

pub(super) fn each_in_body<'r>(
    request: impl View<'r>,
    reader: BodyReader<'r>,
    fields: &Fields,
    found: &mut Found<'_>,
) -> Result<(), Failure<'r>> {
    request
        .queries()
        .try_for_each(|query| fields.read_query(query, found))?;
    if !request.has_body() {
        return Ok(());
    }
    with_body(request, reader, |body| {
        Ok(fields.read(request.content_type(), body, found)?)
    })
}

pub(super) fn with_body<'r, T>(
    request: impl View<'r>,
    reader: BodyReader<'r>,
    read: impl FnOnce(&[u8]) -> Result<T, Failure<'r>>,
) -> Result<T, Failure<'r>> {
    check_headers(request.headers())?;
    match request.body(reader.max_body) {
        Body::Whole(body) => read(&body),
        Body::TooLarge => Err(Unreadable::TooLarge {
            max_body: reader.max_body,
        }
        .into()),
        Body::Unread => Err(Failure::NeedsBody(reader)),
        Body::Gone => {
            request.fault(
                None,
                format_args!(
                    "\"${}\" needs the body, which has been passed on",
                    reader.name
                ),
            );
            Err(Failure::Misconfigured)
        }
    }
}
