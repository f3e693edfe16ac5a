//! The claims of a verified bearer token.

use crate::nginx::{self, OutOfMemory, Request};
use limit_id_engine::identity::{Class, Hasher, credential::Credential, jwt::Verifier};

/// The value of a `$limit_id_jwt_CLAIM`.
pub fn jwt_claim<'r>(
    request: Request<'r>,
    verifier: &Verifier,
    hasher: &Hasher,
    claim: usize,
) -> Result<Option<&'r [u8]>, OutOfMemory> {
    let Some(header) = request.main().authorization() else { return Ok(None) };
    let token = Credential::from_authorization(header).text();
    let copy = |value: &[u8]| request.pool().copy(value).map(|copy| &*copy);
    verifier.claim(hasher.hash(Class::Sent, token), token, claim, nginx::clock().wall, copy).transpose()
}
