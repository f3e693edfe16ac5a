//! A block ends its caller's open requests.

use super::blocks::block;
use super::{http, in_both, succeed, write};
use limit_id_tests::{Config, Nginx, Reply, Request, model, wait_until};
use serde_json::json;

const UPGRADE: &str = "proxy_http_version 1.1; proxy_set_header Upgrade $http_upgrade; proxy_set_header Connection $http_connection;";
const LOG: &str = "access_log logs/ended combined if=$http_user;";

fn held(name: &str) -> Request {
    Request::get("/hold").header("User", name)
}

#[track_caller]
fn wait_until_ended(nginx: &Nginx, count: usize) {
    assert_eq!(nginx.wait_for_lines("logs/ended", count).len(), count);
}

#[test]
fn a_websocket_ends_also_without_a_limit_and_others_go_on() {
    in_both(
        "64k quota=$plan",
        &format!("limit_id zone=z; {UPGRADE} {LOG}"),
        |nginx| {
            // Its requests are counted apart, in another window.
            super::set(nginx, "c", json!({"limit": "9/week"}));
            let [mut planned, mut free, mut in_zone, mut other] =
                [("a", "pro"), ("a", "free"), ("c", "pro"), ("b", "pro")].map(|(name, plan)| {
                    let mut socket = nginx.connect();
                    assert_eq!(
                        socket
                            .send(
                                Request::websocket("/")
                                    .header("User", name)
                                    .header("Plan", plan)
                            )
                            .status,
                        101
                    );
                    socket
                });
            succeed(nginx, block("PUT", "user:a", ""));
            succeed(
                nginx,
                write("PUT", "c", "/override", json!({"limit": "blocked"})),
            );
            wait_until_ended(nginx, 3);
            for socket in [&mut planned, &mut free, &mut in_zone] {
                assert!(socket.try_read_through("x").is_err());
            }
            other.write(b"ping");
            assert_eq!(other.read(4), b"ping");
        },
    );
}

#[test]
fn a_stream_of_http2_ends_alone_and_frees_its_slot() {
    let nginx = Config::new(http("1m concurrent=3", &format!("limit_id zone=z; {LOG}")))
        .workers(2)
        .start();
    let (mut first, second) = (nginx.begin(held("a")), nginx.connect_http2());
    let (blocked, other) = (second.begin(held("a")), second.begin(held("b")));
    nginx.upstream().wait_until_holding(3);
    block_and_wait_for_its_slots(&nginx, 2);
    assert!(first.try_response().is_err() && blocked.try_response().is_err());
    nginx.upstream().release();
    assert_eq!(other.response().status, 200);
}

#[test]
#[ignore = "needs an nginx with HTTP/3"]
fn a_stream_of_http3_ends_alone_and_frees_its_slot() {
    let nginx = Config::new(http("1m concurrent=3", &format!("limit_id zone=z; {LOG}")))
        .workers(2)
        .http3()
        .start();
    let client = nginx.connect_http3();
    let (_blocked, other) = (client.begin(held("a")), client.begin(held("b")));
    nginx.upstream().wait_until_holding(2);
    block_and_wait_for_its_slots(&nginx, 1);
    nginx.upstream().release();
    assert_eq!(other.response().status, 200);
}

fn block_and_wait_for_its_slots(nginx: &Nginx, requests: usize) {
    succeed(nginx, block("PUT", "user:a", ""));
    wait_until_ended(nginx, requests);
    wait_until("the slots", || {
        succeed(nginx, "/limits/zones/z/keys/user:a")["spent"] == 0
    });
}

#[test]
fn a_download_ends_also_in_a_worker_that_drains() {
    let mut nginx = super::start(
        "64k rate=1r/h",
        &format!("limit_id zone=z; limit_rate 1k; {LOG}"),
    );
    nginx
        .upstream()
        .reply_with(|_| Reply::ok().body(vec![b'x'; 1 << 20]));
    let mut download = nginx.begin(Request::get("/").header("User", "a"));
    download.read_through("xxx");
    nginx.reload();
    succeed(&nginx, block("PUT", "user:a", ""));
    wait_until_ended(&nginx, 1);
    assert!(download.try_read_through("y").is_err());
}

#[test]
fn a_dry_run_ends_nothing_and_nor_does_a_call_that_must_run_to_its_end() {
    let lines = format!(
        "limit_id zone=z; {LOG}
         location /hold {{ limit_id off; limit_id zone=z dry_run; proxy_pass http://%upstream%; }}"
    );
    let nginx = Nginx::start(http("64k quota=9999/1h unit=tokens", &lines));
    nginx
        .upstream()
        .reply_with(|received| model::reply(received).held());
    let call =
        |is_stream| model::chat(json!({"max_tokens": 5, "stream": is_stream})).header("User", "a");
    let in_dry_run = Request::post(
        "/hold/v1/chat/completions",
        json!({"model": "m", "messages": [], "stream": true}).to_string(),
    )
    .header("User", "a");
    let [mut whole, mut stream, mut dry] =
        [call(false), call(true), in_dry_run].map(|it| nginx.begin(it));
    nginx.upstream().wait_until_holding(3);
    succeed(&nginx, block("PUT", "user:a", ""));
    assert!(stream.try_response().is_err());
    nginx.upstream().release();
    assert_eq!([whole.response().status, dry.response().status], [200; 2]);
}
