//! Full tables, resized tables, and the slots of dead workers.

mod fixture;

use fixture::{START, WORKER, Zone, id, quota, rate, request, seeded};
use limit_id_limiter::claim::{Claim, Outcome};
use limit_id_limiter::clock::{Clock, HOUR, MINUTE};
use limit_id_limiter::decide::{amend, decide};
use limit_id_limiter::lock::{Peers, Process};
use limit_id_limiter::rule::{Kind, Rule};
use limit_id_limiter::table::{Entry, OnFull, Table};
use proptest::collection::vec;
use proptest::prelude::*;
use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};

fn rate_or_quota() -> impl Strategy<Value = Rule<'static>> {
    prop_oneof![Just(rate("1r/m", 999)), Just(quota(1000, HOUR))]
}

fn entries(table: &Table<'_>, clock: Clock) -> BTreeMap<u64, Entry> {
    table.entries(clock).collect()
}

fn counts(table: &Table<'_>) -> BTreeMap<u64, u64> {
    let count = |entry| match entry {
        Entry::Rate { pace, debt } => debt / pace.ticks_per_request(),
        Entry::Quota { count, .. } | Entry::InFlight(count) => count,
    };
    table
        .entries(START)
        .map(|(id, entry)| (id, count(entry)))
        .collect()
}

thread_local! {
    static DEAD: RefCell<BTreeSet<u32>> = RefCell::default();
}

