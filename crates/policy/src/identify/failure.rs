//! Why a request cannot be held against a limit, and what its client is told.

use crate::OutOfMemory;
use crate::config::Key;
use limit_id_identity::Escaped;
use limit_id_identity::body::Unreadable;
use std::borrow::Cow;

#[derive(Clone, Copy)]
pub enum Failure<'r> {
    /// Ask again once the body is read.
    NeedsBody(BodyReader<'r>),
    /// Ask again after the access checks, when `auth_request_set` has filled its variables.
    NeedsAuth,
    /// A `required` key has no value.
    Missing(&'r Key),
    /// Only because the keys that would verify its token have not come yet.
    NoKeys,
    /// Or because its token did not verify.
    InvalidToken,
    /// A call to a model that no zone would count, since each KEY is empty.
    Anonymous,
    Unreadable(Unreadable),
    /// It may cost money that a zone with `unit=` cannot see.
    Unmetered,
    /// With the model.
    Unpriced(&'r str),
    /// By an override.
    Blocked {
        id: u64,
        until: u64,
    },
    /// The operator's fault, and already logged.
    Misconfigured,
    OutOfMemory,
}

/// What reads a body.
#[derive(Clone, Copy)]
pub struct BodyReader<'r> {
    /// Of its variable, without the `$`.
    pub name: &'r str,
    pub max_body: usize,
}

const UNMETERED: &str = "This request may cost money that the budget here cannot count, so it is not passed on. \
    Calls that are billed in tokens are counted, unless they run in the background.";

impl<'r> Failure<'r> {
    /// The status and the text that the client gets.
    pub fn describe(self) -> (u16, Cow<'r, str>) {
        match self {
            Self::Missing(key) => (400, key.if_missing.as_deref().unwrap_or_default().into()),
            Self::Unreadable(why) => (why.status(), why.to_string().into()),
            Self::NoKeys => (
                503,
                "Tokens cannot be verified yet. Try again in 1 second.".into(),
            ),
            Self::InvalidToken => (401, "The token is not valid.".into()),
            Self::Anonymous => (
                401,
                "A call to a model needs a credential that says whose budget pays for it.".into(),
            ),
            Self::Blocked { .. } => (403, "The key is blocked.".into()),
            Self::Unmetered => (400, UNMETERED.into()),
            Self::Unpriced("") => (
                400,
                "The request names no model, so the budget here cannot count it.".into(),
            ),
            Self::Unpriced(model) => {
                let model = Escaped(model.as_bytes());
                (400, format!("The model \"{model}\" has no token prices here, so the budget cannot count it.").into())
            }
            Self::NeedsBody(_) | Self::NeedsAuth | Self::Misconfigured | Self::OutOfMemory => (
                500,
                "The server could not apply its limits. Its error log says why.".into(),
            ),
        }
    }
}

impl From<OutOfMemory> for Failure<'_> {
    fn from(_: OutOfMemory) -> Self {
        Self::OutOfMemory
    }
}

impl From<Unreadable> for Failure<'_> {
    fn from(why: Unreadable) -> Self {
        Self::Unreadable(why)
    }
}
