//! The quickest way to a zone's id, for a request that has just one, as nearly all do.

use super::key::network;
use super::sent::only_credential;
use super::{Identifier, Ids};
use crate::config::{Counted, Key, Source, Zone};
use crate::nginx::Request;
use limit_id_engine::identity::{Class, Hasher, Prefixes};

#[derive(Clone, Copy)]
pub enum Found {
    One(u64),
    Nothing,
    /// Several values, or a failure.
    Unusual,
}

#[repr(u8)]
pub enum Reader {
    Constant(u64),
    /// The key that was read last.
    Again,
    Address(Prefixes, &'static Hasher),
    /// A key that starts with credentials that count as they are.
    Credential(&'static Key, &'static Zone),
    Any(&'static Zone),
}

impl Reader {
    /// For zones that are read in this order.
    pub fn for_zones(zones: impl Iterator<Item = &'static Zone>) -> impl Iterator<Item = Self> {
        let mut latest = None;
        zones.map(move |zone| match zone.counted {
            Counted::Constant(id) => Self::Constant(id),
            Counted::Key(key) if latest.replace(key).is_some_and(|latest| std::ptr::eq(latest, key)) => Self::Again,
            Counted::Key(key) => match key.sources.first() {
                Some(&Source::Address(prefixes)) => Self::Address(prefixes, zone.hasher),
                Some(Source::Sent) if key.takes_credentials_as_sent() && key.confirmed.get().is_none() => {
                    Self::Credential(key, zone)
                }
                _ => Self::Any(zone),
            },
            Counted::Text(..) => {
                latest = None;
                Self::Any(zone)
            }
        })
    }

    #[inline(always)]
    pub fn read(&self, request: Request<'_>, latest: &mut Found) -> Found {
        *latest = match *self {
            Self::Constant(id) => return Found::One(id),
            Self::Again => *latest,
            Self::Address(prefixes, hasher) => Found::One(network(request, prefixes).id(hasher)),
            Self::Credential(key, zone) => match only_credential(request, key) {
                Some(text) if !text.is_empty() => Found::One(zone.hasher.hash(Class::Sent, text)),
                _ => read_any(request, zone),
            },
            Self::Any(zone) => read_any(request, zone),
        };
        *latest
    }
}

#[inline(never)]
fn read_any(request: Request<'_>, zone: &'static Zone) -> Found {
    match Identifier::default().ids(request, zone) {
        Ok(Ids::One(id)) => Found::One(id),
        Ok(Ids::None) => Found::Nothing,
        Ok(Ids::Several(_)) | Err(_) => Found::Unusual,
    }
}
