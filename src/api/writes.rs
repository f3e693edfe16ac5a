//! Forgiving, overriding and crediting a key. All that the answer needs is read first, so that no
//! failure follows a change.

use super::keys::{Standing, period_in};
use super::lookup::{self, Search};
use super::naming::Fit;
use super::preconditions::{Preconditions, has_changed, unwritten};
use super::{Answer, Reply, problem};
use crate::keyval::Unwritten;
use crate::limits::{Quotas, Zone};
use crate::nginx::{self, with_cycle};
use crate::state;
use crate::task;
use limit_id_identity::Escaped;
use limit_id_limiter::{
    clock::SECOND,
    keyval::{BanNote, Credit, KeyvalEntry, MAX_LABEL, NEVER, Override, Replacement, Subject},
    rule::{Kind, MAX_COUNT, Quota, Window},
    table,
};
use limit_id_policy::claim::apart;
use limit_id_policy::steer::{BLOCKED, NewCredit, NewOverride, OFF, Steering, credit_in};
use serde_json::Value;

pub const NOT_KEPT: &str = "A restart of nginx will end this, because the zone has no store= and no state file: see state= and limit_id_state_path.";
pub const NOT_SEEN: &str = "This key was never seen, or not lately: no request is counted under it. Check that it is the right one.";
const STILL_BANNED: &str = "The key's ban stands until it ends or is forgiven.";
const STILL_BLOCKED: &str = "The caller's block stands until it ends: see /blocks.";

/// Each has its note.
pub enum Write {
    Forgive(String),
    Override(NewOverride),
    EndOverride(String),
    Credit(NewCredit),
}

impl Write {
    /// For the log, with the note.
    fn deed(&self, zone: &Zone) -> Answer<(String, &str)> {
        let kind = zone.config.allowance.kind();
        Ok(match self {
            Self::Forgive(_) if kind == Kind::Concurrency => {
                return Err(problem(
                    409,
                    "A concurrency zone has nothing to forgive: its slots return as requests end.",
                ));
            }
            Self::Credit(_) if kind != Kind::Quota => {
                return Err(problem(
                    409,
                    format!(
                        "Only a quota takes credit, and this is a {} zone.",
                        kind.name()
                    ),
                ));
            }
            Self::Forgive(note) => ("forgave a key".to_owned(), note),
            Self::Override(new) => (format!("set a key's limit to \"{}\"", new.limit), &new.note),
            Self::EndOverride(note) => ("ended a key's override".to_owned(), note),
            Self::Credit(NewCredit { amount, note }) => {
                let size = zone.config.unit().written(amount.unsigned_abs());
                if *amount > 0 {
                    (format!("gave a key {size} in credit"), note)
                } else {
                    (format!("took {size} of a key's credit back"), note)
                }
            }
        })
    }
}

