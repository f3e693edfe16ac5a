//! What an operator has said about a caller: a label in a URL, or the values of a look-up.

use super::unwrap::unwrapped;
use crate::nginx::Request;
use crate::tokens;
use limit_id_identity::{Network, jwt::TokenError};
use serde_json::Value;
use std::net::IpAddr;

/// Each may fill any variable of a KEY, so the work grows quickly with their number.
const MAX_VALUES: usize = 4;

#[derive(Clone, PartialEq, Eq)]
pub enum Given {
    Hash(u64),
    Address(IpAddr),
    /// With `user:` before it.
    Name(Vec<u8>),
    /// It verifies.
    Token(Vec<u8>),
    /// A name, a credential or any other value.
    Text(Vec<u8>),
    /// The text of what is far more likely one of the others, or of a token that does not verify.
    Verbatim(Vec<u8>),
}

/// The values of a look-up.
#[derive(Default)]
pub struct Pasted {
    pub values: Vec<Given>,
    pub token_error: Option<TokenError>,
}

impl Given {
    pub fn of_label(label: &[u8]) -> Option<Self> {
        if let Some(name) = label.strip_prefix(b"user:") {
            return (!name.is_empty()).then(|| Self::Name(name.to_vec()));
        }
        match label.strip_prefix(b"ip:") {
            Some(address) => Self::of_address(address),
            None => limit_id_identity::id_of_hash_label(label).map(Self::Hash),
        }
    }

    /// A network counts as its first address, so that a wrong prefix length still finds the key.
    fn of_address(text: &[u8]) -> Option<Self> {
        Some(Self::Address(
            match Network::parse(str::from_utf8(text).ok()?)? {
                Network::V4(address, _) => address.into(),
                Network::V6(address, _) => address.into(),
            },
        ))
    }
}

impl Pasted {
    /// One raw value, or `{"values": [...]}`. The error never repeats one.
    pub fn read(request: Request<'_>, body: &[u8]) -> Result<Self, String> {
        let json = serde_json::from_slice::<Value>(body).ok();
        let texts = match json.as_ref().and_then(|it| it.get("values")) {
            None if body.is_empty() => {
                return Err("The body is empty. Send a credential, an address or a label in it.".into());
            }
            None => vec![body],
            Some(values) => texts_in(values).ok_or_else(|| {
                format!("The field \"values\" is invalid: expected 1 to {MAX_VALUES} texts that are not empty.")
            })?,
        };
        let mut pasted = Self::default();
        for whole in texts {
            let text = &unwrapped(request, whole)[..];
            let plain = Given::of_label(text).or_else(|| Given::of_address(text));
            let verbatim = Given::Verbatim(text.to_vec());
            match (plain, tokens::check(request.cycle(), text)) {
                (Some(plain), _) => pasted.values.extend([plain, verbatim]),
                (None, None) => pasted.values.push(Given::Text(text.to_vec())),
                (None, Some(Ok(()))) => pasted.values.push(Given::Token(text.to_vec())),
                (None, Some(Err(error))) => {
                    pasted.token_error = Some(error);
                    pasted.values.push(verbatim);
                }
            }
            // A request may have had the quotes or the name in its value.
            if text != whole {
                pasted.values.push(Given::Verbatim(whole.to_vec()));
            }
        }
        Ok(pasted)
    }
}

fn texts_in(values: &Value) -> Option<Vec<&[u8]>> {
    let values = values
        .as_array()
        .filter(|it| (1..=MAX_VALUES).contains(&it.len()))?;
    let texts = values
        .iter()
        .map(|it| Some(it.as_str()?.trim().as_bytes()).filter(|it| !it.is_empty()));
    texts.collect()
}
