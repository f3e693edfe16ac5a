//! `Idempotency-Key`: a request runs once, and its retries get the recorded response.
//!
//! The [`lookup`] names the record after its [`owner`] and key. It replays what it finds, or takes a
//! [`claim`] on the key, which the [`recording`] of the response then settles.

mod claim;
mod config;
mod errand;
mod lookup;
mod owner;
mod recording;
mod zone;

pub use config::{Use, Zones, link, read_use, read_zone};
pub use lookup::{Route, look_up};
pub use recording::{on_exchange_end, on_response_header, on_response_whole};

use crate::config::Main;
use crate::journal;
use crate::nginx::upstream::Exchange;
use crate::nginx::{self, Conf, ConfError, Level, Request};
use lookup::Progress;
use std::cell::{Cell, OnceCell};
use std::rc::Rc;
use zone::{Outcome, Zone};

const HEADER: &str = "Idempotency-Key";

/// In a request's `Context`.
#[derive(Default)]
pub struct Attempt<'r> {
    visit: Cell<Option<&'r Visit>>,
}

/// A request's dealings with a zone. They last across waits and internal redirects.
struct Visit {
    zone: &'static Zone,
    outcome: Cell<Option<Outcome>>,
    progress: Cell<Progress>,
    exchange: OnceCell<Rc<Exchange>>,
}

impl Visit {
    #[inline]
    fn of(request: Request<'_>) -> Option<&Self> {
        request.context()?.idempotency.visit.get()
    }

    fn conclude(&self, outcome: Outcome) {
        self.outcome.set(Some(outcome));
        self.zone.count(outcome);
    }

    fn note(&self, request: Request<'_>, level: Level, message: &str) {
        journal::note(request, level, None, format_args!("zone \"{}\": {message}", self.zone.name));
    }
}

pub fn define_variables(conf: &Conf<'_>) -> Result<(), ConfError> {
    conf.define_variable("limit_id_idempotency", |request| {
        Ok(Visit::of(request).and_then(|visit| visit.outcome.get()).map(|outcome| outcome.in_variable().as_bytes()))
    })
}

/// Whether [`look_up`] has anything to do. Asked of every request in both stages.
#[inline(always)]
pub fn applies(request: Request<'_>, used: &Use) -> bool {
    Visit::of(request).is_some()
        || used.is_on() && request.is_post_or_patch() && (used.is_required() || request.has_header(HEADER))
}

#[inline]
pub fn exchange(request: Request<'_>) -> Option<&Exchange> {
    Visit::of(request)?.exchange.get().map(Rc::as_ref)
}

pub fn start_worker(main: &'static Main) {
    main.idempotency.memories().for_each(|memory| memory.records.recover(nginx::process()));
}

pub fn tick(main: &'static Main) {
    claim::renew_all();
    errand::try_again();
    main.idempotency.memories().for_each(zone::Memory::sweep);
}

pub fn stop_worker() {
    errand::try_again();
}
