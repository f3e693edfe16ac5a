//! JSON Web Tokens under one shared secret, and under one key pair.

use jsonwebtoken::{Algorithm, EncodingKey, Header};
use serde_json::Value;

const SECRET: &[u8] = b"a secret that only the tests know";

/// The key file that verifies [`signed`] tokens.
pub const KEYS: &str =
    r#"{"keys":[{"kty":"oct","k":"YSBzZWNyZXQgdGhhdCBvbmx5IHRoZSB0ZXN0cyBrbm93"}]}"#;

pub fn signed(claims: &Value) -> String {
    signed_with(SECRET, claims)
}

/// What a provider would publish for [`issued`] tokens.
pub const PUBLIC_KEYS: &str =
    r#"{"keys":[{"kty":"OKP","crv":"Ed25519","x":"stsHln0imlL90GvhU32aNpm1IhznmdFmu_yYdUTMc1o"}]}"#;

pub fn issued(claims: &Value) -> String {
    let pkcs8 = b"\x30\x2e\x02\x01\x00\x30\x05\x06\x03\x2b\x65\x70\x04\x22\x04\x20a seed that only the tests know.";
    jsonwebtoken::encode(
        &Header::new(Algorithm::EdDSA),
        claims,
        &EncodingKey::from_ed_der(pkcs8),
    )
    .unwrap()
}

pub fn forged(claims: &Value) -> String {
    signed_with(b"a guess", claims)
}

fn signed_with(secret: &[u8], claims: &Value) -> String {
    jsonwebtoken::encode(
        &Header::default(),
        claims,
        &EncodingKey::from_secret(secret),
    )
    .unwrap()
}
