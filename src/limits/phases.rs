//! Which stage a request meets in each of nginx's phases.

use super::stage::{check, on_failure};
use super::{Limits, Location};
use crate::log;
use crate::nginx::{Conf, Flow, OutOfMemory, Phase, Request, Source};
use limit_id_policy::config::Stage;
use limit_id_policy::identify::read_body_keys;

/// Only the phases that some location needs get a handler.
pub fn add_handlers(conf: &mut Conf<'_>, location: &mut Location) {
    let block = &location.block;
    let returns = block.has(Stage::Return) && conf.has_return();
    let needs_body = block.limits(Stage::Return).any(|limit| limit.zone.counted.reads_body());
    location.reads_body_for_return = returns && needs_body && !conf.has_content_handler();
    if location.reads_body_for_return {
        conf.add_handler(Phase::Rewrite, read_body_for_return);
    }
    if returns {
        conf.add_handler(Phase::Return, on_return);
    }
    if block.has(Stage::Early) {
        conf.add_handler(Phase::Preaccess, preaccess);
    }
    if block.has(Stage::Late) {
        conf.add_handler(Phase::Precontent, precontent);
    }
    if block.duties(Stage::All).acts_at_end {
        conf.need_log_phase();
    }
}

/// For a request that may turn out to be a replay. It meets only [`Stage::EarlyForReplay`], and the
/// caller has it [`check`]ed against the later stages.
#[inline]
pub fn defer(request: Request<'_>, is_deferred: bool) -> Result<(), OutOfMemory> {
    let ctx = if is_deferred { Some(request.ctx_or_new::<Limits>()?) } else { request.ctx::<Limits>() };
    ctx.inspect(|ctx| ctx.is_deferred.set(is_deferred));
    Ok(())
}

fn is_deferred(request: Request<'_>) -> bool {
    request.ctx::<Limits>().is_some_and(|ctx| ctx.is_deferred.get())
}

#[inline(always)]
fn preaccess(request: Request<'_>) -> Flow {
    let location = request.loc_conf::<Limits>();
    if !location.block.has(Stage::Early) {
        return Ok(());
    }
    match request.blank().filter(|_| location.block.auth_variables.is_empty()) {
        None => preaccess_with_care(request, location),
        blank => super::stage::check_in(request, blank, location, Stage::Early),
    }
}

#[cold]
fn preaccess_with_care(request: Request<'_>, location: &Location) -> Flow {
    let touched = || location.block.auth_variables.iter().filter(|&&variable| request.has_touched(variable)).count();
    let touched_before = touched();
    let flow = check(request, if is_deferred(request) { Stage::EarlyForReplay } else { Stage::Early });
    if touched() > touched_before {
        let advice = "add after_auth to the \"limit_id_zone\" that depends on it";
        log::fault(
            request,
            None,
            format_args!("a limit read a variable before \"auth_request_set\" filled it: {advice}"),
        );
    }
    flow
}

fn precontent(request: Request<'_>) -> Flow {
    if !request.loc_conf::<Limits>().block.has(Stage::Late) || is_deferred(request) {
        return Ok(());
    }
    check(request, Stage::Late)
}

fn on_return(request: Request<'_>) -> Flow {
    check(request, Stage::Return)
}

fn read_body_for_return(request: Request<'_>) -> Flow {
    let location = request.loc_conf::<Limits>();
    if !location.reads_body_for_return || request.is_error_page() || request.source() == Source::Refusal {
        return Ok(());
    }
    location.block.limits(Stage::Return).try_for_each(|limit| {
        read_body_keys(request, &limit.zone).or_else(|failure| on_failure(request, limit, failure, true))
    })
}
