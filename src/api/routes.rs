//! From a request to what answers it. `docs/openapi.yaml` describes each route.

use super::blocks::{self, Blocks, Caller, Change};
use super::given::{Given, Pasted};
use super::lookup::{self, Search};
use super::naming::{self, Fit};
use super::paging::{Query, page};
use super::preconditions::Preconditions;
use super::writes::{self, Write};
use super::{Access, Answer, Api, Reply, Unanswered, admission, job, lists, problem};
use crate::identity::Identity;
use crate::limits::{Limits, Zone};
use crate::nginx::{OutOfMemory, Request, Stop, Until};
use limit_id_identity::{Network, id_of_label};
use limit_id_limiter::keyval::MAX_LABEL;
use limit_id_policy::{
    config::ZoneKey,
    report::id_text,
    steer::{NewBlock, NewCredit, NewOverride, note_in},
};
use std::rc::Rc;

/// One response, so that it needs no other route.
const PAGE: &str = concat!(
    include_str!("page/index.html"),
    "<style>\n",
    include_str!("page/style.css"),
    "</style>\n<script>\n\"use strict\";\n",
    include_str!("page/words.js"),
    include_str!("page/elements.js"),
    include_str!("page/api.js"),
    include_str!("page/traffic.js"),
    include_str!("page/zones.js"),
    include_str!("page/health.js"),
    include_str!("page/lists.js"),
    include_str!("page/actions.js"),
    include_str!("page/lookup.js"),
    include_str!("page/main.js"),
    "</script>\n",
);
const ROUTES: &str = "/, /metrics, /health, /lookup, /blocks, /blocks/LABEL, /overrides, /bans, \
                      /zones, /zones/NAME, /zones/NAME/lookup, /zones/NAME/keys, \
                      and /zones/NAME/keys/LABEL, alone or with /override or /credit";
const MAX_BODY: usize = 64 << 10;

pub(super) fn route(request: Request<'_>) -> Answer {
    let not_found = || problem(404, format!("The routes below this location are {ROUTES}."));
    let access = request.loc_conf::<Api>().as_ref().ok_or_else(not_found)?;
    admission::check(request, access.is_remote).map_err(|why| problem(403, why))?;
    let below = request
        .current_path()
        .strip_prefix(access.prefix.strip_suffix(b"/").unwrap_or(&access.prefix));
    let parts: Vec<_> = below
        .ok_or_else(not_found)?
        .splitn(5, |&byte| byte == b'/')
        .collect();
    let cycle = request.cycle();
    let reading = || allow(request, "GET, HEAD");
    let zones = || request.main_conf::<Limits>().zones.clone();
    let query = |own: &[&str]| reading().and_then(|()| Query::read(request.query(), own));
    let pasted = || {
        allow(request, "POST")?;
        Pasted::read(request, &read_text(request)?).map_err(invalid)
    };
    match parts[..] {
        [b""] | [b"", b""] => {
            reading().map(|()| Reply::new("text/html; charset=utf-8", PAGE.into()))
        }
        [b"", b"metrics"] => reading().map(|()| {
            Reply::new(
                "text/plain; version=0.0.4; charset=utf-8",
                cycle.report().to_prometheus(),
            )
        }),
        [b"", b"health"] => reading().map(|()| cycle.report().health_json().into()),
        [b"", b"lookup"] => {
            let Pasted {
                values,
                token_error,
            } = pasted()?;
            job::start(
                request,
                lookup::everywhere(searches(request, &values), token_error),
            )
        }
        [b"", b"blocks"] | [b"", b"blocks", b""] => {
            job::start(request, page(Blocks::default(), zones(), query(&[])?))
        }
        [b"", b"blocks", ..] => route_block(request, access, &parts[2..].join(&b'/')),
        [b"", b"overrides"] => job::start(request, page(lists::Overrides, zones(), query(&[])?)),
        [b"", b"bans"] => job::start(request, page(lists::Bans, zones(), query(&[])?)),
        [b"", b"zones"] | [b"", b"zones", b""] => {
            reading()?;
            let mut json = cycle.report().to_json();
            json["write"] = access.may_write.into();
            Ok(json.into())
        }
        [b"", b"zones", name] => {
            reading().and_then(|()| Ok(zone(request, name)?.report(cycle).to_json().into()))
        }
        [b"", b"zones", name, b"lookup"] => {
            allow(request, "POST")?;
            let zone = zone(request, name)?;
            let search = search(request, zone, &pasted()?.values);
            job::start(request, lookup::in_zone(search, Fit::Sure))
        }
        [b"", b"zones", name, b"keys"] | [b"", b"zones", name, b"keys", b""] => job::start(
            request,
            lists::keys(query(&["min", "window", "sort"])?, zone(request, name)?),
        ),
        [b"", b"zones", name, b"keys", rest] => route_key(request, access, name, rest),
        _ => Err(not_found()),
    }
}

