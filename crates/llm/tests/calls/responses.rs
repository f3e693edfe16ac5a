use crate::{events, every_split, pass};
use flate2::Compression;
use flate2::write::{GzEncoder, ZlibEncoder};
use limit_id_llm::Meter;
use std::io::Write;

const DELTA: &str =
    r#"{"choices":[{"delta":{"content":" word"},"finish_reason":null}],"usage":null}"#;
const USAGE: &str = r#"{"choices":[],"usage":{"prompt_tokens":30,"completion_tokens":7}}"#;

fn read(body: &str) -> Meter {
    let mut meter = Meter::new(b"", false);
    meter.read(body.as_bytes());
    meter
}

/// Input, cached and output, however the body is split.
#[track_caller]
fn figures(body: &str) -> Option<[u64; 3]> {
    let mut all = every_split(body.as_bytes()).map(|parts| {
        let mut meter = Meter::new(b"", false);
        assert_eq!(pass(&mut meter, parts), body.as_bytes());
        assert_eq!(meter.end(true), None);
        meter.usage()
    });
    let whole = all.next().unwrap();
    assert!(all.all(|usage| usage == whole), "{body}");
    whole.map(|usage| [usage.input, usage.cache_reads, usage.output])
}

#[test]
fn each_providers_document_gives_its_figures() {
    for (body, expected) in [
        (
            r#"{"usage":{"prompt_tokens":90,"completion_tokens":12,"total_tokens":102,
                "prompt_tokens_details":{"cached_tokens":64},"completion_tokens_details":{"reasoning_tokens":5}}}"#,
            [90, 64, 12],
        ),
        (
            r#"{"usage":{"prompt_tokens":9,"completion_tokens":2,"total_tokens":50}}"#,
            [9, 0, 41],
        ),
        (
            r#"{"usage":{"prompt_tokens":9.0,"completion_tokens":2e1,"cost":0.4}}"#,
            [9, 0, 20],
        ),
        (
            r#"{"usage":{"prompt_tokens":9,"completion_tokens":1,"prompt_cache_hit_tokens":4}}"#,
            [9, 4, 1],
        ),
        (
            r#"{"data":[{"embedding":[0.1,-2e-3]}],"usage":{"prompt_tokens":6,"total_tokens":6}}"#,
            [6, 0, 0],
        ),
        (r#"{"data":[],"usage":{"total_tokens":6}}"#, [6, 0, 0]),
        (
            r#"{"usage":{"input_tokens":70,"input_tokens_details":{"cached_tokens":60},"output_tokens":3}}"#,
            [70, 60, 3],
        ),
        (
            r#"{"usage":{"input_tokens":4,"cache_read_input_tokens":100,"cache_creation_input_tokens":20,"output_tokens":3}}"#,
            [124, 100, 3],
        ),
        (
            r#"{"usage":{"prompt_tokens":104,"cache_read_input_tokens":100,"completion_tokens":3}}"#,
            [104, 100, 3],
        ),
        (
            r#"{"usageMetadata":{"promptTokenCount":10,"toolUsePromptTokenCount":5,"cachedContentTokenCount":8,
                "candidatesTokenCount":2,"thoughtsTokenCount":40,"promptTokensDetails":[{"tokenCount":10}]}}"#,
            [15, 8, 42],
        ),
        (
            r#"{"usage":{"tokens":{"input_tokens":60,"output_tokens":9},"billed_units":{"input_tokens":5,"output_tokens":8}}}"#,
            [60, 0, 9],
        ),
        (
            r#"{"choices":[{"usage":{"prompt_tokens":8,"completion_tokens":2}}]}"#,
            [8, 0, 2],
        ),
        (
            r#"{"content":"a","timings":{"cache_n":40,"prompt_n":2,"predicted_n":9}}"#,
            [42, 40, 9],
        ),
        (r#"{"embedding":[1],"inputTextTokenCount":7}"#, [7, 0, 0]),
        (
            r#"{"usage":{"prompt_tokens":3,"completion_tokens":10,"total_tokens":13,"citation_tokens":50,"reasoning_tokens":900}}"#,
            [3, 0, 910],
        ),
        (
            r#"{"response":"","done":true,"done_reason":"load"}"#,
            [0, 0, 0],
        ),
        (
            r#"{"choices":[{"text":"a"}],"usage":{"prompt_tokens":0,"completion_tokens":0}}"#,
            [0, 0, 0],
        ),
        (r#"{"meta":{"billed_units":{"input_tokens":5}}}"#, [5, 0, 0]),
        (
            r#"{"usage":{"inputTokens":3,"cacheReadInputTokens":50,"cacheWriteInputTokens":7,"outputTokens":2}}"#,
            [60, 50, 2],
        ),
        (
            "{\"response\":\"a\",\"done\":false}\n{\"done\":true,\"prompt_eval_count\":11,\"eval_count\":4}\n",
            [11, 0, 4],
        ),
    ] {
        assert_eq!(figures(body), Some(expected), "{body}");
        assert_eq!(
            figures(&format!("\u{feff} \r\n{body}")),
            Some(expected),
            "{body}"
        );
    }
}

