//! Records in Redis, shared by several nodes.

use std::io::Write;
use std::thread::{self, sleep};
use std::time::Duration;

use limit_id_tests::redis::{Cluster, Redis};
use limit_id_tests::{in_parallel, wait_until};

use super::by_hand::ByHand;
use super::capacity::*;
use super::responses::{PROXY_MODES, assert_every_shape_replays};
use super::*;

/// Long enough that a loaded machine does not count as a failed store.
const PATIENT: &str = "timeout=20s";

fn stored(url: &str, store: &str, http: &str) -> Config {
    Config::new(format!(
        "limit_id_secret %dir%/secret; limit_id_store fleet {url} {store}; {http}"
    ))
    .file("secret", "the same on every node")
}

fn node(redis: &Redis, zone: &str) -> Nginx {
    shop(stored(
        &redis.url(),
        PATIENT,
        &gateway(&format!("store=fleet {zone}"), ""),
    ))
}

fn assert_fifty_at_once_make_one_call(url: &str) {
    let nodes =
        [(); 3].map(|()| shop(stored(url, PATIENT, &gateway("store=fleet", "")).workers(2)));
    for round in 1..=5 {
        let request = order(&format!("round {round}"));
        let responses = in_parallel(50, |index| nodes[index % 3].send(&request));
        assert_eq!(
            nodes
                .iter()
                .map(|node| node.upstream().count())
                .sum::<usize>(),
            round
        );
        let first = responses
            .iter()
            .find(|response| response.status == 201 && !is_replay(response))
            .unwrap();
        assert_eq!(
            responses
                .iter()
                .filter(|response| response.status == 409 || is_replay(response))
                .count(),
            49
        );
        nodes
            .iter()
            .for_each(|node| assert_replays(&node.send(&request), first));
    }
    assert_eq!(nodes[0].status(order("round 1").body("another")), 422);
    assert!(!is_replay(
        &nodes[1].send(order_by("bob", "/orders", "round 1"))
    ));
}

#[test]
fn fifty_at_once_over_three_nodes_make_one_call() {
    assert_fifty_at_once_make_one_call(&Redis::start().url());
}

#[test]
fn a_cluster_does_the_same() {
    assert_fifty_at_once_make_one_call(&Cluster::start().url());
}

#[test]
fn every_shape_of_response_is_replayed() {
    let redis = Redis::start();
    for (index, mode) in PROXY_MODES.into_iter().enumerate() {
        let http = gateway("store=fleet max_response=200000", mode).replace(":1m", ":8m");
        assert_every_shape_replays(
            &stored(&redis.url(), PATIENT, &http).start(),
            &format!("mode{index}-"),
        );
    }
}

#[test]
fn the_client_has_no_whole_response_before_the_store_has_the_record() {
    let (redis, upstream) = (Redis::start(), ByHand::new());
    for mode in PROXY_MODES {
        let nginx = stored(
            &redis.url(),
            PATIENT,
            &upstream.behind(&gateway("store=fleet max_response=4", mode)),
        )
        .start();
        for (index, response) in [
            "201 Created\r\nContent-Length: 4\r\n\r\nmade",
            "201 Created\r\nContent-Length: 9\r\n\r\ntoo large",
            "201 Created\r\nTransfer-Encoding: chunked\r\n\r\n4\r\nmade\r\n0\r\n\r\n",
            "201 Created\r\nContent-Length: 0\r\n\r\n",
            "204 No Content\r\n\r\n",
            "404 Not Found\r\nContent-Length: 4\r\n\r\ngone",
        ]
        .into_iter()
        .enumerate()
        {
            let mut client = nginx.begin(order(&format!("{mode}{index}")));
            let mut call = upstream.accept();
            redis.freeze();
            write!(call, "HTTP/1.1 {response}").unwrap();
            let waiting = thread::spawn(move || client.response());
            sleep(Duration::from_millis(100));
            let came_early = waiting.is_finished();
            redis.thaw();
            assert!(!came_early, "{response:?} with {mode}");
            assert_eq!(waiting.join().unwrap().status.to_string(), response[..3]);
        }
    }
}

