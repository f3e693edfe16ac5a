//! What state files and metrics cost.

use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::thread::sleep;
use std::time::{Duration, Instant};

use limit_id_limiter::state::StateFile;
use limit_id_tests::PATIENCE;
use tempfile::TempDir;

use super::Row;
use super::instructions::{
    ADDRESS, Case, LONG_TOKEN, REFUSAL, SHORT_TOKEN, THREE_LIMITS, compare_in,
};
use crate::client::bearer_request;
use crate::report::{Figures, Target};
use crate::server::{Config, Limiter, Server};
use crate::{Options, Result};

pub const ROWS: &[Row] = &[
    Row {
        name: "state-address",
        description: "address, with state= and the API",
        unit: "instructions",
        target: Target::RatioAtMost {
            must: 0.8,
            goal: 0.5,
        },
        measure: |options| compare_with_state(&ADDRESS, options),
    },
    Row {
        name: "state-token-40",
        description: "token-40, with state= and the API",
        unit: "instructions",
        target: Target::RatioAtMost {
            must: 0.5,
            goal: 0.25,
        },
        measure: |options| compare_with_state(&SHORT_TOKEN, options),
    },
    Row {
        name: "state-token-800",
        description: "token-800, with state= and the API",
        unit: "instructions",
        target: Target::RatioAtMost {
            must: 0.25,
            goal: 0.1,
        },
        measure: |options| compare_with_state(&LONG_TOKEN, options),
    },
    Row {
        name: "state-three",
        description: "three-limits, with state= and the API",
        unit: "instructions",
        target: Target::RatioAtMost {
            must: 0.5,
            goal: 0.25,
        },
        measure: |options| compare_with_state(&THREE_LIMITS, options),
    },
    Row {
        name: "state-refusal",
        description: "refusal, with state= and the API",
        unit: "instructions",
        target: Target::RatioAtMost {
            must: 0.75,
            goal: 0.4,
        },
        measure: |options| compare_with_state(&REFUSAL, options),
    },
    Row {
        name: "save-pause",
        description: "the slowest request while 1,000,000 live keys are saved three times",
        unit: "ms",
        target: Target::AtMost {
            must: 5.0,
            goal: 5.0,
        },
        measure: save_pause,
    },
    Row {
        name: "load",
        description: "from starting nginx with 1,000,000 saved keys to its first answer",
        unit: "ms",
        target: Target::AtMost {
            must: 1000.0,
            goal: 1000.0,
        },
        measure: load_time,
    },
    Row {
        name: "state-writes",
        description: "written in a minute for 300,000 live keys, at one request a second",
        unit: "kB",
        target: Target::AtMost {
            must: 2000.0,
            goal: 2000.0,
        },
        measure: written_in_a_minute,
    },
    Row {
        name: "state-files",
        description: "from starting nginx with 1,000 new state files to its first answer",
        unit: "ms",
        target: Target::AtMost {
            must: 2000.0,
            goal: 1000.0,
        },
        measure: start_with_many_files,
    },
    Row {
        name: "scrape",
        description: "the median scrape of a 1 GiB zone that holds 1,000,000 keys",
        unit: "ms",
        target: Target::AtMost {
            must: 5.0,
            goal: 1.0,
        },
        measure: scrape_time,
    },
];

const KEYS: usize = 1_000_000;
const SAVES: usize = 3;
const SCRAPES: usize = 201;

fn compare_with_state(case: &Case, options: &Options) -> Result<Figures> {
    let with_state = |(index, line): (usize, &str)| {
        if line.contains("limit_id_zone") {
            format!("{line} state={index}.state;")
        } else {
            format!("{line};")
        }
    };
    let http: String = case
        .ours
        .http
        .split_terminator(';')
        .enumerate()
        .map(with_state)
        .collect();
    let config = Config::with_api(&[
        Limiter::NONE,
        case.stock,
        Limiter {
            http: &http,
            ..case.ours
        },
    ]);
    compare_in(&config, &format!("state-{}", case.name), case.load, options)
}

fn start(size: &str, state: Option<&Path>) -> Result<Server> {
    let state = state
        .map(|path| format!("state={}", path.display()))
        .unwrap_or_default();
    let http = format!(
        "limit_id_key $token authorization;
         limit_id_zone $token zone=z:{size} quota=1000000000/1d {state};"
    );
    Server::start(&Config::with_api(&[Limiter {
        http: &http,
        location: "limit_id zone=z;",
    }]))
}

fn start_filled(size: &str, state: Option<&Path>) -> Result<Server> {
    let server = start(size, state)?;
    server
        .connect(0)?
        .pass_all((0..KEYS).map(|key| bearer_request(key, 40)))?;
    expect_all_keys(&server)?;
    Ok(server)
}

fn expect_all_keys(server: &Server) -> Result<()> {
    let live = &server.ask_api("/zones/z").json()["keys"]["live"];
    if live == KEYS {
        Ok(())
    } else {
        Err(format!("the zone holds {live} keys, not {KEYS}").into())
    }
}

fn milliseconds(duration: Duration) -> f64 {
    (duration.as_secs_f64() * 1e5).round() / 100.0
}

