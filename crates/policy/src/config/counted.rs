//! What a zone counts by: a constant, a key, or text with variables.

use super::{Error, Host, Key, Keys, Template, Variable, key};
use crate::answer::Scope;
use limit_id_identity::{Class, Hasher};
use std::rc::Rc;

/// A zone's KEY.
#[derive(Clone)]
pub enum Counted {
    /// The id of a text without variables.
    Constant(u64),
    Key(Rc<Key>),
    /// With the keys that the text names.
    Text(Template, Vec<Rc<Key>>),
}

impl Counted {
    pub fn link(host: &impl Host, text: &str, keys: &Keys, hasher: &Hasher) -> Result<Self, Error> {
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

    pub(super) fn usual_scope(&self) -> Scope {
        match self {
            Self::Constant(_) => Scope::Global,
            _ if self.keys().iter().any(|key| key.is_destination()) => Scope::Destination,
            _ => Scope::Source,
        }
    }
}

/// A key's name without its `$`, or one of its sources, would put every caller on one budget.
fn refuse_mistaken_constant(keys: &Keys, text: &str) -> Result<(), Error> {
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
