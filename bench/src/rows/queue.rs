//! What a queue costs, and whom it serves, beside HAProxy's.

mod crowd;

use std::io::{Read, Write};
use std::net::TcpListener;

use super::Row;
use super::instructions::{ONE_CALLER, compare_in};
use crate::callgrind::Callgrind;
use crate::client::bearer_request;
use crate::process::allow_many_descriptors;
use crate::report::{Figures, Target};
use crate::server::{Config, Limiter};
use crate::{Options, Result};

pub const ROWS: &[Row] = &[
    Row {
        name: "queue-light",
        description: "99th-percentile wait of ten light callers beside a flood; in stock's column, HAProxy's",
        unit: "ms",
        target: Target::RatioAtMost {
            must: 0.1,
            goal: 0.02,
        },
        measure: |_| {
            crowd::beside_haproxy()
                .map(|[ours, theirs]| Figures::compared(ours.light_wait, theirs.light_wait))
        },
    },
    Row {
        name: "queue-rate",
        description: "completed requests a second under that load, over HAProxy's",
        unit: "ratio",
        target: Target::AtLeast {
            must: 0.95,
            goal: 1.0,
        },
        measure: |_| {
            let [ours, theirs] = crowd::beside_haproxy()?.map(|it| it.per_second);
            let details = format!("  {ours:.1} a second; {theirs:.1} through HAProxy\n");
            Ok(Figures {
                details,
                ..Figures::alone((1000.0 * ours / theirs).round() / 1000.0)
            })
        },
    },
    Row {
        name: "queue-weights",
        description: "how far the shares of two floods with weights 3 and 1 are from those",
        unit: "percent",
        target: Target::AtMost {
            must: 10.0,
            goal: 2.0,
        },
        measure: |_| crowd::weighted(),
    },
    Row {
        name: "queue-handover",
        description: "what a fair queue adds to a request behind 10,000 callers; in stock's column, behind 100",
        unit: "instructions",
        target: Target::RatioAtMost {
            must: 3.0,
            goal: 1.5,
        },
        measure: |options| {
            let plain = handover("", 0, options)?;
            let [many, few] =
                [10_000, 100].map(|waiters| handover(FAIR_AND_LONG, waiters, options));
            Ok(Figures::compared(many? - plain, few? - plain))
        },
    },
    Row {
        name: "queue-free",
        description: "added to a request that finds a free slot; in stock's column, by the zone without queue=",
        unit: "instructions",
        target: Target::RatioAtMost {
            must: 1.2,
            goal: 1.05,
        },
        measure: |options| free_slot("queue-free", "limit_id zone=ours queue=5s;", options),
    },
    Row {
        name: "queue-free-fair",
        description: "the same with fair=, which reads a token and notes who holds the slot",
        unit: "instructions",
        target: Target::None,
        measure: |options| {
            free_slot(
                "queue-free-fair",
                "limit_id zone=ours queue=5s fair=$token;",
                options,
            )
        },
    },
];

const ZONES: &str = "limit_id_key $token authorization;
                     limit_id_zone all zone=ours:4m concurrent=1;
                     limit_id_zone all zone=plain:4m concurrent=1;";
const FAIR_AND_LONG: &str = "limit_id zone=ours queue=1h fair=$token max_queue=20000;";

fn free_slot(name: &str, location: &str, options: &Options) -> Result<Figures> {
    let plain = Limiter {
        http: "",
        location: "limit_id zone=plain;",
    };
    compare_in(
        &Config::new(&[
            Limiter::NONE,
            plain,
            Limiter {
                http: ZONES,
                location,
            },
        ]),
        name,
        ONE_CALLER,
        options,
    )
}

/// The instructions of a proxied request. Each caller sends its next one as soon as it has an
/// answer.
fn handover(limit: &str, waiters: usize, options: &Options) -> Result<f64> {
    allow_many_descriptors()?;
    let backend = TcpListener::bind("127.0.0.1:0")?;
    // The server's own `empty_gif` would replace a `proxy_pass` beside it.
    let location = format!(
        "{limit} location /q {{ proxy_read_timeout 1h; proxy_pass http://{}; }}",
        backend.local_addr()?
    );
    let config = Config {
        connections: waiters + 1000,
        ..Config::new(&[Limiter {
            http: ZONES,
            location: &location,
        }])
    };
    let mut nginx = Callgrind::start(&config, options)?;
    let request = |caller| bearer_request(caller, 10).replacen('/', "/q", 1);
    let mut callers = Vec::new();
    for caller in 0..=waiters {
        callers.push(nginx.server().connect(0)?);
        callers[caller].send(&request(caller))?;
    }
    let mut serve = |count: usize| {
        (0..count).try_for_each(|_| -> Result<()> {
            let (mut socket, mut head) = (backend.accept()?.0, [0; 512]);
            let length = socket.read(&mut head)?;
            let token = str::from_utf8(&head[..length])?
                .split("Bearer ")
                .nth(1)
                .ok_or("no token")?;
            let caller: usize = token[..10].parse()?;
            socket.write_all(b"HTTP/1.0 200 OK\r\nContent-Length: 0\r\n\r\n")?;
            callers[caller].receive()?;
            callers[caller].send(&request(caller))
        })
    };
    serve(waiters)?;
    Ok(nginx
        .profile(&format!("queue-handover.{waiters}"), serve)?
        .instructions())
}
