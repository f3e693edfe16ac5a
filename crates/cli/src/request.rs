//! A line of a log, as the request that limits see.

use crate::log::format::Record;
use crate::replay::Worker;
use crate::site::names::{Part, Pattern, Script};
use crate::sources::{Known, Sources, VariableSource};
use crate::words::harmless;
use bumpalo::Bump;
use limit_id_identity::id_of_label;
use limit_id_limiter::rule::{Unit, parse_cost};
use limit_id_policy::{
    Body, OutOfMemory, View,
    admission::{Admission, Watch},
    config::{Key, Template, Variable, Zone},
    identify::{Ids, Notes, field_text, key_variable},
};
use std::cell::Cell;
use std::fmt::Arguments;
use std::net::IpAddr;
use std::str::FromStr;

pub struct Request<'r> {
    pub sources: &'r Sources,
    pub record: &'r Record,
    arena: &'r Bump,
    pub worker: &'static Worker,
    /// All that its limits have asked to be told.
    pub watch: Cell<Watch>,
    pub admission: Cell<Option<&'r Admission<'r>>>,
    method: &'r [u8],
    target: &'r [u8],
    pub path: Cell<&'r [u8]>,
    pub query: Cell<&'r [u8]>,
    pub server: Cell<usize>,
    address: Option<IpAddr>,
    /// Of the variables that keep theirs.
    values: &'r [Cell<Option<&'r [u8]>>],
    captures: Cell<&'r [&'r [u8]]>,
    notes: Cell<Option<&'r Notes<'r>>>,
}

fn parse<T: FromStr>(text: &[u8]) -> Option<T> {
    str::from_utf8(text).ok()?.parse().ok()
}

fn split(text: &[u8], at: u8) -> (&[u8], &[u8]) {
    memchr::memchr(at, text).map_or((text, &[]), |index| (&text[..index], &text[index + 1..]))
}

