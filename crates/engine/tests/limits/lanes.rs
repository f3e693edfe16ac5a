//! A lane is only a shorter way to the same decision.

use crate::fixture::{START, WORKER, Zone, id, quota, rate, seeded};
use crate::traffic::{Step, quotas, rates, rule, steps};
use limit_id_engine::claim::{Claim, Outcome};
use limit_id_engine::decide::decide;
use limit_id_engine::rule::{Bucket, Rule};
use limit_id_engine::table::lane::{Lane, Ticket, pass};
use limit_id_engine::table::{OnFull, Table};
use proptest::collection::vec;
use proptest::prelude::*;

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
    plans.iter().map(|[rule, _]| Box::leak(Box::new(Zone::new(rule.kind(), 32))).table(OnFull::Evict)).collect()
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn lanes_charge_and_read_what_deciding_in_full_does(plans in vec(plans(), 1..4), steps in steps()) {
        let (by_lanes, in_full) = (tables(&plans), tables(&plans));
        for (turn, Step { clock, .. }, request) in steps.iter().enumerate().filter_map(|(turn, step)| Some((turn, step, step.request()?.1))) {
            let claims_in = |tables| -> Vec<Claim<'_, ()>> {
                let zones = std::iter::zip::<&[Table<'_>], _>(tables, &plans).zip(request);
                zones.filter_map(|((table, plans), (keys, cost))| Some(Claim::new((), table, &plans[turn / 3 % 2], id(*keys.first()?), *cost))).collect()
            };
            let (mut expected, mut claims) = (claims_in(&in_full), claims_in(&by_lanes));
            decide(&mut expected, *clock, WORKER);

            let lanes: Option<Vec<_>> = claims.iter().map(|claim| Lane::new((), claim.table, claim.rule, claim.cost)).collect();
            let mut tickets: Vec<_> = lanes.iter().flatten().zip(&claims).map(|(lane, claim)| Ticket::new(lane, claim.id)).collect();
            let passed = lanes.is_some() && pass(&mut tickets, || *clock, WORKER, |()| ());
            if lanes.is_some() {
                claims = tickets.iter().map(|ticket| ticket.claim(())).collect();
            }
            if passed {
                prop_assert!(expected.iter().all(|claim| claim.outcome == Outcome::Charged && claim.delay() == 0));
            } else {
                decide(&mut claims, *clock, WORKER);
            }

            let results = |claims: &[Claim<'_, ()>]| -> Vec<_> { claims.iter().map(|claim| (claim.outcome, claim.reading)).collect() };
            prop_assert_eq!(results(&claims), results(&expected));
            for (one, other) in by_lanes.iter().zip(&in_full) {
                prop_assert!(one.entries(*clock).eq(other.entries(*clock)));
                prop_assert_eq!(one.usage(), other.usage());
            }
        }
    }
}

#[test]
fn a_key_takes_the_lane_until_its_limit_is_spent() {
    for rule in [rate("1r/m", 2), quota(3, 1000), Rule::Concurrency(3)] {
        let zone = Zone::new(rule.kind(), 32);
        let table = zone.table(OnFull::Evict);
        let lane = Lane::new((), &table, &rule, 1).unwrap();
        let passes = || pass(&mut [Ticket::new(&lane, id(1))], || START, WORKER, |()| ());
        assert_eq!([(); 4].map(|()| passes()), [true, true, true, false]);
    }
}
