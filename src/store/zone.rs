//! A `limit_id_zone` with `store=`, and what the node keeps of it.

use super::moves::Move;
use super::{Store, Stores, limits};
use crate::memory::{self, SharedTable};
use crate::nginx::{self, Conf, Cycle};
use crate::state;
use limit_id_limiter::{
    lock::Word,
    rule::Kind,
    state::Standing,
    table::{Entry, OnFull, Table, Taken},
};
use limit_id_policy::config::{self, Keep, Keying, Result};
use limit_id_store::{CallError, StoredLimits};
use std::cell::Cell;
use std::rc::Rc;

/// Looking through so many takes well under a millisecond.
const BUCKETS_A_TICK: usize = 16_384;
const BUCKETS_A_STEP: usize = 16;

pub struct StoredZone {
    pub store: Rc<Store>,
    /// Among the stored zones.
    pub index: usize,
    pub(super) config: limit_id_store::ZoneSpec,
    /// The zone's own table. It holds what the store has not been told.
    unsent: SharedTable,
    /// What the store said last, and what was counted here since. Slots are in the own table instead.
    seen: Option<SharedTable>,
    next_bucket: Cell<usize>,
}

/// `None` for a zone without `store=`.
pub fn add_zone(
    conf: &mut Conf<'_>,
    keying: &Keying,
    zone: &config::Zone,
    own: &SharedTable,
) -> Result<Option<Rc<StoredZone>>> {
    let name = format!("{}/seen", zone.name);
    let wanted = config::TableSpec {
        on_full: OnFull::Evict,
        state: match &zone.memory.state {
            Keep::Brief => Keep::Brief,
            state => state.beside("seen"),
        },
        ..zone.memory
    };
    let store = zone
        .store
        .as_deref()
        .map(|name| conf.main_conf::<Stores>().find(name))
        .transpose()?;
    let is_saved = || {
        let (file, clock) = (state::file_of(conf, &wanted.state, &name), nginx::clock());
        file.is_some_and(|file| file.expiry(clock, nginx::process()) > clock.wall)
    };
    let has_seen = wanted.kind != Kind::Concurrency
        && (store.is_some() || memory::is_in_use(conf, keying, &name, &wanted) || is_saved());
    let mut seen = None;
    if has_seen {
        state::declare(conf, &wanted.state)?;
        let table = memory::share(conf, keying, &name, &wanted)?;
        seen = Some(table.clone());
        conf.main_conf_mut::<Stores>().moves.push(Move {
            own: own.clone(),
            seen: table,
            has_store: store.is_some(),
        });
    }
    let Some(store) = store else { return Ok(None) };
    store.memory.keep_for(conf, keying, &store.name, zone)?;
    let config = limit_id_store::ZoneSpec {
        store: store.index,
        name: zone.name.clone(),
        kind: wanted.kind,
        unit: wanted.unit,
        leases: zone.leases,
        slides: wanted.slides,
    };
    let zones = &mut conf.main_conf_mut::<Stores>().zones;
    zones.push(Rc::new(StoredZone {
        store,
        index: zones.len(),
        config,
        unsent: own.clone(),
        seen,
        next_bucket: Cell::new(0),
    }));
    Ok(zones.last().cloned())
}

impl StoredZone {
    /// The tables of what was seen, and of what is unsent.
    pub fn tables<'c>(&'c self, cycle: Cycle<'c>) -> Option<(&'c Table<'c>, &'c Table<'c>)> {
        Some((
            &self.seen.as_ref()?.get(cycle)?.table,
            &self.unsent.get(cycle)?.table,
        ))
    }

    pub fn stamp<'c>(&'c self, cycle: Cycle<'c>, id: u64) -> Option<&'c Word> {
        self.store.memory.stamp(cycle, id)
    }

    /// What is unsent, while the store is up and no reload has taken it away.
    fn to_carry<'c>(&'c self, cycle: Cycle<'c>, limits: &StoredLimits) -> Option<&'c Table<'c>> {
        let memory = self
            .unsent
            .get(cycle)
            .filter(|memory| Standing::of(memory.standing) == Standing::Stored)?;
        (!limits.link().is_down(self.store.index)).then_some(&memory.table)
    }

    /// Before a call about the key, so that the store knows all that the key has spent.
    pub fn carry(&self, cycle: Cycle<'_>, limits: &StoredLimits, id: u64) {
        if let Some(unsent) = self.to_carry(cycle, limits) {
            let post = |taken| self.post(cycle, limits, taken);
            unsent.take(id, nginx::clock(), nginx::process(), post);
        }
    }

    /// For the keys that do not come again by themselves.
    pub(super) fn carry_some(&self, cycle: Cycle<'_>, limits: &StoredLimits) {
        let Some(unsent) = self
            .to_carry(cycle, limits)
            .filter(|unsent| unsent.usage().live > 0)
        else {
            return;
        };
        let steps = BUCKETS_A_TICK
            .min(unsent.bucket_count())
            .div_ceil(BUCKETS_A_STEP);
        for _ in (0..steps).take_while(|_| limits.has_room_to_carry(self.index)) {
            let start = self.next_bucket.get();
            let end = start + BUCKETS_A_STEP;
            self.next_bucket
                .set(if end < unsent.bucket_count() { end } else { 0 });
            let post = |taken| self.post(cycle, limits, taken);
            unsent.take_from(start..end, nginx::clock(), nginx::process(), post);
        }
    }

    /// Whether the outbox has taken the counter.
    fn post(&self, cycle: Cycle<'_>, limits: &StoredLimits, taken: Taken) -> bool {
        let Some((seen, _)) = self.tables(cycle) else {
            return false;
        };
        seen.put(taken.id, taken.entry, nginx::clock(), nginx::process());
        limits.carry(self.index, taken, seen.has_plans())
    }

    /// `forgive=`. If the store is down, it learns of this when it is back.
    pub fn forgive_in_time(&self, id: u64) {
        if let Ok(limits) = limits() {
            limits.forgive_in_time(self.index, id);
            self.store.health.announce_pardon();
        }
    }

    /// What a key has spent in the store, and holds. `on_reply` is called as for [`Store::run`].
    pub fn look_up(
        &self,
        cycle: Cycle<'_>,
        id: u64,
        on_reply: impl FnOnce(Result<(Option<Entry>, u64), CallError>) + 'static,
    ) -> Result<(), CallError> {
        let limits = limits()?;
        self.carry(cycle, &limits, id);
        limits.look_up(self.index, id, on_reply)
    }

    /// Forgets what a key has spent in the store, unless that gets the call after the `deadline`.
    /// Answers with the store's time.
    pub fn forgive(
        &self,
        id: u64,
        deadline: u64,
        on_reply: impl FnOnce(Result<u64, CallError>) + 'static,
    ) -> Result<(), CallError> {
        let store = Rc::clone(&self.store);
        limits()?.forgive(self.index, id, deadline, move |time| {
            store.health.announce_pardon();
            on_reply(time);
        })
    }
}
