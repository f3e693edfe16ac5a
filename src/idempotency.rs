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

use crate::limits::{self, Limits};
use crate::log;
use crate::nginx::{
    self, Conf, Context, Cycle, Directive, Feature, Flow, Level, Phase, ProcessEvent, Request,
    ResponseEvent,
};
use config::{Location, Main};
use limit_id_policy::config::{Error, Stage};
use limit_id_policy::report::Report;
use lookup::{Progress, Route};
use std::cell::Cell;
use std::rc::Rc;
use zone::{Outcome, Zone};

const HEADER: &str = "Idempotency-Key";

pub struct Idempotency;

/// A request's dealings with a zone.
pub struct Ctx {
    zone: Rc<Zone>,
    outcome: Cell<Option<Outcome>>,
    progress: Cell<Progress>,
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

    fn preconfigure(conf: &mut Conf<'_>) -> Result<(), Error> {
        conf.define_variable("limit_id_idempotency", |request| {
            Ok(Ctx::of(request)
                .and_then(|ctx| ctx.outcome.get())
                .map(|outcome| outcome.in_variable().as_bytes()))
        })
    }

    fn link(conf: &mut Conf<'_>, main: &mut Main) -> Result<(), Error> {
        main.link(conf)
    }

    fn merge(
        conf: &mut Conf<'_>,
        main: &mut Main,
        outer: &Location,
        inner: &mut Location,
    ) -> Result<(), Error> {
        inner.merge(conf, main, outer);
        let limits = &conf.loc_conf::<Limits>().block;
        // An internal redirect may bring a request with an Idempotency-Key into any location.
        let early = limits
            .limits(Stage::Early)
            .chain(limits.limits(Stage::Slots))
            .count();
        if !main.zones.is_empty() && early > limits.limits(Stage::EarlyForReplay).count() {
            conf.add_handler(Phase::Preaccess, preaccess);
        }
        if inner.zone.is_some() {
            conf.add_handler(Phase::Precontent, precontent);
        }
        Ok(())
    }

    fn on_process(cycle: Cycle<'_>, event: ProcessEvent) {
        let memories = cycle
            .main_conf::<Self>()
            .zones
            .iter()
            .filter_map(|zone| zone.memory.get(cycle));
        match event {
            ProcessEvent::WorkerStart => {
                memories.for_each(|memory| memory.records.recover(nginx::process()))
            }
            ProcessEvent::WorkerTick => {
                lock::renew_all();
                store_write::try_again();
                cycle
                    .main_conf::<Self>()
                    .zones
                    .iter()
                    .for_each(store_write::move_to_store);
                memories.for_each(zone::Memory::sweep);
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

#[inline]
fn applies(request: Request<'_>) -> bool {
    let location = request.loc_conf::<Idempotency>();
    Ctx::of(request).is_some()
        || location.zone.is_some()
            && request.is_post_or_patch()
            && (location.is_required || request.has_header(HEADER))
}

fn preaccess(request: Request<'_>) -> Flow {
    Ok(limits::defer(request, applies(request))?)
}

#[inline]
fn precontent(request: Request<'_>) -> Flow {
    if applies(request) {
        look_up_between_limits(request)
    } else {
        Ok(limits::defer(request, false)?)
    }
}

/// A replay is held to rates, and spends nothing else.
#[cold]
fn look_up_between_limits(request: Request<'_>) -> Flow {
    limits::defer(request, true)?;
    limits::check(request, Stage::ForReplay)?;
    match lookup::look_up(request)? {
        Route::ToUpstream => limits::check(request, Stage::Unqueued)
            .and_then(|()| limits::check(request, Stage::Queued)),
        Route::ToReplay => Ok(()),
    }
}

impl Ctx {
    #[inline]
    fn of(request: Request<'_>) -> Option<&Self> {
        request.ctx::<Idempotency>()?.get()
    }

    fn conclude(&self, outcome: Outcome) {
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
