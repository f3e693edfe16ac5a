//! A quota table as a set of marks, each with a count and an end.

use super::Table;
use super::counter::QuotaState;
use crate::lock::{Process, lock};
use std::sync::atomic::Ordering::Relaxed;

impl Table<'_> {
    /// The count and the end of a live one. Takes no lock.
    #[inline]
    pub fn mark(&self, id: u64, now: u64) -> Option<(u64, u64)> {
        let (_, state) = self
            .find(id)?
            .snapshot()
            .filter(|&(found, _)| found == id)?;
        Some(QuotaState::unpack(state))
            .filter(|it| it.end > now)
            .map(|it| (it.count, it.end))
    }

    /// A count of 0 removes it. `None` if there is no room.
    pub fn set_mark(
        &self,
        id: u64,
        (count, end): (u64, u64),
        now: u64,
        process: Process,
    ) -> Option<()> {
        let _guard = lock(self.group(id).lock(), process);
        self.write_mark(id, (count, end), now)
    }

    /// Sets it unless its count is as high already. Gives the count that it had.
    pub fn set_mark_if_higher(
        &self,
        id: u64,
        (count, end): (u64, u64),
        now: u64,
        process: Process,
    ) -> u64 {
        let _guard = lock(self.group(id).lock(), process);
        let before = self.mark(id, now).map_or(0, |(count, _)| count);
        if count > before {
            self.write_mark(id, (count, end), now);
        }
        before
    }

    /// Needs the lock.
    fn write_mark(&self, id: u64, (count, end): (u64, u64), now: u64) -> Option<()> {
        let slot = self.find(id).or_else(|| {
            if count == 0 {
                return None;
            }
            let [vacancy, ..] = self.lightest(id, now, |_| false);
            if vacancy.is_none_or(|vacancy| vacancy.spent > 0.0) {
                self.count_forgotten(id);
            }
            vacancy.map(|vacancy| vacancy.slot)
        })?;
        let state = QuotaState {
            count,
            end,
            period: 0,
        };
        self.write(slot, id, state.pack());
        Some(())
    }

    /// Adds one to an even count.
    pub(crate) fn raise_mark(&self, id: u64, process: Process) {
        let _guard = lock(self.group(id).lock(), process);
        if let Some(slot) = self.find(id)
            && slot.state() != 0
        {
            slot.set_state(slot.state() | 1);
        }
    }

    /// Like [`Self::mark`], but skips the search in a group that has no live rare mark.
    #[inline]
    pub(crate) fn rare_mark(&self, id: u64, now: u64) -> Option<(u64, u64)> {
        if self.group(id).rare_marks_until().load(Relaxed) <= now {
            return None;
        }
        self.mark(id, now)
    }

    pub(crate) fn set_rare_mark(
        &self,
        id: u64,
        (count, end): (u64, u64),
        now: u64,
        process: Process,
    ) {
        self.group(id).rare_marks_until().fetch_max(end, Relaxed);
        self.set_mark(id, (count, end), now, process);
    }
}
