//! Every limit that parses can be spent exactly, and then tells a true wait.

#![no_main]

use limit_id_fuzz::{NOW, memory, request};
use limit_id_limiter::claim::Wait;
use limit_id_limiter::rule::{
    Bucket, Calendar, Pace, Quota, Rate, Rule, parse_at_once, parse_cost,
};
use limit_id_limiter::table::{OnFull, Table};
use limit_id_limiter::units::{duration, size};

fn spend(rule: Rule<'_>, allowed: u64, cost: u64) {
    let memory = memory();
    let table = Table::new(&memory, rule.kind(), OnFull::Evict).unwrap();
    assert!(!request(&table, &rule, 1, allowed, NOW).is_refused());
    let refused = request(&table, &rule, 1, cost, NOW);
    assert!(refused.is_refused() && refused.remaining() == 0);
    match refused.wait() {
        Wait::Milliseconds(wait) => {
            assert!(request(&table, &rule, 1, cost, NOW.after(wait - 1)).is_refused());
            assert!(!request(&table, &rule, 1, cost, NOW.after(wait)).is_refused());
        }
        Wait::Forever => assert!(cost > allowed),
    }
}

libfuzzer_sys::fuzz_target!(|input: &str| {
    let mut values = input.split('\n');
    let [limit, burst, cost] = [(); 3].map(|()| values.next().unwrap_or_default());
    let (burst, cost) = (
        parse_at_once(burst).unwrap_or(0),
        parse_cost(cost).unwrap_or(1).max(1),
    );

    if let Some(time) = duration(limit) {
        assert_eq!(duration(&format!("{time}ms")), Some(time));
    }
    if let Some(bytes) = size(limit) {
        assert_eq!(size(&bytes.to_string()), Some(bytes));
    }
    if let Ok(quota) = Quota::parse(limit, &Calendar::utc()) {
        spend(Rule::Quota(quota), quota.limit, cost);
    }
    if let Ok(bucket @ Bucket { rate, pace, .. }) =
        Rate::parse(limit).and_then(|rate| Bucket::new(rate, burst, None))
    {
        assert_eq!(Pace::from_bits(pace.to_bits()), Some(pace));
        let kept = u128::from(pace.ticks_per_ms()) * u128::from(rate.period);
        let written = u128::from(pace.ticks_per_request()) * u128::from(rate.requests);
        assert!(kept <= written && written - kept <= written / 8000);
        // A slot's clock covers 34 years of uptime.
        let is_reachable = pace.time_to_drain(bucket.capacity) < 1 << 39;
        spend(
            Rule::Rate(bucket),
            burst + 1,
            if is_reachable { cost } else { burst + 2 },
        );
    }
});
