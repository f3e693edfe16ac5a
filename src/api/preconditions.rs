//! `If-Match` and `Idempotency-Key`. Both are settled in the same step that makes a change, in
//! shared memory or in the store.

use super::keys::is_down;
use super::{Answer, Unanswered, problem};
use crate::keyval::Unwritten;
use crate::limits::Zone;
use crate::nginx::{self, Request};
use limit_id_identity::{Class, Hasher};
use limit_id_limiter::{
    clock::DAY,
    keyval::{KeyvalEntry, Receipt, Subject, Topic},
};
use limit_id_policy::{config, steer::Steering};
use std::cell::Cell;

const RECEIPT_LIFE: u64 = DAY;

/// One key in one zone, and what operators have set for it. An `ETag` has one for each key of its
/// answer, so that a look-up's serves for a write to any of them.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Tag {
    key: u32,
    state: u32,
}

impl Tag {
    pub fn of(zone: &config::Zone, id: u64, steering: &Steering) -> Self {
        let hash = |bytes: &[u8]| zone.hasher.hash(Class::Text, bytes) as u32;
        let entries = steering.entries().into_iter().flatten();
        Self {
            key: hash(&[zone.name.as_bytes(), &id.to_le_bytes()].concat()),
            state: hash(&entries.flat_map(|it| it.encode(0)).collect::<Vec<_>>()),
        }
    }

    fn read(text: &str) -> Option<Self> {
        let number = u64::from_str_radix(text, 16).ok()?;
        Some(Self {
            key: (number >> 32) as u32,
            state: number as u32,
        })
    }
}

pub fn etag(tags: impl IntoIterator<Item = Tag>) -> String {
    let parts: Vec<_> = tags
        .into_iter()
        .map(|it| format!("{:08x}{:08x}", it.key, it.state))
        .collect();
    format!("\"{}\"", parts.join("."))
}

pub struct Preconditions {
    /// `None` without `If-Match`, or for `*`.
    tags: Option<Vec<Tag>>,
    /// The id of the `Idempotency-Key`, and the hash of the write.
    receipt: Option<(u64, u64)>,
}

/// What some keys have after a change.
pub struct Changed {
    pub steerings: Vec<Steering>,
    /// An earlier request has made it.
    pub is_repeat: bool,
}

pub(super) fn has_changed() -> Unanswered {
    problem(
        412,
        "The key's override, block or credit has changed since that look-up. Look it up again.",
    )
}

impl Preconditions {
    /// `write` is all that a repeat must have in common with the first request.
    pub(super) fn read(request: Request<'_>, hasher: &Hasher, write: &[&[u8]]) -> Answer<Self> {
        let matches: Vec<_> = request.headers_named("If-Match").collect();
        // A proxy that compresses makes an ETag weak.
        let parts = matches
            .iter()
            .flat_map(|it| it.split(|byte| b"\"., ".contains(byte)));
        let tags = parts
            .filter_map(|it| Tag::read(str::from_utf8(it).ok()?))
            .collect();
        let key = request.headers_named("Idempotency-Key").next().map(|key| {
            key.strip_prefix(b"\"")
                .and_then(|it| it.strip_suffix(b"\""))
                .unwrap_or(key)
        });
        if key.is_some_and(<[u8]>::is_empty) {
            return Err(problem(400, "The Idempotency-Key is empty."));
        }
        Ok(Self {
            tags: Some(tags).filter(|_| !matches!(matches[..], [] | [b"*"])),
            receipt: key.map(|key| {
                (
                    hasher.hash(Class::Sent, key),
                    hasher.hash(Class::Text, &write.join(&0)),
                )
            }),
        })
    }

    pub fn has_tags(&self) -> bool {
        self.tags.is_some()
    }

    /// Whether the `If-Match`, if there is one, says anything about the key.
    pub fn covers(&self, tag: Tag) -> bool {
        self.tags
            .as_ref()
            .is_none_or(|tags| tags.iter().any(|it| it.key == tag.key))
    }

    /// Has `change` edit what each key has, unless this write has been made in the zone.
    pub(super) async fn steer(
        &self,
        zone: &Zone,
        ids: &[u64],
        change: impl Fn(u64, &mut Steering) -> Answer<()>,
    ) -> Answer<Changed> {
        self.steer_if(zone, ids, true, change).await
    }

