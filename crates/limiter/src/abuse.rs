//! `ban=` and `distinct=`. Each keeps its marks in a quota table beside the zone's, so they take no
//! counter's room.
//!
//! A key's marks change only under the lock of its counter, and their table's lock is taken inside
//! that. To forget the mark of a value only has it counted again, and a table of bans forgets
//! nothing.

#[cfg(all(test, feature = "loom"))]
mod races;

use crate::claim::{Claim, Outcome, Reading, Wait};
use crate::clock::Clock;
use crate::lock::Process;
use crate::rule::Rule;
use crate::state::mix;
use crate::table::Table;
use std::cell::Cell;

/// In milliseconds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ban {
    pub time: u64,
    /// 0 if further bans do not double.
    pub max: u64,
}

/// One of the values that a request has for `distinct=`: its id, with what the decision has found
/// in its lowest bits.
#[derive(Clone, Copy)]
pub struct Value<'a>(pub &'a Cell<u64>);

const IS_NEW: u64 = 1;
const IS_USED_ONCE: u64 = 2;

impl Value<'_> {
    pub fn id(self) -> u64 {
        self.0.get() | IS_NEW | IS_USED_ONCE
    }

    pub fn is_new(self) -> bool {
        self.0.get() & IS_NEW != 0
    }

    pub fn set_new(self, is_new: bool) {
        self.set(if is_new { IS_NEW } else { 0 });
    }

    fn set(self, found: u64) {
        self.0.set(self.0.get() & !(IS_NEW | IS_USED_ONCE) | found);
    }
}

/// Of one claim.
#[derive(Default)]
pub struct AbuseCheck<'a> {
    pub ban: Option<(Ban, &'a Table<'a>)>,
    /// Each is a [`Value`].
    pub values: Option<(&'a [Cell<u64>], &'a Table<'a>)>,
    /// The milliseconds of a ban that the decision has started.
    pub new_ban: Cell<u64>,
    /// The claim's reading, which a ban has replaced.
    pub before_ban: Cell<Reading>,
    /// The key's own mark among the values, as the decision has found it.
    pub forgiven: Cell<Option<(u64, u64)>>,
}

/// The counts of a ban's mark, which has the key's id.
const STARTED_HERE: u64 = 1;
const SEEN_IN_STORE: u64 = 2;

/// Its count is one more than the key's bans in a row.
fn strikes_id(id: u64) -> u64 {
    mix([id, 1])
}

/// Its count is twice the key's generation, and one more once a second request has used the value.
/// The key's own mark holds its generation once it has been forgiven.
fn value_id(id: u64, value: Value<'_>) -> u64 {
    mix([mix([id]), value.id()])
}

impl Ban {
    /// After so many earlier ones.
    fn length(self, strikes: u64) -> u64 {
        self.time
            .saturating_mul(1 << strikes.min(40))
            .min(self.max.max(self.time))
    }

    /// Gives its length. `None` if the table is full.
    fn start(self, bans: &Table<'_>, id: u64, now: u64, process: Process) -> Option<u64> {
        let strikes = bans
            .mark(strikes_id(id), now)
            .map_or(0, |(count, _)| count - 1);
        let length = self.length(strikes);
        bans.set_mark(id, (STARTED_HERE, now + length), now, process)?;
        if self.max > 0 {
            bans.set_mark(
                strikes_id(id),
                ((strikes + 2).min(64), now + length + self.max),
                now,
                process,
            );
        }
        Some(length)
    }
}

/// Makes a node's ban on a key the store's, which ends at `until` or does not exist.
pub fn follow_ban(bans: &Table<'_>, id: u64, until: u64, now: u64, process: Process) {
    if banned_until(bans, id, now).unwrap_or(0) != until {
        bans.set_mark(
            id,
            (if until > 0 { SEEN_IN_STORE } else { 0 }, until),
            now,
            process,
        );
    }
}

/// The end of a ban that this node has started alone. From now on the store has the say over it.
pub fn hand_over_ban(bans: &Table<'_>, id: u64, now: u64, process: Process) -> Option<u64> {
    let (_, until) = bans.mark(id, now).filter(|mark| mark.0 == STARTED_HERE)?;
    bans.set_mark(id, (SEEN_IN_STORE, until), now, process);
    Some(until)
}

