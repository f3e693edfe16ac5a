//! A first stage of plain limits, which known keys pass without a [`Context`](crate::context::Context).

use super::prepare;
use crate::config::{Limits, Location};
use crate::context::{Lane, LaneTag, Ticket};
use crate::identify::{Found, Reader};
use crate::nginx::{self, Request, Step, Trace};
use limit_id_engine::stats::Status;
use limit_id_engine::table::lane::pass;
use std::sync::atomic::Ordering::Relaxed;

pub(super) enum Shortcut<'r> {
    Passed,
    /// Nothing is charged, and these are the stage's claims.
    Identified(&'r [Ticket]),
    NotTaken,
}

#[inline(always)]
pub(super) fn take<'r>(
    request: Request<'r>,
    location: &'static Location,
    limits: &'static Limits,
) -> Result<Shortcut<'r>, Step> {
    let is_first_stage = match request.trace() {
        Trace::Nothing => true,
        Trace::Tickets(_) => false,
        Trace::Context(context) => !context.has_charges() && context.answer.get().is_none(),
    };
    match &limits.lanes.get_or_init(|| lanes_for(limits).unwrap_or_default())[..] {
        _ if !is_first_stage => Ok(Shortcut::NotTaken),
        // A copy without loops.
        [lane] => take_lanes(request, location, limits, std::slice::from_ref(lane)),
        [] => Ok(Shortcut::NotTaken),
        lanes => take_lanes(request, location, limits, lanes),
    }
}

#[inline(always)]
fn take_lanes<'r>(
    request: Request<'r>,
    location: &'static Location,
    limits: &Limits,
    lanes: &'static [Lane],
) -> Result<Shortcut<'r>, Step> {
    let mut tickets = request.pool().room_for(lanes.len())?;
    let mut latest = Found::Nothing;
    for lane in lanes {
        match lane.tag.reader.read(request, &mut latest) {
            Found::One(id) => tickets.push(Ticket::new(lane, id)),
            Found::Nothing => {}
            Found::Unusual => return Ok(Shortcut::NotTaken),
        }
    }
    let tickets = tickets.into_slice();
    if !pass(tickets, nginx::clock(), nginx::process(), |tag| _ = tag.passed.fetch_add(1, Relaxed)) {
        return Ok(Shortcut::Identified(tickets));
    }
    if limits.watch_response || !request.leave_tickets(tickets) {
        keep_in_context(request, location, limits, tickets)?;
    }
    Ok(Shortcut::Passed)
}

#[cold]
fn lanes_for(limits: &Limits) -> Option<Box<[Lane]>> {
    let readers = Reader::for_zones(limits.list.iter().map(|limit| limit.zone));
    let lane = |(&limit, reader): (&&'static crate::config::Limit, Reader)| {
        let ((rule, cost), memory) = (limit.plain_terms()?, limit.zone.memory.get()?);
        let passed = memory.counters.word(Status::Passed as usize, nginx::process().id);
        Lane::new(LaneTag { limit, reader, passed }, &memory.table, rule, cost).filter(|_| !limits.are_dry_run)
    };
    limits.list.iter().zip(readers).map(lane).collect()
}

#[inline(never)]
fn keep_in_context(
    request: Request<'_>,
    location: &'static Location,
    limits: &Limits,
    tickets: &[Ticket],
) -> Result<(), Step> {
    let context = request.context_or_new()?;
    prepare(request, context, location, limits)?;
    Ok(context.add_passed(request.pool(), tickets)?)
}
