//! Overrides and credit: reading what an operator asks for, and finding what a key has been given.

mod steering;
mod typed;

pub use limit_id_limiter::keyval::BLOCKED;
pub use steering::{Steering, override_in};

use crate::config::{Allowance, Value, Zone};
use limit_id_limiter::{
    keyval::{Credit, Keyval, KeyvalEntry, MAX_NOTE, Override, Replacement, SET_ASIDE, Subject},
    lock::Process,
    rule::{Bucket, parse_at_once, parse_cost},
};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value as Json;

pub const OFF: &str = "off";
const MAX_LIMIT_LENGTH: usize = 64;

/// A zone's keyval of overrides, at one time.
#[derive(Clone, Copy)]
pub struct Overrides<'b> {
    pub keyval: &'b Keyval<'b>,
    pub now: u64,
    pub process: Process,
}

/// What one key has been given.
#[derive(Default)]
pub struct Given {
    /// Holds the [`Override`] that applies, which is a block if there is one.
    pub replacement: Option<KeyvalEntry>,
    pub credit: Credit,
}

impl Overrides<'_> {
    #[inline]
    pub fn of(&self, id: u64) -> Option<Given> {
        (!self.keyval.lacks(id)).then(|| self.read(id))
    }

    /// Takes no lock.
    #[inline]
    pub fn surely_lacks(&self, id: u64) -> bool {
        self.keyval.lacks(id)
    }

    pub fn read(&self, id: u64) -> Given {
        let keyval = self.keyval.open(self.process);
        let live = |topic| {
            keyval
                .get(id, topic)
                .filter(|entry| entry.expiry > self.now)
        };
        let set_aside = || override_in(&SET_ASIDE.into_iter().find_map(live)?);
        Given {
            replacement: live(Override::TOPIC).or_else(set_aside),
            credit: credit_in(live(Credit::TOPIC).as_ref()),
        }
    }
}

pub fn credit_in(entry: Option<&KeyvalEntry>) -> Credit {
    entry.and_then(KeyvalEntry::read).unwrap_or_default()
}

impl Given {
    /// Its credit in a window of this period.
    pub fn credit_in(&self, period: u64) -> u64 {
        self.credit.in_window(period, self.replacement.is_some())
    }

    pub fn replacement(&self) -> Option<Replacement<'_>> {
        self.replacement.as_ref()?.read()
    }

    pub fn blocked_until(&self) -> Option<u64> {
        self.replacement()
            .filter(|it| it.limit == BLOCKED)
            .and(self.replacement.as_ref())
            .map(|entry| entry.expiry)
    }
}

pub struct NewOverride {
    pub limit: String,
    pub burst: Option<u64>,
    /// In milliseconds.
    pub ttl: Option<u64>,
    pub note: String,
}

pub struct NewBlock {
    /// In milliseconds.
    pub ttl: Option<u64>,
    pub note: String,
}

pub struct NewCredit {
    /// Below 0, it takes credit back.
    pub amount: i64,
    pub note: String,
}

/// Each error is a sentence that names the field.
impl NewOverride {
    pub fn read(body: &[u8], zone: &Zone) -> Result<Self, String> {
        #[derive(Deserialize)]
        #[serde(deny_unknown_fields)]
        struct Fields {
            limit: Json,
            burst: Option<Json>,
            ttl: Option<Json>,
            note: Option<Json>,
        }
        let (
            Fields {
                limit,
                burst,
                ttl,
                note,
            },
            unit,
        ) = (object(body)?, zone.unit());
        let limit = field("limit", &limit, |text| match &*typed::amount(text, unit) {
            text @ (OFF | BLOCKED) => Ok((text.to_owned(), None)),
            text if text.len() > MAX_LIMIT_LENGTH => Err("it is too long".to_owned()),
            text => match zone.allowance.replaced_by(text, unit) {
                Ok(allowance) => Ok((text.to_owned(), Some(allowance))),
                Err(why) => Err(format!("{why}, or off or blocked")),
            },
        })?;
        let read_burst = |text: &str| {
            let Some(Allowance::Rate(Value::Fixed(rate))) = limit.1 else {
                return Err("only a rate has one".to_owned());
            };
            let burst = unit
                .read(text, parse_at_once)
                .and_then(|burst| Bucket::new(rate, burst, None).map(|_| burst));
            burst.map_err(|why| why.to_string())
        };
        Ok(Self {
            burst: burst
                .map(|it| field("burst", &it, read_burst))
                .transpose()?,
            ttl: read_ttl(ttl)?,
            note: read_note(note)?,
            limit: limit.0,
        })
    }
}

