//! What the head of a request says: whether it is a call to a model, and in which format.

use memchr::memmem;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    /// OpenAI's chat and completions.
    Completions,
    Responses,
    /// `/responses/compact`
    Compaction,
    Embeddings,
    /// Anthropic and Cohere.
    Messages,
    Gemini,
    Ollama,
    /// Its Converse API.
    Bedrock,
    /// Bedrock's `invoke` and Vertex's `rawPredict`, which take the body of the model's own API.
    Invoke,
    Images,
    Transcription,
    Rerank,
}

/// What the path of a call says.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Endpoint<'p> {
    pub format: Format,
    pub model: Option<&'p str>,
    /// Vertex's location.
    pub region: Option<&'p str>,
    /// `None` where the body says it.
    pub is_stream: Option<bool>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Route<'p> {
    Metered(Endpoint<'p>),
    Free,
    /// It may cost money, and its response would not say how much.
    Other,
}

const FREE_METHODS: [&[u8]; 4] = [b"GET", b"HEAD", b"OPTIONS", b"DELETE"];

const FREE_ENDINGS: [&str; 12] = [
    "/count_tokens",
    "/count-tokens",
    ":countTokens",
    ":computeTokens",
    "/responses/input_tokens",
    "/tokenize",
    "/detokenize",
    "/api/show",
    "/moderations",
    "/count-tokens:rawPredict",
    "/cancel",
    ":cancel",
];

const STREAM: Option<bool> = Some(true);
const WHOLE: Option<bool> = Some(false);

/// The first that matches counts.
const METERED_ENDINGS: [(&str, Format, Option<bool>); 24] = [
    ("/completions", Format::Completions, None),
    ("/responses", Format::Responses, None),
    ("/responses/compact", Format::Compaction, WHOLE),
    ("/embeddings", Format::Embeddings, WHOLE),
    ("/embed", Format::Embeddings, WHOLE),
    (":embedContent", Format::Embeddings, WHOLE),
    (":batchEmbedContents", Format::Embeddings, WHOLE),
    ("/messages", Format::Messages, None),
    (":generateContent", Format::Gemini, WHOLE),
    (":streamGenerateContent", Format::Gemini, STREAM),
    ("/api/chat", Format::Ollama, None),
    ("/api/generate", Format::Ollama, None),
    ("/chat", Format::Messages, None),
    ("/converse", Format::Bedrock, WHOLE),
    ("/converse-stream", Format::Bedrock, STREAM),
    ("/invoke", Format::Invoke, WHOLE),
    ("/invoke-with-response-stream", Format::Invoke, STREAM),
    (":rawPredict", Format::Invoke, WHOLE),
    (":streamRawPredict", Format::Invoke, None),
    ("/images/generations", Format::Images, None),
    ("/images/edits", Format::Images, None),
    ("/audio/transcriptions", Format::Transcription, None),
    ("/rerank", Format::Rerank, WHOLE),
    ("/reranking", Format::Rerank, WHOLE),
];

impl<'p> Route<'p> {
    /// `path` is decoded, and has no query.
    pub fn of<'h>(
        method: &[u8],
        path: &'p [u8],
        mut headers: impl Iterator<Item = (&'h [u8], &'h [u8])>,
    ) -> Self {
        if FREE_METHODS.contains(&method) {
            let becomes_more = |(name, value): (&[u8], &[u8])| {
                name.eq_ignore_ascii_case(b"X-HTTP-Method-Override")
                    || name.eq_ignore_ascii_case(b"Upgrade") && !value.eq_ignore_ascii_case(b"h2c")
            };
            return if headers.any(becomes_more) {
                Self::Other
            } else {
                Self::Free
            };
        }
        let Some(path) = str::from_utf8(path).ok().filter(|_| method == b"POST") else {
            return Self::Other;
        };
        // Some servers end the path at one of these, so what follows must not make a call look
        // free.
        let start = path
            .split(|it: char| it.is_control() || "?#; ".contains(it))
            .next()
            .unwrap_or_default();
        let before = |ending: &str| {
            let start = start.trim_end_matches('/');
            let (before, end) = start.split_at_checked(start.len().checked_sub(ending.len())?)?;
            end.eq_ignore_ascii_case(ending).then_some(before)
        };
        if start == path && FREE_ENDINGS.into_iter().any(|it| before(it).is_some()) {
            return Self::Free;
        }
        let endpoint = METERED_ENDINGS
            .into_iter()
            .find_map(|(ending, format, is_stream)| {
                let model = model_in(before(ending)?, ending, format);
                let format = match format {
                    Format::Invoke => format_of_invoked(model?)?,
                    format => format,
                };
                Some(Endpoint {
                    format,
                    model,
                    region: start.split('/').skip_while(|&it| it != "locations").nth(1),
                    is_stream,
                })
            });
        endpoint.map_or(Self::Other, Self::Metered)
    }
}

fn model_in<'p>(before: &'p str, ending: &str, format: Format) -> Option<&'p str> {
    match format {
        _ if ending.starts_with(':') => before.rsplit('/').next(),
        // An ARN has slashes in it.
        Format::Bedrock | Format::Invoke => before.rsplit_once("/model/").map(|(_, model)| model),
        // Azure.
        _ => before.rsplit_once("/deployments/")?.1.split('/').next(),
    }
}

/// `None` for a model that is billed by the image, the page or the query.
fn format_of_invoked(model: &str) -> Option<Format> {
    const WITHOUT_TOKENS: [&str; 5] = [
        "stability.",
        "-canvas",
        "-image-generator",
        "-ocr",
        "rerank",
    ];
    if WITHOUT_TOKENS.iter().any(|word| model.contains(word)) {
        None
    } else if model.contains("embed") {
        Some(Format::Embeddings)
    } else {
        Some(Format::Invoke)
    }
}

/// Whether a signature or a digest may cover the body.
pub fn is_signed<'h>(
    query: &[u8],
    mut headers: impl Iterator<Item = (&'h [u8], &'h [u8])>,
) -> bool {
    const HEADERS: [&str; 6] = [
        "Signature",
        "Content-Digest",
        "Repr-Digest",
        "Digest",
        "Content-MD5",
        "X-Amz-Content-SHA256",
    ];
    let signs = |value: &[u8]| {
        let scheme = value
            .split(u8::is_ascii_whitespace)
            .next()
            .unwrap_or_default()
            .to_ascii_lowercase();
        scheme.starts_with(b"aws")
            || scheme == b"signature"
            || memmem::find(&scheme, b"hmac-").is_some()
    };
    memmem::find(query, b"X-Amz-Signature=").is_some()
        || headers.any(|(name, value)| {
            HEADERS
                .iter()
                .any(|known| name.eq_ignore_ascii_case(known.as_bytes()))
                || name.eq_ignore_ascii_case(b"Authorization") && signs(value)
        })
}

/// Whether an `Accept-Encoding` offers a coding that the [`Meter`](super::Meter) cannot read.
pub fn needs_identity(accepted: &[u8]) -> bool {
    accepted.split(|&byte| byte == b',').any(|offer| {
        let coding = offer
            .split(|&byte| byte == b';')
            .next()
            .unwrap_or_default()
            .trim_ascii();
        !["", "identity", "gzip", "deflate"]
            .iter()
            .any(|known| coding.eq_ignore_ascii_case(known.as_bytes()))
    })
}
