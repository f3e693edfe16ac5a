//! Keeps the count of live keys and the most-refused lists current. Only the API shows them.

use crate::memory::Tables;
use crate::nginx::{self, Cycle};
use limit_id_limiter::{clock::MINUTE, rule::Kind, stats::Status, table::Table};
use std::cell::Cell;

/// A table is swept in so many turns, unless it is very large.
const SWEEP_TURNS: usize = 20;
/// 16 MiB, which holds the sweep to a few percent of a CPU.
const MAX_SWEEP_BUCKETS: usize = 1 << 16;

#[derive(Default)]
pub struct Schedule {
    turn: Cell<usize>,
    next_fade: Cell<Option<u64>>,
}

impl Schedule {
    pub fn run(&self, cycle: Cycle<'_>) {
        let tables = cycle.main_conf::<Tables>().iter();
        let tables = tables.filter_map(|it| it.get(cycle));
        let turn = self.turn.replace(self.turn.get().wrapping_add(1));
        for memory in tables.clone() {
            sweep(&memory.table, turn);
        }

        let now = nginx::clock().steady;
        let due = self.next_fade.get();
        if due.is_none_or(|due| now >= due) {
            self.next_fade.set(Some(now + MINUTE));
        }
        if due.is_some_and(|due| now >= due) {
            for memory in tables.filter(|it| {
                it.requests(Status::Rejected) + it.requests(Status::RejectedDryRun) > 0
            }) {
                memory.most_refused.fade();
            }
        }
    }
}

fn sweep(table: &Table<'_>, turn: usize) {
    if table.kind() != Kind::Concurrency && table.usage().live > 0 {
        let step = table
            .bucket_count()
            .div_ceil(SWEEP_TURNS)
            .min(MAX_SWEEP_BUCKETS);
        let start = turn % table.bucket_count().div_ceil(step) * step;
        table.sweep(start..start + step, nginx::clock(), nginx::process());
    }
}
