//! The headers that tell a caller where it stands: `RateLimit`, `RateLimit-Policy` and the legacy ones.

use crate::nginx::{self, OutOfMemory, Request};
use limit_id_engine::answer::{Scope, Text, fields};
use limit_id_engine::claim::Wait;
use limit_id_engine::clock::SECOND;
use limit_id_engine::rule::Rule;
use limit_id_policy::claim::{Claim, in_config_order};
use std::cmp::Reverse;

fn is_source(claim: &Claim<'_>) -> bool {
    claim.tag.limit.zone.scope == Scope::Source
}

/// The values of `RateLimit-Policy` and `RateLimit`.
#[derive(Clone, Copy, Default)]
pub struct Fields<'r> {
    pub policies: &'r [u8],
    pub states: &'r [u8],
}

impl<'r> Fields<'r> {
    pub fn of(request: Request<'r>, claims: &[Claim<'r>]) -> Result<Self, OutOfMemory> {
        let space = claims.iter().map(|claim| claim.tag.limit.zone.name.len() + fields::ITEM_SPACE).sum();
        let (policies, states) = request.pool().zeroed(2 * space)?.split_at_mut(space);
        let (mut policies, mut states) = (Text::new(policies), Text::new(states));
        for claim in in_config_order(claims).filter(|claim| is_source(claim) || claim.is_refused()) {
            fields::put_policy(&mut policies, &claim.tag.limit.zone.name, claim);
            fields::put_state(&mut states, &claim.tag.limit.zone.name, claim);
        }
        Ok(Self { policies: policies.take(), states: states.take() })
    }
}

#[inline]
pub fn add<'r>(
    request: Request<'r>,
    claims: &[Claim<'r>],
    known: Option<Fields<'r>>,
    legacy: bool,
) -> Result<(), OutOfMemory> {
    let Fields { policies, states } = known.map_or_else(|| Fields::of(request, claims), Ok)?;
    if !policies.is_empty() {
        request.add_header(b"RateLimit-Policy", policies)?;
        request.add_header(b"RateLimit", states)?;
    }
    if legacy { add_legacy_headers(request, claims) } else { Ok(()) }
}

fn add_legacy_headers<'r>(request: Request<'r>, claims: &[Claim<'r>]) -> Result<(), OutOfMemory> {
    let tightness =
        |claim: &&Claim<'_>| (!claim.is_refused(), claim.remaining(), Reverse(fields::seconds_to_reset(claim)));
    let Some(tightest) = in_config_order(claims).filter(|claim| is_source(claim)).min_by_key(tightness) else {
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
