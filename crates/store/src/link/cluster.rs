//! A cluster: a [`Server`] for each master, and the map of their slots. The `redis` crate's own
//! client sends a call again after a broken connection, which would charge a request twice.

use super::Health;
use super::connection::{Connection, within};
use super::dialer::{CONNECT_TIMEOUT, Dialer};
use super::server::{MIN_PROBE_INTERVAL, PROBE_INTERVAL, RECONNECT_INTERVAL, Server};
use crate::call::probe_key;
use crate::url::Host;
use crate::{Call, CallError, Endpoint, Result, Value, from_redis_value};
use futures_util::future::select_ok;
use redis::cmd;
use std::cell::RefCell;
use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::rc::Rc;
use tokio::sync::{Notify, Semaphore};
use tokio::task::{AbortHandle, spawn_local};
use tokio::time::{sleep, timeout};

const SLOTS: u16 = 16_384;
/// Enough to follow a slot that is moving.
const MAX_REDIRECTS: usize = 4;

/// An address, and the host name that is announced beside it.
type Node = (Host, Option<String>);

struct SlotRange {
    slots: RangeInclusive<u16>,
    master: Node,
    replicas: Vec<Node>,
}

struct Shard {
    server: Rc<Server>,
    /// `None` until the first attempt to connect has ended.
    health: Option<Health>,
    watcher: AbortHandle,
}

pub(super) struct Cluster {
    pub endpoint: Rc<Endpoint>,
    /// In the order of their slots.
    ranges: RefCell<Vec<SlotRange>>,
    /// Gets a permit once the first attempt to learn the ranges has ended.
    starting: Semaphore,
    shards: RefCell<BTreeMap<Host, Shard>>,
    is_stale: Notify,
    report: Box<dyn Fn(Health)>,
}

impl Cluster {
    pub fn new(endpoint: Rc<Endpoint>, report: impl Fn(Health) + 'static) -> Self {
        Self {
            endpoint,
            ranges: RefCell::default(),
            starting: Semaphore::new(0),
            shards: RefCell::default(),
            is_stale: Notify::new(),
            report: Box::new(report),
        }
    }

    pub async fn run(self: &Rc<Self>, call: &Call) -> Result<Value> {
        let _ = self.starting.acquire().await;
        let mut node = self
            .master_of(slot(call.first_key()))
            .ok_or(CallError::Down)?;
        let mut is_asked = false;
        for _ in 0..MAX_REDIRECTS {
            let error = match self.server(&node).run(call, is_asked).await? {
                Ok(reply) => return Ok(reply),
                Err(error) => error,
            };
            self.is_stale.notify_one();
            // Each of these says that the call has not run.
            match error
                .redirect_node()
                .and_then(|(address, _)| address.rsplit_once(':'))
            {
                Some((host, port)) => {
                    let port = port.parse().map_err(|_| CallError::unexpected_reply())?;
                    node = ((announced(host, &node.0), port), None);
                    is_asked = error.code() == Some("ASK");
                }
                None if error.code() == Some("TRYAGAIN") => sleep(MIN_PROBE_INTERVAL / 5).await,
                None => return Err(error.into()),
            }
        }
        Err(CallError::Error("the key's slot keeps moving".to_owned()))
    }

    fn master_of(&self, slot: u16) -> Option<Node> {
        let ranges = self.ranges.borrow();
        let range = ranges.get(ranges.partition_point(|range| *range.slots.end() < slot))?;
        range.slots.contains(&slot).then(|| range.master.clone())
    }

    fn server(self: &Rc<Self>, node: &Node) -> Rc<Server> {
        let start = || {
            let server = Rc::new(Server::new(self.endpoint.timeout));
            let cluster = Rc::clone(self);
            let host = node.0.clone();
            let watched = Rc::clone(&server);
            let dialer = Dialer::new(&self.endpoint, Some(node.clone()));
            let report = move |health| {
                if let Some(shard) = cluster.shards.borrow_mut().get_mut(&host) {
                    shard.health = Some(health);
                }
                cluster.report_health();
            };
            let watcher = spawn_local(async move { watched.keep_connected(dialer, report).await })
                .abort_handle();
            Shard {
                server,
                health: None,
                watcher,
            }
        };
        Rc::clone(
            &self
                .shards
                .borrow_mut()
                .entry(node.0.clone())
                .or_insert_with(start)
                .server,
        )
    }

    fn report_health(&self) {
        let ranges = self.ranges.borrow();
        let shards = self.shards.borrow();
        let health_of = |range: &SlotRange| shards.get(&range.master.0)?.health.clone();
        let Some(healths) = ranges.iter().map(health_of).collect::<Option<Vec<_>>>() else {
            return;
        };
        let mut fault = ranges.iter().zip(&healths).find_map(|(range, health)| {
            let (host, port) = &range.master.0;
            match health {
                Health::Down(why) => Some(format!("the shard {host}:{port}: {why}")),
                _ => None,
            }
        });
        let is_covered =
            ranges.iter().map(|range| range.slots.len()).sum::<usize>() >= SLOTS.into();
        if fault.is_none() && !is_covered {
            fault = Some("some slots have no master".to_owned());
        }
        (self.report)(match fault.map(CallError::Error) {
            None => Health::Up { is_sharded: true },
            Some(fault)
                if healths
                    .iter()
                    .all(|health| matches!(health, Health::Down(_))) =>
            {
                Health::Down(fault)
            }
            Some(fault) => {
                let all = ranges.iter().zip(&healths);
                let up = all.filter(|(_, health)| !matches!(health, Health::Down(_)));
                Health::Partial(fault, up.map(|(range, _)| range.slots.clone()).collect())
            }
        });
    }

