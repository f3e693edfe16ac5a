//! In a quota of over an hour, a call's cap is lowered to what its key has left.

use super::{held, in_every_place, spent, start, wait_until_it_stands_at};
use limit_id_tests::model::chat;
use limit_id_tests::{Nginx, Request, body};
use serde_json::{Value, json};

const FITTED: &str = "X-RateLimit-Max-Output";

fn capped(cap: u64) -> Request {
    chat(json!({"max_tokens": cap}))
}

fn daily(lines: &str) -> Nginx {
    start("quota=10000/day unit=tokens", lines)
}

fn latest_body(nginx: &Nginx) -> Value {
    serde_json::from_slice(&nginx.upstream().requests().pop().unwrap().body).unwrap()
}

fn spend(nginx: &Nginx, tokens: u64) {
    let call = capped(1).header("Uses", &format!("{tokens} 0"));
    assert_eq!(nginx.status(call), 200);
}

#[test]
fn the_cap_is_lowered_to_what_is_unspent() {
    in_every_place("quota=0.01/day unit=usd", "", |nginx| {
        // 4 tokens of input at a millionth, and output at two. Each call uses 22 millionths.
        for (cap, spent) in [(4998, 0.000_022), (4987, 0.000_044)] {
            assert_eq!(nginx.send(capped(64_000)).number(FITTED), cap);
            assert_eq!(latest_body(nginx)["max_tokens"], cap);
            wait_until_it_stands_at(nginx, spent, 0);
        }
        assert_eq!(nginx.send(capped(4976)).header(FITTED), None);
        assert_eq!(latest_body(nginx)["max_tokens"], 4976);
    });
}

#[test]
fn the_cap_is_for_each_choice_and_fits_the_tightest_zone_and_the_others_hold_no_more() {
    let nginx = start(
        "quota=1000000/month unit=tokens; limit_id_zone all zone=tight:64k quota=3004/day unit=tokens",
        "limit_id zone=z; limit_id zone=tight;",
    );
    let call = chat(json!({"max_tokens": 64_000, "n": 3}));
    let mut call = nginx.begin_held(call.header("Hold", "all"));
    assert_eq!(held(&nginx), 3004);
    nginx.upstream().release();
    assert_eq!(call.response().number(FITTED), 1000);
}

#[test]
fn a_call_without_a_cap_holds_max_output_or_the_models_own_and_gets_a_cap_only_to_fit() {
    for (line, model, hold) in [
        ("", "small", 4100),
        ("", "known", 8004),
        ("limit_id_llm max_output=500;", "known", 504),
    ] {
        let nginx = daily(&format!("limit_id zone=z; {line}"));
        let _call = nginx.begin_held(chat(json!({"model": model})).header("Hold", "all"));
        assert_eq!(held(&nginx), hold);
        assert_eq!(latest_body(&nginx)["max_completion_tokens"], Value::Null);
    }
    let nginx = daily("limit_id zone=z;");
    spend(&nginx, 9000);
    assert_eq!(nginx.send(chat(json!({}))).number(FITTED), 996);
    assert_eq!(latest_body(&nginx)["max_completion_tokens"], 996);
}

#[test]
fn the_cap_fits_the_dearest_model_that_the_request_names() {
    let mut nginx = start("quota=0.01/day unit=usd", "limit_id zone=z;");
    nginx.allow_fault("no price for a fallback");
    let send = |path: &str, name: &str, value: Value| {
        let call = json!({"model": "small", "max_tokens": 1000, name: value});
        nginx.send(body::json(path, call.to_string()).header("Uses", "0 0"))
    };
    for path in ["/v1/messages", "/v1/chat/completions"] {
        for (name, value) in [
            ("fallbacks", json!([{"model": "known"}, {"model": "large"}])),
            ("fallbacks", json!(["large"])),
            ("models", json!(["unlisted", "large", "small"])),
            ("tools", json!([{"type": "advisor", "model": "large"}])),
        ] {
            // The budget pays for 500 of its tokens, less the input.
            let cap = send(path, name, value).number(FITTED);
            assert!((490..500).contains(&cap), "{path} {name}: {cap}");
        }
        let schema = json!([{"name": "f", "input_schema": {"model": "large"}}]);
        let response = send(path, "tools", schema);
        assert_eq!((response.status, response.header(FITTED)), (200, None));
        assert_eq!(send(path, "models", json!(vec!["small"; 33])).status, 400);
    }
    nginx.wait_for_log("no price for a fallback");
}

