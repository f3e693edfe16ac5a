//! What a call costs, and the most that it may cost.

use super::entry::{Entry, ITEMS, PARTS_OF_A_MILLIONTH, Terms, WHOLE};
use super::{DEFAULT, Price};
use crate::figures::TICKS_A_DOLLAR;
use crate::receipt::{Amounts, Item, Receipt, Served, Step};
use crate::{CacheLife, Format, Label, SearchSize, Service};
use limit_id_limiter::rule::MAX_COUNT;

const PARTS_OF_A_TICK: u128 = PARTS_OF_A_MILLIONTH * 1_000_000 / TICKS_A_DOLLAR as u128;
const UNKNOWN_MODEL: &str = "a model that the response names";

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Cost {
    /// Of a dollar, rounded up.
    pub millionths: u64,
    /// Something that the provider bills and the list has no price for, so that the cost may be too
    /// low. It is the member that would have the price, or words for it.
    pub unpriced: Option<&'static str>,
}

/// A cost that is not rounded yet.
#[derive(Clone, Copy, Default)]
struct Sum {
    parts: u128,
    unpriced: Option<&'static str>,
}

impl Sum {
    fn lacking(what: &'static str) -> Self {
        Self {
            parts: 0,
            unpriced: Some(what),
        }
    }

    fn plus(self, other: Self) -> Self {
        Self {
            parts: self.parts.saturating_add(other.parts),
            unpriced: self.unpriced.or(other.unpriced),
        }
    }

    /// `other` if they are equal.
    fn or_dearer(self, other: Self) -> Self {
        if self.parts > other.parts {
            self
        } else {
            other
        }
    }

    fn millionths(self) -> u64 {
        self.parts
            .div_ceil(PARTS_OF_A_MILLIONTH)
            .min(MAX_COUNT.into()) as u64
    }
}

/// What is the same for all steps of a call.
#[derive(Clone, Copy)]
struct Call<'c> {
    asked: &'c Service,
    served: Served,
    date: u64,
    /// False where only the most counts.
    may_be_off_peak: bool,
}

impl<'p> Price<'p> {
    /// `date` is in seconds since 1970.
    pub fn of(&self, receipt: &Receipt, service: &Service, date: u64) -> Cost {
        let asked = &self.service(service);
        let call = Call {
            asked,
            served: receipt.served,
            date,
            may_be_off_peak: true,
        };
        let whole = |entry| self.whole(entry, receipt, call);
        let named = Some(&receipt.own.model)
            .filter(|model| !model.is_empty() && **model != self.entry.name)
            .and_then(|model| self.entry_beside(model, self.format))
            .filter(|entry| !std::ptr::eq(*entry, self.entry) && entry.routed_output.is_none());
        let (mut sum, entry) = match named {
            // A router's own price is its fee.
            Some(entry) if self.is_router_to(entry) => {
                (whole(entry).plus(self.fee(receipt)), entry)
            }
            Some(entry) if self.is_default => (whole(entry), entry),
            Some(entry) => (whole(entry).or_dearer(whole(self.entry)), self.entry),
            None if self.entry.routed_output.is_some() => {
                let routed = self.default().map_or(Sum::lacking(UNKNOWN_MODEL), whole);
                (routed.plus(self.fee(receipt)), self.entry)
            }
            None => (whole(self.entry), self.entry),
        };
        // An estimate knows only text.
        if receipt.is_estimate && matches!(self.format, Format::Images | Format::Transcription) {
            sum = sum.plus(Sum::lacking("images or audio without a usage"));
        }
        if receipt.ticks > 0 && !receipt.is_estimate {
            // Any other list may be the operator's own, with a margin.
            let is_whole_bill = entry.states_its_bill() || self.entry.states_its_bill();
            let least = if is_whole_bill { 0 } else { sum.parts };
            let parts = least.max(u128::from(receipt.ticks) * PARTS_OF_A_TICK);
            sum = Sum {
                parts,
                unpriced: None,
            };
        }
        Cost {
            millionths: sum.millionths(),
            unpriced: sum.unpriced,
        }
    }

