//! One run of a Lua script or one poll, and the names of the keys that scripts work on.

use redis::{Arg, Cmd, ToRedisArgs};
use std::sync::OnceLock;

/// Starts every key. The number is the version of the keys' names and values.
pub(crate) const PREFIX: &str = "limit_id:1";

/// The id is the hash tag: on Cluster, one identity's keys share a slot and identities spread.
pub fn key(id: u64, zone: &str, what: &str) -> String {
    format!("{PREFIX}:{{{id:016x}}}:{zone}:{what}")
}

pub(crate) fn probe_key(number: impl std::fmt::Display) -> String {
    format!("{PREFIX}:probe:{number}")
}

pub struct Script {
    source: &'static str,
    digest: OnceLock<String>,
}

impl Script {
    pub const fn new(source: &'static str) -> Self {
        Self {
            source,
            digest: OnceLock::new(),
        }
    }

    fn digest(&self) -> &str {
        self.digest
            .get_or_init(|| redis::Script::new(self.source).get_hash().to_owned())
    }
}

pub struct Call {
    /// `None` for a poll or another plain command, which no metric counts.
    script: Option<&'static Script>,
    pub(crate) by_digest: Cmd,
}

impl Call {
    pub fn new(script: &'static Script, keys: &[String]) -> Self {
        let mut by_digest = Cmd::with_capacity(16, 256);
        by_digest
            .arg("EVALSHA")
            .arg(script.digest())
            .arg(keys.len())
            .arg(keys);
        Self {
            script: Some(script),
            by_digest,
        }
    }

    /// A short script for housekeeping, on one key. Like a poll, it counts in no metric.
    pub(crate) fn uncounted(source: &str, key: &str) -> Self {
        Self::plain("EVAL", source).arg(1).arg(key)
    }

    /// Reads one key, which costs the store far less than any script.
    pub(crate) fn poll(key: &str) -> Self {
        Self::plain("GET", key)
    }

    /// Among shards, the keys must share their hash tag.
    pub(crate) fn delete(first: &str, others: &[String]) -> Self {
        Self::plain("DEL", first).arg(others)
    }

    pub(crate) fn expire(key: &str, milliseconds: u64) -> Self {
        Self::plain("PEXPIRE", key).arg(milliseconds)
    }

    fn plain(command: &str, first: &str) -> Self {
        Self {
            script: None,
            by_digest: redis::cmd(command),
        }
        .arg(first)
    }

    /// A script's number of keys, its keys and its arguments, each after its length.
    pub(crate) fn pack(&self) -> Vec<u8> {
        let mut packed = Vec::new();
        for word in self.words().skip(2) {
            packed.extend((word.len() as u32).to_le_bytes());
            packed.extend(word);
        }
        packed
    }

    /// The keys and the arguments.
    pub(crate) fn unpack(mut packed: &[u8]) -> Option<(Vec<String>, Vec<&[u8]>)> {
        let mut words = Vec::new();
        while let Some((&length, rest)) = packed.split_first_chunk() {
            packed = rest;
            words.push(packed.split_off(..u32::from_le_bytes(length) as usize)?);
        }
        let (count, words) = words.split_first()?;
        let (keys, arguments) =
            words.split_at_checked(str::from_utf8(count).ok()?.parse().ok()?)?;
        let keys = keys.iter().map(|key| String::from_utf8_lossy(key).into());
        Some((keys.collect(), arguments.to_vec()))
    }

    pub(crate) fn is_poll(&self) -> bool {
        self.script.is_none()
    }

    pub fn arg(mut self, value: impl ToRedisArgs) -> Self {
        self.by_digest.arg(value);
        self
    }

    fn words(&self) -> impl Iterator<Item = &[u8]> {
        self.by_digest.args_iter().filter_map(|word| match word {
            Arg::Simple(bytes) => Some(bytes),
            _ => None,
        })
    }

    pub(crate) fn first_key(&self) -> &[u8] {
        let is_script = self
            .words()
            .next()
            .is_some_and(|it| it.starts_with(b"EVAL"));
        self.words()
            .nth(if is_script { 3 } else { 1 })
            .unwrap_or_default()
    }

    pub(crate) fn size(&self) -> usize {
        self.words().map(<[u8]>::len).sum()
    }

    /// The same call for a server that does not know the script, which it then keeps.
    pub(crate) fn by_source(&self) -> Cmd {
        let mut command = redis::cmd("EVAL");
        command.arg(self.script.map(|script| script.source));
        for word in self.words().skip(2) {
            command.arg(word);
        }
        command
    }
}

/// Why a call has no reply.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum CallError {
    #[error("the store is down")]
    Down,
    #[error("too many calls are waiting")]
    Busy,
    #[error("timed out")]
    TimedOut,
    #[error("{0}")]
    Error(String),
}

impl CallError {
    pub fn may_have_run(&self) -> bool {
        !matches!(self, Self::Down | Self::Busy)
    }

    pub fn unexpected_reply() -> Self {
        Self::Error("unexpected reply".to_owned())
    }
}

pub type Result<T, E = CallError> = std::result::Result<T, E>;

impl From<redis::RedisError> for CallError {
    fn from(error: redis::RedisError) -> Self {
        if error.is_timeout() {
            return Self::TimedOut;
        }
        // A server that does not know a command quotes its arguments, also those of `AUTH`.
        let text = error.to_string();
        Self::Error(
            text.split(", with args")
                .next()
                .unwrap_or_default()
                .to_owned(),
        )
    }
}

impl From<redis::ParsingError> for CallError {
    fn from(_: redis::ParsingError) -> Self {
        Self::unexpected_reply()
    }
}
