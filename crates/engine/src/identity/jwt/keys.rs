//! The key file. Each key serves one algorithm, so a token cannot choose how it is checked.

use base64::Engine;
use base64::engine::general_purpose::STANDARD_NO_PAD;
use jsonwebtoken::{Algorithm, DecodingKey};
use serde_json::Value;
use simple_asn1::ASN1Block::{self, BitString, Integer, ObjectIdentifier, Sequence};

use super::Object;

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum KeyError {
    #[error("it is neither a JWKS nor PEM in UTF-8; a shared secret goes in a JWKS, as a key of type \"oct\"")]
    UnknownFormat,
    #[error("it is malformed JSON, at line {line}, column {column}")]
    MalformedJson { line: usize, column: usize },
    #[error("it is malformed PEM")]
    MalformedPem,
    #[error("key {number} has a missing or malformed \"{member}\"")]
    BadMember { number: usize, member: &'static str },
    #[error("key {number} is an RSA key outside 2048 to 8192 bits")]
    RsaSize { number: usize },
    #[error("key {number} is a private key; give its public key or certificate")]
    Private { number: usize },
    #[error("it has no key for HS256, RS256, ES256 (P-256) or EdDSA (Ed25519)")]
    NoKey,
}

pub struct Key {
    id: Option<String>,
    algorithm: Algorithm,
    material: DecodingKey,
}

impl Key {
    pub fn signed(&self, header: &Object, message: &str, signature: &str) -> bool {
        let member = |name| header.get(name).and_then(Value::as_str);
        member("alg").and_then(|name| name.parse().ok()) == Some(self.algorithm)
            && member("kid").zip(self.id.as_deref()).is_none_or(|(asked, own)| asked == own)
            && jsonwebtoken::crypto::verify(signature, message.as_bytes(), &self.material, self.algorithm) == Ok(true)
    }
}

/// Keys for other algorithms and for encryption are passed over: providers publish them in one set.
pub fn parse(file: &[u8]) -> Result<Vec<Key>, KeyError> {
    let text = str::from_utf8(file).map_err(|_| KeyError::UnknownFormat)?.trim_start_matches('\u{FEFF}');
    let keys: Result<Vec<_>, _> = if text.trim_start().starts_with('{') {
        let set: Value = serde_json::from_str(text)
            .map_err(|error| KeyError::MalformedJson { line: error.line(), column: error.column() })?;
        let keys = set["keys"].as_array().map_or(std::slice::from_ref(&set), Vec::as_slice);
        keys.iter().zip(1..).filter_map(|(jwk, number)| from_jwk(jwk, number).transpose()).collect()
    } else if text.contains("-----BEGIN") {
        let blocks = pem::parse_many(text).ok().filter(|blocks| blocks.len() == text.matches("-----BEGIN").count());
        let blocks = blocks.ok_or(KeyError::MalformedPem)?;
        blocks.iter().zip(1..).filter_map(|(block, number)| from_pem(block, number).transpose()).collect()
    } else {
        Err(KeyError::UnknownFormat)
    };
    Some(keys?).filter(|keys| !keys.is_empty()).ok_or(KeyError::NoKey)
}

fn from_jwk(jwk: &Value, number: usize) -> Result<Option<Key>, KeyError> {
    let bytes = |member, length: Option<usize>| {
        // Hand-made files often have plain base64 where base64url belongs.
        let text = jwk[member].as_str().unwrap_or_default().trim_end_matches('=').replace('-', "+").replace('_', "/");
        let is_whole = |bytes: &Vec<u8>| !bytes.is_empty() && length.is_none_or(|length| bytes.len() == length);
        STANDARD_NO_PAD.decode(text).ok().filter(is_whole).ok_or(KeyError::BadMember { number, member })
    };
    let algorithm = match (jwk["kty"].as_str(), jwk["crv"].as_str()) {
        (Some("oct"), _) => Algorithm::HS256,
        (Some("RSA"), _) => Algorithm::RS256,
        (Some("EC"), Some("P-256")) => Algorithm::ES256,
        (Some("OKP"), Some("Ed25519")) => Algorithm::EdDSA,
        (Some(_), _) => return Ok(None),
        (None, _) => return Err(KeyError::BadMember { number, member: "kty" }),
    };
    if jwk["use"] == "enc" || jwk["alg"].as_str().is_some_and(|name| name.parse() != Ok(algorithm)) {
        return Ok(None);
    }
    let material = match algorithm {
        Algorithm::HS256 => DecodingKey::from_secret(&bytes("k", None)?),
        Algorithm::RS256 => rsa(&bytes("n", None)?, &bytes("e", None)?, number)?,
        Algorithm::ES256 => DecodingKey::from_ec_der(&[vec![4], bytes("x", Some(32))?, bytes("y", Some(32))?].concat()),
        _ => DecodingKey::from_ed_der(&bytes("x", Some(32))?),
    };
    Ok(Some(Key { id: jwk["kid"].as_str().map(str::to_owned), algorithm, material }))
}

/// jsonwebtoken's own PEM reader takes private keys and other curves, which then verify nothing.
fn from_pem(block: &pem::Pem, number: usize) -> Result<Option<Key>, KeyError> {
    const RSA: &[u64] = &[1, 2, 840, 113_549, 1, 1, 1];
    const P_256: &[u64] = &[1, 2, 840, 10_045, 3, 1, 7];
    const ED25519: &[u64] = &[1, 3, 101, 112];

    if block.tag().contains("PRIVATE") {
        return Err(KeyError::Private { number });
    }
    let der = simple_asn1::from_der(block.contents()).map_err(|_| KeyError::MalformedPem)?;
    let (kind, bits) = match block.tag() {
        "RSA PUBLIC KEY" => (RSA.to_vec(), block.contents()),
        _ => public_key_info(&der).ok_or(KeyError::MalformedPem)?,
    };
    let (algorithm, material) = match (kind.as_slice(), bits.len()) {
        (RSA, _) => (Algorithm::RS256, rsa_from_der(bits, number)?),
        (P_256, 65) => (Algorithm::ES256, DecodingKey::from_ec_der(bits)),
        (ED25519, 32) => (Algorithm::EdDSA, DecodingKey::from_ed_der(bits)),
        _ => return Ok(None),
    };
    Ok(Some(Key { id: None, algorithm, material }))
}

/// The first SubjectPublicKeyInfo: the identifier of its curve or else its algorithm, and its key.
fn public_key_info(blocks: &[ASN1Block]) -> Option<(Vec<u64>, &[u8])> {
    if let [Sequence(_, kind), BitString(_, _, bits)] = blocks
        && let [.., ObjectIdentifier(_, id)] | [ObjectIdentifier(_, id), ..] = kind.as_slice()
    {
        return Some((id.as_vec().ok()?, bits));
    }
    blocks.iter().find_map(|block| if let Sequence(_, inner) = block { public_key_info(inner) } else { None })
}

fn rsa_from_der(der: &[u8], number: usize) -> Result<DecodingKey, KeyError> {
    if let Ok([Sequence(_, parts)]) = simple_asn1::from_der(der).as_deref()
        && let [Integer(_, modulus), Integer(_, exponent)] = parts.as_slice()
    {
        return rsa(&modulus.to_bytes_be().1, &exponent.to_bytes_be().1, number);
    }
    Err(KeyError::MalformedPem)
}

fn rsa(modulus: &[u8], exponent: &[u8], number: usize) -> Result<DecodingKey, KeyError> {
    // Java writes a sign byte, which ring rejects.
    let modulus = modulus.strip_prefix(&[0]).unwrap_or(modulus);
    if !(256..=1024).contains(&modulus.len()) {
        return Err(KeyError::RsaSize { number });
    }
    Ok(DecodingKey::from_rsa_raw_components(modulus, exponent))
}
