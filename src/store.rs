//! `limit_id_store`: a worker's link to Redis, and the ways to use it.

mod config;
mod doubts;
mod health;
mod memory;
mod moves;
mod zone;

pub use limit_id_policy::admission::OnError;
pub use zone::{StoredZone, add_zone};

use crate::nginx::wake::{Bell, without_signals};
use crate::nginx::{
    self, Conf, Context, Cycle, Directive, Feature, Level, ProcessEvent, with_cycle,
};
use health::Health;
use limit_id_policy::{
    config::{Place, Result},
    report::Report,
};
use limit_id_store::{Call, CallError, Endpoint, Link, StoredLimits, TICK, Value};
use memory::{Memory, ThisNode};
use once_cell::unsync::OnceCell;
use std::rc::Rc;
use std::time::Duration;

/// How long an exiting worker waits for calls under way, and then for its leases and slots to
/// return.
const EXIT_PATIENCE: Duration = Duration::from_millis(250);

pub struct Stores;

#[derive(Default)]
pub struct Main {
    stores: Vec<Rc<Store>>,
    zones: Vec<Rc<StoredZone>>,
    moves: Vec<moves::Move>,
    /// Only in a worker.
    limits: OnceCell<Rc<StoredLimits>>,
}

/// One `limit_id_store`.
pub struct Store {
    pub name: String,
    /// `None` unless the line says so.
    pub on_error: Option<OnError>,
    /// In milliseconds.
    pub timeout: u64,
    index: usize,
    place: Place,
    endpoint: Endpoint,
    health: Health,
    memory: Memory,
}

impl Feature for Stores {
    type Main = Main;
    type Location = ();
    type Ctx<'r> = ();

    const DIRECTIVES: &'static [Directive<Self>] =
        &[Directive(c"limit_id_store", Context::Http, config::read)];

    fn link(conf: &mut Conf<'_>, main: &mut Main) -> Result<()> {
        config::require_secret(conf, main)
    }

    fn on_process(cycle: Cycle<'_>, event: ProcessEvent) {
        let main = cycle.main_conf::<Self>();
        match event {
            ProcessEvent::WorkerStart if !main.stores.is_empty() => {
                for store in &main.stores {
                    store.memory.even_out_stamps(cycle);
                }
                if let Err(error) = main.limits.get_or_try_init(|| connect(main)) {
                    nginx::log(
                        Level::Alert,
                        format_args!("limit_id: this worker cannot use any store: {error}"),
                    );
                }
                nginx::every(TICK, |cycle| {
                    if let Ok(limits) = limits() {
                        tick(cycle, &limits);
                    }
                });
            }
            ProcessEvent::WorkerStop => {
                if let Ok(limits) = limits() {
                    limits.stop(EXIT_PATIENCE);
                }
            }
            ProcessEvent::MasterStart => {
                for zone in &main.moves {
                    zone.make(cycle);
                }
                for zone in &main.zones {
                    zone.mark_tables_as_stored(cycle);
                }
            }
            _ => {}
        }
    }

    fn report(cycle: Cycle<'_>, report: &mut Report) {
        let stores = &cycle.main_conf::<Self>().stores;
        let report_of = |store: &Rc<Store>| {
            store.health.report(
                cycle,
                &store.name,
                ["local", "allow", "deny"][store.on_error.map_or(0, |it| it as usize)],
            )
        };
        report.stores = stores.iter().map(report_of).collect();
    }
}

/// This worker's limits in all stores.
pub fn limits() -> Result<Rc<StoredLimits>, CallError> {
    with_cycle(|cycle| cycle.main_conf::<Stores>().limits.get().cloned())
        .flatten()
        .ok_or(CallError::Down)
}

fn tick(cycle: Cycle<'_>, limits: &Rc<StoredLimits>) {
    for zone in &cycle.main_conf::<Stores>().zones {
        zone.report_losses(cycle, limits);
        zone.carry_some(cycle, limits);
        zone.clear_some_doubts(cycle, limits);
    }
    limits.tick();
}

fn connect(main: &Main) -> std::io::Result<Rc<StoredLimits>> {
    let stores = main.stores.clone();
    let endpoints = stores.iter().map(|store| store.endpoint.clone()).collect();
    let bell = Bell::install(|_| {
        if let Ok(limits) = limits() {
            limits.link().deliver();
        }
    })?;
    let link = without_signals(|| {
        Link::start(
            endpoints,
            move || bell.ring(),
            move |index, event| stores[index].health.note(&stores[index].name, event),
        )
    })?;
    let flush_soon = nginx::at_end_of_turn(|_| {
        if let Ok(limits) = limits() {
            limits.flush();
        }
    });
    let limits = StoredLimits::new(
        link,
        main.zones.iter().map(|zone| zone.config.clone()).collect(),
        nginx::clock,
        flush_soon,
    )?;
    limits.join(ThisNode);
    Ok(limits)
}

impl Store {
    /// Runs a script. Unless this fails, `on_reply` is called once, from the event loop and within
    /// the store's timeout. Its request may have ended by then.
    pub fn run(
        &self,
        call: Call,
        on_reply: impl FnOnce(Result<Value, CallError>) + 'static,
    ) -> Result<(), CallError> {
        limits()?.link().run(self.index, call, on_reply)
    }

    pub fn is_down(&self) -> bool {
        limits().map_or(true, |limits| limits.link().is_down(self.index))
    }

    /// Whether a key was forgiven since this worker last asked.
    pub fn has_new_pardon(&self, cycle: Cycle<'_>) -> bool {
        self.health.has_new_pardon(cycle)
    }
}
