//! Entries on their way to a successor. As for counts, a second keyval holds what that has been
//! given, and what the two differ by is passed on.

use super::{Credit, Keyval, KeyvalEntry, LockedKeyval, Override, Topic};
use crate::clock::Clock;
use crate::lock::{Process, Word};
use crate::state::{Courier, Handover, Persistent, Successor, Transfer};
use std::io;

pub struct KeyvalHandover<'m> {
    pub keyval: Keyval<'m>,
    /// Empty until there is a successor.
    pub given: Keyval<'m>,
}

impl LockedKeyval<'_> {
    /// The live entry, or else its removal.
    pub fn live(&self, id: u64, topic: Topic, now: u64) -> KeyvalEntry {
        let live = self.get(id, topic).filter(|it| it.expiry > now);
        live.unwrap_or(KeyvalEntry::removal(id, topic))
    }

    fn counterpart(&self, entry: &KeyvalEntry, now: u64) -> KeyvalEntry {
        self.live(entry.id, entry.topic, now)
    }
}

impl Keyval<'_> {
    /// Each entry that differs: as it is in `earlier`, and as it is here. Removals come first, so
    /// that they make room.
    fn changes_since(
        self,
        earlier: Keyval<'_>,
        now: u64,
        process: Process,
    ) -> Vec<[KeyvalEntry; 2]> {
        let removals = earlier.entries(now, process).filter_map(|old| {
            let new = self.open(process).counterpart(&old, now);
            (new.expiry == 0).then_some([old, new])
        });
        let writes = self.entries(now, process).filter_map(|new| {
            let old = earlier.open(process).counterpart(&new, now);
            (old != new).then_some([old, new])
        });
        removals.chain(writes).collect()
    }

    /// Makes the change from `old` to `new`, which another keyval has had in the place of this one.
    pub(super) fn merge(self, old: &KeyvalEntry, new: &KeyvalEntry, now: u64, process: Process) {
        let keyval = self.open(process);
        let own = keyval.counterpart(new, now);
        if own == *old || own.expiry == 0 && old.expiry <= now {
            keyval.restore(new, now);
        } else {
            keyval.restore(&reconcile(old, new, &own, now), now);
        }
        // No store has seen it.
        keyval.set_revision([0; 2]);
    }
}

/// For an entry that both sides have changed from `old`.
fn reconcile(old: &KeyvalEntry, new: &KeyvalEntry, own: &KeyvalEntry, now: u64) -> KeyvalEntry {
    let expiry = new.expiry.max(own.expiry);
    if new.is_usage() {
        // A row is removed once a store has been sent it.
        return match new.expiry {
            0 => own.minus(old),
            _ => own.plus(&new.minus(old), now),
        };
    }
    if let (Some(theirs), Some(ours)) = (new.read::<Credit>(), own.read::<Credit>()) {
        let known = old.read::<Credit>().filter(|_| old.expiry == new.expiry);
        let sum = ours.amount.saturating_add(theirs.amount);
        let amount = sum.saturating_sub(known.unwrap_or_default().amount);
        return KeyvalEntry::new(own.id, expiry, &Credit { amount, ..ours });
    }
    // A removal bears no time, and gives way to the other side's write.
    let time = |it: &KeyvalEntry| it.read().map_or(it.expiry, |it: Override<'_>| it.set_at);
    if time(new) > time(own) { new } else { own }.clone()
}

impl KeyvalHandover<'_> {
    /// A reload has filled `successor` from this keyval, and nobody has written to it yet.
    pub fn note_replaced(&self, successor: Keyval<'_>, now: u64, process: Process) {
        self.note_changes(
            &successor.changes_since(self.given, now, process),
            now,
            process,
        );
        self.set_successor(Successor::NewMemory);
    }

    fn note_changes(&self, changes: &[[KeyvalEntry; 2]], now: u64, process: Process) {
        for [_, new] in changes {
            self.given.open(process).restore(new, now);
        }
    }

    fn forget_given(&self, now: u64, process: Process) {
        for entry in self.given.entries(0, process) {
            let removal = KeyvalEntry::removal(entry.id, entry.topic);
            self.given.open(process).restore(&removal, now);
        }
    }
}

impl Handover for KeyvalHandover<'_> {
    fn contents(&self) -> &dyn Persistent {
        &self.keyval
    }

    fn successor_word(&self) -> &Word {
        self.keyval.successor
    }

    fn save_for_successor(&self, clock: Clock, process: Process, save: Transfer<'_>) -> bool {
        self.given.copy_from(self.keyval, clock.wall, process);
        let is_saved = save(&self.given);
        if !is_saved {
            self.forget_given(clock.wall, process);
        }
        is_saved
    }

    fn note_given(&self, _: Clock, _: Process, load: Transfer<'_>) -> bool {
        load(&self.given)
    }

    fn pass_on(&self, clock: Clock, process: Process, send: Courier<'_>) -> io::Result<()> {
        let changes = self.keyval.changes_since(self.given, clock.wall, process);
        if !changes.is_empty() {
            let entries = || changes.as_flattened().iter();
            send(&|output| entries().try_for_each(|it| output(&it.encode(self.keyval.flavor))))?;
            self.note_changes(&changes, clock.wall, process);
        }
        Ok(())
    }

    fn take_back(&self, clock: Clock, process: Process, load: Transfer<'_>) {
        // Twice this one's room.
        let length = 4096 + self.keyval.fill().capacity_bytes as usize / 4;
        let words = Vec::from_iter(std::iter::repeat_with(Word::default).take(length));
        if let Some(theirs) = Keyval::new(&words, self.keyval.flavor)
            && load(&theirs)
        {
            let is_whole = theirs.fill().misses == 0;
            for [old, new] in theirs.changes_since(self.given, clock.wall, process) {
                if is_whole || new.expiry > 0 {
                    self.keyval.merge(&old, &new, clock.wall, process);
                }
            }
        }
        self.forget_given(clock.wall, process);
    }
}
