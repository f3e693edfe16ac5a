//! One model's prices, as the list has them.

use super::DEFAULT;
use super::off_peak::Window;
use crate::receipt::Item;
use crate::{Format, Label};
use limit_id_identity::Escaped;
use serde_json::{Map, Value};
use std::collections::HashMap;

/// Prices are kept in whole billionths of a millionth of a dollar, so that a sum is exact before it
/// is rounded.
pub const PARTS_OF_A_MILLIONTH: u128 = 1_000_000_000;
/// A factor of 1.
pub const WHOLE: u64 = 10_000;
/// Dollars a token.
const MAX_PRICE: f64 = 1000.0;

/// How the names of prices start. The first that matches counts.
pub const ITEMS: [(&str, Item); 29] = [
    ("cache_read_input_token_cost", Item::CacheRead),
    ("input_cost_per_token_cache_hit", Item::CacheRead),
    ("input_cost_per_token", Item::Input),
    ("output_cost_per_token", Item::Output),
    (
        "cache_creation_input_token_cost_above_1hr",
        Item::HourCacheWrite,
    ),
    (
        "cache_creation_input_token_cost_above_12hr",
        Item::HalfDayCacheWrite,
    ),
    ("cache_creation_input_token_cost", Item::CacheWrite),
    (
        "explicit_cache_read_input_token_cost",
        Item::ExplicitCacheRead,
    ),
    ("input_cost_per_audio_token", Item::AudioInput),
    ("input_cost_per_image_token", Item::ImageInput),
    ("input_cost_per_video_token", Item::VideoInput),
    ("cache_read_input_audio_token_cost", Item::CachedAudio),
    ("cache_read_input_image_token_cost", Item::CachedImage),
    ("output_cost_per_audio_token", Item::AudioOutput),
    ("output_cost_per_image_token", Item::ImageOutput),
    ("output_cost_per_video_token", Item::VideoOutput),
    ("output_cost_per_reasoning_token", Item::Reasoning),
    ("citation_cost_per_token", Item::Citation),
    ("input_cost_per_second", Item::AudioSecond),
    ("input_cost_per_image", Item::InputImage),
    ("input_cost_per_request", Item::Request),
    ("input_cost_per_query", Item::Query),
    ("search_context_cost_per_query", Item::Search),
    ("search_context_size_low", Item::SmallSearch),
    ("search_context_size_high", Item::LargeSearch),
    ("google_maps_grounding_cost_per_query", Item::Maps),
    (PER_THOUSAND, Item::FileSearch),
    ("code_interpreter_cost_per_session", Item::CodeSession),
    ("a tool's fee", Item::OtherTool),
];
const PER_THOUSAND: &str = "file_search_cost_per_1k_calls";

#[derive(Clone, Copy, PartialEq, Eq)]
struct Tariff {
    item: Item,
    /// It holds for a call with at least so much input,
    from: u64,
    /// in this tier alone,
    tier: Option<Label>,
    /// from this date on, in seconds since 1970,
    since: u64,
    /// and only in the entry's cheap hours.
    is_off_peak: bool,
    parts: u64,
}

const PLAIN: Tariff = Tariff {
    item: Item::Input,
    from: 0,
    tier: None,
    since: 0,
    is_off_peak: false,
    parts: 0,
};

/// What picks one of an item's prices.
#[derive(Clone, Copy, Default)]
pub struct Terms {
    pub input: u64,
    pub tier: Option<Label>,
    pub date: u64,
    pub is_off_peak: bool,
}

#[derive(Default)]
pub struct Entry {
    pub name: String,
    pub provider: String,
    tariffs: Vec<Tariff>,
    off_peak: Vec<Window>,
    /// For `fast`, and for regions.
    factors: Vec<(Label, u64)>,
    /// For any of Vertex's locations but `global`.
    pub regional_factor: Option<u64>,
    /// Older Gemini models pay once for all the searches of a call.
    pub pays_each_query: bool,
    /// Whether it has any member that names a cost, even one that no response can tell.
    has_prices: bool,
    /// For a router: the dearest output of the models that it may pick.
    pub routed_output: Option<u64>,
    pub max_input_tokens: Option<u64>,
    pub max_output_tokens: Option<u64>,
}