impl<'r> Request<'r> {
    /// `None` for junk, which nginx answers before any limit.
    pub fn new(
        sources: &'r Sources,
        record: &'r Record,
        arena: &'r Bump,
        worker: &'static Worker,
    ) -> Option<&'r Self> {
        let values = arena.alloc_slice_fill_default(sources.of_variables.len());
        let it = arena.alloc(Self {
            sources,
            record,
            arena,
            worker,
            watch: Cell::default(),
            admission: Cell::default(),
            method: &[],
            target: &[],
            path: Cell::default(),
            query: Cell::default(),
            server: Cell::new(0),
            address: None,
            values,
            captures: Cell::default(),
            notes: Cell::default(),
        });
        let (method, rest) = split(it.logged(Known::Request), b' ');
        (it.method, it.target) = match (
            sources.column(Known::Request),
            sources.column(Known::RequestUri),
        ) {
            (Some(_), _) => (method, split(rest.trim_ascii_start(), b' ').0),
            (_, Some(_)) => (
                it.logged(Known::RequestMethod),
                it.logged(Known::RequestUri),
            ),
            _ => (
                it.logged(Known::RequestMethod),
                it.keep(&[it.logged(Known::Uri), it.logged(Known::Args)].join(&b'?')),
            ),
        };
        if let Some(after) = it
            .target
            .strip_prefix(b"http://")
            .or(it.target.strip_prefix(b"https://"))
        {
            it.target = memchr::memchr(b'/', after).map_or(b"/", |index| &after[index..]);
        }
        it.method
            .iter()
            .all(|byte| byte.is_ascii_uppercase() || b"_-".contains(byte))
            .then_some(())?;
        let (path, query) = split(it.target, b'?');
        (it.path, it.query) = (Cell::new(it.normalized(path)?), Cell::new(query));
        it.address = parse(it.logged(Known::RemoteAddr));
        Some(it)
    }

    fn normalized(&self, path: &'r [u8]) -> Option<&'r [u8]> {
        path.starts_with(b"/").then_some(())?;
        if !path
            .windows(2)
            .any(|pair| matches!(pair, b"//" | b"/." | [b'%', _]))
        {
            return Some(path);
        }
        let decoded: Vec<u8> = percent_encoding::percent_decode(path).collect();
        let mut kept: Vec<&[u8]> = Vec::new();
        for segment in decoded.split(|&byte| byte == b'/') {
            kept.pop_if(|last| last.is_empty());
            match segment {
                b".." => kept.pop().map(|_| kept.push(b""))?,
                b"." => kept.push(b""),
                _ => kept.push(segment),
            }
        }
        (!decoded.contains(&0)).then(|| self.keep(&[b"/", &kept.join(&b'/')[..]].concat()))
    }

    pub fn keep(&self, text: &[u8]) -> &'r [u8] {
        self.arena.alloc_slice_copy(text)
    }

    pub fn column(&self, column: usize) -> &'r [u8] {
        let written = self.record.written(column);
        self.sources
            .format
            .unescape(written)
            .map_or(written, |value| self.keep(&value))
    }

    /// Empty if the log lacks it.
    pub fn logged(&self, known: Known) -> &'r [u8] {
        self.sources
            .column(known)
            .map_or(&[], |column| self.column(column))
    }

    pub fn status(&self) -> u16 {
        parse(self.logged(Known::Status)).unwrap_or(0)
    }

    pub fn host(&self) -> &'r [u8] {
        let host = [Known::Host, Known::HttpHost, Known::ServerName]
            .into_iter()
            .map(|it| self.logged(it))
            .find(|it| !it.is_empty());
        let name = host.map_or(&[][..], |host| {
            if host.starts_with(b"[") {
                host
            } else {
                split(host, b':').0
            }
        });
        name.strip_suffix(b".").unwrap_or(name)
    }

    pub fn assign(&self, variable: Variable, value: &'r [u8]) {
        match self.sources.of_variables[variable.0] {
            VariableSource::Query => self.query.set(value),
            _ => self.values[variable.0].set(Some(value)),
        }
    }

    /// A match leaves its captures.
    pub fn matches(&self, pattern: &Pattern, text: &'r [u8]) -> bool {
        let mut places = pattern.places.borrow_mut();
        let is_match = matches!(pattern.regex.captures_read(&mut places, text), Ok(Some(_)));
        if is_match && places.len() > 1 {
            let capture = |index| {
                places
                    .get(index)
                    .and_then(|(start, end)| text.get(start..end))
                    .unwrap_or_default()
            };
            self.captures
                .set(self.arena.alloc_slice_fill_with(places.len(), capture));
            pattern
                .named
                .iter()
                .for_each(|&(index, variable)| self.assign(variable, capture(index)));
        }
        is_match
    }

    pub fn run(&'r self, script: &'r Script) -> &'r [u8] {
        let value = |part: &'r Part| match *part {
            Part::Text(ref text) => text.as_bytes(),
            Part::Variable(variable) => self.variable(variable),
            Part::Capture(index) => self.captures.get().get(index).copied().unwrap_or_default(),
        };
        match &script[..] {
            [only] => value(only),
            parts => bumpalo::collections::Vec::from_iter_in(
                parts.iter().flat_map(value).copied().take(1 << 20),
                self.arena,
            )
            .into_bump_slice(),
        }
    }

    fn read(&'r self, variable: Variable, keeps: bool) -> &'r [u8] {
        use VariableSource::*;
        let (sources, kept) = (self.sources, &self.values[variable.0]);
        if let Some(value) = kept.get() {
            return value;
        }
        // A variable that is made of itself is empty.
        kept.set(Some(b""));
        let value = match &sources.of_variables[variable.0] {
            Column(column) => self.column(*column),
            Assigned => b"",
            Map(map, gaps) => {
                gaps.iter().for_each(|&gap| sources.site.gaps.touch(gap));
                let input = self.run(&map.input);
                let found = if map.is_geo {
                    parse(input).and_then(|it: IpAddr| map.of_address(it.to_canonical()))
                } else {
                    map.by_name
                        .find(input, |pattern| self.matches(pattern, input))
                };
                let value = found
                    .or(map.default)
                    .map_or(&[][..], |index| self.run(&map.values[index]));
                kept.set((keeps && !map.is_volatile).then_some(value));
                return value;
            }
            Key(key) => match sources.of_keys[key.index] {
                Some(Ok(column)) => self.column(column),
                _ => key_variable(self, key, &sources.hasher)
                    .ok()
                    .flatten()
                    .unwrap_or_default(),
            },
            Field(field) => field_text(self, field).unwrap_or_default(),
            Path => self.path.get(),
            Query => self.query.get(),
            HasQuery => &b"?"[..self.query.get().len().min(1)],
            Target => self.target,
            Method => self.method,
            BinaryAddress => match self.address {
                Some(IpAddr::V4(address)) => self.keep(&address.octets()),
                Some(IpAddr::V6(address)) => self.keep(&address.octets()),
                None => self.logged(Known::RemoteAddr),
            },
            Host => self.keep(&self.host().to_ascii_lowercase()),
            ServerName => sources.site.scopes[self.server.get()]
                .names
                .first()
                .map_or(&[][..], String::as_bytes),
            Argument(name) => {
                let mut pairs = self
                    .query
                    .get()
                    .split(|&byte| byte == b'&')
                    .map(|pair| split(pair, b'='));
                pairs
                    .find(|(its, _)| its.eq_ignore_ascii_case(name.as_bytes()))
                    .map_or(&[][..], |(_, value)| value)
            }
            Cookie(name, column) => name
                .in_cookies(self.column(*column))
                .next()
                .unwrap_or_default(),
            Lacking(gap) => {
                sources.site.gaps.touch(*gap);
                b""
            }
        };
        kept.set(None);
        value
    }
}

