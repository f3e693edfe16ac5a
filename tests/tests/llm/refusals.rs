//! What a refusal by a zone with `unit=` says.

use super::{start, tokens};
use limit_id_tests::model::chat;
use limit_id_tests::{Request, assert_counts_down_from};
use serde_json::json;

fn capped(cap: u64) -> Request {
    chat(json!({"max_tokens": cap}))
}

#[test]
fn a_spent_budget_says_so_in_the_words_that_sdks_show() {
    let nginx = start(
        "quota=0.50/1h unit=usd",
        "limit_id zone=z; add_header Left $limit_id_remaining_z always;",
    );
    assert_eq!(
        nginx
            .send(capped(1).header("Uses", "500000 0"))
            .header("Left"),
        Some("0.499994")
    );
    let refusal = nginx.send(capped(1));
    let error = &refusal.json()["error"];
    assert!(
        error["message"]
            .as_str()
            .unwrap()
            .starts_with("The quota \"z\" ($0.50 an hour) is spent. It resets in")
    );
    assert_eq!([&error["type"], &error["code"]], ["insufficient_quota"; 2]);
    assert_eq!(
        (refusal.number("retry-after-ms") + 999) / 1000,
        refusal.number("Retry-After")
    );
    assert_counts_down_from(3600, refusal.number("Retry-After"));
    assert_eq!(refusal.header("X-Should-Retry"), Some("false"));
    let policy = refusal.policy("RateLimit-Policy", "z");
    assert_eq!(
        (policy.integer("q"), policy.string("qu")),
        (Some(500_000), Some("micro_usd"))
    );
    assert_eq!(refusal.policy_names("RateLimit"), ["z"]);
}

#[test]
fn a_budget_that_is_too_small_for_the_cap_says_how_much_is_left() {
    let nginx = tokens("");
    assert_eq!(nginx.status(capped(1).header("Uses", "9000 500")), 200);
    let message = nginx.send(capped(600)).json()["error"]["message"].to_string();
    assert!(
        message.contains("has 500 tokens left, and this call needs 604 tokens"),
        "{message}"
    );
    assert_eq!(nginx.status(capped(496)), 200);
}

#[test]
fn a_rate_allows_a_periods_worth_at_once_and_then_tells_the_true_wait() {
    let nginx = start("rate=1000r/10s unit=tokens", "limit_id zone=z;");
    assert_eq!(
        nginx.statuses(capped(96).header("Uses", "500 0"), 2),
        [200, 200]
    );
    let refusal = nginx.exhaust(capped(96).header("Uses", "100 0"));
    assert_eq!(refusal.json()["error"]["code"], "rate_limit_exceeded");
    std::thread::sleep(std::time::Duration::from_millis(
        refusal.number("retry-after-ms") as u64 + 10,
    ));
    assert_eq!(nginx.status(capped(96)), 200);
}
