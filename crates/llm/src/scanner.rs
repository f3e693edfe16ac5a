//! Follows JSON that comes in pieces, in constant memory. It checks nothing: a response is passed
//! on whatever it holds.

use crate::estimate::Estimate;
use crate::names::Name;
use crate::usage::Reported;

/// No usage and no output lies deeper.
const MAX_PATH: usize = 8;
/// A word is cut to this. The longest that matter are the names of models.
const MAX_WORD: usize = 160;
const SHORT_STRING: usize = 32;

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Within {
    #[default]
    Nothing,
    /// A number, `true`, `false` or `null`.
    Bare,
    Name,
    /// A string that the model wrote.
    Output,
    Word,
}

#[derive(Default)]
pub struct Scanner {
    /// For each open object the name of its latest member.
    path: [Name; MAX_PATH],
    depth: usize,
    within: Within,
    is_after_name: bool,
    is_after_backslash: bool,
    /// What earlier pieces had of a word.
    word: Vec<u8>,
    output: Estimate,
}

impl Scanner {
    /// Whether it stands between two documents.
    #[inline]
    pub fn is_idle(&self) -> bool {
        self.depth == 0 && self.within == Within::Nothing
    }

    /// Gives how much of `text` is left before and after its first output that is not empty.
    pub fn scan(&mut self, mut text: &[u8], reported: &mut Reported) -> Option<[usize; 2]> {
        let mut first_output = None;
        while let Some((&sign, rest)) = text.split_first() {
            text = match (self.within, sign) {
                (Within::Nothing, b',' | b':' | ..=b' ') => rest,
                (Within::Nothing, b'"') => {
                    self.within = self.kind_of_string(reported);
                    if self.within == Within::Name
                        && let Some(after) = self.read_plain_name(rest)
                    {
                        text = after;
                        continue;
                    }
                    self.word.clear();
                    let is_output = self.within == Within::Output && !rest.starts_with(b"\"");
                    let after = self.read_string(rest, reported);
                    if is_output && first_output.is_none() {
                        first_output = Some([rest.len(), after.len()]);
                    }
                    after
                }
                (Within::Nothing, b'{' | b'[') => {
                    self.open(
                        if sign == b'[' {
                            Name::Element
                        } else {
                            Name::Other
                        },
                        reported,
                    );
                    rest
                }
                (Within::Nothing, b'}' | b']') => {
                    self.close(reported);
                    rest
                }
                (Within::Nothing, _) => {
                    self.within = Within::Bare;
                    self.word.clear();
                    self.read_bare(text, reported)
                }
                (Within::Bare, _) => self.read_bare(text, reported),
                _ => self.read_string(text, reported),
            };
        }
        first_output
    }

    /// Gives up a document that was left open.
    pub fn give_up(&mut self, reported: &mut Reported) {
        reported.give_up_document();
        self.depth = 0;
        self.within = Within::Nothing;
        self.is_after_name = false;
        self.is_after_backslash = false;
    }

    /// The output in a string that has not ended.
    pub fn unfinished_output(&self) -> u64 {
        self.output.tokens()
    }

    /// Empty where it is too deep to matter. The elements of an array at the top are documents.
    fn path(&self) -> &[Name] {
        match self.path.get(..self.depth).unwrap_or_default() {
            [Name::Element, path @ ..] | path => path,
        }
    }

    fn open(&mut self, first: Name, reported: &mut Reported) {
        reported.note_start_of(self.path());
        if let Some(place) = self.path.get_mut(self.depth) {
            *place = first;
        }
        self.depth += 1;
        self.is_after_name = false;
    }

    fn close(&mut self, reported: &mut Reported) {
        self.depth = self.depth.saturating_sub(1);
        self.is_after_name = false;
        if self.depth <= 1 && self.path().is_empty() {
            reported.end_document();
        }
    }

    fn kind_of_string(&self, reported: &Reported) -> Within {
        match self.path() {
            [.., last] if *last != Name::Element && !self.is_after_name => Within::Name,
            path if reported.is_output(path) => Within::Output,
            _ => Within::Word,
        }
    }

