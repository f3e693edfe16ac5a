//! `limit_id_key`: who is counted.

use super::params::{self, Param, Params, invalid};
use super::{
    Error, Field, Host, Keep, Place, Rejections, Result, TableSpec, Variable, variable_name,
};
use limit_id_identity::{
    Prefixes,
    body::Fields,
    fields::FieldName,
    spelling::{Region, Spelling},
};
use limit_id_limiter::{rule::Kind, table::OnFull};
use std::cell::Cell;
use std::rc::Rc;

const SOURCES: &str =
    "$variable, authorization, auth_name, header=, cookie=, arg=, json=, form=, ip";
const DEFAULT_MAX_BODY: usize = 1 << 20;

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
    pub auth_name: bool,
    pub headers: Vec<String>,
    pub cookies: Vec<FieldName>,
    pub args: Vec<FieldName>,
    pub body: Option<Fields>,
}

pub struct Key {
    pub index: usize,
    /// Without the `$`.
    pub name: String,
    pub variable: Variable,
    pub sources: Vec<Source>,
    pub sent: Sent,
    pub spelling: Option<Spelling>,
    /// With `required`, what a request that has no value is told.
    pub if_missing: Option<String>,
    pub max_body: usize,
    /// With `confirm=`, where the credentials are that the application has accepted.
    pub confirmed: Option<TableSpec>,
    /// Unless it has that, if it has a credential and ends in `ip`.
    pub rejections: Option<Rejections>,
    /// The name in `store=`.
    pub store: Option<String>,
    /// Whether this process has logged that it cannot count a scheme.
    pub has_met_signature: Cell<bool>,
    pub place: Place,
}

/// All the variables that are read from a request.
#[derive(Default)]
pub struct Keys {
    /// By [`Key::index`].
    keys: Vec<Rc<Key>>,
    pub fields: Vec<Field>,
}

impl Keys {
    pub fn read(&mut self, host: &impl Host, words: &[&str]) -> Result<&Key> {
        let (&written, words) = words
            .split_first()
            .ok_or("\"limit_id_key\" needs a $name and a source")?;
        let name = variable_name(written)
            .ok_or_else(|| format!("invalid key name \"{written}\": expected $name"))?;
        let mut params = Params::new(words);
        let mut spelling = params.read("as", "email, phone or lower", Spelling::named)?;
        if let Some(region) = params.take("region")? {
            spelling
                .take_if(|it| *it == Spelling::Phone)
                .ok_or_else(|| region.invalid("it needs as=phone"))?;
            let unknown = || region.invalid("expected a country's ISO 3166 code, such as GB");
            spelling = Some(Spelling::PhoneIn(
                Region::named(region.value).ok_or_else(unknown)?,
            ));
        }
        let store = params.take("store")?;
        let rejections = params.take("rejections")?;
        let is_required = params.flag("required")?.is_some();
        let max_body = params.take("max_body")?;
        let confirm = params.take("confirm")?;
        let state = params.take("state")?;

        let mut key = Key {
            index: self.keys.len(),
            variable: host.variable(&name)?,
            name,
            sources: Vec::new(),
            sent: Sent::default(),
            spelling,
            if_missing: None,
            max_body: DEFAULT_MAX_BODY,
            confirmed: None,
            rejections: None,
            store: store.map(|store| store.value.to_owned()),
            has_met_signature: Cell::new(false),
            place: host.place(),
        };
        let sources = params.rest();
        sources
            .iter()
            .try_for_each(|word| key.add_source(host, word))?;
        if sources.is_empty() {
            return Err(format!("the key \"{written}\" needs a source: {SOURCES}").into());
        }
        key.if_missing = is_required.then(|| missing_message(&sources));
        key.max_body = max_body.map_or(Ok(DEFAULT_MAX_BODY), |param| key.read_max_body(param))?;
        key.confirmed = confirm
            .map(|confirm| key.read_confirm(host, confirm, state))
            .transpose()?;
        key.rejections = Rejections::read(host, &key, &sources, rejections, state)?;
        let has_list = key.confirmed.is_some() || key.rejections.is_some();
        if let Some(param) = state.or(store).filter(|_| !has_list) {
            return Err(param.invalid("on a key it needs confirm= or rejections="));
        }

        if self.named(written).is_some() {
            return Err(format!("duplicate key \"{written}\"").into());
        }
        self.keys.push(Rc::new(key));
        Ok(&self.keys[self.keys.len() - 1])
    }

    pub fn is_field(&self, variable: Variable) -> bool {
        self.fields.iter().any(|field| field.variable == variable)
    }

    /// Once all of them are read.
    pub fn check(&self) -> Result<()> {
        for key in self.iter() {
            if let Some(other) = self
                .iter()
                .find(|other| key.variables().any(|source| source == other.variable))
            {
                let message = format!(
                    "the key \"${}\" cannot be a source of a key: list its sources instead",
                    other.name
                );
                return Err(Error::from(message).at(&key.place));
            }
        }
        Ok(())
    }

    pub fn at(&self, index: usize) -> &Key {
        &self.keys[index]
    }

    pub fn iter(&self) -> impl Iterator<Item = &Rc<Key>> {
        self.keys.iter()
    }

    /// The key that `$name` stands for.
    pub fn named(&self, text: &str) -> Option<&Rc<Key>> {
        let name = variable_name(text)?;
        self.iter().find(|key| key.name == name)
    }
}

/// Whether the word is written as a source other than a variable.
pub(super) fn is_source(word: &str) -> bool {
    let kind = word
        .split_once('=')
        .map_or(word, |(kind, _)| &word[..=kind.len()]);
    kind == "ip=" || SOURCES.split(", ").any(|source| source == kind)
}

