//! The settings in a call's body. Each must stand once and have its type, or the server might read
//! another.

use limit_id_identity::body::{Result, Unreadable, json};
use serde::de::{Deserializer, Error, MapAccess, Visitor};
use serde_json::value::RawValue;

/// The wanted members of an object, each as its text.
#[derive(Default)]
pub struct Object<'t>(Vec<(&'static str, &'t str)>);

impl<'t> Object<'t> {
    pub fn read(
        text: &'t str,
        wanted: &'static [&'static str],
        other: &mut dyn FnMut(&str),
    ) -> Result<Self> {
        if !text.trim_ascii_start().starts_with('{') {
            return Err(Unreadable::NotAnObject);
        }
        let mut parser = serde_json::Deserializer::from_str(text);
        let mut refusal = None;
        let object = parser.deserialize_map(Members {
            wanted,
            other,
            refusal: &mut refusal,
        });
        object
            .and_then(|object| parser.end().map(|()| object))
            .map_err(|error| refusal.unwrap_or_else(|| error.into()))
    }

    pub fn raw(&self, name: &str) -> Option<&'t str> {
        self.0
            .iter()
            .find(|(known, _)| *known == name)
            .map(|&(_, value)| value)
    }

    /// `null` is absent.
    pub fn get<T: serde::de::DeserializeOwned>(&self, name: &'static str) -> Result<Option<T>> {
        self.raw(name)
            .map_or(Ok(None), serde_json::from_str)
            .map_err(|_| Unreadable::Mistyped(name))
    }

    /// 0 and -1 mean "as much as it takes" to some servers, and so does any negative number to
    /// Ollama.
    pub fn count(&self, name: &'static str) -> Result<Option<u64>> {
        match self.get::<f64>(name)? {
            Some(count) if count.fract() != 0.0 || count < -1.0 && name != "num_predict" => {
                Err(Unreadable::Mistyped(name))
            }
            count => Ok(count
                .filter(|&count| count >= 1.0)
                .map(|count| count as u64)),
        }
    }

    pub fn object(&self, name: &'static str, wanted: &'static [&'static str]) -> Result<Self> {
        match self.raw(name) {
            None | Some("null") => Ok(Self::default()),
            Some(text) if text.starts_with('{') => Self::read(text, wanted, &mut |_| ()),
            Some(_) => Err(Unreadable::Mistyped(name)),
        }
    }

    /// Which of a name's two spellings the object has.
    pub fn either(&self, first: &'static str, second: &'static str) -> Result<&'static str> {
        match (self.raw(first), self.raw(second)) {
            (Some(_), Some(_)) => Err(Unreadable::Repeated(first)),
            (None, Some(_)) => Ok(second),
            _ => Ok(first),
        }
    }
}

struct Members<'m> {
    wanted: &'static [&'static str],
    other: &'m mut dyn FnMut(&str),
    refusal: &'m mut Option<Unreadable>,
}

impl<'t> Visitor<'t> for Members<'_> {
    type Value = Object<'t>;

    fn expecting(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.write_str("an object")
    }

    fn visit_map<A: MapAccess<'t>>(self, mut members: A) -> Result<Object<'t>, A::Error> {
        let mut object = Object::default();
        while let Some((name, value)) = members.next_entry::<String, &RawValue>()? {
            // Go reads a name in any case, and other servers would pass over it.
            let Some(wanted) = self.wanted.iter().find(|it| json::is_same_name(&name, it)) else {
                (self.other)(value.get());
                continue;
            };
            if object.raw(wanted).is_some() {
                *self.refusal = Some(Unreadable::Repeated(wanted));
            } else if *wanted != name {
                *self.refusal = Some(Unreadable::Mistyped(wanted));
            } else {
                object.0.push((wanted, value.get()));
                continue;
            }
            return Err(Error::custom("refused"));
        }
        Ok(object)
    }
}
