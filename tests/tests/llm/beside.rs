//! `unit=` beside the module's other features, and nginx's.

use super::{http, logged, spent, start, start_with, tokens, wait_until_it_stands_at};
use limit_id_tests::model::{self, chat};
use limit_id_tests::{Config, Reply, Request, body, wait_until};
use serde_json::json;

fn stream() -> Request {
    chat(json!({"stream": true, "max_tokens": 96}))
}

#[test]
fn a_plan_is_in_the_zones_unit_and_off_meters_nothing() {
    let nginx = start("quota=$http_plan unit=usd", "limit_id zone=z;");
    let statuses = ["0.0002/1h", "0.0002/1h", "1/1h", "0/1h", "off"]
        .map(|plan| nginx.status(stream().header("Plan", plan)));
    assert_eq!(
        (statuses, spent(&nginx)),
        ([200, 429, 200, 429, 200], json!(0.000_044))
    );
}

#[test]
fn a_dry_run_counts_and_refuses_nothing() {
    let nginx = start("quota=110/1h unit=tokens", "limit_id zone=z dry_run;");
    assert_eq!(nginx.statuses(stream(), 2), [200, 200]);
    assert_eq!(nginx.status(Request::post(model::CHAT, "[]")), 200);
    assert_eq!(
        (spent(&nginx), &*logged(&nginx, 2)),
        (json!(17), "200 small 12 0 5 0.000022 reported")
    );
    nginx.wait_for_log("limiting requests, dry run");
}

#[test]
fn a_call_that_another_limit_refuses_holds_nothing() {
    let nginx = start(
        "rate=1000r/d unit=tokens; limit_id_zone all zone=once:64k quota=1/1h",
        "limit_id zone=z;
         location /v1 { try_files /missing @model; }
         location @model { limit_id zone=once; proxy_pass http://%upstream%; }",
    );
    assert_eq!(
        (nginx.statuses(stream(), 3), spent(&nginx)),
        (vec![200, 429, 429], json!(17))
    );
}

#[test]
fn a_replay_costs_nothing_and_has_no_extra_event() {
    let nginx = start(
        "rate=1000r/d unit=tokens; limit_id_key $owner header=Key; limit_id_idempotency_zone $owner zone=once:1m",
        "limit_id zone=z; limit_id_idempotency zone=once;",
    );
    let request = |key| {
        stream()
            .header("Key", "alice")
            .header("Idempotency-Key", key)
    };
    let [first, second] = [(); 2].map(|()| nginx.send(request("1")));
    assert_eq!(
        (second.header("Idempotent-Replayed"), second.text()),
        (Some("true"), first.text())
    );
    assert!(!first.text().contains("prompt_tokens") && first.text().ends_with("[DONE]\n\n"));
    // Its call goes on without it, so the usage is known.
    nginx
        .begin_held(request("2").header("Hold", "rest"))
        .read_through("Hello");
    nginx.upstream().release();
    assert_eq!(
        (&*logged(&nginx, 3), spent(&nginx)),
        ("200 small 12 0 5 0.000022 reported", json!(34))
    );
}

#[test]
fn an_answer_from_the_cache_costs_nothing_and_has_no_extra_event() {
    let nginx = tokens(
        "location /v1 {
             proxy_buffering on; sendfile on; proxy_cache cache; proxy_cache_methods POST; proxy_cache_valid 1h;
             add_header Cache $upstream_cache_status;
             proxy_pass http://%upstream%;
         }",
    );
    nginx
        .upstream()
        .reply_with(|request| model::reply(request).header("Vary", "Accept-Encoding"));
    let [first, second] = [(); 2].map(|()| nginx.send(stream().header("Accept-Encoding", "br")));
    assert_eq!(
        (second.header("Cache"), second.text(), spent(&nginx)),
        (Some("HIT"), first.text(), json!(17))
    );
    assert!(!first.text().contains("prompt_tokens") && first.text().ends_with("[DONE]\n\n"));
}

#[test]
fn a_mirror_is_not_charged_and_holds_no_settlement_up() {
    let nginx = tokens(
        "mirror /copy; location = /copy { proxy_set_header Hold all; proxy_pass http://%upstream%; }",
    );
    assert_eq!(nginx.status(stream()), 200);
    nginx.upstream().wait_until_holding(1);
    let [first, second] = &nginx.upstream().requests()[..] else {
        panic!("not two calls")
    };
    assert_eq!((&first.body, spent(&nginx)), (&second.body, json!(17)));
}

