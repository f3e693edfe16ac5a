//! Where one key stands in a zone, on this node or in the zone's store.

use super::naming::{self, Candidate};
use super::{Answer, Unanswered, problem};
use crate::keyval::{KeyvalZone, overrides};
use crate::limits::Zone;
use crate::nginx::{self, with_cycle};
use crate::{identity, task};
use limit_id_identity::Class;
use limit_id_limiter::{
    abuse::banned_until,
    clock::SECOND,
    keyval::{BanNote, KeyUsage, KeyvalEntry, NEVER, Override, Replacement, Subject, Topic},
    rule::{Quota, Unit},
    table::Entry,
};
use limit_id_policy::{
    config::{self, AbuseTable, ZoneKey},
    report::{self, Spending, date, id_text},
    steer::Given,
};
use limit_id_store::CallError;
use serde_json::{Value, json};
use std::rc::Rc;

pub struct Standing {
    pub candidate: Candidate,
    pub counter: Option<Entry>,
    /// By calls that are still running.
    held: u64,
    pub given: Given,
    pub ban: Option<KeyvalEntry>,
    usage: Option<KeyvalEntry>,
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

pub(super) async fn look_up(zone: Rc<Zone>, candidates: Vec<Candidate>) -> Answer {
    let standings = likeliest(&zone, candidates)
        .await
        .map_err(|_| is_down(&zone))?;
    Ok(standings[0].to_json(&zone).into())
}

/// Leaves out a zone with a constant KEY, which counts no value.
pub(super) async fn look_up_everywhere(zones: Vec<Rc<Zone>>, text: Vec<u8>) -> Answer {
    let mut found = Vec::new();
    let mut unreachable = Vec::new();
    for zone in zones
        .iter()
        .filter(|zone| !matches!(zone.config.counted, ZoneKey::Constant(_)))
    {
        match likeliest(zone, naming::of_text(&zone.config, &text)).await {
            Ok(standings) => found.push((zone, standings)),
            Err(_) => unreachable.push(&zone.config.name),
        }
        task::next_turn().await;
    }
    // What one zone knows says how to read the text in the others.
    let all = found.iter().flat_map(|(_, all)| all);
    let known = all.filter(|it| it.is_known()).map(|it| &it.candidate);
    let is_user = known.clone().any(|it| it.class == Some(Class::User));
    let known: Vec<_> = known.map(|it| it.id).collect();
    let mut keys = Vec::new();
    for (zone, standings) in &mut found {
        standings.retain(|it| {
            !is_user || it.candidate.class != Some(Class::Sent) || known.contains(&it.candidate.id)
        });
        for it in standings.iter_mut() {
            it.candidate.is_guess &= !known.contains(&it.candidate.id);
        }
        let surest = standings
            .iter()
            .position(|it| known.contains(&it.candidate.id));
        let shown = match surest {
            Some(index) => &standings[index..=index],
            None if standings.first().is_some_and(|it| it.candidate.is_sure) => &standings[..1],
            None => standings,
        };
        keys.extend(shown.iter().map(|it| it.to_json(zone)));
    }
    Ok(json!({"keys": keys, "unreachable": unreachable}).into())
}

/// The first candidate that the zone has counted and those with an override, or else all of them.
pub async fn likeliest(
    zone: &Zone,
    candidates: Vec<Candidate>,
) -> Result<Vec<Standing>, CallError> {
    let mut all = Vec::new();
    for candidate in candidates {
        all.push(Standing::of(zone, candidate).await?);
    }
    let counted = all
        .iter()
        .position(Standing::is_counted)
        .map(|index| all.remove(index));
    if counted.is_some() || all.iter().any(Standing::is_known) {
        all.retain(|it| it.given.replacement.is_some());
    }
    Ok(counted.into_iter().chain(all).collect())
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

pub fn ban_json(entry: &KeyvalEntry) -> Option<Value> {
    let note = entry.read::<BanNote<'_>>()?;
    Some(json!({"ends_at": date_of(entry.expiry), "dry_run": note.is_dry_run}))
}

impl Standing {
    async fn of(zone: &Zone, candidate: Candidate) -> Result<Self, CallError> {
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
        Ok(Self {
            candidate,
            counter,
            // The store does not know of calls from before the zone had it.
            held: held.max(zone.holds.as_ref().map_or(0, |it| it.of(id))),
            given: given(zone, id),
            ban,
            usage,
        })
    }

    fn is_counted(&self) -> bool {
        self.counter.is_some() || self.held > 0 || self.ban.is_some() || self.usage.is_some()
    }

    fn is_known(&self) -> bool {
        self.is_counted() || self.given.replacement.is_some()
    }

    fn usage(&self) -> Option<KeyUsage<'_>> {
        self.usage.as_ref()?.read()
    }

    /// The best that is known for it, also where it was asked for by its hash.
    pub fn label(&self, zone: &Zone) -> String {
        let asked = self.candidate.label(self.is_known());
        let id = self.candidate.id;
        let replacement = self.given.replacement.as_ref();
        let kept = [
            Some(&*asked),
            replacement.and_then(|it| Some(it.read::<Override>()?.label)),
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

    /// Its plan as the report has seen it, with `None` for `off`.
    fn plan(&self, zone: &config::Zone) -> Option<Option<Quota<'static>>> {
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
        match self.given.replacement() {
            Some(replacement) => quota_of(zone, replacement),
            None => zone.allowance.fixed_quota().or_else(|| self.plan(zone)?),
        }
    }

    fn limit(&self, zone: &config::Zone) -> Option<String> {
        match (self.given.replacement(), self.plan(zone), self.counter) {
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
        let remaining = self
            .quota(config)
            .map(|quota| (quota.limit + self.given.credit).saturating_sub(spending.spent));
        let replacement = self.given.replacement.as_ref();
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
            "credit": report::amount(self.given.credit, unit),
            "override": replacement.and_then(|entry| override_json(entry, unit)),
            "ban": self.ban.as_ref().and_then(ban_json),
            "confirmed": self.is_confirmed(config),
        });
        super::paging::extend(&mut json, more);
        json
    }
}
