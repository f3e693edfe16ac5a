//! What a response has said so far: its usage, and how it has ended. Only a whole path counts, so
//! nothing that a model writes can pose as either.

use crate::estimate::Estimate;
use crate::figures::{Figures, count_in};
use crate::names::{Figure, Name, Spare};
use crate::receipt::{Item, Receipt, Served, Step};
use crate::tools::Tools;
use crate::{Label, SearchSize, Usage};

/// Further steps are added to the last but one.
const MAX_STEPS: usize = 128;

#[derive(Default)]
pub struct Reported {
    figures: Figures,
    spare: [Option<u64>; Spare::Output as usize + 1],
    steps: Vec<StatedStep>,
    tools: Tools,
    model: Vec<u8>,
    served: Served,
    document: Document,
    /// How much output had been seen at the latest usage. More of it makes that usage stale.
    usage_at: Option<u64>,
    /// Whether that usage was meant to be the last.
    is_last: bool,
    is_stated_in_head: bool,
    /// Counts the times that a choice has finished, a tool was first run, a final usage was stated,
    /// or the end was marked.
    milestones: u32,
    /// By the end of the latest document.
    had_run_tools: bool,
    /// Whether the latest document was the one that `include_usage` adds.
    pub was_usage_alone: bool,
    /// A stream's last events may repeat its text, outside their deltas.
    pub is_in_events: bool,
    /// With several, a running usage may be that of the one which has finished, as vLLM's is.
    pub choices: u64,
    /// How many of them have said why they stopped.
    pub finished: u64,
    /// Whether the response has marked its end in another way.
    pub is_done: bool,
    pub has_failed: bool,
    pub output_seen: Estimate,
}

#[derive(Default)]
struct StatedStep {
    figures: Figures,
    model: String,
    /// An advisor's or a compaction's, which the usage around it leaves out.
    is_extra: bool,
}

#[derive(Clone, Copy, Default)]
struct Document {
    has_usage: bool,
    has_spare: bool,
    has_choices: bool,
    /// Its usage is that of a running answer, unless it also says why that has finished.
    may_go_on: bool,
    has_finished: bool,
    has_error: bool,
}

