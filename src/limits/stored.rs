//! A stage's claims on zones with `store=`: sending them, waiting, and `on_error` for those that
//! get no answer.

use super::ctx::{Ctx, OpenStage};
use super::{Limits, Zone, answer, settle};
use crate::nginx::{self, Interest, OutOfMemory, Request, Step};
use crate::store::{self, OnError, StoredZone};
use limit_id_limiter::abuse::follow_ban;
use limit_id_limiter::claim::{Outcome, Reading};
use limit_id_limiter::clock::SECOND;
use limit_id_limiter::decide::{self, Verdict};
use limit_id_limiter::table::Table;
use limit_id_policy::claim::Claim;
use limit_id_policy::config;
use limit_id_store::{Decision, MAX_ROUND_TRIPS, StoredClaim};
use std::cell::Cell;

/// Dropped with the request, which releases the slots of a decision that nobody took.
pub struct Pending {
    stage: OpenStage,
    decision: Cell<Option<Decision>>,
    /// Only met if the store's thread does not even time its calls out.
    deadline: u64,
}

/// The index of a stage's first stored claim. They follow the local ones.
#[inline]
pub fn first_of(claims: &[Claim<'_>]) -> usize {
    claims
        .iter()
        .rposition(|claim| claim.tag.limit.zone.store.is_none())
        .map_or(0, |last| last + 1)
}

fn with_stored<'r, R>(
    ctx: &Ctx<'r>,
    stage: OpenStage,
    work: impl FnOnce(&mut [Claim<'r>]) -> R,
) -> R {
    ctx.with_claims(|claims| {
        let first = stage.start + first_of(&claims[stage.start..]);
        work(&mut claims[first..])
    })
}

fn zone_of<'r>(request: Request<'r>, claim: &Claim<'_>) -> Option<&'r StoredZone> {
    Zone::of(request, &claim.tag.limit.zone).stored.as_deref()
}

fn tables_of<'r>(
    request: Request<'r>,
    claim: &Claim<'_>,
) -> Option<(&'r Table<'r>, &'r Table<'r>)> {
    zone_of(request, claim)?.tables(request.cycle())
}

/// Decides the stage's stored claims, which may be of several stores. Its local claims are
/// reserved, and are given back unless the result admits them.
#[cold]
pub fn decide<'r>(
    request: Request<'r>,
    ctx: &'r Ctx<'r>,
    stage: OpenStage,
) -> Result<OpenStage, Step> {
    let is_banned =
        |claim: &mut Claim<'_>| !claim.dry_run && claim.meet_own_ban(nginx::clock().wall);
    if with_stored(ctx, stage, |claims| claims.iter_mut().any(is_banned)) {
        settle::cancel_from(request, ctx, stage.start, |_| true);
        return Ok(OpenStage {
            verdict: Verdict {
                refused: true,
                ..stage.verdict
            },
            ..stage
        });
    }
    let (decision, patience) = with_stored(ctx, stage, |claims| {
        (
            send(request, claims, stage.verdict),
            patience(request, claims),
        )
    });
    await_decision(
        request,
        ctx,
        stage,
        decision,
        nginx::clock().steady + patience,
    )
}

#[cold]
pub fn resume<'r>(
    request: Request<'r>,
    ctx: &'r Ctx<'r>,
    pending: &Pending,
) -> Result<OpenStage, Step> {
    await_decision(
        request,
        ctx,
        pending.stage,
        pending.decision.take(),
        pending.deadline,
    )
}

fn send(request: Request<'_>, claims: &[Claim<'_>], verdict: Verdict) -> Option<Decision> {
    let (limits, clock) = (store::limits().ok()?, nginx::clock());
    let mut stored = Vec::with_capacity(claims.len());
    for claim in claims {
        let zone = zone_of(request, claim)?;
        if zone.store.has_new_pardon(request.cycle()) {
            limits.forget_refusals();
        }
        zone.carry(request.cycle(), &limits, claim.id);
        let mut sent = StoredClaim::new(zone.index, claim, clock);
        sent.is_provisional |= claim.tag.limit.is_metered();
        sent.must_ask = claim.tag.limit.queue.is_some();
        stored.push(sent);
    }
    Some(limits.decide(stored, verdict))
}

fn patience(request: Request<'_>, claims: &[Claim<'_>]) -> u64 {
    let longest = claims
        .iter()
        .filter_map(|claim| zone_of(request, claim))
        .map(|zone| zone.store.timeout)
        .max();
    MAX_ROUND_TRIPS * longest.unwrap_or(0) + SECOND
}

