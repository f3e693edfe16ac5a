//! Whose records a request may see. Its raw values seal them, so they are gathered here, not ids.

use crate::identity::Identity;
use crate::nginx::Request;
use limit_id_identity::{Class, Network, hash_label};
use limit_id_policy::{
    View,
    config::{Key, Source, Template, ZoneKey},
    identify::{self, Failure, each_sent, sent_ids},
};
use std::rc::Rc;

type Caller<'r> = identify::Caller<'r, Request<'r>>;

pub struct Owner {
    pub class: Class,
    pub values: Vec<Vec<u8>>,
    pub is_unconfirmed: bool,
}

impl Owner {
    pub fn of<'r>(caller: Caller<'r>, counted: &'r ZoneKey) -> Result<Option<Self>, Failure<'r>> {
        let of_text = |text: &[u8]| Self {
            class: Class::Text,
            values: vec![text.to_vec()],
            is_unconfirmed: false,
        };
        match counted {
            ZoneKey::Constant(id) => Ok(Some(of_text(&id.to_le_bytes()))),
            ZoneKey::Key(key) => Self::of_key(caller, key),
            ZoneKey::Text(template, keys) if keys.is_empty() => {
                let text = caller.request.evaluate(template)?;
                Ok((!text.is_empty() && !has_unfit_label(caller, text)).then(|| of_text(text)))
            }
            ZoneKey::Text(template, keys) => Self::of_parts(caller, template, keys),
        }
    }

    fn of_key<'r>(caller: Caller<'r>, key: &'r Key) -> Result<Option<Self>, Failure<'r>> {
        for source in &key.sources {
            let mut values = Vec::new();
            let mut keep = |value: &[u8]| {
                values.push(value.to_vec());
                Ok(())
            };
            let (class, is_unconfirmed) = match *source {
                Source::Address(_) => break,
                Source::User(variable) => {
                    match (caller.request.variable(variable), key.spelling) {
                        ([], _) => {}
                        (value, Some(spelling)) => spelling.each(value, &mut keep)?,
                        (value, None) => keep(value)?,
                    }
                    (Class::User, false)
                }
                Source::Sent => {
                    let ids = sent_ids(caller, key)?;
                    each_sent(caller.request, key, &mut keep)?;
                    let is_unknown =
                        |&id| key.confirmed.is_some() && !caller.request.is_confirmed(key, id);
                    (Class::Sent, ids.as_slice().iter().any(is_unknown))
                }
            };
            if !values.is_empty() {
                return Ok(Some(Self {
                    class,
                    values,
                    is_unconfirmed,
                }));
            }
        }
        Ok(None)
    }

    /// The text itself will not do: a key's label in it is the address until the credential is
    /// confirmed.
    fn of_parts<'r>(
        caller: Caller<'r>,
        template: &Template,
        keys: &'r [Rc<Key>],
    ) -> Result<Option<Self>, Failure<'r>> {
        let mut whole = Self {
            class: Class::Text,
            values: Vec::new(),
            is_unconfirmed: false,
        };
        for (place, &variable) in template.variables().iter().enumerate() {
            let marked = |class: Class, value: &[u8]| {
                [&(place as u32).to_le_bytes()[..], &[class as u8], value].concat()
            };
            let Some(key) = keys.iter().find(|key| key.variable == variable) else {
                whole
                    .values
                    .push(marked(Class::Text, caller.request.variable(variable)));
                continue;
            };
            let Some(part) = Self::of_key(caller, key)? else {
                return Ok(None);
            };
            whole
                .values
                .extend(part.values.iter().map(|value| marked(part.class, value)));
            whole.is_unconfirmed |= part.is_unconfirmed;
        }
        Ok(Some(whole))
    }
}

/// Whether a `map` has passed on what a key made of this client's address, or of a name that it
/// claims.
fn has_unfit_label(caller: Caller<'_>, text: &[u8]) -> bool {
    let has = |label: &[u8]| memchr::memmem::find(text, label).is_some();
    caller
        .request
        .main_conf::<Identity>()
        .keys
        .iter()
        .any(|key| {
            if key.sent.auth_name
                && let Ok(ids) = sent_ids(caller, key)
                && ids.as_slice().iter().any(|&id| has(&hash_label(id)))
            {
                return true;
            }
            let Some(&Source::Address(prefixes)) = key.sources.last() else {
                return false;
            };
            caller.request.client_address().is_some_and(|address| {
                has(format!("ip:{}", Network::of(address, prefixes)).as_bytes())
            })
        })
}
