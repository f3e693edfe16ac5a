//! Instructions added by configs and traffic that are less favourable to the module.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use super::Row;
use super::instructions::{ADDRESS, Case, ONE_CALLER, SHORT_TOKEN, compare, compare_with_loading};
use crate::callgrind::Load;
use crate::client::bearer_request;
use crate::report::Target;
use crate::server::Limiter;

const CHEAPER_THAN_STOCK: Target = Target::RatioAtMost {
    must: 1.0,
    goal: 0.5,
};

pub const ROWS: &[Row] = &[
    Row {
        name: "renamed",
        description: "a stock config on $binary_remote_addr, renamed to limit_id",
        unit: "instructions",
        target: Target::RatioAtMost {
            must: 0.9,
            goal: 0.45,
        },
        measure: |options| compare_with_loading(&RENAMED, options),
    },
    Row {
        name: "new-key",
        description: "the first request of a 40-byte token, among 100,000 live keys",
        unit: "instructions",
        target: CHEAPER_THAN_STOCK,
        measure: |options| compare(&NEW_KEY, options),
    },
    Row {
        name: "api",
        description: "the five limits of nginx-conf/api.conf, with a rate for the quota and limit_conn in stock",
        unit: "instructions",
        target: CHEAPER_THAN_STOCK,
        measure: |options| compare(&API, options),
    },
];

const RENAMED: Case = Case {
    name: "renamed",
    ours: Limiter {
        http: "limit_id_zone $binary_remote_addr zone=ours:10m rate=1000000r/s;",
        ..ADDRESS.ours
    },
    ..ADDRESS
};

static TOKENS_SENT: AtomicUsize = AtomicUsize::new(0);

const NEW_KEY: Case = Case {
    name: "new-key",
    load: Load {
        request: |_| bearer_request(TOKENS_SENT.fetch_add(1, Relaxed), 40),
        ..SHORT_TOKEN.load
    },
    ..SHORT_TOKEN
};

const API: Case = Case {
    name: "api",
    stock: Limiter {
        http: "limit_req_zone  $http_authorization zone=stock_burst:10m   rate=1000000r/s;
               limit_req_zone  $http_authorization zone=stock_daily:10m   rate=1000000r/s;
               limit_conn_zone $http_authorization zone=stock_slots:1m;
               limit_req_zone  $binary_remote_addr zone=stock_address:10m rate=1000000r/s;
               limit_req_zone  all                 zone=stock_global:64k  rate=1000000r/s;",
        location: "limit_req  zone=stock_burst   burst=1000000 nodelay;
                   limit_req  zone=stock_daily   burst=1000000 nodelay;
                   limit_conn stock_slots 10;
                   limit_req  zone=stock_address burst=1000000 nodelay;
                   limit_req  zone=stock_global  burst=1000000 nodelay;",
    },
    ours: Limiter {
        http: "limit_id_key $caller  authorization header=X-API-Key ip;
               limit_id_key $address ip;
               limit_id_zone $caller  zone=burst:10m   rate=1000000r/s;
               limit_id_zone $caller  zone=daily:10m   quota=1000000/day;
               limit_id_zone $caller  zone=slots:1m    concurrent=10;
               limit_id_zone $address zone=address:10m rate=1000000r/s;
               limit_id_zone all      zone=global:64k  rate=1000000r/s;",
        location: "limit_id zone=burst   burst=1000000 nodelay;
                   limit_id zone=daily;
                   limit_id zone=slots;
                   limit_id zone=address burst=1000000 nodelay;
                   limit_id zone=global  burst=1000000 nodelay;",
    },
    load: ONE_CALLER,
};
