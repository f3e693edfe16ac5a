//! Where one key stands in a zone, on this node or in the zone's store.

use super::naming::Candidate;
use super::preconditions::Tag;
use super::{Unanswered, problem};
use crate::keyval::{KeyvalZone, overrides};
use crate::limits::{Quotas, Zone};
use crate::nginx::{self, with_cycle};
use crate::{identity, task};
use limit_id_identity::Class;
use limit_id_limiter::{
    abuse::banned_until,
    clock::SECOND,
    keyval::{
        BanNote, CallerBlock, KeyUsage, KeyvalEntry, NEVER, Override, Replacement, Subject, Topic,
    },
    rule::{Quota, Unit},
    table::Entry,
};
use limit_id_policy::{
    claim::apart,
    config::{self, AbuseTable, ZoneKey},
    report::{self, Spending, date, id_text},
    steer::{Given, Steering},
};
use limit_id_store::CallError;
use serde_json::{Value, json};
use std::rc::Rc;

pub struct Standing {
    pub candidate: Candidate,
    pub counter: Option<Entry>,
    /// Also one that does not count against its limit.
    has_counter: bool,
    /// By calls that are still running.
    held: u64,
    pub steering: Steering,
    pub ban: Option<KeyvalEntry>,
    usage: Option<KeyvalEntry>,
    /// In a zone without a report.
    plan: Option<Quota<'static>>,
}

pub(super) fn is_down(zone: &Zone) -> Unanswered {
    problem(
        503,
        format!(
            "The store \"{}\" does not answer.",
            zone.config.store.as_deref().unwrap_or_default()
        ),
    )
}

async fn entry_in(
    keyval_zone: Option<&Rc<KeyvalZone>>,
    id: u64,
    topic: Topic,
) -> Result<Option<KeyvalEntry>, CallError> {
    if let Some(keyval_zone) = keyval_zone {
        keyval_zone.get(id, topic).await
    } else {
        Ok(None)
    }
}

pub fn given(zone: &Zone, id: u64) -> Given {
    with_cycle(|cycle| overrides(cycle, zone.overrides.as_ref())?.of(id))
        .flatten()
        .unwrap_or_default()
}

