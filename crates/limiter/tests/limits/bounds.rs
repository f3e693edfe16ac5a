//! What any stretch of time admits, counted from the outside.

use crate::fixture::{START, Zone, quota, rate, request, seeded};
use crate::model::Limit;
use crate::traffic::{pauses, quotas, rates, rule};
use limit_id_limiter::claim::Wait;
use limit_id_limiter::clock::{Clock, HOUR, MINUTE, SECOND};
use limit_id_limiter::rule::{Bucket, Kind, MAX_COUNT, Rate, Rule};
use limit_id_limiter::table::OnFull;
use proptest::collection::vec;
use proptest::prelude::*;

/// The time and cost of each request that passed. A request is a pause, a plan, a cost and a lag.
fn admitted(plans: &[Limit], requests: &[(u64, usize, u64, u64)]) -> Vec<(u64, u64)> {
    let rules: Vec<_> = plans.iter().copied().map(rule).collect();
    let zone = Zone::new(rules[0].kind(), 16);
    let table = zone.table(OnFull::Evict);
    let (mut elapsed, mut latest) = (SECOND, 0);
    let attempt = |&(pause, plan, cost, lag): &(u64, usize, u64, u64)| {
        elapsed += pause;
        latest = latest.max(elapsed - lag);
        let claim = request(
            &table,
            &rules[plan % rules.len()],
            0,
            cost,
            START.after(elapsed - lag),
        );
        (!claim.is_refused()).then_some((latest, cost))
    };
    requests.iter().filter_map(attempt).collect()
}

fn requests() -> impl Strategy<Value = Vec<(u64, usize, u64, u64)>> {
    vec(
        (
            pauses(),
            0..3usize,
            1..4u64,
            prop_oneof![Just(0), 0..SECOND],
        ),
        1..100,
    )
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn no_stretch_of_time_admits_more_than_the_best_plan_allows(plans in vec(rates(), 1..4), requests in requests()) {
        let allowed = |time: u64| {
            let terms = plans.iter().map(|plan| match *plan {
                Limit::Rate { requests, period, burst } => (burst + 1, time * requests / period),
                _ => unreachable!(),
            });
            let (at_once, drained) = terms.fold((0, 0), |most, terms| (terms.0.max(most.0), terms.1.max(most.1)));
            at_once + drained
        };
        let admitted = admitted(&plans, &requests);
        for (first, &(start, _)) in admitted.iter().enumerate() {
            let mut total = 0;
            for &(time, cost) in &admitted[first..] {
                total += cost;
                prop_assert!(total <= allowed(time - start), "{total} from {start} to {time}");
            }
        }
    }

    #[test]
    fn no_window_admits_more_than_its_quota(plan in quotas(), requests in requests()) {
        let Limit::Quota { limit, length, aligned } = plan else { unreachable!() };
        let (mut end, mut total) = (0, 0);
        for (time, cost) in admitted(&[plan], &requests) {
            if time >= end {
                (end, total) = (time + length - if aligned { time % length } else { 0 }, 0);
            }
            total += cost;
            prop_assert!(total <= limit);
        }
    }

    #[test]
    fn a_quota_of_any_size_is_exact_and_its_wait_is_true(bits in 1..=40u32, length in 1..2 * HOUR, pause in 0..HOUR) {
        let limit = MAX_COUNT.min(1 << bits);
        let (zone, rule) = (Zone::new(Kind::Quota, 16), quota(limit, length));
        let table = zone.table(OnFull::Evict);
        prop_assert_eq!(request(&table, &rule, 0, limit - 1, START.after(7)).remaining(), 1);
        let later = START.after(7 + pause % length);
        prop_assert!(!request(&table, &rule, 0, 1, later).is_refused());
        let refused = request(&table, &rule, 0, 1, later);
        let Wait::Milliseconds(wait) = refused.wait() else { panic!("the cost fits the limit") };
        prop_assert!(refused.is_refused() && (length..length + 15 * MINUTE).contains(&(pause % length + wait)));
        prop_assert!(!request(&table, &rule, 0, limit, later.after(wait)).is_refused());
    }

    #[test]
    fn delays_space_a_burst_at_the_rate(requests in 1..50u64, burst in 0..20u64, delay in 0..20u64) {
        let zone = Zone::new(Kind::Rate, 16);
        let table = zone.table(OnFull::Evict);
        let rule = Rule::Rate(Bucket::new(Rate { requests, period: SECOND }, burst, Some(delay)).unwrap());
        for earlier in 0..=burst {
            let claim = request(&table, &rule, 0, 1, START);
            prop_assert_eq!((claim.delay(), claim.excess()), (earlier.saturating_sub(delay) * SECOND / requests, earlier * 1000));
        }
        prop_assert!(request(&table, &rule, 0, 1, START).is_refused());
    }
}

#[test]
fn setting_the_date_back_neither_refills_nor_prolongs_a_limit() {
    for (rule, wait) in [(rate("1r/m", 0), MINUTE), (quota(1, MINUTE), MINUTE)] {
        let zone = Zone::new(rule.kind(), 16);
        let table = zone.table(OnFull::Evict);
        request(&table, &rule, 0, 1, START);
        let set_back = Clock {
            wall: START.wall - 24 * HOUR,
            ..START
        };
        assert_eq!(
            request(&table, &rule, 0, 1, set_back).wait(),
            Wait::Milliseconds(wait)
        );
        assert!(!request(&table, &rule, 0, 1, set_back.after(wait)).is_refused());
    }
}

#[test]
fn the_fastest_and_slowest_rates_hold_after_thirty_years_of_uptime() {
    let clock = START.after(30 * 365 * 24 * HOUR);
    for (text, burst) in [
        ("15999999r/s", 1_000_000_000),
        ("16383r/s", 5),
        ("1r/10y", 5),
    ] {
        let (zone, rule) = (Zone::new(Kind::Rate, 16), rate(text, burst));
        let table = zone.table(OnFull::Evict);
        assert!(
            !request(&table, &rule, 0, burst + 1, clock).is_refused(),
            "{text}"
        );
        assert!(request(&table, &rule, 0, 1, clock).is_refused(), "{text}");
    }
}