impl Entry {
    pub fn parse(name: &str, value: &Value) -> Result<Self, String> {
        let members = value.as_object().ok_or("is not an object")?;
        let tokens = |name| Some(value[name].as_f64()? as u64).filter(|&count| count > 0);
        let mut entry = Self {
            name: name.to_owned(),
            provider: value["litellm_provider"]
                .as_str()
                .unwrap_or_default()
                .to_owned(),
            off_peak: Window::all_in(&value["off_peak_pricing"]),
            factors: factors(members),
            regional_factor: factor(&value["regional_endpoint_uplift_multiplier"]),
            pays_each_query: value["web_search_billing_unit"] == "per_query",
            has_prices: members
                .keys()
                .any(|name| name.contains("cost") || name == "tiered_pricing"),
            max_input_tokens: tokens("max_input_tokens"),
            max_output_tokens: tokens("max_output_tokens"),
            ..Self::default()
        };
        entry.add(members, PLAIN)?;
        entry.add_steps(&value["tiered_pricing"])?;
        if let Some(prices) = value["off_peak_pricing"].as_object() {
            entry.add(
                prices,
                Tariff {
                    is_off_peak: true,
                    ..PLAIN
                },
            )?;
        }
        for change in value["scheduled_pricing"].as_array().into_iter().flatten() {
            let date = change["effective_at"]
                .as_str()
                .and_then(|it| it.parse::<jiff::Timestamp>().ok());
            if let Some((prices, date)) = change.as_object().zip(date) {
                entry.add(
                    prices,
                    Tariff {
                        since: date.as_second().max(0) as u64,
                        ..PLAIN
                    },
                )?;
            }
        }
        // The list leaves out the discount that Fireworks gives on all its models.
        if let (Some(input), None) = (entry.plain(Item::Input), entry.plain(Item::CacheRead))
            && entry.provider == "fireworks_ai"
        {
            entry.tariffs.push(Tariff {
                item: Item::CacheRead,
                parts: input / 2,
                ..PLAIN
            });
        }
        let model = name.rsplit('/').next().unwrap_or(name);
        if (model.contains("router") || model == "auto")
            && entry.plain(Item::Output).unwrap_or(0) == 0
        {
            entry.routed_output = Some(0);
        }
        entry.tariffs.shrink_to_fit();
        Ok(entry)
    }

    fn add_steps(&mut self, steps: &Value) -> Result<(), String> {
        const BAD: &str =
            "needs a list in \"tiered_pricing\", each with a \"range\" of two numbers";
        if steps.is_null() {
            return Ok(());
        }
        for step in steps.as_array().ok_or(BAD)? {
            let prices = step.as_object().ok_or(BAD)?;
            if prices.contains_key("input_cost_per_token") {
                let above = step["range"][0].as_f64().ok_or(BAD)? as u64;
                let from = above.saturating_add((above > 0).into());
                self.add(prices, Tariff { from, ..PLAIN })?;
            }
        }
        Ok(())
    }

    fn add(&mut self, members: &Map<String, Value>, terms: Tariff) -> Result<(), String> {
        for (name, value) in members.iter().filter(|(_, value)| !value.is_null()) {
            let Some(tariff) = self.tariff_named(name, terms) else {
                continue;
            };
            let mut value = value;
            if let (Item::Search, Some(sizes)) = (tariff.item, value.as_object()) {
                self.add(sizes, terms)?;
                value = &value["search_context_size_medium"];
            }
            let unit = if name == PER_THOUSAND { 1e3 } else { 1e6 };
            match value
                .as_f64()
                .filter(|dollars| (0.0..=MAX_PRICE).contains(dollars))
            {
                Some(dollars) => self.tariffs.push(Tariff {
                    parts: (dollars * unit * PARTS_OF_A_MILLIONTH as f64).round() as u64,
                    ..tariff
                }),
                // Any other is then missing, which shows once a call needs it.
                None if tariff.item as u8 > Item::HalfDayCacheWrite as u8 => {}
                None => {
                    return Err(format!(
                        "needs a number from 0 to {MAX_PRICE} in \"{}\": the dollars for one token",
                        Escaped(name.as_bytes())
                    ));
                }
            }
        }
        Ok(())
    }

    /// From a name such as `input_cost_per_token_above_200k_tokens_priority`, and without its
    /// price.
    fn tariff_named(&self, name: &str, mut terms: Tariff) -> Option<Tariff> {
        let (item, mut rest) = ITEMS
            .iter()
            .find_map(|&(start, item)| Some((item, name.strip_prefix(start)?)))?;
        if let Some((thousands, after)) = rest
            .strip_prefix("_above_")
            .and_then(|rest| rest.split_once("k_tokens"))
        {
            // xAI's start at the figure itself.
            terms.from = u64::from(thousands.parse::<u32>().ok()?) * 1000
                + u64::from(self.provider != "xai");
            rest = after;
        }
        if !rest.is_empty() {
            terms.tier = Some(Label::named(rest.strip_prefix('_')?.as_bytes()));
        }
        Some(Tariff { item, ..terms })
    }

    /// A router may pick any model of its provider, or one that only `default` prices.
    pub fn find_routed_prices(entries: &mut [Self]) {
        let mut dearest = HashMap::<String, u64>::new();
        let mut default = 0;
        for entry in entries.iter() {
            let output = entry.plain(Item::Output).unwrap_or(0);
            let most = dearest.entry(entry.provider.clone()).or_default();
            *most = output.max(*most);
            if entry.name == DEFAULT {
                default = output;
            }
        }
        for entry in entries {
            if let Some(routed) = &mut entry.routed_output {
                *routed = dearest[&entry.provider].max(default);
            }
        }
    }

