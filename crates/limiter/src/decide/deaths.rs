//! A worker dies after each write of each operation in turn, and another carries on.

use super::{amend, decide};
use crate::claim::Claim;
use crate::clock::{Clock, HOUR};
use crate::lock::Peers;
use crate::lock::{Process, Word, mortal::dies_after};
use crate::rule::{Bucket, Kind, Quota, Rate, Rule, Window};
use crate::table::{Entry, OnFull, Table};
use std::collections::BTreeMap;

const NOW: Clock = Clock {
    steady: 1000,
    wall: 1_800_000_000_000,
};
const VICTIM: Process = Process::among_the_living(7);
const SURVIVOR: Process = Process {
    id: 8,
    peers: &Peers {
        is_alive: |id| id != VICTIM.id,
        ..Peers::LIVING
    },
};
const QUOTA: Rule = Rule::Quota(Quota {
    limit: 1000,
    window: Window::FromFirstRequest(HOUR),
});
const AT_ONCE: Rule = Rule::Concurrency(10);
/// One bucket, so that every key competes for the same slots.
const SLOTS: u64 = 16;
const WORDS: usize = 1024 + 8 + 2 * SLOTS as usize;

type Counts = BTreeMap<u64, u64>;

fn rate(text: &str) -> Rule<'static> {
    Rule::Rate(Bucket::new(Rate::parse(text).unwrap(), 999, None).unwrap())
}

fn memory() -> Vec<Word> {
    std::iter::repeat_with(Word::default).take(WORDS).collect()
}

fn charge<'a>(
    table: &'a Table<'a>,
    rule: &'a Rule<'a>,
    id: u64,
    cost: u64,
    process: Process,
) -> Claim<'a, ()> {
    let mut claims = [Claim::new((), table, rule, id, cost)];
    assert!(!decide(&mut claims, NOW, process).refused);
    claims[0]
}

fn counts(table: &Table<'_>) -> Counts {
    let count = |entry| match entry {
        Entry::Rate { pace, debt } => debt / pace.ticks_per_request(),
        Entry::Quota { count, .. } | Entry::InFlight(count) => count,
    };
    let counts: Counts = table
        .entries(NOW)
        .map(|(id, entry)| (id, count(entry)))
        .collect();
    assert_eq!(
        counts.len(),
        table.entries(NOW).count(),
        "a key has two slots"
    );
    counts
}

