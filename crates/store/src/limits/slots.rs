//! The concurrency slots that this worker holds. In the store they lapse unless they are held
//! again.

use super::claim::{StoredClaim, StoredKey};
use super::{StoredLimits, script};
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
struct HeldSlot {
    key: StoredKey,
    cost: u64,
    /// When it was last held, or when its request ended.
    since: u64,
}

/// Both by token.
#[derive(Default)]
pub(super) struct Slots {
    held: HashMap<u64, HeldSlot>,
    /// Their requests have ended, but the store could not be told.
    unreleased: HashMap<u64, HeldSlot>,
}

impl StoredLimits {
    pub(super) fn keep_slot(&self, claim: &StoredClaim) {
        self.slots.borrow_mut().held.insert(
            claim.receipt,
            HeldSlot {
                key: claim.key,
                cost: claim.cost,
                since: self.now(),
            },
        );
    }

    /// Harmless for a slot that the store never gave.
    pub(super) fn release_slot(self: &Rc<Self>, claim: &StoredClaim) {
        self.slots.borrow_mut().held.remove(&claim.receipt);
        self.send_release(
            claim.receipt,
            HeldSlot {
                key: claim.key,
                cost: claim.cost,
                since: self.now(),
            },
        );
    }

    pub(super) fn release_all_slots(self: &Rc<Self>) {
        let Slots { held, unreleased } = self.slots.take();
        for (token, slot) in held.into_iter().chain(unreleased) {
            self.send_release(token, slot);
        }
    }

    fn send_release(self: &Rc<Self>, token: u64, slot: HeldSlot) {
        let call = script::release(slot.key, &script::slot_name(token, slot.cost), &self.zones);
        let limits = Rc::clone(self);
        let try_later =
            move |limits: &Self| _ = limits.slots.borrow_mut().unreleased.insert(token, slot);
        let sent = self.run(slot.key, call, move |reply| {
            if reply.is_err() {
                try_later(&limits);
            }
        });
        if sent.is_err() {
            try_later(self);
        }
    }

    pub(super) fn tend_slots(self: &Rc<Self>) {
        let now = self.now();
        let mut slots = self.slots.borrow_mut();
        slots
            .unreleased
            .retain(|_, slot| now.saturating_sub(slot.since) < RELEASE_PATIENCE);
        let reachable = slots
            .unreleased
            .extract_if(|_, slot| !self.is_down(slot.key));
        let releases: Vec<(u64, HeldSlot)> = reachable.take(MAX_CALLS_PER_TICK).collect();

        let mut heartbeats: HashMap<StoredKey, Vec<String>> = HashMap::new();
        let is_due = |slot: &HeldSlot| {
            now.saturating_sub(slot.since) >= HEARTBEAT && !self.is_down(slot.key)
        };
        for (&token, slot) in slots
            .held
            .iter_mut()
            .filter(|(_, slot)| is_due(slot))
            .take(MAX_CALLS_PER_TICK)
        {
            slot.since = now;
            heartbeats
                .entry(slot.key)
                .or_default()
                .push(script::slot_name(token, slot.cost));
        }
        drop(slots);

        for (token, slot) in releases {
            self.send_release(token, slot);
        }
        for (key, names) in heartbeats {
            self.tell(key, script::hold(key, &names, &self.zones));
        }
    }
}
