//! Whether a flood of fresh keys makes a zone forget callers who have spent their budget.

use super::Row;
use crate::Result;
use crate::client::bearer_request;
use crate::report::{Figures, Target};
use crate::server::{Config, Limiter, Server};

pub const ROWS: &[Row] = &[Row {
    name: "pardons",
    description: "of 1,000 keys that spent 10, those pardoned by a flood of 10 times capacity",
    unit: "keys",
    target: Target::ZERO,
    measure: |_| Ok(Figures::compared(pardoned(OURS)?, pardoned(STOCK)?)),
}];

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
