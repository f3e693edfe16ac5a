//! Overrides, blocks, credit and lists, in a node's memory and in a store.

mod anchors;
mod blocks;
mod credit;
mod cutoff;
mod fleet;
mod history;
mod keeping;
mod lists;
mod overrides;
mod preconditions;
mod standing;
mod warnings;
mod windows;

use limit_id_tests::redis::{Redis, node};
use limit_id_tests::{Config, Nginx, Request, Response};
use serde_json::Value;

/// The zone `z` has this size and limit, and the server these `lines`.
fn http(zone: &str, lines: &str) -> String {
    format!(
        "limit_id_key $caller $http_user ip;
         map $http_plan $plan {{ default 2/1h; pro 5/day; free off; }}
         limit_id_zone $caller zone=z:{zone};
         server {{
             %listen%;
             add_header Type $limit_id_type always;
             {lines}
             location / {{ proxy_pass http://%upstream%; }}
             location /limits/ {{ limit_id off; limit_id_api write=on; }}
         }}"
    )
}

fn start(zone: &str, lines: &str) -> Nginx {
    Config::new(http(zone, lines)).workers(2).start()
}

fn stored(url: &str, zone: &str, lines: &str) -> Config {
    node(
        &format!("{url} timeout=30s on_error=deny"),
        &http(&format!("{zone} store=fleet"), lines),
    )
    .workers(2)
}

/// Runs a test on a local zone, and on a stored one.
fn in_both(zone: &str, lines: &str, test: impl Fn(&Nginx)) {
    test(&start(zone, lines));
    let redis = Redis::start();
    test(&stored(&redis.url(), zone, lines).start());
}

fn user(name: impl std::fmt::Display) -> Request {
    Request::get("/").header("User", &name.to_string())
}

fn passed(nginx: &Nginx, request: Request) -> usize {
    nginx.connect().count_status(200, [&request; 12])
}

fn write(method: &str, name: impl std::fmt::Display, route: &str, body: impl ToString) -> Request {
    Request::new(method, &format!("/limits/zones/z/keys/user:{name}{route}")).body(body.to_string())
}

#[track_caller]
fn succeed(nginx: &Nginx, request: impl Into<Request>) -> Value {
    let response: Response = nginx.send(request);
    assert_eq!(response.status, 200, "{}", response.text());
    response.json()
}

#[track_caller]
fn set(nginx: &Nginx, name: &str, body: Value) -> Value {
    succeed(nginx, write("PUT", name, "/override", body))
}

/// A list's rows, each as some of its members.
#[track_caller]
fn rows(nginx: &Nginx, path: &str, members: &[&str]) -> Vec<String> {
    let page = succeed(nginx, format!("/limits/{path}"));
    let rows = page
        .as_object()
        .unwrap()
        .values()
        .find_map(Value::as_array)
        .unwrap();
    rows.iter()
        .map(|row| {
            members
                .iter()
                .map(|&it| row[it].to_string().replace('"', ""))
                .collect::<Vec<_>>()
                .join(" ")
        })
        .collect()
}
