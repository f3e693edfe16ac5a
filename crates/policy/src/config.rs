//! From the words of directives to a checked configuration.
//!
//! A line may name a key or zone that is defined further down. So reading a line only checks and
//! keeps it; [`Directives::link`] resolves the names, and [`Block::merge`] inherits. Nothing
//! changes after that.

mod abuse;
mod allowance;
mod block;
mod counted;
mod field;
mod host;
pub mod jwt;
mod keep;
mod key;
mod limit;
mod llm;
pub mod params;
mod queue;
mod rejections;
pub mod secret;
mod settings;
mod usage;
mod warn;
mod zone;

pub use abuse::AbuseTable;
pub use allowance::Allowance;
pub use block::{Block, Surroundings, needs_prices};
pub use counted::{UsualSource, ZoneKey};
pub use field::Field;
pub use host::{Error, Host, Place, Result, Template, Variable, variable_name};
pub use keep::Keep;
pub use key::{Key, Keys, Source};
pub use limit::{Condition, Limit, Plan};
pub use llm::{Llm, PriceLists};
pub use params::Value;
pub use queue::{QueueTerms, Queueing};
pub use rejections::Rejections;
pub use secret::Keying;
pub use settings::{Headers, Level, Settings};
pub use usage::Usage;
pub use zone::{TableSpec, Zone};

use limit::LimitDirective;
use std::rc::Rc;
use usage::UsageDirective;
use zone::ZoneDirective;

/// The `limit_id_zone`, `limit_id` and `limit_id_usage` lines that have been read.
#[derive(Default)]
pub struct Directives {
    zones: Vec<ZoneDirective>,
    limits: Vec<LimitDirective>,
    usages: Vec<UsageDirective>,
}

/// Those lines with their names resolved.
#[derive(Default)]
pub struct Linked {
    /// By [`Zone::index`].
    pub zones: Vec<Rc<Zone>>,
    /// By [`Limit::position`]. A line that says `off` has no limit.
    limits: Vec<(LimitDirective, Option<Rc<Limit>>)>,
    usages: Vec<Usage>,
}

impl Directives {
    pub fn link(self, host: &impl Host, keys: &Keys, keying: &Keying) -> Result<Linked> {
        let zones = self.zones.into_iter().enumerate().map(|(index, line)| {
            let place = line.place.clone();
            line.link(host, index, keys, keying)
                .map(Rc::new)
                .map_err(|error| error.at(&place))
        });
        let zones: Vec<_> = zones.collect::<Result<_, _>>()?;
        let limits = self.limits.into_iter().enumerate().map(|(position, line)| {
            let limit = line
                .link(host, position, &zones, keys)
                .map_err(|error| error.at(&line.place))?;
            Ok((line, limit.map(Rc::new)))
        });
        let mut linked = Linked {
            limits: limits.collect::<Result<_>>()?,
            zones,
            usages: Vec::new(),
        };
        let usages = self.usages.iter().map(|it| it.link(host, &linked, keys));
        linked.usages = usages.collect::<Result<_>>()?;
        Ok(linked)
    }
}

impl Linked {
    /// One more than the last [`Limit::position`].
    pub fn positions(&self) -> usize {
        self.limits.len()
    }

    fn limits_on(&self, zone: &Zone) -> impl Iterator<Item = &Rc<Limit>> + Clone {
        let all = self.limits.iter().filter_map(|(_, limit)| limit.as_ref());
        all.filter(|it| it.zone.index == zone.index)
    }

    /// Whether some line has `forgive=` for the zone.
    pub fn has_forgive(&self, zone: &Zone) -> bool {
        self.limits_on(zone).any(|it| it.forgive.is_given())
    }
}
