//! Blocking a caller in every zone that counts it.
//!
//! Each of its keys gets an entry among its zone's overrides, where a request looks anyway. Other
//! nodes learn of those in zones without a store from entries that a stored zone carries.

use super::keys::{Standing, block_json, is_down};
use super::lookup::{self, Search};
use super::naming::Fit;
use super::paging::List;
use super::preconditions::{Preconditions, has_changed};
use super::writes::{NOT_KEPT, NOT_SEEN, done, is_kept, warning};
use super::{Answer, Unanswered, problem};
use crate::keyval::KeyvalZone;
use crate::limits::Zone;
use crate::{nginx, task};
use limit_id_identity::Class;
use limit_id_limiter::{
    clock::{DAY, SECOND},
    keyval::{BLOCKED, CallerBlock, KeyvalEntry, NEVER, Override, RelayedBlock, Replacement},
};
use limit_id_policy::steer::{NewBlock, Steering};
use serde_json::{Value, json};
use std::cell::RefCell;
use std::collections::HashMap;
use std::rc::Rc;

/// A node that was away for no longer learns that a block has ended.
const RELAY_LIFE: u64 = 30 * DAY;

pub struct Caller {
    /// As it is kept and shown.
    pub label: String,
    pub id: u64,
}

pub enum Change {
    Block(NewBlock),
    /// With its note.
    Unblock(String),
}

/// The caller's keys in one zone.
struct Part<'s> {
    search: &'s Search,
    standings: Vec<Standing>,
    /// Theirs, and those that it was blocked under with another configuration.
    ids: Vec<u64>,
    /// Its store has not answered, so nothing is written to it.
    is_down: bool,
}

pub(super) async fn apply(
    searches: Vec<Search>,
    caller: Caller,
    change: Change,
    preconditions: Preconditions,
) -> Answer {
    let mut parts = Vec::new();
    for search in &searches {
        parts.push(Part::find(search).await);
    }
    let unreachable = parts.iter().find(|it| it.is_down).map(Part::zone);
    if let Change::Unblock(_) = change {
        // Only the store can tell all the keys that the caller is blocked under.
        if let Some(zone) = unreachable {
            return Err(is_down(zone));
        }
        add_earlier_keys(&mut parts, &caller).await?;
    } else if parts.iter().all(|it| it.ids.is_empty()) {
        return Err(problem(
            409,
            "No zone counts by such a label, so a block would do nothing.",
        ));
    }
    let is_covered = |part: &Part<'_>| {
        part.standings
            .iter()
            .any(|it| preconditions.covers(it.tag(part.zone())))
    };
    if preconditions.has_tags() && !parts.iter().any(is_covered) {
        return Err(unreachable.map_or_else(has_changed, is_down));
    }
    for part in parts
        .iter_mut()
        .filter(|it| !it.ids.is_empty() && !it.is_down)
    {
        match preconditions.check(part.zone(), &part.ids).await {
            Err(Unanswered::Problem(503, _)) => part.is_down = true,
            checked => _ = checked?,
        }
    }

    let now = nginx::clock().wall;
    let (deed, note, block) = match &change {
        Change::Unblock(note) => ("ended a caller's block", note, None),
        Change::Block(NewBlock { ttl, note }) => {
            let terms = Replacement {
                limit: BLOCKED,
                burst: None,
            };
            let as_override = Override {
                terms,
                set_at: now / SECOND,
                label: &caller.label,
                note,
            };
            let block = CallerBlock {
                as_override,
                caller: caller.id,
            };
            (
                "blocked a caller",
                note,
                Some((block, ttl.map_or(NEVER, |ttl| now + ttl))),
            )
        }
    };
    let is_repeat = write(&mut parts, block, &preconditions).await?;

    let shown = parts
        .iter()
        .flat_map(|part| part.shown().map(move |it| (part.zone(), it)));
    let is_seen = shown.clone().any(|(_, it)| it.is_seen());
    let survives = shown.clone().all(|(zone, _)| is_kept(zone));
    let unsearched = parts.iter().filter(|it| it.shown().next().is_none());
    let mut blocks = parts
        .iter()
        .flat_map(|it| &it.standings)
        .filter_map(|it| it.steering.block.as_ref());
    let json = json!({
        "label": caller.label,
        "block": blocks.find_map(block_json),
        "keys": shown.clone().map(|(zone, it)| it.to_json(zone)).collect::<Vec<_>>(),
        "unsearched": unsearched.map(|it| lookup::unsearched(it.search)).collect::<Vec<_>>(),
        "seen": is_seen,
        "survives_restart": survives,
        "warning": warning(&[(block.is_some() && !is_seen, NOT_SEEN), (block.is_some() && !survives, NOT_KEPT)]),
    });
    let reply = lookup::with_etag(json, shown.map(|(zone, it)| it.tag(zone)));
    Ok(done(reply, is_repeat, deed, note, caller.label.clone()))
}

