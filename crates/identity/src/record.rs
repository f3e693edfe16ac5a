//! An idempotency record as its owner sees it: a [`RecordKey`] names it and seals its [`Response`].

mod header;
mod key;
mod response;

pub use header::{MAX_KEY_LENGTH, MalformedKey, parse_key};
pub use key::{Fingerprint, Keyring, RecordKey};
pub use response::{Field, Response};
