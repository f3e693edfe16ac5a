//! The variables that tell what a call has used.

use super::{bill, call_of};
use crate::nginx::Conf;
use limit_id_limiter::rule::Unit;
use limit_id_policy::config::Error;
use limit_id_policy::identify::ModelCall;
use limit_id_policy::settle::Bill;

type Figure = fn(&ModelCall<'_>, Bill) -> Option<u64>;

const FIGURES: [(&str, Unit, Figure); 4] = [
    ("limit_id_llm_input", Unit::Tokens, |_, bill| {
        Some(bill.usage().input)
    }),
    ("limit_id_llm_cached", Unit::Tokens, |_, bill| {
        Some(bill.usage().cache_reads)
    }),
    ("limit_id_llm_output", Unit::Tokens, |_, bill| {
        Some(bill.usage().output)
    }),
    ("limit_id_llm_usd", Unit::Usd, |call, bill| {
        Some(bill.cost(call, Unit::Usd, call.most(Unit::Usd)?))
    }),
];

pub fn define(conf: &Conf<'_>) -> Result<(), Error> {
    conf.define_variable("limit_id_llm_model", |request| {
        Ok(call_of(request).map(|call| call.ask.model.as_bytes()))
    })?;
    conf.define_variable("limit_id_llm_usage", |request| {
        Ok(bill(request).map(|bill| bill.name().as_bytes()))
    })?;
    FIGURES.into_iter().try_for_each(|(name, unit, figure)| {
        conf.define_variable(name, move |request| {
            let count = call_of(request)
                .zip(bill(request))
                .and_then(|(call, bill)| figure(call, bill));
            count
                .map(|count| request.pool().amount(count, unit))
                .transpose()
        })
    })
}
