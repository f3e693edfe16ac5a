//! What one key has spent.

use crate::answer::Text;
use limit_id_limiter::{
    clock::{Clock, SECOND},
    rule::Unit,
    table::Entry,
};
use serde_json::{Value, json};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Spending {
    /// A whole count, rounded up.
    pub spent: u64,
    clears_in: Option<u64>,
}

impl Spending {
    pub fn of(entry: Option<Entry>, clock: Clock) -> Self {
        let spent = match entry {
            None => 0,
            Some(Entry::Rate { pace, debt }) => debt.div_ceil(pace.ticks_per_request()),
            Some(Entry::Quota { count, .. } | Entry::InFlight(count)) => count,
        };
        Self {
            spent,
            clears_in: entry.and_then(|entry| entry.clears_in(clock)),
        }
    }

    pub fn to_json(self, unit: Unit, clock: Clock) -> Value {
        json!({
            "spent": amount(self.spent, unit),
            "unit": unit.name(),
            "clears_in": self.clears_in.map(|wait| wait.div_ceil(SECOND)),
            "clears_at": self.clears_in.map(|wait| date(clock.wall.saturating_add(wait).div_ceil(SECOND))),
        })
    }
}

/// A count as a JSON number in its unit.
pub fn amount(count: u64, unit: Unit) -> Value {
    if unit.scale() == 1 {
        count.into()
    } else {
        (count as f64 / unit.scale() as f64).into()
    }
}

pub fn date(unix_seconds: u64) -> String {
    String::from_utf8_lossy(Text::new(&mut [0; 20]).date(unix_seconds).take()).into_owned()
}
