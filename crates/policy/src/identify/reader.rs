//! The quickest way to a zone's id, for a request that has just one, as nearly all do.

use super::key::address_id;
use super::sent::only_credential;
use super::{Failure, Identifier, Ids, text};
use crate::View;
use crate::config::{Counted, Key, Source, Template, Variable, Zone};
use limit_id_identity::credential::Credential;
use limit_id_identity::{Class, Hasher, Prefixes};
use std::rc::Rc;

#[derive(Clone, Copy)]
pub enum Found<'r> {
    One(u64),
    Nothing,
    Several,
    Failed(&'r Failure<'r>),
}

pub struct Reader {
    way: Way,
    hasher: Rc<Hasher>,
    counted: Counted,
    zone: Rc<Zone>,
}

#[repr(u8)]
enum Way {
    Constant(u64),
    /// The key that was read last.
    Again,
    Address(Prefixes),
    /// A key that starts with credentials that count as they are.
    Credential(Rc<Key>),
    /// The same, from nowhere but the header that nginx has at hand.
    Authorization,
    /// A key that starts with a variable whose value counts as it is.
    User(Variable),
    Text(Template),
    Any,
}

impl Reader {
    /// For zones that are read in this order.
    pub fn for_zones<'z>(zones: impl Iterator<Item = &'z Rc<Zone>>) -> impl Iterator<Item = Self> {
        let mut latest = None;
        zones.map(move |zone| Self::new(zone, false, &mut latest))
    }

    /// For the values of a zone's `distinct=`.
    pub fn for_values(zone: &Rc<Zone>) -> Option<Self> {
        zone.distinct
            .as_ref()
            .map(|_| Self::new(zone, true, &mut None))
    }

    /// `latest` is the index of the key that was read last.
    fn new(zone: &Rc<Zone>, is_for_values: bool, latest: &mut Option<usize>) -> Self {
        let counted = zone
            .distinct
            .as_ref()
            .filter(|_| is_for_values)
            .unwrap_or(&zone.counted);
        let way = match counted {
            Counted::Constant(id) => Way::Constant(*id),
            Counted::Key(key) if latest.replace(key.index) == Some(key.index) => Way::Again,
            Counted::Key(key) => match key.sources.first() {
                Some(&Source::Address(prefixes)) => Way::Address(prefixes),
                Some(Source::Sent)
                    if key.takes_credentials_as_sent() && key.confirmed.is_none() =>
                {
                    if key.sent.is_only_authorization() {
                        Way::Authorization
                    } else {
                        Way::Credential(Rc::clone(key))
                    }
                }
                Some(&Source::User(variable)) if key.spelling.is_none() => Way::User(variable),
                _ => Way::Any,
            },
            Counted::Text(template, _) => {
                *latest = None;
                if counted.reads_body() {
                    Way::Any
                } else {
                    Way::Text(template.clone())
                }
            }
        };
        Self {
            way,
            hasher: Rc::clone(&zone.hasher),
            counted: counted.clone(),
            zone: Rc::clone(zone),
        }
    }

    #[inline(always)]
    pub fn read<'r>(&'r self, request: impl View<'r>, latest: &mut Found<'r>) -> Found<'r> {
        *latest = match &self.way {
            Way::Constant(id) => return Found::One(*id),
            Way::Again => *latest,
            Way::Address(prefixes) => Found::One(address_id(request, prefixes, &self.hasher)),
            Way::Credential(key) => match only_credential(request, key) {
                Some(text) if !text.is_empty() => Found::One(self.hasher.hash(Class::Sent, text)),
                _ => self.read_any(request),
            },
            Way::Authorization => match request.authorization().map(Credential::from_authorization)
            {
                Some(credential)
                    if !credential.text().is_empty() && !credential.needs_rewrite() =>
                {
                    Found::One(self.hasher.hash(Class::Sent, credential.text()))
                }
                _ => self.read_any(request),
            },
            Way::User(variable) => match request.variable(*variable) {
                b"" => self.read_any(request),
                name => Found::One(self.hasher.hash(Class::User, name)),
            },
            Way::Text(template) => found(request, text::ids(request, template, &self.zone)),
            Way::Any => self.read_any(request),
        };
        *latest
    }

    fn read_any<'r>(&'r self, request: impl View<'r>) -> Found<'r> {
        found(
            request,
            Identifier::default().ids(request, &self.counted, &self.zone),
        )
    }
}

#[inline]
fn found<'r>(request: impl View<'r>, ids: Result<Ids<'r>, Failure<'r>>) -> Found<'r> {
    match ids {
        Ok(Ids::One(id)) => Found::One(id),
        Ok(Ids::None) => Found::Nothing,
        Ok(Ids::Several(_)) => Found::Several,
        Err(failure) => failed(request, failure),
    }
}

/// A `map` keeps its value, so reading it again would not fail again.
#[cold]
fn failed<'r>(request: impl View<'r>, failure: Failure<'r>) -> Found<'r> {
    Found::Failed(
        request
            .put(failure)
            .map_or(&Failure::OutOfMemory, |failure| failure),
    )
}
