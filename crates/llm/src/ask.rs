//! What the body of a call asks for: its model, how much input it has, and the most output that it
//! allows.

use crate::edit::{Splice, ask_for_usage};
use crate::estimate::Estimate;
use crate::input::{Input, MAX_OTHER_MODELS};
use crate::object::Object;
use crate::settings::{Kind, own_cap};
use crate::{Endpoint, Format, Label, Service};
use limit_id_identity::body::{Result, Unreadable, is_multipart, multipart};
use limit_id_identity::fields::FieldName;
use limit_id_limiter::rule::MAX_COUNT;

const MAX_MODEL_LENGTH: usize = 256;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Ask<'a> {
    pub model: &'a str,
    /// Those of its fallbacks and tools, one on each line.
    pub other_models: &'a str,
    /// An estimate.
    pub input: u64,
    /// It refers to input that the provider keeps or fetches: a stored response, conversation or
    /// prompt, a compaction, a cached context, or a file by its id or URL.
    pub has_unseen_input: bool,
    /// It holds a file that is no image, whose tokens the estimate cannot tell.
    pub has_inline_document: bool,
    /// Tools that the provider runs, such as a web search.
    pub has_provider_tools: bool,
    /// For each choice.
    pub cap: Option<u64>,
    /// Whether its format has a cap.
    pub can_lower_cap: bool,
    /// The provider refuses a cap that does not exceed it. 0 if there is none.
    pub thinking_budget: u64,
    pub choices: u64,
    pub has_several_prompts: bool,
    pub service: Service,
    pub is_stream: bool,
    /// Its response will state no tokens. A background call's come only with a later request.
    pub is_unmetered: bool,
    /// For a stream that has not asked for its usage: the change that does.
    pub splice: Option<Splice>,
}

impl<'a> Ask<'a> {
    /// `keep` copies the models' names to memory that outlives the body.
    pub fn read<E: From<Unreadable>>(
        format: Format,
        content_type: &[u8],
        body: &[u8],
        cap_field: &str,
        keep: impl FnOnce(&str) -> Result<&'a str, E>,
    ) -> Result<Self, E> {
        let takes_files = matches!(format, Format::Images | Format::Transcription);
        let (models, ask) = if takes_files && is_multipart(content_type) {
            read_form(format, content_type, body)?
        } else {
            read_json(format, body, cap_field)?
        };
        let is_no_name = |it: &String| it.len() > MAX_MODEL_LENGTH || it.contains(char::is_control);
        if models.len() > 1 + MAX_OTHER_MODELS || models.iter().any(is_no_name) {
            return Err(Unreadable::Mistyped("model").into());
        }
        let names = keep(&models.join("\n"))?;
        let (model, other_models) = names.split_once('\n').unwrap_or((names, ""));
        Ok(Self {
            model,
            other_models,
            ..ask
        })
    }

    /// With what the path says, which wins over the body, and with what the model's name says.
    pub fn at(self, endpoint: Endpoint<'a>) -> Self {
        let model = endpoint.model.unwrap_or(self.model);
        let is_any_of = |words: &[&str]| words.iter().any(|word| model.contains(word));
        let states_no_tokens = match endpoint.format {
            Format::Images => model.is_empty() || model.contains("dall-e"),
            Format::Transcription => model.contains("whisper"),
            _ => false,
        };
        Self {
            model,
            service: Service {
                region: endpoint
                    .region
                    .map_or(self.service.region, |it| Label::named(it.as_bytes())),
                ..self.service
            },
            is_stream: endpoint.is_stream.unwrap_or(self.is_stream),
            is_unmetered: self.is_unmetered || states_no_tokens,
            // A prompt that Bedrock keeps stands in the model's place.
            has_unseen_input: self.has_unseen_input || is_any_of(&[":prompt/", "@preset/"]),
            has_provider_tools: self.has_provider_tools
                || is_any_of(&["-search", "-research", "sonar", "compound", ":online"]),
            ..self
        }
    }

    /// Whether the output so far, and the time, would say little of what it has cost.
    pub fn hides_cost_until_end(&self, format: Format) -> bool {
        !self.is_stream
            || self.choices > 1
            || self.has_provider_tools
            || self.has_unseen_input
            || self.has_inline_document
            || matches!(format, Format::Images | Format::Transcription)
    }

    /// `unless_capped` is for each choice too.
    pub fn most_output(&self, unless_capped: u64) -> u64 {
        self.cap
            .unwrap_or(unless_capped)
            .saturating_mul(self.choices)
            .min(MAX_COUNT)
    }

    fn with_input(input: &Input) -> Self {
        Self {
            input: input.estimate.tokens().max(1),
            has_unseen_input: input.is_partly_unseen,
            has_inline_document: input.has_inline_document,
            has_provider_tools: input.has_provider_tools,
            choices: 1,
            ..Self::default()
        }
    }
}

