//! Tells JSON from server-sent events and AWS event streams, hands the JSON in each to the scanner,
//! and can take out the event that holds nothing but the usage.

use crate::frames::Frames;
use crate::opening::Opening;
use crate::scanner::Scanner;
use crate::usage::Reported;
use std::ops::Range;

const DATA: &[u8] = b"data:";
/// A longer event is not the one to take out, and goes on before its end.
const MAX_HELD: usize = 8 << 10;

/// What goes on in the place of a part of the response.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Edit {
    pub before: Vec<u8>,
    /// Then these bytes of the part itself.
    pub kept: Range<usize>,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Framing {
    #[default]
    Unknown,
    Json,
    /// Or other text, until a line shows that it has events.
    Events,
    Frames,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum LineState {
    /// It has so many bytes, which are those of [`DATA`].
    Start(u8),
    Data,
    Other,
}

/// What becomes of the latest line.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Fate {
    Kept,
    Held,
    Dropped,
}

pub struct Events {
    pub scanner: Scanner,
    pub reported: Reported,
    framing: Framing,
    has_events: bool,
    frames: Option<Box<Frames>>,
    opening: Opening,
    line: LineState,
    is_after_carriage_return: bool,
    hides_usage: bool,
    fate: Fate,
    /// What earlier parts had of an event that may be the one to take out.
    pub held: Vec<u8>,
}

impl Events {
    pub fn new(hides_usage: bool) -> Self {
        Self {
            scanner: Scanner::default(),
            reported: Reported::default(),
            framing: Framing::Unknown,
            has_events: false,
            frames: None,
            opening: Opening::default(),
            line: LineState::Start(0),
            is_after_carriage_return: false,
            hides_usage,
            fate: Fate::Kept,
            held: Vec::new(),
        }
    }

    /// `None` if the part goes on as it is.
    #[inline]
    pub fn read(&mut self, part: &[u8]) -> Option<Box<Edit>> {
        let skimmed = self.skim(part);
        if skimmed == part.len() {
            None
        } else {
            self.read_from(part, skimmed)
        }
    }

    fn read_from(&mut self, part: &[u8], start: usize) -> Option<Box<Edit>> {
        let start = if self.framing == Framing::Unknown {
            self.find_framing(part)
        } else {
            start
        };
        if self.framing == Framing::Frames {
            let frames = self.frames.get_or_insert_default();
            frames.read(&part[start..], &mut self.scanner, &mut self.reported);
            return None;
        }
        if self.framing != Framing::Events {
            self.scanner.scan(&part[start..], &mut self.reported);
            return None;
        }
        let mut edit = Edit {
            kept: 0..start,
            ..Edit::default()
        };
        let mut undecided = start;
        let mut at = start;
        // Where the event starts, if that is in this part.
        let mut event = self.is_between_lines().then_some(start);
        while at < part.len() {
            let skimmed = self.skim(&part[at..]);
            let (length, output) = if skimmed > 0 {
                (skimmed, None)
            } else {
                self.read_line(&part[at..])
            };
            if let Some((event, output)) = event.zip(output) {
                self.opening.learn(
                    &part[event..at + output.start],
                    &part[at + output.end..at + length],
                );
            }
            at += length;
            if skimmed > 0 || part[..at].ends_with(b"\n\n") || part[..at].ends_with(b"\n\r\n") {
                event = Some(at);
            }
            match self.fate {
                Fate::Held if self.held.len() + at - undecided <= MAX_HELD => continue,
                Fate::Dropped => self.held = Vec::new(),
                Fate::Held | Fate::Kept => {
                    self.fate = Fate::Kept;
                    edit.keep(&mut self.held, part, undecided..at);
                }
            }
            undecided = at;
        }
        self.held.extend_from_slice(&part[undecided..]);
        (edit.kept.len() < part.len() || !edit.before.is_empty()).then(|| Box::new(edit))
    }

    /// For a response that nginx has seen the end of: whether it stops short of its own.
    pub fn is_cut_short(&self) -> bool {
        let has_ended = self.reported.is_done || self.reported.finished > 0;
        match self.framing {
            Framing::Unknown => true,
            Framing::Json => !self.scanner.is_idle(),
            Framing::Events => self.has_events && !has_ended,
            Framing::Frames => !has_ended,
        }
    }

