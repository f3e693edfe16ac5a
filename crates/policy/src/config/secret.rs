//! `limit_id_secret`

use super::params::{only, read_file};
use super::{Host, Result};
use limit_id_identity::{Hasher, Secret};
use limit_id_limiter::state::SecretRecord;
use std::rc::Rc;

/// What every id is made with.
#[derive(Clone)]
pub struct Keying {
    pub secret: Secret,
    /// Without `limit_id_secret`.
    pub is_random: bool,
    pub hasher: Rc<Hasher>,
}

impl Keying {
    pub fn new(secret: Secret, is_random: bool) -> Self {
        Self {
            secret,
            is_random,
            hasher: Rc::new(Hasher::new(&secret)),
        }
    }

    pub fn for_state_file(&self) -> SecretRecord {
        SecretRecord {
            fingerprint: self.secret.fingerprint(),
            random_secret: self.is_random.then_some(self.secret.0),
        }
    }
}

pub fn read(host: &impl Host, words: &[&str]) -> Result<Secret> {
    let path = only("limit_id_secret", "a file", words)?;
    let contents = read_file(host, path)?;
    // As PowerShell saves it. This node would count apart from the others, and nothing would say
    // so.
    if matches!(contents[..], [0xFF, 0xFE, _, 0, ..] | [0xFE, 0xFF, 0, ..]) {
        return Err(format!("\"{path}\" is UTF-16: save it as UTF-8").into());
    }
    Secret::from_file(&contents).ok_or_else(|| {
        let least = Secret::MIN_LENGTH;
        format!("\"{path}\" holds fewer than {least} characters: make a secret with `openssl rand -hex 32`").into()
    })
}
