//! From what a request carries to 64-bit ids that reveal nothing of it.

mod address;
pub mod auth_name;
pub mod body;
pub mod credential;
mod escape;
pub mod fields;
mod hash;
pub mod jwt;
pub mod record;
pub mod spelling;

pub use address::{Network, Prefixes};
pub use escape::Escaped;
pub use hash::{Class, Hasher, Secret};

/// The most distinct values that one request may carry for one key.
pub const MAX_VALUES: usize = 64;

const HASH_PREFIX: &[u8; 5] = b"hash:";

/// `hash:9f2c41d07be35a68`
pub fn hash_label(id: u64) -> [u8; 21] {
    let mut label = [0; 21];
    label[..5].copy_from_slice(HASH_PREFIX);
    for (place, digit) in label[5..].iter_mut().rev().enumerate() {
        *digit = b"0123456789abcdef"[(id >> (4 * place)) as usize & 15];
    }
    label
}

/// The id that a `hash:`, `ip:` or `user:` label stands for.
pub fn id_of_label(label: &[u8], hasher: &Hasher) -> Option<u64> {
    if let Some(user) = label.strip_prefix(b"user:") {
        return Some(hasher.hash(Class::User, user));
    }
    let text = str::from_utf8(label).ok()?;
    if let Some(network) = text.strip_prefix("ip:") {
        return Network::parse(network).map(|network| network.id(hasher));
    }
    id_of_hash_label(label)
}

/// The inverse of [`hash_label`].
pub fn id_of_hash_label(label: &[u8]) -> Option<u64> {
    let digits = str::from_utf8(label.strip_prefix(HASH_PREFIX)?).ok();
    u64::from_str_radix(
        digits.filter(|it| it.len() == 16 && !it.starts_with('+'))?,
        16,
    )
    .ok()
}
