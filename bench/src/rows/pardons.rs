//! Whom a full zone forgets: callers who have spent their budget, or new ones before they have.

use super::Row;
use crate::Result;
use crate::client::bearer_request;
use crate::report::{Figures, Target};
use crate::server::{Config, Limiter, Server};

pub const ROWS: &[Row] = &[
    Row {
        name: "pardons",
        description: "of 1,000 keys that spent 10, those pardoned by a flood of 10 times capacity",
        unit: "keys",
        target: Target::ZERO,
        measure: |_| Ok(Figures::compared(pardoned(OURS)?, pardoned(STOCK)?)),
    },
    Row {
        name: "newcomers",
        description: "passed of 500 new keys with a budget of 10, taking turns in a 1m zone full of spent keys",
        unit: "requests",
        target: Target::AtMost {
            must: 5500.0,
            goal: 5000.0,
        },
        measure: |_| Ok(Figures::alone(passed_of_newcomers()?)),
    },
];

const STOCK: Limiter = Limiter {
    http: "limit_req_zone $http_authorization zone=keys:256k rate=1r/m;",
    location: "limit_req zone=keys burst=9 nodelay;",
};

const OURS: Limiter = Limiter {
    http: "limit_id_key $token authorization;
           limit_id_zone $token zone=keys:256k rate=1r/d;",
    location: "limit_id zone=keys burst=9 nodelay;",
};

const EXHAUSTED_KEYS: usize = 1_000;
const BUDGET: usize = 10;
/// Ten times what the zone would hold at 8 bytes a key, which no limiter reaches.
const FLOOD_KEYS: usize = 10 * (256 << 10) / 8;

fn pardoned(limiter: Limiter) -> Result<f64> {
    let request = |key| bearer_request(key, 40);
    let exhausted = || (0..EXHAUSTED_KEYS).map(request);
    let server = Server::start(&Config::new(&[limiter]))?;
    let mut connection = server.connect(0)?;

    for _ in 0..BUDGET {
        connection.pass_all(exhausted())?;
    }
    if connection.count_passed(exhausted())? > 0 {
        return Err("a key passed its budget before the flood".into());
    }
    connection.pass_all((EXHAUSTED_KEYS..EXHAUSTED_KEYS + FLOOD_KEYS).map(request))?;
    Ok(connection.count_passed(exhausted())? as f64)
}

fn passed_of_newcomers() -> Result<f64> {
    let http = "limit_id_key $token authorization; limit_id_zone $token zone=keys:1m quota=10/1h;";
    let spending = Limiter {
        http,
        location: "limit_id zone=keys cost=10;",
    };
    let server = Server::start(&Config::new(&[
        spending,
        Limiter {
            http: "",
            location: "limit_id zone=keys;",
        },
    ]))?;
    server
        .connect(0)?
        .pass_all((500..200_000).map(|key| bearer_request(key, 40)))?;
    Ok(server
        .connect(1)?
        .count_passed((0..50_000).map(|turn| bearer_request(turn % 500, 40)))? as f64)
}
