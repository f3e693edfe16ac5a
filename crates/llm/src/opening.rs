//! Nearly every event of a stream starts as the one before it, up to a few words of output. Knowing
//! that start saves parsing it again.

use crate::estimate::Estimate;

const MAX_LENGTH: usize = 512;
/// Every provider that streams events has it in the name of each figure of its usage.
const IN_FIGURES: &[u8] = b"ken";

/// An event up to and with the quote that opens its output. Empty until there has been one.
#[derive(Default)]
pub struct Opening(Vec<u8>);

impl Opening {
    pub fn learn(&mut self, start: &[u8]) {
        let has_figure = |text| {
            memchr::memchr_iter(IN_FIGURES[0], text).any(|at| start[at..].starts_with(IN_FIGURES))
        };
        if start.len() <= MAX_LENGTH && !has_figure(start) {
            start.clone_into(&mut self.0);
        }
    }

    /// The length and the output of the event that `text` starts with, if that opens so, is whole
    /// and has no usage.
    #[inline]
    pub fn skim(&self, text: &[u8]) -> Option<(usize, Estimate)> {
        let (output, rest) = Estimate::of_string(
            text.strip_prefix(&self.0[..])
                .filter(|_| !self.0.is_empty())?,
        )?;
        let is_stop = |&at: &usize| rest[at] != IN_FIGURES[0] || rest[at..].starts_with(IN_FIGURES);
        match &rest[memchr::memchr3_iter(b'\n', b'\r', IN_FIGURES[0], rest).find(is_stop)?..] {
            [b'\n', b'\n', after @ ..] | [b'\r', b'\n', b'\r', b'\n', after @ ..] => {
                Some((text.len() - after.len(), output))
            }
            _ => None,
        }
    }
}
