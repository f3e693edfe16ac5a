//! Servers, locations and `if` blocks: what each does with a request.

use super::names::{Names, Pattern, Script};
use super::syntax::Directive;
use crate::Result;
use crate::gaps::Gap;
use limit_id_policy::config::{Block, Variable};

#[derive(Default)]
pub struct Scope {
    /// As it is written, such as `location /api/`.
    pub title: String,
    pub place: String,
    pub outer: usize,
    pub kind: Kind,
    pub block: Block,
    /// The servers or locations in it.
    pub inner: Vec<usize>,
    pub actions: Vec<Action>,
    /// The last word of `try_files`, unless that is a status.
    pub fallback: Option<(Script, Gap)>,
    pub index: Option<(String, Gap)>,
    /// Each with its key, and its `if=`.
    pub confirms: Vec<(String, Option<Variable>)>,
    pub is_internal: bool,
    /// Whether it passes requests to an upstream.
    pub is_proxy: bool,
    pub checks_access: bool,
    pub gaps: Vec<Gap>,
    pub names: Vec<String>,
    /// Each with whether it is `default_server`.
    pub ports: Vec<(String, bool)>,
}

#[derive(Default)]
pub enum Kind {
    #[default]
    Http,
    Server,
    Exact(String),
    /// With whether it is `^~`.
    Prefix(String, bool),
    Pattern(Pattern),
    Named(String),
    If,
}

pub enum Action {
    Set(Variable, Script),
    /// With the scope that it opens.
    If(Condition, usize),
    Return,
    Break,
    Rewrite(Rewrite),
}

pub struct Rewrite {
    pub pattern: Pattern,
    pub path: Script,
    pub query: Option<Script>,
    pub keeps_query: bool,
    pub flag: String,
}

pub struct Condition {
    /// `None` for a test of a file.
    pub variable: Option<Variable>,
    pub test: Test,
    pub is_negated: bool,
    /// For when it cannot be told.
    pub gap: Gap,
}

pub enum Test {
    IsSet,
    Equals(Script),
    Matches(Pattern),
}

impl Kind {
    pub fn of_location(names: &Names, words: &[&str]) -> Result<Self> {
        let text = words.concat();
        let modifier = ["=", "^~", "~*", "~"]
            .into_iter()
            .find(|it| words.first().is_some_and(|first| first.starts_with(it)));
        let rest = text[modifier.map_or(0, str::len)..].to_owned();
        Ok(match modifier {
            Some("=") => Self::Exact(rest),
            Some(modifier @ ("~" | "~*")) => Self::Pattern(names.pattern(&rest, modifier == "~*")?),
            None if rest.starts_with('@') => Self::Named(rest),
            _ => Self::Prefix(rest, modifier.is_some()),
        })
    }

    pub fn is_location(&self) -> bool {
        !matches!(self, Self::Http | Self::Server)
    }
}

impl Rewrite {
    pub fn read(names: &Names, pattern: &str, target: &str, flag: Option<&str>) -> Result<Self> {
        let is_redirect = ["http://", "https://", "$scheme"]
            .iter()
            .any(|start| target.starts_with(start));
        let whole = target.strip_suffix('?').unwrap_or(target);
        let (path, query) = whole
            .split_once('?')
            .map_or((whole, None), |(path, query)| {
                (path, Some(names.compile(query)))
            });
        let flag = if is_redirect {
            "redirect"
        } else {
            flag.unwrap_or_default()
        }
        .to_owned();
        Ok(Self {
            pattern: names.pattern(pattern, false)?,
            path: names.compile(path),
            query,
            keeps_query: whole == target,
            flag,
        })
    }
}

impl Condition {
    pub fn read(names: &Names, directive: &Directive, gap: Gap) -> Result<Self> {
        let mut words = directive.words().split_off(1);
        if let Some(first) = words.first_mut() {
            *first = first.strip_prefix('(').unwrap_or(first);
        }
        if words.pop_if(|last| *last == ")").is_none()
            && let Some(last) = words.last_mut()
        {
            *last = last.strip_suffix(')').unwrap_or(last);
        }
        let words = words.strip_prefix(&[""]).unwrap_or(&words);
        let test = match *words {
            [_, "=" | "!=", value] => Test::Equals(names.compile(value)),
            [_, operator, pattern] => {
                Test::Matches(names.pattern(pattern, operator.ends_with('*'))?)
            }
            _ => Test::IsSet,
        };
        let variable = words
            .first()
            .filter(|it| it.starts_with('$'))
            .map(|it| names.number(it));
        Ok(Self {
            variable,
            test,
            is_negated: words.get(1).is_some_and(|it| it.starts_with('!')),
            gap,
        })
    }
}
