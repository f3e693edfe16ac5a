//! What has changed since a large state file was written, as updates that are appended beside it.
//!
//! The top bits of an id make parts of a few items each. An update replaces some parts whole, so it
//! also tells of items that are gone, and a digest for each part is all that a writer must
//! remember.

use super::format::{Header, Writer, read_update};
use super::{Persistent, SecretRecord};
use crate::clock::Clock;
use crate::lock::Process;
use std::collections::HashSet;
use std::io;

const ITEMS_PER_PART: u64 = 8;

/// The sum of the items' digests, for each part. Their number is a power of two.
#[derive(PartialEq, Eq)]
pub(super) struct Digests(Vec<u64>);

fn part_of(id: u64, bits: u32) -> u32 {
    id.checked_shr(64 - bits).unwrap_or(0) as u32
}

impl Digests {
    pub fn for_items(count: u64) -> Self {
        Self(vec![
            0;
            (count / ITEMS_PER_PART)
                .clamp(1, 1 << 31)
                .next_power_of_two() as usize
        ])
    }

    pub fn of_one_part(digest: u64) -> Self {
        Self(vec![digest])
    }

    pub fn empty_like(&self) -> Self {
        Self(vec![0; self.0.len()])
    }

    fn part_of(&self, id: u64) -> usize {
        part_of(id, self.0.len().ilog2()) as usize
    }

    pub fn add(&mut self, id: u64, digest: u64) {
        let part = self.part_of(id);
        self.0[part] = self.0[part].wrapping_add(digest);
    }

    pub fn total(&self) -> u64 {
        self.0
            .iter()
            .fold(0, |total, &digest| total.wrapping_add(digest))
    }

    /// The update from these digests to `current`, which it leaves at what the update holds. `None`
    /// if most parts differ.
    pub fn update(
        &self,
        current: &mut Self,
        source: &dyn Persistent,
        file_saved_at: u64,
        clock: Clock,
        process: Process,
    ) -> io::Result<Option<Vec<u8>>> {
        let differs: Vec<bool> = self
            .0
            .iter()
            .zip(&current.0)
            .map(|(old, new)| old != new)
            .collect();
        let parts: Vec<u32> = (0..)
            .zip(&differs)
            .filter_map(|(part, differs)| differs.then_some(part))
            .collect();
        if parts.len() > differs.len() / 2 {
            return Ok(None);
        }
        let mut update = Vec::new();
        let secret = SecretRecord {
            fingerprint: file_saved_at,
            random_secret: None,
        };
        let mut writer = Writer::new(
            &mut update,
            &Header {
                content: source.content(),
                saved_at: clock.wall,
                secret,
            },
        )?;
        let numbers: Vec<_> = [self.0.len().ilog2()]
            .iter()
            .chain(&parts)
            .map(|number| number.to_le_bytes())
            .collect();
        writer.block(numbers.as_flattened())?;
        // The items may have changed again since `current` was taken.
        for part in parts {
            current.0[part as usize] = 0;
        }
        let mut choose = |id, digest| {
            let has_changed = differs[self.part_of(id)];
            if has_changed {
                current.add(id, digest);
            }
            has_changed
        };
        source.save(clock, process, &mut choose, &mut |block| {
            writer.block(block)
        })?;
        writer.finish()?;
        Ok(Some(update))
    }
}

/// The parts that updates have replaced.
#[derive(Default)]
pub(super) struct Replaced {
    bits: u32,
    parts: HashSet<u32>,
}

impl Replaced {
    /// Loads the updates of the file that has this header, as far as they are whole: a crash may
    /// cut the last one short.
    pub fn load(
        mut updates: &[u8],
        file: &Header,
        target: &dyn Persistent,
        clock: Clock,
        process: Process,
    ) -> Self {
        let read = || read_update(&mut updates);
        let own = std::iter::from_fn(read)
            .filter(|(header, _)| header.secret.fingerprint == file.saved_at);
        let mut replaced = Self::default();
        for (header, blocks) in own.collect::<Vec<_>>().iter().rev() {
            let Some((numbers, blocks)) = blocks.split_first() else {
                continue;
            };
            let mut numbers = numbers
                .as_chunks()
                .0
                .iter()
                .map(|&bytes| u32::from_le_bytes(bytes));
            replaced.bits = numbers.next().unwrap_or(0).min(u32::BITS);
            let wanted = |id| replaced.lacks(id);
            for block in blocks {
                target.load(block, header.saved_at, &wanted, clock, process);
            }
            replaced.parts.extend(numbers);
        }
        replaced
    }

    pub fn lacks(&self, id: u64) -> bool {
        !self.parts.contains(&part_of(id, self.bits))
    }
}
