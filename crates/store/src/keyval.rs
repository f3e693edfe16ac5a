//! A keyval in a store: the calls that `keyval.lua` answers, and their replies.

use crate::{Call, CallError, Result, Script, Value, from_redis_value, key};
use limit_id_limiter::keyval::{Attendance, KeyUsage, KeyvalEntry, Topic};

static SCRIPT: Script = Script::new(include_str!("keyval/keyval.lua"));

pub struct StoredKeyval {
    keys: [String; 6],
    flavor: u8,
    keeping: Keeping,
}

#[derive(Clone, Copy)]
pub enum Keeping {
    /// The store keeps at most so many entries.
    UpTo(u64),
    /// Each node keeps a copy, and finds room itself. An entry stays so many milliseconds past its
    /// end, so that every node learns of that.
    Copied(u64),
}

/// An entry, to be written only if the `old` one is still there.
pub struct Swap {
    pub old: Option<KeyvalEntry>,
    pub new: KeyvalEntry,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Swapped {
    Done,
    Changed,
    Full,
}

/// What a node tells a report of itself.
#[derive(Clone, Copy)]
pub struct Visit {
    pub known: Attendance,
    pub presence: Presence,
    /// Until when the node knows the report to lack something.
    pub gap_until: u64,
    /// Until when a report would show a loss that happened now.
    pub kept_until: u64,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Presence {
    Level,
    /// It has rows that it could not send yet.
    Behind,
    Leaving,
}

pub struct Reply<const N: usize> {
    /// On the store's clock.
    pub now: u64,
    pub numbers: [u64; N],
    pub entries: Vec<Option<KeyvalEntry>>,
}

fn field(id: u64, topic: Topic) -> String {
    format!("{id:016x}:{}", topic.0)
}

fn number(text: &[u8]) -> Result<u64> {
    str::from_utf8(text)
        .ok()
        .and_then(|text| text.parse().ok())
        .ok_or_else(CallError::unexpected_reply)
}

impl StoredKeyval {
    /// `fleet` is an id that only nodes with the same secret share.
    pub fn new(fleet: u64, zone: &str, name: &str, flavor: u8, keeping: Keeping) -> Self {
        let [entries, expiries, changes, missed] = ["", ":expiries", ":changes", ":missed"]
            .map(|ending| key(fleet, zone, &format!("{name}{ending}")));
        let [revision, jumps] = ["r", "r:jumps"].map(|name| key(fleet, "", name));
        Self {
            keys: [entries, expiries, changes, revision, missed, jumps],
            flavor,
            keeping,
        }
    }

    fn call(&self, operation: &str) -> Call {
        Call::new(&SCRIPT, &self.keys).arg(operation)
    }

    /// Its reply has an entry or `None` for each id.
    pub fn read(&self, ids: &[u64], topic: Topic) -> Call {
        ids.iter()
            .fold(self.call("read"), |call, &id| call.arg(field(id, topic)))
    }

    /// Its reply's numbers are the revision that its entries are of.
    pub fn read_with_revision(&self, ids: &[u64], topics: &[Topic]) -> Call {
        let fields = ids
            .iter()
            .flat_map(|&id| topics.iter().map(move |&topic| field(id, topic)));
        fields.fold(self.call("read_with_revision"), Call::arg)
    }

    /// The store does nothing after the `deadline` on its clock.
    pub fn swap(&self, swaps: &[Swap], deadline: u64) -> Call {
        let call = self.call("swap").arg(deadline).arg(&match self.keeping {
            Keeping::UpTo(capacity) => [capacity, 0],
            Keeping::Copied(afterlife) => [0, afterlife],
        });
        swaps.iter().fold(call, |call, Swap { old, new }| {
            let old = old
                .as_ref()
                .map(|old| old.encode(self.flavor))
                .unwrap_or_default();
            call.arg(field(new.id, new.topic))
                .arg(old)
                .arg(new.encode(self.flavor))
                .arg(new.expiry)
        })
    }

    /// Its reply has an entry or `None` for each field.
    pub fn read_fields(&self, fields: &[(u64, Topic)]) -> Call {
        let fields = fields.iter().map(|&(id, topic)| field(id, topic));
        fields.fold(self.call("read"), Call::arg)
    }

