//! The figures of one usage, and what they come to. Providers differ in which of them include
//! which others.

use crate::Usage;
use crate::names::{Figure, Medium, Name, Side};
use crate::receipt::{Amounts, Item};
use limit_id_limiter::rule::MAX_COUNT;

const FIGURES: usize = Figure::UpstreamCost as usize + 1;
/// xAI's unit, in which all stated costs are kept.
pub const TICKS_A_DOLLAR: f64 = 1e10;

/// The latest value of each figure.
#[derive(Clone)]
pub struct Figures {
    counts: [u64; FIGURES],
    /// A bit for each that was stated.
    stated: u64,
    /// The element of a list that is being read: what it counts, and how many.
    element: (Option<Figure>, Option<u64>),
    reads_explicit_cache: bool,
    /// Then OpenRouter's cost is only its own fee.
    has_own_key: bool,
}

impl Default for Figures {
    fn default() -> Self {
        Self {
            counts: [0; FIGURES],
            stated: 0,
            element: (None, None),
            reads_explicit_cache: false,
            has_own_key: false,
        }
    }
}

/// Rounded up. `None` for anything but a number from 0.
pub fn count_in(text: &[u8]) -> Option<u64> {
    // Nearly all are short and whole, and some streams have several in each event.
    if (1..=12).contains(&text.len()) && text.iter().all(u8::is_ascii_digit) {
        return Some(
            text.iter()
                .fold(0, |count, digit| count * 10 + u64::from(digit - b'0')),
        );
    }
    number_in(text).map(|number| (number.ceil() as u64).min(MAX_COUNT))
}

fn number_in(text: &[u8]) -> Option<f64> {
    text.first().filter(|first| first.is_ascii_digit())?;
    str::from_utf8(text).ok()?.parse().ok()
}

fn figure_of(side: Side, medium: Medium) -> Option<Figure> {
    Some(match (side, medium) {
        (Side::Input, Medium::Audio) => Figure::AudioInput,
        (Side::Input, Medium::Image) => Figure::ImageInput,
        (Side::Input, Medium::Video) => Figure::VideoInput,
        (Side::Cached, Medium::Audio) => Figure::CachedAudio,
        (Side::Cached, Medium::Image) => Figure::CachedImage,
        (Side::Cached, Medium::Video) => return None,
        (Side::Output, Medium::Audio) => Figure::AudioOutput,
        (Side::Output, Medium::Image) => Figure::ImageOutput,
        (Side::Output, Medium::Video) => Figure::VideoOutput,
    })
}

fn figure_at(path: &[Name]) -> Option<Figure> {
    use Name::{Billed, CachedDetails, Details, InputDetails, OutputDetails, Tokens};
    Some(match *path {
        [InputDetails, Name::Figure(Figure::CacheReads)] => Figure::CachedPart,
        [InputDetails, Name::Figure(Figure::CacheWrites)] => Figure::WrittenPart,
        [InputDetails, Tokens(medium)] => figure_of(Side::Input, medium)?,
        [OutputDetails, Tokens(medium)] => figure_of(Side::Output, medium)?,
        [CachedDetails, Tokens(medium)] | [InputDetails, CachedDetails, Tokens(medium)] => {
            figure_of(Side::Cached, medium)?
        }
        [Billed, Name::Figure(Figure::Input)] => Figure::BilledInput,
        [Billed, Name::Figure(Figure::Output)] => Figure::BilledOutput,
        [Billed, Tokens(Medium::Image)] => Figure::BilledImageInput,
        [Name::Figure(figure)]
        | [Details | InputDetails | Billed, Name::Figure(figure)]
        | [InputDetails, Details, Name::Figure(figure)]
        | [OutputDetails, Name::Figure(figure @ Figure::Reasoning)]
        | [
            Name::Figure(Figure::Cost),
            Name::Figure(figure @ Figure::Cost),
        ] => figure,
        _ => return None,
    })
}

/// A `path` here starts inside the usage.
impl Figures {
    pub fn note_start_of(&mut self, path: &[Name]) {
        if let [Name::Media(_) | Name::Writes, Name::Element] = path {
            self.element = (None, None);
        }
    }

    pub fn note_word(&mut self, path: &[Name], word: &[u8]) {
        self.element.0 = match (path, word) {
            (&[Name::Media(side), _, Name::Modality], b"AUDIO") => figure_of(side, Medium::Audio),
            (&[Name::Media(side), _, Name::Modality], b"IMAGE") => figure_of(side, Medium::Image),
            (&[Name::Media(side), _, Name::Modality], b"VIDEO") => figure_of(side, Medium::Video),
            ([Name::Writes, _, Name::Lifetime], b"1h") => Some(Figure::HourWrites),
            ([Name::InputDetails, Name::CacheType], _) => {
                self.reads_explicit_cache = word == b"ephemeral";
                return;
            }
            _ => return,
        };
        self.end_element();
    }

    /// For a number, `true`, `false` or `null`. Gives whether it is a figure.
    pub fn note_bare(&mut self, path: &[Name], text: &[u8]) -> bool {
        match path {
            [Name::OwnKey] => self.has_own_key = text == b"true",
            [Name::Media(_), _, Name::Count] | [Name::Writes, _, Name::Figure(Figure::Input)] => {
                self.element.1 = count_in(text);
                self.end_element();
            }
            _ => return figure_at(path).and_then(|it| self.read(it, text)).is_some(),
        }
        false
    }

