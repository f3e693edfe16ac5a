//! What reading a directive needs from the program that reads the configuration.

use std::fmt;
use std::path::PathBuf;

pub trait Host {
    /// The line that is being read.
    fn place(&self) -> Place;
    /// `name` has no `$`. The variable may be defined later.
    fn variable(&self, name: &str) -> Result<Variable>;
    /// Whether a directive such as `map` defines the variable, so that it may read others. Once all
    /// lines are read.
    fn is_derived(&self, variable: Variable) -> bool;
    /// One of the variables that the lines so far have named. A host that reads no bodies and no
    /// tokens need not tell.
    fn used_variable(&self, _is_wanted: impl Fn(&str) -> bool) -> Option<Variable> {
        None
    }
    /// Compiles text with variables in it into a [`Template::Script`].
    fn script(&self, text: &str) -> Result<Template>;
    /// Resolves a file that the operator provides, such as a key, beside nginx.conf.
    fn config_path(&self, path: &str) -> PathBuf;
    /// The smallest zone that there can be.
    fn min_zone_size(&self) -> usize;
}

/// The host's number for a variable.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Variable(pub usize);

/// Text with variables in it.
#[derive(Clone, Debug)]
pub enum Template {
    /// Needs no copy of the value.
    Single(Variable),
    /// The host's number for it, and the variables that it reads.
    Script(usize, Box<[Variable]>),
}

impl Template {
    pub fn new(host: &impl Host, text: &str) -> Result<Self> {
        variable_name(text).map_or_else(
            || host.script(text),
            |name| host.variable(&name).map(Self::Single),
        )
    }

    pub fn variables(&self) -> &[Variable] {
        match self {
            Self::Single(variable) => std::slice::from_ref(variable),
            Self::Script(_, variables) => variables,
        }
    }
}

/// The name in `$name` or `${name}`, if that is all of `text`. It is in lower case, as nginx
/// compares them.
pub fn variable_name(text: &str) -> Option<String> {
    let name = text.strip_prefix('$')?;
    let name = name
        .strip_prefix('{')
        .and_then(|name| name.strip_suffix('}'))
        .unwrap_or(name);
    let is_capture = name.starts_with(|first: char| first.is_ascii_digit());
    (!name.is_empty()
        && !is_capture
        && name
            .bytes()
            .all(|byte| byte.is_ascii_alphanumeric() || byte == b'_'))
    .then(|| name.to_ascii_lowercase())
}

/// A line of a configuration file, as `FILE:LINE`.
#[derive(Clone, Debug)]
pub struct Place(pub String);

impl fmt::Display for Place {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.0)
    }
}

#[derive(Debug)]
pub enum Error {
    /// About the line that is being read, unless it names another.
    Message(String, Option<Place>),
    /// The host has said what is wrong.
    Logged,
}

pub type Result<T, E = Error> = std::result::Result<T, E>;

impl Error {
    /// Blames an earlier line.
    pub fn at(self, place: &Place) -> Self {
        match self {
            Self::Message(message, None) => Self::Message(message, Some(place.clone())),
            placed => placed,
        }
    }
}

impl From<String> for Error {
    fn from(message: String) -> Self {
        Self::Message(message, None)
    }
}

impl From<&str> for Error {
    fn from(message: &str) -> Self {
        message.to_owned().into()
    }
}

impl From<crate::OutOfMemory> for Error {
    fn from(_: crate::OutOfMemory) -> Self {
        Self::Logged
    }
}
