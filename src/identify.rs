//! From a request and its limits to claims: who is counted, under which plan, at what cost.

mod jwt;
mod key;
mod label;
mod plan;
mod reader;
mod sent;
mod text;

pub use jwt::jwt_claim;
pub use key::{Caller, key_ids};
pub use label::{label_of, put_label};
pub use reader::{Found, Reader};
pub use sent::{each_sent, sent_ids};
pub use text::key_variable;

use crate::config::{Counted, Key, Limit, Zone};
use crate::context::{Charge, Tag};
use crate::nginx::{OutOfMemory, Pool, PoolVec, Request};
use limit_id_engine::body::Unreadable;
use limit_id_engine::claim::Claim;
use std::cell::Cell;

/// Why a request cannot be held against a limit.
#[derive(Clone, Copy)]
pub enum Failure {
    /// Ask again once the body is read.
    NeedsBody(&'static Key),
    /// A `required` key has no value.
    Missing(&'static Key),
    Unreadable(Unreadable),
    /// The operator's fault, and already logged.
    Misconfigured,
    OutOfMemory,
}

impl From<OutOfMemory> for Failure {
    fn from(_: OutOfMemory) -> Self {
        Self::OutOfMemory
    }
}

impl From<Unreadable> for Failure {
    fn from(why: Unreadable) -> Self {
        Self::Unreadable(why)
    }
}

/// The distinct ids that a request has for a key.
#[derive(Clone, Copy)]
pub enum Ids<'r> {
    None,
    One(u64),
    /// In rising order.
    Several(&'r [u64]),
}

impl<'r> Ids<'r> {
    fn sorted(pool: Pool<'r>, ids: &mut [u64]) -> Result<Self, OutOfMemory> {
        ids.sort_unstable();
        Ok(match *ids {
            [] => Self::None,
            [id] => Self::One(id),
            _ => Self::Several(pool.copy(ids)?),
        })
    }

    #[inline]
    pub fn as_slice(&self) -> &[u64] {
        match self {
            Self::None => &[],
            Self::One(id) => std::slice::from_ref(id),
            Self::Several(ids) => ids,
        }
    }
}

/// What reading keys has found out about a request.
#[derive(Default)]
pub struct Notes<'r> {
    /// So that a body is parsed once per key.
    bodies: Cell<Option<&'r sent::BodyValues<'r>>>,
    /// The confirmed credentials that each key's variable has shown.
    confirmed: Cell<Option<&'r key::Confirmed<'r>>>,
    /// The keys that had several values when their variable was read.
    ambiguous: Cell<Option<&'r text::Ambiguous<'r>>>,
    /// Why a key's variable last could not be read, for the zones whose text is made of it.
    failure: Cell<Option<&'r Failure>>,
    /// The key whose `max_body` cuts the arriving body short, and how much has arrived.
    pub arriving: Cell<Option<(&'static Key, u64)>>,
}

/// Finds a request's ids for one zone after another.
#[derive(Default)]
struct Identifier {
    /// Zones often share a key.
    latest: Option<(&'static Key, u64)>,
}

impl Identifier {
    #[inline(always)]
    fn ids<'r>(&mut self, request: Request<'r>, zone: &'static Zone) -> Result<Ids<'r>, Failure> {
        let caller = Caller { request, hasher: zone.hasher };
        match (&zone.counted, self.latest) {
            (Counted::Constant(id), _) => Ok(Ids::One(*id)),
            (Counted::Key(key), Some((latest, id))) if std::ptr::eq(*key, latest) => Ok(Ids::One(id)),
            (Counted::Key(key), _) => {
                let ids = key_ids(caller, key)?;
                if let Ids::One(id) = ids {
                    self.latest = Some((key, id));
                }
                Ok(ids)
            }
            (Counted::Text(template, keys), _) => {
                keys.iter().filter(|key| key.sent.body.is_some()).try_for_each(|key| key_ids(caller, key).map(drop))?;
                text::ids(request, *template, zone)
            }
        }
    }
}

/// Gathers a stage's claims.
pub struct Claims<'r> {
    list: PoolVec<'r, Charge<'r>>,
    identifier: Identifier,
}

impl<'r> Claims<'r> {
    #[inline(always)]
    pub fn new(pool: Pool<'r>, limits: usize) -> Result<Self, OutOfMemory> {
        Ok(Self { list: PoolVec::with_capacity(pool, limits)?, identifier: Identifier::default() })
    }

    #[inline(always)]
    pub fn into_slice(self) -> &'r mut [Charge<'r>] {
        self.list.into_slice()
    }

    /// Adds a claim for each value of the limit's key; none if the plan is `off`.
    #[inline(always)]
    pub fn add(&mut self, request: Request<'r>, limit: &'static Limit, dry_run: bool) -> Result<(), Failure> {
        let ids = self.identifier.ids(request, limit.zone)?;
        let Some((&first, others)) = ids.as_slice().split_first() else { return Ok(()) };
        let Some(rule) = plan::rule(request, limit)? else { return Ok(()) };
        let cost = plan::cost(request, limit)?;
        let table = &limit.zone.memory.get().ok_or(Failure::Misconfigured)?.table;
        let claim = |id| {
            let mut claim = Claim::new(Tag { limit, receipt: Default::default() }, table, rule, id, cost);
            // A cost that is only known afterwards still needs some room now.
            claim.needs = cost.max(limit.settle.is_some().into());
            claim.dry_run = dry_run;
            claim
        };
        self.list.push(request.pool(), claim(first))?;
        Ok(others.iter().try_for_each(|&id| self.list.push(request.pool(), claim(id)))?)
    }
}

/// Reads the keys of a zone that need the body, and nothing else.
pub fn read_body_keys(request: Request<'_>, zone: &'static Zone) -> Result<(), Failure> {
    let caller = Caller { request, hasher: zone.hasher };
    zone.counted.keys().iter().filter(|key| key.sent.body.is_some()).try_for_each(|key| sent_ids(caller, key).map(drop))
}
