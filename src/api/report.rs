//! Gathering the figures. It reads only totals, so it takes the same time for any size of zone.

use crate::config::{Key, Main, Zone};
use crate::state;
use limit_id_engine::report::{ConfirmedReport, Report, ZoneReport};
use limit_id_engine::stats::Status;

pub fn of_all(main: &Main) -> Report {
    Report {
        zones: main.zones().iter().map(|zone| of_zone(zone)).collect(),
        confirmed: main.keys.borrow().iter().filter_map(|key| of_key(key)).collect(),
        stores: main.stores.report(),
        idempotency: main.idempotency.report(),
        state_files: state::report(main),
    }
}

pub fn of_zone(zone: &Zone) -> ZoneReport {
    let memory = zone.memory.get();
    ZoneReport {
        name: zone.name.into(),
        kind: zone.allowance.kind(),
        scope: zone.scope,
        limit: zone.written_limit.into(),
        is_dry_run: zone.is_dry_run.get(),
        is_enforced: zone.is_enforced.get(),
        store: zone.stored.map(|stored| stored.store.name.into()),
        requests: Status::ALL.map(|status| memory.map_or(0, |memory| memory.counters.total(status as usize))),
        usage: memory.map(|memory| memory.table.usage()).unwrap_or_default(),
        most_refused: memory.map(|memory| memory.most_refused.read()).unwrap_or_default(),
    }
}

fn of_key(key: &Key) -> Option<ConfirmedReport> {
    Some(ConfirmedReport { key: format!("${}", key.name), usage: key.confirmed.get()?.get()?.table.usage() })
}
