//! From a request and its limits to claims: who is counted, under which plan, at what cost.

mod anchor;
mod call;
mod early;
mod failure;
mod field;
mod hold;
mod key;
mod label;
mod lookup;
mod pasted;
mod plan;
mod sent;
mod text;

pub(crate) use anchor::keep_anchors;
pub(crate) use call::amount;
pub use call::{MODEL_VARIABLE, ModelCall, is_call, model_name};
pub use early::{EarlyReads, Lack, note_missing};
pub use failure::{BodyReader, Failure};
pub use field::field_text;
pub(crate) use key::network;
pub use key::{Caller, key_ids};
pub use label::{address_in, kept_label, label_of, put_label};
pub use lookup::{Copied, Lookup, lacks_overrides, next_lookup};
pub use pasted::{ids_of_credential, ids_of_name};
pub use sent::{credential_ids, each_sent, sent_ids};
pub use text::key_variable;

use crate::admission::{Driver, Presented};
use crate::claim::{Claim, Role, Tag, apart};
use crate::config::{
    AbuseTable, Block, Condition, Key, Limit, Queueing, UsualSource, Zone, ZoneKey,
};
use crate::steer::Overrides;
use crate::{OutOfMemory, View};
use early::probe;
use limit_id_identity::credential::Credential;
use limit_id_identity::{Class, Hasher, hash_label};
use limit_id_limiter::abuse::AbuseCheck;
use limit_id_limiter::hold::Hold;
use limit_id_limiter::rule::Rule;
use memchr::memmem;
use std::cell::Cell;
use std::rc::Rc;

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
    /// The credentials that `rejections=` follows to their answer.
    pub(crate) presented: Cell<Option<&'r Presented<'r>>>,
    /// The keys that had several values when their variable was read.
    ambiguous: Cell<Option<&'r text::Ambiguous<'r>>>,
    /// Why a key's variable last could not be read, for the zones whose text is made of it.
    failure: Cell<Option<&'r Failure<'r>>>,
    /// So that a body is parsed once per field, and once for a call.
    fields: Cell<Option<&'r field::Known<'r>>>,
    ask: Cell<Option<&'r call::Known<'r>>>,
    call: Cell<Option<&'r ModelCall<'r>>>,
    lookups: Cell<Option<&'r Lookup<'r>>>,
    early_reads: Cell<Option<&'r EarlyReads<'r>>>,
}

impl<'r> Notes<'r> {
    /// The call that a limit with `unit=` has made a claim for.
    pub fn call(&self) -> Option<&'r ModelCall<'r>> {
        self.call.get()
    }
}

/// Finds a request's claims on one limit after another.
#[derive(Default)]
pub struct Identifier {
    /// A key's index and id. Zones often share a key.
    latest: Option<(usize, u64)>,
    /// The same for a credential that `rejections=` has just read.
    presented: Option<(usize, u64)>,
}

/// What a limit with `unit=` makes of a caller.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Payer {
    /// By `if=` or the plan `off`.
    Exempt,
    Named,
    /// Its KEY is empty.
    Anonymous,
}

impl Identifier {
    /// For a request's first stage, which need not read its credential again.
    #[inline]
    pub(crate) fn knowing(sent: Option<&Presented<'_>>) -> Self {
        let presented = sent.and_then(|it| match it.ids {
            // A rewrite may have changed the query since.
            Ids::One(id) if it.key.sent.args.is_empty() => Some((it.key.index, id)),
            _ => None,
        });
        Self {
            latest: None,
            presented,
        }
    }

