//! `limit_id_secret`, and the random secret that stands in for it.

use super::Location;
use super::params::{duplicate, only, read_file};
use crate::nginx::{Conf, ConfError};
use crate::state;
use limit_id_engine::identity::Secret;
use std::sync::atomic::Ordering::Relaxed;

const MEMORY_NAME: &str = "limit_id:secret:v1";

pub fn read(conf: &Conf<'_>, _: &mut Location, words: &[&'static str]) -> Result<(), ConfError> {
    let path = only("limit_id_secret", "a file", words)?;
    let contents = read_file(conf, path)?;
    // As PowerShell saves it. This node would count apart from the others, and nothing would say so.
    if matches!(contents[..], [0xFF, 0xFE, _, 0, ..] | [0xFE, 0xFF, 0, ..]) {
        return Err(format!("\"{path}\" is UTF-16: save it as UTF-8").into());
    }
    let secret = Secret::from_file(&contents).ok_or_else(|| {
        let least = Secret::MIN_LENGTH;
        format!("\"{path}\" holds fewer than {least} characters: make a secret with `openssl rand -hex 32`")
    })?;
    conf.main().fixed_secret.set(secret).map_err(|_| duplicate("limit_id_secret"))
}

/// A random secret that lasts as long as the counters do: over a reload in shared memory, and over
/// a restart in the state files.
pub fn of_this_node(conf: &Conf<'_>) -> Result<Secret, ConfError> {
    let running = conf
        .previous_memory(MEMORY_NAME)
        .map(|words| Secret(std::array::from_fn(|index| words.get(index).map_or(0, |word| word.load(Relaxed) as u8))));
    let secret = running.or_else(|| state::saved_secret(conf)).map_or_else(random, Ok)?;
    conf.share(MEMORY_NAME, Conf::min_shared_size(), move |memory| {
        memory.words.iter().zip(secret.0).for_each(|(word, byte)| word.store(byte.into(), Relaxed));
        Some(())
    })?;
    Ok(secret)
}

fn random() -> Result<Secret, ConfError> {
    let mut bytes = [0; 32];
    getrandom::fill(&mut bytes).map_err(|error| format!("cannot make a random secret: {error}"))?;
    Ok(Secret(bytes))
}
