//! The error log, with never more lines than a flood should cost.

use crate::config::Zone;
use crate::nginx::{self, Level, Request};
use limit_id_engine::clock::SECOND;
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
pub fn may_log(request: Request<'_>, level: Level, zone: Option<&Zone>) -> bool {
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
