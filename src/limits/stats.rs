//! Keeping track of a stage's outcome: counters, the most-refused lists, the log and the variables.

use super::ctx::{Ctx, OpenStage};
use super::{Limits, log_lines, zone};
use crate::keyval::Unwritten;
use crate::nginx::{self, Request};
use crate::{log, task};
use limit_id_limiter::abuse::AbuseCheck;
use limit_id_limiter::claim::{Outcome, Wait};
use limit_id_limiter::keyval::{BanNote, Entry};
use limit_id_limiter::stats::{Cause, Status};
use limit_id_policy::claim::{self, Claim, by_limit, last_to_clear};
use limit_id_policy::config::{AbuseTable, Zone};
use limit_id_policy::identify::{Failure, kept_label, put_label};

/// For a stage that no enforced limit refused. Gives the milliseconds that the request must wait.
pub fn passed<'r>(request: Request<'r>, ctx: &Ctx<'r>, stage: OpenStage, may_delay: bool) -> u64 {
    ctx.with_claims(|claims| {
        let (claims, mut is_delayed) = (&claims[stage.start..], false);
        for claims in by_limit(claims).filter(|claims| claims[0].outcome == Outcome::Charged) {
            let status = claims
                .iter()
                .map(|claim| claim::status(claim, may_delay))
                .max()
                .unwrap_or(Status::Passed);
            is_delayed |= status != Status::Passed;
            zone::count(request, &claims[0].tag.limit.zone, status);
            if claims.iter().any(|claim| claim.evicts) {
                log_lines::eviction(request, &claims[0].tag.limit.zone);
            }
        }
        if !claims.is_empty() {
            ctx.raise_status(Status::Passed, None, None);
        }
        if let Some(index) = stage
            .verdict
            .refused_in_dry_run
            .then(|| note_refusals(request, claims, true))
            .flatten()
        {
            ctx.raise_status(
                Status::RejectedDryRun,
                Some(&claims[index].tag.limit.zone),
                claims[index].wait().seconds(),
            );
        }
        if is_delayed {
            note_delays(request, ctx, claims)
        } else {
            0
        }
    })
}

fn note_delays<'r>(request: Request<'r>, ctx: &Ctx<'r>, claims: &[Claim<'r>]) -> u64 {
    let note_longest = |dry_run: bool, status: Status| {
        let delayed = claims.iter().filter(|claim| {
            claim.dry_run == dry_run && (claim.delay() > 0 || claim.tag.has_waited)
        });
        delayed
            .max_by_key(|claim| claim.delay())
            .map_or(0, |claim| {
                log_lines::delay(request, claim);
                ctx.raise_status(status, Some(&claim.tag.limit.zone), None);
                claim.delay()
            })
    };
    note_longest(true, Status::DelayedDryRun);
    note_longest(false, Status::Delayed)
}

/// For a stage that was refused. Gives the index of the claim that clears last.
#[inline]
pub fn refused<'r>(request: Request<'r>, ctx: &Ctx<'r>, stage: OpenStage) -> usize {
    ctx.with_claims(|claims| {
        if stage.verdict.refused_in_dry_run {
            note_refusals(request, &claims[stage.start..], true);
        }
        stage.start + note_refusals(request, &claims[stage.start..], false).unwrap_or(0)
    })
}

/// Counts each refusal, and logs the one that clears last: one line a request, as fail2ban expects.
fn note_refusals<'r>(request: Request<'r>, claims: &[Claim<'r>], dry_run: bool) -> Option<usize> {
    let mut counted = None;
    for claim in claims
        .iter()
        .filter(|claim| claim.is_refused() && claim.dry_run == dry_run)
    {
        let zone = &*claim.tag.limit.zone;
        let Some(memory) = zone::memory(request, zone) else {
            continue;
        };
        if counted.replace(zone.index) != Some(zone.index) {
            memory.count(if dry_run {
                Status::RejectedDryRun
            } else {
                Status::Rejected
            });
            if claim.outcome == Outcome::Full && !dry_run {
                memory.count_cause(Cause::NoRoom);
            }
        }
        claim.abuse.inspect(|abuse| note_ban(request, claim, abuse));
        memory
            .most_refused
            .note(claim.id, dry_run, nginx::clock().steady, |text| {
                put_label(text, request, zone, claim.id)
            });
    }
    last_to_clear(claims, dry_run).inspect(|&last| log_lines::refusal(request, &claims[last]))
}

#[cold]
fn note_ban<'r>(request: Request<'r>, claim: &Claim<'r>, abuse: &AbuseCheck<'r>) {
    let zone = &*claim.tag.limit.zone;
    if let length @ 1.. = abuse.new_ban.take() {
        let its_zone = super::Zone::of(request, zone);
        its_zone
            .abuse_table(request.cycle(), AbuseTable::Bans)
            .inspect(|bans| bans.count(Status::Rejected));
        let note = BanNote {
            label: kept_label(request, zone, claim.id),
            is_dry_run: claim.dry_run,
        };
        let (entry, keyval_zone) = (
            Entry::new(claim.id, nginx::clock().wall + length, &note),
            its_zone.bans.clone(),
        );
        task::spawn(async move {
            if let Some(keyval_zone) = keyval_zone
                && keyval_zone
                    .update(entry.id, entry.topic, |_| entry.clone())
                    .await
                    .is_err_and(|why| why != Unwritten::NoRoom)
            {
                keyval_zone.note_miss(&entry);
            }
        });
        log_lines::ban(request, claim, length);
    } else if abuse.ban.is_some()
        && claim.outcome == Outcome::Exceeded
        && claim.wait() != Wait::Forever
    {
        log::fault(
            request,
            Some(zone),
            format_args!("it has no room for another ban; give it more memory"),
        );
    }
}

pub fn blocked<'r>(request: Request<'r>, zone: &'r Zone, id: u64) {
    if let Some(memory) = zone::memory(request, zone) {
        memory.count(Status::Rejected);
        memory.count_cause(Cause::Blocked);
        memory
            .most_refused
            .note(id, false, nginx::clock().steady, |text| {
                put_label(text, request, zone, id)
            });
    }
    log_lines::blocked(request, zone, id);
}

pub fn failed_in_dry_run<'r>(
    request: Request<'r>,
    ctx: &Ctx<'r>,
    zone: &'r Zone,
    failure: Failure<'r>,
) {
    if ctx.has_left_out(zone) {
        return;
    }
    ctx.leave_out(request.pool(), zone);
    let (status, detail) = failure.describe();
    let level = request.loc_conf::<Limits>().block.settings.log_level();
    log::note(
        request,
        level,
        Some(zone),
        format_args!("dry run, would answer {status}: {detail}"),
    );
    zone::count(request, zone, Status::RejectedDryRun);
    ctx.raise_status(Status::RejectedDryRun, Some(zone), None);
}
