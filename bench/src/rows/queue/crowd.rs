//! Callers that flood a backend of 8 slots, which takes 50 ms for a request.

use std::net::SocketAddr;
use std::sync::OnceLock;
use std::thread;
use std::time::{Duration, Instant};

use limit_id_tests::{Connection, Reply, Request, Upstream, in_parallel};

use crate::Result;
use crate::process::{allow_many_descriptors, haproxy};
use crate::report::Figures;
use crate::server::{Config, Limiter, Server};

const SLOTS: usize = 8;
const WORK: Duration = Duration::from_millis(50);
const FLOOD: usize = 500 + SLOTS;
const LIGHT_CALLERS: usize = 10;
const WARM_UP: Duration = Duration::from_secs(4);
const MEASURED: Duration = Duration::from_secs(30);

#[derive(Clone, Copy)]
pub struct Served {
    /// In milliseconds.
    pub light_wait: f64,
    pub per_second: f64,
}

fn backend() -> Upstream {
    let backend = Upstream::start();
    backend.reply_with(|_| {
        thread::sleep(WORK);
        Reply::ok().header("Connection", "close")
    });
    backend
}

fn nginx(backend: &Upstream) -> Result<Server> {
    allow_many_descriptors()?;
    let http = format!(
        "limit_id_key $token authorization; limit_id_zone all zone=slots:1m concurrent={SLOTS};"
    );
    let limit = "limit_id zone=slots queue=1m fair=$token weight=$http_weight;";
    let location = format!(
        "location /q {{ {limit} proxy_pass http://{}; }}",
        backend.address()
    );
    Server::start(&Config {
        workers: 2,
        connections: 2000,
        ..Config::new(&[Limiter {
            http: &http,
            location: &location,
        }])
    })
}

/// Sends each of the requests over a connection of its own, again and again. Gives each one's waits
/// while measuring.
fn keep_sending(address: SocketAddr, requests: &[Request]) -> Vec<Vec<Duration>> {
    let start = Instant::now() + WARM_UP;
    in_parallel(requests.len(), |index| {
        let (mut connection, mut waits) = (Connection::open(address), Vec::new());
        while let sent = Instant::now()
            && sent < start + MEASURED
        {
            assert_eq!(connection.send(&requests[index]).status, 200);
            waits.extend(
                (start..start + MEASURED)
                    .contains(&Instant::now())
                    .then(|| sent.elapsed().saturating_sub(WORK)),
            );
        }
        waits
    })
}

fn flood_and_light_callers(address: SocketAddr) -> Served {
    let callers = (0..FLOOD + LIGHT_CALLERS).map(|index| index.min(LIGHT_CALLERS).to_string());
    let waits = keep_sending(
        address,
        &callers
            .map(|caller| Request::get("/q").bearer(&caller))
            .collect::<Vec<_>>(),
    );
    let mut light = waits[..LIGHT_CALLERS].concat();
    light.sort();
    Served {
        light_wait: light
            .get(light.len() * 99 / 100)
            .map_or(f64::NAN, |wait| wait.as_millis() as f64),
        per_second: waits.concat().len() as f64 / MEASURED.as_secs_f64(),
    }
}

/// Ours, and HAProxy's. Both rows share one run.
pub fn beside_haproxy() -> Result<[Served; 2]> {
    static RUN: OnceLock<[Served; 2]> = OnceLock::new();
    if let Some(&served) = RUN.get() {
        return Ok(served);
    }
    let backend = backend();
    let (_haproxy, port) = haproxy(&format!(
        "server backend {} maxconn {SLOTS}",
        backend.address()
    ))?;
    let nginx = nginx(&backend)?;
    Ok(*RUN.get_or_init(|| [nginx.address(0), port.address()].map(flood_and_light_callers)))
}

pub fn weighted() -> Result<Figures> {
    let backend = backend();
    let requests = ["3", "1"]
        .map(|weight| vec![Request::get("/q").bearer(weight).header("Weight", weight); FLOOD / 2]);
    let waits = keep_sending(nginx(&backend)?.address(0), &requests.concat());
    let [heavy, light] =
        [&waits[..FLOOD / 2], &waits[FLOOD / 2..]].map(|waits| waits.concat().len() as f64);
    let details = format!("  {heavy} and {light} requests\n");
    Ok(Figures {
        details,
        ..Figures::alone((1000.0 * (heavy / light / 3.0 - 1.0).abs()).round() / 10.0)
    })
}