impl NewBlock {
    pub fn read(body: &[u8]) -> Result<Self, String> {
        #[derive(Deserialize)]
        #[serde(deny_unknown_fields)]
        struct Fields {
            ttl: Option<Json>,
            note: Option<Json>,
        }
        let Fields { ttl, note } = object(if body.is_empty() { b"{}" } else { body })?;
        Ok(Self {
            ttl: read_ttl(ttl)?,
            note: read_note(note)?,
        })
    }
}

impl NewCredit {
    pub fn read(body: &[u8], zone: &Zone) -> Result<Self, String> {
        #[derive(Deserialize)]
        #[serde(deny_unknown_fields)]
        struct Fields {
            amount: Json,
            note: Option<Json>,
        }
        let Fields { amount, note } = object(body)?;
        let amount = field("amount", &amount, |text| {
            let (sign, size) = text
                .strip_prefix(['-', '−'])
                .map_or((1, text), |size| (-1, size));
            match zone
                .unit()
                .read(&typed::amount(size, zone.unit()), parse_cost)
            {
                Ok(0) => Err("expected more or less than 0".to_owned()),
                Ok(size) => Ok(sign * size as i64),
                Err(why) => Err(why.to_string()),
            }
        })?;
        Ok(Self {
            amount,
            note: read_note(note)?,
        })
    }
}

/// For a write that needs no body.
pub fn note_in(body: &[u8]) -> Result<String, String> {
    #[derive(Deserialize)]
    #[serde(deny_unknown_fields)]
    struct Fields {
        note: Option<Json>,
    }
    read_note(if body.is_empty() {
        None
    } else {
        object::<Fields>(body)?.note
    })
}

fn object<T: DeserializeOwned>(body: &[u8]) -> Result<T, String> {
    if !body.starts_with(b"{") {
        return Err("The body is not a JSON object.".to_owned());
    }
    serde_json::from_slice(body).map_err(|error| format!("The body cannot be read: {error}."))
}

/// A number reads as its text would.
fn field<T>(
    name: &str,
    value: &Json,
    read: impl FnOnce(&str) -> Result<T, String>,
) -> Result<T, String> {
    let read = match value {
        Json::String(text) => read(text.trim()),
        Json::Number(number) => read(&number.as_f64().unwrap_or(f64::NAN).to_string()),
        _ => Err("expected text or a number".to_owned()),
    };
    read.map_err(|why| format!("The field \"{name}\" is invalid: {why}."))
}

/// A JSON number is in seconds.
fn read_ttl(ttl: Option<Json>) -> Result<Option<u64>, String> {
    let read = |ttl: Json| {
        let unit = if ttl.is_number() { "s" } else { "" };
        field("ttl", &ttl, |text| typed::time(&format!("{text}{unit}")))
    };
    ttl.map(read).transpose()
}

fn read_note(note: Option<Json>) -> Result<String, String> {
    match note {
        None => Ok(String::new()),
        Some(Json::String(note)) if note.len() <= MAX_NOTE => Ok(note),
        Some(_) => Err(format!(
            "The field \"note\" is invalid: expected text of up to {MAX_NOTE} bytes."
        )),
    }
}
