//! Zones that are counted in Redis: a worker's link to its stores, and the ways to use it.

mod config;
mod decision;
mod health;

pub use config::{link, link_zone, read};
pub use decision::{Progress, Receipt, Waiting, amend, decide};

use crate::config::Main;
use crate::nginx::wake::{Bell, without_signals};
use crate::nginx::{self, Level, Place};
use health::Health;
use limit_id_engine::report::StoreReport;
use limit_id_engine::table::Entry;
use limit_id_store::{Call, Endpoint, Failure, Limits, Link, TICK, Value};
use std::cell::{OnceCell, RefCell};
use std::rc::Rc;
use std::time::Duration;

/// How long an exiting worker waits for calls under way, and then for its leases and slots to return.
const EXIT_PATIENCE: Duration = Duration::from_millis(250);

#[derive(Default)]
pub struct Stores {
    list: RefCell<Vec<&'static Store>>,
    /// Until a worker starts.
    zones: RefCell<Vec<limit_id_store::Zone>>,
    /// Only in a worker.
    limits: OnceCell<Rc<Limits>>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum OnError {
    Local,
    Allow,
    Deny,
}

/// One `limit_id_store`.
pub struct Store {
    pub name: &'static str,
    /// `None` unless the line says so.
    pub on_error: Option<OnError>,
    /// In milliseconds.
    pub timeout: u64,
    index: usize,
    place: Place,
    endpoint: Endpoint,
    health: Health,
    all: &'static Stores,
}

/// In a `Zone` with `store=`.
#[derive(Clone, Copy)]
pub struct Stored {
    pub store: &'static Store,
    /// Among the stored zones.
    index: usize,
}

impl Stores {
    pub fn report(&self) -> Vec<StoreReport> {
        self.list.borrow().iter().map(|store| store.health.report(store.name)).collect()
    }
}

impl Store {
    /// Runs a script. Unless this fails, `on_reply` is called once, from the event loop and within
    /// the store's timeout. Its request may have ended by then.
    pub fn run(&self, call: Call, on_reply: impl FnOnce(Result<Value, Failure>) + 'static) -> Result<(), Failure> {
        self.limits()?.link().run(self.index, call, on_reply)
    }

    pub fn is_down(&self) -> bool {
        self.limits().map_or(true, |limits| limits.link().is_down(self.index))
    }

    fn limits(&self) -> Result<&Rc<Limits>, Failure> {
        self.all.limits.get().ok_or(Failure::Down)
    }
}

impl Stored {
    /// What a key has spent in the store. `on_reply` is called as for [`Store::run`].
    pub fn look_up(
        self,
        id: u64,
        on_reply: impl FnOnce(Result<Option<Entry>, Failure>) + 'static,
    ) -> Result<(), Failure> {
        self.store.limits()?.look_up(self.index, id, on_reply)
    }

    /// Forgets what a key has spent in the store, and answers what is left: its requests in flight.
    pub fn forgive(
        self,
        id: u64,
        on_reply: impl FnOnce(Result<Option<Entry>, Failure>) + 'static,
    ) -> Result<(), Failure> {
        self.store.limits()?.forgive(self.index, id, move |left| {
            self.store.health.announce_pardon();
            on_reply(left);
        })
    }
}

pub fn start_worker(main: &'static Main) {
    if main.stores.list.borrow().is_empty() {
        return;
    }
    match connect(&main.stores) {
        Ok(limits) => _ = main.stores.limits.set(limits),
        Err(error) => nginx::log(Level::Alert, format_args!("limit_id: this worker cannot use any store: {error}")),
    }
    nginx::every(TICK as usize, |main| main.stores.limits.get().into_iter().for_each(Limits::tick));
}

fn connect(stores: &Stores) -> std::io::Result<Rc<Limits>> {
    let list = stores.list.borrow().clone();
    let endpoints = list.iter().map(|store| store.endpoint.clone()).collect();
    let bell = Bell::install(|main| main.stores.limits.get().into_iter().for_each(|limits| limits.link().deliver()))?;
    let link = without_signals(|| {
        Link::start(
            endpoints,
            move || bell.ring(),
            move |store, event| list[store].health.note(list[store].name, event),
        )
    })?;
    let flush_soon = nginx::at_end_of_turn(|main| main.stores.limits.get().into_iter().for_each(Limits::flush));
    Limits::new(link, stores.zones.take(), nginx::clock, flush_soon)
}

pub fn stop_worker(main: &'static Main) {
    if let Some(limits) = main.stores.limits.get() {
        limits.stop(EXIT_PATIENCE);
    }
}
