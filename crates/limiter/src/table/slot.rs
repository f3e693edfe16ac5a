//! One key's two words.

use crate::lock::Word;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

/// An id and its state. State 0 is a free slot, whatever the id.
#[derive(Clone, Copy)]
pub(crate) struct Slot<'m>(pub(super) &'m [Word; 2]);

impl PartialEq for Slot<'_> {
    fn eq(&self, other: &Self) -> bool {
        std::ptr::eq(self.0, other.0)
    }
}

impl Slot<'_> {
    #[inline]
    pub fn id(self) -> u64 {
        self.0[0].load(Relaxed)
    }

    #[inline]
    pub fn state(self) -> u64 {
        self.0[1].load(Acquire)
    }

    #[inline]
    pub(crate) fn set_state(self, state: u64) {
        self.0[1].store(state, Release);
    }

    /// Goes through the free state, so that no step pairs one key with another's count.
    pub(super) fn replace(self, id: u64, state: u64) {
        self.set_state(0);
        self.0[0].store(id, Release);
        self.set_state(state);
    }

    /// The id and state without the lock; `None` if the slot is free or changing hands.
    #[inline]
    pub(super) fn snapshot(self) -> Option<(u64, u64)> {
        let id = self.0[0].load(Acquire);
        let state = self.state();
        (state != 0 && self.id() == id).then_some((id, state))
    }
}
