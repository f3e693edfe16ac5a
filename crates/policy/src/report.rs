//! What the API tells an operator: zones, stores and state files, as JSON or Prometheus text.

mod areas;
mod health;
mod metrics;
mod spending;

pub use areas::{Area, Room};
pub use health::AreaReport;
pub use spending::{Spending, amount, date};

use crate::answer::Scope;
use limit_id_identity::hash_label;
use limit_id_limiter::{
    keyval::Fill,
    queue::QueueReport,
    rule::{Kind, Unit},
    stats::{Refused, Status},
    table::{OnFull, TableFill},
};
use serde_json::{Value, json};

/// Named counts, such as the results of requests.
pub type Counts = Vec<(&'static str, u64)>;

#[derive(Default)]
pub struct Report {
    /// In milliseconds since 1970.
    pub now: u64,
    pub areas: Vec<AreaReport>,
    pub zones: Vec<ZoneReport>,
    pub confirmed: Vec<ConfirmedReport>,
    pub stores: Vec<StoreReport>,
    pub stored_zones: Vec<StoredZoneReport>,
    pub idempotency: Vec<IdempotencyReport>,
    pub state_files: Vec<StateReport>,
    /// With `limit_id_jwt`.
    pub tokens: Option<TokenReport>,
}

pub struct TokenReport {
    pub errors: Counts,
    pub key_sets: Vec<KeySetReport>,
}

/// Of keys from a URL.
pub struct KeySetReport {
    pub url: String,
    pub keys: u64,
    /// In milliseconds since 1970; 0 if never.
    pub fetched_at: u64,
    pub is_failing: bool,
    pub fetches: Counts,
}

pub struct ZoneReport {
    pub name: String,
    pub kind: Kind,
    pub scope: Scope,
    /// As the configuration has it, such as `5r/s` or `$plan_rate`.
    pub limit: String,
    /// Whether some place applies the zone in dry run.
    pub is_dry_run: bool,
    /// Whether some place enforces it.
    pub is_enforced: bool,
    pub store: Option<String>,
    /// In the order of [`Status::ALL`].
    pub requests: [u64; Status::ALL.len()],
    /// Of the rejected ones, those that no limit was the cause of.
    pub causes: Counts,
    /// The id of a constant KEY.
    pub shared_id: Option<u64>,
    pub slides: bool,
    pub on_full: OnFull,
    pub overrides: Option<Fill>,
    /// With `report_size=`.
    pub report: Option<Fill>,
    pub usage: TableFill,
    pub most_refused: Vec<Refused>,
    pub metered: Option<MeteredReport>,
    pub queue: Option<QueueReport>,
    /// What the queue would have done with the requests of a dry run.
    pub dry_run_queue: Option<QueueReport>,
    /// The milliseconds by which a rate has delayed requests, and would have in a dry run.
    pub delays: [u64; 2],
    /// When the totals began, in milliseconds since 1970.
    pub since: u64,
    /// With `limit_id_usage`, how often callers have read their standing.
    pub usage_reads: Option<u64>,
    pub warn: Option<WarnReport>,
    /// As the configuration has it, such as `$billing_day`.
    pub anchor: Option<String>,
    /// With `ban=`.
    pub bans: Option<Counts>,
    /// With `distinct=`, the marks of its values.
    pub values: Option<TableFill>,
}

/// Of a zone with `warn=`.
pub struct WarnReport {
    pub shares: Vec<u64>,
    /// That this node has given.
    pub warnings: u64,
}

/// Of a zone with `unit=`.
pub struct MeteredReport {
    pub unit: Unit,
    /// What all calls that have ended were charged, as a count.
    pub charged: u64,
    pub calls: Counts,
    /// Those that were billed for something without a price.
    pub unpriced: u64,
}

/// The credentials that a key with `confirm=` or `rejections=` knows.
pub struct ConfirmedReport {
    pub key: String,
    pub usage: TableFill,
    pub rejections: Option<RejectionsReport>,
}

pub struct RejectionsReport {
    /// The application's answers of 401 and 403.
    pub counted: u64,
    /// Of credentials that were not accepted.
    pub refusals: Counts,
}

pub struct StoreReport {
    pub name: String,
    pub is_up: bool,
    pub on_error: &'static str,
    pub calls: Counts,
}

/// Of a zone of any kind that has `store=`.
pub struct StoredZoneReport {
    pub name: String,
    pub store: String,
    /// Whether nodes with another `limit_id_secret` have a zone of this name there.
    pub has_other_secret: bool,
}

pub struct IdempotencyReport {
    pub name: String,
    pub store: Option<String>,
    pub records: u64,
    pub used_bytes: u64,
    pub capacity_bytes: u64,
    pub requests: Counts,
}

pub struct StateReport {
    /// The zone, or the key with its `$`.
    pub name: String,
    /// When the file was last known to be up to date, in milliseconds since 1970; 0 if never.
    pub saved_at: u64,
    pub failures: u64,
    /// Why its directory will lose it.
    pub fault: Option<String>,
}

impl Report {
    pub fn to_json(&self) -> Value {
        let rejections = |it: &RejectionsReport| json!({"counted": it.counted, "requests": object(&it.refusals)});
        let confirmed = |key: &ConfirmedReport| {
            let rejections = key.rejections.as_ref().map(rejections);
            json!({"key": key.key, "keys": usage_json(key.usage), "rejections": rejections})
        };
        let store = |store: &StoreReport| {
            let zones = self.stored_zones.iter();
            let apart = zones.filter(|it| it.has_other_secret && it.store == store.name);
            let apart = Value::from_iter(apart.map(|it| &*it.name));
            json!({"name": store.name, "up": store.is_up, "on_error": store.on_error, "calls": object(&store.calls), "other_secret": apart})
        };
        let state_file = |file: &StateReport| {
            let saved_at = (file.saved_at > 0).then(|| spending::date(file.saved_at / 1000));
            json!({"name": file.name, "saved_at": saved_at, "failures": file.failures, "fault": file.fault})
        };
        let key_set = |set: &KeySetReport| {
            let fetched_at = (set.fetched_at > 0).then(|| date(set.fetched_at / 1000));
            json!({"url": set.url, "keys": set.keys, "fetched_at": fetched_at, "failing": set.is_failing, "fetches": object(&set.fetches)})
        };
        let tokens = |it: &TokenReport| json!({"errors": object(&it.errors), "key_sets": Value::from_iter(it.key_sets.iter().map(key_set))});
        json!({
            "health": self.health_json(),
            "tokens": self.tokens.as_ref().map(tokens),
            "zones": Value::from_iter(self.zones.iter().map(ZoneReport::to_json)),
            "confirmed": Value::from_iter(self.confirmed.iter().map(confirmed)),
            "stores": Value::from_iter(self.stores.iter().map(store)),
            "idempotency": Value::from_iter(self.idempotency.iter().map(IdempotencyReport::to_json)),
            "state_files": Value::from_iter(self.state_files.iter().map(state_file)),
        })
    }
}

impl ZoneReport {
    fn results(&self) -> Counts {
        let name = |status| match status {
            Status::Passed => "passed",
            Status::DelayedDryRun => "delayed_dry_run",
            Status::RejectedDryRun => "rejected_dry_run",
            Status::Delayed => "delayed",
            Status::Rejected => "rejected",
        };
        Status::ALL
            .map(name)
            .into_iter()
            .zip(self.requests)
            .collect()
    }

    pub fn to_json(&self) -> Value {
        let refused = |key: &Refused| {
            let id = id_text(key.id);
            // A destination is somebody's address, even when it came from a trusted variable.
            let text = key
                .label
                .as_ref()
                .filter(|_| self.scope != Scope::Destination);
            let (label, start) = (
                text.filter(|_| !key.is_cut).unwrap_or(&id),
                text.filter(|_| key.is_cut),
            );
            json!({"label": label, "label_start": start, "id": id, "refused": key.count, "dry_run": key.dry_runs, "seconds_ago": key.idle / 1000})
        };
        json!({
            "name": self.name,
            "type": self.kind.name(),
            "scope": self.scope.name(),
            "limit": self.limit,
            "unit": self.metered.as_ref().map_or(Unit::Requests, |it| it.unit).name(),
            "llm": self.metered.as_ref().map(|it| json!({"charged": amount(it.charged, it.unit), "calls": object(&it.calls), "unpriced": it.unpriced})),
            "queue": self.queue.as_ref().map(queue_json),
            "dry_run_queue": self.dry_run_queue.as_ref().map(queue_json),
            "delay_seconds": {"delayed": seconds(self.delays[0]), "delayed_dry_run": seconds(self.delays[1])},
            "since": date(self.since / 1000),
            "usage_reads": self.usage_reads,
            "warn": self.warn.as_ref().map(|it| json!({"shares": it.shares, "warnings": it.warnings})),
            "anchor": self.anchor,
            "bans": self.bans.as_ref().map(object),
            "values": self.values.map(usage_json),
            "dry_run": self.is_dry_run,
            "enforced": self.is_enforced,
            "store": self.store,
            "requests": object(&self.results()),
            "rejected_for": object(&self.causes),
            "sliding": self.slides,
            "on_full": if self.on_full == OnFull::Refuse { "refuse" } else { "evict" },
            "shared_id": self.shared_id.map(id_text),
            "overrides": self.overrides.map(fill_json),
            "report": self.report.map(fill_json),
            "keys": usage_json(self.usage),
            "most_refused": Value::from_iter(self.most_refused.iter().map(refused)),
        })
    }
}

impl IdempotencyReport {
    fn to_json(&self) -> Value {
        json!({
            "name": self.name,
            "store": self.store,
            "records": self.records,
            "used_bytes": self.used_bytes,
            "capacity_bytes": self.capacity_bytes,
            "requests": object(&self.requests),
        })
    }
}

/// The `hash:` label that any key also answers to. Unlike a user's name, it is safe in a URL.
pub fn id_text(id: u64) -> String {
    String::from_utf8_lossy(&hash_label(id)).into_owned()
}

fn seconds(milliseconds: u64) -> f64 {
    milliseconds as f64 / 1000.0
}

fn queue_json(queue: &QueueReport) -> Value {
    let p95 = queue.bound_of(95).map(seconds);
    json!({"depth": queue.depth, "waits": object(&queue.results), "wait_seconds": seconds(queue.waited), "p95_seconds": p95})
}

fn usage_json(usage: TableFill) -> Value {
    json!({"live": usage.live, "capacity": usage.capacity, "forgotten": usage.forgotten})
}

fn fill_json(fill: Fill) -> Value {
    json!({"entries": fill.entries, "used_bytes": fill.used_bytes, "capacity_bytes": fill.capacity_bytes, "no_room": fill.misses})
}

fn object(counts: &Counts) -> Value {
    counts.iter().copied().collect()
}