fn route_key(request: Request<'_>, access: &Access, name: &[u8], rest: &[u8]) -> Answer {
    // An escaped slash belongs to the label.
    let (rest, path) = exact_rest(request, &[b"/zones/", name, b"/keys/"].concat())?
        .map_or((rest, rest), |rest| (rest, request.original_path()));
    let action = [&b"/override"[..], b"/credit"]
        .into_iter()
        .find(|it| path.ends_with(it) && rest.ends_with(it))
        .unwrap_or_default();
    allow(
        request,
        match action {
            b"/override" => "PUT, DELETE",
            b"/credit" => "POST",
            _ => "GET, HEAD, DELETE",
        },
    )?;
    let zone = zone(request, name)?;
    let label = &rest[..rest.len() - action.len()];
    let method = request.method_name();
    if matches!(method, b"GET" | b"HEAD") {
        let search = search(request, zone, &[read_label(label)?]);
        return job::start(request, lookup::in_zone(search, Fit::Possible));
    }
    allow_write(access)?;
    let (given, body, config) = (read_label(label)?, read_text(request)?, &zone.config);
    let write = match (method, action) {
        (b"PUT", _) => Write::Override(NewOverride::read(&body, config).map_err(invalid)?),
        (b"POST", _) => Write::Credit(NewCredit::read(&body, config).map_err(invalid)?),
        // This route has always passed over a body.
        (_, b"") => Write::Forgive(note_in(&body).unwrap_or_default()),
        _ => Write::EndOverride(note_in(&body).map_err(invalid)?),
    };
    let preconditions = Preconditions::read(request, &config.hasher, &[method, rest, &body])?;
    job::start(
        request,
        writes::apply(search(request, zone, &[given]), write, preconditions),
    )
}

fn route_block(request: Request<'_>, access: &Access, rest: &[u8]) -> Answer {
    allow(request, "PUT, DELETE")?;
    allow_write(access)?;
    let label = exact_rest(request, b"/blocks/")?.unwrap_or(rest);
    let (given, body, method) = (
        read_label(label)?,
        read_text(request)?,
        request.method_name(),
    );
    let change = match method {
        b"PUT" => NewBlock::read(&body).map(Change::Block),
        _ => note_in(&body).map(Change::Unblock),
    };
    let hasher = request
        .main_conf::<Identity>()
        .keying()
        .map_err(|_| OutOfMemory)?
        .hasher;
    let id = id_of_label(label, &hasher).unwrap_or_default();
    let text = str::from_utf8(label)
        .ok()
        .filter(|it| it.len() <= MAX_LABEL);
    let network = text.and_then(|it| Network::parse(it.strip_prefix("ip:")?));
    let caller = Caller {
        label: network
            .map(|it| format!("ip:{it}"))
            .or(text.map(str::to_owned))
            .unwrap_or_else(|| id_text(id)),
        id,
    };
    let preconditions = Preconditions::read(request, &hasher, &[method, b"/blocks", label, &body])?;
    let searches = searches(request, &[given]);
    job::start(
        request,
        blocks::apply(searches, caller, change.map_err(invalid)?, preconditions),
    )
}

fn invalid(why: String) -> Unanswered {
    problem(400, why)
}

fn allow_write(access: &Access) -> Answer<()> {
    let why = "Forgiving or changing a key needs write=on in \"limit_id_api\".";
    if access.may_write {
        Ok(())
    } else {
        Err(problem(403, why))
    }
}

fn read_label(label: &[u8]) -> Answer<Given> {
    Given::of_label(label).ok_or_else(|| {
        problem(
            400,
            "That is no user:, ip: or hash: label. POST a raw value to /lookup.",
        )
    })
}

fn search(request: Request<'_>, zone: Rc<Zone>, values: &[Given]) -> Search {
    let naming = naming::in_zone(request, &zone.config, values);
    (zone, naming)
}

/// Leaves out a zone with a constant KEY, which counts no caller.
fn searches(request: Request<'_>, values: &[Given]) -> Vec<Search> {
    let zones = request.main_conf::<Limits>().zones.iter();
    let counting = zones.filter(|zone| !matches!(zone.config.counted, ZoneKey::Constant(_)));
    counting
        .map(|zone| search(request, Rc::clone(zone), values))
        .collect()
}

fn allow(request: Request<'_>, methods: &'static str) -> Answer<()> {
    if methods
        .split(", ")
        .any(|method| method.as_bytes() == request.method_name())
    {
        return Ok(());
    }
    request.add_header(b"Allow", methods.as_bytes())?;
    Err(problem(405, format!("This route takes {methods}.")))
}

fn zone(request: Request<'_>, name: &[u8]) -> Answer<Rc<Zone>> {
    let zone = str::from_utf8(name)
        .ok()
        .and_then(|name| request.main_conf::<Limits>().zone(name));
    zone.cloned()
        .ok_or_else(|| problem(404, "There is no zone of that name. /zones lists them."))
}

/// nginx merges slashes even if they were escaped, and a user's name may be a URL.
fn exact_rest<'r>(request: Request<'r>, before: &[u8]) -> Result<Option<&'r [u8]>, OutOfMemory> {
    let path = request.decoded_original_path()?;
    Ok(memchr::memmem::find(path, before).map(|start| &path[start + before.len()..]))
}

/// Without a byte-order mark, or white space around it.
fn read_text(request: Request<'_>) -> Answer<Vec<u8>> {
    if request.announced_length().max(request.body_length()) > MAX_BODY as u64 {
        return Err(problem(413, format!("The body is over {MAX_BODY} bytes.")));
    }
    if request.has_body() && request.is_body_untouched() {
        return Err(Unanswered::Stop(Stop::Park(Until::BodyIsRead)));
    }
    let body = request
        .body_part(0, MAX_BODY)
        .map_err(|error| problem(500, format!("The body cannot be read: {error}.")))?;
    if body.starts_with(b"\xff\xfe") || body.starts_with(b"\xfe\xff") {
        return Err(problem(400, "The body is UTF-16. Send it as UTF-8."));
    }
    Ok(body
        .strip_prefix(b"\xef\xbb\xbf")
        .unwrap_or(&body)
        .trim_ascii()
        .to_vec())
}
