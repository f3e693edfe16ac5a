//! What the lists of keys, overrides and bans hold.

use super::keys::{ban_json, date_of, given, override_json, period_in, quota_of};
use super::paging::{List, Query, page};
use super::{Answer, problem};
use crate::keyval::KeyvalZone;
use crate::limits::{Counters, Quotas, Zone};
use crate::nginx;
use limit_id_limiter::keyval::{BanNote, KeyUsage, KeyvalEntry, Override, Subject, WindowUsage};
use limit_id_policy::claim::apart;
use limit_id_policy::{
    report::{self, Spending},
    steer::{BLOCKED, OFF, override_in},
};
use limit_id_store::CallError;
use serde_json::{Value, json};
use std::cell::RefCell;
use std::rc::Rc;

/// So many of a page's keys that have spent more than they have used are read again.
const MAX_DOUBTS: usize = 100;
/// The first may come at once, and a letter takes time to land.
const TICKS_TO_CATCH_UP: usize = 3;

pub(super) async fn keys(query: Query, zone: Rc<Zone>) -> Answer {
    let Some(reporter) = &zone.reporter else {
        return Err(problem(
            409,
            "Only a quota zone with report_size= lists its keys.",
        ));
    };
    if zone.config.memory.slides && query.is_previous {
        return Err(problem(409, "A sliding window has no previous one."));
    }
    let keys = Keys {
        min: query.min,
        is_previous: query.is_previous,
        is_by_share: query.is_by_share,
        counters: RefCell::default(),
        doubts: RefCell::default(),
    };
    reporter.send_all(&zone);
    page(keys, vec![zone], query).await
}

struct Keys {
    min: f64,
    is_previous: bool,
    is_by_share: bool,
    /// Of the keys at hand. The current window's `spent` is read from them.
    counters: RefCell<Counters>,
    /// The ids and `spent` of listed keys that have spent more than they have used.
    doubts: RefCell<Vec<(u64, u64)>>,
}

/// A key in the window that is listed.
struct Row {
    window: WindowUsage,
    spent: u64,
    is_blocked: bool,
}

impl Row {
    fn share(&self) -> Option<f64> {
        let WindowUsage { limit, credit, .. } = self.window;
        limit.map(|limit| self.spent as f64 / (limit + credit).max(1) as f64)
    }
}

impl Keys {
    /// The current window shows overrides and credit that came after the key's last request.
    fn read(&self, zone: &Zone, entry: &KeyvalEntry) -> Option<Row> {
        let usage = entry.read::<KeyUsage<'_>>()?;
        let (clock, calendar) = (nginx::clock(), zone.config.allowance.calendar()?);
        if self.is_previous {
            let window = usage.previous(calendar, clock.wall)?;
            return Some(Row {
                window,
                spent: window.used.saturating_sub(window.history.forgiven),
                is_blocked: false,
            });
        }
        let mut window = usage.current(clock.wall)?;
        let given = given(zone, entry.id);
        let quotas = Quotas {
            own: zone
                .config
                .allowance
                .fixed_quota()
                .or(Some(window.quota(calendar))),
            given: given
                .replacement()
                .and_then(|it| quota_of(&zone.config, it)),
        };
        let quota = match given.replacement() {
            Some(replacement) if replacement.limit == OFF => Some(None),
            Some(_) => quotas.given.map(Some),
            None => zone.config.allowance.fixed_quota().map(Some),
        };
        if let Some(quota) = quota {
            window.limit = quota.map(|it| it.limit);
            window.period = quota.map_or(window.period, |it| it.period());
        }
        window.credit = match given.blocked_until() {
            Some(_) => given.credit.amount,
            None => given.credit_in(period_in(&zone.config, window.quota(calendar))),
        };
        let counter = zone.counter_of(entry.id, quotas, &self.counters.borrow());
        Some(Row {
            window,
            spent: Spending::of(counter, clock).spent,
            is_blocked: given.blocked_until().is_some(),
        })
    }
}

impl List for Keys {
    const NAME: &str = "keys";
    const COLUMNS: &[&str] = &[
        "spent",
        "unit",
        "limit",
        "credit",
        "share",
        "window_ends_at",
        "used",
    ];

    fn keyval_zone(zone: &Zone) -> Option<&Rc<KeyvalZone>> {
        zone.reporter.as_ref().map(|reporter| &reporter.keyval_zone)
    }

    async fn prepare(&self, zone: &Zone, ids: &[u64], is_for_rank: bool) -> Result<(), CallError> {
        if !self.is_previous && (!is_for_rank || self.is_by_share || self.min > 0.0) {
            let overridden = ids
                .iter()
                .filter(|&&id| given(zone, id).replacement().is_some());
            let ids: Vec<_> = overridden
                .map(|&id| apart(id))
                .chain(ids.iter().copied())
                .collect();
            self.counters.replace(zone.counters(&ids).await?);
        }
        Ok(())
    }

