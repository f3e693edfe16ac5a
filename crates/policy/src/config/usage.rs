//! `limit_id_usage`: the zones in which a location shows callers their own standing.

use super::limit::LimitDirective;
use super::params::{duplicate, invalid};
use super::{Block, Directives, Error, Host, Keys, Limit, Linked, Place, Result, Zone};
use crate::answer::Scope;
use std::rc::Rc;

/// A line whose zones may not be defined yet.
pub(super) struct UsageDirective {
    place: Place,
    zones: Vec<String>,
}

#[derive(Clone)]
pub struct Usage {
    pub place: Place,
    /// One for each zone, in the order of their locks. Each [only reads](Limit::only_reads).
    pub limits: Vec<Rc<Limit>>,
}

impl Directives {
    pub fn read_usage(
        &mut self,
        host: &impl Host,
        block: &mut Block,
        words: &[&str],
    ) -> Result<()> {
        let mut zones = Vec::new();
        for word in words {
            let Some(name) = word.strip_prefix("zone=").map(str::to_owned) else {
                return Err(format!("unknown parameter \"{word}\": expected zone=NAME").into());
            };
            if zones.contains(&name) {
                return Err(format!("duplicate parameter \"{word}\"").into());
            }
            zones.push(name);
        }
        if zones.is_empty() {
            return Err("\"limit_id_usage\" needs zone=NAME".into());
        }
        if block.usage_line.replace(self.usages.len()).is_some() {
            return Err(duplicate("limit_id_usage"));
        }
        let place = host.place();
        self.usages.push(UsageDirective { place, zones });
        Ok(())
    }
}

impl UsageDirective {
    pub fn link(&self, host: &impl Host, linked: &Linked, keys: &Keys) -> Result<Usage> {
        let mut limits = Vec::new();
        for name in &self.zones {
            let limit = self.limit_on(name, host, linked, keys);
            limits.push(limit.map_err(|error| error.at(&self.place))?);
        }
        limits.sort_by(|a, b| a.zone.lock_order().cmp(&b.zone.lock_order()));
        let place = self.place.clone();
        Ok(Usage { place, limits })
    }

    /// `burst=` and `concurrent=` are a line's, so it goes by the first that enforces the zone.
    fn limit_on(
        &self,
        name: &str,
        host: &impl Host,
        linked: &Linked,
        keys: &Keys,
    ) -> Result<Rc<Limit>> {
        let bare = LimitDirective::bare(self.place.clone(), name);
        let bare = bare.link(host, linked.positions(), &linked.zones, keys)?;
        let bare = bare.ok_or_else(|| Error::from("\"limit_id_usage\" needs zone=NAME"))?;
        check(&bare.zone)?;
        let first = linked.limits_on(&bare.zone).min_by_key(|it| it.dry_run);
        Ok(first.map_or(&bare, Rc::as_ref).for_reading())
    }
}

fn check(zone: &Zone) -> Result<()> {
    let why = if zone.scope != Scope::Source {
        let scope = zone.scope.name();
        format!("it is a {scope} zone, and only a source zone's count is the caller's own")
    } else if zone.counted.reads_body() {
        "its KEY reads the body, and a GET has none".to_owned()
    } else {
        return Ok(());
    };
    Err(invalid(&format!("zone={}", zone.name), why))
}

impl Linked {
    /// Whether some `limit_id_usage` names the zone.
    pub fn has_usage(&self, zone: &Zone) -> bool {
        let mut limits = self.usages.iter().flat_map(|it| &it.limits);
        limits.any(|it| it.zone.index == zone.index)
    }
}
