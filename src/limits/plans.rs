//! The quota that each key's latest request had by its plan. A look-up has no request to ask, and a
//! counter has no room for it. A zone with `report_size=` knows it from its report instead.

use super::Zone;
use crate::health::Health;
use crate::memory::{self, SharedTable};
use crate::nginx::{self, Conf, Cycle, Request};
use limit_id_limiter::{
    rule::{Calendar, Kind, Quota, Rule},
    table::OnFull,
};
use limit_id_policy::{
    claim::Claim,
    config::{self, Keep, Keying, Result, TableSpec},
    report::Area,
};

/// A key has two marks: its limit plus one under its id, and its period under its id with these
/// bits flipped.
const PERIOD: u64 = 0x5bd1_e995_9e37_79b8;

pub struct Plans(SharedTable);

impl Plans {
    /// `None` where no look-up needs them.
    pub(super) fn share(
        conf: &mut Conf<'_>,
        keying: &Keying,
        zone: &config::Zone,
    ) -> Result<Option<Self>> {
        let TableSpec {
            size,
            kind,
            unit,
            has_plans,
            ..
        } = zone.memory;
        let is_served = conf.main_conf::<Health>().is_served;
        if !(is_served && has_plans && kind == Kind::Quota && zone.report_size.is_none()) {
            return Ok(None);
        }
        let name = format!("{}/plans-{}", zone.name, unit.name());
        let spec = TableSpec::plain(2 * size, Kind::Quota, OnFull::Evict, Keep::Off);
        let area = Some((&*zone.name, Area::PLANS));
        Ok(Some(Self(memory::share(conf, keying, &name, &spec, area)?)))
    }

    pub fn get<'c>(&self, cycle: Cycle<'_>, id: u64, calendar: &'c Calendar) -> Option<Quota<'c>> {
        let (table, now) = (&self.0.get(cycle)?.table, nginx::clock().wall);
        let (limit, period) = (table.mark(id, now)?.0, table.mark(id ^ PERIOD, now)?.0);
        Some(Quota::of_period(limit - 1, period, calendar))
    }
}

#[inline(never)]
pub(super) fn note<'r>(request: Request<'r>, claim: &Claim<'r>) -> Option<()> {
    let plans = Zone::of(request, &claim.tag.limit.zone).plans.as_ref()?;
    let (Rule::Quota(quota), steered) =
        (claim.rule, claim.tag.steered.copied().unwrap_or_default())
    else {
        return None;
    };
    if steered.is_overridden || steered.is_off || !claim.has_reading() {
        return None;
    }
    let (table, now) = (&plans.0.get(request.cycle())?.table, nginx::clock().wall);
    // A sliding window's counts outlast its reading's end.
    let end = claim.reading.window_end
        + if claim.tag.limit.zone.memory.slides {
            quota.length()
        } else {
            0
        };
    let marks = [
        (claim.id, quota.limit - steered.credit + 1),
        (claim.id ^ PERIOD, quota.period()),
    ];
    for (id, count) in marks {
        if table
            .mark(id, now)
            .is_none_or(|old| old.0 != count || old.1 < end)
        {
            table.set_mark(id, (count, end), now, nginx::process());
        }
    }
    Some(())
}