    /// The most that so much input and output may cost, in millionths of a dollar. More output never
    /// costs less.
    pub fn most(&self, input: u64, output: u64, service: &Service) -> u64 {
        let (entry, asked) = (self.entry, &self.service(service));
        let dearest = |items: &[(Item, bool)]| {
            let possible = items.iter().filter(|&&(_, is_possible)| is_possible);
            let price = |item| {
                entry.price(
                    item,
                    Terms {
                        input,
                        ..Terms::default()
                    },
                )
            };
            possible
                .map(|&(item, _)| item)
                .rev()
                .max_by_key(|&item| price(item))
                .unwrap_or(Item::Input)
        };
        let mut step = Step {
            input,
            ..Step::default()
        };
        step.amounts[dearest(&[
            (Item::Input, true),
            (
                Item::CacheWrite,
                asked.cache >= CacheLife::Minutes || entry.caches_unasked(),
            ),
            (Item::HourCacheWrite, asked.cache >= CacheLife::Hour),
            (Item::HalfDayCacheWrite, asked.cache >= CacheLife::HalfDay),
            (Item::AudioInput, self.format == Format::Transcription),
            (Item::ImageInput, self.format == Format::Images),
        ])] = input;
        step.amounts[dearest(&[
            (Item::Output, true),
            (Item::Reasoning, true),
            (Item::ImageOutput, true),
            (Item::AudioOutput, asked.speaks),
        ])] = output;
        self.add_fees(entry, &mut step.amounts);
        if asked.search.is_some() || entry.always_searches() {
            step.amounts[search_of(asked.search)] = 1;
        }
        let at = |date| {
            let call = Call {
                asked,
                served: Served::default(),
                date,
                may_be_off_peak: false,
            };
            self.step(entry, &step, call)
        };
        let sum = match entry.last_change() {
            0 => at(0),
            date => at(0).or_dearer(at(date)),
        };
        let routed = u128::from(entry.routed_output.unwrap_or(0)) * u128::from(output);
        sum.plus(Sum {
            parts: routed,
            unpriced: None,
        })
        .millionths()
    }

    fn service(&self, asked: &Service) -> Service {
        let region = if asked.region == Label::default() {
            self.region
        } else {
            asked.region
        };
        Service { region, ..*asked }
    }

    pub(super) fn default(&self) -> Option<&'p Entry> {
        self.list
            .named(DEFAULT)
            .filter(|entry| entry.covers(self.format))
    }

    /// Whatever it is called, a model whose output is free can only have passed the call on to one
    /// whose output is not.
    fn is_router_to(&self, named: &Entry) -> bool {
        let is_free = |entry: &Entry| entry.plain(Item::Output) == Some(0);
        self.entry.routed_output.is_some()
            || is_free(self.entry) && named.plain(Item::Output) > Some(0)
    }

    fn fee(&self, receipt: &Receipt) -> Sum {
        let price = self.entry.plain(Item::Input).unwrap_or(0);
        Sum {
            parts: u128::from(price) * u128::from(receipt.usage.input),
            unpriced: None,
        }
    }

    /// Those that no response states.
    fn add_fees(&self, entry: &Entry, amounts: &mut Amounts) {
        amounts[Item::Request] = entry.plain(Item::Request).is_some().into();
        if self.format == Format::Rerank && entry.plain(Item::Query).is_some() {
            amounts[Item::Query] = amounts[Item::Query].max(1);
        }
    }

    /// With `entry` for each step that names no model.
    fn whole(&self, entry: &Entry, receipt: &Receipt, call: Call<'_>) -> Sum {
        let mut own = receipt.own.clone();
        self.add_fees(entry, &mut own.amounts);
        add_medium(self.format, &mut own.amounts);

        // A chat completion does not say that it has searched.
        let has_searched = entry.always_searches()
            || call.served.search_size.is_some()
            || self.format == Format::Completions && call.asked.search.is_some();
        let mut searches = receipt.searches.unwrap_or(has_searched.into());
        if receipt.is_grounded && !entry.pays_each_query {
            searches = searches.min(1);
            own.amounts[Item::Maps] = own.amounts[Item::Maps].min(1);
        }
        own.amounts[search_of(call.served.search_size.or(call.asked.search))] = searches;

        let mut sum = self.step(entry, &own, call);
        for step in &receipt.steps {
            let is_named = !step.model.is_empty();
            let named = is_named.then(|| self.entry_beside(&step.model, self.format));
            sum = sum.plus(match named.flatten() {
                Some(named) => self.step(named, step, call),
                None if !is_named || step.model == own.model => self.step(entry, step, call),
                None => match self.default() {
                    Some(default) => self.step(default, step, call),
                    None => Sum::lacking(UNKNOWN_MODEL).plus(self.step(entry, step, call)),
                },
            });
        }
        if let Some(mut step) = receipt.image_tool.clone() {
            add_medium(Format::Images, &mut step.amounts);
            let nothing = Service::default();
            let plain = Call {
                asked: &nothing,
                served: Served::default(),
                ..call
            };
            let tool = self.entry_beside(&step.model, Format::Images);
            sum = sum.plus(tool.map_or(Sum::lacking(UNKNOWN_MODEL), |it| {
                self.step(it, &step, plain)
            }));
        }
        sum
    }

    /// A tier that only the request has named can raise a cost, and never lowers it.
    fn step(&self, entry: &Entry, step: &Step, call: Call<'_>) -> Sum {
        let in_tier = |tier| self.step_in_tier(entry, step, call, tier);
        match call.served.tier {
            None if call.asked.tier == Label::default() => in_tier(None),
            None => in_tier(None).or_dearer(in_tier(Some(call.asked.tier))),
            tier => in_tier(tier),
        }
    }

    fn step_in_tier(&self, entry: &Entry, step: &Step, call: Call<'_>, tier: Option<Label>) -> Sum {
        let [fast, priority, ultrafast] =
            ["fast", "priority", "ultrafast"].map(|it| Label::named(it.as_bytes()));
        // OpenAI has both names for one tier.
        let tier = tier.map(|it| {
            if it == fast && !entry.has_tier(fast) {
                priority
            } else {
                it
            }
        });
        let terms = Terms {
            input: step.input,
            tier,
            date: call.date,
            is_off_peak: call.may_be_off_peak && entry.is_off_peak(call.date),
        };
        let (mut tokens, mut fees) = (Sum::default(), Sum::default());
        let mut last = None;
        for &(member, item) in &ITEMS {
            // An item's second name follows its first.
            if last.replace(item) == Some(item) || step.amounts[item] == 0 {
                continue;
            }
            let own = entry
                .price(item, terms)
                .or_else(|| self.shared_fee(entry, item));
            let price = own.or_else(|| {
                stand_ins(item)
                    .iter()
                    .find_map(|&it| entry.price(it, terms))
            });
            let is_unpriced = price.is_none() || own.is_none() && may_cost_more(item);
            let sum = if item.is_fee() {
                &mut fees
            } else {
                &mut tokens
            };
            *sum = sum.plus(Sum {
                parts: u128::from(step.amounts[item]) * u128::from(price.unwrap_or(0)),
                unpriced: is_unpriced.then_some(member),
            });
        }
        if tier.is_some_and(|it| [priority, ultrafast].contains(&it) && !entry.has_tier(it)) {
            tokens = tokens.plus(Sum::lacking("the service tier"));
        }

        let speed = if call.served.is_fast.unwrap_or(call.asked.is_fast) {
            entry.factor(fast)
        } else {
            Some(WHOLE)
        };
        if speed.is_none() {
            tokens = tokens.plus(Sum::lacking("the speed"));
        }
        let is_regional = ![Label::default(), Label::named(b"global")].contains(&call.asked.region);
        let region = entry
            .factor(call.served.region.unwrap_or(call.asked.region))
            .or(entry.regional_factor.filter(|_| is_regional));
        for factor in [speed, region]
            .into_iter()
            .flatten()
            .filter(|&it| it != WHOLE)
        {
            tokens.parts = tokens.parts.saturating_mul(factor.into()) / u128::from(WHOLE);
        }
        tokens.plus(fees)
    }

    /// The list has the price of a container as a model of its own.
    fn shared_fee(&self, entry: &Entry, item: Item) -> Option<u64> {
        if item != Item::CodeSession {
            return None;
        }
        self.list
            .named(&format!("{}/container", entry.provider))?
            .plain(item)
    }
}

