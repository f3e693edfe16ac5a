//! A key's sources, tried in order.

use super::sent::{Distinct, sent_ids};
use super::{Failure, Ids};
use crate::View;
use crate::config::{Key, Source};
use limit_id_identity::spelling::bounded;
use limit_id_identity::{Class, Hasher, Network, Prefixes};
use std::net::Ipv4Addr;

/// A request, with what it takes to tell who sent it.
#[derive(Clone, Copy)]
pub struct Caller<'r, V> {
    pub request: V,
    pub hasher: &'r Hasher,
}

/// Which of the ids that the client sent for a key were confirmed when its variable was first read.
pub(super) struct Confirmed<'r> {
    key: &'r Key,
    sent: Ids<'r>,
    ids: Ids<'r>,
    next: Option<&'r Confirmed<'r>>,
}

#[inline]
pub fn key_ids<'r>(
    caller: Caller<'r, impl View<'r>>,
    key: &'r Key,
) -> Result<Ids<'r>, Failure<'r>> {
    ids_by(caller, key, confirmed_ids)
}

/// For the key's variable, whose length nginx measures before it reads it again to copy it. Another
/// worker may confirm a credential in between, so the request keeps its first answer.
pub(super) fn steady_key_ids<'r>(
    caller: Caller<'r, impl View<'r>>,
    key: &'r Key,
) -> Result<Ids<'r>, Failure<'r>> {
    ids_by(caller, key, |caller, key| {
        let (notes, sent) = (
            &caller.request.notes_or_new()?.confirmed,
            sent_ids(caller, key)?,
        );
        let mut all = std::iter::successors(notes.get(), |known| known.next);
        if let Some(known) = all
            .find(|known| std::ptr::eq(known.key, key) && known.sent.as_slice() == sent.as_slice())
        {
            return Ok(known.ids);
        }
        let ids = confirmed_ids(caller, key)?;
        notes.set(Some(caller.request.put(Confirmed {
            key,
            sent,
            ids,
            next: notes.get(),
        })?));
        Ok(ids)
    })
}

#[inline]
fn ids_by<'r, V: View<'r>>(
    caller: Caller<'r, V>,
    key: &'r Key,
    confirmed_ids: impl Fn(Caller<'r, V>, &'r Key) -> Result<Ids<'r>, Failure<'r>>,
) -> Result<Ids<'r>, Failure<'r>> {
    if let Some(ids) = caller.request.logged_ids(key) {
        return Ok(ids);
    }
    for source in &key.sources {
        let ids = match *source {
            Source::Address(prefixes) => {
                return Ok(Ids::One(
                    network(caller.request, prefixes).id(caller.hasher),
                ));
            }
            Source::User(variable) => user_ids(caller, key, caller.request.variable(variable))?,
            Source::Sent if key.confirmed.is_some() => confirmed_ids(caller, key)?,
            Source::Sent => sent_ids(caller, key)?,
        };
        if !matches!(ids, Ids::None) {
            return Ok(ids);
        }
    }
    if key.if_missing.is_some() && !is_preflight(caller.request) {
        Err(Failure::Missing(key))
    } else {
        Ok(Ids::None)
    }
}

/// A browser's CORS preflight can carry no credential and no body. Refusing it would refuse the
/// request that has them.
#[inline]
pub fn is_preflight<'r>(request: impl View<'r>) -> bool {
    request.method() == b"OPTIONS"
        && !request.has_body()
        && request
            .headers()
            .any(|(name, _)| name.eq_ignore_ascii_case(b"Access-Control-Request-Method"))
}

/// All clients on Unix sockets count as one address.
#[inline(always)]
pub(crate) fn network<'r>(request: impl View<'r>, prefixes: Prefixes) -> Network {
    Network::of(
        request
            .client_address()
            .unwrap_or(Ipv4Addr::UNSPECIFIED.into()),
        prefixes,
    )
}

pub(super) fn user_ids<'r>(
    caller: Caller<'r, impl View<'r>>,
    key: &Key,
    value: &[u8],
) -> Result<Ids<'r>, Failure<'r>> {
    match key.spelling {
        _ if value.is_empty() => Ok(Ids::None),
        None => Ok(Ids::One(caller.hasher.hash(Class::User, value))),
        Some(spelling) => {
            let mut ids = Distinct::default();
            spelling.each(
                value,
                &mut bounded(&mut |value| ids.add(caller.hasher.hash(Class::User, value))),
            )?;
            Ok(ids.into_ids(caller.request)?)
        }
    }
}

fn confirmed_ids<'r>(
    caller: Caller<'r, impl View<'r>>,
    key: &'r Key,
) -> Result<Ids<'r>, Failure<'r>> {
    let mut ids = Distinct::default();
    for &id in sent_ids(caller, key)?
        .as_slice()
        .iter()
        .filter(|&&id| caller.request.is_confirmed(key, id))
    {
        ids.add(id)?;
    }
    Ok(ids.into_ids(caller.request)?)
}
