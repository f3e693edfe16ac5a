//! Records and their owners' accounts, in one hash table of blocks.
//!
//! A record is a chain: a head with the fields below, then its response. An account is one block,
//! which counts what an owner holds and leads to a ring of its records, oldest first.

use super::memory::{BLOCK_BYTES, Block, Cell, Transaction, UNCONFIRMED_BLOCKS};
use super::{Attempt, RESERVED_BYTES};

// Fields of both, as cells of the block. An account's name is its owner.
const NAME: u32 = 0;
const NEXT_IN_BUCKET: u32 = 4;
const STATE: u32 = 5;
// Of a record.
const FINGERPRINT: u32 = 6;
const TOKEN: u32 = 8;
const EXPIRY: u32 = 10;
const ACCOUNT: u32 = 12;
const OLDER: u32 = 13;
const NEWER: u32 = 14;
pub const QUEUE_PLACE: u32 = 15;
// Of an account.
const RECORD_COUNT: u32 = 6;
const BLOCK_COUNT: u32 = 7;
const OLDEST: u32 = 8;

// `STATE` is these flags and the response's length.
const IS_ACCOUNT: u32 = 1 << 31;
const IS_FINISHED: u32 = 1 << 30;
const IS_UNCONFIRMED: u32 = 1 << 29;
const MAX_LENGTH: u32 = IS_UNCONFIRMED - 1;

/// A record's head.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Head {
    pub attempt: Attempt,
    pub expiry: u64,
    /// Of the response, once there is one.
    pub length: Option<usize>,
}

/// The blocks of a record with a response of this length, if that can be stored.
fn blocks_for(length: Option<usize>) -> Option<u32> {
    let length = u32::try_from(length.unwrap_or(RESERVED_BYTES))
        .ok()
        .filter(|&length| length <= MAX_LENGTH)?;
    Some(1 + length.div_ceil(BLOCK_BYTES as u32).max(1))
}

