//! What tokens cost, from a file in the format of LiteLLM's `model_prices_and_context_window.json`.

use crate::{CacheLife, Format, Service, Tier, Usage};
use limit_id_identity::{Escaped, body::text_of};
use limit_id_limiter::rule::MAX_COUNT;
use serde_json::{Map, Value};
use std::collections::HashMap;

/// Prices are kept in whole billionths of a millionth of a dollar, so that a sum is exact before it
/// is rounded.
const PARTS_OF_A_MILLIONTH: u128 = 1_000_000_000;
/// Dollars a token.
const MAX_PRICE: f64 = 1000.0;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Item {
    Input,
    Output,
    CacheRead,
    CacheWrite,
    LongCacheWrite,
}

/// How the names of prices start. The first that matches counts.
const ITEMS: [(&str, Item); 6] = [
    ("input_cost_per_token_cache_hit", Item::CacheRead),
    ("input_cost_per_token", Item::Input),
    ("output_cost_per_token", Item::Output),
    ("cache_read_input_token_cost", Item::CacheRead),
    (
        "cache_creation_input_token_cost_above_1hr",
        Item::LongCacheWrite,
    ),
    ("cache_creation_input_token_cost", Item::CacheWrite),
];

#[derive(PartialEq, Eq)]
struct Tariff {
    item: Item,
    /// It holds for a call with at least so much input.
    from: u64,
    tier: Option<Tier>,
    parts: u64,
}

/// One model's prices.
#[derive(Default, PartialEq, Eq)]
pub struct Price {
    tariffs: Vec<Tariff>,
    /// The model's whole context.
    pub max_input_tokens: Option<u64>,
    pub max_output_tokens: Option<u64>,
}

#[derive(Default)]
pub struct Prices {
    by_name: HashMap<String, Price>,
    /// The names that start with `PROVIDER/`, by what follows that.
    by_model: HashMap<String, Vec<String>>,
}

impl Prices {
    pub fn parse(file: &[u8]) -> Result<Self, String> {
        let text = text_of(file).map_err(|_| "it is UTF-16: save it as UTF-8")?;
        let entries: Map<String, Value> = serde_json::from_slice(text).map_err(|error| {
            format!("it is not a JSON object with an entry for each model: {error}")
        })?;
        let mut prices = Self::default();
        // That entry describes the format.
        for (name, entry) in entries
            .into_iter()
            .filter(|(name, _)| name != "sample_spec")
        {
            let price = Price::parse(&entry)
                .map_err(|why| format!("the entry \"{}\" {why}", Escaped(name.as_bytes())))?;
            if let Some((_, model)) = name.split_once('/') {
                prices
                    .by_model
                    .entry(model.to_owned())
                    .or_default()
                    .push(name.clone());
            }
            prices.by_name.insert(name, price);
        }
        let is_of_use = prices
            .by_name
            .values()
            .any(|price| price.covers(Format::Embeddings));
        if is_of_use {
            Ok(prices)
        } else {
            Err("no entry has an \"input_cost_per_token\"".into())
        }
    }

    /// As `PROVIDER/NAME` for the operator's provider; else by the name alone; else for the
    /// provider that the format tells, or for any if all agree; else `default`.
    pub fn find(&self, model: &str, format: Format, provider: Option<&str>) -> Option<&Price> {
        let model = model.strip_prefix("models/").unwrap_or(model);
        // A model that OpenAI has tuned is `ft:BASE:OWNER:…`.
        let base = model
            .match_indices(':')
            .nth(1)
            .filter(|_| model.starts_with("ft:"))
            .map(|(end, _)| &model[..end]);
        let named = |name: &str| self.by_name.get(name).filter(|price| price.covers(format));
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
                    first.tariffs.iter().any(|tariff| tariff.parts > 0)
                        && known.all(|other| other.tariffs == first.tariffs)
                })
            }
        };
        provider
            .and_then(of)
            .or_else(|| named(model))
            .or_else(|| named(base?))
            .or_else(unstated)
            .or_else(|| named("default"))
    }
}

impl Price {
    fn parse(entry: &Value) -> Result<Self, String> {
        let entry = entry.as_object().ok_or("is not an object")?;
        let tokens = |name| Some(entry.get(name)?.as_f64()? as u64).filter(|&count| count > 0);
        let mut price = Self {
            tariffs: Vec::new(),
            max_input_tokens: tokens("max_input_tokens"),
            max_output_tokens: tokens("max_output_tokens"),
        };
        price.add(entry, 0)?;
        let bad_steps = || {
            "needs a list in \"tiered_pricing\", each with a \"range\" of two numbers".to_owned()
        };
        let Some(steps) = entry.get("tiered_pricing").filter(|steps| !steps.is_null()) else {
            return Ok(price);
        };
        for step in steps.as_array().ok_or_else(bad_steps)? {
            let step = step.as_object().ok_or_else(bad_steps)?;
            if step.contains_key("input_cost_per_token") {
                let above = step
                    .get("range")
                    .and_then(|range| range[0].as_f64())
                    .ok_or_else(bad_steps)? as u64;
                price.add(step, above.saturating_add((above > 0).into()))?;
            }
        }
        Ok(price)
    }

