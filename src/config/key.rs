//! `limit_id_key`: who is counted.

use super::params::{Param, Params};
use super::{Keying, Location};
use crate::memory::{self, Shared};
use crate::nginx::{Conf, ConfError, Level, Place, Variable};
use crate::state;
use limit_id_engine::body::Fields;
use limit_id_engine::identity::{Prefixes, fields::FieldName, spelling::Spelling};
use limit_id_engine::{rule::Kind, table::OnFull, units};
use std::cell::OnceCell;

const SOURCES: &str = "$variable, authorization, header=, cookie=, arg=, json=, form=, ip";
const DEFAULT_MAX_BODY: usize = 1 << 20;
/// A body is parsed in one go, which must not hold a worker up for long.
const MAX_MAX_BODY: usize = 64 << 20;

#[derive(Clone, Copy)]
pub enum Source {
    User(Variable),
    /// All of [`Sent`], in the place of the first.
    Sent,
    Address(Prefixes),
}

/// The sources that the client controls. They are read together.
#[derive(Default)]
pub struct Sent {
    pub authorization: bool,
    pub headers: Vec<&'static str>,
    pub cookies: Vec<FieldName>,
    pub args: Vec<FieldName>,
    pub body: Option<Fields>,
}

pub struct Key {
    /// Without the `$`.
    pub name: String,
    pub variable: Variable,
    pub sources: Vec<Source>,
    pub sent: Sent,
    pub spelling: Option<Spelling>,
    /// With `required`, what a request that has no value is told.
    pub if_missing: Option<String>,
    pub max_body: usize,
    /// The credentials that the application has accepted.
    pub confirmed: OnceCell<Shared>,
    pub place: Place,
    confirm: Option<(usize, Option<&'static state::File>)>,
}

pub fn read(conf: &Conf<'_>, _: &mut Location, words: &[&'static str]) -> Result<(), ConfError> {
    let (&written, words) =
        words.split_first().ok_or_else(|| "\"limit_id_key\" needs a $name and a source".to_owned())?;
    let name = Conf::variable_name(written).ok_or_else(|| format!("invalid key name \"{written}\": expected $name"))?;
    let mut params = Params::new(words);
    let spelling = params.read("as", "email, phone or lower", Spelling::named)?;
    let is_required = params.flag("required")?.is_some();
    let (max_body, confirm, state) = (params.take("max_body")?, params.take("confirm")?, params.take("state")?);

    let mut key = Key {
        variable: conf.variable(&name)?,
        name,
        sources: Vec::new(),
        sent: Sent::default(),
        spelling,
        if_missing: None,
        max_body: DEFAULT_MAX_BODY,
        confirmed: OnceCell::new(),
        place: conf.place(),
        confirm: None,
    };
    let sources = params.rest();
    sources.iter().try_for_each(|word| key.add_source(conf, word))?;
    if sources.is_empty() {
        return Err(format!("the key \"{written}\" needs a source: {SOURCES}").into());
    }
    key.if_missing = is_required.then(|| missing_message(&sources));
    key.max_body = max_body.map_or(Ok(DEFAULT_MAX_BODY), |param| key.read_max_body(param))?;
    key.confirm = key.read_confirm(conf, confirm, state)?;

    if conf.main().key(written).is_some() {
        return Err(format!("duplicate key \"{written}\"").into());
    }
    conf.main().keys.borrow_mut().push(conf.keep(key)?);
    Ok(())
}

/// Whether the word is written as a source other than a variable.
pub(super) fn is_source(word: &str) -> bool {
    let kind = word.split_once('=').map_or(word, |(kind, _)| &word[..=kind.len()]);
    kind == "ip=" || SOURCES.split(", ").any(|source| source == kind)
}

impl Key {
    fn add_source(&mut self, conf: &Conf<'_>, word: &'static str) -> Result<(), ConfError> {
        let (kind, value) = word.split_once('=').map_or((word, None), |(kind, value)| (kind, Some(value)));
        let invalid = |why: &str| Param { word, value: "" }.invalid(why);
        let source = match (kind, value) {
            ("ip", None) => Source::Address(Prefixes::default()),
            ("ip", Some(lengths)) => Source::Address(
                Prefixes::parse(lengths)
                    .ok_or_else(|| invalid("expected prefix lengths up to ip=32/128, such as ip=24/56"))?,
            ),
            ("header" | "cookie" | "arg" | "form", Some("")) => return Err(invalid("expected a NAME")),
            ("header", Some(name)) if !name.bytes().all(|byte| byte.is_ascii_graphic() && !b":$".contains(&byte)) => {
                return Err(invalid("expected a header's name, such as header=X-API-Key"));
            }
            ("json", Some(pointer)) => {
                self.sent.body.get_or_insert_default().add_json(pointer).map_err(|why| invalid(&why.to_string()))?;
                Source::Sent
            }
            _ if self.sent.add(kind, value) => Source::Sent,
            _ => match Conf::variable_name(word) {
                Some(name) if name == "http_authorization" => {
                    return Err(invalid(
                        "a variable is logged and shown as it is; write authorization, which is hashed",
                    ));
                }
                Some(name) => Source::User(conf.variable(&name)?),
                None => {
                    let options = "as=, required, max_body=, confirm= or state=";
                    return Err(format!("unknown parameter \"{word}\": expected {SOURCES}, {options}").into());
                }
            },
        };
        if let Some(Source::Address(_)) = self.sources.last() {
            return Err(invalid("ip always has a value, so no source may follow it"));
        }
        if !(matches!(source, Source::Sent) && self.has_sent_source()) {
            self.sources.push(source);
        }
        Ok(())
    }

