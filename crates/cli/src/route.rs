//! A request's way through servers, rewrites and locations.

use crate::Result;
use crate::gaps::Gap;
use crate::request::Request;
use crate::site::Site;
use crate::site::maps::ByName;
use crate::site::scopes::{Action, Condition, Kind, Rewrite, Scope, Test};
use crate::sources::{Known, Sources, VariableSource};
use limit_id_policy::{View, identify::is_true};

/// As in nginx.
const MAX_CHANGES: usize = 10;

pub struct Router {
    site: &'static Site,
    /// Each with its servers by name, and its default one. The first is for a port that is not
    /// known.
    ports: Vec<(String, ByName, usize)>,
    /// For a log that does not say which server answered.
    fixed: Option<usize>,
    guess: Option<Gap>,
}

/// How a scope's `set`, `if`, `rewrite` and `return` have ended.
#[derive(PartialEq)]
enum Ending {
    Stays,
    Returns,
    Moves,
}

impl Router {
    pub fn new(sources: &Sources, wanted: Option<&str>) -> Result<Self> {
        let site = sources.site;
        let has_limits = |server: usize| {
            let end = site.scopes[0]
                .inner
                .iter()
                .copied()
                .find(|&next| next > server)
                .unwrap_or(site.scopes.len());
            site.scopes[server..end].iter().any(|scope| {
                scope.block.limits().len() > 0
                    && !scope.actions.iter().any(|it| matches!(it, Action::Return))
            })
        };
        let ports_of = |server: usize| {
            Some(site.scopes[server].ports.clone())
                .filter(|it| !it.is_empty())
                .unwrap_or(vec![("80".to_owned(), false)])
        };
        let mut ports = Vec::<(String, ByName, usize)>::new();
        let mut likeliest_first = site.scopes[0].inner.clone();
        likeliest_first.sort_by_key(|&server| !has_limits(server));
        let of_any_port = likeliest_first
            .iter()
            .map(|&server| (server, (String::new(), false)));
        let of_each_port = site.scopes[0]
            .inner
            .iter()
            .flat_map(|&server| ports_of(server).into_iter().map(move |port| (server, port)));
        for (server, (port, is_default)) in of_any_port.chain(of_each_port) {
            let index = ports
                .iter()
                .position(|(its, ..)| *its == port)
                .unwrap_or(ports.len());
            if index == ports.len() {
                ports.push((port, ByName::default(), server));
            } else if is_default {
                ports[index].2 = server;
            }
            site.scopes[server]
                .names
                .iter()
                .try_for_each(|name| ports[index].1.add(&site.names, name, true, server))?;
        }
        let first_port = ports_of(likeliest_first[0]).swap_remove(0).0;
        ports[0].2 = ports
            .iter()
            .find(|(port, ..)| *port == first_port)
            .map_or(likeliest_first[0], |(.., default)| *default);
        let has_host = [
            Known::Host,
            Known::HttpHost,
            Known::ServerName,
            Known::ServerPort,
        ]
        .iter()
        .any(|&it| sources.column(it).is_some());
        let is_named = |server: usize, name: &str| {
            site.scopes[server].names.iter().any(|it| it == name)
                || ports_of(server).iter().any(|(port, _)| port == name)
        };
        let named = |name| {
            likeliest_first
                .iter()
                .copied()
                .find(|&it| is_named(it, name))
                .ok_or(format!("no server has the name or port \"{name}\""))
        };
        let fixed = wanted
            .map(named)
            .transpose()?
            .or((!has_host).then_some(likeliest_first[0]));
        let guess = fixed
            .filter(|_| wanted.is_none() && likeliest_first.len() > 1)
            .map(|server| {
                sources.lacking(
                    "host",
                    &format!(
                        "each request goes to the server at {}, unless --server names another",
                        site.scopes[server].place
                    ),
                )
            });
        Ok(Self {
            site,
            ports,
            fixed,
            guess,
        })
    }

