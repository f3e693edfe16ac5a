//! What the head of a request says: whether it is a call to a model, and in which format.

use memchr::memmem;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    /// OpenAI's chat and completions.
    Completions,
    Responses,
    Embeddings,
    /// Anthropic and Cohere.
    Messages,
    Gemini,
    Ollama,
    Bedrock,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Route<'p> {
    /// With the model, if the path names one.
    Metered(Format, Option<&'p str>),
    Free,
    /// It may cost money, and its response would not say how much.
    Other,
}

const FREE_METHODS: [&[u8]; 4] = [b"GET", b"HEAD", b"OPTIONS", b"DELETE"];

const FREE_ENDINGS: [&str; 10] = [
    "/count_tokens",
    "/count-tokens",
    ":countTokens",
    ":computeTokens",
    "/responses/input_tokens",
    "/tokenize",
    "/detokenize",
    "/api/show",
    "/cancel",
    ":cancel",
];

/// The first that matches counts.
const METERED_ENDINGS: [(&str, Format); 14] = [
    ("/completions", Format::Completions),
    ("/responses", Format::Responses),
    ("/responses/compact", Format::Responses),
    ("/embeddings", Format::Embeddings),
    ("/embed", Format::Embeddings),
    (":embedContent", Format::Embeddings),
    (":batchEmbedContents", Format::Embeddings),
    ("/messages", Format::Messages),
    (":generateContent", Format::Gemini),
    (":streamGenerateContent", Format::Gemini),
    ("/api/chat", Format::Ollama),
    ("/api/generate", Format::Ollama),
    ("/chat", Format::Messages),
    ("/converse", Format::Bedrock),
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
        match METERED_ENDINGS
            .into_iter()
            .find_map(|(ending, format)| Some((ending, format, before(ending)?)))
        {
            Some((ending, format, before)) => {
                Self::Metered(format, model_in(before, ending, format))
            }
            None if start == path
                && FREE_ENDINGS
                    .into_iter()
                    .any(|ending| before(ending).is_some()) =>
            {
                Self::Free
            }
            None => Self::Other,
        }
    }
}

fn model_in<'p>(before: &'p str, ending: &str, format: Format) -> Option<&'p str> {
    match format {
        // An ARN has slashes in it.
        Format::Bedrock => before.rsplit_once("/model/").map(|(_, model)| model),
        _ if ending.starts_with(':') => before.rsplit('/').next(),
        // Azure.
        _ => before.rsplit_once("/deployments/")?.1.split('/').next(),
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
