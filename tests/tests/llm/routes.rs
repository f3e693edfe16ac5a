//! Calls other than chats, and what providers add to a chat.

use super::{held, logged, spent, start, tokens};
use crate::real_clients::output_of;
use limit_id_tests::body::{json, multipart};
use limit_id_tests::model::{self, chat};
use limit_id_tests::{Reply, repository_root};
use serde_json::json;
use std::process::Command;

#[test]
fn images_and_transcripts_pay_their_tokens_and_moderation_is_free() {
    let nginx = start("quota=100000/1h unit=tokens", "limit_id zone=z;");
    nginx.upstream().reply_with(|request| {
        let output = match request.path.rsplit('/').next() {
            Some("generations") => 1000,
            Some("edits") => 200,
            _ => 30,
        };
        let usage = json!({"input_tokens": 1, "output_tokens": output});
        let answer = json!({"text": "Hello", "data": [], "results": [], "usage": usage});
        Reply::ok()
            .header("Content-Type", "application/json")
            .body(answer.to_string())
    });
    let calls = "import openai, sys
client = openai.OpenAI(base_url=sys.argv[1], api_key='key')
file = ('a', bytes(range(256)) * 4000)
client.images.generate(model='small', prompt='A cat')
client.images.edit(model='small', prompt='A hat', image=[file, file], n=2)
client.audio.transcriptions.create(model='small', file=file)
client.moderations.create(input='Hi')";
    let mut python = Command::new(repository_root().join("target/python/bin/python"));
    output_of(python.args(["-c", calls, &nginx.url("/v1")]));
    assert_eq!(spent(&nginx), 3 + 1230);
}

#[test]
fn a_transcript_that_would_state_no_tokens_or_names_two_models_is_refused() {
    let nginx = tokens("");
    for (fields, words) in [
        ([("model", "whisper-1"), ("file", "a")], "cannot count"),
        (
            [("model", "small"), ("response_format", "srt")],
            "cannot count",
        ),
        ([("model", "small"), ("model", "large")], "more than once"),
    ] {
        let refusal = nginx.send(multipart("/v1/audio/transcriptions", &fields));
        assert_eq!(refusal.status, 400);
        assert!(refusal.text().contains(words), "{}", refusal.text());
    }
}

#[test]
fn a_model_on_vertex_and_a_reranker_pay_their_usage() {
    let nginx = tokens("");
    nginx
        .upstream()
        .reply_with(|request| match request.path.as_str() {
            "/v1/rerank" => Reply::ok().body(r#"{"results":[],"usage":{"total_tokens":40}}"#),
            _ => model::reply(&limit_id_tests::Received {
                path: "/messages".into(),
                ..request.clone()
            }),
        });
    let models = "/v1/projects/p/locations/global/publishers/anthropic/models";
    for (count, (path, body, line)) in (1..).zip([
        (format!("{models}/small:rawPredict"), "{}", "small 12 0 5"),
        (
            format!("{models}/large:streamRawPredict"),
            r#"{"stream":true}"#,
            "large 12 0 5",
        ),
        (format!("{models}/count-tokens:rawPredict"), "{}", " - - -"),
        (
            "/v1/rerank".into(),
            r#"{"model":"small","query":"a","documents":["b"]}"#,
            "small 40 0 0",
        ),
    ]) {
        assert_eq!(nginx.status(json(&path, body)), 200);
        assert!(
            logged(&nginx, count).contains(line),
            "{}",
            logged(&nginx, count)
        );
    }
    assert_eq!(spent(&nginx), 17 + 17 + 40);
}

#[test]
fn each_choice_is_held_and_an_inline_document_counts_as_a_file() {
    let pdf = format!("data:application/pdf;base64,{}", "JVBE".repeat(350_000));
    for (request, expected) in [
        (chat(json!({"max_tokens": 100, "n_cmpl": 8})), 804),
        (chat(json!({"max_tokens": 100, "document_url": pdf})), 1104),
    ] {
        let nginx = start("quota=1000000/1h unit=tokens", "limit_id zone=z;");
        let _call = nginx.begin_held(request.header("Hold", "all"));
        assert_eq!(held(&nginx), expected);
        nginx.upstream().release();
    }
}

#[test]
fn loading_a_model_into_ollama_costs_nothing() {
    let nginx = start("quota=100/day unit=tokens", "limit_id zone=z;");
    let answer = r#"{"model":"small","response":"","done":true,"done_reason":"load"}"#;
    nginx
        .upstream()
        .reply_with(move |_| Reply::ok().body(answer));
    for (path, body) in [
        ("/api/generate", r#"{"model":"small","keep_alive":"1h"}"#),
        (
            "/api/chat",
            r#"{"model":"small","messages":[],"stream":false}"#,
        ),
    ] {
        assert_eq!(nginx.status(json(path, body)), 200);
        assert_eq!(
            nginx.upstream().requests().pop().unwrap().body,
            body.as_bytes()
        );
    }
    assert_eq!(spent(&nginx), 0);
}
