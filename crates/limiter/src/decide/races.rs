//! Workers that race for a table, in every order that loom can find. Run by `scripts/loom`.

use super::{Prepared, amend, decide, decide_known};
use crate::claim::{Claim, Reading};
use crate::clock::{Clock, HOUR};
use crate::lock::{self, Peers, Process, Word};
use crate::rule::{Bucket, Kind, Quota, Rate, Rule, Window};
use crate::table::{Entry, OnFull, Table};
use std::rc::Rc;

pub(crate) const NOW: Clock = Clock {
    steady: 1000,
    wall: 1_800_000_000_000,
};
const DEAD: u32 = 9;
const SLOTS: u64 = 16;

/// The memory of a table with one bucket.
pub(crate) struct Zone(Vec<Word>, Kind);

impl Zone {
    pub fn new(kind: Kind) -> Self {
        Self(
            std::iter::repeat_with(Word::default)
                .take(4 + 8 + 2 * SLOTS as usize)
                .collect(),
            kind,
        )
    }

    pub fn table(&self) -> Table<'_> {
        Table::new(&self.0, self.1, OnFull::Evict).unwrap()
    }

    pub fn count(&self, id: u64) -> u64 {
        match self.table().get(id, NOW) {
            Some(Entry::Rate { pace, debt }) => debt / pace.ticks_per_request(),
            Some(Entry::Quota { count, .. } | Entry::InFlight(count)) => count,
            None => 0,
        }
    }
}

pub(crate) fn worker(id: u32) -> Process {
    Process {
        id,
        peers: &Peers {
            is_alive: |id| id != DEAD,
            ..Peers::LIVING
        },
    }
}

pub(crate) fn quota(limit: u64) -> Rule<'static> {
    Rule::Quota(Quota {
        limit,
        window: Window::FromFirstRequest(HOUR),
    })
}

pub(crate) fn passes(
    zones: &[&Zone],
    rule: Rule<'_>,
    id: u64,
    cost: u64,
    process: Process,
) -> bool {
    let tables: Vec<_> = zones.iter().map(|zone| zone.table()).collect();
    let mut claims: Vec<_> = tables
        .iter()
        .map(|table| Claim::new((), table, &rule, id, cost))
        .collect();
    !decide(&mut claims, NOW, process).refused
}

/// Runs `work` as workers 1 to `workers` at once, and gives `check` how many returned true.
pub(crate) fn race<S: 'static>(
    workers: u32,
    set_up: fn() -> S,
    work: fn(&S, Process) -> bool,
    check: fn(&S, usize),
) {
    let mut model = loom::model::Builder::new();
    model
        .preemption_bound
        .get_or_insert(if workers == 2 { 3 } else { 2 });
    model.max_branches = 10_000;
    model.check(move || {
        let shared = Rc::new(set_up());
        let spawn = |id| {
            let shared = Rc::clone(&shared);
            loom::thread::spawn(move || work(&shared, worker(id)))
        };
        let others: Vec<_> = (2..=workers).map(spawn).collect();
        let own = work(&shared, worker(1));
        let results = others
            .into_iter()
            .map(|thread| thread.join().unwrap())
            .chain([own]);
        check(&shared, results.filter(|&result| result).count());
    });
}

#[test]
fn two_workers_cannot_both_take_a_new_keys_only_request() {
    race(
        2,
        || Zone::new(Kind::Quota),
        |zone, process| passes(&[zone], quota(1), 1, 1, process),
        |zone, passed| {
            assert_eq!(
                (passed, zone.count(1), zone.table().usage().live),
                (1, 1, 1)
            )
        },
    );
}

#[test]
fn three_workers_share_a_limit_of_two() {
    race(
        3,
        || Zone::new(Kind::Quota),
        |zone, process| passes(&[zone], quota(2), 1, 1, process),
        |zone, passed| assert_eq!((passed, zone.count(1)), (2, 2)),
    );
}

#[test]
fn the_short_way_and_the_full_one_cannot_both_take_the_last_request() {
    race(
        2,
        || {
            let zones = [(); 2].map(|()| Zone::new(Kind::Quota));
            passes(&[&zones[0], &zones[1]], quota(2), 1, 1, worker(1));
            zones
        },
        |[a, b], process| {
            if process.id == 1 {
                return passes(&[a, b], quota(2), 1, 1, process);
            }
            let (a, b, rule) = (a.table(), b.table(), Prepared::new(quota(2)).unwrap());
            let claims = [(&a, &rule, 1), (&b, &rule, 1)];
            decide_known(&claims, &mut [Reading::default(); 2], NOW, process).unwrap()
        },
        |[a, b], passed| assert_eq!((passed, a.count(1), b.count(1)), (1, 2, 2)),
    );
}

