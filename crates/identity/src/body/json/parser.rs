//! jiter's parser, with a limit on depth, and for all JSON that applications accept.
//!
//! A pass over many small values takes several times as long as one over prose. So a reader does all
//! its work in this one pass, which also checks the text.

use std::borrow::Cow;
use std::str::Chars;
use std::sync::LazyLock;

use jiter::{Jiter, JiterError, JiterErrorType, JsonErrorType, Peek};
use memchr::memmem::Finder;
use serde::de::IgnoredAny;

use crate::body::{Result, Unreadable};

pub const MAX_DEPTH: usize = 128;

#[derive(Clone, Copy)]
pub enum Value<'t> {
    /// With its quotes and escapes.
    String(&'t str),
    /// A number, `true`, `false` or `null`.
    Bare(&'t str),
    /// Its elements must be read next.
    Array,
    /// Its members must be read next.
    Object,
}

/// A member's name.
#[derive(Clone, Copy)]
pub struct Name<'n> {
    pub text: &'n str,
    /// Whether a backslash in it starts one.
    pub has_escapes: bool,
}

impl Name<'_> {
    /// A surrogate is [masked](as_masked).
    #[inline(always)]
    pub fn letters(self) -> impl Iterator<Item = char> {
        let mut rest = self.text.chars();
        std::iter::from_fn(move || match rest.next()? {
            '\\' if self.has_escapes => unescape(&mut rest),
            letter => Some(letter),
        })
    }
}

/// Takes what follows a backslash.
#[inline]
fn unescape(rest: &mut Chars<'_>) -> Option<char> {
    Some(match rest.next()? {
        'u' => {
            let unit = rest
                .take(4)
                .try_fold(0, |unit, it| Some(unit << 4 | it.to_digit(16)?))?;
            char::from_u32(unit).or(char::from_u32(unit & 0x0fff))?
        }
        'b' => '\x08',
        'f' => '\x0c',
        'n' => '\n',
        'r' => '\r',
        't' => '\t',
        sign => sign,
    })
}

pub struct Parser<'t, 'm> {
    whole: &'t str,
    /// The end of the whole, from where jiter has begun.
    text: &'t str,
    /// The same as jiter sees it.
    masked: &'m [u8],
    jiter: Jiter<'m>,
    depth: usize,
}

/// Has `read` read the one value that `text` must be.
#[inline]
pub fn parse<'t, T>(
    text: &'t str,
    read: impl FnOnce(&mut Parser<'t, '_>, Value<'t>) -> Result<T>,
) -> Result<T> {
    let masked = masked(text.as_bytes());
    let mut parser = Parser {
        whole: text,
        text,
        masked: &masked,
        jiter: Jiter::new(&masked),
        depth: 0,
    };
    let value = parser.value()?;
    let result = read(&mut parser, value)?;
    parser.jiter.finish().map_err(|it| parser.malformed(it))?;
    Ok(result)
}

/// jiter refuses half of a surrogate pair, so it is shown `\u0800` for `\ud800`.
fn masked(text: &[u8]) -> Cow<'_, [u8]> {
    static ESCAPE: LazyLock<Finder<'_>> = LazyLock::new(|| Finder::new(br"\u"));
    let first = memchr::memchr(b'\\', text).and_then(|at| Some(at + ESCAPE.find(&text[at..])?));
    let Some(escapes) = first.map(|first| &text[first..]) else {
        return text.into();
    };
    // Without branches, which lets the compiler take 16 bytes at a time.
    let starts = |text| {
        let at = |offset| <[u8]>::get(text, offset..).unwrap_or_default();
        let fours = at(0).iter().zip(at(1)).zip(at(2)).zip(at(3));
        fours.map(|(((&a, &b), &c), &d)| {
            (a == b'\\') & (b == b'u') & (c | 0x20 == b'd') & (d >= b'8')
        })
    };
    if !starts(escapes).fold(false, |has_any, is_start| has_any | is_start) {
        return text.into();
    }
    let mut copy = text.to_vec();
    for (digit, is_start) in copy[2..].iter_mut().zip(starts(text)) {
        *digit = if is_start { b'0' } else { *digit };
    }
    copy.into()
}

/// How a letter reads in a name that has it as an escape. Only those that take a pair differ.
pub(super) fn as_masked(letter: char) -> impl Iterator<Item = char> {
    let mut units = [0; 2];
    let length = letter.encode_utf16(&mut units).len();
    let mask = if length == 2 { 0x0fff } else { 0xffff };
    units
        .into_iter()
        .take(length)
        .filter_map(move |unit| char::from_u32((unit & mask).into()))
}

