//! A request's claims, and what they say together once they are decided.

use crate::config::Limit;
use limit_id_limiter::{
    claim::{Outcome, Wait},
    queue::EntryId,
    rule::Rule,
    stats::Status,
};
use std::cmp::Reverse;

/// One value of a key, held against one limit.
pub type Claim<'r> = limit_id_limiter::claim::Claim<'r, Tag<'r>>;

#[derive(Clone, Copy)]
pub struct Tag<'r> {
    pub limit: &'r Limit,
    pub charged_to: ChargedTo,
    /// `settle=` has named a cost before the request's end. A later one can only raise it.
    pub is_settled: bool,
    /// The identity of `fair=`, and its weight.
    pub fair: Option<&'r (u64, u64)>,
    /// Its entry in the zone's queue.
    pub place: Option<EntryId>,
    /// In the queue; or in a dry run, it would have.
    pub has_waited: bool,
    /// `None` if its rule is just what the configuration gives.
    pub steered: Option<&'r Steered>,
}

/// Where a claim's charge is, so that it can be amended there.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ChargedTo {
    /// The zone's own table.
    Zone,
    /// Nowhere yet: the store is being asked. The node had `seen` so much spent then, and the
    /// key's stamp had these two parts.
    Asking {
        seen: u64,
        stamp: u32,
        corrections: u16,
    },
    /// Also a slot that this node gave alone, which it holds in the store once that answers.
    Store { receipt: u64 },
    /// This node, in the place of a store that did not answer.
    Fallback,
    /// The store did not answer, and the request goes on all the same. Its cost is kept for a report.
    Nowhere,
}

#[derive(Clone, Copy, Default)]
pub struct Steered {
    pub is_overridden: bool,
    /// It has no limit, and is counted for the report, as a dry run.
    pub is_off: bool,
    /// What its quota has over the limit.
    pub credit: u64,
    pub role: Role,
}

/// An override with a window of its own makes two claims, so that the key's window loses nothing.
#[derive(Clone, Copy, Default)]
pub enum Role {
    #[default]
    Alone,
    /// The override's. Its id is [`apart`] from the key's.
    Apart,
    /// It counts in the key's own window, without a limit. This is the rule that it would have had.
    Beside(Rule<'static>),
}

/// From a key's id to that of its override's counter, and back. The two share a lock.
pub fn apart(id: u64) -> u64 {
    id ^ 2
}

impl Tag<'_> {
    pub fn role(&self) -> &Role {
        self.steered.map_or(&Role::Alone, |steered| &steered.role)
    }
}

/// The id that the claim's key is known by.
pub fn key_id(claim: &Claim<'_>) -> u64 {
    match claim.tag.role() {
        Role::Apart => apart(claim.id),
        _ => claim.id,
    }
}

/// The rule to tell a caller of.
#[inline]
pub fn stated_rule<'r>(claim: &Claim<'r>) -> &'r Rule<'r> {
    match claim.tag.steered.map(|steered| &steered.role) {
        Some(Role::Beside(rule)) => rule,
        _ => claim.rule,
    }
}

impl<'r> Tag<'r> {
    #[inline]
    pub fn of(limit: &'r Limit) -> Self {
        Self {
            limit,
            charged_to: ChargedTo::Zone,
            is_settled: false,
            fair: None,
            place: None,
            has_waited: false,
            steered: None,
        }
    }
}

/// Whether one of the `earlier` claims stands for the limit, so that a request meets each zone
/// once. A dry run that charged nothing does not excuse it from the same zone where that is
/// enforced.
#[inline]
pub fn has_met(earlier: &[Claim<'_>], limit: &Limit, dry_run: bool) -> bool {
    let stands_for_it =
        |claim: &Claim<'_>| dry_run || !claim.dry_run || claim.outcome == Outcome::Charged;
    earlier
        .iter()
        .any(|claim| claim.tag.limit.zone.index == limit.zone.index && stands_for_it(claim))
}

/// The claims of each limit: several if the request carried several values for its key.
#[inline]
pub fn by_limit<'c, 'r>(claims: &'c [Claim<'r>]) -> impl Iterator<Item = &'c [Claim<'r>]> {
    claims.chunk_by(|a, b| std::ptr::eq(a.tag.limit, b.tag.limit))
}

/// What became of a claim whose stage is decided. `may_delay` is false where `return` has answered.
#[inline]
pub fn status(claim: &Claim<'_>, may_delay: bool) -> Status {
    match (
        claim.is_refused(),
        may_delay && claim.delay() > 0 || claim.tag.has_waited,
        claim.dry_run,
    ) {
        (true, _, false) => Status::Rejected,
        (true, _, true) => Status::RejectedDryRun,
        (_, true, false) => Status::Delayed,
        (_, true, true) => Status::DelayedDryRun,
        _ => Status::Passed,
    }
}

#[inline]
pub fn is_delayed(claim: &Claim<'_>) -> bool {
    claim.tag.has_waited || claim.delay() > 0
}

/// Of the charged claims with this status, the one with the longest delay.
#[inline]
pub fn longest_delayed<'c, 'r>(
    claims: &'c [Claim<'r>],
    wanted: Status,
    may_delay: bool,
) -> Option<&'c Claim<'r>> {
    claims
        .iter()
        .filter(|claim| claim.outcome == Outcome::Charged && status(claim, may_delay) == wanted)
        .max_by_key(|claim| claim.delay())
}

/// The index of the refused claim that clears last. Among equals, the earliest line's.
#[inline]
pub fn last_to_clear(claims: &[Claim<'_>], dry_run: bool) -> Option<usize> {
    let rank = |claim: &Claim<'_>| (claim.wait(), Reverse(claim.tag.limit.position));
    let refused = claims
        .iter()
        .enumerate()
        .filter(|(_, claim)| claim.is_refused() && claim.dry_run == dry_run);
    Some(
        refused
            .reduce(|last, next| {
                if rank(next.1) > rank(last.1) {
                    next
                } else {
                    last
                }
            })?
            .0,
    )
}

/// When a retry passes the claim that was `named`, and the rates that earlier stages keep charged.
#[inline]
pub fn retry_after(claims: &[Claim<'_>], named: &Claim<'_>) -> Wait {
    let kept = claims
        .iter()
        .filter(|claim| claim.outcome == Outcome::Charged && !claim.dry_run);
    kept.map(Claim::wait).fold(named.wait(), Wait::max)
}

/// One claim for each enforced limit, in the order of their lines: of several values of one key,
/// the one that is worst off. A stored limit that was never asked is left out.
#[inline]
pub fn in_config_order<'c, 'r>(
    claims: &'c [Claim<'r>],
) -> impl Iterator<Item = &'c Claim<'r>> + Clone {
    let mut next_position = 0;
    std::iter::from_fn(move || {
        let position = |claim: &Claim<'_>| claim.tag.limit.position;
        let standing = |claim: &Claim<'_>| {
            (
                !matches!(claim.tag.role(), Role::Beside(_)),
                claim.is_refused().then(|| claim.wait()),
                Reverse(claim.remaining()),
            )
        };
        let is_shown = |claim: &Claim<'_>| !claim.dry_run && claim.has_reading();
        let left = claims
            .iter()
            .filter(|claim| position(claim) >= next_position && is_shown(claim));
        let next = left.reduce(|best, claim| {
            let goes_first = position(claim) < position(best)
                || position(claim) == position(best) && standing(claim) > standing(best);
            if goes_first { claim } else { best }
        })?;
        next_position = position(next) + 1;
        Some(next)
    })
}
