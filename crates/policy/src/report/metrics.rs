//! The Prometheus text format. No series is about one key, so their number is fixed by the
//! configuration.

use super::{Counts, Report, TokenReport, ZoneReport, seconds};
use limit_id_limiter::queue::BOUNDS;
use std::fmt::Display;

impl Report {
    pub fn to_prometheus(&self) -> String {
        let mut metrics = Metrics(String::new());
        self.write_health(&mut metrics);
        self.write_zones(&mut metrics);
        self.write_metered(&mut metrics);
        self.write_queues(&mut metrics);
        self.write_abuse(&mut metrics);
        self.write_quotas(&mut metrics);
        self.write_keyvals(&mut metrics);
        self.write_confirmed(&mut metrics);
        self.tokens
            .iter()
            .for_each(|tokens| tokens.write(&mut metrics));
        self.write_stores(&mut metrics);
        self.write_idempotency(&mut metrics);
        self.write_state_files(&mut metrics);
        metrics.0
    }

    fn write_health(&self, metrics: &mut Metrics) {
        let checks = self.checks();
        metrics.about("subject", &checks, |it| it.subject).series(
            "health",
            "0 if all is well, 1 for a warning, 2 for trouble.",
            |it| vec![(format!(",check=\"{}\"", it.name), it.severity() as u8)],
        );
        metrics
            .about("subject", &self.areas, |it| &it.owner)
            .series(
                "area_used_ratio",
                "How full an area of shared memory is.",
                |it| {
                    vec![(
                        format!(",area=\"{}\"", it.area.name),
                        it.room.percent() as f64 / 100.0,
                    )]
                },
            );
    }

    fn write_zones(&self, metrics: &mut Metrics) {
        let mut zones = metrics.about("zone", &self.zones, |zone| &zone.name);
        zones.by_result(
            "requests_total",
            "Requests that the zone decided on.",
            |zone| zone.results(),
        );
        zones.series(
            "rejected_total",
            "Rejected requests that were not over their limit.",
            |zone| {
                zone.causes
                    .iter()
                    .map(|&(cause, count)| (format!(",cause=\"{cause}\""), count))
                    .collect()
            },
        );
        zones.each("keys", "Keys that have spent something.", |zone| {
            zone.usage.live
        });
        zones.each(
            "keys_capacity",
            "Keys that the zone has room for.",
            |zone| zone.usage.capacity,
        );
        zones.each(
            "forgotten_keys_total",
            "Live keys that were forgotten to make room.",
            |zone| zone.usage.forgotten,
        );
    }

    fn write_metered(&self, metrics: &mut Metrics) {
        let mut zones = metrics.zones(self, |zone| zone.metered.as_ref());
        zones.by_result(
            "llm_calls_total",
            "Calls to models, by how they were charged.",
            |it| it.calls.clone(),
        );
        zones.series(
            "llm_charged_total",
            "What those calls were charged.",
            |it| {
                vec![(
                    format!(",unit=\"{}\"", it.unit.name()),
                    super::amount(it.charged, it.unit),
                )]
            },
        );
        zones.each(
            "llm_unpriced_total",
            "Calls that were billed for something that has no price.",
            |it| it.unpriced,
        );
    }

    fn write_queues(&self, metrics: &mut Metrics) {
        metrics
            .zones(self, |zone| zone.dry_run_queue.as_ref())
            .by_result(
                "queue_dry_run_waits_total",
                "An estimate of how the waits of a dry run would have ended.",
                |it| it.results.clone(),
            );
        let mut zones = metrics.zones(self, |zone| zone.queue.as_ref());
        zones.each("queue_depth", "Requests that wait for a slot.", |it| {
            it.depth
        });
        zones.by_result(
            "queue_waits_total",
            "Waits for a slot, by how they ended.",
            |it| it.results.clone(),
        );
        zones.introduce(
            "queue_wait_seconds",
            "histogram",
            "How long those waits took.",
        );
        zones.samples("queue_wait_seconds_bucket", |it| {
            let bounds = BOUNDS
                .iter()
                .map(|&bound| seconds(bound).to_string())
                .chain(["+Inf".to_owned()]);
            let up_to = |(last, bound)| {
                (
                    format!(",le=\"{bound}\""),
                    it.buckets.iter().take(last + 1).sum::<u64>(),
                )
            };
            bounds.enumerate().map(up_to).collect()
        });
        zones.samples("queue_wait_seconds_sum", |it| {
            vec![(String::new(), seconds(it.waited))]
        });
        zones.samples("queue_wait_seconds_count", |it| {
            vec![(String::new(), it.buckets.iter().sum::<u64>())]
        });
    }

