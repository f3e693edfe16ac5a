//! The fast path is only a shorter way to the same decision.

use crate::fixture::{START, WORKER, Zone, id, quota, rate, seeded};
use crate::traffic::{Step, quotas, rates, rule, steps};
use limit_id_limiter::claim::{Claim, Outcome};
use limit_id_limiter::decide::decide;
use limit_id_limiter::decide::fast::{FastClaim, FastLimit, pass};
use limit_id_limiter::lock::{Peers, Process};
use limit_id_limiter::rule::{Bucket, Kind, Rule};
use limit_id_limiter::table::{OnFull, Table};
use proptest::collection::vec;
use proptest::prelude::*;
use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind};

/// Two plans for one zone, which its requests take in turns of three.
fn plans() -> impl Strategy<Value = [Rule<'static>; 2]> {
    let delayed = (rates(), 0..3u64).prop_map(|(limit, delay)| match rule(limit) {
        Rule::Rate(bucket) => Rule::Rate(Bucket::new(bucket.rate, 4, Some(delay)).unwrap()),
        other => other,
    });
    prop_oneof![
        rates().prop_map(|limit| [rule(limit); 2]),
        quotas().prop_map(|limit| [rule(limit); 2]),
        (rates(), delayed).prop_map(|(limit, delayed)| [rule(limit), delayed]),
        [0..8u64, 0..8u64].prop_map(|limits| limits.map(Rule::Concurrency)),
        [quotas(), quotas()].prop_map(|limits| limits.map(rule)),
    ]
}

fn tables(plans: &[[Rule<'_>; 2]]) -> Vec<Table<'static>> {
    plans
        .iter()
        .map(|[rule, _]| Box::leak(Box::new(Zone::new(rule.kind(), 32))).table(OnFull::Evict))
        .collect()
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn it_charges_and_reads_what_deciding_in_full_does(plans in vec(plans(), 1..4), steps in steps()) {
        let (fast, in_full) = (tables(&plans), tables(&plans));
        for (turn, Step { clock, .. }, request) in steps.iter().enumerate().filter_map(|(turn, step)| Some((turn, step, step.request()?.1))) {
            let claims_in = |tables| -> Vec<Claim<'_, ()>> {
                let zones = std::iter::zip::<&[Table<'_>], _>(tables, &plans).zip(request);
                zones.filter_map(|((table, plans), (keys, cost))| Some(Claim::new((), table, &plans[turn / 3 % 2], id(*keys.first()?), *cost))).collect()
            };
            let (mut expected, mut claims) = (claims_in(&in_full), claims_in(&fast));
            decide(&mut expected, *clock, WORKER);

            let limits: Option<Vec<_>> = claims.iter().map(|claim| FastLimit::new((), *claim.rule, claim.cost)).collect();
            let mut fast_claims: Vec<_> = limits.iter().flatten().zip(&claims).map(|(limit, claim)| FastClaim::new(limit, claim.table, claim.id)).collect();
            let passed = limits.is_some() && pass(&mut fast_claims, || *clock, WORKER);
            if limits.is_some() {
                claims = fast_claims.iter().map(|claim| claim.claim(())).collect();
            }
            if passed {
                prop_assert!(expected.iter().all(|claim| claim.outcome == Outcome::Charged && claim.delay() == 0));
            } else if !fast_claims.iter().any(FastClaim::is_exceeded) {
                decide(&mut claims, *clock, WORKER);
            }

            let results = |claims: &[Claim<'_, ()>]| -> Vec<_> { claims.iter().map(|claim| (claim.outcome, claim.reading)).collect() };
            prop_assert_eq!(results(&claims), results(&expected));
            for (one, other) in fast.iter().zip(&in_full) {
                prop_assert!(one.entries(*clock).eq(other.entries(*clock)));
                prop_assert_eq!(one.usage(), other.usage());
            }
        }
    }
}

#[test]
fn a_key_takes_the_fast_path_until_its_limit_is_spent() {
    for rule in [rate("1r/m", 2), quota(3, 1000), Rule::Concurrency(3)] {
        let zone = Zone::new(rule.kind(), 32);
        let table = zone.table(OnFull::Evict);
        let limit = FastLimit::new((), rule, 1).unwrap();
        let passes = || {
            pass(
                &mut [FastClaim::new(&limit, &table, id(1))],
                || START,
                WORKER,
            )
        };
        assert_eq!([(); 4].map(|()| passes()), [true, true, true, false]);
        assert_eq!(table.fast_passes(), 3);
    }
}

#[test]
fn a_spent_rate_is_found_exceeded_only_if_it_is_the_requests_one_limit() {
    let (limit, zones) = (
        FastLimit::new((), rate("1r/m", 0), 1).unwrap(),
        [(); 2].map(|()| Zone::new(Kind::Rate, 32)),
    );
    let tables = zones.each_ref().map(|zone| zone.table(OnFull::Evict));
    let exceeded = |count: usize| {
        let claims = &mut tables
            .each_ref()
            .map(|table| FastClaim::new(&limit, table, id(1)))[..count];
        (
            pass(claims, || START, WORKER),
            claims.iter().any(FastClaim::is_exceeded),
        )
    };
    assert_eq!(
        [2, 2, 1].map(exceeded),
        [(true, false), (false, false), (false, true)]
    );
}

#[test]
fn a_panic_leaves_no_lock_held() {
    let (limit, zones) = (
        FastLimit::new((), quota(99, 1000), 1).unwrap(),
        [(); 3].map(|()| Zone::new(Kind::Quota, 32)),
    );
    let tables = zones.each_ref().map(|zone| zone.table(OnFull::Evict));
    let claims = || {
        tables
            .each_ref()
            .map(|table| FastClaim::new(&limit, table, id(1)))
    };
    // The clock is read once under each lock.
    for calls_before_panic in 0..3 {
        let calls = Cell::new(0);
        let call = || assert_ne!(calls.replace(calls.get() + 1), calls_before_panic);
        let clock = || (call(), START).1;
        assert!(catch_unwind(AssertUnwindSafe(|| pass(&mut claims(), clock, WORKER))).is_err());
        let other = Process {
            id: WORKER.id + 1,
            peers: &Peers {
                is_alive: |_| panic!("a lock was left held"),
                ..Peers::LIVING
            },
        };
        assert!(pass(&mut claims(), || START, other));
    }
}
