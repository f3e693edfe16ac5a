//! A call costs what the provider would bill.

use super::{http, logged, spent};
use limit_id_tests::body::json;
use limit_id_tests::model::CHAT;
use limit_id_tests::{Config, Nginx, Reply, wait_until};
use serde_json::{Map, Value, json};

const LIST: &str = r#"{
    "cheap": {
        "input_cost_per_token": 1e-6, "output_cost_per_token": 2e-6, "input_cost_per_audio_token": 8e-6,
        "search_context_cost_per_query": {"search_context_size_medium": 0.01}, "provider_specific_entry": {"fast": 2},
        "regional_endpoint_uplift_multiplier": 1.5, "regional_processing_uplift_multiplier_eu": 1.1
    },
    "dear": {"input_cost_per_token": 1e-5, "output_cost_per_token": 2e-5},
    "latest": {"alias_of": "dear"},
    "model-router": {"input_cost_per_token": 3e-6, "output_cost_per_token": 0},
    "painter": {"input_cost_per_token": 5e-6, "output_cost_per_image_token": 4e-5},
    "printer": {"output_cost_per_image": 0.04},
    "ranker": {"input_cost_per_token": 2e-6}
}"#;

fn start(lines: &str) -> Nginx {
    let http = http(
        "quota=100/1h unit=usd",
        &format!("limit_id zone=z; {lines}"),
    );
    Config::new(http)
        .workers(2)
        .file("prices.json", LIST)
        .start()
}

/// 1,000 tokens of input and 100 of output, with further members.
fn usage(mut members: Value) -> Value {
    members["input_tokens"] = 1000.into();
    members["output_tokens"] = 100.into();
    members
}

/// Makes the call, and waits for its line in the log.
fn dollars(nginx: &Nginx, path: &str, request: Value, answer: impl ToString) -> String {
    let answer = answer.to_string();
    nginx
        .upstream()
        .reply_with(move |_| Reply::ok().body(answer.clone()));
    assert_eq!(
        nginx.status(json(path, request.to_string())),
        200,
        "{path} {request}"
    );
    let line = logged(nginx, nginx.upstream().count());
    line.rsplit(' ').nth(1).unwrap().to_owned()
}

#[test]
fn all_that_the_provider_bills_is_charged() {
    let nginx = start(
        "location /eu/ { limit_id_llm region=eu; access_log calls.log calls; proxy_pass http://%upstream%; }",
    );
    let using = |members| json!({"usage": usage(members)});
    let by = |model: &str| json!({"model": model, "usage": usage(json!({}))});
    let steps = json!([
        usage(json!({"type": "message"})),
        usage(json!({"type": "advisor_message", "model": "dear"}))
    ]);
    let vertex = "/v1/projects/p/locations/us-east5/publishers/anthropic/models/cheap:rawPredict";
    let mut total = 0.0;
    for (path, model, answer, expected) in [
        (CHAT, "cheap", by("cheap"), "0.0012"),
        (CHAT, "latest", by("latest"), "0.012"),
        (CHAT, "cheap", by("dear"), "0.012"),
        (CHAT, "model-router", by("cheap"), "0.0042"),
        (
            CHAT,
            "cheap",
            using(json!({"prompt_tokens_details": {"audio_tokens": 1000}})),
            "0.0082",
        ),
        ("/eu/chat/completions", "cheap", by("cheap"), "0.00132"),
        (
            "/v1/messages",
            "cheap",
            using(json!({"speed": "fast"})),
            "0.0024",
        ),
        (
            "/v1/messages",
            "cheap",
            using(json!({"server_tool_use": {"web_search_requests": 10}})),
            "0.1012",
        ),
        (
            "/v1/messages",
            "cheap",
            using(json!({"iterations": steps})),
            "0.0132",
        ),
        (vertex, "cheap", by("cheap"), "0.0018"),
        (
            "/v1/images/generations",
            "painter",
            using(json!({})),
            "0.009",
        ),
        (
            "/v1/audio/transcriptions",
            "cheap",
            using(json!({})),
            "0.0082",
        ),
        (
            "/v1/rerank",
            "ranker",
            json!({"usage": {"total_tokens": 50}}),
            "0.0001",
        ),
    ] {
        assert_eq!(
            dollars(&nginx, path, json!({"model": model}), &answer),
            expected,
            "{answer}"
        );
        total += expected.parse::<f64>().unwrap();
    }
    assert!((spent(&nginx).as_f64().unwrap() - total).abs() < 1e-9);
    assert!(!nginx.error_log().contains("has no price"));
}

