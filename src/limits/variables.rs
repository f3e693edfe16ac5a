//! The variables that tell what the limits did.

use super::Limits;
use crate::nginx::Conf;
use limit_id_engine::stats::Status;
use limit_id_policy::config::{Error, Zone};

pub fn define(conf: &Conf<'_>) -> Result<(), Error> {
    conf.define_variable("limit_id_status", |request| {
        let passed_fast = (!request.brief::<Limits>().is_empty()).then_some(Status::Passed);
        let status = passed_fast.or_else(|| request.ctx::<Limits>()?.status.get());
        Ok(status.map(|status| status.name().as_bytes()))
    })?;
    define_about_zone(conf, "limit_id_name", |zone| &zone.name)?;
    define_about_zone(conf, "limit_id_type", |zone| zone.allowance.kind().name())?;
    define_about_zone(conf, "limit_id_scope", |zone| zone.scope.name())?;
    conf.define_variable("limit_id_retry_after", |request| {
        let seconds = request.ctx::<Limits>().and_then(|ctx| ctx.retry_after.get());
        seconds.map(|seconds| request.pool().number(seconds)).transpose()
    })
}

fn define_about_zone(conf: &Conf<'_>, name: &str, describe: fn(&Zone) -> &str) -> Result<(), Error> {
    conf.define_variable(name, move |request| {
        Ok(request.ctx::<Limits>().and_then(|ctx| ctx.named.get()).map(|zone| describe(zone).as_bytes()))
    })
}
