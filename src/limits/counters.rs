//! Reading what keys have spent of a quota, on this node or in the zone's store.

use super::Zone;
use crate::nginx::{self, with_cycle};
use crate::{store, task};
use limit_id_limiter::{clock::MINUTE, rule::Quota, table::Entry};
use limit_id_store::CallError;
use std::cell::{Cell, RefCell};
use std::rc::Rc;

/// Leaves most of the link's queue to requests.
const CALLS_AT_ONCE: usize = 100;

impl Zone {
    /// For each key, the counter of each plan, or each part of its sliding window.
    pub async fn counters(&self, ids: &[u64]) -> Result<Vec<Vec<Entry>>, CallError> {
        let Some(stored) = &self.stored else {
            let of = |&id: &u64| {
                self.memory
                    .with(|memory| memory.table.entries_of(id, nginx::clock()).collect())
                    .unwrap_or_default()
            };
            return Ok(ids.iter().map(of).collect());
        };
        let (limits, mut all) = (store::limits()?, Vec::new());
        for ids in ids.chunks(CALLS_AT_ONCE) {
            let ask = |done: Box<dyn FnOnce(_)>| {
                let replies = RefCell::new(vec![None; ids.len()]);
                let shared = Rc::new((replies, Cell::new(Some(done))));
                for (index, &id) in ids.iter().enumerate() {
                    with_cycle(|cycle| stored.carry(cycle, &limits, id));
                    let shared = Rc::clone(&shared);
                    limits.read_counters(stored.index, id, move |reply| {
                        let (replies, done) = &*shared;
                        replies.borrow_mut()[index] = Some(reply);
                        let is_last = replies.borrow().iter().all(Option::is_some);
                        if let Some(done) = is_last.then(|| done.take()).flatten() {
                            done(replies.take().into_iter().flatten().collect());
                        }
                    })?;
                }
                Ok(())
            };
            all.extend(task::reply::<Vec<_>>(ask).await?);
        }
        Ok(all)
    }

    /// Of a key's `counters`, what counts against this quota.
    pub fn counter_under(&self, quota: Option<Quota<'_>>, counters: &[Entry]) -> Option<Entry> {
        let (memory, now) = (&self.config.memory, nginx::clock().wall);
        let quota = quota.filter(|_| memory.has_plans);
        let end = quota.map(|it| {
            if memory.slides { it.sliding() } else { it }
                .window_at(now)
                .1
        });
        // A large count's end is rounded up. A longer plan's window ends later still.
        let last = end.map_or(u64::MAX, |end| end.next_multiple_of(MINUTE));
        let windows = counters.iter().filter_map(|entry| match *entry {
            Entry::Quota { count, end } if end <= last || count >> 31 > 0 => Some((end, count)),
            _ => None,
        });
        let (end, count) = if memory.slides {
            windows.reduce(|a, b| (a.0.max(b.0), a.1 + b.1))
        } else {
            windows.max()
        }?;
        Some(Entry::Quota { count, end })
    }
}
