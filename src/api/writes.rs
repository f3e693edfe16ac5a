//! Forgiving, overriding and crediting a key. All that the answer needs is read first, so that no
//! failure follows a change.

use super::keys::{Standing, is_down, likeliest};
use super::naming::Candidate;
use super::{Answer, Reply, Unanswered, problem};
use crate::keyval::{KeyvalZone, Unwritten};
use crate::limits::Zone;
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
use limit_id_policy::steer::{BLOCKED, NewCredit, NewOverride, OFF, credit_in};
use std::rc::Rc;

const NOT_KEPT: &str = "A restart of nginx will end this, because the zone has no store= and no state file: see state= and limit_id_state_path.";
const ENDS_SOONER: &str = "This limit's window ends sooner than the key's own, \
                           and what the key has spent ends with it.";
const STILL_BANNED: &str = "The key's ban stands until it ends or is forgiven.";

/// Each has its note.
pub enum Write {
    Forgive(String),
    Override(NewOverride),
    EndOverride(String),
    Credit(NewCredit),
}

pub(super) async fn apply(zone: Rc<Zone>, candidates: Vec<Candidate>, write: Write) -> Answer {
    let config = &*zone.config;
    let kind = zone.config.allowance.kind();
    let (deed, note) = match &write {
        Write::Forgive(_) if kind == Kind::Concurrency => {
            return Err(problem(
                409,
                "A concurrency zone has nothing to forgive: its slots return as requests end.",
            ));
        }
        Write::Credit(_) if kind != Kind::Quota => {
            return Err(problem(
                409,
                format!(
                    "Only a quota takes credit, and this is a {} zone.",
                    kind.name()
                ),
            ));
        }
        Write::Forgive(note) => ("forgave a key".to_owned(), note),
        Write::Override(new) => (format!("set a key's limit to \"{}\"", new.limit), &new.note),
        Write::EndOverride(note) => ("ended a key's override".to_owned(), note),
        Write::Credit(new) => (
            format!("gave a key {} in credit", config.unit().written(new.amount)),
            &new.note,
        ),
    };
    let mut standings = likeliest(&zone, candidates)
        .await
        .map_err(|_| is_down(&zone))?;
    let label = standings[0].label(&zone);
    for standing in &mut standings {
        standing.candidate.is_guess = false;
        match &write {
            Write::Forgive(_) => forgive(&zone, standing).await,
            Write::Override(new) => set_override(&zone, standing, Some((new, &label))).await,
            Write::EndOverride(_) => set_override(&zone, standing, None).await,
            Write::Credit(new) => {
                credit(&zone, standing, new.amount, end_of_window(&zone, standing)?).await
            }
        }
        .map_err(|why| unwritten(&zone, why))?;
    }
    let mut json = standings[0].to_json(&zone);
    json["label"] = label.as_str().into();
    if matches!(write, Write::Override(_) | Write::Credit(_)) {
        let is_kept = config.store.is_some() || {
            let name = format!("{}/overrides", config.name);
            nginx::with_cycle(|cycle| state::is_kept(cycle, &name)) == Some(true)
        };
        let Standing { ban, counter, .. } = &standings[0];
        let new_end = standings[0]
            .quota(config)
            .map(|quota| quota.window_at(nginx::clock().wall).1);
        let ends_sooner = matches!((counter, new_end), (Some(table::Entry::Quota { end, .. }), Some(new)) if new < *end);
        let warnings = [
            (!is_kept, NOT_KEPT),
            (ends_sooner && !config.memory.slides, ENDS_SOONER),
            (ban.is_some(), STILL_BANNED),
        ];
        let warning = warnings
            .iter()
            .filter_map(|&(holds, text)| holds.then_some(text))
            .collect::<Vec<_>>()
            .join(" ");
        json["survives_restart"] = is_kept.into();
        json["warning"] = Some(warning).filter(|it| !it.is_empty()).into();
    }
    // `Escaped` cuts a long text short.
    let note: String = note
        .as_bytes()
        .chunks(100)
        .map(|part| Escaped(part).to_string())
        .collect();
    let note = if note.is_empty() {
        note
    } else {
        format!(", note: \"{note:.1200}\"")
    };
    Ok(Reply {
        log: Some((
            format!("{deed} in the zone \"{}\"{note}", config.name),
            label,
        )),
        ..json.into()
    })
}

fn unwritten(zone: &Zone, why: Unwritten) -> Unanswered {
    match why {
        Unwritten::NoStore => is_down(zone),
        Unwritten::NoRoom => problem(
            507,
            "The zone has no room for another override. End some, or give it more memory.",
        ),
        Unwritten::Unknown => problem(
            504,
            "The store was lost as it got the change. Look the key up to see whether it was made.",
        ),
    }
}

async fn forgive(zone: &Zone, standing: &mut Standing) -> Result<(), Unwritten> {
    let id = standing.candidate.id;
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

fn overrides(zone: &Zone) -> Result<&Rc<KeyvalZone>, Unwritten> {
    zone.overrides.as_ref().ok_or(Unwritten::NoRoom)
}

async fn set_override(
    zone: &Zone,
    standing: &mut Standing,
    new: Option<(&NewOverride, &str)>,
) -> Result<(), Unwritten> {
    let id = standing.candidate.id;
    let now = nginx::clock().wall;
    let entry = match new {
        None => KeyvalEntry::removal(id, Override::TOPIC),
        Some((new, label)) => {
            let label = if label.len() > MAX_LABEL || label.starts_with("hash:") {
                ""
            } else {
                label
            };
            let replacement = Override {
                terms: Replacement {
                    limit: &new.limit,
                    burst: new.burst,
                },
                set_at: now / SECOND,
                label,
                note: &new.note,
            };
            KeyvalEntry::new(id, new.ttl.map_or(NEVER, |ttl| now + ttl), &replacement)
        }
    };
    let entry = overrides(zone)?
        .update(id, Override::TOPIC, |_| entry.clone())
        .await?;
    standing.given.replacement = new.map(|_| entry);
    Ok(())
}

async fn credit(
    zone: &Zone,
    standing: &mut Standing,
    amount: u64,
    end: u64,
) -> Result<(), Unwritten> {
    let id = standing.candidate.id;
    let add = |old: Option<&KeyvalEntry>| {
        KeyvalEntry::new(id, end, &Credit((credit_in(old) + amount).min(MAX_COUNT)))
    };
    standing.given.credit = credit_in(Some(
        &overrides(zone)?.update(id, Credit::TOPIC, add).await?,
    ));
    Ok(())
}

/// Of the window that a request would now fall in.
fn end_of_window(zone: &Zone, standing: &Standing) -> Answer<u64> {
    let quota = standing.quota(&zone.config);
    let slides = zone.config.memory.slides;
    let end_of = |quota: Quota<'_>| {
        if slides { quota.sliding() } else { quota }
            .window_at(nginx::clock().wall)
            .1
    };
    match (
        standing.given.replacement().map(|it| it.limit),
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
