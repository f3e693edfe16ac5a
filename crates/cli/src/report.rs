//! The outcome of a replay, for a person or a script.

use crate::log::Logs;
use crate::replay::Replay;
use crate::replay::tally::Caller;
use crate::replay::zones::ReplayZone;
use crate::words::{counted, date, harmless, part, short_date, table, whole};
use limit_id_limiter::stats::Status;
use serde_json::{Value, json};
use std::cmp::Reverse;

/// With the number of requests that it is about.
type Note = (String, Option<u64>);

/// What a new configuration does otherwise than the old one.
#[derive(Default)]
pub struct Change {
    pub newly_refused: u64,
    pub no_longer_refused: u64,
}

pub struct Report<'r> {
    pub logs: &'r Logs,
    pub replay: &'r Replay,
    pub old: Option<(&'r Replay, Change)>,
    /// How many callers to name for each zone.
    pub top: usize,
}

/// What the log could not tell and the command could not follow.
pub fn notes(logs: &Logs, replays: &[&Replay]) -> Vec<Note> {
    let mut touched: Vec<_> = replays
        .iter()
        .flat_map(|replay| replay.site.gaps.touched())
        .collect();
    touched.sort_by(|a, b| (b.1, &a.0).cmp(&(a.1, &b.0)));
    touched.dedup();
    logs.notes()
        .into_iter()
        .map(|text| (text, None))
        .chain(touched.into_iter().map(|(text, count)| (text, Some(count))))
        .collect()
}

pub fn notes_text(notes: &[Note]) -> String {
    let line = |(text, count): &Note| {
        format!(
            "  - {}{}\n",
            count.map_or_else(String::new, |it| counted(it, "request") + ": "),
            harmless(text.as_bytes())
        )
    };
    if notes.is_empty() {
        return String::new();
    }
    format!("\nNotes\n{}", notes.iter().map(line).collect::<String>())
}

pub fn notes_json(notes: &[Note]) -> Value {
    notes
        .iter()
        .map(|(text, requests)| json!({"text": text, "requests": requests}))
        .collect()
}

fn most_refused(zone: &ReplayZone) -> Vec<&Caller> {
    let mut callers: Vec<_> = zone
        .tally
        .callers
        .iter()
        .filter(|caller| caller.counts.refused() > 0)
        .collect();
    callers.sort_by_key(|caller| (Reverse(caller.counts.refused()), &caller.label));
    callers
}