    fn write_abuse(&self, metrics: &mut Metrics) {
        metrics.zones(self, |zone| zone.bans.as_ref()).by_result(
            "bans_total",
            "Bans that were due.",
            |it| it.clone(),
        );
        let mut zones = metrics.zones(self, |zone| zone.values.as_ref());
        zones.each(
            "forgotten_values_total",
            "Values of distinct= that were forgotten to make room.",
            |it| it.forgotten,
        );
    }

    fn write_quotas(&self, metrics: &mut Metrics) {
        metrics.zones(self, |zone| zone.warn.as_ref()).each(
            "warnings_total",
            "Times that a key has passed a share of warn=.",
            |it| it.warnings,
        );
        metrics.zones(self, |zone| zone.usage_reads.as_ref()).each(
            "usage_reads_total",
            "Times that limit_id_usage has shown a caller its standing.",
            |it| *it,
        );
    }

    fn write_keyvals(&self, metrics: &mut Metrics) {
        let mut zones = metrics.zones(self, |zone| zone.overrides.as_ref());
        zones.each(
            "overrides",
            "Overrides and credits that the zone holds.",
            |it| it.entries,
        );
        zones.each(
            "overrides_no_room_total",
            "Overrides and credits that found no room.",
            |it| it.misses,
        );
        let mut zones = metrics.zones(self, |zone| zone.report.as_ref());
        zones.each(
            "report_no_room_total",
            "Times that a key did not fit the usage report.",
            |it| it.misses,
        );
    }

    fn write_confirmed(&self, metrics: &mut Metrics) {
        let mut keys = metrics.about("variable", &self.confirmed, |key| &key.key);
        keys.each(
            "confirmed_credentials",
            "Credentials that the application has accepted.",
            |key| key.usage.live,
        );
        keys.each(
            "confirmed_credentials_capacity",
            "Credentials that there is room for.",
            |key| key.usage.capacity,
        );
        keys.each(
            "forgotten_credentials_total",
            "Credentials forgotten to make room.",
            |key| key.usage.forgotten,
        );
        let keys = self.confirmed.iter();
        let bounded = keys.filter_map(|key| Some((&*key.key, key.rejections.as_ref()?)));
        let mut keys = metrics.named("variable", bounded);
        keys.each(
            "credential_rejections_total",
            "Requests whose credential got 401 or 403.",
            |it| it.counted,
        );
        keys.by_result(
            "unaccepted_requests_total",
            "Requests refused because their address had spent its rejections.",
            |it| it.refusals.clone(),
        );
    }

    fn write_stores(&self, metrics: &mut Metrics) {
        let mut stores = metrics.about("store", &self.stores, |store| &store.name);
        stores.each("store_up", "1 while the store answers.", |store| {
            store.is_up.into()
        });
        stores.by_result("store_calls_total", "Calls to the store.", |store| {
            store.calls.clone()
        });
        metrics
            .about("zone", &self.stored_zones, |zone| &zone.name)
            .series(
                "store_other_secret",
                "1 while nodes with another secret use a zone of this name in the store.",
                |zone| {
                    vec![(
                        format!(",store=\"{}\"", zone.store),
                        u8::from(zone.has_other_secret),
                    )]
                },
            );
    }

    fn write_idempotency(&self, metrics: &mut Metrics) {
        let mut zones = metrics.about("zone", &self.idempotency, |zone| &zone.name);
        zones.by_result(
            "idempotency_requests_total",
            "Requests for an idempotency zone.",
            |zone| zone.requests.clone(),
        );
        zones.each(
            "idempotency_records",
            "Records that the zone holds.",
            |zone| zone.records,
        );
        zones.each(
            "idempotency_used_bytes",
            "Memory that the records take.",
            |zone| zone.used_bytes,
        );
        zones.each(
            "idempotency_capacity_bytes",
            "Memory that records may take.",
            |zone| zone.capacity_bytes,
        );
    }

