//! Counts that this node made alone, on their way into the store.

use super::claim::StoredKey;
use super::{StoredLimits, script};
use crate::Value;
use limit_id_limiter::table::Taken;
use std::collections::HashMap;
use std::rc::Rc;

/// Leaves most of the queue to requests.
const MAX_CARRIES: usize = 2000;

#[derive(Clone, Copy)]
pub(super) struct Carry {
    key: StoredKey,
    taken: Taken,
    has_plans: bool,
    is_under_way: bool,
}

/// By token, until the store has answered.
pub(super) type Carries = HashMap<u64, Carry>;

impl StoredLimits {
    /// How many more counters of this zone [`Limits::carry`] should be given now.
    pub fn room_to_carry(&self, zone: usize) -> usize {
        let is_down = self.link.is_down(self.zones[zone].store);
        if is_down {
            0
        } else {
            MAX_CARRIES.saturating_sub(self.carries.borrow().len())
        }
    }

    /// Adds a counter to the store's, once however often the call fails.
    pub fn carry(self: &Rc<Self>, zone: usize, taken: Taken, has_plans: bool) {
        self.send_carry(
            self.token(),
            Carry {
                key: StoredKey { zone, id: taken.id },
                taken,
                has_plans,
                is_under_way: true,
            },
        );
    }

    /// For a process that is exiting: what the store has not acknowledged, by zone.
    pub fn uncarried(&self) -> impl Iterator<Item = (usize, Taken)> {
        self.carries
            .take()
            .into_values()
            .map(|carry| (carry.key.zone, carry.taken))
    }

    pub(super) fn carry_again(self: &Rc<Self>) {
        let is_due = |_: &u64, carry: &mut Carry| !carry.is_under_way && !self.is_down(carry.key);
        let due: Vec<_> = self.carries.borrow_mut().extract_if(is_due).collect();
        for (token, carry) in due {
            self.send_carry(token, carry);
        }
    }

    fn send_carry(self: &Rc<Self>, token: u64, carry: Carry) {
        let limits = Rc::clone(self);
        let key = carry.key;
        let call = script::carry(key, carry.taken, carry.has_plans, token, &self.zones)
            .arg(self.deadline(self.zones[key.zone].store));
        let sent = self.run(key, call, move |reply| {
            let mut carries = limits.carries.borrow_mut();
            match reply {
                Ok(Value::Nil) => carries.remove(&token),
                _ => carries.insert(
                    token,
                    Carry {
                        is_under_way: false,
                        ..carry
                    },
                ),
            };
        });
        self.carries.borrow_mut().insert(
            token,
            Carry {
                is_under_way: sent.is_ok(),
                ..carry
            },
        );
    }
}