impl<'t> Parser<'t, '_> {
    /// All that has not been read.
    #[inline]
    pub fn rest(&self) -> &'t str {
        &self.text[self.jiter.current_index()..]
    }

    /// `read` gets each value, with what `identify` has made of its name.
    #[inline(always)]
    pub fn each_member<T>(
        &mut self,
        mut identify: impl FnMut(Name<'_>) -> T,
        mut read: impl FnMut(&mut Self, T, Value<'t>) -> Result<()>,
    ) -> Result<()> {
        const LONG_TEXT: usize = 16 << 10;
        if self.whole.len() >= LONG_TEXT {
            return self.each_member_undecoded(identify, read);
        }
        self.enter()?;
        let mut next = self.jiter.known_object();
        loop {
            let name = match next {
                Ok(Some(text)) => identify(Name {
                    text,
                    has_escapes: false,
                }),
                Ok(None) => break,
                Err(error) => return Err(self.malformed(error)),
            };
            let value = self.value()?;
            read(self, name, value)?;
            next = self.jiter.next_key();
        }
        self.depth -= 1;
        Ok(())
    }

    /// jiter is quickest with names if it decodes them, unless they are made to be slow. So those of
    /// a long text stay as they are, and are decoded only as far as they are compared.
    #[inline(never)]
    fn each_member_undecoded<T>(
        &mut self,
        mut identify: impl FnMut(Name<'_>) -> T,
        mut read: impl FnMut(&mut Self, T, Value<'t>) -> Result<()>,
    ) -> Result<()> {
        self.enter()?;
        let mut next = self.jiter.next_object_bytes();
        loop {
            let text = match next {
                Ok(Some(masked)) => {
                    let start = masked.as_ptr().addr() - self.masked.as_ptr().addr();
                    self.text
                        .get(start..start + masked.len())
                        .unwrap_or_default()
                }
                Ok(None) => break,
                Err(error) => return Err(self.malformed(error)),
            };
            let name = identify(Name {
                text,
                has_escapes: true,
            });
            let value = self.value()?;
            read(self, name, value)?;
            next = self.jiter.next_key_bytes();
        }
        self.depth -= 1;
        Ok(())
    }

    /// Gives their number.
    #[inline(always)]
    pub fn each_element(
        &mut self,
        mut read: impl FnMut(&mut Self, Value<'t>) -> Result<()>,
    ) -> Result<usize> {
        self.enter()?;
        let (mut next, mut length) = (self.jiter.known_array(), 0);
        while let Some(kind) = next.map_err(|it| self.malformed(it))? {
            let value = self.value_of(kind)?;
            read(self, value)?;
            (next, length) = (self.jiter.array_step(), length + 1);
        }
        self.depth -= 1;
        Ok(length)
    }

    #[inline(always)]
    pub fn skip(&mut self, value: Value<'_>) -> Result<()> {
        match value {
            Value::Array => self.skip_elements().map(drop),
            Value::Object => self.skip_members(),
            Value::String(_) | Value::Bare(_) => Ok(()),
        }
    }

    pub fn skip_elements(&mut self) -> Result<usize> {
        self.each_element(|parser, value| parser.skip(value))
    }

    fn skip_members(&mut self) -> Result<()> {
        self.each_member(|_| (), |parser, (), value| parser.skip(value))
    }

    #[inline(always)]
    fn enter(&mut self) -> Result<()> {
        self.depth += 1;
        if self.depth > MAX_DEPTH {
            return Err(Unreadable::TooDeep);
        }
        Ok(())
    }

    #[inline(always)]
    fn value(&mut self) -> Result<Value<'t>> {
        let kind = self.jiter.peek().map_err(|it| self.malformed(it))?;
        self.value_of(kind)
    }

    #[inline(always)]
    fn value_of(&mut self, kind: Peek) -> Result<Value<'t>> {
        let start = self.jiter.current_index();
        // A slice that cannot panic costs nothing where it is not used.
        let read = |it: &Self| {
            it.text
                .get(start..it.jiter.current_index())
                .unwrap_or_default()
        };
        if kind == Peek::String {
            return match self.jiter.known_bytes() {
                Ok(_) => Ok(Value::String(read(self))),
                Err(error) => Err(self.malformed(error)),
            };
        }
        if kind.is_num() {
            return match self.jiter.known_number_bytes(kind) {
                Ok(_) => Ok(Value::Bare(read(self))),
                Err(error) => self.long_number(start, error).map(Value::Bare),
            };
        }
        let word = match kind {
            Peek::Array => return Ok(Value::Array),
            Peek::Object => return Ok(Value::Object),
            Peek::Null => self.jiter.known_null(),
            _ => self.jiter.known_bool(kind).map(drop),
        };
        word.map_err(|it| self.malformed(it))?;
        Ok(Value::Bare(read(self)))
    }

    /// jiter refuses one of over 4,300 digits. serde_json reads it, and jiter begins anew after it.
    #[cold]
    fn long_number(&mut self, start: usize, error: JiterError) -> Result<&'t str> {
        let text = &self.text[start..];
        let mut numbers = serde_json::Deserializer::from_str(text).into_iter::<IgnoredAny>();
        if error.error_type != JiterErrorType::JsonError(JsonErrorType::NumberOutOfRange)
            || !matches!(numbers.next(), Some(Ok(_)))
        {
            return Err(self.malformed(error));
        }
        let (number, rest) = text.split_at(numbers.byte_offset());
        self.text = rest;
        self.masked = &self.masked[start + number.len()..];
        self.jiter = Jiter::new(self.masked);
        Ok(number)
    }

    #[cold]
    fn malformed(&self, error: JiterError) -> Unreadable {
        let at = self.whole.len() - self.text.len() + error.index;
        let before = &self.whole.as_bytes()[..at.min(self.whole.len())];
        let line_start = memchr::memrchr(b'\n', before).map_or(0, |end| end + 1);
        Unreadable::MalformedJson {
            line: memchr::memchr_iter(b'\n', before).count() + 1,
            column: before.len() - line_start + 1,
        }
    }
}
