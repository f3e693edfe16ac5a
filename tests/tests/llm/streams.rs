//! The usage is read from the response as that passes, and the client gets what it would have got.

use super::{held, http, logged, spent, start, start_with, tokens};
use flate2::{Compression, write::GzEncoder};
use limit_id_tests::body::json;
use limit_id_tests::model::{self, chat};
use limit_id_tests::{Config, Reply, Request};
use serde_json::json;
use std::io::Write;

const DELTA: &str = "data: {\"choices\":[{\"delta\":{\"content\":\" word\"}}]}\n\n";
const USAGE: &str =
    "data: {\"choices\":[],\"usage\":{\"prompt_tokens\":30,\"completion_tokens\":7}}\n\n";
const DONE: &str = "data: [DONE]\n\n";

fn stream() -> Request {
    chat(json!({"stream": true, "max_tokens": 100}))
}

#[test]
fn each_unit_charges_its_part_of_the_usage() {
    let usage = r#"{"usage":{"prompt_tokens":100,"completion_tokens":20,"prompt_tokens_details":{"cached_tokens":75}}}"#;
    for (limit, expected) in [
        ("quota=9000/day unit=tokens", json!(120)),
        ("quota=9000/1h unit=input_tokens", json!(100)),
        ("rate=1r/d unit=output_tokens", json!(20)),
        ("quota=0.50/month unit=usd", json!(0.000_073)),
    ] {
        let nginx = start(limit, "limit_id zone=z;");
        nginx
            .upstream()
            .reply_with(move |_| Reply::ok().body(usage));
        assert_eq!(nginx.send(chat(json!({}))).text(), usage);
        assert_eq!(
            (spent(&nginx), &*logged(&nginx, 1)),
            (expected, "200 small 100 75 20 0.000073 reported")
        );
    }
}

#[test]
fn the_usage_may_overdraw_and_the_debt_stands() {
    let nginx = tokens("");
    assert_eq!(
        nginx.statuses(stream().header("Uses", "11000 500"), 2),
        [200, 429]
    );
    assert_eq!(spent(&nginx), 11_500);
}

#[test]
fn a_stream_is_asked_for_its_usage_and_only_a_client_that_asked_gets_it() {
    let (nginx, plain) = (tokens(""), start("quota=9/1h", ""));
    for options in [
        json!({}),
        json!({"stream_options": {"include_usage": false}}),
        json!({"stream_options": {"include_usage": true}}),
    ] {
        let mut members = options.clone();
        members["stream"] = true.into();
        let before = spent(&nginx).as_u64().unwrap();
        assert_eq!(
            nginx.send(chat(members.clone())).text(),
            plain.send(chat(members.clone())).text()
        );
        assert_eq!(
            nginx.connect_http2().send(chat(members.clone())).text(),
            plain.send(chat(members)).text()
        );
        assert_eq!(spent(&nginx), before + 2 * 17, "{options}");
    }
}

#[test]
fn the_extra_event_is_taken_out_however_the_stream_comes() {
    let deltas = DELTA.repeat(3000);
    for lines in [
        "",
        "gzip on; gzip_types *;",
        "location /v1 { proxy_buffering on; sendfile on; proxy_pass http://%upstream%; }",
    ] {
        let nginx = tokens(lines);
        for (round, chunk_size) in (1..).zip([None, Some(1), Some(7), Some(100), Some(1 << 20)]) {
            let deltas = if chunk_size == Some(1) {
                DELTA
            } else {
                &deltas
            };
            let reply = Reply::ok().body([deltas, USAGE, DONE].concat());
            nginx.upstream().reply_with(move |_| {
                chunk_size.map_or(reply.clone(), |size| reply.clone().chunked(size))
            });
            assert!(
                nginx.send(stream()).text() == [deltas, DONE].concat(),
                "{lines} {chunk_size:?}"
            );
            assert_eq!(spent(&nginx), 37 * round);
        }
    }
}

#[test]
fn an_event_goes_on_before_the_next_has_come_and_the_charge_is_final_before_the_end() {
    let nginx = tokens("");
    nginx.upstream().reply_with(|_| {
        Reply::ok()
            .body([DELTA, USAGE, DONE].concat())
            .held_before("[],")
    });
    let mut client = nginx.begin_held(stream());
    client.read_through(DELTA);
    assert_eq!([spent(&nginx), held(&nginx)], [0, 104]);
    nginx.upstream().reply_with(|_| {
        Reply::ok()
            .body([USAGE, DONE].concat())
            .chunked(999)
            .held_before("\r\n0\r\n\r\n")
    });
    nginx.begin(stream()).read_through(DONE);
    assert_eq!([spent(&nginx), held(&nginx)], [37, 104]);
    assert_eq!(logged(&nginx, 1), "200 small 30 0 7 0.000044 reported");
}

