//! A directive's `name=value` parameters and flags, with errors that quote them.

use crate::nginx::{Conf, ConfError, Template, Variable};
use limit_id_engine::{answer, units};
use std::fmt::Display;

/// The words that nothing has taken yet.
pub struct Params(Vec<&'static str>);

/// One word, such as `burst=5` or `nodelay`.
#[derive(Clone, Copy)]
pub struct Param {
    pub word: &'static str,
    pub value: &'static str,
}

/// A parameter that may hold variables.
#[derive(Clone, Copy)]
pub enum Value<T> {
    Fixed(T),
    /// With the word, for the log.
    Variable(Template, &'static str),
}

impl Params {
    pub fn new(words: &[&'static str]) -> Self {
        Self(words.to_vec())
    }

    /// `name=value`, which may stand once.
    pub fn take(&mut self, name: &str) -> Result<Option<Param>, ConfError> {
        self.take_by(|word| word.strip_prefix(name)?.strip_prefix('='))
    }

    pub fn flag(&mut self, name: &str) -> Result<Option<Param>, ConfError> {
        self.take_by(|word| (word == name).then_some(""))
    }

    fn take_by(&mut self, value: impl Fn(&'static str) -> Option<&'static str>) -> Result<Option<Param>, ConfError> {
        let mut found = self.0.iter().filter_map(|&word| Some(Param { word, value: value(word)? }));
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
        read: impl FnOnce(&'static str) -> Option<T>,
    ) -> Result<Option<T>, ConfError> {
        self.take(name)?
            .map(|param| read(param.value).ok_or_else(|| param.invalid(format!("expected {expected}"))))
            .transpose()
    }

    /// `zone=NAME:SIZE`
    pub fn zone_and_size(&mut self, directive: &str) -> Result<(&'static str, usize), ConfError> {
        let param = self.take("zone")?.ok_or_else(|| format!("\"{directive}\" needs zone=NAME:SIZE"))?;
        let (name, size) = param.value.split_once(':').ok_or_else(|| param.invalid("expected zone=NAME:SIZE"))?;
        if !answer::is_valid_name(name) {
            let most = answer::MAX_NAME_LENGTH;
            return Err(param.invalid(format!("NAME is 1 to {most} printable ASCII characters, without \" \\ / or :")));
        }
        Ok((name, Param { value: size, ..param }.shared_size()?))
    }

    pub fn rest(self) -> Vec<&'static str> {
        self.0
    }

    /// Refuses any word that is left.
    pub fn finish(self, allowed: &str) -> Result<(), ConfError> {
        self.0.first().map_or(Ok(()), |word| Err(format!("unknown parameter \"{word}\": expected {allowed}").into()))
    }
}

impl Param {
    pub fn invalid(self, why: impl Display) -> ConfError {
        format!("invalid parameter \"{}\": {why}", self.word).into()
    }

    /// The size of a shared memory zone.
    pub fn shared_size(self) -> Result<usize, ConfError> {
        let least = Conf::min_shared_size();
        let size = units::size(self.value).filter(|&size| size >= least);
        size.ok_or_else(|| self.invalid(format!("expected a SIZE of at least {}k, such as 10m", least / 1024)))
    }

    pub fn value<T, E: Display>(
        self,
        conf: &Conf<'_>,
        parse: impl FnOnce(&str) -> Result<T, E>,
    ) -> Result<Value<T>, ConfError> {
        if self.value.contains('$') {
            return Ok(Value::Variable(conf.template(self.value)?, self.word));
        }
        parse(self.value).map(Value::Fixed).map_err(|why| self.invalid(why))
    }

    pub fn variable(self, conf: &Conf<'_>) -> Result<Variable, ConfError> {
        conf.variable(&Conf::variable_name(self.value).ok_or_else(|| self.invalid("expected one $variable"))?)
    }
}

impl<T> Value<T> {
    pub fn variables(&self) -> Vec<Variable> {
        match self {
            Self::Fixed(_) => Vec::new(),
            Self::Variable(template, _) => template.variables(),
        }
    }

    /// The parameter as it was written, if it holds a variable.
    pub fn variable_word(&self) -> Option<&'static str> {
        match self {
            Self::Fixed(_) => None,
            Self::Variable(_, word) => Some(word),
        }
    }
}

/// The one argument of a directive.
pub fn only<'w>(directive: &str, expected: &str, words: &[&'w str]) -> Result<&'w str, ConfError> {
    match words {
        [word] => Ok(word),
        _ => Err(format!("\"{directive}\" takes one argument: {expected}").into()),
    }
}

pub fn duplicate(directive: &str) -> ConfError {
    format!("\"{directive}\" directive is duplicate").into()
}

/// A file that the operator provides beside nginx.conf, such as a key.
pub fn read_file(conf: &Conf<'_>, path: &str) -> Result<Vec<u8>, ConfError> {
    let path = conf.config_path(path);
    std::fs::read(&path).map_err(|error| format!("cannot read \"{}\": {error}", path.display()).into())
}
