//! A store that is frozen, killed, restarted, full or flushed: `on_error` applies, and nginx
//! recovers by itself.

use limit_id_tests::redis::{Cluster, Redis, node};
use limit_id_tests::{Nginx, Reply, wait_until};

use super::{DOWN, one_node, race, start, wait_until_up};

const QUOTA: &str = "limit_id_zone $arg_k zone=z:64k quota=2/1h store=fleet;
                     server {
                         %listen%;
                         location /      { limit_id zone=z refund=5xx; proxy_pass http://%upstream%; }
                         location /trial { limit_id zone=z dry_run; empty_gif; }
                         location /free  { empty_gif; }
                     }";

/// `on_error`, and the statuses of three requests during a failure.
const POLICIES: [(&str, [u16; 3]); 4] = [
    ("", [200, 200, 429]),
    ("on_error=local", [200, 200, 429]),
    ("on_error=allow", [200, 200, 200]),
    ("on_error=deny", [503, 503, 503]),
];

fn assert_uses_the_store(nginx: &Nginx, redis: &Redis) {
    let mut fresh_keys = 0..;
    redis.cli(&["FLUSHALL"]);
    wait_until("the store to be used", || {
        let calls = redis.script_calls();
        nginx.status(format!("/?k=new{}", fresh_keys.next().unwrap())) == 200
            && redis.script_calls() > calls
    });
}

fn assert_on_error_applies(fail: fn(&mut Redis), mend: fn(&mut Redis)) {
    let mut redis = Redis::start();
    let nodes = POLICIES.map(|(on_error, _)| {
        start(node(
            &format!("{} timeout=500ms {on_error}", redis.url()),
            QUOTA,
        ))
    });
    fail(&mut redis);
    for (nginx, (on_error, statuses)) in nodes.iter().zip(POLICIES) {
        assert_eq!(nginx.statuses("/?k=a", 3), statuses, "{on_error}");
        assert_eq!(nginx.statuses("/trial?k=b", 3), [200; 3]);
        assert_eq!(nginx.status("/free"), 200);
        nginx.wait_for_log(DOWN);
    }
    mend(&mut redis);
    nodes
        .iter()
        .for_each(|nginx| assert_uses_the_store(nginx, &redis));
}

#[test]
fn a_frozen_store_follows_on_error_until_it_thaws() {
    assert_on_error_applies(|redis| redis.freeze(), |redis| redis.thaw());
}

#[test]
fn a_killed_store_follows_on_error_until_it_restarts() {
    assert_on_error_applies(Redis::kill, Redis::restart);
}

#[test]
fn a_store_out_of_memory_follows_on_error_until_it_has_room() {
    assert_on_error_applies(
        |redis| drop(redis.cli(&["CONFIG", "SET", "maxmemory", "1"])),
        |redis| drop(redis.cli(&["CONFIG", "SET", "maxmemory", "0"])),
    );
}

#[test]
fn nginx_starts_and_reloads_while_its_store_is_down() {
    let mut redis = Redis::start();
    redis.kill();
    let mut nginx = node(&redis.url(), QUOTA).start();
    assert_eq!(nginx.statuses("/?k=a", 2), [200, 200]);
    assert!(nginx.wait_for_log(DOWN).contains("refused"));
    nginx.reload();
    assert_eq!(nginx.status("/?k=a"), 429);
    redis.restart();
    assert_uses_the_store(&nginx, &redis);
}

#[test]
fn a_worker_that_cannot_start_its_thread_says_so_counts_alone_and_does_not_spin() {
    let redis = Redis::start();
    // No address space has room for such a stack.
    let mut nginx = node(&redis.url(), QUOTA)
        .main(&format!("env RUST_MIN_STACK={};", 1_u64 << 60))
        .start();
    nginx.allow_fault("cannot use any store");
    nginx.wait_for_log("cannot use any store");
    assert_eq!(nginx.statuses("/?k=a", 3), [200, 200, 429]);
    let status = format!("/proc/{}/status", nginx.worker_pids()[0]);
    wait_until("the worker to sleep", || {
        std::fs::read_to_string(&status)
            .unwrap()
            .contains("State:\tS")
    });
}

#[test]
fn requests_stop_waiting_for_a_store_that_is_down() {
    let redis = Redis::start();
    let nginx = start(node(
        &format!("{} timeout=1s on_error=allow", redis.url()),
        QUOTA,
    ));
    redis.freeze();
    nginx.wait_for_log(DOWN);
    assert_eq!(nginx.statuses("/?k=a", 20), [200; 20]);
    redis.thaw();
    wait_until_up(&nginx);
    assert_eq!(redis.script_calls(), 0);
    assert!(!nginx.error_log().contains("a call failed"));
}

#[test]
fn deny_says_when_to_retry_and_charges_nothing() {
    let mut redis = Redis::start();
    let nginx = one_node(
        &redis.url(),
        "limit_id_zone all zone=stored:64k quota=9/1h store=fleet;
         limit_id_zone all zone=local:64k  rate=1r/h;
         server { %listen%; location / { limit_id zone=stored; limit_id zone=local; empty_gif; } }",
    );
    redis.kill();
    let response = nginx.send("/");
    assert_eq!((response.status, response.number("Retry-After")), (503, 1));
    assert!(
        response.json()["detail"]
            .as_str()
            .unwrap()
            .contains("\"stored\"")
    );
    nginx.wait_for_log(DOWN);
    redis.restart();
    wait_until_up(&nginx);
    assert_eq!(nginx.statuses("/", 2), [200, 429]);
}

#[test]
fn a_charge_made_on_the_node_is_refunded_there() {
    let mut redis = Redis::start();
    redis.kill();
    let nginx = node(&redis.url(), QUOTA).start();
    nginx.upstream().reply_with(|_| Reply::status(500));
    assert_eq!(nginx.statuses("/?k=a", 4), [500; 4]);
}

#[test]
fn one_failed_store_leaves_a_request_all_or_nothing_with_another() {
    let (redis, mut failed) = (Redis::start(), Redis::start());
    failed.kill();
    let http = format!(
        "limit_id_store failed {};
         limit_id_zone all    zone=a:64k quota=3/1h store=fleet;
         limit_id_zone $arg_k zone=b:64k quota=1/1h store=failed;
         server {{ %listen%; location / {{ limit_id zone=a; limit_id zone=b; empty_gif; }} }}",
        failed.url()
    );
    let nginx = one_node(&redis.url(), &http);
    let statuses = ["1", "1", "1", "2", "3", "4"].map(|key| nginx.status(format!("/?k={key}")));
    assert_eq!(statuses, [200, 429, 429, 200, 200, 429]);
}

#[test]
fn a_leased_zone_falls_back_and_recovers_too() {
    let mut redis = Redis::start();
    let http = "limit_id_zone all zone=z:64k quota=1000/1h store=fleet lease;
                server { %listen%; location / { limit_id zone=z; empty_gif; } }";
    let nodes = [start(node(&format!("{} timeout=30s", redis.url()), http))];
    assert_eq!(race(&nodes, 300, |_| "/".into()), 300);
    redis.kill();
    let passed = race(&nodes, 2000, |_| "/".into());
    assert!((700..800).contains(&passed), "{passed}");
    nodes[0].wait_for_log(DOWN);
    redis.restart();
    wait_until_up(&nodes[0]);
    assert_eq!(race(&nodes, 200, |_| "/".into()), 200);
}

#[test]
fn flushed_scripts_cost_no_request_and_no_count() {
    let redis = Redis::start();
    let nginx = one_node(&redis.url(), QUOTA);
    for status in [200, 200, 429] {
        assert_eq!(redis.cli(&["SCRIPT", "FLUSH"]), "OK");
        assert_eq!(nginx.status("/?k=a"), status);
    }
}

/// Its calls take seconds of processor time, and must all end within the store's timeout.
#[test]
fn alone_calls_past_the_queues_bound_fail_at_once() {
    // On a cluster each value is a call, so 256 such requests fill the queue.
    let cluster = Cluster::start();
    let nginx = one_node(
        &cluster.url(),
        "limit_id_key $key arg=k;
         limit_id_zone $key zone=z:64k quota=9999/1h store=fleet;
         server { %listen%; location / { limit_id zone=z; empty_gif; } }",
    );
    let path: String = (0..64).fold("/?".into(), |path, value| format!("{path}k={value}&"));
    assert_eq!(nginx.status(path.as_str()), 200);
    cluster.servers.iter().for_each(Redis::freeze);
    let mut clients: Vec<_> = (0..260).map(|_| nginx.begin(path.as_str())).collect();
    assert!(
        nginx.wait_for_lines("access.log", 5)[1..]
            .iter()
            .all(|line| line.contains(" 503 "))
    );
    nginx.wait_for_log("too many calls are waiting");
    cluster.servers.iter().for_each(Redis::thaw);
    assert_eq!(
        clients
            .iter_mut()
            .map(|client| client.response().status)
            .filter(|&status| status == 200)
            .count(),
        256
    );
}