pub(super) async fn apply(search: Search, write: Write, preconditions: Preconditions) -> Answer {
    let zone = &*search.0;
    let config = &*zone.config;
    let (deed, note) = write.deed(zone)?;
    let mut standing = lookup::likeliest(&search, Fit::Possible).await?;
    if !preconditions.covers(standing.tag(zone)) {
        return Err(has_changed());
    }
    let (label, is_seen, ids) = (
        standing.label(zone),
        standing.is_seen(),
        [standing.candidate.id],
    );
    let mut changed = if let Write::Forgive(_) = write {
        let checked = preconditions.check(zone, &ids).await?;
        if !checked.is_repeat {
            forgive(zone, &mut standing)
                .await
                .map_err(|why| unwritten(zone, why))?;
            // The key is forgiven, whether or not a repeat will know.
            _ = preconditions.steer(zone, &ids, |_, _| Ok(())).await;
        }
        checked
    } else {
        if let Write::Override(new) = &write {
            let given = config.allowance.replaced_by(&new.limit, config.unit());
            let quotas = Quotas {
                given: given.ok().and_then(|it| it.fixed_quota()),
                ..standing.quotas(config)
            };
            // Nothing reads that counter unless the override is then set.
            let carried = zone.carry_into_override(ids[0], quotas).await;
            carried.map_err(|why| unwritten(zone, why.into()))?;
        }
        let change = |id, steering: &mut Steering| {
            match &write {
                Write::Override(new) => set_override(id, steering, new, &label),
                Write::Credit(new) => {
                    steering.credit = credited(zone, &standing, steering, new.amount)?
                }
                _ if steering.zone_block.is_some() => steering.zone_block = None,
                _ => steering.limit = None,
            }
            Ok(())
        };
        preconditions.steer(zone, &ids, change).await?
    };
    standing.steering = changed.steerings.pop().unwrap_or_default();
    if config.allowance.kind() == Kind::Quota
        && matches!(write, Write::Override(_) | Write::EndOverride(_))
    {
        // The change is made, whether or not the answer can tell of the new limit's counter.
        _ = standing.read_counter(zone).await;
    }

    let mut json = standing.to_json(zone);
    json["label"] = label.as_str().into();
    json["seen"] = is_seen.into();
    let is_lasting = matches!(write, Write::Override(_) | Write::Credit(_));
    if is_lasting {
        json["survives_restart"] = is_kept(zone).into();
    }
    json["warning"] = warning(&[
        (
            !is_seen && !changed.is_repeat && !matches!(write, Write::EndOverride(_)),
            NOT_SEEN,
        ),
        (is_lasting && !is_kept(zone), NOT_KEPT),
        (is_lasting && standing.ban.is_some(), STILL_BANNED),
        (standing.steering.block.is_some(), STILL_BLOCKED),
    ]);
    let deed = format!("{deed} in the zone \"{}\"", config.name);
    Ok(done(
        lookup::with_etag(json, [standing.tag(zone)]),
        changed.is_repeat,
        &deed,
        note,
        label,
    ))
}

/// Whether its overrides outlast a restart.
pub fn is_kept(zone: &Zone) -> bool {
    let name = format!("{}/overrides", zone.config.name);
    zone.config.store.is_some() || with_cycle(|cycle| state::is_kept(cycle, &name)) == Some(true)
}

/// The sentences that hold.
pub fn warning(all: &[(bool, &str)]) -> Value {
    let texts: Vec<_> = all
        .iter()
        .filter_map(|&(holds, text)| holds.then_some(text))
        .collect();
    (!texts.is_empty()).then(|| texts.join(" ")).into()
}

/// Has a write logged, or marks it as a repeat.
pub(super) fn done(
    mut reply: Reply,
    is_repeat: bool,
    deed: &str,
    note: &str,
    label: String,
) -> Reply {
    // `Escaped` cuts a long text short.
    let note: String = note
        .as_bytes()
        .chunks(100)
        .map(|part| Escaped(part).to_string())
        .collect();
    if is_repeat {
        reply
            .headers
            .push(("Idempotent-Replayed", "true".to_owned()));
    } else if note.is_empty() {
        reply.log = Some((deed.to_owned(), label));
    } else {
        reply.log = Some((format!("{deed}, note: \"{note:.1200}\""), label));
    }
    reply
}

async fn clear(zone: &Zone, id: u64) -> Result<(), Unwritten> {
    if let Some(stored) = &zone.stored {
        let ask = |deadline| task::reply(move |done| stored.forgive(id, deadline, done));
        let deadline = ask(0).await? + stored.store.timeout;
        match ask(deadline).await {
            Ok(time) if time <= deadline => {}
            Err(failure) if failure.may_have_run() => return Err(Unwritten::Unknown),
            _ => return Err(Unwritten::NoStore),
        }
    }
    with_cycle(|cycle| zone.forgive(cycle, id));
    Ok(())
}

async fn forgive(zone: &Zone, standing: &mut Standing) -> Result<(), Unwritten> {
    let id = standing.candidate.id;
    clear(zone, id).await?;
    if zone.config.allowance.kind() == Kind::Quota {
        clear(zone, apart(id)).await.or(Err(Unwritten::Unknown))?;
    }
    standing.counter = None;
    if let Some(bans) = &zone.bans
        && standing.ban.take().is_some()
    {
        // The ban is lifted, whether or not the list learns of it.
        let _ = bans
            .update(id, BanNote::TOPIC, |_| {
                KeyvalEntry::removal(id, BanNote::TOPIC)
            })
            .await;
    }
    if let Some(reporter) = &zone.reporter {
        reporter.clear(id).await;
    }
    Ok(())
}

