//! The error-log lines about a stage's outcome, in `limit_req`'s words.

use super::Limits;
use crate::log::{self, fault};
use crate::nginx::{Level, Request};
use limit_id_limiter::claim::Outcome;
use limit_id_limiter::rule::Rule;
use limit_id_policy::claim::key_id;
use limit_id_policy::{claim::Claim, config::Zone, identify::label_of};
use std::fmt::{self, Arguments};

#[inline]
pub fn refusal(request: Request<'_>, claim: &Claim<'_>) {
    let (zone, level) = (
        &*claim.tag.limit.zone,
        request.loc_conf::<Limits>().block.settings.log_level(),
    );
    if claim.outcome == Outcome::Full {
        let dry_run = if claim.dry_run { " (dry run)" } else { "" };
        fault(
            request,
            Some(zone),
            format_args!("it is full and refuses a new key{dry_run}; give it more memory"),
        );
    } else if log::admits(request, level, Some(zone)) {
        write_refusal(request, level, claim);
    }
}

#[cold]
fn write_refusal(request: Request<'_>, level: Level, claim: &Claim<'_>) {
    let name = &claim.tag.limit.zone.name;
    if let Rule::Concurrency(_) = claim.rule {
        let dry_run = if claim.dry_run { ", dry run," } else { "" };
        write(
            request,
            level,
            claim,
            format_args!("limiting connections{dry_run} by zone \"{name}\""),
        );
    } else {
        write(
            request,
            level,
            claim,
            format_args!("limiting requests{} by zone \"{name}\"", Excess(claim)),
        );
    }
}

/// Never suppressed, so that fail2ban sees each one.
pub fn ban(request: Request<'_>, claim: &Claim<'_>, milliseconds: u64) {
    let (level, name) = (
        request.loc_conf::<Limits>().block.settings.log_level(),
        &claim.tag.limit.zone.name,
    );
    let (dry_run, seconds) = (
        if claim.dry_run { ", dry run," } else { "" },
        milliseconds.div_ceil(1000),
    );
    write(
        request,
        level,
        claim,
        format_args!("banning for {seconds}s{dry_run} by zone \"{name}\""),
    );
}

/// Never suppressed, because it comes only once.
pub fn warning(request: Request<'_>, claim: &Claim<'_>, share: u64) {
    let level = request.loc_conf::<Limits>().block.settings.log_level();
    let dry_run = if claim.dry_run { ", dry run," } else { "" };
    let name = &claim.tag.limit.zone.name;
    let message = format_args!("a key has spent {share}% of its quota{dry_run} in zone \"{name}\"");
    write(request, level, claim, message);
}

pub fn blocked<'r>(request: Request<'r>, zone: &Zone, id: u64) {
    let level = request.loc_conf::<Limits>().block.settings.log_level();
    if log::admits(request, level, Some(zone)) {
        request.log(
            level,
            format_args!("refusing a blocked key by zone \"{}\"", zone.name),
            label_of(request, zone, id).ok(),
        );
    }
}

pub fn delay(request: Request<'_>, claim: &Claim<'_>) {
    let level = match request.loc_conf::<Limits>().block.settings.log_level() {
        Level::Error => Level::Warn,
        Level::Warn => Level::Notice,
        _ => Level::Info,
    };
    let zone = &claim.tag.limit.zone;
    match (
        log::admits(request, level, Some(zone)),
        claim.tag.has_waited,
    ) {
        (false, _) => {}
        (true, false) => write(
            request,
            level,
            claim,
            format_args!(
                "delaying request{}, by zone \"{}\"",
                Excess(claim),
                zone.name
            ),
        ),
        (true, true) => {
            let dry_run = if claim.dry_run { ", dry run" } else { "" };
            write(
                request,
                level,
                claim,
                format_args!(
                    "delaying request{dry_run}, in the queue of zone \"{}\"",
                    zone.name
                ),
            );
        }
    }
}

#[cold]
pub fn eviction(request: Request<'_>, zone: &Zone) {
    fault(
        request,
        Some(zone),
        format_args!("it is full and forgot a live key; give it more memory"),
    );
}

fn write(request: Request<'_>, level: Level, claim: &Claim<'_>, message: Arguments<'_>) {
    request.log(
        level,
        message,
        label_of(request, &claim.tag.limit.zone, key_id(claim)).ok(),
    );
}

/// `, dry run, excess: 5.300`
struct Excess<'c, 'r>(&'c Claim<'r>);

impl fmt::Display for Excess<'_, '_> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (dry_run, excess) = (
            if self.0.dry_run { ", dry run" } else { "" },
            self.0.excess(),
        );
        let excess = excess / self.0.tag.limit.zone.unit().scale();
        write!(
            formatter,
            "{dry_run}, excess: {}.{:03}",
            excess / 1000,
            excess % 1000
        )
    }
}
