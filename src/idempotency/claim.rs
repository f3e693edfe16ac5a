//! A request's claim on a key, in shared memory or in a store.

use super::errand::Errand;
use super::zone::Zone;
use crate::nginx::upstream::Hold;
use crate::nginx::{self, Level};
use crate::store::Store;
use limit_id_engine::records::{Attempt, Finish, RecordKey, Records, Response};
use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;

/// A running request renews its key so many times in each `lock_timeout`.
const RENEWALS: u64 = 3;

thread_local! {
    /// By token, with the steady time of the latest renewal.
    static RUNNING: RefCell<BTreeMap<u64, (Claim, u64)>> = const { RefCell::new(BTreeMap::new()) };
    /// Starts at random, because nodes must not share tokens. Only workers touch it.
    static LAST_TOKEN: Cell<u64> = Cell::new(getrandom::u64().unwrap_or(nginx::clock().wall << 20));
}

#[derive(Clone, Copy)]
pub struct Claim {
    pub zone: &'static Zone,
    /// `None` also while `on_error=local` stands in for the zone's store.
    pub store: Option<&'static Store>,
    pub key: RecordKey,
    pub attempt: Attempt,
}

impl Claim {
    pub fn new(zone: &'static Zone, key: RecordKey, is_unconfirmed: bool, fingerprint: u64) -> Self {
        let token = LAST_TOKEN.get().wrapping_add(1);
        LAST_TOKEN.set(token);
        let attempt = Attempt { name: key.name, owner: key.owner, is_unconfirmed, fingerprint, token };
        Self { zone, store: zone.store, key, attempt }
    }

    pub fn local_records(&self) -> Option<Records<'static>> {
        self.zone.memory.get().map(|memory| memory.records)
    }

    /// Keeps the key until the claim is finished, freed or abandoned.
    pub fn keep(self) {
        RUNNING.with_borrow_mut(|running| running.insert(self.attempt.token, (self, nginx::clock().steady)));
    }

    /// Records the fullest form of the response that there is room for. A store's reply ends the `hold`.
    pub fn finish(self, response: Response<'_>, hold: impl FnOnce() -> Hold) {
        self.stop_renewing();
        let sealed = response.forms().filter_map(|form| self.key.seal(&form));
        if let Some(store) = self.store {
            return Errand::finish(self, store, sealed.collect(), hold());
        }
        let Some(records) = self.local_records() else { return };
        let (now, process) = (nginx::clock().wall, nginx::process());
        let mut results = sealed.map(|sealed| records.finish(&self.attempt, &sealed, &self.zone.policy, now, process));
        self.check_finish(results.find(|&result| result != Finish::NoRoom).unwrap_or(Finish::NoRoom));
    }

    pub fn check_finish(&self, finish: Finish) {
        match finish {
            Finish::Recorded => {}
            Finish::NoRoom => self.report_loss("it has no room"),
            Finish::Lost => self.report_loss("the key ran out, and another request took it"),
        }
    }

    pub fn report_loss(&self, why: &str) {
        nginx::log(
            Level::Error,
            format_args!("limit_id: zone \"{}\": a response was not recorded: {why}", self.zone.name),
        );
    }

    /// Lets the next request with the key run. A store's reply ends the `hold`.
    pub fn free(self, hold: impl FnOnce() -> Option<Hold>) {
        self.stop_renewing();
        match self.store {
            Some(store) => Errand::free(self, store, hold()),
            None => self.local_records().into_iter().for_each(|records| records.free(&self.attempt, nginx::process())),
        }
    }

    /// Leaves the key taken for one last `lock_timeout`.
    pub fn abandon(self) {
        self.stop_renewing();
        self.renew();
    }

    fn stop_renewing(&self) {
        RUNNING.with_borrow_mut(|running| running.remove(&self.attempt.token));
    }

    /// False if it could not even be tried.
    fn renew(&self) -> bool {
        if let Some(store) = self.store {
            return store.run(self.zone.stored().renew(&self.attempt), drop).is_ok();
        }
        let (now, process) = (nginx::clock().wall, nginx::process());
        self.local_records().inspect(|records| records.renew(&self.attempt, &self.zone.policy, now, process)).is_some()
    }
}

pub fn renew_all() {
    let now = nginx::clock().steady;
    RUNNING.with_borrow_mut(|running| {
        for (claim, renewed_at) in running.values_mut() {
            if now >= *renewed_at + claim.zone.policy.lock_timeout / RENEWALS && claim.renew() {
                *renewed_at = now;
            }
        }
    });
}