fn await_decision<'r>(
    request: Request<'r>,
    ctx: &'r Ctx<'r>,
    stage: OpenStage,
    decision: Option<Decision>,
    deadline: u64,
) -> Result<OpenStage, Step> {
    let (answers, now) = (
        decision.as_ref().and_then(Decision::take),
        nginx::clock().steady,
    );
    let park = |decision: Decision| -> Result<_, OutOfMemory> {
        let waker = request.waker()?;
        decision.when_done(move || waker.wake());
        ctx.pending.set(Some(request.pool().keep(Pending {
            stage,
            decision: Cell::new(Some(decision)),
            deadline,
        })?));
        Ok(Step::wait(deadline - now))
    };
    if let Some(Ok(step)) = decision
        .filter(|_| answers.is_none() && now < deadline)
        .map(park)
    {
        return Err(step);
    }
    match with_stored(ctx, stage, |claims| {
        conclude(request, claims, &answers.unwrap_or_default(), stage.verdict)
    }) {
        Ok(verdict) => {
            settle::cancel_from(request, ctx, stage.start, |claim| {
                !verdict.admits(claim.dry_run)
            });
            Ok(OpenStage { verdict, ..stage })
        }
        Err(denying) => {
            settle::cancel_from(request, ctx, stage.start, |_| true);
            Err(answer::store_is_down(request, ctx, denying))
        }
    }
}

/// Gives each claim its reading and outcome; one without an answer has failed. A claim that passes
/// under `on_error=allow` keeps `reading.now == 0` and stays uncharged. The error is an enforced
/// zone with `on_error=deny`.
fn conclude<'r>(
    request: Request<'r>,
    claims: &mut [Claim<'r>],
    answers: &[StoredClaim],
    mut verdict: Verdict,
) -> Result<Verdict, &'r config::Zone> {
    let (mut on_this_node, mut denying) = (Vec::new(), None);
    for (index, claim) in claims.iter_mut().enumerate() {
        if let Some(answer) = answers.get(index).filter(|answer| !answer.failed) {
            answer.answer(claim);
            claim.tag.receipt = answer.receipt.max(1);
            if let Some((seen, _)) = tables_of(request, claim).filter(|_| claim.reading.now != 0) {
                seen.follow(claim, nginx::clock(), nginx::process());
            }
            if let Some((_, bans)) = claim
                .abuse
                .and_then(|abuse| abuse.ban)
                .filter(|_| claim.reading.now != 0)
            {
                follow_ban(
                    bans,
                    claim.id,
                    answer.banned_until(),
                    nginx::clock().wall,
                    nginx::process(),
                );
            }
            if answer.banned_until() > 0 {
                claim.note_ban(answer.banned_until(), claim.reading.now);
            }
            if claim.is_refused() {
                verdict.note_refusal(claim.dry_run);
            }
            continue;
        }
        claim.reading = Reading::default();
        match zone_of(request, claim).and_then(|zone| zone.store.on_error) {
            None | Some(OnError::Local) => on_this_node.push(index),
            Some(OnError::Deny) if !claim.dry_run => {
                denying = denying.or(Some(&*claim.tag.limit.zone))
            }
            Some(OnError::Deny | OnError::Allow) => {}
        }
    }
    // A refusal tells the caller more than a 503 would.
    if let Some(zone) = denying.filter(|_| !verdict.refused) {
        return Err(zone);
    }
    if !on_this_node.is_empty() && !verdict.refused {
        decide_on_this_node(request, claims, &on_this_node, &mut verdict);
    }
    Ok(verdict)
}

#[cold]
fn decide_on_this_node<'r>(
    request: Request<'r>,
    claims: &mut [Claim<'r>],
    indices: &[usize],
    verdict: &mut Verdict,
) {
    let (clock, process) = (nginx::clock(), nginx::process());
    let mut local: Vec<Claim<'_>> = indices.iter().map(|&index| claims[index]).collect();
    for claim in &mut local {
        if let Some((seen, unsent)) = tables_of(request, claim) {
            // Those from before the zone had a store, or from a state file.
            unsent
                .entries_of(claim.id, clock)
                .for_each(|entry| seen.put(claim.id, entry, clock, process));
            claim.table = seen;
        }
    }
    // The request has its context by now, so this does not fail.
    let _ = request
        .observe::<Limits>(Interest::Logged)
        .and(Ctx::of(request))
        .map(|ctx| ctx.is_counted_alone.set(true));
    decide::decide(&mut local, clock, process);
    for (&index, claim) in indices.iter().zip(local) {
        if claim.is_refused() {
            verdict.note_refusal(claim.dry_run);
        }
        claims[index] = claim;
    }
}

/// Keeps for the store what this node has charged in its place, now that the cost is final.
pub fn note_unsent<'r>(request: Request<'r>, claims: &[Claim<'r>]) {
    for claim in claims
        .iter()
        .filter(|claim| claim.outcome == Outcome::Charged && claim.tag.receipt == 0)
    {
        tables_of(request, claim)
            .inspect(|(_, unsent)| unsent.add(claim, nginx::clock(), nginx::process()));
    }
}

/// Changes what a claim with a store's receipt costs.
pub fn amend(request: Request<'_>, claim: &mut Claim<'_>, cost: u64) {
    if let (Some(zone), Ok(limits)) = (zone_of(request, claim), store::limits()) {
        let mut stored = StoredClaim::new(zone.index, claim, nginx::clock());
        stored.receipt = claim.tag.receipt;
        limits.amend(&stored, cost);
    }
    claim.cost = cost;
}
