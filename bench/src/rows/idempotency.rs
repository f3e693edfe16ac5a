//! What idempotency records cost in memory, in time, and to requests that have no key.

use std::time::Instant;

use limit_id_tests::Port;

use super::Row;
use crate::callgrind::{Callgrind, Load};
use crate::client::{Connection, Outcome};
use crate::report::{Figures, Target};
use crate::server::{Config, Limiter, Server};
use crate::{Options, Result};

pub const ROWS: &[Row] = &[
    Row {
        name: "records",
        description: "idempotency records with 500-byte bodies held in 10 MiB, each of another owner",
        unit: "records",
        target: Target::AtLeast {
            must: 10_000.0,
            goal: 10_000.0,
        },
        measure: |_| records(),
    },
    Row {
        name: "replay",
        description: "a replay's round trip, beside that of proxying to a local nginx over a kept connection",
        unit: "microseconds",
        target: Target::RatioAtMost {
            must: 0.99,
            goal: 0.99,
        },
        measure: |_| replay(),
    },
    Row {
        name: "no-key",
        description: "what limit_id_idempotency adds to a proxied POST without an Idempotency-Key",
        unit: "instructions",
        target: Target::AtMost {
            must: 149.0,
            goal: 149.0,
        },
        measure: without_key,
    },
];

const BODY_BYTES: usize = 500;
/// More than 10 MiB could hold of the bodies alone.
const TOO_MANY_RECORDS: usize = 22_000;
const ROUNDS: usize = 10;
const REQUESTS_A_ROUND: usize = 1_000;

const PROXY: &str =
    "proxy_pass http://app; proxy_http_version 1.1; proxy_set_header Connection '';";

/// An nginx of its own that answers every request with [`BODY_BYTES`] of JSON.
struct Application {
    port: Port,
    _server: Server,
}

impl Application {
    fn start() -> Result<Self> {
        let (port, body) = (Port::reserve(), "1".repeat(BODY_BYTES));
        let address = port.address();
        let http = format!(
            "server {{ listen {address}; default_type application/json; return 200 {body}; }}"
        );
        let config = Config {
            limiters: vec![Limiter {
                http: &http,
                location: "",
            }],
            ..Config::without_module()
        };
        Ok(Self {
            _server: Server::start(&config)?,
            port,
        })
    }

    /// Lends out a config whose first server only proxies, and whose second, if asked for, keeps
    /// records.
    fn behind<T>(
        &self,
        keeps_records: bool,
        start: impl FnOnce(&Config) -> Result<T>,
    ) -> Result<T> {
        let upstream = format!(
            "upstream app {{ server {}; keepalive 1; keepalive_requests 1000000; }}",
            self.port.address()
        );
        let (plain, recording) = (
            format!("location /orders {{ {PROXY} }}"),
            format!("location /orders {{ {PROXY} limit_id_idempotency zone=orders; }}"),
        );
        let zone = "limit_id_key $caller authorization; limit_id_idempotency_zone $caller zone=orders:10m;";
        let limiters = [
            Limiter {
                http: &upstream,
                location: &plain,
            },
            Limiter {
                http: zone,
                location: &recording,
            },
        ];
        start(&Config::new(&limiters[..1 + usize::from(keeps_records)]))
    }
}

/// A POST with the headers that curl sends, and then `more`.
fn order(owner: usize, more: &str) -> String {
    format!(
        "POST /orders HTTP/1.1\r\nHost: bench\r\nUser-Agent: curl/8\r\nAccept: */*\r\nAuthorization: Bearer {owner:040}\r\n\
         Content-Type: application/json\r\nContent-Length: 18\r\n{more}\r\n{{\"title\":\"a book\"}}"
    )
}

fn order_with_key(owner: usize) -> String {
    order(
        owner,
        "Idempotency-Key: 8e03978e-40d5-43e8-bc93-6894a57f9324\r\n",
    )
}

/// Counts the keys that are answered once the application is gone, which only their records can be.
fn records() -> Result<Figures> {
    let application = Application::start()?;
    let gateway = application.behind(true, Server::start)?;
    let mut connection = gateway.connect(1)?;
    let accepted = connection.count_passed((0..TOO_MANY_RECORDS).map(order_with_key))?;
    drop(application);
    let mut whole = 0;
    for owner in 0..accepted {
        connection.send(&order_with_key(owner))?;
        whole +=
            usize::from(connection.receive_with_length()? == (Outcome::Passed, BODY_BYTES as u64));
    }
    Ok(Figures::alone(whole as f64))
}

/// Medians of rounds that take turns, so that a busy spell hits both.
fn replay() -> Result<Figures> {
    let application = Application::start()?;
    let gateway = application.behind(true, Server::start)?;
    let mut connections = [gateway.connect(0)?, gateway.connect(1)?];
    let mut times = [Vec::new(), Vec::new()];
    for _ in 0..ROUNDS {
        for (connection, times) in connections.iter_mut().zip(&mut times) {
            for _ in 0..REQUESTS_A_ROUND {
                times.push(round_trip(connection, &order_with_key(0))?);
            }
        }
    }
    let [proxied, replayed] = times.map(|mut times| {
        times.sort_by(f64::total_cmp);
        (times[times.len() / 2] * 10.0).round() / 10.0
    });
    Ok(Figures::compared(replayed, proxied))
}

fn round_trip(connection: &mut Connection, request: &str) -> Result<f64> {
    let start = Instant::now();
    connection.send(request)?;
    match connection.receive()? {
        Outcome::Passed => Ok(start.elapsed().as_secs_f64() * 1e6),
        Outcome::Refused => Err("a request was refused".into()),
    }
}

/// Over another process, since a phase handler runs in every location. The row `no-limit` has the
/// cost of loading the module.
fn without_key(options: &Options) -> Result<Figures> {
    let application = Application::start()?;
    let load = Load {
        keys: 1,
        request: |owner| order(owner, ""),
        outcome: Outcome::Passed,
    };
    let start = |config: &Config| Callgrind::start(config, options);
    let baseline = application
        .behind(false, start)?
        .measure(0, load, "no-key.baseline")?;
    let added = application
        .behind(true, start)?
        .measure(1, load, "no-key.ours")?
        .added_over(&baseline);
    let details = if options.profile_dir.is_some() {
        added.breakdown()
    } else {
        String::new()
    };
    Ok(Figures {
        details,
        ..Figures::alone(added.instructions())
    })
}
