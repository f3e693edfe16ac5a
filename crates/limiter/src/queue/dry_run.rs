//! An estimate of what a queue would do with the requests of a dry run, which all run at once.
//!
//! A request that has ended shows how long it needs a slot. If it found none free, that time, shared
//! among the slots, joins its key's backlog. The backlog is the wait, and drains as time passes.

use super::waits::{self, Ending, Waits};
use crate::lock::Word;
use std::sync::atomic::Ordering::Relaxed;

/// Only keys with a backlog need one. Of two that meet, the earlier starts again.
const BACKLOGS: usize = 1024;
/// A backlog's word has some bits of its key above the microsecond at which it ends.
const TIME_BITS: u32 = 52;

#[derive(Clone, Copy)]
pub struct DryRunQueue<'m> {
    pub waits: Waits<'m>,
    backlogs: &'m [Word; BACKLOGS],
}

/// A request that has ended, and its line's terms. Times are in milliseconds.
#[derive(Clone, Copy)]
pub struct Run {
    pub key: u64,
    pub duration: u64,
    pub found_no_slot: bool,
    pub slots: u64,
    pub max_wait: u64,
    pub max_queue: u64,
}

impl<'m> DryRunQueue<'m> {
    pub fn new(memory: &'m [Word]) -> Option<Self> {
        let (waits, rest) = memory.split_first_chunk::<{ waits::WORDS }>()?;
        Some(Self {
            waits: Waits(waits),
            backlogs: rest.first_chunk()?,
        })
    }

    /// `now` is the steady clock's.
    pub fn note(self, run: Run, now: u64) {
        let (now, max_wait) = (1000 * now, 1000 * run.max_wait);
        let turn = (1000 * run.duration / run.slots.max(1)).max(1);
        let tag = run.key >> TIME_BITS << TIME_BITS;
        let mut outcome = None;
        let backlog = &self.backlogs[run.key as usize % BACKLOGS];
        _ = backlog.fetch_update(Relaxed, Relaxed, |word| {
            let end = Some(word ^ tag).filter(|end| end >> TIME_BITS == 0);
            let ahead = end.unwrap_or(0).saturating_sub(now);
            let wait = ahead + turn;
            outcome = if !run.found_no_slot {
                None
            } else if (ahead + turn / 2) / turn >= run.max_queue {
                Some((Ending::Displaced, 0))
            } else if wait > max_wait {
                Some((Ending::TimedOut, max_wait))
            } else {
                Some((Ending::Served, wait))
            };
            // One that found a slot would still have taken it from those who wait.
            let is_served = outcome.map_or(ahead > 0, |it| it.0 == Ending::Served);
            is_served.then(|| tag | (now + wait.min(max_wait)))
        });
        if let Some((ending, wait)) = outcome {
            self.waits.note(ending, wait / 1000);
        }
    }
}

#[cfg(all(test, not(feature = "loom")))]
mod tests {
    use super::*;

    /// Of requests of a second each that find both slots taken: served, timed out and displaced.
    fn endings(ends: impl Iterator<Item = u64>, max_queue: u64) -> [u64; 3] {
        let memory = Vec::from_iter((0..2000).map(|_| Word::new(0)));
        let queue = DryRunQueue::new(&memory).unwrap();
        let run = Run {
            key: u64::MAX,
            duration: 1000,
            found_no_slot: true,
            slots: 2,
            max_wait: 2000,
            max_queue,
        };
        ends.for_each(|now| queue.note(run, now));
        [Ending::Served, Ending::TimedOut, Ending::Displaced].map(|it| queue.waits.count(it))
    }

    #[test]
    fn a_burst_is_served_as_far_as_time_and_room_allow() {
        assert_eq!(endings((0..28).map(|_| 5000), 100), [4, 24, 0]);
        assert_eq!(endings((0..28).map(|_| 5000), 3), [3, 0, 25]);
    }

    #[test]
    fn of_twice_what_the_slots_can_serve_half_is_refused() {
        assert_eq!(endings((0..400).map(|n| 250 * n), 100), [203, 197, 0]);
    }
}