#[test]
fn an_error_inside_a_200_and_a_usage_of_zeros_cost_nothing() {
    let error =
        "event: error\ndata: {\"type\":\"error\",\"error\":{\"type\":\"overloaded_error\"}}\n\n";
    let zeros = r#"{"content":[],"usage":{"input_tokens":0,"output_tokens":0}}"#;
    for lines in ["", "limit_id_llm no_usage=reserved;"] {
        let nginx = start(lines);
        for answer in [error, zeros] {
            dollars(
                &nginx,
                "/v1/messages",
                json!({"model": "dear", "stream": true}),
                answer,
            );
            assert_eq!(spent(&nginx).as_f64(), Some(0.0), "{answer}");
        }
    }
}

#[test]
fn a_model_that_is_billed_by_the_image_cannot_be_metered() {
    let call = || json("/v1/images/generations", r#"{"model":"printer"}"#);
    assert_eq!(start("").status(call()), 400);
    assert_eq!(start("limit_id_llm other=pass;").status(call()), 200);
}

#[test]
fn a_missing_price_is_counted_each_time_and_logged_once() {
    let nginx = start("");
    let answer = json!({"usage": usage(json!({"server_tool_use": {"web_search_requests": 1}}))});
    for _ in 0..6 {
        assert_eq!(
            dollars(&nginx, "/v1/messages", json!({"model": "dear"}), &answer),
            "0.012"
        );
    }
    let line = "a call to \"dear\" may be charged too little: the list has no price for search_context_cost_per_query";
    wait_until("the count and the line", || {
        let metrics = nginx.send("/limits/metrics");
        metrics
            .text()
            .contains("limit_id_llm_unpriced_total{zone=\"z\"} 6\n")
            && nginx.error_log().contains(line)
    });
    assert_eq!(nginx.error_log().lines_with(line).len(), 1);
}

#[test]
fn an_image_that_comes_without_a_usage_is_not_undercharged_in_silence() {
    let nginx = start("");
    dollars(
        &nginx,
        "/v1/images/generations",
        json!({"model": "painter"}),
        r#"{"data":[{"url":"a"}]}"#,
    );
    wait_until("the line", || {
        nginx
            .error_log()
            .contains("no price for images or audio without a usage")
    });
}

#[test]
fn a_list_that_many_lines_name_is_kept_once() {
    let entry = json!({"input_cost_per_token": 1e-6, "output_cost_per_token": 2e-6});
    let list: Map<_, _> = (0..3000)
        .map(|it| (format!("model-{it}"), entry.clone()))
        .collect();
    let kilobytes = |lines: usize| {
        let location = |it| format!("location /{it}/ {{ limit_id_llm prices=prices.json; }}");
        let http = http(
            "quota=1/1h unit=usd",
            &(0..lines).map(location).collect::<String>(),
        );
        let nginx = Config::new(http)
            .file("prices.json", json!(list).to_string())
            .start();
        let status =
            std::fs::read_to_string(format!("/proc/{}/status", nginx.master_pid())).unwrap();
        let resident = status
            .split_once("RssAnon:")
            .unwrap()
            .1
            .split_whitespace()
            .next();
        resident.unwrap().parse::<u64>().unwrap()
    };
    // A copy takes about a megabyte.
    assert!(kilobytes(200) < kilobytes(1) + 30_000);
}
