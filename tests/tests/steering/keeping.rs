//! What an operator has set outlasts reloads and restarts.

use super::{http, passed, rows, set, succeed, user, write};
use limit_id_tests::Nginx;
use serde_json::json;

fn site(size: &str, more: &str) -> String {
    http(
        &format!("{size} quota=2/1h ban=1h report_size={size} {more}"),
        "limit_id zone=z;",
    )
}

#[test]
fn all_survives_a_resize_a_config_without_the_api_and_a_restart() {
    let mut nginx = Nginx::start(site("64k", "state=z.state"));
    assert_eq!(
        set(&nginx, "a", json!({"limit": "blocked", "note": "é"}))["survives_restart"],
        true
    );
    set(&nginx, "gone", json!({"limit": "blocked"}));
    succeed(&nginx, write("POST", "b", "/credit", r#"{"amount": 3}"#));
    assert_eq!(passed(&nginx, user("c")), 2);
    nginx.restart();
    succeed(&nginx, write("DELETE", "gone", "/override", ""));
    nginx.reload_with(site("1m", "state=z.state").replace("write=on", ""));
    assert_eq!(nginx.status(user("a")), 403);
    nginx.restart();
    assert_eq!(
        rows(&nginx, "overrides", &["label", "limit", "note"]),
        ["user:a blocked é"]
    );
    assert_eq!(
        [
            rows(&nginx, "bans", &["label"]),
            rows(&nginx, "zones/z/keys", &["label"])
        ],
        [["user:c"]; 2]
    );
    assert_eq!(
        (nginx.status(user("a")), passed(&nginx, user("b"))),
        (403, 5)
    );
}

#[test]
fn the_answer_says_when_a_restart_would_end_an_override() {
    let answer = set(
        &Nginx::start(site("64k", "state=off")),
        "a",
        json!({"limit": "off"}),
    );
    assert!(
        answer["survives_restart"] == false
            && answer["warning"].as_str().unwrap().contains("state=")
    );
}

#[test]
fn a_size_that_would_lose_overrides_fails_the_reload_and_is_logged_at_a_restart() {
    let mut nginx = Nginx::start(site("1m", "state=z.state"));
    nginx.allow_fault("too small for all its overrides");
    let blocks = (0..600).map(|n| write("PUT", n, "/override", r#"{"limit": "blocked"}"#));
    assert_eq!(nginx.connect().count_status(200, blocks), 600);
    assert!(!nginx.try_reload_with(site("32k", "state=z.state")));
    assert_eq!(nginx.connect().count_status(403, (0..600).map(user)), 600);
    nginx.restart_with(site("32k", "state=z.state"));
    assert!(
        nginx
            .error_log()
            .lines_with("too small for all its overrides")
            .iter()
            .any(|line| line.contains("[error]"))
    );
}
