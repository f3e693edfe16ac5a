//! Follows a pointer through JSON text, into every member that an application might take, and
//! checks the rest. It accepts what serde_json does, and skips short strings in half the
//! instructions.

use super::MAX_DEPTH;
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

    #[inline]
    fn is_named(&self, quoted: &[u8]) -> bool {
        match (quoted, self.folded.as_bytes()) {
            // Tells most names apart.
            ([_, first @ (..=b'[' | b']'..0x80), ..], [wanted, ..])
                if first.to_ascii_lowercase() != *wanted =>
            {
                false
            }
            ([_, name @ .., _], _) if !name.contains(&b'\\') => {
                str::from_utf8(name).is_ok_and(|it| self.matches(it))
            }
            // A name with half of a surrogate pair is no step's.
            _ => serde_json::from_slice::<String>(quoted).is_ok_and(|name| self.matches(&name)),
        }
    }

    /// Go and .NET match names in any case.
    fn matches(&self, name: &str) -> bool {
        if name.is_ascii() {
            name.eq_ignore_ascii_case(&self.folded)
        } else {
            fold_case(name).eq(self.folded.chars())
        }
    }
}

/// The steps that are left, or `None` in a value that the pointer does not lead into.
type Path<'p> = Option<&'p [Step]>;
/// The text after what was read. `None` if that is malformed or too deep, or the walk was stopped.
type Rest<'t> = Option<&'t [u8]>;

pub struct Walk<'w> {
    pub text: &'w str,
    /// Takes the text of each value at the pointer's end, and says whether to go on.
    pub at_end: &'w mut dyn FnMut(&str) -> bool,
}

impl<'w> Walk<'w> {
    /// Whether it came to the end of a well-formed text.
    pub fn follow(&mut self, steps: &[Step]) -> bool {
        self.value(self.text.as_bytes(), Some(steps), 0)
            .is_some_and(|rest| after_space(rest).is_empty())
    }

    #[inline(always)]
    fn value(&mut self, text: &'w [u8], path: Path<'_>, depth: usize) -> Rest<'w> {
        match after_space(text) {
            text if matches!(path, Some([])) => self.report(text, depth),
            [b'"', rest @ ..] => after_string(rest),
            [b'{', rest @ ..] if depth < MAX_DEPTH => {
                self.members(rest, path.and_then(<[_]>::split_first), depth + 1)
            }
            [b'[', rest @ ..] if depth < MAX_DEPTH => self.elements(rest, path, depth + 1),
            text => after_bare(text),
        }
    }

    fn report(&mut self, text: &'w [u8], depth: usize) -> Rest<'w> {
        let rest = self.value(text, None, depth)?;
        (self.at_end)(
            self.text
                .get(self.text.len() - text.len()..self.text.len() - rest.len())?,
        )
        .then_some(rest)
    }

    fn members(
        &mut self,
        mut text: &'w [u8],
        path: Option<(&Step, &[Step])>,
        depth: usize,
    ) -> Rest<'w> {
        if let [b'}', rest @ ..] = after_space(text) {
            return Some(rest);
        }
        loop {
            let name = after_space(text);
            let rest = after_string(name.strip_prefix(b"\"")?)?;
            let inner = match path {
                Some((step, further)) if step.is_named(&name[..name.len() - rest.len()]) => {
                    Some(further)
                }
                _ => None,
            };
            match after_space(self.value(after_space(rest).strip_prefix(b":")?, inner, depth)?) {
                [b',', rest @ ..] => text = rest,
                rest => return rest.strip_prefix(b"}"),
            }
        }
    }

    /// An index picks its element. A name is looked for in every element, as a batch is.
    fn elements(&mut self, mut text: &'w [u8], path: Path<'_>, depth: usize) -> Rest<'w> {
        if let [b']', rest @ ..] = after_space(text) {
            return Some(rest);
        }
        for place in 0.. {
            let inner = match path {
                Some(
                    [
                        Step {
                            index: Some(index), ..
                        },
                        further @ ..,
                    ],
                ) => (*index == place).then_some(further),
                path => path,
            };
            match after_space(self.value(text, inner, depth)?) {
                [b',', rest @ ..] => text = rest,
                rest => return rest.strip_prefix(b"]"),
            }
        }
        None
    }
}

#[inline]
fn after_space(mut text: &[u8]) -> &[u8] {
    while let [first @ ..=b' ', rest @ ..] = text
        && matches!(first, b' ' | b'\n' | b'\r' | b'\t')
    {
        text = rest;
    }
    text
}

/// `text` starts after the opening quote.
#[inline(always)]
fn after_string(mut text: &[u8]) -> Rest<'_> {
    loop {
        text = match after_plain(text) {
            [b'"', rest @ ..] => return Some(rest),
            [
                b'\\',
                b'"' | b'\\' | b'/' | b'b' | b'f' | b'n' | b'r' | b't',
                rest @ ..,
            ] => rest,
            [b'\\', b'u', rest @ ..] => {
                rest.split_at_checked(4)
                    .filter(|it| it.0.iter().all(u8::is_ascii_hexdigit))?
                    .1
            }
            _ => return None,
        };
    }
}

/// From the first quote, backslash or control character on. It looks at eight bytes at a time.
#[inline]
fn after_plain(mut text: &[u8]) -> &[u8] {
    const EACH: u64 = u64::MAX / 255;
    while let Some((&bytes, rest)) = text.split_first_chunk() {
        // Flipping this bit puts the quote right after the control characters. A byte below the
        // number taken from it gets its top bit set, and the borrow can only mark later bytes.
        let word = u64::from_le_bytes(bytes);
        let below = (word ^ (EACH * 2)).wrapping_sub(EACH * 0x21)
            | (word ^ (EACH * 0x5c)).wrapping_sub(EACH);
        match below & !word & (EACH * 0x80) {
            0 => text = rest,
            marks => return &text[marks.trailing_zeros() as usize / 8..],
        }
    }
    while let [b' ' | b'!' | b'#'..=b'[' | b']'.., rest @ ..] = text {
        text = rest;
    }
    text
}

/// A number, `true`, `false` or `null`.
fn after_bare(text: &[u8]) -> Rest<'_> {
    let mut rest = match text.strip_prefix(b"-").unwrap_or(text) {
        [b'0', rest @ ..] => rest,
        digits @ [b'1'..=b'9', ..] => after_digits(digits)?,
        _ => {
            return text
                .strip_prefix(b"true")
                .or(text.strip_prefix(b"false"))
                .or(text.strip_prefix(b"null"));
        }
    };
    if let [b'.', fraction @ ..] = rest {
        rest = after_digits(fraction)?;
    }
    match rest {
        [b'e' | b'E', b'+' | b'-', exponent @ ..] | [b'e' | b'E', exponent @ ..] => {
            after_digits(exponent)
        }
        _ => Some(rest),
    }
}

fn after_digits(text: &[u8]) -> Rest<'_> {
    let count = text.iter().take_while(|byte| byte.is_ascii_digit()).count();
    (count > 0).then(|| &text[count..])
}
