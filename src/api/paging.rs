//! One page of a list, as JSON or CSV. It walks whole keyvals, a step in each turn of the event
//! loop.

use super::keys::is_down;
use super::{Answer, Reply, problem};
use crate::keyval::KeyvalZone;
use crate::limits::Zone;
use crate::{nginx, task};
use limit_id_limiter::keyval::KeyvalEntry;
use limit_id_policy::report::id_text;
use limit_id_store::CallError;
use serde_json::{Value, json};
use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::rc::Rc;

const USUAL_ROWS: usize = 1000;
const MAX_ROWS: usize = 10_000;
const ROWS_A_TURN: usize = 200;

/// What a list is sorted by, then the zone's index and the id.
type Position = (Reverse<u64>, usize, u64);

#[derive(Default)]
pub struct Query {
    pub min: f64,
    pub is_previous: bool,
    pub is_by_share: bool,
    is_csv: bool,
    limit: Option<usize>,
    after: Option<Position>,
    /// All but the cursor.
    kept: String,
}

/// A kind of list.
pub trait List {
    const NAME: &str;
    /// Those after `zone`, `label` and `id`.
    const COLUMNS: &[&str];

    fn keyval_zone(zone: &Zone) -> Option<&Rc<KeyvalZone>>;

    /// Before these keys are ranked, and again before their rows are written.
    async fn prepare(&self, _: &Zone, _ids: &[u64], _is_for_rank: bool) -> Result<(), CallError> {
        Ok(())
    }

    /// After the walk, which tells whether an entry has found no room.
    async fn is_incomplete(&self, _: &Zone, has_missed: bool) -> Result<bool, CallError> {
        Ok(has_missed)
    }

    /// After a page's rows are written, whether they show that something is missing.
    async fn shows_gap(&self, _: &Zone) -> Result<bool, CallError> {
        Ok(false)
    }

    /// The highest comes first. `None` leaves the entry out.
    fn rank(&self, zone: &Zone, entry: &KeyvalEntry) -> Option<u64>;
    /// With its kept label.
    fn row<'e>(&self, zone: &Zone, entry: &'e KeyvalEntry, rank: u64) -> Option<(&'e str, Value)>;
}

impl Query {
    /// `own` are the parameters that not every list has.
    pub(super) fn read(text: &[u8], own: &[&str]) -> Answer<Self> {
        let mut query = Self::default();
        let mut kept = form_urlencoded::Serializer::new(String::new());
        let known = [own, &["format", "limit", "cursor"]].concat();
        for (name, value) in form_urlencoded::parse(text) {
            let choice = |words: [&str; 2]| {
                words
                    .iter()
                    .position(|&word| word == value)
                    .map(|it| it == 1)
            };
            let (read, expected) = match &*name {
                name if !known.contains(&name) => {
                    return Err(problem(
                        400,
                        format!("The parameters of this list are {}.", known.join(", ")),
                    ));
                }
                "min" => (
                    value
                        .parse()
                        .ok()
                        .filter(|min| (0.0..=10.0).contains(min))
                        .map(|min| query.min = min),
                    "a share of the limit, such as 0.8",
                ),
                "window" => (
                    choice(["current", "previous"]).map(|it| query.is_previous = it),
                    "current or previous",
                ),
                "sort" => (
                    choice(["used", "share"]).map(|it| query.is_by_share = it),
                    "used or share",
                ),
                "format" => (
                    choice(["json", "csv"]).map(|it| query.is_csv = it),
                    "json or csv",
                ),
                "limit" => (
                    value
                        .parse()
                        .ok()
                        .filter(|&it| it > 0)
                        .map(|it: usize| query.limit = Some(it.min(MAX_ROWS))),
                    "a number above 0",
                ),
                _ => (
                    read_cursor(&value).map(|it| query.after = Some(it)),
                    "the next_cursor of a page",
                ),
            };
            read.ok_or_else(|| {
                problem(
                    400,
                    format!("The parameter \"{name}\" is invalid: expected {expected}."),
                )
            })?;
            if name != "cursor" {
                kept.append_pair(&name, &value);
            }
        }
        Ok(Self {
            kept: kept.append_pair("cursor", "").finish(),
            ..query
        })
    }
}

fn read_cursor(text: &str) -> Option<Position> {
    let numbers: Vec<_> = text
        .split('-')
        .map(|it| u64::from_str_radix(it, 16).ok())
        .collect::<Option<_>>()?;
    let [rank, zone, id] = numbers.try_into().ok()?;
    Some((Reverse(rank), zone as usize, id))
}

/// Adds the members of one object to another.
pub fn extend(object: &mut Value, more: Value) {
    if let (Value::Object(object), Value::Object(more)) = (object, more) {
        object.extend(more);
    }
}

