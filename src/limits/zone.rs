//! Where a zone's counts are.

use super::Limits;
use super::calls::Calls;
use super::holds::Holds;
use super::plans::Plans;
use super::standing::Reads;
use super::usage::Reporter;
use crate::keyval::{self, KeyvalZone, Keyvals, Purpose};
use crate::log::Log;
use crate::memory::{self, Memory, SharedTable};
use crate::nginx::{self, Conf, Cycle, Request};
use crate::queue::{self, Queue};
use crate::resize::{self, Generations};
use crate::store::{self, StoredZone};
use limit_id_limiter::{
    abuse,
    rule::{Anchor, Kind},
    stats::{Cause, Status},
    table::OnFull,
};
use limit_id_policy::config::{
    self, AbuseTable, Error, Keep, Keying, Linked, QueueTerms, TableSpec, Value, ZoneKey,
};
use limit_id_policy::report::{Area, WarnReport, ZoneReport};
use std::cell::Cell;
use std::rc::Rc;
use std::sync::atomic::Ordering::Relaxed;

/// Room for some 50,000 keys with a call running. It does not follow the zone's SIZE, so that a
/// resize keeps the holds.
const HOLDS_SIZE: usize = 2 << 20;

pub struct Zone {
    pub config: Rc<config::Zone>,
    pub memory: SharedTable,
    /// Of a concurrency zone. The current one is `memory`.
    pub generations: Option<Rc<Generations>>,
    pub stored: Option<Rc<StoredZone>>,
    /// By [`AbuseTable`].
    abuse_tables: [Option<SharedTable>; AbuseTable::ALL.len()],
    /// With credit.
    pub overrides: Option<Rc<KeyvalZone>>,
    /// Only for the API to list. The table of [`AbuseTable::Bans`] decides.
    pub bans: Option<Rc<KeyvalZone>>,
    pub plans: Option<Plans>,
    pub reporter: Option<Reporter>,
    /// For its slots, or under `unit=` for holds to end.
    pub queue: Option<Rc<Queue>>,
    /// Under `unit=`, what running calls may still use.
    pub holds: Option<Holds>,
    pub(super) calls: Option<Calls>,
    /// With `limit_id_usage`.
    pub(super) reads: Option<Reads>,
    /// Whether some location enforces it.
    is_enforced: Cell<bool>,
    /// Whether some location applies it as a dry run.
    is_dry_run: Cell<bool>,
}