    pub fn has_prices(&self) -> bool {
        self.has_prices
    }

    pub fn is_free(&self) -> bool {
        self.tariffs.iter().all(|tariff| tariff.parts == 0)
    }

    /// In the prices of text.
    pub fn costs_as(&self, other: &Self) -> bool {
        let is_for_text = |tariff: &&Tariff| tariff.item as u8 <= Item::HalfDayCacheWrite as u8;
        self.tariffs
            .iter()
            .filter(is_for_text)
            .eq(other.tariffs.iter().filter(is_for_text))
    }

    /// Whether it can price a call of that format by its tokens.
    pub fn covers(&self, format: Format) -> bool {
        let has = |item| self.plain(item).is_some();
        let charges = |item| self.plain(item) > Some(0);
        match format {
            Format::Embeddings => has(Item::Input),
            Format::Rerank => has(Item::Input) || has(Item::Query),
            Format::Images => has(Item::ImageOutput) || has(Item::Input) && has(Item::Output),
            Format::Transcription if charges(Item::AudioSecond) => {
                charges(Item::Input) || charges(Item::AudioInput)
            }
            Format::Transcription => has(Item::Input) || has(Item::AudioInput),
            _ if self.routed_output.is_some() => true,
            _ => {
                has(Item::Input)
                    && [Item::Output, Item::ImageOutput, Item::AudioOutput]
                        .into_iter()
                        .any(has)
            }
        }
    }

    /// Whether the cost that its responses state is the whole bill.
    pub fn states_its_bill(&self) -> bool {
        matches!(&self.provider[..], "openrouter" | "xai" | "perplexity")
    }

    /// Whether it writes to its cache, and bills that, with no request for it.
    pub fn caches_unasked(&self) -> bool {
        matches!(&self.provider[..], "openai" | "azure")
    }

    /// Whether each call searches the web.
    pub fn always_searches(&self) -> bool {
        self.plain(Item::Search).is_some()
            && (self.name.contains("-search") || self.name.contains("sonar"))
    }

    pub fn is_off_peak(&self, date: u64) -> bool {
        self.off_peak.iter().any(|window| window.holds_at(date))
    }

    pub fn has_tier(&self, tier: Label) -> bool {
        self.tariffs.iter().any(|tariff| tariff.tier == Some(tier))
    }

    /// The date of the last change that it announces, or 0.
    pub fn last_change(&self) -> u64 {
        self.tariffs
            .iter()
            .map(|tariff| tariff.since)
            .max()
            .unwrap_or(0)
    }

    pub fn factor(&self, name: Label) -> Option<u64> {
        self.factors
            .iter()
            .find(|(its, _)| *its == name)
            .map(|&(_, factor)| factor)
    }

    pub fn plain(&self, item: Item) -> Option<u64> {
        self.price(item, Terms::default())
    }

    /// The item's own, in parts.
    pub fn price(&self, item: Item, terms: Terms) -> Option<u64> {
        let own = self.tariff(item, terms)?;
        // A list that repeats the price of output for reasoning does not repeat its tiers.
        if item == Item::Reasoning
            && let Some(output) = self.tariff(Item::Output, terms)
            && output.rank() > own.rank()
        {
            return Some(output.parts);
        }
        Some(own.parts)
    }

    fn tariff(&self, item: Item, terms: Terms) -> Option<&Tariff> {
        let holds = |tariff: &&Tariff| {
            tariff.item == item
                && terms.input >= tariff.from
                && (tariff.tier.is_none() || tariff.tier == terms.tier)
                && terms.date >= tariff.since
                && (terms.is_off_peak || !tariff.is_off_peak)
        };
        self.tariffs
            .iter()
            .filter(holds)
            .max_by_key(|tariff| tariff.rank())
    }
}

impl Tariff {
    /// Of those that hold, the highest counts.
    fn rank(&self) -> (bool, u64, bool, u64) {
        (self.is_off_peak, self.from, self.tier.is_some(), self.since)
    }
}

/// A client picks its region, so none may lower a price.
fn factor(value: &Value) -> Option<u64> {
    let factor = value
        .as_f64()
        .filter(|factor| (1.0..=1000.0).contains(factor))?;
    Some((factor * WHOLE as f64).round() as u64)
}

fn factors(members: &Map<String, Value>) -> Vec<(Label, u64)> {
    let of_regions = members.iter().filter_map(|(name, value)| {
        let region = name.strip_prefix("regional_processing_uplift_multiplier_");
        Some((region.or(name.strip_suffix("_uplift_multiplier"))?, value))
    });
    let specific = members
        .get("provider_specific_entry")
        .and_then(Value::as_object);
    let specific = specific
        .into_iter()
        .flatten()
        .map(|(name, value)| (&name[..], value));
    of_regions
        .chain(specific)
        .filter_map(|(name, value)| Some((Label::named(name.as_bytes()), factor(value)?)))
        .collect()
}
