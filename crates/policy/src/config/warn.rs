//! A zone's `warn=`.

use super::Result;
use super::params::Param;
use limit_id_limiter::{rule::Kind, units::whole_number};

/// Percentages of a quota, in rising order. Empty without `warn=`.
pub(super) fn read_shares(param: Option<Param<'_>>, kind: Kind) -> Result<Vec<u64>> {
    let Some(param) = param else {
        return Ok(Vec::new());
    };
    if kind != Kind::Quota {
        return Err(param.invalid("only quota zones have it"));
    }
    let share =
        |text: &str| whole_number(text.strip_suffix('%')?).filter(|it| (1..=100).contains(it));
    let shares: Option<Vec<_>> = param.value.split(',').map(share).collect();
    let mut shares = shares.ok_or_else(|| {
        param.invalid("expected shares from 1% to 100%, such as warn=80% or warn=50%,80%,100%")
    })?;
    shares.sort_unstable();
    shares.dedup();
    Ok(shares)
}
