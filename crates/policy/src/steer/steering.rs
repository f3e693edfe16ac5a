//! All that operators have set for one key in one zone, and the topics that hold it.
//!
//! Of a caller's block, a block in this zone and a limit, the first that the key has is on the topic
//! of overrides, where a request looks. The others are set aside, and apply once that has ended.

use super::{Given, credit_in};
use limit_id_limiter::keyval::{
    CallerBlock, Credit, KeyvalEntry, Override, SET_ASIDE, Subject, Topic,
};

/// The first three read as an [`Override`].
#[derive(Clone, Default, PartialEq, Eq)]
pub struct Steering {
    pub block: Option<KeyvalEntry>,
    pub zone_block: Option<KeyvalEntry>,
    pub limit: Option<KeyvalEntry>,
    pub credit: Option<KeyvalEntry>,
}

/// The entry as an [`Override`], also one that is set aside. `None` for a caller's block.
pub fn override_in(entry: &KeyvalEntry) -> Option<KeyvalEntry> {
    let is_one = entry.topic == Override::TOPIC || SET_ASIDE.contains(&entry.topic);
    (is_one && entry.read::<CallerBlock<'_>>().is_none()).then(|| KeyvalEntry {
        topic: Override::TOPIC,
        ..entry.clone()
    })
}

impl Steering {
    /// In the order of writing: an entry is set aside before its place is taken.
    pub const TOPICS: [Topic; 4] = [SET_ASIDE[0], SET_ASIDE[1], Override::TOPIC, Credit::TOPIC];

    /// From the live entries on [`Self::TOPICS`].
    pub fn of([zone_block, limit, first, credit]: &[Option<KeyvalEntry>; 4]) -> Self {
        let mut steering = Self {
            credit: credit.clone(),
            ..Self::default()
        };
        for entry in [zone_block, limit, first].into_iter().flatten() {
            match override_in(entry) {
                None => steering.block = Some(entry.clone()),
                Some(entry) if entry.is_block() => steering.zone_block = Some(entry),
                limit => steering.limit = limit,
            }
        }
        steering
    }

    /// The inverse of [`Self::of`].
    pub fn entries(&self) -> [Option<KeyvalEntry>; 4] {
        let first = self.first();
        let aside = |entry: &Option<KeyvalEntry>, topic| {
            let entry = entry.as_ref().filter(|&it| Some(it) != first)?;
            Some(KeyvalEntry {
                topic,
                ..entry.clone()
            })
        };
        [
            aside(&self.zone_block, SET_ASIDE[0]),
            aside(&self.limit, SET_ASIDE[1]),
            first.cloned(),
            self.credit.clone(),
        ]
    }

    fn first(&self) -> Option<&KeyvalEntry> {
        self.block.as_ref().or(self.own())
    }

    /// The zone's own override.
    pub fn own(&self) -> Option<&KeyvalEntry> {
        self.zone_block.as_ref().or(self.limit.as_ref())
    }

    /// What a request finds.
    pub fn given(&self) -> Given {
        Given {
            replacement: self.first().cloned(),
            credit: credit_in(self.credit.as_ref()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use limit_id_limiter::keyval::{BLOCKED, NEVER, Replacement};

    /// Stores and state files have such bytes, and earlier builds read no others.
    #[test]
    fn a_callers_block_starts_as_an_override_that_blocks() {
        let plain = KeyvalEntry {
            id: 7,
            topic: Topic(1),
            expiry: NEVER,
            bytes: b"\x07blocked\x00\x05\x06user:a\x01n".to_vec(),
        };
        let found = Steering::of(&[None, None, Some(plain.clone()), None]);
        assert!(found.block.is_none() && found.zone_block.as_ref() == Some(&plain));

        let terms = Replacement {
            limit: BLOCKED,
            burst: None,
        };
        let as_override = Override {
            terms,
            set_at: 5,
            label: "user:a",
            note: "n",
        };
        let block = Some(KeyvalEntry::new(
            7,
            NEVER,
            &CallerBlock {
                as_override,
                caller: 9,
            },
        ));
        let steering = Steering { block, ..found };
        let entries = steering.entries();
        let first = entries[2].as_ref().unwrap();
        assert!(first.topic == plain.topic && first.bytes.starts_with(&plain.bytes));
        assert!(Steering::of(&entries) == steering);
    }
}
