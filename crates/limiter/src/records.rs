//! Idempotency records: what a request with an `Idempotency-Key` was answered, kept for its
//! retries.
//!
//! [`Records`] keeps the encrypted responses in shared memory, and never drops one that has not
//! expired. Times are milliseconds since 1970.

mod ledger;
pub(crate) mod memory;
mod queue;
#[cfg(test)]
mod tests;
mod transfer;

pub(crate) use transfer::id_and_expiry;
pub use transfer::{ImportError, RecordsHandover};

use crate::lock::{self, Process, Word};
use ledger::Head;
use memory::{BLOCK_BYTES, Block, Layout, Transaction};

/// A record takes this much room for its response when it begins, so that it can always be
/// finished.
pub const RESERVED_BYTES: usize = 4 * BLOCK_BYTES;
/// The largest body that a zone may be told to keep. It is copied under the zone's lock.
pub const MAX_BODY_BYTES: usize = 16 << 20;
/// By default, an owner may fill one in so many parts of a zone.
pub const SHARES: u64 = 10;
/// How many expired records one call frees at most.
const SWEEP_STEP: usize = 64;
/// Copying about so much holds the lock for well under a millisecond.
const MOVE_BYTES: usize = 256 << 10;

/// One request's claim on a key.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Attempt {
    pub name: u128,
    pub owner: u64,
    /// Whether the owner counts towards the share of those whose credentials may be made up.
    pub is_unconfirmed: bool,
    pub fingerprint: u64,
    /// Tells this attempt from a later one that took the key over.
    pub token: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Retention {
    pub ttl: u64,
    pub lock_timeout: u64,
    /// Replaces an owner's share of the zone.
    pub per_key: Option<u32>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Lookup {
    /// The key is the attempt's, until it finishes, frees it or fails to renew it.
    Begun,
    /// The sealed response.
    Recorded(Vec<u8>),
    Running,
    /// The key was used for another request.
    Mismatch,
    /// No room; a record that stands in the way expires in `wait` milliseconds.
    Full {
        limit: FullBy,
        wait: u64,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FullBy {
    Owner,
    Unconfirmed,
    Zone,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Finish {
    Recorded,
    /// Nothing changed. A response of up to [`RESERVED_BYTES`] fits while the attempt has its key.
    NoRoom,
    /// The key expired, and another attempt has it.
    Lost,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct RecordFill {
    /// Includes expired records until [`Records::sweep`] reaches them.
    pub records: u64,
    pub used_bytes: u64,
    pub capacity_bytes: u64,
}

#[derive(Clone, Copy)]
pub struct Records<'m>(Layout<'m>);

impl<'m> Records<'m> {
    /// Lays records over zeroed memory, or over memory of the same size that holds some. `None` if
    /// there is too little.
    pub fn new(memory: &'m [Word]) -> Option<Self> {
        Layout::new(memory).map(Self)
    }

    /// Looks the key up, and claims it if it is free.
    pub fn begin(
        self,
        attempt: &Attempt,
        policy: &Retention,
        now: u64,
        process: Process,
    ) -> Lookup {
        let memory = self.0.lock(process);
        if let Some(found) = memory.look_up(attempt, now) {
            return found;
        }
        memory.sweep(now, SWEEP_STEP);
        let full = |limit, record: Option<Block>| {
            let wait = record.map_or(0, |record| memory.expiry(record).saturating_sub(now));
            Lookup::Full { limit, wait }
        };
        match memory.spent_limit(attempt, policy, None) {
            Some(FullBy::Owner) => full(FullBy::Owner, memory.oldest_of(attempt.owner)),
            Some(limit) => full(limit, memory.next_to_expire()),
            None => {
                let entry = Head {
                    attempt: *attempt,
                    expiry: now.saturating_add(policy.lock_timeout),
                    length: None,
                };
                if memory.insert(&entry, &[]) {
                    Lookup::Begun
                } else {
                    full(FullBy::Zone, memory.next_to_expire())
                }
            }
        }
    }

    /// The same without claiming a key that is free.
    pub fn look_up(self, attempt: &Attempt, now: u64, process: Process) -> Option<Lookup> {
        if self.usage().records == 0 {
            return None;
        }
        self.0.lock(process).look_up(attempt, now)
    }

    /// A few finished records with their sealed responses, to be moved elsewhere and then
    /// [forgotten](Self::forget).
    pub fn some_finished(self, now: u64, process: Process) -> Vec<(Attempt, Vec<u8>)> {
        let memory = self.0.lock(process);
        let mut bytes = 0;
        let entries = memory
            .latest_queued()
            .take(4 * SWEEP_STEP)
            .map(|record| (record, memory.entry(record)));
        let finished = entries
            .filter(|(_, entry)| entry.length.is_some() && entry.expiry > now)
            .take_while(|(_, entry)| {
                let has_room = bytes < MOVE_BYTES;
                bytes += entry.length.unwrap_or(0);
                has_room
            });
        finished
            .map(|(record, entry)| (entry.attempt, memory.response(record)))
            .collect()
    }

    pub fn forget(self, attempt: &Attempt, process: Process) {
        let memory = self.0.lock(process);
        if let Some(record) = memory
            .find_record(attempt.name)
            .filter(|&record| memory.entry(record).attempt == *attempt)
        {
            memory.remove(record);
        }
    }

    /// Holds the key for another `lock_timeout`, if the attempt still has it.
    pub fn renew(self, attempt: &Attempt, policy: &Retention, now: u64, process: Process) {
        let memory = self.0.lock(process);
        if let Some(record) = memory.find_running(attempt) {
            memory.set_expiry(record, now.saturating_add(policy.lock_timeout));
            memory.commit();
        }
    }

    /// Records the sealed response, even if the key has expired meanwhile and nobody took it.
    pub fn finish(
        self,
        attempt: &Attempt,
        response: &[u8],
        policy: &Retention,
        now: u64,
        process: Process,
    ) -> Finish {
        let memory = self.0.lock(process);
        let own = memory.find_running(attempt);
        if own.is_none() && memory.find_live(attempt.name, now).is_some() {
            return Finish::Lost;
        }
        // Otherwise an owner could begin many small records at once, and grow them over its share.
        if response.len() > RESERVED_BYTES && memory.spent_limit(attempt, policy, own).is_some() {
            return Finish::NoRoom;
        }
        let entry = Head {
            attempt: *attempt,
            expiry: now.saturating_add(policy.ttl),
            length: Some(response.len()),
        };
        let fits = match own {
            Some(record) => memory.complete(record, entry.expiry, response),
            None => memory.insert(&entry, response),
        };
        if fits {
            Finish::Recorded
        } else {
            Finish::NoRoom
        }
    }

    /// Lets the next request with this key run.
    pub fn free(self, attempt: &Attempt, process: Process) {
        let memory = self.0.lock(process);
        if let Some(record) = memory.find_running(attempt) {
            memory.remove(record);
        }
    }

    /// Frees a few expired records. True if there may be more.
    pub fn sweep(self, now: u64, process: Process) -> bool {
        self.0.lock(process).sweep(now, SWEEP_STEP)
    }

    /// For a process that has just started, and may have the id of one that died holding the lock.
    pub fn recover(self, process: Process) {
        lock::release_if_abandoned(self.0.lock_word(), process);
    }

    /// False if a process that has stopped holds the lock.
    pub fn is_available(self, process: Process) -> bool {
        lock::is_available(self.0.lock_word(), process)
    }

    pub fn usage(self) -> RecordFill {
        let (records, used_blocks) = self.0.counts();
        let bytes = |blocks: u32| u64::from(blocks) * BLOCK_BYTES as u64;
        RecordFill {
            records: records.into(),
            used_bytes: bytes(used_blocks),
            capacity_bytes: bytes(self.0.blocks),
        }
    }
}

impl Transaction<'_> {
    fn look_up(&self, attempt: &Attempt, now: u64) -> Option<Lookup> {
        let record = self.find_live(attempt.name, now)?;
        let entry = self.entry(record);
        Some(match entry.length {
            _ if entry.attempt.fingerprint != attempt.fingerprint => Lookup::Mismatch,
            None => Lookup::Running,
            Some(_) => Lookup::Recorded(self.response(record)),
        })
    }

    /// Frees the record of that name if it has expired.
    fn find_live(&self, name: u128, now: u64) -> Option<Block> {
        let record = self.find_record(name)?;
        if self.expiry(record) > now {
            return Some(record);
        }
        self.remove(record);
        None
    }

    fn find_running(&self, attempt: &Attempt) -> Option<Block> {
        self.find_record(attempt.name).filter(|&record| {
            let entry = self.entry(record);
            entry.length.is_none() && entry.attempt.token == attempt.token
        })
    }

    /// The limit that the owner's records have reached, leaving out its running record `beside`.
    fn spent_limit(
        &self,
        attempt: &Attempt,
        policy: &Retention,
        beside: Option<Block>,
    ) -> Option<FullBy> {
        let (own_records, own_blocks) = beside.map_or((0, 0), |record| (1, self.size(record)));
        let fills_share =
            |blocks: u32| u64::from(blocks - own_blocks) * SHARES >= self.layout.blocks.into();
        let (records, blocks) = self.holdings(attempt.owner);
        if policy
            .per_key
            .map_or(fills_share(blocks), |most| records - own_records >= most)
        {
            return Some(FullBy::Owner);
        }
        (attempt.is_unconfirmed && fills_share(self.unconfirmed_blocks()))
            .then_some(FullBy::Unconfirmed)
    }

    fn sweep(&self, now: u64, most: usize) -> bool {
        let expired = std::iter::from_fn(|| {
            self.next_to_expire()
                .filter(|&record| self.expiry(record) <= now)
        });
        expired.take(most).map(|record| self.remove(record)).count() == most
    }
}
