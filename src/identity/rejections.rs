//! The shared memory of the keys with `rejections=`.

use super::Identity;
use crate::memory::{self, SharedTable};
use crate::nginx::{self, Conf, Cycle, ProcessEvent};
use limit_id_limiter::stats::Status;
use limit_id_policy::{
    admission::RejectionTables,
    config::{Error, Key, Keying, Linked},
    report::{Area, RejectionsReport},
};

pub(super) struct Tables {
    /// Its counters are the key's, by [`Counted`].
    rates: SharedTable,
    trials: SharedTable,
}

#[derive(Clone, Copy)]
pub enum Counted {
    /// By the application.
    Rejection,
    Refusal,
    RefusalInDryRun,
}

impl Counted {
    fn counter(self) -> Status {
        match self {
            Self::Rejection => Status::Passed,
            Self::Refusal => Status::Rejected,
            Self::RefusalInDryRun => Status::RejectedDryRun,
        }
    }
}

/// Once the zones are linked, because their sizes decide those of the tables.
pub fn link(conf: &mut Conf<'_>, keying: &Keying, linked: &Linked) -> Result<(), Error> {
    let keys: Vec<_> = conf.main_conf::<Identity>().keys.iter().cloned().collect();
    for key in keys {
        let terms = key.rejections.as_ref();
        let Some([accepted, rates, trials]) = terms.and_then(|it| it.tables(conf, &key, linked))
        else {
            continue;
        };
        let owner = format!("${}", key.name);
        let mut share = |name: String, wanted, area| {
            memory::share(conf, keying, &name, wanted, Some((&owner, area)))
                .map_err(|error| error.at(&key.place))
        };
        let size = accepted.size;
        let accepted = share(key.list_name(), &accepted, Area::ACCEPTED)?;
        let tables = Tables {
            rates: share(format!("{owner}/rejections"), &rates, Area::REJECTIONS)?,
            trials: share(format!("{owner}/trials"), &trials, Area::TRIALS)?,
        };
        let main = conf.main_conf_mut::<Identity>();
        main.confirmed[key.index] = Some((accepted, size));
        main.rejections.insert(key.index, tables);
    }
    Ok(())
}

/// A dead worker's trials must not keep other requests waiting.
pub(super) fn on_process(cycle: Cycle<'_>, event: ProcessEvent) {
    let all = cycle.main_conf::<Identity>().rejections.values();
    let memories = all.flat_map(|it| [&it.rates, &it.trials]);
    for memory in memories.filter_map(|it| it.get(cycle)) {
        match event {
            ProcessEvent::WorkerStart => memory.table.join(nginx::process()),
            ProcessEvent::WorkerTick => memory.table.reclaim(nginx::process()),
            _ => return,
        }
    }
}

fn of<'c>(cycle: Cycle<'c>, key: &Key) -> Option<&'c Tables> {
    cycle.main_conf::<Identity>().rejections.get(&key.index)
}

pub fn tables<'c>(cycle: Cycle<'c>, key: &Key) -> Option<RejectionTables<'c>> {
    let Tables { rates, trials } = of(cycle, key)?;
    Some(RejectionTables {
        rates: &rates.get(cycle)?.table,
        trials: &trials.get(cycle)?.table,
    })
}

pub fn count(cycle: Cycle<'_>, key: &Key, counted: Counted) {
    if let Some(memory) = of(cycle, key).and_then(|it| it.rates.get(cycle)) {
        memory.count(counted.counter());
    }
}

pub(super) fn report(cycle: Cycle<'_>, key: &Key) -> Option<RejectionsReport> {
    let memory = of(cycle, key)?.rates.get(cycle)?;
    let total = |counted: Counted| memory.requests(counted.counter());
    Some(RejectionsReport {
        counted: total(Counted::Rejection),
        refusals: vec![
            ("rejected", total(Counted::Refusal)),
            ("rejected_dry_run", total(Counted::RefusalInDryRun)),
        ],
    })
}
