//! `rate=` zones: the leaky bucket, with stock's `burst`, `nodelay` and `delay`.

use std::fs::File;
use std::process::Command;
use std::thread;
use std::time::{Duration, Instant};

use limit_id_tests::{Config, Nginx, Request, assert_counts_down_from, wait_for};

#[test]
fn without_a_burst_one_request_passes_per_interval_in_every_unit() {
    for (rate, interval) in [
        ("1r/m", 60),
        ("2r/h", 1800),
        ("4r/d", 21_600),
        ("10r/50m", 300),
    ] {
        let nginx = Nginx::start(format!(
            "limit_id_zone all zone=z:64k rate={rate};
             server {{ %listen%; location / {{ limit_id zone=z; empty_gif; }} }}"
        ));
        assert_eq!(nginx.statuses("/", 2), [200, 429], "{rate}");
        assert_counts_down_from(interval, nginx.send("/").number("Retry-After"));
    }
}

#[test]
fn burst_and_nodelay_admit_what_stock_admits() {
    let nginx = Nginx::start(
        "limit_req_zone $arg_k zone=stock:64k rate=1r/m;
         limit_req_status 429;
         limit_id_zone $arg_k zone=ours:64k rate=1r/m;
         server {
             %listen%;
             location /stock { limit_req zone=stock burst=3 nodelay; empty_gif; }
             location /ours { limit_id zone=ours burst=3 nodelay; empty_gif; }
         }",
    );
    let ours = nginx.statuses("/ours?k=1", 6);
    assert_eq!(ours, [200, 200, 200, 200, 429, 429]);
    assert_eq!(ours, nginx.statuses("/stock?k=1", 6));
}

#[test]
fn locations_share_a_bucket_and_each_has_its_own_burst() {
    let nginx = Nginx::start(
        "limit_id_zone all zone=z:64k rate=1r/h;
         server {
             %listen%;
             location /strict { limit_id zone=z burst=1 nodelay; empty_gif; }
             location /loose { limit_id zone=z burst=3 nodelay; empty_gif; }
         }",
    );
    assert_eq!(nginx.statuses("/strict", 3), [200, 200, 429]);
    assert_eq!(nginx.statuses("/loose", 3), [200, 200, 429]);
    assert_counts_down_from(3600, nginx.send("/loose").number("Retry-After"));
    assert_counts_down_from(3 * 3600, nginx.send("/strict").number("Retry-After"));
}

#[test]
fn a_burst_is_spread_out_at_the_rate() {
    let nginx = Nginx::start(
        "limit_id_zone all zone=z:64k rate=2r/s;
         server { %listen%; location / { limit_id zone=z burst=5; empty_gif; } }",
    );
    let start = Instant::now();
    let responses = nginx.send_at_once("/", 4);
    assert!(responses.iter().all(|response| response.status == 200));
    // Three intervals of 500 ms, less the grain of nginx's clock.
    assert!(start.elapsed() >= Duration::from_millis(1400));
}

