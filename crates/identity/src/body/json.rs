//! The values that a JSON pointer leads to. Nothing is built: the rest of the body is only checked.

mod name;
mod tokens;
mod walk;

use serde::de::IgnoredAny;

use super::{Aspect, Found, Result, Unreadable};
use crate::fields::FieldName;
pub use name::FoldedName;
pub use tokens::{Token, Tokens, tokens};
use walk::Step;

pub const MAX_DEPTH: usize = 128;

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
    check_depth(text)?;
    for Pointer(steps) in pointers {
        for place in walk::find(text, steps)? {
            let value = &text[place];
            match aspect {
                Aspect::Length => found(length(value).to_string().as_bytes())?,
                _ => scalars(value, aspect, found)?,
            }
        }
    }
    Ok(())
}

impl From<serde_json::Error> for Unreadable {
    fn from(error: serde_json::Error) -> Self {
        Self::MalformedJson {
            line: error.line(),
            column: error.column(),
        }
    }
}

/// The elements of a well-formed array. Any other value counts 1.
fn length(value: &str) -> usize {
    serde_json::from_str::<Vec<IgnoredAny>>(value).map_or(1, |elements| elements.len())
}

pub fn utf8(body: &[u8]) -> Result<&str> {
    simdutf8::basic::from_utf8(body).map_err(|_| Unreadable::NotUtf8)
}

/// The parsers have other limits, and serde_json has none for what it skips.
fn check_depth(text: &str) -> Result<()> {
    // `[` and `{` differ in one bit. Summed as bytes, which the compiler does 16 at a time.
    let opened = |chunk: &[u8]| {
        chunk.iter().fold(0_u8, |sum, byte| {
            sum.wrapping_add(u8::from(byte | 0x20 == b'{'))
        })
    };
    if text
        .as_bytes()
        .chunks(224)
        .map(opened)
        .map(usize::from)
        .sum::<usize>()
        <= MAX_DEPTH
    {
        return Ok(());
    }
    let mut depth = 0_usize;
    for token in tokens(text) {
        match token {
            Token::Open(_) if depth == MAX_DEPTH => return Err(Unreadable::TooDeep),
            Token::Open(_) => depth += 1,
            Token::Close => depth = depth.saturating_sub(1),
            Token::Name(_) | Token::String(_) | Token::Bare(_) => {}
        }
    }
    Ok(())
}

/// Reports every scalar in a well-formed value: mail libraries take lists, and `{"address": …}`.
fn scalars(value: &str, aspect: Aspect, found: &mut Found<'_>) -> Result<()> {
    tokens(value).try_for_each(|token| match token {
        Token::Open(_) | Token::Close | Token::Name(_) | Token::Bare("null") => Ok(()),
        Token::String(quoted) if !quoted.contains('\\') => {
            found(quoted.trim_matches('"').as_bytes())
        }
        // Only half of a surrogate pair can fail here.
        Token::String(quoted) => found(
            serde_json::from_str::<String>(quoted)
                .map_err(|_| Unreadable::NotUtf8)?
                .as_bytes(),
        ),
        Token::Bare(text) => {
            found(text.as_bytes())?;
            // To most applications 1.5550100e7 is 15550100.
            match text.parse::<f64>() {
                Ok(number) if aspect == Aspect::Readings && text.contains(['.', 'e', 'E']) => {
                    found(number.to_string().as_bytes())
                }
                _ => Ok(()),
            }
        }
    })
}
