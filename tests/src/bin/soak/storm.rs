//! The trial under faults, from start to verdict.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use fastrand::Rng;
use limit_id_tests::redis::Redis;
use limit_id_tests::{Nginx, PATIENCE, Request};

use crate::config::{self, Generation, Setting};
use crate::faults::Faults;
use crate::features::{FEATURES, Feature, Promise};
use crate::ledger::{SharedLedger, Ticket, now};
use crate::options::Options;
use crate::report::Report;
use crate::traffic::Client;
use crate::{application, checks};

const POLL_INTERVAL: Duration = Duration::from_millis(200);

pub fn run(options: &Options, report: &mut Report) {
    let (redis, ledger, mut rng) = (
        Redis::start(),
        SharedLedger::default(),
        Rng::with_seed(options.seed),
    );
    let mut nginx = config::start(Setting::Faults, &redis);
    ledger.lock().generations.push((Generation::FIRST, now()));
    let upstream_ledger = ledger.clone();
    nginx
        .upstream()
        .reply_with(move |request| application::serve(&upstream_ledger, request));
    let mut clients: Vec<_> = FEATURES
        .iter()
        .map(|feature| Client::new(feature, &nginx, ledger.clone(), rng.fork()))
        .collect();

    let faults = Faults {
        nginx: &mut nginx,
        ledger: ledger.clone(),
        redis: &redis,
        rng,
    };
    send_under_faults(&mut clients, faults, options.duration, report);
    report.check(
        "every slot is free once the traffic has ended",
        leaked_slots(&nginx, &ledger),
    );

    nginx.restart();
    report.check(
        "the usage report has what each key spent",
        unreported(&nginx, &ledger),
    );
    clients
        .iter_mut()
        .filter(|client| client.feature.outlasts_a_restart())
        .for_each(Client::send_again);
    drop(clients);
    report.check_error_log(nginx);
    checks::run(&ledger.lock(), report);
}

fn send_under_faults(
    clients: &mut [Client],
    mut faults: Faults<'_>,
    duration: Duration,
    report: &mut Report,
) {
    let start = Instant::now();
    thread::scope(|scope| {
        // Dropped by a panic too, so that the clients always end.
        let running = Arc::new(());
        for client in clients {
            let running = Arc::downgrade(&running);
            scope.spawn(move || client.send_until(|| running.strong_count() == 0));
        }
        let rounds = faults.strike_until(start + duration.mul_f64(0.9));
        // A worker's exit frees its slots, and so hides a leak. The last workers get time to make
        // one.
        let mut freezes = rounds;
        while freezes == rounds || start.elapsed() < duration {
            faults.while_redis_is_frozen(|_| {});
            freezes += 1;
        }
        // A slow machine needs longer to reach every limit.
        poll_until_none(|| checks::unexercised(&faults.ledger.lock()));

        let ledger = faults.ledger.lock();
        let (kills, reloads) = (ledger.killed_workers.len(), ledger.generations.len() - 1);
        let resizes = ledger
            .generations
            .windows(2)
            .filter(|pair| pair[0].0.size != pair[1].0.size)
            .count();
        report
            .note(format!("{kills} workers killed, {reloads} reloads ({resizes} resized), {freezes} freezes of Redis"));
    });
}

fn leaked_slots(nginx: &Nginx, ledger: &SharedLedger) -> Vec<String> {
    let has_slots = |ticket: &&Ticket| matches!(ticket.feature.promise, Promise::AtOnce(_));
    let mut keys: BTreeSet<_> = ledger
        .lock()
        .tickets
        .iter()
        .filter(has_slots)
        .map(|ticket| (ticket.feature.name, ticket.who()))
        .collect();
    poll_until_none(|| {
        let mut leaks = Vec::new();
        keys.retain(|(zone, who)| {
            let answer = nginx
                .send(Request::post(
                    &format!("/api/zones/{zone}/lookup"),
                    who.as_str(),
                ))
                .json();
            let is_held = answer["spent"] != 0;
            leaks.extend(is_held.then(|| format!("{zone} {who}: {answer}")));
            is_held
        });
        leaks.extend(zones_with_slots_held(nginx));
        leaks
    })
}

/// Allowance: a killed worker may not have reported a request that it passed.
fn unreported(nginx: &Nginx, ledger: &SharedLedger) -> Vec<String> {
    let (page, ledger) = (
        nginx.send("/steer/zones/steered/keys?limit=10000").json(),
        ledger.lock(),
    );
    let mut least = BTreeMap::<String, u64>::new();
    for arrival in ledger
        .arrivals
        .iter()
        .filter(|arrival| !ledger.killed_workers.contains(&arrival.worker))
    {
        if let ticket @ Ticket {
            feature: Feature {
                name: "steered", ..
            },
            ..
        } = &ledger.tickets[arrival.ticket]
        {
            *least.entry(format!("user:{}", ticket.who())).or_default() += 1;
        }
    }
    let rows = page["keys"].as_array().unwrap();
    let spent = |label: &str| {
        rows.iter()
            .find(|row| row["label"] == label)
            .and_then(|row| row["spent"].as_u64())
    };
    let missed = least
        .into_iter()
        .filter(|(label, least)| spent(label) < Some(*least));
    missed
        .map(|(label, least)| format!("{label} shows {:?}, and {least} passed", spent(&label)))
        .collect()
}

/// Of the zones on this node.
pub fn zones_with_slots_held(nginx: &Nginx) -> Vec<String> {
    let report = nginx.send("/api/zones").json();
    let zones = report["zones"].as_array().unwrap().iter();
    let held = zones.filter(|zone| zone["type"] == "concurrency" && zone["keys"]["live"] != 0);
    held.map(|zone| {
        format!(
            "{} holds slots for {} keys",
            zone["name"], zone["keys"]["live"]
        )
    })
    .collect()
}

/// Gives the complaints that are left when patience runs out.
pub fn poll_until_none(mut complaints: impl FnMut() -> Vec<String>) -> Vec<String> {
    let start = Instant::now();
    loop {
        let left = complaints();
        if left.is_empty() || start.elapsed() > PATIENCE {
            return left;
        }
        thread::sleep(POLL_INTERVAL);
    }
}
