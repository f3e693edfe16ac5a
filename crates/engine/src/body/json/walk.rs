//! Follows a pointer through serde_json's parser, into every member that an application might take.

use std::fmt;

use serde::de::{Deserialize, DeserializeSeed, Deserializer, Error, IgnoredAny, MapAccess, SeqAccess, Visitor};
use serde_json::value::RawValue;

use crate::identity::spelling::fold_case;

#[derive(Debug)]
pub struct Step {
    pub name: String,
    folded: String,
    index: Option<usize>,
}

impl Step {
    pub fn new(name: String) -> Self {
        Self { folded: fold_case(&name).collect(), index: name.parse().ok(), name }
    }

    fn is_named(&self, name: &str) -> bool {
        if name.is_ascii() { name.eq_ignore_ascii_case(&self.folded) } else { fold_case(name).eq(self.folded.chars()) }
    }
}

pub struct Walk<'w> {
    pub steps: &'w [Step],
    /// Takes the text of each value at the pointer's end, and says whether to go on.
    pub at_end: &'w mut dyn FnMut(&str) -> bool,
}

impl<'de> DeserializeSeed<'de> for Walk<'_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, parser: D) -> Result<(), D::Error> {
        if !self.steps.is_empty() {
            return parser.deserialize_any(self);
        }
        if (self.at_end)(<&RawValue>::deserialize(parser)?.get()) { Ok(()) } else { Err(Error::custom("stopped")) }
    }
}

/// Visited only while a step is left. A scalar there leads nowhere.
impl<'de> Visitor<'de> for Walk<'_> {
    type Value = ();

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("any value")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut members: A) -> Result<(), A::Error> {
        while let Some(is_step) = members.next_key_seed(&self.steps[0])? {
            if is_step {
                members.next_value_seed(Walk { steps: &self.steps[1..], at_end: self.at_end })?;
            } else {
                members.next_value::<IgnoredAny>()?;
            }
        }
        Ok(())
    }

    /// An index picks its element. A name is looked for in every element, as a batch is.
    fn visit_seq<A: SeqAccess<'de>>(self, mut elements: A) -> Result<(), A::Error> {
        for place in 0.. {
            let element = match self.steps[0].index {
                Some(index) if index != place => elements.next_element::<IgnoredAny>()?.map(drop),
                Some(_) => elements.next_element_seed(Walk { steps: &self.steps[1..], at_end: self.at_end })?,
                None => elements.next_element_seed(Walk { steps: self.steps, at_end: self.at_end })?,
            };
            if element.is_none() {
                break;
            }
        }
        Ok(())
    }

    fn visit_str<E>(self, _: &str) -> Result<(), E> {
        Ok(())
    }

    fn visit_u64<E>(self, _: u64) -> Result<(), E> {
        Ok(())
    }

    fn visit_i64<E>(self, _: i64) -> Result<(), E> {
        Ok(())
    }

    fn visit_f64<E>(self, _: f64) -> Result<(), E> {
        Ok(())
    }

    fn visit_bool<E>(self, _: bool) -> Result<(), E> {
        Ok(())
    }

    fn visit_unit<E>(self) -> Result<(), E> {
        Ok(())
    }
}

/// Reads a member's name as whether it is this step. Go and .NET match names in any case.
impl<'de> DeserializeSeed<'de> for &Step {
    type Value = bool;

    fn deserialize<D: Deserializer<'de>>(self, parser: D) -> Result<bool, D::Error> {
        parser.deserialize_str(self)
    }
}

impl Visitor<'_> for &Step {
    type Value = bool;

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("a name")
    }

    fn visit_str<E>(self, name: &str) -> Result<bool, E> {
        Ok(match (name.as_bytes(), self.folded.as_bytes()) {
            // Tells most names apart.
            ([first, ..], [wanted, ..]) if first.is_ascii() && first.to_ascii_lowercase() != *wanted => false,
            _ => self.is_named(name),
        })
    }
}
