//! `limit_id_api`: the status page, metrics, and looking up, listing and steering keys.

mod admission;
mod blocks;
mod given;
mod job;
mod keys;
mod lists;
mod lookup;
mod naming;
mod paging;
mod preconditions;
mod routes;
mod unwrap;
mod upkeep;
mod writes;

use crate::health::Health;
use crate::keyval::Keyvals;
use crate::nginx::{
    Conf, Context, Cycle, Directive, Feature, OutOfMemory, ProcessEvent, Request, Stop,
};
use limit_id_policy::{
    answer::{Text, problem},
    config::params::{Params, duplicate},
    config::{Error, Host, Place, Result},
};
use serde_json::Value;

/// The page loads nothing, talks only to its own origin, and cannot turn a string into markup.
const POLICY: &str = "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; img-src data:; \
    connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; \
    require-trusted-types-for 'script'; trusted-types 'none'";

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
    type Ctx<'r> = job::Awaited<'r>;

    const DIRECTIVES: &'static [Directive<Self>] =
        &[Directive(c"limit_id_api", Context::Location, read)];

    fn merge(
        conf: &mut Conf<'_>,
        _: &mut Self::Main,
        outer: &Option<Access>,
        inner: &mut Option<Access>,
    ) -> Result<()> {
        if conf.is_part_of_location() {
            inner.clone_from(outer);
        }
        let Some(access) = inner else { return Ok(()) };
        if conf.has_content_handler() {
            let message = "\"limit_id_api\" needs a location of its own: \
                           another directive already answers there";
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
) -> Result<()> {
    let mut params = Params::new(words);
    let mut is_on = |name| {
        params.read(name, "on or off", |word| {
            matches!(word, "on" | "off").then_some(word == "on")
        })
    };
    let may_write = is_on("write")?.unwrap_or(false);
    let is_remote = is_on("remote")?.unwrap_or(false);
    params.finish("write= or remote=")?;
    let needs_prefix = "\"limit_id_api\" serves the paths below its location, \
                        so it needs a prefix such as /limits/";
    let access = Access {
        prefix: conf.location_prefix().ok_or(needs_prefix)?.to_vec(),
        may_write,
        is_remote,
        place: conf.place(),
    };
    main.get_or_insert_default();
    conf.main_conf_mut::<Keyvals>().is_written |= may_write;
    conf.main_conf_mut::<Health>().is_served = true;
    conf.need_upkeep();
    if location.replace(access).is_some() {
        return Err(duplicate("limit_id_api"));
    }
    Ok(())
}

struct Reply {
    content_type: &'static str,
    body: String,
    headers: Vec<(&'static str, String)>,
    /// What a write has done, and the key's label.
    log: Option<(String, String)>,
}

impl Reply {
    fn new(content_type: &'static str, body: String) -> Self {
        Self {
            content_type,
            body,
            headers: Vec::new(),
            log: None,
        }
    }
}

impl From<Value> for Reply {
    fn from(json: Value) -> Self {
        Self::new("application/json", format!("{json}\n"))
    }
}

/// Why there is no reply, or none yet.
enum Unanswered {
    Problem(u16, String),
    Stop(Stop),
}

type Answer<T = Reply> = Result<T, Unanswered>;

fn problem(status: u16, detail: impl Into<String>) -> Unanswered {
    Unanswered::Problem(status, detail.into())
}

impl From<OutOfMemory> for Unanswered {
    fn from(error: OutOfMemory) -> Self {
        Self::Stop(error.into())
    }
}

fn serve(request: Request<'_>) -> Stop {
    let sent = match job::go_on(request).unwrap_or_else(|| routes::route(request)) {
        Ok(reply) => reply
            .headers
            .iter()
            .try_for_each(|(name, value)| {
                request.add_header(name.as_bytes(), request.pool().copy(value.as_bytes())?)
            })
            .and_then(|()| send(request, 200, reply.content_type, reply.body.as_bytes())),
        Err(Unanswered::Problem(status, detail)) => {
            let mut space = vec![0; problem::SPACE + problem::DETAIL_SPACE * detail.len()];
            let mut text = Text::new(&mut space);
            problem::put_error(&mut text, status, &detail);
            send(request, status, "application/problem+json", text.take())
        }
        Err(Unanswered::Stop(step)) => Ok(step),
    };
    sent.unwrap_or_else(Stop::from)
}

fn send(
    request: Request<'_>,
    status: u16,
    content_type: &'static str,
    body: &[u8],
) -> Result<Stop, OutOfMemory> {
    request.add_header(b"Cache-Control", b"no-store")?;
    request.add_header(b"X-Content-Type-Options", b"nosniff")?;
    request.add_header(b"Content-Security-Policy", POLICY.as_bytes())?;
    request.send_content(status, content_type, body)
}
