//! Who goes next.

use crate::rule::Malformed;
use crate::units::whole_number;

pub fn parse_weight(text: &str) -> Result<u64, Malformed> {
    whole_number(text)
        .filter(|weight| (1..=10_000).contains(weight))
        .ok_or(Malformed::Weight)
}

/// Of an identity that waits. The least goes first.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Standing {
    load: u64,
    turn: Turn,
}

/// Orders identities that hold equally many slots for their weights.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Turn {
    /// On a clock that shows the `due` of the latest turn taken.
    pub due: u64,
    /// Rises with each turn that is given out.
    pub stamp: u64,
}

impl Standing {
    pub fn new(held: u64, weight: u64, turn: Turn) -> Self {
        Self {
            load: (held << 32) / weight.max(1),
            turn,
        }
    }
}

impl Turn {
    /// For an identity that begins to wait, or was just served. A heavier one is due again sooner,
    /// so that weights also count where there are too few slots to divide.
    pub fn after(clock: u64, weight: u64, stamp: u64) -> Self {
        Self {
            due: clock + (1 << 24) / weight.max(1),
            stamp,
        }
    }
}

/// The oldest request of an identity under one limit.
#[derive(Clone, Copy, Debug)]
pub struct Candidate<T> {
    pub tag: T,
    pub identity: u64,
    pub limit: u64,
    pub standing: Standing,
    pub ticket: u64,
}

/// Who gets a slot while so many are `taken`.
pub fn next<T>(candidates: impl Iterator<Item = Candidate<T>>, taken: u64) -> Option<T> {
    let better = |a: Candidate<T>, b: Candidate<T>| {
        let is_a_first = if a.identity == b.identity {
            a.ticket <= b.ticket
        } else {
            a.standing <= b.standing
        };
        if is_a_first { a } else { b }
    };
    candidates
        .filter(|candidate| candidate.limit > taken)
        .reduce(better)
        .map(|candidate| candidate.tag)
}
