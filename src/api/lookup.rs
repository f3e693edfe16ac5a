//! Finding a caller's keys, in one zone or in all.

use super::keys::{Standing, is_down};
use super::naming::{Candidate, Fit, Naming};
use super::{Answer, Reply, Unanswered, preconditions, problem};
use crate::limits::Zone;
use crate::task;
use limit_id_identity::{Class, jwt::TokenError};
use limit_id_store::CallError;
use serde_json::{Value, json};
use std::rc::Rc;

pub type Search = (Rc<Zone>, Naming);

pub async fn standings(zone: &Zone, candidates: &[Candidate]) -> Result<Vec<Standing>, CallError> {
    if let Some(overrides) = &zone.overrides {
        // So that it shows what another node has just written. The next call tells of a failure.
        _ = overrides.catch_up().await;
    }
    let mut all = Vec::new();
    for candidate in candidates {
        all.push(Standing::of(zone, candidate.clone()).await?);
    }
    Ok(all)
}

pub fn unsearched((zone, naming): &Search) -> Value {
    json!({"zone": zone.config.name, "needs": naming.needs})
}

fn cannot_search((_, naming): &Search) -> Unanswered {
    let needs = naming.needs.join(" and ");
    let advice =
        "an address, a name or whatever else that counts, or several as {\"values\": [...]}";
    problem(
        400,
        format!("This zone cannot be searched by that. It counts by {needs}: look up {advice}."),
    )
}

/// One that a request has had, or else one that an operator has written to, or else the first that
/// fits well enough.
pub(super) async fn likeliest(search: &Search, worst: Fit) -> Answer<Standing> {
    let (zone, naming) = search;
    let all = standings(zone, &naming.candidates)
        .await
        .map_err(|_| is_down(zone))?;
    let is_hash = |it: &Standing| it.candidate.class.is_none();
    let usable = all.into_iter().filter(|it| {
        it.candidate.fit <= worst
            || is_hash(it)
            || it.is_known() && it.candidate.fit != Fit::Partial
    });
    usable
        .min_by_key(|it| (!it.is_seen(), !it.is_known()))
        .ok_or_else(|| cannot_search(search))
}

pub(super) async fn in_zone(search: Search, worst: Fit) -> Answer {
    let standing = likeliest(&search, worst).await?;
    let json = standing.to_json(&search.0);
    Ok(with_etag(json, [standing.tag(&search.0)]))
}

pub(super) fn with_etag(json: Value, tags: impl IntoIterator<Item = preconditions::Tag>) -> Reply {
    Reply {
        headers: vec![("ETag", preconditions::etag(tags))],
        ..json.into()
    }
}

pub(super) async fn everywhere(searches: Vec<Search>, token_error: Option<TokenError>) -> Answer {
    let mut found = Vec::new();
    let mut unreachable = Vec::new();
    for search @ (zone, naming) in &searches {
        match standings(zone, &naming.candidates).await {
            Ok(standings) => found.push((search, standings)),
            Err(_) => unreachable.push(&zone.config.name),
        }
        task::next_turn().await;
    }
    // What one zone knows says how to read the text in the others.
    let all = found.iter().flat_map(|(_, all)| all);
    let ids = |has: fn(&Standing) -> bool| {
        all.clone()
            .filter(|it| has(it))
            .map(|it| it.candidate.id)
            .collect::<Vec<_>>()
    };
    let (seen, known) = (ids(Standing::is_seen), ids(Standing::is_known));
    let is_user = all
        .clone()
        .any(|it| it.is_known() && it.candidate.class == Some(Class::User));
    // A hash that one KEY has given means nothing under another.
    let is_known_hash = |it: &Standing| it.candidate.class.is_none() && it.is_known();
    let knowing = found
        .iter()
        .filter(|(_, all)| all.iter().any(is_known_hash));
    let hashed_by: Vec<_> = knowing.map(|(search, _)| &search.1.needs).collect();
    let (mut keys, mut tags, mut not_searched) = (Vec::new(), Vec::new(), Vec::new());
    for (search, mut standings) in found {
        if !hashed_by.is_empty() && !hashed_by.contains(&&search.1.needs) {
            standings.retain(|it| it.candidate.class.is_some());
        }
        let is_likely = |it: &Standing| {
            it.is_known() || it.candidate.fit == Fit::Sure && known.contains(&it.candidate.id)
        };
        let has_likely = standings
            .iter()
            .any(|it| is_likely(it) && it.candidate.fit != Fit::Partial);
        standings.retain(|it| {
            let is_misread = is_user && it.candidate.class == Some(Class::Sent);
            is_likely(it) || !has_likely && it.candidate.fit == Fit::Sure && !is_misread
        });
        if standings.iter().all(|it| it.candidate.fit == Fit::Partial) {
            not_searched.push(unsearched(search));
        }
        for mut standing in standings {
            standing.candidate.is_guess &= !seen.contains(&standing.candidate.id);
            keys.push(standing.to_json(&search.0));
            tags.push(standing.tag(&search.0));
        }
    }
    let json = json!({
        "keys": keys,
        "unreachable": unreachable,
        "unsearched": not_searched,
        "token_error": token_error.map(TokenError::name),
    });
    Ok(with_etag(json, tags))
}
