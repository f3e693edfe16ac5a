//! Which zones are in use in a store, and by which fleets.
//!
//! Nodes with one secret agree on a random token, and list their zones under that. So the list that
//! all fleets share holds nothing that is made from a secret.

use crate::call::PREFIX;
use crate::{Call, CallError, Result, Value, from_redis_value};
use std::collections::BTreeSet;

/// How often a node is to renew its entry, in milliseconds.
pub const INTERVAL: u64 = 3000;
const LIFETIME: u64 = 4 * INTERVAL;

/// It outlasts the entries that bear it, or a fleet that pauses would take them for another's.
const TOKEN: &str = "
redis.call('SET', KEYS[1], ARGV[1], 'NX')
redis.call('PEXPIRE', KEYS[1], 2 * ARGV[2])
return redis.call('GET', KEYS[1])";

const ANNOUNCE: &str = "
local now = redis.call('TIME')[1] * 1000
redis.call('ZREMRANGEBYSCORE', KEYS[1], '-inf', string.format('%d', now))
redis.call('ZADD', KEYS[1], string.format('%d', now + ARGV[2]), ARGV[1])
redis.call('PEXPIRE', KEYS[1], ARGV[2])
return redis.call('ZRANGE', KEYS[1], 0, -1)";

/// No zone's name has it.
const SEPARATOR: &str = ":";

/// `fleet` is an id that only nodes with the same secret share. Its reply is their token.
pub fn ask_token(fleet: u64) -> Result<Call> {
    let proposal = getrandom::u64().map_err(|error| CallError::Error(error.to_string()))?;
    let call = Call::uncounted(TOKEN, &format!("{PREFIX}:fleet:{fleet:016x}"));
    Ok(call.arg(format!("{proposal:016x}")).arg(LIFETIME))
}

pub fn announce(token: &str, zones: &[String]) -> Call {
    Call::uncounted(ANNOUNCE, &format!("{PREFIX}:zones"))
        .arg([token, &zones.join(SEPARATOR)].join(SEPARATOR))
        .arg(LIFETIME)
}

/// The zones of all other fleets.
pub fn read_others(reply: Value, token: &str) -> Result<BTreeSet<String>> {
    let entries: Vec<String> = from_redis_value(reply)?;
    let others = entries
        .iter()
        .filter_map(|entry| entry.split_once(SEPARATOR))
        .filter(|(its_token, _)| *its_token != token);
    let zones = others.flat_map(|(_, zones)| zones.split(SEPARATOR));
    Ok(zones.map(String::from).collect())
}