impl<'s> Part<'s> {
    async fn find(search: &'s Search) -> Self {
        let (zone, naming) = search;
        let mut candidates = naming.candidates.clone();
        candidates.retain(|it| !it.is_shared && it.fit != Fit::Partial);
        let standings = lookup::standings(zone, &candidates).await;
        Self {
            search,
            is_down: standings.is_err(),
            standings: standings.unwrap_or_default(),
            ids: candidates.iter().map(|it| it.id).collect(),
        }
    }

    fn zone(&self) -> &'s Zone {
        &self.search.0
    }

    /// A key that only may be the caller's is blocked too, but nothing is promised of it.
    fn shown(&self) -> impl Iterator<Item = &Standing> + Clone {
        self.standings
            .iter()
            .filter(|it| it.candidate.fit == Fit::Sure || it.is_seen())
    }
}

/// A list gives the id of one of the caller's keys, which may not be that of its label.
async fn add_earlier_keys(parts: &mut [Part<'_>], caller: &Caller) -> Answer<()> {
    let caller_of = |entry: &KeyvalEntry| Some(entry.read::<CallerBlock<'_>>()?.caller);
    let blocks = parts
        .iter()
        .flat_map(|it| &it.standings)
        .filter_map(|it| it.steering.block.as_ref());
    let mut callers: Vec<_> = blocks
        .filter(|it| it.id == caller.id)
        .filter_map(caller_of)
        .collect();
    callers.push(caller.id);
    for part in parts {
        let zone = part.zone();
        let mut cursor = Some(0);
        while let Some((overrides, start)) = zone.overrides.as_ref().zip(cursor) {
            let (entries, next, _) = overrides.scan(start).await.map_err(|_| is_down(zone))?;
            for entry in entries {
                if caller_of(&entry).is_some_and(|it| callers.contains(&it))
                    && !part.ids.contains(&entry.id)
                {
                    part.ids.push(entry.id);
                }
            }
            cursor = Some(next).filter(|&next| next != 0);
            task::next_turn().await;
        }
    }
    Ok(())
}

/// A zone that fails keeps the change from no other. Says whether all had it already.
async fn write(
    parts: &mut [Part<'_>],
    block: Option<(CallerBlock<'_>, u64)>,
    preconditions: &Preconditions,
) -> Answer<bool> {
    let (mut is_repeat, mut failures) = (true, Vec::new());
    let mut is_relayed = false;
    let relayed = relayed(parts, block);
    let zones = parts.iter().map(Part::zone);
    // By name, as nodes may list their zones in any order.
    let carrier = zones
        .filter(|it| it.stored.is_some())
        .min_by_key(|it| &it.config.name);
    if let Some(carrier) = carrier.filter(|_| !relayed.is_empty()) {
        match preconditions.write(carrier, &relayed).await {
            Ok(was_there) => (is_repeat, is_relayed) = (was_there, true),
            Err(failure) => failures.push(("on other nodes".to_owned(), failure)),
        }
    }
    for part in parts.iter_mut().filter(|it| !it.ids.is_empty()) {
        let zone = part.zone();
        let change = |id, steering: &mut Steering| {
            steering.block = block.map(|(block, expiry)| KeyvalEntry::new(id, expiry, &block));
            Ok(())
        };
        // This node has followed the relayed entries as any other will, if it had room.
        let followed = zone
            .overrides
            .as_ref()
            .filter(|_| is_relayed && zone.stored.is_none());
        let followed = followed.map(|it| {
            part.ids
                .iter()
                .map(|&id| it.steering(id))
                .collect::<Vec<_>>()
        });
        let has_it = |it: &Steering| it.block.is_some() == block.is_some();
        let steerings = match followed.filter(|all| is_repeat || all.iter().all(has_it)) {
            Some(steerings) => Ok(steerings),
            None if part.is_down => Err(is_down(zone)),
            None => {
                let changed = preconditions.steer(zone, &part.ids, change).await;
                changed
                    .inspect(|it| is_repeat &= it.is_repeat)
                    .map(|it| it.steerings)
            }
        };
        match steerings {
            Ok(steerings) => part
                .standings
                .iter_mut()
                .zip(steerings)
                .for_each(|(it, new)| it.steering = new),
            Err(failure) => {
                failures.push((format!("in the zone \"{}\"", zone.config.name), failure))
            }
        }
    }
    let (places, failures): (Vec<_>, Vec<_>) = failures.into_iter().unzip();
    match failures.into_iter().next() {
        None => Ok(is_repeat),
        Some(Unanswered::Problem(status, why)) => {
            let detail = format!(
                "{why} The change is missing {}, and is made everywhere else.",
                places.join(" and ")
            );
            nginx::log(
                nginx::Level::Warn,
                format_args!("limit_id: a caller's block: {detail}"),
            );
            Err(problem(status, detail))
        }
        Some(stop) => Err(stop),
    }
}

/// An entry for each key in a zone without a store.
fn relayed(parts: &[Part<'_>], block: Option<(CallerBlock<'_>, u64)>) -> Vec<KeyvalEntry> {
    let expiry = block
        .map_or(0, |(_, expiry)| expiry)
        .max(nginx::clock().wall + RELAY_LIFE);
    let local = parts.iter().filter(|it| it.zone().stored.is_none());
    let keys = local.flat_map(|part| part.ids.iter().map(|&id| (&part.zone().config, id)));
    keys.map(|(zone, id)| {
        let place = zone.hasher.hash(
            Class::Text,
            &[zone.name.as_bytes(), &id.to_le_bytes()].concat(),
        );
        KeyvalEntry::new(
            place,
            expiry,
            &RelayedBlock {
                zone: &zone.name,
                id,
                block,
            },
        )
    })
    .collect()
}

/// The latest first. A caller is listed under the first zone that blocks it.
#[derive(Default)]
pub struct Blocks {
    /// By caller: the key of its row, and its zones.
    found: RefCell<HashMap<u64, (u64, Vec<String>)>>,
}

impl List for Blocks {
    const NAME: &str = "blocks";
    const COLUMNS: &[&str] = &["set_at", "ends_at", "note"];

    fn keyval_zone(zone: &Zone) -> Option<&Rc<KeyvalZone>> {
        zone.overrides.as_ref()
    }

    fn rank(&self, zone: &Zone, entry: &KeyvalEntry) -> Option<u64> {
        let CallerBlock {
            as_override,
            caller,
        } = entry.read()?;
        let mut found = self.found.borrow_mut();
        let (id, zones) = found.entry(caller).or_insert((entry.id, Vec::new()));
        if !zones.contains(&zone.config.name) {
            zones.push(zone.config.name.clone());
        }
        (*id == entry.id && zones.len() == 1).then_some(as_override.set_at)
    }

    fn row<'e>(&self, _: &Zone, entry: &'e KeyvalEntry, _: u64) -> Option<(&'e str, Value)> {
        let CallerBlock {
            as_override,
            caller,
        } = entry.read()?;
        let mut row = block_json(entry)?;
        row["zones"] = json!(self.found.borrow().get(&caller)?.1);
        Some((as_override.label, row))
    }
}
