//! `report_size=`: as a request ends, its cost is added to its key's row in the zone's report.
//!
//! For a stored zone a worker sums rows and sends them as letters, which land once. While the store
//! cannot take them, they are summed on the node.

use super::Zone;
use crate::keyval::KeyvalZone;
use crate::nginx::{self, Cycle, ProcessEvent, Request};
use crate::{store, task};
use limit_id_limiter::{
    claim::Outcome,
    clock::DAY,
    keyval::{History, KeyUsage, KeyvalEntry, Subject, WindowUsage},
    rule::{Calendar, Rule},
};
use limit_id_policy::claim::{ChargedTo, Claim, Role, stated_rule};
use limit_id_policy::identify::kept_label;
use limit_id_store::{CallError, keyval::Presence};
use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::rc::Rc;

const ROWS_A_LETTER: usize = 200;
/// A worker's sums are sent early once there are so many.
const MAX_WAITING: usize = 2000;
/// So many requests in a tick are reported at once, which keeps a quiet zone's report up to date.
const PROMPT_LETTERS: u32 = 25;
/// Taken for a key's window where only a request would tell its plan.
const LONGEST_MONTH: u64 = 31 * DAY;

pub struct Reporter {
    pub keyval_zone: Rc<KeyvalZone>,
    calendar: &'static Calendar,
    /// By id.
    waiting: RefCell<BTreeMap<u64, KeyvalEntry>>,
    /// In this tick.
    prompt_letters: Cell<u32>,
    /// Tasks that go on at the next tick.
    sleepers: RefCell<Vec<Box<dyn FnOnce()>>>,
}

#[inline]
pub fn note<'r>(request: Request<'r>, claims: &[Claim<'r>], is_refused: bool) {
    for claim in claims {
        let config = &*claim.tag.limit.zone;
        if config.report_size.is_none() || matches!(claim.tag.role(), Role::Apart) {
            continue;
        }
        let zone = Zone::of(request, config);
        let is_unanswered = claim.tag.charged_to == ChargedTo::Nowhere && !is_refused;
        let has_cost = (claim.outcome == Outcome::Charged || is_unanswered) && claim.cost > 0;
        // A request that costs nothing still tells its limit, which is not worth a store's time.
        if let Some(reporter) = &zone.reporter
            && (has_cost || claim.has_reading() && config.store.is_none())
        {
            if is_unanswered && claim.has_values() {
                // Only the store could have told which are new.
                reporter.keyval_zone.note_gap(kept_until(zone));
                continue;
            }
            let label = kept_label(request, config, claim.id);
            reporter.note(zone, claim, if has_cost { claim.cost } else { 0 }, label);
        }
    }
}

pub fn on_process(cycle: Cycle<'_>, zone: &Rc<Zone>, event: ProcessEvent) {
    let Some(reporter) = &zone.reporter else {
        return;
    };
    let (report, is_stop) = (&reporter.keyval_zone, event == ProcessEvent::WorkerStop);
    if event == ProcessEvent::MasterStart {
        let seen = zone
            .stored
            .as_ref()
            .and_then(|it| Some(it.tables(cycle)?.0));
        let own = zone.memory.get(cycle).map(|memory| &memory.table);
        let has_counts = seen.into_iter().chain(own).any(|it| it.usage().live > 0);
        report.start_report(cycle, has_counts, kept_until(zone));
    } else if is_stop || event == ProcessEvent::WorkerTick {
        reporter.prompt_letters.set(0);
        reporter.send_all(zone);
        report.note_gap(0);
        if !is_stop {
            reporter.sleepers.take().into_iter().for_each(|wake| wake());
        }
        if zone.stored.as_ref().is_some_and(|it| !it.store.is_down())
            && (is_stop || report.is_time_to_attend())
        {
            let zone = Rc::clone(zone);
            // The store takes a node that fails to come for one that is behind.
            task::spawn(async move { _ = attend(&zone, is_stop).await });
        }
    }
}

/// When the window that a key would open at this time ends.
fn window_end(zone: &Zone, time: u64) -> Option<u64> {
    let quota = zone.config.allowance.fixed_quota()?;
    let slides = zone.config.memory.slides;
    Some(
        if slides { quota.sliding() } else { quota }
            .window_at(time)
            .1,
    )
}

/// Until when some list would show what is used now.
fn kept_until(zone: &Zone) -> u64 {
    let next = |time| window_end(zone, time).unwrap_or(time + LONGEST_MONTH);
    next(next(nginx::clock().wall))
}

/// Gives until when the report may lack something.
async fn attend(zone: &Zone, is_leaving: bool) -> Result<u64, CallError> {
    let report = &zone.reporter.as_ref().ok_or(CallError::Down)?.keyval_zone;
    let presence = match &zone.stored {
        Some(stored) if store::limits()?.owes_report(stored.index) => Presence::Behind,
        _ if is_leaving => Presence::Leaving,
        _ => Presence::Level,
    };
    report.attend(presence, kept_until(zone)).await
}

