//! `queue=`, and the parameters that go with it.

use super::params::{Param, Value};
use super::{Allowance, Host, Keys, Linked, Result, Variable, Zone, ZoneKey};
use limit_id_limiter::{
    clock::DAY,
    lock::Word,
    queue::Queue,
    queue::order::parse_weight,
    units::{duration, whole_number},
};

const MOST_WAITERS: u64 = 1_000_000;

#[derive(Clone)]
pub struct Queueing {
    /// Milliseconds.
    pub time: u64,
    pub fair: Option<ZoneKey>,
    pub weight: Value<u64>,
    pub max_queue: u64,
    /// Whether its limit is the zone's own fixed one.
    pub follows_zone: bool,
}

/// What all the lines that queue for a zone ask of it.
#[derive(Clone, Copy)]
pub struct QueueTerms {
    pub max_queue: u64,
    /// Then it also counts who holds the slots.
    pub is_fair: bool,
    /// The zone's, if it is fixed.
    pub limit: Option<u64>,
}

impl QueueTerms {
    /// For calls that wait for holds: the first in each key's line is called to try again.
    pub const FOR_HOLDS: Self = Self {
        max_queue: 10_000,
        is_fair: false,
        limit: Some(1),
    };

    /// The shared memory for so many waiters and holders.
    pub fn size_for(host: &impl Host, entries: u64) -> usize {
        let bytes = Queue::words_for(entries as usize) * size_of::<Word>();
        // nginx keeps a few pages for itself, and a few bytes for each of the others.
        bytes + bytes / 128 + host.min_zone_size() / 2
    }
}

impl Queueing {
    pub(super) fn read(
        host: &impl Host,
        zone: &Zone,
        keys: &Keys,
        params: [Option<Param<'_>>; 4],
        has_own_limit: bool,
    ) -> Result<Option<Self>> {
        let [Some(time), fair, weight, max_queue] = params else {
            return params
                .into_iter()
                .flatten()
                .next()
                .map_or(Ok(None), |param| Err(param.invalid("it needs queue=TIME")));
        };
        if let Some(weight) = weight.filter(|_| fair.is_none()) {
            return Err(weight.invalid("it needs fair=$key"));
        }
        let identity = |fair: Param<'_>| {
            if fair.value.contains('$') {
                ZoneKey::link(host, fair.value, keys, &zone.hasher)
            } else {
                Err(fair
                    .invalid("expected a variable that tells callers apart, such as fair=$user"))
            }
        };
        let count = |param: Param<'_>| {
            let count =
                whole_number(param.value).filter(|count| (1..=MOST_WAITERS).contains(count));
            count
                .ok_or_else(|| param.invalid(format!("expected a number from 1 to {MOST_WAITERS}")))
        };
        let no_time = || time.invalid("expected a time from 1ms to 1d, such as queue=5s");
        Ok(Some(Self {
            time: duration(time.value)
                .filter(|time| (1..=DAY).contains(time))
                .ok_or_else(no_time)?,
            fair: fair.map(identity).transpose()?,
            weight: weight.map_or(Ok(Value::Fixed(1)), |weight| {
                weight.value(host, parse_weight)
            })?,
            max_queue: max_queue.map_or(Ok(1000), count)?,
            follows_zone: !has_own_limit && zone.allowance.variable_word().is_none(),
        }))
    }

    pub(super) fn variables(&self) -> Vec<Variable> {
        self.fair
            .iter()
            .flat_map(ZoneKey::variables)
            .chain(self.weight.variables().iter().copied())
            .collect()
    }
}

impl Linked {
    /// `None` if no line queues for the zone.
    pub fn queue_terms(&self, host: &impl Host, zone: &Zone) -> Result<Option<QueueTerms>> {
        let lines = self
            .limits_on(zone)
            .filter_map(|limit| limit.queue.as_ref());
        let Some(max_queue) = lines.clone().map(|line| line.max_queue).max() else {
            return Ok(None);
        };
        let is_fair = lines.into_iter().any(|line| line.fair.is_some());
        let limit = if let Allowance::Concurrency(Value::Fixed(limit)) = zone.allowance {
            Some(limit)
        } else {
            None
        };
        let holders = limit.filter(|_| is_fair).unwrap_or(0);
        let needed = QueueTerms::size_for(host, max_queue + holders).div_ceil(1024);
        if zone.memory.size < needed * 1024 {
            let fault = format!(
                "the zone \"{}\" is too small for max_queue={max_queue}",
                zone.name
            );
            return Err(
                format!("{fault}: lower that, or give it a SIZE of at least {needed}k").into(),
            );
        }
        Ok(Some(QueueTerms {
            max_queue,
            is_fair,
            limit,
        }))
    }
}
