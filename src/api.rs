//! `limit_id_api`: the status page, metrics, and looking up or forgiving a key.

mod admission;
mod keys;
mod naming;
mod upkeep;

use crate::limits::{Limits, Zone};
use crate::nginx::{Conf, Context, Cycle, Directive, Feature, OutOfMemory, ProcessEvent, Request, Step};
use limit_id_engine::answer::{Text, problem};
use limit_id_policy::config::params::{Params, duplicate};
use limit_id_policy::config::{Error, Host, Place};
use serde_json::Value;

const PAGE: &str = include_str!("api/page.html");
/// The page loads nothing, talks only to its own origin, and cannot turn a string into markup.
const POLICY: &str = "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; img-src data:; \
    connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; \
    require-trusted-types-for 'script'; trusted-types 'none'";
const ROUTES: &str = "/, /metrics, /zones, /zones/NAME, /zones/NAME/keys/LABEL and /zones/NAME/lookup";

pub struct Api;

#[derive(Clone)]
pub struct Access {
    prefix: Vec<u8>,
    may_write: bool,
    is_remote: bool,
    place: Place,
}

impl Feature for Api {
    /// `None` unless some location has the API.
    type Main = Option<upkeep::Schedule>;
    type Location = Option<Access>;
    type Ctx<'r> = keys::Awaited<'r>;

    const DIRECTIVES: &'static [Directive<Self>] = &[Directive(c"limit_id_api", Context::Location, read)];

    fn merge(
        conf: &mut Conf<'_>,
        _: &mut Self::Main,
        outer: &Option<Access>,
        inner: &mut Option<Access>,
    ) -> Result<(), Error> {
        if conf.is_part_of_location() {
            inner.clone_from(outer);
        }
        let Some(access) = inner else { return Ok(()) };
        if conf.has_content_handler() {
            let message = "\"limit_id_api\" needs a location of its own: another directive already answers there";
            return Err(Error::from(message).at(&access.place));
        }
        conf.serve_location(serve);
        Ok(())
    }

    fn on_process(cycle: Cycle<'_>, event: ProcessEvent) {
        if let (ProcessEvent::Upkeep, Some(schedule)) = (event, cycle.main_conf::<Self>()) {
            schedule.run(cycle);
        }
    }
}

fn read(
    conf: &mut Conf<'_>,
    main: &mut Option<upkeep::Schedule>,
    location: &mut Option<Access>,
    words: &[&str],
) -> Result<(), Error> {
    let mut params = Params::new(words);
    let mut is_on = |name| params.read(name, "on or off", |word| ["off", "on"].iter().position(|&known| known == word));
    let (may_write, is_remote) = (is_on("write")? == Some(1), is_on("remote")? == Some(1));
    params.finish("write= or remote=")?;
    let needs_prefix = "\"limit_id_api\" serves the paths below its location, so it needs a prefix such as /limits/";
    let access = Access {
        prefix: conf.location_prefix().ok_or(needs_prefix)?.to_vec(),
        may_write,
        is_remote,
        place: conf.place(),
    };
    main.get_or_insert_default();
    conf.need_upkeep();
    location.replace(access).map_or(Ok(()), |_| Err(duplicate("limit_id_api")))
}

struct Reply {
    content_type: &'static str,
    body: String,
}

impl From<Value> for Reply {
    fn from(json: Value) -> Self {
        Self { content_type: "application/json", body: format!("{json}\n") }
    }
}

/// Why there is no reply, or none yet.
enum Stop {
    Problem(u16, String),
    Step(Step),
}

impl Stop {
    fn problem(status: u16, detail: impl Into<String>) -> Self {
        Self::Problem(status, detail.into())
    }
}

impl From<OutOfMemory> for Stop {
    fn from(error: OutOfMemory) -> Self {
        Self::Step(error.into())
    }
}

