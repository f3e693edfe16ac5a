//! What `report_size=` keeps of a key: the sums of its requests' costs in two windows.
//!
//! One request's cost is such a row too, so rows are all that is ever added. A store adds them in
//! its `report.lua`, which must agree with this.

use super::{KeyvalEntry, Subject, Topic};
use crate::rule::{Calendar, Quota};
use serde::{Deserialize, Serialize};

/// A sliding window has nine. A change of plan can bring more, which are then folded.
const MAX_PARTS: usize = 18;

/// One window of one key.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct WindowUsage {
    pub end: u64,
    pub used: u64,
    /// The latest, without the credit. `None` for `off`.
    pub limit: Option<u64>,
    pub credit: u64,
    /// The [`Quota::period`] of that limit.
    pub period: u64,
    #[serde(skip)]
    pub history: History,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct History {
    /// The time of the window's first cost.
    pub since: u64,
    /// The longest period of the key's plans in the window.
    pub longest: u64,
    /// How much of what was used.
    pub forgiven: u64,
}

/// The skipped fields follow the others in an entry, which may end before them or have zeros there.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct KeyUsage<'e> {
    pub label: &'e str,
    /// Whether the latest limit was an override's, and so not the key's plan.
    pub is_overridden: bool,
    pub latest: WindowUsage,
    pub before: WindowUsage,
    /// If `latest` slides: when each part of it ends and what that holds, the earliest first.
    #[serde(skip)]
    pub parts: Vec<(u64, u64)>,
}

impl<'e> Subject<'e> for KeyUsage<'e> {
    const TOPIC: Topic = Topic(4);

    fn from_bytes(bytes: &'e [u8]) -> Option<Self> {
        let (mut usage, rest): (Self, _) = postcard::take_from_bytes(bytes).ok()?;
        (usage.latest.history, usage.before.history, usage.parts) =
            postcard::from_bytes(rest).unwrap_or_default();
        for window in [&mut usage.latest, &mut usage.before] {
            if window.history.since == 0 {
                // A time that is surely in the window, though months and days differ in length.
                window.history.since = window.end.saturating_sub(window.period / 2 / 10 * 9);
            }
        }
        Some(usage)
    }

    /// It has room for both windows from the start, so that it need not grow in a full keyval.
    fn to_bytes(&self) -> Vec<u8> {
        let room = if self.parts.is_empty() { 72 } else { 136 };
        let whole = (self, self.latest.history, self.before.history, &self.parts);
        let mut bytes = postcard::to_allocvec(&whole).unwrap_or_default();
        bytes.resize(bytes.len().max(self.label.len() + room), 0);
        bytes
    }
}

impl WindowUsage {
    pub fn quota<'c>(&self, calendar: &'c Calendar) -> Quota<'c> {
        Quota::of_period(self.limit.unwrap_or(0), self.period, calendar)
    }

    fn longest(&self) -> u64 {
        self.history.longest.max(self.period)
    }

    /// When the window after it ends.
    fn kept_until(&self, calendar: &Calendar) -> u64 {
        Quota::of_period(0, self.longest(), calendar).end_after(self.end)
    }

    /// A longer plan takes the window over. A shorter one leaves it open, so that nothing is lost.
    fn add(&mut self, more: Self) {
        let (own, its) = (self.history, more.history);
        let is_longer = more.longest() > self.longest();
        *self = Self {
            end: self.end.max(if is_longer { more.end } else { 0 }),
            used: self.used.saturating_add(more.used),
            history: History {
                since: own.since.min(its.since),
                longest: self.longest().max(more.longest()),
                forgiven: own.forgiven.saturating_add(its.forgiven),
            },
            ..more
        };
    }
}

