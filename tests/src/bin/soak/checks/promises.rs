//! Whether one key's arrivals keep a promise, with each allowance that a fault earns.

use std::collections::BTreeSet;

use crate::features::Promise;
use crate::ledger::{Arrival, Ledger, MILLISECOND, Outcome, SECOND, Steering, Time};

/// Limits go by nginx's monotonic clock, which may be so far from the wall clock.
const CLOCK_TICK: Time = 10 * MILLISECOND;

/// Allowance: what a draining worker counts after a resize reaches the new workers only later, and
/// until then each side may admit what was left.
fn is_carried_over(ledger: &Ledger, arrival: &Arrival, done_at: Time) -> bool {
    ledger
        .replaced_at(arrival)
        .is_none_or(|replaced_at| done_at < replaced_at)
}

/// Slots have no such allowance, because both sides share them.
pub fn is_excused(ledger: &Ledger, arrival: &Arrival) -> bool {
    let promise = ledger.tickets[arrival.ticket].feature.promise;
    !matches!(promise, Promise::AtOnce(_)) && !is_carried_over(ledger, arrival, arrival.arrived)
}

pub fn breach(ledger: &Ledger, promise: Promise, mut arrivals: Vec<Arrival>) -> Option<String> {
    arrivals.retain(|arrival| !is_excused(ledger, arrival));
    arrivals.sort_by_key(|arrival| arrival.arrived);
    match promise {
        Promise::Rate { per_second, burst } => over_a_span(&arrivals, |from, to| {
            1 + burst + per_second * (to + CLOCK_TICK - from) / SECOND
        }),
        Promise::EachSecond(limit) => over_a_span(&arrivals, |from, to| {
            limit * (1 + (to + CLOCK_TICK) / SECOND - (from - CLOCK_TICK) / SECOND)
        }),
        Promise::Total(limit) => over_total(ledger, &arrivals, |it| {
            ledger.tickets[it.ticket].limit.unwrap_or(limit)
        }),
        Promise::ReloadedTotal => over_total(ledger, &arrivals, |it| {
            ledger.generations[it.generation].0.limit
        }),
        Promise::Steered(limit) => unsteered(ledger, &arrivals, limit),
        Promise::AtOnce(limit) => too_many_at_once(ledger, arrivals, limit),
        Promise::Once { lock_seconds } => second_run(ledger, &arrivals, lock_seconds * SECOND),
        Promise::Open => None,
    }
}

/// Tries every span, and counts the requests that were certainly decided within it.
fn over_a_span(arrivals: &[Arrival], most: impl Fn(Time, Time) -> u64) -> Option<String> {
    arrivals.iter().find_map(|&Arrival { began: from, .. }| {
        let mut within = arrivals
            .iter()
            .filter(|arrival| arrival.began >= from)
            .zip(1..);
        let (last, count) = within.find(|(last, count)| *count > most(from, last.arrived))?;
        let millis = (last.arrived - from) / MILLISECOND;
        Some(format!(
            "{count} passed in {millis} ms, where {} may",
            most(from, last.arrived)
        ))
    })
}

/// What was spent stays spent when a limit changes. So all that passed under a limit, or a lower
/// one, fits in it.
fn over_total(
    ledger: &Ledger,
    arrivals: &[Arrival],
    limit_of: impl Fn(&Arrival) -> u64,
) -> Option<String> {
    let limits: BTreeSet<u64> = arrivals.iter().map(&limit_of).collect();
    limits.into_iter().find_map(|limit| {
        let under_it = arrivals.iter().filter(|arrival| limit_of(arrival) <= limit);
        let spent: u64 = under_it
            .map(|arrival| ledger.tickets[arrival.ticket].weight)
            .sum();
        (spent > limit).then(|| format!("{spent} passed under a limit of {limit}"))
    })
}

fn unsteered(ledger: &Ledger, arrivals: &[Arrival], limit: u64) -> Option<String> {
    let ticket = &ledger.tickets[arrivals.first()?.ticket];
    let blocks = ledger.steerings(ticket, Steering::Block);
    let blocked_at =
        blocks.filter(|it| matches!(it.outcome, Outcome::Answered { status: 200, .. }));
    if let Some(blocked_at) = blocked_at.filter_map(|it| it.answered_at()).min()
        && let Some(late) = arrivals.iter().find(|arrival| arrival.began > blocked_at)
    {
        return Some(format!(
            "passed {} ms after its block",
            (late.began - blocked_at) / MILLISECOND
        ));
    }
    let credit = ledger.steerings(ticket, Steering::Credit).count() as u64;
    over_total(ledger, arrivals, |_| limit + credit)
}

/// Allowance: when its client leaves or its worker dies, a request's slot is free though the
/// upstream works on.
fn too_many_at_once(ledger: &Ledger, mut arrivals: Vec<Arrival>, limit: usize) -> Option<String> {
    arrivals.retain(|it| ledger.tickets[it.ticket].answered_at().is_some());
    let in_flight = |at| {
        arrivals
            .iter()
            .filter(|it| (it.arrived..it.worked_until).contains(&at))
            .count()
    };
    let most = arrivals
        .iter()
        .map(|arrival| in_flight(arrival.arrived))
        .max()?;
    (most > limit).then(|| format!("{most} ran at once under a limit of {limit}"))
}

/// Allowance: `lock_timeout` after a run began, its key is free if a kill or a resize lost its
/// outcome.
fn second_run(ledger: &Ledger, runs: &[Arrival], lock_timeout: Time) -> Option<String> {
    runs.windows(2).find_map(|pair| {
        let (first, gap) = (&pair[0], pair[1].arrived - pair[0].began);
        let may_be_lost = match ledger.tickets[first.ticket].answered_at() {
            Some(answered_at) => !is_carried_over(ledger, first, answered_at),
            None => {
                ledger.killed_workers.contains(&first.worker)
                    || !is_carried_over(ledger, first, pair[1].arrived)
            }
        };
        (!may_be_lost || gap < lock_timeout)
            .then(|| format!("ran again after {} ms", gap / MILLISECOND))
    })
}
