use super::{http, passed, rows, set, stored, succeed, user, write};
use crate::fleet::wait_until_up;
use limit_id_tests::redis::{Cluster, Network, Redis, Relay, node};
use limit_id_tests::{Nginx, wait_until, wait_within};
use serde_json::json;

const ZONE: &str = "1m quota=2/1h ban=1h report_size=1m";
const LINES: &str = "limit_id zone=z;";

fn on_every_node(url: &str) {
    let [here, mut there] = [(); 2].map(|()| stored(url, ZONE, LINES).start());
    let blocks = (0..450).map(|n| write("PUT", n, "/override", r#"{"limit": "blocked"}"#));
    assert_eq!(here.connect().count_status(200, blocks), 450);
    wait_within(1, "the other node", || {
        rows(&there, "overrides", &[]).len() == 450
    });
    succeed(&there, write("DELETE", "0", "/override", ""));
    wait_within(1, "the first node", || here.status(user(0)) == 200);
    there.restart();
    assert_eq!(
        there.connect().count_status(403, (0..450).rev().map(user)),
        449
    );

    assert_eq!(
        (here.status(user("a")), passed(&there, user("a"))),
        (200, 1)
    );
    wait_until("the fleet's lists", || {
        rows(&here, "zones/z/keys?min=1", &["spent"]) == ["2", "2"]
            && rows(&here, "bans", &["label"]) == ["user:a"]
    });
    succeed(&here, write("DELETE", "a", "", ""));
    assert_eq!(
        (
            rows(&there, "bans", &[]).len(),
            rows(&there, "zones/z/keys?min=1", &["label"])
        ),
        (0, vec!["user:0".into()])
    );
}

#[test]
fn changes_reach_every_node_and_a_node_that_starts_knows_them_at_once() {
    on_every_node(&Redis::start().url());
}

#[test]
fn the_same_holds_on_a_cluster() {
    on_every_node(&Cluster::start().url());
}

#[test]
fn a_write_that_fails_has_no_effect_when_the_store_wakes() {
    let redis = Redis::start();
    let nginx = node(
        &format!("{} timeout=1s", redis.url()),
        &http(&format!("{ZONE} store=fleet"), LINES),
    )
    .start();
    wait_until_up(&nginx);
    assert_eq!(passed(&nginx, user("a")), 2);
    redis.freeze();
    let writes = [
        write("DELETE", "a", "", ""),
        write("PUT", "a", "/override", r#"{"limit": "off"}"#),
    ];
    assert_eq!(
        writes
            .map(|it| nginx.begin(it))
            .map(|mut it| it.response().status),
        [503; 2]
    );
    redis.thaw();
    nginx.wait_for_status("/limits/zones/z/keys/user:a", 200);
    let key = succeed(&nginx, "/limits/zones/z/keys/user:a");
    assert!(
        key["spent"] == 2 && key["override"].is_null() && key["ban"].is_object(),
        "{key}"
    );
}

#[test]
fn a_node_brings_its_overrides_to_a_new_store_and_to_one_that_restarts_empty() {
    let mut redis = Redis::start();
    let mut nginx = Nginx::start(node(&redis.url(), &http(ZONE, LINES)));
    set(&nginx, "a", json!({"limit": "blocked"}));
    nginx.reload_with(stored(&redis.url(), ZONE, LINES));
    stored(&redis.url(), ZONE, LINES)
        .start()
        .wait_for_status(user("a"), 403);
    redis.kill();
    assert_eq!(nginx.status(user("a")), 403);
    redis.restart();
    stored(&redis.url(), ZONE, LINES)
        .start()
        .wait_for_status(user("a"), 403);
}

#[test]
fn a_leased_keys_report_settles_on_what_it_used() {
    let redis = Redis::start();
    let nginx = stored(
        &redis.url(),
        "1m quota=99999/1h report_size=1m lease",
        LINES,
    )
    .start();
    assert_eq!(
        nginx
            .connect()
            .count_status(200, (0..500).map(|_| user("a"))),
        500
    );
    wait_until("the blocks to return", || {
        rows(&nginx, "zones/z/keys", &["spent"]) == ["500"]
    });
}

#[test]
fn nodes_agree_again_after_the_store_has_gone_back_to_an_older_save() {
    let mut redis = Redis::start();
    let [here, there] = [(); 2].map(|()| stored(&redis.url(), ZONE, LINES).start());
    set(&here, "saved", json!({"limit": "blocked"}));
    assert_eq!(redis.cli(&["SAVE"]), "OK");
    set(&here, "lost", json!({"limit": "blocked"}));
    there.wait_for_status(user("lost"), 403);
    let revision = |redis: &Redis| {
        redis.cli(&[
            "GET",
            redis.keys().iter().find(|key| key.ends_with(":r")).unwrap(),
        ])
    };
    let epoch = revision(&redis).split_once(' ').unwrap().0.to_owned();
    redis.restart();
    wait_until("a new epoch", || !revision(&redis).starts_with(&epoch));
    here.wait_for_status(
        write("PUT", "new", "/override", r#"{"limit": "blocked"}"#),
        200,
    );
    let late = stored(&redis.url(), ZONE, LINES).start();
    for nginx in [&here, &there, &late] {
        wait_until("all three", || rows(nginx, "overrides", &[]).len() == 3);
    }
}

#[test]
fn a_fresh_node_that_writes_first_hides_no_loss_of_the_stores() {
    let mut redis = Redis::start();
    let relay = Relay::to(&redis);
    let here = stored(&relay.url(), ZONE, LINES).start();
    set(&here, "saved", json!({"limit": "blocked"}));
    assert_eq!(redis.cli(&["SAVE"]), "OK");
    set(&here, "lost", json!({"limit": "blocked"}));
    here.wait_for_status(user("lost"), 403);
    relay.set(Network::IsCut);
    redis.restart();
    let fresh = stored(&redis.url(), ZONE, LINES).start();
    set(&fresh, "first", json!({"limit": "blocked"}));
    set(&fresh, "second", json!({"limit": "blocked"}));
    relay.set(Network::Works);
    for nginx in [&here, &fresh] {
        wait_until("all four", || rows(nginx, "overrides", &[]).len() == 4);
    }
}

/// Makes each call for a page of changes fail, so that no copy is ever complete.
fn stall_copies(redis: &Redis) {
    let keys = redis.keys();
    let changes = keys.iter().find(|key| key.ends_with("overrides:changes"));
    assert_eq!(redis.cli(&["SET", changes.unwrap(), "no sorted set"]), "OK");
}

#[test]
fn a_node_that_has_no_copy_yet_passes_no_blocked_key() {
    let redis = Redis::start();
    let here = stored(&redis.url(), ZONE, LINES).start();
    set(&here, "blocked", json!({"limit": "blocked"}));
    set(&here, "raised", json!({"limit": "5/1h"}));
    succeed(&here, write("POST", "paid", "/credit", r#"{"amount": 1}"#));
    drop(here);
    stall_copies(&redis);
    let fresh = stored(&redis.url(), ZONE, LINES).start();
    assert_eq!(fresh.status(user("blocked")), 403);
    assert_eq!(
        ["raised", "paid", "other"].map(|name| passed(&fresh, user(name))),
        [5, 3, 2]
    );
}

#[test]
fn a_new_node_waits_only_for_the_stores_of_a_requests_zones_and_then_follows_on_error() {
    let (healthy, hung) = (Redis::start(), Redis::start());
    hung.freeze();
    let start = |options| {
        let http = format!(
            "limit_id_store hung {} {options};
             limit_id_zone all zone=near:64k quota=9/1h store=fleet;
             limit_id_zone all zone=far:64k quota=9/1h store=hung;
             server {{
                 %listen%;
                 location /near {{ limit_id zone=near; proxy_pass http://%upstream%; }}
                 location /far {{ limit_id zone=far; proxy_pass http://%upstream%; }}
             }}",
            hung.url()
        );
        node(&format!("{} timeout=30s", healthy.url()), &http).start()
    };
    // Longer than a client waits.
    assert_eq!(start("timeout=1m").status("/near"), 200);
    assert_eq!(start("timeout=1s on_error=deny").status("/far"), 503);
    assert_eq!(start("timeout=1s").status("/far"), 200);
}

fn wait_for_lists(nginx: &Nginx, spent: &[&str], banned: &[&str]) {
    wait_until("the lists", || {
        let mut bans = rows(nginx, "bans", &["label"]);
        bans.sort();
        rows(nginx, "zones/z/keys?min=0.5", &["label", "spent"]) == spent && bans == banned
    });
}

#[test]
fn the_report_and_the_list_of_bans_outlast_adding_and_removing_the_store() {
    let redis = Redis::start();
    let alone = || node(&redis.url(), &http(ZONE, LINES));
    let [mut here, mut there] = [(); 2].map(|()| alone().start());
    assert_eq!(passed(&here, user("a")), 2);
    assert_eq!(
        (there.status(user("a")), there.status(user("b"))),
        (200, 200)
    );
    for nginx in [&mut here, &mut there] {
        nginx.reload_with(stored(&redis.url(), ZONE, LINES));
    }
    wait_for_lists(&there, &["user:a 3", "user:b 1"], &["user:a"]);

    succeed(&here, write("DELETE", "a", "", ""));
    assert_eq!(passed(&here, user("c")), 2);
    wait_for_lists(&here, &["user:c 2", "user:b 1"], &["user:c"]);
    here.reload_with(alone());
    wait_for_lists(&here, &["user:c 2"], &["user:c"]);
}

#[test]
fn a_ban_that_starts_while_the_store_is_down_is_listed_when_it_is_back() {
    let mut redis = Redis::start();
    let http = http(&format!("{ZONE} store=fleet"), LINES);
    let nginx = node(&format!("{} timeout=30s", redis.url()), &http).start();
    wait_until_up(&nginx);
    redis.kill();
    assert_eq!(passed(&nginx, user("a")), 2);
    redis.restart();
    nginx.wait_for_status("/limits/bans", 200);
    wait_until("the ban", || rows(&nginx, "bans", &["label"]) == ["user:a"]);
    assert_eq!(succeed(&nginx, "/limits/bans")["incomplete"], false);
}
