//! Rates, delays, quotas and slots.

use std::time::{Duration, Instant};

use limit_id_tests::redis::{Redis, node};
use limit_id_tests::{Config, Nginx, Reply, Request, assert_counts_down_from};

fn site(limit: &str, parameters: &str) -> String {
    format!(
        "limit_id_key $caller authorization ip;
         limit_id_zone $caller zone=z:64k {limit};
         server {{ %listen%; location / {{ limit_id zone=z {parameters}; proxy_pass http://%upstream%; }} }}"
    )
}

fn start(limit: &str, parameters: &str) -> Nginx {
    Config::new(site(limit, parameters)).http3().start()
}

#[test]
#[ignore = "needs an nginx with HTTP/3"]
fn a_rate_admits_its_burst_and_the_refusal_says_why_and_how_long() {
    let nginx = start("rate=1r/h", "burst=2 nodelay");
    let client = nginx.connect_http3();
    assert_eq!(client.statuses("/", 3), [200; 3]);
    let refusal = client.send("/");
    assert_eq!(
        (refusal.status, refusal.refused_by(), refusal.remaining("z")),
        (429, Some("z"), 0)
    );
    assert_eq!(
        refusal.json()["violated-policies"],
        serde_json::json!(["z"])
    );
    assert_counts_down_from(3600, refusal.number("Retry-After"));
    assert!(
        nginx
            .wait_for_lines("access.log", 4)
            .iter()
            .all(|line| line.contains("HTTP/3.0"))
    );
}

#[test]
#[ignore = "needs an nginx with HTTP/3"]
fn a_caller_has_one_quota_over_every_version_of_http() {
    let (nginx, alice) = (start("quota=3/1h", ""), Request::get("/").bearer("alice"));
    let (http2, http3) = (nginx.connect_http2(), nginx.connect_http3());
    let over_each = || {
        [
            http3.send(&alice).status,
            http2.send(&alice).status,
            nginx.status(&alice),
        ]
    };
    assert_eq!([over_each(), over_each()], [[200; 3], [429; 3]]);
    assert_eq!(http3.send(Request::get("/").bearer("bob")).status, 200);
}

#[test]
#[ignore = "needs an nginx with HTTP/3"]
fn without_a_credential_the_caller_is_the_address_that_its_packets_come_from() {
    let nginx = start("quota=1/1h", "");
    assert_eq!(
        nginx.connect_http3_from("127.0.0.5").statuses("/", 2),
        [200, 429]
    );
    assert_eq!(
        nginx.status(Request::get("/").from_address("127.0.0.5")),
        429
    );
    assert_eq!(nginx.connect_http3_from("127.0.0.6").send("/").status, 200);
}

#[test]
#[ignore = "needs an nginx with HTTP/3"]
fn a_quota_is_refunded_by_the_upstreams_status() {
    let nginx = start("quota=1/1h", "refund=5xx");
    nginx
        .upstream()
        .reply_with(|request| Reply::status(if request.path == "/fail" { 500 } else { 200 }));
    let client = nginx.connect_http3();
    assert_eq!(
        ["/fail", "/fail", "/", "/"].map(|path| client.send(path).status),
        [500, 500, 200, 429]
    );
}

#[test]
#[ignore = "needs an nginx with HTTP/3"]
fn streams_that_wait_for_a_store_together_get_exactly_the_quota() {
    let redis = Redis::start();
    let store = format!("{} timeout=30s on_error=deny", redis.url());
    let nginx = node(&store, &site("quota=20/1h store=fleet", ""))
        .http3()
        .start();
    nginx.wait_for_log("is up");
    let client = nginx.connect_http3();
    let streams: Vec<_> = (0..50)
        .map(|_| client.begin(Request::post("/", "payload")))
        .collect();
    let mut statuses: Vec<_> = streams
        .into_iter()
        .map(|stream| stream.response().status)
        .collect();
    statuses.sort();
    assert_eq!(statuses, [[200; 20].as_slice(), &[429; 30]].concat());
    assert!(
        redis.script_calls() > 0
            && nginx
                .upstream()
                .requests()
                .iter()
                .all(|call| call.body == b"payload")
    );
}

#[test]
#[ignore = "needs an nginx with HTTP/3"]
fn a_burst_is_spread_out_at_the_rate_and_keeps_its_bodies() {
    let (nginx, body) = (start("rate=2r/s", "burst=5"), "payload".repeat(20_000));
    let (client, start) = (nginx.connect_http3(), Instant::now());
    let streams = [(); 4].map(|()| client.begin(Request::post("/", body.clone())));
    assert_eq!(streams.map(|stream| stream.response().status), [200; 4]);
    // Three intervals of 500 ms, less the grain of nginx's clock.
    assert!(start.elapsed() >= Duration::from_millis(1400));
    assert_eq!(
        nginx
            .upstream()
            .requests()
            .iter()
            .filter(|call| call.body == body.as_bytes())
            .count(),
        4
    );
}

#[test]
#[ignore = "needs an nginx with HTTP/3"]
fn each_stream_holds_a_slot_until_its_request_ends() {
    let nginx = start("concurrent=2", "");
    let client = nginx.connect_http3();
    let held = [client.begin("/hold"), client.begin("/hold")];
    nginx.upstream().wait_until_holding(2);
    assert_eq!([client.send("/").status, nginx.status("/")], [429, 429]);
    nginx.upstream().release();
    assert_eq!(held.map(|stream| stream.response().status), [200, 200]);
    assert_eq!(client.statuses("/", 3), [200; 3]);
}

#[test]
#[ignore = "needs an nginx with HTTP/3"]
fn a_client_that_cancels_its_stream_or_closes_frees_its_slot() {
    let nginx = start("concurrent=1", "");
    let client = nginx.connect_http3();
    let held = client.begin("/hold");
    nginx.upstream().wait_until_holding(1);
    assert_eq!(nginx.status("/"), 429);
    held.cancel();
    nginx.wait_for_status("/", 200);

    client.begin("/hold");
    nginx.upstream().wait_until_holding(2);
    assert_eq!(nginx.status("/"), 429);
    drop(client);
    nginx.wait_for_status("/", 200);
}

/// The next request for `/` is delayed by an hour, and takes the only slot.
fn delaying() -> Nginx {
    let nginx = Config::new(
        "limit_id_zone all zone=pace:64k rate=1r/h;
         limit_id_zone all zone=slots:64k concurrent=1;
         server {
             %listen%;
             limit_id zone=slots;
             location / { limit_id zone=pace burst=5; proxy_pass http://%upstream%; }
             location /probe { empty_gif; }
         }",
    )
    .http3()
    .start();
    assert_eq!(nginx.status("/"), 200);
    nginx
}

#[test]
#[ignore = "needs an nginx with HTTP/3"]
fn a_client_that_closes_while_delayed_frees_its_slot_and_never_reaches_the_upstream() {
    let nginx = delaying();
    let client = nginx.connect_http3();
    client.begin("/");
    nginx.wait_for_log("delaying request");
    assert_eq!(client.send("/probe").status, 429);
    drop(client);
    nginx.wait_for_status("/probe", 200);
    assert_eq!(nginx.upstream().count(), 1);
}

#[test]
#[ignore = "needs an nginx with HTTP/3"]
fn a_stream_that_is_cancelled_while_delayed_frees_its_slot_and_never_reaches_the_upstream() {
    let nginx = delaying();
    let client = nginx.connect_http3();
    let delayed = client.begin("/");
    nginx.wait_for_log("delaying request");
    assert_eq!(client.send("/probe").status, 429);
    delayed.cancel();
    nginx.wait_for_status("/probe", 200);
    assert_eq!(nginx.upstream().count(), 1);
}
