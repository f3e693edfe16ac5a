//! A `limit_id_zone` with `store=`, and what the node keeps of it.

use super::doubts::Doubts;
use super::moves::Move;
use super::{Store, Stores, limits};
use crate::memory::{self, SharedTable};
use crate::nginx::{self, Conf, Cycle};
use crate::state;
use limit_id_limiter::{
    lock::Word,
    rule::Kind,
    state::{Ownership, Standing},
    table::{Entry, OnFull, Table, Taken},
};
use limit_id_policy::config::{self, Keep, Keying, Result, TableSpec};
use limit_id_policy::report::Area;
use limit_id_store::{CallError, NodeMemory, Owed, StoredLimits};
use std::cell::Cell;
use std::rc::Rc;
use std::sync::atomic::Ordering::Relaxed;

/// Looking through so many takes well under a millisecond.
const BUCKETS_A_TICK: usize = 16_384;
const BUCKETS_A_STEP: usize = 16;

pub struct StoredZone {
    pub store: Rc<Store>,
    /// Among the stored zones.
    pub index: usize,
    pub(super) config: limit_id_store::ZoneSpec,
    /// The zone's own table. It holds the counts that the store has not been told.
    unsent: SharedTable,
    /// That one, after those for other changes.
    owed: Vec<(Owed, SharedTable)>,
    /// What the store said last, and what was counted here since. Slots are in the own table instead.
    seen: Option<SharedTable>,
    pub(super) doubts: Option<Doubts>,
    /// How many changes its tables had dropped for lack of room, when this worker last looked.
    dropped: Cell<Option<u64>>,
    /// Of each table in `owed`.
    next_buckets: [Cell<usize>; 4],
}

