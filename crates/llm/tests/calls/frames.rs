use crate::{every_split, pass};
use base64::{Engine, engine::general_purpose::STANDARD};
use limit_id_llm::Meter;

/// With zeros for checksums.
fn frame(headers: [(&str, &str); 2], payload: &str) -> Vec<u8> {
    let header = |(name, value): (&str, &str)| {
        [
            &[name.len() as u8],
            name.as_bytes(),
            &[7, 0, value.len() as u8],
            value.as_bytes(),
        ]
        .concat()
    };
    let headers = headers.map(header).concat();
    let lengths = [16 + headers.len() + payload.len(), headers.len(), 0];
    let prelude = lengths.map(|length| (length as u32).to_be_bytes()).concat();
    [&prelude, &headers, payload.as_bytes(), &[0; 4]].concat()
}

fn event(kind: &str, payload: &str) -> Vec<u8> {
    frame([(":event-type", kind), (":message-type", "event")], payload)
}

fn chunk(event_of_model: &str) -> Vec<u8> {
    let bytes = STANDARD.encode(event_of_model).replace('/', "\\/");
    event("chunk", &format!(r#"{{"p":"abc","bytes": "{bytes}"}}"#))
}

/// Input, cached and output, and whether they are final, however the stream is split.
#[track_caller]
fn figures(frames: &[Vec<u8>]) -> ([u64; 3], bool, bool) {
    let body = frames.concat();
    let mut all = every_split(&body).map(|parts| {
        let mut meter = Meter::new(b"", true);
        assert_eq!(pass(&mut meter, parts), body);
        assert_eq!(meter.end(true), None);
        let usage = meter.usage().unwrap_or(meter.usage_so_far());
        (
            [usage.input, usage.cache_reads, usage.output],
            meter.usage().is_some(),
            meter.has_failed(),
        )
    });
    let whole = all.next().unwrap();
    assert!(all.all(|it| it == whole));
    whole
}

#[test]
fn a_converse_stream_states_its_usage_in_its_last_frame() {
    let frames = [
        event("contentBlockDelta", r#"{"delta":{"text":"Hi"},"p":"ab"}"#),
        event("messageStop", r#"{"stopReason":"end_turn"}"#),
        event(
            "metadata",
            r#"{"usage":{"inputTokens":3,"cacheReadInputTokens":50,"outputTokens":9}}"#,
        ),
    ];
    assert_eq!(figures(&frames), ([53, 50, 9], true, false));
    assert_eq!(figures(&frames[..2]), ([0, 0, 1], false, false));
    assert_eq!(figures(&frames[..1]), ([0, 0, 1], false, true));
}

#[test]
fn an_invoked_model_has_its_own_usage_or_else_bedrocks() {
    let metrics =
        r#""amazon-bedrock-invocationMetrics":{"inputTokenCount":5,"outputTokenCount":8}"#;
    let claude = [
        chunk(
            r#"{"message":{"usage":{"input_tokens":5,"cache_read_input_tokens":20,"output_tokens":1}}}"#,
        ),
        chunk(r#"{"delta":{"text":"??????"}}"#),
        chunk(r#"{"delta":{"stop_reason":"end_turn"},"usage":{"output_tokens":8}}"#),
        chunk(&format!(r#"{{"type":"message_stop",{metrics}}}"#)),
    ];
    assert_eq!(figures(&claude), ([25, 20, 8], true, false));
    let llama = [
        chunk(r#"{"generation":"Hi","prompt_token_count":5,"generation_token_count":1}"#),
        chunk(&format!(
            r#"{{"generation":"!","stop_reason":"stop",{metrics}}}"#
        )),
    ];
    assert_eq!(figures(&llama), ([5, 0, 8], true, false));
}

#[test]
fn an_exception_fails_the_call_and_a_damaged_frame_ends_the_reading() {
    let headers = [
        (":exception-type", "throttlingException"),
        (":message-type", "exception"),
    ];
    let stop = event("messageStop", r#"{"stopReason":"end_turn"}"#);
    assert_eq!(
        figures(&[stop, frame(headers, r#"{"message":"Wait"}"#)]),
        ([0; 3], false, true)
    );
    let usage = event("metadata", r#"{"usage":{"inputTokens":3}}"#);
    for damaged in [vec![0; 12], [vec![0, 0, 0, 20], vec![255; 8]].concat()] {
        assert!(!figures(&[damaged, usage.clone()]).1);
    }
}

#[test]
fn the_counts_in_bedrocks_head_stand_in_for_a_usage() {
    let usage_with = |body: &str| {
        let mut meter = Meter::new(b"", false);
        meter.read_header(b"X-Amzn-Bedrock-Input-Token-Count", b"40");
        meter.read_header(b"x-amzn-bedrock-output-token-count", b"6");
        meter.read(body.as_bytes());
        meter.usage().map(|usage| (usage.input, usage.output))
    };
    assert_eq!(usage_with(r#"{"outputs":[{"text":"Hi"}]}"#), Some((40, 6)));
    let own = r#"{"usage":{"input_tokens":40,"cache_read_input_tokens":100,"output_tokens":6}}"#;
    assert_eq!(usage_with(own), Some((140, 6)));
}