impl KeyUsage<'_> {
    /// In a zone with a store, the sum of what this node has sent there.
    pub const SENT: Topic = Topic(Self::TOPIC.0 | Topic::SENT_BIT);

    pub fn to_entry(&self, id: u64, calendar: &Calendar) -> KeyvalEntry {
        KeyvalEntry::new(id, self.latest.kept_until(calendar), self)
    }

    /// Goes by the time of its first cost, because nodes that count alone, or a key that is
    /// forgiven, open one window with different ends.
    fn add_window(&mut self, more: WindowUsage) {
        let since = more.history.since;
        if since >= self.latest.end {
            if more.used > 0 {
                self.before = std::mem::replace(&mut self.latest, more);
            }
        } else if since >= self.before.end && more.end > self.latest.history.since {
            self.latest.add(more);
        } else if more.used > 0 && since >= self.before.end {
            self.before = more;
        } else if more.used > 0 && more.end > self.before.history.since {
            self.before.add(more);
        }
    }

    fn add_parts(&mut self, more: &Self, now: u64) {
        let mut all = [self.all_parts(), more.all_parts()].concat();
        all.retain(|&(end, used)| end > now && used > 0);
        all.sort_unstable();
        let mut parts: Vec<(u64, u64)> = Vec::new();
        for (end, used) in all {
            let is_full = parts.len() == MAX_PARTS;
            match parts.last_mut() {
                Some(last) if last.0 == end || is_full => {
                    *last = (end, last.1.saturating_add(used))
                }
                _ => parts.push((end, used)),
            }
        }
        self.latest = WindowUsage {
            end: self.latest.end.max(more.latest.end),
            used: sum(&parts, now),
            ..more.latest
        };
        self.parts = parts;
    }

    fn all_parts(&self) -> Vec<(u64, u64)> {
        if self.parts.is_empty() {
            vec![(self.latest.end, self.latest.used)]
        } else {
            self.parts.clone()
        }
    }

    pub fn current(&self, now: u64) -> Option<WindowUsage> {
        let used = sum(&self.all_parts(), now);
        (self.latest.end > now).then_some(WindowUsage {
            used,
            ..self.latest
        })
    }

    /// The window that ended less than one window ago.
    pub fn previous(&self, calendar: &Calendar, now: u64) -> Option<WindowUsage> {
        let ended = if self.latest.end > now {
            self.before
        } else {
            self.latest
        };
        Some(ended).filter(|window| window.used > 0 && window.kept_until(calendar) > now)
    }
}

fn sum(parts: &[(u64, u64)], now: u64) -> u64 {
    let live = parts.iter().filter(|&&(end, _)| end > now);
    live.fold(0, |sum, &(_, used)| sum.saturating_add(used))
}

/// These take a removal, or an entry that is no row, for an empty row.
impl KeyvalEntry {
    pub fn is_usage(&self) -> bool {
        [KeyUsage::TOPIC, KeyUsage::SENT].contains(&self.topic)
    }

    fn usage(&self) -> KeyUsage<'_> {
        KeyUsage::from_bytes(&self.bytes).unwrap_or_default()
    }

    /// A removal if the row is empty.
    fn with_usage(&self, usage: &KeyUsage<'_>, expiry: u64) -> Self {
        if usage.latest.used == 0 && usage.before.used == 0 {
            return Self::removal(self.id, self.topic);
        }
        Self {
            topic: self.topic,
            ..Self::new(self.id, expiry, usage)
        }
    }

    /// This row and a later one, whose label and limit stand.
    pub fn plus(&self, later: &Self, now: u64) -> Self {
        let (mut usage, more) = (self.usage(), later.usage());
        if later.bytes.is_empty() {
            return self.clone();
        } else if more.parts.is_empty() {
            usage.parts.clear();
            usage.add_window(more.before);
            usage.add_window(more.latest);
        } else {
            usage.add_parts(&more, now);
        }
        if !more.label.is_empty() {
            usage.label = more.label;
        }
        usage.is_overridden = more.is_overridden;
        self.with_usage(&usage, self.expiry.max(later.expiry))
    }

    /// What this row has gained since it was `earlier`.
    pub(super) fn minus(&self, earlier: &Self) -> Self {
        let (mut usage, known) = (self.usage(), earlier.usage());
        for old in [known.latest, known.before] {
            let window = match old.end {
                end if end > usage.before.end.max(usage.latest.history.since) => &mut usage.latest,
                end if end == usage.before.end => &mut usage.before,
                _ => continue,
            };
            window.used = window.used.saturating_sub(old.used);
            let forgiven = &mut window.history.forgiven;
            *forgiven = forgiven.saturating_sub(old.history.forgiven);
        }
        if !usage.parts.is_empty() {
            let old = known.all_parts();
            for (end, used) in &mut usage.parts {
                *used =
                    used.saturating_sub(old.iter().find(|it| it.0 == *end).map_or(0, |it| it.1));
            }
            usage.latest.used = sum(&usage.parts, 0);
        }
        self.with_usage(&usage, self.expiry)
    }

    /// With all of its open window forgiven.
    pub fn forgiven(&self, now: u64) -> Self {
        let mut usage = self.usage();
        if usage.latest.end > now {
            usage.latest.history.forgiven = usage.latest.used;
        }
        self.with_usage(&usage, self.expiry)
    }
}
