//! From a request to what answers it. `docs/openapi.yaml` describes each route.

use super::paging::{Query, page};
use super::writes::{self, Write};
use super::{Access, Answer, Api, Reply, Unanswered, admission, job, keys, lists, naming, problem};
use crate::limits::{Limits, Zone};
use crate::nginx::{OutOfMemory, Request, Stop, Until};
use limit_id_policy::steer::{NewCredit, NewOverride, note_in};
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
const ROUTES: &str = "/, /metrics, /health, /lookup, /overrides, /bans, /zones, /zones/NAME, \
                      /zones/NAME/lookup, /zones/NAME/keys, \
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
    let value = || allow(request, "POST").and_then(|()| read_value(request));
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
        [b"", b"lookup"] => job::start(request, keys::look_up_everywhere(zones(), value()?)),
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
            let text = value()?;
            let candidates = naming::of_text(&zone.config, &text);
            if candidates.is_empty() {
                return Err(problem(
                    400,
                    "The body is not an address or other value that this zone's key counts.",
                ));
            }
            job::start(request, keys::look_up(zone, candidates))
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
    let (rest, path) =
        exact_rest(request, name)?.map_or((rest, rest), |rest| (rest, request.original_path()));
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
    let candidates = naming::of_label(&zone.config, &rest[..rest.len() - action.len()]);
    let method = request.method_name();
    let invalid = |why| problem(400, why);
    if !access.may_write && !matches!(method, b"GET" | b"HEAD") {
        return Err(problem(
            403,
            "Forgiving or changing a key needs write=on in \"limit_id_api\".",
        ));
    }
    if candidates.is_empty() {
        return Err(invalid(
            "That is no user:, ip: or hash: label of this zone. \
             POST a raw value to /zones/NAME/lookup."
                .into(),
        ));
    }
    let write = match (method, action) {
        (b"PUT", _) => {
            Write::Override(NewOverride::read(&read_text(request)?, &zone.config).map_err(invalid)?)
        }
        (b"POST", _) => {
            Write::Credit(NewCredit::read(&read_text(request)?, &zone.config).map_err(invalid)?)
        }
        // This route has always passed over a body.
        (b"DELETE", b"") => Write::Forgive(note_in(&read_text(request)?).unwrap_or_default()),
        (b"DELETE", _) => Write::EndOverride(note_in(&read_text(request)?).map_err(invalid)?),
        _ => return job::start(request, keys::look_up(zone, candidates)),
    };
    job::start(request, writes::apply(zone, candidates, write))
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
fn exact_rest<'r>(request: Request<'r>, zone: &[u8]) -> Result<Option<&'r [u8]>, OutOfMemory> {
    let path = request.decoded_original_path()?;
    let before = [b"/zones/", zone, b"/keys/"].concat();
    Ok(memchr::memmem::find(path, &before).map(|start| &path[start + before.len()..]))
}

fn read_value(request: Request<'_>) -> Answer<Vec<u8>> {
    let text = read_text(request)?;
    if text.is_empty() {
        return Err(problem(
            400,
            "The body is empty. Send a credential, an address or a label in it.",
        ));
    }
    Ok(text)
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