    /// Fails as that would, and leaves no trace.
    pub(super) async fn check(&self, zone: &Zone, ids: &[u64]) -> Answer<Changed> {
        self.steer_if(zone, ids, false, |_, _| Ok(())).await
    }

    async fn steer_if(
        &self,
        zone: &Zone,
        ids: &[u64],
        is_final: bool,
        change: impl Fn(u64, &mut Steering) -> Answer<()>,
    ) -> Answer<Changed> {
        let fields = ids
            .iter()
            .flat_map(|&id| Steering::TOPICS.map(|topic| (id, topic)));
        let change_each = |entries: &mut [Option<KeyvalEntry>]| {
            for (entries, &id) in entries.as_chunks_mut().0.iter_mut().zip(ids) {
                let mut steering = Steering::of(entries);
                let tag = Tag::of(&zone.config, id, &steering);
                if self
                    .tags
                    .as_ref()
                    .is_some_and(|tags| self.covers(tag) && !tags.contains(&tag))
                {
                    return Err(has_changed());
                }
                let before = steering.clone();
                change(id, &mut steering)?;
                if steering != before {
                    *entries = steering.entries();
                }
            }
            Ok(())
        };
        let (entries, is_repeat) = self
            .once(zone, fields.collect(), 0, is_final, change_each)
            .await?;
        Ok(Changed {
            steerings: entries.as_chunks().0.iter().map(Steering::of).collect(),
            is_repeat,
        })
    }

    /// For entries that are not a key's own. Says whether an earlier request has written them.
    pub(super) async fn write(&self, zone: &Zone, new: &[KeyvalEntry]) -> Answer<bool> {
        let fields = new.iter().map(|it| (it.id, it.topic)).collect();
        let replace = |entries: &mut [Option<KeyvalEntry>]| {
            for (entry, new) in entries.iter_mut().zip(new) {
                *entry = Some(new.clone());
            }
            Ok(())
        };
        Ok(self.once(zone, fields, 1, true, replace).await?.1)
    }

    /// Each `part` of a write has its own receipt, which it leaves if it `is_final`. Gives the
    /// fields' entries, and whether the receipt was there already.
    async fn once(
        &self,
        zone: &Zone,
        mut fields: Vec<(u64, Topic)>,
        part: u64,
        is_final: bool,
        change: impl Fn(&mut [Option<KeyvalEntry>]) -> Answer<()>,
    ) -> Answer<(Vec<Option<KeyvalEntry>>, bool)> {
        let count = fields.len();
        let receipt = self.receipt.map(|(id, write)| (id ^ part, write));
        fields.extend(receipt.map(|(id, _)| (id, Receipt::TOPIC)));
        let is_repeat = Cell::new(false);
        let change = |entries: &mut [Option<KeyvalEntry>]| {
            let (entries, kept) = entries.split_at_mut(count);
            if let (Some((id, write)), [kept]) = (receipt, kept) {
                match kept.as_ref().and_then(KeyvalEntry::read) {
                    Some(Receipt(earlier)) if earlier == write => {
                        is_repeat.set(true);
                        return Ok(());
                    }
                    Some(_) => {
                        return Err(problem(
                            422,
                            "This Idempotency-Key has been used for another write.",
                        ));
                    }
                    None if is_final => {
                        *kept = Some(KeyvalEntry::new(
                            id,
                            nginx::clock().wall + RECEIPT_LIFE,
                            &Receipt(write),
                        ))
                    }
                    None => {}
                }
            }
            change(entries)
        };
        let overrides = zone
            .overrides
            .as_ref()
            .ok_or_else(|| unwritten(zone, Unwritten::NoRoom))?;
        let mut entries = overrides
            .commit(&fields, change)
            .await
            .map_err(|why| unwritten(zone, why))??;
        entries.truncate(count);
        Ok((entries, is_repeat.get()))
    }
}

pub(super) fn unwritten(zone: &Zone, why: Unwritten) -> Unanswered {
    match why {
        Unwritten::NoStore => is_down(zone),
        Unwritten::NoRoom => problem(
            507,
            format!(
                "The zone \"{}\" has no room for another override. End some, or give it more memory.",
                zone.config.name
            ),
        ),
        Unwritten::Unknown => problem(
            504,
            "The store was lost as it got the change. Repeat it with the same Idempotency-Key, \
             or look the key up to see whether it was made.",
        ),
    }
}