    /// What [`Self::claims`] gives for a fixed limit in a zone without overrides, if the key has
    /// its usual value.
    #[inline(always)]
    pub fn fixed_claim<'r>(
        &mut self,
        request: impl Driver<'r>,
        block: &Block,
        limit: &'r Limit,
    ) -> Option<Claim<'r>> {
        let zone = &*limit.zone;
        let cost = limit
            .fixed_cost
            .filter(|_| request.overrides(zone).is_none())?;
        let id = self.usual_id(request, zone)?;
        let mut claim = Claim::new(
            Tag::of(limit),
            request.table(zone)?,
            limit.rule.as_ref()?,
            id,
            cost,
        );
        claim.dry_run = block.is_dry_run(limit);
        request.adjust(&mut claim);
        Some(claim)
    }

    #[inline]
    fn usual_id<'r>(&mut self, request: impl View<'r>, zone: &Zone) -> Option<u64> {
        let ZoneKey::Key(key) = &zone.counted else {
            return usual_id(request, &zone.usual_source, &zone.hasher);
        };
        if self.latest.is_none_or(|(latest, _)| latest != key.index) {
            self.latest = Some(match self.presented {
                Some(known) if known.0 == key.index && zone.usual_source.is_credential() => known,
                _ => (
                    key.index,
                    usual_id(request, &zone.usual_source, &zone.hasher)?,
                ),
            });
        }
        self.latest.map(|(_, id)| id)
    }

    /// Gives a claim for each value of the limit's key; none if the plan is `off` or `if=` does not
    /// hold.
    pub fn claims<'r>(
        &mut self,
        request: impl Driver<'r>,
        block: &'r Block,
        limit: &'r Limit,
        mut add: impl FnMut(Claim<'r>) -> Result<(), OutOfMemory>,
    ) -> Result<(), Failure<'r>> {
        let zone = &*limit.zone;
        if !applies(request, limit)? {
            return Ok(());
        }
        for &variable in &limit.probed {
            probe(request, limit, variable)?;
        }
        let ids = match self.usual_id(request, zone) {
            Some(id) => Ids::One(id),
            None => self.ids(request, &zone.counted, zone)?,
        };
        let table = request.table(zone).ok_or(Failure::Misconfigured)?;
        let overrides = request.overrides(zone);
        if let Some(overrides) = overrides {
            check_unconfirmed(request, zone, overrides)?;
        }
        for &id in ids.as_slice() {
            let given = overrides.and_then(|overrides| overrides.of(id));
            let Some((rule, steered)) = plan::rule_for(request, limit, id, given)? else {
                continue;
            };
            let is_apart = steered.is_some_and(|it| matches!(it.role, Role::Apart));
            let id = if is_apart { apart(id) } else { id };
            let rule = anchor::own_rule(request, limit, id, rule)?;
            // Such a key is only counted for the report, so nothing may refuse it.
            let is_off = steered.is_some_and(|it| it.is_off);
            let terms = match terms(request, block, limit, rule) {
                Ok(Some(terms)) => terms,
                Err(failure) if !is_off || matches!(failure, Failure::NeedsBody(_)) => {
                    return Err(failure);
                }
                _ => continue,
            };
            let mut claim = Claim::new(Tag::of(limit), table, rule, id, terms.cost);
            claim.tag.steered = steered;
            claim.needs = if is_off { 0 } else { terms.needs };
            if let Some(amount) = terms.hold {
                let table = request.holds_table(zone).ok_or(Failure::Misconfigured)?;
                claim.hold = Some(request.put(Hold::new(table, amount))?);
            }
            claim.dry_run = is_off || block.is_dry_run(limit);
            if let Some(queue) = &limit.queue {
                claim.tag.fair = self.fair(request, limit, queue)?;
            }
            if zone.checks_abuse() {
                let abuse = self.abuse(request, limit)?;
                abuse.ban.take_if(|_| is_off);
                claim.abuse = Some(abuse);
            }
            request.adjust(&mut claim);
            if is_apart {
                let mut both = self.with_own_window(request, claim)?;
                both.sort_by_key(|claim| claim.id);
                both.into_iter().try_for_each(&mut add)?;
            } else {
                add(claim)?;
            }
        }
        Ok(())
    }

    /// The claim of an override with a window of its own, and one that counts the same request in
    /// the key's window. A ban of the key holds through the second.
    #[cold]
    fn with_own_window<'r>(
        &mut self,
        request: impl Driver<'r>,
        claim: Claim<'r>,
    ) -> Result<[Claim<'r>; 2], Failure<'r>> {
        let (limit, mut beside) = (claim.tag.limit, claim);
        let (rule, steered) = plan::rule_beside(request, limit)?;
        (beside.id, beside.tag.steered) = (apart(claim.id), Some(steered));
        beside.rule = anchor::own_rule(request, limit, beside.id, rule)?;
        if let Some(hold) = claim.hold {
            let table = request
                .holds_table(&limit.zone)
                .ok_or(Failure::Misconfigured)?;
            beside.hold = Some(request.put(Hold::new(table, hold.amount.get()))?);
        }
        if claim.abuse.is_some() {
            beside.abuse = Some(self.abuse(request, limit)?);
        }
        Ok([claim, beside])
    }

    /// For a limit whose claims were asked for. One that failed has said so by itself.
    pub fn payer<'r>(&mut self, request: impl View<'r>, limit: &'r Limit) -> Payer {
        if !applies(request, limit).unwrap_or(false) {
            return Payer::Exempt;
        }
        match self.ids(request, &limit.zone.counted, &limit.zone) {
            Ok(Ids::None) if !plan::is_off(request, limit) => Payer::Anonymous,
            Ok(Ids::One(_) | Ids::Several(_)) => Payer::Named,
            _ => Payer::Exempt,
        }
    }

    fn abuse<'r>(
        &mut self,
        request: impl Driver<'r>,
        limit: &'r Limit,
    ) -> Result<&'r mut AbuseCheck<'r>, Failure<'r>> {
        let zone = &*limit.zone;
        let table = |which| {
            request
                .abuse_table(zone, which)
                .ok_or(Failure::Misconfigured)
        };
        let mut abuse = AbuseCheck::default();
        if let Some(ban) = zone.ban {
            abuse.ban = Some((ban, table(AbuseTable::Bans)?));
        }
        if let Some(distinct) = zone.distinct.as_ref().filter(|_| !limit.only_reads) {
            let values = request.copy(self.ids(request, distinct, zone)?.as_slice())?;
            let values = Cell::from_mut(values).as_slice_of_cells();
            abuse.values = Some((values, table(AbuseTable::Values)?));
        }
        Ok(request.put(abuse)?)
    }

    /// Callers without a value are one identity. Of several values, the lowest id counts.
    #[cold]
    fn fair<'r>(
        &mut self,
        request: impl View<'r>,
        limit: &'r Limit,
        queue: &'r Queueing,
    ) -> Result<Option<&'r (u64, u64)>, Failure<'r>> {
        let Some(fair) = &queue.fair else {
            return Ok(None);
        };
        let identity = self
            .ids(request, fair, &limit.zone)?
            .as_slice()
            .first()
            .copied()
            .unwrap_or(0);
        Ok(Some(request.put((
            identity,
            plan::weight(request, limit, &queue.weight)?,
        ))?))
    }

    #[inline]
    fn ids<'r>(
        &mut self,
        request: impl View<'r>,
        counted: &'r ZoneKey,
        zone: &'r Zone,
    ) -> Result<Ids<'r>, Failure<'r>> {
        let caller = Caller {
            request,
            hasher: &zone.hasher,
        };
        match (counted, self.latest) {
            (ZoneKey::Constant(id), _) => Ok(Ids::One(*id)),
            (ZoneKey::Key(key), Some((latest, id))) if key.index == latest => Ok(Ids::One(id)),
            (ZoneKey::Key(key), _) => {
                let ids = key_ids(caller, key)?;
                if let Ids::One(id) = ids {
                    self.latest = Some((key.index, id));
                }
                Ok(ids)
            }
            (ZoneKey::Text(template, keys), _) => {
                keys.iter()
                    .filter(|key| key.sent.body.is_some())
                    .try_for_each(|key| key_ids(caller, key).map(drop))?;
                text::ids(request, template, zone)
            }
        }
    }
}

