//! The variables that tell what a call has used.

use super::{bill, call_of};
use crate::identity::note_empty;
use crate::nginx::{Conf, Request};
use limit_id_limiter::rule::Unit;
use limit_id_policy::{admission::KnownAfter, config::Result, identify::ModelCall, settle::Bill};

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

fn final_bill(request: Request<'_>) -> Option<Bill> {
    let bill = bill(request);
    if bill.is_none() {
        note_empty(request, KnownAfter::Response);
    }
    bill
}

pub fn define(conf: &Conf<'_>) -> Result<()> {
    conf.define_variable("limit_id_llm_usage", |request| {
        Ok(final_bill(request).map(|bill| bill.name().as_bytes()))
    })?;
    FIGURES.into_iter().try_for_each(|(name, unit, figure)| {
        conf.define_variable(name, move |request| {
            let count = final_bill(request).and_then(|bill| figure(call_of(request)?, bill));
            count
                .map(|count| request.pool().amount(count, unit))
                .transpose()
        })
    })
}