impl Reporter {
    pub fn new(keyval_zone: Rc<KeyvalZone>, calendar: &'static Calendar) -> Self {
        Self {
            keyval_zone,
            calendar,
            waiting: RefCell::default(),
            prompt_letters: Cell::new(0),
            sleepers: RefCell::default(),
        }
    }

    fn note(&self, zone: &Zone, claim: &Claim<'_>, cost: u64, label: &str) {
        let Rule::Quota(quota) = claim.rule else {
            return;
        };
        let steered = claim.tag.steered.copied().unwrap_or_default();
        let (now, slides) = (nginx::clock().wall, zone.config.memory.slides);
        let add = |since: u64, end: u64, used: u64| {
            let usage = KeyUsage {
                label,
                is_overridden: steered.is_overridden,
                latest: WindowUsage {
                    end,
                    used,
                    limit: (!steered.is_off)
                        .then(|| stated_rule(claim).capacity() - steered.credit),
                    credit: steered.credit,
                    period: quota.period(),
                    history: History {
                        since,
                        ..History::default()
                    },
                },
                before: WindowUsage::default(),
                parts: Vec::from_iter(slides.then_some((end, used))),
            };
            self.add(zone, usage.to_entry(claim.id, self.calendar));
        };
        let reading = claim.reading;
        if cost == 0 || !claim.has_reading() || slides {
            add(now, quota.window_at(now).1, cost);
        } else if reading.window_end > now {
            add(reading.now, reading.window_end, cost);
        } else {
            // As in the counter, what it cost beyond its first charge goes to the next window.
            let first = cost.min(claim.hold.map_or(claim.needs, |_| 0));
            add(reading.now, reading.window_end, first);
            add(now, quota.window_at(now).1, cost - first);
        }
    }

    fn add(&self, zone: &Zone, row: KeyvalEntry) {
        if zone.stored.is_none() {
            return self.keyval_zone.add_row(&row);
        }
        let mut waiting = self.waiting.borrow_mut();
        let earlier = waiting.remove(&row.id);
        let earlier = earlier.unwrap_or(KeyvalEntry::removal(row.id, row.topic));
        let sum = earlier.plus(&row, nginx::clock().wall);
        waiting.extend((sum.expiry > 0).then_some((sum.id, sum)));
        let is_due = waiting.len() >= MAX_WAITING || self.prompt_letters.get() < PROMPT_LETTERS;
        drop(waiting);
        if is_due {
            self.prompt_letters.update(|count| count + 1);
            self.send_waiting(zone);
        }
    }

    fn can_send(zone: &Zone) -> bool {
        let link = zone.stored.as_ref().zip(store::limits().ok());
        link.is_some_and(|(it, limits)| !it.store.is_down() && limits.has_room_to_sweep(it.index))
    }

    fn send(&self, zone: &Zone, rows: &[KeyvalEntry]) {
        for rows in rows.chunks(ROWS_A_LETTER) {
            if let (Some(stored), Ok(limits)) = (&zone.stored, store::limits())
                && let Some(call) = self.keyval_zone.send_rows(rows)
            {
                limits.report(stored.index, &call);
            }
        }
    }

    fn send_waiting(&self, zone: &Zone) {
        let rows: Vec<_> = self.waiting.take().into_values().collect();
        if Self::can_send(zone) {
            self.send(zone, &rows);
        } else {
            rows.iter().for_each(|row| self.keyval_zone.add_row(row));
        }
    }

    /// What has waited on the node goes first, because it is older.
    pub fn send_all(&self, zone: &Zone) {
        self.keyval_zone
            .take_rows(|| Self::can_send(zone), |rows| self.send(zone, rows));
        self.send_waiting(zone);
    }

    /// Between two ticks of this worker, each of the others has sent its sums too.
    pub async fn next_tick(&self) -> Result<(), CallError> {
        task::reply(|done| {
            self.sleepers.borrow_mut().push(Box::new(|| done(Ok(()))));
            Ok(())
        })
        .await
    }

    /// Whether the list of the current or the previous window may lack something.
    pub async fn is_incomplete(&self, zone: &Zone, is_previous: bool) -> Result<bool, CallError> {
        let now = nginx::clock().wall;
        // A gap is kept for a window more than the current list shows it.
        let shown_until = window_end(zone, now).filter(|_| !is_previous);
        Ok(attend(zone, false).await? > shown_until.unwrap_or(now))
    }

    /// For a key that was forgiven, which lowers only what the previous window will list as spent.
    pub async fn clear(&self, id: u64) {
        let forgiven = |old: Option<&KeyvalEntry>| match old {
            Some(row) => row.forgiven(nginx::clock().wall),
            None => KeyvalEntry::removal(id, KeyUsage::TOPIC),
        };
        // The key is forgiven, whether or not the report learns of it.
        let _ = self.keyval_zone.update(id, KeyUsage::TOPIC, forgiven).await;
    }
}
