//! Sliding windows, distinct values and bans, each held against a plain list of what has happened.

mod fixture;

use fixture::{START, WORKER, Zone, id, quota, request, seeded};
use limit_id_limiter::abuse::{AbuseCheck, Ban, forget_values};
use limit_id_limiter::claim::{Claim, Outcome, Wait};
use limit_id_limiter::clock::{Clock, HOUR};
use limit_id_limiter::decide::{amend, decide};
use limit_id_limiter::rule::{Kind, Quota, Rule, Window};
use limit_id_limiter::table::{OnFull, Table};
use proptest::prelude::*;
use std::cell::Cell;
use std::collections::BTreeSet;

fn at(time: u64) -> Clock {
    Clock {
        steady: START.steady + time,
        wall: START.wall + time,
    }
}

fn sliding(limit: u64, length: u64) -> Rule<'static> {
    Rule::Quota(Quota {
        limit,
        window: Window::Sliding(length),
    })
}

fn wait_of(claim: &Claim<'_, ()>) -> u64 {
    let Wait::Milliseconds(wait) = claim.wait() else {
        panic!("it never fits")
    };
    wait
}

fn with_abuse<'a>(
    table: &'a Table<'a>,
    rule: &'a Rule<'a>,
    key: u64,
    abuse: &'a AbuseCheck<'a>,
    time: u64,
) -> Claim<'a, ()> {
    let mut claims = [Claim::new((), table, rule, id(key), 1)];
    claims[0].abuse = Some(abuse);
    decide(&mut claims, at(time), WORKER);
    claims[0]
}

