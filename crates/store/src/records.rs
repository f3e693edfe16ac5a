//! Idempotency records in Redis, with the answers of [`limit_id_limiter::records::Records`].
//!
//! A zone's size and its owners' shares hold across owners, so all its keys share one Cluster slot.
//! Every call is safe to repeat.

use crate::{Call, CallError, Result, Script, Value, from_redis_value, key};
use limit_id_limiter::records::{
    Attempt, Finish, FullBy, Lookup, RESERVED_BYTES, RecordFill, Retention, SHARES,
};

static SCRIPT: Script = Script::new(include_str!("records/records.lua"));

pub struct StoredRecords<'z> {
    pub zone: &'z str,
    /// In bytes.
    pub size: usize,
    pub policy: Retention,
}

impl StoredRecords<'_> {
    pub fn begin(&self, attempt: &Attempt) -> Call {
        self.call("begin", attempt)
    }

    pub fn renew(&self, attempt: &Attempt) -> Call {
        self.call("renew", attempt)
    }

    pub fn finish(&self, attempt: &Attempt, response: &[u8]) -> Call {
        self.call("finish", attempt).arg(response)
    }

    pub fn free(&self, attempt: &Attempt) -> Call {
        self.call("free", attempt)
    }

    fn call(&self, action: &str, attempt: &Attempt) -> Call {
        let name = format!("{:032x}", attempt.name);
        let owner = format!("{:016x}", attempt.owner);
        // Any number does that is the same on every node, and tends to differ between zones.
        let slot = self
            .zone
            .bytes()
            .fold(0u64, |slot, byte| slot.rotate_left(8) ^ u64::from(byte));
        let keys = [
            &format!("record:{name}"),
            &format!("owner:{owner}"),
            "expiries",
            "ledger",
        ];
        Call::new(&SCRIPT, &keys.map(|what| key(slot, self.zone, what)))
            .arg(action)
            .arg(name)
            .arg(owner)
            .arg(u8::from(attempt.is_unconfirmed))
            .arg(attempt.fingerprint)
            .arg(attempt.token)
            .arg(self.policy.ttl)
            .arg(self.policy.lock_timeout)
            .arg(self.policy.per_key.unwrap_or(0))
            .arg(self.size)
            .arg(self.size as u64 / SHARES)
            .arg(RESERVED_BYTES)
    }

    /// Reads the reply to [`begin`](Self::begin), which also tells what the zone holds.
    pub fn lookup(&self, reply: Value) -> Result<(Lookup, RecordFill)> {
        let (answer, records, used_bytes, detail): (String, u64, u64, Value) =
            from_redis_value(reply)?;
        let full = |limit, wait| from_redis_value(wait).map(|wait| Lookup::Full { limit, wait });
        let lookup = match (answer.as_str(), detail) {
            ("begun", _) => Lookup::Begun,
            ("running", _) => Lookup::Running,
            ("mismatch", _) => Lookup::Mismatch,
            ("recorded", Value::BulkString(response)) => Lookup::Recorded(response),
            ("owner", wait) => full(FullBy::Owner, wait)?,
            ("unconfirmed", wait) => full(FullBy::Unconfirmed, wait)?,
            ("zone", wait) => full(FullBy::Zone, wait)?,
            _ => return Err(CallError::unexpected_reply()),
        };
        Ok((lookup, self.usage(records, used_bytes)))
    }

    /// Reads the reply to [`finish`](Self::finish).
    pub fn finished(&self, reply: Value) -> Result<(Finish, RecordFill)> {
        let (answer, records, used_bytes, _): (String, u64, u64, Value) = from_redis_value(reply)?;
        let finish = match answer.as_str() {
            "recorded" => Finish::Recorded,
            "no room" => Finish::NoRoom,
            "lost" => Finish::Lost,
            _ => return Err(CallError::unexpected_reply()),
        };
        Ok((finish, self.usage(records, used_bytes)))
    }

    fn usage(&self, records: u64, used_bytes: u64) -> RecordFill {
        RecordFill {
            records,
            used_bytes,
            capacity_bytes: self.size as u64,
        }
    }
}
