//! Millions of pipelined requests. nginx counts them, so that the answers need no parsing.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::ops::Range;
use std::thread;

use fastrand::Rng;
use limit_id_tests::{PATIENCE, in_parallel};

use crate::features::{FEATURES, Promise};
use crate::ledger::Ticket;

/// Requests on one connection.
pub const BATCH: u64 = 1000;
const SENDERS: usize = 4;

/// Sends the batches with these numbers.
pub fn send(server: SocketAddr, batches: Range<u64>, seed: u64) {
    in_parallel(SENDERS, |sender| {
        for number in batches.clone().skip(sender).step_by(SENDERS) {
            send_batch(
                server,
                &batch(number, &mut Rng::with_seed(seed << 32 | number)),
            );
        }
    });
}

/// One request for each feature, and the rest for locations without an upstream. Most have a fresh
/// key.
fn batch(number: u64, rng: &mut Rng) -> Vec<u8> {
    let mut bytes = Vec::new();
    for feature in FEATURES {
        let key = match feature.promise {
            // A worker caches up to 28,000 verified tokens, so fresh ones would look like a leak.
            _ if feature.http.contains("limit_id_jwt") => 0,
            // A save holds what has changed in memory, so a report that is still filling would look
            // like one too.
            Promise::Steered(_) => number % 100,
            // A delay would hold up the whole pipeline.
            Promise::Rate { burst: 0, .. } => number,
            _ => number * rng.u64(..=1),
        };
        bytes.extend((feature.request)(&mut Ticket::new(feature, key), rng).to_bytes());
    }
    for index in FEATURES.len() as u64..BATCH - 1 {
        let key = if index % 5 == 0 {
            0
        } else {
            number * BATCH + index
        };
        write!(
            bytes,
            "GET /bulk/{} HTTP/1.1\r\nHost: localhost\r\nX-Who: {key}\r\n\r\n",
            index % 4
        )
        .unwrap();
    }
    bytes.extend(b"GET /bulk/count HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n\r\n");
    bytes
}

fn send_batch(server: SocketAddr, requests: &[u8]) {
    let stream = TcpStream::connect(server).unwrap();
    stream.set_read_timeout(Some(PATIENCE)).unwrap();
    stream.set_write_timeout(Some(PATIENCE)).unwrap();
    let mut answers = Vec::with_capacity(1 << 20);
    thread::scope(|scope| {
        scope.spawn(|| {
            (&stream)
                .write_all(requests)
                .expect("nginx stopped reading")
        });
        (&stream)
            .read_to_end(&mut answers)
            .expect("nginx stopped answering");
    });
    let ending = String::from_utf8_lossy(&answers[answers.len().saturating_sub(500)..]);
    assert!(
        ending.ends_with(&format!("\r\n\r\n{BATCH}")),
        "nginx closed a connection early, after {ending:?}"
    );
}