#[test]
fn a_second_provider_behind_an_error_page_is_charged_once() {
    let nginx = tokens(
        "proxy_intercept_errors on; error_page 503 = @second;
         location @second { proxy_set_header Second yes; proxy_pass http://%upstream%; }",
    );
    nginx.upstream().reply_with(|it| {
        if it.headers.get("Second").is_some() {
            model::reply(it)
        } else {
            Reply::status(503)
        }
    });
    assert!(!nginx.send(stream()).text().contains("prompt_tokens"));
    assert_eq!(spent(&nginx), 17);
}

#[test]
fn a_second_provider_has_its_own_prices_and_its_error_does_not_excuse_a_timeout() {
    let lines = "limit_id zone=z; proxy_read_timeout 1s; error_page 504 = @second;
         location @second { limit_id_llm prices=dear.json; proxy_set_header Hold ''; proxy_pass http://%upstream%; }";
    let prices = r#"{"small": {"input_cost_per_token": 1e-3, "output_cost_per_token": 1e-3}}"#;
    let nginx =
        start_with(Config::new(http("quota=1/1h unit=usd", lines)).file("dear.json", prices));
    assert_eq!(
        (nginx.status(stream().header("Hold", "all")), spent(&nginx)),
        (200, json!(0.017_196))
    );
    nginx.upstream().reply_with(|it| {
        it.headers
            .get("Hold")
            .map_or(Reply::status(429), |_| Reply::ok().held())
    });
    assert_eq!(nginx.status(stream().header("Hold", "all")), 429);
    // Each timeout pays the first provider for its input, and all its cap for that second.
    assert_eq!(spent(&nginx), 0.017_392);
}

#[test]
fn each_try_that_times_out_pays_beside_the_one_that_answers() {
    for (line, each) in [("", 100), ("limit_id_llm no_usage=reserved;", 500)] {
        let lines = format!(
            "limit_id zone=z cost=500; {line} proxy_read_timeout 1s;
             proxy_next_upstream timeout non_idempotent; error_page 504 = @second;
             location /v1/ {{ proxy_pass http://two; }}
             location @second {{
                 access_log calls.log calls; proxy_read_timeout 1m;
                 proxy_set_header Hold ''; proxy_pass http://%upstream%;
             }}"
        );
        let two = "upstream two { server %upstream%; server %upstream%; }";
        let nginx = start_with(Config::new(
            http("quota=10000/1h unit=tokens", &lines) + two,
        ));
        assert_eq!(nginx.status(stream().header("Hold", "all")), 200);
        assert_eq!(spent(&nginx), 2 * each + 17);
        assert!(super::logged(&nginx, 1).starts_with("200 small 20 0 197 "));
    }
}

#[test]
fn a_call_that_its_second_location_refuses_holds_nothing_and_pays_for_a_timeout() {
    let nginx = start(
        "quota=10000/1h unit=tokens; limit_id_zone all zone=none:64k quota=1/1h",
        "limit_id zone=z refund=500; proxy_intercept_errors on; error_page 503 504 = @second;
         location /slow/ { proxy_read_timeout 1s; proxy_pass http://%upstream%; }
         location @second { limit_id zone=none cost=2; proxy_pass http://%upstream%; }",
    );
    nginx.upstream().reply_with(|_| Reply::status(503));
    assert_eq!(nginx.status(stream()), 429);
    wait_until_it_stands_at(&nginx, 0, 0);

    nginx.upstream().reply_with(|_| Reply::ok().held());
    let call = body::json("/slow/completions", r#"{"max_tokens":96}"#);
    assert_eq!(nginx.status(call), 429);
    wait_until_it_stands_at(&nginx, 97, 0);
}

#[test]
fn a_refused_call_that_an_error_page_passes_on_is_logged_as_unmetered() {
    let mut nginx = start(
        "quota=17/1h unit=tokens",
        "limit_id zone=z; error_page 429 @cheap; location @cheap { proxy_pass http://%upstream%; }",
    );
    nginx.allow_fault("not metered there");
    assert_eq!(nginx.statuses(stream(), 2), [200, 429]);
    nginx.wait_for_log("is not metered there");
}

#[test]
fn variables_that_were_read_early_show_the_changed_request() {
    let nginx = tokens(
        "set $early $content_length$http_accept_encoding;
         proxy_set_header Length $content_length; proxy_set_header Coding $http_accept_encoding;",
    );
    nginx.send(stream().header("Accept-Encoding", "br"));
    let sent = nginx.upstream().requests().remove(0);
    assert_eq!(
        sent.headers.get("Length"),
        Some(&*sent.body.len().to_string())
    );
    assert_eq!(sent.headers.get("Coding"), Some("identity"));
}

#[test]
fn only_the_responses_api_has_background_calls() {
    let nginx = tokens("limit_id_llm other=pass;");
    assert_eq!(
        (
            nginx.status(chat(json!({"background": true}))),
            spent(&nginx)
        ),
        (200, json!(17))
    );
}

#[test]
fn a_usage_that_return_sends_is_charged() {
    let nginx =
        tokens(r#"location /v1 { limit_id zone=z; return 200 '{"usage":{"prompt_tokens":8}}'; }"#);
    assert_eq!((nginx.status(stream()), spent(&nginx)), (200, json!(8)));
}

#[test]
#[ignore = "needs an nginx with HTTP/3"]
fn over_http_3_a_stream_is_settled_and_one_that_is_cancelled_pays() {
    let nginx = start_with(
        Config::new(http(
            "quota=1000/1h unit=tokens",
            "limit_id zone=z; limit_id_llm no_usage=reserved;",
        ))
        .http3(),
    );
    let client = nginx.connect_http3();
    assert_eq!(client.send(stream()).text(), nginx.send(stream()).text());
    let running = client.begin(stream().header("Hold", "all"));
    nginx.upstream().wait_until_holding(1);
    running.cancel();
    drop(client);
    nginx.upstream().release();
    logged(&nginx, 3);
    wait_until("the last call to be settled", || {
        [json!(34 + 100), json!(34 + 17)].contains(&spent(&nginx))
    });
}