    #[inline]
    fn is_between_lines(&self) -> bool {
        self.line == LineState::Start(0) && self.scanner.is_idle()
    }

    /// Passes over one whole event that opens as the last did, and gives its length or 0.
    #[inline]
    fn skim(&mut self, text: &[u8]) -> usize {
        let may_skim = self.fate != Fate::Held && self.is_between_lines();
        if !may_skim {
            return 0;
        }
        let Some((length, output)) = self.opening.skim(text) else {
            return 0;
        };
        self.reported.output_seen.add_piece(output);
        self.fate = Fate::Kept;
        self.is_after_carriage_return = false;
        length
    }

    /// Gives the length of the white space or byte-order mark before it.
    #[cold]
    fn find_framing(&mut self, part: &[u8]) -> usize {
        let Some(start) = part
            .iter()
            .position(|byte| !matches!(byte, 2..=b' ' | 0xEF | 0xBB | 0xBF))
        else {
            return part.len();
        };
        self.framing = match part[start] {
            b'{' | b'[' => Framing::Json,
            byte if Frames::may_start_with(byte) => Framing::Frames,
            _ => Framing::Events,
        };
        self.reported.is_in_events = self.framing == Framing::Events;
        self.has_events = part[start] == b':';
        start
    }

    /// Reads to the end of a line or of `text`, which is not empty. Gives how far that is, and
    /// where the first output is in a line that ends.
    fn read_line(&mut self, text: &[u8]) -> (usize, Option<Range<usize>>) {
        let end = memchr::memchr2(b'\n', b'\r', text);
        let line = &text[..end.unwrap_or(text.len())];
        let is_after_carriage_return = self.is_after_carriage_return;
        self.is_after_carriage_return = end.is_some_and(|end| text[end] == b'\r');
        let mut output = None;
        match (end, self.line) {
            (Some(0), _) if is_after_carriage_return && text[0] == b'\n' => {}
            (Some(0), LineState::Start(0)) => self.end_event(),
            _ => {
                let left = self.read_in_line(line);
                if end.is_some() {
                    output = left.map(|[before, after]| line.len() - before..line.len() - after);
                    self.end_line();
                }
            }
        }
        (end.map_or(text.len(), |end| end + 1), output)
    }

    fn read_in_line(&mut self, mut text: &[u8]) -> Option<[usize; 2]> {
        if self.line == LineState::Start(0) && self.fate != Fate::Held {
            // `data`, `event`, `id` or `retry`. A comment goes on at once.
            let may_start_event =
                matches!(text, [b'd' | b'e' | b'i' | b'r', ..]) && self.scanner.is_idle();
            self.fate = if self.hides_usage && may_start_event {
                Fate::Held
            } else {
                Fate::Kept
            };
        }
        while let (LineState::Start(length), [byte, rest @ ..]) = (self.line, text) {
            self.line = match &DATA[length.into()..] {
                [wanted, ..] if wanted != byte => LineState::Other,
                [_] => LineState::Data,
                _ => LineState::Start(length + 1),
            };
            text = rest;
        }
        if self.line != LineState::Data {
            return None;
        }
        self.has_events = true;
        self.scanner.scan(text, &mut self.reported)
    }

    fn end_line(&mut self) {
        if std::mem::replace(&mut self.line, LineState::Start(0)) == LineState::Data {
            self.scanner.scan(b"\n", &mut self.reported);
            if self.scanner.is_idle() {
                let is_usage_alone = std::mem::take(&mut self.reported.was_usage_alone);
                self.fate = if is_usage_alone && self.fate == Fate::Held {
                    Fate::Dropped
                } else {
                    Fate::Kept
                };
            }
        }
    }

    fn end_event(&mut self) {
        if !self.scanner.is_idle() {
            self.scanner.give_up(&mut self.reported);
        }
        if self.fate == Fate::Held {
            self.fate = Fate::Kept;
        }
    }
}

impl Edit {
    /// What is `held` comes before all of the part.
    #[inline]
    fn keep(&mut self, held: &mut Vec<u8>, part: &[u8], range: Range<usize>) {
        if !held.is_empty() {
            self.before = std::mem::take(held);
        }
        if self.kept.end != range.start {
            self.before.extend_from_slice(&part[self.kept.clone()]);
            self.kept.start = range.start;
        }
        self.kept.end = range.end;
    }
}
