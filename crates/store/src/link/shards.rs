//! A key on each shard of a cluster. The client's own fan-out skips a shard that it cannot reach.

use crate::call::probe_key;
use crate::{Failure, Value};
use redis::cluster_async::ClusterConnection;
use redis::cluster_routing::{Route, RoutingInfo, SingleNodeRoutingInfo, SlotAddr};
use redis::{cmd, from_redis_value};

const SLOTS: u16 = 16_384;

pub(super) async fn probe_keys(cluster: &mut ClusterConnection) -> Result<Vec<String>, Failure> {
    // Not a random node, which may be a replica that hangs.
    let a_master = SingleNodeRoutingInfo::SpecificNode(Route::with_key(probe_key(0), SlotAddr::Master));
    let reply = cluster.route_command(cmd("CLUSTER").arg("SLOTS").clone(), RoutingInfo::SingleNode(a_master)).await?;
    let rows: Vec<Vec<Value>> = from_redis_value(reply)?;
    let ranges = rows.iter().map(|row| match row.as_slice() {
        [Value::Int(first), Value::Int(last), master, ..] => Some((*first, *last, master)),
        _ => None,
    });
    let mut ranges: Vec<_> = ranges.collect::<Option<_>>().ok_or_else(Failure::unexpected_reply)?;
    // A key is soonest found in a shard's widest range.
    ranges.sort_by_key(|&(first, last, _)| first.saturating_sub(last));

    let (mut masters, mut keys) = (Vec::new(), Vec::new());
    for (first, last, master) in ranges {
        if !masters.contains(&master) {
            masters.push(master);
            keys.extend((0..u16::MAX).map(probe_key).find(|key| (first..=last).contains(&slot(key))));
        }
    }
    Ok(keys)
}

/// For a key without a hash tag.
fn slot(key: &str) -> i64 {
    (crc16::State::<crc16::XMODEM>::calculate(key.as_bytes()) % SLOTS).into()
}
