//! The upstream fails: its answer is recorded, the key is freed, or the key is held.

use std::thread::sleep;
use std::time::{Duration, Instant};

use limit_id_tests::{Nginx, Port, Reply};

use super::responses::PROXY_MODES;
use super::*;

/// At the least, by nginx's clock, which counts whole milliseconds.
const TWO_SECONDS: Duration = Duration::from_millis(1999);

fn answering_the_status_in_the_path(config: String) -> Nginx {
    let nginx = Nginx::start(config);
    nginx.upstream().reply_with(|request| {
        Reply::status(request.path[1..].parse().unwrap()).body("from the upstream")
    });
    nginx
}

#[test]
fn errors_are_recorded_unless_they_say_that_nothing_was_done() {
    let nginx = answering_the_status_in_the_path(gateway("", ""));
    for status in [
        400, 401, 402, 403, 404, 405, 408, 409, 422, 429, 500, 502, 503, 504,
    ] {
        let [first, second] =
            [(); 2].map(|()| nginx.send(order_at(&format!("/{status}"), &status.to_string())));
        assert_eq!(
            (first.status, second.status, second.text()),
            (status, status, "from the upstream")
        );
        assert_eq!(
            is_replay(&second),
            ![401, 403, 404, 405, 408, 429].contains(&status),
            "{status}"
        );
    }
}

#[test]
fn an_intercepted_error_is_judged_by_the_upstreams_status() {
    let pages = "proxy_intercept_errors on; error_page 500 /page; error_page 401 =200 /page; location /page { return 200 sorry; }";
    let nginx = answering_the_status_in_the_path(gateway("", pages));
    let [first, second] = [(); 2].map(|()| nginx.send(order_at("/500", "a")));
    assert_eq!((first.status, first.text()), (500, "sorry"));
    assert_replays(&second, &first);
    assert_eq!(nginx.statuses(order_at("/401", "b"), 2), [200, 200]);
    assert_eq!(nginx.upstream().count(), 3);
}

#[test]
fn a_request_that_never_reached_the_upstream_frees_its_key() {
    let closed = Port::reserve();
    for page in [
        "",
        "error_page 502 /page; location /page { proxy_pass http://%upstream%; }",
    ] {
        let mut nginx =
            shop(gateway("", page).replacen("%upstream%", &closed.address().to_string(), 1));
        for _ in 0..2 {
            let response = nginx.send(order("k"));
            assert!(response.status == 502 && !is_replay(&response));
        }
        nginx.reload_with(gateway("", ""));
        assert_eq!(nginx.status(order("k")), 201);
    }
}

#[test]
fn the_answer_of_the_next_server_is_recorded_when_the_first_is_down() {
    let closed = Port::reserve();
    let servers = format!(
        "upstream shop {{ server {}; server %upstream% backup; }}",
        closed.address()
    );
    let nginx = shop(servers + &gateway("", "").replace("%upstream%", "shop"));
    let first = nginx.send(order("k"));
    assert_replays(&nginx.send(order("k")), &first);
}

#[test]
fn a_timeout_holds_the_key_until_lock_timeout() {
    let nginx = shop(gateway("lock_timeout=2s", "proxy_read_timeout 300ms;"));
    let (request, start) = (order_at("/hold", "k"), Instant::now());
    assert_eq!(nginx.status(&request), 504);
    assert_eq!(retry_within(2, &nginx, &request).status, 504);
    assert!(start.elapsed() > TWO_SECONDS);
    assert_eq!(nginx.upstream().count(), 2);
    nginx.wait_for_log("outcome is unknown");
}

#[test]
fn an_error_page_from_another_upstream_does_not_make_a_lost_answer_known() {
    let nginx = Nginx::start(gateway(
        "",
        "error_page 502 =200 /page; location /page { proxy_pass http://%upstream%; }",
    ));
    nginx.upstream().reply_with(|request| {
        if request.path == "/page" {
            Reply::ok()
        } else {
            Reply::raw("")
        }
    });
    assert_eq!(nginx.statuses(order("k"), 2), [200, 409]);
}

