//! User-space instructions that a limiter adds to a request.

use super::Row;
use crate::callgrind::{Callgrind, Load};
use crate::client::{Outcome, bearer_request};
use crate::profile::Profile;
use crate::report::{Figures, Target};
use crate::server::{Config, Limiter};
use crate::{Options, Result};

pub const ROWS: &[Row] = &[
    Row {
        name: "address",
        description: "one limit on the client address",
        unit: "instructions",
        target: Target::RatioAtMost {
            must: 0.8,
            goal: 0.4,
        },
        measure: |options| compare_with_loading(&ADDRESS, options),
    },
    Row {
        name: "token-40",
        description: "one limit on a 40-byte bearer token, among 100,000 live keys",
        unit: "instructions",
        target: Target::RatioAtMost {
            must: 0.4,
            goal: 0.2,
        },
        measure: |options| compare_with_loading(&SHORT_TOKEN, options),
    },
    Row {
        name: "token-800",
        description: "one limit on an 800-byte bearer token",
        unit: "instructions",
        target: Target::RatioAtMost {
            must: 0.1,
            goal: 0.05,
        },
        measure: |options| compare_with_loading(&LONG_TOKEN, options),
    },
    Row {
        name: "three-limits",
        description: "limits on a 40-byte token, the address and a constant",
        unit: "instructions",
        target: Target::RatioAtMost {
            must: 0.5,
            goal: 0.25,
        },
        measure: |options| compare_with_loading(&THREE_LIMITS, options),
    },
    Row {
        name: "refusal",
        description: "a refusal under flood, with default logging",
        unit: "instructions",
        target: Target::RatioAtMost {
            must: 0.6,
            goal: 0.4,
        },
        measure: |options| compare_with_loading(&REFUSAL, options),
    },
    Row {
        name: "no-limit",
        description: "what loading the module adds to a location that has no limit",
        unit: "instructions",
        target: Target::AtMost {
            must: 110.0,
            goal: 10.0,
        },
        measure: location_without_limit,
    },
];

pub struct Case {
    pub name: &'static str,
    pub stock: Limiter<'static>,
    pub ours: Limiter<'static>,
    pub load: Load,
}

pub const ONE_CALLER: Load = Load {
    keys: 1,
    request: |key| bearer_request(key, 40),
    outcome: Outcome::Passed,
};

pub const ADDRESS: Case = Case {
    name: "address",
    stock: Limiter {
        http: "limit_req_zone $binary_remote_addr zone=stock:10m rate=1000000r/s;",
        location: "limit_req zone=stock burst=1000000 nodelay;",
    },
    ours: Limiter {
        http: "limit_id_key $address ip;
               limit_id_zone $address zone=ours:10m rate=1000000r/s;",
        location: "limit_id zone=ours burst=1000000 nodelay;",
    },
    load: ONE_CALLER,
};

// The slow rates keep every key live. Stock has none slower, and needs 13 MiB for these keys.
pub const SHORT_TOKEN: Case = Case {
    name: "token-40",
    stock: Limiter {
        http: "limit_req_zone $http_authorization zone=stock:16m rate=1r/m;",
        location: "limit_req zone=stock burst=1000000 nodelay;",
    },
    ours: Limiter {
        http: "limit_id_key $token authorization;
               limit_id_zone $token zone=ours:16m rate=1r/h;",
        location: "limit_id zone=ours burst=1000000 nodelay;",
    },
    load: Load {
        keys: 100_000,
        ..ONE_CALLER
    },
};

pub const LONG_TOKEN: Case = Case {
    name: "token-800",
    stock: Limiter {
        http: "limit_req_zone $http_authorization zone=stock:10m rate=1000000r/s;",
        location: "limit_req zone=stock burst=1000000 nodelay;",
    },
    ours: Limiter {
        http: "limit_id_key $token authorization;
               limit_id_zone $token zone=ours:10m rate=1000000r/s;",
        location: "limit_id zone=ours burst=1000000 nodelay;",
    },
    load: Load {
        request: |key| bearer_request(key, 800),
        ..ONE_CALLER
    },
};

pub const THREE_LIMITS: Case = Case {
    name: "three-limits",
    stock: Limiter {
        http: "limit_req_zone $http_authorization zone=stock_token:10m   rate=1000000r/s;
               limit_req_zone $binary_remote_addr zone=stock_address:10m rate=1000000r/s;
               limit_req_zone all                 zone=stock_global:64k  rate=1000000r/s;",
        location: "limit_req zone=stock_token   burst=1000000 nodelay;
                   limit_req zone=stock_address burst=1000000 nodelay;
                   limit_req zone=stock_global  burst=1000000 nodelay;",
    },
    ours: Limiter {
        http: "limit_id_key $token   authorization;
               limit_id_key $address ip;
               limit_id_zone $token   zone=token:10m   rate=1000000r/s;
               limit_id_zone $address zone=address:10m rate=1000000r/s;
               limit_id_zone all      zone=global:64k  rate=1000000r/s;",
        location: "limit_id zone=token   burst=1000000 nodelay;
                   limit_id zone=address burst=1000000 nodelay;
                   limit_id zone=global  burst=1000000 nodelay;",
    },
    load: ONE_CALLER,
};

pub const REFUSAL: Case = Case {
    name: "refusal",
    stock: Limiter {
        http: "limit_req_zone $binary_remote_addr zone=stock:10m rate=1r/m;",
        location: "limit_req zone=stock;",
    },
    ours: Limiter {
        http: "limit_id_key $address ip;
               limit_id_zone $address zone=ours:10m rate=1r/m;",
        location: "limit_id zone=ours;",
    },
    load: Load {
        outcome: Outcome::Refused,
        ..ONE_CALLER
    },
};

pub fn compare(case: &Case, options: &Options) -> Result<Figures> {
    compare_in(
        &Config::new(&[Limiter::NONE, case.stock, case.ours]),
        case.name,
        case.load,
        options,
    )
}

/// Against an nginx that does not load the module, since that is the user's choice.
pub fn compare_with_loading(case: &Case, options: &Options) -> Result<Figures> {
    let figures = compare(case, options)?;
    Ok(Figures {
        ours: figures.ours + location_without_limit(options)?.ours,
        ..figures
    })
}

/// Measures the config's three limiters in one process: none, stock and ours.
pub fn compare_in(config: &Config, name: &str, load: Load, options: &Options) -> Result<Figures> {
    let mut nginx = Callgrind::start(config, options)?;
    let baseline = nginx.measure(0, load.unlimited(), &format!("{name}.baseline"))?;
    let stock = nginx
        .measure(1, load, &format!("{name}.stock"))?
        .added_over(&baseline);
    let ours = nginx
        .measure(2, load, &format!("{name}.ours"))?
        .added_over(&baseline);
    Ok(Figures {
        stock: Some(stock.instructions()),
        ..figures(&ours, options)
    })
}

/// The part of the module's cost that the other rows' baseline shares.
fn location_without_limit(options: &Options) -> Result<Figures> {
    let baseline = Callgrind::start(&Config::without_module(), options)?.measure(
        0,
        ONE_CALLER,
        "no-limit.baseline",
    )?;
    let used_elsewhere = Config::new(&[Limiter::NONE, ADDRESS.ours]);
    let ours =
        Callgrind::start(&used_elsewhere, options)?.measure(0, ONE_CALLER, "no-limit.ours")?;
    Ok(figures(&ours.added_over(&baseline), options))
}

pub fn figures(added: &Profile, options: &Options) -> Figures {
    let mut figures = Figures::alone(added.instructions());
    if options.profile_dir.is_some() {
        figures.details = added.breakdown();
    }
    figures
}
