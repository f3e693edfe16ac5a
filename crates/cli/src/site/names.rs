//! Variables, and text that has them.

use crate::Result;
use limit_id_policy::config::{Error, Host, Place, Template, Variable};
use pcre2::bytes::{CaptureLocations, Regex, RegexBuilder};
use std::cell::RefCell;
use std::collections::{HashMap, HashSet};
use std::path::PathBuf;

pub enum Part {
    Text(String),
    Variable(Variable),
    Capture(usize),
}

pub type Script = Vec<Part>;

pub struct Pattern {
    pub regex: Regex,
    pub places: RefCell<CaptureLocations>,
    /// The variables of its named captures, by their numbers.
    pub named: Vec<(usize, Variable)>,
}

#[derive(Default)]
pub struct Names {
    pub directory: PathBuf,
    pub place: RefCell<String>,
    /// By [`Variable`].
    pub names: RefCell<Vec<String>>,
    numbers: RefCell<HashMap<String, usize>>,
    pub scripts: RefCell<Vec<Script>>,
    /// Those that `map` or `geo` defines.
    pub derived: HashSet<usize>,
    /// Those that `set` or a capture fills.
    pub assigned: RefCell<HashSet<usize>>,
}

/// Each piece of text, with the name of the variable that follows it.
pub fn pieces(mut text: &str) -> impl Iterator<Item = (&str, &str)> {
    std::iter::from_fn(move || {
        let (before, rest) = Some(text)
            .filter(|it| !it.is_empty())?
            .split_once('$')
            .unwrap_or((text, ""));
        let length = if rest.starts_with(|first: char| first.is_ascii_digit()) {
            1
        } else {
            rest.find(|it: char| !it.is_ascii_alphanumeric() && it != '_')
                .unwrap_or(rest.len())
        };
        let name;
        (name, text) = rest
            .strip_prefix('{')
            .and_then(|it| it.split_once('}'))
            .unwrap_or(rest.split_at(length));
        Some((before, name))
    })
}

impl Names {
    pub fn number(&self, name: &str) -> Variable {
        let name = name.trim_start_matches('$').to_ascii_lowercase();
        let mut names = self.names.borrow_mut();
        Variable(
            *self
                .numbers
                .borrow_mut()
                .entry(name)
                .or_insert_with_key(|name| {
                    names.push(name.clone());
                    names.len() - 1
                }),
        )
    }

    pub fn assign(&self, name: &str) -> Variable {
        let variable = self.number(name);
        self.assigned.borrow_mut().insert(variable.0);
        variable
    }

    pub fn compile(&self, text: &str) -> Script {
        let parts = pieces(text).flat_map(|(before, name)| {
            let after = (!name.is_empty()).then(|| {
                name.parse()
                    .map_or_else(|_| Part::Variable(self.number(name)), Part::Capture)
            });
            [
                (!before.is_empty()).then(|| Part::Text(before.to_owned())),
                after,
            ]
        });
        parts.flatten().collect()
    }

    pub fn pattern(&self, text: &str, is_caseless: bool) -> Result<Pattern> {
        let regex = RegexBuilder::new()
            .caseless(is_caseless)
            .jit_if_available(true)
            .build(text);
        let regex = regex.map_err(|error| {
            format!(
                "invalid regular expression \"{text}\" ({error}) in {}",
                self.place()
            )
        })?;
        let named = regex
            .capture_names()
            .iter()
            .enumerate()
            .filter_map(|(index, name)| Some((index, self.assign(name.as_ref()?))));
        Ok(Pattern {
            named: named.collect(),
            places: regex.capture_locations().into(),
            regex,
        })
    }
}

impl Host for Names {
    fn place(&self) -> Place {
        Place(self.place.borrow().clone())
    }

    fn variable(&self, name: &str) -> Result<Variable, Error> {
        Ok(self.number(name))
    }

    fn is_derived(&self, variable: Variable) -> bool {
        self.derived.contains(&variable.0)
    }

    fn script(&self, text: &str) -> Result<Template, Error> {
        let (script, mut scripts) = (self.compile(text), self.scripts.borrow_mut());
        let variables = script
            .iter()
            .filter_map(|part| {
                if let Part::Variable(it) = part {
                    Some(*it)
                } else {
                    None
                }
            })
            .collect();
        scripts.push(script);
        Ok(Template::Script(scripts.len() - 1, variables))
    }

    fn config_path(&self, path: &str) -> PathBuf {
        self.directory.join(path)
    }

    fn min_zone_size(&self) -> usize {
        32 << 10
    }
}
