//! Which limits a request meets at each of nginx's hooks. [`check`] holds it against them.

mod check;
mod lines;
mod shortcut;
mod tally;

use crate::config::{Limits, Location};
use crate::context::Context;
use crate::nginx::{Flow, Request};
use crate::{answer, confirm, idempotency, identify, journal};
use check::Stage;
use limit_id_engine::body::Unreadable;

#[inline(always)]
pub fn before_access(request: Request<'_>) -> Flow {
    let location = request.location();
    if location.is_elaborate {
        elaborate_first_stage(request, location)
    } else {
        Stage::new(request, location, &location.early).check()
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
    let flow = run(request, location, limits);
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
    if location.late.list.is_empty() { Ok(()) } else { run(request, location, &location.late) }
}

#[inline(never)]
fn around_lookup(request: Request<'_>, location: &'static Location) -> Flow {
    run(request, location, &location.for_replays)?;
    match idempotency::look_up(request, &location.idempotency)? {
        idempotency::Route::ToUpstream => run(request, location, &location.all),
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
    let stage = Stage::new(request, location, &location.own);
    for limit in stage.limits.list.iter().filter(|_| context.answer.get().is_none()) {
        identify::read_body_keys(request, limit.zone).or_else(|failure| stage.on_failure(limit, failure))?;
    }
    Ok(())
}

pub fn on_return(request: Request<'_>) -> Flow {
    let location = request.location();
    confirm::watch(request, location)?;
    Stage { may_wait: false, ..Stage::new(request, location, &location.own) }.check()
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

/// Out of line. Only the commonest caller has a stage inlined.
#[inline(never)]
fn run(request: Request<'_>, location: &'static Location, limits: &'static Limits) -> Flow {
    Stage::new(request, location, limits).check()
}