    pub fn read(&mut self, figure: Figure, text: &[u8]) -> Option<()> {
        let count = match figure {
            Figure::Cost | Figure::UpstreamCost => {
                (number_in(text)? * TICKS_A_DOLLAR).round() as u64
            }
            Figure::CostInTicks => number_in(text)? as u64,
            _ => count_in(text)?,
        };
        self.set(figure, count);
        Some(())
    }

    fn end_element(&mut self) {
        if let (Some(figure), Some(count)) = self.element {
            self.set(figure, count);
        }
    }

    pub fn set(&mut self, figure: Figure, count: u64) {
        self.counts[figure as usize] = count;
        self.stated |= 1 << figure as u32;
    }

    pub fn add(&mut self, other: &Self) {
        for (sum, count) in self.counts.iter_mut().zip(other.counts) {
            *sum = sum.saturating_add(count).min(MAX_COUNT);
        }
        self.stated |= other.stated;
    }

    /// Whether it has no tokens.
    pub fn is_zero(&self) -> bool {
        use Figure::*;
        [Prompt, Input, Completion, Output]
            .into_iter()
            .all(|it| self.count(it) == 0)
            && self.usage() == Usage::default()
    }

    pub fn is_empty(&self) -> bool {
        self.stated == 0
    }

    pub fn get(&self, figure: Figure) -> Option<u64> {
        (self.stated >> figure as u32 & 1 == 1).then_some(self.count(figure))
    }

    pub fn count(&self, figure: Figure) -> u64 {
        self.counts[figure as usize]
    }

    /// What the provider says that the call has cost, or 0.
    pub fn ticks(&self) -> u64 {
        let upstream = if self.has_own_key {
            self.count(Figure::UpstreamCost)
        } else {
            0
        };
        self.count(Figure::Cost)
            .max(self.count(Figure::CostInTicks))
            .saturating_add(upstream)
    }

    pub fn usage(&self) -> Usage {
        use Figure::*;
        let count = |figure| self.count(figure);
        let input = match self.get(Input).or(self.billed_input()) {
            Some(input) if count(Prompt) == 0 => input + count(CacheReads) + count(CacheWrites),
            _ => {
                let rest = count(Total).saturating_sub(count(Completion));
                self.get(Prompt).unwrap_or(rest) + count(ToolPrompt)
            }
        };
        let mut output = count(Completion)
            .max(count(Output))
            .max(count(BilledOutput));
        output += count(Thoughts);
        // Perplexity leaves reasoning out of the total as well.
        if self.get(Citations).is_some() {
            output += count(Reasoning);
        }
        let cache_reads = count(CacheReads).max(count(CachedPart)).min(input);
        let cache_writes = count(CacheWrites).max(count(WrittenPart));
        Usage {
            input,
            cache_reads,
            cache_writes: cache_writes.min(input - cache_reads),
            // Some servers leave thinking out of all but the total.
            output: output.max(count(Total).saturating_sub(input)),
        }
    }

    fn billed_input(&self) -> Option<u64> {
        let images = self.get(Figure::BilledImageInput);
        let text = self.get(Figure::BilledInput);
        text.or(images)
            .map(|_| text.unwrap_or(0) + images.unwrap_or(0))
    }

    /// Its tokens, each as the one item that it is billed as.
    pub fn tokens(&self) -> Amounts {
        use Figure::*;
        let count = |figure| self.count(figure);
        let mut usage = self.usage();
        usage.output = self.get(BilledOutput).unwrap_or(usage.output);
        if let Some(input) = self.billed_input() {
            usage = Usage {
                input,
                output: usage.output,
                ..Usage::default()
            };
        }
        let mut amounts = Amounts::default();
        amounts.split(
            usage.cache_reads,
            &[
                (Item::CachedAudio, count(CachedAudio)),
                (Item::CachedImage, count(CachedImage)),
            ],
            if self.reads_explicit_cache {
                Item::ExplicitCacheRead
            } else {
                Item::CacheRead
            },
        );
        amounts.split(
            usage.cache_writes,
            &[
                (Item::HalfDayCacheWrite, count(HalfDayWrites)),
                (Item::HourCacheWrite, count(HourWrites)),
            ],
            Item::CacheWrite,
        );
        let images = count(ImageInput).max(count(BilledImageInput));
        amounts.split(
            usage.input - usage.cache_reads - usage.cache_writes,
            &[
                (
                    Item::AudioInput,
                    count(AudioInput).saturating_sub(amounts[Item::CachedAudio]),
                ),
                (
                    Item::ImageInput,
                    images.saturating_sub(amounts[Item::CachedImage]),
                ),
                (Item::VideoInput, count(VideoInput)),
            ],
            Item::Input,
        );
        amounts.split(
            usage.output,
            &[
                (Item::AudioOutput, count(AudioOutput)),
                (Item::ImageOutput, count(ImageOutput)),
                (Item::VideoOutput, count(VideoOutput)),
                (Item::Reasoning, count(Reasoning).max(count(Thoughts))),
            ],
            Item::Output,
        );
        amounts
    }
}
