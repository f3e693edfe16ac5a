//! `queue=`: waiting for a slot, through several workers.

mod beside;
mod config_errors;
mod departures;
mod order;
mod processes;
mod stored;

use limit_id_tests::{Config, Connection, Nginx, Reply, Request, wait_until};

/// The zone `z` has this `limit`, and `/` these `lines`. `/limits/` is the API.
fn http(limit: &str, lines: &str) -> String {
    format!(
        "limit_id_key $caller $arg_u;
         limit_id_zone all zone=z:256k {limit};
         log_format waits '$request_uri $status $limit_id_status $limit_id_wait';
         server {{
             %listen%;
             access_log waits.log waits;
             add_header Status $limit_id_status always;
             add_header Wait $limit_id_wait always;
             {lines}
             location / {{ proxy_pass http://%upstream%; }}
             location /limits/ {{ limit_id off; access_log off; limit_id_api; }}
             location /worker {{ access_log off; return 200 $pid; }}
         }}"
    )
}

/// With an upstream that holds every request.
fn start_with(config: Config) -> Nginx {
    let nginx = config.workers(3).start();
    nginx.upstream().reply_with(|_| Reply::ok().held());
    nginx
}

fn start(limit: &str, lines: &str) -> Nginx {
    start_with(Config::new(http(limit, lines)))
}

fn one_slot(parameters: &str) -> Nginx {
    start("concurrent=1", &format!("limit_id zone=z {parameters};"))
}

/// Of all zones together.
fn depth(nginx: &Nginx) -> u64 {
    let zones = nginx.send("/limits/zones").json()["zones"].take();
    zones
        .as_array()
        .unwrap()
        .iter()
        .filter_map(|zone| zone["queue"]["depth"].as_u64())
        .sum()
}

#[track_caller]
fn wait_for_depth(nginx: &Nginx, expected: u64) {
    wait_until(&format!("{expected} waiters"), || depth(nginx) == expected);
}

/// Returns once it waits.
#[track_caller]
fn enqueue_on(
    nginx: &Nginx,
    mut connection: Connection,
    request: impl Into<Request>,
) -> Connection {
    let before = depth(nginx);
    connection.begin(request);
    wait_for_depth(nginx, before + 1);
    connection
}

#[track_caller]
fn enqueue(nginx: &Nginx, request: impl Into<Request>) -> Connection {
    enqueue_on(nginx, nginx.connect(), request)
}

/// Answers what the upstream holds, and gives the paths of the `count` requests that follow,
/// sorted.
#[track_caller]
fn serve(nginx: &Nginx, count: usize) -> String {
    let before = nginx.upstream().count();
    nginx.upstream().release();
    nginx.upstream().wait_until_holding(count);
    let mut paths: Vec<_> = nginx
        .upstream()
        .requests()
        .into_iter()
        .skip(before)
        .map(|it| it.path)
        .collect();
    paths.sort();
    paths.join(" ")
}