/// A limit also ends a block in this zone, which is an override too.
fn set_override(id: u64, steering: &mut Steering, new: &NewOverride, label: &str) {
    let now = nginx::clock().wall;
    let is_shown = label.len() <= MAX_LABEL && !label.starts_with("hash:");
    let replacement = Override {
        terms: Replacement {
            limit: &new.limit,
            burst: new.burst,
        },
        set_at: now / SECOND,
        label: if is_shown { label } else { "" },
        note: &new.note,
    };
    let entry = KeyvalEntry::new(id, new.ttl.map_or(NEVER, |ttl| now + ttl), &replacement);
    if entry.is_block() {
        steering.zone_block = Some(entry);
    } else {
        (steering.zone_block, steering.limit) = (None, Some(entry));
    }
}

/// No more is taken back than the key has.
fn credited(
    zone: &Zone,
    standing: &Standing,
    steering: &Steering,
    amount: i64,
) -> Answer<Option<KeyvalEntry>> {
    let id = standing.candidate.id;
    let old = credit_in(steering.credit.as_ref());
    if amount < 0 {
        let amount = old.amount.saturating_add_signed(amount);
        let entry = steering.credit.as_ref().filter(|_| amount > 0);
        return Ok(entry.map(|it| KeyvalEntry::new(id, it.expiry, &Credit { amount, ..old })));
    }
    let end = end_of_window(zone, standing)?;
    let given = steering.given();
    let (period, kept) = match standing.quota(&zone.config) {
        Some(quota) => {
            let period = period_in(&zone.config, quota);
            (period, given.credit_in(period))
        }
        None => (Credit::PLANS_PERIOD, old.amount),
    };
    // A key has one credit, and this one may apply again when the override ends.
    if kept < old.amount && given.replacement.is_some() {
        let size = zone.config.unit().written(old.amount);
        return Err(problem(
            409,
            format!(
                "The key has {size} in credit for another window than its override's. \
                 Raise the override, or take that credit back first."
            ),
        ));
    }
    let amount = kept.saturating_add_signed(amount).min(MAX_COUNT);
    Ok(Some(KeyvalEntry::new(id, end, &Credit { amount, period })))
}

/// Of the window that a request would now fall in.
fn end_of_window(zone: &Zone, standing: &Standing) -> Answer<u64> {
    let quota = standing.quota(&zone.config);
    let given = standing.steering.given();
    let slides = zone.config.memory.slides;
    let end_of = |quota: Quota<'_>| {
        if slides { quota.sliding() } else { quota }
            .window_at(nginx::clock().wall)
            .1
    };
    match (
        given.replacement().map(|it| it.limit),
        quota,
        standing.counter,
    ) {
        (Some(limit @ (OFF | BLOCKED)), ..) => Err(problem(
            409,
            format!("The key's limit is {limit}, so credit would do nothing."),
        )),
        (_, Some(quota), _) if slides || matches!(quota.window, Window::Calendar(..)) => {
            Ok(end_of(quota))
        }
        (.., Some(table::Entry::Quota { end, .. })) => Ok(end),
        (_, Some(quota), _) if matches!(quota.window, Window::Anchored(..)) => {
            let anchor = with_cycle(|cycle| zone.anchor_of(cycle, standing.candidate.id)).flatten();
            let unknown = "The key has no open window, and only a request would tell the day on which \
                           its month starts. Try again after one.";
            anchor
                .map(|it| end_of(quota.with_anchor(it)))
                .ok_or_else(|| problem(409, unknown))
        }
        (_, Some(quota), _) => Ok(end_of(quota)),
        _ => Err(problem(
            409,
            "The key has no open window, and only a request would tell its plan. \
             Set an override, or try again after one.",
        )),
    }
}
