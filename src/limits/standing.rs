//! `limit_id_usage`: sends the standing that the admission has read, and counts that.

use super::{Zone, problem};
use crate::confirm::Confirm;
use crate::nginx::{self, Conf, Cycle, OutOfMemory, Request, Responder, Shared, Stop};
use limit_id_limiter::{lock::Word, stats::Counters};
use limit_id_policy::config::{self, Error, Host, Usage};

/// How often callers have read their standing in a zone.
pub struct Reads(Shared<[Word]>);

impl Reads {
    pub fn share(conf: &Conf<'_>, zone: &config::Zone) -> Result<Self, Error> {
        let name = format!("limit_id:{}:reads:v1", zone.name);
        conf.share_words(&name, conf.min_zone_size()).map(Self)
    }

    fn counters<'c>(&'c self, cycle: Cycle<'c>) -> Option<Counters<'c>> {
        Some(Counters::split_from(self.0.get(cycle)?)?.0)
    }

    pub fn total(&self, cycle: Cycle<'_>) -> u64 {
        self.counters(cycle).map_or(0, |it| it.total(0))
    }
}

pub fn count(request: Request<'_>, zone: &config::Zone) {
    let reads = Zone::of(request, zone).reads.as_ref();
    if let Some(counters) = reads.and_then(|it| it.counters(request.cycle())) {
        counters.add(0, 1, nginx::process().id);
    }
}

pub fn serve_location(conf: &mut Conf<'_>, usage: &Usage) -> Result<(), Error> {
    if conf.has_content_handler() {
        let message = "\"limit_id_usage\" needs a location of its own: \
                       another directive already answers there";
        return Err(Error::from(message).at(&usage.place));
    }
    if conf.loc_conf::<Confirm>().confirms() {
        let message = "\"limit_id_usage\" answers any credential, so its location can confirm none";
        return Err(Error::from(message).at(&usage.place));
    }
    conf.serve_location(|request| send(request).unwrap_or_else(Stop::from));
    Ok(())
}

fn send(request: Request<'_>) -> Result<Stop, OutOfMemory> {
    let Some(standing) = request.admission().and_then(|it| it.standing()) else {
        request.add_header(b"Allow", b"GET, HEAD")?;
        return Ok(problem(
            request,
            405,
            "Usage can only be read, with GET.",
            None,
        ));
    };
    request.set_source(Responder::Usage)?;
    request.add_header(b"Cache-Control", b"no-store")?;
    // An inherited `expires` replaces the header above. No cache may reuse an answer with this one.
    request.add_header(b"Vary", b"*")?;
    request.add_header(b"X-Content-Type-Options", b"nosniff")?;
    request.send_content(200, "application/json", standing)
}
