//! What the lists of keys, overrides and bans hold.

use super::keys::{ban_json, date_of, given, override_json, quota_of};
use super::paging::{List, Query, page};
use super::{Answer, problem};
use crate::keyval::KeyvalZone;
use crate::limits::Zone;
use crate::nginx;
use limit_id_limiter::keyval::{BanNote, KeyUsage, KeyvalEntry, Override, WindowUsage};
use limit_id_policy::{
    report::{self, Spending},
    steer::{BLOCKED, OFF},
};
use serde_json::{Value, json};
use std::rc::Rc;

pub(super) async fn keys(query: Query, zone: Rc<Zone>) -> Answer {
    if zone.reporter.is_none() {
        return Err(problem(
            409,
            "Only a quota zone with report_size= lists its keys.",
        ));
    }
    if zone.config.memory.slides && query.is_previous {
        return Err(problem(409, "A sliding window has no previous one."));
    }
    let keys = Keys {
        min: query.min,
        is_previous: query.is_previous,
    };
    page(keys, vec![zone], query).await
}

struct Keys {
    min: f64,
    is_previous: bool,
}

impl Keys {
    /// The window to list, and whether the key is blocked. The current window shows overrides and
    /// credit that came after the key's last request.
    fn window(&self, zone: &Zone, entry: &KeyvalEntry) -> Option<(WindowUsage, bool)> {
        let usage = entry.read::<KeyUsage<'_>>()?;
        let clock = nginx::clock();
        if self.is_previous {
            return Some((
                usage.previous(zone.config.allowance.calendar()?, clock.wall)?,
                false,
            ));
        }
        let mut spell = usage.current(clock.wall)?;
        let given = given(zone, entry.id);
        let quota = match given.replacement() {
            Some(replacement) if replacement.limit == OFF => Some(None),
            Some(replacement) => quota_of(&zone.config, replacement).map(Some),
            None => zone.config.allowance.fixed_quota().map(Some),
        };
        if let Some(quota) = quota {
            spell.limit = quota.map(|it| it.limit);
            spell.period = quota.map_or(spell.period, |it| it.period());
        }
        if zone.config.memory.slides && zone.stored.is_none() {
            spell.count = Spending::of(
                zone.memory
                    .with(|memory| memory.table.get(entry.id, clock))?,
                clock,
            )
            .spent;
        }
        Some((
            WindowUsage {
                credit: given.credit,
                ..spell
            },
            given.blocked_until().is_some(),
        ))
    }
}

fn share(spell: WindowUsage) -> Option<f64> {
    spell
        .limit
        .map(|limit| spell.count as f64 / (limit + spell.credit).max(1) as f64)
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
    ];

    fn keyval_zone(zone: &Zone) -> Option<&Rc<KeyvalZone>> {
        zone.reporter.as_ref().map(|reporter| &reporter.keyval_zone)
    }

    fn rank(&self, zone: &Zone, entry: &KeyvalEntry) -> Option<u64> {
        let (spell, _) = self.window(zone, entry)?;
        (spell.count > 0 && share(spell).unwrap_or(0.0) >= self.min).then_some(spell.count)
    }

    fn row<'e>(&self, zone: &Zone, entry: &'e KeyvalEntry, count: u64) -> Option<(&'e str, Value)> {
        let (spell, is_blocked) = self.window(zone, entry)?;
        let unit = zone.config.unit();
        let limit = match spell.limit {
            _ if is_blocked => BLOCKED.to_owned(),
            Some(_) => spell.quota(zone.config.allowance.calendar()?).written(unit),
            None => OFF.to_owned(),
        };
        let row = json!({
            "spent": report::amount(count, unit),
            "unit": unit.name(),
            "limit": limit,
            "credit": report::amount(spell.credit, unit),
            "share": share(WindowUsage { count, ..spell }).map(|share| (share * 1e4).floor() / 1e4),
            "window_ends_at": date_of(spell.end),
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
        entry.read::<Override<'_>>().map(|it| it.set_at)
    }

    fn row<'e>(&self, zone: &Zone, entry: &'e KeyvalEntry, _: u64) -> Option<(&'e str, Value)> {
        Some((
            entry.read::<Override<'_>>()?.label,
            override_json(entry, zone.config.unit())?,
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