    fn add(&mut self, members: &Map<String, Value>, from: u64) -> Result<(), String> {
        for (name, value) in members.iter().filter(|(_, value)| !value.is_null()) {
            let Some(tariff) = Tariff::named(name, from) else {
                continue;
            };
            let dollars = value
                .as_f64()
                .filter(|dollars| (0.0..=MAX_PRICE).contains(dollars))
                .ok_or_else(|| {
                    format!(
                        "needs a number from 0 to {MAX_PRICE} in \"{}\": the dollars for one token",
                        Escaped(name.as_bytes())
                    )
                })?;
            self.tariffs.push(Tariff {
                parts: (dollars * 1e6 * PARTS_OF_A_MILLIONTH as f64).round() as u64,
                ..tariff
            });
        }
        Ok(())
    }

    fn covers(&self, format: Format) -> bool {
        let has = |item| self.find(item, 0, None).is_some();
        has(Item::Input)
            && (has(Item::Output) || matches!(format, Format::Embeddings | Format::Rerank))
    }

    fn find(&self, item: Item, input: u64, tier: Option<Tier>) -> Option<u64> {
        let holds = |tariff: &&Tariff| {
            tariff.item == item
                && input >= tariff.from
                && (tariff.tier.is_none() || tariff.tier == tier)
        };
        self.tariffs
            .iter()
            .filter(holds)
            .max_by_key(|tariff| (tariff.from, tariff.tier.is_some()))
            .map(|tariff| tariff.parts)
    }

    /// In millionths of a dollar, rounded up. A tier that only the request has named can raise it,
    /// and never lowers it.
    pub fn of(&self, usage: &Usage, asked: Tier) -> u64 {
        match usage.tier {
            None => self
                .in_tier(usage, None)
                .max(self.in_tier(usage, Some(asked))),
            tier => self.in_tier(usage, tier),
        }
    }

    /// The most that so much input and output may cost. More output never costs less.
    pub fn most(&self, input: u64, output: u64, service: &Service) -> u64 {
        let written = |life| if service.cache >= life { input } else { 0 };
        let plain = Usage {
            input,
            output,
            ..Usage::default()
        };
        let cached = Usage {
            cache_writes: written(CacheLife::Minutes),
            long_cache_writes: written(CacheLife::Hour),
            ..plain
        };
        self.of(&plain, service.tier)
            .max(self.of(&cached, service.tier))
    }

    fn in_tier(&self, usage: &Usage, tier: Option<Tier>) -> u64 {
        let price = |item| self.find(item, usage.input, tier);
        let input = price(Item::Input).unwrap_or(0);
        let write = price(Item::CacheWrite).unwrap_or(input);
        let amounts = [
            (
                usage
                    .input
                    .saturating_sub(usage.cache_reads + usage.cache_writes),
                input,
            ),
            (usage.cache_reads, price(Item::CacheRead).unwrap_or(input)),
            (
                usage.cache_writes.saturating_sub(usage.long_cache_writes),
                write,
            ),
            (
                usage.long_cache_writes,
                price(Item::LongCacheWrite).unwrap_or(write),
            ),
            (usage.output, price(Item::Output).unwrap_or(0)),
        ];
        let parts: u128 = amounts
            .into_iter()
            .map(|(tokens, parts)| u128::from(tokens) * u128::from(parts))
            .sum();
        parts.div_ceil(PARTS_OF_A_MILLIONTH).min(MAX_COUNT.into()) as u64
    }
}

impl Tariff {
    /// From a name such as `input_cost_per_token_above_200k_tokens_priority`, and without its
    /// price.
    fn named(name: &str, mut from: u64) -> Option<Self> {
        let (item, mut rest) = ITEMS
            .into_iter()
            .find_map(|(start, item)| Some((item, name.strip_prefix(start)?)))?;
        if let Some((thousands, after)) = rest
            .strip_prefix("_above_")
            .and_then(|rest| rest.split_once("k_tokens"))
        {
            from = u64::from(thousands.parse::<u32>().ok()?) * 1000 + 1;
            rest = after;
        }
        let tier = if rest.is_empty() {
            None
        } else {
            Some(Tier::named(rest.strip_prefix('_')?.as_bytes()))
        };
        Some(Self {
            item,
            from,
            tier,
            parts: 0,
        })
    }
}
