//! A report's `used` only grows, and a report that may lack anything says so.

use super::{http, in_both, passed, rows, set, start, stored, succeed, user, write};
use crate::fleet::wait_until_up;
use limit_id_tests::redis::{Network, Redis, Relay, node};
use limit_id_tests::{Config, Nginx, Request, wait_until};
use serde_json::json;

const ZONE: &str = "1m quota=99999/1h report_size=1m";
const LINES: &str = "limit_id zone=z;";

/// Each row as its label, `spent` and `used`.
#[track_caller]
pub fn wait_for_report(nginx: &Nginx, expected: &[&str], is_incomplete: bool) {
    wait_until(&format!("{expected:?}, {is_incomplete}"), || {
        let page = nginx.send("/limits/zones/z/keys");
        let row = |key: &serde_json::Value| {
            let label = key["label"].as_str().unwrap();
            format!("{label} {} {}", key["spent"], key["used"])
        };
        page.status == 200 && {
            let page = page.json();
            let keys = page["keys"].as_array().unwrap().iter();
            keys.map(row).eq(expected.iter().copied()) && page["incomplete"] == is_incomplete
        }
    });
}

fn spend(nginx: &Nginx, name: &str, count: usize) {
    let requests = (0..count).map(|_| user(name));
    assert_eq!(nginx.connect().count_status(200, requests), count);
}

fn fleet_node(url: &str, on_error: &str, lines: &str) -> Nginx {
    let store = format!("{url} timeout=30s on_error={on_error}");
    let nginx = node(&store, &http(&format!("{ZONE} store=fleet"), lines)).start();
    wait_until_up(&nginx);
    nginx
}

