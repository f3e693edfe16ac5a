//! How an id is shown: `user:alice`, `ip:203.0.113.7` or `hash:9f2c41d07be35a68`.
//!
//! A passing request needs only ids, so the label is worked out afterwards from the source that
//! gives the same id.

use super::key::network;
use crate::answer::{Scope, Text};
use crate::config::{Key, Source, Zone, ZoneKey};
use crate::{OutOfMemory, View};
use limit_id_identity::{Class, Hasher, Network, Prefixes, hash_label, spelling::Spelling};
use limit_id_limiter::keyval::MAX_LABEL;
use std::borrow::Cow;
use std::fmt::Write;
use std::net::IpAddr;

/// For any address or hash, and nearly any name.
const SPACE: [u8; 96] = [0; 96];

pub(super) enum Label<'r> {
    User(Cow<'r, [u8]>),
    Address(Network),
    Hash(u64),
}

impl<'r> Label<'r> {
    pub fn of_key(request: impl View<'r>, key: &Key, hasher: &Hasher, id: u64) -> Self {
        let from = |source: &Source| match *source {
            Source::Address(prefixes) => Some(network(request, prefixes))
                .filter(|network| network.id(hasher) == id)
                .map(Self::Address),
            Source::User(variable) => {
                let name = user_name(request.variable(variable), key.spelling)?;
                (hasher.hash(Class::User, &name) == id).then_some(Self::User(name))
            }
            Source::Sent => None,
        };
        key.sources.iter().find_map(from).unwrap_or(Self::Hash(id))
    }

    /// A destination is somebody's mailbox or number, which logs and lists do not show.
    fn of_zone(request: impl View<'r>, zone: &Zone, id: u64) -> Self {
        match &zone.counted {
            _ if zone.scope == Scope::Destination => Self::Hash(id),
            ZoneKey::Key(key) => Self::of_key(request, key, &zone.hasher, id),
            ZoneKey::Text(template, _) => {
                let text = request.evaluate(template).unwrap_or_default();
                address_in(text, request.client_address())
                    .filter(|_| zone.hasher.hash(Class::Text, text) == id)
                    .map_or(Self::Hash(id), Self::Address)
            }
            ZoneKey::Constant(_) => Self::Hash(id),
        }
    }

    fn put(&self, text: &mut Text<'_>) {
        match self {
            Self::User(name) => _ = text.put("user:").put(name),
            // `Text` never fails.
            Self::Address(network) => _ = write!(text, "ip:{network}"),
            Self::Hash(id) => _ = text.put(hash_label(*id)),
        }
    }

    pub fn in_pool(&self, request: impl View<'r>) -> Result<&'r [u8], OutOfMemory> {
        let room = match self {
            Self::User(name) if name.len() > SPACE.len() - "user:".len() => {
                request.copy(&[b"user:", &**name].concat())?
            }
            _ => request.copy(&SPACE)?,
        };
        let mut text = Text::new(room);
        self.put(&mut text);
        Ok(text.take())
    }
}

/// The address that a zone's text is: the `client`'s in binary, one that is written out, or a key's
/// label. Any other text may be a credential.
pub fn address_in(text: &[u8], client: Option<IpAddr>) -> Option<Network> {
    let is_binary = |address: &IpAddr| match address {
        IpAddr::V4(address) => address.octets() == text,
        IpAddr::V6(address) => address.octets() == text,
    };
    if let Some(client) = client.filter(is_binary) {
        return Some(Network::of(client, Prefixes::whole()));
    }
    Network::parse(str::from_utf8(text.strip_prefix(b"ip:").unwrap_or(text)).ok()?)
}

/// Mail addresses and phone numbers are never shown.
pub(super) fn user_name(value: &[u8], spelling: Option<Spelling>) -> Option<Cow<'_, [u8]>> {
    match spelling {
        None => Some(value.into()),
        Some(Spelling::Lower) => {
            let mut name = Vec::new();
            let mut keep = |lower: &[u8]| {
                name.extend_from_slice(lower);
                Ok(())
            };
            Spelling::Lower.each(value, &mut keep).ok()?;
            Some(name.into())
        }
        Some(_) => None,
    }
}

pub fn label_of<'r>(request: impl View<'r>, zone: &Zone, id: u64) -> Result<&'r [u8], OutOfMemory> {
    Label::of_zone(request, zone, id).in_pool(request)
}

pub fn put_label<'r>(room: &mut [u8], request: impl View<'r>, zone: &Zone, id: u64) {
    Label::of_zone(request, zone, id).put(&mut Text::new(room));
}

/// As a keyval keeps it: empty for a key that is shown by its hash.
pub fn kept_label<'r>(request: impl View<'r>, zone: &Zone, id: u64) -> &'r str {
    let label = label_of(request, zone, id)
        .ok()
        .and_then(|label| str::from_utf8(label).ok());
    label
        .filter(|label| label.len() <= MAX_LABEL && !label.starts_with("hash:"))
        .unwrap_or_default()
}
