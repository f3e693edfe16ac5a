//! Sets of keys. A key serves only the algorithms of its own type, so a token cannot have a public
//! key taken for a secret.

use base64::Engine;
use base64::engine::general_purpose::STANDARD_NO_PAD;
use jsonwebtoken::{Algorithm, DecodingKey};
use serde_json::Value;
use simple_asn1::ASN1Block::{self, BitString, Integer, ObjectIdentifier, Sequence};

use super::{Object, TokenError};
use Algorithm::*;

const MAX_DER: usize = 8 << 10;
/// In bytes, as RFC 7518 asks for HS256.
pub const MIN_SECRET: usize = 32;
const HMAC: &[Algorithm] = &[HS256, HS384, HS512];
const RSA: &[Algorithm] = &[RS256, RS384, RS512, PS256, PS384, PS512];

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum KeyError {
    #[error(
        "it is neither a JWKS nor PEM in UTF-8; a shared secret goes in a JWKS, as a key of type \"oct\""
    )]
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
    #[error("key {number} is a shared secret, which anyone who reads its URL knows")]
    PublicSecret { number: usize },
    #[error("it has no key for HMAC, RSA, ES256 (P-256), ES384 (P-384) or EdDSA (Ed25519)")]
    NoKey,
}

struct Key {
    id: Option<String>,
    algorithms: &'static [Algorithm],
    material: DecodingKey,
    is_short_secret: bool,
}

pub struct KeySet {
    keys: Vec<Key>,
    /// What is wrong with each key that was passed over. Those for other algorithms and for
    /// encryption are not listed: providers publish them in one set.
    pub faults: Vec<KeyError>,
}

fn algorithm_named(name: &str) -> Option<Algorithm> {
    if name == "Ed25519" {
        Some(EdDSA)
    } else {
        name.parse().ok()
    }
}

impl KeySet {
    /// A JWKS, one JWK, a map of key ids to certificates, or PEM public keys and certificates.
    pub fn parse(file: &[u8], is_public: bool) -> Result<Self, KeyError> {
        let text = str::from_utf8(file)
            .map_err(|_| KeyError::UnknownFormat)?
            .trim_start_matches('\u{FEFF}');
        let read = if text.trim_start().starts_with('{') {
            from_json(text)?
        } else {
            from_pem_text(text, 1)?
        };
        let mut set = Self {
            keys: Vec::new(),
            faults: Vec::new(),
        };
        for (key, number) in read.into_iter().zip(1..) {
            match key {
                Ok(Some(key)) if is_public && HMAC.contains(&key.algorithms[0]) => {
                    set.faults.push(KeyError::PublicSecret { number })
                }
                Ok(key) => set.keys.extend(key),
                Err(private @ KeyError::Private { .. }) => return Err(private),
                Err(fault) => set.faults.push(fault),
            }
        }
        if set.keys.is_empty() {
            Err(set.faults.first().copied().unwrap_or(KeyError::NoKey))
        } else {
            Ok(set)
        }
    }

    pub fn count(&self) -> usize {
        self.keys.len()
    }

    /// One token is enough to try guesses at such a secret.
    pub fn has_short_secret(&self) -> bool {
        self.keys.iter().any(|key| key.is_short_secret)
    }

    pub(super) fn check(
        &self,
        header: &Object,
        message: &str,
        signature: &str,
    ) -> Result<(), TokenError> {
        let member = |name| header.get(name).and_then(Value::as_str);
        let algorithm = member("alg")
            .and_then(algorithm_named)
            .ok_or(TokenError::Algorithm)?;
        let named = self.keys.iter().filter(|key| {
            member("kid")
                .zip(key.id.as_deref())
                .is_none_or(|(asked, own)| asked == own)
        });
        if named.clone().next().is_none() {
            return Err(TokenError::UnknownKey);
        }
        let mut fitting = named
            .filter(|key| key.algorithms.contains(&algorithm))
            .peekable();
        fitting.peek().ok_or(TokenError::Algorithm)?;
        let has_signed = |key: &Key| {
            jsonwebtoken::crypto::verify(signature, message.as_bytes(), &key.material, algorithm)
                == Ok(true)
        };
        if fitting.any(has_signed) {
            Ok(())
        } else {
            Err(TokenError::Signature)
        }
    }
}

/// `None` for a key of no use here.
type ParsedKey = Result<Option<Key>, KeyError>;

fn from_json(text: &str) -> Result<Vec<ParsedKey>, KeyError> {
    let set: Object = serde_json::from_str(text).map_err(|error| KeyError::MalformedJson {
        line: error.line(),
        column: error.column(),
    })?;
    if let Some(Value::Array(keys)) = set.get("keys") {
        return Ok(keys
            .iter()
            .zip(1..)
            .map(|(jwk, number)| from_jwk(jwk, number))
            .collect());
    }
    if set.contains_key("kty") {
        return Ok(vec![from_jwk(&set.into(), 1)]);
    }
    let of_member = |((id, pem), number): ((&String, &Value), usize)| {
        let key = from_pem_text(pem.as_str().unwrap_or_default(), number)?
            .into_iter()
            .next()
            .unwrap_or(Ok(None))?;
        Ok(key.map(|key| Key {
            id: Some(id.clone()),
            ..key
        }))
    };
    Ok(set.iter().zip(1..).map(of_member).collect())
}

