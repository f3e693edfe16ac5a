//! What a node keeps of a list of bans that is in a store, so that adding or removing `store=`
//! does not lose it.
//!
//! Its own keyval has the entries that the store still lacks, and under a marked topic those that
//! this node has written there.

use super::{KeyvalZone, Unwritten};
use crate::nginx;
use limit_id_limiter::keyval::{Keyval, KeyvalEntry, Topic};
use limit_id_store::CallError;

/// In the place of a revision. Every write without a store sets that to zeros.
pub(super) const ALL_SENT: [u64; 2] = [1, 0];
const ENTRIES_A_ROUND: usize = 100;

pub(super) fn is_sent(entry: &KeyvalEntry) -> bool {
    entry.topic.0 & Topic::SENT_BIT != 0
}

fn toggled(entry: &KeyvalEntry) -> KeyvalEntry {
    KeyvalEntry {
        topic: Topic(entry.topic.0 ^ Topic::SENT_BIT),
        ..entry.clone()
    }
}

/// A list without a store goes on from what this node wrote to one.
pub(super) fn set_store(keyval: Keyval<'_>, has_store: bool) {
    let (now, process) = (nginx::clock().wall, nginx::process());
    // The master must not wait for a worker that was stopped with the lock.
    if !keyval.is_available(process) {
        return;
    }
    keyval.open(process).set_store(has_store);
    if has_store || keyval.is_empty() {
        return;
    }
    let mut cursor = Some(0);
    while let Some(start) = cursor {
        let mut found = Vec::new();
        cursor = Some(keyval.scan(start, process, &mut found)).filter(|&next| next != 0);
        for sent in found.iter().filter(|entry| is_sent(entry)) {
            let (open, entry) = (keyval.open(process), toggled(sent));
            open.put(&KeyvalEntry::removal(sent.id, sent.topic), now);
            let own = open.get(entry.id, entry.topic);
            if own.is_none_or(|own| own.expiry <= entry.expiry) {
                open.restore(&entry, now);
            }
        }
    }
    keyval.open(process).set_revision([0; 2]);
}

impl KeyvalZone {
    /// The store has taken this entry.
    pub(super) fn note_sent(&self, entry: &KeyvalEntry) {
        self.local.with(|keyval| {
            let (open, now) = (keyval.open(nginx::process()), nginx::clock().wall);
            if open.has_store() {
                open.put(&toggled(entry), now);
            }
            if entry.expiry <= now || !open.has_store() {
                open.put(entry, now);
            }
        });
    }

    /// For an entry that the store could not be told.
    pub fn keep_unsent(&self, entry: &KeyvalEntry) {
        let keep = |keyval: &Keyval<'_>| {
            let open = keyval.open(nginx::process());
            open.set_revision([0; 2]);
            open.put(entry, nginx::clock().wall)
        };
        if self.local.with(keep) != Some(true) {
            self.note_miss(entry);
        }
    }

    /// True for one worker, which must then call [`Self::send_unsent`].
    pub(super) fn take_unsent(&self) -> bool {
        let take = |keyval: &Keyval<'_>| {
            if keyval.is_empty() {
                return false;
            }
            let open = keyval.open(nginx::process());
            let has_unsent = open.has_store() && open.revision() != ALL_SENT;
            if has_unsent {
                open.set_revision(ALL_SENT);
            }
            has_unsent
        };
        self.source().is_some_and(|(store, _)| !store.is_down())
            && self.local.with(take) == Some(true)
    }

    /// Has them looked for again, as after a failure or the death of a worker.
    pub(super) fn note_unsent(&self) {
        self.local
            .with(|keyval| keyval.open(nginx::process()).set_revision([0; 2]));
    }

    /// Sends the entries that the store lacks, some at a time.
    pub(super) async fn send_unsent(&self) {
        if self.try_to_send().await.is_err() {
            self.note_unsent();
        }
    }

    async fn try_to_send(&self) -> Result<(), CallError> {
        let mut cursor = Some(0);
        while let Some(start) = cursor {
            let (mut entries, next) = self.scan_here(start);
            entries.retain(|entry| !is_sent(entry));
            cursor = Some(next).filter(|&next| next != 0);
            if entries.is_empty() && cursor.is_some() {
                // Lets other requests run.
                self.poll().await?;
            }
            for round in entries.chunks(ENTRIES_A_ROUND) {
                self.send_latest(round).await?;
                self.local.with(|keyval| mark_as_sent(keyval, round));
            }
        }
        Ok(())
    }

    /// For entries of which the one that ends last stands.
    async fn send_latest(&self, entries: &[KeyvalEntry]) -> Result<(), CallError> {
        for entry in entries {
            let latest = |old: Option<&KeyvalEntry>| {
                old.filter(|old| old.expiry > entry.expiry)
                    .unwrap_or(entry)
                    .clone()
            };
            match self.update(entry.id, entry.topic, latest).await {
                Ok(_) | Err(Unwritten::NoRoom) => {}
                Err(_) => return Err(CallError::Down),
            }
        }
        Ok(())
    }
}

fn mark_as_sent(keyval: &Keyval<'_>, entries: &[KeyvalEntry]) {
    let now = nginx::clock().wall;
    for entry in entries {
        let (open, sent) = (keyval.open(nginx::process()), toggled(entry));
        // Otherwise a worker without the store has written it again, or will read it.
        if open.has_store() && open.get(entry.id, entry.topic).as_ref() == Some(entry) {
            open.put(&KeyvalEntry::removal(entry.id, entry.topic), now);
            if open.get(sent.id, sent.topic).is_none() {
                open.put(&sent, now);
            }
        }
    }
}
