//! A zone's `sliding`, `distinct=`, `ban=` and `report_size=`, and the tables of marks beside it.

use super::params::{Param, Value};
use super::{Allowance, Host, Keep, Result, TableSpec};
use limit_id_limiter::{
    abuse::Ban,
    clock::DAY,
    rule::{Kind, Unit, Window},
    table::OnFull,
    units::duration,
};

pub(super) struct AbuseParams {
    pub distinct: Option<String>,
    pub ban: Option<Ban>,
    pub report_size: Option<usize>,
    pub warn: Vec<u64>,
    pub anchor: Option<Value<u8>>,
}

/// A table of marks beside a zone's own.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum AbuseTable {
    Bans,
    Values,
    /// The highest share of `warn=` that each key has had a warning for.
    Warnings,
    /// With `anchor=`, each key's day and the end of its latest window.
    Anchors,
}

impl AbuseTable {
    pub const ALL: [Self; 4] = [Self::Bans, Self::Values, Self::Warnings, Self::Anchors];

    pub fn name(self) -> &'static str {
        ["bans", "values", "warnings", "anchors"][self as usize]
    }

    pub fn memory(self, host: &impl Host, zone: &TableSpec) -> TableSpec {
        let (size, on_full) = match self {
            Self::Bans => ((zone.size / 2).max(host.min_zone_size()), OnFull::Refuse),
            Self::Values | Self::Warnings => (zone.size, OnFull::Evict),
            // A mark outlasts its key's counter by nearly a month.
            Self::Anchors => (2 * zone.size, OnFull::Evict),
        };
        let state = match (self, &zone.state) {
            // These end with the zone's window.
            (Self::Values | Self::Warnings, Keep::Brief) => Keep::Brief,
            (_, state) => state.beside(self.name()),
        };
        TableSpec::plain(size, Kind::Quota, on_full, state)
    }
}

impl AbuseParams {
    pub fn read(
        allowance: &mut Allowance,
        unit: Unit,
        params: [Option<Param<'_>>; 3],
        lease: Option<Param<'_>>,
    ) -> Result<Self> {
        let [sliding, distinct, ban] = params;
        if let Some(param) = params.into_iter().flatten().find(|_| lease.is_some()) {
            return Err(param
                .invalid("the store must see each request for it, so it does not go with lease"));
        }
        match (sliding, &mut *allowance) {
            (None, _) | (_, Allowance::Quota(Value::Variable(..), _)) => {}
            (_, Allowance::Quota(Value::Fixed(quota), _))
                if matches!(quota.window, Window::FromFirstRequest(_)) =>
            {
                *quota = quota.sliding()
            }
            (Some(sliding), _) => {
                return Err(sliding.invalid("it needs a quota over a time, such as quota=100/1h"));
            }
        }
        match distinct {
            Some(it) if allowance.kind() != Kind::Quota || unit.is_metered() => {
                Err(it.invalid("it needs a quota without unit="))
            }
            Some(it) if !it.value.contains('$') => {
                Err(it.invalid("expected a variable, such as distinct=$account"))
            }
            _ => Ok(Self {
                distinct: distinct.map(|it| it.value.to_owned()),
                ban: ban.map(|ban| read_ban(ban, allowance.kind())).transpose()?,
                report_size: None,
                warn: Vec::new(),
                anchor: None,
            }),
        }
    }

    pub fn abuse_tables(&self) -> impl Iterator<Item = AbuseTable> {
        [
            self.ban.map(|_| AbuseTable::Bans),
            self.distinct.as_ref().map(|_| AbuseTable::Values),
            self.warn.first().map(|_| AbuseTable::Warnings),
            self.anchor.as_ref().map(|_| AbuseTable::Anchors),
        ]
        .into_iter()
        .flatten()
    }
}

fn read_ban(param: Param<'_>, kind: Kind) -> Result<Ban> {
    if kind == Kind::Concurrency {
        return Err(param.invalid("only rate and quota zones have it"));
    }
    let time = |text| duration(text).filter(|time| (1..=3650 * DAY).contains(time));
    let ban = match param.value.split_once("..") {
        None => time(param.value).map(|time| Ban { time, max: 0 }),
        Some((first, max)) => time(first)
            .zip(time(max))
            .filter(|(time, max)| time <= max)
            .map(|(time, max)| Ban { time, max }),
    };
    ban.ok_or_else(|| {
        param.invalid("expected a time up to 10y, or a first and a longest one, such as ban=10m or ban=10m..1d")
    })
}
