//! A change of the configuration loses no count and doubles none.

use limit_id_tests::redis::{Redis, node};
use limit_id_tests::{Config, Nginx, Request, wait_until};

fn http(zone: &str) -> String {
    format!(
        "limit_id_key $caller $arg_k;
         map $arg_plan $plan {{ default 100/1h; }}
         limit_id_zone $caller zone=z:{zone};
         server {{
             %listen%;
             location / {{ limit_id zone=z; empty_gif; }}
             location /hold {{ limit_id zone=z cost=10 settle=$arg_cost; proxy_pass http://%upstream%; }}
             location /limits/ {{ limit_id_api write=on; }}
         }}"
    )
}

fn spent(nginx: &Nginx, key: &str) -> u64 {
    let standing = nginx
        .send(format!("/limits/zones/z/keys/user:{key}"))
        .json();
    standing["spent"]
        .as_u64()
        .unwrap_or_else(|| panic!("{standing}"))
}

#[test]
fn a_full_zone_loses_no_key_to_restarts_or_to_growing() {
    let site = |size: &str| http(&format!("{size} quota=1/1h on_full=refuse"));
    let mut nginx = Nginx::start(site("256k"));
    let count = |nginx: &Nginx, status| {
        nginx
            .connect()
            .count_status(status, (0..15_000).map(|n| format!("/?k={n}")))
    };
    let live = count(&nginx, 200);
    assert!(live > 14_000);
    let keys =
        |nginx: &Nginx| nginx.send("/limits/zones").json()["zones"][0]["keys"]["live"].take();
    for size in ["256k", "256k", "272k"] {
        nginx.restart_with(site(size));
        assert_eq!(keys(&nginx), live, "{size}");
    }
    nginx.reload_with(site("300k"));
    assert_eq!(count(&nginx, 429), live);
}

#[test]
fn what_draining_workers_settle_reaches_a_resized_zone_once() {
    for limit in [
        "quota=100/1h",
        "quota=$plan",
        "quota=100/1h sliding",
        "rate=1r/h",
    ] {
        let site = |size: &str| {
            http(&format!("{size} {limit}")).replace(
                "limit_id zone=z",
                if limit.starts_with("rate") {
                    "limit_id zone=z burst=99 nodelay"
                } else {
                    "limit_id zone=z"
                },
            )
        };
        let mut nginx = Config::new(site("64k")).workers(2).start();
        let held = ["a&cost=25", "b&cost=1", "c&cost=30"]
            .map(|it| nginx.begin_held(format!("/hold?k={it}")));
        nginx.reload_with(site("128k"));
        nginx.reload_with(site("256k"));
        assert_eq!(nginx.statuses("/?k=a", 2), [200; 2]);
        assert_eq!(
            nginx.status(Request::new("DELETE", "/limits/zones/z/keys/user:c")),
            200
        );
        nginx.upstream().release();
        for mut connection in held {
            assert_eq!(connection.response().status, 200);
        }
        wait_until("the old workers to exit", || nginx.child_pids().len() == 2);
        for _ in 0..2 {
            assert_eq!(
                ["a", "b", "c"].map(|key| spent(&nginx, key)),
                [27, 1, 20],
                "{limit}"
            );
            nginx.restart();
        }
    }
}

#[test]
fn removing_sliding_keeps_all_of_the_window() {
    for restarts in [false, true] {
        let mut nginx = Nginx::start(http("64k quota=100/8s sliding state=z"));
        for _ in 0..3 {
            assert_eq!(nginx.statuses("/?k=a", 2), [200; 2]);
            std::thread::sleep(std::time::Duration::from_secs(1));
        }
        let fixed = http("64k quota=100/8s state=z");
        if restarts {
            nginx.restart_with(fixed);
        } else {
            nginx.reload_with(fixed);
        }
        assert_eq!(spent(&nginx, "a"), 6);
    }
}

#[test]
fn a_store_can_go_and_come_back_over_restarts() {
    for state in ["", "state=z"] {
        let redis = Redis::start();
        let store = format!("{} timeout=30s on_error=deny", redis.url());
        let site = |more: &str| node(&store, &http(&format!("64k quota=100/1h {state} {more}")));
        let mut nginx = site("").start();
        let mut total = 0;
        for more in [
            "store=fleet",
            "",
            "",
            "store=fleet",
            "store=fleet",
            "",
            "store=fleet",
        ] {
            nginx.wait_for_status("/?k=a", 200);
            total += 1;
            nginx.restart_with(site(more));
            nginx.wait_for_status("/?k=probe", 200);
            assert_eq!(spent(&nginx, "a"), total, "{state} {more}");
        }
    }
}

#[test]
fn a_refund_during_an_outage_and_a_resize_lands_though_its_charge_has_moved() {
    let mut redis = Redis::start();
    let store = redis.url();
    let site = |size: &str| node(&store, &http(&format!("{size} quota=100/1h store=fleet")));
    redis.kill();
    let mut nginx = site("64k").start();
    let mut held = nginx.begin_held("/hold?k=a&cost=3");
    nginx.reload_with(site("128k"));
    nginx.upstream().release();
    assert_eq!(held.response().status, 200);
    drop(held);
    wait_until("the old worker to exit", || nginx.child_pids().len() == 2);
    redis.restart();
    nginx.wait_for_status("/limits/zones/z/keys/user:a", 200);
    wait_until("the count", || spent(&nginx, "a") == 3);
}

#[test]
fn a_zone_that_a_reload_removes_is_saved_for_its_return() {
    let mut nginx = Nginx::start(http("64k quota=100/1h"));
    assert_eq!(nginx.statuses("/?k=a", 3), [200; 3]);
    nginx.reload_with("server { %listen%; }");
    wait_until("the old worker to exit", || nginx.child_pids().len() == 1);
    nginx.reload_with(http("64k quota=100/1h"));
    assert_eq!(spent(&nginx, "a"), 3);
}

#[test]
fn a_refund_after_a_pardon_cancels_no_later_count() {
    let mut redis = Redis::start();
    redis.kill();
    let nginx = node(&redis.url(), &http("64k quota=100/1h store=fleet")).start();
    let key = "/limits/zones/z/keys/user:a";
    let mut held = nginx.begin_held("/hold?k=a&cost=0");
    redis.restart();
    nginx.wait_for_status(key, 200);
    assert_eq!(spent(&nginx, "a"), 10);
    nginx.wait_for_status(Request::new("DELETE", key), 200);
    nginx.upstream().release();
    assert_eq!(held.response().status, 200);
    assert_eq!(spent(&nginx, "a"), 0);
    redis.freeze();
    wait_until("the store to count as down", || {
        nginx.status("/?k=probe");
        nginx.send("/limits/zones").json()["stores"][0]["up"] == false
    });
    assert_eq!(nginx.statuses("/?k=a", 3), [200; 3]);
    redis.thaw();
    nginx.wait_for_status(key, 200);
    assert_eq!(spent(&nginx, "a"), 3);
}