fn from_pem_text(text: &str, first_number: usize) -> Result<Vec<ParsedKey>, KeyError> {
    let count = text.matches("-----BEGIN").count();
    if count == 0 {
        return Err(KeyError::UnknownFormat);
    }
    let blocks = pem::parse_many(text)
        .ok()
        .filter(|blocks| blocks.len() == count)
        .ok_or(KeyError::MalformedPem)?;
    Ok(blocks
        .iter()
        .zip(first_number..)
        .map(|(block, number)| from_pem(block, number))
        .collect())
}

fn from_jwk(jwk: &Value, number: usize) -> ParsedKey {
    let bytes = |member, length: Option<usize>| {
        // Hand-made files often have plain base64 where base64url belongs.
        let text = jwk[member]
            .as_str()
            .unwrap_or_default()
            .trim_end_matches('=')
            .replace('-', "+")
            .replace('_', "/");
        let is_whole = |bytes: &Vec<u8>| {
            !bytes.is_empty() && length.is_none_or(|length| bytes.len() == length)
        };
        STANDARD_NO_PAD
            .decode(text)
            .ok()
            .filter(is_whole)
            .ok_or(KeyError::BadMember { number, member })
    };
    let of_type: &[Algorithm] = match (jwk["kty"].as_str(), jwk["crv"].as_str()) {
        (Some("oct"), _) => HMAC,
        (Some("RSA"), _) => RSA,
        (Some("EC"), Some("P-256")) => &[ES256],
        (Some("EC"), Some("P-384")) => &[ES384],
        (Some("OKP"), Some("Ed25519")) => &[EdDSA],
        (Some(_), _) => return Ok(None),
        (None, _) => {
            return Err(KeyError::BadMember {
                number,
                member: "kty",
            });
        }
    };
    let only = |name| {
        of_type
            .iter()
            .find(|&&it| Some(it) == algorithm_named(name))
            .map(std::slice::from_ref)
    };
    let Some(algorithms) = jwk["alg"]
        .as_str()
        .map_or(Some(of_type), only)
        .filter(|_| jwk["use"] != "enc")
    else {
        return Ok(None);
    };
    let point = |length| {
        Ok(DecodingKey::from_ec_der(
            &[
                vec![4],
                bytes("x", Some(length))?,
                bytes("y", Some(length))?,
            ]
            .concat(),
        ))
    };
    let material = match of_type[0] {
        HS256 => DecodingKey::from_secret(&bytes("k", None)?),
        RS256 => rsa(&bytes("n", None)?, &bytes("e", None)?, number)?,
        ES256 => point(32)?,
        ES384 => point(48)?,
        _ => DecodingKey::from_ed_der(&bytes("x", Some(32))?),
    };
    let is_short_secret = of_type == HMAC && bytes("k", None)?.len() < MIN_SECRET;
    Ok(Some(Key {
        id: jwk["kid"].as_str().map(str::to_owned),
        algorithms,
        material,
        is_short_secret,
    }))
}

/// jsonwebtoken's own PEM reader takes private keys and other curves, which then verify nothing.
fn from_pem(block: &pem::Pem, number: usize) -> ParsedKey {
    const RSA_KEY: &[u64] = &[1, 2, 840, 113_549, 1, 1, 1];
    const P_256: &[u64] = &[1, 2, 840, 10_045, 3, 1, 7];
    const P_384: &[u64] = &[1, 3, 132, 0, 34];
    const ED25519: &[u64] = &[1, 3, 101, 112];

    if block.tag().contains("PRIVATE") {
        return Err(KeyError::Private { number });
    }
    // Its parser recurses, and a longer text could nest deeper than the stack.
    if block.contents().len() > MAX_DER {
        return Err(KeyError::MalformedPem);
    }
    let der = simple_asn1::from_der(block.contents()).map_err(|_| KeyError::MalformedPem)?;
    let (kind, bits) = match block.tag() {
        "RSA PUBLIC KEY" => (RSA_KEY.to_vec(), block.contents()),
        _ => public_key_info(&der).ok_or(KeyError::MalformedPem)?,
    };
    let (algorithms, material): (&[Algorithm], _) = match (kind.as_slice(), bits.len()) {
        (RSA_KEY, _) => (RSA, rsa_from_der(bits, number)?),
        (P_256, 65) => (&[ES256], DecodingKey::from_ec_der(bits)),
        (P_384, 97) => (&[ES384], DecodingKey::from_ec_der(bits)),
        (ED25519, 32) => (&[EdDSA], DecodingKey::from_ed_der(bits)),
        _ => return Ok(None),
    };
    Ok(Some(Key {
        id: None,
        algorithms,
        material,
        is_short_secret: false,
    }))
}

/// The first SubjectPublicKeyInfo: the identifier of its curve or else its algorithm, and its key.
fn public_key_info(blocks: &[ASN1Block]) -> Option<(Vec<u64>, &[u8])> {
    if let [Sequence(_, kind), BitString(_, _, bits)] = blocks
        && let [.., ObjectIdentifier(_, id)] | [ObjectIdentifier(_, id), ..] = kind.as_slice()
    {
        return Some((id.as_vec().ok()?, bits));
    }
    blocks.iter().find_map(|block| {
        if let Sequence(_, inner) = block {
            public_key_info(inner)
        } else {
            None
        }
    })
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