/// The one id of a KEY whose first source has one value, as in nearly every request.
#[inline(always)]
pub(crate) fn usual_id<'r>(
    request: impl View<'r>,
    source: &UsualSource,
    hasher: &Hasher,
) -> Option<u64> {
    let (class, text) = match source {
        UsualSource::Constant(id) => return Some(*id),
        UsualSource::Address(prefixes) => return Some(key::network(request, *prefixes).id(hasher)),
        UsualSource::Variable(class, variable) => (*class, request.variable(*variable)),
        UsualSource::Credential(key) => (Class::Sent, sent::only_credential(request, key)?),
        UsualSource::Authorization => {
            let credential = Credential::from_authorization(request.authorization()?);
            (
                Class::Sent,
                (!credential.needs_rewrite()).then(|| credential.text())?,
            )
        }
        UsualSource::Other => return None,
    };
    if text.is_empty() {
        None
    } else {
        Some(hasher.hash(class, text))
    }
}

/// The [`Failure::Blocked`] of a request that does not meet the limit itself, or the
/// [`Failure::NeedsBody`] that must be met to tell.
pub fn find_block<'r>(request: impl Driver<'r>, limit: &'r Limit) -> Option<Failure<'r>> {
    let zone = &*limit.zone;
    let overrides = request.overrides(zone)?;
    let check = || {
        if !applies(request, limit)? {
            return Ok(());
        }
        for &variable in &limit.probed {
            probe(request, limit, variable)?;
        }
        let ids = Identifier::default().ids(request, &zone.counted, zone)?;
        check_unconfirmed(request, zone, overrides).and(refuse_blocked(ids, overrides))
    };
    let matters = |it: &Failure<'_>| matches!(it, Failure::Blocked { .. } | Failure::NeedsBody(_));
    check().err().filter(matters)
}