#[test]
fn with_ask_usage_off_or_a_signature_the_request_stays_as_it_is() {
    let signed = stream()
        .header("Authorization", "AWS4-HMAC-SHA256 Credential=a")
        .header("Accept-Encoding", "gzip");
    for (lines, request, coding) in [
        ("limit_id_llm ask_usage=off;", stream(), None),
        ("", signed, Some("gzip")),
    ] {
        let nginx = tokens(lines);
        assert_eq!(nginx.status(&request), 200);
        let received = &nginx.upstream().requests()[0];
        assert!(request.to_bytes().ends_with(&received.body));
        assert_eq!(
            (received.headers.get("Accept-Encoding"), spent(&nginx)),
            (coding, json!(4 + 4))
        );
    }
}

#[test]
fn a_large_body_reaches_each_try_of_the_upstream_whole() {
    let lines = "limit_id zone=z; location /v1 { proxy_next_upstream http_503 non_idempotent; proxy_pass http://twice; }";
    let upstream =
        "upstream twice { server %upstream% max_fails=0; server %upstream% max_fails=0; }";
    let nginx = start_with(Config::new(
        http("quota=10000/1h unit=tokens", lines) + upstream,
    ));
    let tries = std::sync::atomic::AtomicUsize::new(0);
    nginx.upstream().reply_with(move |request| {
        match tries.fetch_add(1, std::sync::atomic::Ordering::Relaxed) % 2 {
            0 => Reply::status(503),
            _ => model::reply(request),
        }
    });
    for (size, options) in [
        (10, ""),
        (100_000, ""),
        (100_000, r#""stream_options":null,"#),
    ] {
        let body = format!(
            r#"{{"a":{{"data":"{0}"}},{options}"stream":true,"b":{{"data":"{0}"}}}}"#,
            "A".repeat(size)
        );
        let mut expected: serde_json::Value = serde_json::from_str(&body).unwrap();
        expected["stream_options"] = json!({"include_usage": true});
        for request in [
            json(model::CHAT, &*body),
            json(model::CHAT, &*body).chunked(999),
        ] {
            assert_eq!(nginx.status(request), 200);
            for received in nginx.upstream().requests().iter().rev().take(2) {
                assert!(
                    serde_json::from_slice::<serde_json::Value>(&received.body).unwrap()
                        == expected
                );
            }
        }
    }
    assert_eq!(spent(&nginx), 6 * 17);
}

#[test]
fn asking_for_compression_hides_nothing() {
    let nginx = tokens("gzip on; gzip_types *;");
    let response = nginx.send(chat(json!({})).header("Accept-Encoding", "br, gzip"));
    assert_eq!(
        nginx.upstream().requests()[0]
            .headers
            .get("Accept-Encoding"),
        Some("identity")
    );
    assert_eq!(
        (response.header("Content-Encoding"), spent(&nginx)),
        (Some("gzip"), json!(17))
    );

    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(USAGE.as_bytes()).unwrap();
    let compressed = encoder.finish().unwrap();
    let reply = Reply::ok()
        .header("Content-Encoding", "gzip")
        .body(&*compressed)
        .chunked(9);
    nginx.upstream().reply_with(move |_| reply.clone());
    assert_eq!(
        (nginx.send(stream()).body, spent(&nginx)),
        (compressed, json!(17 + 37))
    );
}

#[test]
fn a_response_that_makes_no_sense_reaches_the_client_unharmed() {
    let nginx = start("quota=100000000/1h unit=tokens", "limit_id zone=z;");
    let noise: Vec<u8> = std::iter::repeat_with({
        let mut random = fastrand::Rng::with_seed(1);
        move || random.u8(..)
    })
    .take(300_000)
    .collect();
    let nested = format!("data: {}", "[{\"a\":".repeat(200_000));
    for body in [
        &noise[..],
        nested.as_bytes(),
        &nested.as_bytes()[6..],
        &USAGE.as_bytes()[..40],
        b"<html>",
        b"",
    ] {
        let reply = Reply::ok().body(body).chunked(5000);
        nginx.upstream().reply_with(move |_| reply.clone());
        assert!(nginx.send(stream()).body == body);
    }
    // The input, but for the four that were dropped before anything came.
    assert_eq!(spent(&nginx), 2 * 4);
}

#[test]
fn a_stream_that_is_cut_short_keeps_its_last_bytes() {
    let nginx = tokens("");
    let head = "HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\nfff\r\n";
    nginx
        .upstream()
        .reply_with(move |_| Reply::raw([head, DELTA, "data: {\"choi"].concat()));
    nginx.begin(stream()).read_through("data: {\"choi");
    assert_eq!(logged(&nginx, 1), "200 small 4 0 2 0.000008 estimated");
}
