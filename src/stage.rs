//! One stage of a request: identify, decide, answer.
//!
//! A handler runs again after it has waited for a delay, the body or a store. That is harmless,
//! because a stage passes over the zones that the request has already met.

mod shortcut;
mod tally;

pub use tally::count;

use crate::config::{Limit, Limits, Location};
use crate::context::{Charge, Context, OpenStage, Ticket, charges_of};
use crate::identify::{self, Claims, Failure};
use crate::nginx::{self, Flow, Request, Step};
use crate::{answer, confirm, idempotency, journal, settle, store};
use limit_id_engine::body::Unreadable;
use limit_id_engine::claim::Outcome;
use limit_id_engine::decide::{Verdict, decide};
use shortcut::Shortcut;

/// Whether a stage may hold the request up.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Patience {
    MayWait,
    /// `return` is answering right now.
    None,
}

#[inline(always)]
pub fn before_access(request: Request<'_>) -> Flow {
    let location = request.location();
    if location.is_elaborate {
        elaborate_first_stage(request, location)
    } else {
        check(request, location, &location.early, Patience::MayWait)
    }
}

#[inline(never)]
fn elaborate_first_stage(request: Request<'_>, location: &'static Location) -> Flow {
    confirm::watch(request, location)?;
    let limits = if idempotency::applies(request, &location.idempotency) {
        &location.early_for_replays
    } else {
        &location.early
    };
    let touched = || location.auth_variables.iter().filter(|&&variable| request.has_touched(variable)).count();
    let touched_before = touched();
    let flow = run(request, location, limits, Patience::MayWait);
    if touched() > touched_before {
        let advice = "add after_auth to the \"limit_id_zone\" that depends on it";
        journal::fault(
            request,
            None,
            format_args!("a limit read a variable before \"auth_request_set\" filled it: {advice}"),
        );
    }
    flow
}

#[inline(always)]
pub fn after_access(request: Request<'_>) -> Flow {
    let location = request.location();
    if idempotency::applies(request, &location.idempotency) {
        return around_lookup(request, location);
    }
    if location.late.list.is_empty() { Ok(()) } else { run(request, location, &location.late, Patience::MayWait) }
}

#[inline(never)]
fn around_lookup(request: Request<'_>, location: &'static Location) -> Flow {
    run(request, location, &location.for_replays, Patience::MayWait)?;
    match idempotency::look_up(request, &location.idempotency)? {
        idempotency::Route::ToUpstream => run(request, location, &location.all, Patience::MayWait),
        idempotency::Route::ToReplay => Ok(()),
    }
}

#[inline]
pub fn before_rewrite(request: Request<'_>) -> Flow {
    let location = request.location();
    if !location.reads_body_for_return || request.is_error_page() {
        return Ok(());
    }
    let context = request.context_or_new()?;
    for limit in location.own.list.iter().filter(|_| context.answer.get().is_none()) {
        let dry_run = limit.dry_run || location.dry_run;
        identify::read_body_keys(request, limit.zone)
            .or_else(|failure| on_failure(request, limit, dry_run, failure, Patience::MayWait))?;
    }
    Ok(())
}

pub fn on_return(request: Request<'_>) -> Flow {
    let location = request.location();
    confirm::watch(request, location)?;
    run(request, location, &location.own, Patience::None)
}

/// Cuts a chunked body short once it is over `max_body`.
pub fn on_body_part<'r>(request: Request<'r>, context: &'r Context<'r>, length: u64) -> Flow {
    let Some((key, arrived)) = context.keys.arriving.get() else { return Ok(()) };
    context.keys.arriving.set(Some((key, arrived + length)));
    if arrived + length <= key.max_body as u64 {
        return Ok(());
    }
    context.keys.arriving.set(None);
    Err(answer::failure(request, context, None, Unreadable::TooLarge { max_body: key.max_body }.into()))
}

/// [`check`] for all but the commonest caller, which has it inlined.
#[inline(never)]
fn run(request: Request<'_>, location: &'static Location, limits: &'static Limits, patience: Patience) -> Flow {
    check(request, location, limits, patience)
}

#[inline(always)]
fn check(request: Request<'_>, location: &'static Location, limits: &'static Limits, patience: Patience) -> Flow {
    if limits.list.is_empty() || request.is_error_page() {
        return Ok(());
    }
    match shortcut::take(request, location, limits)? {
        Shortcut::Passed => Ok(()),
        Shortcut::Identified(tickets) => check_in_full(request, location, limits, patience, Some(tickets)),
        Shortcut::Failed(limit, &failure) => {
            on_failure(request, limit, false, failure, patience)?;
            check_in_full(request, location, limits, patience, None)
        }
        Shortcut::NotTaken => check_in_full(request, location, limits, patience, None),
    }
}

