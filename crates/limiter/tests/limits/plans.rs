//! A key whose limit changes between requests: by a reload, or in a zone with plans.

use crate::fixture::{START, WORKER, Zone, id, quota, rate, request, seeded};
use crate::model::Model;
use crate::traffic::{pauses, quotas, rates, rule};
use limit_id_limiter::claim::Wait;
use limit_id_limiter::clock::{HOUR, SECOND};
use limit_id_limiter::rule::{Kind, Rule};
use limit_id_limiter::table::OnFull;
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
        has_plans in any::<bool>(),
    ) {
        let rules: Vec<_> = plans.into_iter().map(rule).collect();
        let zone = Zone::new(rules[0].kind(), 16);
        let table = zone.table(OnFull::Evict).with_plans(has_plans);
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

    #[test]
    fn a_refusal_and_a_cost_of_0_change_nothing(
        plans in prop_oneof![vec(rates(), 3), vec(quotas(), 3)],
        requests in vec((pauses(), 0..3usize, 0..3u64), 1..80),
    ) {
        let rules: Vec<_> = plans.into_iter().map(rule).collect();
        let zone = Zone::new(rules[0].kind(), 16);
        let (table, mut clock) = (zone.table(OnFull::Evict).with_plans(true), START);
        for (pause, plan, cost) in requests {
            clock = clock.after(pause);
            let before: Vec<_> = table.entries(clock).collect();
            if request(&table, &rules[plan], 0, cost, clock).is_refused() || cost == 0 {
                // A faster rate notes when it took over, so that its wait is true.
                let may_grow = cost > 0 && rules[0].kind() == Kind::Rate;
                let after = table.entries(clock).filter(|entry| !may_grow || before.contains(entry));
                prop_assert_eq!(&after.collect::<Vec<_>>(), &before);
            }
        }
    }

    #[test]
    fn going_to_another_plan_and_back_never_gives_more_than_staying(
        plans in prop_oneof![vec(rates(), 3), vec(quotas(), 3)],
        requests in vec((pauses(), 0..3usize), 1..80),
    ) {
        let rules: Vec<_> = plans.iter().copied().map(rule).collect();
        // Plans of one period or pace share a counter, whose window either may open.
        let measure = |rule: &Rule<'_>| if let Rule::Quota(quota) = rule { quota.period() } else { 0 };
        prop_assume!(rules[1..].iter().all(|rule| measure(rule) != measure(&rules[0]) || measure(rule) == 0));
        let zone = Zone::new(rules[0].kind(), 16);
        let table = zone.table(OnFull::Evict).with_plans(true);
        let (mut clock, mut staying) = (START, plans.iter().copied().map(Model::new).next().unwrap());
        for (pause, plan) in requests {
            clock = clock.after(pause);
            if !request(&table, &rules[plan], 0, 1, clock).is_refused() && plan == 0 {
                prop_assert!(staying.fits(0, 1, clock.wall));
                staying.charge(0, 1, clock.wall);
            }
        }
    }
}

#[test]
fn a_window_opens_with_what_other_plans_have_surely_spent_within_it() {
    let zone = Zone::new(Kind::Quota, 16);
    let (table, short, long) = (
        zone.table(OnFull::Evict).with_plans(true),
        quota(5, SECOND),
        quota(4, HOUR),
    );
    request(&table, &short, 0, 4, START);
    assert_eq!(
        request(&table, &long, 0, 1, START).wait(),
        Wait::Milliseconds(SECOND)
    );
    request(&table, &short, 0, 3, START.after(SECOND));
    assert_eq!(
        request(&table, &long, 0, 1, START.after(SECOND)).remaining(),
        0
    );
    request(&table, &long, 1, 4, START.after(SECOND));
    assert_eq!(
        request(&table, &short, 1, 2, START.after(SECOND + 1)).wait(),
        Wait::Milliseconds(SECOND - 1)
    );
    assert_eq!(
        request(&table, &short, 0, 1, START.after(2 * SECOND)).remaining(),
        4
    );
    assert_eq!(
        request(&table, &long, 0, 1, START.after(3 * SECOND)).wait(),
        Wait::Milliseconds(HOUR - 2 * SECOND)
    );
}

