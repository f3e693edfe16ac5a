//! An nginx configuration, as much of it as decides which limits a request meets.

pub mod maps;
pub mod names;
pub mod scopes;
mod stock;
pub mod syntax;

use crate::Result;
use crate::gaps::{Gap, Gaps};
use limit_id_identity::Secret;
use limit_id_policy::config::{self, Directives, Error, Field, Keying, Keys, Linked, Surroundings};
use maps::Map;
use names::Names;
use scopes::{Action, Condition, Kind, Rewrite, Scope};
use std::collections::HashMap;
use std::path::Path;
use syntax::Directive;

/// Without the configuration's own, so that two runs show the same hashes.
const SECRET: Secret = Secret([1; 32]);

/// The module's directives that change no decision here.
const OTHERS: &str =
    "status headers log_level llm jwt store api idempotency idempotency_zone state_path";

#[derive(Default)]
pub struct Site {
    pub names: Names,
    pub gaps: Gaps,
    pub keys: Keys,
    lines: Directives,
    secret: Option<Secret>,
    pub linked: Linked,
    /// Each comes after the one that it is in. The first is `http`.
    pub scopes: Vec<Scope>,
    /// By their variables, each with what it cannot follow.
    pub maps: HashMap<usize, (Map, Vec<Gap>)>,
    /// The lines of the zones by their indexes, and those of the limits by their positions.
    pub zone_lines: Vec<Directive>,
    pub limit_lines: Vec<Directive>,
    pub formats: Vec<Directive>,
    pub is_stock: bool,
    /// Those of [`Names`], once all are compiled.
    pub scripts: Vec<names::Script>,
}

