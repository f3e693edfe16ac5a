//! Zone keys made of text and variables, and the variable of a `limit_id_key` that they may read.
//!
//! A variable holds one label, but a client may send several values. So that a decoy buys nothing
//! through a `map` either, a text that holds the label of such a key counts once for each value.

use super::early::read_before_body;
use super::key::steady_key_ids;
use super::label::Label;
use super::sent::Distinct;
use super::{Caller, Failure, Ids, Lack, Notes};
use crate::config::{Key, Template, Zone};
use crate::{OutOfMemory, View};
use limit_id_identity::body::Unreadable;
use limit_id_identity::{Class, Hasher, MAX_VALUES, hash_label};
use memchr::memmem;

/// What the variable of an unreadable key shows, so that a text made of it can be told.
const UNREADABLE: u64 = 0;

/// A key with several values, whose variable showed the first.
pub(super) struct Ambiguous<'r> {
    key: &'r Key,
    ids: &'r [u64],
    next: Option<&'r Ambiguous<'r>>,
}

/// The value of a key's `$name`, for the request that the client made.
pub fn key_variable<'r>(
    request: impl View<'r>,
    key: &'r Key,
    hasher: &'r Hasher,
) -> Result<Option<&'r [u8]>, OutOfMemory> {
    let notes = request.notes_or_new()?;
    let label = match steady_key_ids(Caller { request, hasher }, key) {
        Ok(Ids::None | Ids::Several([])) => return Ok(None),
        Ok(Ids::One(id)) => Label::of_key(request, key, hasher, id),
        Ok(Ids::Several(ids @ [first, ..])) => {
            if !all(notes.ambiguous.get())
                .any(|known| std::ptr::eq(known.key, key) && known.ids == ids)
            {
                notes.ambiguous.set(Some(request.put(Ambiguous {
                    key,
                    ids,
                    next: notes.ambiguous.get(),
                })?));
            }
            Label::Hash(*first)
        }
        Err(failure) => {
            notes.failure.set(Some(request.put(failure)?));
            let lack = match failure {
                Failure::Unreadable(_) => {
                    return Label::Hash(UNREADABLE).in_pool(request).map(Some);
                }
                Failure::Missing(_) => Lack::Required(key.index),
                _ => Lack::Later,
            };
            request.note_lack(lack);
            return Ok(None);
        }
    };
    label.in_pool(request).map(Some)
}

fn all<'r>(first: Option<&'r Ambiguous<'r>>) -> impl Iterator<Item = &'r Ambiguous<'r>> {
    std::iter::successors(first, |ambiguous| ambiguous.next)
}

#[inline(always)]
pub(super) fn ids<'r>(
    request: impl View<'r>,
    template: &Template,
    zone: &'r Zone,
) -> Result<Ids<'r>, Failure<'r>> {
    // A key's variable leaves notes, so without any there was no failure.
    let earlier = request.notes().and_then(|notes| notes.failure.take());
    match (request.evaluate(template)?, request.notes()) {
        (b"", None) => Ok(Ids::None),
        (text, None) => Ok(Ids::One(zone.hasher.hash(Class::Text, text))),
        (text, Some(notes)) => ids_by_notes(request, notes, earlier, text, zone),
    }
}

#[cold]
fn ids_by_notes<'r>(
    request: impl View<'r>,
    notes: &Notes<'r>,
    earlier: Option<&'r Failure<'r>>,
    text: &[u8],
    zone: &'r Zone,
) -> Result<Ids<'r>, Failure<'r>> {
    let (caller, ambiguous) = (
        Caller {
            request,
            hasher: &zone.hasher,
        },
        notes.ambiguous.get(),
    );
    let fresh = notes.failure.get();
    let lasting = fresh.filter(|it| !matches!(it, Failure::NeedsBody(_)));
    notes.failure.set(lasting.or(earlier));
    // `set` keeps what it has read, so the text may come of an earlier failure.
    match (fresh, earlier) {
        // Something that was not probed has read it, so the limit is in no later stage.
        (Some(Failure::NeedsBody(reader)), _) => Err(read_before_body(request, reader.name, zone)),
        (Some(&failure), _) => Err(failure),
        (_, Some(&failure @ Failure::Unreadable(_)))
            if memmem::find(text, &hash_label(UNREADABLE)).is_some() =>
        {
            Err(failure)
        }
        (_, Some(Failure::NeedsBody(reader))) if text.is_empty() => {
            Err(read_before_body(request, reader.name, zone))
        }
        _ if text.is_empty() => Ok(Ids::None),
        _ if ambiguous.is_none() => Ok(Ids::One(caller.hasher.hash(Class::Text, text))),
        _ => ids_of_each_value(caller, text, ambiguous),
    }
}

#[cold]
fn ids_of_each_value<'r>(
    caller: Caller<'r, impl View<'r>>,
    text: &[u8],
    ambiguous: Option<&Ambiguous<'_>>,
) -> Result<Ids<'r>, Failure<'r>> {
    let mut texts = vec![text.to_vec()];
    for Ambiguous { ids, .. } in all(ambiguous) {
        let Some(shown) = ids.first().map(|&id| hash_label(id)) else {
            continue;
        };
        let places: Vec<usize> = memmem::find_iter(text, &shown).collect();
        if places.is_empty() {
            continue;
        }
        if texts.len() * ids.len() > MAX_VALUES {
            return Err(Unreadable::TooManyValues.into());
        }
        let with_label = |text: &Vec<u8>, id: u64| {
            let mut text = text.clone();
            places
                .iter()
                .for_each(|&place| text[place..][..shown.len()].copy_from_slice(&hash_label(id)));
            text
        };
        texts = texts
            .iter()
            .flat_map(|text| ids.iter().map(|&id| with_label(text, id)))
            .collect();
    }
    let mut ids = Distinct::default();
    texts
        .iter()
        .try_for_each(|text| ids.add(caller.hasher.hash(Class::Text, text)))?;
    Ok(ids.into_ids(caller.request)?)
}
