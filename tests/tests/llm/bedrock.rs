//! AWS's own SDK, in front of a stand-in for Bedrock.

use super::{logged, spent, tokens};
use crate::real_clients::output_of;
use base64::{Engine, engine::general_purpose::STANDARD};
use limit_id_tests::{Received, Reply, repository_root};
use serde_json::{Value, json};
use std::process::Command;

pub fn frame(kind: &str, name: &str, payload: Value) -> Vec<u8> {
    let header = |name: &str, value: &str| {
        [
            &[name.len() as u8],
            name.as_bytes(),
            &[7, 0, value.len() as u8],
            value.as_bytes(),
        ]
        .concat()
    };
    let headers = [
        header(&format!(":{kind}-type"), name),
        header(":message-type", kind),
    ]
    .concat();
    let payload = payload.to_string();
    let mut frame = [16 + headers.len() + payload.len(), headers.len()]
        .map(|length| (length as u32).to_be_bytes())
        .concat();
    frame.extend(crc32fast::hash(&frame).to_be_bytes());
    frame.extend(headers.into_iter().chain(payload.bytes()));
    frame.extend(crc32fast::hash(&frame).to_be_bytes());
    frame
}

fn reply(request: &Received) -> Reply {
    let chunk = |event: Value| {
        frame(
            "event",
            "chunk",
            json!({"bytes": STANDARD.encode(event.to_string())}),
        )
    };
    let frames = match &request.path[..] {
        "/model/small/invoke" => {
            return Reply::ok()
                .header("X-Amzn-Bedrock-Input-Token-Count", "10")
                .header("X-Amzn-Bedrock-Output-Token-Count", "1")
                .body(r#"{"generation":"Hello"}"#);
        }
        "/model/small/invoke-with-response-stream" => {
            let counts = json!({"inputTokenCount": 200, "outputTokenCount": 20});
            vec![
                chunk(json!({"generation": "Hello"})),
                chunk(
                    json!({"generation": " there", "stop_reason": "stop", "amazon-bedrock-invocationMetrics": counts}),
                ),
            ]
        }
        "/model/small/converse-stream" => vec![
            frame(
                "event",
                "contentBlockDelta",
                json!({"delta": {"text": "Hello"}}),
            ),
            frame("event", "messageStop", json!({"stopReason": "end_turn"})),
            frame(
                "event",
                "metadata",
                json!({"usage": {"inputTokens": 3000, "outputTokens": 300}}),
            ),
        ],
        _ => vec![frame(
            "exception",
            "throttlingException",
            json!({"message": "Wait"}),
        )],
    };
    Reply::ok().body(frames.concat()).chunked(7)
}

#[test]
fn each_of_its_calls_pays_what_bedrock_states() {
    let nginx = tokens("");
    nginx.upstream().reply_with(reply);
    let output = output_of(
        Command::new(repository_root().join("target/python/bin/python"))
            .arg(repository_root().join("tests/clients/bedrock.py"))
            .arg(nginx.url("")),
    );
    assert_eq!(
        output.lines().collect::<Vec<_>>(),
        ["Hello", "Hello there", "Hello", "throttlingException"]
    );
    logged(&nginx, 4);
    assert_eq!(spent(&nginx), 11 + 220 + 3300);
}
