//! Keeps the concurrency tables that a change of SIZE has replaced, for as long as workers drain on
//! them. nginx would unmap a zone whose size changes, so each size gets a name of its own.

use crate::memory::{self, SharedTable};
use crate::nginx::{self, Conf, Cycle, Feature, ProcessEvent};
use limit_id_limiter::table::Table;
use limit_id_policy::report::Area;
use limit_id_policy::{
    admission::Replaced,
    config::{Error, Keying, TableSpec, Zone},
};
use std::cell::Cell;
use std::rc::Rc;

pub struct Resizes;

/// A concurrency zone's table in one of the sizes that it has had.
pub struct Generation {
    /// Of its memory, and of its queue's.
    pub name: String,
    pub size: usize,
    pub table: SharedTable,
    is_in_use: Cell<bool>,
}

pub struct Generations {
    pub current: Generation,
    /// Newest first.
    pub replaced: Vec<Generation>,
    /// Whether this very reload has changed the size.
    is_new: bool,
}

impl Feature for Resizes {
    /// Only those that have replaced a table.
    type Main = Vec<Rc<Generations>>;
    type Location = ();
    type Ctx<'r> = ();

    fn on_process(cycle: Cycle<'_>, event: ProcessEvent) {
        for zone in cycle.main_conf::<Self>() {
            let Some(current) = zone.current.table.get(cycle) else {
                continue;
            };
            for (index, replaced) in zone.replaced.iter().enumerate() {
                let Some(old) = replaced.table.get(cycle) else {
                    continue;
                };
                match event {
                    ProcessEvent::MasterStart if zone.is_new && index == 0 => {
                        current.copy_metrics_from(old);
                    }
                    ProcessEvent::WorkerStart => old.table.join(nginx::process()),
                    ProcessEvent::WorkerTick => old.table.reclaim(nginx::process()),
                    _ => {}
                }
                if event == ProcessEvent::WorkerTick {
                    let newer = zone.replaced[..index].iter().chain([&zone.current]);
                    let newer = newer.filter_map(|it| Some(&it.table.get(cycle)?.table));
                    let is_in_use = has_own_workers(&old.table, &Vec::from_iter(newer));
                    replaced.is_in_use.set(is_in_use);
                }
            }
        }
    }
}

/// A worker joins its own table before any that this has replaced.
fn has_own_workers(old: &Table<'_>, newer: &[&Table<'_>]) -> bool {
    old.workers().any(|worker| {
        let mut of_newer = newer.iter().flat_map(|table| table.workers());
        !nginx::process().has_outlived(worker) && of_newer.all(|it| it != worker)
    })
}

/// The table of a concurrency zone.
pub fn share(conf: &mut Conf<'_>, keying: &Keying, zone: &Zone) -> Result<Rc<Generations>, Error> {
    let spec = &zone.memory;
    let stem = format!("{}/slots-", zone.name);
    let content = spec.kind.name_in(spec.unit);
    let memory_name = |number: u64| memory::name_for(&format!("{stem}{number}"), content, keying);
    let number_in = |name: &str| {
        let (number, _) = name.split_once(&stem)?.1.split_once(':')?;
        number.parse().ok().filter(|&it| memory_name(it) == name)
    };
    let mut sizes: Vec<(u64, usize)> = conf
        .previous_zones(&stem)
        .into_iter()
        .filter_map(|(name, size)| Some((number_in(&name)?, size)))
        .collect();
    sizes.sort_unstable_by(|a, b| b.cmp(a));

    let latest = sizes.first().copied();
    let table = |number| memory::table_in(conf.previous_memory(&memory_name(number))?, spec);
    let tables = Vec::from_iter(sizes.iter().map(|&(number, _)| table(number)));
    let is_needed = |index: usize| {
        let newer = Vec::from_iter(tables[..index].iter().flatten());
        // An old master's tables are not mapped yet, and are all kept.
        index == 0
            || tables[index]
                .as_ref()
                .is_none_or(|old| has_own_workers(old, &newer))
    };
    sizes = Vec::from_iter(
        (0..sizes.len())
            .filter(|&it| is_needed(it))
            .map(|it| sizes[it]),
    );
    let is_new = latest.is_none_or(|(_, size)| size != spec.size);
    if is_new {
        sizes.insert(0, (latest.map_or(0, |(number, _)| number + 1), spec.size));
    }

    let mut share = |&(number, size): &(u64, usize)| {
        let name = format!("{stem}{number}");
        let spec = TableSpec {
            size,
            ..spec.clone()
        };
        let area = (number == sizes[0].0).then_some((&*zone.name, Area::KEYS_OR_503));
        Ok::<_, Error>(Generation {
            table: memory::share(conf, keying, &name, &spec, area)?,
            name,
            size,
            is_in_use: Cell::new(true),
        })
    };
    let generations = Rc::new(Generations {
        current: share(&sizes[0])?,
        replaced: sizes[1..].iter().map(share).collect::<Result<_, _>>()?,
        is_new,
    });
    if !generations.replaced.is_empty() {
        conf.main_conf_mut::<Resizes>()
            .push(Rc::clone(&generations));
    }
    Ok(generations)
}

impl Generations {
    /// A key's slots, with those of draining workers.
    pub fn in_flight(&self, cycle: Cycle<'_>, key: u64) -> u64 {
        let current = self.current.table.get(cycle).map(|it| &it.table);
        let replaced = self.replaced_tables(cycle).filter(|it| it.is_in_use);
        let tables = replaced.map(|it| it.table).chain(current);
        let counts = tables.map(|table| table.in_flight(key, nginx::process()));
        counts.max().unwrap_or(0)
    }

    #[inline]
    pub fn replaced_tables<'c>(&'c self, cycle: Cycle<'c>) -> impl Iterator<Item = Replaced<'c>> {
        self.replaced.iter().filter_map(move |generation| {
            Some(Replaced {
                table: &generation.table.get(cycle)?.table,
                is_in_use: generation.is_in_use.get(),
            })
        })
    }
}
