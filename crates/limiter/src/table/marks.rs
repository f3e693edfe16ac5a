//! A quota table as a set of marks, each with a count and an end.

use super::Table;
use super::counter::QuotaState;
use crate::lock::{Process, lock};
use std::sync::atomic::Ordering::Relaxed;

impl Table<'_> {
    /// The count and the end of a live one. Takes no lock.
    #[inline]
    pub(crate) fn mark(&self, id: u64, now: u64) -> Option<(u64, u64)> {
        let (_, state) = self
            .find(id)?
            .snapshot()
            .filter(|&(found, _)| found == id)?;
        Some(QuotaState::unpack(state))
            .filter(|it| it.end > now)
            .map(|it| (it.count, it.end))
    }

    /// A count of 0 removes it. `None` if there is no room.
    pub(crate) fn set_mark(
        &self,
        id: u64,
        (count, end): (u64, u64),
        now: u64,
        process: Process,
    ) -> Option<()> {
        let _guard = lock(self.group(id).lock(), process);
        let slot = self.find(id).or_else(|| {
            let [vacancy, ..] = (count > 0).then(|| self.lightest(id, now, |_| false))?;
            if vacancy.is_none_or(|vacancy| vacancy.spent > 0.0) {
                self.count_forgotten(id);
            }
            vacancy.map(|vacancy| vacancy.slot)
        });
        slot.map(|slot| {
            self.write(
                slot,
                id,
                QuotaState {
                    count,
                    end,
                    period: 0,
                }
                .pack(),
            )
        })
    }

    /// Adds one to an even count.
    pub(crate) fn raise_mark(&self, id: u64, process: Process) {
        let _guard = lock(self.group(id).lock(), process);
        self.find(id)
            .filter(|slot| slot.state() != 0)
            .inspect(|slot| slot.set_state(slot.state() | 1));
    }

    /// One of a kind that most groups have none of, and are not searched for.
    #[inline]
    pub(crate) fn rare_mark(&self, id: u64, now: u64) -> Option<(u64, u64)> {
        (self.group(id).rare_marks_until().load(Relaxed) > now).then(|| self.mark(id, now))?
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
