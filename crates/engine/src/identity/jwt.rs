//! Claims from bearer tokens that verify.

mod cache;
mod claims;
mod keys;

use std::cell::RefCell;

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use serde_json::{Map, Value};

use cache::{Cache, Verified};
use keys::Key;
pub use keys::KeyError;

type Object = Map<String, Value>;

pub struct Verifier {
    keys: Vec<Key>,
    issuer: Option<String>,
    audience: Option<String>,
    wanted: Vec<String>,
    cache: RefCell<Cache>,
}

impl Verifier {
    /// `key_file` is a JWKS, one JWK, or PEM public keys and certificates.
    pub fn new(key_file: &[u8], issuer: Option<&str>, audience: Option<&str>) -> Result<Self, KeyError> {
        Ok(Self {
            keys: keys::parse(key_file)?,
            issuer: issuer.map(str::to_owned),
            audience: audience.map(str::to_owned),
            wanted: Vec::new(),
            cache: RefCell::default(),
        })
    }

    /// Registers a claim by its name in a variable, and gives its index for [`Self::claim`].
    pub fn want(&mut self, claim: &str) -> usize {
        let name = claim.to_ascii_lowercase();
        self.wanted.iter().position(|wanted| *wanted == name).unwrap_or_else(|| {
            self.cache.take();
            self.wanted.push(name);
            self.wanted.len() - 1
        })
    }

    /// Calls `use_claim` with the claim's text, if the token is valid at `now` (ms since 1970) and
    /// has it. `id` is the token's keyed hash.
    #[inline]
    pub fn claim<R>(
        &self,
        id: u64,
        token: &[u8],
        index: usize,
        now: u64,
        use_claim: impl FnOnce(&[u8]) -> R,
    ) -> Option<R> {
        let mut cache = self.cache.try_borrow_mut().ok()?;
        let verified = match cache.get(id) {
            Some(verified) => verified,
            None => cache.learn(id, now, || self.verify(token))?,
        };
        let text = verified.claims.get(index)?.as_deref()?;
        verified.valid.contains(&now).then(|| use_claim(text.as_bytes()))
    }

    pub fn has_just_met_bad_token(&self, now: u64) -> bool {
        self.cache.try_borrow().is_ok_and(|cache| now.abs_diff(cache.latest_bad) < crate::clock::SECOND)
    }

    /// Whether a token needs no verifying.
    pub fn is_known(&self, id: u64) -> bool {
        self.cache.try_borrow().is_ok_and(|cache| cache.knows(id))
    }

    /// Checks all but the time, so that the answer holds for good.
    #[cold]
    fn verify(&self, token: &[u8]) -> Option<Verified> {
        let (signed, signature) = str::from_utf8(token).ok()?.rsplit_once('.')?;
        let (header, payload) = signed.split_once('.')?;
        let (header, payload) = (object(header)?, object(payload)?);
        let is_for_us = self.issuer.as_deref().is_none_or(|issuer| claims::names(&payload, "iss", issuer))
            && self.audience.as_deref().is_none_or(|audience| claims::names(&payload, "aud", audience));
        // `crit` lists extensions that a verifier must understand, and we know none.
        let is_good = is_for_us
            && !header.contains_key("crit")
            && self.keys.iter().any(|key| key.signed(&header, signed, signature));
        is_good.then_some(())?;
        Some(Verified {
            valid: claims::time(&payload, "nbf", 0)?..claims::time(&payload, "exp", u64::MAX)?,
            claims: self.wanted.iter().map(|name| claims::text(&payload, name).map(Box::from)).collect(),
        })
    }
}

fn object(encoded: &str) -> Option<Object> {
    serde_json::from_slice(&URL_SAFE_NO_PAD.decode(encoded).ok()?).ok()
}
