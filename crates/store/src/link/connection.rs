//! One connection: running a script on it, and finding out what is at its other end.

use crate::call::probe_key;
use crate::{Call, CallError, Result, Value};
use futures_util::future::try_join_all;
use redis::aio::MultiplexedConnection;
use redis::{Cmd, ErrorKind, FromRedisValue, RedisError, RedisResult, ServerErrorKind, cmd, pipe};
use std::time::Duration;
use tokio::time::timeout;

/// So many keys all but never fall to one shard.
const SAMPLE_KEYS: usize = 32;
const WRITE_ALL: &str = "for _, key in ipairs(KEYS) do redis.call('SET', key, 1, 'PX', 5000) end";

#[derive(Clone)]
pub(super) struct Connection(pub MultiplexedConnection);

impl Connection {
    pub async fn send<T: FromRedisValue>(&self, command: &Cmd) -> RedisResult<T> {
        command.query_async(&mut self.0.clone()).await
    }

    /// `is_asked` follows a cluster's `ASK`. Nothing that may have run is sent again.
    pub async fn run(&self, call: &Call, is_asked: bool) -> RedisResult<Value> {
        if is_asked {
            let mut both = pipe();
            both.cmd("ASKING").add_command(call.by_source());
            let replies = both
                .ignore_errors()
                .query_async::<Vec<Value>>(&mut self.0.clone())
                .await;
            return replies?.pop().unwrap_or(Value::Nil).extract_error();
        }
        match self.send(&call.by_digest).await {
            Err(error) if error.kind() == ErrorKind::Server(ServerErrorKind::NoScript) => {
                self.send(&call.by_source()).await
            }
            reply => reply,
        }
    }

    /// A write, which also finds a replica, a full server and a missing permission.
    pub async fn probe(&self, key: &str) -> RedisResult<()> {
        self.send(cmd("SET").arg(key).arg(1).arg("PX").arg(1000))
            .await
    }

    /// For what the URL calls one server, which may be a proxy or have Cluster turned on.
    pub async fn is_sharded(&self) -> Result<bool> {
        let random = || getrandom::u64().unwrap_or_default();
        let explain = |error: RedisError| match error.redirect_node() {
            Some(_) => CallError::Error(
                "it is one node of a Cluster: write redis+cluster:// in its URL".to_owned(),
            ),
            None => error.into(),
        };
        if self
            .keeps_together(|| probe_key(random()))
            .await
            .map_err(explain)?
        {
            return Ok(false);
        }
        let tag = random();
        if self
            .keeps_together(|| probe_key(format!("{{{tag}}}:{}", random())))
            .await
            .map_err(explain)?
        {
            return Ok(true);
        }
        Err(CallError::Error(
            "it is a proxy that shards keys and ignores {hash tags}: turn those on in the proxy"
                .to_owned(),
        ))
    }

    /// Whether each key that one script writes is found by its own name.
    async fn keeps_together(&self, new_key: impl Fn() -> String) -> RedisResult<bool> {
        let keys: Vec<String> = (0..SAMPLE_KEYS).map(|_| new_key()).collect();
        match self
            .send::<()>(cmd("EVAL").arg(WRITE_ALL).arg(keys.len()).arg(&keys))
            .await
        {
            Err(error) if error.kind() != ErrorKind::Server(ServerErrorKind::CrossSlot) => {
                return Err(error);
            }
            _ => {}
        }
        let found = try_join_all(
            keys.iter()
                .map(async |key| self.send::<bool>(cmd("DEL").arg(key)).await),
        )
        .await?;
        Ok(found.into_iter().all(|is_found| is_found))
    }
}

pub(super) async fn within<T, E: Into<CallError>>(
    limit: Duration,
    work: impl Future<Output = Result<T, E>>,
) -> Result<T> {
    timeout(limit, work)
        .await
        .map_or(Err(CallError::TimedOut), |result| result.map_err(E::into))
}
