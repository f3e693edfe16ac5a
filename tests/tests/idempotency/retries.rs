//! What counts as a retry, and what it is answered.

use limit_id_tests::{Config, Request};

use super::*;

#[test]
fn the_same_post_twice_calls_the_upstream_once() {
    let nginx = shop(gateway("", ""));
    let mut connection = nginx.connect();
    let first = connection.send(order("k"));
    assert_eq!(
        (first.status, first.header("Location"), first.text()),
        (201, Some("/orders/1"), r#"{"order":1}"#)
    );
    assert_replays(&connection.send(order("k")), &first);
    assert_replays(&connection.send(order("\"k\"")), &first);
    assert_replays(&nginx.send(order("k").chunked(5)), &first);
    assert_replays(&nginx.connect_http2().send(order("k")), &first);
    assert_eq!(connection.send(order("K")).text(), r#"{"order":2}"#);

    let calls = nginx.upstream().requests();
    assert_eq!(calls.len(), 2);
    assert_eq!(
        (calls[0].headers.get("Idempotency-Key"), &calls[0].body[..]),
        (Some("k"), &br#"{"title":"a book"}"#[..])
    );
}

#[test]
fn fifty_at_once_over_four_workers_make_one_call() {
    let nginx = shop(Config::new(gateway("", "")).workers(4));
    for round in 1..=5 {
        let responses = nginx.send_at_once(order(&format!("round {round}")), 50);
        assert_eq!(nginx.upstream().count(), round);
        let (first, others): (Vec<_>, Vec<_>) = responses
            .iter()
            .filter(|response| response.status != 409)
            .partition(|response| !is_replay(response));
        assert_eq!(first.len(), 1);
        others
            .iter()
            .for_each(|replay| assert_replays(replay, first[0]));
    }
}

#[test]
fn a_retry_while_the_first_runs_is_told_to_wait() {
    let nginx = shop(gateway("", ""));
    let request = order_at("/hold", "k");
    let mut running = nginx.begin_held(&request);
    let conflict = nginx.send(&request);
    assert_problem(&conflict, 409, "still");
    assert_eq!(conflict.number("Retry-After"), 1);
    assert_problem(&nginx.send(request.clone().body("another")), 422, "new key");
    nginx.upstream().release();
    let first = running.response();
    assert_replays(&nginx.send(&request), &first);
}

#[test]
fn the_same_key_for_another_request_is_refused() {
    let nginx = shop(gateway("", ""));
    let first = nginx.send(order("k"));
    let patch = Request::new("PATCH", "/orders")
        .body(r#"{"title":"a book"}"#)
        .bearer("alice")
        .header("Idempotency-Key", "k");
    let others = [
        order("k").body(r#"{"title":"a boot"}"#),
        order("k").header("Host", "other"),
        order_at("/orders?a", "k"),
        patch,
    ];
    others
        .iter()
        .for_each(|other| assert_problem(&nginx.send(other), 422, "new key"));
    assert_replays(
        &nginx.send(
            order("k")
                .header("Host", "LOCALHOST")
                .header("User-Agent", "other"),
        ),
        &first,
    );
    assert_eq!(nginx.upstream().count(), 1);
}

#[test]
fn every_byte_of_a_large_body_counts_and_reaches_the_upstream() {
    let nginx = shop(gateway(
        "",
        "client_max_body_size 0; proxy_request_buffering off;",
    ));
    let body = pattern(5 << 20);
    let first = nginx.send(order("k").body(body.clone()));
    assert!(nginx.upstream().requests()[0].body == body);
    assert_replays(
        &nginx.send(order("k").body(body.clone()).chunked(70_000)),
        &first,
    );
    assert_replays(
        &nginx.connect_http2().send(order("k").body(body.clone())),
        &first,
    );
    for place in [0, 3 << 20, body.len() - 1] {
        let mut changed = body.clone();
        changed[place] ^= 1;
        assert_eq!(nginx.status(order("k").body(changed)), 422);
    }
}

#[test]
fn only_post_and_patch_are_recorded_with_or_without_a_body() {
    let nginx = shop(gateway("", ""));
    for (method, is_recorded) in [
        ("POST", true),
        ("PATCH", true),
        ("PUT", false),
        ("DELETE", false),
        ("GET", false),
    ] {
        let request = Request::new(method, "/")
            .bearer("alice")
            .header("Idempotency-Key", method);
        nginx.send(&request);
        assert_eq!(is_replay(&nginx.send(&request)), is_recorded, "{method}");
    }
    assert_eq!(nginx.statuses(Request::post("/", "no key"), 2), [201, 201]);
    assert_eq!(nginx.upstream().count(), 10);
}

#[test]
fn a_malformed_key_is_refused_with_the_reason() {
    let nginx = shop(gateway("", ""));
    let longest = "k".repeat(255);
    for (key, reason) in [
        ("", "empty"),
        ("\"open", "quote"),
        ("schlüssel", "ASCII"),
        (&format!("{longest}k"), "255"),
    ] {
        assert_problem(&nginx.send(order(key)), 400, reason);
    }
    assert_problem(
        &nginx.send(order("a").header("idempotency-key", "b")),
        400,
        "several",
    );
    assert_eq!(nginx.upstream().count(), 0);
    assert_eq!(nginx.status(order(&longest)), 201);
}

#[test]
fn the_directive_is_inherited_and_can_require_a_key_or_be_turned_off() {
    let nginx = shop(
        "limit_id_idempotency zone=orders;
         server {
             %listen%;
             location /         { proxy_pass http://%upstream%; }
             location /if       { if ($arg_a) { set $a 1; } proxy_pass http://%upstream%; }
             location /required { limit_id_idempotency zone=orders required; proxy_pass http://%upstream%; }
             location /off      { limit_id_idempotency off; proxy_pass http://%upstream%; }
             location /other    { limit_id_idempotency zone=other; proxy_pass http://%upstream%; }
         }
         limit_id_idempotency_zone $caller zone=orders:1m;
         limit_id_idempotency_zone $caller zone=other:1m;
         limit_id_key $caller authorization;",
    );
    for (path, key, is_recorded) in [
        ("/", "a", true),
        ("/if?a=1", "b", true),
        ("/required", "c", true),
        ("/off", "a", false),
        ("/other", "a", true),
    ] {
        assert_eq!(nginx.status(order_at(path, key)), 201);
        assert_eq!(
            is_replay(&nginx.send(order_at(path, key))),
            is_recorded,
            "{path}"
        );
    }
    assert_problem(
        &nginx.send(Request::post("/required", "").bearer("alice")),
        400,
        "needs an Idempotency-Key",
    );
    assert_eq!(nginx.status("/required"), 201);
}

#[test]
fn a_record_ends_with_its_ttl() {
    let nginx = shop(gateway("ttl=1s", ""));
    nginx.send(order("k"));
    nginx.wait_for_status(order("k").body("another"), 201);
    assert_eq!(nginx.upstream().count(), 2);
}

#[test]
fn the_outcome_is_in_a_variable_and_in_the_metrics() {
    let config = gateway(
        "",
        "access_log outcomes.log outcome; location /api/ { limit_id_api; }",
    );
    let nginx = shop(format!(
        "log_format outcome $limit_id_idempotency; {config}"
    ));
    let mut running = nginx.begin_held(order_at("/hold", "k"));
    for request in [
        order_at("/hold", "k"),
        order("k"),
        order(""),
        Request::post("/", ""),
    ] {
        nginx.send(request);
    }
    nginx.upstream().release();
    running.response();
    nginx.send(order_at("/hold", "k"));
    assert_eq!(
        nginx.wait_for_lines("outcomes.log", 6),
        ["CONFLICT", "MISMATCH", "INVALID", "-", "NEW", "REPLAYED"]
    );

    let zone = &nginx.send("/api/zones").json()["idempotency"][0];
    for result in ["recorded", "replayed", "conflict", "mismatch", "invalid"] {
        assert_eq!(zone["requests"][result], 1, "{result} in {zone}");
    }
    assert_eq!(zone["records"], 1);
    let metrics = nginx.send("/api/metrics");
    assert!(
        metrics
            .text()
            .contains(r#"{zone="orders",result="replayed"} 1"#),
        "{}",
        metrics.text()
    );
}
