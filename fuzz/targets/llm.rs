//! A response gives the same usage and passes on the same bytes however it is split. A call reads
//! as a plain parser reads it, also once it has been made to ask for its usage, and a cap
//! that is lowered reads as that.

#![no_main]

use base64::{Engine, engine::general_purpose::STANDARD};
use limit_id_identity::body::Unreadable;
use limit_id_llm::{Ask, Format, Meter, Prices, Route, Service, Splice, Usage, lower_cap};
use serde_json::Value;

const EVENT: &[u8] = b"\x0d:message-type\x07\x00\x05event";
const CHUNK: &[u8] = b"\x0b:event-type\x07\x00\x05chunk";
const LIST: &str = r#"{
    "a": {"input_cost_per_token": 1000, "output_cost_per_token": 1000, "provider_specific_entry": {"fast": 1000, "us": 1000}},
    "b": {"input_cost_per_token": 1, "output_cost_per_token": 1, "search_context_cost_per_query": 1000}
}"#;

/// What goes on to the client, and the usage.
fn meter(
    coding: &[u8],
    hides_usage: bool,
    body: &[u8],
    part_size: usize,
) -> (Vec<u8>, Option<Usage>) {
    let (mut meter, mut passed) = (Meter::new(coding, hides_usage), Vec::new());
    for part in body.chunks(part_size) {
        match meter.read(part) {
            None => passed.extend(part),
            Some(edit) => passed.extend(edit.before.iter().chain(&part[edit.kept])),
        }
    }
    passed.extend(meter.end(true).unwrap_or_default().before);
    let seen = meter.usage_so_far();
    assert!(seen.cache_reads + seen.cache_writes <= seen.input);
    (passed, meter.usage())
}

fn check_response(body: &[u8], part_size: usize) {
    for coding in [&b""[..], b"gzip", b"deflate"] {
        assert_eq!(meter(coding, !coding.is_empty(), body, part_size).0, body);
    }
    let (passed, _) = meter(b"", true, body, part_size);
    let mut rest = body.iter();
    assert!(passed.iter().all(|byte| rest.any(|other| other == byte)));
    let Ok(document @ Value::Object(_)) = serde_json::from_slice(body) else {
        return;
    };
    let event = format!("data: {document}\n\n");
    let twice = event.repeat(2);
    assert_eq!(
        meter(b"", true, twice.as_bytes(), twice.len()),
        meter(b"", true, twice.as_bytes(), 1)
    );
    let whole = meter(b"", true, event.as_bytes(), event.len());
    assert_eq!(meter(b"", true, event.as_bytes(), part_size), whole);
    assert!(whole.0 == event.as_bytes() || whole.0.is_empty() && whole.1.is_some());
    let plain = meter(b"", false, document.to_string().as_bytes(), part_size).1;
    let figures = |usage: Usage| [usage.input, usage.cache_reads, usage.output];
    // In a stream, a running usage of zeros is none.
    let [plain, whole] = [plain, whole.1].map(|usage| figures(usage.unwrap_or_default()));
    assert!(plain == whole || event.contains("eval_count"));
}

/// The body as the payload of an AWS event stream's frame, plain and in base64.
fn check_frames(body: &[u8], part_size: usize) {
    let frame = |headers: &[u8], payload: &[u8]| {
        let lengths = [16 + headers.len() + payload.len(), headers.len(), 0];
        let prelude = lengths.map(|length| (length as u32).to_be_bytes()).concat();
        [&prelude, headers, payload, &[0; 4]].concat()
    };
    let plain = frame(EVENT, body);
    let chunk = format!(r#"{{"bytes":"{}"}}"#, STANDARD.encode(body));
    let chunk = frame(&[EVENT, CHUNK].concat(), chunk.as_bytes());
    let usage = meter(b"", true, &plain, plain.len()).1;
    for stream in [plain, chunk] {
        assert_eq!(meter(b"", true, &stream, part_size), (stream, usage));
    }
}

/// The body as a response, and as a list of prices.
fn check_prices(body: &[u8]) {
    let mut meter = Meter::new(b"", false);
    meter.read(body);
    let service = Service::default();
    for prices in [LIST.as_bytes(), body]
        .map(Prices::parse)
        .into_iter()
        .flatten()
    {
        if let Some(price) = prices.find("a", Format::Completions, None) {
            price.of(&meter.receipt(), &service, u64::MAX / 2);
            let most = |output| price.most(u64::MAX / 4, output, &service);
            assert!(most(1000) <= most(u64::MAX / 4));
        }
    }
}

fn check_call(format: Format, body: &[u8]) {
    let mut model = String::new();
    let read = Ask::read::<Unreadable>(format, b"", body, "max_tokens", |name| {
        model = name.lines().next().unwrap_or_default().to_owned();
        Ok("")
    });
    let (Ok(ask), Ok(mut call)) = (read, serde_json::from_slice::<Value>(body)) else {
        return;
    };
    assert_eq!(model, call["model"].as_str().unwrap_or_default());
    if let Some(Splice { start, end, text }) = ask.splice {
        call["stream_options"]["include_usage"] = true.into();
        assert_eq!(
            serde_json::from_slice(&[&body[..start], text.as_bytes(), &body[end..]].concat()).ok(),
            Some(call)
        );
    }
    if ask.can_lower_cap {
        let mut fitted = body.to_vec();
        for splice in lower_cap(format, &model, body, "max_tokens", 300).unwrap() {
            fitted.splice(splice.start..splice.end, splice.text.into_bytes());
        }
        match Ask::read(format, b"", &fitted, "max_tokens", |_| Ok("")) {
            Ok(fitted) => assert!(fitted.cap.is_some_and(|cap| cap <= 300)),
            Err(why) => assert!(matches!(why, Unreadable::Repeated(_))),
        }
    }
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let Some((&part_size, body)) = input.split_first() else {
        return;
    };
    check_response(body, usize::from(part_size) + 1);
    check_frames(body, usize::from(part_size) + 1);
    check_prices(body);
    for format in [
        Format::Completions,
        Format::Gemini,
        Format::Ollama,
        Format::Bedrock,
        Format::Responses,
        Format::Messages,
        Format::Invoke,
        Format::Rerank,
    ] {
        check_call(format, body);
    }
    Route::of(b"POST", body, std::iter::empty());
});