pub fn banned_until(bans: &Table<'_>, id: u64, now: u64) -> Option<u64> {
    bans.mark(id, now).map(|(_, end)| end)
}

/// Clears a key from a zone's tables, with its ban and its values.
pub fn forgive<'t>(
    tables: impl Iterator<Item = &'t Table<'t>> + Clone,
    [bans, values]: [Option<&Table<'_>>; 2],
    id: u64,
    clock: Clock,
    process: Process,
) {
    let left = tables
        .clone()
        .filter_map(|table| table.get(id, clock)?.clears_in(clock))
        .max();
    tables.for_each(|table| table.remove(id, process));
    if let Some(bans) = bans {
        lift_ban(bans, id, process);
    }
    if let (Some(values), Some(left)) = (values, left) {
        forget_values(values, id, clock.wall + left, clock.wall, process);
    }
}

/// Also forgets the key's earlier bans.
fn lift_ban(bans: &Table<'_>, id: u64, process: Process) {
    [id, strikes_id(id)]
        .into_iter()
        .for_each(|id| bans.remove(id, process));
}

/// Makes the values new again that a key has used in windows which end by `end`.
pub fn forget_values(values: &Table<'_>, id: u64, end: u64, now: u64, process: Process) {
    let (count, earlier_end) = values.mark(id, now).unwrap_or((1, 0));
    values.set_rare_mark(id, (count + 1, end.max(earlier_end)), now, process);
}

impl AbuseCheck<'_> {
    /// How many of its values are new. `None` without `distinct=`.
    #[inline]
    pub(crate) fn new_values(&self) -> Option<u64> {
        Some(
            self.values?
                .0
                .iter()
                .map(Value)
                .filter(|value| value.is_new())
                .count() as u64,
        )
    }

    fn generation(&self) -> u64 {
        self.forgiven.get().map_or(1, |(generation, _)| generation)
    }

    /// Before the key is checked.
    pub(crate) fn find_new_values(
        &self,
        id: u64,
        Reading {
            window_end, now, ..
        }: Reading,
    ) {
        let Some((values, marks)) = self.values else {
            return;
        };
        self.forgiven.set(marks.rare_mark(id, now));
        for value in values.iter().map(Value) {
            value.set(match marks.mark(value_id(id, value), now) {
                Some((count, end)) if count / 2 == self.generation() && end <= window_end => {
                    (1 - count % 2) * IS_USED_ONCE
                }
                _ => IS_NEW,
            });
        }
    }

    /// The key's own mark must outlast those that it makes count, which last `until` then.
    fn outlast(&self, marks: &Table<'_>, id: u64, until: u64, now: u64, process: Process) {
        if self.forgiven.get().is_some_and(|(_, end)| end < until) {
            marks.set_rare_mark(id, (self.generation(), until), now, process);
        }
    }

    /// As the key passes. It `pays` for its new values unless its cost comes later.
    pub(crate) fn mark_values(
        &self,
        id: u64,
        Reading {
            window_end, now, ..
        }: Reading,
        pays: bool,
        process: Process,
    ) {
        let Some((values, marks)) = self.values else {
            return;
        };
        self.outlast(marks, id, window_end, now, process);
        for value in values.iter().map(Value) {
            if value.0.get() & IS_USED_ONCE != 0 {
                marks.raise_mark(value_id(id, value), process);
            } else if value.is_new() && pays {
                marks.set_mark(
                    value_id(id, value),
                    (2 * self.generation(), window_end),
                    now,
                    process,
                );
            }
        }
    }

    /// Makes its new values unused again, and counts them. One that another request has had for
    /// free stays.
    fn unmark_values(&self, id: u64, now: u64, process: Process) -> Option<u64> {
        let (values, marks) = self.values?;
        let new = values
            .iter()
            .map(Value)
            .filter(|value| value.is_new())
            .map(|value| value_id(id, value));
        let unused = new.filter(|&id| marks.mark(id, now).is_none_or(|(count, _)| count % 2 == 0));
        Some(unused.inspect(|&id| marks.remove(id, process)).count() as u64)
    }
}

