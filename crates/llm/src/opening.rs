//! Nearly every event of a stream starts as the one before it, up to a few words of output. Knowing
//! that start saves parsing it again.

use crate::estimate::Estimate;

const MAX_LENGTH: usize = 512;
/// Every provider that streams events has it in the name of each figure of its usage.
const IN_FIGURES: &[u8] = b"ken";

#[derive(Default)]
pub struct Opening {
    /// An event up to and with the quote that opens its output. Empty until there has been one.
    start: Vec<u8>,
    /// A byte of what followed the output, and its place there. It is the end of the list of
    /// choices, which a finish reason would move.
    mark: (usize, u8),
}

impl Opening {
    /// `closing` is the rest of the line after the output.
    pub fn learn(&mut self, start: &[u8], closing: &[u8]) {
        let has_figure = |text| {
            memchr::memchr_iter(IN_FIGURES[0], text).any(|at| start[at..].starts_with(IN_FIGURES))
        };
        if start.len() <= MAX_LENGTH && !has_figure(start) {
            start.clone_into(&mut self.start);
            let at = memchr::memrchr(b']', closing).unwrap_or(0);
            self.mark = (at, closing.get(at).copied().unwrap_or_default());
        }
    }

    /// The length and the output of the event that `text` starts with, if that opens so, is whole
    /// and has no usage and no finish reason.
    #[inline]
    pub fn skim(&self, text: &[u8]) -> Option<(usize, Estimate)> {
        let (output, rest) = Estimate::of_string(
            text.strip_prefix(&self.start[..])
                .filter(|_| !self.start.is_empty())?,
        )?;
        if rest.get(self.mark.0) != Some(&self.mark.1) {
            return None;
        }
        let is_stop = |&at: &usize| rest[at] != IN_FIGURES[0] || rest[at..].starts_with(IN_FIGURES);
        match &rest[memchr::memchr3_iter(b'\n', b'\r', IN_FIGURES[0], rest).find(is_stop)?..] {
            [b'\n', b'\n', after @ ..] | [b'\r', b'\n', b'\r', b'\n', after @ ..] => {
                Some((text.len() - after.len(), output))
            }
            _ => None,
        }
    }
}
