//! A report's rows on this node, and what the node knows of gaps in them.
//!
//! A key has up to two rows here: what no store has been sent, and under [`KeyUsage::SENT`] what one
//! has. Without a store the report is their sum, so adding or removing `store=` counts nothing twice.

use super::lists::ALL_SENT;
use super::{KeyvalZone, run};
use crate::nginx::{self, Cycle};
use crate::state;
use limit_id_limiter::{
    clock::{HOUR, SECOND},
    keyval::{Attendance, Gap, KeyUsage, Keyval, KeyvalEntry, LockedKeyval, Subject},
};
use limit_id_store::{
    Call, CallError,
    keyval::{Presence, Reply, Visit},
};

/// For the entries that are about no key.
const NO_KEY: u64 = 0;
/// In the place of a revision, with where the walk for unsent rows goes on.
const SENDING: u64 = 2;
const STEPS_A_TICK: usize = 128;

/// `false` if there is no room.
fn add(keyval: &LockedKeyval<'_>, row: &KeyvalEntry, now: u64) -> bool {
    keyval.put(&keyval.live(row.id, row.topic, now).plus(row, now), now)
}

/// As an entry, so that a state file and a successor get it. Gives the end of the latest.
fn keep_gap(keyval: &LockedKeyval<'_>, until: u64, now: u64) -> u64 {
    let known = keyval.live(NO_KEY, Gap::TOPIC, now).expiry;
    if until > known.max(now) {
        keyval.restore(&KeyvalEntry::new(NO_KEY, until, &Gap), now);
    }
    until.max(known)
}

fn as_sent(row: &KeyvalEntry) -> KeyvalEntry {
    KeyvalEntry {
        topic: KeyUsage::SENT,
        ..row.clone()
    }
}

impl KeyvalZone {
    fn locked<R>(&self, work: impl FnOnce(&LockedKeyval<'_>, u64) -> R) -> Option<R> {
        self.local
            .with(|keyval| work(&keyval.open(nginx::process()), nginx::clock().wall))
    }

    /// For a row that no store has been sent.
    pub fn add_row(&self, row: &KeyvalEntry) {
        let has_room = self.locked(|keyval, now| {
            keyval.set_revision([0; 2]);
            // What a store has matters less than what it lacks.
            add(keyval, row, now)
                || self.stored.is_some()
                    && keyval.put(&KeyvalEntry::removal(row.id, KeyUsage::SENT), now)
                    && add(keyval, row, now)
        });
        if has_room != Some(true) {
            self.note_miss(row);
        }
    }

    /// The call that adds these rows in the store. They count as sent from here on.
    pub fn send_rows(&self, rows: &[KeyvalEntry]) -> Option<Call> {
        self.locked(|keyval, now| {
            for row in rows {
                add(keyval, &as_sent(row), now);
            }
        });
        Some(self.stored.as_ref()?.1.add_rows(rows))
    }

    /// Hands some unsent rows to `send` and forgets them, for as long as it `has_room`.
    pub fn take_rows(&self, has_room: impl Fn() -> bool, send: impl Fn(&[KeyvalEntry])) {
        let (process, now) = (nginx::process(), nginx::clock().wall);
        let step = |keyval: &Keyval<'_>| {
            let revision = keyval.open(process).revision();
            // A successor has a copy of them, and is passed what comes later.
            if revision == ALL_SENT || keyval.has_successor() || !keyval.open(process).has_store() {
                return None;
            }
            let start = if revision[0] == SENDING {
                revision[1]
            } else {
                0
            };
            let walk = [SENDING, start];
            keyval.open(process).set_revision(walk);
            let mut found = Vec::new();
            let next = keyval.scan(start as u32, process, &mut found);
            let open = keyval.open(process);
            let take = |seen: &KeyvalEntry| {
                let row = open.get(seen.id, KeyUsage::TOPIC)?;
                open.put(&KeyvalEntry::removal(row.id, row.topic), now);
                (row.expiry > now).then_some(row)
            };
            let unsent = found.iter().filter(|it| it.topic == KeyUsage::TOPIC);
            let rows: Vec<_> = unsent.filter_map(take).collect();
            // Otherwise a row has come meanwhile, and the walk starts again.
            if open.revision() == walk {
                open.set_revision(if next == 0 {
                    ALL_SENT
                } else {
                    [SENDING, next.into()]
                });
            }
            Some(rows)
        };
        for _ in 0..STEPS_A_TICK {
            match has_room().then(|| self.local.with(step)) {
                Some(Some(Some(rows))) => send(&rows),
                _ => break,
            }
        }
    }

    pub(super) fn whole_row(&self, id: u64) -> Option<KeyvalEntry> {
        self.locked(|keyval, now| {
            let [sent, unsent] =
                [KeyUsage::SENT, KeyUsage::TOPIC].map(|it| keyval.live(id, it, now));
            KeyvalEntry {
                topic: KeyUsage::TOPIC,
                ..if sent.expiry == 0 {
                    unsent
                } else {
                    sent.plus(&unsent, now)
                }
            }
        })
    }

