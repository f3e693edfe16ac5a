//! Follows a pointer through jiter's parser, into every member that an application might take.

use std::ops::Range;

use jiter::{Jiter, JiterResult, Peek};
use serde::de::IgnoredAny;

use super::{Token, tokens};
use crate::spelling::fold_case;

#[derive(Debug)]
pub struct Step {
    pub name: String,
    folded: String,
    index: Option<usize>,
}

impl Step {
    pub fn new(name: String) -> Self {
        Self {
            folded: fold_case(&name).collect(),
            index: name.parse().ok(),
            name,
        }
    }

    /// Go and .NET match names in any case.
    fn is_named(&self, name: &str) -> bool {
        // The first letter tells most names apart.
        if let ([first @ ..0x80, ..], [wanted, ..]) = (name.as_bytes(), self.folded.as_bytes())
            && first.to_ascii_lowercase() != *wanted
        {
            return false;
        }
        if name.is_ascii() {
            name.eq_ignore_ascii_case(&self.folded)
        } else {
            fold_case(name).eq(self.folded.chars())
        }
    }
}

/// Where the values are that `steps` lead to. The caller has limited the depth of `text`.
pub fn find(text: &str, steps: &[Step]) -> serde_json::Result<Vec<Range<usize>>> {
    if let Ok(found) = parse(text.as_bytes(), steps) {
        return Ok(found);
    }
    // jiter also refuses some JSON that applications accept, so serde_json has the last word.
    serde_json::from_str::<IgnoredAny>(text)?;
    parse(&masked(text), steps).map_err(serde::de::Error::custom)
}

/// A copy of well-formed JSON without what jiter refuses: half of a surrogate pair, and very long
/// numbers. Each such token becomes a string of the same length, so all places stay the same.
fn masked(text: &str) -> Vec<u8> {
    const LONG_NUMBER: usize = 1000;
    let mut copy = text.as_bytes().to_vec();
    for token in tokens(text) {
        let odd = match token {
            Token::Name(it) | Token::String(it) if serde_json::from_str::<String>(it).is_err() => {
                it
            }
            Token::Bare(it) if it.len() > LONG_NUMBER => it,
            _ => continue,
        };
        let start = odd.as_ptr().addr() - text.as_ptr().addr();
        let mask = &mut copy[start..][..odd.len()];
        mask.fill(b'"');
        mask[1..odd.len() - 1].fill(0x7f);
    }
    copy
}

fn parse(text: &[u8], steps: &[Step]) -> JiterResult<Vec<Range<usize>>> {
    let mut parser = Jiter::new(text);
    let mut found = Vec::new();
    walk(&mut parser, steps, &mut found)?;
    parser.finish()?;
    Ok(found)
}

/// Reads one value.
fn walk(parser: &mut Jiter<'_>, steps: &[Step], found: &mut Vec<Range<usize>>) -> JiterResult<()> {
    let kind = parser.peek()?;
    let [step, further @ ..] = steps else {
        let start = parser.current_index();
        parser.known_skip(kind)?;
        found.push(start..parser.current_index());
        return Ok(());
    };
    match kind {
        Peek::Object => {
            let mut member = parser.known_object()?;
            while let Some(name) = member {
                if step.is_named(name) {
                    walk(parser, further, found)?;
                } else {
                    skip(parser)?;
                }
                member = parser.next_key()?;
            }
        }
        // An index picks its element. A name is looked for in every element, as a batch is.
        Peek::Array => {
            let mut element = parser.known_array()?;
            let mut place = 0;
            while element.is_some() {
                match step.index {
                    None => walk(parser, steps, found)?,
                    Some(index) if index == place => walk(parser, further, found)?,
                    Some(_) => skip(parser)?,
                }
                element = parser.array_step()?;
                place += 1;
            }
        }
        _ => parser.known_skip(kind)?,
    }
    Ok(())
}

/// Most values are strings, which jiter's own skip reaches only by a detour.
#[inline]
fn skip(parser: &mut Jiter<'_>) -> JiterResult<()> {
    match parser.peek()? {
        Peek::String => parser.known_bytes().map(drop),
        kind => parser.known_skip(kind),
    }
}