pub(super) async fn page<L: List>(list: L, zones: Vec<Rc<Zone>>, query: Query) -> Answer {
    let limit = query
        .limit
        .unwrap_or(if query.is_csv { MAX_ROWS } else { USUAL_ROWS });
    let (mut first, mut is_incomplete) =
        first_entries(&list, &zones, query.after, limit + 1).await?;
    let mut cursor = None;
    if first.len() > limit {
        first.pop_last();
        cursor = first
            .last_key_value()
            .map(|((Reverse(rank), zone, id), _)| format!("{rank:x}-{zone:x}-{id:x}"));
    }
    let columns = [&["zone", "label", "id"], L::COLUMNS].concat();
    let mut rows = if query.is_csv {
        // Without this mark, a spreadsheet reads the file in a local encoding.
        format!("\u{feff}{}\r\n", columns.join(","))
    } else {
        String::new()
    };
    for (index, zone) in zones.iter().enumerate() {
        let ids: Vec<_> = first
            .keys()
            .filter(|it| it.1 == index)
            .map(|it| it.2)
            .collect();
        list.prepare(zone, &ids, false)
            .await
            .map_err(|_| is_down(zone))?;
    }
    for (count, ((Reverse(rank), zone, id), entry)) in first.into_iter().enumerate() {
        let Some((label, mut row)) = list.row(&zones[zone], &entry, rank) else {
            continue;
        };
        let label = if label.is_empty() {
            id_text(id)
        } else {
            label.to_owned()
        };
        extend(
            &mut row,
            json!({"zone": zones[zone].config.name, "label": label, "id": id_text(id)}),
        );
        if query.is_csv {
            let cells: Vec<_> = columns.iter().map(|&name| cell(&row[name])).collect();
            rows += &(cells.join(",") + "\r\n");
        } else {
            rows += &format!("{}{row}", if rows.is_empty() { "" } else { "," });
        }
        if count % ROWS_A_TURN == 0 {
            task::next_turn().await;
        }
    }
    for zone in &zones {
        is_incomplete = is_incomplete || list.shows_gap(zone).await.map_err(|_| is_down(zone))?;
    }
    let mut headers = Vec::new();
    if let Some(cursor) = &cursor {
        headers.push(("Link", format!("<?{}{cursor}>; rel=\"next\"", query.kept)));
    }
    if is_incomplete {
        headers.push(("X-Incomplete", "true".to_owned()));
    }
    let reply = if query.is_csv {
        let name = match &zones[..] {
            [zone] if L::NAME == "keys" => &zone.config.name,
            _ => L::NAME,
        };
        let name = name.replace(|it: char| !it.is_ascii_alphanumeric() && it != '-', "_");
        headers.push((
            "Content-Disposition",
            format!("attachment; filename=\"{name}.csv\""),
        ));
        Reply::new("text/csv; charset=utf-8", rows)
    } else {
        let json = format!(
            "{{\"{}\":[{rows}],\"next_cursor\":{},\"incomplete\":{is_incomplete}}}\n",
            L::NAME,
            json!(cursor)
        );
        Reply::new("application/json", json)
    };
    Ok(Reply { headers, ..reply })
}

/// Also says whether a keyval lacks some entry.
async fn first_entries<L: List>(
    list: &L,
    zones: &[Rc<Zone>],
    after: Option<Position>,
    count: usize,
) -> Answer<(BTreeMap<Position, KeyvalEntry>, bool)> {
    let mut first = BTreeMap::new();
    let mut is_incomplete = false;
    for (index, zone) in zones.iter().enumerate() {
        let (mut cursor, mut has_missed) = (Some(0), false);
        while let Some((keyval_zone, start)) = L::keyval_zone(zone).zip(cursor) {
            let (entries, next, lacks_some) =
                keyval_zone.scan(start).await.map_err(|_| is_down(zone))?;
            let ids: Vec<_> = entries.iter().map(|entry| entry.id).collect();
            list.prepare(zone, &ids, true)
                .await
                .map_err(|_| is_down(zone))?;
            let now = nginx::clock().wall;
            for entry in entries.into_iter().filter(|entry| entry.expiry > now) {
                let Some(position) = list
                    .rank(zone, &entry)
                    .map(|rank| (Reverse(rank), index, entry.id))
                else {
                    continue;
                };
                if Some(position) > after
                    && (first.len() < count
                        || first
                            .last_key_value()
                            .is_some_and(|(last, _)| position < *last))
                {
                    first.insert(position, entry);
                    if first.len() > count {
                        first.pop_last();
                    }
                }
            }
            cursor = Some(next).filter(|&next| next != 0);
            has_missed |= lacks_some;
            task::next_turn().await;
        }
        is_incomplete |= list
            .is_incomplete(zone, has_missed)
            .await
            .map_err(|_| is_down(zone))?;
    }
    Ok((first, is_incomplete))
}

/// A spreadsheet would run text that starts as a formula does.
fn cell(value: &Value) -> String {
    match value {
        Value::Null => String::new(),
        Value::String(text) => {
            let guard = if text.trim_start().starts_with(['=', '+', '-', '@'])
                || text.starts_with(['\t', '\r'])
            {
                "'"
            } else {
                ""
            };
            let is_plain = text
                .chars()
                .all(|it| it.is_ascii_alphanumeric() || ":/._-".contains(it));
            if is_plain {
                format!("{guard}{text}")
            } else {
                format!("\"{guard}{}\"", text.replace('"', "\"\""))
            }
        }
        other => other.to_string(),
    }
}
