//! An override whose window is not the key's own.

use super::history::wait_for_report;
use super::{in_both, passed, rows, set, succeed, user, write};
use limit_id_tests::{Nginx, model, wait_until};
use serde_json::json;

const LINES: &str = "set $long 10/30d; limit_id zone=z;";

fn passed_of(nginx: &Nginx, count: usize) -> usize {
    nginx
        .connect()
        .count_status(200, (0..count).map(|_| user("a")))
}

/// As `spent` and `remaining`.
fn standing(nginx: &Nginx) -> String {
    let key = succeed(nginx, "/limits/zones/z/keys/user:a");
    format!("{} {}", key["spent"], key["remaining"])
}

fn end_override(nginx: &Nginx) -> serde_json::Value {
    succeed(nginx, write("DELETE", "a", "/override", ""))
}

#[test]
fn the_keys_own_window_has_all_that_was_spent_under_a_shorter_one() {
    for quota in ["10/30d", "$long", "10/30d sliding", "$long sliding"] {
        let zone = format!("64k quota={quota} report_size=64k");
        in_both(&zone, LINES, |nginx| {
            assert_eq!(passed_of(nginx, 11), 10, "{quota}");
            wait_for_report(nginx, &["user:a 10 10"], false);
            let answer = set(nginx, "a", json!({"limit": "30/7d"}));
            assert!(answer["warning"].is_null() && answer["remaining"] == 30);
            assert_eq!(passed_of(nginx, 32), 30, "{quota}");
            assert_eq!(standing(nginx), "30 0", "{quota}");
            wait_for_report(nginx, &["user:a 30 40"], false);
            assert_eq!(end_override(nginx)["spent"], 40, "{quota}");
            assert_eq!(nginx.status(user("a")), 429, "{quota}");
            assert_eq!(standing(nginx), "40 0", "{quota}");
            wait_for_report(nginx, &["user:a 40 40"], false);
        });
    }
}

#[test]
fn the_end_of_a_shorter_window_clears_nothing_of_the_keys_own() {
    for quota in ["10/30d", "$long"] {
        in_both(&format!("64k quota={quota}"), LINES, |nginx| {
            assert_eq!(passed_of(nginx, 4), 4);
            set(nginx, "a", json!({"limit": "1/1s"}));
            for _ in 0..2 {
                nginx.wait_for_status(user("a"), 200);
            }
            end_override(nginx);
            assert_eq!(passed_of(nginx, 9), 4, "{quota}");
        });
    }
}

#[test]
fn a_longer_window_starts_with_what_was_spent_and_forgiving_clears_both() {
    for quota in ["2/1h", "$plan", "2/1h sliding"] {
        in_both(&format!("64k quota={quota}"), LINES, |nginx| {
            assert_eq!(passed(nginx, user("a")), 2);
            assert_eq!(set(nginx, "a", json!({"limit": "5/7d"}))["remaining"], 3);
            assert_eq!(passed(nginx, user("a")), 3, "{quota}");
            succeed(nginx, write("DELETE", "a", "", ""));
            assert_eq!(passed(nginx, user("a")), 5, "{quota}");
            assert_eq!(end_override(nginx)["spent"], 5, "{quota}");
        });
    }
}

#[test]
fn refunds_and_settlements_reach_both_windows() {
    let lines = "limit_id zone=z cost=5 settle=$http_cost; limit_id_headers always;";
    in_both("64k quota=10/30d", lines, |nginx| {
        set(nginx, "a", json!({"limit": "30/7d"}));
        let response = nginx.send(user("a").header("Cost", "2"));
        assert!(
            response
                .header("RateLimit-Policy")
                .unwrap()
                .contains("q=30;")
        );
        wait_until("the settlement", || standing(nginx) == "2 28");
        end_override(nginx);
        wait_until("the key's own window", || standing(nginx) == "2 8");
    });
}

#[test]
fn a_ban_is_the_keys_whichever_window_has_started_it() {
    in_both("64k quota=10/30d ban=1h", LINES, |nginx| {
        set(nginx, "a", json!({"limit": "1/7d"}));
        assert_eq!(passed(nginx, user("a")), 1);
        wait_until("the ban", || rows(nginx, "bans", &["label"]) == ["user:a"]);
        end_override(nginx);
        assert_eq!(nginx.send(user("a")).header("Type"), Some("ban"));
        set(nginx, "a", json!({"limit": "9/1d"}));
        succeed(nginx, write("DELETE", "a", "", ""));
        end_override(nginx);
        assert_eq!(passed(nginx, user("a")), 10);
        set(nginx, "a", json!({"limit": "9/1d"}));
        let refusal = nginx.send(user("a"));
        assert_eq!(refusal.header("Type"), Some("ban"));
        assert!(refusal.text().contains("(10 "), "{}", refusal.text());
    });
}

#[test]
fn a_call_to_a_model_is_charged_in_both_windows() {
    let lines = "limit_id zone=z; limit_id_llm;";
    in_both(
        "64k quota=20/30d unit=tokens report_size=64k",
        lines,
        |nginx| {
            nginx.upstream().reply_with(model::reply);
            set(nginx, "a", json!({"limit": "34/7d"}));
            let call = model::chat(json!({"max_tokens": 5})).header("User", "a");
            assert_eq!(passed(nginx, call), 2);
            wait_for_report(nginx, &["user:a 34 34"], false);
            let key = end_override(nginx);
            assert!(key["spent"] == 34 && key["held"] == 0, "{key}");
        },
    );
}