    /// Of a step of a walk, which has all the entries of its keys.
    pub(super) fn whole_rows(&self, mut found: Vec<KeyvalEntry>) -> Vec<KeyvalEntry> {
        found.retain(KeyvalEntry::is_usage);
        found.sort_by_key(|it| (it.id, it.topic != KeyUsage::SENT));
        found.dedup_by_key(|it| it.id);
        let whole = |row: KeyvalEntry| match row.topic {
            KeyUsage::SENT => self.whole_row(row.id),
            _ => Some(row),
        };
        found.into_iter().filter_map(whole).collect()
    }

    /// In the master. A gap that is found lasts `until` then.
    pub fn start_report(&self, cycle: Cycle<'_>, zone_has_counts: bool, until: u64) {
        let (process, now) = (nginx::process(), nginx::clock().wall);
        // The master must not wait for a worker that was stopped with the lock.
        let Some(keyval) = self.local.get(cycle).filter(|it| it.is_available(process)) else {
            return;
        };
        // Rows that a reload has loaded are from before the report was removed.
        let has_missed_some = keyval.is_empty() || state::has_come_by_reload(cycle);
        let is_late = self.is_new && has_missed_some && zone_has_counts;
        // Nothing tells a first start from a restart then.
        let has_no_past = self.stored.is_none()
            && !state::has_come_by_reload(cycle)
            && !state::is_kept(cycle, &format!("{}/{}", self.zone, self.purpose.name()));
        let (memory, keyval) = (keyval, keyval.open(process));
        keyval.set_store(self.stored.is_some());
        // A large report would count as behind for as long as a walk takes to find nothing.
        if self.stored.is_some() && memory.is_empty() {
            keyval.set_revision(ALL_SENT);
        }
        // The other nodes' rows have stayed in the store.
        let has_left_store = self.stored.is_none()
            && keyval.get(NO_KEY, Attendance::TOPIC).is_some()
            && keyval.put(&KeyvalEntry::removal(NO_KEY, Attendance::TOPIC), now);
        if is_late || has_no_past || self.replaces_another || has_left_store {
            keep_gap(&keyval, until, now);
        }
    }

    /// The report may lack something `until` then. Gives the latest such time, also of keys that have
    /// found no room.
    pub fn note_gap(&self, until: u64) -> u64 {
        let missed = self.local.with(|keyval| keyval.incomplete_until());
        let until = until.max(missed.unwrap_or(0));
        self.locked(|keyval, now| keep_gap(keyval, until, now))
            .unwrap_or(u64::MAX)
    }

    /// True for one worker in each second.
    pub fn is_time_to_attend(&self) -> bool {
        let take = |keyval: &Keyval<'_>| keyval.take_turn(nginx::clock().steady, SECOND);
        self.local.with(take) == Some(true)
    }

    /// Tells the store of this node, and gives until when the report may lack something.
    pub async fn attend(&self, presence: Presence, kept_until: u64) -> Result<u64, CallError> {
        let gap_until = self.note_gap(0);
        let Some((store, stored)) = &self.stored else {
            return Ok(gap_until);
        };
        let keep = |keyval: &LockedKeyval<'_>, known: Attendance, now: u64| {
            // The store keeps its side for a day longer.
            let expiry = kept_until.max(now).next_multiple_of(HOUR) + HOUR;
            let entry = KeyvalEntry::new(NO_KEY, expiry, &known);
            if keyval.has_store() && keyval.get(NO_KEY, entry.topic).as_ref() != Some(&entry) {
                keyval.restore(&entry, now);
            }
        };
        let read = |keyval: &LockedKeyval<'_>, now| {
            let known = keyval.live(NO_KEY, Attendance::TOPIC, now).read();
            let new = || {
                getrandom::u64()
                    .ok()
                    .map(|node| Attendance { node, tally: 0 })
            };
            let known = known.or_else(new).inspect(|&it| keep(keyval, it, now))?;
            Some((known, keyval.revision() != ALL_SENT && keyval.has_store()))
        };
        let (known, has_unsent) = self.locked(read).flatten().ok_or(CallError::Down)?;
        let is_replaced = self.local.with(|keyval| keyval.has_successor()) == Some(true);
        let visit = Visit {
            known,
            presence: if has_unsent && !is_replaced {
                Presence::Behind
            } else {
                presence
            },
            gap_until,
            kept_until,
        };
        let Reply {
            numbers: [tally, until],
            ..
        } = stored.read_reply(run(store, stored.attend(visit)).await?)?;
        self.locked(|keyval, now| keep(keyval, Attendance { tally, ..known }, now));
        Ok(until)
    }
}
