//! System calls and heap allocations that the module adds to a passing request.

use super::Row;
use crate::callgrind::{Callgrind, Load};
use crate::client::{Outcome, bearer_request};
use crate::profile::Profile;
use crate::report::{Figures, Target};
use crate::server::{Config, Limiter};
use crate::{Options, Result};

pub const ROWS: &[Row] = &[
    Row {
        name: "system-calls",
        description: "system calls added to a request that passes every kind of limit",
        unit: "per request",
        target: Target::ZERO,
        measure: |options| Ok(in_hundredths(added_by_every_kind(options)?.system_calls)),
    },
    Row {
        name: "allocations",
        description: "heap allocations outside nginx's pool added to the same request",
        unit: "per request",
        target: Target::ZERO,
        measure: |options| {
            Ok(in_hundredths(
                added_by_every_kind(options)?.allocations_outside_pool,
            ))
        },
    },
];

const EVERY_KIND: Limiter = Limiter {
    http: "limit_id_key $caller  authorization header=X-API-Key cookie=session arg=key ip;
           limit_id_key $address ip;
           limit_id_zone $caller  zone=burst:1m   rate=1000000r/s;
           limit_id_zone $caller  zone=daily:1m   quota=1000000/day tz=Europe/Berlin;
           limit_id_zone $caller  zone=slots:1m   concurrent=10;
           limit_id_zone $address zone=hourly:1m  quota=1000000/1h;
           limit_id_zone $host    zone=host:1m    rate=1000000r/s;
           limit_id_zone all      zone=global:64k rate=1000000r/s;",
    location: "limit_id zone=burst burst=1000000 nodelay;
               limit_id zone=daily;
               limit_id zone=slots;
               limit_id zone=hourly;
               limit_id zone=host burst=1000000 nodelay;
               limit_id zone=global burst=1000000 nodelay;
               limit_id_headers always legacy;",
};

fn added_by_every_kind(options: &Options) -> Result<Profile> {
    let load = Load {
        keys: 100,
        request: |key| bearer_request(key, 800),
        outcome: Outcome::Passed,
    };
    let baseline = Callgrind::start(&Config::without_module(), options)?.measure(
        0,
        load,
        "every-kind.baseline",
    )?;
    let ours = Callgrind::start(&Config::new(&[EVERY_KIND]), options)?.measure(
        0,
        load,
        "every-kind.ours",
    )?;
    Ok(ours.added_over(&baseline))
}

/// Drops what timers and callgrind's own interruptions add to a whole run.
fn in_hundredths(per_request: f64) -> Figures {
    Figures::alone(f64::from((per_request * 100.0 + 1e-6) as i32) / 100.0)
}