/// `None` for a zone without `store=`.
pub fn add_zone(
    conf: &mut Conf<'_>,
    keying: &Keying,
    zone: &config::Zone,
    own: &SharedTable,
    has_forgive: bool,
) -> Result<Option<Rc<StoredZone>>> {
    let name = format!("{}/seen", zone.name);
    let wanted = TableSpec {
        on_full: OnFull::Evict,
        state: state_beside(zone, "seen"),
        ..zone.memory
    };
    let store = zone
        .store
        .as_deref()
        .map(|name| conf.main_conf::<Stores>().find(name))
        .transpose()?;
    let is_saved = || {
        let (file, clock) = (state::file_of(conf, &wanted.state, &name), nginx::clock());
        // An old master may have yet to save it, and its workers to pass more on.
        file.is_some_and(|file| {
            Ownership::is_owned(&file) || file.expiry(clock, nginx::process()) > clock.wall
        })
    };
    let has_seen = wanted.kind != Kind::Concurrency
        && (store.is_some() || memory::is_in_use(conf, keying, &name, &wanted) || is_saved());
    let (mut seen, mut doubts) = (None, None);
    if has_seen {
        let table = share_beside(conf, keying, zone, ("seen", Area::SEEN), &wanted)?;
        let index = store
            .is_some()
            .then_some(conf.main_conf::<Stores>().zones.len());
        let refund = move |cycle: Cycle<'_>, taken| {
            if let Some(index) = index {
                cycle.main_conf::<Stores>().zones[index].carry_back(cycle, taken);
            }
        };
        let spec = marks(zone, state_beside(zone, "doubts"));
        let doubted = share_beside(conf, keying, zone, ("doubts", Area::DOUBTS), &spec)?;
        own.pair_with(&table, &doubted, Box::new(refund));
        doubts = Some(Doubts {
            table: doubted.clone(),
            next_bucket: Cell::new(0),
        });
        seen = Some(table.clone());
        conf.main_conf_mut::<Stores>().moves.push(Move {
            own: own.clone(),
            seen: table,
            doubts: doubted,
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
        has_plans: wanted.has_plans,
        ban: zone.ban,
        has_forgive,
    };
    let mut owed = share_owed(conf, keying, zone, has_forgive)?;
    owed.push((Owed::Counts, own.clone()));
    let zones = &mut conf.main_conf_mut::<Stores>().zones;
    zones.push(Rc::new(StoredZone {
        store,
        index: zones.len(),
        config,
        unsent: own.clone(),
        owed,
        seen,
        doubts,
        dropped: Cell::new(None),
        next_buckets: Default::default(),
    }));
    Ok(zones.last().cloned())
}

/// For a table whose entries end with the zone's counts.
fn state_beside(zone: &config::Zone, table: &str) -> Keep {
    match &zone.memory.state {
        Keep::Brief => Keep::Brief,
        state => state.beside(table),
    }
}

fn marks(zone: &config::Zone, state: Keep) -> TableSpec {
    TableSpec::plain(zone.memory.size, Kind::Quota, OnFull::Evict, state)
}

fn share_beside(
    conf: &mut Conf<'_>,
    keying: &Keying,
    zone: &config::Zone,
    (name, area): (&str, Area),
    spec: &TableSpec,
) -> Result<SharedTable> {
    state::declare(conf, &spec.state)?;
    let name = format!("{}/{name}", zone.name);
    memory::share(conf, keying, &name, spec, Some((&zone.name, area)))
}

/// The tables for changes other than counts. They take no memory until the store fails.
fn share_owed(
    conf: &mut Conf<'_>,
    keying: &Keying,
    zone: &config::Zone,
    has_forgive: bool,
) -> Result<Vec<(Owed, SharedTable)>> {
    let mut wanted = Vec::new();
    if has_forgive {
        wanted.push((
            Owed::Pardons,
            ("pardons", Area::PARDONS),
            marks(zone, state_beside(zone, "pardons")),
        ));
    }
    if zone.ban.is_some() {
        wanted.push((
            Owed::Bans,
            ("new-bans", Area::NEW_BANS),
            marks(zone, zone.memory.state.beside("new-bans")),
        ));
    }
    if zone.memory.kind != Kind::Concurrency {
        let refunds = TableSpec {
            on_full: OnFull::Evict,
            state: state_beside(zone, "refunds"),
            ..zone.memory
        };
        wanted.push((Owed::Refunds, ("refunds", Area::REFUNDS), refunds));
    }
    let mut tables = Vec::new();
    for (owed, name, spec) in wanted {
        tables.push((owed, share_beside(conf, keying, zone, name, &spec)?));
    }
    Ok(tables)
}

impl StoredZone {
    /// So that a successor takes their entries over, and does not copy them.
    pub(super) fn mark_tables_as_stored(&self, cycle: Cycle<'_>) {
        let others = self.owed.iter().filter(|(owed, _)| *owed != Owed::Counts);
        for memory in others.filter_map(|(_, table)| table.get(cycle)) {
            memory.standing.store(Standing::Stored as u64, Relaxed);
        }
    }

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

    /// The tables of what the store is owed.
    pub fn owed<'c>(
        &'c self,
        cycle: Cycle<'c>,
    ) -> impl Iterator<Item = (Owed, &'c Table<'c>)> + Clone {
        let owed = self.owed.iter();
        owed.filter_map(move |(owed, table)| Some((*owed, &table.get(cycle)?.table)))
    }

    /// As [`StoredLimits::carry_back`], for any process: it needs no link.
    fn carry_back(&self, cycle: Cycle<'_>, taken: Taken) {
        let (clock, process) = (nginx::clock(), nginx::process());
        let post = |it: NodeMemory<'_>| {
            self.config
                .post_subtraction(it.outbox, taken, clock, process)
        };
        if !self.store.memory.get(cycle).is_some_and(post) {
            self.keep(cycle, Owed::Refunds, taken.id, taken.entry);
        }
    }

    pub(super) fn keep(&self, cycle: Cycle<'_>, owed: Owed, id: u64, entry: Entry) -> bool {
        let Some((_, table)) = self.owed(cycle).find(|it| it.0 == owed) else {
            return false;
        };
        table.merge(
            id,
            entry,
            u64::saturating_add,
            nginx::clock(),
            nginx::process(),
        );
        true
    }

    /// Before a call about the key, so that the store knows all that has happened to it.
    pub fn carry(&self, cycle: Cycle<'_>, limits: &StoredLimits, id: u64) {
        let Some((seen, _)) = self.tables(cycle) else {
            return;
        };
        if limits.link().is_down(self.store.index) {
            return;
        }
        let (clock, process) = (nginx::clock(), nginx::process());
        for (owed, table) in self.owed(cycle) {
            table.take(id, clock, process, |taken| {
                if owed == Owed::Counts {
                    seen.put(id, taken.entry, clock, process);
                }
                limits.carry(self.index, owed, taken)
            });
        }
    }

    /// For the keys that do not come again by themselves.
    pub(super) fn carry_some(&self, cycle: Cycle<'_>, limits: &StoredLimits) {
        for (owed, table) in self.owed(cycle).filter(|_| self.seen.is_some()) {
            self.sweep(table, &self.next_buckets[owed as usize], limits, |id| {
                self.carry(cycle, limits, id);
                true
            });
        }
    }

    /// Dropped counts show in the zone's own metrics.
    pub(super) fn report_losses(&self, cycle: Cycle<'_>, limits: &StoredLimits) {
        let others = self.owed(cycle).filter(|(owed, _)| *owed != Owed::Counts);
        let dropped = others.map(|(_, table)| table.usage().forgotten).sum();
        if self
            .dropped
            .replace(Some(dropped))
            .is_some_and(|before| dropped > before)
        {
            limits.link().report_loss(self.store.index);
        }
    }

    /// Has `visit` see the keys of a tick's worth of buckets, or fewer once it gives false.
    pub(super) fn sweep(
        &self,
        table: &Table<'_>,
        next_bucket: &Cell<usize>,
        limits: &StoredLimits,
        mut visit: impl FnMut(u64) -> bool,
    ) {
        if limits.link().is_down(self.store.index) || table.usage().live == 0 {
            return;
        }
        let buckets = table.bucket_count();
        let steps = BUCKETS_A_TICK.min(buckets).div_ceil(BUCKETS_A_STEP);
        for _ in (0..steps).take_while(|_| limits.has_room_to_sweep(self.index)) {
            let start = next_bucket.get();
            let end = start + BUCKETS_A_STEP;
            next_bucket.set(if end < buckets { end } else { 0 });
            if !table.ids_in(start..end).all(&mut visit) {
                return;
            }
        }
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