fn worker(id: u32) -> Process {
    Process {
        id,
        peers: &Peers {
            is_alive: |id| DEAD.with_borrow(|dead| !dead.contains(&id)),
            ..Peers::LIVING
        },
    }
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn a_full_bucket_forgets_the_key_that_has_spent_least(rule in rate_or_quota(), requests in vec((0..30u64, 1..9u64), 1..100)) {
        let zone = Zone::new(rule.kind(), 16);
        let table = zone.table(OnFull::Evict);
        let (mut expected, mut forgotten) = (BTreeMap::<u64, u64>::new(), 0);
        for (key, cost) in requests {
            let claim = request(&table, &rule, key, cost, START);
            prop_assert_eq!(claim.evicts, expected.len() == 16 && !expected.contains_key(&id(key)));
            if claim.evicts {
                let least = expected.values().min().copied();
                let gone = *expected.keys().find(|&&id| table.get(id, START).is_none()).unwrap();
                prop_assert_eq!(expected.remove(&gone), least);
                forgotten += 1;
            }
            *expected.entry(id(key)).or_default() += cost;
            prop_assert_eq!(&counts(&table), &expected);
            prop_assert_eq!((table.usage().live, table.usage().forgotten), (expected.len() as u64, forgotten));
        }
    }

    #[test]
    fn new_keys_of_one_request_never_take_each_others_slots(rule in rate_or_quota(), present in 0..=16u64, first in 0..20u64, keys in 1..20u64) {
        let zone = Zone::new(rule.kind(), 16);
        let table = zone.table(OnFull::Evict);
        (0..present).for_each(|key| _ = request(&table, &rule, key, 1, START));
        let before = counts(&table);
        let mut claims: Vec<_> = (first..first + keys).map(|key| Claim::new((), &table, &rule, id(key), 5)).collect();
        claims.sort_by_key(|claim| claim.id);
        prop_assert_eq!(decide(&mut claims, START, WORKER).refused, keys > 16);
        let after = counts(&table);
        if keys > 16 {
            prop_assert_eq!(after, before);
            prop_assert!(claims.iter().all(|claim| !claim.evicts));
        } else {
            prop_assert!(claims.iter().all(|claim| after[&claim.id] == 5 + before.get(&claim.id).unwrap_or(&0)));
        }
    }

    #[test]
    fn entries_survive_a_move_to_another_size_and_boot(
        rules in prop_oneof![Just([rate("1r/m", 999), rate("7r/s", 999)]), Just([quota(1000, HOUR), quota(1000, MINUTE)])],
        requests in vec((0..50u64, 1..9u64, 0..2000u64), 1..100),
        slots in 100..1000usize,
        downtime in 0..2 * MINUTE,
    ) {
        let (old, new) = (Zone::new(rules[0].kind(), 256), Zone::new(rules[0].kind(), slots));
        let (old, new) = (old.table(OnFull::Evict), new.table(OnFull::Evict));
        let mut clock = START;
        for (key, cost, pause) in requests {
            clock = clock.after(pause);
            request(&old, &rules[key as usize % 2], key, cost, clock);
        }
        let rebooted = Clock { steady: 5, wall: clock.wall + downtime };
        old.entries(clock).for_each(|(id, entry)| new.put(id, entry.aged(downtime), rebooted, WORKER));
        prop_assert_eq!(entries(&new, rebooted), entries(&old, clock.after(downtime)));
        old.sweep(0..old.bucket_count(), clock.after(downtime), WORKER);
        prop_assert_eq!(old.usage().live, new.usage().live);
        prop_assert_eq!(entries(&new, rebooted), entries(&old, clock.after(downtime)));
    }

    #[test]
    fn a_smaller_table_keeps_the_keys_that_have_spent_most(rule in rate_or_quota(), mut costs in vec(1..50u64, 16..60)) {
        let (old, new) = (Zone::new(rule.kind(), 256), Zone::new(rule.kind(), 16));
        let (old, new) = (old.table(OnFull::Evict), new.table(OnFull::Evict));
        (0..).zip(&costs).for_each(|(key, &cost)| _ = request(&old, &rule, key, cost, START));
        old.entries(START).for_each(|(id, entry)| new.put(id, entry, START, WORKER));
        let mut kept: Vec<_> = counts(&new).into_values().collect();
        kept.sort();
        costs.sort();
        prop_assert_eq!(&kept, &costs[costs.len() - 16..]);
        prop_assert_eq!(new.usage().forgotten, costs.len() as u64 - 16);
    }

    #[test]
    fn reclaiming_leaves_exactly_what_the_living_hold(steps in vec((0..8u8, 0..3usize, 0..4u64), 1..60)) {
        DEAD.take();
        let zone = Zone::new(Kind::Concurrency, 128);
        let (table, rule) = (zone.table(OnFull::Refuse), Rule::Concurrency(4));
        let mut workers = [1, 2, 3].map(|id| (worker(id), Vec::<Claim<'_, ()>>::new()));
        workers.iter().for_each(|(process, _)| table.join(*process));
        for (action, index, key) in steps {
            let in_flight = counts(&table).get(&id(key)).copied().unwrap_or(0);
            let (process, held) = &mut workers[index];
            match action {
                0..5 => {
                    let mut claims = [Claim::new((), &table, &rule, id(key), 1)];
                    prop_assert_eq!(decide(&mut claims, START, *process).refused, in_flight == 4);
                    held.extend(claims.into_iter().filter(|claim| !claim.is_refused()));
                }
                5 | 6 => held.pop().into_iter().for_each(|mut claim| amend(&mut claim, 0, START, *process)),
                _ => {
                    DEAD.with_borrow_mut(|dead| dead.insert(process.id));
                    // Ids that differ by 1024 want the same place in the table's list of workers.
                    (*process, *held) = (worker(process.id + 3 * 1024), Vec::new());
                    let successor = *process;
                    if key % 2 == 0 {
                        table.reclaim(workers[(index + 1) % 3].0);
                        prop_assert_eq!(counts(&table).values().sum::<u64>(), workers.iter().map(|(_, held)| held.len() as u64).sum::<u64>());
                    }
                    table.join(successor);
                }
            }
            let mut expected = BTreeMap::new();
            workers.iter().flat_map(|(_, held)| held).for_each(|claim| *expected.entry(claim.id).or_default() += 1);
            prop_assert_eq!(table.usage().live, expected.len() as u64);
            prop_assert_eq!(counts(&table), expected);
        }
    }
}

#[test]
fn a_flood_of_fresh_keys_pardons_none_that_has_spent_more() {
    for rule in [rate("1r/m", 9), quota(10, HOUR)] {
        let zone = Zone::new(rule.kind(), 2048);
        let table = zone.table(OnFull::Evict);
        (0..1000).for_each(|key| _ = request(&table, &rule, key, 10, START));
        (1000..21_000).for_each(|key| _ = request(&table, &rule, key, 1, START));
        assert!((0..1000).all(|key| request(&table, &rule, key, 1, START).is_refused()));
    }
}

#[test]
fn newcomers_to_a_table_full_of_heavier_keys_get_room_to_be_counted() {
    for (rule, spent) in [
        (rate("1r/m", 9), 10),
        (quota(10, HOUR), 10),
        (quota(10, HOUR), 4),
    ] {
        let zone = Zone::new(rule.kind(), 64_000);
        let table = zone.table(OnFull::Evict);
        (0..80_000).for_each(|key| _ = request(&table, &rule, key, spent, START));
        let turns =
            (0..30).flat_map(|round| (100_000..100_500).map(move |key| (key, START.after(round))));
        let passed = turns
            .filter(|&(key, clock)| !request(&table, &rule, key, 1, clock).is_refused())
            .count();
        assert!((5000..=5100).contains(&passed), "{passed}");
    }
}

#[test]
fn exhausted_keys_that_fill_three_quarters_of_a_table_are_not_pardoned() {
    for rule in [rate("1r/m", 9), quota(10, HOUR)] {
        let zone = Zone::new(rule.kind(), 16_000);
        let table = zone.table(OnFull::Evict);
        let (exhausted, mut others) = (0..table.usage().capacity * 3 / 4, 100_000..);
        let mut flood = |count| {
            others
                .by_ref()
                .take(count)
                .for_each(|key| _ = request(&table, &rule, key, 1 + key % 9, START))
        };
        flood(1000);
        exhausted
            .clone()
            .for_each(|key| _ = request(&table, &rule, key, 10, START));
        flood(40_000);
        assert!(
            exhausted
                .into_iter()
                .all(|key| request(&table, &rule, key, 1, START).is_refused())
        );
    }
}

#[test]
fn a_table_that_refuses_forgets_nothing_and_has_room_again_once_keys_expire() {
    let (zone, rule) = (Zone::new(Kind::Quota, 16), quota(9, MINUTE));
    let table = zone.table(OnFull::Refuse);
    (0..16).for_each(|key| _ = request(&table, &rule, key, 1, START));
    assert_eq!(request(&table, &rule, 16, 1, START).outcome, Outcome::Full);
    assert_eq!(request(&table, &rule, 0, 1, START).remaining(), 7);
    assert_eq!(
        request(&table, &rule, 16, 1, START.after(MINUTE)).outcome,
        Outcome::Charged
    );
    assert_eq!(table.usage().forgotten, 0);
}

#[test]
fn a_full_table_refuses_for_all_unless_it_is_a_dry_run() {
    for dry_run in [false, true] {
        let (zones, rule) = (
            [(); 2].map(|()| Zone::new(Kind::Quota, 16)),
            quota(9, MINUTE),
        );
        let tables = [
            zones[0].table(OnFull::Evict),
            zones[1].table(OnFull::Refuse),
        ];
        tables
            .iter()
            .for_each(|table| (0..16).for_each(|key| _ = request(table, &rule, key, 1, START)));
        let mut claims = tables
            .each_ref()
            .map(|table| Claim::new((), table, &rule, id(16), 1));
        claims[1].dry_run = dry_run;
        assert_eq!(decide(&mut claims, START, WORKER).refused, !dry_run);
        assert_eq!(
            (claims[0].evicts, tables[0].get(id(16), START).is_some()),
            (dry_run, dry_run)
        );
        assert_eq!(tables[0].usage().forgotten, u64::from(dry_run));
    }
}

#[test]
fn releasing_a_slot_that_was_reclaimed_touches_no_other_key() {
    let (zone, rule) = (Zone::new(Kind::Concurrency, 16), Rule::Concurrency(1));
    let table = zone.table(OnFull::Refuse);
    table.join(WORKER);
    let mut reclaimed = request(&table, &rule, 0, 1, START);
    table.reclaim(Process {
        id: 2,
        peers: &Peers {
            is_alive: |_| false,
            ..Peers::LIVING
        },
    });
    (1..=8).for_each(|key| _ = request(&table, &rule, key, 1, START));
    amend(&mut reclaimed, 0, START, WORKER);
    assert_eq!(request(&table, &rule, 9, 1, START).outcome, Outcome::Full);
    assert_eq!(counts(&table).len(), 8);
}

#[test]
fn threads_that_race_over_many_groups_admit_exactly_the_limit() {
    let zones = [(); 2].map(|()| Zone::new(Kind::Quota, 20_000));
    let admitted_by = |process_id| {
        let (tables, rules) = (
            zones.each_ref().map(|zone| zone.table(OnFull::Refuse)),
            [quota(9, HOUR), quota(3, HOUR)],
        );
        let passes = |pair: &u64| {
            let mut ids = [id(2 * pair), id(2 * pair + 1)];
            ids.sort();
            let mut claims =
                [0, 1].map(|zone| ids.map(|id| Claim::new((), &tables[zone], &rules[zone], id, 1)));
            !decide(claims.as_flattened_mut(), START, worker(process_id)).refused
        };
        (0..2000).filter(passes).count()
    };
    let admitted: usize = std::thread::scope(|scope| {
        [1, 2, 3, 4]
            .map(|id| scope.spawn(move || admitted_by(id)))
            .map(|thread| thread.join().unwrap())
            .iter()
            .sum()
    });
    assert_eq!(admitted, 3 * 2000);
    assert!(zones.iter().all(|zone| {
        counts(&zone.table(OnFull::Refuse))
            .into_values()
            .eq([3; 4000])
    }));
}