fn serve(request: Request<'_>) -> Step {
    let sent = match route(request) {
        Ok(Reply { content_type, body }) => send(request, 200, content_type, body.as_bytes()),
        Err(Stop::Problem(status, detail)) => {
            let mut space = vec![0; problem::SPACE + problem::DETAIL_SPACE * detail.len()];
            let mut text = Text::new(&mut space);
            problem::put_error(&mut text, status, &detail);
            send(request, status, "application/problem+json", text.take())
        }
        Err(Stop::Step(step)) => Ok(step),
    };
    sent.unwrap_or_else(Step::from)
}

fn send(request: Request<'_>, status: u16, content_type: &'static str, body: &[u8]) -> Result<Step, OutOfMemory> {
    request.add_header(b"Cache-Control", b"no-store")?;
    request.add_header(b"X-Content-Type-Options", b"nosniff")?;
    request.add_header(b"Content-Security-Policy", POLICY.as_bytes())?;
    request.send_content(status, content_type, body)
}

fn route(request: Request<'_>) -> Result<Reply, Stop> {
    let not_found = || Stop::problem(404, format!("The routes below this location are {ROUTES}."));
    let access = request.loc_conf::<Api>().as_ref().ok_or_else(not_found)?;
    admission::check(request, access.is_remote).map_err(|why| Stop::problem(403, why))?;
    let below = request.current_path().strip_prefix(access.prefix.strip_suffix(b"/").unwrap_or(&access.prefix));
    let parts: Vec<_> = below.ok_or_else(not_found)?.splitn(5, |&byte| byte == b'/').collect();
    let (cycle, reading) = (request.cycle(), || allow(request, "GET, HEAD"));
    match parts[..] {
        [b""] | [b"", b""] => reading().map(|()| Reply { content_type: "text/html; charset=utf-8", body: PAGE.into() }),
        [b"", b"metrics"] => reading().map(|()| Reply {
            content_type: "text/plain; version=0.0.4; charset=utf-8",
            body: cycle.report().to_prometheus(),
        }),
        [b"", b"zones"] | [b"", b"zones", b""] => {
            reading()?;
            let mut json = cycle.report().to_json();
            json["write"] = access.may_write.into();
            Ok(json.into())
        }
        [b"", b"zones", name] => reading().and_then(|()| Ok(zone(request, name)?.report(cycle).to_json().into())),
        [b"", b"zones", name, b"lookup"] => {
            allow(request, "POST")?;
            keys::look_up_body(request, zone(request, name)?)
        }
        [b"", b"zones", name, b"keys", label] => {
            allow(request, "GET, HEAD, DELETE")?;
            let (zone, label) = (zone(request, name)?, exact_label(request, name)?.unwrap_or(label));
            match request.method_name() {
                b"DELETE" if access.may_write => keys::forgive(request, zone, label),
                b"DELETE" => Err(Stop::problem(403, "Forgiving a key needs write=on in \"limit_id_api\".")),
                _ => keys::look_up_label(request, zone, label),
            }
        }
        _ => Err(not_found()),
    }
}

fn allow(request: Request<'_>, methods: &'static str) -> Result<(), Stop> {
    if methods.split(", ").any(|method| method.as_bytes() == request.method_name()) {
        return Ok(());
    }
    request.add_header(b"Allow", methods.as_bytes())?;
    Err(Stop::problem(405, format!("This route takes {methods}.")))
}

fn zone<'r>(request: Request<'r>, name: &[u8]) -> Result<&'r Zone, Stop> {
    let zone = str::from_utf8(name).ok().and_then(|name| request.main_conf::<Limits>().zone(name));
    zone.ok_or_else(|| Stop::problem(404, "There is no zone of that name. /zones lists them."))
}

/// nginx merges slashes even if they were escaped, and a user's name may be a URL.
fn exact_label<'r>(request: Request<'r>, zone: &[u8]) -> Result<Option<&'r [u8]>, OutOfMemory> {
    let (path, before) = (request.decoded_original_path()?, [b"/zones/", zone, b"/keys/"].concat());
    Ok(memchr::memmem::find(path, &before).map(|start| &path[start + before.len()..]))
}
