//! `Idempotency-Key`: a request runs once, and its retries get the recorded response.
//!
//! The [`lookup`] names the record after its [`owner`] and key. It replays what it finds, or takes
//! a [`lock`] on the key, which the [`recording`] of the response then ends.

mod config;
mod lock;
mod lookup;
mod owner;
mod recording;
mod store_write;
mod zone;

pub use lookup::{Route, look_up};

use crate::nginx::{
    self, Conf, Context, Cycle, Directive, Feature, Interest, Level, Phase, ProcessEvent, Request,
    ResponseEvent,
};
use crate::store::Store;
use crate::{identity, log};
use config::{Location, Main};
use limit_id_policy::{admission::KnownAfter, config::Result, report::Report};
use lookup::Progress;
use std::cell::Cell;
use std::rc::Rc;
use zone::{KeyOutcome, RecordZone};

const HEADER: &str = "Idempotency-Key";

pub struct Idempotency;

impl Main {
    pub fn stored_zones(&self) -> impl Iterator<Item = (&Rc<Store>, &str)> {
        let zones = self.zones.iter();
        zones.filter_map(|zone| Some((zone.store.as_ref()?, &*zone.name)))
    }
}

/// A request's dealings with a zone.
pub struct Ctx {
    zone: Rc<RecordZone>,
    outcome: Cell<Option<KeyOutcome>>,
    progress: Cell<Progress>,
    /// If it began in an error page, the redirects that were left there.
    error_page: Option<u32>,
}

impl Feature for Idempotency {
    type Main = Main;
    type Location = Location;
    type Ctx<'r> = Cell<Option<&'r Ctx>>;

    const DIRECTIVES: &'static [Directive<Self>] = &[
        Directive(
            c"limit_id_idempotency_zone",
            Context::Http,
            config::read_zone,
        ),
        Directive(c"limit_id_idempotency", Context::Anywhere, config::read_use),
    ];

    fn preconfigure(conf: &mut Conf<'_>) -> Result<()> {
        conf.define_variable("limit_id_idempotency", |request| {
            if lookup::is_ahead(request) {
                identity::note_empty(request, KnownAfter::Response);
            }
            Ok(Ctx::of(request)
                .and_then(|ctx| ctx.outcome.get())
                .map(|outcome| outcome.in_variable().as_bytes()))
        })
    }

    fn link(conf: &mut Conf<'_>, main: &mut Main) -> Result<()> {
        main.link(conf)
    }

    fn merge(
        conf: &mut Conf<'_>,
        main: &mut Main,
        outer: &Location,
        inner: &mut Location,
    ) -> Result<()> {
        inner.merge(conf, main, outer);
        if inner.watches_denial {
            conf.add_handler(Phase::Preaccess, |request| {
                if request.loc_conf::<Self>().watches_denial && request.is_post_or_patch() {
                    request.observe::<Self>(Interest::Outcome)?;
                }
                Ok(())
            });
        }
        Ok(())
    }

    fn on_process(cycle: Cycle<'_>, event: ProcessEvent) {
        let zones = &cycle.main_conf::<Self>().zones;
        let memories = zones.iter().filter_map(|zone| zone.memory.get(cycle));
        match event {
            ProcessEvent::WorkerStart => {
                memories.for_each(|memory| memory.records.recover(nginx::process()))
            }
            ProcessEvent::WorkerTick => {
                lock::renew_all();
                store_write::try_again();
                zones.iter().for_each(store_write::move_to_store);
                memories.for_each(zone::RecordMemory::sweep);
            }
            ProcessEvent::WorkerStop => store_write::hand_over(),
            _ => {}
        }
    }

    fn on_response(request: Request<'_>, event: ResponseEvent<'_>) {
        recording::on_response(request, event);
    }

    fn report(cycle: Cycle<'_>, report: &mut Report) {
        report.idempotency = cycle
            .main_conf::<Self>()
            .zones
            .iter()
            .filter_map(|zone| zone.report(cycle))
            .collect();
    }
}

/// In the block that is being merged.
pub fn is_on(conf: &Conf<'_>) -> bool {
    conf.loc_conf::<Idempotency>().zone.is_some()
}

/// Whether the request may be a replay. An internal redirect takes its key into any location.
#[inline(always)]
pub fn applies(request: Request<'_>) -> bool {
    let location = request.loc_conf::<Idempotency>();
    Ctx::of(request).is_some()
        || location.zone.is_some()
            && request.is_post_or_patch()
            && (location.is_required || request.has_header(HEADER))
}

impl Ctx {
    #[inline]
    fn of(request: Request<'_>) -> Option<&Self> {
        request.ctx::<Idempotency>()?.get()
    }

    fn conclude(&self, outcome: KeyOutcome) {
        self.outcome.set(Some(outcome));
        self.zone.count(outcome);
    }

    fn note(&self, request: Request<'_>, level: Level, message: &str) {
        log::note(
            request,
            level,
            None,
            format_args!("zone \"{}\": {message}", self.zone.name),
        );
    }
}
