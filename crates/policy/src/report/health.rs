//! What is wrong on a node, or about to be. The page, the API and the alerts all show this.

use super::{Area, KeySetReport, Report, Room, StateReport, StoreReport, StoredZoneReport};
use limit_id_limiter::clock::{MINUTE, SECOND};
use serde_json::{Value, json};

pub struct AreaReport {
    /// A zone, a store, or a key with its `$`.
    pub owner: String,
    pub area: Area,
    pub room: Room,
    /// Whether it has lost something, and has not had room since.
    pub is_losing: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Severity {
    Ok,
    Warning,
    Trouble,
}

impl Severity {
    fn name(self) -> &'static str {
        ["ok", "warning", "trouble"][self as usize]
    }
}

/// The configuration alone decides which checks there are.
pub struct Check<'r> {
    pub subject: &'r str,
    pub name: &'static str,
    /// Those that it bears on.
    zones: Vec<&'r str>,
    finding: Finding,
}

type Finding = Option<(Severity, String)>;

impl Check<'_> {
    pub fn severity(&self) -> Severity {
        self.finding.as_ref().map_or(Severity::Ok, |it| it.0)
    }
}

impl Report {
    pub fn checks(&self) -> Vec<Check<'_>> {
        let stores = self.stores.iter().map(|it| self.check_store(it));
        let key_sets = self.tokens.iter().flat_map(|it| &it.key_sets);
        let files = self.state_files.iter();
        stores
            .chain(self.stored_zones.iter().map(check_secret))
            .chain(self.areas.iter().map(check_area))
            .chain(key_sets.map(check_key_set))
            .chain(files.map(|it| check_state_file(it, self.now)))
            .collect()
    }

    pub fn health_json(&self) -> Value {
        let mut checks = self.checks();
        checks.sort_by_key(|it| std::cmp::Reverse(it.severity()));
        let finding = |check: &Check<'_>| {
            let (severity, text) = check.finding.as_ref()?;
            Some(
                json!({"severity": severity.name(), "subject": check.subject, "check": check.name, "zones": check.zones, "text": text}),
            )
        };
        let area = |it: &AreaReport| json!({"subject": it.owner, "area": it.area.name, "holds": it.area.holds, "used": it.room.used, "capacity": it.room.capacity, "lost": it.room.lost});
        json!({
            "status": checks.first().map_or(Severity::Ok, Check::severity).name(),
            "findings": Value::from_iter(checks.iter().filter_map(finding)),
            "areas": Value::from_iter(self.areas.iter().map(area)),
        })
    }

    fn check_store<'r>(&'r self, store: &'r StoreReport) -> Check<'r> {
        let zones = self.stored_zones.iter().filter(|it| it.store == store.name);
        let zones = Vec::from_iter(zones.map(|it| &*it.name));
        let describe = || {
            let enforced = self.zones.iter().filter(|it| it.is_enforced);
            let names = enforced.map(|it| &*it.name).filter(|it| zones.contains(it));
            let effect = match store.on_error {
                "deny" => "requests get 503",
                "allow" => "requests pass without a limit",
                _ => "this node counts alone",
            };
            match &*Vec::from_iter(names).join(", ") {
                "" => format!("The store \"{}\" is down.", store.name),
                names => format!(
                    "The store \"{}\" is down, so {effect} in {names}.",
                    store.name
                ),
            }
        };
        Check {
            subject: &store.name,
            name: "store",
            finding: (!store.is_up).then(|| (Severity::Trouble, describe())),
            zones,
        }
    }
}

fn check_secret(zone: &StoredZoneReport) -> Check<'_> {
    let StoredZoneReport { name, store, .. } = zone;
    let describe = || {
        format!(
            "The zone {name} is also in use in the store \"{store}\" under another limit_id_secret, \
         so those nodes count apart from this one."
        )
    };
    Check {
        subject: name,
        name: "secret",
        zones: vec![name],
        finding: zone
            .has_other_secret
            .then(|| (Severity::Warning, describe())),
    }
}

fn check_area(report: &AreaReport) -> Check<'_> {
    let AreaReport {
        owner: name,
        area,
        room,
        ..
    } = report;
    let Area {
        owner,
        holds,
        when_full,
        cure,
        ..
    } = area;
    let percent = room.percent();
    let finding = if report.is_losing || percent >= 99 {
        let text =
            format!("The {owner} {name} has no room for more {holds}, so {when_full}. {cure}");
        Some((Severity::Trouble, text))
    } else if room.is_nearly_full() {
        let text = format!(
            "The {owner} {name} is {percent}% full of {holds}. Without room, {when_full}. {cure}"
        );
        Some((Severity::Warning, text))
    } else {
        None
    };
    Check {
        subject: name,
        name: area.name,
        zones: Vec::from_iter((*owner == "zone").then_some(&**name)),
        finding,
    }
}

fn check_key_set(set: &KeySetReport) -> Check<'_> {
    let url = &set.url;
    let finding = if set.keys == 0 {
        let text = format!("No keys have come from {url}, so its tokens do not verify.");
        Some((Severity::Trouble, text))
    } else if set.is_failing {
        let text = format!("{url} gives no keys now. The last ones stay.");
        Some((Severity::Warning, text))
    } else {
        None
    };
    Check {
        subject: url,
        name: "key_url",
        zones: Vec::new(),
        finding,
    }
}

fn check_state_file(file: &StateReport, now: u64) -> Check<'_> {
    let (name, age) = (&*file.name, now.saturating_sub(file.saved_at));
    // A process that hangs counts no failure.
    let is_stale = file.failures > 0 && age > 15 * SECOND || file.saved_at > 0 && age > 2 * MINUTE;
    let finding = if is_stale {
        let text = format!("The state file of {name} cannot be saved. The error log says why.");
        Some((Severity::Trouble, text))
    } else {
        file.fault.clone().map(|text| (Severity::Warning, text))
    };
    // A fault of the directory is nobody's own.
    let zone = name.split('/').next().filter(|_| is_stale);
    Check {
        subject: name,
        name: "state_file",
        zones: Vec::from_iter(zone),
        finding,
    }
}
