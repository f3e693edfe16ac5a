//! Zones in Redis: with `lease` beside a local zone, without it beside Lua, and after a failure.

use std::fs;
use std::net::SocketAddr;
use std::process::Command;
use std::time::{Duration, Instant};

use limit_id_tests::redis::Redis;
use limit_id_tests::wait_until;
use tempfile::NamedTempFile;

use super::Row;
use crate::client::{Outcome, bearer_request};
use crate::report::{Figures, Target};
use crate::server::{Config, Limiter, Server};
use crate::{Result, wrk};

pub const ROWS: &[Row] = &[
    Row {
        name: "store-lease",
        description: "throughput of one hot key with lease, over that of a local zone",
        unit: "ratio",
        target: Target::AtLeast {
            must: 0.8,
            goal: 0.9,
        },
        measure: |_| lease_against_local(),
    },
    Row {
        name: "store-trips",
        description: "requests for each round trip, of one hot key with lease",
        unit: "requests",
        target: Target::AtLeast {
            must: 50.0,
            goal: 500.0,
        },
        measure: |_| requests_per_round_trip(),
    },
    Row {
        name: "store-direct",
        description: "throughput without lease, over that of Debian's nginx with one Redis call from Lua",
        unit: "ratio",
        target: Target::AtLeast {
            must: 1.0,
            goal: 1.2,
        },
        measure: |_| direct_against_lua(),
    },
    Row {
        name: "store-shard",
        description: "decisions for each second of one Redis server's CPU time, without lease",
        unit: "per second",
        target: Target::None,
        measure: |_| decisions_of_one_shard(),
    },
    Row {
        name: "store-recovery",
        description: "from a frozen or killed store's return to the first request that it decides",
        unit: "ms",
        target: Target::AtMost {
            must: 5000.0,
            goal: 1500.0,
        },
        measure: |_| recovery(),
    },
];

const LOCAL: Limiter = Limiter {
    http: "limit_id_zone all zone=local:64k rate=1000000r/s;",
    location: "limit_id zone=local burst=1000000 nodelay;",
};
const LEASED: Limiter = Limiter {
    http: "limit_id_zone all zone=leased:64k rate=1000000r/s store=fleet lease;",
    location: "limit_id zone=leased burst=1000000 nodelay;",
};
const DIRECT: Limiter = Limiter {
    http: "limit_id_zone all zone=direct:64k rate=1000000r/s store=fleet;",
    location: "limit_id zone=direct burst=1000000 nodelay;",
};

const ROUNDS: usize = 5;
/// Long enough that a loaded machine fails no call.
const PATIENT: &str = "30s";

/// With `on_error=deny`, a request that passes was decided by the store.
fn node(redis: &Redis, timeout: &str, limiters: &[Limiter]) -> Result<Server> {
    let secret = NamedTempFile::new()?;
    fs::write(&secret, "the secret of one fleet")?;
    let (secret_path, url) = (secret.path(), redis.url());
    let http = format!(
        "limit_id_secret {secret_path:?}; limit_id_store fleet {url} timeout={timeout} on_error=deny;"
    );
    Server::start(&Config::new(
        &[
            limiters,
            &[Limiter {
                http: &http,
                location: "",
            }],
        ]
        .concat(),
    ))
}

fn lua_node(redis: &Redis) -> Result<Server> {
    let temp_paths = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"]
        .map(|kind| format!("{kind}_temp_path temp;"));
    let script = include_str!("store/baseline.lua");
    let http = format!(
        "{} init_by_lua_block {{ limit = (function()\n{script}\nend)() }}",
        temp_paths.concat()
    );
    let location = format!(
        "access_by_lua_block {{ limit({}, 'all', 1, 1000000) }}",
        redis.port()
    );
    let modules = ["ndk_http", "ngx_http_lua"]
        .map(|name| format!("load_module /usr/lib/nginx/modules/{name}_module.so;"));
    let mut nginx = Command::new("/usr/sbin/nginx");
    nginx.arg("-g").arg(modules.concat());
    Server::launch(
        nginx,
        &Config {
            load_module: false,
            ..Config::new(&[Limiter {
                http: &http,
                location: &location,
            }])
        },
    )
}

