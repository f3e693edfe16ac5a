//! The headers that tell a caller where it stands: `RateLimit`, `RateLimit-Policy` and the legacy ones.

use crate::context::Charge;
use crate::nginx::{self, OutOfMemory, Request};
use limit_id_engine::answer::{Scope, Text, fields};
use limit_id_engine::claim::Wait;
use limit_id_engine::clock::SECOND;
use limit_id_engine::rule::Rule;
use std::cmp::Reverse;

/// One charge for each enforced limit, in the order of their lines: of several values of one key,
/// the one that is worst off. A stored limit that was never asked is left out.
#[inline]
pub fn in_config_order<'c, 'r>(charges: &'c [Charge<'r>]) -> impl Iterator<Item = &'c Charge<'r>> + Clone {
    let mut next_position = 0;
    std::iter::from_fn(move || {
        let position = |charge: &Charge<'_>| charge.tag.limit.position;
        let standing = |charge: &Charge<'_>| (charge.is_refused().then(|| charge.wait()), Reverse(charge.remaining()));
        let left = charges
            .iter()
            .filter(|charge| position(charge) >= next_position && !charge.dry_run && charge.reading.now != 0);
        let next = left.reduce(|best, charge| {
            let goes_first = position(charge) < position(best)
                || position(charge) == position(best) && standing(charge) > standing(best);
            if goes_first { charge } else { best }
        })?;
        next_position = position(next) + 1;
        Some(next)
    })
}

fn is_source(charge: &Charge<'_>) -> bool {
    charge.tag.limit.zone.scope == Scope::Source
}

pub fn add_headers<'r>(request: Request<'r>, charges: &[Charge<'r>], legacy: bool) -> Result<(), OutOfMemory> {
    let space = charges.iter().map(|charge| charge.tag.limit.zone.name.len() + fields::ITEM_SPACE).sum();
    let (policies, states) = request.pool().zeroed(2 * space)?.split_at_mut(space);
    let (mut policies, mut states) = (Text::new(policies), Text::new(states));
    for charge in in_config_order(charges).filter(|charge| is_source(charge) || charge.is_refused()) {
        fields::put_policy(&mut policies, charge.tag.limit.zone.name, charge);
        fields::put_state(&mut states, charge.tag.limit.zone.name, charge);
    }
    if !policies.is_empty() {
        request.add_header(b"RateLimit-Policy", policies.take())?;
        request.add_header(b"RateLimit", states.take())?;
    }
    if legacy { add_legacy_headers(request, charges) } else { Ok(()) }
}

#[inline(never)]
fn add_legacy_headers<'r>(request: Request<'r>, charges: &[Charge<'r>]) -> Result<(), OutOfMemory> {
    let tightness =
        |charge: &&Charge<'_>| (!charge.is_refused(), charge.remaining(), Reverse(fields::seconds_to_reset(charge)));
    let Some(tightest) = in_config_order(charges).filter(|charge| is_source(charge)).min_by_key(tightness) else {
        return Ok(());
    };
    let now = nginx::clock().wall;
    let reset = match (tightest.wait(), tightest.rule) {
        (Wait::Milliseconds(wait), _) if tightest.is_refused() => now.saturating_add(wait),
        // Not from now: the application has taken its time since the reading.
        (_, Rule::Quota(_)) => tightest.reading.window_end.max(now),
        _ => now.saturating_add(tightest.resets_in().unwrap_or(0)),
    };
    let pool = request.pool();
    request.add_header(b"X-RateLimit-Limit", pool.number(tightest.rule.capacity() / tightest.rule.unit())?)?;
    request.add_header(b"X-RateLimit-Remaining", pool.number(tightest.remaining())?)?;
    request.add_header(b"X-RateLimit-Reset", pool.number(reset.div_ceil(SECOND))?)
}
