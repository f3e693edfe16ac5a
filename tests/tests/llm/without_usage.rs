//! What a call costs whose response states no usage.

use super::{logged, spent, start, tokens};
use limit_id_tests::body::json;
use limit_id_tests::model::chat;
use limit_id_tests::{Reply, Request, wait_until};
use serde_json::json;

fn call() -> Request {
    chat(json!({"max_tokens": 100, "stream": true}))
}

#[test]
fn the_upstreams_own_error_and_a_call_that_never_reached_it_cost_nothing() {
    let mut nginx = tokens(
        "location /down { proxy_pass http://unix:%dir%/nobody; }
         location /paged { proxy_intercept_errors on; error_page 500 =200 /page; proxy_pass http://%upstream%; }
         location /closed { deny all; }",
    );
    nginx.allow_fault("/nobody failed");
    nginx
        .upstream()
        .reply_with(|request| Reply::status(if request.path == "/page" { 200 } else { 500 }));
    for (path, status) in [
        ("/v1", 500),
        ("/down", 502),
        ("/paged", 200),
        ("/closed", 403),
    ] {
        assert_eq!(
            nginx.status(json(&format!("{path}/chat/completions"), "{}")),
            status
        );
        assert_eq!(spent(&nginx), 0, "{path}");
    }
    assert_eq!(logged(&nginx, 1), "500  0 0 0 - none");
}

#[test]
fn with_no_usage_reserved_a_call_that_times_out_or_whose_client_leaves_pays_its_hold() {
    let nginx = tokens("proxy_read_timeout 1s; limit_id_llm no_usage=reserved;");
    assert_eq!(nginx.status(call().header("Hold", "all")), 504);
    assert_eq!(spent(&nginx), 104);
    drop(nginx.begin_held(call().header("Hold", "all")));
    assert!(logged(&nginx, 2).ends_with(" 0.000204 estimated"));
    let client = nginx.connect_http2();
    let stream = client.begin(call().header("Hold", "rest"));
    nginx.upstream().wait_until_holding(3);
    stream.reset();
    logged(&nginx, 3);
    assert_eq!(spent(&nginx), 3 * 104);
    let metrics = nginx.send("/limits/metrics");
    assert!(
        metrics
            .text()
            .contains("limit_id_llm_calls_total{zone=\"z\",result=\"estimated\"} 3\n")
    );
    assert!(
        metrics
            .text()
            .contains("limit_id_llm_charged_total{zone=\"z\",unit=\"tokens\"} 312\n")
    );
}

#[test]
fn a_call_that_is_cancelled_pays_for_its_input_and_at_least_what_was_seen() {
    let nginx = tokens("");
    nginx
        .begin_held(chat(json!({"max_tokens": 2, "stream": true})).header("Hold", "rest"))
        .read_through("Hello");
    wait_until("the estimate", || spent(&nginx) == 4 + 2);
    // Anthropic has stated the input by then.
    let message = json("/v1/messages", r#"{"stream":true,"max_tokens":1}"#)
        .header("Hold", "rest")
        .header("Uses", "700 9");
    nginx.begin_held(message).read_through("Hello");
    wait_until("the second estimate", || spent(&nginx) == 6 + 700 + 2);
}

#[test]
fn output_beyond_the_reservation_is_paid_for() {
    let nginx = start("quota=10000/1h unit=output_tokens", "limit_id zone=z;");
    nginx.upstream().reply_with(|_| {
        Reply::ok().body("data: {\"choices\":[{\"delta\":{\"content\":\"a\"}}]}\n\n".repeat(900))
    });
    assert_eq!(nginx.status(call()), 200);
    assert_eq!(spent(&nginx), 900);
}

#[test]
fn a_usage_that_covers_one_of_several_prompts_does_not_stand() {
    let nginx = tokens("");
    let choice = json!({"text": " word".repeat(20), "finish_reason": "length"});
    let answer = json!({"choices": [choice, choice], "usage": {"prompt_tokens": 1, "completion_tokens": 20}});
    nginx
        .upstream()
        .reply_with(move |_| Reply::ok().body(answer.to_string()));
    let call = json!({"prompt": ["Hi", " word".repeat(100)], "max_tokens": 20});
    assert_eq!(nginx.status(json("/v1/completions", call.to_string())), 200);
    assert!(
        (140..170).contains(&spent(&nginx).as_u64().unwrap()),
        "{}",
        spent(&nginx)
    );
}