impl Zone {
    pub(super) fn link(
        conf: &mut Conf<'_>,
        keying: &Keying,
        config: &Rc<config::Zone>,
        queue: Option<QueueTerms>,
        linked: &Linked,
    ) -> Result<Self, Error> {
        conf.main_conf_mut::<Log>().add_zone(config);
        let mut table = config.memory.clone();
        // An override may give a key a longer window than its zone has.
        if table.state == Keep::Brief
            && table.kind != Kind::Concurrency
            && conf.main_conf::<Keyvals>().is_written
        {
            table.state = Keep::ByDefault;
        }
        let area = |area| Some((&*config.name, area));
        let keys = match table.on_full {
            OnFull::Refuse => Area::KEYS_OR_503,
            _ => Area::KEYS,
        };
        let generations = (config.memory.kind == Kind::Concurrency)
            .then(|| resize::share(conf, keying, config))
            .transpose()?;
        let memory = match &generations {
            Some(generations) => generations.current.table.clone(),
            None => memory::share(conf, keying, &config.name, &table, area(keys))?,
        };
        let stored = store::add_zone(conf, keying, config, &memory, linked.has_forgive(config))?;
        let mut share = |which: AbuseTable| {
            memory::share(
                conf,
                keying,
                &format!("{}/{}", config.name, which.name()),
                &which.memory(conf, &config.memory),
                area([Area::BANS, Area::VALUES, Area::WARNINGS, Area::ANCHORS][which as usize]),
            )
        };
        let mut abuse_tables = AbuseTable::ALL.map(|_| None);
        for &which in &config.abuse_tables {
            abuse_tables[which as usize] = Some(share(which)?);
        }
        let mut queue = queue
            .zip(generations.as_ref())
            .map(|(terms, tables)| {
                queue::add_zone(conf, (keying, config), terms, tables, stored.as_ref())
            })
            .transpose()?;
        let (mut calls, mut holds) = (None, None);
        if config.unit().is_metered() {
            // Dollars and tokens must not meet in one table over a reload.
            let name = format!("{}/held-{}", config.name, config.unit().name());
            let spec = TableSpec::plain(HOLDS_SIZE, Kind::Concurrency, OnFull::Refuse, Keep::Off);
            calls = Some(Calls::share(conf, config)?);
            holds = Some(memory::share(
                conf,
                keying,
                &name,
                &spec,
                area(Area::HOLDS),
            )?);
            queue = Some(queue::add_for_holds(
                conf,
                (keying, config),
                &name,
                stored.is_some(),
            )?);
        }
        let reads = linked
            .has_usage(config)
            .then(|| Reads::share(conf, config))
            .transpose()?;
        let mut keyval_zone = |purpose| {
            keyval::add_zone(
                conf,
                (keying, config),
                purpose,
                stored.as_ref().map(|it| &it.store),
            )
        };
        let overrides = keyval_zone(Purpose::Overrides)?;
        let (bans, report) = (keyval_zone(Purpose::Bans)?, keyval_zone(Purpose::Report)?);
        Ok(Self {
            plans: Plans::share(conf, keying, config)?,
            overrides,
            bans,
            reporter: report
                .zip(config.allowance.calendar())
                .map(|(keyval_zone, calendar)| Reporter::new(keyval_zone, calendar)),
            config: Rc::clone(config),
            memory,
            generations,
            stored,
            abuse_tables,
            queue,
            holds: holds.map(Holds::new),
            calls,
            reads,
            is_enforced: Cell::new(false),
            is_dry_run: Cell::new(false),
        })
    }

    pub(super) fn note_use(&self, is_dry_run: bool) {
        if is_dry_run {
            &self.is_dry_run
        } else {
            &self.is_enforced
        }
        .set(true);
    }

