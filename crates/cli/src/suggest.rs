//! The tightest limits that a log's callers keep to, from a replay in which no limit refused
//! anyone.

use crate::replay::Replay;
use crate::replay::zones::{Plan, ReplayZone};
use crate::site::Site;
use crate::words::{counted, harmless};
use limit_id_limiter::rule::{Quota, Rule};
use serde_json::{Value, json};

/// In thousandths of the callers.
const SHARES: [u64; 3] = [990, 999, 1000];

struct Suggestion {
    share: f64,
    line: String,
    callers_refused: u64,
}

fn suggestions(site: &Site, zone: &ReplayZone, plan: &Plan) -> [Suggestion; 3] {
    let mut peaks: Vec<_> = plan.peaks.values().copied().collect();
    peaks.sort_unstable();
    SHARES.map(|share| {
        let needed = peaks[(peaks.len() as u64 * share).div_ceil(1000) as usize - 1].max(1);
        let callers_refused = peaks.iter().filter(|&&peak| peak > needed).count() as u64;
        Suggestion {
            share: share as f64 / 10.0,
            line: line(site, zone, plan, needed),
            callers_refused,
        }
    })
}

fn line(site: &Site, ReplayZone { config, .. }: &ReplayZone, plan: &Plan, needed: u64) -> String {
    let (name, unit) = (&config.name, config.unit());
    let with = |parameter: &str, value: String| {
        let quoted = |word: &str| {
            if word.contains([' ', ';', '{', '"', '\'']) {
                format!("{word:?}")
            } else {
                word.to_owned()
            }
        };
        let words = site.zone_lines[config.index].words.iter().map(|it| {
            if it.starts_with(parameter) {
                format!("{parameter}{value}")
            } else {
                quoted(it)
            }
        });
        if config.allowance.variable_word().is_some() {
            value.clone()
        } else {
            words.collect::<Vec<_>>().join(" ") + ";"
        }
    };
    match plan.written {
        Rule::Rate(_) if site.is_stock => format!(
            "limit_req zone={name} burst={} nodelay;",
            (needed - 1).max(1)
        ),
        Rule::Rate(_) => format!(
            "limit_id zone={name} burst={} nodelay;",
            unit.written(needed - 1)
        ),
        Rule::Quota(quota) => with(
            "quota=",
            Quota {
                limit: needed,
                ..quota
            }
            .written(unit),
        ),
        Rule::Concurrency(_) if site.is_stock => format!("limit_conn {name} {needed};"),
        Rule::Concurrency(_) => with("concurrent=", needed.to_string()),
    }
}

/// Each with the plan as it is written.
fn plans(zone: &ReplayZone) -> impl Iterator<Item = (String, &Plan)> {
    let written = |plan: &Plan| match plan.written {
        _ if zone.config.allowance.variable_word().is_none() => None,
        Rule::Rate(bucket) => bucket.pace.written(zone.config.unit()),
        Rule::Quota(quota) => Some(quota.written(zone.config.unit())),
        Rule::Concurrency(_) => None,
    };
    zone.plans
        .iter()
        .filter(|plan| !plan.peaks.is_empty())
        .map(move |plan| (written(plan).unwrap_or_default(), plan))
}

pub fn to_text(replay: &Replay) -> String {
    let mut text = String::new();
    for zone @ ReplayZone { config, .. } in &replay.zones {
        if plans(zone).count() == 0 {
            text += &format!("# {}: no request of the log meets it\n\n", config.name);
        }
        for (written, plan) in plans(zone) {
            let rate = match plan.written {
                _ if !written.is_empty() => {
                    format!(", where {} is {written}", config.written_limit)
                }
                Rule::Rate(_) => format!(", at {}", config.written_limit),
                _ => String::new(),
            };
            text += &format!(
                "# {}: {}{rate}\n",
                config.name,
                counted(plan.peaks.len() as u64, "caller")
            );
            for it in suggestions(replay.site, zone, plan) {
                text += &format!(
                    "{}  # enough for {}%; refuses {}\n",
                    harmless(it.line.as_bytes()),
                    it.share,
                    counted(it.callers_refused, "caller")
                );
            }
            text += "\n";
        }
    }
    text.trim_end().to_owned() + "\n"
}

pub fn to_json(replay: &Replay) -> Value {
    let of_plan = |zone: &ReplayZone, (written, plan): (String, &Plan)| {
        let limits = suggestions(replay.site, zone, plan)
            .map(|it| json!({"percent": it.share, "line": it.line, "callers_refused": it.callers_refused}));
        json!({"zone": zone.config.name, "plan": Some(written).filter(|it| !it.is_empty()), "callers": plan.peaks.len(), "limits": limits})
    };
    replay
        .zones
        .iter()
        .flat_map(|zone| plans(zone).map(move |plan| of_plan(zone, plan)))
        .collect()
}