    fn write_state_files(&self, metrics: &mut Metrics) {
        let mut files = metrics.about("zone", &self.state_files, |file| &file.name);
        files.each(
            "state_saved_timestamp_seconds",
            "When the file was last up to date.",
            |file| file.saved_at / 1000,
        );
        files.each(
            "state_failures_total",
            "Saves of the state file that failed.",
            |file| file.failures,
        );
        files.each(
            "state_at_risk",
            "Whether the state directory cannot be used, or is on tmpfs.",
            |file| file.fault.is_some().into(),
        );
    }
}

impl TokenReport {
    fn write(&self, metrics: &mut Metrics) {
        metrics.about("reason", &self.errors, |it| it.0).each(
            "token_errors_total",
            "Requests whose token did not verify.",
            |it| it.1,
        );
        let mut sets = metrics.about("url", &self.key_sets, |set| &set.url);
        sets.each("jwt_keys", "Keys that a URL has given.", |set| set.keys);
        sets.each(
            "jwt_fetched_timestamp_seconds",
            "When they were last fetched.",
            |set| set.fetched_at / 1000,
        );
        sets.by_result("jwt_fetches_total", "Fetches of keys.", |set| {
            set.fetches.clone()
        });
    }
}

struct Metrics(String);

/// Families with one series, or one for each result, per item.
struct About<'a, T> {
    text: &'a mut String,
    items: Vec<(String, &'a T)>,
}

impl Metrics {
    fn about<'a, T>(
        &'a mut self,
        label: &str,
        items: &'a [T],
        name: fn(&T) -> &str,
    ) -> About<'a, T> {
        self.named(label, items.iter().map(|item| (name(item), item)))
    }

    /// About a part that only some zones have.
    fn zones<'a, T>(
        &'a mut self,
        report: &'a Report,
        part: fn(&ZoneReport) -> Option<&T>,
    ) -> About<'a, T> {
        let zones = report.zones.iter();
        self.named(
            "zone",
            zones.filter_map(|zone| Some((&*zone.name, part(zone)?))),
        )
    }

    fn named<'a, T>(
        &'a mut self,
        label: &str,
        items: impl Iterator<Item = (&'a str, &'a T)>,
    ) -> About<'a, T> {
        let labelled = |(name, item): (&str, _)| {
            let name = name
                .replace('\\', r"\\")
                .replace('"', "\\\"")
                .replace('\n', r"\n");
            (format!("{label}=\"{name}\""), item)
        };
        About {
            text: &mut self.0,
            items: items.map(labelled).collect(),
        }
    }
}

impl<T> About<'_, T> {
    fn each(&mut self, name: &str, help: &str, value: fn(&T) -> u64) {
        self.series(name, help, |item| vec![(String::new(), value(item))]);
    }

    fn by_result(&mut self, name: &str, help: &str, counts: fn(&T) -> Counts) {
        let labelled = |(result, count)| (format!(",result=\"{result}\""), count);
        self.series(name, help, |item| {
            counts(item).into_iter().map(labelled).collect()
        });
    }

    /// Each of an item's values comes with its further labels.
    fn series<V: Display>(
        &mut self,
        name: &str,
        help: &str,
        values: impl Fn(&T) -> Vec<(String, V)>,
    ) {
        self.introduce(
            name,
            if name.ends_with("_total") {
                "counter"
            } else {
                "gauge"
            },
            help,
        );
        self.samples(name, values);
    }

    fn samples<V: Display>(&mut self, name: &str, values: impl Fn(&T) -> Vec<(String, V)>) {
        for (label, item) in &self.items {
            for (more, value) in values(item) {
                *self.text += &format!("limit_id_{name}{{{label}{more}}} {value}\n");
            }
        }
    }

    fn introduce(&mut self, name: &str, kind: &str, help: &str) {
        if !self.items.is_empty() {
            *self.text +=
                &format!("# HELP limit_id_{name} {help}\n# TYPE limit_id_{name} {kind}\n");
        }
    }
}
