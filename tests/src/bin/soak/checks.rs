//! Holds the ledger against what the features promise.

mod promises;

use std::collections::BTreeMap;

use crate::features::{FEATURES, Feature, Promise};
use crate::ledger::{Arrival, Ledger, Outcome, Steering, Ticket};
use crate::report::Report;

pub fn run(ledger: &Ledger, report: &mut Report) {
    note_tallies(ledger, report);
    report.check(
        "every feature both passes and stops requests",
        unexercised(ledger),
    );

    let mut by_key: BTreeMap<_, Vec<Arrival>> = BTreeMap::new();
    for arrival in &ledger.arrivals {
        let ticket = &ledger.tickets[arrival.ticket];
        by_key
            .entry((ticket.feature.name, ticket.key))
            .or_default()
            .push(*arrival);
    }
    let (mut over_limit, mut ran_twice) = (Vec::new(), Vec::new());
    for arrivals in by_key.into_values() {
        let ticket = &ledger.tickets[arrivals[0].ticket];
        let is_idempotent = matches!(ticket.feature.promise, Promise::Once { .. });
        let breaches = if is_idempotent {
            &mut ran_twice
        } else {
            &mut over_limit
        };
        breaches.extend(
            promises::breach(ledger, ticket.feature.promise, arrivals)
                .map(|why| about(ticket, &why)),
        );
    }
    report.check("no key passes its limit", first_of_each_feature(over_limit));
    report.check(
        "no idempotent request runs twice",
        first_of_each_feature(ran_twice),
    );

    let wrong_answers = ledger
        .tickets
        .iter()
        .enumerate()
        .filter_map(|(number, _)| wrong_answer(ledger, number));
    report.check(
        "every answer is one that its request may get",
        first_of_each_feature(wrong_answers),
    );
    report.check(
        "only a killed worker drops a request that it passed",
        first_of_each_feature(dropped(ledger)),
    );
    let hung = ledger
        .tickets
        .iter()
        .filter(|ticket| matches!(ticket.outcome, Outcome::TimedOut | Outcome::Pending));
    report.check(
        "no request hangs",
        first_of_each_feature(hung.map(|ticket| about(ticket, "no answer came"))),
    );
}

/// A feature's name, and what went wrong.
type Breach = (&'static str, String);

fn about(ticket: &Ticket, why: &str) -> Breach {
    (ticket.feature.name, format!("{}: {why}", ticket.who()))
}

fn first_of_each_feature(
    breaches: impl IntoIterator<Item = Breach>,
) -> impl Iterator<Item = String> {
    let mut features = BTreeMap::new();
    for (feature, why) in breaches {
        features.entry(feature).or_insert((why, 0)).1 += 1;
    }
    features
        .into_iter()
        .map(|(feature, (why, count))| format!("{feature} {why} (first of {count})"))
}

fn wrong_answer(ledger: &Ledger, number: usize) -> Option<Breach> {
    let ticket @ Ticket { feature, .. } = &ledger.tickets[number];
    let Outcome::Answered { status, author, .. } = ticket.outcome else {
        return None;
    };
    let is_retry_of =
        |first: &Ticket| (first.feature.name, first.key) == (feature.name, ticket.key);
    let may_be_blocked = || ledger.steerings(ticket, Steering::Block).next().is_some();
    let is_right = match (status, feature.promise) {
        (200, Promise::Once { .. }) => author
            .and_then(|first| ledger.tickets.get(first))
            .is_some_and(is_retry_of),
        (409, Promise::Once { .. }) => true,
        (429, Promise::Once { .. } | Promise::Open) => false,
        (429, _) => true,
        (503, _) => feature.may_be_unavailable(),
        (504, _) if ticket.steering.is_some() => feature.is_denied_without_store(),
        (409, _) if ticket.steering == Some(Steering::Credit) => may_be_blocked(),
        _ if ticket.steering.is_some() => status == 200,
        (403, Promise::Steered(_)) => may_be_blocked(),
        _ => status == ticket.status && author == feature.is_proxied().then_some(number),
    };
    (!is_right).then(|| {
        about(
            ticket,
            &format!("request {number} got {status}, written for {author:?}"),
        )
    })
}

/// HTTP/2 is left out: a client that writes to a connection which nginx is closing may lose what it
/// has not read. So is a blocked key, whose open requests are ended.
fn dropped(ledger: &Ledger) -> impl Iterator<Item = Breach> {
    ledger
        .arrivals
        .iter()
        .filter_map(|&Arrival { ticket, worker, .. }| {
            let ticket = &ledger.tickets[ticket];
            let is_blocked = ledger.steerings(ticket, Steering::Block).next().is_some();
            let is_excused =
                is_blocked || ticket.feature.uses_http2 || ledger.killed_workers.contains(&worker);
            (ticket.outcome == Outcome::Disconnected && !is_excused)
                .then(|| about(ticket, &format!("by worker {worker}")))
        })
}

#[derive(Default)]
struct Tally {
    sent: usize,
    passed: usize,
    /// Refused by a limit, or answered from an idempotency record.
    stopped: usize,
    without_store: usize,
    unanswered: usize,
    /// Passed by a worker whose memory a resize was replacing.
    excused: usize,
}

fn tallies(ledger: &Ledger) -> impl Iterator<Item = (&'static Feature, Tally)> {
    let mut tallies: BTreeMap<_, Tally> = BTreeMap::new();
    for (number, ticket) in ledger.tickets.iter().enumerate() {
        let tally = tallies.entry(ticket.feature.name).or_default();
        tally.sent += 1;
        match ticket.outcome {
            Outcome::Answered {
                status: 403 | 429, ..
            } => tally.stopped += 1,
            Outcome::Answered { status: 503, .. } => tally.without_store += 1,
            Outcome::Answered { author, .. } => {
                tally.stopped += usize::from(author.is_some_and(|it| it != number))
            }
            _ => tally.unanswered += 1,
        }
    }
    for arrival in &ledger.arrivals {
        let tally = tallies
            .entry(ledger.tickets[arrival.ticket].feature.name)
            .or_default();
        tally.passed += 1;
        tally.excused += usize::from(promises::is_excused(ledger, arrival));
    }
    FEATURES
        .iter()
        .map(move |feature| (feature, tallies.remove(feature.name).unwrap_or_default()))
}

/// The features whose checks would hold without meaning anything.
pub fn unexercised(ledger: &Ledger) -> Vec<String> {
    let is_idle = |(feature, tally): &(&Feature, Tally)| {
        tally.passed == tally.excused || (tally.stopped == 0 && feature.promise != Promise::Open)
    };
    tallies(ledger)
        .filter(is_idle)
        .map(|(feature, _)| feature.name.to_owned())
        .collect()
}

fn note_tallies(ledger: &Ledger, report: &mut Report) {
    report.note(format!(
        "{:16}    sent  passed stopped     503 unanswered excused",
        "feature"
    ));
    for (
        Feature { name, .. },
        Tally {
            sent,
            passed,
            stopped,
            without_store,
            unanswered,
            excused,
        },
    ) in tallies(ledger)
    {
        report.note(format!(
            "{name:16}{sent:8}{passed:8}{stopped:8}{without_store:8}{unanswered:11}{excused:8}"
        ));
    }
}
