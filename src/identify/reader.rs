//! The quickest way to a zone's id, for a request that has just one, as nearly all do.

use super::key::network;
use super::sent::only_credential;
use super::{Failure, Identifier, Ids, text};
use crate::config::{Counted, Key, Source, Zone};
use crate::nginx::{Request, Template};
use limit_id_engine::identity::{Class, Hasher, Prefixes};

#[derive(Clone, Copy)]
pub enum Found<'r> {
    One(u64),
    Nothing,
    Several,
    Failed(&'r Failure),
}

#[repr(u8)]
pub enum Reader {
    Constant(u64),
    /// The key that was read last.
    Again,
    Address(Prefixes, &'static Hasher),
    /// A key that starts with credentials that count as they are.
    Credential(&'static Key, &'static Zone),
    Text(Template, &'static Zone),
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
            Counted::Text(template, _) => {
                latest = None;
                if zone.counted.reads_body() { Self::Any(zone) } else { Self::Text(template, zone) }
            }
        })
    }

    #[inline(always)]
    pub fn read<'r>(&self, request: Request<'r>, latest: &mut Found<'r>) -> Found<'r> {
        *latest = match *self {
            Self::Constant(id) => return Found::One(id),
            Self::Again => *latest,
            Self::Address(prefixes, hasher) => Found::One(network(request, prefixes).id(hasher)),
            Self::Credential(key, zone) => match only_credential(request, key) {
                Some(text) if !text.is_empty() => Found::One(zone.hasher.hash(Class::Sent, text)),
                _ => read_any(request, zone),
            },
            Self::Text(template, zone) => read_text(request, template, zone),
            Self::Any(zone) => read_any(request, zone),
        };
        *latest
    }
}

#[inline(never)]
fn read_text<'r>(request: Request<'r>, template: Template, zone: &'static Zone) -> Found<'r> {
    found(request, text::ids(request, template, zone))
}

#[inline(never)]
fn read_any<'r>(request: Request<'r>, zone: &'static Zone) -> Found<'r> {
    found(request, Identifier::default().ids(request, zone))
}

#[inline(always)]
fn found<'r>(request: Request<'r>, ids: Result<Ids<'r>, Failure>) -> Found<'r> {
    match ids {
        Ok(Ids::One(id)) => Found::One(id),
        Ok(Ids::None) => Found::Nothing,
        Ok(Ids::Several(_)) => Found::Several,
        // A `map` keeps its value, so reading it again would not fail again.
        Err(failure) => Found::Failed(request.pool().put(failure).map_or(&Failure::OutOfMemory, |failure| failure)),
    }
}
