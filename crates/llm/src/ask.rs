//! What the body of a call asks for: its model, how much input it has, and the most output that it
//! allows.

use crate::estimate::Estimate;
use crate::object::Object;
use crate::{Format, Tier};
use limit_id_identity::{
    body::json::{self, Token, tokens},
    body::{Result, Unreadable, text_of},
};
use limit_id_limiter::rule::MAX_COUNT;
use std::ops::Range;

/// The tokens of an image or a file that the request holds.
const INLINE_FILE: u64 = 1000;
const MAX_MODEL_LENGTH: usize = 256;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Ask<'a> {
    pub model: &'a str,
    /// An estimate.
    pub input: u64,
    /// For each choice.
    pub cap: Option<u64>,
    pub choices: u64,
    pub has_several_prompts: bool,
    pub tier: Tier,
    /// Its usage would come only with a later request.
    pub is_background: bool,
    /// For a stream that has not asked for its usage: the change that does.
    pub splice: Option<Splice>,
}

/// Puts `text` in the place of some bytes of the body.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Splice {
    pub start: usize,
    pub end: usize,
    pub text: &'static str,
}

impl<'a> Ask<'a> {
    /// `keep` copies the model's name to memory that outlives the body.
    pub fn read<E: From<Unreadable>>(
        format: Format,
        body: &[u8],
        keep: impl FnOnce(&str) -> Result<&'a str, E>,
    ) -> Result<Self, E> {
        let text = json::checked(text_of(body)?)?;
        let mut input = Estimate::default();
        let top = Object::read(text, SETTINGS, &mut |value| weigh(value, &mut input))?;
        let (cap, choices) = output(format, &top)?;
        let is_stream = top.get::<bool>("stream")? == Some(true);
        let model = top.get::<String>("model")?.unwrap_or_default();
        if model.len() > MAX_MODEL_LENGTH || model.contains(char::is_control) {
            return Err(Unreadable::Mistyped("model").into());
        }
        if let Some(prompt) = top.raw("prompt") {
            weigh(prompt, &mut input);
        }

        Ok(Self {
            input: input.tokens().max(1),
            cap,
            choices,
            has_several_prompts: prompts(&top) > 1,
            tier: Tier::named(
                top.get::<String>("service_tier")?
                    .unwrap_or_default()
                    .as_bytes(),
            ),
            is_background: format == Format::Responses
                && top.get::<bool>("background")? == Some(true),
            splice: if is_stream && format == Format::Completions {
                ask_for_usage(body, text, &top)?
            } else {
                None
            },
            model: keep(&model)?,
        })
    }

    /// `unless_capped` is for each choice too.
    pub fn most_output(&self, unless_capped: u64) -> u64 {
        self.cap
            .unwrap_or(unless_capped)
            .saturating_mul(self.choices)
            .min(MAX_COUNT)
    }
}

/// The members of a body that are read. All others are input.
const SETTINGS: &[&str] = &[
    "model",
    "stream",
    "stream_options",
    "service_tier",
    "background",
    "n",
    "best_of",
    "prompt",
    "max_tokens",
    "max_completion_tokens",
    "max_output_tokens",
    "n_predict",
    "generationConfig",
    "generation_config",
    "inferenceConfig",
    "options",
];

