//! Overrides and credit: reading what an operator asks for, and finding what a key has been given.

use crate::config::{Allowance, Value, Zone};
use limit_id_limiter::{
    clock::DAY,
    keyval::{Credit, Keyval, KeyvalEntry, MAX_NOTE, Override, Replacement, Subject},
    lock::Process,
    rule::{Bucket, parse_at_once, parse_cost},
    units::duration,
};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value as Json;

pub const OFF: &str = "off";
pub const BLOCKED: &str = "blocked";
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
    /// Holds an [`Override`].
    pub replacement: Option<KeyvalEntry>,
    pub credit: u64,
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
        Given {
            replacement: live(Override::TOPIC),
            credit: credit_in(live(Credit::TOPIC).as_ref()),
        }
    }
}

pub fn credit_in(entry: Option<&KeyvalEntry>) -> u64 {
    entry
        .and_then(KeyvalEntry::read)
        .map_or(0, |Credit(amount)| amount)
}

impl Given {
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

pub struct NewCredit {
    pub amount: u64,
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
        let limit = field("limit", &limit, |text| match text {
            OFF | BLOCKED => Ok((text.to_owned(), None)),
            _ if text.len() > MAX_LIMIT_LENGTH => Err("it is too long".to_owned()),
            _ => match zone.allowance.replaced_by(text, unit) {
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
        let read_ttl = |text: &str| {
            let ttl = duration(text).filter(|ttl| (1..=3650 * DAY).contains(ttl));
            ttl.ok_or_else(|| "expected a time above 0 and up to 10y, such as 30m or 7d".to_owned())
        };
        Ok(Self {
            burst: burst
                .map(|it| field("burst", &it, read_burst))
                .transpose()?,
            ttl: ttl.map(|it| field("ttl", &it, read_ttl)).transpose()?,
            note: read_note(note)?,
            limit: limit.0,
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
            match zone.unit().read(text, parse_cost) {
                Ok(amount @ 1..) => Ok(amount),
                Err(why) if !text.starts_with('-') => Err(why.to_string()),
                _ => Err("expected more than 0".to_owned()),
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

fn read_note(note: Option<Json>) -> Result<String, String> {
    match note {
        None => Ok(String::new()),
        Some(Json::String(note)) if note.len() <= MAX_NOTE => Ok(note),
        Some(_) => Err(format!(
            "The field \"note\" is invalid: expected text of up to {MAX_NOTE} bytes."
        )),
    }
}
