//! How nodes take turns at a key's slots while requests wait for them. The rule is in `turns.lua`.

use super::claim::StoredKey;
use super::{StoredLimits, script};
use crate::{Result, from_redis_value};

/// A node that queues for a key's slots.
#[derive(Clone, Copy, Debug)]
pub struct Contender {
    /// Above 0, and within what a Lua number holds.
    pub node: u64,
    /// How many of the slots it has.
    pub held: u64,
}

#[derive(Clone, Copy)]
pub struct Wish {
    pub contender: Contender,
    /// The highest that any of its waiters has.
    pub limit: u64,
    /// In milliseconds. It also ends when the node takes a slot.
    pub lifetime: u64,
}

impl StoredLimits {
    /// Tells the other nodes that this one waits. Answers with how many slots are in flight or kept
    /// for them. Unless this fails, `on_reply` runs later.
    pub fn wait_for_slot(
        &self,
        zone: usize,
        id: u64,
        wish: Wish,
        on_reply: impl FnOnce(Result<u64>) + 'static,
    ) -> Result<()> {
        let key = StoredKey { zone, id };
        self.run(key, script::wait(key, wish, &self.zones), move |reply| {
            on_reply(reply.and_then(|reply| Ok(from_redis_value(reply)?)))
        })
    }
}