/// Where a path leads, with what follows.
enum Place<'p> {
    Usage(&'p [Name]),
    Step(&'p [Name]),
    /// Without the `response` that a stream may wrap it in.
    Elsewhere(&'p [Name]),
}

#[inline]
fn place_of(path: &[Name]) -> Place<'_> {
    use Name::*;
    match path {
        [Usage, Steps, Element, rest @ ..] | [Message, Usage, Steps, Element, rest @ ..] => {
            Place::Step(rest)
        }
        [Breakdown, Steps, Element, rest @ ..] | [Groq, Breakdown, Steps, Element, rest @ ..] => {
            Place::Step(
                rest.strip_prefix(&[Usage])
                    .filter(|it| !it.is_empty())
                    .unwrap_or(rest),
            )
        }
        [Usage | GeminiUsage, rest @ ..]
        | [Message | Response | Delta | Groq, Usage, rest @ ..]
        | [Choices, Element, Usage, rest @ ..] => Place::Usage(rest),
        [Response, rest @ ..] | rest => Place::Elsewhere(rest),
    }
}

/// Whether a finish reason says that the provider has failed or declined the call.
fn is_failure(reason: &[u8]) -> bool {
    matches!(
        reason,
        b"error"
            | b"ERROR"
            | b"refusal"
            | b"content_filter"
            | b"content_filtered"
            | b"CONTENT_FILTERED"
            | b"guardrail_intervened"
            | b"insufficient_system_resource"
            | b"SAFETY"
            | b"PROHIBITED_CONTENT"
            | b"BLOCKLIST"
            | b"SPII"
            | b"RECITATION"
    )
}

impl Reported {
    pub fn is_output(&self, path: &[Name]) -> bool {
        match path {
            [Name::Delta] | [Name::Delta | Name::Choices, .., Name::Text] => true,
            [Name::Response] | [.., Name::Text] => !self.is_in_events,
            _ => false,
        }
    }

    /// For an object or an array.
    pub fn note_start_of(&mut self, path: &[Name]) {
        use Name::*;
        match path {
            [] | [.., Other | Delta | Text | Message] | [.., Other, Element] => {}
            [Choices] => self.document.has_choices = true,
            [Choices, Element] | [GeminiUsage] => self.document.may_go_on = true,
            [Error] | [Response, Error] | [Choices, Element, Error] => {
                self.document.has_error = true
            }
            [Usage | Breakdown, Steps] | [Message | Groq, Usage | Breakdown, Steps] => {
                self.steps.clear()
            }
            _ => match place_of(path) {
                Place::Usage(rest) => self.figures.note_start_of(rest),
                Place::Step([]) => self.add_step(),
                Place::Step(_) => {}
                Place::Elsewhere(path) => self.tools.note_start_of(path),
            },
        }
    }

    fn add_step(&mut self) {
        if self.steps.len() == MAX_STEPS
            && let Some(last) = self.steps.pop()
        {
            self.steps[MAX_STEPS - 2].figures.add(&last.figures);
        }
        self.steps.push(StatedStep::default());
    }

    /// For a string that is no output.
    #[inline]
    pub fn note_word(&mut self, path: &[Name], word: &[u8]) {
        if !matches!(path, [.., Name::Other]) {
            self.note_known_word(path, word);
        }
    }

    fn note_known_word(&mut self, path: &[Name], word: &[u8]) {
        use Name::*;
        match (place_of(path), self.steps.last_mut()) {
            (Place::Step([Model]), Some(step)) => step.model = name_in(word),
            (Place::Step([Type]), Some(step)) => {
                step.is_extra = matches!(word, b"advisor_message" | b"compaction")
            }
            (Place::Step(_), _) => {}
            // Bedrock has the tier and the speed in objects.
            (Place::Usage([Tier]) | Place::Elsewhere([Tier] | [Tier, Type]), _) => {
                self.note_tier(word)
            }
            (Place::Usage([Speed]) | Place::Elsewhere([Performance, Speed]), _) => {
                self.served.is_fast = Some(matches!(word, b"fast" | b"optimized"))
            }
            (Place::Usage([Region]), _) => self.served.region = Some(Label::named(word)),
            (Place::Usage([SearchSize]), _) => {
                self.served.search_size = Some(match word {
                    b"low" => self::SearchSize::Low,
                    b"high" => self::SearchSize::High,
                    _ => self::SearchSize::Medium,
                })
            }
            (Place::Usage(rest), _) => self.figures.note_word(rest, word),
            (Place::Elsewhere(path), _) => self.note_word_elsewhere(path, word),
        }
    }

    fn note_tier(&mut self, word: &[u8]) {
        if !matches!(word, b"" | b"auto") && !word.ends_with(b"UNSPECIFIED") {
            self.served.tier = Some(Label::of_tier(word));
        }
    }

    fn note_word_elsewhere(&mut self, path: &[Name], word: &[u8]) {
        use Name::*;
        match (path, word) {
            (_, b"") => {}
            ([Model] | [Message, Model] | [Trace, _, Model], _) => word.clone_into(&mut self.model),
            // Ollama's answer to a request that only loads a model.
            ([Finish], b"load" | b"unload") => {
                self.document.has_usage = true;
                self.document.has_finished = true;
            }
            ([Finish] | [Delta, Finish] | [Choices, Element, Finish], _) => {
                self.document.has_finished = true;
                self.has_failed |= self.choices <= 1 && is_failure(word);
            }
            ([Type], b"response.completed" | b"response.incomplete" | b"message_stop") => {
                self.is_done = true
            }
            ([Error] | [Groq, Error] | [Feedback, Blocked], _)
            | ([Type], b"error" | b"response.failed") => self.document.has_error = true,
            _ => self.tools.note_word(path, word),
        }
    }

    /// For a number, `true`, `false` or `null`.
    #[inline]
    pub fn note_bare(&mut self, path: &[Name], text: &[u8]) {
        if !matches!(path, [.., Name::Other]) && text != b"null" {
            self.note_known_bare(path, text);
        }
    }

    fn note_known_bare(&mut self, path: &[Name], text: &[u8]) {
        use Name::*;
        let is_figure = match place_of(path) {
            Place::Usage(rest) => self.figures.note_bare(rest, text),
            Place::Step(rest) => self
                .steps
                .last_mut()
                .is_some_and(|step| step.figures.note_bare(rest, text)),
            Place::Elsewhere(&[TopFigure(figure)]) => self.figures.read(figure, text).is_some(),
            Place::Elsewhere(&[Metrics, Spare(spare)]) => return self.note_spare(spare, text),
            Place::Elsewhere(&[Spare(spare)]) => {
                self.document.may_go_on = true;
                return self.note_spare(spare, text);
            }
            Place::Elsewhere([ToolUsage, rest @ ..]) => return self.tools.note_bare(rest, text),
            Place::Elsewhere(_) => false,
        };
        // An Anthropic stream opens with its input.
        self.document.has_usage |= is_figure && path[0] != Message;
    }

    fn note_spare(&mut self, spare: Spare, text: &[u8]) {
        if let Some(count) = count_in(text) {
            self.spare[spare as usize] = Some(count);
            self.document.has_spare = true;
        }
    }

    pub fn note_header(&mut self, name: &[u8], value: &[u8]) {
        const START: &[u8] = b"x-amzn-bedrock-";
        let Some((_, name)) = name
            .split_at_checked(START.len())
            .filter(|(start, _)| start.eq_ignore_ascii_case(START))
        else {
            return;
        };
        let spare = match &name.to_ascii_lowercase()[..] {
            b"input-token-count" => Spare::Input,
            b"cache-read-input-token-count" => Spare::CacheReads,
            b"cache-write-input-token-count" => Spare::CacheWrites,
            b"output-token-count" => Spare::Output,
            b"service-tier" => return self.note_tier(value),
            b"performanceconfig-latency" => {
                return self.note_word(&[Name::Performance, Name::Speed], value);
            }
            _ => return,
        };
        self.spare[spare as usize] = count_in(value);
        self.is_stated_in_head = self.spare[Spare::Input as usize].is_some();
    }

    pub fn end_document(&mut self) {
        let it = std::mem::take(&mut self.document);
        self.tools.end_document();
        self.was_usage_alone = it.has_usage && it.has_choices && !it.may_go_on && !it.has_error;
        self.finished += u64::from(it.has_finished);
        self.milestones = self.milestones.wrapping_add(
            (it.has_finished || self.is_done || self.tools.has_run != self.had_run_tools).into(),
        );
        self.had_run_tools = self.tools.has_run;
        self.has_failed |= it.has_error;
        if !it.has_usage && !it.has_spare {
            return;
        }
        let has_stopped = it.has_finished && self.choices <= 1 || it.has_error || self.is_done;
        // Some servers put a usage of zeros in a stream's first event, or in all but its last.
        let has_spare = self.spare.iter().any(|&count| count > Some(0));
        let is_zero = self.figures.is_zero() && self.steps.is_empty() && !has_spare;
        if is_zero && self.is_in_events && it.may_go_on && !has_stopped && !it.has_finished {
            return;
        }
        self.usage_at = Some(self.output_seen.tokens());
        if has_stopped || self.is_last || !it.may_go_on && (!is_zero || self.finished > 0) {
            self.make_final();
        }
    }

    pub fn give_up_document(&mut self) {
        self.document = Document::default();
    }

    /// For `[DONE]`.
    pub fn note_done(&mut self) {
        self.is_done = true;
        self.end_response();
    }

    #[inline]
    pub fn progress(&self) -> u32 {
        self.milestones
    }

    /// Its latest usage stands, unless the provider has failed since.
    pub fn end_response(&mut self) {
        if self.usage_at.is_some() && !self.has_failed {
            self.make_final();
        }
    }

    fn make_final(&mut self) {
        self.is_last = true;
        self.milestones = self.milestones.wrapping_add(1);
    }

    pub fn is_final(&self) -> bool {
        self.is_stated_in_head || self.is_last && self.usage_at == Some(self.output_seen.tokens())
    }

    pub fn has_run_tools(&self) -> bool {
        self.tools.has_run
    }

    /// The usage around the steps, unless they add up to it or more.
    fn own_figures(&self) -> Figures {
        if self.steps.iter().any(|step| !step.is_extra) {
            return Figures::default();
        }
        let mut own = self.figures.clone();
        let [input, reads, writes, output] = self.spare;
        if own.is_zero() {
            own.set(Figure::Input, input.unwrap_or(0));
            own.set(Figure::CacheReads, reads.unwrap_or(0));
            own.set(Figure::CacheWrites, writes.unwrap_or(0));
        }
        // Bedrock's figures close a stream whose own usage may have stopped short.
        if let Some(output) = output.filter(|&count| count > own.usage().output) {
            own.set(Figure::Output, output);
        }
        own
    }

    pub fn usage(&self) -> Usage {
        let steps = self.steps.iter().map(|step| step.figures.usage());
        steps.fold(self.own_figures().usage(), |sum, step| Usage {
            input: sum.input + step.input,
            cache_reads: sum.cache_reads + step.cache_reads,
            cache_writes: sum.cache_writes + step.cache_writes,
            output: sum.output + step.output,
        })
    }

    pub fn receipt(&self) -> Receipt {
        let step_of = |model, figures: &Figures| Step {
            model,
            input: figures.usage().input,
            amounts: figures.tokens(),
        };
        let steps = self.steps.iter();
        let mut receipt = Receipt {
            usage: self.usage(),
            own: step_of(name_in(&self.model), &self.own_figures()),
            steps: steps
                .map(|it| step_of(it.model.clone(), &it.figures))
                .collect(),
            served: self.served,
            ticks: self.figures.ticks(),
            ..Receipt::default()
        };
        for (item, figure) in [
            (Item::Citation, Figure::Citations),
            (Item::AudioSecond, Figure::Seconds),
            (Item::InputImage, Figure::Images),
            (Item::Query, Figure::Queries),
        ] {
            receipt.own.amounts[item] = self.figures.count(figure);
        }
        self.tools.add_to(&mut receipt, &self.figures);
        receipt
    }
}

/// Some encoders escape a slash.
fn name_in(word: &[u8]) -> String {
    String::from_utf8_lossy(word).replace('\\', "")
}