/// Mostly none or short, so that bursts lie on both sides of an edge.
fn pause() -> impl Strategy<Value = u64> {
    prop_oneof![3 => Just(0), 3 => 0..130u64, 1 => 0..1300u64]
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn no_span_holds_more_than_the_limit_and_nothing_is_freed_over_an_eighth_late(
        length in 900..1100u64,
        steps in prop::collection::vec((pause(), 1..5u64, prop::option::weighted(0.15, 0..4usize)), 0..200),
    ) {
        let (zone, rule) = (Zone::new(Kind::Quota, 256), sliding(10, length));
        let table = zone.table(OnFull::Evict).with_parts(true);
        let (mut now, mut charges) = (0, Vec::<(u64, Claim<'_, ()>)>::new());
        let mut must_pass_at = None;
        for (pause, cost, refund) in steps {
            now += pause;
            let spent_within = |span| charges.iter().filter(|(time, _)| time + span > now).map(|(_, it)| it.cost).sum::<u64>();
            let claim = request(&table, &rule, 1, cost, at(now));
            if claim.is_refused() {
                prop_assert!(spent_within(length + length / 8) + cost > 10);
                prop_assert!(must_pass_at.is_none_or(|(time, its_cost)| now < time || cost > its_cost));
                must_pass_at = Some((now + wait_of(&claim), cost));
            } else {
                prop_assert!(spent_within(length + 1) + cost <= 10);
                prop_assert!(must_pass_at.is_none_or(|(time, its_cost)| now >= time || cost < its_cost));
                must_pass_at = None;
                charges.push((now, claim));
            }
            if let Some(index) = refund.and_then(|back| charges.len().checked_sub(back + 1)) {
                amend(&mut charges[index].1, 0, at(now), WORKER);
                must_pass_at = None;
            }
        }
    }

    #[test]
    fn a_flood_frees_no_part_of_a_heavy_keys_window(pauses in prop::collection::vec(pause(), 100..200)) {
        let (zone, rule) = (Zone::new(Kind::Quota, 32), sliding(40, 8000));
        let table = zone.table(OnFull::Evict).with_parts(true);
        let (mut now, mut passed) = (0, Vec::new());
        for (round, pause) in (1..).zip(pauses) {
            now += pause;
            if !request(&table, &rule, 0, 2, at(now)).is_refused() {
                passed.push(now);
                prop_assert!(passed.iter().filter(|&time| time + 8000 >= now).count() <= 20);
            }
            (0..5).for_each(|key| _ = request(&table, &rule, round * 5 + key, 1, at(now)));
        }
    }

    #[test]
    fn distinct_counts_each_value_once_in_a_window(
        steps in prop::collection::vec((pause(), prop::collection::btree_set(0..9u64, 0..3), 0..12u8), 0..200),
    ) {
        let (zones, rule) = ([256, 256].map(|slots| Zone::new(Kind::Quota, slots)), quota(4, 1000));
        let [table, marks] = zones.each_ref().map(|zone| zone.table(OnFull::Evict));
        let (mut now, mut end, mut used) = (0, 0, BTreeSet::new());
        for (pause, values, afterwards) in steps {
            now += pause;
            used.retain(|_| now < end);
            let cells: Vec<_> = values.iter().map(|&value| Cell::new(id(value))).collect();
            let abuse = AbuseCheck { values: Some((&cells, &marks)), ..AbuseCheck::default() };
            let with_them = &used | &values;
            let mut claim = with_abuse(&table, &rule, 1, &abuse, now);
            prop_assert_eq!((claim.is_refused(), claim.reading.spent), (with_them.len() > 4, used.len() as u64));
            match afterwards {
                0 => amend(&mut claim, 0, at(now), WORKER),
                1 => {
                    table.remove(id(1), WORKER);
                    forget_values(&marks, id(1), claim.reading.window_end, at(now).wall, WORKER);
                    used.clear();
                }
                _ if claim.is_refused() => prop_assert_eq!(now + wait_of(&claim), end),
                _ => (end, used) = (if used.is_empty() { now + 1000 } else { end }, with_them),
            }
        }
    }

    #[test]
    fn bans_double_until_the_key_has_gone_the_longest_without_one(max in prop_oneof![Just(0), 100..900u64], pauses in prop::collection::vec(pause(), 0..300)) {
        let (zones, rule) = ([256, 256].map(|slots| Zone::new(Kind::Quota, slots)), quota(2, 150));
        let [table, bans] = zones.each_ref().map(|zone| zone.table(OnFull::Refuse));
        let (mut now, mut window, mut ban) = (0, (0, 0), (0, 0));
        for pause in pauses {
            now += pause;
            let abuse = AbuseCheck { ban: Some((Ban { time: 100, max }, &bans)), ..AbuseCheck::default() };
            let claim = with_abuse(&table, &rule, 1, &abuse, now);
            window = if now < window.1 { window } else { (0, now) };
            let starts = now >= ban.1 && window.0 == 2;
            if starts {
                let length = if now < ban.1 + max && ban.0 > 0 { (2 * ban.0).min(max) } else { 100 };
                ban = (length, now + length);
            }
            prop_assert_eq!(abuse.new_ban.get(), if starts { ban.0 } else { 0 });
            if now < ban.1 {
                let passes_at = if window.0 == 2 { ban.1.max(window.1) } else { ban.1 };
                prop_assert_eq!((claim.outcome, now + wait_of(&claim)), (Outcome::Banned, passes_at));
            } else {
                prop_assert_eq!(claim.outcome, Outcome::Charged);
                window = (window.0 + 1, if window.0 == 0 { now + 150 } else { window.1 });
            }
        }
    }
}

#[test]
fn a_flood_of_values_is_only_ever_counted_more() {
    let (zones, rule) = (
        [4096, 32].map(|slots| Zone::new(Kind::Quota, slots)),
        quota(5, HOUR),
    );
    let [table, marks] = zones.each_ref().map(|zone| zone.table(OnFull::Evict));
    let passes = |key, value| {
        let cells = [Cell::new(id(value))];
        !with_abuse(
            &table,
            &rule,
            key,
            &AbuseCheck {
                values: Some((&cells, &marks)),
                ..AbuseCheck::default()
            },
            0,
        )
        .is_refused()
    };
    assert_eq!(
        (1..200)
            .filter(|&round| passes(round, round) & passes(0, round))
            .count(),
        5
    );
}
