//! Claims from tokens that verify.

mod cache;
mod claims;
mod keys;

use std::cell::RefCell;
use std::rc::Rc;

use crate::credential::Credential;
use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use serde_json::{Map, Value};

use cache::{Cache, Verified};
pub use keys::{KeyError, KeySet, MIN_SECRET};

type Object = Map<String, Value>;

/// Why a token did not verify. Of several lines' reasons the last counts, so that no other hides
/// the need for new keys.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum TokenError {
    Malformed,
    Issuer,
    Audience,
    Algorithm,
    Signature,
    UnknownKey,
    NoKeys,
    NotYetValid,
    Expired,
}

impl TokenError {
    pub const NAMES: [&str; 9] = [
        "malformed",
        "issuer",
        "audience",
        "algorithm",
        "signature",
        "unknown_key",
        "no_keys",
        "not_yet_valid",
        "expired",
    ];

    pub fn name(self) -> &'static str {
        Self::NAMES[self as usize]
    }
}

/// With the index of the issuer that came closest to accepting the token.
pub type Rejection = (TokenError, usize);

/// What one `limit_id_jwt` line accepts.
#[derive(Default)]
pub struct Issuer {
    pub name: Option<String>,
    pub audiences: Vec<String>,
    /// In milliseconds.
    pub leeway: u64,
    /// `None` until a URL has given some.
    pub keys: RefCell<Option<Rc<KeySet>>>,
}

/// For the tokens from one place in a request.
pub struct Verifier {
    /// Every `limit_id_jwt` line, in the order of the configuration.
    issuers: Rc<[Issuer]>,
    /// The indexes of the issuers whose tokens come from this place.
    own: Vec<usize>,
    /// The claims that the cache keeps.
    wanted: Rc<[String]>,
    cache: RefCell<Cache>,
}

impl Verifier {
    /// A claim is `wanted` by its name in a variable.
    pub fn new(issuers: Rc<[Issuer]>, own: Vec<usize>, wanted: Rc<[String]>) -> Self {
        Self {
            issuers,
            own,
            wanted,
            cache: RefCell::default(),
        }
    }

    /// Calls `use_claim` with the `index`th wanted claim, if the token is valid at `now` (ms since
    /// 1970). `id` is the token's keyed hash.
    #[inline]
    pub fn claim<R>(
        &self,
        (id, token): (u64, &[u8]),
        index: usize,
        now: u64,
        use_claim: impl FnOnce(Option<&str>) -> R,
    ) -> Result<R, Rejection> {
        let mut cache = self
            .cache
            .try_borrow_mut()
            .or(Err((TokenError::Malformed, 0)))?;
        let verified = match cache.get(id) {
            Some(verified) => verified,
            None => cache.learn(id, now, || self.verify(token))?,
        };
        if !verified.valid.contains(&now) {
            let error = if now < verified.valid.start {
                TokenError::NotYetValid
            } else {
                TokenError::Expired
            };
            return Err((error, 0));
        }
        Ok(use_claim(
            verified.claims.get(index).and_then(Option::as_deref),
        ))
    }

    /// Any claim but `sub`, of a token that has verified.
    pub fn unwanted_claim(token: &[u8], name: &str) -> Option<String> {
        claims::text(
            &object(str::from_utf8(token).ok()?.split('.').nth(1)?)?,
            name,
        )
    }

    /// Once some keys have changed.
    pub fn forget_tokens(&self) {
        self.cache.take();
    }

    pub fn has_just_met_bad_token(&self, now: u64) -> bool {
        self.cache
            .try_borrow()
            .is_ok_and(|cache| now.abs_diff(cache.latest_bad) < limit_id_limiter::clock::SECOND)
    }

    /// Whether a token needs no verifying.
    pub fn is_known(&self, id: u64) -> bool {
        self.cache.try_borrow().is_ok_and(|cache| cache.knows(id))
    }

    /// Checks all but the time, so that the answer holds as long as the keys do.
    fn verify(&self, token: &[u8]) -> Result<Verified, Rejection> {
        let token = Token::split(Credential::from_authorization(token).text())
            .ok_or((TokenError::Malformed, 0))?;
        let mut closest = (TokenError::Malformed, 0);
        for (index, issuer) in self.own.iter().map(|&index| (index, &self.issuers[index])) {
            if let Err(error) = issuer.check(&token) {
                closest = closest.max((error, index));
                continue;
            }
            let text = |name: &String| {
                claims::text(&token.payload, name).map(|it| {
                    if name == "sub" {
                        self.subject(issuer, it)
                    } else {
                        it
                    }
                })
            };
            let valid = token.times.0.saturating_sub(issuer.leeway)
                ..token.times.1.saturating_add(issuer.leeway);
            return Ok(Verified {
                valid,
                claims: self
                    .wanted
                    .iter()
                    .map(|name| text(name).map(Box::from))
                    .collect(),
            });
        }
        Err(closest)
    }

    /// So that no two issuers' users meet, not even by a name that poses as another issuer's.
    fn subject(&self, issuer: &Issuer, sub: String) -> String {
        let poses_as = |other: &Issuer| {
            other
                .name
                .as_deref()
                .and_then(|name| sub.strip_prefix(name))
                .is_some_and(|it| it.starts_with('#'))
        };
        let is_plain = issuer.name == self.issuers[0].name
            && (self.issuers.len() == 1 || !self.issuers.iter().any(poses_as));
        if is_plain || sub.is_empty() {
            sub
        } else {
            format!("{}#{sub}", issuer.name.as_deref().unwrap_or_default())
        }
    }
}

struct Token<'t> {
    header: Object,
    payload: Object,
    signed: &'t str,
    signature: &'t str,
    /// `nbf` and `exp`
    times: (u64, u64),
}

impl<'t> Token<'t> {
    fn split(token: &'t [u8]) -> Option<Self> {
        let (signed, signature) = str::from_utf8(token).ok()?.rsplit_once('.')?;
        let (header, payload) = signed.split_once('.')?;
        // `crit` lists extensions that a verifier must understand, and we know none.
        let header = object(header).filter(|it| !it.contains_key("crit"))?;
        let payload = object(payload)?;
        let times = (
            claims::time(&payload, "nbf", 0)?,
            claims::time(&payload, "exp", u64::MAX)?,
        );
        Some(Self {
            header,
            payload,
            signed,
            signature,
            times,
        })
    }
}

impl Issuer {
    fn check(&self, token: &Token<'_>) -> Result<(), TokenError> {
        // Cognito's access tokens have no `aud`.
        let audience = if token.payload.contains_key("aud") {
            "aud"
        } else {
            "client_id"
        };
        if self
            .name
            .as_deref()
            .is_some_and(|name| !claims::names(&token.payload, "iss", name))
        {
            return Err(TokenError::Issuer);
        }
        if !self.audiences.is_empty()
            && !self
                .audiences
                .iter()
                .any(|it| claims::names(&token.payload, audience, it))
        {
            return Err(TokenError::Audience);
        }
        self.keys
            .borrow()
            .as_ref()
            .ok_or(TokenError::NoKeys)?
            .check(&token.header, token.signed, token.signature)
    }
}

fn object(encoded: &str) -> Option<Object> {
    serde_json::from_slice(&URL_SAFE_NO_PAD.decode(encoded).ok()?).ok()
}