fn refuse_blocked<'r>(ids: Ids<'_>, overrides: Overrides<'_>) -> Result<(), Failure<'r>> {
    let blocked = |&id| {
        Some(Failure::Blocked {
            id,
            until: overrides.of(id)?.blocked_until()?,
        })
    };
    ids.as_slice().iter().find_map(blocked).map_or(Ok(()), Err)
}

/// A credential that `confirm=` does not know counts under its address, and a block on it holds all
/// the same.
fn check_unconfirmed<'r>(
    request: impl View<'r>,
    zone: &'r Zone,
    overrides: Overrides<'_>,
) -> Result<(), Failure<'r>> {
    match &zone.counted {
        ZoneKey::Key(key) if key.confirmed.is_some() => refuse_blocked(
            sent_ids(
                Caller {
                    request,
                    hasher: &zone.hasher,
                },
                key,
            )
            .unwrap_or(Ids::None),
            overrides,
        ),
        _ => Ok(()),
    }
}

/// Whether `if=` or the plan `off` surely frees the request from a limit. The variables of a late
/// one are not ready to tell.
pub(crate) fn is_exempt<'r>(request: impl View<'r>, limit: &'r Limit) -> bool {
    let is_off = || match plan::rule_for(request, limit, 0, None) {
        Ok(Some((_, steered))) => steered.is_some_and(|it| it.is_off),
        Ok(None) => true,
        Err(_) => false,
    };
    let is_ready = |&variable| probe(request, limit, variable).is_ok();
    !limit.is_late
        && (matches!(applies(request, limit), Ok(false))
            || limit.probed.iter().all(is_ready) && is_off())
}

/// Whether a `map` or the like passes the label of one of these credentials on to the limit, or
/// may do so once it has the body or the access checks.
pub(crate) fn maps_credential<'r>(request: impl View<'r>, limit: &Limit, ids: Ids<'_>) -> bool {
    let is_in = |text: &[u8]| {
        // A regular expression may have cut the label's class off.
        let has = |&id| memmem::find(text, &hash_label(id)[b"hash:".len()..]).is_some();
        ids.as_slice().iter().any(has)
    };
    let mut values = limit
        .counted_maps
        .iter()
        .map(|&it| early::peek(request, it));
    values.any(|found| match found {
        Ok((_, Some(Failure::NeedsBody(_) | Failure::NeedsAuth))) | Err(_) => true,
        Ok((text, _)) => is_in(text),
    })
}

/// What an `if=` makes of its variable's value.
pub fn is_true(value: &[u8]) -> bool {
    !matches!(value, b"" | b"0")
}