    /// Writes all the `new` entries if each of the `fields` still has what was `found`, and else
    /// none. Its reply is that of one swap.
    pub fn commit(
        &self,
        fields: &[(u64, Topic)],
        found: &[Option<KeyvalEntry>],
        new: &[KeyvalEntry],
        deadline: u64,
    ) -> Call {
        let afterlife = if let Keeping::Copied(afterlife) = self.keeping {
            afterlife
        } else {
            0
        };
        let encode = |entry: Option<&KeyvalEntry>| {
            entry.map(|it| it.encode(self.flavor)).unwrap_or_default()
        };
        let call = self.call("commit").arg(deadline).arg(afterlife);
        fields
            .iter()
            .zip(found)
            .fold(call, |call, (&(id, topic), old)| {
                let new = new.iter().find(|it| (it.id, it.topic) == (id, topic));
                call.arg(field(id, topic))
                    .arg(encode(old.as_ref()))
                    .arg(encode(new))
                    .arg(new.map_or(0, |it| it.expiry))
            })
    }

    /// Empty if the call came too late.
    pub fn read_swaps(reply: Value) -> Result<Vec<Swapped>> {
        let result = |word: String| match &*word {
            "done" => Swapped::Done,
            "full" => Swapped::Full,
            _ => Swapped::Changed,
        };
        Ok(from_redis_value::<Vec<String>>(reply)?
            .into_iter()
            .skip(1)
            .map(result)
            .collect())
    }

    /// For [`StoredLimits::report`](crate::StoredLimits::report), which has it land once. Each key
    /// may have one row in it.
    pub fn add_rows(&self, rows: &[KeyvalEntry]) -> Call {
        let (Keeping::UpTo(capacity) | Keeping::Copied(capacity)) = self.keeping;
        let has_parts = |row: &KeyvalEntry| {
            row.read()
                .is_some_and(|it: KeyUsage<'_>| !it.parts.is_empty())
        };
        let keys = [0, 1, 4].map(|index| self.keys[index].clone());
        let call = Call::new(&crate::limits::SCRIPT, &keys)
            .arg("report")
            .arg(capacity)
            .arg(u8::from(rows.iter().any(has_parts)));
        let fields = rows.iter().map(|row| field(row.id, row.topic));
        let rows = rows.iter().map(|row| row.encode(self.flavor));
        rows.fold(fields.fold(call, Call::arg), Call::arg)
    }

    /// Tells a report that a node is there. Its reply's numbers are the node's next tally, and until
    /// when the report may lack something.
    pub fn attend(&self, visit: Visit) -> Call {
        let Attendance { node, tally } = visit.known;
        let due = match visit.presence {
            Presence::Level => "level",
            Presence::Behind => "behind",
            Presence::Leaving => "leaving",
        };
        let call = self.call("attend").arg(format!("{node:x}")).arg(due);
        call.arg(&[tally, visit.gap_until, visit.kept_until])
    }

    /// A walk starts and ends at 0. Its reply's numbers are where to go on, and 1 if an entry has
    /// found no room.
    pub fn scan(&self, cursor: u64) -> Call {
        self.call("scan").arg(cursor)
    }

    /// Its reply's numbers are the revision that its entries lead to, and 1 if there are more. A
    /// revision that the store has lost ends its epoch.
    pub fn changes_since(&self, [epoch, number]: [u64; 2]) -> Call {
        self.call("changes").arg(number).arg(epoch)
    }

    pub fn read_reply<const N: usize>(&self, reply: Value) -> Result<Reply<N>> {
        let words: Vec<Vec<u8>> = from_redis_value(reply)?;
        let (now, words) = words
            .split_first()
            .ok_or_else(CallError::unexpected_reply)?;
        let (written, entries) = words
            .split_first_chunk::<N>()
            .ok_or_else(CallError::unexpected_reply)?;
        let mut numbers = [0; N];
        for (place, text) in numbers.iter_mut().zip(written) {
            *place = number(text)?;
        }
        Ok(Reply {
            now: number(now)?,
            numbers,
            entries: entries
                .iter()
                .map(|it| KeyvalEntry::decode(it, self.flavor))
                .collect(),
        })
    }

    /// Ends that epoch, so that every node compares its whole copy.
    pub fn renew(&self, epoch: u64) -> Call {
        self.call("renew").arg(epoch)
    }

    /// Asks for the revision of all the fleet's copied keyvals.
    pub fn poll(&self) -> Call {
        Call::poll(&self.keys[3])
    }

    pub fn read_poll(reply: Value) -> Result<[u64; 2]> {
        let text: Option<String> = from_redis_value(reply)?;
        let (epoch, count) = text
            .as_deref()
            .and_then(|text| text.split_once(' '))
            .unwrap_or(("0", "0"));
        Ok([number(epoch.as_bytes())?, number(count.as_bytes())?])
    }
}
