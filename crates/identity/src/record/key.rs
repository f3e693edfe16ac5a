//! A record's name, fingerprint and encryption. State files and stores hold them, so they must
//! never change.
//!
//! All three come from the secret, the owner's raw values and the `Idempotency-Key`. The last two
//! are stored nowhere, so memory, state file and secret together do not open a record.

use super::Response;
use crate::{Class, Secret};
use ring::aead::{Aad, CHACHA20_POLY1305, LessSafeKey, MAX_TAG_LEN, NONCE_LEN, Nonce, UnboundKey};
use ring::rand::{SecureRandom, SystemRandom};
use ring::{digest, hmac};

const VERSION: u8 = 1;
/// What sealing adds to a response.
pub(super) const SEAL_BYTES: usize = 1 + NONCE_LEN + MAX_TAG_LEN;

pub struct Keyring(hmac::Key);

impl Keyring {
    pub fn new(secret: &Secret) -> Self {
        Self(hmac::Key::new(
            hmac::HMAC_SHA512,
            &secret.derive("idempotency", 0),
        ))
    }

    /// The owner is all its values together, in any order and however often each is repeated.
    pub fn record_key(
        &self,
        class: Class,
        values: &[impl AsRef<[u8]>],
        idempotency_key: &[u8],
    ) -> RecordKey {
        let mut values: Vec<&[u8]> = values.iter().map(AsRef::as_ref).collect();
        values.sort_unstable();
        values.dedup();
        let mut context = hmac::Context::with_key(&self.0);
        context.update(&[class as u8]);
        context.update(&(values.len() as u64).to_le_bytes());
        for value in values {
            delimit(value, |bytes| context.update(bytes));
        }
        let owner = context.clone().sign();
        delimit(idempotency_key, |bytes| context.update(bytes));
        let record = context.sign();
        RecordKey {
            owner: u64::from_le_bytes(part(owner.as_ref(), 0)),
            name: u128::from_le_bytes(part(record.as_ref(), 0)),
            fingerprint_key: part(record.as_ref(), 16),
            cipher_key: part(record.as_ref(), 32),
        }
    }
}

fn part<const LENGTH: usize>(digest: &[u8], start: usize) -> [u8; LENGTH] {
    std::array::from_fn(|index| digest[start + index])
}

/// Keeps `ab`, `c` apart from `a`, `bc`.
fn delimit(bytes: &[u8], mut update: impl FnMut(&[u8])) {
    update(&(bytes.len() as u64).to_le_bytes());
    update(bytes);
}

#[derive(Clone, Copy)]
pub struct RecordKey {
    pub owner: u64,
    pub name: u128,
    fingerprint_key: [u8; 16],
    cipher_key: [u8; 32],
}

impl RecordKey {
    /// Starts the fingerprint of a request, to which its body is then added.
    pub fn fingerprint(&self, method: &[u8], host: &[u8], uri: &[u8]) -> Fingerprint {
        let mut context = digest::Context::new(&digest::SHA256);
        context.update(&self.fingerprint_key);
        for field in [method, host, uri] {
            delimit(field, |bytes| context.update(bytes));
        }
        Fingerprint(context)
    }

    /// `None` if the system has no random numbers. A key is used again once its record has expired,
    /// so the nonce cannot be fixed.
    pub fn seal(&self, response: &Response<'_>) -> Option<Vec<u8>> {
        let mut nonce = [0; NONCE_LEN];
        SystemRandom::new().fill(&mut nonce).ok()?;
        let mut sealed = Vec::with_capacity(SEAL_BYTES + response.encoded_length());
        sealed.push(VERSION);
        sealed.extend(nonce);
        response.encode(&mut sealed);
        let nonce = Nonce::assume_unique_for_key(nonce);
        let text = &mut sealed[1 + NONCE_LEN..];
        let tag = self
            .cipher()?
            .seal_in_place_separate_tag(nonce, Aad::from([VERSION]), text)
            .ok()?;
        sealed.extend(tag.as_ref());
        Some(sealed)
    }

    /// Decrypts in place. `None` if the bytes were changed, or sealed by another key or version.
    pub fn open<'s>(&self, sealed: &'s mut [u8]) -> Option<Response<'s>> {
        let ([VERSION, nonce @ ..], text) = sealed.split_first_chunk_mut::<{ 1 + NONCE_LEN }>()?
        else {
            return None;
        };
        let nonce = Nonce::assume_unique_for_key(*nonce);
        Response::decode(
            self.cipher()?
                .open_in_place(nonce, Aad::from([VERSION]), text)
                .ok()?,
        )
    }

    fn cipher(&self) -> Option<LessSafeKey> {
        UnboundKey::new(&CHACHA20_POLY1305, &self.cipher_key)
            .ok()
            .map(LessSafeKey::new)
    }
}

/// Tells a retry from another request with the same key. It is keyed, so it reveals nothing of the
/// body, and nobody can search for two requests that share its 64 bits.
#[derive(Clone)]
pub struct Fingerprint(digest::Context);

impl Fingerprint {
    pub fn add(&mut self, body_part: &[u8]) {
        self.0.update(body_part);
    }

    pub fn finish(self) -> u64 {
        u64::from_le_bytes(part(self.0.finish().as_ref(), 0))
    }
}
