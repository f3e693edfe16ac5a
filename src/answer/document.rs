//! The problem document of an answer.

use super::{Answer, Reason, limits};
use crate::context::Charge;
use crate::nginx::{self, OutOfMemory, Request};
use limit_id_engine::answer::problem::{self, Occasion, Refusal};
use limit_id_engine::answer::{MAX_NAME_LENGTH, Text};
use limit_id_engine::claim::Wait;
use std::cell::RefCell;

/// The body that a worker last sent for a limit. In a flood, the next is nearly always the same.
#[derive(Default)]
pub struct LatestRefusal(RefCell<(Option<Occasion>, Vec<u8>)>);

#[inline(always)]
pub fn body<'r>(request: Request<'r>, answer: &Answer<'r>, charges: &[Charge<'r>]) -> Result<&'r [u8], OutOfMemory> {
    let named = match answer.reason {
        Reason::Limit(named) => &charges[named],
        Reason::Problem(detail) => return error_body(request, answer.status, detail),
    };
    let (limit, refusal) = (named.tag.limit, refusal(answer, named));
    let is_alone = charges.iter().all(|charge| !charge.is_refused() || std::ptr::eq(charge.tag.limit, limit));
    if !is_alone || limit.rule.is_none() {
        return refusal_body(request, &refusal, charges);
    }
    let (occasion, latest) = &mut *limit.latest_refusal.0.borrow_mut();
    if *occasion != Some(refusal.occasion) {
        refusal_body(request, &refusal, charges)?.clone_into(latest);
        *occasion = Some(refusal.occasion);
    }
    Ok(request.pool().copy(latest)?)
}

/// The document's `detail`, as plain text.
pub fn detail<'r>(request: Request<'r>, answer: &Answer<'r>, charges: &[Charge<'r>]) -> Result<&'r [u8], OutOfMemory> {
    match answer.reason {
        Reason::Problem(detail) => Ok(detail.as_bytes()),
        Reason::Limit(named) => {
            write(request, MAX_NAME_LENGTH, |text| refusal(answer, &charges[named]).put_detail(text, "\""))
        }
    }
}

#[inline(always)]
fn refusal<'r>(answer: &Answer<'r>, named: &Charge<'r>) -> Refusal<'r> {
    let (zone, wait) = (named.tag.limit.zone, answer.wait.unwrap_or(Wait::Forever));
    let occasion = Occasion::new(answer.status, named, wait, nginx::clock().wall);
    Refusal { name: zone.name, scope: zone.scope, rule: named.rule, occasion }
}

#[inline(never)]
fn refusal_body<'r>(
    request: Request<'r>,
    refusal: &Refusal<'_>,
    charges: &[Charge<'r>],
) -> Result<&'r [u8], OutOfMemory> {
    let names = charges.iter().map(|charge| charge.tag.limit.zone.name.len() + 3).sum::<usize>();
    let violated = limits::in_config_order(charges).filter(|charge| charge.is_refused());
    write(request, 2 * names, |text| refusal.put_body(text, violated.map(|charge| charge.tag.limit.zone.name)))
}

#[inline(never)]
fn error_body<'r>(request: Request<'r>, status: u16, detail: &str) -> Result<&'r [u8], OutOfMemory> {
    write(request, 2 * detail.len(), |text| problem::put_error(text, status, detail))
}

fn write<'r>(
    request: Request<'r>,
    more_space: usize,
    put: impl FnOnce(&mut Text<'r>),
) -> Result<&'r [u8], OutOfMemory> {
    let mut text = Text::new(request.pool().zeroed(problem::SPACE + more_space)?);
    put(&mut text);
    Ok(text.take())
}
