//! The error-log lines about a stage's outcome, in `limit_req`'s words.

use crate::config::Zone;
use crate::context::Charge;
use crate::identify::label_of;
use crate::journal::{fault, may_log};
use crate::nginx::{Level, Request};
use limit_id_engine::claim::Outcome;
use limit_id_engine::rule::Rule;
use std::fmt::{self, Arguments};

#[inline]
pub fn refusal(request: Request<'_>, charge: &Charge<'_>) {
    let (zone, level) = (charge.tag.limit.zone, request.location().settings.log_level());
    if charge.outcome == Outcome::Full {
        let dry_run = if charge.dry_run { " (dry run)" } else { "" };
        fault(request, Some(zone), format_args!("it is full and refuses a new key{dry_run}; give it more memory"));
    } else if may_log(request, level, Some(zone)) {
        write_refusal(request, level, charge);
    }
}

#[cold]
fn write_refusal(request: Request<'_>, level: Level, charge: &Charge<'_>) {
    let name = charge.tag.limit.zone.name;
    if let Rule::Concurrency(_) = charge.rule {
        let dry_run = if charge.dry_run { ", dry run," } else { "" };
        write(request, level, charge, format_args!("limiting connections{dry_run} by zone \"{name}\""));
    } else {
        write(request, level, charge, format_args!("limiting requests{} by zone \"{name}\"", Excess(charge)));
    }
}

pub fn delay(request: Request<'_>, charge: &Charge<'_>) {
    let level = match request.location().settings.log_level() {
        Level::Error => Level::Warn,
        Level::Warn => Level::Notice,
        _ => Level::Info,
    };
    let zone = charge.tag.limit.zone;
    if may_log(request, level, Some(zone)) {
        write(request, level, charge, format_args!("delaying request{}, by zone \"{}\"", Excess(charge), zone.name));
    }
}

#[cold]
pub fn eviction(request: Request<'_>, zone: &Zone) {
    fault(request, Some(zone), format_args!("it is full and forgot a live key; give it more memory"));
}

fn write(request: Request<'_>, level: Level, charge: &Charge<'_>, message: Arguments<'_>) {
    request.log(level, message, label_of(request, charge.tag.limit.zone, charge.id).ok());
}

/// `, dry run, excess: 5.300`
struct Excess<'c, 'r>(&'c Charge<'r>);

impl fmt::Display for Excess<'_, '_> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (dry_run, excess) = (if self.0.dry_run { ", dry run" } else { "" }, self.0.excess());
        write!(formatter, "{dry_run}, excess: {}.{:03}", excess / 1000, excess % 1000)
    }
}