impl Report<'_> {
    fn notes(&self) -> Vec<Note> {
        notes(
            self.logs,
            &[self.replay]
                .into_iter()
                .chain(self.old.as_ref().map(|(old, _)| *old))
                .collect::<Vec<_>>(),
        )
    }

    fn old_zone(&self, zone: &ReplayZone) -> Option<&ReplayZone> {
        self.old
            .as_ref()?
            .0
            .zones
            .iter()
            .find(|old| old.config.name == zone.config.name)
    }

    pub fn to_text(&self) -> String {
        let Replay {
            counts,
            start,
            now,
            zones,
            ..
        } = self.replay;
        let all = self.logs.requests;
        let mut text = format!(
            "{} from {} to {} UTC\n",
            counted(all, "request"),
            short_date(*start),
            short_date(*now)
        );
        text += &format!(
            "Refused: {}. Delayed: {}.",
            part(counts.of(Status::Rejected), all),
            part(counts.of(Status::Delayed), all)
        );
        if let trial @ 1.. = counts.of(Status::RejectedDryRun) {
            text += &format!(" A dry run would refuse {} more.", part(trial, all));
        }
        if let Some((old, change)) = &self.old {
            let [before, newly, no_longer] = [
                old.counts.of(Status::Rejected),
                change.newly_refused,
                change.no_longer_refused,
            ]
            .map(|it| part(it, all));
            text += &format!(
                "\nRefused before: {before}. Newly refused: {newly}. No longer refused: {no_longer}."
            );
        }
        text += if zones.is_empty() {
            "\nThe configuration has no limits.\n"
        } else {
            "\n"
        };
        text + &zones
            .iter()
            .map(|zone| self.zone_text(zone))
            .collect::<String>()
            + &notes_text(&self.notes())
    }

    fn zone_text(&self, zone: &ReplayZone) -> String {
        const BARS: [char; 9] = ['.', '▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'];
        let ReplayZone { config, tally, .. } = zone;
        let callers = most_refused(zone);
        let (counts, limit) = (&tally.counts, config.written_limit.as_str());
        let limit = if self.replay.site.is_stock && !limit.contains('/') {
            String::new()
        } else {
            format!(" {limit}")
        };
        let trial = if counts.of(Status::RejectedDryRun) > 0 {
            ", with a dry run"
        } else {
            ""
        };
        let mut text = format!(
            "\n{}: {}{limit}{trial}\n",
            config.name,
            config.allowance.kind().name()
        );
        let [refused, delayed] =
            [counts.refused(), counts.delayed()].map(|it| part(it, counts.total()));
        text += &format!(
            "  {}, {refused} refused, {delayed} delayed\n",
            counted(counts.total(), "request")
        );
        text += &format!(
            "  {}, {} refused\n",
            counted(tally.callers.len() as u64, "caller"),
            part(callers.len() as u64, tally.callers.len() as u64)
        );
        for (share, &count) in &tally.warnings {
            text += &format!("  {} at {share}%\n", counted(count, "warning"));
        }
        if let Some(old) = self.old_zone(zone) {
            text += &format!(
                "  before: {} and {} refused\n",
                counted(old.tally.counts.refused(), "request"),
                counted(most_refused(old).len() as u64, "caller")
            );
        }
        if let Some(&peak @ 1..) = tally.chart.columns.iter().max() {
            let bars: String = tally
                .chart
                .columns
                .iter()
                .map(|count| BARS[(count * 8).div_ceil(peak) as usize])
                .collect();
            text += &format!(
                "  {bars}\n  refusals from start to end, at most {} in {:#}\n",
                whole(peak),
                jiff::SignedDuration::from_millis(tally.chart.width() as i64)
            );
        }
        let row = |it: &&Caller| {
            [
                it.label.chars().take(60).collect(),
                whole(it.counts.total()),
                whole(it.counts.refused()),
                short_date(it.first_refused),
            ]
        };
        let head = ["caller", "requests", "refused", "first refused"].map(str::to_owned);
        let rows: Vec<_> = [head]
            .into_iter()
            .chain(callers.iter().take(self.top).map(row))
            .collect();
        if rows.len() > 1 {
            text + "\n" + &table(&rows)
        } else {
            text
        }
    }

    pub fn to_json(&self) -> Value {
        let (replay, counts) = (self.replay, &self.replay.counts);
        let zone = |zone @ ReplayZone { config, tally, .. }: &ReplayZone| {
            let callers = most_refused(zone);
            let caller = |it: &&Caller| json!({"label": it.label, "requests": it.counts.total(), "refused": it.counts.refused(), "first_refused_at": date(it.first_refused)});
            json!({
                "name": config.name,
                "type": config.allowance.kind().name(),
                "limit": config.written_limit,
                "requests": tally.counts.total(),
                "refused": tally.counts.refused(),
                "refused_before": self.old_zone(zone).map(|old| old.tally.counts.refused()),
                "delayed": tally.counts.delayed(),
                "warnings": tally.warnings,
                "callers": tally.callers.len(),
                "callers_refused": callers.len(),
                "most_refused": callers.iter().take(self.top).map(caller).collect::<Value>(),
                "chart": {"seconds": tally.chart.width() / 1000, "refused": tally.chart.columns},
            })
        };
        let against = self.old.as_ref().map(|(old, change)| {
            json!({"refused": old.counts.of(Status::Rejected), "newly_refused": change.newly_refused, "no_longer_refused": change.no_longer_refused})
        });
        json!({
            "requests": self.logs.requests,
            "unreadable_lines": self.logs.unreadable,
            "from": date(replay.start),
            "to": date(replay.now),
            "refused": counts.of(Status::Rejected),
            "refused_in_dry_run": counts.of(Status::RejectedDryRun),
            "delayed": counts.of(Status::Delayed),
            "against": against,
            "zones": replay.zones.iter().map(zone).collect::<Value>(),
            "notes": notes_json(&self.notes()),
        })
    }
}
