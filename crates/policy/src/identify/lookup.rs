//! While a node is still copying a store's overrides or confirmed credentials, a request has its
//! own keys fetched ahead of the rest.

use super::{Caller, Failure, Identifier, Ids, applies, probe, sent_ids};
use crate::admission::Driver;
use crate::config::{Key, Limit, Zone, ZoneKey};
use std::cell::Cell;

/// What each node has a copy of.
#[derive(Clone, Copy)]
pub enum Copied<'r> {
    Overrides(&'r Zone),
    Confirmed(&'r Key),
}

impl PartialEq for Copied<'_> {
    fn eq(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Overrides(a), Self::Overrides(b)) => a.index == b.index,
            (Self::Confirmed(a), Self::Confirmed(b)) => a.index == b.index,
            _ => false,
        }
    }
}

/// The ids to fetch from a store. A request makes one for each copy at most.
pub struct Lookup<'r> {
    pub of: Copied<'r>,
    pub ids: &'r [u64],
    pub is_answered: Cell<bool>,
    earlier: Option<&'r Self>,
}

/// What must be fetched before the limit can be read. A request that cannot be identified needs
/// nothing, because the limit will find the same.
pub fn next_lookup<'r>(request: impl Driver<'r>, limit: &'r Limit) -> Option<&'r Lookup<'r>> {
    let zone = &*limit.zone;
    let keys = match &zone.counted {
        ZoneKey::Constant(_) => &[],
        ZoneKey::Key(key) => std::slice::from_ref(key),
        ZoneKey::Text(_, keys) => &keys[..],
    };
    // These go first, because they decide which id a request counts under.
    let confirmed = keys.iter().filter(|key| key.store.is_some());
    let mut copies = confirmed
        .map(|key| Copied::Confirmed(key))
        .chain([Copied::Overrides(zone)]);
    copies.find_map(|of| {
        if !request.is_loading(of) || find(request, of).is_some() {
            return None;
        }
        new_lookup(request, limit, of).ok()?
    })
}

/// Whether the request has asked the store for its overrides, and got no answer.
pub fn lacks_overrides<'r>(request: impl Driver<'r>, zone: &'r Zone) -> bool {
    find(request, Copied::Overrides(zone)).is_some_and(|it| !it.is_answered.get())
}

fn find<'r>(request: impl Driver<'r>, of: Copied<'r>) -> Option<&'r Lookup<'r>> {
    std::iter::successors(request.notes()?.lookups.get(), |it| it.earlier).find(|it| it.of == of)
}

#[cold]
fn new_lookup<'r>(
    request: impl Driver<'r>,
    limit: &'r Limit,
    of: Copied<'r>,
) -> Result<Option<&'r Lookup<'r>>, Failure<'r>> {
    if !applies(request, limit)? {
        return Ok(None);
    }
    for &variable in &limit.probed {
        probe(request, limit, variable)?;
    }
    let zone = &*limit.zone;
    let hasher = &zone.hasher;
    let sent = |key| sent_ids(Caller { request, hasher }, key);
    let ids = match of {
        Copied::Confirmed(key) => sent(key)?.as_slice().to_vec(),
        Copied::Overrides(_) => {
            let counted = Identifier::default().ids(request, &zone.counted, zone)?;
            // A block also holds for a credential that counts under its address.
            let unconfirmed = match &zone.counted {
                ZoneKey::Key(key) if key.confirmed.is_some() => sent(key).unwrap_or(Ids::None),
                _ => Ids::None,
            };
            [counted.as_slice(), unconfirmed.as_slice()].concat()
        }
    };
    if ids.is_empty() {
        return Ok(None);
    }
    let lookups = &request.notes_or_new()?.lookups;
    lookups.set(Some(request.put(Lookup {
        of,
        ids: request.copy(&ids)?,
        is_answered: Cell::new(false),
        earlier: lookups.get(),
    })?));
    Ok(lookups.get())
}
