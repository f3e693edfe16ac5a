//! Which stage a request meets in each of nginx's phases.

use super::stage::{check, check_in, go_through, on_failure};
use super::{Limits, Location, settle, waiting};
use crate::log;
use crate::nginx::{Conf, Flow, OutOfMemory, Phase, Request, Source};
use limit_id_policy::config::{Block, Limit, Stage};
use limit_id_policy::identify::read_body_for;
use std::rc::Rc;

/// Only the phases that some location needs get a handler.
pub fn add_handlers(conf: &mut Conf<'_>, location: &mut Location) {
    let block = &location.block;
    let needs_body = |limit: &Rc<Limit>| {
        limit.body_keys().count() > 0 || limit.may_be_late() || limit.is_metered()
    };
    location.reads_body_for_return =
        of_return(block).any(needs_body) && conf.has_return() && !conf.has_content_handler();
    location.is_plain = block.has(Stage::Early)
        && block.auth_variables.is_empty()
        && !block.has(Stage::Slots)
        && location.screen.is_empty();
    if location.reads_body_for_return {
        conf.add_handler(Phase::Rewrite, read_body_for_return);
    }
    if of_return(block).count() > 0 && conf.may_return() {
        conf.add_handler(Phase::Return, on_return);
    }
    if block.has(Stage::Early) || block.has(Stage::Slots) {
        conf.add_handler(Phase::Preaccess, preaccess);
    }
    if block.has(Stage::Late)
        || block.has(Stage::Queued)
        || block.limits(Stage::All).any(|limit| limit.settle.is_some())
    {
        conf.add_handler(Phase::Precontent, precontent);
    }
    if block.duties(Stage::All).acts_at_end
        || block
            .limits(Stage::All)
            .any(|limit| limit.zone.store.is_some())
    {
        conf.need_log_phase();
    }
}

fn of_return(block: &Block) -> impl Iterator<Item = &Rc<Limit>> {
    block
        .limits(Stage::Return)
        .chain(block.limits(Stage::QueuedForReturn))
}

/// For a request that may turn out to be a replay. It meets only [`Stage::EarlyForReplay`], and the
/// caller has it [`check`]ed against the later stages.
#[inline]
pub fn defer(request: Request<'_>, is_deferred: bool) -> Result<(), OutOfMemory> {
    let ctx = if is_deferred {
        Some(request.ctx_or_new::<Limits>()?)
    } else {
        request.ctx::<Limits>()
    };
    ctx.inspect(|ctx| ctx.is_deferred.set(is_deferred));
    Ok(())
}

fn is_deferred(request: Request<'_>) -> bool {
    request
        .ctx::<Limits>()
        .is_some_and(|ctx| ctx.is_deferred.get())
}

#[inline(always)]
fn preaccess(request: Request<'_>) -> Flow {
    let location = request.loc_conf::<Limits>();
    match request.blank() {
        blank @ Some(_) if location.is_plain && !request.is_error_page() => {
            go_through(request, blank, location, Stage::Early)
        }
        _ if location.block.has(Stage::Early) || location.block.has(Stage::Slots) => {
            preaccess_with_care(request, location)
        }
        _ => Ok(()),
    }
}

#[cold]
fn preaccess_with_care<'r>(request: Request<'r>, location: &'r Location) -> Flow {
    location.screen.check(request, &location.block)?;
    let touched = || {
        location
            .block
            .auth_variables
            .iter()
            .filter(|&&variable| request.has_touched(variable))
            .count()
    };
    let touched_before = touched();
    let flow = match is_deferred(request) {
        true => check(request, Stage::EarlyForReplay),
        false => check(request, Stage::Early).and_then(|()| check(request, Stage::Slots)),
    };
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
    if let Some(ctx) = request.ctx::<Limits>() {
        settle::settle_so_far(request, ctx);
        // A waiter whose client has left comes to its `post_action` before it ends.
        let is_here =
            |settings: &_| std::ptr::eq(settings, &request.loc_conf::<Limits>().block.settings);
        if ctx.waiting.get().is_some() && !ctx.settings.get().is_some_and(is_here) {
            waiting::abandon(request, ctx);
        }
    }
    let location = request.loc_conf::<Limits>();
    if location.block.has(Stage::Late) && !is_deferred(request) {
        check(request, Stage::Late)?;
    }
    if location.block.has(Stage::Queued) && !is_deferred(request) {
        check_in(request, request.blank(), location, Stage::Queued)?;
    }
    Ok(())
}

fn on_return(request: Request<'_>) -> Flow {
    check(request, Stage::Return).and_then(|()| check(request, Stage::QueuedForReturn))
}

fn read_body_for_return(request: Request<'_>) -> Flow {
    let location = request.loc_conf::<Limits>();
    if !location.reads_body_for_return
        || request.is_error_page()
        || request.source() == Source::Refusal
    {
        return Ok(());
    }
    of_return(&location.block).try_for_each(|limit| {
        read_body_for(request, &location.block, limit)
            .or_else(|failure| on_failure(request, limit, failure, true))
    })
}