#[test]
fn no_figure_is_too_large_to_be_refused() {
    let nginx = daily("limit_id zone=z;");
    for call in [
        json!({"max_tokens": 1e30, "thinking": {"budget_tokens": 1e30}}),
        json!({"max_tokens": 1e30, "n": 1e30}),
    ] {
        assert_eq!(nginx.status(chat(call)), 429);
    }
    assert_eq!(
        nginx.send(chat(json!({"max_tokens": 1e30}))).number(FITTED),
        9996
    );
}

#[test]
fn a_call_that_would_be_left_too_little_is_refused() {
    let nginx = daily("limit_id zone=z;");
    spend(&nginx, 8000);
    let thinking = |budget: u64| {
        let call = json!({"model": "small", "max_tokens": 9000, "thinking": {"type": "enabled", "budget_tokens": budget}});
        body::json("/v1/messages", call.to_string()).header("Uses", "1 0")
    };
    assert_eq!(
        [2000, 1500].map(|it| nginx.status(thinking(it))),
        [429, 200]
    );

    spend(&nginx, 1739);
    assert_eq!(
        nginx
            .send(capped(9000).header("Uses", "1 0"))
            .number(FITTED),
        256
    );
    let message = nginx.send(capped(9000)).json()["error"]["message"].to_string();
    assert!(
        message.contains("has 259 tokens left, and this call needs 260 tokens"),
        "{message}"
    );
    assert_eq!(nginx.status(capped(255)), 200);
}

#[test]
fn a_call_that_may_not_be_edited_is_refused_and_a_dry_run_edits_nothing() {
    let signed = capped(20_000).header("Content-Digest", "sha-256=:x:");
    assert_eq!(daily("limit_id zone=z;").status(signed), 429);
    for lines in [
        "limit_id zone=z; limit_id_llm fit=off;",
        "limit_id zone=z cost=20000;",
    ] {
        assert_eq!(daily(lines).status(capped(20_000)), 429, "{lines}");
    }
    let nginx = daily("limit_id zone=z dry_run;");
    assert_eq!(nginx.send(capped(20_000)).header(FITTED), None);
    assert_eq!(
        (latest_body(&nginx)["max_tokens"].take(), spent(&nginx)),
        (json!(20_000), json!(17))
    );
}

#[test]
fn a_rate_or_a_short_quota_fits_nothing() {
    for limit in ["quota=10000/hour", "rate=10000r/d"] {
        let nginx = start(&format!("{limit} unit=tokens"), "limit_id zone=z;");
        let response = nginx.send(capped(20_000));
        assert_eq!((response.status, response.header(FITTED)), (200, None));
    }
}

fn following(model: &str) -> Request {
    let call = json!({"model": model, "previous_response_id": "resp_1", "input": "Go on."});
    body::json("/v1/responses", call.to_string())
}

#[test]
fn unseen_input_holds_the_models_whole_context() {
    let nginx = start("quota=100000/day unit=tokens", "limit_id zone=z;");
    let _call = nginx.begin_held(following("known").header("Hold", "all"));
    assert_eq!(held(&nginx), 28_000);
}

#[test]
fn a_compaction_and_a_reference_are_unseen_input() {
    let nginx = start("quota=100000/day unit=tokens", "limit_id zone=z;");
    let mut calls = Vec::new();
    for item in [
        json!({"type": "compaction", "encrypted_content": "gAAA"}),
        json!({"type": "item_reference", "id": "msg_1", "role": "user"}),
    ] {
        let call = json!({"model": "known", "input": [item]}).to_string();
        calls.push(nginx.begin_held(body::json("/v1/responses", call).header("Hold", "all")));
        assert_eq!(held(&nginx), 28_000 * calls.len());
    }
}

#[test]
fn of_parallel_calls_with_unseen_input_at_most_one_goes_over() {
    in_every_place("quota=10000/day unit=tokens", "", |nginx| {
        let calls = nginx.send_at_once(following("small").header("Uses", "30000 100"), 8);
        assert_eq!(calls.iter().filter(|it| it.status == 200).count(), 1);
        wait_until_it_stands_at(nginx, 30_100, 0);
    });
}