/// Runs `scene` with one more write allowed each time, until its victim gets to finish.
fn at_every_step(kind: Kind, scene: impl Fn(&Table<'_>, usize) -> bool) {
    let steps = (0..)
        .take_while(|&writes| scene(&Table::new(&memory(), kind, OnFull::Evict).unwrap(), writes));
    assert!(
        steps.count() >= 3,
        "taking the lock, writing and releasing it are three steps"
    );
}

/// Keys 1 to `keys` have spent 10 times their number. Whenever the victim dies during `work`, each
/// key must be as before or as in `changes`, where 0 is forgotten.
fn leaves_whole_counters(
    rule: Rule<'_>,
    keys: u64,
    changes: &[(u64, u64)],
    work: impl Fn(&Table<'_>),
) {
    at_every_step(rule.kind(), |table, writes| {
        for id in 1..=keys {
            charge(table, &rule, id, 10 * id, SURVIVOR);
        }
        let before = counts(table);
        let mut finished = before.clone();
        finished.extend(changes.iter().copied());
        finished.retain(|_, count| *count > 0);

        let died = dies_after(writes, || work(table));

        let found = counts(table);
        assert!(died || found == finished, "{found:?}");
        for id in before.keys().chain(found.keys()) {
            assert!(
                [before.get(id), finished.get(id)].contains(&found.get(id)),
                "{writes} writes left {found:?}"
            );
        }
        assert!((0..=1).contains(&(table.usage().live - found.len() as u64)));
        charge(table, &rule, keys, 1, SURVIVOR);
        assert_eq!(counts(table)[&keys], found.get(&keys).unwrap_or(&0) + 1);
        died
    });
}

fn for_rate_and_quota(test: impl Fn(Rule<'_>)) {
    test(rate("1r/m"));
    test(QUOTA);
}

#[test]
fn dying_in_a_charge() {
    for_rate_and_quota(|rule| {
        leaves_whole_counters(rule, 3, &[(2, 25)], |table| {
            _ = charge(table, &rule, 2, 5, VICTIM)
        })
    });
}

#[test]
fn dying_while_adding_a_key() {
    for_rate_and_quota(|rule| {
        leaves_whole_counters(rule, 3, &[(99, 5)], |table| {
            _ = charge(table, &rule, 99, 5, VICTIM)
        })
    });
}

#[test]
fn dying_in_an_eviction() {
    for_rate_and_quota(|rule| {
        leaves_whole_counters(rule, SLOTS, &[(1, 0), (99, 5)], |table| {
            _ = charge(table, &rule, 99, 5, VICTIM)
        });
    });
}

#[test]
fn dying_in_a_refund() {
    for_rate_and_quota(|rule| {
        at_every_step(rule.kind(), |table, writes| {
            charge(table, &rule, 1, 10, SURVIVOR);
            let mut claim = charge(table, &rule, 2, 5, VICTIM);
            let died = dies_after(writes, || amend(&mut claim, 0, NOW, VICTIM));
            charge(table, &rule, 2, 1, SURVIVOR);
            assert!(
                counts(table) == [(1, 10), (2, 1)].into()
                    || died && counts(table) == [(1, 10), (2, 6)].into()
            );
            died
        });
    });
}

#[test]
fn dying_in_a_change_of_pace() {
    for new_plan in [rate("7r/s"), rate("1r/h")] {
        leaves_whole_counters(rate("1r/m"), 3, &[(2, 25)], |table| {
            _ = charge(table, &new_plan, 2, 5, VICTIM)
        });
    }
}

#[test]
fn dying_while_restoring_or_forgiving_a_key() {
    let entry = Entry::Quota {
        count: 15,
        end: NOW.wall + HOUR,
    };
    leaves_whole_counters(QUOTA, SLOTS, &[(1, 0), (99, 15)], |table| {
        table.put(99, entry, NOW, VICTIM)
    });
    leaves_whole_counters(QUOTA, 3, &[(2, 0)], |table| table.remove(2, VICTIM));
}

#[test]
fn dying_with_several_locks_blocks_none_of_them() {
    at_every_step(Kind::Quota, |first, writes| {
        let memory = memory();
        let second = Table::new(&memory, Kind::Quota, OnFull::Evict).unwrap();
        let both = |cost| [first, &second].map(|table| Claim::new((), table, &QUOTA, 1, cost));
        let died = dies_after(writes, || _ = decide(&mut both(10), NOW, VICTIM));
        assert!(!decide(&mut both(1), NOW, SURVIVOR).refused);
        assert!(
            [first, &second]
                .iter()
                .all(|table| [1, 11].contains(&counts(table)[&1]))
        );
        died
    });
}

#[test]
fn a_worker_with_the_dead_holders_id_frees_its_lock_and_slots() {
    at_every_step(Kind::Concurrency, |table, writes| {
        table.join(VICTIM);
        let died = dies_after(writes, || _ = charge(table, &AT_ONCE, 1, 1, VICTIM));
        table.join(VICTIM);
        assert_all_slots_are_free(table, VICTIM);
        died
    });
}

fn assert_all_slots_are_free(table: &Table<'_>, process: Process) {
    assert_eq!(counts(table), Counts::new());
    // Each key takes one slot for its total and one for this worker's share.
    for id in 0..SLOTS / 2 {
        charge(table, &AT_ONCE, (100 + id) << 32, 10, process);
    }
}

/// For each mix of what the two hold of a key, the victim dies during `work`, which gets its claim.
fn leaks_no_slot(work: impl Fn(&Table<'_>, Claim<'_, ()>), victim_holds: &[u64]) {
    for (&victim_holds, survivor_holds) in
        victim_holds.iter().flat_map(|held| [(held, 0), (held, 3)])
    {
        at_every_step(Kind::Concurrency, |table, writes| {
            table.join(VICTIM);
            table.join(Process {
                peers: &Peers {
                    is_alive: |_| true,
                    ..Peers::LIVING
                },
                ..SURVIVOR
            });
            let mut survivors = charge(table, &AT_ONCE, 1, survivor_holds, SURVIVOR);
            let victims = charge(table, &AT_ONCE, 1, victim_holds, VICTIM);
            let died = dies_after(writes, || work(table, victims));

            let mut meanwhile = charge(table, &AT_ONCE, 1, 1, SURVIVOR);
            assert!(
                counts(table)[&1] > survivor_holds,
                "the survivor's requests are no longer counted"
            );
            table.reclaim(SURVIVOR);
            assert_eq!(
                counts(table),
                [(1, survivor_holds + 1)].into(),
                "after {writes} writes"
            );
            amend(&mut survivors, 0, NOW, SURVIVOR);
            amend(&mut meanwhile, 0, NOW, SURVIVOR);
            assert_all_slots_are_free(table, SURVIVOR);
            died
        });
    }
}

#[test]
fn dying_while_taking_a_concurrency_slot() {
    leaks_no_slot(
        |table, _| _ = charge(table, &AT_ONCE, 1, 1, VICTIM),
        &[0, 2],
    );
}

#[test]
fn dying_while_releasing_a_concurrency_slot() {
    leaks_no_slot(|_, mut claim| amend(&mut claim, 0, NOW, VICTIM), &[1]);
    leaks_no_slot(|_, mut claim| amend(&mut claim, 1, NOW, VICTIM), &[2]);
}

#[test]
fn dying_while_reclaiming_from_the_dead() {
    const FIRST_TO_DIE: Process = Process::among_the_living(6);
    at_every_step(Kind::Concurrency, |table, writes| {
        for id in [FIRST_TO_DIE.id, VICTIM.id, SURVIVOR.id] {
            table.join(Process { id, ..VICTIM });
            charge(table, &AT_ONCE, 1, 2, Process { id, ..VICTIM });
        }
        charge(table, &AT_ONCE, 2, 1, FIRST_TO_DIE);
        let died = dies_after(writes, || {
            table.reclaim(Process {
                peers: &Peers {
                    is_alive: |id| id != FIRST_TO_DIE.id,
                    ..Peers::LIVING
                },
                ..VICTIM
            })
        });
        table.reclaim(Process {
            peers: &Peers {
                is_alive: |id| id == SURVIVOR.id,
                ..Peers::LIVING
            },
            ..SURVIVOR
        });
        assert_eq!(counts(table), [(1, 2)].into(), "after {writes} writes");
        table.join(SURVIVOR);
        assert_all_slots_are_free(table, SURVIVOR);
        died
    });
}
