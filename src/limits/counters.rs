//! Reading what keys have spent of a quota, on this node or in the zone's store.

use super::Zone;
use crate::nginx::{self, with_cycle};
use crate::{store, task};
use limit_id_limiter::{
    claim::Claim,
    clock::MINUTE,
    decide::decide,
    rule::{Quota, Rule, Window},
    table::Entry,
};
use limit_id_policy::claim::apart;
use limit_id_store::{CallError, StoredClaim};
use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::rc::Rc;

/// By id, the counter of each plan, or each part of a sliding window.
pub type Counters = BTreeMap<u64, Vec<Entry>>;

/// A key's quotas, where they are known.
#[derive(Clone, Copy)]
pub struct Quotas {
    /// Of its zone or plan.
    pub own: Option<Quota<'static>>,
    /// Of its override.
    pub given: Option<Quota<'static>>,
}

/// Leaves most of the link's queue to requests.
const CALLS_AT_ONCE: usize = 100;

impl Zone {
    pub async fn counters(&self, ids: &[u64]) -> Result<Counters, CallError> {
        let Some(stored) = &self.stored else {
            let of = |&id: &u64| {
                self.memory
                    .with(|memory| memory.table.entries_of(id, nginx::clock()).collect())
                    .unwrap_or_default()
            };
            return Ok(ids.iter().map(|id| (*id, of(id))).collect());
        };
        let (limits, mut all) = (store::limits()?, Counters::new());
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
            all.extend(ids.iter().copied().zip(task::reply::<Vec<_>>(ask).await?));
        }
        Ok(all)
    }

    fn as_counted<'c>(&self, quota: Quota<'c>) -> Quota<'c> {
        if self.config.memory.slides {
            quota.sliding()
        } else {
            quota
        }
    }

    /// `None` where only a request would tell.
    fn is_apart(&self, Quotas { own, given }: Quotas) -> Option<bool> {
        let period = |quota| self.as_counted(quota).period();
        given.map_or(Some(false), |given| Some(period(given) != period(own?)))
    }

    /// What counts against a key's limit. With an override, `counters` must have the id [`apart`] too.
    pub fn counter_of(&self, id: u64, quotas: Quotas, counters: &Counters) -> Option<Entry> {
        let under = |id| self.counter_under(quotas.given.or(quotas.own), counters.get(&id)?);
        match self.is_apart(quotas) {
            Some(false) => under(id),
            Some(true) => under(apart(id)),
            None => [apart(id), id]
                .into_iter()
                .filter_map(under)
                .max_by_key(count_in),
        }
    }

    /// Before an override is set. If its window is the longer, it starts with what the key has spent.
    pub async fn carry_into_override(&self, id: u64, quotas: Quotas) -> Result<(), CallError> {
        // Only a request would tell when an anchored month ends.
        let given = quotas
            .given
            .filter(|it| !matches!(it.window, Window::Anchored(..)));
        let Some(given) = given.map(|it| self.as_counted(it)) else {
            return Ok(());
        };
        if quotas
            .own
            .is_some_and(|own| self.as_counted(own).period() >= given.period())
        {
            return Ok(());
        }
        let counters = self.counters(&[id, apart(id)]).await?;
        let [spent, known] = [(id, quotas.own), (apart(id), None)].map(|(id, own)| {
            let counter = self.counter_under(own.or(Some(given)), &counters[&id]);
            counter.as_ref().map_or(0, count_in)
        });
        let (rule, cost) = (Rule::Quota(given), spent.saturating_sub(known));
        let link = self.stored.as_ref().zip(store::limits().ok());
        self.memory.with(|memory| {
            let mut claim = Claim::new((), &memory.table, &rule, apart(id), cost);
            claim.needs = 0;
            match link {
                _ if cost == 0 => {}
                Some((stored, limits)) => {
                    limits.charge(
                        &StoredClaim::new(stored.index, &claim, nginx::clock()),
                        cost,
                    );
                }
                None => _ = decide(&mut [claim], nginx::clock(), nginx::process()),
            }
        });
        Ok(())
    }

    fn counter_under(&self, quota: Option<Quota<'_>>, counters: &[Entry]) -> Option<Entry> {
        let (memory, now) = (&self.config.memory, nginx::clock().wall);
        let quota = quota.filter(|_| memory.has_plans);
        let end = quota.map(|it| self.as_counted(it).window_at(now).1);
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

fn count_in(counter: &Entry) -> u64 {
    match *counter {
        Entry::Quota { count, .. } => count,
        _ => 0,
    }
}
