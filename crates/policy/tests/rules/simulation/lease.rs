//! A model of `lease`: a worker takes a block with an answer, and gives further answers from that.

use super::{Call, World};
use limit_id_limiter::claim::{Outcome, Reading, StoreAnswer};
use limit_id_limiter::state::Change;
use limit_id_limiter::table::Entry;
use std::cell::RefCell;
use std::collections::HashMap;

const BLOCK: u64 = 10;

/// By id: the last answer, and what is left of the block, which the store counts as spent.
#[derive(Default)]
pub struct Leases(RefCell<HashMap<u64, (StoreAnswer, u64)>>);

fn entry(count: u64, Reading { window_end, .. }: Reading) -> Entry {
    Entry::Quota {
        count,
        end: window_end,
    }
}

impl Leases {
    pub fn decide(&self, call: Call) -> Vec<Option<StoreAnswer>> {
        let claim = call.admitted().stored_claims().unwrap().0[0];
        let (World { store, clock, .. }, leases) = (call.worker.world, &mut self.0.borrow_mut());
        if let Some((next, left)) = leases.get_mut(&claim.id)
            && *left >= claim.cost
        {
            let answer = next.clone();
            next.reading.spent += claim.cost;
            *left -= claim.cost;
            return vec![Some(answer)];
        }
        if let Some((last, left)) = leases.remove(&claim.id) {
            store.send(
                Change::Refund(claim.id, entry(left, last.reading)),
                clock.get(),
            );
        }
        let answers = store.decide(call);
        if let [Some(answer)] = &answers[..]
            && answer.outcome == Outcome::Charged
            && answer.reading.spent + claim.cost + BLOCK <= claim.rule.capacity()
        {
            store.send(
                Change::Charge(claim.id, entry(BLOCK, answer.reading)),
                clock.get(),
            );
            let mut next = answer.clone();
            next.reading.spent += claim.cost;
            leases.insert(claim.id, (next, BLOCK));
        }
        answers
    }

    pub fn hand_back(&self, world: &World) {
        for (id, (last, left)) in self.0.take() {
            let refund = Change::Refund(id, entry(left, last.reading));
            world.store.send(refund, world.clock.get());
        }
    }

    pub fn unused(&self, id: u64) -> u64 {
        self.0.borrow().get(&id).map_or(0, |(_, left)| *left)
    }
}
