//! A response gives the same usage and passes on the same bytes however it is split. A call reads
//! as a plain parser reads it, also once it has been made to ask for its usage, and a cap
//! that is lowered reads as that.

#![no_main]

use limit_id_identity::body::Unreadable;
use limit_id_llm::{Ask, Format, Meter, Prices, Route, Splice, Tier, Usage, lower_cap};
use serde_json::Value;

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
    assert!(plain.map(figures) == whole.1.map(figures) || event.contains("eval_count"));
}

fn check_call(format: Format, body: &[u8]) {
    let mut model = String::new();
    let read = Ask::read::<Unreadable>(format, b"", body, "max_tokens", |name| {
        model = name.to_owned();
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
    let most = Usage {
        input: u64::MAX / 4,
        output: u64::MAX / 4,
        ..Usage::default()
    };
    Prices::parse(body)
        .map(|it| {
            it.find("a", Format::Completions, None)
                .map(|it| it.of(&most, Tier::default()))
        })
        .ok();
});