/// Sends one request after another, each of which changes a counter, and gives the slowest.
fn slowest_request(
    server: &Server,
    mut is_done: impl FnMut(Duration) -> Result<bool>,
) -> Result<Duration> {
    let (mut connection, start, mut slowest) = (server.connect(0)?, Instant::now(), Duration::ZERO);
    for key in (0..KEYS).cycle() {
        let (request, sent) = (bearer_request(key, 40), Instant::now());
        connection.send(&request)?;
        connection.receive()?;
        slowest = slowest.max(sent.elapsed());
        if is_done(start.elapsed())? {
            break;
        }
    }
    Ok(slowest)
}

fn save_pause(_: &Options) -> Result<Figures> {
    let directory = TempDir::with_prefix("limit-id-bench-")?;
    let path = directory.path().join("z.state");
    let server = start_filled("32m", Some(&path))?;
    // The first new file may have been begun before the first request, so it does not count.
    let file = StateFile::new(path.clone());
    let (mut editions, mut length) = (vec![file.edition()], Duration::ZERO);
    let saving = slowest_request(&server, |elapsed| {
        // A file that replaces its changes is two steps.
        editions.extend((elapsed > length + Duration::from_secs(1)).then(|| file.edition()));
        editions.dedup();
        length = Duration::from_secs(elapsed.as_secs());
        if elapsed > PATIENCE {
            Err("the file was not saved".into())
        } else {
            Ok(editions.len() > SAVES + 1)
        }
    })?;
    let size = path.metadata()?.size();
    drop(server);
    let noise = milliseconds(slowest_request(&start_filled("32m", None)?, |elapsed| {
        Ok(elapsed > length)
    })?);
    let details = format!(
        "    {size} bytes a save; without state=, the slowest in as long took {noise} ms\n"
    );
    Ok(Figures {
        details,
        ..Figures::alone(milliseconds(saving))
    })
}

fn load_time(_: &Options) -> Result<Figures> {
    let directory = TempDir::with_prefix("limit-id-bench-")?;
    let path = directory.path().join("z.state");
    drop(start_filled("32m", Some(&path))?);
    let started = Instant::now();
    let server = start("32m", Some(&path))?;
    expect_all_keys(&server)?;
    Ok(Figures::alone(milliseconds(started.elapsed())))
}

fn written_in_a_minute(_: &Options) -> Result<Figures> {
    let directory = TempDir::with_prefix("limit-id-bench-")?;
    let server = start("10m", Some(&directory.path().join("z.state")))?;
    let mut connection = server.connect(0)?;
    connection.pass_all((0..300_000).map(|key| bearer_request(key, 40)))?;
    sleep(Duration::from_secs(8));
    let before = written_by_children(server.master_pid())?;
    for key in 0..60 {
        connection.pass_all(std::iter::once(bearer_request(key, 40)))?;
        sleep(Duration::from_secs(1));
    }
    Ok(Figures::alone(
        ((written_by_children(server.master_pid())? - before) / 1000) as f64,
    ))
}

/// All the bytes that they have written, the responses too.
fn written_by_children(master: u32) -> Result<u64> {
    let written = |child: &str| {
        let counts = std::fs::read_to_string(format!("/proc/{child}/io"))?;
        let count = counts.lines().find_map(|line| line.strip_prefix("wchar: "));
        Result::Ok(count.ok_or("the kernel counts no writes")?.parse::<u64>()?)
    };
    std::fs::read_to_string(format!("/proc/{master}/task/{master}/children"))?
        .split_whitespace()
        .map(written)
        .sum()
}

fn start_with_many_files(_: &Options) -> Result<Figures> {
    let zone =
        |index| format!("limit_id_zone all zone=z{index}:32k quota=9/day state={index}.state;");
    let (http, started) = ((0..1000).map(zone).collect::<String>(), Instant::now());
    let server = Server::start(&Config::with_api(&[Limiter {
        http: &http,
        location: "limit_id zone=z0;",
    }]))?;
    server
        .connect(0)?
        .pass_all(std::iter::once(bearer_request(0, 40)))?;
    let time = milliseconds(started.elapsed());
    let descriptors = std::fs::read_dir(format!("/proc/{}/fd", server.master_pid()))?.count();
    Ok(Figures {
        details: format!("    the master holds {descriptors} descriptors\n"),
        ..Figures::alone(time)
    })
}

fn scrape_time(_: &Options) -> Result<Figures> {
    let median = |server: Server| {
        let time = |_| {
            let started = Instant::now();
            (server.ask_api("/metrics").status == 200)
                .then(|| started.elapsed())
                .ok_or("a scrape failed")
        };
        let mut times = (0..SCRAPES)
            .map(time)
            .collect::<std::result::Result<Vec<_>, _>>()?;
        times.sort();
        Result::Ok(milliseconds(times[SCRAPES / 2]))
    };
    let details = format!(
        "    an empty zone of 64 KiB takes {} ms\n",
        median(start("64k", None)?)?
    );
    Ok(Figures {
        details,
        ..Figures::alone(median(start_filled("1024m", None)?)?)
    })
}