impl Transaction<'_> {
    fn read(&self, block: Block, field: u32) -> u32 {
        self.get(self.field(block, field))
    }

    fn write(&self, block: Block, field: u32, value: u32) {
        self.set(self.field(block, field), value);
    }

    fn read_wide(&self, block: Block, field: u32) -> u64 {
        u64::from(self.read(block, field)) | u64::from(self.read(block, field + 1)) << 32
    }

    fn write_wide(&self, block: Block, field: u32, value: u64) {
        self.write(block, field, value as u32);
        self.write(block, field + 1, (value >> 32) as u32);
    }

    fn name(&self, block: Block) -> u128 {
        u128::from(self.read_wide(block, NAME)) | u128::from(self.read_wide(block, NAME + 2)) << 64
    }

    fn is_account(&self, block: Block) -> bool {
        self.read(block, STATE) == IS_ACCOUNT
    }

    fn length(&self, record: Block) -> Option<usize> {
        let state = self.read(record, STATE);
        (state & IS_FINISHED != 0).then_some((state & MAX_LENGTH) as usize)
    }

    /// In blocks.
    pub fn size(&self, record: Block) -> u32 {
        blocks_for(self.length(record)).unwrap_or_default()
    }

    pub fn expiry(&self, record: Block) -> u64 {
        self.read_wide(record, EXPIRY)
    }

    pub fn set_expiry(&self, record: Block, expiry: u64) {
        self.write_wide(record, EXPIRY, expiry);
        self.requeue(record);
    }

    pub fn entry(&self, record: Block) -> Head {
        let attempt = Attempt {
            name: self.name(record),
            owner: self.read_wide(Block(self.read(record, ACCOUNT)), NAME),
            is_unconfirmed: self.read(record, STATE) & IS_UNCONFIRMED != 0,
            fingerprint: self.read_wide(record, FINGERPRINT),
            token: self.read_wide(record, TOKEN),
        };
        Head {
            attempt,
            expiry: self.expiry(record),
            length: self.length(record),
        }
    }

    pub fn response(&self, record: Block) -> Vec<u8> {
        self.read_after(record, self.length(record).unwrap_or_default())
    }

    /// Names are the output of a keyed hash, so any of their bits spread evenly.
    fn bucket_of(&self, name: u128) -> Cell {
        self.bucket(name as u32 % self.layout.bucket_count())
    }

    fn members(&self, bucket: Cell) -> impl Iterator<Item = Block> {
        std::iter::successors(self.block_at(bucket), |&block| {
            self.block_at(self.field(block, NEXT_IN_BUCKET))
        })
    }

    pub fn records_in(&self, bucket: Cell) -> impl Iterator<Item = Block> {
        self.members(bucket)
            .filter(|&block| !self.is_account(block))
    }

    pub fn find_record(&self, name: u128) -> Option<Block> {
        self.records_in(self.bucket_of(name))
            .find(|&record| self.name(record) == name)
    }

    fn find_account(&self, owner: u64) -> Option<Block> {
        let name = owner.into();
        self.members(self.bucket_of(name))
            .find(|&block| self.is_account(block) && self.name(block) == name)
    }

    /// The owner's records, and the blocks that they take.
    pub fn holdings(&self, owner: u64) -> (u32, u32) {
        let account = self.find_account(owner);
        account.map_or((0, 0), |account| {
            (
                self.read(account, RECORD_COUNT),
                self.read(account, BLOCK_COUNT),
            )
        })
    }

    pub fn unconfirmed_blocks(&self) -> u32 {
        self.get(UNCONFIRMED_BLOCKS)
    }

    pub fn oldest_of(&self, owner: u64) -> Option<Block> {
        self.block_at(self.field(self.find_account(owner)?, OLDEST))
    }

    /// Adds a record and commits. False if there is no room.
    pub fn insert(&self, entry: &Head, response: &[u8]) -> bool {
        let attempt = entry.attempt;
        let account = self.find_account(attempt.owner);
        let fits = |&size: &u32| size + u32::from(account.is_none()) <= self.free_blocks();
        let Some(size) = blocks_for(entry.length).filter(fits) else {
            return false;
        };
        let account = account.unwrap_or_else(|| self.open_account(attempt.owner));
        let finished = entry.length.map_or(0, |length| IS_FINISHED | length as u32);
        let record = self.enter(
            attempt.name,
            finished
                | if attempt.is_unconfirmed {
                    IS_UNCONFIRMED
                } else {
                    0
                },
            size,
        );
        self.write_wide(record, FINGERPRINT, attempt.fingerprint);
        self.write_wide(record, TOKEN, attempt.token);
        self.write_wide(record, EXPIRY, entry.expiry);
        self.write_after(record, response);
        self.join_account(record, account);
        self.charge(record, size as i32);
        self.enqueue(record);
        self.commit();
        true
    }

    /// Gives a running record its response and commits. False if there is no room.
    pub fn complete(&self, record: Block, expiry: u64, response: &[u8]) -> bool {
        let old_size = self.size(record);
        let fits = |&size: &u32| size <= old_size + self.free_blocks();
        let Some(size) = blocks_for(Some(response.len())).filter(fits) else {
            return false;
        };
        self.resize(record, old_size, size);
        self.write_after(record, response);
        self.write(
            record,
            STATE,
            self.read(record, STATE) | IS_FINISHED | response.len() as u32,
        );
        self.charge(record, size as i32 - old_size as i32);
        self.set_expiry(record, expiry);
        self.commit();
        true
    }

    /// Frees a record and commits.
    pub fn remove(&self, record: Block) {
        let size = self.size(record);
        self.dequeue(record);
        self.charge(record, -(size as i32));
        self.leave_account(record);
        self.discard(record, size);
        self.commit();
    }

    /// Puts a new chain into the hash table.
    fn enter(&self, name: u128, state: u32, size: u32) -> Block {
        let block = self.allocate(size);
        let bucket = self.bucket_of(name);
        self.write_wide(block, NAME, name as u64);
        self.write_wide(block, NAME + 2, (name >> 64) as u64);
        self.write(block, STATE, state);
        self.write(block, NEXT_IN_BUCKET, self.get(bucket));
        self.set(bucket, block.0);
        block
    }

    fn discard(&self, block: Block, size: u32) {
        let bucket = self.bucket_of(self.name(block));
        let previous = self
            .members(bucket)
            .take_while(|&member| member != block)
            .last();
        let link = previous.map_or(bucket, |previous| self.field(previous, NEXT_IN_BUCKET));
        self.set(link, self.read(block, NEXT_IN_BUCKET));
        self.release(block, size);
    }

    fn open_account(&self, owner: u64) -> Block {
        let account = self.enter(owner.into(), IS_ACCOUNT, 1);
        for field in [RECORD_COUNT, BLOCK_COUNT, OLDEST] {
            self.write(account, field, 0);
        }
        account
    }

    fn charge(&self, record: Block, blocks: i32) {
        self.add(
            self.field(Block(self.read(record, ACCOUNT)), BLOCK_COUNT),
            blocks,
        );
        if self.read(record, STATE) & IS_UNCONFIRMED != 0 {
            self.add(UNCONFIRMED_BLOCKS, blocks);
        }
    }

    fn join_account(&self, record: Block, account: Block) {
        self.write(record, ACCOUNT, account.0);
        self.add(self.field(account, RECORD_COUNT), 1);
        if let Some(oldest) = self.block_at(self.field(account, OLDEST)) {
            self.put_in_order(Block(self.read(oldest, OLDER)), record);
            self.put_in_order(record, oldest);
        } else {
            self.write(account, OLDEST, record.0);
            self.put_in_order(record, record);
        }
    }

    fn leave_account(&self, record: Block) {
        let [account, older, newer] =
            [ACCOUNT, OLDER, NEWER].map(|field| Block(self.read(record, field)));
        if newer == record {
            return self.discard(account, 1);
        }
        self.add(self.field(account, RECORD_COUNT), -1);
        self.put_in_order(older, newer);
        if self.read(account, OLDEST) == record.0 {
            self.write(account, OLDEST, newer.0);
        }
    }

    fn put_in_order(&self, older: Block, newer: Block) {
        self.write(older, NEWER, newer.0);
        self.write(newer, OLDER, older.0);
    }
}
