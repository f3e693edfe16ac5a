//! `limit_id_field`: a variable that holds a value from the body.

use super::params::{Params, invalid, max_body};
use super::{Host, Result, Variable, variable_name};
use limit_id_identity::body::{Aspect, Fields};

pub struct Field {
    /// Without the `$`.
    pub name: String,
    pub variable: Variable,
    pub sources: Fields,
    pub default: String,
    pub max_body: usize,
}

impl Field {
    pub fn read(host: &impl Host, words: &[&str]) -> Result<Self> {
        let usage = "\"limit_id_field\" needs a $name, and json=/pointer or form=NAME";
        let (&written, words) = words.split_first().ok_or(usage)?;
        let name = variable_name(written)
            .ok_or_else(|| format!("invalid field name \"{written}\": expected $name"))?;
        let mut params = Params::new(words);
        let length = params.flag("length")?;
        let default = params.take("default")?.map(|param| param.value);
        let max_body = max_body(params.take("max_body")?, 1 << 20)?;
        let mut sources = Fields::new(length.map_or(Aspect::Text, |_| Aspect::Length));
        let words = params.rest();
        for &word in &words {
            match word.split_once('=') {
                Some(("json", "")) if length.is_none() => {
                    return Err(invalid(word, "the whole body needs length"));
                }
                Some(("json", pointer)) => sources
                    .add_json(pointer)
                    .map_err(|why| invalid(word, why))?,
                Some(("form", "")) => return Err(invalid(word, "expected a NAME")),
                Some(("form", name)) => sources.add_form(name),
                _ => {
                    let allowed = "json=, form=, length, default= or max_body=";
                    return Err(format!("unknown parameter \"{word}\": expected {allowed}").into());
                }
            }
        }
        if sources.is_empty() {
            return Err(usage.into());
        }
        // A request without a body is one call, like one whose body is no array.
        let default = default
            .unwrap_or(if words.contains(&"json=") { "1" } else { "" })
            .to_owned();
        Ok(Self {
            variable: host.variable(&name)?,
            name,
            sources,
            default,
            max_body,
        })
    }
}
