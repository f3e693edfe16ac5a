//! Sliding windows and distinct values: whether they hold, and what they cost.

use std::net::SocketAddr;
use std::thread::sleep;
use std::time::{Duration, Instant};

use limit_id_tests::{Connection, Request, in_parallel};

use super::Row;
use super::capacity::capacity;
use super::instructions::{Case, SHORT_TOKEN, compare};
use crate::process::haproxy;
use crate::report::{Figures, Target};
use crate::server::{Config, Limiter, Server};
use crate::{Options, Result};

const BESIDE_STOCK: Target = Target::RatioAtMost {
    must: 1.0,
    goal: 0.5,
};
/// What `token-40` cost before zones could slide or ban.
const PLAIN_ZONE: f64 = 420.0;

pub const ROWS: &[Row] = &[
    Row {
        name: "sliding-edges",
        description: "most admitted over 10 in any 2 s; in stock's column, by HAProxy's http_req_rate",
        unit: "requests",
        target: Target::ZERO,
        measure: |_| beside_haproxy(),
    },
    Row {
        name: "sliding",
        description: "a sliding window on a 40-byte token, among 100,000 live keys",
        unit: "instructions",
        target: BESIDE_STOCK,
        measure: |options| on_token("sliding", "quota=1000/1h sliding", options),
    },
    Row {
        name: "distinct",
        description: "the same with distinct=, for a value that the key has used",
        unit: "instructions",
        target: BESIDE_STOCK,
        measure: |options| on_token("distinct", "quota=1000/1h distinct=$host", options),
    },
    Row {
        name: "distinct-new",
        description: "the same for a value that is new",
        unit: "instructions",
        target: BESIDE_STOCK,
        measure: |options| {
            on_token(
                "distinct-new",
                "quota=1000/1h distinct=$connection_requests",
                options,
            )
        },
    },
    Row {
        name: "ban",
        description: "the same with ban=, for a key that has none",
        unit: "instructions",
        target: Target::None,
        measure: |options| on_token("ban", "quota=1000/1h ban=1h", options),
    },
    Row {
        name: "plain-zone",
        description: "token-40, which uses none of these",
        unit: "instructions",
        target: Target::AtMost {
            must: PLAIN_ZONE * 103.0 / 100.0,
            goal: PLAIN_ZONE,
        },
        measure: |options| Ok(Figures::alone(compare(&SHORT_TOKEN, options)?.ours)),
    },
    Row {
        name: "sliding-bytes",
        description: "a zone's size for each key that was active once, with at most 0.5% forgotten",
        unit: "bytes",
        target: Target::AtMost {
            must: 48.0,
            goal: 17.0,
        },
        measure: |_| {
            let keys = capacity(
                Limiter {
                    http: &zone("10m", "quota=1/1d sliding"),
                    location: APPLIED,
                },
                40,
            )?;
            Ok(Figures::alone((f64::from(100 << 20) / keys).round() / 10.0))
        },
    },
];

const APPLIED: &str = "limit_id zone=ours;";
const LIMIT: usize = 10;
const WINDOW: Duration = Duration::from_secs(2);
const CALLERS: u32 = 20;

fn zone(size: &str, limit: &str) -> String {
    format!("limit_id_key $token authorization; limit_id_zone $token zone=ours:{size} {limit};")
}

fn on_token(name: &'static str, limit: &str, options: &Options) -> Result<Figures> {
    compare(
        &Case {
            name,
            ours: Limiter {
                http: zone("16m", limit).leak(),
                location: APPLIED,
            },
            ..SHORT_TOKEN
        },
        options,
    )
}

fn beside_haproxy() -> Result<Figures> {
    let nginx = Server::start(&Config::new(&[Limiter {
        http: &zone("1m", "quota=10/2s sliding"),
        location: APPLIED,
    }]))?;
    // It counts only what it admits, as we do.
    let (_haproxy, port) = haproxy(
        "stick-table type string size 1k expire 1m store http_req_rate(2s)
         http-request deny deny_status 429 if { req.hdr(authorization),table_http_req_rate ge 10 }
         http-request track-sc0 req.hdr(authorization)
         http-request return status 200",
    )?;
    let most_over = |address| {
        in_parallel(CALLERS as usize, |caller| {
            over_limit(address, caller as u32)
        })
        .into_iter()
        .max()
    };
    let [ours, theirs] =
        [nginx.address(0), port.address()].map(|address| most_over(address).unwrap_or(0) as f64);
    Ok(Figures::compared(ours, theirs))
}

/// Opens a window with one request, keeps quiet for the caller's share of it, and then floods for
/// three windows.
fn over_limit(address: SocketAddr, caller: u32) -> usize {
    let (mut connection, request) = (
        Connection::open(address),
        Request::get("/").bearer(&caller.to_string()),
    );
    let (start, mut pause, mut passed) = (Instant::now(), WINDOW * caller / CALLERS, Vec::new());
    while let sent = Instant::now()
        && sent < start + 4 * WINDOW
    {
        passed.extend((connection.send(&request).status == 200).then(|| (sent, Instant::now())));
        sleep(std::mem::replace(&mut pause, Duration::from_millis(5)));
    }
    let from = |first| {
        passed
            .iter()
            .filter(|&&(sent, answered)| sent >= first && answered < first + WINDOW)
            .count()
    };
    passed
        .iter()
        .map(|&(sent, _)| from(sent).saturating_sub(LIMIT))
        .max()
        .unwrap_or(0)
}
