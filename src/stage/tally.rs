//! Keeping track of a stage's outcome: counters, the most-refused lists, the log and the variables.

use super::lines;
use crate::config::Zone;
use crate::context::{Charge, Context, by_limit};
use crate::identify::{Failure, put_label};
use crate::nginx::Request;
use crate::{answer, journal};
use limit_id_engine::claim::Outcome;
use limit_id_engine::decide::Verdict;
use limit_id_engine::stats::Status;

/// For a stage that no enforced limit refused. Gives the milliseconds that the request must wait.
#[inline(always)]
pub fn passed(
    request: Request<'_>,
    context: &Context<'_>,
    claims: &[Charge<'_>],
    verdict: Verdict,
    may_delay: bool,
) -> u64 {
    let mut previous = std::ptr::null();
    let is_plain = |claim: &Charge<'_>| {
        let is_another_limit = !std::ptr::eq(std::mem::replace(&mut previous, claim.tag.limit), claim.tag.limit);
        is_another_limit && !claim.evicts && claim.delay() == 0
    };
    if verdict.refused_in_dry_run || !claims.iter().all(is_plain) {
        return passed_with_remarks(request, context, claims, may_delay);
    }
    claims.iter().for_each(|claim| claim.tag.limit.zone.count(Status::Passed));
    if !claims.is_empty() && context.status.get().is_none() {
        context.status.set(Some(Status::Passed));
    }
    0
}

#[inline(never)]
fn passed_with_remarks(request: Request<'_>, context: &Context<'_>, claims: &[Charge<'_>], may_delay: bool) -> u64 {
    let delay = |claim: &Charge<'_>| if may_delay { claim.delay() } else { 0 };
    for claims in by_limit(claims).filter(|claims| claims[0].outcome == Outcome::Charged) {
        let zone = claims[0].tag.limit.zone;
        match (claims.iter().any(|claim| delay(claim) > 0), claims[0].dry_run) {
            (false, _) => zone.count(Status::Passed),
            (true, true) => zone.count(Status::DelayedDryRun),
            (true, false) => zone.count(Status::Delayed),
        }
        if claims.iter().any(|claim| claim.evicts) {
            lines::eviction(request, zone);
        }
    }
    context.raise_status(Status::Passed, None);
    if let Some(claim) = note_refusals(request, claims, true).map(|index| &claims[index]) {
        context.raise_status(Status::RejectedDryRun, Some((claim.tag.limit.zone, claim.wait().seconds())));
    }
    let note_longest_delay = |dry_run: bool, status: Status| {
        let delayed = claims.iter().filter(|claim| claim.dry_run == dry_run && delay(claim) > 0);
        delayed.max_by_key(|claim| claim.delay()).map_or(0, |claim| {
            lines::delay(request, claim);
            context.raise_status(status, Some((claim.tag.limit.zone, None)));
            claim.delay()
        })
    };
    note_longest_delay(true, Status::DelayedDryRun);
    note_longest_delay(false, Status::Delayed)
}

/// For a stage that was refused. Gives the index of the claim that clears last.
#[inline(always)]
pub fn refused(request: Request<'_>, claims: &[Charge<'_>], verdict: Verdict) -> usize {
    if verdict.refused_in_dry_run {
        note_refusals(request, claims, true);
    }
    note_refusals(request, claims, false).unwrap_or(0)
}

/// Counts each refusal, and logs the one that clears last: one line a request, as fail2ban expects.
fn note_refusals(request: Request<'_>, claims: &[Charge<'_>], dry_run: bool) -> Option<usize> {
    let mut last: Option<usize> = None;
    let mut counted = std::ptr::null();
    for (index, claim) in claims.iter().enumerate().filter(|(_, claim)| claim.is_refused() && claim.dry_run == dry_run)
    {
        let zone = claim.tag.limit.zone;
        if !std::ptr::eq(std::mem::replace(&mut counted, zone), zone) {
            zone.count(if dry_run { Status::RejectedDryRun } else { Status::Rejected });
        }
        if let Some(memory) = zone.memory.get() {
            memory.most_refused.note(claim.id, |text| put_label(text, request, zone, claim.id));
        }
        let rank = |claim: &Charge<'_>| (claim.wait(), std::cmp::Reverse(claim.tag.limit.position));
        if last.is_none_or(|last| rank(claim) > rank(&claims[last])) {
            last = Some(index);
        }
    }
    lines::refusal(request, &claims[last?]);
    last
}

pub fn failed_in_dry_run(request: Request<'_>, context: &Context<'_>, zone: &'static Zone, failure: Failure) {
    let (status, detail) = answer::describe(failure);
    let level = request.location().settings.log_level();
    journal::note(request, level, Some(zone), format_args!("dry run, would answer {status}: {detail}"));
    zone.count(Status::RejectedDryRun);
    context.raise_status(Status::RejectedDryRun, Some((zone, None)));
}
