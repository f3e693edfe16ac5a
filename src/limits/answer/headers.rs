//! The headers that tell a caller where it stands: `RateLimit`, `RateLimit-Policy` and the legacy
//! ones.

use crate::nginx::{self, OutOfMemory, Request};
use limit_id_limiter::{
    claim::Wait,
    clock::SECOND,
    rule::{Rule, Unit},
};
use limit_id_policy::answer::{Scope, Text, fields};
use limit_id_policy::claim::{Claim, in_config_order};
use std::cmp::Reverse;

const LEGACY: [&str; 3] = [
    "X-RateLimit-Limit",
    "X-RateLimit-Remaining",
    "X-RateLimit-Reset",
];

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
        let space = claims
            .iter()
            .map(|claim| claim.tag.limit.zone.name.len() + fields::ITEM_SPACE)
            .sum();
        let (policies, states) = request.pool().zeroed(2 * space)?.split_at_mut(space);
        let (mut policies, mut states) = (Text::new(policies), Text::new(states));
        for claim in in_config_order(claims).filter(|claim| is_source(claim) || claim.is_refused())
        {
            fields::put_policy(
                &mut policies,
                &claim.tag.limit.zone.name,
                claim.tag.limit.zone.unit(),
                claim,
            );
            fields::put_state(&mut states, &claim.tag.limit.zone.name, claim);
        }
        Ok(Self {
            policies: policies.take(),
            states: states.take(),
        })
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
    if legacy {
        add_legacy_headers(request, claims)
    } else {
        Ok(())
    }
}

fn add_legacy_headers<'r>(request: Request<'r>, claims: &[Claim<'r>]) -> Result<(), OutOfMemory> {
    let tightness = |claim: &&Claim<'_>| {
        (
            !claim.is_refused(),
            claim.remaining(),
            Reverse(fields::seconds_to_reset(claim)),
        )
    };
    let Some(tightest) = in_config_order(claims)
        .filter(|claim| is_source(claim))
        .min_by_key(tightness)
    else {
        return Ok(());
    };
    let (now, unit) = (nginx::clock().wall, tightest.tag.limit.zone.unit());
    let reset = match (tightest.wait(), tightest.rule) {
        (Wait::Milliseconds(wait), _) if tightest.is_refused() => tightest.date_after(wait, now),
        // Not from now: the application has taken its time since the reading.
        (_, Rule::Quota(_)) => tightest.reading.window_end.max(now),
        _ => now.saturating_add(tightest.resets_in().unwrap_or(0)),
    };
    // Of the upstream's set and ours, the one with less remaining stands.
    let theirs = request
        .response_headers()
        .filter(|(name, _)| name.eq_ignore_ascii_case(LEGACY[1].as_bytes()));
    let least = theirs
        .filter_map(|(_, value)| str::from_utf8(value).ok()?.trim().parse::<f64>().ok())
        .reduce(f64::min);
    if least.is_some_and(|least| least < tightest.remaining() as f64) {
        return Ok(());
    }
    let values = [
        (tightest.at_once(), unit),
        (tightest.remaining(), unit),
        (reset.div_ceil(SECOND), Unit::Requests),
    ];
    LEGACY
        .iter()
        .zip(values)
        .try_for_each(|(name, (count, unit))| {
            request.remove_header(name.as_bytes());
            request.add_header(name.as_bytes(), request.pool().amount(count, unit)?)
        })
}

/// Each of these has one value, and the operator's wins.
#[inline]
pub fn yield_to_add_header(request: Request<'_>) {
    let is_ours = |name: &[u8]| {
        let is_named = |ours: &str| name.eq_ignore_ascii_case(ours.as_bytes());
        let has_prefix = |prefix: &[u8]| {
            name.get(..prefix.len())
                .is_some_and(|start| start.eq_ignore_ascii_case(prefix))
        };
        is_named("Retry-After")
            || is_named("retry-after-ms")
            || is_named("X-Should-Retry")
            || has_prefix(b"X-RateLimit-")
    };
    request
        .headers_to_be_added(is_ours)
        .for_each(|name| request.remove_header(name));
}
