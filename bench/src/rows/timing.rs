//! What instruction counts hide: cache misses, a contended lock and throughput.

use std::time::Instant;

use limit_id_limiter::claim::Claim;
use limit_id_limiter::clock::Clock;
use limit_id_limiter::decide::decide;
use limit_id_limiter::lock::{Process, Word};
use limit_id_limiter::rule::{Bucket, Kind, Rate, Rule};
use limit_id_limiter::table::{OnFull, Table};
use limit_id_tests::in_parallel;

use super::Row;
use super::instructions::THREE_LIMITS;
use crate::Result;
use crate::client::bearer_request;
use crate::process::cpu_nanoseconds;
use crate::report::{Figures, Target};
use crate::server::{Config, Limiter, Server};
use crate::wrk::{self, median};

const A_FIFTH_OF_STOCK: Target = Target::RatioAtMost {
    must: 0.2,
    goal: 0.2,
};

pub const ROWS: &[Row] = &[
    Row {
        name: "keys-10k",
        description: "processor time added to a request, among 10,000 live keys",
        unit: "nanoseconds",
        target: A_FIFTH_OF_STOCK,
        measure: |_| time_among(10_000),
    },
    Row {
        name: "keys-1m",
        description: "the same among 1 million",
        unit: "nanoseconds",
        target: A_FIFTH_OF_STOCK,
        measure: |_| time_among(1_000_000),
    },
    Row {
        name: "keys-10m",
        description: "the same among 10 million; stock needs 1.5 GiB",
        unit: "nanoseconds",
        target: Target::None,
        measure: |_| time_among(10_000_000),
    },
    Row {
        name: "hot-key-1",
        description: "a decision on one global key, by one worker that does nothing else",
        unit: "nanoseconds",
        target: Target::None,
        measure: |_| Ok(time_on_one_key(1)),
    },
    Row {
        name: "hot-key-2",
        description: "the same for each of two workers at once",
        unit: "nanoseconds",
        target: Target::None,
        measure: |_| Ok(time_on_one_key(2)),
    },
    Row {
        name: "throughput",
        description: "wrk's requests a second through three limits, as a share of those through none",
        unit: "percent",
        target: Target::None,
        measure: |_| throughput(),
    },
];

fn time_among(keys: usize) -> Result<Figures> {
    const ROUNDS: usize = 31;
    const REQUESTS: usize = 20_000;
    // A prime, so that a round's keys are all over the zone.
    const STRIDE: usize = 2_654_435_761;

    let (stock_size, our_size) = (keys * 150 / 1024, keys * 24 / 1024);
    let stock = format!("limit_req_zone $http_authorization zone=stock:{stock_size}k rate=1r/m;");
    let ours = format!(
        "limit_id_key $token authorization; limit_id_zone $token zone=ours:{our_size}k rate=1r/d;"
    );
    let server = Server::start(&Config::new(&[
        Limiter::NONE,
        Limiter {
            http: &stock,
            location: "limit_req zone=stock burst=1000000 nodelay;",
        },
        Limiter {
            http: &ours,
            location: "limit_id zone=ours burst=1000000 nodelay;",
        },
    ]))?;
    let mut connections = [server.connect(0)?, server.connect(1)?, server.connect(2)?];
    for connection in &mut connections[1..] {
        // Stock drops idle keys oldest first, and stops at one that is in debt. This one is, for
        // hours.
        connection.pass_all(std::iter::repeat_n(bearer_request(keys, 40), 1000))?;
        connection.pass_all((0..keys).map(|key| bearer_request(key, 40)))?;
    }

    let (mut stock, mut ours) = (Vec::new(), Vec::new());
    for round in 0..ROUNDS {
        let mut time = |limiter: usize| -> Result<f64> {
            let indexes = round * REQUESTS..(round + 1) * REQUESTS;
            let before = cpu_nanoseconds(server.pid())?;
            connections[limiter]
                .pass_all(indexes.map(move |index| bearer_request(index * STRIDE % keys, 40)))?;
            Ok((cpu_nanoseconds(server.pid())? - before) / REQUESTS as f64)
        };
        let (stock_time, baseline, our_time) = (time(1)?, time(0)?, time(2)?);
        stock.push(stock_time - baseline);
        ours.push(our_time - baseline);
    }
    Ok(Figures::compared(
        median(ours).round(),
        median(stock).round(),
    ))
}

/// Threads stand for the workers: shared memory makes no difference between them and processes.
fn time_on_one_key(workers: usize) -> Figures {
    const DECISIONS: u64 = 10_000_000;
    const ID: u64 = 1;
    let memory: Vec<Word> = std::iter::repeat_with(Word::default).take(8192).collect();
    let times = in_parallel(workers, |worker| {
        let table = Table::new(&memory, Kind::Rate, OnFull::Evict).expect("64 KiB hold a table");
        let bucket = Bucket::new(
            Rate {
                requests: 1,
                period: 1000,
            },
            1_000_000_000,
            None,
        )
        .expect("the burst fits");
        let rule = Rule::Rate(bucket);
        let (clock, process) = (
            Clock { steady: 1, wall: 1 },
            Process::among_the_living(worker as u32 + 1),
        );
        let start = Instant::now();
        for _ in 0..DECISIONS {
            let mut claims = [Claim::new((), &table, &rule, ID, 1)];
            assert!(!decide(&mut claims, clock, process).refused);
        }
        start.elapsed().as_nanos() as f64 / DECISIONS as f64
    });
    Figures::alone(median(times).round())
}

fn throughput() -> Result<Figures> {
    const ROUNDS: usize = 9;
    let server = Server::start(&Config::new(&[
        Limiter::NONE,
        THREE_LIMITS.stock,
        THREE_LIMITS.ours,
    ]))?;
    let header = format!("Authorization: Bearer {}", "k".repeat(40));
    let (mut stock, mut ours) = (Vec::new(), Vec::new());
    for _ in 0..ROUNDS {
        let rate = |limiter| wrk::requests_a_second(server.address(limiter), &header);
        let (stock_rate, baseline, our_rate) = (rate(1)?, rate(0)?, rate(2)?);
        stock.push(100.0 * stock_rate / baseline);
        ours.push(100.0 * our_rate / baseline);
    }
    Ok(Figures::compared(
        median(ours).round(),
        median(stock).round(),
    ))
}
