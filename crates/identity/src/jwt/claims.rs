//! Reads a token's payload.

use serde_json::Value;

use super::Object;

/// Whether `claim` is `expected`, or a list that has it.
pub fn names(payload: &Object, claim: &str, expected: &str) -> bool {
    match payload.get(claim) {
        Some(Value::Array(values)) => values.iter().any(|value| value == expected),
        value => value.is_some_and(|value| value == expected),
    }
}

/// In ms since 1970, or `None` if the claim is no number.
pub fn time(payload: &Object, claim: &str, default: u64) -> Option<u64> {
    payload.get(claim).map_or(Some(default), |seconds| {
        Some((seconds.as_f64()? * 1000.0) as u64)
    })
}

/// The claim that a variable calls `name`. An exact name wins, so that no claim which a user may
/// choose, such as `Sub`, can stand in for it.
pub fn text(object: &Object, name: &str) -> Option<String> {
    if let Some(value) = object.get(name) {
        return text_of(value);
    }
    object.iter().find_map(
        |(member, value)| match (after_member(name, member)?, value) {
            ("", _) => text_of(value),
            (rest, Value::Object(inner)) => text(inner, rest.strip_prefix('_')?),
            _ => None,
        },
    )
}

/// A variable's name has only lower-case letters, digits and `_`.
fn after_member<'n>(name: &'n str, member: &str) -> Option<&'n str> {
    member.chars().try_fold(name, |rest, letter| {
        rest.strip_prefix(if letter.is_ascii_alphanumeric() {
            letter.to_ascii_lowercase()
        } else {
            '_'
        })
    })
}

fn text_of(value: &Value) -> Option<String> {
    match value {
        // A claim may be put in a header, which a line break would end.
        Value::String(text) => (!text.contains(char::is_control)).then(|| text.clone()),
        Value::Number(_) | Value::Bool(_) => Some(value.to_string()),
        Value::Array(values) => Some(
            values
                .iter()
                .filter_map(text_of)
                .collect::<Vec<_>>()
                .join(","),
        ),
        Value::Null | Value::Object(_) => None,
    }
}
