//! What a node says of its own health, and figures that must be true for the page to be.

use crate::fleet::wait_until_up;
use limit_id_tests::redis::{Redis, node};
use limit_id_tests::{Nginx, Reply, Request, wait_for, wait_until, wait_within};
use serde_json::Value;

fn site(http: &str, location: &str) -> String {
    format!(
        "{http}
         server {{
             %listen%;
             location / {{ {location} }}
             location /limits/ {{ limit_id_api write=on; }}
         }}"
    )
}

fn flood(nginx: &Nginx, keys: u64) {
    let paths = (0..keys).map(|n| format!("/?k={n}"));
    nginx.connect().count_status(200, paths);
}

fn finding(nginx: &Nginx, subject: &str, check: &str) -> Option<Value> {
    let health = nginx.send("/limits/health").json();
    let mut findings = health["findings"].as_array().unwrap().iter();
    findings
        .find(|it| it["subject"] == subject && it["check"] == check)
        .cloned()
}

#[track_caller]
fn assert_in_trouble(nginx: &Nginx, subject: &str, check: &str) {
    let found = wait_for(&format!("trouble with {check} of {subject}"), || {
        finding(nginx, subject, check).filter(|it| it["severity"] == "trouble")
    });
    assert!(
        found["text"].as_str().unwrap().contains("has no room"),
        "{found}"
    );
    let series = format!("limit_id_health{{subject=\"{subject}\",check=\"{check}\"}} 2\n");
    assert!(nginx.send("/limits/metrics").text().contains(&series));
    assert_eq!(
        nginx.send("/limits/zones").json()["health"]["status"],
        "trouble"
    );
}

#[test]
fn every_table_of_a_zone_is_watched_and_a_larger_size_ends_its_trouble_at_once() {
    let config = |size: &str| {
        let zones = format!(
            "limit_id_zone $arg_k zone=plain:{size} quota=9/1h report_size={size};
             limit_id_zone all zone=many:{size} quota=99999/1h distinct=$arg_k;"
        );
        site(
            &zones,
            "limit_id zone=plain; limit_id zone=many; empty_gif;",
        )
    };
    let mut nginx = Nginx::start(config("64k"));
    assert_eq!(finding(&nginx, "many", "values"), None);
    flood(&nginx, 4000);
    let areas = [("plain", "keys"), ("plain", "report"), ("many", "values")];
    for (zone, area) in areas {
        assert_in_trouble(&nginx, zone, area);
    }
    assert_eq!(finding(&nginx, "many", "keys"), None);
    nginx.reload_with(config("2m"));
    for (zone, area) in areas {
        assert_eq!(finding(&nginx, zone, area), None);
    }
}

#[test]
fn a_full_list_of_confirmed_credentials_is_trouble() {
    let http = "limit_id_key $caller authorization ip confirm=32k;
                limit_id_zone $caller zone=z:64k quota=99999/1h;";
    let nginx = Nginx::start(site(
        http,
        "limit_id zone=z; limit_id_confirm $caller; empty_gif;",
    ));
    let requests = (0..2000).map(|n| Request::get("/").bearer(&format!("token-{n}")));
    nginx.connect().count_status(200, requests);
    assert_in_trouble(&nginx, "$caller", "confirmed");
}

#[test]
fn a_nodes_full_copy_of_a_stored_zone_is_trouble_until_its_keys_expire() {
    let redis = Redis::start();
    let zones = "limit_id_zone $arg_k zone=long:32k quota=9/1h store=fleet;
                 limit_id_zone $arg_k zone=brief:32k quota=9/3s store=fleet;";
    let config = site(zones, "limit_id zone=long; limit_id zone=brief; empty_gif;");
    let nginx = node(&format!("{} timeout=30s", redis.url()), &config).start();
    wait_until_up(&nginx);
    flood(&nginx, 2000);
    assert_in_trouble(&nginx, "long", "seen");
    wait_within(10, "the expired copies to be swept", || {
        let areas = nginx.send("/limits/health").json()["areas"].take();
        let mut areas = areas.as_array().unwrap().iter();
        areas.any(|it| it["subject"] == "brief" && it["area"] == "seen" && it["used"] == 0)
            && finding(&nginx, "brief", "seen").is_none()
    });
}

