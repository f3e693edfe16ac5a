//! What `report_size=` keeps of a key: copies of its count in two windows.

use super::KeyvalEntry;
use crate::claim::Reading;
use crate::rule::{Calendar, Quota};
use serde::{Deserialize, Serialize};

/// One window of one key.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct WindowUsage {
    pub end: u64,
    pub count: u64,
    /// Without the credit. `None` for `off`.
    pub limit: Option<u64>,
    pub credit: u64,
    /// [`Quota::period`]
    pub period: u64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct KeyUsage<'e> {
    pub label: &'e str,
    /// Whether the latest limit was an override's, and so not the key's plan.
    pub is_overridden: bool,
    pub latest: WindowUsage,
    pub before: WindowUsage,
}

impl WindowUsage {
    pub fn quota<'c>(&self, calendar: &'c Calendar) -> Quota<'c> {
        Quota::of_period(self.limit.unwrap_or(0), self.period, calendar)
    }

    /// When the window after it ends.
    fn kept_until(&self, calendar: &Calendar) -> u64 {
        self.quota(calendar).window_at(self.end).1
    }
}

impl<'e> KeyUsage<'e> {
    /// After a request that left its window as `seen`, with the key's counter as it now stands.
    pub fn noting(
        mut self,
        seen: KeyUsage<'e>,
        Reading {
            spent,
            window_end,
            now,
        }: Reading,
    ) -> Self {
        let is_open = self.latest.end > now;
        // The counter of a window that has ended is gone, so the request's own reading must do.
        let ended = if is_open {
            &mut self.before
        } else {
            &mut self.latest
        };
        for spell in [seen.before, seen.latest] {
            if spell.end <= now && (spell.end, spell.count) > (ended.end, ended.count) {
                *ended = spell;
            }
        }
        if is_open || spent > 0 {
            if !is_open {
                self.before = self.latest;
            }
            self.latest = WindowUsage {
                end: window_end,
                count: spent,
                ..seen.latest
            };
        }
        Self {
            label: if seen.label.is_empty() {
                self.label
            } else {
                seen.label
            },
            is_overridden: seen.is_overridden,
            ..self
        }
    }

    /// Of two copies that were kept apart, the larger count in each window.
    pub(super) fn or_larger(self, other: Self, now: u64) -> Self {
        // Each copy may have opened the current window at a time of its own.
        let window = |it: WindowUsage| it.end.min(now + 1);
        let rank = |it: &WindowUsage| (window(*it), it.count);
        let mut rows = [self, other];
        rows.sort_by_key(|it| rank(&it.latest));
        let [lesser, larger] = rows;
        let ended = Some(lesser.latest).filter(|&it| window(it) < window(larger.latest));
        let before = [lesser.before, larger.before].into_iter().chain(ended);
        Self {
            before: before.max_by_key(rank).unwrap_or_default(),
            ..larger
        }
    }

    /// It has room for both windows from the start, so that it need not grow in a full keyval.
    pub fn to_entry(&self, id: u64, calendar: &Calendar) -> KeyvalEntry {
        const ROOM_FOR_COUNTS: usize = 64;
        let mut entry = KeyvalEntry::new(id, self.latest.kept_until(calendar), self);
        entry
            .bytes
            .resize(entry.bytes.len().max(self.label.len() + ROOM_FOR_COUNTS), 0);
        entry
    }

    pub fn current(&self, now: u64) -> Option<WindowUsage> {
        Some(self.latest).filter(|spell| spell.end > now)
    }

    /// The window that ended less than one window ago.
    pub fn previous(&self, calendar: &Calendar, now: u64) -> Option<WindowUsage> {
        let ended = if self.latest.end > now {
            self.before
        } else {
            self.latest
        };
        Some(ended).filter(|spell| spell.count > 0 && spell.kept_until(calendar) > now)
    }
}
