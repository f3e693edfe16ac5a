//! A small set of words that a table's slots refer to: the paces of a rate table, the periods of
//! a quota table's plans, or the workers that use a concurrency table.

use crate::lock::Word;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Release};

pub(super) const INDEX_BITS: u32 = 10;
/// Also the most processes that nginx runs.
const SIZE: usize = if cfg!(all(test, feature = "loom")) {
    4
} else {
    1 << INDEX_BITS
};

#[derive(Clone, Copy)]
pub(super) struct Dictionary<'m>(pub &'m [Word; SIZE]);

impl Dictionary<'_> {
    #[inline]
    pub fn get(self, index: usize) -> u64 {
        self.0[index % SIZE].load(Acquire)
    }

    /// The index of `value`, which is added if it is new. `None` if the dictionary is full.
    pub fn intern(self, value: u64) -> Option<usize> {
        let start = (value ^ value >> 48) as usize % SIZE;
        self.intern_among((start..start + SIZE).map(|index| index % SIZE), value)
    }

    pub fn intern_among(
        self,
        mut indexes: impl Iterator<Item = usize>,
        value: u64,
    ) -> Option<usize> {
        indexes.find(|&index| match self.get(index) {
            0 => {
                self.0[index]
                    .compare_exchange(0, value, AcqRel, Acquire)
                    .unwrap_or_else(|other| other)
                    == 0
                    || self.get(index) == value
            }
            found => found == value,
        })
    }

    pub fn remove(self, index: usize, value: u64) {
        // Fails only if another process removed it first.
        let _ = self.0[index % SIZE].compare_exchange(value, 0, Release, Acquire);
    }

    pub fn entries(self) -> impl Iterator<Item = (usize, u64)> {
        (0..SIZE)
            .map(move |index| (index, self.get(index)))
            .filter(|&(_, value)| value != 0)
    }
}
