//! Requests admitted over a limit while workers race for the same keys.

use super::Row;
use crate::Result;
use crate::client::{Outcome, bearer_request};
use crate::report::{Figures, Target};
use crate::server::{Config, Limiter, Server};

pub const ROWS: &[Row] = &[Row {
    name: "race",
    description: "admitted over the limit: 4 workers racing, 3 limits, 20,000 keys",
    unit: "requests",
    target: Target::ZERO,
    measure: |_| Ok(Figures::compared(over_limit(OURS)?, over_limit(STOCK)?)),
}];

// Each token may pass once. The other two limits never refuse.
const STOCK: Limiter = Limiter {
    http: "limit_req_zone $http_authorization zone=token:10m  rate=1r/m;
           limit_req_zone $binary_remote_addr zone=address:1m rate=1000000r/s;
           limit_req_zone all                 zone=global:64k rate=1000000r/s;",
    location: "limit_req zone=token   nodelay;
               limit_req zone=address burst=1000000 nodelay;
               limit_req zone=global  burst=1000000 nodelay;
               limit_req_log_level info;",
};

const OURS: Limiter = Limiter {
    http: "limit_id_key $token   authorization;
           limit_id_key $address ip;
           limit_id_zone $token   zone=token:10m  rate=1r/d;
           limit_id_zone $address zone=address:1m rate=1000000r/s;
           limit_id_zone all      zone=global:64k rate=1000000r/s;",
    location: "limit_id zone=token   nodelay;
               limit_id zone=address burst=1000000 nodelay;
               limit_id zone=global  burst=1000000 nodelay;",
};

const KEYS: usize = 20_000;
/// Small enough for the socket buffers, so that sending never waits for an answer to be read.
const BATCH: usize = 64;
const WORKERS: usize = 4;
/// Enough that the kernel is likely to give every worker one.
const CONNECTIONS: usize = 16;

fn over_limit(limiter: Limiter) -> Result<f64> {
    let server = Server::start(&Config {
        workers: WORKERS,
        ..Config::new(&[limiter])
    })?;
    let mut connections = (0..CONNECTIONS)
        .map(|_| server.connect(0))
        .collect::<Result<Vec<_>>>()?;

    // Every connection sends the same batch of keys before any answer is read.
    let mut admitted = vec![0_u32; KEYS];
    for (index, batch) in admitted.chunks_mut(BATCH).enumerate() {
        let keys = (index * BATCH..).take(batch.len());
        let requests: String = keys.map(|key| bearer_request(key, 40)).collect();
        for connection in &mut connections {
            connection.send(&requests)?;
        }
        for connection in &mut connections {
            for count in batch.iter_mut() {
                *count += u32::from(connection.receive()? == Outcome::Passed);
            }
        }
    }
    if admitted.contains(&0) {
        return Err("a key was refused the one request that it is allowed".into());
    }
    Ok(admitted.iter().map(|&count| f64::from(count - 1)).sum())
}