#[test]
fn a_client_that_leaves_gets_the_replay_from_another_node() {
    let redis = Redis::start();
    let (first, second, request) = (node(&redis, ""), node(&redis, ""), order_at("/hold", "k"));
    drop(first.begin_held(&request));
    assert_eq!(
        [first.status(&request), second.status(&request)],
        [409, 409]
    );
    first.upstream().release();
    assert!(is_replay(&retry(&second, &request)));
}

#[test]
fn a_key_is_kept_while_its_node_runs_and_for_lock_timeout_after_it_dies() {
    let redis = Redis::start();
    let (mut first, second) = (
        node(&redis, "lock_timeout=2s"),
        node(&redis, "lock_timeout=2s"),
    );
    second.upstream().reply_with(|_| Reply::ok());
    let request = order_at("/hold", "k");
    let _lost = first.begin_held(&request);
    sleep(Duration::from_secs(3));
    assert_eq!(second.status(&request), 409);
    first.kill();
    assert_eq!(retry_within(2, &second, &request).status, 200);
}

#[test]
fn an_error_that_did_nothing_frees_the_key() {
    let redis = Redis::start();
    let nginx = node(&redis, "");
    nginx.upstream().reply_with(|_| Reply::status(401));
    assert_eq!(nginx.statuses(order("k"), 3), [401; 3]);
    assert_eq!(redis.cli(&["KEYS", "*orders*"]).trim(), "");
}

#[test]
fn the_store_keeps_the_same_shares() {
    let cases = [
        (
            small("store=fleet per_key=2"),
            assert_per_key_is_two as fn(&Nginx),
        ),
        (small("store=fleet"), assert_owners_get_a_tenth_each),
        (
            small_with_confirm("store=fleet"),
            assert_unconfirmed_owners_share_a_tenth,
        ),
        (
            small("store=fleet max_response=1m"),
            assert_a_response_without_room_loses_only_its_body,
        ),
        (
            small("store=fleet ttl=1s per_key=1"),
            assert_expired_records_make_room,
        ),
    ];
    for (http, check) in cases {
        check(&shop(stored(&Redis::start().url(), PATIENT, &http)));
    }
}

#[test]
fn every_key_in_the_store_expires_and_none_shows_the_record() {
    let redis = Redis::start();
    let nginx = node(&redis, "ttl=3s lock_timeout=3s");
    nginx.send(order("the client's key"));
    let record = redis.cli(&["KEYS", "*:record:*"]);
    let shown = redis.cli(&["KEYS", "*"]) + &redis.cli(&["--no-raw", "HGETALL", record.trim()]);
    assert!(
        shown.contains("response")
            && ["alice", "client's", "/orders/1"]
                .iter()
                .all(|text| !shown.contains(text))
    );
    wait_until("an empty store", || {
        redis.cli(&["KEYS", "*orders*"]).trim().is_empty()
    });
}

#[test]
fn without_the_store_a_key_gets_503_unless_on_error_says_otherwise() {
    let mut redis = Redis::start();
    redis.kill();
    for (on_error, status, calls) in [
        ("", 503, 0),
        ("on_error=deny", 503, 0),
        ("on_error=local", 201, 1),
        ("on_error=allow", 201, 2),
    ] {
        let nginx = shop(stored(&redis.url(), on_error, &gateway("store=fleet", "")));
        assert_eq!(nginx.statuses(order("k"), 2), [status; 2], "{on_error}");
        assert_eq!(nginx.upstream().count(), calls, "{on_error}");
        if status == 503 {
            let refusal = nginx.send(order("k"));
            assert_problem(&refusal, 503, "same key");
            assert!(refusal.number("Retry-After") >= 1);
        }
        assert_eq!(nginx.status(Request::post("/", "no key")), 201);
    }
}

