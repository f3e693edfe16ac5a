//! What `limit_id_usage` tells a caller.

use super::fields::seconds_to_reset;
use crate::claim::{Claim, stated_rule};
use crate::config::Limit;
use crate::report::amount;
use limit_id_limiter::claim::Outcome;
use serde_json::{Map, Value, json};
use std::rc::Rc;

/// The claims are those of the limits, and have been read.
pub fn document(limits: &[Rc<Limit>], claims: &[Claim<'_>]) -> String {
    let mut zones = Map::new();
    for limit in limits {
        let own = claims
            .iter()
            .filter(|it| std::ptr::eq(it.tag.limit, &**limit));
        // A request with several credentials is held to the one that is worst off.
        let tightest = own.min_by_key(|it| it.remaining());
        zones.insert(limit.zone.name.clone(), standing(limit, tightest));
    }
    format!("{}\n", json!({"zones": zones}))
}

/// Without a claim, the zone does not count the caller.
fn standing(limit: &Limit, claim: Option<&Claim<'_>>) -> Value {
    let unit = limit.zone.unit();
    let mut json = json!({
        "limit": null, "unit": unit.name(), "spent": 0, "held": 0, "remaining": null, "reset": null,
    });
    let Some(claim) = claim else { return json };
    let unbanned = claim.without_ban();
    json["spent"] = amount(unbanned.reading.spent.div_ceil(claim.rule.unit()), unit);
    json["held"] = amount(claim.hold.map_or(0, |it| it.others.get()), unit);
    if claim.tag.steered.is_some_and(|it| it.is_off) {
        return json;
    }
    let mut remaining = unbanned.remaining();
    let mut reset = seconds_to_reset(&unbanned).unwrap_or(0);
    if claim.outcome == Outcome::Banned {
        let spent_for = if remaining == 0 { reset } else { 0 };
        (remaining, reset) = (0, spent_for.max(seconds_to_reset(claim).unwrap_or(0)));
    }
    json["limit"] = amount(stated_rule(claim).capacity() / claim.rule.unit(), unit);
    json["remaining"] = amount(remaining, unit);
    if !claim.holds_slot() {
        json["reset"] = reset.into();
    }
    json
}