impl<'r> View<'r> for &'r Request<'r> {
    fn headers(self) -> impl Iterator<Item = (&'r [u8], &'r [u8])> {
        self.sources
            .headers
            .iter()
            .map(|&(name, column)| (name.as_bytes(), self.column(column)))
            .filter(|(_, value)| !value.is_empty())
    }

    fn authorization(self) -> Option<&'r [u8]> {
        Some(self.logged(Known::HttpAuthorization)).filter(|it| !it.is_empty())
    }

    fn content_type(self) -> Option<&'r [u8]> {
        Some(self.logged(Known::ContentType)).filter(|it| !it.is_empty())
    }

    fn queries(self) -> impl Iterator<Item = &'r [u8]> {
        let (first, latest) = (split(self.target, b'?').1, self.query.get());
        [first]
            .into_iter()
            .chain((latest != first).then_some(latest))
    }

    fn client_address(self) -> Option<IpAddr> {
        self.address.map(|address| address.to_canonical())
    }

    fn method(self) -> &'r [u8] {
        self.method
    }

    fn path(self) -> &'r [u8] {
        self.path.get()
    }

    fn has_body(self) -> bool {
        !self.logged(Known::RequestBody).is_empty()
    }

    fn body(&self, max_length: usize) -> Body<'_> {
        Some(self.logged(Known::RequestBody))
            .filter(|it| it.len() <= max_length)
            .map_or(Body::TooLarge, |it| Body::Whole(it.into()))
    }

    fn variable(self, variable: Variable) -> &'r [u8] {
        self.read(variable, true)
    }

    fn peek(self, variable: Variable) -> &'r [u8] {
        self.read(variable, false)
    }

    fn evaluate(self, template: &Template) -> Result<&'r [u8], OutOfMemory> {
        Ok(match *template {
            Template::Single(variable) => self.variable(variable),
            Template::Script(index, _) => self.run(&self.sources.site.scripts[index]),
        })
    }

    fn is_confirmed(self, key: &Key, id: u64) -> bool {
        self.worker
            .confirmed
            .borrow()
            .get(&(key.index, id))
            .is_some_and(|&until| until > self.record.start)
    }

    fn logged_ids(self, key: &Key) -> Option<Ids<'r>> {
        let column = self.sources.of_keys[key.index]?
            .inspect_err(|&gap| self.sources.site.gaps.touch(gap))
            .ok()?;
        let label = self.column(column);
        (!label.is_empty() || key.if_missing.is_none())
            .then(|| id_of_label(label, &self.sources.hasher).map_or(Ids::None, Ids::One))
    }

    fn logged_use(self, unit: Unit) -> Option<u64> {
        let read = |known| {
            str::from_utf8(self.logged(known))
                .ok()
                .and_then(|text| unit.read(text, parse_cost).ok())
                .unwrap_or(0)
        };
        Some(match unit {
            Unit::Usd => read(Known::Dollars),
            Unit::InputTokens => read(Known::Input),
            Unit::OutputTokens => read(Known::Output),
            Unit::UncachedTokens => {
                read(Known::Input).saturating_sub(read(Known::Cached)) + read(Known::Output)
            }
            _ => read(Known::Input) + read(Known::Output),
        })
    }

    fn notes(self) -> Option<&'r Notes<'r>> {
        self.notes.get()
    }

    fn notes_or_new(self) -> Result<&'r Notes<'r>, OutOfMemory> {
        let notes = self
            .notes
            .get()
            .unwrap_or_else(|| self.arena.alloc(Notes::default()));
        self.notes.set(Some(notes));
        Ok(notes)
    }

    fn put<T>(self, value: T) -> Result<&'r mut T, OutOfMemory> {
        Ok(self.arena.alloc(value))
    }

    fn copy<T: Copy>(self, values: &[T]) -> Result<&'r mut [T], OutOfMemory> {
        Ok(self.arena.alloc_slice_copy(values))
    }

    fn fill<T: Copy>(
        self,
        count: usize,
        value: impl Fn(usize) -> T,
    ) -> Result<&'r mut [T], OutOfMemory> {
        Ok(self.arena.alloc_slice_fill_with(count, value))
    }

    fn fault(self, zone: Option<&Zone>, message: Arguments<'_>) {
        let gaps = &self.sources.site.gaps;
        let zone = zone.map_or_else(String::new, |zone| format!("zone \"{}\": ", zone.name));
        gaps.note(&format!(
            "nginx would log: {zone}{}.",
            harmless(message.to_string().as_bytes())
        ));
    }
}