    /// Asks the masters in turn, and all known nodes at once when that fails.
    pub async fn keep_mapped(self: Rc<Self>) {
        for turn in 0_usize.. {
            let up =
                |(host, shard): (&Host, &Shard)| Some((host.clone(), shard.server.connection()?));
            let up: Vec<_> = self.shards.borrow().iter().filter_map(up).collect();
            let mut ranges = Err(CallError::Down);
            if let Some((host, connection)) = up.get(turn % up.len().max(1)) {
                ranges = within(CONNECT_TIMEOUT, ask_for_ranges(connection, host)).await;
            }
            if ranges.is_err() {
                ranges = self.ask_any_node().await;
            }
            match ranges {
                Ok(ranges) => self.adopt(ranges),
                Err(failure) if self.shards.borrow().is_empty() => {
                    (self.report)(Health::Down(failure));
                }
                Err(_) => {}
            }
            self.starting.add_permits(1);
            sleep(MIN_PROBE_INTERVAL).await;
            let is_whole = !up.is_empty() && up.len() == self.shards.borrow().len();
            let _ = timeout(
                if is_whole {
                    PROBE_INTERVAL
                } else {
                    RECONNECT_INTERVAL
                },
                self.is_stale.notified(),
            )
            .await;
        }
    }

    async fn ask_any_node(&self) -> Result<Vec<SlotRange>> {
        let mut nodes: Vec<Node> = self
            .endpoint
            .url
            .hosts
            .iter()
            .map(|host| (host.clone(), None))
            .collect();
        for range in self.ranges.borrow().iter() {
            nodes.extend(range.replicas.iter().chain([&range.master]).cloned());
        }
        nodes.sort();
        nodes.dedup();
        let ask = async |node: Node| {
            let connection = Dialer::new(&self.endpoint, Some(node.clone()))
                .connect()
                .await?;
            ask_for_ranges(&connection, &node.0).await
        };
        Ok(select_ok(
            nodes
                .into_iter()
                .map(|node| Box::pin(within(2 * CONNECT_TIMEOUT, ask(node)))),
        )
        .await?
        .0)
    }

    fn adopt(self: &Rc<Self>, ranges: Vec<SlotRange>) {
        for SlotRange { master, .. } in &ranges {
            let is_served = |key: &String| {
                let slot = slot(key.as_bytes());
                ranges
                    .iter()
                    .any(|range| range.master == *master && range.slots.contains(&slot))
            };
            let server = self.server(master);
            if !is_served(&server.probe_key.borrow()) {
                server.probe_key.replace(
                    (0..1 << 17)
                        .map(probe_key)
                        .find(is_served)
                        .unwrap_or_default(),
                );
            }
        }
        self.shards.borrow_mut().retain(|host, shard| {
            // Beside this map and its watcher, only a call holds a server.
            let is_needed = Rc::strong_count(&shard.server) > 2
                || ranges.iter().any(|range| range.master.0 == *host);
            if !is_needed {
                shard.watcher.abort();
            }
            is_needed
        });
        self.ranges.replace(ranges);
        self.report_health();
    }
}

async fn ask_for_ranges(connection: &Connection, asked: &Host) -> Result<Vec<SlotRange>> {
    let node = |value: &Value| {
        let [host, port, rest @ ..] = value.as_sequence()? else {
            return None;
        };
        let host: Option<String> = from_redis_value(host.clone()).ok()?;
        let details = rest
            .get(1)
            .and_then(|details| from_redis_value::<BTreeMap<String, String>>(details.clone()).ok());
        let address = (
            announced(&host.unwrap_or_default(), asked),
            from_redis_value(port.clone()).ok()?,
        );
        Some((
            address,
            details.and_then(|mut details| details.remove("hostname")),
        ))
    };
    let range = |row: Vec<Value>| {
        let [Value::Int(first), Value::Int(last), master, replicas @ ..] = &row[..] else {
            return None;
        };
        let slots = u16::try_from(*first).ok()?..=u16::try_from(*last).ok()?;
        Some(SlotRange {
            slots,
            master: node(master)?,
            replicas: replicas.iter().filter_map(node).collect(),
        })
    };
    let rows: Vec<Vec<Value>> = connection.send(cmd("CLUSTER").arg("SLOTS")).await?;
    let mut ranges = rows
        .into_iter()
        .map(range)
        .collect::<Option<Vec<_>>>()
        .ok_or_else(CallError::unexpected_reply)?;
    ranges.sort_by_key(|range| *range.slots.start());
    if ranges.is_empty() {
        Err(CallError::Error("no slot has a master".to_owned()))
    } else {
        Ok(ranges)
    }
}

/// A node that names no host means the one by which it was reached.
fn announced(host: &str, (reached, _): &Host) -> String {
    if matches!(host, "" | "0.0.0.0" | "::") {
        reached
    } else {
        host.trim_matches(['[', ']'])
    }
    .to_owned()
}

/// For this module's keys, whose first braces are a hash tag.
pub(super) fn slot(key: &[u8]) -> u16 {
    let hashed = key.split(|byte| b"{}".contains(byte)).nth(1).unwrap_or(key);
    crc16::State::<crc16::XMODEM>::calculate(hashed) % SLOTS
}
