//! Keeps track of what the admission did: counters, the lists of refusals and bans, and the log.

use super::{Limits, Zone, calls, log_lines, plans, standing, zone};
use crate::identity::rejections::{self, Counted};
use crate::keyval::Unwritten;
use crate::nginx::{self, Level, Request, Responder};
use crate::store;
use crate::{log, task};
use limit_id_limiter::abuse::follow_ban;
use limit_id_limiter::{
    abuse::AbuseCheck,
    claim::Outcome,
    keyval::{BanNote, KeyvalEntry},
    stats::{Cause, MostRefused, Status},
};
use limit_id_policy::claim::key_id;
use limit_id_policy::{
    admission::Notice,
    claim::{self, Claim, by_limit},
    config::{self, AbuseTable},
    identify::{Failure, kept_label, label_of, put_label},
};
use std::sync::atomic::Ordering::Relaxed;

/// Inlined, so that each caller keeps only the arm of its notice.
#[inline(always)]
pub fn record<'r>(request: Request<'r>, notice: Notice<'_, 'r>) {
    match notice {
        Notice::Decided { claims, may_delay } => {
            for claims in by_limit(claims) {
                count_decided(request, claims, may_delay);
                if claims[0].tag.limit.zone.memory.has_plans {
                    claims
                        .iter()
                        .for_each(|claim| _ = plans::note(request, claim));
                }
            }
        }
        // One line a request, as fail2ban expects.
        Notice::Refused(claim) => log_lines::refusal(request, claim),
        Notice::Delayed(claim) => log_lines::delay(request, claim),
        Notice::RanUnqueued(zone, run) => {
            let queue = Zone::of(request, zone).queue.as_ref();
            if let Some(queue) = queue.and_then(|it| it.dry_run(request.cycle())) {
                queue.note(run, nginx::clock().steady);
            }
        }
        Notice::Failed(Some(zone), Failure::Blocked { id, .. }) => {
            count_rejected(request, zone, Some(Cause::Blocked));
            list_refused(request, zone, id, false);
            log_lines::blocked(request, zone, id);
        }
        Notice::Failed(zone, failure) => {
            let (status, detail) = failure.describe();
            log::note(
                request,
                Level::Info,
                zone,
                format_args!("answering {status}: {detail}"),
            );
            if let Some(zone) = zone {
                let cause = if status < 500 {
                    Cause::BadRequest
                } else {
                    Cause::Error
                };
                count_rejected(request, zone, Some(cause));
            }
        }
        Notice::FailedInDryRun(zone, failure) => {
            let (status, detail) = failure.describe();
            let level = request.loc_conf::<Limits>().block.settings.log_level();
            let message = format_args!("dry run, would answer {status}: {detail}");
            log::note(request, level, Some(zone), message);
            zone::count(request, zone, Status::RejectedDryRun);
        }
        // It has had its memory since the refusal, so this cannot fail.
        Notice::AskedAfresh => _ = request.set_source(Responder::AfterRefusal),
        Notice::StoreDown(zone) => count_rejected(request, zone, Some(Cause::NoStore)),
        Notice::RejectionsSpent { key, dry_run } => count_unaccepted(request, key, dry_run),
        Notice::Rejection(key) => rejections::count(request.cycle(), key, Counted::Rejection),
        Notice::StandingRead(zone) => standing::count(request, zone),
        Notice::Warned(claim, share) => note_warning(request, claim, share),
        Notice::UnmeteredCall { zone, dry_run } => calls::count_other(request, zone, dry_run),
    }
}

/// Its line is one that fail2ban passes over, because a ban would shut out the address's known
/// callers.
#[cold]
fn count_unaccepted(request: Request<'_>, key: &config::Key, dry_run: bool) {
    let (counted, manner) = if dry_run {
        (Counted::RefusalInDryRun, ", dry run,")
    } else {
        (Counted::Refusal, "")
    };
    rejections::count(request.cycle(), key, counted);
    let level = request.loc_conf::<Limits>().block.settings.log_level();
    let name = &key.name;
    let message =
        format_args!("refusing a new credential{manner} by the rejections= of \"${name}\"");
    log::note(request, level, None, message);
}