#[test]
fn an_idempotency_zone_that_answers_503_is_in_trouble() {
    let nginx = Nginx::start(site(
        "limit_id_idempotency_zone $arg_k zone=orders:256k max_response=16k;",
        "limit_id_idempotency zone=orders; proxy_pass http://%upstream%;",
    ));
    nginx
        .upstream()
        .reply_with(|_| Reply::ok().body("x".repeat(4000)));
    let order = |n| Request::post(&format!("/?k={n}"), "").header("Idempotency-Key", "1");
    assert!((0..500).any(|n| nginx.status(order(n)) == 503));
    assert_in_trouble(&nginx, "orders", "records");
}

#[test]
fn a_dry_run_of_a_queue_tells_how_many_it_would_refuse_and_how_long_the_rest_would_wait() {
    let redis = Redis::start();
    let config = site(
        "limit_id_zone all zone=here:1m concurrent=2;
         limit_id_zone all zone=stored:1m concurrent=2 store=fleet;",
        "limit_id zone=here queue=1h max_queue=3 dry_run;
         limit_id zone=stored queue=1h max_queue=3 dry_run;
         proxy_pass http://%upstream%;",
    );
    let nginx = node(&format!("{} timeout=30s", redis.url()), &config).start();
    wait_until_up(&nginx);
    nginx.upstream().reply_with(|_| Reply::ok().held());
    let running = Vec::from_iter((0..30).map(|_| nginx.begin_held("/")));
    // They must last for longer than it takes them all to end.
    std::thread::sleep(std::time::Duration::from_secs(2));
    drop(running);
    for zone in ["here", "stored"] {
        let queue = wait_for("all to end", || {
            let queue = nginx.send(format!("/limits/zones/{zone}")).json()["dry_run_queue"].take();
            let count = |ending| queue["waits"][ending].as_u64().unwrap();
            (count("served") + count("displaced") == 28).then_some(queue)
        });
        assert!(
            (15..28).contains(&queue["waits"]["displaced"].as_u64().unwrap()),
            "{queue}"
        );
        assert!(queue["wait_seconds"].as_f64() > Some(0.5), "{queue}");
    }
}

#[test]
fn no_check_has_two_series() {
    let redis = Redis::start();
    let config = site(
        "limit_id_key $caller authorization ip;
         limit_id_key $known cookie=session ip confirm=64k store=fleet;
         limit_id_zone $caller zone=a:64k quota=9/month anchor=$arg_d warn=80% report_size=64k store=fleet;
         limit_id_zone $known zone=b:64k quota=9/1h ban=1h distinct=$arg_v store=fleet;
         limit_id_zone $caller zone=c:64k quota=$arg_plan unit=tokens;
         limit_id_zone all zone=d:1m concurrent=2;",
        "limit_id zone=a; limit_id zone=b; limit_id zone=d queue=1s;
         limit_id_confirm $known; proxy_pass http://%upstream%;",
    );
    let mut nginx = node(&redis.url(), &config).start();
    nginx.reload_with(node(
        &redis.url(),
        &config.replace("d:1m", "d:2m").replace("c:64k", "c:1m"),
    ));
    let metrics = nginx.send("/limits/metrics").text().to_string();
    let mut series = std::collections::BTreeSet::new();
    for line in metrics
        .lines()
        .filter(|it| it.starts_with("limit_id_health"))
    {
        assert!(series.insert(line.split(' ').next()), "{line}");
    }
    for check in [
        "outbox",
        "holds",
        "queue",
        "new_bans",
        "revoked",
        "rejections",
        "plans",
    ] {
        assert!(metrics.contains(&format!("check=\"{check}\"")), "{check}");
    }
}

#[test]
fn a_400_and_a_500_have_their_causes() {
    let nginx = Nginx::start(site(
        "limit_id_key $k $arg_k required; limit_id_zone $k zone=z:64k quota=$arg_plan;",
        "limit_id zone=z; empty_gif;",
    ));
    assert_eq!(nginx.statuses("/?plan=1/day", 2), [400; 2]);
    assert_eq!(nginx.status("/?k=a&plan=lots"), 500);
    wait_until("the causes", || {
        let causes = nginx.send("/limits/zones/z").json()["rejected_for"].take();
        causes["bad_request"] == 2 && causes["error"] == 1
    });
}
