//! Which limits apply where, and the line that each comes from.

use crate::Result;
use crate::log::format::{Format, LatestTime, Record};
use crate::report::notes_text;
use crate::request::Request;
use crate::route::Router;
use crate::site::Site;
use crate::site::scopes::{Action, Kind, Scope};
use crate::sources::Sources;
use crate::words::harmless;

fn heading(scope: &Scope) -> String {
    let names = scope.names.iter().map(|name| format!(" {name}"));
    let ports: std::collections::BTreeSet<_> = scope
        .ports
        .iter()
        .map(|(port, _)| format!(" :{port}"))
        .collect();
    format!(
        "{}{}  # {}",
        scope.title,
        names.chain(ports).collect::<String>(),
        scope.place
    )
}

fn describe(site: &Site, scope: &Scope, returns: bool, indent: &str) -> String {
    let block = &scope.block;
    let mut limits: Vec<_> = block
        .limits()
        .filter(|limit| !returns || block.applies_to_return(limit))
        .collect();
    limits.sort_by_key(|limit| limit.position);
    let mut lines = vec![heading(scope)];
    if limits.is_empty() {
        let why = if returns {
            ", since return answers here"
        } else {
            ""
        };
        lines.push(format!("  no limits{why}"));
    }
    for limit in limits {
        let line = &site.limit_lines[limit.position];
        let zone = &site.zone_lines[limit.zone.index];
        let own: String = line.words[1..]
            .iter()
            .filter(|it| !it.starts_with("zone=") && *it != "dry_run")
            .map(|it| format!(" {it}"))
            .collect();
        let written = if own.contains("concurrent=") {
            String::new()
        } else {
            format!(" {}", limit.zone.written_limit)
        };
        let kind = limit.zone.allowance.kind().name();
        let trial = if block.is_dry_run(limit) {
            ", as a dry run"
        } else {
            ""
        };
        let shown = zone
            .words
            .iter()
            .filter(|it| it.starts_with("warn=") || it.starts_with("anchor="));
        let written = shown.fold(written, |text, word| text + " " + word);
        lines.push(format!(
            "  {}: {kind}{written}{own}, by {}{trial}  # {}, zone at {}",
            limit.zone.name, zone.words[1], line.place, zone.place
        ));
    }
    for usage in block.usage.iter().filter(|_| !returns) {
        let names = Vec::from_iter(usage.limits.iter().map(|it| &*it.zone.name)).join(", ");
        lines.push(format!(
            "  shows the caller's standing in {names}, free of charge  # {}",
            usage.place
        ));
    }
    lines
        .iter()
        .map(|line| format!("{indent}{}\n", harmless(line.as_bytes())))
        .collect()
}

pub fn all(site: &Site) -> String {
    let depth = |scope: &Scope| {
        std::iter::successors(Some(scope.outer), |&it| Some(site.scopes[it].outer))
            .take_while(|&it| it > 0)
            .count()
    };
    let scopes = site
        .scopes
        .iter()
        .skip(1)
        .filter(|scope| !matches!(scope.kind, Kind::If));
    let returns = |scope: &Scope| {
        scope
            .actions
            .iter()
            .any(|action| matches!(action, Action::Return))
    };
    site.scopes
        .iter()
        .flat_map(|scope| &scope.gaps)
        .for_each(|&gap| site.gaps.touch(gap));
    scopes
        .map(|scope| describe(site, scope, returns(scope), &"  ".repeat(depth(scope))))
        .collect::<String>()
        + &notes(site)
}

fn notes(site: &Site) -> String {
    notes_text(
        &site
            .gaps
            .touched()
            .into_iter()
            .map(|(text, _)| (text, None))
            .collect::<Vec<_>>(),
    )
}

/// For a GET of a whole URL, or of a path.
pub fn of_url(site: &'static Site, url: &str) -> Result<String> {
    let (scheme, rest) = url.split_once("://").unwrap_or(("", url));
    let (host, path) = rest.split_at(rest.find('/').unwrap_or(rest.len()));
    let port = host.rsplit_once(':').map_or(
        if scheme == "https" {
            "443"
        } else {
            &"80"[..scheme.len().min(2)]
        },
        |(_, port)| port,
    );
    let listens = |it: &Scope| {
        it.ports.iter().any(|(its, _)| its == port)
            || matches!(it.kind, Kind::Server) && it.ports.is_empty() && port == "80"
    };
    if !port.is_empty() && !site.scopes.iter().any(listens) {
        return Err(format!("no server listens on port {port}").into());
    }
    let values = [
        ("scheme", scheme),
        ("http_host", host),
        ("server_port", port),
        (
            "request",
            &format!("GET /{} HTTP/1.1", path.get(1..).unwrap_or_default()),
        ),
    ];
    let given = || values.iter().filter(|(_, value)| !value.is_empty());
    let text: String = given().map(|(name, _)| format!("\n${name}")).collect();
    let format = Box::leak(Box::new(Format::new("", &["escape=none", "$msec", &text])));
    let mut record = Record::default();
    record.line = given()
        .fold("1800000000".to_owned(), |line, (_, value)| {
            line + "\n" + value
        })
        .into_bytes();
    let arena = bumpalo::Bump::new();
    let worker = Box::leak(Box::default());
    let sources = Sources::new(site, format);
    let request = format
        .read(&mut record, &mut LatestTime::default())
        .and_then(|()| Request::new(sources, &record, &arena, worker));
    let request = request.ok_or("nginx would answer 400 to that path")?;
    let mut text = String::new();
    for (scope, returns) in Router::new(sources, None)?.follow(request) {
        if !url.contains(&*String::from_utf8_lossy(request.path.get())) {
            text += &format!("  as {}\n", harmless(request.path.get()));
        }
        text += &describe(site, scope, returns, "  ");
    }
    let server = &site.scopes[request.server.get()];
    if text.is_empty() {
        text += "  no limits, since nginx answers before any location\n";
    }
    Ok(format!(
        "{}\n{text}{}",
        harmless(heading(server).as_bytes()),
        notes(site)
    ))
}
