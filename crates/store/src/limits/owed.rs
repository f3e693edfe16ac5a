//! Changes for a store that cannot take them now. A letter for each would fill the outbox in a long
//! outage, so they are summed by key in tables of their zone, and become letters when the store is back.

use super::claim::{Shape, StoredClaim, StoredKey};
use super::{StoredLimits, ZoneSpec, script};
use crate::Call;
use crate::outbox::{Letter, Outbox};
use limit_id_limiter::{
    clock::{Clock, DAY},
    lock::Process,
    table::{Entry, Taken},
};
use std::rc::Rc;

/// A pardon waits in a mark that ends so long after it was given.
const PARDON_LIFE: u64 = 366 * DAY;

/// In the place of a key's id, for the letters to a zone's report.
const REPORT: u64 = 0;

/// In eighths of the outbox. The rest is for letters that may have landed, which no table can take.
const ROOM_WHILE_UP: usize = 6;
pub(super) const ROOM_WHILE_DOWN: usize = 4;
/// Requests look through the outbox, so the keys that none asks for come in small portions.
const ROOM_FOR_SWEEPS: usize = 1;

/// What a table holds for its store. A key's changes are sent in this order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Owed {
    Pardons,
    Bans,
    /// Of charges that the store has made.
    Refunds,
    Counts,
}

fn mark(end: u64) -> Option<Entry> {
    Some(Entry::Quota { count: 1, end })
}

impl ZoneSpec {
    /// The letter of [`StoredLimits::carry_back`], for any worker to send. False if there is no room.
    pub fn post_subtraction(
        &self,
        outbox: Outbox<'_>,
        taken: Taken,
        clock: Clock,
        process: Process,
    ) -> bool {
        let key = StoredKey {
            zone: 0,
            id: taken.id,
        };
        let call = script::carry("subtract", key, taken, 0, std::slice::from_ref(self));
        let post = |token| {
            let letter = Letter {
                subject: taken.id ^ self.number(),
                token,
                call: call.pack(),
            };
            outbox.post(&letter, clock, process)
        };
        outbox.eighths() < ROOM_WHILE_DOWN && getrandom::u64().is_ok_and(post)
    }
}

impl StoredLimits {
    pub(super) fn has_room(&self, zone: usize, eighths: usize) -> bool {
        let fill = self.with_memory(self.zones[zone].store, |memory, _| memory.outbox.eighths());
        fill.is_none_or(|fill| fill < eighths)
    }

    fn can_send(&self, key: StoredKey) -> bool {
        !self.is_down(key) && self.has_room(key.zone, ROOM_WHILE_UP)
    }

    /// Whether the change has gone into its table, and needs no letter.
    fn keep(&self, key: StoredKey, owed: Owed, entry: Option<Entry>) -> bool {
        let node = self.node.get().filter(|_| !self.can_send(key));
        node.zip(entry)
            .is_some_and(|(node, entry)| node.keep(key.zone, owed, key.id, entry))
    }

    /// Adds a cost to the window that is open now, whether or not it fits.
    pub fn charge(self: &Rc<Self>, claim: &StoredClaim, cost: u64) {
        if claim.values().is_some_and(<[_]>::is_empty) {
            return;
        }
        let now = self.time_in(self.zones[claim.key.zone].store);
        let now = now.max(claim.reading.now);
        let entry = claim.entry(claim.terms.units(cost), claim.window_end_at(now));
        // A sum loses the values of `distinct=`.
        let prefers_letter =
            claim.values().is_some() && self.has_room(claim.key.zone, ROOM_WHILE_DOWN);
        if prefers_letter || !self.keep(claim.key, Owed::Counts, entry) {
            self.tell(claim.key, &script::charge(claim, cost, now, &self.zones));
        }
    }

    /// For values of `distinct=` that this node has counted alone. False if they find no room.
    pub fn charge_values(self: &Rc<Self>, claim: &StoredClaim) -> bool {
        let has_room = self.has_room(claim.key.zone, ROOM_WHILE_DOWN);
        if has_room {
            self.charge(claim, claim.cost);
        }
        has_room
    }

