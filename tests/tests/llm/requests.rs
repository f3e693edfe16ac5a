//! Which requests are metered, and what they hold.

use super::{held, spent, start, tokens};
use limit_id_tests::body::json;
use limit_id_tests::model::{CHAT, chat};
use limit_id_tests::{Reply, Request};
use serde_json::{Value, json};

/// What the zone shows as held while the upstream holds the call.
fn hold_of(limit: &str, lines: &str, request: Request) -> Value {
    let nginx = start(limit, lines);
    let _call = nginx.begin_held(request.header("Hold", "all"));
    held(&nginx)
}

#[test]
fn a_call_holds_its_input_and_its_most_output_but_never_more_than_the_limit() {
    let (tokens, line) = ("quota=9000/1h unit=tokens", "limit_id zone=z;");
    let gemini = json(
        "/v1beta/models/large:generateContent",
        r#"{"model":"small","generationConfig":{"maxOutputTokens":9}}"#,
    );
    for (limit, lines, request, expected) in [
        (
            tokens,
            line,
            chat(json!({"max_tokens": 50, "n": 2})),
            json!(104),
        ),
        (tokens, line, chat(json!({})), json!(4100)),
        (
            tokens,
            "limit_id zone=z; limit_id_llm max_output=10;",
            chat(json!({})),
            json!(14),
        ),
        (
            tokens,
            line,
            chat(json!({"max_tokens": 1_000_000})),
            json!(9000),
        ),
        (
            tokens,
            line,
            json("/v1/embeddings", r#"{"input":[1,2,3]}"#),
            json!(3),
        ),
        (
            tokens,
            "limit_id zone=z cost=77;",
            chat(json!({})),
            json!(77),
        ),
        (
            "quota=1/1h unit=usd",
            line,
            chat(json!({"max_tokens": 50})),
            json!(0.000_104),
        ),
        ("quota=1/1h unit=usd", line, gemini, json!(0.000_190)),
        (
            "quota=1/1h unit=usd",
            "limit_id zone=z cost=0.25;",
            chat(json!({})),
            json!(0.25),
        ),
    ] {
        assert_eq!(hold_of(limit, lines, request), expected, "{limit} {lines}");
    }
}

fn others() -> [Request; 4] {
    [
        json("/v1/images/generations", "{}"),
        json("/v1/responses", r#"{"background":true}"#),
        Request::new("PUT", CHAT).body("{}"),
        Request::websocket("/v1/realtime"),
    ]
}

#[test]
fn what_costs_nothing_passes_a_spent_budget_and_what_cannot_be_counted_is_refused() {
    let nginx = tokens("");
    assert_eq!(
        nginx.statuses(chat(json!({})).header("Uses", "10000 0"), 2),
        [200, 429]
    );
    nginx.upstream().reply_with(|_| Reply::ok());
    for free in [
        "/v1/models".into(),
        Request::new("DELETE", "/v1/files/a"),
        json("/v1/messages/count_tokens", "{"),
    ] {
        assert_eq!(nginx.status(free), 200);
    }
    for refusal in others().map(|request| nginx.send(request)) {
        assert_eq!(refusal.status, 400);
        assert!(
            refusal.json()["error"]["message"]
                .as_str()
                .unwrap()
                .contains("cannot count")
        );
    }
    assert_eq!(
        nginx.send("/limits/zones/z").json()["llm"]["calls"]["other_refused"],
        4
    );
}

#[test]
fn with_other_pass_or_in_a_dry_run_that_goes_through_uncharged_and_is_counted() {
    for lines in ["limit_id_llm other=pass;", "limit_id_dry_run on;"] {
        let nginx = tokens(lines);
        nginx.upstream().reply_with(|_| Reply::ok());
        assert_eq!(others().map(|request| nginx.status(request)), [200; 4]);
        assert_eq!(
            (
                &nginx.send("/limits/zones/z").json()["llm"]["calls"]["other_passed"],
                spent(&nginx)
            ),
            (&json!(4), json!(0))
        );
    }
}

#[test]
fn a_call_that_cannot_be_read_or_priced_is_refused_with_the_cause() {
    let nginx = start(
        "quota=1/1h unit=usd",
        "limit_id zone=z; limit_id_llm max_body=1k;",
    );
    for (request, status, words) in [
        (
            json(CHAT, r#"{"model":"small","model":"large"}"#),
            400,
            "\"model\" more than once",
        ),
        (chat(json!({"max_tokens": "5"})), 400, "\"max_tokens\""),
        (
            chat(json!({"model": "a \"new\" one"})),
            400,
            r#"model "a \x22new\x22 one" has no token prices"#,
        ),
        (json(CHAT, "{}"), 400, "names no model"),
        (json(CHAT, "{"), 400, "malformed JSON"),
        (Request::new("POST", CHAT), 400, "not a JSON object"),
        (
            chat(json!({"user": "a".repeat(2000)})).chunked(100),
            413,
            "1024 bytes",
        ),
        (
            chat(json!({})).header("Content-Encoding", "gzip"),
            415,
            "compressed",
        ),
    ] {
        let refusal = nginx.send(request);
        assert_eq!(refusal.status, status);
        assert!(
            refusal.json()["detail"].as_str().unwrap().contains(words),
            "{}",
            refusal.text()
        );
    }
    assert_eq!((nginx.upstream().count(), spent(&nginx)), (0, json!(0.0)));
}
