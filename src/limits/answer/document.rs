//! The words of an answer: its problem document, and what a flood of refusals can reuse.

use super::headers::Fields;
use crate::limits::Limits;
use crate::nginx::{self, OutOfMemory, Request};
use limit_id_limiter::claim::{Outcome, Wait};
use limit_id_limiter::clock::SECOND;
use limit_id_policy::claim::stated_rule;
use limit_id_policy::{
    admission::{Reason, Refusal},
    answer::problem::{self, Budget, Document, Particulars},
    answer::{MAX_NAME_LENGTH, Text},
    claim::{Claim, in_config_order},
};
use std::cell::RefCell;

pub struct Wording<'r> {
    pub body: &'r [u8],
    /// `None` if they are still to be written.
    pub fields: Option<Fields<'r>>,
}

/// What a worker last wrote for a limit. In a flood, the next refusal is nearly always the same.
#[derive(Default)]
pub struct LatestRefusal(RefCell<Written>);

#[derive(Default)]
struct Written {
    /// With whether it decides the fields too.
    particulars: Option<(Particulars, bool)>,
    /// The body, then the fields of this limit alone.
    text: Vec<u8>,
    lengths: (usize, usize),
}

#[inline]
pub fn word<'r>(
    request: Request<'r>,
    refusal: &Refusal<'r>,
    claims: &[Claim<'r>],
) -> Result<Wording<'r>, OutOfMemory> {
    let only_body = |body| Wording { body, fields: None };
    let named = match refusal.reason {
        Reason::Limit(named) => &claims[named],
        Reason::Blocked(zone) => {
            let retry = refusal
                .wait
                .and_then(Wait::seconds)
                .map(|it| (it, nginx::clock().wall.div_ceil(SECOND) + it));
            let put =
                |text: &mut Text<'r>| problem::put_blocked(text, &zone.name, zone.scope, retry);
            return write(request, 5 * MAX_NAME_LENGTH, put).map(only_body);
        }
        Reason::Rejections(key) => {
            let seconds = refusal.wait.and_then(Wait::seconds).unwrap_or(1);
            let retry = (seconds, nginx::clock().wall.div_ceil(SECOND) + seconds);
            let put = |text: &mut Text<'r>| {
                if let Some(terms) = &key.rejections {
                    problem::put_rejections(text, refusal.status, terms.rate, retry);
                }
            };
            return write(request, 0, put).map(only_body);
        }
        Reason::Problem(detail) => {
            return error_body(request, refusal.status, detail).map(only_body);
        }
    };
    let limit = named.tag.limit;
    let is_alone = || {
        claims
            .iter()
            .all(|claim| !claim.is_refused() || std::ptr::eq(claim.tag.limit, limit))
    };
    if limit.rule.is_none()
        || named.tag.steered.is_some()
        || limit.is_metered()
        || claims.len() > 1 && !is_alone()
    {
        return refusal_body(request, &document(refusal, named), claims).map(only_body);
    }
    // Then nothing is left, and the fields tell of the same wait as the body.
    let has_fields = claims.len() == 1
        && (named.needs, named.cost) == (1, 1)
        && named.outcome == Outcome::Exceeded
        && refusal.wait != Some(Wait::Forever);
    let latest = &mut *request.main_conf::<Limits>().latest_refusals[limit.position]
        .0
        .borrow_mut();
    if latest.particulars != Some((particulars(refusal, named), has_fields)) {
        latest.rewrite(request, &document(refusal, named), claims, has_fields)?;
    }
    let (body, fields) = request
        .pool()
        .copy(&latest.text)?
        .split_at(latest.lengths.0);
    let (policies, states) = fields.split_at(latest.lengths.1);
    Ok(Wording {
        body,
        fields: has_fields.then_some(Fields { policies, states }),
    })
}

impl Written {
    #[cold]
    fn rewrite<'r>(
        &mut self,
        request: Request<'r>,
        document: &Document<'_>,
        claims: &[Claim<'r>],
        has_fields: bool,
    ) -> Result<(), OutOfMemory> {
        let body = refusal_body(request, document, claims)?;
        let Fields { policies, states } = if has_fields {
            Fields::of(request, claims)?
        } else {
            Fields::default()
        };
        self.text.clear();
        [body, policies, states]
            .into_iter()
            .for_each(|part| self.text.extend_from_slice(part));
        (self.particulars, self.lengths) = (
            Some((document.particulars, has_fields)),
            (body.len(), policies.len()),
        );
        Ok(())
    }
}

/// The document's `detail`, as plain text.
pub fn detail<'r>(
    request: Request<'r>,
    refusal: &Refusal<'r>,
    claims: &[Claim<'r>],
) -> Result<&'r [u8], OutOfMemory> {
    match refusal.reason {
        Reason::Problem(detail) => Ok(detail.as_bytes()),
        Reason::Blocked(zone) => write(request, MAX_NAME_LENGTH, |text| {
            problem::put_blocked_detail(
                text,
                &zone.name,
                refusal.wait.and_then(Wait::seconds),
                "\"",
            );
        }),
        Reason::Rejections(key) => write(request, 0, |text| {
            let seconds = refusal.wait.and_then(Wait::seconds).unwrap_or(1);
            if let Some(terms) = &key.rejections {
                problem::put_rejections_detail(text, terms.rate, seconds);
            }
        }),
        Reason::Limit(named) => write(request, MAX_NAME_LENGTH, |text| {
            document(refusal, &claims[named]).put_detail(text, "\"")
        }),
    }
}

#[inline(always)]
fn particulars(refusal: &Refusal<'_>, named: &Claim<'_>) -> Particulars {
    let wait = refusal.wait.unwrap_or(Wait::Forever);
    Particulars::new(refusal.status, named, wait, nginx::clock().wall)
}

fn document<'r>(refusal: &Refusal<'r>, named: &Claim<'r>) -> Document<'r> {
    let (zone, particulars) = (&named.tag.limit.zone, particulars(refusal, named));
    let budget = zone.unit().is_metered().then(|| Budget {
        unit: zone.unit(),
        left: named.remaining(),
        needed: named.needs,
    });
    Document {
        name: &zone.name,
        scope: zone.scope,
        rule: stated_rule(named),
        particulars,
        budget,
    }
}

fn refusal_body<'r>(
    request: Request<'r>,
    document: &Document<'_>,
    claims: &[Claim<'r>],
) -> Result<&'r [u8], OutOfMemory> {
    let names = claims
        .iter()
        .map(|claim| claim.tag.limit.zone.name.len() + 3)
        .sum::<usize>();
    let violated = in_config_order(claims).filter(|claim| claim.is_refused());
    write(request, 5 * names, |text| {
        document.put_body(text, violated.map(|claim| &*claim.tag.limit.zone.name))
    })
}

pub fn error_body<'r>(
    request: Request<'r>,
    status: u16,
    detail: &str,
) -> Result<&'r [u8], OutOfMemory> {
    write(request, problem::DETAIL_SPACE * detail.len(), |text| {
        problem::put_error(text, status, detail)
    })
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
