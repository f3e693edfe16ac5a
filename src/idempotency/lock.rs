//! A request's lock on an Idempotency-Key, in shared memory or in a store.

use super::store_write::StoreWrite;
use super::zone::RecordZone;
use crate::nginx;
use crate::nginx::exchange::Hold;
use crate::store::Store;
use limit_id_identity::record::{RecordKey, Response};
use limit_id_limiter::records::{Attempt, Finish, Records};
use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::rc::Rc;

/// A running request renews its key so many times in each `lock_timeout`.
const RENEWALS: u64 = 3;

thread_local! {
    /// By token, with the steady time of the latest renewal.
    static RUNNING: RefCell<BTreeMap<u64, (Lock, u64)>> = const { RefCell::new(BTreeMap::new()) };
    /// Starts at random, because nodes must not share tokens. Only workers touch it.
    static LAST_TOKEN: Cell<u64> = Cell::new(getrandom::u64().unwrap_or(nginx::clock().wall << 20));
}

#[derive(Clone)]
pub struct Lock {
    pub zone: Rc<RecordZone>,
    /// `None` also while `on_error=local` stands in for the zone's store.
    pub store: Option<Rc<Store>>,
    pub key: RecordKey,
    pub attempt: Attempt,
}

impl Lock {
    pub fn new(
        zone: Rc<RecordZone>,
        key: RecordKey,
        is_unconfirmed: bool,
        fingerprint: u64,
    ) -> Self {
        let token = LAST_TOKEN.get().wrapping_add(1);
        LAST_TOKEN.set(token);
        let attempt = Attempt {
            name: key.name,
            owner: key.owner,
            is_unconfirmed,
            fingerprint,
            token,
        };
        Self {
            store: zone.store.clone(),
            zone,
            key,
            attempt,
        }
    }

    pub fn with_records<R>(&self, work: impl FnOnce(Records<'_>) -> R) -> Option<R> {
        self.zone.memory.with(|memory| work(memory.records))
    }

    /// Keeps the key until the lock is finished, freed or abandoned.
    pub fn keep(&self) {
        RUNNING.with_borrow_mut(|running| {
            running.insert(self.attempt.token, (self.clone(), nginx::clock().steady))
        });
    }

    /// Records the fullest form of the response that there is room for. A store's reply ends the
    /// `hold`.
    pub fn finish(self, response: Response<'_>, hold: impl FnOnce() -> Hold) {
        self.stop_renewing();
        let sealed = response.forms().filter_map(|form| self.key.seal(&form));
        if let Some(store) = self.store.clone() {
            let sealed = sealed.collect();
            return StoreWrite::finish(self, store, sealed, hold());
        }
        self.finish_on_this_node(sealed);
    }

    pub fn finish_on_this_node(&self, forms: impl IntoIterator<Item = Vec<u8>>) {
        let now = nginx::clock().wall;
        let process = nginx::process();
        self.with_records(|records| {
            let mut results = forms
                .into_iter()
                .map(|form| records.finish(&self.attempt, &form, &self.zone.policy, now, process));
            self.zone.check_finish(
                results
                    .find(|&result| result != Finish::NoRoom)
                    .unwrap_or(Finish::NoRoom),
            );
        });
    }

    /// Lets the next request with the key run. A store's reply ends the `hold`.
    pub fn free(self, hold: impl FnOnce() -> Option<Hold>) {
        self.stop_renewing();
        match self.store.clone() {
            Some(store) => StoreWrite::free(self, store, hold()),
            None => _ = self.with_records(|records| records.free(&self.attempt, nginx::process())),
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
        if let Some(store) = &self.store {
            return store
                .run(self.zone.stored().renew(&self.attempt), drop)
                .is_ok();
        }
        let now = nginx::clock().wall;
        let process = nginx::process();
        self.with_records(|records| records.renew(&self.attempt, &self.zone.policy, now, process))
            .is_some()
    }
}

pub fn renew_all() {
    let now = nginx::clock().steady;
    RUNNING.with_borrow_mut(|running| {
        for (lock, renewed_at) in running.values_mut() {
            if now >= *renewed_at + lock.zone.policy.lock_timeout / RENEWALS && lock.renew() {
                *renewed_at = now;
            }
        }
    });
}