fn output(format: Format, top: &Object<'_>) -> Result<(Option<u64>, u64)> {
    let (cap, choices) = match format {
        Format::Embeddings => return Ok((Some(0), 1)),
        Format::Completions => {
            // Servers differ in which of these they obey.
            let cap = top
                .count("max_completion_tokens")?
                .max(top.count("max_tokens")?)
                .max(top.count("n_predict")?);
            (
                cap,
                Some(
                    top.count("n")?
                        .max(top.count("best_of")?)
                        .unwrap_or(1)
                        .saturating_mul(prompts(top)),
                ),
            )
        }
        Format::Responses => (top.count("max_output_tokens")?, None),
        Format::Messages => (top.count("max_tokens")?, None),
        Format::Gemini => {
            let names = &[
                "maxOutputTokens",
                "max_output_tokens",
                "candidateCount",
                "candidate_count",
            ];
            let config = top.object(top.either("generationConfig", "generation_config")?, names)?;
            (
                config.count(config.either(names[0], names[1])?)?,
                config.count(config.either(names[2], names[3])?)?,
            )
        }
        Format::Ollama => (
            top.object("options", &["num_predict"])?
                .count("num_predict")?,
            None,
        ),
        Format::Bedrock => (
            top.object("inferenceConfig", &["maxTokens"])?
                .count("maxTokens")?,
            None,
        ),
    };
    Ok((cap, choices.unwrap_or(1).max(1)))
}

/// A list of numbers is one prompt, in tokens.
fn prompts(top: &Object<'_>) -> u64 {
    let is_list =
        |prompt: &&str| matches!(tokens(prompt).nth(1), Some(Token::Open | Token::String(_)));
    top.raw("prompt").filter(is_list).map_or(1, json::length) as u64
}

fn ask_for_usage(body: &[u8], text: &str, top: &Object<'_>) -> Result<Option<Splice>> {
    let place = |part: &str| {
        let start = part.as_ptr().addr() - body.as_ptr().addr();
        start..start + part.len()
    };
    let inside = |object: &str| place(&object.trim_ascii_start()[1..1]);
    let options = top.object("stream_options", &["include_usage"])?;
    let (Range { start, end }, text) =
        match (top.raw("stream_options"), options.raw("include_usage")) {
            _ if options.get::<bool>("include_usage")? == Some(true) => return Ok(None),
            (None, _) => (inside(text), r#""stream_options":{"include_usage":true},"#),
            (_, Some(value)) => (place(value), "true"),
            (Some(null @ "null"), _) => (place(null), r#"{"include_usage":true}"#),
            (Some(options), None) if tokens(options).nth(2).is_none() => {
                (inside(options), r#""include_usage":true"#)
            }
            (Some(options), None) => (inside(options), r#""include_usage":true,"#),
        };
    Ok(Some(Splice { start, end, text }))
}

/// A name or a number counts as a token, which is about what a chat's template adds.
fn weigh(value: &str, input: &mut Estimate) {
    let mut latest_name = "";
    for token in tokens(value) {
        match token {
            Token::String(quoted) if is_inline_file(latest_name, quoted) => {
                input.add_tokens(INLINE_FILE)
            }
            Token::String(quoted) => input.add_text(&quoted.as_bytes()[1..quoted.len() - 1]),
            Token::Name(quoted) => {
                latest_name = quoted.trim_matches('"');
                input.add_tokens(1 + latest_name.len() as u64 / 12);
            }
            Token::Bare(_) if value.starts_with(['[', '{']) => input.add_tokens(1),
            Token::Bare(_) | Token::Open | Token::Close => {}
        }
    }
}

/// By its place as well as its looks, or a prompt could pose as one.
fn is_inline_file(name: &str, quoted: &str) -> bool {
    const SHORTEST: usize = 64;
    let has_place = match name {
        "url" | "image_url" => quoted.starts_with("\"data:"),
        _ => matches!(name, "data" | "file_data" | "bytes" | "images"),
    };
    // Some encoders escape the `+`, `/` and `=` of base64.
    let is_base64 = |at: usize| {
        matches!(
            quoted.as_bytes()[at..],
            [_, _, b'0', b'0', b'2' | b'3', b'a'..=b'f' | b'A'..=b'F', ..]
        )
    };
    has_place
        && quoted.len() > SHORTEST
        && quoted.is_ascii()
        && memchr::memchr(b' ', quoted.as_bytes()).is_none()
        && memchr::memmem::find_iter(quoted.as_bytes(), br"\u").all(is_base64)
}
