//! Records as byte strings, to carry them into a resized zone or through a state file.

use super::ledger::Head;
use super::{Attempt, Records};
use crate::clock::{Clock, SECOND};
use crate::lock::{Process, Word};
use crate::state::{Choice, Content, Courier, Handover, Output, Persistent, Transfer, mix};
use std::convert::Infallible;
use std::io;
use std::sync::atomic::Ordering::Relaxed;

const VERSION: u8 = 1;
/// An export lets go of the lock after so many buckets, or once it has so many bytes.
const STEP_BUCKETS: usize = 256;
const STEP_BYTES: usize = 64 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum ImportError {
    #[error("a record is damaged, or from another version")]
    Damaged,
    #[error("the zone has no room for a record")]
    NoRoom,
}

impl Records<'_> {
    /// Hands each unexpired record to `each`, without holding the lock. A record that is there
    /// throughout comes exactly once.
    pub fn export<E>(
        self,
        now: u64,
        process: Process,
        each: impl FnMut(&[u8]) -> Result<(), E>,
    ) -> Result<(), E> {
        self.export_some(now, process, |_| true, each)
    }

    fn export_some<E>(
        self,
        now: u64,
        process: Process,
        mut choose: impl FnMut(&Head) -> bool,
        mut each: impl FnMut(&[u8]) -> Result<(), E>,
    ) -> Result<(), E> {
        let mut buckets = 0..self.0.bucket_count();
        while !buckets.is_empty() {
            let memory = self.0.lock(process);
            let mut bytes = 0;
            let mut found = Vec::new();
            for bucket in buckets.by_ref().take(STEP_BUCKETS) {
                for record in memory
                    .records_in(memory.bucket(bucket))
                    .filter(|&record| memory.expiry(record) > now)
                {
                    let entry = memory.entry(record);
                    if choose(&entry) {
                        bytes += entry.length.unwrap_or(0);
                        found.push((entry, memory.response(record)));
                    }
                }
                if bytes >= STEP_BYTES {
                    break;
                }
            }
            drop(memory);
            for (entry, response) in &found {
                each(&encode(entry, response))?;
            }
        }
        Ok(())
    }

    /// Adds an exported record, unless it has expired or its key is in use. A response completes the
    /// attempt that it is of. Shares are not checked.
    pub fn import(self, bytes: &[u8], now: u64, process: Process) -> Result<(), ImportError> {
        let (entry, response) = decode(bytes).ok_or(ImportError::Damaged)?;
        let memory = self.0.lock(process);
        let is_needless =
            entry.expiry <= now || memory.find_live(entry.attempt.name, now).is_some();
        let running = entry
            .length
            .and_then(|_| memory.find_running(&entry.attempt));
        let fits = match running {
            Some(record) => memory.complete(record, entry.expiry, response),
            None => is_needless || memory.insert(&entry, response),
        };
        if fits {
            Ok(())
        } else {
            Err(ImportError::NoRoom)
        }
    }

    /// Imports all of another zone's records. Returns how many found no room.
    pub fn copy_from(self, other: Records<'_>, now: u64, process: Process) -> usize {
        let mut lost = 0;
        let Ok(()) = other.export::<Infallible>(now, process, |bytes| {
            lost += usize::from(self.import(bytes, now, process).is_err());
            Ok(())
        });
        lost
    }
}

impl Persistent for Records<'_> {
    fn content(&self) -> Content {
        Content::Records
    }

    fn save(
        &self,
        clock: Clock,
        process: Process,
        choose: Choice<'_>,
        output: Output<'_>,
    ) -> io::Result<()> {
        let choose = |it: &Head| {
            let (id, is_finished) = (it.attempt.name as u64, it.length.is_some());
            choose(
                id,
                mix([id, it.attempt.token, it.expiry, is_finished.into()]),
            )
        };
        self.export_some(clock.wall, process, choose, output)
    }

    fn load(
        &self,
        block: &[u8],
        _: u64,
        wanted: &dyn Fn(u64) -> bool,
        clock: Clock,
        process: Process,
    ) {
        if decode(block).is_some_and(|(entry, _)| wanted(entry.attempt.name as u64)) {
            // The file has a checksum, so only a zone that was made smaller refuses a record.
            let _ = self.import(block, clock.wall, process);
        }
    }

    fn revision(&self) -> Option<u64> {
        Some(self.0.changes())
    }
}

/// A finished record never changes, so it does no harm to pass one on twice.
pub struct RecordsHandover<'m> {
    pub records: Records<'m>,
    pub successor: &'m Word,
    /// When the successor got all records, or 0 if that is not known.
    pub copied_at: &'m Word,
    pub ttl: u64,
}

impl Handover for RecordsHandover<'_> {
    fn contents(&self) -> &dyn Persistent {
        &self.records
    }

    fn successor_word(&self) -> &Word {
        self.successor
    }

    fn save_for_successor(&self, clock: Clock, _: Process, save: Transfer<'_>) -> bool {
        self.copied_at.store(clock.wall, Relaxed);
        save(&self.records)
    }

    fn note_given(&self, _: Clock, _: Process, _: Transfer<'_>) -> bool {
        self.copied_at.store(0, Relaxed);
        true
    }

    fn pass_on(&self, clock: Clock, process: Process, send: Courier<'_>) -> io::Result<()> {
        // A worker's clock may lag.
        let since = self.copied_at.load(Relaxed).saturating_sub(10 * SECOND);
        let is_new = |it: &Head| it.length.is_none() || it.expiry.saturating_sub(self.ttl) >= since;
        if self.records.usage().records == 0 {
            return Ok(());
        }
        send(&|output| {
            self.records
                .export_some(clock.wall, process, is_new, output)
        })
    }
}

/// Of a block in a state file.
pub(crate) fn id_and_expiry(block: &[u8]) -> Option<(u64, u64)> {
    decode(block).map(|(head, _)| (head.attempt.name as u64, head.expiry))
}

fn encode(entry: &Head, response: &[u8]) -> Vec<u8> {
    let attempt = entry.attempt;
    let numbers = [
        attempt.owner,
        attempt.fingerprint,
        attempt.token,
        entry.expiry,
    ]
    .map(u64::to_le_bytes);
    let flags = [
        VERSION,
        attempt.is_unconfirmed.into(),
        entry.length.is_some().into(),
    ];
    [
        &flags[..],
        &attempt.name.to_le_bytes(),
        numbers.as_flattened(),
        response,
    ]
    .concat()
}

fn decode(bytes: &[u8]) -> Option<(Head, &[u8])> {
    let (&[VERSION, unconfirmed @ ..=1, finished @ ..=1], bytes) = bytes.split_first_chunk()?
    else {
        return None;
    };
    let (name, bytes) = bytes.split_first_chunk()?;
    let (numbers, response) = bytes.split_first_chunk::<32>()?;
    let [owner, fingerprint, token, expiry] =
        numbers.as_chunks().0.first_chunk()?.map(u64::from_le_bytes);
    let attempt = Attempt {
        name: u128::from_le_bytes(*name),
        owner,
        is_unconfirmed: unconfirmed == 1,
        fingerprint,
        token,
    };
    let length = (finished == 1).then_some(response.len());
    (length.is_some() || response.is_empty()).then_some((
        Head {
            attempt,
            expiry,
            length,
        },
        response,
    ))
}