impl Site {
    /// It lasts as long as the program.
    pub fn read(path: &Path) -> Result<&'static Self> {
        let (mut http, directory) = syntax::read(path)?;
        let mut site = Self {
            is_stock: stock::rewrite(&mut http),
            ..Self::default()
        };
        site.names.directory = directory;
        site.read_scope(&http, 0, Kind::Http)?;
        site.link().map_err(|error| site.explain(error))?;
        if site.scopes[0].inner.is_empty() {
            return Err(format!(
                "{} has no server block: name nginx.conf, or the output of nginx -T",
                path.display()
            )
            .into());
        }
        Ok(Box::leak(Box::new(site)))
    }

    pub fn keying(&self) -> Keying {
        Keying::new(self.secret.unwrap_or(SECRET), false)
    }

    fn explain(&self, error: Error) -> String {
        let Error::Message(message, place) = error else {
            return "out of memory".to_owned();
        };
        format!(
            "{message} in {}",
            place.map_or_else(|| self.names.place.borrow().clone(), |place| place.0)
        )
    }

    fn link(&mut self) -> Result<(), Error> {
        self.keys.check()?;
        self.linked =
            std::mem::take(&mut self.lines).link(&self.names, &self.keys, &self.keying())?;
        self.scripts = self.names.scripts.take();
        for index in 1..self.scopes.len() {
            let (before, [scope, ..]) = self.scopes.split_at_mut(index) else {
                break;
            };
            let outer = &before[scope.outer];
            scope.checks_access |= outer.checks_access;
            scope.index = scope.index.take().or_else(|| outer.index.clone());
            scope.gaps.extend(&outer.gaps);
            let is_part_of_location = matches!(scope.kind, Kind::If);
            if is_part_of_location {
                (scope.is_proxy, scope.confirms) =
                    (scope.is_proxy || outer.is_proxy, outer.confirms.clone());
            }
            // The log has each call's price, so no list of prices is needed.
            let mut llm = config::Llm::default();
            llm.prices = Some(Default::default());
            let around = Surroundings {
                is_location: scope.kind.is_location(),
                is_part_of_location,
                filled_by_auth: Vec::new(),
                llm,
                ..Surroundings::default()
            };
            scope.block.merge(&outer.block, &self.linked, around)?;
        }
        Ok(())
    }

    fn gap(&self, line: &Directive, consequence: &str) -> Gap {
        self.gaps.add(format!(
            "{}: \"{}\" {consequence}.",
            line.place,
            line.name()
        ))
    }

    fn read_scope(&mut self, directive: &Directive, outer: usize, kind: Kind) -> Result<usize> {
        let index = self.scopes.len();
        self.scopes.push(Scope {
            title: directive.words.join(" "),
            place: directive.place.clone(),
            outer,
            kind,
            ..Scope::default()
        });
        for line in &directive.inner {
            self.names.place.replace(line.place.clone());
            self.read_ours(line, index)
                .map_err(|error| self.explain(error))?;
            self.read_other(line, index)?;
        }
        Ok(index)
    }

    fn read_ours(&mut self, line: &Directive, index: usize) -> Result<(), Error> {
        let (host, scope, words) = (&self.names, &mut self.scopes[index], &line.words()[1..]);
        match (line.name(), words) {
            ("limit_id_key", _) => _ = self.keys.read(host, words)?,
            ("limit_id_field", _) => self.keys.fields.push(Field::read(host, words)?),
            ("limit_id_secret", _) => self.secret = config::secret::read(host, words).ok(),
            ("limit_id_zone", _) => self
                .lines
                .read_zone(host, words)
                .map(|_| self.zone_lines.push(line.clone()))?,
            ("limit_id", _) => {
                self.lines.read_limit(host, &mut scope.block, words)?;
                self.limit_lines
                    .extend((words != ["off"]).then(|| line.clone()));
            }
            ("limit_id_usage", _) => self.lines.read_usage(host, &mut scope.block, words)?,
            ("limit_id_dry_run", _) => scope.block.settings.read_dry_run(words)?,
            ("limit_id_stock_rules", _) => scope.block.settings.read_stock_rules(words)?,
            ("limit_id_confirm", [key, rest @ ..]) => {
                let condition = rest
                    .first()
                    .and_then(|it| it.strip_prefix("if="))
                    .map(|it| host.number(it));
                scope.confirms.push(((*key).to_owned(), condition));
            }
            (name, _)
                if name.starts_with("limit_id")
                    && !OTHERS
                        .split(' ')
                        .any(|it| name.strip_prefix("limit_id_") == Some(it)) =>
            {
                return Err(format!("unknown directive \"{name}\"").into());
            }
            _ => {}
        }
        Ok(())
    }

    fn read_other(&mut self, line: &Directive, index: usize) -> Result<()> {
        let (name, words) = (line.name(), &line.words()[1..]);
        let action = match (name, words) {
            ("server" | "location", _) => {
                let kind = if name == "server" {
                    Kind::Server
                } else {
                    Kind::of_location(&self.names, words)?
                };
                return self
                    .read_scope(line, index, kind)
                    .map(|inner| self.scopes[index].inner.push(inner));
            }
            ("map" | "geo", [.., output]) => {
                let ((map, unknown), variable) =
                    (Map::read(&self.names, line)?, self.names.number(output).0);
                self.names.derived.insert(variable);
                self.maps.insert(
                    variable,
                    (
                        map,
                        unknown
                            .iter()
                            .map(|it| self.gap(it, "is not followed"))
                            .collect(),
                    ),
                );
                return Ok(());
            }
            ("if", _) => {
                let condition = Condition::read(
                    &self.names,
                    line,
                    self.gap(
                        line,
                        "cannot be told from the log, and is taken to be false",
                    ),
                )?;
                Action::If(condition, self.read_scope(line, index, Kind::If)?)
            }
            ("set", [name, value]) => {
                Action::Set(self.names.assign(name), self.names.compile(value))
            }
            ("rewrite", [pattern, target, flag @ ..]) => Action::Rewrite(Rewrite::read(
                &self.names,
                pattern,
                target,
                flag.first().copied(),
            )?),
            ("return", _) => Action::Return,
            ("break", _) => Action::Break,
            _ => {
                self.read_setting(line, index);
                return Ok(());
            }
        };
        self.scopes[index].actions.push(action);
        Ok(())
    }

    fn read_setting(&mut self, line: &Directive, index: usize) {
        const GUESS: &str = "depends on files, so only a path with an extension is taken to be one. Log $uri, and for a named location $upstream_addr";
        let (name, words) = (line.name(), &line.words()[1..]);
        let runs_code = [
            "rewrite_by_lua",
            "access_by_lua",
            "content_by_lua",
            "js_content",
            "perl",
        ]
        .iter()
        .any(|it| name.starts_with(it));
        let gap = match (name, words) {
            ("include", _) => Some("names no file that is there"),
            ("limit_req" | "limit_conn", _) => {
                Some("is left out, because the limit_id lines here do not follow stock's rules")
            }
            ("limit_id_idempotency", [first, ..]) if *first != "off" => {
                Some("is not followed, so a retry counts as a new request")
            }
            ("error_page", [.., page])
                if page.starts_with('@')
                    || words.iter().any(|it| *it == "=" || it.starts_with("=2")) =>
            {
                Some("is not followed to its location, since a log does not tell who went there")
            }
            ("merge_slashes", ["off"]) => Some("is not followed"),
            _ => runs_code.then_some("runs code, and where that sends a request is not followed"),
        };
        let gap = gap.map(|it| self.gap(line, it));
        let guess = matches!(name, "try_files" | "index").then(|| self.gap(line, GUESS));
        let scope = &mut self.scopes[index];
        scope.gaps.extend(gap);
        match (name, words) {
            ("log_format", _) => self.formats.push(line.clone()),
            ("server_name", _) => {
                // Their captures must be variables before any request.
                words
                    .iter()
                    .filter_map(|it| it.strip_prefix('~'))
                    .for_each(|it| _ = self.names.pattern(it, false));
                scope.names.extend(line.words[1..].iter().cloned());
            }
            ("listen", [address, rest @ ..]) => {
                let port = address
                    .rsplit(':')
                    .next()
                    .filter(|it| it.parse::<u16>().is_ok())
                    .unwrap_or("80");
                scope.ports.push((
                    port.to_owned(),
                    rest.iter().any(|it| it.starts_with("default")),
                ));
            }
            ("try_files", [.., last]) if !last.starts_with('=') => {
                scope.fallback = guess.map(|gap| (self.names.compile(last), gap))
            }
            ("index", [first, ..]) => scope.index = guess.map(|gap| ((*first).to_owned(), gap)),
            ("internal", _) => scope.is_internal = true,
            ("auth_basic" | "auth_request" | "deny", [first, ..]) => {
                scope.checks_access = *first != "off"
            }
            _ => scope.is_proxy |= name.ends_with("_pass"),
        }
    }
}
