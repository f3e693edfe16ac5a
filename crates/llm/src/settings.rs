//! The members of a call's body that are read, in each format. All others are input.

use crate::Format;
use limit_id_identity::body::json::FoldedName;

#[derive(Clone, Copy)]
pub struct Setting<'w> {
    /// In messages, and to look it up.
    pub name: &'static str,
    /// The two are the same for most.
    pub spellings: [&'w str; 2],
    pub kind: Kind,
}

#[derive(Clone, Copy)]
pub enum Kind {
    Plain,
    /// It is input as well.
    Input,
    /// The most output of each choice. Servers differ in which of several they obey.
    Cap,
    Choices,
    /// The tokens that the model may think for, which its cap must exceed.
    ThinkingBudget,
    Object(&'static [Setting<'static>]),
    /// An object or a list of them. Anything else is passed over.
    Objects(&'static [Setting<'static>]),
}

use Kind::{Cap, Choices, Input, Object, Objects, Plain, ThinkingBudget};

const fn one(name: &'static str, kind: Kind) -> Setting<'static> {
    either(name, name, kind)
}

const fn either(name: &'static str, other: &'static str, kind: Kind) -> Setting<'static> {
    Setting {
        name,
        spellings: [name, other],
        kind,
    }
}

type Settings = &'static [Setting<'static>];

const COMMON: Settings = &[
    one("model", Plain),
    one("stream", Plain),
    // Bedrock has an object here.
    either(
        "service_tier",
        "serviceTier",
        Objects(&[one("type", Plain)]),
    ),
];

/// Anthropic's, and Cohere's.
const THINKING: Setting<'_> = one(
    "thinking",
    Objects(&[
        one("budget_tokens", ThinkingBudget),
        one("token_budget", ThinkingBudget),
    ]),
);

/// OpenRouter's.
const REASONING: Setting<'_> = one("reasoning", Objects(&[one("max_tokens", ThinkingBudget)]));

const COMPLETIONS: Settings = &[
    one("stream_options", Object(&[one("include_usage", Plain)])),
    one("prompt", Input),
    one("max_completion_tokens", Cap),
    one("max_tokens", Cap),
    one("n_predict", Cap),
    one("n", Choices),
    one("n_cmpl", Choices),
    one("best_of", Choices),
    one("num_generations", Choices),
    one("num_return_sequences", Choices),
    THINKING,
    REASONING,
    one("thinking_budget", ThinkingBudget),
];

const RESPONSES: Settings = &[
    one("background", Plain),
    one("max_output_tokens", Cap),
    // llama.cpp passes these on from any format.
    one("n_predict", Cap),
    one("n", Choices),
    one("n_cmpl", Choices),
    REASONING,
];

const MESSAGES: Settings = &[
    one("speed", Plain),
    one("inference_geo", Plain),
    one("max_tokens", Cap),
    one("fallbacks", Objects(&[one("max_tokens", Cap), THINKING])),
    THINKING,
];

const GEMINI: Settings = &[either(
    "generationConfig",
    "generation_config",
    Object(&[
        either("maxOutputTokens", "max_output_tokens", Cap),
        either("candidateCount", "candidate_count", Choices),
        either(
            "thinkingConfig",
            "thinking_config",
            Objects(&[either("thinkingBudget", "thinking_budget", ThinkingBudget)]),
        ),
    ]),
)];

const OLLAMA: Settings = &[
    one("prompt", Input),
    one("messages", Input),
    one("options", Object(&[one("num_predict", Cap)])),
];

const INFERENCE_CONFIG: Setting<'_> = one(
    "inferenceConfig",
    Object(&[
        one("maxTokens", Cap),
        one("max_tokens", Cap),
        one("max_new_tokens", Cap),
    ]),
);

const BEDROCK: Settings = &[
    INFERENCE_CONFIG,
    one(
        "additionalModelRequestFields",
        Objects(&[
            one("max_tokens", Cap),
            THINKING,
            one(
                "reasoning_config",
                Objects(&[one("budget_tokens", ThinkingBudget)]),
            ),
        ]),
    ),
];

/// Those of Anthropic, Mistral, OpenAI, Meta, Cohere, AI21 and Amazon.
const INVOKE: Settings = &[
    one("speed", Plain),
    one("max_tokens", Cap),
    one("max_tokens_to_sample", Cap),
    one("max_completion_tokens", Cap),
    one("max_gen_len", Cap),
    one("maxTokens", Cap),
    INFERENCE_CONFIG,
    one("textGenerationConfig", Object(&[one("maxTokenCount", Cap)])),
    one("n", Choices),
    one("num_generations", Choices),
    one("numResults", Choices),
    THINKING,
];

const IMAGES: Settings = &[one("n", Choices)];
const TRANSCRIPTION: Settings = &[one("response_format", Plain)];
const RERANK: Settings = &[one("query", Input), one("documents", Input)];

/// Whether the cap of `…/completions` can have this name.
pub fn is_cap_field(name: &str) -> bool {
    let is_taken = |it: &Setting<'_>| {
        it.name.eq_ignore_ascii_case(name) && (it.name != name || !matches!(it.kind, Cap))
    };
    (1..=FoldedName::MAX_LENGTH).contains(&name.len())
        && name
            .bytes()
            .all(|it| it.is_ascii_alphanumeric() || it == b'_')
        && !COMMON.iter().chain(COMPLETIONS).any(is_taken)
}

/// `cap_field` is the operator's name for the cap of `…/completions`.
pub fn of(format: Format, cap_field: &str) -> Vec<Setting<'_>> {
    let own = match format {
        Format::Completions => COMPLETIONS,
        Format::Responses => RESPONSES,
        Format::Messages => MESSAGES,
        Format::Gemini => GEMINI,
        Format::Ollama => OLLAMA,
        Format::Bedrock => BEDROCK,
        Format::Invoke => INVOKE,
        Format::Images => IMAGES,
        Format::Transcription => TRANSCRIPTION,
        Format::Rerank => RERANK,
        Format::Compaction | Format::Embeddings => &[],
    };
    let mut settings = [COMMON, own].concat();
    if format == Format::Completions && settings.iter().all(|it| it.name != cap_field) {
        settings.push(Setting {
            name: "output cap",
            spellings: [cap_field; 2],
            kind: Cap,
        });
    }
    settings
}

/// Where a call that has no cap gets one: the object that it stands in, unless that is the body,
/// and its name. `None` for a format without a cap.
pub fn own_cap<'w>(
    format: Format,
    model: &str,
    cap_field: &'w str,
) -> Option<(Option<&'static str>, &'w str)> {
    let is_by = |maker| format == Format::Invoke && model.contains(maker);
    Some(match format {
        _ if is_by("amazon.nova") => (Some("inferenceConfig"), "maxTokens"),
        _ if is_by("amazon.titan") => (Some("textGenerationConfig"), "maxTokenCount"),
        _ if is_by("meta.") => (None, "max_gen_len"),
        _ if is_by("openai.") => (None, "max_completion_tokens"),
        Format::Completions => (None, cap_field),
        Format::Responses => (None, "max_output_tokens"),
        Format::Messages | Format::Invoke => (None, "max_tokens"),
        Format::Gemini => (Some("generationConfig"), "maxOutputTokens"),
        Format::Ollama => (Some("options"), "num_predict"),
        Format::Bedrock => (Some("inferenceConfig"), "maxTokens"),
        Format::Compaction
        | Format::Embeddings
        | Format::Images
        | Format::Transcription
        | Format::Rerank => return None,
    })
}