    fn server<'r>(&self, request: &'r Request<'r>) -> usize {
        if let Some(gap) = self.guess {
            self.site.gaps.touch(gap);
        }
        self.fixed.unwrap_or_else(|| {
            let (port, host) = (request.logged(Known::ServerPort), request.host());
            let (_, by_name, default) = self
                .ports
                .iter()
                .find(|(its, ..)| its.as_bytes() == port)
                .unwrap_or(&self.ports[0]);
            by_name
                .find(host, |pattern| request.matches(pattern, host))
                .unwrap_or(*default)
        })
    }

    /// Each scope whose limits the request comes to, and whether `return` answers there. The
    /// request's path and variables are those of the scope that was given last.
    pub fn follow<'r>(
        &self,
        request: &'r Request<'r>,
    ) -> impl Iterator<Item = (&'static Scope, bool)> {
        let site = self.site;
        let server = self.server(request);
        request.server.set(server);
        let mut changes = 0..=MAX_CHANGES;
        let mut latest: Option<(_, bool)> = None;
        let mut is_internal = false;
        std::iter::from_fn(move || {
            let mut named = None;
            let mut is_new = true;
            if let Some((scope, returns)) = latest {
                let target = self.redirect(request, scope).filter(|_| !returns)?;
                if target.starts_with(b"@") {
                    let is_it = |it: &usize| matches!(&site.scopes[*it].kind, Kind::Named(name) if name.as_bytes() == target);
                    named = site.scopes[server].inner.iter().copied().find(is_it);
                    is_new = false;
                } else {
                    let mut parts = target.splitn(2, |&byte| byte == b'?');
                    request.path.set(parts.next().unwrap_or_default());
                    request.query.set(parts.next().unwrap_or_default());
                }
            }
            loop {
                changes.next()?;
                let first_path = request.path();
                let mut index = server;
                if is_new && self.act(request, &mut index) == Ending::Returns {
                    return None;
                }
                is_internal |= first_path != request.path();
                index = named
                    .take()
                    .or_else(|| self.location(request, server).map(|(it, _)| it))
                    .unwrap_or(server);
                let lacks_slash = match &site.scopes[index].kind {
                    Kind::Prefix(name, _) | Kind::Exact(name) => name.len() > request.path().len(),
                    _ => false,
                };
                if lacks_slash || site.scopes[index].is_internal && !is_internal {
                    return None;
                }
                let ending = if index == server {
                    Ending::Stays
                } else {
                    self.act(request, &mut index)
                };
                let scope = &site.scopes[index];
                is_new = false;
                is_internal = true;
                scope.gaps.iter().for_each(|&gap| site.gaps.touch(gap));
                if ending != Ending::Moves {
                    latest = Some((scope, ending == Ending::Returns));
                    return latest;
                }
            }
        })
    }

    /// Where `try_files` or `index` sends it.
    fn redirect<'r>(&self, request: &'r Request<'r>, scope: &'static Scope) -> Option<&'r [u8]> {
        let (path, last) = (request.path(), request.logged(Known::Uri));
        match (&scope.fallback, &scope.index) {
            (Some((script, gap)), _) => {
                let target = request.run(script);
                let has_met_limit = || {
                    request
                        .sources
                        .verdicts
                        .iter()
                        .any(|&column| !request.column(column).is_empty())
                };
                if target.starts_with(b"@") && !scope.is_proxy {
                    if !request.logged(Known::UpstreamAddr).is_empty()
                        || scope.block.limits().len() == 0 && has_met_limit()
                    {
                        return Some(target);
                    } else if request.sources.column(Known::UpstreamAddr).is_some()
                        && request.status() < 400
                    {
                        return None;
                    }
                }
                if last.is_empty() || target.starts_with(b"@") {
                    self.site.gaps.touch(*gap);
                    return (!path.rsplit(|&byte| byte == b'/').next()?.contains(&b'.'))
                        .then_some(target);
                }
                (last != path).then_some(target)
            }
            (None, Some((name, gap)))
                if !scope.is_proxy && path.ends_with(b"/") && last != path =>
            {
                last.is_empty().then(|| self.site.gaps.touch(*gap));
                let file = if last.is_empty() {
                    [
                        if name.starts_with('/') { &[] } else { path },
                        name.as_bytes(),
                    ]
                    .concat()
                } else {
                    last.to_vec()
                };
                Some(request.keep(&[&file, request.query.get()].join(&b'?')))
            }
            _ => None,
        }
    }

    /// With whether no pattern further out may take its place.
    fn location<'r>(&self, request: &'r Request<'r>, outer: usize) -> Option<(usize, bool)> {
        let path = request.path();
        let scopes = &self.site.scopes;
        let mut longest = None;
        let mut with_slash = None;
        for &index in &scopes[outer].inner {
            match &scopes[index].kind {
                Kind::Exact(name) if name.as_bytes() == path => return Some((index, true)),
                Kind::Prefix(name, is_final) if path.starts_with(name.as_bytes()) => {
                    longest = longest.max(Some((name.len(), index, *is_final)))
                }
                Kind::Prefix(name, _) | Kind::Exact(name)
                    if scopes[index].is_proxy
                        && name.as_bytes().strip_suffix(b"/") == Some(path) =>
                {
                    with_slash = Some((index, true));
                }
                _ => {}
            }
        }
        if with_slash.is_some() && longest.is_none_or(|(length, ..)| length < path.len()) {
            return with_slash;
        }
        let found =
            longest.map(|(_, index, _)| self.location(request, index).unwrap_or((index, false)));
        if found.is_some_and(|(_, is_final)| is_final)
            || longest.is_some_and(|(.., is_final)| is_final)
        {
            return found;
        }
        let matching = scopes[outer]
            .inner
            .iter()
            .find(|&&it| matches!(&scopes[it].kind, Kind::Pattern(pattern) if request.matches(pattern, path)));
        matching
            .map(|&index| {
                (
                    self.location(request, index)
                        .map_or(index, |(inner, _)| inner),
                    true,
                )
            })
            .or(found)
    }

    /// An `if` that holds takes the scope's place.
    fn act<'r>(&self, request: &'r Request<'r>, index: &mut usize) -> Ending {
        let mut has_moved = false;
        let ending = self.run(request, *index, index, &mut has_moved);
        ending.unwrap_or(if has_moved {
            Ending::Moves
        } else {
            Ending::Stays
        })
    }

    fn run<'r>(
        &self,
        request: &'r Request<'r>,
        scope: usize,
        index: &mut usize,
        has_moved: &mut bool,
    ) -> Option<Ending> {
        self.site.scopes[scope]
            .actions
            .iter()
            .find_map(|action| match action {
                Action::Set(variable, script) => {
                    request.assign(*variable, request.run(script));
                    None
                }
                Action::If(condition, inner) if self.holds(request, condition) => {
                    *index = *inner;
                    self.run(request, *inner, index, has_moved)
                }
                Action::Return => Some(Ending::Returns),
                Action::Break => Some(Ending::Stays),
                Action::Rewrite(rewrite) if request.matches(&rewrite.pattern, request.path()) => {
                    *has_moved = true;
                    apply(request, rewrite)
                }
                _ => None,
            })
    }

    fn holds<'r>(&self, request: &'r Request<'r>, condition: &'static Condition) -> bool {
        let Some(variable) = condition.variable.filter(|it| {
            !matches!(
                request.sources.of_variables[it.0],
                VariableSource::Lacking(_)
            )
        }) else {
            self.site.gaps.touch(condition.gap);
            return false;
        };
        let value = request.variable(variable);
        condition.is_negated
            != match &condition.test {
                Test::IsSet => is_true(value),
                Test::Equals(script) => value == request.run(script),
                Test::Matches(pattern) => request.matches(pattern, value),
            }
    }
}

fn apply<'r>(request: &'r Request<'r>, rewrite: &'static Rewrite) -> Option<Ending> {
    let path = request.run(&rewrite.path);
    let query = rewrite.query.as_ref().map(|it| request.run(it));
    let kept = Some(request.query.get()).filter(|it| rewrite.keeps_query && !it.is_empty());
    request.path.set(path);
    request.query.set(
        request.keep(
            &query
                .into_iter()
                .chain(kept)
                .collect::<Vec<_>>()
                .join(&b'&'),
        ),
    );
    match rewrite.flag.as_str() {
        "last" => Some(Ending::Moves),
        "break" => Some(Ending::Stays),
        "redirect" | "permanent" => Some(Ending::Returns),
        _ => None,
    }
}
