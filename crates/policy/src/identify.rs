//! From a request and its limits to claims: who is counted, under which plan, at what cost.

mod key;
mod label;
mod plan;
mod reader;
mod sent;
mod text;

pub use key::{Caller, key_ids};
pub use label::{label_of, put_label};
pub use reader::{Found, Reader};
pub use sent::{each_sent, sent_ids};
pub use text::key_variable;

use crate::claim::{Claim, Tag};
use crate::config::{Condition, Counted, Key, Limit, Zone};
use crate::{OutOfMemory, View};
use limit_id_engine::body::Unreadable;
use limit_id_engine::table::Table;
use std::borrow::Cow;
use std::cell::Cell;

/// Why a request cannot be held against a limit.
#[derive(Clone, Copy)]
pub enum Failure<'r> {
    /// Ask again once the body is read.
    NeedsBody(&'r Key),
    /// A `required` key has no value.
    Missing(&'r Key),
    Unreadable(Unreadable),
    /// The operator's fault, and already logged.
    Misconfigured,
    OutOfMemory,
}

impl<'r> Failure<'r> {
    /// The status and the text that the client gets.
    pub fn describe(self) -> (u16, Cow<'r, str>) {
        match self {
            Self::Missing(key) => (400, key.if_missing.as_deref().unwrap_or_default().into()),
            Self::Unreadable(why) => (why.status(), why.to_string().into()),
            Self::NeedsBody(_) | Self::Misconfigured | Self::OutOfMemory => {
                (500, "The server could not apply its limits. Its error log says why.".into())
            }
        }
    }
}

impl From<OutOfMemory> for Failure<'_> {
    fn from(_: OutOfMemory) -> Self {
        Self::OutOfMemory
    }
}

impl From<Unreadable> for Failure<'_> {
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
    fn sorted(request: impl View<'r>, ids: &mut [u64]) -> Result<Self, OutOfMemory> {
        ids.sort_unstable();
        Ok(match *ids {
            [] => Self::None,
            [id] => Self::One(id),
            _ => Self::Several(request.copy(ids)?),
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
    failure: Cell<Option<&'r Failure<'r>>>,
}

/// Finds a request's claims on one limit after another.
#[derive(Default)]
pub struct Identifier {
    /// A key's index and id. Zones often share a key.
    latest: Option<(usize, u64)>,
}

impl Identifier {
    /// Gives a claim for each value of the limit's key; none if the plan is `off` or `if=` does not hold.
    #[inline]
    pub fn claims<'r>(
        &mut self,
        request: impl View<'r>,
        (limit, dry_run): (&'r Limit, bool),
        table: &'r Table<'r>,
        mut add: impl FnMut(Claim<'r>) -> Result<(), OutOfMemory>,
    ) -> Result<(), Failure<'r>> {
        if !limit.condition.map_or(Ok(true), |condition| holds(request, condition))? {
            return Ok(());
        }
        let ids = self.ids(request, &limit.zone)?;
        if ids.as_slice().is_empty() {
            return Ok(());
        }
        let Some(rule) = plan::rule(request, limit)? else { return Ok(()) };
        let cost = plan::cost(request, limit)?;
        for &id in ids.as_slice() {
            let mut claim = Claim::new(Tag::of(limit), table, rule, id, cost);
            // A cost that is only known afterwards still needs some room now.
            claim.needs = cost.max(limit.settle.is_some().into());
            claim.dry_run = dry_run;
            add(claim)?;
        }
        Ok(())
    }

    #[inline]
    fn ids<'r>(&mut self, request: impl View<'r>, zone: &'r Zone) -> Result<Ids<'r>, Failure<'r>> {
        let caller = Caller { request, hasher: &zone.hasher };
        match (&zone.counted, self.latest) {
            (Counted::Constant(id), _) => Ok(Ids::One(*id)),
            (Counted::Key(key), Some((latest, id))) if key.index == latest => Ok(Ids::One(id)),
            (Counted::Key(key), _) => {
                let ids = key_ids(caller, key)?;
                if let Ids::One(id) = ids {
                    self.latest = Some((key.index, id));
                }
                Ok(ids)
            }
            (Counted::Text(template, keys), _) => {
                keys.iter().filter(|key| key.sent.body.is_some()).try_for_each(|key| key_ids(caller, key).map(drop))?;
                text::ids(request, template, zone)
            }
        }
    }
}

/// What an `if=` makes of its variable's value.
pub fn is_true(value: &[u8]) -> bool {
    !matches!(value, b"" | b"0")
}

/// A body that cannot be read is refused, or sending one would be a way round the limit.
fn holds<'r>(request: impl View<'r>, condition: Condition) -> Result<bool, Failure<'r>> {
    if !condition.may_need_body {
        return Ok(is_true(request.variable(condition.variable)));
    }
    let failure = &request.notes_or_new()?.failure;
    let earlier = failure.take();
    let value = request.peek(condition.variable);
    match failure.replace(earlier) {
        None | Some(Failure::Missing(_)) => Ok(is_true(value)),
        Some(&failure) => Err(failure),
    }
}

/// Reads what a limit needs of the body, and nothing else.
pub fn read_body_keys<'r>(request: impl View<'r>, limit: &'r Limit) -> Result<(), Failure<'r>> {
    let (caller, keys) = (Caller { request, hasher: &limit.zone.hasher }, limit.zone.counted.keys());
    limit.condition.filter(|condition| condition.may_need_body).map(|it| holds(request, it)).transpose()?;
    keys.iter().filter(|key| key.sent.body.is_some()).try_for_each(|key| sent_ids(caller, key).map(drop))
}
