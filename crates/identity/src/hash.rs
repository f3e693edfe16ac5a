//! The keyed hash behind every id. State files and stores hold its output, so it must never change.
//!
//! SipHash-1-3 is the pseudo-random function. Input longer than 16 bytes first goes through NH, the
//! universal hash of UMAC and VMAC: one multiplication per 16 bytes, and two inputs of one length
//! collide with probability 2⁻⁶⁴ under a secret key. Only SipHash's output is ever shown.

use sha2::{Digest, Sha256};
use siphasher::sip::SipHasher13;
use std::hash::Hasher as _;

const BLOCK: usize = 16;
/// NH needs as much key as input, so longer input goes in chunks of this many blocks.
const CHUNK_BLOCKS: usize = 64;
const CHUNK: usize = BLOCK * CHUNK_BLOCKS;
/// With its class and length, so short an input fits SipHash's last word.
const SHORT: usize = 6;

/// Keeps equal text from different kinds of source apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Class {
    /// Anything that the client sent: a credential, or a value from the body.
    Sent = 1,
    User = 2,
    Address = 3,
    /// A zone key that is plain text and variables.
    Text = 4,
}

/// The root of every key.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Secret(pub [u8; 32]);

impl Secret {
    pub const MIN_LENGTH: usize = 16;

    /// A byte-order mark and white space around the secret do not count, so that nodes agree
    /// however the file was saved. `None` if it is too short.
    pub fn from_file(contents: &[u8]) -> Option<Self> {
        let secret = contents
            .strip_prefix(b"\xef\xbb\xbf")
            .unwrap_or(contents)
            .trim_ascii();
        (secret.len() >= Self::MIN_LENGTH).then(|| Self(Sha256::digest(secret).into()))
    }

    /// A key for one purpose, which tells nothing of the secret or of other keys.
    pub fn derive(&self, purpose: &str, index: u8) -> [u8; 32] {
        Sha256::new()
            .chain_update(self.0)
            .chain_update([index])
            .chain_update(purpose)
            .finalize()
            .into()
    }

    /// Tells two secrets apart, and may be shown.
    pub fn fingerprint(&self) -> u64 {
        words(self.derive("fingerprint", 0))[0]
    }
}

fn words(bytes: [u8; 32]) -> [u64; 4] {
    std::array::from_fn(|index| u64::from_le_bytes(bytes.as_chunks().0[index]))
}

pub struct Hasher {
    sip_key: [u64; 2],
    nh: [[u64; 2]; CHUNK_BLOCKS],
}

impl Hasher {
    pub fn new(secret: &Secret) -> Self {
        let key = |purpose, index: usize| {
            let [first, second, ..] = words(secret.derive(purpose, index as u8));
            [first, second]
        };
        Self {
            sip_key: key("siphash", 0),
            nh: std::array::from_fn(|index| key("nh", index)),
        }
    }

    #[inline(always)]
    pub fn hash(&self, class: Class, input: &[u8]) -> u64 {
        // An IPv4 address, as in `$binary_remote_addr`, needs no loop.
        if let Ok(bytes) = input.try_into() {
            return self.hash_short(class, u32::from_le_bytes(bytes).into(), 4);
        }
        self.hash_text(class, input)
    }

    /// The hash of the `length` low bytes of `word`, least significant first.
    #[inline(always)]
    pub(crate) fn hash_short(&self, class: Class, word: u64, length: usize) -> u64 {
        self.hash_word(last_word(class, word | (length as u64) << 52))
    }

    /// By itself, so that the compiler inlines all of SipHash for this one length.
    #[inline(never)]
    fn hash_word(&self, word: u64) -> u64 {
        finish(self.sip(), word)
    }

    fn hash_text(&self, class: Class, input: &[u8]) -> u64 {
        if !(SHORT + 1..=CHUNK).contains(&input.len()) {
            return self.hash_any(class, input);
        }
        let mut sip = self.sip();
        absorb(&mut sip, self.digest(input));
        finish(sip, last_word(class, input.len() as u64))
    }

    #[cold]
    fn hash_any(&self, class: Class, input: &[u8]) -> u64 {
        if input.len() <= SHORT {
            let word = input
                .iter()
                .rfold(0, |word, &byte| word << 8 | u64::from(byte));
            return self.hash_short(class, word, input.len());
        }
        let mut sip = self.sip();
        for chunk in input.chunks(CHUNK) {
            absorb(&mut sip, self.digest(chunk));
        }
        finish(sip, last_word(class, input.len() as u64))
    }

    #[inline]
    fn sip(&self) -> SipHasher13 {
        SipHasher13::new_with_keys(self.sip_key[0], self.sip_key[1])
    }

    /// 16 bytes that tell a chunk from others of its length.
    #[inline(always)]
    fn digest(&self, chunk: &[u8]) -> u128 {
        let Some(last) = chunk.last_chunk::<BLOCK>() else {
            return match (chunk.first_chunk(), chunk.last_chunk()) {
                (Some(&first), Some(&last)) => {
                    u128::from(u64::from_le_bytes(last)) << 64
                        | u128::from(u64::from_le_bytes(first))
                }
                _ => chunk
                    .iter()
                    .fold(0, |digest, &byte| digest << 8 | u128::from(byte)),
            };
        };
        let product = |block: &[u8; BLOCK], key: &[u64; 2]| {
            let block = u128::from_le_bytes(*block);
            u128::from((block as u64).wrapping_add(key[0]))
                * u128::from(((block >> 64) as u64).wrapping_add(key[1]))
        };
        // The last block overlaps the one before it, in place of padding.
        let blocks = chunk[..chunk.len() - 1].as_chunks::<BLOCK>().0;
        let start = product(last, &self.nh[CHUNK_BLOCKS - 1]);
        // Two sums side by side, which halves the loop's own work.
        let (pairs, odd) = blocks.as_chunks::<2>();
        let other = odd
            .first()
            .map_or(0, |block| product(block, &self.nh[blocks.len() - 1]));
        let sums = pairs.iter().zip(self.nh.as_chunks::<2>().0).fold(
            [start, other],
            |sums, (blocks, keys)| {
                [
                    sums[0].wrapping_add(product(&blocks[0], &keys[0])),
                    sums[1].wrapping_add(product(&blocks[1], &keys[1])),
                ]
            },
        );
        sums[0].wrapping_add(sums[1])
    }
}

#[inline(always)]
fn absorb(sip: &mut SipHasher13, digest: u128) {
    sip.write_u64((digest as u64).to_le());
    sip.write_u64(((digest >> 64) as u64).to_le());
}

/// The class takes bits 48 to 51.
#[inline(always)]
fn last_word(class: Class, word: u64) -> u64 {
    word | (class as u64) << 48
}

/// Ends the message with the seven low bytes of `word`.
#[inline(always)]
fn finish(mut sip: SipHasher13, word: u64) -> u64 {
    sip.write_u32((word as u32).to_le());
    sip.write_u16(((word >> 32) as u16).to_le());
    sip.write_u8((word >> 48) as u8);
    sip.finish()
}
