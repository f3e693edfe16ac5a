//! JSON Web Tokens under one shared secret.

use jsonwebtoken::{EncodingKey, Header};
use serde_json::Value;

const SECRET: &[u8] = b"a secret that only the tests know";

/// The key file that verifies [`signed`] tokens.
pub const KEYS: &str = r#"{"keys":[{"kty":"oct","k":"YSBzZWNyZXQgdGhhdCBvbmx5IHRoZSB0ZXN0cyBrbm93"}]}"#;

pub fn signed(claims: &Value) -> String {
    signed_with(SECRET, claims)
}

pub fn forged(claims: &Value) -> String {
    signed_with(b"a guess", claims)
}

fn signed_with(secret: &[u8], claims: &Value) -> String {
    jsonwebtoken::encode(&Header::default(), claims, &EncodingKey::from_secret(secret)).unwrap()
}
