//! What overrides cost a request, and how long a listing holds others up.

use std::time::{Duration, Instant};

use limit_id_tests::redis::Redis;
use limit_id_tests::wait_until;

use super::Row;
use super::instructions::ONE_CALLER;
use crate::callgrind::{Callgrind, Load};
use crate::client::Connection;
use crate::report::{Figures, Target};
use crate::server::{Config, Limiter, Server};
use crate::{Options, Result};

const OVERRIDES: usize = 100_000;
const KEYS: usize = 1_000_000;
const A_QUARTER_MORE: Target = Target::RatioAtMost {
    must: 1.25,
    goal: 1.25,
};
const TEN_MILLISECONDS: Target = Target::AtMost {
    must: 10.0,
    goal: 10.0,
};

pub const ROWS: &[Row] = &[
    Row {
        name: "overrides",
        description: "a whole request of a key that has none of 100,000 overrides; in stock's column, with none in the zone",
        unit: "instructions",
        target: A_QUARTER_MORE,
        measure: |options| with_overrides(|key| request_of(OVERRIDES + key), options),
    },
    Row {
        name: "overridden",
        description: "the same for a key that has one",
        unit: "instructions",
        target: A_QUARTER_MORE,
        measure: |options| with_overrides(request_of, options),
    },
    Row {
        name: "listing",
        description: "the slowest request while 1 million keys are listed",
        unit: "ms",
        target: TEN_MILLISECONDS,
        measure: |_| listing(None),
    },
    Row {
        name: "listing-stored",
        description: "the same from a store, which each request asks too",
        unit: "ms",
        target: TEN_MILLISECONDS,
        measure: |_| {
            listing(Some(&Redis::with(
                "slowlog-log-slower-than 100\nslowlog-max-len 100000",
            )))
        },
    },
];

const APPLIED: &str = "limit_id zone=ours;";

fn request_of(key: usize) -> String {
    format!("GET / HTTP/1.1\r\nHost: bench\r\nUser: customer{key}\r\n\r\n")
}

fn with_overrides(request: fn(usize) -> String, options: &Options) -> Result<Figures> {
    let http = "limit_id_key $user $http_user; limit_id_zone $user zone=ours:32m quota=1000/day;";
    let mut nginx = Callgrind::start(
        &Config::with_api(&[
            Limiter::NONE,
            Limiter {
                http,
                location: APPLIED,
            },
        ]),
        options,
    )?;
    let load = Load {
        keys: 4000,
        request,
        ..ONE_CALLER
    };
    let (unlimited, without) = (
        nginx.measure(0, load, "overrides.baseline")?,
        nginx.measure(1, load, "overrides.none")?,
    );
    let put = |key| {
        let (user, body) = (format!("customer{key}"), r#"{"limit":"5000/day"}"#);
        format!(
            "PUT /zones/ours/keys/user:{user}/override HTTP/1.1\r\nHost: bench\r\nContent-Length: {}\r\n\r\n{body}",
            body.len()
        )
    };
    Connection::open(nginx.server().api_address())?.pass_all((0..OVERRIDES).map(put))?;
    let with = nginx.measure(1, load, "overrides.many")?;
    let [unlimited, without, with] =
        [unlimited, without, with].map(|profile| profile.instructions());
    let (limit, more) = (without - unlimited, with - without);
    let details = format!("  {more} more, on the {limit} that the limit itself takes\n");
    Ok(Figures {
        details,
        ..Figures::compared(with, without)
    })
}

fn listing(redis: Option<&Redis>) -> Result<Figures> {
    let secret = tempfile::NamedTempFile::new()?;
    std::fs::write(&secret, "the secret of the benchmark")?;
    let store = redis.map(|it| {
        format!(
            "limit_id_secret {:?}; limit_id_store fleet {} timeout=5s;",
            secret.path(),
            it.url()
        )
    });
    let (zone, store) = (
        store.as_ref().map_or("", |_| "store=fleet"),
        store.clone().unwrap_or_default(),
    );
    let http = format!(
        "{store} limit_id_key $user $http_user; limit_id_zone $user zone=ours:32m quota=1000000000/1d report_size=160m {zone};"
    );
    let server = Server::start(&Config::with_api(&[Limiter {
        http: &http,
        location: APPLIED,
    }]))?;
    let fill = |part: usize| {
        let keys = (part..KEYS).step_by(8).map(request_of);
        server
            .connect(0)
            .and_then(|mut it| it.pass_all(keys))
            .map_err(|error| error.to_string())
    };
    limit_id_tests::in_parallel(8, fill)
        .into_iter()
        .collect::<std::result::Result<(), _>>()?;
    if let Some(redis) = redis {
        let report = redis.cli(&["--scan", "--pattern", "*:report"]);
        wait_until("the report to fill", || {
            redis.cli(&["HLEN", &report]) == KEYS.to_string()
        });
        redis.cli(&["SLOWLOG", "RESET"]);
    }
    let (mut connection, start, mut slowest) = (server.connect(0)?, Instant::now(), Duration::ZERO);
    let page = std::thread::scope(|scope| -> Result<_> {
        let listing = scope.spawn(|| server.ask_api("/zones/ours/keys?limit=10000"));
        while !listing.is_finished() {
            let sent = Instant::now();
            connection
                .send(&request_of(0))
                .and_then(|()| connection.receive())?;
            slowest = slowest.max(sent.elapsed());
            std::thread::sleep(Duration::from_millis(1));
        }
        Ok(listing.join().map_err(|_| "the listing panicked")?)
    })?;
    let mut details = format!(
        "  a page of 10,000 took {:.1} s\n",
        start.elapsed().as_secs_f64()
    );
    let page = page.json();
    let (incomplete, rows) = (
        &page["incomplete"],
        page["keys"].as_array().map_or(0, Vec::len),
    );
    if *incomplete != false || rows != 10_000 {
        return Err(format!("the list has {rows} rows, and incomplete is {incomplete}").into());
    }
    if let Some(redis) = redis {
        let log: serde_json::Value =
            serde_json::from_str(&redis.cli(&["--json", "SLOWLOG", "GET", "-1"]))?;
        let longest = log
            .as_array()
            .into_iter()
            .flatten()
            .filter(|call| call[3][0] == "EVALSHA")
            .filter_map(|call| call[2].as_f64())
            .fold(0.0, f64::max);
        details += &format!(
            "  the store's longest call took {:.1} ms\n",
            longest / 1000.0
        );
    }
    Ok(Figures {
        details,
        ..Figures::alone((slowest.as_secs_f64() * 1e4).round() / 10.0)
    })
}
