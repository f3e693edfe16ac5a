//! Where each provider states its usage. Only a whole path counts, so nothing that a model writes
//! can pose as one.

use crate::estimate::Estimate;
use crate::{Tier, Usage};
use limit_id_limiter::rule::MAX_COUNT;

/// The names of members, as far as they matter.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Name {
    #[default]
    Other,
    /// In the place of a name, for an array.
    Element,
    Usage,
    GeminiUsage,
    /// An object in a usage that holds more of its figures.
    Details,
    Billed,
    Iterations,
    Figure(Figure),
    /// Ollama's stand at the top.
    TopFigure(Figure),
    Message,
    Response,
    Delta,
    Groq,
    Choices,
    Finish,
    Error,
    Tier,
    Type,
    /// A block of an Anthropic stream, or an item of an OpenAI one.
    Item,
    Text,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Figure {
    /// With what was cached.
    Prompt,
    ToolPrompt,
    /// Without `CacheReads` and `CacheWrites`, where a usage has those.
    Input,
    BilledInput,
    CacheReads,
    CacheWrites,
    /// Parts of `Prompt` or `Input`.
    CachedPart,
    WrittenPart,
    LongCacheWrites,
    Completion,
    Output,
    Thoughts,
    Total,
}

type Figures = [Option<u64>; Figure::Total as usize + 1];

impl Name {
    pub fn of(name: &[u8]) -> Self {
        use Figure::*;
        match name {
            b"content" | b"text" | b"arguments" | b"partial_json" | b"thinking"
            | b"reasoning_content" => Self::Text,
            b"reasoning" | b"refusal" | b"tool_plan" => Self::Text,
            b"usage" | b"meta" => Self::Usage,
            b"usageMetadata" => Self::GeminiUsage,
            b"prompt_tokens_details" | b"input_tokens_details" | b"cache_creation" | b"tokens" => {
                Self::Details
            }
            b"billed_units" => Self::Billed,
            b"iterations" => Self::Iterations,
            b"prompt_tokens" | b"promptTokenCount" => Self::Figure(Prompt),
            b"toolUsePromptTokenCount" => Self::Figure(ToolPrompt),
            b"input_tokens" | b"inputTokens" => Self::Figure(Input),
            b"cache_read_input_tokens" | b"cacheReadInputTokens" => Self::Figure(CacheReads),
            b"cache_creation_input_tokens" | b"cacheWriteInputTokens" => Self::Figure(CacheWrites),
            b"cached_tokens" | b"cachedContentTokenCount" | b"prompt_cache_hit_tokens" => {
                Self::Figure(CachedPart)
            }
            b"cache_write_tokens" => Self::Figure(WrittenPart),
            b"ephemeral_1h_input_tokens" => Self::Figure(LongCacheWrites),
            b"completion_tokens" | b"candidatesTokenCount" => Self::Figure(Completion),
            b"output_tokens" | b"outputTokens" => Self::Figure(Output),
            b"thoughtsTokenCount" => Self::Figure(Thoughts),
            b"total_tokens" => Self::Figure(Total),
            b"prompt_eval_count" => Self::TopFigure(Prompt),
            b"eval_count" => Self::TopFigure(Completion),
            b"message" => Self::Message,
            b"response" => Self::Response,
            b"delta" => Self::Delta,
            b"x_groq" => Self::Groq,
            b"choices" | b"candidates" => Self::Choices,
            b"finish_reason" | b"finishReason" | b"stop_reason" | b"stopReason"
            | b"done_reason" => Self::Finish,
            b"type" => Self::Type,
            b"item" | b"content_block" => Self::Item,
            b"error" => Self::Error,
            b"service_tier" | b"serviceTier" => Self::Tier,
            _ => Self::Other,
        }
    }
}

/// What a response has said so far.
#[derive(Default)]
pub struct Reported {
    /// The latest value of each.
    figures: Figures,
    /// Anthropic's steps, which add up to more than its other figures.
    steps: Option<Box<Figures>>,
    tier: Option<Tier>,
    document: Document,
    /// Whether more has come than the figures that open an Anthropic stream.
    has_usage: bool,
    pub is_final: bool,
    /// Counts the times that a final usage was stated.
    pub revision: u32,
    /// Whether the latest document was the one that `include_usage` adds.
    pub was_usage_alone: bool,
    /// A stream's last events may repeat its text, outside their deltas.
    pub is_in_events: bool,
    /// Then a running usage may be that of the one choice which has finished, as vLLM's is.
    pub has_several_choices: bool,
    pub output_seen: Estimate,
    pub has_finished: bool,
    pub has_failed: bool,
    pub has_run_tools: bool,
}

#[derive(Clone, Copy, Default)]
struct Document {
    has_usage: bool,
    has_choices: bool,
    /// Its usage is that of a running answer, unless it also says why that has finished.
    may_go_on: bool,
    has_finished: bool,
    has_error: bool,
}

