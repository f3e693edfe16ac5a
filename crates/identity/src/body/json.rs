//! The values that a JSON pointer leads to. Nothing is built: the rest of the body is only checked.

mod name;
mod parser;
mod walk;

use super::{Aspect, Found, Result, Unreadable};
use crate::fields::FieldName;
pub use name::FoldedName;
pub use parser::{MAX_DEPTH, Name, Parser, Value, parse};
use walk::{Step, walk};

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error(
    "a JSON pointer starts with \"/\", as in \"/user/email\", and writes \"~\" as \"~0\" and \"/\" as \"~1\""
)]
pub struct BadPointer;

/// RFC 6901.
#[derive(Debug)]
pub struct Pointer(Vec<Step>);

impl Pointer {
    pub const WHOLE_BODY: Self = Self(Vec::new());

    pub fn parse(text: &str) -> Result<Self, BadPointer> {
        let steps = text
            .strip_prefix('/')
            .filter(|steps| !steps.is_empty())
            .ok_or(BadPointer)?;
        if !steps
            .split('~')
            .skip(1)
            .all(|escape| escape.starts_with(['0', '1']))
        {
            return Err(BadPointer);
        }
        Ok(Self(
            steps
                .split('/')
                .map(|step| Step::new(step.replace("~1", "/").replace("~0", "~")))
                .collect(),
        ))
    }

    /// `[user][email]` for `/user/email`.
    pub fn as_form_name(&self) -> FieldName {
        FieldName::new(
            &self
                .0
                .iter()
                .map(|step| format!("[{}]", step.name))
                .collect::<String>(),
        )
    }
}

/// Whether `text` starts as an object or array, and not as a form field such as `[email]=`.
pub fn opens(text: &[u8]) -> bool {
    match text.trim_ascii_start() {
        [b'{', ..] => true,
        [b'[', rest @ ..] => {
            let name = rest
                .iter()
                .take_while(|byte| !b"[]{\",".contains(byte))
                .count();
            rest.get(name) != Some(&b']') || memchr::memchr(b'=', rest).is_none()
        }
        _ => false,
    }
}

pub fn read(
    pointers: &[Pointer],
    aspect: Aspect,
    body: &[u8],
    found: &mut Found<'_>,
) -> Result<()> {
    let text = utf8(body)?;
    pointers.iter().try_for_each(|Pointer(steps)| {
        parse(text, |parser, value| {
            walk(parser, value, steps, (aspect, found))
        })
    })
}

pub fn utf8(body: &[u8]) -> Result<&str> {
    simdutf8::basic::from_utf8(body).map_err(|_| Unreadable::NotUtf8)
}
