//! Nodes whose secrets differ, in one store.

use super::{patient, start};
use limit_id_tests::redis::{Cluster, Redis, node};
use limit_id_tests::{Config, Nginx, wait_until};

const OTHER_SECRET: &str = "the secret of another fleet";

fn config(url: &str, own_zone: &str) -> Config {
    let http = format!(
        "limit_id_zone all zone=daily:64k quota=9/day store=fleet;
         limit_id_zone all zone={own_zone}:64k concurrent=9 store=fleet;
         limit_id_idempotency_zone $arg_u zone=orders:1m store=fleet;
         server {{ %listen%; location / {{ limit_id_api; }} }}"
    );
    node(&patient(url), &http).workers(2)
}

/// The zones that count apart, as the JSON and the metrics name them.
fn apart(nginx: &Nginx) -> (String, Vec<String>) {
    let metrics = nginx.send("/metrics");
    let series = metrics.text().lines().filter_map(|line| {
        line.strip_prefix("limit_id_store_other_secret")?
            .strip_suffix(" 1")
    });
    (
        nginx.send("/zones").json()["stores"][0]["other_secret"].to_string(),
        series.map(String::from).collect(),
    )
}

fn wait_until_named(nginx: &Nginx) {
    let series = ["daily", "orders"].map(|zone| format!("{{zone=\"{zone}\",store=\"fleet\"}}"));
    let expected = (r#"["daily","orders"]"#.to_owned(), series.to_vec());
    wait_until("both zones to be named", || apart(nginx) == expected);
}

#[test]
fn each_node_names_the_zones_that_count_apart_until_the_secrets_agree() {
    let redis = Redis::start();
    let here = start(config(&redis.url(), "ours"));
    let mut there = start(config(&redis.url(), "theirs").file("secret", OTHER_SECRET));
    for nginx in [&here, &there] {
        wait_until_named(nginx);
    }
    there.reload_with(config(&redis.url(), "ours"));
    for nginx in [&here, &there] {
        wait_until("no zone to be named", || apart(nginx).0 == "[]");
    }
    let line = "zone \"daily\" is also in use in store \"fleet\" under another \"limit_id_secret\"";
    assert_eq!(here.error_log().lines_with(line).len(), 1);
    assert!(here.error_log().lines_with("zone \"ours\"").is_empty());
}

#[test]
fn the_same_holds_on_a_cluster() {
    let cluster = Cluster::start();
    let here = start(config(&cluster.url(), "ours"));
    let _there = start(config(&cluster.url(), "theirs").file("secret", OTHER_SECRET));
    wait_until_named(&here);
}

#[test]
fn the_list_that_fleets_share_is_not_made_from_a_secret() {
    let entries = [(); 2].map(|()| {
        let redis = Redis::start();
        let _nginx = start(config(&redis.url(), "ours"));
        let listed = || redis.cli(&["ZRANGE", "limit_id:1:zones", "0", "-1"]);
        wait_until("the entry", || !listed().is_empty());
        listed()
    });
    assert_ne!(entries[0], entries[1]);
    assert!(entries.iter().all(|it| &it[16..] == ":daily:orders:ours"));
}
