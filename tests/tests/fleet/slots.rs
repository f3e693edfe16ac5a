//! `concurrent` across nodes.

use limit_id_tests::redis::Redis;
use limit_id_tests::{Signal, wait_until, wait_within};

use super::{one_node, three_nodes, wait_until_up};

const TWO_SLOTS: &str = "limit_id_zone all zone=z:64k concurrent=2 store=fleet;
                         server { %listen%; location / { limit_id zone=z; proxy_pass http://%upstream%; } }";

#[test]
fn slots_are_shared_and_return_as_requests_end() {
    let redis = Redis::start();
    let nodes = three_nodes(&redis.url(), TWO_SLOTS);
    let mut held = [nodes[0].begin_held("/hold"), nodes[1].begin_held("/hold")];
    let refusal = nodes[2].send("/");
    assert_eq!((refusal.status, refusal.number("Retry-After")), (429, 1));
    assert_ne!(redis.cli(&["PTTL", &redis.keys()[0]]), "-1");
    nodes[0].upstream().release();
    assert_eq!(held[0].response().status, 200);
    nodes[2].wait_for_status("/", 200);
    drop(held);
    wait_until("the key to go", || redis.keys().is_empty());
}

#[test]
fn a_killed_nodes_slot_returns_while_a_longer_live_request_keeps_its_own() {
    let redis = Redis::start();
    let [mut live, mut killed, _] = three_nodes(&redis.url(), TWO_SLOTS);
    // With a second worker, one could still remember a refusal after the other has passed a
    // request.
    let other = one_node(&redis.url(), TWO_SLOTS);
    let _long = live.begin_held("/hold");
    // A worker that drains after a reload must go on holding it too.
    live.reload();
    let _lost = killed.begin_held("/hold");
    killed.kill();
    assert_eq!(other.status("/"), 429);
    wait_within(12, "the dead node's slot", || other.status("/") == 200);

    wait_until("that request's slot", || {
        redis.cli(&["ZSCORE", &redis.keys()[0], "total"]) == "-1"
    });
    let _second = other.begin_held("/hold");
    assert_eq!(other.status("/"), 429);
}

#[test]
fn a_fast_shutdown_releases_its_slots() {
    let redis = Redis::start();
    let nginx = one_node(&redis.url(), TWO_SLOTS);
    let _held = nginx.begin_held("/hold");
    nginx.signal(Signal::TERM);
    wait_until("the release", || {
        redis
            .cli(&["INFO", "commandstats"])
            .contains("cmdstat_zrem:")
    });
    assert!(redis.keys().is_empty());
}

#[test]
fn a_restarted_store_learns_of_the_slots_that_are_held() {
    let mut redis = Redis::start();
    let nginx = one_node(&redis.url(), TWO_SLOTS);
    let _held = [nginx.begin_held("/hold"), nginx.begin_held("/hold")];
    redis.restart();
    let held = || {
        redis
            .keys()
            .first()
            .map(|key| redis.cli(&["ZSCORE", key, "total"]))
    };
    wait_within(4, "the heartbeats", || held().as_deref() == Some("-2"));
    wait_until_up(&nginx);
    assert_eq!(nginx.status("/"), 429);
}