/// A response of these formats need not say that its tokens are not text.
fn add_medium(format: Format, amounts: &mut Amounts) {
    match format {
        Format::Images if amounts[Item::ImageOutput] == 0 => {
            amounts.move_all(Item::Output, Item::ImageOutput)
        }
        Format::Transcription if amounts[Item::AudioInput] == 0 => {
            amounts.move_all(Item::Input, Item::AudioInput)
        }
        _ => {}
    }
}

fn search_of(size: Option<SearchSize>) -> Item {
    match size.unwrap_or_default() {
        SearchSize::Low => Item::SmallSearch,
        SearchSize::Medium => Item::Search,
        SearchSize::High => Item::LargeSearch,
    }
}

/// What an item without a price is charged as: the first of these that has one.
fn stand_ins(item: Item) -> &'static [Item] {
    use Item::*;
    match item {
        CacheRead | CacheWrite | AudioInput | ImageInput | VideoInput => &[Input],
        ExplicitCacheRead | CachedAudio | CachedImage => &[CacheRead, Input],
        HourCacheWrite | HalfDayCacheWrite => &[CacheWrite, Input],
        Output | Reasoning | AudioOutput | ImageOutput | VideoOutput => {
            &[Output, ImageOutput, AudioOutput]
        }
        SmallSearch | LargeSearch => &[Search],
        _ => &[],
    }
}

/// Whether providers bill more for it than for its stand-in.
fn may_cost_more(item: Item) -> bool {
    use Item::*;
    matches!(
        item,
        CacheWrite
            | HourCacheWrite
            | HalfDayCacheWrite
            | AudioInput
            | AudioOutput
            | ImageOutput
            | VideoOutput
    )
}
