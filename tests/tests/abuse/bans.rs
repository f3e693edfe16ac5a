use super::{forgive, in_both, start, start_stored};
use limit_id_tests::redis::Redis;
use limit_id_tests::{Request, in_parallel, wait_until};
use std::thread::sleep;
use std::time::Duration;

#[test]
fn the_first_refusal_shuts_the_key_out_and_says_so_everywhere() {
    in_both(
        1,
        "$caller zone=z:64k rate=1r/m ban=10m",
        "limit_id zone=z cost=$arg_n;",
        |nginx| {
            assert_eq!(nginx.statuses("/?n=1", 7)[..2], [200, 429]);
            let refusal = nginx.send("/?n=0");
            assert_eq!(
                (refusal.header("X-RateLimit-Type"), refusal.header("Type")),
                (Some("ban"), Some("ban"))
            );
            assert_eq!(refusal.json()["limit_type"], "ban");
            limit_id_tests::assert_counts_down_from(600, refusal.number("Retry-After"));
            assert_eq!(
                nginx
                    .error_log()
                    .lines_with("banning for 600s by zone \"z\", client: 127.0.0.1,")
                    .len(),
                1
            );
            assert!(
                nginx
                    .send("/limits/metrics")
                    .text()
                    .contains("limit_id_bans_total{zone=\"z\",result=\"started\"} 1\n")
            );
            assert_eq!(nginx.status("/?n=1&u=other"), 200);
            forgive(nginx);
            assert_eq!(nginx.status("/?n=1"), 200);
        },
    );
}

#[test]
fn each_further_ban_doubles_and_retry_after_outlasts_it() {
    in_both(
        1,
        "$caller zone=z:64k quota=1/1s ban=1s..1m",
        "limit_id zone=z;",
        |nginx| {
            for seconds in [1, 2] {
                assert_eq!(nginx.status("/"), 200);
                let refusal = nginx.exhaust("/");
                assert_eq!(refusal.number("Retry-After"), seconds);
                sleep(Duration::from_secs(seconds as u64));
            }
            assert_eq!(nginx.status("/"), 200);
        },
    );
}

#[test]
fn workers_that_race_start_one_ban_and_a_longer_limit_sets_the_wait() {
    in_both(
        3,
        "$caller zone=z:64k quota=5/1h ban=10m..1d",
        "limit_id zone=z;",
        |nginx| {
            assert_eq!(
                in_parallel(8, |_| nginx.connect().count_status(200, ["/"; 9]))
                    .iter()
                    .sum::<usize>(),
                5
            );
            assert_eq!(nginx.error_log().lines_with("banning for").len(), 1);
            limit_id_tests::assert_counts_down_from(3600, nginx.send("/").number("Retry-After"));
        },
    );
}

#[test]
fn a_flood_lifts_no_ban_and_past_their_room_the_limit_still_holds() {
    let mut nginx = start("$caller zone=z:64k quota=1/1h ban=1d", "limit_id zone=z;");
    nginx.allow_fault("give it more memory");
    assert_eq!(nginx.statuses("/", 2), [200, 429]);
    assert_eq!(
        nginx
            .connect()
            .count_status(429, (0..4000).map(|n| format!("/?u={}", n / 2))),
        2000
    );
    assert_eq!(nginx.send("/").header("Type"), Some("ban"));
    nginx.wait_for_log("no room for another ban");
    let bans = nginx.send("/limits/zones").json()["zones"][0]["bans"].take();
    assert!(
        bans["no_room"].as_u64() > Some(0) && bans["started"].as_u64() > Some(900),
        "{bans}"
    );
}

#[test]
fn a_dry_run_logs_the_ban_and_refuses_nothing() {
    let nginx = start(
        "$caller zone=z:64k quota=1/1h ban=1d",
        "limit_id zone=z dry_run;",
    );
    assert_eq!(nginx.statuses("/", 3), [200; 3]);
    nginx.wait_for_log("banning for 86400s, dry run, by zone \"z\"");
}

#[test]
fn a_ban_holds_on_every_node_and_through_an_outage_until_it_is_forgiven() {
    let mut redis = Redis::start();
    let [here, there] = [(); 2].map(|()| {
        start_stored(
            &redis,
            1,
            "$caller zone=z:64k quota=1/1s ban=1h",
            "limit_id zone=z;",
        )
    });
    here.exhaust("/");
    here.exhaust("/?u=a");
    assert_eq!(there.send("/").header("Type"), Some("ban"));
    assert_eq!(
        there.status(Request::new("DELETE", "/limits/zones/z/keys/user:a")),
        200
    );
    wait_until("the pardon", || here.status("/?u=a") == 200);
    redis.kill();
    sleep(Duration::from_millis(1100));
    assert_eq!((there.status("/"), here.status("/?u=a")), (429, 200));
}

#[test]
fn the_manuals_fail2ban_filter_finds_a_ban_and_not_a_dry_runs() {
    let manual =
        std::fs::read_to_string(limit_id_tests::repository_root().join("docs/operations.md"))
            .unwrap();
    let filter = manual
        .lines()
        .find_map(|line| line.strip_prefix("failregex = "))
        .unwrap();
    for (dry_run, found) in [("", "127.0.0.2\n"), ("dry_run", "")] {
        let mut nginx = start(
            "$caller zone=z:64k quota=1/1h ban=1d",
            &format!("limit_id zone=z {dry_run};"),
        );
        nginx.statuses(
            Request::get("/?u=a,client:127.0.0.9,").from_address("127.0.0.2"),
            3,
        );
        nginx.stop();
        let mut fail2ban = std::process::Command::new("fail2ban-regex");
        fail2ban
            .args(["--out", "ip"])
            .arg(nginx.dir().join("error.log"))
            .arg(filter);
        assert_eq!(crate::real_clients::output_of(&mut fail2ban), found);
    }
}

#[test]
fn a_ban_that_a_node_starts_alone_outlasts_the_outage() {
    let mut redis = Redis::start();
    let nginx = start_stored(
        &redis,
        1,
        "$caller zone=z:64k quota=1/1s ban=1h",
        "limit_id zone=z;",
    );
    redis.kill();
    nginx.exhaust("/");
    redis.restart();
    sleep(Duration::from_millis(1100));
    crate::fleet::wait_until_up(&nginx);
    assert_eq!(nginx.send("/").header("Type"), Some("ban"));
    forgive(&nginx);
    assert_eq!(nginx.status("/"), 200);
}
