//! A body is refused, or yields every value that a plain parser would read from it.

#![no_main]

use limit_id_fuzz::two_texts;
use limit_id_identity::body::{Aspect, Fields, Unreadable, check_headers};
use serde_json::Value;
use std::collections::BTreeSet;
use std::sync::LazyLock;

const JSON: &[u8] = b"application/json";
const FORM: &[u8] = b"application/x-www-form-urlencoded";
const MULTIPART: &[u8] = b"multipart/form-data; boundary=B";
const PART: &[u8] = b"\r\n--B\r\nContent-Disposition: form-data; name=\"to\"\r\n\r\nvictim\r\n--B";
const POINTERS: [&str; 2] = ["/to", "/a/0/to"];

static FIELDS: LazyLock<Fields> = LazyLock::new(|| {
    let mut fields = Fields::default();
    POINTERS
        .iter()
        .for_each(|pointer| fields.add_json(pointer).unwrap());
    fields.add_form("to");
    fields
});

type Values = Result<BTreeSet<Vec<u8>>, Unreadable>;

fn read(content_type: &[u8], body: &[u8]) -> Values {
    check_headers([(&b"Content-Type"[..], content_type)].into_iter())?;
    let mut values = BTreeSet::new();
    FIELDS.read(Some(content_type), body, &mut |value| {
        assert!(!value.is_empty() && value == value.trim_ascii());
        values.insert(value.to_vec());
        Ok(())
    })?;
    Ok(values)
}

fn assert_charged(values: &Values, value: &str) {
    let value = value.trim_ascii().as_bytes();
    assert!(
        value.is_empty()
            || values
                .as_ref()
                .map_or(true, |values| values.contains(value))
    );
}

fn check_json(content_type: &[u8], body: &[u8]) {
    let (labelled, mislabelled) = (read(JSON, body), read(content_type, body));
    if labelled.is_ok() && body.starts_with(b"{") {
        serde_json::from_slice::<serde::de::IgnoredAny>(body).unwrap();
    }
    let is_json = serde_json::from_slice::<serde::de::IgnoredAny>(body).is_ok();
    assert!(!is_json || !matches!(labelled, Err(Unreadable::MalformedJson { .. })));
    let Ok(document @ Value::Object(_)) = serde_json::from_slice(body) else {
        return;
    };
    assert!(matches!(labelled, Ok(_) | Err(Unreadable::ValuesTooLong)));
    assert_eq!(
        read(JSON, &[b"\xef\xbb\xbf", body, b"\r\n"].concat()),
        labelled
    );
    for value in POINTERS
        .iter()
        .filter_map(|pointer| document.pointer(pointer))
    {
        for text in value
            .as_array()
            .into_iter()
            .flatten()
            .chain([value])
            .filter_map(Value::as_str)
        {
            assert_charged(&labelled, text);
            assert_charged(&mislabelled, text);
        }
    }
}

fn check_length(body: &[u8]) {
    let (mut fields, mut lengths) = (Fields::new(Aspect::Length), Vec::new());
    fields.add_json("").unwrap();
    let read = fields.read(Some(JSON), body, &mut |length| {
        lengths.push(length.to_vec());
        Ok(())
    });
    if let (Ok(()), Ok(document)) = (read, serde_json::from_slice::<Value>(body)) {
        assert_eq!(
            lengths,
            [document
                .as_array()
                .map_or(1, Vec::len)
                .to_string()
                .into_bytes()]
        );
    }
}

fn check_form(body: &[u8]) {
    let values = read(FORM, body);
    for (name, value) in form_urlencoded::parse(body) {
        if name == "to" && !value.contains(char::REPLACEMENT_CHARACTER) {
            assert_charged(&values, &value);
        }
    }
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let (line, body) = two_texts(input);
    check_json(line, body);
    check_form(body);
    check_length(body);
    let (before, after) = body.split_at(line.len().min(body.len()));
    let with_part = [before, PART, after, b"--\r\n"].concat();
    assert_charged(&read(MULTIPART, &with_part), "victim");
    assert_charged(
        &read(
            &[MULTIPART, b";", line].concat(),
            &[PART, b"--\r\n"].concat(),
        ),
        "victim",
    );
});
