//! This worker's concurrency slots and holds. In the store they lapse unless they are held again.

use super::claim::{StoredClaim, StoredKey};
use super::{StoredLimits, script};
use crate::Value;
use limit_id_limiter::clock::SECOND;
use std::collections::HashMap;
use std::rc::Rc;

/// A quarter of `SLOT_TTL` in slots.lua.
const HEARTBEAT: u64 = 3 * SECOND;
/// After so long a slot has lapsed by itself.
const RELEASE_PATIENCE: u64 = 4 * HEARTBEAT;
/// Leaves most of the queue to requests.
const MAX_CALLS_PER_TICK: usize = 4000;

#[derive(Clone, Copy)]
struct Slot {
    key: StoredKey,
    cost: u64,
    /// When it is next to be held. Once its request has ended, when it has surely lapsed.
    due: u64,
    /// Whether the store may have heard of it.
    is_told: bool,
    /// In the node's roster.
    place: Option<usize>,
}

/// Both by token.
#[derive(Default)]
pub(super) struct Slots {
    /// Also those that are being asked for.
    held: HashMap<u64, Slot>,
    /// Their requests have ended, but the store could not be told.
    unreleased: HashMap<u64, Slot>,
}

impl StoredLimits {
    /// Before the store is asked, so that the slot is released even if this worker dies meanwhile.
    pub(super) fn expect_slot(&self, claim: &StoredClaim) {
        self.add_slot(claim, claim.receipt, u64::MAX, true);
    }

    pub(super) fn keep_slot(&self, claim: &StoredClaim) {
        if let Some(slot) = self.slots.borrow_mut().held.get_mut(&claim.receipt) {
            slot.due = self.now() + HEARTBEAT;
        }
    }

    /// For a slot that the store has not given.
    pub(super) fn forget_slot(&self, claim: &StoredClaim) {
        if let Some(slot) = self.slots.borrow_mut().held.remove(&claim.receipt) {
            self.leave_roster(slot);
        }
    }

    /// Has the store count a slot that this node gave alone, as soon as it can. Gives its receipt.
    pub fn hold(&self, claim: &StoredClaim) -> u64 {
        let token = self.token();
        self.add_slot(claim, token, 0, false);
        token
    }

    fn add_slot(&self, claim: &StoredClaim, token: u64, due: u64, is_told: bool) {
        let (key, cost) = (claim.key, claim.slot_size());
        let entry = [token, cost, key.id, self.zone_numbers[key.zone]];
        let place = self.with_memory(self.zones[key.zone].store, |memory, process| {
            memory.roster.enter(entry, process)
        });
        let slot = Slot {
            key,
            cost,
            due,
            is_told,
            place: place.flatten(),
        };
        self.slots.borrow_mut().held.insert(token, slot);
    }

    fn leave_roster(&self, slot: Slot) {
        if let Some(place) = slot.place {
            let store = self.zones[slot.key.zone].store;
            self.with_memory(store, |memory, _| memory.roster.leave(place));
        }
    }

    /// Harmless for a slot that the store never gave.
    pub(super) fn release_slot(self: &Rc<Self>, claim: &StoredClaim) {
        let held = self.slots.borrow_mut().held.remove(&claim.receipt);
        let slot = Slot {
            key: claim.key,
            cost: claim.slot_size(),
            due: self.now() + RELEASE_PATIENCE,
            is_told: held.is_none_or(|slot| slot.is_told),
            place: held.and_then(|slot| slot.place),
        };
        self.send_release(claim.receipt, slot);
    }

    pub(super) fn release_all_slots(self: &Rc<Self>) {
        let Slots { held, unreleased } = self.slots.take();
        for (token, slot) in held.into_iter().chain(unreleased) {
            self.send_release(token, slot);
        }
    }

    fn send_release(self: &Rc<Self>, token: u64, slot: Slot) {
        if !slot.is_told {
            return self.leave_roster(slot);
        }
        let call = script::release(slot.key, &script::slot_name(token, slot.cost), &self.zones);
        let limits = Rc::clone(self);
        let try_later =
            move |limits: &Self| _ = limits.slots.borrow_mut().unreleased.insert(token, slot);
        let sent = self.run(slot.key, call, move |reply| match reply {
            Ok(_) => limits.leave_roster(slot),
            Err(_) => try_later(&limits),
        });
        if sent.is_err() {
            try_later(self);
        }
    }

    pub(super) fn tend_slots(self: &Rc<Self>) {
        (0..self.mail.len()).for_each(|store| self.adopt_slots(store));
        let now = self.now();
        let mut slots = self.slots.borrow_mut();
        for (_, lapsed) in slots.unreleased.extract_if(|_, slot| slot.due <= now) {
            self.leave_roster(lapsed);
        }
        let reachable = slots
            .unreleased
            .extract_if(|_, slot| !self.is_down(slot.key));
        let releases: Vec<(u64, Slot)> = reachable.take(MAX_CALLS_PER_TICK).collect();
        drop(slots);
        for (token, slot) in releases {
            self.send_release(token, slot);
        }
        self.hold_slots();
    }

    /// Takes over the releases that ended workers have left.
    fn adopt_slots(&self, store: usize) {
        let zones = || (0..self.zones.len()).filter(|&zone| self.zones[zone].store == store);
        if !zones().any(|zone| self.zones[zone].holds_slots()) {
            return;
        }
        self.with_memory(store, |memory, process| {
            for (place, [token, cost, id, number]) in memory.roster.adopt(process) {
                let Some(zone) = zones().find(|&zone| self.zone_numbers[zone] == number) else {
                    memory.roster.leave(place);
                    continue;
                };
                let slot = Slot {
                    key: StoredKey { zone, id },
                    cost,
                    due: self.now() + RELEASE_PATIENCE,
                    is_told: true,
                    place: Some(place),
                };
                self.slots.borrow_mut().unreleased.insert(token, slot);
            }
        });
    }

    /// Sends the heartbeats that are due. After an outage all are, as the store may be empty.
    pub(super) fn hold_slots(self: &Rc<Self>) {
        let now = self.now();
        let mut heartbeats: HashMap<StoredKey, Vec<(u64, String)>> = HashMap::new();
        let mut room = MAX_CALLS_PER_TICK;
        for (&token, slot) in &mut self.slots.borrow_mut().held {
            if self.is_down(slot.key) {
                slot.due = if slot.due == u64::MAX { slot.due } else { 0 };
            } else if slot.due <= now && room > 0 {
                (slot.due, slot.is_told, room) = (now + HEARTBEAT, true, room - 1);
                let name = script::slot_name(token, slot.cost);
                heartbeats.entry(slot.key).or_default().push((token, name));
            }
        }
        for (key, slots) in heartbeats {
            let (tokens, names): (Vec<_>, Vec<_>) = slots.into_iter().unzip();
            let deadline = self.deadline(self.zones[key.zone].store);
            let call = script::hold(key, &names, deadline, &self.zones);
            let limits = Rc::clone(self);
            // One that is not even sent is repeated at the next heartbeat.
            let _ = self.run(key, call, move |reply| {
                if reply != Ok(Value::Nil) {
                    limits.hold_again(&tokens);
                }
            });
        }
    }

    fn hold_again(&self, tokens: &[u64]) {
        let held = &mut self.slots.borrow_mut().held;
        for token in tokens {
            held.entry(*token).and_modify(|slot| slot.due = 0);
        }
    }
}