#[test]
fn a_stream_gives_the_latest_value_of_each_figure() {
    let start = r#"{"message":{"usage":{"input_tokens":5,"cache_read_input_tokens":20,"output_tokens":1}}}"#;
    let gemini = |prompt, output| {
        format!(
            r#"{{"usageMetadata":{{"promptTokenCount":{prompt},"candidatesTokenCount":{output}}}}}"#
        )
    };
    let steps = r#"{"usage":{"input_tokens":7,"output_tokens":2,"iterations":[
        {"input_tokens":5,"cache_read_input_tokens":900,"output_tokens":30},{"input_tokens":7,"output_tokens":2}]}}"#;
    let steps = &steps.replace('\n', "");
    for (body, expected) in [
        (events(&[DELTA, USAGE, "[DONE]"]), [30, 0, 7]),
        (format!(": wait\n\nevent: x\ndata:{USAGE}\n\n"), [30, 0, 7]),
        (format!("data: {USAGE}"), [30, 0, 7]),
        (
            "data: {\"usage\":\ndata: {\"prompt_tokens\":3}}\n\n".to_owned(),
            [3, 0, 0],
        ),
        (
            events(&[start, r#"{"usage":{"output_tokens":9}}"#]),
            [25, 20, 9],
        ),
        (
            events(&[
                start,
                r#"{"usage":{"input_tokens":70,"cache_read_input_tokens":null,"output_tokens":9}}"#,
            ]),
            [90, 20, 9],
        ),
        (events(&[start, steps, steps]), [912, 900, 32]),
        (events(&[&gemini(15, 1), &gemini(13, 8)]), [13, 0, 8]),
        (
            format!("[{}\n,\r\n{}]", gemini(15, 1), gemini(13, 8)),
            [13, 0, 8],
        ),
        (
            events(&[
                r#"{"response":{"usage":null}}"#,
                r#"{"response":{"usage":{"input_tokens":8,"output_tokens":2}}}"#,
            ]),
            [8, 0, 2],
        ),
        (
            events(&[
                r#"{"choices":[{"delta":{}}],"x_groq":{"usage":{"prompt_tokens":8,"completion_tokens":2}}}"#,
            ]),
            [8, 0, 2],
        ),
        (
            events(&[r#"{"delta":{"usage":{"tokens":{"input_tokens":8,"output_tokens":2}}}}"#]),
            [8, 0, 2],
        ),
        (events(&[r#"{"cut":"short"#, USAGE]), [30, 0, 7]),
    ] {
        for line_end in ["\n", "\r\n", "\r"] {
            assert_eq!(
                figures(&body.replace('\n', line_end)),
                Some(expected),
                "{body}"
            );
        }
    }
}

#[test]
fn nothing_but_a_whole_path_is_a_usage() {
    let usage = r#""usage":{"prompt_tokens":1,"input_tokens":1}"#;
    let quoted = serde_json::to_string(&format!("\"}}]}}\n\ndata: {{{usage}}}\n\n")).unwrap();
    for body in [
        format!(r#"{{"content":[{{"type":"tool_use","input":{{{usage}}}}}]}}"#),
        format!(r#"{{"metadata":{{{usage}}},"tool_usage":{{"image_gen":{{"input_tokens":1}}}}}}"#),
        format!(r#"{{"message":{{"content":{quoted},"eval_count":1}}}}"#),
        format!(r#"{{"a":{}{{{usage}}}{}}}"#, "[".repeat(40), "]".repeat(40)),
        events(&[&format!(
            r#"{{"choices":[{{"delta":{{"content":{quoted}}}}}]}}"#
        )]),
        format!(": {{{usage}}}\n\nid: {{{usage}}}\n\n"),
        format!("<html>{{{usage}}}</html>"),
        r#"{"usage":{"prompt_tokens":"1","completion_tokens":-1}}"#.to_owned(),
    ] {
        assert_eq!(figures(&body), None, "{body}");
    }
}

#[test]
fn a_running_count_is_no_final_usage() {
    let running = r#"{"choices":[{"delta":{"content":"a"}}],"usage":{"prompt_tokens":4,"completion_tokens":1}}"#;
    let gemini = r#"{"candidates":[{"content":{}}],"usageMetadata":{"promptTokenCount":4}}"#;
    let (start, zeros) = (
        r#"{"message":{"usage":{"input_tokens":4}}}"#,
        r#"{"choices":[],"usage":{"prompt_tokens":0}}"#,
    );
    for event in [running, gemini, start, zeros] {
        assert_eq!(read(&events(&[event])).usage(), None, "{event}");
    }
    let finished = gemini.replace("\"content\"", "\"finishReason\":\"STOP\",\"content\"");
    for body in [
        events(&[running, "[DONE]"]),
        events(&[&finished]),
        events(&[USAGE]),
    ] {
        assert!(read(&body).usage().is_some(), "{body}");
    }
    assert_eq!(figures(&events(&[start, r#"{"error":{}}"#])), None);
    assert_eq!(read(&events(&[start])).usage_so_far().input, 4);
    assert_eq!(
        read(r#"{"usage":{"prompt_tokens":12"#).usage_so_far().input,
        0
    );
}

#[test]
fn the_output_that_was_seen_is_estimated_once_in_each_format() {
    let text = "The quick brown fox jumps over the lazy dog.";
    let repeat = format!(r#"{{"type":"response.output_text.done","text":"{text}"}}"#);
    for shape in [
        r#"data: {"id":"chatcmpl-0123456789","choices":[{"delta":{"role":"assistant","content":"@"}}]}"#,
        r#"data: {"choices":[{"delta":{"tool_calls":[{"id":"call_1","function":{"arguments":"@"}}]}}]}"#,
        r#"data: {"choices":[{"text":"@"}]}"#,
        r#"data: {"type":"content_block_delta","delta":{"type":"text_delta","text":"@"}}"#,
        &format!(
            "data: {{\"type\":\"response.output_text.delta\",\"delta\":\"@\"}}\n\ndata: {repeat}"
        ),
        r#"data: {"candidates":[{"content":{"parts":[{"text":"@"}],"role":"model"}}]}"#,
        r#"{"message":{"role":"assistant","content":"@"},"done":false}"#,
    ] {
        let body = format!("{}\n\n", shape.replace('@', text)).repeat(10);
        for size in [1, body.len()] {
            let mut meter = Meter::new(b"", false);
            pass(&mut meter, body.as_bytes().chunks(size));
            assert!(
                (80..=120).contains(&meter.usage_so_far().output),
                "{:?} for {shape}",
                meter.usage_so_far()
            );
        }
    }
    assert!(
        read(&format!(r#"{{"choices":[{{"message":{{"content":"{text}"#))
            .usage_so_far()
            .output
            >= 8
    );
}

#[test]
fn a_compressed_response_gives_the_same_figures_and_a_damaged_one_none() {
    let body = events(&[DELTA, USAGE]);
    let (mut gzip, mut deflate) = (
        GzEncoder::new(vec![], Compression::fast()),
        ZlibEncoder::new(vec![], Compression::fast()),
    );
    gzip.write_all(body.as_bytes())
        .and(deflate.write_all(body.as_bytes()))
        .unwrap();
    for (coding, bytes) in [
        ("GZIP", gzip.finish().unwrap()),
        ("deflate", deflate.finish().unwrap()),
    ] {
        for parts in every_split(&bytes) {
            let mut meter = Meter::new(coding.as_bytes(), true);
            assert_eq!(pass(&mut meter, parts), bytes);
            assert_eq!(meter.usage(), read(&body).usage());
        }
    }
    for coding in ["gzip", "br"] {
        let mut meter = Meter::new(coding.as_bytes(), true);
        assert_eq!(
            pass(&mut meter, body.as_bytes().chunks(20)),
            body.as_bytes()
        );
        assert_eq!(meter.usage(), None);
    }
}

#[test]
fn an_event_that_starts_as_the_one_before_it_may_still_hold_the_usage() {
    let last = DELTA.replace(
        "null}],\"usage\":null",
        "\"stop\"}],\"usage\":{\"prompt_tokens\":3}",
    );
    let escaped = DELTA.replace(" word", r#"\"}]}\n\ndata: \\"#);
    let (cut, two_lines) = (
        &DELTA[..DELTA.find("word").unwrap()],
        last.replace(",\"usage", "\ndata: ,\"usage"),
    );
    for ending in [
        vec![&*last],
        vec![&escaped, &last],
        vec![cut, &last],
        vec![&two_lines],
    ] {
        assert_eq!(
            figures(&(events(&[DELTA, DELTA]) + &events(&ending))),
            Some([3, 0, 0]),
            "{ending:?}"
        );
    }
}

#[test]
fn a_usage_that_output_follows_is_not_final() {
    let zeros = r#"{"choices":[],"usage":{"prompt_tokens":0,"completion_tokens":0}}"#;
    let running = DELTA.replace("\"usage\":null", r#""usage":{"prompt_tokens":0}"#);
    for first in [zeros, USAGE] {
        assert_eq!(figures(&events(&[first, DELTA, "[DONE]"])), None);
    }
    assert_eq!(figures(&events(&[&running, "[DONE]"])), None);
    assert_eq!(figures(&events(&[DELTA, zeros, "[DONE]"])), Some([0, 0, 0]));
}

#[test]
fn one_of_several_choices_that_finishes_does_not_settle_the_call() {
    let finished = r#"{"choices":[{"finish_reason":"length"}],"usage":{"prompt_tokens":30,"completion_tokens":1}}"#;
    let mut meter = Meter::new(b"", false).for_choices(7);
    meter.read(events(&[finished]).as_bytes());
    assert_eq!(meter.usage(), None);
    meter.read(events(&[USAGE]).as_bytes());
    assert_eq!(meter.usage().map(|usage| usage.output), Some(7));
}

#[test]
fn a_finish_reason_is_seen_also_in_an_event_that_starts_as_the_one_before_it() {
    let without = DELTA.replace(",\"finish_reason\":null", "");
    let last = DELTA.replace("null}", "\"stop\"}");
    for running in [DELTA, &without] {
        let mut meter = read(&events(&[running, running, running]));
        assert!(!meter.has_finished());
        meter.read(events(&[&last]).as_bytes());
        assert!(meter.has_finished() && !meter.has_failed(), "{running}");
    }
}

#[test]
fn each_providers_failure_is_seen_and_no_model_can_write_one() {
    for event in [
        r#"{"type":"error","error":{"type":"overloaded_error"}}"#,
        r#"{"type":"error","code":"server_error"}"#,
        r#"{"type":"response.failed","response":{"error":{"code":"server_error"}}}"#,
        r#"{"error":"the model has crashed"}"#,
        r#"{"choices":[{"finish_reason":"error"}]}"#,
        r#"{"choices":[],"x_groq":{"error":"over capacity"}}"#,
        r#"{"delta":{"finish_reason":"ERROR"}}"#,
        r#"{"delta":{"stop_reason":"refusal"}}"#,
        r#"{"promptFeedback":{"blockReason":"SAFETY"}}"#,
    ] {
        assert!(read(&events(&[event])).has_failed(), "{event}");
    }
    for event in [
        r#"{"type":"response.created","response":{"error":null,"metadata":{"error":"a","type":"error"}}}"#,
        r#"{"content":[{"type":"tool_use","input":{"error":{},"stop_reason":"refusal"}}]}"#,
        r#"{"choices":[{"delta":{"content":"error"}}],"error":""}"#,
    ] {
        assert!(!read(&events(&[event])).has_failed(), "{event}");
    }
}

#[test]
fn a_tool_that_the_provider_runs_is_told_from_one_that_the_client_does() {
    for (event, is_the_providers) in [
        (r#"{"content_block":{"type":"server_tool_use"}}"#, true),
        (r#"{"content_block":{"type":"tool_use"}}"#, false),
        (r#"{"item":{"type":"web_search_call"}}"#, true),
        (r#"{"item":{"type":"function_call"}}"#, false),
        (r#"{"start":{"toolUse":{"type":"server_tool_use"}}}"#, true),
        (
            r#"{"candidates":[{"content":{"parts":[{"executableCode":{}}]}}]}"#,
            true,
        ),
        (
            r#"{"choices":[{"delta":{"executed_tools":[{"type":"search"}]}}]}"#,
            true,
        ),
    ] {
        assert_eq!(
            read(&events(&[event])).has_run_tools(),
            is_the_providers,
            "{event}"
        );
    }
}

#[test]
fn any_number_of_steps_adds_up() {
    let steps = vec![r#"{"input_tokens":2,"output_tokens":1}"#; 5000].join(",");
    let usage = read(&format!(r#"{{"usage":{{"iterations":[{steps}]}}}}"#))
        .usage()
        .unwrap();
    assert_eq!((usage.input, usage.output), (10_000, 5000));
}