#[test]
fn workers_with_different_plans_lose_no_charge() {
    race(
        2,
        || Zone::new(Kind::Rate),
        |zone, process| {
            let rate = Rate {
                requests: process.id.into(),
                period: HOUR,
            };
            passes(
                &[zone],
                Rule::Rate(Bucket::new(rate, 9, None).unwrap()),
                1,
                1,
                process,
            )
        },
        |zone, passed| assert_eq!((passed, zone.count(1)), (2, 2)),
    );
}

#[test]
fn overlapping_sets_of_locks_are_all_or_nothing_without_deadlock() {
    race(
        3,
        || [(); 3].map(|()| Zone::new(Kind::Quota)),
        |[a, b, c], process| {
            passes(
                &[[a, b], [b, c], [a, c]][process.id as usize - 1],
                quota(1),
                1,
                1,
                process,
            )
        },
        |zones, passed| {
            assert_eq!(
                (passed, zones.iter().map(|zone| zone.count(1)).sum()),
                (1, 2)
            )
        },
    );
}

#[test]
fn one_limit_and_two_share_a_known_key_all_or_nothing() {
    race(
        3,
        || {
            let zones = [(); 2].map(|()| Zone::new(Kind::Quota));
            assert!(passes(&[&zones[0], &zones[1]], quota(2), 1, 1, worker(1)));
            zones
        },
        |[a, b], process| match process.id {
            1 => passes(&[b], quota(2), 1, 1, process),
            _ => passes(&[a, b], quota(2), 1, 1, process),
        },
        |[a, b], passed| assert!((passed, b.count(1)) == (1, 2) && a.count(1) <= 2),
    );
}

fn locked_by_the_dead() -> Zone {
    let zone = Zone::new(Kind::Quota);
    lock::acquire(zone.table().group(1).lock(), worker(DEAD));
    zone
}

#[test]
fn only_one_worker_at_a_time_takes_over_from_a_dead_holder() {
    race(
        3,
        locked_by_the_dead,
        |zone, process| passes(&[zone], quota(2), 1, 1, process),
        |zone, passed| assert_eq!((passed, zone.count(1)), (2, 2)),
    );
}

#[test]
fn a_joining_worker_never_frees_a_lock_that_another_took_over() {
    race(
        2,
        locked_by_the_dead,
        |zone, process| {
            zone.table().join(process);
            passes(&[zone], quota(1), 1, 1, process)
        },
        |zone, passed| assert_eq!((passed, zone.count(1)), (1, 1)),
    );
}

#[test]
fn reclaiming_keeps_what_the_living_take_and_release_meanwhile() {
    const RULE: Rule = Rule::Concurrency(9);
    race(
        2,
        || {
            let zone = Zone::new(Kind::Concurrency);
            zone.table().join(worker(DEAD));
            passes(&[&zone], RULE, 1, 5, worker(DEAD));
            zone
        },
        |zone, process| {
            let table = zone.table();
            table.join(process);
            let mut claims = [Claim::new((), &table, &RULE, 1, 2)];
            let passed = !decide(&mut claims, NOW, process).refused;
            amend(&mut claims[0], 1, NOW, process);
            passed
        },
        |zone, passed| assert_eq!((passed, zone.count(1)), (2, 2)),
    );
}

#[test]
fn a_reader_without_the_lock_never_sees_one_key_with_anothers_count() {
    race(
        2,
        || {
            let zone = Zone::new(Kind::Quota);
            assert!((1..=SLOTS).all(|id| passes(&[&zone], quota(99), id, id, worker(1))));
            zone
        },
        |zone, process| match process.id {
            1 => passes(&[zone], quota(99), 50, 50, process),
            _ => zone
                .table()
                .entries(NOW)
                .all(|(id, entry)| matches!(entry, Entry::Quota { count, .. } if count == id)),
        },
        |zone, passed| assert_eq!((passed, zone.count(1), zone.count(50)), (2, 0, 50)),
    );
}
