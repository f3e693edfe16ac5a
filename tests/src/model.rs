//! Stands in for OpenAI, Anthropic and Gemini.
//!
//! A call uses 12 tokens of input and 5 of output, unless its header `Uses: INPUT OUTPUT` says
//! otherwise. With `Hold: all` its answer waits for
//! [`Upstream::release`](crate::Upstream::release), and with `Hold: rest` all after its first word.

use serde_json::{Value, json};

use crate::body;
use crate::{Received, Reply, Request};

pub const CHAT: &str = "/v1/chat/completions";
const WORDS: [&str; 2] = ["Hello", " there."];
const ARGUMENTS: [&str; 2] = ["{\"city\":", "\"Oslo\"}"];

/// A chat with these further members. Its input is estimated at 4 tokens.
pub fn chat(mut members: Value) -> Request {
    members["messages"] = json!([{"role": "user", "content": "Hi"}]);
    members
        .as_object_mut()
        .unwrap()
        .entry("model")
        .or_insert("small".into());
    body::json(CHAT, members.to_string())
}

pub fn reply(request: &Received) -> Reply {
    let Ok(call) = serde_json::from_slice::<Value>(&request.body) else {
        return Reply::status(400);
    };
    let uses = request
        .headers
        .get("Uses")
        .unwrap_or("12 5")
        .split_once(' ')
        .unwrap();
    let uses = [uses.0, uses.1].map(|count| count.parse::<u64>().unwrap());
    let is_stream = call["stream"] == true || request.path.contains(":stream");
    let body = match &request.path {
        path if path.contains("/messages") => anthropic(&call, uses),
        path if path.contains("Content") => gemini(&call, uses, is_stream),
        _ => openai(&call, uses),
    };
    let reply = match is_stream {
        true => Reply::ok()
            .header("Content-Type", "text/event-stream")
            .body(body)
            .chunked(4000),
        false => Reply::ok().header("Content-Type", body::JSON).body(body),
    };
    match request.headers.get("Hold") {
        Some("all") => reply.held(),
        Some(_) => reply.held_before(WORDS[1]),
        None => reply,
    }
}

fn events(events: impl IntoIterator<Item = Value>) -> String {
    let named = |event: &Value| {
        event["type"]
            .as_str()
            .map(|name| format!("event: {name}\n"))
            .unwrap_or_default()
    };
    events
        .into_iter()
        .map(|event| format!("{}data: {event}\n\n", named(&event)))
        .collect()
}

fn openai(call: &Value, [input, output]: [u64; 2]) -> String {
    let usage = json!({"prompt_tokens": input, "completion_tokens": output, "total_tokens": input + output});
    let with = |choices, usage| json!({"id": "c1", "created": 1, "model": call["model"], "choices": choices, "usage": usage});
    if call["stream"] != true {
        let message = json!({"role": "assistant", "content": WORDS.concat()});
        return with(
            json!([{"index": 0, "message": message, "finish_reason": "stop"}]),
            usage,
        )
        .to_string();
    }
    let delta = |piece: usize| match call["tools"] {
        Value::Null => json!({"content": WORDS[piece]}),
        _ => json!({"tool_calls": [{"index": 0, "function": {"arguments": ARGUMENTS[piece]}}]}),
    };
    let chunk = |delta, end: Option<&str>| {
        with(
            json!([{"index": 0, "delta": delta, "finish_reason": end}]),
            Value::Null,
        )
    };
    let last = (call["stream_options"]["include_usage"] == true).then(|| with(json!([]), usage));
    let chunks = [
        chunk(delta(0), None),
        chunk(delta(1), None),
        chunk(json!({}), Some("stop")),
    ];
    events(chunks.into_iter().chain(last)) + "data: [DONE]\n\n"
}

fn anthropic(call: &Value, [input, output]: [u64; 2]) -> String {
    let message = |content, output| {
        let usage = json!({"input_tokens": input, "output_tokens": output});
        json!({"id": "m1", "type": "message", "role": "assistant", "model": call["model"], "content": content, "usage": usage})
    };
    if call["stream"] != true {
        return message(json!([{"type": "text", "text": WORDS.concat()}]), output).to_string();
    }
    let (block, deltas) = match call["tools"] {
        Value::Null => (
            json!({"type": "text", "text": ""}),
            WORDS.map(|it| json!({"type": "text_delta", "text": it})),
        ),
        _ => (
            json!({"type": "tool_use", "id": "t1", "name": "weather", "input": {}}),
            ARGUMENTS.map(|it| json!({"type": "input_json_delta", "partial_json": it})),
        ),
    };
    let [first, second] =
        deltas.map(|delta| json!({"type": "content_block_delta", "index": 0, "delta": delta}));
    events([
        json!({"type": "message_start", "message": message(json!([]), 1)}),
        json!({"type": "content_block_start", "index": 0, "content_block": block}),
        first,
        second,
        json!({"type": "content_block_stop", "index": 0}),
        json!({"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": {"output_tokens": output}}),
        json!({"type": "message_stop"}),
    ])
}

fn gemini(call: &Value, [input, output]: [u64; 2], is_stream: bool) -> String {
    let with = |part, end: Option<&str>, output| {
        let usage = json!({"promptTokenCount": input, "candidatesTokenCount": output});
        json!({"candidates": [{"content": {"role": "model", "parts": [part]}, "finishReason": end}], "usageMetadata": usage})
    };
    let last = |part| with(part, Some("STOP"), output);
    match (is_stream, &call["tools"]) {
        (false, _) => last(json!({"text": WORDS.concat()})).to_string(),
        (true, Value::Null) => events([
            with(json!({"text": WORDS[0]}), None, 1),
            last(json!({"text": WORDS[1]})),
        ]),
        (true, _) => events([last(
            json!({"functionCall": {"name": "weather", "args": {"city": "Oslo"}}}),
        )]),
    }
}
