//! What a zone allows: `rate=`, `quota=` or `concurrent=`.

use super::params::{Param, Value};
use super::{Host, Result, Variable};
use limit_id_limiter::{
    clock::MINUTE,
    rule::{Calendar, Kind, Malformed, Quota, Rate, Unit, Window, parse_at_once},
};
use std::cell::RefCell;

pub(super) const LIMITS: &str = "rate=, quota= or concurrent=";

#[derive(Clone)]
pub enum Allowance {
    Rate(Value<Rate>),
    Quota(Value<Quota<'static>>, &'static Calendar),
    Concurrency(Value<u64>),
}

impl Allowance {
    pub fn kind(&self) -> Kind {
        match self {
            Self::Rate(_) => Kind::Rate,
            Self::Quota(..) => Kind::Quota,
            Self::Concurrency(_) => Kind::Concurrency,
        }
    }

    pub fn calendar(&self) -> Option<&'static Calendar> {
        if let Self::Quota(_, calendar) = self {
            Some(calendar)
        } else {
            None
        }
    }

    /// A fixed one of the same type.
    pub fn replaced_by(&self, text: &str, unit: Unit) -> Result<Self, Malformed> {
        Ok(match *self {
            Self::Rate(_) => Self::Rate(Value::Fixed(unit.read(text, Rate::parse)?)),
            Self::Quota(_, calendar) => Self::Quota(
                Value::Fixed(unit.read(text, |it| Quota::parse(it, calendar))?),
                calendar,
            ),
            Self::Concurrency(_) => Self::Concurrency(Value::Fixed(parse_at_once(text)?)),
        })
    }

    pub(super) fn may_outlast_a_minute(&self) -> bool {
        match self {
            Self::Rate(Value::Fixed(rate)) => rate.period > MINUTE,
            Self::Quota(Value::Fixed(quota), _) => quota.period() / 2 > MINUTE,
            Self::Rate(_) | Self::Quota(..) => true,
            Self::Concurrency(_) => false,
        }
    }

    pub fn fixed_quota(&self) -> Option<Quota<'static>> {
        if let Self::Quota(Value::Fixed(quota), _) = *self {
            Some(quota)
        } else {
            None
        }
    }

    pub fn variable_word(&self) -> Option<&str> {
        match self {
            Self::Rate(rate) => rate.variable_word(),
            Self::Quota(quota, _) => quota.variable_word(),
            Self::Concurrency(limit) => limit.variable_word(),
        }
    }

    pub(super) fn variables(&self) -> &[Variable] {
        match self {
            Self::Rate(rate) => rate.variables(),
            Self::Quota(quota, _) => quota.variables(),
            Self::Concurrency(limit) => limit.variables(),
        }
    }
}

pub(super) fn read_allowance(
    host: &impl Host,
    (name, unit): (&str, Unit),
    limits: [Option<Param<'_>>; 3],
    [tz, anchor]: [Option<Param<'_>>; 2],
) -> Result<Allowance> {
    if let Some(second) = limits.into_iter().flatten().nth(1) {
        return Err(second.invalid(format!("a zone has only one of {LIMITS}")));
    }
    let allowance = match limits {
        [Some(rate), ..] => Allowance::Rate(rate.value(host, |text| unit.read(text, Rate::parse))?),
        [_, Some(quota), _] => read_quota(host, quota, unit, [tz, anchor])?,
        [.., Some(concurrent)] => Allowance::Concurrency(read_concurrent(host, concurrent)?),
        _ => return Err(format!("the zone \"{name}\" needs one of {LIMITS}").into()),
    };
    let has_calendar = matches!(
        allowance,
        Allowance::Quota(
            Value::Variable(..)
                | Value::Fixed(Quota {
                    window: Window::Calendar(..) | Window::Anchored(..),
                    ..
                }),
            _
        )
    );
    let has_months = match allowance {
        Allowance::Quota(Value::Fixed(quota), _) => matches!(quota.window, Window::Anchored(..)),
        _ => has_calendar,
    };
    if let Some(anchor) = anchor.filter(|_| !has_months) {
        return Err(anchor.invalid("it needs a quota by calendar month, such as quota=1000/month"));
    }
    match tz {
        Some(tz) if !has_calendar => {
            Err(tz.invalid("it needs a calendar quota, such as quota=1000/day"))
        }
        _ => Ok(allowance),
    }
}

fn read_quota(
    host: &impl Host,
    param: Param<'_>,
    unit: Unit,
    [tz, anchor]: [Option<Param<'_>>; 2],
) -> Result<Allowance> {
    let unknown = |tz: Param<'_>| {
        tz.invalid("expected a name from the system's tzdata, such as Asia/Shanghai")
    };
    let calendar = tz.map_or(Ok(Calendar::utc()), |tz| {
        Calendar::named(tz.value).ok_or_else(|| unknown(tz))
    })?;
    let calendar = for_good(if anchor.is_some() {
        calendar.anchored()
    } else {
        calendar
    });
    match param.value(host, |text| {
        unit.read(text, |text| Quota::parse(text, calendar))
    })? {
        Value::Fixed(Quota { limit: 0, .. }) => Err(param.invalid(if unit == Unit::Usd {
            "expected more than 0"
        } else {
            "expected a count of at least 1"
        })),
        quota => Ok(Allowance::Quota(quota, calendar)),
    }
}

/// Rules refer to their calendar, and are copied freely. So a process keeps one of each time zone
/// for good.
fn for_good(calendar: Calendar) -> &'static Calendar {
    thread_local!(static KNOWN: RefCell<Vec<&'static Calendar>> = RefCell::default());
    KNOWN.with_borrow_mut(|known| {
        known
            .iter()
            .copied()
            .find(|&known| *known == calendar)
            .unwrap_or_else(|| {
                known.push(Box::leak(Box::new(calendar)));
                known[known.len() - 1]
            })
    })
}

pub(super) fn read_concurrent(host: &impl Host, param: Param<'_>) -> Result<Value<u64>> {
    match param.value(host, parse_at_once)? {
        Value::Fixed(0) => Err(param.invalid("expected at least 1")),
        limit => Ok(limit),
    }
}
