//! The variables that tell what the limits did.

use super::answer;
use crate::identity::note_empty;
use crate::nginx::{Conf, Request};
use limit_id_limiter::rule::Unit;
use limit_id_policy::{
    admission::{KnownAfter, Reason, Summary},
    answer::problem::REJECTIONS,
    answer::{Scope, fields},
    claim::Claim,
    config::{Error, Zone},
};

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

fn summary(request: Request<'_>) -> Option<Summary<'_>> {
    let summary = request.admission().and_then(|it| it.summary());
    if summary.is_none() {
        note_empty(request, KnownAfter::FirstStage);
    }
    summary
}

/// The word, if a key's `rejections=` has refused the request. That has no zone.
fn if_by_rejections(request: Request<'_>, word: &'static str) -> Option<&'static str> {
    let reason = request.admission()?.refusal()?.reason;
    matches!(reason, Reason::Rejections(_)).then_some(word)
}

pub fn define(conf: &Conf<'_>) -> Result<(), Error> {
    define_text(conf, "limit_id_status", |it| {
        Some(summary(it)?.status.name())
    })?;
    define_text(conf, "limit_id_name", |it| {
        if_by_rejections(it, REJECTIONS).or_else(|| Some(&summary(it)?.zone?.name))
    })?;
    define_text(conf, "limit_id_type", |it| {
        if_by_rejections(it, "rate").or_else(|| type_name(it))
    })?;
    define_text(conf, "limit_id_scope", |it| {
        if_by_rejections(it, "source").or_else(|| Some(summary(it)?.zone?.scope.name()))
    })?;
    conf.define_variable("limit_id_wait", |request| {
        let waited = request.admission().map_or(0, |it| it.waited());
        let seconds = format!("{}.{:03}", waited / 1000, waited % 1000);
        Ok(Some(request.pool().copy(seconds.as_bytes())?))
    })?;
    conf.define_variable("limit_id_warning", |request| {
        let warning = request.admission().map(|it| it.warning(request));
        Ok(warning.filter(|it| !it.is_empty()))
    })?;
    conf.define_variable("limit_id_retry_after", |request| {
        let seconds = summary(request).and_then(|it| it.retry_after);
        seconds.map(|it| request.pool().number(it)).transpose()
    })
}

fn define_text(
    conf: &Conf<'_>,
    name: &str,
    text: fn(Request<'_>) -> Option<&str>,
) -> Result<(), Error> {
    conf.define_variable(name, move |request| Ok(text(request).map(str::as_bytes)))
}

fn type_name(request: Request<'_>) -> Option<&str> {
    let zone = summary(request)?.zone?;
    let admission = request.admission()?;
    let claims = admission.claims();
    let (refusal, claims) = match admission.earlier_refusal() {
        Some(earlier) if !admission.is_refused() => (Some(earlier.refusal), earlier.claims),
        _ => (admission.refusal(), claims.as_deref().unwrap_or_default()),
    };
    if let Some((_, name)) = refusal.and_then(|it| answer::culprit(&it, claims)) {
        return Some(name);
    }
    let is_named = |it: &&Claim<'_>| it.tag.limit.zone.index == zone.index && it.is_refused();
    Some(
        claims
            .iter()
            .find(is_named)
            .map_or(zone.allowance.kind().name(), Claim::type_name),
    )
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
                    && claim.has_reading()
                    && !claim.tag.steered.is_some_and(|steered| steered.is_off)
                    && (zone.scope != Scope::Destination || claim.is_refused())
            };
            note_empty(request, KnownAfter::Zone(index));
            let Some(admission) = request.admission() else {
                return Ok(None);
            };
            let Some(claims) = admission.claims() else {
                return Ok(None);
            };
            let earlier = admission.earlier_refusal().map_or(&[][..], |it| it.claims);
            let tightest = |claims: &[Claim<'_>]| {
                let shown = claims.iter().filter(is_shown);
                shown
                    .min_by_key(|claim| (!claim.is_refused(), claim.remaining()))
                    .map(figure)
            };
            tightest(&claims)
                .or_else(|| tightest(earlier))
                .map(|(count, unit)| request.pool().amount(count, unit))
                .transpose()
        })?;
    }
    Ok(())
}
