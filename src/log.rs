//! The error log, with never more lines than a flood should cost.

use crate::nginx::{self, Cycle, Feature, Level, ProcessEvent, Request};
use limit_id_limiter::clock::SECOND;
use limit_id_policy::config::Zone;
use std::cell::Cell;
use std::fmt::Arguments;

const LINES_A_SECOND: u32 = 20;

pub struct Log;

#[derive(Default)]
pub struct Throttles {
    /// By the zones' indexes.
    of_zones: Vec<Throttle>,
    without_zone: Throttle,
}

/// One worker's lines about one zone.
#[derive(Default)]
struct Throttle {
    /// What each of them starts with.
    about: String,
    second_ends: Cell<u64>,
    written: Cell<u32>,
    /// Refusals must not crowd out every line of another kind.
    has_noted: Cell<bool>,
    suppressed: Cell<u64>,
    suppressed_level: Cell<Option<Level>>,
}

impl Feature for Log {
    type Main = Throttles;
    type Location = ();
    type Ctx<'r> = ();

    fn on_process(cycle: Cycle<'_>, event: ProcessEvent) {
        let Throttles {
            of_zones,
            without_zone,
        } = cycle.main_conf::<Self>();
        let is_due = |throttle: &&Throttle| match event {
            ProcessEvent::WorkerTick => nginx::clock().steady >= throttle.second_ends.get(),
            _ => event == ProcessEvent::WorkerStop,
        };
        of_zones
            .iter()
            .chain([without_zone])
            .filter(is_due)
            .for_each(Throttle::count_suppressed);
    }
}

impl Throttles {
    /// For each zone in turn.
    pub fn add_zone(&mut self, zone: &Zone) {
        self.of_zones.push(Throttle {
            about: format!("zone \"{}\": ", zone.name),
            ..Throttle::default()
        });
    }
}

impl Throttle {
    #[inline]
    fn of<'r>(request: Request<'r>, zone: Option<&Zone>) -> &'r Self {
        request.cycle().start_ticking();
        let Throttles {
            of_zones,
            without_zone,
        } = request.main_conf::<Log>();
        zone.and_then(|zone| of_zones.get(zone.index))
            .unwrap_or(without_zone)
    }

    #[inline]
    fn admits(&self, level: Level, is_note: bool) -> bool {
        let now = nginx::clock().steady;
        if now >= self.second_ends.get() {
            self.count_suppressed();
            self.second_ends.set(now + SECOND);
            self.written.set(0);
            self.has_noted.set(false);
        }
        if is_note && !self.has_noted.replace(true) || self.written.get() < LINES_A_SECOND {
            self.written.set(self.written.get() + 1);
            return true;
        }
        self.suppressed.set(self.suppressed.get() + 1);
        self.suppressed_level.set(Some(level));
        false
    }

    #[cold]
    fn count_suppressed(&self) {
        if let Some(level) = self.suppressed_level.take() {
            nginx::log(
                level,
                format_args!(
                    "limit_id: {}suppressed {} more lines",
                    self.about,
                    self.suppressed.take()
                ),
            );
        }
    }
}

#[inline]
pub fn admits(request: Request<'_>, level: Level, zone: Option<&Zone>) -> bool {
    request.logs(level) && Throttle::of(request, zone).admits(level, false)
}

/// Something that the operator must put right.
pub fn fault(request: Request<'_>, zone: Option<&Zone>, message: Arguments<'_>) {
    note(request, Level::Error, zone, message);
}

/// A line that fail2ban's filters pass over.
pub fn note(request: Request<'_>, level: Level, zone: Option<&Zone>, message: Arguments<'_>) {
    if request.logs(level) && Throttle::of(request, zone).admits(level, true) {
        request.log(
            level,
            format_args!("limit_id: {}{message}", Throttle::of(request, zone).about),
            None,
        );
    }
}
