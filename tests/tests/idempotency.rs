//! `Idempotency-Key`: a retried POST gets the first answer, and the application is called once.

pub mod by_hand;
mod capacity;
mod config;
mod departures;
mod example;
mod failures;
mod fastcgi;
mod limits;
mod owners;
mod responses;
mod restarts;
mod retries;
mod store;

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use limit_id_tests::{Config, Nginx, Reply, Request, Response, wait_for, wait_within};

/// One zone, with `zone` as its further parameters, in front of the harness's upstream.
pub fn gateway(zone: &str, location: &str) -> String {
    format!(
        "limit_id_key $caller authorization;
         limit_id_idempotency_zone $caller zone=orders:1m {zone};
         server {{
             %listen%;
             location / {{
                 limit_id_idempotency zone=orders;
                 proxy_pass http://%upstream%;
                 {location}
             }}
         }}"
    )
}

/// Starts nginx before an application that creates a numbered order for each call, and holds calls
/// to `/hold`.
pub fn shop(config: impl Into<Config>) -> Nginx {
    let (nginx, orders) = (Nginx::start(config), AtomicUsize::new(1));
    nginx.upstream().reply_with(move |request| {
        let number = orders.fetch_add(1, Relaxed);
        let reply = Reply::status(201)
            .header("Content-Type", "application/json")
            .header("Location", &format!("/orders/{number}"))
            .body(format!("{{\"order\":{number}}}"));
        if request.path.starts_with("/hold") {
            reply.held()
        } else {
            reply
        }
    });
    nginx
}

fn order_by(owner: &str, path: &str, key: &str) -> Request {
    Request::post(path, r#"{"title":"a book"}"#)
        .bearer(owner)
        .header("Idempotency-Key", key)
}

pub fn order_at(path: &str, key: &str) -> Request {
    order_by("alice", path, key)
}

pub fn order(key: &str) -> Request {
    order_at("/orders", key)
}

pub fn is_replay(response: &Response) -> bool {
    response.header("Idempotent-Replayed") == Some("true")
}

/// Retries as a client would, while the answer is 409.
pub fn retry(nginx: &Nginx, request: &Request) -> Response {
    wait_for("the first request to end", || {
        Some(nginx.send(request)).filter(|response| response.status != 409)
    })
}

/// The same, for a key that `lock_timeout` frees within so many seconds.
#[track_caller]
fn retry_within(seconds: u64, nginx: &Nginx, request: &Request) -> Response {
    let mut answer = None;
    wait_within(seconds, "lock_timeout", || {
        answer.insert(nginx.send(request)).status != 409
    });
    answer.unwrap()
}

#[track_caller]
pub fn assert_replays(replay: &Response, first: &Response) {
    assert!(
        !is_replay(first) && is_replay(replay),
        "{:?} after {:?}",
        replay.headers,
        first.headers
    );
    assert_eq!(replay.status, first.status);
    assert!(
        replay.body == first.body,
        "{} bytes after {}",
        replay.body.len(),
        first.body.len()
    );
    for name in ["Location", "Content-Type", "Idempotent-Body-Omitted"] {
        assert_eq!(replay.header(name), first.header(name), "{name}");
    }
}

#[track_caller]
pub fn assert_problem(response: &Response, status: u16, words: &str) {
    assert_eq!(
        (response.status, response.header("Content-Type")),
        (status, Some("application/problem+json"))
    );
    assert_eq!(response.json()["status"], status);
    assert!(
        response.json()["detail"].as_str().unwrap().contains(words),
        "{}",
        response.text()
    );
}

/// Bytes that show a part that is lost, repeated or out of place.
pub fn pattern(length: usize) -> Vec<u8> {
    (0..length).map(|index| (index % 251) as u8).collect()
}
