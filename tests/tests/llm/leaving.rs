//! The client leaves, or the provider does.

use super::bedrock::frame;
use super::{PRICES, http, logged, start_with, wait_until_it_stands_at};
use crate::fleet::wait_until_up;
use crate::real_clients::output_of;
use limit_id_tests::body::json;
use limit_id_tests::model::{self, chat};
use limit_id_tests::redis::{Redis, node};
use limit_id_tests::{Config, Nginx, Reply, Request, Signal, repository_root, wait_until};
use serde_json::json;
use std::process::Command;

const MODES: [&str; 4] = [
    "",
    "proxy_buffering on;",
    "proxy_buffering on; gzip on; gzip_types *; gzip_proxied any; proxy_max_temp_file_size 0;",
    "proxy_buffering on; proxy_cache cache; proxy_cache_methods POST; proxy_cache_valid 1m;
     proxy_cache_key $request_id;",
];
const DELTA: &str = "data: {\"choices\":[{\"delta\":{\"content\":\"a\"}}]}\n\n";
const USAGE: &str =
    "data: {\"choices\":[],\"usage\":{\"prompt_tokens\":700,\"completion_tokens\":90}}\n\n";
const PAYS_USAGE: &str = " 700 0 90 0.00088 reported";

#[derive(Clone, Copy, Debug)]
enum Way {
    Close,
    ResetHttp2,
    CloseHttp2,
    CancelHttp3,
    CloseHttp3,
}

const OVER_TCP: [Way; 3] = [Way::Close, Way::ResetHttp2, Way::CloseHttp2];
const OVER_QUIC: [Way; 2] = [Way::CancelHttp3, Way::CloseHttp3];

