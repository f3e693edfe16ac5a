//! What a zone counts by: a constant, a key, or text with variables.

use super::{Host, Key, Keys, Result, Source, Template, Variable, key};
use crate::answer::Scope;
use limit_id_identity::{Class, Hasher, Prefixes};
use std::rc::Rc;

/// A zone's KEY.
#[derive(Clone)]
pub enum ZoneKey {
    /// The id of a text without variables.
    Constant(u64),
    Key(Rc<Key>),
    /// With the keys that the text names.
    Text(Template, Vec<Rc<Key>>),
}

/// Where nearly every request has its one value for a KEY.
#[derive(Clone)]
#[repr(u8)]
pub enum UsualSource {
    Constant(u64),
    Address(Prefixes),
    Variable(Class, Variable),
    /// A credential that counts as it is sent.
    Credential(Rc<Key>),
    /// The same, from nowhere but the header that nginx has at hand.
    Authorization,
    Other,
}

impl UsualSource {
    #[inline]
    pub(crate) fn is_credential(&self) -> bool {
        matches!(self, Self::Authorization | Self::Credential(_))
    }
}

impl ZoneKey {
    pub(super) fn usual_source(&self, host: &impl Host, keys: &Keys) -> UsualSource {
        let reads_tokens = || {
            host.used_variable(|it| it.starts_with("limit_id_jwt_"))
                .is_some()
        };
        match self {
            Self::Constant(id) => UsualSource::Constant(*id),
            Self::Key(key) => match key.sources.first() {
                Some(&Source::Address(prefixes)) => UsualSource::Address(prefixes),
                Some(&Source::User(variable)) if key.spelling.is_none() => {
                    UsualSource::Variable(Class::User, variable)
                }
                Some(Source::Sent)
                    if key.takes_credentials_as_sent() && key.confirmed.is_none() =>
                {
                    if key.sent.is_only_authorization() {
                        UsualSource::Authorization
                    } else {
                        UsualSource::Credential(Rc::clone(key))
                    }
                }
                _ => UsualSource::Other,
            },
            // A `map` may be made of a key that has several values, or of a token that waits for
            // its key.
            &Self::Text(Template::Single(variable), _)
                if keys.iter().count() == 0 && !reads_tokens() || !host.is_derived(variable) =>
            {
                UsualSource::Variable(Class::Text, variable)
            }
            Self::Text(..) => UsualSource::Other,
        }
    }

    pub fn link(host: &impl Host, text: &str, keys: &Keys, hasher: &Hasher) -> Result<Self> {
        if let Some(key) = keys.named(text) {
            return Ok(Self::Key(Rc::clone(key)));
        }
        if !text.contains('$') {
            refuse_mistaken_constant(keys, text)?;
            return Ok(Self::Constant(hasher.hash(Class::Text, text.as_bytes())));
        }
        let template = Template::new(host, text)?;
        let keys = keys
            .iter()
            .filter(|key| template.variables().contains(&key.variable))
            .cloned()
            .collect();
        Ok(Self::Text(template, keys))
    }

    pub fn keys(&self) -> &[Rc<Key>] {
        match self {
            Self::Constant(_) => &[],
            Self::Key(key) => std::slice::from_ref(key),
            Self::Text(_, keys) => keys,
        }
    }

    pub fn reads_body(&self) -> bool {
        self.keys().iter().any(|key| key.sent.body.is_some())
    }

    pub fn variables(&self) -> Vec<Variable> {
        let named = if let Self::Text(template, _) = self {
            template.variables()
        } else {
            &[]
        };
        self.keys()
            .iter()
            .flat_map(|key| key.variables())
            .chain(named.iter().copied())
            .collect()
    }

    pub fn names(&self, key: &Key) -> bool {
        self.keys().iter().any(|it| it.index == key.index)
    }

    pub(super) fn usual_scope(&self) -> Scope {
        match self {
            Self::Constant(_) => Scope::Global,
            _ if self.keys().iter().any(|key| key.is_destination()) => Scope::Destination,
            _ => Scope::Source,
        }
    }
}

/// A key's name without its `$`, or one of its sources, would put every caller on one budget.
fn refuse_mistaken_constant(keys: &Keys, text: &str) -> Result<()> {
    let advice = if keys.named(&format!("${text}")).is_some() {
        format!("write ${text}")
    } else if key::is_source(text) {
        format!("define \"limit_id_key $caller {text};\" and write $caller")
    } else {
        return Ok(());
    };
    Err(format!("the KEY \"{text}\" is a constant, which all callers would share: {advice}, or all if they should")
        .into())
}
