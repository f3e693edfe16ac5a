//! A key whose limit changes between requests.

use crate::fixture::{START, Zone, quota, rate, request, seeded};
use crate::traffic::{pauses, quotas, rates, rule};
use limit_id_engine::claim::Wait;
use limit_id_engine::clock::{HOUR, SECOND};
use limit_id_engine::rule::Kind;
use limit_id_engine::table::OnFull;
use proptest::collection::vec;
use proptest::prelude::*;

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn what_was_spent_stays_spent(plans in prop_oneof![vec(rates(), 2..20), vec(quotas(), 2..20)]) {
        let rules: Vec<_> = plans.into_iter().map(rule).collect();
        let zone = Zone::new(rules[0].kind(), 16);
        let table = zone.table(OnFull::Evict);
        let mut spent = 0;
        for rule in &rules {
            let claim = request(&table, rule, 0, 1, START);
            prop_assert_eq!(claim.reading.spent, spent * rule.unit());
            prop_assert_eq!(claim.is_refused(), spent >= rule.capacity() / rule.unit());
            spent += u64::from(!claim.is_refused());
        }
    }

    #[test]
    fn the_wait_is_true_under_the_new_plan(
        plans in prop_oneof![vec(rates(), 3), vec(quotas(), 3)],
        requests in vec((pauses(), 0..3usize, any::<bool>()), 1..80),
    ) {
        let rules: Vec<_> = plans.into_iter().map(rule).collect();
        let zone = Zone::new(rules[0].kind(), 16);
        let table = zone.table(OnFull::Evict);
        let mut clock = START;
        for (pause, plan, waits) in requests {
            clock = clock.after(pause);
            let claim = request(&table, &rules[plan], 0, 1, clock);
            if waits && claim.is_refused() && let Wait::Milliseconds(wait) = claim.wait() {
                clock = clock.after(wait);
                prop_assert!(!request(&table, &rules[plan], 0, 1, clock).is_refused());
            }
        }
    }
}

#[test]
fn an_upgrade_is_felt_at_once() {
    let zone = Zone::new(Kind::Rate, 16);
    let (table, slow, fast) = (zone.table(OnFull::Evict), rate("1r/d", 0), rate("10r/s", 0));
    request(&table, &slow, 0, 1, START);
    assert!(request(&table, &slow, 0, 1, START.after(SECOND)).is_refused());
    assert!(!request(&table, &fast, 0, 1, START.after(SECOND)).is_refused());
}

#[test]
fn an_upgrade_does_not_forgive_a_burst_that_was_just_spent() {
    let zone = Zone::new(Kind::Rate, 16);
    let (table, slow, fast) = (zone.table(OnFull::Evict), rate("1r/d", 99), rate("1r/s", 99));
    request(&table, &slow, 0, 1, START);
    request(&table, &slow, 0, 99, START.after(12 * HOUR));
    assert_eq!(request(&table, &fast, 0, 0, START.after(12 * HOUR)).remaining(), 1);
}

#[test]
fn a_longer_window_does_not_extend_one_that_is_open() {
    let zone = Zone::new(Kind::Quota, 16);
    let table = zone.table(OnFull::Evict);
    request(&table, &quota(1, SECOND), 0, 1, START);
    assert_eq!(request(&table, &quota(1, HOUR), 0, 1, START).wait(), Wait::Milliseconds(SECOND));
}

#[test]
fn a_zone_with_more_rates_than_it_can_name_admits_none_of_them_too_fast() {
    let zone = Zone::new(Kind::Rate, 4096);
    let table = zone.table(OnFull::Evict);
    for key in 1..=1024 {
        request(&table, &rate(&format!("{key}r/m"), 0), key, 1, START);
    }
    for (text, per_second) in [("7r/s", 7), ("19r/s", 19), ("500r/s", 500), ("1000r/s", 1000)] {
        let rule = rate(text, 4);
        let start = START.after(per_second * SECOND);
        let passes = |time| !request(&table, &rule, 5000 + per_second, 1, start.after(time)).is_refused();
        let passed = (0..=SECOND).step_by(5).filter(|&time| passes(time)).count() as u64;
        // The closest slower rate stands in, and 1024r/m is 17 a second.
        assert!((per_second.min(17) + 4..=per_second.min(17) + 5).contains(&passed), "{text}: {passed}");
    }
}
