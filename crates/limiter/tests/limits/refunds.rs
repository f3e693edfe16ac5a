//! Costs that change after the decision.

use crate::fixture::{START, WORKER, Zone, id, quota, rate, request};
use limit_id_limiter::claim::Wait;
use limit_id_limiter::clock::{DAY, HOUR, MINUTE, SECOND};
use limit_id_limiter::decide::amend;
use limit_id_limiter::rule::{Kind, MAX_COUNT, Rule};
use limit_id_limiter::table::{Entry, OnFull};

#[test]
fn a_refund_never_credits_a_later_window_or_a_later_burst() {
    for rule in [quota(1, MINUTE), rate("1r/m", 0)] {
        let zone = Zone::new(rule.kind(), 16);
        let (table, later) = (zone.table(OnFull::Evict), START.after(MINUTE));
        let mut slow = request(&table, &rule, 0, 1, START);
        request(&table, &rule, 0, 1, later);
        amend(&mut slow, 0, later, WORKER);
        assert!(request(&table, &rule, 0, 1, later).is_refused());
    }
}

#[test]
fn a_refund_does_not_credit_a_window_that_a_change_of_plan_opened_early() {
    let zone = Zone::new(Kind::Quota, 16);
    let (table, daily, brief) = (zone.table(OnFull::Evict), quota(5, DAY), quota(5, SECOND));
    let mut slow = request(&table, &daily, 0, 5, START);
    request(&table, &brief, 0, 1, START);
    request(&table, &brief, 0, 5, START.after(SECOND));
    amend(&mut slow, 0, START.after(SECOND), WORKER);
    assert!(request(&table, &brief, 0, 1, START.after(SECOND)).is_refused());
}

#[test]
fn a_refund_does_not_credit_a_window_that_opened_after_the_key_was_forgiven() {
    let zone = Zone::new(Kind::Quota, 16);
    let (table, rule, later) = (
        zone.table(OnFull::Evict),
        quota(1, HOUR),
        START.after(MINUTE),
    );
    let mut slow = request(&table, &rule, 0, 1, START);
    table.remove(id(0), WORKER);
    request(&table, &rule, 0, 1, later);
    amend(&mut slow, 0, later, WORKER);
    assert!(request(&table, &rule, 0, 1, later).is_refused());
}

#[test]
fn a_large_cost_comes_back_whole() {
    let zone = Zone::new(Kind::Quota, 16);
    let (table, rule, clock) = (
        zone.table(OnFull::Evict),
        quota(MAX_COUNT, HOUR),
        START.after(7),
    );
    request(&table, &rule, 0, 1, clock);
    for cost in [1 << 20, 1 << 30, 1 << 36, MAX_COUNT - 1] {
        amend(
            &mut request(&table, &rule, 0, cost, clock),
            0,
            clock,
            WORKER,
        );
        assert_eq!(request(&table, &rule, 0, 0, clock).reading.spent, 1);
    }
}

#[test]
fn an_overdraft_stands() {
    let zone = Zone::new(Kind::Rate, 16);
    let (table, rule) = (zone.table(OnFull::Evict), rate("1r/s", 4));
    amend(&mut request(&table, &rule, 0, 1, START), 100, START, WORKER);
    assert_eq!(
        request(&table, &rule, 0, 1, START).wait(),
        Wait::Milliseconds(96 * SECOND)
    );
}

#[test]
fn the_largest_overdrafts_do_not_wrap_around() {
    for rule in [
        rate("1r/10y", 4),
        rate("16000000r/s", 4),
        quota(5, HOUR),
        Rule::Concurrency(5),
    ] {
        let zone = Zone::new(rule.kind(), 16);
        let table = zone.table(OnFull::Evict);
        for mut claim in [(); 5].map(|()| request(&table, &rule, 0, 1, START)) {
            amend(&mut claim, MAX_COUNT, START, WORKER);
            assert!(
                request(&table, &rule, 0, 1, START.after(MINUTE)).is_refused(),
                "{rule:?}"
            );
        }
    }
}

#[test]
fn concurrency_slots_come_back_whatever_their_cost_became() {
    let zone = Zone::new(Kind::Concurrency, 16);
    let (table, rule) = (zone.table(OnFull::Refuse), Rule::Concurrency(5));
    for (key, (reserved, settled)) in
        (0..40).zip([(0, 2), (1, 3), (3, 1), (1, MAX_COUNT)].into_iter().cycle())
    {
        let mut claim = request(&table, &rule, key, reserved, START);
        assert!(!claim.is_refused(), "shares have leaked");
        amend(&mut claim, settled, START, WORKER);
        amend(&mut claim, 0, START, WORKER);
        assert_eq!(table.usage().live, 0);
    }
}

#[test]
fn an_overdraft_that_found_no_room_is_not_refunded() {
    let zone = Zone::new(Kind::Quota, 16);
    let (table, rule) = (zone.table(OnFull::Refuse), quota(9, HOUR));
    (1..=16).for_each(|key| _ = request(&table, &rule, key, 1, START));
    let mut homeless = request(&table, &rule, 0, 0, START);
    amend(&mut homeless, 5, START, WORKER);
    table.remove(id(1), WORKER);
    request(&table, &rule, 0, 5, START);
    amend(&mut homeless, 0, START, WORKER);
    assert_eq!(
        table.get(id(0), START),
        Some(Entry::Quota {
            count: 5,
            end: START.wall + HOUR
        })
    );
}
