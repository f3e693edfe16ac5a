//! A list of prices, in the format of LiteLLM's `model_prices_and_context_window.json`, and which of
//! its entries a model has.

mod cost;
mod entry;
mod off_peak;

pub use cost::Cost;

use crate::{Format, Label};
use entry::Entry;
use limit_id_identity::{Escaped, body::text_of};
use serde_json::{Map, Value};
use std::collections::HashMap;
use std::rc::Rc;

const DEFAULT: &str = "default";
/// So that a circle of them ends.
const MAX_ALIASES: usize = 8;

#[derive(Default)]
pub struct Prices {
    /// An alias has the entry of the model that it stands for.
    by_name: HashMap<String, Rc<Entry>>,
    /// The names that start with `PROVIDER/`, by what follows that.
    by_model: HashMap<String, Vec<String>>,
}

/// The price of the model that a call asks for. Its response may name others of the same list.
#[derive(Clone, Copy)]
pub struct Price<'p> {
    /// The model's whole context.
    pub max_input_tokens: Option<u64>,
    pub max_output_tokens: Option<u64>,
    entry: &'p Entry,
    is_default: bool,
    list: &'p Prices,
    format: Format,
    provider: Option<&'p str>,
    region: Label,
}

impl Prices {
    pub fn parse(file: &[u8]) -> Result<Self, String> {
        let text = text_of(file).map_err(|_| "it is UTF-16: save it as UTF-8")?;
        let mut members: Map<String, Value> = serde_json::from_slice(text).map_err(|error| {
            format!("it is not a JSON object with an entry for each model: {error}")
        })?;
        // That entry describes the format.
        members.remove("sample_spec");
        let mut entries = members
            .iter()
            .map(|(name, entry)| {
                Entry::parse(name, entry)
                    .map_err(|why| format!("the entry \"{}\" {why}", Escaped(name.as_bytes())))
            })
            .collect::<Result<Vec<_>, _>>()?;
        if !entries.iter().any(|entry| entry.covers(Format::Embeddings)) {
            return Err("no entry has an \"input_cost_per_token\"".into());
        }
        Entry::find_routed_prices(&mut entries);

        let mut prices = Self::default();
        for entry in entries {
            let name = entry.name.clone();
            if let Some((_, model)) = name.split_once('/') {
                let names = prices.by_model.entry(model.to_owned()).or_default();
                names.push(name.clone());
            }
            prices.by_name.insert(name, Rc::new(entry));
        }
        for name in members.keys() {
            let aliases = std::iter::successors(Some(&name[..]), |name| {
                members.get(*name)?.get("alias_of")?.as_str()
            });
            let priced = aliases
                .take(MAX_ALIASES)
                .find_map(|name| prices.by_name.get(name).filter(|entry| entry.has_prices()));
            if let Some(entry) = priced.filter(|entry| entry.name != *name).cloned() {
                prices.by_name.insert(name.clone(), entry);
            }
        }
        Ok(prices)
    }

    /// The model's own entry, or else `default`.
    pub fn find<'p>(
        &'p self,
        model: &str,
        format: Format,
        provider: Option<&'p str>,
    ) -> Option<Price<'p>> {
        let covers = |entry: &Entry| entry.covers(format);
        let own = self.entry(model, format, provider, covers);
        let entry = own.or_else(|| self.named(DEFAULT).filter(|entry| covers(entry)))?;
        Some(Price {
            max_input_tokens: entry.max_input_tokens,
            max_output_tokens: entry.max_output_tokens,
            entry,
            is_default: own.is_none(),
            list: self,
            format,
            provider,
            region: Label::default(),
        })
    }

    /// Whether the list prices the model only by the image or the second, which no response tells.
    pub fn is_billed_without_tokens(
        &self,
        model: &str,
        format: Format,
        provider: Option<&str>,
    ) -> bool {
        matches!(
            format,
            Format::Images | Format::Transcription | Format::Rerank
        ) && self
            .entry(model, format, provider, |entry| entry.covers(format))
            .is_none()
            && self
                .entry(model, format, provider, Entry::has_prices)
                .is_some()
    }

    fn named(&self, name: &str) -> Option<&Entry> {
        self.by_name.get(name).map(Rc::as_ref)
    }

    /// As `PROVIDER/NAME` for the operator's provider; else by the name alone; else for the
    /// provider that the format tells, or for any if all agree.
    fn entry(
        &self,
        model: &str,
        format: Format,
        provider: Option<&str>,
        fits: impl Fn(&Entry) -> bool,
    ) -> Option<&Entry> {
        let model = model.strip_prefix("models/").unwrap_or(model);
        let base = match model.split_once(':') {
            // A model that OpenAI has tuned is `ft:BASE:OWNER:…`.
            Some(("ft", _)) => model
                .match_indices(':')
                .nth(1)
                .map(|(end, _)| &model[..end]),
            Some(("arn", _)) => model.rsplit('/').next(),
            _ => None,
        };
        let named = |name: &str| self.named(name).filter(|entry| fits(entry));
        let of = |provider: &str| named(&format!("{provider}/{model}"));
        let unstated = || match format {
            _ if provider.is_some() => None,
            Format::Gemini => of("gemini"),
            Format::Ollama => of("ollama"),
            _ => {
                let mut known = self
                    .by_model
                    .get(model)?
                    .iter()
                    .filter_map(|name| named(name));
                // Or naming a model that is free elsewhere would get this server's for nothing.
                known.next().filter(|first| {
                    !(first.covers(format) && first.is_free())
                        && known.all(|other| other.costs_as(first))
                })
            }
        };
        provider
            .and_then(of)
            .or_else(|| named(model))
            .or_else(|| named(base?))
            .or_else(unstated)
    }
}

impl<'p> Price<'p> {
    /// For calls that name no region of their own.
    pub fn in_region(self, region: Label) -> Self {
        Self { region, ..self }
    }

    /// The name of its entry.
    pub fn name(&self) -> &'p str {
        &self.entry.name
    }

    /// The price of a fallback or of a tool's model: its own, or else `default`.
    pub fn of_other(&self, model: &str) -> Option<Self> {
        let own = self
            .entry_beside(model, self.format)
            .or_else(|| self.entry_beside(model, Format::Images));
        let entry = own.or_else(|| self.default())?;
        Some(Self {
            max_input_tokens: entry.max_input_tokens,
            max_output_tokens: entry.max_output_tokens,
            entry,
            is_default: own.is_none(),
            ..*self
        })
    }

    /// The entry of a model that the response names. It has no prefix there, so that of the
    /// requested model comes first, as in `azure/` or `us.anthropic.`.
    fn entry_beside(&self, model: &str, format: Format) -> Option<&'p Entry> {
        let (list, asked) = (self.list, &self.entry.name);
        let covers = |entry: &Entry| entry.covers(format);
        // Bedrock adds a version.
        if asked.contains(&format!(".{model}-v")) {
            return Some(self.entry);
        }
        let find = |model: &str| {
            asked
                .rmatch_indices(['/', '.'])
                .find_map(|(end, _)| {
                    list.named(&format!("{}{model}", &asked[..=end]))
                        .filter(|it| covers(it))
                })
                .or_else(|| list.entry(model, format, self.provider, covers))
        };
        find(model).or_else(|| find(without_date(model)?))
    }
}

/// For a name that ends as in `-2025-08-07` or `-20250807`.
fn without_date(model: &str) -> Option<&str> {
    let (name, date) = model.rsplit_once("-20")?;
    let digits = date.bytes().filter(|&byte| byte != b'-');
    (digits.clone().all(|byte| byte.is_ascii_digit()) && digits.count() == 6).then_some(name)
}