/// What follows the name of a usage in the path, if that is where it leads.
fn in_usage(path: &[Name]) -> Option<&[Name]> {
    match path {
        [Name::Usage | Name::GeminiUsage, rest @ ..]
        | [
            Name::Message | Name::Response | Name::Delta | Name::Groq,
            Name::Usage,
            rest @ ..,
        ] => Some(rest),
        _ => None,
    }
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
        match path {
            [Name::Choices] => self.document.has_choices = true,
            [Name::Choices, Name::Element] | [Name::GeminiUsage] => self.document.may_go_on = true,
            [Name::Error] | [Name::Response, Name::Error] => self.document.has_error = true,
            [.., Name::Iterations] if in_usage(path) == Some(&[Name::Iterations]) => {
                self.steps = None
            }
            _ => {}
        }
    }

    pub fn note_word(&mut self, path: &[Name], word: &[u8]) {
        match in_usage(path).unwrap_or(path) {
            [Name::Choices, Name::Element, Name::Finish]
            | [Name::Delta, Name::Finish]
            | [Name::Finish] => self.document.has_finished |= !word.is_empty(),
            [Name::Error] => self.document.has_error |= !word.is_empty(),
            [Name::Item, Name::Type] => {
                self.has_run_tools |= matches!(
                    word,
                    b"server_tool_use"
                        | b"mcp_tool_use"
                        | b"web_search_call"
                        | b"file_search_call"
                        | b"code_interpreter_call"
                        | b"image_generation_call"
                        | b"mcp_call"
                )
            }
            // Bedrock has it in an object.
            [Name::Tier] | [Name::Response, Name::Tier] | [Name::Tier, Name::Other]
                if word != b"auto" =>
            {
                self.tier = Some(Tier::named(word));
            }
            _ => {}
        }
    }

    pub fn note_number(&mut self, path: &[Name], text: &[u8]) {
        let (figure, is_step) = match (path, in_usage(path).unwrap_or_default()) {
            (&[Name::TopFigure(figure)], _)
            | (_, &[Name::Figure(figure)] | &[Name::Details, Name::Figure(figure)]) => {
                (figure, false)
            }
            (_, [Name::Billed, Name::Figure(Figure::Input)]) => (Figure::BilledInput, false),
            (_, &[Name::Iterations, Name::Element, Name::Figure(figure)])
            | (
                _,
                &[
                    Name::Iterations,
                    Name::Element,
                    Name::Details,
                    Name::Figure(figure),
                ],
            ) => (figure, true),
            _ => return,
        };
        let number = str::from_utf8(text)
            .ok()
            .and_then(|text| text.parse::<f64>().ok());
        let Some(count) = number
            .filter(|&it| it >= 0.0)
            .map(|it| (it.ceil() as u64).min(MAX_COUNT))
        else {
            return;
        };
        if is_step {
            let sum = &mut self.steps.get_or_insert_default()[figure as usize];
            *sum = Some((sum.unwrap_or(0) + count).min(MAX_COUNT));
        } else {
            self.figures[figure as usize] = Some(count);
        }
        self.document.has_usage |= path[0] != Name::Message;
    }

    pub fn note_header(&mut self, name: &[u8], value: &[u8]) {
        let figure = match &name.to_ascii_lowercase()[..] {
            b"x-amzn-bedrock-input-token-count" => Figure::Input,
            b"x-amzn-bedrock-output-token-count" => Figure::Output,
            _ => return,
        };
        self.note_number(&[Name::TopFigure(figure)], value);
    }

    pub fn end_document(&mut self) {
        let it = std::mem::take(&mut self.document);
        self.was_usage_alone = it.has_usage && it.has_choices && !it.may_go_on && !it.has_error;
        self.has_usage |= it.has_usage;
        self.has_finished |= it.has_finished && !self.has_several_choices;
        self.has_failed |= it.has_error;
        if it.has_usage
            && (self.is_final || it.has_finished && !self.has_several_choices || !it.may_go_on)
        {
            self.end_response();
        }
    }

    pub fn give_up_document(&mut self) {
        self.document = Document::default();
    }

    pub fn end_response(&mut self) {
        // Some servers open a stream with a usage of zeros.
        self.is_final = self.has_usage && self.usage().input + self.usage().output > 0;
        self.revision = self.revision.wrapping_add(self.is_final.into());
    }

    pub fn usage(&self) -> Usage {
        use Figure::*;
        let figures = self.steps.as_deref().unwrap_or(&self.figures);
        let stated = |it: Figure| figures[it as usize];
        let count = |it: Figure| stated(it).unwrap_or(0);
        let input = match stated(Input).or(stated(BilledInput)) {
            Some(input) if count(Prompt) == 0 => input + count(CacheReads) + count(CacheWrites),
            _ => {
                stated(Prompt).unwrap_or(count(Total).saturating_sub(count(Completion)))
                    + count(ToolPrompt)
            }
        };
        let output = count(Completion).max(count(Output)) + count(Thoughts);
        let cache_reads = count(CacheReads).max(count(CachedPart)).min(input);
        let cache_writes = count(CacheWrites)
            .max(count(WrittenPart))
            .min(input - cache_reads);
        Usage {
            input,
            cache_reads,
            cache_writes,
            long_cache_writes: count(LongCacheWrites).min(cache_writes),
            // Some servers leave thinking out of all but the total.
            output: output.max(count(Total).saturating_sub(input)),
            tier: self.tier,
        }
    }
}