    pub(super) fn give_back(self: &Rc<Self>, claim: &StoredClaim, cost: u64) {
        let charged = claim.reading_after();
        let now = self.time_in(self.zones[claim.key.zone].store);
        let left = claim.terms.aged(charged, now.saturating_sub(charged.now));
        let units = left.map_or(0, |left| left.spent.min(claim.terms.units(cost)));
        // A value that stays marked must stay paid for. A rate's refund would drain in a table.
        let prefers_letter = claim.values().is_some()
            || matches!(claim.terms.shape, Shape::Rate { .. })
                && self.has_room(claim.key.zone, ROOM_WHILE_DOWN);
        let entry = claim.entry(units, charged.window_end);
        if prefers_letter || !self.keep(claim.key, Owed::Refunds, entry) {
            self.tell(claim.key, &script::give_back(claim, cost, &self.zones));
        }
    }

    /// Takes a part of what this node has counted alone, and has sent, off the store's counter again.
    pub fn carry_back(self: &Rc<Self>, zone: usize, taken: Taken) {
        let key = StoredKey { zone, id: taken.id };
        // Only a letter waits in the store for a charge that it has overtaken.
        if self.has_room(zone, ROOM_WHILE_DOWN) || !self.keep(key, Owed::Refunds, Some(taken.entry))
        {
            self.tell(key, &script::carry("subtract", key, taken, 0, &self.zones));
        }
    }

    /// Forgets what a key has spent until now, also if the store learns of that later.
    pub fn forgive_in_time(self: &Rc<Self>, zone: usize, id: u64) {
        let (key, store) = (StoredKey { zone, id }, self.zones[zone].store);
        let now = self.time_in(store);
        if !self.keep(key, Owed::Pardons, mark(now + PARDON_LIFE)) {
            // One that is on time clears all that it finds.
            let until = now + self.link.timeout(store).as_millis() as u64;
            self.tell(key, &script::forgive(key, until, u64::MAX, &self.zones));
        }
    }

    /// Hands the store a ban that this node has started alone.
    pub fn ban(self: &Rc<Self>, zone: usize, id: u64, until: u64) {
        let key = StoredKey { zone, id };
        if !self.keep(key, Owed::Bans, mark(until)) {
            self.tell(key, &script::ban(key, until, &self.zones));
        }
    }

    /// Whether to [`Self::carry`] keys that no request asks for.
    pub fn has_room_to_sweep(&self, zone: usize) -> bool {
        self.has_room(zone, ROOM_FOR_SWEEPS)
    }

    /// Sends a batch of a zone's rows, from [`StoredKeyval::add_rows`](crate::keyval::StoredKeyval::add_rows).
    pub fn report(self: &Rc<Self>, zone: usize, rows: &Call) {
        self.tell(StoredKey { zone, id: REPORT }, rows);
    }

    /// Whether such a batch waits in the outbox.
    pub fn owes_report(&self, zone: usize) -> bool {
        let subject = self.subject(StoredKey { zone, id: REPORT });
        let waits = self.with_memory(self.zones[zone].store, |memory, process| {
            let letters = || memory.outbox.letters(process, |it, _| it == subject);
            !memory.outbox.is_empty() && !letters().is_empty()
        });
        waits == Some(true)
    }

    /// Makes a letter of what has waited in a table. False if it must wait on.
    pub fn carry(&self, zone: usize, owed: Owed, taken: Taken) -> bool {
        let (key, zones) = (StoredKey { zone, id: taken.id }, &self.zones[..]);
        if !self.can_send(key) {
            return false;
        }
        let now = self.time_in(zones[zone].store);
        let call = match (owed, taken.entry) {
            (Owed::Pardons, Entry::Quota { end, .. }) => {
                script::forgive(key, end.saturating_sub(PARDON_LIFE), u64::MAX, zones)
            }
            (Owed::Bans, Entry::Quota { end, .. }) => script::ban(key, end, zones),
            (Owed::Refunds, _) => script::carry("refund", key, taken, now, zones),
            _ => script::carry("add", key, taken, now, zones),
        };
        self.try_to_tell_later(key, &call)
    }
}
