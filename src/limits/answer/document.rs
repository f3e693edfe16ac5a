//! The problem document of an answer.

use super::{Answer, Reason};
use crate::limits::Limits;
use crate::nginx::{self, OutOfMemory, Request};
use limit_id_engine::answer::problem::{self, Occasion, Refusal};
use limit_id_engine::answer::{MAX_NAME_LENGTH, Text};
use limit_id_engine::claim::Wait;
use limit_id_policy::claim::{Claim, in_config_order};
use std::cell::RefCell;

/// The body that a worker last sent for a limit. In a flood, the next is nearly always the same.
#[derive(Default)]
pub struct LatestRefusal(RefCell<(Option<Occasion>, Vec<u8>)>);

#[inline]
pub fn body<'r>(request: Request<'r>, answer: &Answer<'r>, claims: &[Claim<'r>]) -> Result<&'r [u8], OutOfMemory> {
    let named = match answer.reason {
        Reason::Limit(named) => &claims[named],
        Reason::Problem(detail) => return error_body(request, answer.status, detail),
    };
    let (limit, refusal) = (named.tag.limit, refusal(answer, named));
    let is_alone = claims.iter().all(|claim| !claim.is_refused() || std::ptr::eq(claim.tag.limit, limit));
    if !is_alone || limit.rule.is_none() {
        return refusal_body(request, &refusal, claims);
    }
    let (occasion, latest) = &mut *request.main_conf::<Limits>().latest_refusals[limit.position].0.borrow_mut();
    if *occasion != Some(refusal.occasion) {
        refusal_body(request, &refusal, claims)?.clone_into(latest);
        *occasion = Some(refusal.occasion);
    }
    Ok(request.pool().copy(latest)?)
}

/// The document's `detail`, as plain text.
pub fn detail<'r>(request: Request<'r>, answer: &Answer<'r>, claims: &[Claim<'r>]) -> Result<&'r [u8], OutOfMemory> {
    match answer.reason {
        Reason::Problem(detail) => Ok(detail.as_bytes()),
        Reason::Limit(named) => {
            write(request, MAX_NAME_LENGTH, |text| refusal(answer, &claims[named]).put_detail(text, "\""))
        }
    }
}

#[inline]
fn refusal<'r>(answer: &Answer<'r>, named: &Claim<'r>) -> Refusal<'r> {
    let (zone, wait) = (&named.tag.limit.zone, answer.wait.unwrap_or(Wait::Forever));
    let occasion = Occasion::new(answer.status, named, wait, nginx::clock().wall);
    Refusal { name: &zone.name, scope: zone.scope, rule: named.rule, occasion }
}

fn refusal_body<'r>(
    request: Request<'r>,
    refusal: &Refusal<'_>,
    claims: &[Claim<'r>],
) -> Result<&'r [u8], OutOfMemory> {
    let names = claims.iter().map(|claim| claim.tag.limit.zone.name.len() + 3).sum::<usize>();
    let violated = in_config_order(claims).filter(|claim| claim.is_refused());
    write(request, 2 * names, |text| refusal.put_body(text, violated.map(|claim| &*claim.tag.limit.zone.name)))
}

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
