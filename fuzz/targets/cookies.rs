//! Nothing in a query or a Cookie header hides a value that a plain parser would find.

#![no_main]

use limit_id_fuzz::two_texts;
use limit_id_identity::fields::{FieldName, form_decoded};

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let name = FieldName::new("api_key");
    let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();

    let found: Vec<_> = name
        .in_query(input)
        .map(|value| text(&form_decoded(value).collect::<Vec<_>>()))
        .collect();
    for (key, value) in form_urlencoded::parse(input) {
        let is_wanted =
            ["api_key", "api.key", "api_key[]", "[api_key]"].contains(&&*key.to_ascii_lowercase());
        assert!(!is_wanted || value.is_empty() || found.iter().any(|found| *found == value));
    }

    let found: Vec<_> = name.in_cookies(input).collect();
    for pair in input.split(|&byte| byte == b';') {
        assert!(
            pair.trim_ascii_start()
                .strip_prefix(b"api_key=")
                .is_none_or(|value| found.contains(&value))
        );
    }

    let (before, after) = two_texts(input);
    assert!(
        name.in_query(&[before, b"&api_key=x&", after].concat())
            .any(|value| value == b"x")
    );
    assert!(
        name.in_cookies(&[before, b"; api_key=x;", after].concat())
            .any(|value| value == b"x")
    );
});