    #[inline(always)]
    pub fn of<'r>(request: Request<'r>, config: &config::Zone) -> &'r Rc<Self> {
        &request.main_conf::<Limits>().zones[config.index]
    }

    pub fn abuse_table<'c>(
        &'c self,
        cycle: Cycle<'c>,
        which: AbuseTable,
    ) -> Option<&'c Memory<'c>> {
        self.abuse_tables[which as usize].as_ref()?.get(cycle)
    }

    pub fn memories<'c>(
        &'c self,
        cycle: Cycle<'c>,
    ) -> impl Iterator<Item = &'c Memory<'c>> + Clone {
        self.abuse_tables
            .iter()
            .flatten()
            .chain(self.holds.as_ref().map(|it| &it.table))
            .chain([&self.memory])
            .filter_map(move |memory| memory.get(cycle))
    }

    /// With `anchor=`, as far as this node can tell without a request of the key's.
    pub fn anchor_of(&self, cycle: Cycle<'_>, id: u64) -> Option<Anchor> {
        let marks = self.abuse_table(cycle, AbuseTable::Anchors)?;
        let kept = Anchor::kept_in(&marks.table, id, nginx::clock().wall);
        match self.config.anchor {
            Some(Value::Fixed(day)) => Some(Anchor {
                day,
                ..kept.unwrap_or_default()
            }),
            _ => kept,
        }
    }

    /// Whether a resize, an upgrade or the like has replaced its table.
    pub fn has_successor(&self, cycle: Cycle<'_>) -> bool {
        self.memory.get(cycle).is_some_and(Memory::has_successor)
    }

    /// Clears a key on this node, with its ban and its values. A store is the caller's to tell.
    pub fn forgive(&self, cycle: Cycle<'_>, id: u64) {
        let (clock, process) = (nginx::clock(), nginx::process());
        let seen = self
            .stored
            .as_ref()
            .and_then(|stored| stored.tables(cycle))
            .map(|(seen, _)| seen);
        let tables = self
            .memory
            .get(cycle)
            .map(|memory| &memory.table)
            .into_iter()
            .chain(seen);
        let abuse_tables = [AbuseTable::Bans, AbuseTable::Values]
            .map(|which| Some(&self.abuse_table(cycle, which)?.table));
        abuse::forgive(tables, abuse_tables, id, clock, process);
        for (_, owed) in self.stored.iter().flat_map(|stored| stored.owed(cycle)) {
            owed.remove(id, process);
        }
    }

    /// It reads only totals, so it takes the same time for any size of zone.
    pub fn report(&self, cycle: Cycle<'_>) -> ZoneReport {
        let (config, memory) = (&self.config, self.memory.get(cycle));
        let fill =
            |keyval_zone: &Rc<KeyvalZone>| keyval_zone.local.get(cycle).map(|keyval| keyval.fill());
        ZoneReport {
            name: config.name.clone(),
            kind: config.allowance.kind(),
            scope: config.scope,
            limit: config.written_limit.clone(),
            is_dry_run: self.is_dry_run.get(),
            is_enforced: self.is_enforced.get(),
            causes: Cause::ALL
                .map(|cause| {
                    (
                        cause.name(),
                        memory.map_or(0, |memory| memory.rejected_for(cause)),
                    )
                })
                .into(),
            shared_id: if let ZoneKey::Constant(id) = config.counted {
                Some(id)
            } else {
                None
            },
            slides: config.memory.slides,
            on_full: memory.map_or(config.memory.on_full, |memory| memory.table.on_full()),
            overrides: self.overrides.as_ref().and_then(fill),
            report: self
                .reporter
                .as_ref()
                .and_then(|reporter| fill(&reporter.keyval_zone)),
            store: config.store.clone(),
            requests: Status::ALL.map(|status| memory.map_or(0, |memory| memory.requests(status))),
            usage: memory
                .map(|memory| memory.table.usage())
                .unwrap_or_default(),
            most_refused: memory
                .map(|memory| memory.most_refused.read(nginx::clock().steady))
                .unwrap_or_default(),
            queue: self.queue.as_ref().and_then(|queue| queue.report(cycle)),
            dry_run_queue: (self.queue.as_ref().filter(|_| self.is_dry_run.get()))
                .and_then(|queue| Some(queue.dry_run(cycle)?.waits.report(0))),
            delays: memory.map_or([0; 2], |it| it.delays.map(|word| word.load(Relaxed))),
            since: memory.map_or(0, |it| it.since.load(Relaxed)),
            usage_reads: self.reads.as_ref().map(|it| it.total(cycle)),
            warn: self
                .abuse_table(cycle, AbuseTable::Warnings)
                .map(|marks| WarnReport {
                    shares: config.warn.clone(),
                    warnings: marks.requests(Status::Passed),
                }),
            anchor: config.anchor.as_ref().map(|day| match day {
                Value::Fixed(day) => day.to_string(),
                Value::Variable(_, word) => word.trim_start_matches("anchor=").to_owned(),
            }),
            bans: self.abuse_table(cycle, AbuseTable::Bans).map(|bans| {
                vec![
                    ("started", bans.requests(Status::Rejected)),
                    ("no_room", bans.table.usage().forgotten),
                ]
            }),
            values: self
                .abuse_table(cycle, AbuseTable::Values)
                .map(|values| values.table.usage()),
            metered: self
                .calls
                .as_ref()
                .map(|calls| calls.report(cycle, config.unit())),
        }
    }
}

#[inline]
pub(super) fn memory<'r>(request: Request<'r>, zone: &config::Zone) -> Option<&'r Memory<'r>> {
    Zone::of(request, zone).memory.get(request.cycle())
}

#[inline]
pub(super) fn count(request: Request<'_>, zone: &config::Zone, status: Status) {
    memory(request, zone).inspect(|memory| memory.count(status));
}
