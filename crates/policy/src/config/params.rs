//! A directive's `name=value` parameters and flags, with errors that quote them.

use super::{Error, Host, Place, Result, Template, Variable, variable_name};
use crate::answer;
use limit_id_limiter::units;
use std::fmt::Display;

/// The words that nothing has taken yet.
pub struct Params<'w>(Vec<&'w str>);

/// One word, such as `burst=5` or `nodelay`.
#[derive(Clone, Copy)]
pub struct Param<'w> {
    pub word: &'w str,
    pub value: &'w str,
}

/// A parameter that may hold variables.
#[derive(Clone)]
pub enum Value<T> {
    Fixed(T),
    /// With the word, for the log.
    Variable(Template, String),
}

impl<'w> Params<'w> {
    pub fn new(words: &[&'w str]) -> Self {
        Self(words.to_vec())
    }

    /// `name=value`, which may stand once.
    pub fn take(&mut self, name: &str) -> Result<Option<Param<'w>>> {
        self.take_by(|word| word.strip_prefix(name)?.strip_prefix('='))
    }

    pub fn flag(&mut self, name: &str) -> Result<Option<Param<'w>>> {
        self.take_by(|word| (word == name).then_some(""))
    }

    fn take_by(&mut self, value: impl Fn(&'w str) -> Option<&'w str>) -> Result<Option<Param<'w>>> {
        let mut found = self.0.iter().filter_map(|&word| {
            Some(Param {
                word,
                value: value(word)?,
            })
        });
        let (first, second) = (found.next(), found.next());
        if let Some(second) = second {
            return Err(format!("duplicate parameter \"{}\"", second.word).into());
        }
        self.0.retain(|word| value(word).is_none());
        Ok(first)
    }

    /// Takes `name=value` and reads its value.
    pub fn read<T>(
        &mut self,
        name: &str,
        expected: &str,
        read: impl FnOnce(&'w str) -> Option<T>,
    ) -> Result<Option<T>> {
        self.take(name)?
            .map(|param| {
                read(param.value).ok_or_else(|| param.invalid(format!("expected {expected}")))
            })
            .transpose()
    }

    /// `zone=NAME:SIZE`
    pub fn zone_and_size(&mut self, host: &impl Host, directive: &str) -> Result<(&'w str, usize)> {
        let param = self
            .take("zone")?
            .ok_or_else(|| format!("\"{directive}\" needs zone=NAME:SIZE"))?;
        let (name, size) = param
            .value
            .split_once(':')
            .ok_or_else(|| param.invalid("expected zone=NAME:SIZE"))?;
        if !answer::is_valid_name(name) {
            let most = answer::MAX_NAME_LENGTH;
            return Err(param.invalid(format!(
                "NAME is 1 to {most} printable ASCII characters, without \" \\ / or :"
            )));
        }
        Ok((
            name,
            Param {
                value: size,
                ..param
            }
            .shared_size(host)?,
        ))
    }

    pub fn rest(self) -> Vec<&'w str> {
        self.0
    }

    /// Refuses any word that is left.
    pub fn finish(self, allowed: &str) -> Result<()> {
        self.0.first().map_or(Ok(()), |word| {
            Err(format!("unknown parameter \"{word}\": expected {allowed}").into())
        })
    }
}

impl Param<'_> {
    pub fn invalid(self, why: impl Display) -> Error {
        invalid(self.word, why)
    }

    /// The size of a shared memory zone.
    pub fn shared_size(self, host: &impl Host) -> Result<usize> {
        let least = host.min_zone_size();
        let size = units::size(self.value).filter(|&size| size >= least);
        size.ok_or_else(|| {
            self.invalid(format!(
                "expected a SIZE of at least {}k, such as 10m",
                least / 1024
            ))
        })
    }

    pub fn value<T, E: Display>(
        self,
        host: &impl Host,
        parse: impl FnOnce(&str) -> Result<T, E>,
    ) -> Result<Value<T>> {
        if self.value.contains('$') {
            return Ok(Value::Variable(
                Template::new(host, self.value)?,
                self.word.to_owned(),
            ));
        }
        parse(self.value)
            .map(Value::Fixed)
            .map_err(|why| self.invalid(why))
    }

    pub fn variable(self, host: &impl Host) -> Result<Variable> {
        host.variable(
            &variable_name(self.value).ok_or_else(|| self.invalid("expected one $variable"))?,
        )
    }
}

impl<T> Value<T> {
    pub fn variables(&self) -> &[Variable] {
        match self {
            Self::Fixed(_) => &[],
            Self::Variable(template, _) => template.variables(),
        }
    }

    /// The parameter as it was written, if it holds a variable.
    pub fn variable_word(&self) -> Option<&str> {
        match self {
            Self::Fixed(_) => None,
            Self::Variable(_, word) => Some(word),
        }
    }
}

/// `max_body=`
pub(super) fn max_body(param: Option<Param<'_>>, default: usize) -> Result<usize> {
    /// A body is parsed in one go, which must not hold a worker up for long.
    const MOST: usize = 64 << 20;
    param.map_or(Ok(default), |param| {
        let size = units::size(param.value).filter(|size| (1..=MOST).contains(size));
        size.ok_or_else(|| param.invalid(format!("expected a size from 1 to {}m", MOST >> 20)))
    })
}

pub fn invalid(word: &str, why: impl Display) -> Error {
    format!("invalid parameter \"{word}\": {why}").into()
}

/// The one argument of a directive.
pub fn only<'w>(directive: &str, expected: &str, words: &[&'w str]) -> Result<&'w str> {
    match words {
        [word] => Ok(word),
        _ => Err(format!("\"{directive}\" takes one argument: {expected}").into()),
    }
}

pub fn duplicate(directive: &str) -> Error {
    format!("\"{directive}\" directive is duplicate").into()
}

pub fn defined_twice(kind: &str, name: &str, first: &Place) -> Error {
    format!("duplicate {kind} \"{name}\", first defined at {first},").into()
}

/// A file that the operator provides beside nginx.conf, such as a key.
pub fn read_file(host: &impl Host, path: &str) -> Result<Vec<u8>> {
    let path = host.config_path(path);
    std::fs::read(&path)
        .map_err(|error| format!("cannot read \"{}\": {error}", path.display()).into())
}