    /// Nearly every name is whole and has no escape, and so needs less than `read_string` does.
    #[inline]
    fn read_plain_name<'t>(&mut self, text: &'t [u8]) -> Option<&'t [u8]> {
        let (name, rest) = text.split_at(find_quote_or_backslash(text)?);
        let rest = rest.strip_prefix(b"\":")?;
        self.path[self.depth - 1] = Name::of(name);
        self.within = Within::Nothing;
        self.is_after_name = true;
        Some(rest)
    }

    #[inline]
    fn read_string<'t>(&mut self, text: &'t [u8], reported: &mut Reported) -> &'t [u8] {
        let mut at = usize::from(self.is_after_backslash);
        let end = loop {
            match text
                .get(at..)
                .and_then(find_quote_or_backslash)
                .map(|found| at + found)
            {
                Some(found) if text[found] == b'\\' => at = found + 2,
                end => break end,
            }
        };
        self.is_after_backslash = at > text.len();
        let inside = &text[..end.unwrap_or(text.len())];
        // Only a word that comes in pieces is copied.
        let is_whole = end.is_some() && self.word.is_empty();
        match self.within {
            Within::Output => self.output.add_text(inside),
            _ if is_whole => {}
            _ => self.add_to_word(inside),
        }
        let Some(end) = end else { return &[] };
        let within = self.within;
        let word = if is_whole {
            &inside[..inside.len().min(MAX_WORD)]
        } else {
            &self.word
        };
        match within {
            Within::Name => self.path[self.depth - 1] = Name::of(word),
            Within::Output => reported
                .output_seen
                .add_piece(std::mem::take(&mut self.output)),
            _ => reported.note_word(self.path(), word),
        }
        self.within = Within::Nothing;
        self.is_after_name = within == Within::Name;
        let rest = &text[end + 1..];
        rest.strip_prefix(b":").unwrap_or(rest)
    }

    fn read_bare<'t>(&mut self, text: &'t [u8], reported: &mut Reported) -> &'t [u8] {
        let end = text
            .iter()
            .position(|byte| matches!(byte, 0..=b' ' | b',' | b'}' | b']' | b'{' | b'[' | b'"'));
        let inside = &text[..end.unwrap_or(text.len())];
        let is_whole = end.is_some() && self.word.is_empty();
        if !is_whole {
            self.add_to_word(inside);
        }
        let Some(end) = end else { return &[] };
        self.within = Within::Nothing;
        self.is_after_name = false;
        let word = if is_whole {
            &inside[..end.min(MAX_WORD)]
        } else {
            &self.word
        };
        if self.depth == 1 && word == b"DONE" && self.path().is_empty() {
            reported.note_done();
        } else {
            reported.note_bare(self.path(), word);
        }
        &text[end..]
    }

    fn add_to_word(&mut self, piece: &[u8]) {
        let room = MAX_WORD - self.word.len();
        self.word.extend_from_slice(&piece[..piece.len().min(room)]);
    }
}

/// Eight bytes at a time at first, since most strings are too short to pay for a call of `memchr`.
#[inline]
fn find_quote_or_backslash(text: &[u8]) -> Option<usize> {
    const ONES: u64 = u64::MAX / 255;
    let mut at = 0;
    while let Some(&bytes) = text[at..].first_chunk().filter(|_| at < SHORT_STRING) {
        let zero_at = |byte: u8| u64::from_le_bytes(bytes) ^ (ONES * u64::from(byte));
        let first_zero = |word: u64| word.wrapping_sub(ONES) & !word & ONES << 7;
        match first_zero(zero_at(b'"')) | first_zero(zero_at(b'\\')) {
            0 => at += bytes.len(),
            found => return Some(at + found.trailing_zeros() as usize / 8),
        }
    }
    Some(at + memchr::memchr2(b'"', b'\\', &text[at..])?)
}
