//! Slow work, which nginx's cache manager process does so that no request waits for it.

use crate::config::Main;
use crate::{nginx, state};
use limit_id_engine::clock::MINUTE;
use limit_id_engine::rule::Kind;
use limit_id_engine::table::Table;
use std::cell::Cell;

/// A table is swept in so many turns, unless it is very large.
const SWEEP_TURNS: usize = 20;
/// 16 MiB, which holds the sweep to a few percent of a CPU.
const MAX_SWEEP_BUCKETS: usize = 1 << 16;

/// In `Main`.
#[derive(Default)]
pub struct Schedule {
    turn: Cell<usize>,
    next_fade: Cell<Option<u64>>,
}

pub fn is_needed(main: &Main) -> bool {
    main.has_api.get() || !main.state.is_empty()
}

pub fn run(main: &Main) {
    state::save_if_due(main);
    // Only the API shows the count of live keys and the most refused.
    if main.has_api.get() {
        sweep_tables(main);
        fade_most_refused(main);
    }
}

fn sweep_tables(main: &Main) {
    let turn = main.upkeep.turn.replace(main.upkeep.turn.get().wrapping_add(1));
    let keys = main.keys.borrow();
    let confirmed = keys.iter().filter_map(|key| key.confirmed.get().copied());
    for memory in main.zones().iter().map(|zone| zone.memory).chain(confirmed).filter_map(|shared| shared.get()) {
        sweep(&memory.table, turn);
    }
}

fn sweep(table: &Table<'_>, turn: usize) {
    if table.kind() != Kind::Concurrency && table.usage().live > 0 {
        let step = table.bucket_count().div_ceil(SWEEP_TURNS).min(MAX_SWEEP_BUCKETS);
        let start = turn % table.bucket_count().div_ceil(step) * step;
        table.sweep(start..start + step, nginx::clock(), nginx::process());
    }
}

fn fade_most_refused(main: &Main) {
    let (now, due) = (nginx::clock().steady, main.upkeep.next_fade.get());
    if due.is_none_or(|due| now >= due) {
        main.upkeep.next_fade.set(Some(now + MINUTE));
    }
    if due.is_some_and(|due| now >= due) {
        main.zones().iter().filter_map(|zone| zone.memory.get()).for_each(|memory| memory.most_refused.fade());
    }
}
