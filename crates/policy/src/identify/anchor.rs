//! `anchor=`: the month of one key, from its day and the end of its latest window.

use super::{Failure, plan};
use crate::admission::Driver;
use crate::claim::Claim;
use crate::config::{AbuseTable, Limit, Value};
use limit_id_limiter::{
    claim::Outcome,
    rule::{Anchor, Quota, Rule, Window, parse_day},
};

/// Any rule but a month of a zone with `anchor=` stays as it is.
#[inline]
pub fn own_rule<'r>(
    request: impl Driver<'r>,
    limit: &'r Limit,
    id: u64,
    rule: &'r Rule<'r>,
) -> Result<&'r Rule<'r>, Failure<'r>> {
    let (
        Some(day),
        Rule::Quota(
            quota @ Quota {
                window: Window::Anchored(..),
                ..
            },
        ),
    ) = (&limit.zone.anchor, rule)
    else {
        return Ok(rule);
    };
    let day = match day {
        Value::Fixed(day) => *day,
        Value::Variable(template, word) => {
            let text = request.evaluate(template)?;
            parse_day(&String::from_utf8_lossy(text))
                .map_err(|why| plan::malformed(request, limit, word, text, why))?
        }
    };
    let marks = request.abuse_table(&limit.zone, AbuseTable::Anchors);
    let kept = marks.and_then(|it| Anchor::kept_in(it, id, request.clock().wall));
    let anchor = Anchor {
        day,
        ..kept.unwrap_or_default()
    };
    Ok(request.put(Rule::Quota(quota.with_anchor(anchor)))?)
}

/// Remembers the windows that these decided claims have been charged in.
pub fn keep_anchors<'r>(request: impl Driver<'r>, claims: &[Claim<'r>]) {
    for claim in claims.iter().filter(|it| it.outcome == Outcome::Charged) {
        if let Rule::Quota(quota) = claim.rule
            && let Window::Anchored(anchor, _) = quota.window
            && let Some(marks) = request.abuse_table(&claim.tag.limit.zone, AbuseTable::Anchors)
        {
            let last_end = claim.reading.window_end;
            let (now, process) = (request.clock().wall, request.process());
            Anchor { last_end, ..anchor }.keep_in(marks, claim.id, now, process);
        }
    }
}
