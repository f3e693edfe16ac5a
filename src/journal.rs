//! Error-log lines, in `limit_req`'s words, and never more than a flood should cost.

use crate::config::Zone;
use crate::context::Charge;
use crate::identify::label_of;
use crate::nginx::{self, Level, Request};
use limit_id_engine::claim::Outcome;
use limit_id_engine::clock::SECOND;
use limit_id_engine::rule::Rule;
use std::cell::Cell;
use std::fmt::{self, Arguments};

const LINES_A_SECOND: u32 = 20;

thread_local! {
    static WITHOUT_ZONE: Throttle = Throttle::default();
}

/// One worker's lines about one zone.
#[derive(Default)]
pub struct Throttle {
    second_ends: Cell<u64>,
    written: Cell<u32>,
    suppressed: Cell<u64>,
    suppressed_level: Cell<Option<Level>>,
}

impl Throttle {
    #[inline]
    fn admits(&self, level: Level, zone: Option<&Zone>) -> bool {
        let now = nginx::clock().steady;
        if now >= self.second_ends.get() {
            self.count_suppressed(zone);
            self.second_ends.set(now + SECOND);
            self.written.set(0);
        }
        if self.written.get() < LINES_A_SECOND {
            self.written.set(self.written.get() + 1);
            return true;
        }
        self.suppressed.set(self.suppressed.get() + 1);
        self.suppressed_level.set(Some(level));
        false
    }

    #[cold]
    fn count_suppressed(&self, zone: Option<&Zone>) {
        if let Some(level) = self.suppressed_level.take() {
            nginx::log(
                level,
                format_args!("limit_id: {}suppressed {} more lines", About(zone), self.suppressed.take()),
            );
        }
    }

    fn tick(&self, zone: Option<&Zone>) {
        if nginx::clock().steady >= self.second_ends.get() {
            self.count_suppressed(zone);
        }
    }
}

struct About<'z>(Option<&'z Zone>);

impl fmt::Display for About<'_> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.map_or(Ok(()), |zone| write!(formatter, "zone \"{}\": ", zone.name))
    }
}

/// Writes the counts of the seconds that have ended.
pub fn tick(zones: &[&Zone]) {
    zones.iter().for_each(|zone| zone.throttle.tick(Some(zone)));
    WITHOUT_ZONE.with(|throttle| throttle.tick(None));
}

/// Writes all counts, as a worker exits.
pub fn flush(zones: &[&Zone]) {
    zones.iter().for_each(|zone| zone.throttle.count_suppressed(Some(zone)));
    WITHOUT_ZONE.with(|throttle| throttle.count_suppressed(None));
}

#[inline]
fn may_log(request: Request<'_>, level: Level, zone: Option<&Zone>) -> bool {
    request.logs(level)
        && match zone {
            Some(zone) => zone.throttle.admits(level, Some(zone)),
            None => WITHOUT_ZONE.with(|throttle| throttle.admits(level, None)),
        }
}

/// Something that the operator must put right.
pub fn fault(request: Request<'_>, zone: Option<&Zone>, message: Arguments<'_>) {
    note(request, Level::Error, zone, message);
}

/// A line that fail2ban's filters pass over.
pub fn note(request: Request<'_>, level: Level, zone: Option<&Zone>, message: Arguments<'_>) {
    if may_log(request, level, zone) {
        request.log(level, format_args!("limit_id: {}{message}", About(zone)), None);
    }
}

#[inline]
pub fn refusal(request: Request<'_>, charge: &Charge<'_>) {
    let (zone, level) = (charge.tag.limit.zone, request.location().log_level());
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
    let level = match request.location().log_level() {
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
