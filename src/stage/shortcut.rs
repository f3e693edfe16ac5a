//! A first stage of fixed, local limits. Nearly every request passes them, and most need no
//! [`Context`](crate::context::Context) for that.

use super::Stage;
use crate::config::{Limit, Limits};
use crate::context::{Lane, LaneTag, Ticket};
use crate::identify::{Failure, Found, Reader};
use crate::nginx::{self, Step, Trace};
use limit_id_engine::stats::Status;
use limit_id_engine::table::lane::pass;
use std::sync::atomic::Ordering::Relaxed;

pub(super) enum Shortcut<'r> {
    Passed,
    /// Nothing is charged, and these are the stage's claims.
    Identified(&'r [Ticket]),
    Failed(&'static Limit, &'r Failure),
    NotTaken,
}

#[inline(always)]
pub(super) fn take(stage: Stage<'_>) -> Result<Shortcut<'_>, Step> {
    let Stage { request, limits, .. } = stage;
    let is_first_stage = match request.trace() {
        Trace::Nothing => true,
        Trace::Tickets(_) => false,
        Trace::Context(context) => !context.has_charges() && context.answer.get().is_none(),
    };
    match &limits.lanes.get_or_init(|| lanes_for(limits).unwrap_or_default())[..] {
        _ if !is_first_stage => Ok(Shortcut::NotTaken),
        // A copy without loops.
        [lane] => take_lanes(stage, std::slice::from_ref(lane)),
        [] => Ok(Shortcut::NotTaken),
        lanes => take_lanes(stage, lanes),
    }
}

#[inline(always)]
fn take_lanes<'r>(stage: Stage<'r>, lanes: &'static [Lane]) -> Result<Shortcut<'r>, Step> {
    let Stage { request, limits, .. } = stage;
    let mut tickets = request.pool().room_for(lanes.len())?;
    let mut latest = Found::Nothing;
    for lane in lanes {
        match lane.tag.reader.read(request, &mut latest) {
            Found::One(id) => tickets.push(Ticket::new(lane, id)),
            Found::Nothing => {}
            Found::Several => return Ok(Shortcut::NotTaken),
            Found::Failed(failure) => return Ok(Shortcut::Failed(lane.tag.limit, failure)),
        }
    }
    let tickets = tickets.into_slice();
    // Reading a variable may have made a context.
    let Some(blank) = request.blank_trace().filter(|_| !(limits.watch_response | limits.has_slots)) else {
        return pass_in_context(stage, tickets);
    };
    if !pass_and_count(tickets) {
        return Ok(Shortcut::Identified(tickets));
    }
    blank.leave(tickets);
    Ok(Shortcut::Passed)
}

#[inline(never)]
fn pass_in_context<'r>(stage: Stage<'r>, tickets: &'r mut [Ticket]) -> Result<Shortcut<'r>, Step> {
    let request = stage.request;
    let (context, room) = (request.context_or_new()?, request.pool().room_for(tickets.len())?);
    stage.prepare(context)?;
    if !pass_and_count(tickets) {
        return Ok(Shortcut::Identified(tickets));
    }
    context.start_with(room, tickets);
    Ok(Shortcut::Passed)
}

#[inline(always)]
fn pass_and_count(tickets: &mut [Ticket]) -> bool {
    pass(tickets, nginx::clock, nginx::process(), |tag| _ = tag.passed.fetch_add(1, Relaxed))
}

#[cold]
fn lanes_for(limits: &Limits) -> Option<Box<[Lane]>> {
    let readers = Reader::for_zones(limits.list.iter().map(|limit| limit.zone));
    let lane = |(&limit, reader): (&&'static Limit, Reader)| {
        let ((rule, cost), memory) = (limit.plain_terms()?, limit.zone.memory.get()?);
        let passed = memory.counters.word(Status::Passed as usize, nginx::process().id);
        Lane::new(LaneTag { limit, reader, passed }, &memory.table, rule, cost).filter(|_| !limits.are_dry_run)
    };
    limits.list.iter().zip(readers).map(lane).collect()
}