#[test]
fn delay_lets_the_first_of_a_burst_through_and_holds_the_rest() {
    let nginx = Nginx::start(
        "limit_id_zone all zone=z:64k rate=1r/h;
         server {
             %listen%;
             location / { limit_id zone=z burst=3 delay=2; proxy_pass http://%upstream%; }
         }",
    );
    assert_eq!(nginx.statuses("/", 3), [200; 3]);
    let _delayed = nginx.begin("/");
    nginx.wait_for_log("delaying request");
    assert_eq!(nginx.status("/"), 429);
    assert_eq!(nginx.upstream().count(), 3);
}

#[test]
fn the_longest_delay_of_several_zones_applies() {
    let nginx = Nginx::start(
        "limit_id_zone all zone=fast:64k rate=100r/s;
         limit_id_zone all zone=slow:64k rate=1r/s;
         limit_id_zone all zone=brisk:64k rate=50r/s;
         server {
             %listen%;
             limit_id zone=fast burst=5;
             limit_id zone=slow burst=5;
             limit_id zone=brisk burst=5;
             location / { empty_gif; }
         }",
    );
    let start = Instant::now();
    assert_eq!(nginx.statuses("/", 2), [200, 200]);
    assert!(start.elapsed() >= Duration::from_millis(900));
}

#[test]
fn a_delayed_request_is_charged_once_and_keeps_its_body() {
    let nginx = Nginx::start(
        "limit_id_zone all zone=pace:64k rate=2r/s;
         limit_id_zone all zone=total:64k quota=4/1h;
         server {
             %listen%;
             limit_id zone=pace burst=5;
             limit_id zone=total;
             location / { proxy_pass http://%upstream%; }
         }",
    );
    let post = Request::post("/", "payload");
    assert_eq!(nginx.statuses(&post, 2), [200, 200]);
    assert_eq!(nginx.status(post.clone().chunked(2)), 200);
    assert_eq!(nginx.connect_http2().send(&post).status, 200);
    assert_eq!(nginx.send(&post).refused_by(), Some("total"));

    let received = nginx.upstream().requests();
    let bodies: Vec<_> = received.iter().map(|request| &request.body).collect();
    assert_eq!(bodies, [b"payload"; 4]);
}

fn delayed_for_an_hour() -> Config {
    Config::new(
        "limit_id_zone all zone=pace:64k rate=1r/h;
         limit_id_zone all zone=slots:64k concurrent=1;
         server {
             %listen%;
             limit_id zone=slots;
             location / { limit_id zone=pace burst=5; proxy_pass http://%upstream%; }
             location /probe { empty_gif; }
         }",
    )
}

#[test]
fn a_client_that_leaves_while_delayed_frees_its_slot_and_never_reaches_the_upstream() {
    let nginx = delayed_for_an_hour().start();
    assert_eq!(nginx.status("/"), 200);
    let delayed = nginx.begin("/");
    nginx.wait_for_log("delaying request");
    assert_eq!(nginx.status("/probe"), 429);

    drop(delayed);
    nginx.wait_for_status("/probe", 200);
    assert_eq!(nginx.upstream().count(), 1);
}

#[test]
fn a_stream_that_is_reset_while_delayed_frees_its_slot() {
    let nginx = delayed_for_an_hour().start();
    let http2 = nginx.connect_http2();
    assert_eq!(http2.send("/").status, 200);
    let delayed = http2.begin("/");
    nginx.wait_for_log("delaying request");
    assert_eq!(http2.send("/probe").status, 429);

    delayed.reset();
    nginx.wait_for_status("/probe", 200);
    assert_eq!(nginx.upstream().count(), 1);
}

#[test]
fn a_worker_whose_clock_has_fallen_behind_cuts_no_delay_short() {
    let nginx = Config::new(
        "limit_id_zone all zone=z:64k rate=1r/s;
         server {
             %listen%;
             root %dir%;
             location / { limit_id zone=z burst=5; empty_gif; }
             location /worker { return 200 $pid; }
             location /stall { access_log %dir%/$arg_log; return 204; }
         }",
    )
    .workers(2)
    .start();
    let mut stalled = nginx.connect();
    let pid = stalled.send("/worker").body;
    let mut other = wait_for("the other worker", || {
        let mut connection = nginx.connect();
        (connection.send("/worker").body != pid).then_some(connection)
    });

    // Opening this log blocks the worker, which then decides the pipelined request by its old
    // clock.
    let pipe = nginx.dir().join("pipe");
    assert!(
        Command::new("mkfifo")
            .args(["-m", "666"])
            .arg(&pipe)
            .status()
            .unwrap()
            .success()
    );
    stalled.write(
        &[
            Request::get("/stall?log=pipe").to_bytes(),
            Request::get("/").to_bytes(),
        ]
        .concat(),
    );
    assert_eq!(stalled.response().status, 204);
    thread::sleep(Duration::from_millis(600));

    let start = Instant::now();
    assert_eq!(other.send("/").status, 200);
    let _reader = File::open(pipe).unwrap();
    assert_eq!(stalled.response().status, 200);
    assert!(
        start.elapsed() >= Duration::from_millis(990),
        "two requests passed in {:?}",
        start.elapsed()
    );
}
