//! One server of a store: calls run side by side on one connection, whose health is watched.

use super::Health;
use super::connection::{Connection, within};
use super::dialer::{CONNECT_TIMEOUT, Dialer};
use crate::call::probe_key;
use crate::{Call, CallError, Result, Value};
use redis::RedisResult;
use std::cell::RefCell;
use std::time::Duration;
use tokio::sync::{Notify, Semaphore};
use tokio::time::{sleep, timeout};

pub(super) const PROBE_INTERVAL: Duration = Duration::from_secs(1);
/// Calls that keep failing on a healthy store must not turn into a stream of probes.
pub(super) const MIN_PROBE_INTERVAL: Duration = Duration::from_millis(50);
pub(super) const RECONNECT_INTERVAL: Duration = Duration::from_millis(500);

pub(super) struct Server {
    /// In a cluster, one that this node serves.
    pub probe_key: RefCell<String>,
    connection: RefCell<Option<Connection>>,
    /// Gets a permit once the first attempt to connect has ended. Calls wait for that, and keep
    /// their order.
    starting: Semaphore,
    trouble: Notify,
    timeout: Duration,
}

impl Server {
    pub fn new(timeout: Duration) -> Self {
        Self {
            probe_key: probe_key(0).into(),
            connection: RefCell::new(None),
            starting: Semaphore::new(0),
            trouble: Notify::new(),
            timeout,
        }
    }

    /// The inner result is the server's own.
    pub async fn run(&self, call: &Call, is_asked: bool) -> Result<RedisResult<Value>> {
        let work = async {
            let _ = self.starting.acquire().await;
            Ok::<_, CallError>(
                self.connection()
                    .ok_or(CallError::Down)?
                    .run(call, is_asked)
                    .await,
            )
        };
        let reply = within(self.timeout, work).await;
        if !matches!(reply, Ok(Ok(_)) | Err(CallError::Down)) {
            self.trouble.notify_one();
        }
        reply
    }

    pub fn connection(&self) -> Option<Connection> {
        self.connection.borrow().clone()
    }

    /// The breaker. A server is down from a failed probe until a new connection passes one.
    pub async fn keep_connected(&self, mut dialer: Dialer, report: impl Fn(Health)) {
        loop {
            let failure = match self.connect(&mut dialer).await {
                Ok((connection, is_sharded)) => {
                    self.connection.replace(Some(connection.clone()));
                    self.starting.add_permits(1);
                    report(Health::Up { is_sharded });
                    self.watch(&mut dialer, &connection).await
                }
                Err(failure) => failure,
            };
            self.connection.take();
            self.starting.add_permits(1);
            report(Health::Down(failure));
            sleep(RECONNECT_INTERVAL).await;
        }
    }

    async fn connect(&self, dialer: &mut Dialer) -> Result<(Connection, bool)> {
        // Finding the server and connecting to it may each meet one that hangs.
        let connection = within(3 * CONNECT_TIMEOUT, dialer.connect()).await?;
        self.probe(&connection).await?;
        let is_sharded =
            dialer.is_for_cluster() || within(4 * self.timeout, connection.is_sharded()).await?;
        Ok((connection, is_sharded))
    }

    async fn probe(&self, connection: &Connection) -> Result<()> {
        let key = self.probe_key.borrow().clone();
        match timeout(self.timeout, connection.probe(&key))
            .await
            .map_err(|_| CallError::TimedOut)?
        {
            // A node whose slot has moved is in good health.
            Err(error) if error.redirect_node().is_none() => Err(error.into()),
            _ => Ok(()),
        }
    }

    /// Returns at the second failure in a row, of a call or a probe.
    async fn watch(&self, dialer: &mut Dialer, connection: &Connection) -> CallError {
        loop {
            let call_failed = timeout(PROBE_INTERVAL, self.trouble.notified())
                .await
                .is_ok();
            let mut health = self.probe(connection).await;
            if health.is_err() && !call_failed {
                health = self.probe(connection).await;
            }
            if let Err(failure) = health {
                return failure;
            }
            if !call_failed && dialer.has_master_moved().await {
                return CallError::Error("the sentinels have chosen another master".to_owned());
            }
            sleep(MIN_PROBE_INTERVAL).await;
        }
    }
}
