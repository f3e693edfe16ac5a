//! The variables that tell what the limits did.

use super::Limits;
use super::ctx::Ctx;
use crate::nginx::Conf;
use limit_id_limiter::rule::Unit;
use limit_id_limiter::stats::Status;
use limit_id_policy::answer::{Scope, fields};
use limit_id_policy::claim::Claim;
use limit_id_policy::config::{Error, Zone};

/// With its unit.
type Figure = fn(&Claim<'_>) -> (u64, Unit);

const FIGURES: [(&str, Figure); 3] = [
    ("limit_id_limit_", |claim| {
        (claim.at_once(), claim.tag.limit.zone.unit())
    }),
    ("limit_id_remaining_", |claim| {
        (claim.remaining(), claim.tag.limit.zone.unit())
    }),
    ("limit_id_reset_", |claim| {
        (fields::seconds_to_reset(claim).unwrap_or(0), Unit::Requests)
    }),
];

pub fn define(conf: &Conf<'_>) -> Result<(), Error> {
    conf.define_variable("limit_id_status", |request| {
        let passed_fast = (!request.brief::<Limits>().is_empty()).then_some(Status::Passed);
        let status = passed_fast.or_else(|| request.ctx::<Limits>()?.status.get());
        Ok(status.map(|status| status.name().as_bytes()))
    })?;
    conf.define_variable("limit_id_wait", |request| {
        let waited = request.ctx::<Limits>().map_or(0, |ctx| ctx.waited.get());
        Ok(Some(request.pool().copy(
            format!("{}.{:03}", waited / 1000, waited % 1000).as_bytes(),
        )?))
    })?;
    define_about_zone(conf, "limit_id_name", |zone| &zone.name)?;
    conf.define_variable("limit_id_type", |request| {
        let Some((ctx, zone)) = request
            .ctx::<Limits>()
            .and_then(|ctx| Some((ctx, ctx.named.get()?)))
        else {
            return Ok(None);
        };
        let is_named =
            |claim: &&Claim<'_>| claim.tag.limit.zone.index == zone.index && claim.is_refused();
        let of_refusal = ctx.with_claims(|claims| {
            let of_answer = ctx
                .answer
                .get()
                .and_then(|answer| answer.culprit(claims))
                .map(|(_, name)| name);
            of_answer.or_else(|| claims.iter().find(is_named).map(Claim::type_name))
        });
        Ok(Some(
            of_refusal
                .unwrap_or(zone.allowance.kind().name())
                .as_bytes(),
        ))
    })?;
    define_about_zone(conf, "limit_id_scope", |zone| zone.scope.name())?;
    conf.define_variable("limit_id_retry_after", |request| {
        let seconds = request
            .ctx::<Limits>()
            .and_then(|ctx| ctx.retry_after.get());
        seconds
            .map(|seconds| request.pool().number(seconds))
            .transpose()
    })
}

fn define_about_zone(
    conf: &Conf<'_>,
    name: &str,
    describe: fn(&Zone) -> &str,
) -> Result<(), Error> {
    conf.define_variable(name, move |request| {
        Ok(request
            .ctx::<Limits>()
            .and_then(|ctx| ctx.named.get())
            .map(|zone| describe(zone).as_bytes()))
    })
}

/// Defines those of `$limit_id_remaining_NAME` and its kin that the configuration uses, and has not
/// defined itself.
pub fn define_for_zones(conf: &Conf<'_>, zones: &[&super::Zone]) -> Result<(), Error> {
    for name in conf.used_variables() {
        let Some((wanted, figure)) = FIGURES
            .iter()
            .find_map(|&(start, it)| Some((name.strip_prefix(start)?, it)))
        else {
            continue;
        };
        let spelled = |zone: &Zone| {
            zone.name
                .replace(|it: char| !it.is_ascii_alphanumeric(), "_")
                .to_ascii_lowercase()
        };
        let index = match zones
            .iter()
            .map(|zone| &zone.config)
            .filter(|zone| spelled(zone) == wanted)
            .collect::<Vec<_>>()[..]
        {
            _ if conf.is_defined(&name) => continue,
            [zone] => zone.index,
            [] => return Err(format!("\"${name}\" names no \"limit_id_zone\"").into()),
            [first, second, ..] => {
                return Err(format!(
                    "\"${name}\" could be of the zone \"{}\" or \"{}\"",
                    first.name, second.name
                )
                .into());
            }
        };
        conf.define_variable(&name, move |request| {
            let is_shown = |claim: &&Claim<'_>| {
                let zone = &claim.tag.limit.zone;
                zone.index == index
                    && claim.reading.now != 0
                    && !claim.tag.steered.is_some_and(|steered| steered.is_off)
                    && (zone.scope != Scope::Destination || claim.is_refused())
            };
            let of_tightest = |claims: &mut [Claim<'_>]| {
                claims
                    .iter()
                    .filter(is_shown)
                    .min_by_key(|claim| (!claim.is_refused(), claim.remaining()))
                    .map(figure)
            };
            Ctx::of(request)?
                .with_claims(of_tightest)
                .map(|(count, unit)| request.pool().amount(count, unit))
                .transpose()
        })?;
    }
    Ok(())
}
