//! A sorted set of records, linked through one word of each. It is a treap, ranked by a hash of the
//! record's place.

use super::EntryId;
use super::memory::OrderedWord;
use crate::lock::Word;
use std::cmp::Ordering;

type Node = Option<EntryId>;

/// A record's key must not change while it is in the set. Equal keys are in the order of their
/// places.
pub struct Tree<'m, const N: usize, F> {
    pub root: &'m Word,
    pub records: &'m [[Word; N]],
    /// Which of a record's words holds its children.
    pub links: usize,
    pub key: F,
}

fn rank(place: EntryId) -> u64 {
    let mix = |bits: u64| (bits ^ bits >> 29).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    mix(mix(place.get().into()))
}

impl<'m, const N: usize, K: Ord, F: Fn(&'m [Word; N]) -> K> Tree<'m, N, F> {
    pub fn insert(&self, place: EntryId) {
        self.root
            .set_place(self.with(self.root.place(), &self.key_of(place)));
    }

    /// Harmless for a record that is not in it.
    pub fn remove(&self, place: EntryId) {
        self.root
            .set_place(self.without(self.root.place(), &self.key_of(place)));
    }

    pub fn first_from(&self, least: K) -> Node {
        self.nearest(0, |key| key >= least)
    }

    pub fn last_to(&self, most: K) -> Node {
        self.nearest(1, |key| key <= most)
    }

    /// The record furthest to one `side` of those that fit.
    fn nearest(&self, side: usize, fits: impl Fn(K) -> bool) -> Node {
        let mut node = self.root.place();
        let mut found = None;
        while let Some(place) = node {
            let does_fit = fits(self.key_of(place).0);
            if does_fit {
                found = node;
            }
            node = self.children(place)[if does_fit { side } else { 1 - side }];
        }
        found
    }

    fn record(&self, place: EntryId) -> &'m [Word; N] {
        &self.records[place.get() as usize - 1]
    }

    fn key_of(&self, place: EntryId) -> (K, EntryId) {
        ((self.key)(self.record(place)), place)
    }

    fn children(&self, place: EntryId) -> [Node; 2] {
        let links = self.record(place)[self.links].get();
        [
            EntryId::new(links as u32),
            EntryId::new((links >> 32) as u32),
        ]
    }

    fn over(&self, place: EntryId, children: [Node; 2]) -> Node {
        let [lower, higher] = children.map(|child| u64::from(child.map_or(0, EntryId::get)));
        self.record(place)[self.links].set(higher << 32 | lower);
        Some(place)
    }

    fn with(&self, node: Node, new: &(K, EntryId)) -> Node {
        let Some(top) = node.filter(|&top| rank(top) > rank(new.1)) else {
            return self.over(new.1, self.split(node, new));
        };
        let mut children = self.children(top);
        let side = usize::from(*new > self.key_of(top));
        children[side] = self.with(children[side], new);
        self.over(top, children)
    }

    fn without(&self, node: Node, key: &(K, EntryId)) -> Node {
        let top = node?;
        let [lower, higher] = self.children(node?);
        match key.cmp(&self.key_of(top)) {
            Ordering::Equal => self.joined(lower, higher),
            Ordering::Less => self.over(top, [self.without(lower, key), higher]),
            Ordering::Greater => self.over(top, [lower, self.without(higher, key)]),
        }
    }

    /// Those below the key, and those above it.
    fn split(&self, node: Node, key: &(K, EntryId)) -> [Node; 2] {
        let Some(top) = node else { return [None; 2] };
        let mut children = self.children(top);
        let side = usize::from(*key > self.key_of(top));
        let mut parts = self.split(children[side], key);
        children[side] = parts[1 - side];
        parts[1 - side] = self.over(top, children);
        parts
    }

    fn joined(&self, lower: Node, higher: Node) -> Node {
        let (Some(low), Some(high)) = (lower, higher) else {
            return lower.or(higher);
        };
        let [lowest, low_middle] = self.children(low);
        let [high_middle, highest] = self.children(high);
        if rank(low) > rank(high) {
            self.over(low, [lowest, self.joined(low_middle, higher)])
        } else {
            self.over(high, [self.joined(lower, high_middle), highest])
        }
    }
}
