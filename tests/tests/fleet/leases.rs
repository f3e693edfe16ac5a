//! `lease`: few round trips, never over the limit, and little allowance left unused.

use limit_id_tests::redis::Redis;
use limit_id_tests::{Reply, Signal, wait_within};

use super::{one_node, race, three_nodes};

const QUOTA: &str = "limit_id_zone all zone=z:64k quota=5000/1h store=fleet lease;
                     server { %listen%; location / { limit_id zone=z; empty_gif; } }";

/// The count in the store's one key, once no lease is out.
fn wait_until_settled_at(redis: &Redis, count: usize) {
    wait_within(1, "the leases to return", || {
        let value = redis.cli(&["GET", &redis.keys()[0]]);
        value.starts_with(&format!("{count} ")) && !value.contains(':')
    });
}

#[test]
fn a_leased_quota_is_nearly_used_up_and_never_exceeded() {
    let redis = Redis::start();
    let nodes = three_nodes(&redis.url(), QUOTA);
    let passed = race(&nodes, 18_000, |_| "/".into());
    assert!((4750..=5000).contains(&passed), "{passed}");
    assert!(
        redis.script_calls() < 1800,
        "{} calls",
        redis.script_calls()
    );
}

#[test]
fn a_leased_burst_is_nearly_used_up_and_never_exceeded() {
    let redis = Redis::start();
    let nodes = three_nodes(
        &redis.url(),
        "limit_id_zone all zone=z:64k rate=1r/h store=fleet lease;
         server { %listen%; location / { limit_id zone=z burst=1999 nodelay; empty_gif; } }",
    );
    let passed = race(&nodes, 6000, |_| "/".into());
    assert!((1900..=2000).contains(&passed), "{passed}");
}

#[test]
fn a_leased_rate_never_admits_more_than_its_burst_and_what_has_drained() {
    let redis = Redis::start();
    let nodes = three_nodes(
        &redis.url(),
        "limit_id_zone all zone=z:64k rate=500r/s store=fleet lease;
         server { %listen%; location / { limit_id zone=z burst=199 nodelay; empty_gif; } }",
    );
    let start = std::time::Instant::now();
    let passed = race(&nodes, 18_000, |_| "/".into());
    let allowed = 200 + start.elapsed().as_millis() as usize / 2 + 1;
    assert!((200..=allowed).contains(&passed), "{passed} of {allowed}");
}

#[test]
fn unused_allowance_returns_to_the_fleet() {
    let redis = Redis::start();
    let nodes = three_nodes(&redis.url(), QUOTA);
    assert_eq!(race(&nodes[..2], 1000, |_| "/".into()), 1000);
    wait_until_settled_at(&redis, 1000);
}

#[test]
fn a_worker_that_exits_returns_its_lease() {
    let redis = Redis::start();
    let mut nginx = one_node(&redis.url(), QUOTA);
    assert_eq!(nginx.connect().count_status(200, ["/"; 500]), 500);
    nginx.stop();
    wait_until_settled_at(&redis, 500);
}

#[test]
fn a_worker_that_was_stopped_until_its_lease_lapsed_pays_only_what_it_used() {
    let redis = Redis::start();
    let nginx = one_node(&redis.url(), QUOTA);
    let worker = nginx.worker_pids()[0];
    assert_eq!(nginx.connect().count_status(200, ["/"; 500]), 500);
    nginx.signal_process(worker, Signal::STOP);
    std::thread::sleep(std::time::Duration::from_millis(3500));
    nginx.signal_process(worker, Signal::CONT);
    wait_until_settled_at(&redis, 500);
}

#[test]
fn a_killed_nodes_lease_counts_as_used() {
    let redis = Redis::start();
    let (mut killed, other) = (one_node(&redis.url(), QUOTA), one_node(&redis.url(), QUOTA));
    assert_eq!(killed.connect().count_status(200, ["/"; 1000]), 1000);
    killed.kill();
    let passed = race(&[other], 5000, |_| "/".into());
    assert!((3500..=4000).contains(&passed), "{passed}");
}

#[test]
fn refunds_and_settlements_reach_a_leased_quota() {
    let redis = Redis::start();
    let nginx = one_node(
        &redis.url(),
        "limit_id_zone all zone=z:64k quota=5000/1h store=fleet lease;
         server {
             %listen%;
             location / { limit_id zone=z cost=2 settle=$arg_used refund=5xx; proxy_pass http://%upstream%; }
         }",
    );
    nginx
        .upstream()
        .reply_with(|request| Reply::status(if request.path == "/fail" { 500 } else { 200 }));
    let paths = ["/", "/fail", "/?used=1", "/?used=7"];
    assert_eq!(nginx.connect().count_status(200, paths.repeat(50)), 150);
    wait_until_settled_at(&redis, 50 * (2 + 1 + 7));
}

#[test]
fn another_limits_refusal_puts_a_leased_charge_back() {
    let redis = Redis::start();
    let nodes = three_nodes(
        &redis.url(),
        "limit_id_zone all       zone=shared:64k quota=5000/1h store=fleet lease;
         limit_id_zone $arg_user zone=user:64k   quota=100/1h  store=fleet;
         server { %listen%; location / { limit_id zone=shared; limit_id zone=user; empty_gif; } }",
    );
    assert_eq!(race(&nodes, 1500, |n| format!("/?user={}", n % 7)), 700);
    redis
        .keys()
        .iter()
        .filter(|key| key.contains(":user:"))
        .for_each(|key| drop(redis.cli(&["DEL", key])));
    wait_until_settled_at(&redis, 700);
}