/// The quota that an override gives.
pub fn quota_of(zone: &config::Zone, replacement: Replacement<'_>) -> Option<Quota<'static>> {
    zone.allowance
        .replaced_by(replacement.limit, zone.unit())
        .ok()?
        .fixed_quota()
}

/// Of the window in which the zone counts a quota.
pub fn period_in(zone: &config::Zone, quota: Quota<'_>) -> u64 {
    if zone.memory.slides {
        quota.sliding()
    } else {
        quota
    }
    .period()
}

pub fn date_of(milliseconds: u64) -> Option<String> {
    (milliseconds != NEVER).then(|| date(milliseconds.div_ceil(SECOND)))
}

pub fn override_json(entry: &KeyvalEntry, unit: Unit) -> Option<Value> {
    let Override {
        terms: Replacement { limit, burst },
        set_at,
        note,
        ..
    } = entry.read()?;
    Some(json!({
        "limit": limit,
        "burst": burst.map(|it| report::amount(it, unit)),
        "note": note,
        "set_at": date(set_at),
        "ends_at": date_of(entry.expiry),
    }))
}

pub fn block_json(entry: &KeyvalEntry) -> Option<Value> {
    let Override {
        set_at,
        label,
        note,
        ..
    } = entry.read::<CallerBlock<'_>>()?.as_override;
    Some(
        json!({"label": label, "note": note, "set_at": date(set_at), "ends_at": date_of(entry.expiry)}),
    )
}

pub fn ban_json(entry: &KeyvalEntry) -> Option<Value> {
    let note = entry.read::<BanNote<'_>>()?;
    Some(json!({"ends_at": date_of(entry.expiry), "dry_run": note.is_dry_run}))
}

impl Standing {
    pub async fn of(zone: &Zone, candidate: Candidate) -> Result<Self, CallError> {
        let id = candidate.id;
        let (counter, held) = match &zone.stored {
            Some(stored) => {
                task::reply(|done| {
                    with_cycle(|it| stored.look_up(it, id, done)).unwrap_or(Err(CallError::Down))
                })
                .await?
            }
            None => (
                match &zone.generations {
                    Some(tables) => with_cycle(|cycle| tables.in_flight(cycle, id))
                        .filter(|&count| count > 0)
                        .map(Entry::InFlight),
                    None => zone
                        .memory
                        .with(|memory| memory.table.get(id, nginx::clock()))
                        .flatten(),
                },
                0,
            ),
        };
        let unlisted_ban = || {
            let until = with_cycle(|it| {
                banned_until(
                    &zone.abuse_table(it, AbuseTable::Bans)?.table,
                    id,
                    nginx::clock().wall,
                )
            })??;
            Some(KeyvalEntry::new(
                id,
                until,
                &BanNote {
                    label: "",
                    is_dry_run: false,
                },
            ))
        };
        let ban = entry_in(zone.bans.as_ref(), id, BanNote::TOPIC)
            .await?
            .or_else(unlisted_ban);
        let usage = entry_in(
            zone.reporter.as_ref().map(|it| &it.keyval_zone),
            id,
            KeyUsage::TOPIC,
        )
        .await?;
        let plans = zone.plans.as_ref().zip(zone.config.allowance.calendar());
        let plan =
            plans.and_then(|(plans, calendar)| with_cycle(|it| plans.get(it, id, calendar))?);
        let mut standing = Self {
            plan,
            candidate,
            has_counter: counter.is_some(),
            counter,
            // The store does not know of calls from before the zone had it.
            held: held.max(zone.holds.as_ref().map_or(0, |it| it.of(id))),
            steering: zone
                .overrides
                .as_ref()
                .map(|it| it.steering(id))
                .unwrap_or_default(),
            ban,
            usage,
        };
        if standing.quotas(&zone.config).given.is_some() {
            standing.read_counter(zone).await?;
        }
        Ok(standing)
    }

    pub fn quotas(&self, zone: &config::Zone) -> Quotas {
        let reported = || Some(self.usage()?.latest.quota(zone.allowance.calendar()?));
        let limit = self.steering.limit.as_ref().and_then(KeyvalEntry::read);
        Quotas {
            own: zone.allowance.fixed_quota().or_else(reported),
            given: limit.and_then(|it| quota_of(zone, it)),
        }
    }

    /// For a key of a quota zone, whose override may have a counter of its own.
    pub async fn read_counter(&mut self, zone: &Zone) -> Result<(), CallError> {
        let id = self.candidate.id;
        let counters = zone.counters(&[id, apart(id)]).await?;
        self.has_counter = counters.values().any(|it| !it.is_empty());
        self.counter = zone.counter_of(id, self.quotas(&zone.config), &counters);
        Ok(())
    }

    /// Whether a request has been counted under it, and is still remembered.
    pub fn is_seen(&self) -> bool {
        self.has_counter || self.held > 0 || self.ban.is_some() || self.usage.is_some()
    }

    pub fn is_known(&self) -> bool {
        self.is_seen() || self.steering != Steering::default()
    }

    pub fn tag(&self, zone: &Zone) -> Tag {
        Tag::of(&zone.config, self.candidate.id, &self.steering)
    }

    fn usage(&self) -> Option<KeyUsage<'_>> {
        self.usage.as_ref()?.read()
    }

    /// The best that is known for it, also where it was asked for by its hash.
    pub fn label(&self, zone: &Zone) -> String {
        let asked = self.candidate.label(self.is_seen());
        let id = self.candidate.id;
        // A caller's label names the key only where their ids agree.
        let block = self
            .steering
            .block
            .as_ref()
            .and_then(KeyvalEntry::read::<CallerBlock>);
        let kept = [
            asked.as_deref(),
            self.steering
                .own()
                .and_then(|it| Some(it.read::<Override>()?.label)),
            block
                .filter(|it| it.caller == id)
                .map(|it| it.as_override.label),
            self.usage().map(|it| it.label),
            self.ban
                .as_ref()
                .and_then(|it| Some(it.read::<BanNote>()?.label)),
        ]
        .map(Option::unwrap_or_default);
        let refused = zone
            .memory
            .with(|memory| memory.most_refused.read(0))
            .unwrap_or_default();
        let listed = refused
            .iter()
            .filter(|key| key.id == id)
            .filter_map(|key| key.label.as_deref());
        let mut labels = kept.into_iter().chain(listed);
        labels
            .find(|label| !label.is_empty() && !label.starts_with("hash:"))
            .map_or_else(|| id_text(id), str::to_owned)
    }

    /// The plan of its latest request, with `None` for `off`.
    fn plan(&self, zone: &config::Zone) -> Option<Option<Quota<'static>>> {
        if self.plan.is_some() {
            return Some(self.plan);
        }
        let latest = self
            .usage()
            .filter(|it| !it.is_overridden && zone.memory.has_plans)?
            .latest;
        Some(
            latest
                .limit
                .zip(zone.allowance.calendar())
                .map(|(_, calendar)| latest.quota(calendar)),
        )
    }

    /// Without its credit, where it is known.
    pub fn quota(&self, zone: &config::Zone) -> Option<Quota<'static>> {
        match self.steering.given().replacement() {
            Some(replacement) => quota_of(zone, replacement),
            None => zone.allowance.fixed_quota().or_else(|| self.plan(zone)?),
        }
    }

    fn limit(&self, zone: &config::Zone) -> Option<String> {
        match (
            self.steering.given().replacement(),
            self.plan(zone),
            self.counter,
        ) {
            (Some(replacement), ..) => Some(replacement.limit.to_owned()),
            (_, Some(plan), _) => {
                Some(plan.map_or("off".to_owned(), |quota| quota.written(zone.unit())))
            }
            (.., Some(Entry::Rate { pace, .. })) if zone.memory.has_plans => {
                pace.written(zone.unit())
            }
            _ => None,
        }
    }

    /// For a credential of a key with `confirm=`.
    fn is_confirmed(&self, zone: &config::Zone) -> Option<bool> {
        let ZoneKey::Key(key) = &zone.counted else {
            return None;
        };
        key.confirmed.as_ref()?;
        let is_there = |memory: &crate::memory::Memory<'_>| {
            memory
                .table
                .get(self.candidate.id, nginx::clock())
                .is_some()
        };
        with_cycle(|cycle| identity::confirmed(cycle, key).map(is_there))?
            .filter(|_| self.candidate.class == Some(Class::Sent))
    }

    pub fn to_json(&self, zone: &Zone) -> Value {
        let config = &*zone.config;
        let clock = nginx::clock();
        let unit = zone.config.unit();
        let spending = Spending::of(self.counter, clock);
        let (quota, given) = (self.quota(config), self.steering.given());
        let credit = quota.map_or(given.credit.amount, |it| {
            given.credit_in(period_in(config, it))
        });
        let remaining = quota.map(|it| (it.limit + credit).saturating_sub(spending.spent));
        let Steering {
            block,
            zone_block,
            limit,
            ..
        } = &self.steering;
        let mut json = spending.to_json(unit, clock);
        let more = json!({
            "zone": config.name,
            "type": config.allowance.kind().name(),
            "scope": config.scope.name(),
            "label": self.label(zone),
            "id": id_text(self.candidate.id),
            "read_as": self.candidate.reading(),
            "limit": self.limit(config).unwrap_or_else(|| config.written_limit.clone()),
            "remaining": remaining.map(|it| report::amount(it, unit)),
            "held": report::amount(self.held, unit),
            "credit": report::amount(credit, unit),
            "override": self.steering.own().and_then(|entry| override_json(entry, unit)),
            "set_aside": zone_block.as_ref().and(limit.as_ref()).and_then(|it| override_json(it, unit)),
            "block": block.as_ref().and_then(block_json),
            "seen": self.is_seen(),
            "etag": super::preconditions::etag([self.tag(zone)]),
            "ban": self.ban.as_ref().and_then(ban_json),
            "confirmed": self.is_confirmed(config),
        });
        super::paging::extend(&mut json, more);
        json
    }
}