#[test]
fn a_claim_that_timed_out_does_not_block_the_retry() {
    let redis = Redis::start();
    let nginx = shop(stored(
        &redis.url(),
        "timeout=500ms",
        &gateway("store=fleet lock_timeout=1h", ""),
    ));
    nginx.wait_for_status(order("warm"), 201);
    redis.freeze();
    assert_eq!(nginx.status(order("k")), 503);
    redis.thaw();
    nginx.wait_for_status(order("k"), 201);
}

#[test]
fn a_response_is_delivered_while_the_store_is_down_and_recorded_when_it_is_back() {
    let mut redis = Redis::start();
    let nginx = node(&redis, "");
    let request = order_at("/hold", "k");
    let mut running = nginx.begin_held(&request);
    redis.kill();
    nginx.upstream().release();
    let first = running.response();
    redis.restart();
    wait_until("the record", || {
        !redis.cli(&["KEYS", "*:record:*"]).trim().is_empty()
    });
    assert_replays(&nginx.send(&request), &first);
}

#[test]
fn the_report_shows_what_the_store_holds() {
    let redis = Redis::start();
    let nginx = shop(stored(
        &redis.url(),
        PATIENT,
        &gateway("store=fleet", "location /api/ { limit_id_api; }"),
    ));
    assert_eq!(
        ["a", "b", "a"].map(|key| nginx.status(order(key))),
        [201; 3]
    );
    let zone = &nginx.send("/api/zones").json()["idempotency"][0];
    assert_eq!(
        [
            &zone["records"],
            &zone["requests"]["recorded"],
            &zone["requests"]["replayed"]
        ],
        [2, 2, 1]
    );
    assert_eq!(zone["store"], "fleet");
}

#[test]
fn a_client_that_leaves_while_the_store_is_asked_takes_no_key() {
    let redis = Redis::start();
    let nginx = node(&redis, "lock_timeout=1h");
    assert_eq!(nginx.status(order("warm")), 201);
    redis.freeze();
    let waiting = nginx.begin(order("k"));
    assert_eq!(nginx.status("/"), 201);
    drop(waiting);
    nginx.wait_for_log("client prematurely closed");
    redis.thaw();
    assert_eq!(retry(&nginx, &order("k")).json()["order"], 3);
}

#[test]
fn a_stored_quota_is_spent_once_and_does_not_refuse_the_replay() {
    let redis = Redis::start();
    let zones = "limit_id_zone $caller zone=daily:64k quota=2/1h store=fleet;
                 limit_id_zone $caller zone=burst:64k rate=1r/d store=fleet after_auth;";
    let http = zones.to_owned()
        + &gateway(
            "store=fleet",
            "limit_id zone=daily; limit_id zone=burst burst=5 nodelay;",
        );
    let nginx = shop(stored(&redis.url(), PATIENT, &http));
    let refusals = ["a", "a", "b", "b", "c", "a", "a"].map(|key| nginx.send(order(key)));
    assert_eq!(
        refusals.each_ref().map(Response::refused_by),
        [None, None, None, None, Some("daily"), None, Some("burst")]
    );
    assert_eq!(nginx.upstream().count(), 2);
}

#[test]
fn a_response_that_waits_for_its_store_outlasts_a_reload() {
    let redis = Redis::start();
    let config = stored(
        &redis.url(),
        "timeout=1s",
        &gateway("store=fleet lock_timeout=1s", ""),
    );
    let [mut nginx, other] = [(); 2].map(|()| shop(config.clone()));
    let request = order_at("/hold", "k");
    let mut first = nginx.begin_held(&request);
    redis.freeze();
    nginx.wait_for_log("is down");
    nginx.upstream().release();
    let first = first.response();
    nginx.reload();
    nginx.wait_for_log("a response stays on this node");
    assert_replays(&nginx.send(&request), &first);
    redis.thaw();
    wait_until("the record to reach the store", || {
        redis
            .keys()
            .iter()
            .any(|key| redis.cli(&["HEXISTS", key, "response"]) == "1")
    });
    other.wait_for_status(order("another"), 201);
    assert_replays(&other.send(&request), &first);
}