    async fn is_incomplete(&self, zone: &Zone, _: bool) -> Result<bool, CallError> {
        let reporter = zone.reporter.as_ref().ok_or(CallError::Down)?;
        reporter.is_incomplete(zone, self.is_previous).await
    }

    /// A request is spent as it starts and used as it ends, so a row has a moment to catch up.
    async fn shows_gap(&self, zone: &Zone) -> Result<bool, CallError> {
        let reporter = zone.reporter.as_ref().ok_or(CallError::Down)?;
        let mut doubts = self.doubts.take();
        for _ in 0..TICKS_TO_CATCH_UP {
            if doubts.is_empty() {
                break;
            }
            reporter.next_tick().await?;
            let ids = Vec::from_iter(doubts.iter().map(|&(id, _)| id));
            self.counters.replace(zone.counters(&ids).await?);
            for (id, spent) in std::mem::take(&mut doubts) {
                let entry = reporter.keyval_zone.get(id, KeyUsage::TOPIC).await?;
                let row = entry.and_then(|entry| self.read(zone, &entry));
                // A refund may have lowered what it had spent.
                if row.is_some_and(|row| row.window.used < spent.min(row.spent)) {
                    doubts.push((id, spent));
                }
            }
        }
        Ok(!doubts.is_empty())
    }

    fn rank(&self, zone: &Zone, entry: &KeyvalEntry) -> Option<u64> {
        let row = self.read(zone, entry).filter(|row| row.window.used > 0)?;
        let rank = if self.is_by_share {
            // The bits of numbers from 0 up are in their order. Keys without a limit come last.
            row.share().map_or(0, |share| share.to_bits() + 1)
        } else {
            row.window.used
        };
        (row.share().unwrap_or(0.0) >= self.min).then_some(rank)
    }

    fn row<'e>(&self, zone: &Zone, entry: &'e KeyvalEntry, _: u64) -> Option<(&'e str, Value)> {
        let row = self.read(zone, entry)?;
        let (window, unit) = (row.window, zone.config.unit());
        let mut doubts = self.doubts.borrow_mut();
        // An override's window may hold several of the key's own.
        if row.spent > window.used
            && doubts.len() < MAX_DOUBTS
            && given(zone, entry.id).replacement().is_none()
        {
            doubts.push((entry.id, row.spent));
        }
        let limit = match window.limit {
            _ if row.is_blocked => BLOCKED.to_owned(),
            Some(_) => window
                .quota(zone.config.allowance.calendar()?)
                .written(unit),
            None => OFF.to_owned(),
        };
        let row = json!({
            "spent": report::amount(row.spent, unit),
            "used": report::amount(window.used, unit),
            "unit": unit.name(),
            "limit": limit,
            "credit": report::amount(window.credit, unit),
            "share": row.share().map(|share| (share * 1e4).floor() / 1e4),
            "window_ends_at": date_of(window.end),
        });
        Some((entry.read::<KeyUsage<'_>>()?.label, row))
    }
}

/// The latest first.
pub struct Overrides;

impl List for Overrides {
    const NAME: &str = "overrides";
    const COLUMNS: &[&str] = &["limit", "burst", "set_at", "ends_at", "note"];

    fn keyval_zone(zone: &Zone) -> Option<&Rc<KeyvalZone>> {
        zone.overrides.as_ref()
    }

    fn rank(&self, _: &Zone, entry: &KeyvalEntry) -> Option<u64> {
        // A key may have a block and a limit of the same second, and each needs its own place.
        let entry = override_in(entry)?;
        Some(2 * entry.read::<Override<'_>>()?.set_at + u64::from(entry.is_block()))
    }

    fn row<'e>(&self, zone: &Zone, entry: &'e KeyvalEntry, _: u64) -> Option<(&'e str, Value)> {
        Some((
            entry.read_on_any_topic::<Override<'_>>()?.label,
            override_json(&override_in(entry)?, zone.config.unit())?,
        ))
    }
}

/// The one that ends last first.
pub struct Bans;

impl List for Bans {
    const NAME: &str = "bans";
    const COLUMNS: &[&str] = &["ends_at", "dry_run"];

    fn keyval_zone(zone: &Zone) -> Option<&Rc<KeyvalZone>> {
        zone.bans.as_ref()
    }

    fn rank(&self, _: &Zone, entry: &KeyvalEntry) -> Option<u64> {
        Some(entry.expiry)
    }

    fn row<'e>(&self, _: &Zone, entry: &'e KeyvalEntry, _: u64) -> Option<(&'e str, Value)> {
        Some((entry.read::<BanNote<'_>>()?.label, ban_json(entry)?))
    }
}
