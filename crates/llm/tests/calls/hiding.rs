use crate::{events, every_split, pass};
use limit_id_llm::Meter;

const DELTA: &str = r#"{"choices":[{"delta":{"content":"tokens"}}],"usage":null}"#;
const USAGE: &str = r#"{"choices":[],"usage":{"prompt_tokens":30,"completion_tokens":7}}"#;

#[track_caller]
fn assert_passes_as(body: &str, expected: &str) {
    for line_end in ["\n", "\r\n"] {
        for parts in every_split(body.replace('\n', line_end).as_bytes()) {
            let mut meter = Meter::new(b"", true);
            let passed = [
                pass(&mut meter, parts),
                meter.end(true).unwrap_or_default().before,
            ]
            .concat();
            assert_eq!(
                String::from_utf8(passed).unwrap(),
                expected.replace('\n', line_end)
            );
        }
    }
}

#[test]
fn the_event_that_holds_only_the_usage_is_taken_out_whole() {
    assert_passes_as(
        &events(&[DELTA, USAGE, "[DONE]"]),
        &events(&[DELTA, "[DONE]"]),
    );
    assert_passes_as(&events(&[USAGE, DELTA, USAGE]), &events(&[DELTA]));
    assert_passes_as(
        &format!(": hi\n\nid: 7\nevent: chunk\ndata: {USAGE}\n\n: bye\n"),
        ": hi\n\n: bye\n",
    );
}

#[test]
fn every_other_byte_goes_on() {
    let with_choice = USAGE.replace("[]", r#"[{"finish_reason":"stop"}]"#);
    let with_error = USAGE.replace("[]", r#"[],"error":{"code":500}"#);
    for body in [
        events(&[
            r#"{"choices":[],"prompt_filter_results":[]}"#,
            &with_choice,
            &with_error,
            "[DONE]",
        ]),
        events(&[
            r#"{"type":"message_delta","usage":{"output_tokens":3}}"#,
            "{\"open\":[",
            "text",
        ]),
        format!("data: {DELTA}\n\ndata: {}", &USAGE[..40]),
        USAGE.to_owned(),
        "error: no model\nis loaded".to_owned(),
    ] {
        assert_passes_as(&body, &body);
    }
}

#[test]
fn no_byte_waits_for_a_later_event() {
    let mut meter = Meter::new(b"", true);
    for line in [
        ": comment\n",
        &format!("data: {DELTA}\n"),
        "\n",
        "event: ping\n\n",
        "data: [DONE]\n",
    ] {
        assert_eq!(pass(&mut meter, line.as_bytes().chunks(3)), line.as_bytes());
    }
}

#[test]
fn an_endless_event_is_not_held() {
    let (mut meter, endless) = (
        Meter::new(b"", true),
        format!("data: {}", "[".repeat(1 << 20)),
    );
    assert_eq!(
        pass(&mut meter, endless.as_bytes().chunks(1000)),
        endless.as_bytes()
    );
}