/// With the models' names, its own first.
fn read_json(format: Format, body: &[u8], cap_field: &str) -> Result<(Vec<String>, Ask<'static>)> {
    let top = Object::read(format, body, cap_field)?;
    let is_stream = top.get("stream")?.unwrap_or(format == Format::Ollama);
    let mut ask = Ask {
        cap: cap(&top)?,
        can_lower_cap: own_cap(format, "", cap_field).is_some(),
        thinking_budget: thinking_budget(&top),
        service: service(&top),
        is_stream,
        ..Ask::with_input(&top.input)
    };
    for choices in top.each(|kind| matches!(kind, Kind::Choices)) {
        ask.choices = ask.choices.max(choices.count()?.unwrap_or(1));
    }
    match format {
        Format::Completions => {
            let prompts = prompts(&top);
            ask.choices = ask.choices.saturating_mul(prompts);
            ask.has_several_prompts = prompts > 1;
            if is_stream {
                ask.splice = ask_for_usage(body, &top)?;
            }
        }
        Format::Responses => ask.is_unmetered = top.get("background")? == Some(true),
        Format::Ollama if only_loads_model(&top) => {
            (ask.input, ask.cap, ask.can_lower_cap) = (0, Some(0), false);
        }
        Format::Embeddings => ask.cap = Some(0),
        Format::Rerank => {
            ask.cap = Some(0);
            ask.input = ask.input.saturating_add(repeated_query(&top));
        }
        Format::Transcription => {
            let wanted: String = top.get("response_format")?.unwrap_or_default();
            ask.is_unmetered = is_plain_transcript(&wanted);
        }
        _ => {}
    }
    let mut models = vec![top.get("model")?.unwrap_or_default()];
    models.extend(top.input.other_models);
    Ok((models, ask))
}

fn service(top: &Object<'_>) -> Service {
    let word = |outer, name| top.member(outer, name)?.get::<String>().ok()?;
    let label = |word: Option<String>| Label::named(word.unwrap_or_default().as_bytes());
    Service {
        tier: label(word(None, "service_tier").or_else(|| word(Some("service_tier"), "type"))),
        is_fast: word(None, "speed").is_some_and(|speed| speed == "fast"),
        region: label(word(None, "inference_geo")),
        ..top.input.service
    }
}

/// The highest, since the server may obey any of them.
fn cap(top: &Object<'_>) -> Result<Option<u64>> {
    let caps: Vec<_> = top.caps().map(|it| it.count()).collect::<Result<_>>()?;
    let is_lifted = caps.contains(&None);
    Ok(caps.into_iter().flatten().max().filter(|_| !is_lifted))
}

fn thinking_budget(top: &Object<'_>) -> u64 {
    let budgets = top.each(|kind| matches!(kind, Kind::ThinkingBudget));
    budgets.filter_map(|it| it.count().ok()?).max().unwrap_or(0)
}

/// A list of numbers is one prompt, in tokens.
fn prompts(top: &Object<'_>) -> u64 {
    let is_list = |value: &str| {
        let first = value.strip_prefix('[').map(str::trim_ascii_start);
        first.is_some_and(|first| first.starts_with(['"', '[', '{']))
    };
    let prompt = top.member(None, "prompt").filter(|it| is_list(it.value));
    prompt.map_or(1, |prompt| prompt.length)
}

/// Ollama answers a request without a prompt or messages by loading the model, or unloading it.
fn only_loads_model(top: &Object<'_>) -> bool {
    top.each(|kind| matches!(kind, Kind::Input))
        .all(|it| it.value == "\"\"" || it.value.starts_with('[') && it.length == 0)
}

/// The query is read again with each further document.
fn repeated_query(top: &Object<'_>) -> u64 {
    let mut query = Estimate::default();
    let text = top.member(None, "query").map_or("", |it| it.value);
    query.add_text(text.trim_matches('"').as_bytes());
    let documents = top.member(None, "documents").map_or(0, |it| it.length);
    let repeated = query.tokens().saturating_mul(documents.saturating_sub(1));
    repeated.min(MAX_COUNT)
}

/// Text and subtitles have no place for a usage.
fn is_plain_transcript(response_format: &str) -> bool {
    !response_format.is_empty() && !response_format.ends_with("json")
}

/// An edit of images, or a transcription. With the model's name.
fn read_form(
    format: Format,
    content_type: &[u8],
    body: &[u8],
) -> Result<(Vec<String>, Ask<'static>)> {
    const SETTINGS: [&str; 4] = ["model", "n", "stream", "response_format"];
    const INPUT: [&str; 4] = ["prompt", "image", "mask", "file"];
    let names: Vec<_> = SETTINGS
        .into_iter()
        .chain(INPUT)
        .map(FieldName::new)
        .collect();
    let mut settings: [Option<String>; 4] = Default::default();
    let mut input = Input::default();
    multipart::read(&names, content_type, body, |index, value| {
        match SETTINGS.get(index) {
            Some(name) if settings[index].is_some() => return Err(Unreadable::Repeated(name)),
            Some(name) => {
                let text = str::from_utf8(value).map_err(|_| Unreadable::Mistyped(name))?;
                settings[index] = Some(text.trim_ascii().to_owned());
            }
            None if index == SETTINGS.len() => input.estimate.add_text(value),
            None => input.add_file(b""),
        }
        Ok(())
    })?;
    let [model, choices, stream, response_format] = settings.map(Option::unwrap_or_default);
    let choices: u64 = match choices.as_str() {
        "" => 1,
        digits => digits.parse().map_err(|_| Unreadable::Mistyped("n"))?,
    };
    let ask = Ask {
        choices: choices.max(1),
        is_stream: stream == "true",
        is_unmetered: format == Format::Transcription && is_plain_transcript(&response_format),
        ..Ask::with_input(&input)
    };
    Ok((vec![model], ask))
}