/// `/v1/` has these lines.
fn config(lines: &str) -> Config {
    let lines = format!(
        "limit_id zone=z;
         location /v1/ {{ access_log calls.log calls; {lines} proxy_pass http://%upstream%; }}
         location /ping {{ return 200; }}"
    );
    Config::new(http("quota=100000000/1h unit=tokens", &lines))
}

/// Returns once the only worker has seen everything that was sent to it before.
fn catch_up(nginx: &Nginx) {
    assert_eq!(nginx.statuses("/ping", 2), [200, 200]);
}

/// Leaves once the upstream holds the call, and nginx has what came before that.
fn leave(nginx: &Nginx, way: Way, request: &Request) {
    let request = request.clone().header("Accept-Encoding", "gzip");
    let held = nginx.upstream().held() + 1;
    let wait = || {
        nginx.upstream().wait_until_holding(held);
        catch_up(nginx);
    };
    match way {
        Way::Close => {
            let _connection = nginx.begin(request);
            wait();
        }
        Way::ResetHttp2 | Way::CloseHttp2 => {
            let connection = nginx.connect_http2();
            let stream = connection.begin(request);
            wait();
            if let Way::ResetHttp2 = way {
                stream.reset();
                connection.send("/ping");
            }
        }
        Way::CancelHttp3 | Way::CloseHttp3 => {
            let connection = nginx.connect_http3();
            let stream = connection.begin(request);
            wait();
            if let Way::CancelHttp3 = way {
                stream.cancel();
                connection.send("/ping");
            }
        }
    }
    catch_up(nginx);
}

fn stream(mut members: serde_json::Value) -> Request {
    members["stream"] = true.into();
    chat(members).header("Uses", "700 90")
}

/// Each with the text before which its answer stops for a while.
fn hiding_their_cost() -> [(Request, &'static str); 7] {
    let whole = chat(json!({})).header("Uses", "700 90");
    let stored = json!({"model": "small", "stream": true, "previous_response_id": "r"});
    let stored = json("/v1/responses", stored.to_string()).header("Uses", "700 90");
    [
        (whole.clone(), ""),
        (whole, " there."),
        (stream(json!({"n": 2})), ""),
        (stream(json!({"web_search_options": {}})), " there."),
        (stream(json!({"cached_content": "c"})), " there."),
        (stream(json!({})), "\"choices\":[]"),
        (stored, ""),
    ]
}

fn hold_before(nginx: &Nginx, text: &'static str) {
    nginx.upstream().reply_with(move |request| {
        let reply = match request.path.as_str() {
            "/v1/responses" => Reply::ok().body(USAGE),
            _ => model::reply(request),
        };
        reply.held_before(text)
    });
}

fn try_running_on(start: impl Fn(Config) -> Nginx, modes: &[&str], ways: &[Way]) {
    for mode in modes {
        let (nginx, mut count) = (start(config(mode)), 0);
        for (request, pause) in hiding_their_cost() {
            hold_before(&nginx, pause);
            for &way in ways {
                leave(&nginx, way, &request);
                nginx.upstream().release();
                count += 1;
                let line = logged(&nginx, count);
                assert!(line.ends_with(PAYS_USAGE), "{mode} {way:?} {count}: {line}");
            }
        }
    }
}

/// The upstream never goes on, so a call is logged only if nginx has given it up.
fn try_cancelling(start: impl Fn(Config) -> Nginx, modes: &[&str], ways: &[Way]) {
    for mode in modes {
        let (nginx, mut count) = (start(config(mode)), 0);
        for pause in ["", " there."] {
            hold_before(&nginx, pause);
            for &way in ways {
                leave(&nginx, way, &stream(json!({})));
                count += 1;
                let line = logged(&nginx, count);
                assert!(line.ends_with(" estimated"), "{mode} {way:?}: {line}");
            }
        }
    }
}

#[test]
fn a_call_whose_cost_would_be_hidden_runs_to_its_end_and_pays_its_usage() {
    try_running_on(start_with, &MODES, &OVER_TCP);
}

#[test]
fn any_other_stream_is_cancelled_at_once() {
    try_cancelling(start_with, &MODES, &OVER_TCP);
}

#[test]
#[ignore = "needs an nginx with HTTP/3"]
fn both_hold_over_http3() {
    try_running_on(|config| start_with(config.http3()), &MODES[..1], &OVER_QUIC);
    try_cancelling(
        |config| start_with(config.http3()),
        &[MODES[0], MODES[3]],
        &OVER_QUIC,
    );
}

#[test]
fn with_no_usage_reserved_each_call_is_cancelled() {
    let nginx = start_with(config("limit_id_llm no_usage=reserved;"));
    for (count, (request, pause)) in (1..).zip(hiding_their_cost()) {
        hold_before(&nginx, pause);
        leave(&nginx, Way::Close, &request);
        assert!(logged(&nginx, count).ends_with(" estimated"));
    }
}

#[test]
fn the_rest_of_a_long_answer_is_metered_after_a_client_that_took_none_of_it() {
    for mode in MODES {
        let nginx = start_with(config(mode));
        // More than HTTP/2 may send unasked, and less than the sockets to the upstream hold.
        let body = [
            &DELTA.repeat(2000),
            ": pause\n\n",
            &DELTA.repeat(100_000),
            USAGE,
        ]
        .concat();
        let reply = Reply::ok().body(body).held_before(": pause");
        nginx.upstream().reply_with(move |_| reply.clone());
        for (count, way) in (1..).zip(OVER_TCP) {
            leave(&nginx, way, &stream(json!({"web_search_options": {}})));
            nginx.upstream().release();
            assert!(
                logged(&nginx, count).ends_with(PAYS_USAGE),
                "{mode} {way:?}"
            );
        }
    }
}

#[test]
fn a_client_that_stops_reading_hides_nothing() {
    for mode in MODES {
        let nginx = start_with(config(&format!("{mode} send_timeout 200ms;")));
        let reply = Reply::ok().body(DELTA.repeat(200_000) + USAGE);
        nginx.upstream().reply_with(move |_| reply.clone());
        let _client = nginx.begin(stream(json!({"web_search_options": {}})));
        assert!(logged(&nginx, 1).ends_with(PAYS_USAGE), "{mode}");
    }
}

#[test]
fn a_call_runs_on_through_a_reload_and_in_a_later_location() {
    let lines = "location /v1/tried/ { try_files /none @model; }
                 location @model { limit_id off; access_log calls.log calls; proxy_pass http://%upstream%; }
                 location /ping { return 200; }
                 limit_id zone=z;";
    let mut nginx = start_with(Config::new(http("quota=100000/1h unit=tokens", lines)));
    hold_before(&nginx, "");
    let call = json("/v1/tried/completions", r#"{"model":"small"}"#).header("Uses", "700 90");
    for way in OVER_TCP {
        leave(&nginx, way, &call);
    }
    nginx.reload();
    nginx.upstream().release();
    let lines = nginx.wait_for_lines("calls.log", OVER_TCP.len());
    assert!(
        lines.iter().all(|line| line.ends_with(PAYS_USAGE)),
        "{lines:?}"
    );
    assert_eq!(super::spent(&nginx), 3 * 790);
}

#[test]
fn a_call_that_nginx_is_stopped_in_pays_as_cancelled() {
    for (place, is_draining) in [
        ("", false),
        ("", true),
        ("store=fleet", false),
        ("store=fleet", true),
    ] {
        println!("with {place:?}, draining: {is_draining}");
        let redis = Redis::start();
        let http = http(
            &format!("quota=100000/day unit=tokens report_size=64k {place}"),
            "limit_id zone=z; location /ping { return 200; }",
        );
        let config =
            |http| node(&format!("{} timeout=30s", redis.url()), http).file("prices.json", PRICES);
        let mut nginx = start_with(config(&http));
        wait_until_up(&nginx);
        // Each pays for its input and its cap, which 30 milliseconds use up.
        let call = |hold| stream(json!({"max_tokens": 3})).header("Hold", hold);
        let _clients = ["all", "rest"].map(|hold| nginx.begin_held(call(hold)));
        let whole = chat(json!({"max_tokens": 3})).header("Hold", "all");
        for way in OVER_TCP {
            leave(&nginx, way, &whole);
        }
        // Any longer costs the same.
        std::thread::sleep(std::time::Duration::from_millis(50));
        let resized = http.replace("zone=z:64k", "zone=z:128k");
        if is_draining {
            nginx.reload_with(config(&resized));
            // nginx 1.22 says this of any draining worker that gets TERM.
            nginx.allow_fault(" left in connection ");
            nginx.allow_fault("aborting");
        }
        nginx.signal(Signal::TERM);
        nginx.restart();
        wait_until_up(&nginx);
        wait_until_it_stands_at(&nginx, 5 * 7, 0);
        wait_until("the report to have the calls", || {
            nginx.send("/limits/zones/z/keys").json()["keys"][0]["used"] == 5 * 7
        });
    }
}

#[test]
fn a_provider_that_hangs_up_is_told_from_one_that_nginx_gives_up_on() {
    const HEAD: &str = "HTTP/1.1 200 OK\r\nContent-Length: 9999\r\n\r\n";
    for mode in MODES {
        let mut nginx = start_with(config(mode));
        nginx.allow_fault("upstream prematurely closed");
        for (count, (sent, pays)) in (1..).zip([
            (String::new(), " 0 0 0 0.00 none"),
            (HEAD.to_owned(), " 0 0 0 0.00 none"),
            (HEAD.to_owned() + DELTA, " 4 0 1 0.000006 estimated"),
        ]) {
            nginx.upstream().reply_with(move |_| Reply::raw(&*sent));
            _ = nginx.connect().try_send(stream(json!({})));
            let line = logged(&nginx, count);
            assert!(line.ends_with(pays), "{mode} {count}: {line}");
        }
        let mut nginx = start_with(config(&format!("{mode} proxy_read_timeout 300ms;")));
        nginx.allow_fault("upstream timed out");
        for (count, pause) in (1..).zip(["", " there."]) {
            hold_before(&nginx, pause);
            // 100 tokens for each second come to more than the cap.
            _ = nginx.connect().try_send(stream(json!({"max_tokens": 20})));
            let line = logged(&nginx, count);
            assert!(
                line.ends_with(" 4 0 20 0.000044 estimated"),
                "{mode} {count}: {line}"
            );
        }
    }
}

#[test]
fn what_the_providers_sdks_hang_up_on_costs_what_the_providers_bill() {
    const CALLS: usize = 5;
    let nginx = super::start("quota=100000/1h unit=tokens", "limit_id zone=z;");
    nginx.upstream().reply_with(|request| {
        let is_stream = request.body.windows(8).any(|it| it == b"\"stream\"");
        let pause = match request.path.rsplit(['/', ':']).next().unwrap() {
            "converse-stream" => {
                let usage = json!({"usage": {"inputTokens": 12, "outputTokens": 5}});
                let stop = frame("event", "messageStop", json!({"stopReason": "end_turn"}));
                let body = [stop, frame("event", "metadata", usage)].concat();
                return Reply::ok()
                    .body(body)
                    .chunked(999)
                    .held_before("inputTokens");
            }
            "completions" if is_stream => "\"choices\":[]",
            "messages" => "message_delta",
            _ => " there.",
        };
        model::reply(request).held_before(pause)
    });
    let mut python = Command::new(repository_root().join("target/python/bin/python"));
    output_of(
        python
            .arg(repository_root().join("tests/clients/leaving.py"))
            .arg(nginx.url("")),
    );
    nginx.upstream().wait_until_holding(CALLS);
    assert_eq!(super::spent(&nginx), 0);
    nginx.upstream().release();
    let lines = nginx.wait_for_lines("calls.log", CALLS);
    assert!(
        lines.iter().all(|it| it.ends_with(" reported")),
        "{lines:?}"
    );
    assert_eq!(super::spent(&nginx), CALLS * 17);
}

#[test]
fn a_call_with_an_idempotency_key_is_both_recorded_and_metered_without_its_client() {
    for (mode, is_recorded) in MODES.into_iter().zip([true, false, true, false]) {
        let size = if is_recorded { "1m" } else { "1k" };
        let lines = format!(
            "limit_id zone=z;
             location /v1/ {{ access_log calls.log calls; limit_id_idempotency zone=keys; {mode} proxy_pass http://%upstream%; }}
             location /ping {{ return 200; }}"
        );
        let zone = format!(
            "limit_id_key $owner authorization;
             limit_id_idempotency_zone $owner zone=keys:8m max_response={size};"
        );
        let nginx = start_with(Config::new(
            http("quota=100000/1h unit=tokens", &lines) + &zone,
        ));
        let body = [
            &DELTA.repeat(2000),
            ": pause\n\n",
            &DELTA.repeat(2000),
            USAGE,
        ]
        .concat();
        let reply = Reply::ok().body(body).chunked(4000).held_before(": pause");
        nginx.upstream().reply_with(move |_| reply.clone());
        for (count, way) in (1..).zip(OVER_TCP) {
            let call = stream(json!({}))
                .bearer("a")
                .header("Idempotency-Key", &count.to_string());
            leave(&nginx, way, &call);
            nginx.upstream().release();
            let line = logged(&nginx, 2 * count - 1);
            assert!(line.ends_with(PAYS_USAGE), "{mode} {way:?}: {line}");
            let replay = nginx.send(call);
            assert_eq!(replay.header("Idempotent-Replayed"), Some("true"));
            assert_eq!(replay.body.is_empty(), !is_recorded);
            logged(&nginx, 2 * count);
            assert_eq!(super::spent(&nginx), count * 790);
        }
    }
}