fn per_second(address: SocketAddr) -> Result<f64> {
    wrk::requests_a_second(address, "Accept: */*")
}

/// The median of short rounds in turn, so that both meet the same machine.
fn compare(ours: SocketAddr, other: SocketAddr, other_name: &str) -> Result<Figures> {
    let mut rounds = (0..ROUNDS)
        .map(|_| Ok((per_second(ours)?, per_second(other)?)))
        .collect::<Result<Vec<_>>>()?;
    rounds.sort_by(|a, b| (a.0 / a.1).total_cmp(&(b.0 / b.1)));
    let (ours, other) = rounds[ROUNDS / 2];
    let details = format!("  {ours:.0} requests a second; {other_name}: {other:.0}\n");
    Ok(Figures {
        details,
        ..Figures::alone((100.0 * ours / other).floor() / 100.0)
    })
}

fn lease_against_local() -> Result<Figures> {
    let redis = Redis::start();
    let server = node(&redis, PATIENT, &[LEASED, LOCAL])?;
    compare(server.address(0), server.address(1), "a local zone")
}

fn requests_per_round_trip() -> Result<Figures> {
    let redis = Redis::start();
    let server = node(&redis, PATIENT, &[LEASED])?;
    let requests = per_second(server.address(0))? * wrk::SECONDS;
    Ok(Figures::alone(
        (requests / redis.script_calls() as f64).floor(),
    ))
}

fn direct_against_lua() -> Result<Figures> {
    let redis = Redis::start();
    let (ours, lua) = (node(&redis, PATIENT, &[DIRECT])?, lua_node(&redis)?);
    compare(ours.address(0), lua.address(0), "Lua")
}

fn decisions_of_one_shard() -> Result<Figures> {
    let redis = Redis::start();
    let server = node(&redis, PATIENT, &[DIRECT])?;
    let rate = per_second(server.address(0))?;
    let usage = redis.cli(&["INFO", "cpu"]);
    let seconds = |name: &str| {
        usage
            .lines()
            .find_map(|line| line.strip_prefix(name)?.trim().parse::<f64>().ok())
    };
    let (system, user) = seconds("used_cpu_sys:")
        .zip(seconds("used_cpu_user:"))
        .ok_or("Redis tells no CPU time")?;
    let details = format!("  {rate:.0} a second while it shares this machine with nginx and wrk\n");
    Ok(Figures {
        details,
        ..Figures::alone((rate * wrk::SECONDS / (system + user)).floor())
    })
}

fn recovery() -> Result<Figures> {
    let mut redis = Redis::start();
    let server = node(&redis, "100ms", &[DIRECT])?;
    let mut client = server.connect(0)?;
    let mut time_until = |wanted: Outcome| {
        let start = Instant::now();
        wait_until(&format!("a request that is {wanted:?}"), || {
            client
                .send(&bearer_request(0, 40))
                .and_then(|()| client.receive())
                .is_ok_and(|outcome| outcome == wanted)
        });
        start.elapsed()
    };
    let mut longest = Duration::ZERO;
    // Outages of several lengths end at different points of a worker's retries.
    for outage in [700, 1300, 2100].map(Duration::from_millis) {
        redis.freeze();
        std::thread::sleep(outage);
        time_until(Outcome::Refused);
        redis.thaw();
        longest = longest.max(time_until(Outcome::Passed));
        redis.kill();
        time_until(Outcome::Refused);
        std::thread::sleep(outage);
        redis.restart();
        longest = longest.max(time_until(Outcome::Passed));
    }
    Ok(Figures::alone(longest.as_millis() as f64))
}