#[inline(never)]
fn check_in_full(
    request: Request<'_>,
    location: &'static Location,
    limits: &Limits,
    patience: Patience,
    identified: Option<&[Ticket]>,
) -> Flow {
    let context = request.context_or_new()?;
    let (start, verdict) = match context.open_stage.get() {
        _ if context.answer.get().is_some() => return Ok(()),
        Some(stage) => ask_store(request, context, stage)?,
        None => {
            let claims = match identified {
                Some(tickets) => charges_of(tickets, request.pool().room_for(tickets.len())?),
                None => gather(request, context, location, limits, patience)?,
            };
            let start = context.add_charges(request.pool(), claims)?;
            prepare(request, context, location, limits)?;
            decide_from(request, context, start, limits)?
        }
    };
    if verdict.refused {
        return Err(refuse(request, context, start, verdict));
    }
    match context.with_charges(|charges| {
        tally::passed(request, context, &charges[start..], verdict, patience == Patience::MayWait)
    }) {
        0 => Ok(()),
        delay => Err(Step::Wait(delay)),
    }
}

#[inline(always)]
fn gather<'r>(
    request: Request<'r>,
    context: &'r Context<'r>,
    location: &Location,
    limits: &Limits,
    patience: Patience,
) -> Result<&'r mut [Charge<'r>], Step> {
    let is_first_stage = !context.has_charges();
    let mut claims = Claims::new(request.pool(), limits.list.len())?;
    for &limit in &limits.list {
        let dry_run = limit.dry_run || location.dry_run;
        if is_first_stage || !has_met(context, limit, dry_run) {
            claims
                .add(request, limit, dry_run)
                .or_else(|failure| on_failure(request, limit, dry_run, failure, patience))?;
        }
    }
    Ok(claims.into_slice())
}

/// A dry run that charged nothing does not excuse the request from the same zone where it is enforced.
#[inline(never)]
fn has_met(context: &Context<'_>, limit: &Limit, dry_run: bool) -> bool {
    let stands_for_it = |earlier: &Charge<'_>| dry_run || !earlier.dry_run || earlier.outcome == Outcome::Charged;
    context.with_charges(|charges| {
        charges.iter().any(|earlier| std::ptr::eq(earlier.tag.limit.zone, limit.zone) && stands_for_it(earlier))
    })
}

/// `Ok` leaves the limit out of the stage.
#[cold]
fn on_failure(request: Request<'_>, limit: &Limit, dry_run: bool, failure: Failure, patience: Patience) -> Flow {
    let context = request.context_or_new()?;
    match failure {
        Failure::NeedsBody(_) if patience == Patience::None => Ok(()),
        Failure::NeedsBody(key) => {
            context.keys.arriving.set((!dry_run).then_some((key, 0)));
            Err(Step::ReadBody)
        }
        _ if dry_run => {
            tally::failed_in_dry_run(request, context, limit.zone, failure);
            Ok(())
        }
        _ => Err(answer::failure(request, context, Some(limit.zone), failure)),
    }
}

/// Arranges, before anything is charged, for what must happen as the request ends.
#[inline(always)]
fn prepare(request: Request<'_>, context: &Context<'_>, location: &'static Location, limits: &Limits) -> Flow {
    context.location.set(Some(location));
    context.watches_response.set(context.watches_response.get() | limits.watch_response);
    if limits.has_slots && !context.frees_slots.replace(true) {
        request.release_at_end()?;
    }
    Ok(())
}

/// Reserves the local claims first, so that a local refusal makes no round trip.
#[inline(always)]
fn decide_from<'r>(
    request: Request<'r>,
    context: &'r Context<'r>,
    start: usize,
    limits: &Limits,
) -> Result<(usize, Verdict), Step> {
    let (verdict, has_stored) = context.with_charges(|charges| {
        let claims = &mut charges[start..];
        let local = if limits.has_stored { local_count(claims) } else { claims.len() };
        (decide(&mut claims[..local], nginx::clock(), nginx::process()), local < claims.len())
    });
    if has_stored && !verdict.refused {
        ask_store(request, context, OpenStage { start: start as u32, verdict })
    } else {
        Ok((start, verdict))
    }
}

fn local_count(claims: &[Charge<'_>]) -> usize {
    claims.partition_point(|claim| claim.tag.limit.zone.stored.is_none())
}

#[inline(never)]
fn ask_store<'r>(request: Request<'r>, context: &'r Context<'r>, stage: OpenStage) -> Result<(usize, Verdict), Step> {
    context.open_stage.set(None);
    let start = stage.start as usize;
    let progress = context.with_charges(|charges| {
        let claims = &mut charges[start..];
        let (local, stored) = claims.split_at_mut(local_count(claims));
        let progress = store::decide(request, &context.store, stored, stage.verdict);
        match progress {
            store::Progress::Waiting(_) => {}
            store::Progress::Decided(verdict) => {
                local.iter_mut().filter(|claim| !verdict.admits(claim.dry_run)).for_each(settle::cancel)
            }
            store::Progress::Denied(_) => local.iter_mut().for_each(settle::cancel),
        }
        progress
    });
    match progress {
        store::Progress::Decided(verdict) => Ok((start, verdict)),
        store::Progress::Denied(zone) => Err(answer::store_is_down(request, context, zone)),
        store::Progress::Waiting(timeout) => {
            context.open_stage.set(Some(stage));
            Err(Step::Wait(timeout))
        }
    }
}

#[inline(never)]
fn refuse<'r>(request: Request<'r>, context: &'r Context<'r>, start: usize, verdict: Verdict) -> Step {
    let named = context.with_charges(|charges| tally::refused(request, &charges[start..], verdict));
    answer::refusal(request, context, start + named)
}
