//! Items of the `RateLimit-Policy` and `RateLimit` headers, as the IETF draft defines them.

use super::Text;
use limit_id_limiter::{
    claim::{Claim, Outcome},
    clock::SECOND,
    rule::{Rule, Unit},
};

/// The most that one item takes beside its name.
pub const ITEM_SPACE: usize = 96;
/// The largest integer of a structured field.
const MAX_INTEGER: u64 = 999_999_999_999_999;

/// The draft's `q` and `w`: so many requests in so many whole seconds.
pub fn allowance<T>(claim: &Claim<'_, T>) -> (u64, Option<u64>) {
    match claim.rule {
        Rule::Rate(bucket) => {
            let (requests, period) = (bucket.rate.requests, bucket.rate.period);
            match period % SECOND {
                0 => (requests, Some(period / SECOND)),
                _ => {
                    let scaled = u128::from(requests) * u128::from(period.next_multiple_of(SECOND))
                        / u128::from(period);
                    (scaled as u64, Some(period.div_ceil(SECOND)))
                }
            }
        }
        Rule::Quota(quota) => {
            let (start, end) = quota.window_at(claim.reading.now);
            (quota.limit, Some((end - start).div_ceil(SECOND)))
        }
        Rule::Concurrency(limit) => (*limit, None),
    }
}

/// The draft's `t`: seconds until a refused claim fits, or until the whole limit is free again.
pub fn seconds_to_reset<T>(claim: &Claim<'_, T>) -> Option<u64> {
    match claim.rule {
        Rule::Rate(_) if claim.outcome == Outcome::Exceeded => claim.wait().seconds(),
        _ if matches!(claim.outcome, Outcome::Held | Outcome::Banned) => claim.wait().seconds(),
        _ => claim.resets_in().map(|time| time.div_ceil(SECOND)),
    }
}

/// `"daily";q=10000;w=86400`
pub fn put_policy<T>(text: &mut Text<'_>, name: &str, unit: Unit, claim: &Claim<'_, T>) {
    let (quota, window) = allowance(claim);
    start_item(text, name).put("\";q=").number(quota);
    match window {
        Some(seconds) => text.put(";w=").number(seconds),
        None => text.put(";qu=\"concurrent-requests\""),
    };
    // The draft has only whole numbers.
    if unit.is_metered() {
        text.put(";qu=\"")
            .put(if unit == Unit::Usd {
                "micro_usd"
            } else {
                unit.name()
            })
            .put("\"");
    }
}

/// `"daily";r=0;t=3600;a=0;w=3600`. Later drafts call `r` and `t` by the names `a` and `w`, and add
/// the cost.
pub fn put_state<T>(text: &mut Text<'_>, name: &str, claim: &Claim<'_, T>) {
    let (remaining, seconds) = (claim.remaining(), seconds_to_reset(claim));
    start_item(text, name).put("\"");
    for (quota, window) in [(";r=", ";t="), (";a=", ";w=")] {
        text.put(quota).number(remaining);
        if let Some(seconds) = seconds {
            text.put(window).number(seconds.min(MAX_INTEGER));
        }
    }
    let cost = claim.hold.map_or(claim.cost, |hold| hold.amount.get());
    if cost != 1 {
        text.put(";c=").number(cost);
    }
}

#[inline]
fn start_item<'t, 'b>(text: &'t mut Text<'b>, name: &str) -> &'t mut Text<'b> {
    if text.is_empty() {
        text.put("\"")
    } else {
        text.put(", \"")
    }
    .put(name)
}