#[test]
fn a_response_that_was_cut_short_is_never_replayed() {
    let cut_short = [
        "",
        "HTTP/1.1 201 Created\r\nContent-Le",
        "HTTP/1.1 201 Created\r\nContent-Length: 10\r\n\r\nhalf",
        "HTTP/1.1 201 Created\r\nTransfer-Encoding: chunked\r\n\r\n4\r\nhalf\r\n",
        "HTTP/1.1 201 Created\r\nContent-Length: 9999\r\n\r\nmore than max_response allows",
    ];
    for mode in PROXY_MODES {
        let nginx = Nginx::start(gateway("max_response=20", mode));
        for (index, bytes) in cut_short.into_iter().enumerate() {
            nginx.upstream().reply_with(move |_| Reply::raw(bytes));
            let request = order(&index.to_string());
            assert!(
                !nginx
                    .begin(&request)
                    .try_response()
                    .is_ok_and(|response| response.status != 502)
            );
            assert_eq!(nginx.status(&request), 409, "{bytes:?} with {mode}");
        }
    }
}

#[test]
fn the_key_of_a_killed_worker_is_held_until_lock_timeout_and_then_runs() {
    let mut nginx = shop(gateway("lock_timeout=2s", ""));
    let (recorded, start) = (nginx.send(order("recorded")), Instant::now());
    let request = order_at("/hold", "k");
    let _lost = nginx.begin_held(&request);
    nginx.kill_worker(nginx.worker_pids()[0]);
    nginx.upstream().reply_with(|_| Reply::ok());
    let second = retry_within(2, &nginx, &request);
    assert!(start.elapsed() > TWO_SECONDS);
    assert_replays(&nginx.send(&request), &second);
    assert_replays(&nginx.send(order("recorded")), &recorded);
}

#[test]
fn a_running_request_keeps_its_key_past_lock_timeout_also_in_a_draining_worker() {
    let mut nginx = shop(gateway("lock_timeout=2s", ""));
    let request = order_at("/hold", "k");
    let mut running = nginx.begin_held(&request);
    nginx.reload();
    sleep(Duration::from_secs(3));
    assert_eq!(nginx.status(&request), 409);
    nginx.upstream().release();
    let first = running.response();
    assert_replays(&nginx.send(&request), &first);
}

#[test]
fn workers_that_are_killed_at_any_moment_never_mix_records_up() {
    let config = gateway("per_key=1000000 lock_timeout=1h", "").replace(":1m", ":64m");
    let mut nginx = Config::new(config).workers(2).start();
    let body_for = |key: &str| key.repeat(2000);
    nginx
        .upstream()
        .reply_with(move |request| Reply::status(201).body(body_for(&request.path)));
    let mut answered = Vec::new();
    for round in 0..8 {
        let paths: Vec<_> = (0..30).map(|index| format!("/{round}-{index}")).collect();
        let connections: Vec<_> = paths
            .iter()
            .map(|path| nginx.begin(order_at(path, path)))
            .collect();
        sleep(Duration::from_millis(round));
        nginx.kill_worker(nginx.worker_pids()[0]);
        for (path, mut connection) in paths.into_iter().zip(connections) {
            answered.push((path, connection.try_response().is_ok()));
        }
    }
    for (path, was_answered) in answered {
        let response = nginx.send(order_at(&path, &path));
        assert!(is_replay(&response) || !was_answered, "{path}");
        assert!(
            response.status == 409 || response.text() == body_for(&path),
            "{path}"
        );
        assert!(
            nginx
                .upstream()
                .requests()
                .iter()
                .filter(|call| call.path == path)
                .count()
                <= 1,
            "{path}"
        );
    }
}

#[test]
fn freed_and_unknown_keys_are_told_apart_in_the_log_and_the_report() {
    let location =
        "access_log outcomes.log outcome; proxy_http_version 1.1; location /api/ { limit_id_api; }";
    let nginx = Nginx::start(format!(
        "log_format outcome $limit_id_idempotency; {}",
        gateway("", location)
    ));
    let replies = [
        Reply::status(404),
        Reply::raw(""),
        Reply::raw("HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\nhalf"),
    ];
    for (key, reply) in replies.into_iter().enumerate() {
        nginx.upstream().reply_with(move |_| reply.clone());
        let _ = nginx.begin(order(&key.to_string())).try_response();
    }
    assert_eq!(
        nginx.wait_for_lines("outcomes.log", 3),
        ["RELEASED", "UNKNOWN", "UNKNOWN"]
    );
    let zone = &nginx.send("/api/zones").json()["idempotency"][0];
    assert_eq!(
        ["recorded", "released", "unknown"].map(|result| &zone["requests"][result]),
        [0, 1, 2]
    );
}
