//! Parts, values and bans over a reload, a resize, a restart and an outage of the store.

use super::{http, login, passed, start_stored, start_with};
use limit_id_tests::redis::Redis;
use limit_id_tests::{Config, Nginx};
use std::thread::sleep;
use std::time::Duration;

#[test]
fn all_of_them_outlast_a_reload_a_resize_and_a_restart() {
    let config = |size: &str| {
        let zones = format!(
            "$caller zone=z:{size} quota=4/1h distinct=$account state=%dir%/values;
             limit_id_zone $caller zone=ban:{size} quota=1/1s ban=1h state=%dir%/ban"
        );
        Config::new(http(
            &zones,
            "limit_id zone=z; location /ban { limit_id zone=ban; empty_gif; }",
        ))
    };
    let mut nginx = start_with(config("64k"));
    assert_eq!(passed(&nginx, 2, |n| login(n, 200)), 2);
    nginx.exhaust("/ban");
    sleep(Duration::from_millis(1100));
    let check = |nginx: &Nginx| {
        assert_eq!(
            (
                passed(nginx, 2, |n| login(n, 200)),
                nginx.send("/ban").header("Type")
            ),
            (2, Some("ban"))
        );
        assert_eq!(
            nginx.send("/limits/zones/z/keys/ip:127.0.0.1").json()["spent"],
            2
        );
    };
    for size in ["64k", "256k"] {
        nginx.reload_with(config(size));
        check(&nginx);
    }
    nginx.restart();
    check(&nginx);
}

#[test]
fn the_parts_of_a_window_are_kept_apart_through_all_that() {
    let config = |size| {
        Config::new(http(
            &format!("$caller zone=z:{size} quota=4/16s sliding state=%dir%/z"),
            "limit_id zone=z cost=$arg_n;",
        ))
    };
    let mut nginx = start_with(config("64k"));
    assert_eq!(nginx.status("/?n=2"), 200);
    sleep(Duration::from_millis(2100));
    assert_eq!(nginx.status("/?n=2"), 200);
    nginx.reload_with(config("256k"));
    nginx.restart();
    let [all, half] = ["/?n=4", "/?n=2"].map(|path| nginx.send(path).number("Retry-After"));
    assert!(all > half, "{all} {half}");
}

#[test]
fn a_window_goes_on_sliding_without_the_store_which_then_gets_its_parts() {
    let mut redis = Redis::start();
    let nginx = start_stored(
        &redis,
        1,
        "$caller zone=z:64k quota=5/1h sliding",
        "limit_id zone=z;",
    );
    assert_eq!(nginx.statuses("/", 2), [200; 2]);
    redis.kill();
    assert_eq!(nginx.statuses("/", 4), [200, 200, 200, 429]);
    // It comes back empty.
    redis.restart();
    let spent = || {
        Some(nginx.send("/limits/zones/z/keys/ip:127.0.0.1"))
            .filter(|it| it.status == 200)
            .map(|it| it.json()["spent"].clone())
    };
    limit_id_tests::wait_until("the parts", || spent() == Some(3.into()));
}
