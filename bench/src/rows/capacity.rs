//! How many live keys a zone holds, seen from outside: a key that passes twice was forgotten.

use super::Row;
use crate::Result;
use crate::client::bearer_request;
use crate::report::{Figures, Target};
use crate::server::{Config, Limiter, Server};

const TARGET: Target = Target::AtLeast {
    must: 400_000.0,
    goal: 600_000.0,
};

pub const ROWS: &[Row] = &[
    Row {
        name: "live-keys-40",
        description: "40-byte tokens held in 10 MiB, with at most 0.5% forgotten",
        unit: "keys",
        target: TARGET,
        measure: |_| compare(40),
    },
    Row {
        name: "live-keys-800",
        description: "800-byte tokens held in 10 MiB, with at most 0.5% forgotten",
        unit: "keys",
        target: TARGET,
        measure: |_| compare(800),
    },
];

const STOCK: Limiter = Limiter {
    http: "limit_req_zone $http_authorization zone=keys:10m rate=1r/m;",
    location: "limit_req zone=keys;
               limit_req_log_level info;",
};

const OURS: Limiter = Limiter {
    http: "limit_id_key $token authorization;
           limit_id_zone $token zone=keys:10m rate=1r/d;",
    location: "limit_id zone=keys;",
};

const MOST_FORGOTTEN: f64 = 0.005;
/// The search stops when its bounds are this close.
const RESOLUTION: f64 = 0.01;
/// Asking after a forgotten key stores it again, which may displace another, so only a sample is
/// asked after.
const SAMPLE_STEP: usize = 8;

fn compare(token_length: usize) -> Result<Figures> {
    Ok(Figures::compared(
        capacity(OURS, token_length)?,
        capacity(STOCK, token_length)?,
    ))
}

/// Doubles the keys until too many are forgotten, then bisects.
pub fn capacity(limiter: Limiter, token_length: usize) -> Result<f64> {
    let (mut fits, mut too_many) = (0, 5_000);
    while holds(limiter, too_many, token_length)? {
        (fits, too_many) = (too_many, too_many * 2);
    }
    while (too_many - fits) as f64 > (fits as f64 * RESOLUTION).max(1.0) {
        let keys = usize::midpoint(fits, too_many);
        if holds(limiter, keys, token_length)? {
            fits = keys;
        } else {
            too_many = keys;
        }
    }
    Ok(fits as f64)
}

fn holds(limiter: Limiter, keys: usize, token_length: usize) -> Result<bool> {
    let request = move |key| bearer_request(key, token_length);
    let server = Server::start(&Config::new(&[limiter]))?;
    let mut connection = server.connect(0)?;
    connection.pass_all((0..keys).map(request))?;

    // Newest first: in stock's LRU list, each old key stored again would push out the next.
    let sample = (0..keys).rev().step_by(SAMPLE_STEP);
    let allowed = sample.len() as f64 * MOST_FORGOTTEN;
    Ok(connection.count_passed(sample.map(request))? as f64 <= allowed)
}
