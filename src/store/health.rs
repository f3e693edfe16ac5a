//! What a node's workers know of a store: whether it answers, how its calls ended, and pardons.

use crate::nginx::{self, Conf, Cycle, Level, Shared, with_cycle};
use limit_id_limiter::{clock::SECOND, lock::Word, stats::Counters};
use limit_id_policy::{
    config::{Host, Result},
    report::StoreReport,
};
use limit_id_store::{CallError, Event};
use std::cell::Cell;
use std::sync::atomic::Ordering::Relaxed;

const LAYOUT_VERSION: u32 = 1;
/// How a call can end. `skipped` and `queue_full` were never sent.
const RESULTS: [&str; 5] = ["answered", "failed", "timed_out", "skipped", "queue_full"];

struct Tallies<'m> {
    calls: Counters<'m>,
    /// Counts the keys that were forgiven through this node.
    pardons: &'m Word,
}

pub struct Health {
    words: Shared<[Word]>,
    is_up: Cell<bool>,
    pardons_seen: Cell<u64>,
    quiet_until: Cell<u64>,
}

impl Health {
    pub fn share(conf: &Conf<'_>, name: &str) -> Result<Self> {
        let name = format!("limit_id:{name}:store:v{LAYOUT_VERSION}");
        let words = conf.share_words(&name, conf.min_zone_size())?;
        Ok(Self {
            words,
            is_up: Cell::new(false),
            pardons_seen: Cell::new(0),
            quiet_until: Cell::new(0),
        })
    }

    fn memory<'c>(&'c self, cycle: Cycle<'c>) -> Option<Tallies<'c>> {
        let (calls, rest) = Counters::split_from(self.words.get(cycle)?)?;
        Some(Tallies {
            calls,
            pardons: rest.first()?,
        })
    }

    pub fn note(&self, name: &str, event: Event<'_>) {
        match event {
            Event::Up => {
                self.is_up.set(true);
                nginx::log(
                    Level::Notice,
                    format_args!("limit_id: store \"{name}\" is up"),
                );
            }
            Event::Down(why) => {
                self.is_up.set(false);
                nginx::log(
                    Level::Error,
                    format_args!("limit_id: store \"{name}\" is down: {why}"),
                );
            }
            Event::Lost => self.log_once_a_second(format_args!(
                "limit_id: store \"{name}\": too many changes wait for it, so some are lost"
            )),
            Event::Answered => self.count("answered"),
            Event::Failed(CallError::Down) => self.count("skipped"),
            Event::Failed(why @ CallError::Error(_)) => self.note_failure(name, "failed", why),
            Event::Failed(why @ CallError::TimedOut) => self.note_failure(name, "timed_out", why),
            Event::Failed(why @ CallError::Busy) => self.note_failure(name, "queue_full", why),
        }
    }

    fn note_failure(&self, name: &str, result: &str, why: &CallError) {
        self.count(result);
        self.log_once_a_second(format_args!(
            "limit_id: store \"{name}\": a call failed: {why}"
        ));
    }

    fn log_once_a_second(&self, line: std::fmt::Arguments<'_>) {
        let now = nginx::clock().steady;
        if now >= self.quiet_until.get() {
            self.quiet_until.set(now + SECOND);
            nginx::log(Level::Error, line);
        }
    }

    fn count(&self, result: &str) {
        if let Some(index) = RESULTS.iter().position(|&known| known == result) {
            with_cycle(|cycle| {
                self.memory(cycle)
                    .map(|memory| memory.calls.add(index, 1, nginx::process().id))
            });
        }
    }

    pub fn announce_pardon(&self) {
        with_cycle(|cycle| {
            self.memory(cycle)
                .map(|memory| memory.pardons.fetch_add(1, Relaxed))
        });
    }

    pub fn has_new_pardon(&self, cycle: Cycle<'_>) -> bool {
        let pardons = self
            .memory(cycle)
            .map_or(0, |memory| memory.pardons.load(Relaxed));
        self.pardons_seen.replace(pardons) != pardons
    }

    pub fn report(&self, cycle: Cycle<'_>, name: &str, on_error: &'static str) -> StoreReport {
        let total = |index| {
            self.memory(cycle)
                .map_or(0, |memory| memory.calls.total(index))
        };
        let calls = RESULTS.into_iter().zip((0..).map(total)).collect();
        StoreReport {
            name: name.to_owned(),
            is_up: self.is_up.get(),
            on_error,
            calls,
        }
    }
}