impl<T> Claim<'_, T> {
    /// Makes its new values what it costs and needs.
    #[inline]
    pub fn count_new_values(&mut self) {
        if let Some(new) = self.abuse.and_then(AbuseCheck::new_values) {
            (self.cost, self.needs) = (new * self.cost.min(1), new * self.needs.min(1));
        }
    }

    /// A cost above the whole limit is no sign of abuse. Nor is a hold, which may never be spent.
    pub fn earns_ban(&self) -> bool {
        self.outcome == Outcome::Exceeded
            && self.wait() != Wait::Forever
            && (self.hold.is_none() || self.unspent() == 0)
    }

    pub fn has_values(&self) -> bool {
        self.abuse.is_some_and(|abuse| abuse.values.is_some())
    }

    /// Whether its charge has paid for a value, or has used one a second time and left none unpaid.
    pub fn has_marked_values(&self) -> bool {
        let Some((values, _)) = self.abuse.and_then(|abuse| abuse.values) else {
            return false;
        };
        let found = values.iter().fold(0, |found, value| found | value.get());
        self.cost > 0 || found & (IS_NEW | IS_USED_ONCE) == IS_USED_ONCE
    }

    /// For a refund of so many `units`. Gives those that are due: with `distinct=`, the values that
    /// are unused again.
    #[inline]
    pub fn give_back_values(&self, units: u64, now: u64, process: Process) -> u64 {
        let abuse = self.abuse.filter(|_| units > 0);
        let unused = abuse.and_then(|it| it.unmark_values(self.id, now, process));
        unused.unwrap_or(units)
    }

    /// Makes the node's marks of its values what a store has answered, to go on from in an outage.
    pub fn follow_values(&self, now: u64, process: Process) {
        let (Some(abuse), Rule::Quota(quota)) = (self.abuse, self.rule) else {
            return;
        };
        let Some((values, marks)) = abuse.values.filter(|_| self.outcome == Outcome::Charged)
        else {
            return;
        };
        let end = quota.end_of_window(self.reading.window_end, now);
        abuse.forgiven.set(marks.rare_mark(self.id, now));
        abuse.outlast(marks, self.id, end, now, process);
        for value in values.iter().map(Value) {
            let id = value_id(self.id, value);
            let unused = 2 * abuse.generation();
            let mark = match marks.mark(id, now) {
                _ if value.is_new() => (if self.cost > 0 { unused } else { 0 }, end),
                Some((count, known)) if count / 2 == abuse.generation() => {
                    (unused + 1, known.min(end))
                }
                _ => (unused + 1, end),
            };
            marks.set_mark(id, mark, now, process);
        }
    }

    /// After it is checked. Starts a ban if it was refused, and refuses it if one holds.
    pub(crate) fn meet_ban(&mut self, now: u64, process: Process) {
        let Some(abuse) = self.abuse else { return };
        let Some((ban, bans)) = abuse.ban else { return };
        if let Some(until) = banned_until(bans, self.id, now) {
            return self.note_ban(until, now);
        }
        if self.earns_ban()
            && let Some(length) = ban.start(bans, self.id, now, process)
        {
            abuse.new_ban.set(length);
            self.note_ban(now + length, now);
        }
    }

    /// With what its key has really spent. A ban makes that look like the whole limit.
    pub fn without_ban(&self) -> Self
    where
        T: Copy,
    {
        match self.abuse {
            Some(abuse) if self.outcome == Outcome::Banned => Self {
                reading: abuse.before_ban.get(),
                outcome: Outcome::Uncharged,
                ..*self
            },
            _ => *self,
        }
    }

    /// Refuses it until both the ban and the limit let it pass.
    pub fn note_ban(&mut self, until: u64, now: u64) {
        let wait = if let Wait::Milliseconds(wait) = self.wait() {
            wait
        } else {
            0
        };
        if let Some(abuse) = self.abuse {
            abuse.before_ban.set(self.reading);
        }
        self.reading = Reading {
            spent: self.rule.capacity(),
            window_end: until.max(now + wait),
            now,
        };
        self.outcome = Outcome::Banned;
    }
}
