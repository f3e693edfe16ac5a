//! The API reads and forgives keys in the store, and reports the store's health.

use limit_id_tests::redis::{Redis, node};
use limit_id_tests::{Nginx, Request, assert_counts_down_from, wait_until};

use super::{
    DOWN, one_node, patient, pause, race, resume, start, wait_for_held_call, wait_until_up,
};

const HTTP: &str = "limit_id_key $user $arg_user authorization;
                    limit_id_zone $user zone=quota:64k  quota=2/1h   store=fleet;
                    limit_id_zone $user zone=rate:64k   rate=1r/h    store=fleet;
                    limit_id_zone $user zone=slots:64k  concurrent=5 store=fleet;
                    limit_id_zone $user zone=leased:64k quota=300/1h store=fleet lease;
                    server {
                        %listen%;
                        location /       { limit_id zone=quota; limit_id zone=rate burst=9 nodelay; empty_gif; }
                        location /hold   { limit_id zone=slots; proxy_pass http://%upstream%; }
                        location /leased { limit_id zone=leased; empty_gif; }
                        location /limits { limit_id_api write=on; }
                    }";

fn alice_in(zone: &str) -> String {
    format!("/limits/zones/{zone}/keys/user:alice")
}

fn forgive(nginx: &Nginx, zone: &str) -> u16 {
    nginx.status(Request::new("DELETE", &alice_in(zone)))
}

fn metric(nginx: &Nginx, series: &str) -> u64 {
    let metrics = nginx.send("/limits/metrics");
    metrics
        .text()
        .lines()
        .find_map(|line| line.strip_prefix(series)?.trim().parse().ok())
        .expect(series)
}

fn calls(nginx: &Nginx, result: &str) -> u64 {
    metric(
        nginx,
        &format!("limit_id_store_calls_total{{store=\"fleet\",result=\"{result}\"}}"),
    )
}

#[test]
fn any_node_tells_what_a_key_has_spent() {
    let redis = Redis::start();
    let (one, other) = (one_node(&redis.url(), HTTP), one_node(&redis.url(), HTTP));
    assert_eq!(other.send(alice_in("quota")).json()["spent"], 0);
    assert_eq!(one.statuses("/?user=alice", 3), [200, 200, 429]);
    let _held = one.begin_held("/hold?user=alice");
    let [quota, rate, slots] =
        ["quota", "rate", "slots"].map(|zone| other.send(alice_in(zone)).json());
    assert_eq!(
        [&quota["spent"], &rate["spent"], &slots["spent"]],
        [2, 2, 1]
    );
    assert_counts_down_from(3601, quota["clears_in"].as_i64().unwrap());
    assert_counts_down_from(7200, rate["clears_in"].as_i64().unwrap());

    assert_eq!(one.status(Request::get("/").bearer("token")), 200);
    assert_eq!(
        other
            .send(Request::post("/limits/zones/quota/lookup", "token"))
            .json()["spent"],
        1
    );
}

#[test]
fn a_forgiven_key_passes_at_once_on_that_node_and_soon_on_the_others() {
    let redis = Redis::start();
    let nodes = [
        start(node(&patient(&redis.url()), HTTP).workers(4)),
        one_node(&redis.url(), HTTP),
    ];
    // After a flood, every worker remembers the refusal.
    assert_eq!(race(&nodes, 2000, |_| "/?user=alice".into()), 2);
    for _ in 0..3 {
        assert_eq!(forgive(&nodes[0], "quota"), 200);
        assert_eq!(nodes[0].status("/?user=alice"), 200);
    }
    limit_id_tests::wait_within(1, "the other node", || {
        nodes[1].status("/?user=alice") == 200
    });
}

#[test]
fn a_leased_key_that_ran_dry_is_forgiven() {
    let redis = Redis::start();
    let nginx = one_node(&redis.url(), HTTP);
    let mut client = nginx.connect();
    assert_eq!(client.count_status(200, ["/leased?user=alice"; 400]), 300);
    assert_eq!(forgive(&nginx, "leased"), 200);
    assert_eq!(client.count_status(200, ["/leased?user=alice"; 400]), 300);
}

#[test]
fn a_refund_from_before_a_pardon_does_not_credit_the_next_window() {
    let redis = Redis::start();
    let nginx = one_node(
        &redis.url(),
        "limit_id_key $user $arg_user;
         limit_id_zone $user zone=quota:64k quota=1/1h store=fleet;
         server {
             %listen%;
             location /       { limit_id zone=quota; empty_gif; }
             location /hold   { limit_id zone=quota refund=200; proxy_pass http://%upstream%; }
             location /limits { limit_id_api write=on; }
         }",
    );
    let mut refunded = nginx.begin_held("/hold?user=alice");
    assert_eq!(
        (forgive(&nginx, "quota"), nginx.status("/?user=alice")),
        (200, 200)
    );
    nginx.upstream().release();
    assert_eq!(
        (refunded.response().status, nginx.status("/?user=alice")),
        (200, 429)
    );
}

#[test]
fn an_operator_may_leave_while_the_store_is_asked() {
    let redis = Redis::start();
    let nginx = one_node(&redis.url(), HTTP);
    pause(&redis);
    let leaving = nginx.begin(alice_in("quota"));
    wait_for_held_call(&redis);
    drop(leaving);
    nginx.wait_for_lines("access.log", 1);
    resume(&redis);
    assert_eq!(nginx.status(alice_in("quota")), 200);
}

#[test]
fn metrics_follow_the_stores_health_and_outlast_a_reload() {
    let mut redis = Redis::start();
    let mut nginx = one_node(&redis.url(), HTTP);
    let is_up = |nginx: &Nginx| metric(nginx, "limit_id_store_up{store=\"fleet\"}");
    assert_eq!(nginx.statuses("/?user=alice", 2), [200, 200]);
    assert_eq!((is_up(&nginx), calls(&nginx, "answered")), (1, 2));
    assert_eq!(
        nginx.send("/limits/zones").json()["zones"][0]["store"],
        "fleet"
    );

    redis.kill();
    nginx.wait_for_log(DOWN);
    assert_eq!(
        (nginx.status(alice_in("quota")), forgive(&nginx, "quota")),
        (503, 503)
    );
    assert_eq!((is_up(&nginx), calls(&nginx, "skipped")), (0, 2));

    redis.restart();
    nginx.reload();
    wait_until_up(&nginx);
    assert_eq!((is_up(&nginx), calls(&nginx, "answered")), (1, 2));
}

#[test]
fn a_call_that_times_out_is_counted() {
    let redis = Redis::start();
    let nginx = start(node(&format!("{} timeout=1s", redis.url()), HTTP));
    redis.freeze();
    assert_eq!(nginx.status("/?user=alice"), 200);
    wait_until("the count", || calls(&nginx, "timed_out") == 1);
}