#[test]
fn every_plans_count_survives_a_copy_and_none_a_pardon() {
    for rules in [
        [quota(5, SECOND), quota(5, HOUR)],
        [rate("1r/s", 4), rate("1r/h", 4)],
    ] {
        let zones = [(); 2].map(|()| Zone::new(rules[0].kind(), 16));
        let [old, new] = zones
            .each_ref()
            .map(|zone| zone.table(OnFull::Evict).with_plans(true));
        request(&old, &rules[1], 0, 3, START);
        let later = START.after(3 * SECOND);
        request(&old, &rules[0], 0, 1, later);
        old.entries(later)
            .for_each(|(id, entry)| new.put(id, entry, later, WORKER));
        let left = || [0, 1].map(|plan| request(&new, &rules[plan], 0, 0, later).remaining());
        assert_eq!(left(), [4, 2]);
        new.remove(id(0), WORKER);
        assert_eq!(left(), [5, 5]);
    }
}

#[test]
fn a_new_rate_starts_with_what_the_others_have_spent_and_only_once() {
    let zone = Zone::new(Kind::Rate, 16);
    let (table, slow, fast) = (
        zone.table(OnFull::Evict).with_plans(true),
        rate("1r/m", 99),
        rate("1r/s", 4),
    );
    request(&table, &slow, 0, 100, START);
    assert_eq!(
        request(&table, &fast, 0, 1, START).wait(),
        Wait::Milliseconds(96 * SECOND)
    );
    assert_eq!(
        request(&table, &fast, 0, 1, START.after(120 * SECOND)).remaining(),
        4
    );
    assert_eq!(
        request(&table, &slow, 0, 0, START.after(120 * SECOND)).remaining(),
        2
    );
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
    let (table, slow, fast) = (
        zone.table(OnFull::Evict),
        rate("1r/d", 99),
        rate("1r/s", 99),
    );
    request(&table, &slow, 0, 1, START);
    request(&table, &slow, 0, 99, START.after(12 * HOUR));
    assert_eq!(
        request(&table, &fast, 0, 0, START.after(12 * HOUR)).remaining(),
        1
    );
}

#[test]
fn a_longer_window_does_not_extend_one_that_is_open() {
    let zone = Zone::new(Kind::Quota, 16);
    let table = zone.table(OnFull::Evict);
    request(&table, &quota(1, SECOND), 0, 1, START);
    assert_eq!(
        request(&table, &quota(1, HOUR), 0, 1, START).wait(),
        Wait::Milliseconds(SECOND)
    );
}

#[test]
fn a_zone_with_more_rates_than_it_can_name_admits_none_of_them_too_fast() {
    let zone = Zone::new(Kind::Rate, 4096);
    let table = zone.table(OnFull::Evict);
    for key in 1..=1024 {
        request(&table, &rate(&format!("{key}r/m"), 0), key, 1, START);
    }
    for (text, per_second) in [
        ("7r/s", 7),
        ("19r/s", 19),
        ("500r/s", 500),
        ("1000r/s", 1000),
    ] {
        let rule = rate(text, 4);
        let start = START.after(per_second * SECOND);
        let passes =
            |time| !request(&table, &rule, 5000 + per_second, 1, start.after(time)).is_refused();
        let passed = (0..=SECOND).step_by(5).filter(|&time| passes(time)).count() as u64;
        // The closest slower rate stands in, and 1024r/m is 17 a second.
        assert!(
            (per_second.min(17) + 4..=per_second.min(17) + 5).contains(&passed),
            "{text}: {passed}"
        );
    }
}
