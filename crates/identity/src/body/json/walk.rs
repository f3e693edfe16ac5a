//! Follows a pointer into every member that an application might take.

use super::name::Wanted;
use super::{Parser, Value};
use crate::body::{Aspect, Found, MAX_TEXT, Result, Unreadable};

#[derive(Debug)]
pub struct Step {
    pub name: String,
    wanted: Wanted,
    index: Option<usize>,
}

impl Step {
    pub fn new(name: String) -> Self {
        Self {
            wanted: Wanted::new(&name),
            index: name.parse().ok(),
            name,
        }
    }
}

/// Reports what `steps` lead to in one value.
pub fn walk<'t>(
    parser: &mut Parser<'t, '_>,
    value: Value<'t>,
    steps: &[Step],
    (aspect, found): (Aspect, &mut Found<'_>),
) -> Result<()> {
    let [step, further @ ..] = steps else {
        return match aspect {
            Aspect::Length => found(length(parser, value)?.to_string().as_bytes()),
            _ => scalars(parser, value, aspect, found),
        };
    };
    match value {
        Value::Object => parser.each_member(
            |name| step.wanted.is(name),
            |parser, is_wanted, value| {
                if is_wanted {
                    walk(parser, value, further, (aspect, found))
                } else {
                    parser.skip(value)
                }
            },
        ),
        // An index picks its element. A name is looked for in every element, as a batch is.
        Value::Array => {
            let mut places = 0..;
            let read = parser.each_element(|parser, value| match (step.index, value) {
                (None, Value::Array | Value::Object) => walk(parser, value, steps, (aspect, found)),
                (Some(index), _) if places.next() == Some(index) => {
                    walk(parser, value, further, (aspect, found))
                }
                _ => parser.skip(value),
            });
            read.map(drop)
        }
        Value::String(_) | Value::Bare(_) => Ok(()),
    }
}

/// The elements of an array. Any other value counts 1.
fn length(parser: &mut Parser<'_, '_>, value: Value<'_>) -> Result<usize> {
    match value {
        Value::Array => parser.skip_elements(),
        _ => parser.skip(value).map(|()| 1),
    }
}

/// Reports every scalar in a value: mail libraries take lists, and `{"address": …}`.
#[inline(always)]
fn scalars<'t>(
    parser: &mut Parser<'t, '_>,
    value: Value<'t>,
    aspect: Aspect,
    found: &mut Found<'_>,
) -> Result<()> {
    match value {
        Value::Bare("null") | Value::String("\"\"") => Ok(()),
        _ => nonempty_scalars(parser, value, aspect, found),
    }
}

fn nonempty_scalars<'t>(
    parser: &mut Parser<'t, '_>,
    value: Value<'t>,
    aspect: Aspect,
    found: &mut Found<'_>,
) -> Result<()> {
    match value {
        Value::Array => parser
            .each_element(|parser, value| scalars(parser, value, aspect, found))
            .map(drop),
        Value::Object => {
            parser.each_member(|_| (), |parser, (), it| scalars(parser, it, aspect, found))
        }
        // No letter takes more than this escape does.
        Value::String(quoted) if quoted.len() > (MAX_TEXT + 1) * r"\u0041".len() => {
            Err(Unreadable::ValuesTooLong)
        }
        Value::String(quoted) if !quoted.contains('\\') => {
            found(&quoted.as_bytes()[1..quoted.len() - 1])
        }
        // Only half of a surrogate pair can fail here.
        Value::String(quoted) => found(
            serde_json::from_str::<String>(quoted)
                .map_err(|_| Unreadable::NotUtf8)?
                .as_bytes(),
        ),
        Value::Bare(text) => {
            found(text.as_bytes())?;
            // To most applications 1.5550100e7 is 15550100.
            match text.parse::<f64>() {
                Ok(number) if aspect == Aspect::Readings && text.contains(['.', 'e', 'E']) => {
                    found(number.to_string().as_bytes())
                }
                _ => Ok(()),
            }
        }
    }
}
