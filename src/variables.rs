//! The variables that the module defines.

use crate::config::Zone;
use crate::identify::{jwt_claim, key_variable};
use crate::nginx::{Conf, ConfError, Request, Trace};
use limit_id_engine::stats::Status;

const JWT_PREFIX: &str = "limit_id_jwt_";

pub fn define(conf: &Conf<'_>) -> Result<(), ConfError> {
    conf.define_variable("limit_id_status", |request| {
        let status = match request.trace() {
            Trace::Nothing => None,
            Trace::Tickets(_) => Some(Status::Passed),
            Trace::Context(context) => context.status.get(),
        };
        Ok(status.map(|status| status.name().as_bytes()))
    })?;
    define_about_zone(conf, "limit_id_name", |zone| zone.name)?;
    define_about_zone(conf, "limit_id_type", |zone| zone.allowance.kind().name())?;
    define_about_zone(conf, "limit_id_scope", |zone| zone.scope.name())?;
    conf.define_variable("limit_id_retry_after", |request| {
        named(request).and_then(|(_, seconds)| seconds).map(|seconds| request.pool().number(seconds)).transpose()
    })
}

fn named(request: Request<'_>) -> Option<(&'static Zone, Option<u64>)> {
    request.context()?.named.get()
}

fn define_about_zone(conf: &Conf<'_>, name: &str, describe: fn(&Zone) -> &'static str) -> Result<(), ConfError> {
    conf.define_variable(name, move |request| Ok(named(request).map(|(zone, _)| describe(zone).as_bytes())))
}

/// Defines each key's `$name` and the JWT claims. Some modules name their variables only while
/// they merge, so this must come last.
pub fn define_for_keys(conf: &Conf<'_>) -> Result<(), ConfError> {
    let main = conf.main();
    for &key in main.keys.borrow().iter() {
        let hasher = &main.keying(conf)?.hasher;
        conf.define_variable(&key.name, move |request| key_variable(request, key, hasher))
            .map_err(|error| error.at(&key.place))?;
    }
    let names: Vec<String> = conf.used_variables().into_iter().filter(|name| name.starts_with(JWT_PREFIX)).collect();
    let Some(first) = names.first() else { return Ok(()) };
    let mut verifier = main.jwt.take().ok_or_else(|| format!("\"${first}\" needs a \"limit_id_jwt\" directive"))?;
    let claims: Vec<usize> = names.iter().map(|name| verifier.want(&name[JWT_PREFIX.len()..])).collect();
    let (verifier, hasher) = (conf.keep(verifier)?, &main.keying(conf)?.hasher);
    names.iter().zip(claims).try_for_each(|(name, claim)| {
        conf.define_variable(name, move |request| jwt_claim(request, verifier, hasher, claim))
    })
}
