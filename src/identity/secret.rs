//! The random secret that stands in for `limit_id_secret`.

use crate::nginx::Conf;
use crate::state;
use limit_id_identity::Secret;
use limit_id_limiter::lock::Word;
use limit_id_policy::config::{Error, Host};
use std::sync::atomic::Ordering::Relaxed;

const MEMORY_NAME: &str = "limit_id:secret:v1";

/// It lasts as long as the counters do: over a reload or a binary upgrade in shared memory, and over
/// a restart in the state files.
pub fn of_this_node(conf: &Conf<'_>) -> Result<Secret, Error> {
    let running = conf
        .previous_memory(MEMORY_NAME)
        .map(|words| words.iter().map(|word| word.load(Relaxed)).collect())
        .or_else(|| conf.inherited_words(MEMORY_NAME))
        .and_then(|words| Some(Secret(words.first_chunk()?.map(|word| word as u8))));
    let secret = running
        .or_else(|| state::saved_secret(conf))
        .map_or_else(random, Ok)?;
    conf.share_with_new_master::<[Word]>(MEMORY_NAME, conf.min_zone_size(), 0, move |memory| {
        memory
            .words
            .iter()
            .zip(secret.0)
            .for_each(|(word, byte)| word.store(byte.into(), Relaxed));
        Some(memory.words)
    })?
    .cannot_fill();
    Ok(secret)
}

fn random() -> Result<Secret, Error> {
    let mut bytes = [0; 32];
    getrandom::fill(&mut bytes).map_err(|error| format!("cannot make a random secret: {error}"))?;
    Ok(Secret(bytes))
}