    pub fn has_sent_source(&self) -> bool {
        self.sources.iter().any(|source| matches!(source, Source::Sent))
    }

    fn read_max_body(&self, param: Param) -> Result<usize, ConfError> {
        if self.sent.body.is_none() {
            return Err(param.invalid("it needs a json= or form= source"));
        }
        let size = units::size(param.value).filter(|size| (1..=MAX_MAX_BODY).contains(size));
        size.ok_or_else(|| param.invalid(format!("expected a size from 1 to {}m", MAX_MAX_BODY >> 20)))
    }

    fn read_confirm(
        &self,
        conf: &Conf<'_>,
        confirm: Option<Param>,
        state: Option<Param>,
    ) -> Result<Option<(usize, Option<&'static state::File>)>, ConfError> {
        let Some(confirm) = confirm else {
            return state.map_or(Ok(None), |state| Err(state.invalid("on a key it needs confirm=")));
        };
        if !self.has_sent_source() {
            return Err(confirm.invalid("it needs a credential from the client, such as authorization or header="));
        }
        Ok(Some((confirm.shared_size()?, state.map(|state| state::declare(conf, state)).transpose()?)))
    }

    pub(super) fn link(&self, conf: &Conf<'_>, keying: &Keying) -> Result<(), ConfError> {
        let keys = conf.main().keys.borrow();
        if let Some(other) = keys.iter().find(|other| self.variables().any(|variable| variable == other.variable)) {
            let other = &other.name;
            return Err(format!("the key \"${other}\" cannot be a source of a key: list its sources instead").into());
        }
        if let Some((size, state)) = self.confirm {
            let name = format!("${}", self.name);
            if !conf.main().confirming.borrow().contains(&self.name) {
                let fault = "has confirm=, but no location has \"limit_id_confirm\" for it";
                let place = &self.place;
                conf.log(Level::Warn, format_args!("\"{name}\" {fault}, so it ignores every credential in {place}"));
            }
            let layout = memory::Layout { name: &name, size, kind: Kind::Quota, on_full: OnFull::Evict, state };
            let memory = memory::share(conf, keying, layout)?;
            self.confirmed.get_or_init(|| memory);
        }
        Ok(())
    }

    pub fn variables(&self) -> impl Iterator<Item = Variable> {
        self.sources
            .iter()
            .filter_map(|source| if let Source::User(variable) = source { Some(*variable) } else { None })
    }

    /// Whether no value of it comes from the body or is respelled.
    pub fn takes_credentials_as_sent(&self) -> bool {
        self.sent.body.is_none() && self.spelling.is_none()
    }

    /// Whether it names whom a request is for, rather than whom it is from.
    pub fn is_destination(&self) -> bool {
        self.sent.body.is_some() || matches!(self.spelling, Some(Spelling::Email | Spelling::Phone))
    }
}

impl Sent {
    #[inline]
    pub fn is_only_authorization(&self) -> bool {
        self.authorization && self.headers.len() | self.cookies.len() | self.args.len() == 0
    }

    fn add(&mut self, kind: &str, name: Option<&'static str>) -> bool {
        match (kind, name) {
            ("authorization", None) => self.authorization = true,
            ("header", Some(name)) if name.eq_ignore_ascii_case("authorization") => self.authorization = true,
            ("header", Some(name)) => self.headers.push(name),
            ("cookie", Some(name)) => self.cookies.push(FieldName::new(name)),
            ("arg", Some(name)) => self.args.push(FieldName::new(name)),
            ("form", Some(name)) => self.body.get_or_insert_default().add_form(name),
            _ => return false,
        }
        true
    }
}

fn missing_message(sources: &[&str]) -> String {
    let describe = |word: &&str| match word.split_once('=') {
        Some(("header", name)) => format!("the {name} header"),
        Some(("cookie", name)) => format!("the cookie \"{name}\""),
        Some(("arg", name)) => format!("the query argument \"{name}\""),
        Some(("json", pointer)) => format!("the JSON field \"{pointer}\""),
        Some((_, name)) => format!("the form field \"{name}\""),
        None if *word == "authorization" => "the Authorization header".to_owned(),
        None => format!("a value for {word}"),
    };
    format!("The request needs {}.", sources.iter().map(describe).collect::<Vec<_>>().join(" or "))
}