/// What each value of a limit's key is held to.
struct Terms {
    cost: u64,
    needs: u64,
    hold: Option<u64>,
}

#[inline]
fn terms<'r>(
    request: impl View<'r>,
    block: &'r Block,
    limit: &'r Limit,
    rule: &'r Rule<'r>,
) -> Result<Option<Terms>, Failure<'r>> {
    if limit.only_reads {
        // An empty hold learns what the others hold.
        return Ok(Some(Terms {
            cost: 0,
            needs: 0,
            hold: limit.is_metered().then_some(0),
        }));
    }
    if limit.is_metered() {
        return hold::terms(request, &block.llm, limit, rule);
    }
    let cost = plan::cost(request, limit)?.unwrap_or(1);
    if limit.count.is_given() {
        return Ok(Some(Terms {
            cost: 0,
            needs: 1,
            hold: None,
        }));
    }
    // A cost that is only known afterwards still needs some room now.
    Ok(Some(Terms {
        cost,
        needs: cost.max(limit.settle.is_some().into()),
        hold: None,
    }))
}

/// `if=`
#[inline]
fn applies<'r>(request: impl View<'r>, limit: &Limit) -> Result<bool, Failure<'r>> {
    let Some(Condition {
        variable,
        is_probed,
    }) = limit.condition
    else {
        return Ok(true);
    };
    Ok(is_true(if is_probed {
        probe(request, limit, variable)?
    } else {
        request.variable(variable)
    }))
}

/// Whether it is a CORS preflight that carries nothing which these claims' keys, or an application,
/// could take for a credential.
#[inline]
pub fn is_bare_preflight<'r>(request: impl View<'r>, claims: &[Claim<'r>]) -> bool {
    let has_credential = |claim: &Claim<'r>| {
        let zone = &*claim.tag.limit.zone;
        let caller = Caller {
            request,
            hasher: &zone.hasher,
        };
        let mut keys = zone.counted.keys().iter();
        keys.any(|key| !matches!(sent_ids(caller, key), Ok(Ids::None)))
    };
    key::is_preflight(request)
        && request.authorization().is_none()
        && !request
            .headers()
            .any(|(name, _)| name.eq_ignore_ascii_case(b"Cookie"))
        && !claims.iter().any(has_credential)
}

/// What `count=` charges.
pub fn counted_cost<'r>(request: impl View<'r>, limit: &Limit) -> u64 {
    plan::cost(request, limit).ok().flatten().unwrap_or(1)
}

/// Whether the request has named exactly one account for a zone's KEY, so that `forgive=` may clear
/// that.
pub fn names_one_account<'r>(request: impl View<'r>, zone: &'r Zone) -> bool {
    let has_one = |key: &'r Rc<Key>| {
        matches!(
            sent_ids(
                Caller {
                    request,
                    hasher: &zone.hasher
                },
                key
            ),
            Ok(Ids::One(_))
        )
    };
    !matches!(request.method(), b"GET" | b"HEAD" | b"OPTIONS")
        && zone
            .counted
            .keys()
            .iter()
            .filter(|key| key.sent.body.is_some())
            .all(has_one)
}

/// Reads what a limit needs of the body, and nothing else.
pub fn read_body_for<'r>(
    request: impl View<'r>,
    block: &'r Block,
    limit: &'r Limit,
) -> Result<(), Failure<'r>> {
    let caller = Caller {
        request,
        hasher: &limit.zone.hasher,
    };
    let condition = limit
        .condition
        .filter(|condition| condition.is_probed)
        .map(|condition| condition.variable);
    condition
        .iter()
        .chain(&limit.probed)
        .try_for_each(|&variable| probe(request, limit, variable).map(drop))?;
    limit
        .body_keys()
        .try_for_each(|key| sent_ids(caller, key).map(drop))?;
    // Whether the limit applies, and so may refuse the call, is not known yet.
    let call = limit
        .is_metered()
        .then(|| call::read(request, &block.llm).err())
        .flatten();
    call.filter(|failure| matches!(failure, Failure::NeedsBody(_)))
        .map_or(Ok(()), Err)
}