/// A limit counts a request once, however many values it has for the key.
#[inline]
fn count_decided<'r>(request: Request<'r>, claims: &[Claim<'r>], may_delay: bool) {
    if claims.iter().any(Claim::is_refused) {
        return count_refused(request, claims);
    }
    // Otherwise another limit has refused the request, or a store did not answer.
    if claims[0].outcome == Outcome::Charged {
        let zone = &claims[0].tag.limit.zone;
        let status = claims.iter().map(|it| claim::status(it, may_delay)).max();
        let status = status.unwrap_or(Status::Passed);
        zone::count(request, zone, status);
        if status != Status::Passed {
            add_delay(request, claims);
        }
        if claims.iter().any(|claim| claim.evicts) {
            log_lines::eviction(request, zone);
        }
    }
}

#[cold]
fn add_delay<'r>(request: Request<'r>, claims: &[Claim<'r>]) {
    if let Some(memory) = zone::memory(request, &claims[0].tag.limit.zone) {
        let delay = claims.iter().map(Claim::delay).max().unwrap_or(0);
        memory.delays[usize::from(claims[0].dry_run)].fetch_add(delay, Relaxed);
    }
}

fn count_refused<'r>(request: Request<'r>, claims: &[Claim<'r>]) {
    let mut last_id = 0;
    for (index, claim) in claims.iter().filter(|it| it.is_refused()).enumerate() {
        let zone = &*claim.tag.limit.zone;
        if index == 0 && claim.dry_run {
            zone::count(request, zone, Status::RejectedDryRun);
        } else if index == 0 {
            let cause = (claim.outcome == Outcome::Full).then_some(Cause::NoRoom);
            count_rejected(request, zone, cause);
        }
        if let Some(abuse) = claim.abuse {
            note_ban(request, claim, abuse);
        }
        // A ban refuses both claims of an override with a window of its own.
        if index == 0 || key_id(claim) != last_id {
            list_refused(request, zone, key_id(claim), claim.dry_run);
        }
        last_id = key_id(claim);
    }
}

#[inline]
fn count_rejected(request: Request<'_>, zone: &config::Zone, cause: Option<Cause>) {
    if let Some(memory) = zone::memory(request, zone) {
        memory.count(Status::Rejected);
        if let Some(cause) = cause {
            memory.count_cause(cause);
        }
    }
}

#[inline]
fn list_refused(request: Request<'_>, zone: &config::Zone, id: u64, dry_run: bool) {
    if let Some(memory) = zone::memory(request, zone) {
        let label = |room: &mut [u8]| {
            put_label(room, request, zone, id);
            // A name that does not fit leaves only its class.
            if room.starts_with(b"user:\0")
                && let Ok(whole) = label_of(request, zone, id)
                && let Some(start) = whole.get(..room.len())
            {
                room.copy_from_slice(start);
                room[start.len() - 1] = MostRefused::CUT;
            }
        };
        memory
            .most_refused
            .note(id, dry_run, nginx::clock().steady, label);
    }
}

#[cold]
fn note_warning(request: Request<'_>, claim: &Claim<'_>, share: u64) {
    let zone = Zone::of(request, &claim.tag.limit.zone);
    if let Some(marks) = zone.abuse_table(request.cycle(), AbuseTable::Warnings) {
        marks.count(Status::Passed);
    }
    log_lines::warning(request, claim, share);
}

#[cold]
fn note_ban<'r>(request: Request<'r>, claim: &Claim<'r>, abuse: &AbuseCheck<'r>) {
    let config = &*claim.tag.limit.zone;
    let length = abuse.new_ban.take();
    if length == 0 {
        if abuse.ban.is_some() && claim.earns_ban() {
            let fault = "it has no room for another ban; give it more memory";
            log::fault(request, Some(config), format_args!("{fault}"));
        }
        return;
    }
    let (zone, id, now) = (
        Zone::of(request, config),
        key_id(claim),
        nginx::clock().wall,
    );
    let until = now + length;
    if let Some(bans) = zone.abuse_table(request.cycle(), AbuseTable::Bans) {
        bans.count(Status::Rejected);
        // The ban is the key's, and outlasts the override whose counter has started it.
        if id != claim.id {
            follow_ban(&bans.table, id, until, now, nginx::process());
            if let (Some(stored), Ok(limits)) = (&zone.stored, store::limits()) {
                limits.ban(stored.index, id, until);
            }
        }
    }
    if let Some(list) = zone.bans.clone() {
        let note = BanNote {
            label: kept_label(request, config, id),
            is_dry_run: claim.dry_run,
        };
        let entry = KeyvalEntry::new(id, until, &note);
        task::spawn(async move {
            let listed = list.update(entry.id, entry.topic, |_| entry.clone()).await;
            if listed.is_err_and(|why| why != Unwritten::NoRoom) {
                list.keep_unsent(&entry);
            }
        });
    }
    log_lines::ban(request, claim, length);
}