#[test]
fn forgiving_and_credit_leave_what_was_used() {
    for window in ["2/1h", "2/1h sliding", "$plan"] {
        let zone = format!("64k quota={window} report_size=64k");
        in_both(&zone, LINES, |nginx| {
            assert_eq!(passed(nginx, user("a")), 2);
            succeed(nginx, write("DELETE", "a", "", ""));
            wait_for_report(nginx, &["user:a 0 2"], false);
            succeed(nginx, write("POST", "a", "/credit", r#"{"amount": 1}"#));
            assert_eq!(passed(nginx, user("a")), 3);
            wait_for_report(nginx, &["user:a 3 5"], false);
        });
    }
}

#[test]
fn a_large_stored_report_is_complete_from_its_start() {
    let redis = Redis::start();
    let http = http("1m quota=9/1h report_size=512m store=fleet", LINES);
    let nginx = node(&format!("{} timeout=30s", redis.url()), &http).start();
    wait_until_up(&nginx);
    spend(&nginx, "a", 1);
    wait_for_report(&nginx, &["user:a 1 1"], false);
}

#[test]
fn the_previous_window_tells_what_was_forgiven() {
    in_both("64k quota=9/5s report_size=64k", LINES, |nginx| {
        spend(nginx, "a", 3);
        wait_until("the row", || {
            rows(nginx, "zones/z/keys", &["used"]) == ["3"]
        });
        succeed(nginx, write("DELETE", "a", "", ""));
        wait_until("the window's end", || {
            rows(nginx, "zones/z/keys?window=previous", &["spent", "used"]) == ["0 3"]
        });
    });
}

#[test]
fn many_requests_share_a_call_to_the_report() {
    let redis = Redis::start();
    let nginx = stored(&redis.url(), ZONE, LINES).start();
    let (before, start) = (redis.script_calls(), std::time::Instant::now());
    spend(&nginx, "a", 3000);
    let (calls, seconds) = (redis.script_calls() - before, start.elapsed().as_secs());
    assert!(calls < 3000 + 60 * (seconds + 2), "{calls} in {seconds} s");
    wait_for_report(&nginx, &["user:a 3000 3000"], false);
}

#[test]
fn a_report_is_incomplete_while_a_node_is_cut_off_and_then_has_all_once() {
    for (on_error, row) in [("local", "user:a 25 25"), ("allow", "user:a 5 25")] {
        let redis = Redis::start();
        let relay = Relay::to(&redis);
        let lines = "limit_id zone=z settle=$http_cost refund=404;";
        let [here, there] = [redis.url(), relay.url()].map(|it| fleet_node(&it, on_error, lines));
        spend(&there, "a", 5);
        wait_for_report(&there, &["user:a 5 5"], false);
        relay.set(Network::IsCut);
        spend(&there, "a", 10);
        assert_eq!(there.status(user("a").header("Cost", "10")), 200);
        wait_for_report(&here, &["user:a 5 5"], true);
        relay.set(Network::Works);
        wait_for_report(&here, &[row], false);
    }
}

#[test]
fn requests_made_while_the_store_restarts_reach_the_report() {
    let mut redis = Redis::with("appendonly yes\nappendfsync always");
    let nodes = [(); 2].map(|()| fleet_node(&redis.url(), "local", LINES));
    let mut total = 0;
    for _ in 0..3 {
        std::thread::scope(|scope| {
            for nginx in &nodes {
                let mut connection = nginx.connect();
                let requests = (0..400).map(|_| user("a"));
                scope.spawn(move || assert_eq!(connection.count_status(200, requests), 400));
            }
            redis.restart();
        });
        total += 800;
        wait_for_report(&nodes[0], &[&format!("user:a {total} {total}")], false);
    }
}

#[test]
fn a_store_that_has_lost_rows_makes_the_report_incomplete() {
    for left in [&[][..], &["user:a 1 1"]] {
        let mut redis = Redis::start();
        let nginx = fleet_node(&redis.url(), "deny", LINES);
        spend(&nginx, "a", 1);
        wait_for_report(&nginx, &["user:a 1 1"], false);
        if !left.is_empty() {
            assert_eq!(redis.cli(&["SAVE"]), "OK");
        }
        spend(&nginx, "b", 2);
        wait_for_report(&nginx, &["user:b 2 2", "user:a 1 1"], false);
        redis.restart();
        wait_for_report(&nginx, left, true);
        wait_for_report(&fleet_node(&redis.url(), "deny", LINES), left, true);
    }
}

#[test]
fn a_report_that_begins_in_mid_window_is_incomplete_also_after_a_restart() {
    let redis = Redis::start();
    for store in ["", "store=fleet"] {
        let config = |report| {
            let zone = format!("64k quota=9/1h state=z.state {report} {store}");
            node(&format!("{} timeout=30s", redis.url()), &http(&zone, LINES))
        };
        let mut nginx = config("").start();
        spend(&nginx, "a", 2);
        nginx.reload_with(config("report_size=64k"));
        spend(&nginx, "a", 1);
        wait_for_report(&nginx, &["user:a 3 1"], true);
        nginx.restart();
        wait_for_report(&nginx, &["user:a 3 1"], true);
    }
}

#[test]
fn a_report_that_comes_back_with_its_old_rows_is_incomplete() {
    let config = |report| {
        let zone = format!("64k quota=9/1h state=z.state {report}");
        Config::new(http(&zone, LINES))
    };
    let mut nginx = config("report_size=64k").start();
    spend(&nginx, "a", 2);
    nginx.reload();
    nginx.restart();
    wait_for_report(&nginx, &["user:a 2 2"], false);
    nginx.restart_with(config(""));
    spend(&nginx, "a", 1);
    nginx.reload_with(config("report_size=64k"));
    wait_for_report(&nginx, &["user:a 3 2"], true);
}

#[test]
fn a_report_that_comes_back_by_a_restart_is_incomplete() {
    let redis = Redis::start();
    for store in ["", "store=fleet"] {
        let config = |report| {
            let zone = format!("64k quota=99/1h {report} {store}");
            node(&format!("{} timeout=30s", redis.url()), &http(&zone, LINES))
        };
        let mut nginx = config("report_size=64k").start();
        spend(&nginx, "a", 4);
        wait_for_report(&nginx, &["user:a 4 4"], false);
        nginx.restart_with(config(""));
        spend(&nginx, "a", 4);
        nginx.restart_with(config("report_size=64k"));
        spend(&nginx, "a", 1);
        wait_for_report(&nginx, &["user:a 9 5"], true);
    }
}

#[test]
fn a_node_without_a_report_makes_that_of_its_fleet_incomplete() {
    let redis = Redis::start();
    let with = fleet_node(&redis.url(), "deny", LINES);
    let without = stored(&redis.url(), "1m quota=99999/1h", LINES).start();
    spend(&with, "a", 4);
    wait_for_report(&with, &["user:a 4 4"], false);
    spend(&without, "a", 4);
    wait_for_report(&with, &["user:a 8 4"], true);
}

#[test]
fn a_report_that_starts_afresh_under_another_secret_is_incomplete() {
    for (state, by_reload) in [("", true), ("", false), ("state=z.state", true)] {
        let zone = http(&format!("{ZONE} {state}"), LINES);
        let mut nginx = Config::new(&zone).start();
        spend(&nginx, "a", 4);
        wait_for_report(&nginx, &["user:a 4 4"], false);
        let config = Config::new(format!("limit_id_secret %dir%/secret; {zone}"))
            .file("secret", "0123456789abcdef");
        if by_reload {
            nginx.reload_with(config);
        } else {
            nginx.restart_with(config);
        }
        spend(&nginx, "a", 1);
        wait_for_report(&nginx, &["user:a 1 1"], true);
    }
}

#[test]
fn a_report_without_a_file_is_incomplete_after_a_start() {
    let mut nginx = start(&format!("{ZONE} state=off"), LINES);
    spend(&nginx, "a", 4);
    nginx.restart();
    spend(&nginx, "a", 1);
    wait_for_report(&nginx, &["user:a 1 1"], true);
}

#[test]
fn adding_and_removing_a_store_counts_nothing_twice() {
    let redis = Redis::start();
    let config = |store| {
        let zone = format!("{ZONE} {store}");
        node(&format!("{} timeout=30s", redis.url()), &http(&zone, LINES))
    };
    let mut nginx = config("").start();
    for (round, store) in ["store=fleet", "", "store=fleet"].into_iter().enumerate() {
        spend(&nginx, "a", 2);
        nginx.reload_with(config(store));
        spend(&nginx, "a", 1);
        wait_until("the sum", || {
            rows(&nginx, "zones/z/keys", &["used"]) == [(3 * round + 3).to_string()]
        });
    }
}

#[test]
fn a_draining_worker_adds_to_what_its_successor_has_counted() {
    let config = |size| Config::new(http(&format!("1m quota=9/1h report_size={size}"), LINES));
    let mut nginx = config("64k").start();
    spend(&nginx, "a", 2);
    let mut held = nginx.begin_held(Request::get("/hold").header("User", "a"));
    nginx.reload_with(config("128k"));
    nginx.upstream().release();
    assert_eq!(held.response().status, 200);
    drop(held);
    spend(&nginx, "a", 3);
    wait_for_report(&nginx, &["user:a 6 6"], false);
}

#[test]
fn keys_can_be_sorted_by_their_share_of_their_limit() {
    in_both("64k quota=$plan report_size=64k", LINES, |nginx| {
        set(nginx, "large", json!({"limit": "100/1h"}));
        spend(nginx, "large", 9);
        spend(nginx, "small", 2);
        assert_eq!(passed(nginx, user("free").header("Plan", "free")), 12);
        let all = ["user:free 12 12", "user:large 9 9", "user:small 2 2"];
        wait_for_report(nginx, &all, false);
        let mut path = "/limits/zones/z/keys?sort=share&limit=1".to_owned();
        for label in ["user:small", "user:large", "user:free"] {
            let page = succeed(nginx, path);
            assert_eq!(page["keys"][0]["label"], label);
            let cursor = page["next_cursor"].as_str().unwrap_or_default();
            path = format!("/limits/zones/z/keys?sort=share&limit=1&cursor={cursor}");
        }
    });
}

#[test]
fn a_csv_is_a_download_that_says_it_is_utf_8() {
    let nginx = start(ZONE, LINES);
    spend(&nginx, "zoë", 2);
    wait_for_report(&nginx, &["user:zoë 2 2"], false);
    let csv = nginx.send("/limits/zones/z/keys?format=csv");
    assert_eq!(
        csv.header("Content-Disposition"),
        Some("attachment; filename=\"z.csv\"")
    );
    let text = csv.text();
    assert!(text.starts_with("\u{feff}zone,label,") && text.contains(",used\r\nz,\"user:zoë\","));
    assert!(text.ends_with(",2\r\n"));
}

#[test]
fn a_row_without_a_history_opens_with_its_count_as_used() {
    let redis = Redis::start();
    let nginx = stored(&redis.url(), ZONE, LINES).start();
    spend(&nginx, "a", 2);
    wait_for_report(&nginx, &["user:a 2 2"], false);
    // The head, the label and the numbers of two windows, and then zeros.
    let strip = "local field, row = unpack(redis.call('HGETALL', KEYS[1]))
        local at = 19 + 7 + 1
        for _ = 1, 6 + 5 do repeat at = at + 1 until row:byte(at) < 128 end
        redis.call('HSET', KEYS[1], field, row:sub(1, at) .. string.rep('\\0', 30))";
    let keys = redis.keys();
    let key = keys.iter().find(|key| key.ends_with(":report")).unwrap();
    assert_eq!(redis.cli(&["EVAL", strip, "1", key]), "");
    wait_for_report(&nginx, &["user:a 2 2"], false);
    spend(&nginx, "a", 1);
    wait_for_report(&nginx, &["user:a 3 3"], false);
}