impl Key {
    fn add_source(&mut self, host: &impl Host, word: &str) -> Result<()> {
        let (kind, value) = word
            .split_once('=')
            .map_or((word, None), |(kind, value)| (kind, Some(value)));
        let invalid = |why: &str| invalid(word, why);
        let source = match (kind, value) {
            ("ip", None) => Source::Address(Prefixes::default()),
            ("ip", Some(lengths)) => {
                Source::Address(Prefixes::parse(lengths).ok_or_else(|| {
                    invalid("expected prefix lengths up to ip=32/128, such as ip=24/56")
                })?)
            }
            ("header" | "cookie" | "arg" | "form", Some("")) => {
                return Err(invalid("expected a NAME"));
            }
            ("header", Some(name))
                if !name
                    .bytes()
                    .all(|byte| byte.is_ascii_graphic() && !b":$".contains(&byte)) =>
            {
                return Err(invalid(
                    "expected a header's name, such as header=X-API-Key",
                ));
            }
            ("json", Some(pointer)) => {
                self.sent
                    .body
                    .get_or_insert_default()
                    .add_json(pointer)
                    .map_err(|why| invalid(&why.to_string()))?;
                Source::Sent
            }
            _ if self.sent.add(kind, value) => Source::Sent,
            _ => match variable_name(word) {
                Some(name) if name == "http_authorization" => {
                    return Err(invalid(
                        "a variable is logged and shown as it is; write authorization, which is hashed",
                    ));
                }
                Some(name) => Source::User(host.variable(&name)?),
                None => {
                    let options = "as=, region=, required, max_body=, rejections=, confirm=, state= or store=";
                    return Err(format!(
                        "unknown parameter \"{word}\": expected {SOURCES}, {options}"
                    )
                    .into());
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

    /// Of its accepted credentials. Any 2xx accepts one under `rejections=`, so `confirm=` must
    /// not take that list over.
    pub fn list_name(&self) -> String {
        match self.rejections {
            Some(_) => format!("${}/accepted", self.name),
            None => format!("${}", self.name),
        }
    }

    /// Whether its accepted credentials are to outlast a restart.
    pub fn is_list_kept(&self) -> bool {
        let confirmed = self.confirmed.iter().map(|it| &it.state);
        let mut states = confirmed.chain(self.rejections.iter().map(|it| &it.state));
        states.any(|state| *state != Keep::Off)
    }

    /// Of its `ip`, if it has that to fall back on.
    pub fn address(&self) -> Option<Prefixes> {
        match self.sources.last() {
            Some(&Source::Address(prefixes)) => Some(prefixes),
            _ => None,
        }
    }

    pub fn has_sent_source(&self) -> bool {
        self.sources
            .iter()
            .any(|source| matches!(source, Source::Sent))
    }

    fn read_max_body(&self, param: Param<'_>) -> Result<usize> {
        if self.sent.body.is_none() {
            return Err(param.invalid("it needs a json= or form= source"));
        }
        params::max_body(Some(param), DEFAULT_MAX_BODY)
    }

    fn read_confirm(
        &self,
        host: &impl Host,
        confirm: Param<'_>,
        state: Option<Param<'_>>,
    ) -> Result<TableSpec> {
        if self.sent.auth_name {
            return Err(confirm.invalid(
                "anyone can claim a name that was once accepted, so it does not go with auth_name",
            ));
        }
        if !self.has_sent_source() {
            return Err(confirm.invalid(
                "it needs a credential from the client, such as authorization or header=",
            ));
        }
        let size = confirm.shared_size(host)?;
        Ok(TableSpec::plain(
            size,
            Kind::Quota,
            OnFull::Evict,
            Keep::read(state),
        ))
    }

    pub fn variables(&self) -> impl Iterator<Item = Variable> {
        self.sources.iter().filter_map(|source| {
            if let Source::User(variable) = source {
                Some(*variable)
            } else {
                None
            }
        })
    }

    /// Whether no value of it comes from the body, is respelled, or is a part of a credential.
    pub fn takes_credentials_as_sent(&self) -> bool {
        self.sent.body.is_none() && self.spelling.is_none() && !self.sent.auth_name
    }

    /// Whether it names whom a request is for, or claims to be from, rather than whom it is from.
    pub fn is_destination(&self) -> bool {
        self.sent.body.is_some()
            || self.sent.auth_name
            || self.spelling.is_some_and(Spelling::is_personal)
    }
}

impl Sent {
    /// Whether any of them is a credential. A value from the body is not.
    pub(super) fn is_in_head(&self) -> bool {
        self.authorization
            || self.auth_name
            || !(self.headers.is_empty() && self.cookies.is_empty() && self.args.is_empty())
    }

    pub(super) fn is_only_authorization(&self) -> bool {
        self.authorization
            && self.headers.is_empty()
            && self.cookies.is_empty()
            && self.args.is_empty()
    }

    fn add(&mut self, kind: &str, name: Option<&str>) -> bool {
        match (kind, name) {
            ("authorization", None) => self.authorization = true,
            ("auth_name", None) => self.auth_name = true,
            ("header", Some(name)) if name.eq_ignore_ascii_case("authorization") => {
                self.authorization = true
            }
            ("header", Some(name)) => self.headers.push(name.to_owned()),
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
        None if *word == "auth_name" => {
            "an Authorization header that names a user or key".to_owned()
        }
        None => format!("a value for {word}"),
    };
    format!(
        "The request needs {}.",
        sources
            .iter()
            .map(describe)
            .collect::<Vec<_>>()
            .join(" or ")
    )
}
