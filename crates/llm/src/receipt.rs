//! All that a response says about its bill.

use crate::{Label, SearchSize, Usage};
use std::ops::{Index, IndexMut};

/// Something that has a price.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Item {
    Input,
    Output,
    CacheRead,
    CacheWrite,
    HourCacheWrite,
    HalfDayCacheWrite,
    ExplicitCacheRead,
    AudioInput,
    ImageInput,
    VideoInput,
    CachedAudio,
    CachedImage,
    AudioOutput,
    ImageOutput,
    VideoOutput,
    Reasoning,
    // The rest are fees, which no speed or region raises.
    Citation,
    AudioSecond,
    InputImage,
    Request,
    Query,
    SmallSearch,
    Search,
    LargeSearch,
    Maps,
    FileSearch,
    CodeSession,
    /// No list has a price for it.
    OtherTool,
}

impl Item {
    pub fn is_fee(self) -> bool {
        self as u8 >= Self::Citation as u8
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Amounts([u64; Item::OtherTool as usize + 1]);

impl Amounts {
    /// Gives each of the `parts` what it claims of `total`, as far as that goes, and the rest to
    /// `rest`.
    pub fn split(&mut self, mut total: u64, parts: &[(Item, u64)], rest: Item) {
        for &(item, claimed) in parts {
            self[item] = claimed.min(total);
            total -= self[item];
        }
        self[rest] = total;
    }

    pub fn move_all(&mut self, from: Item, to: Item) {
        self[to] += std::mem::take(&mut self[from]);
    }
}

impl Index<Item> for Amounts {
    type Output = u64;

    fn index(&self, item: Item) -> &u64 {
        &self.0[item as usize]
    }
}

impl IndexMut<Item> for Amounts {
    fn index_mut(&mut self, item: Item) -> &mut u64 {
        &mut self.0[item as usize]
    }
}

/// One run of a model.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Step {
    /// Empty unless it names its own.
    pub model: String,
    /// All its input, which some prices rise with.
    pub input: u64,
    pub amounts: Amounts,
}

/// How the response says that it was served. `None` where it does not say.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Served {
    pub tier: Option<Label>,
    pub is_fast: Option<bool>,
    pub region: Option<Label>,
    pub search_size: Option<SearchSize>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Receipt {
    pub(crate) usage: Usage,
    /// With the model that the response names.
    pub(crate) own: Step,
    pub(crate) steps: Vec<Step>,
    /// OpenAI's tool for images runs a model whose tokens are no part of the usage.
    pub(crate) image_tool: Option<Step>,
    pub(crate) served: Served,
    /// `None` if the response does not tell.
    pub(crate) searches: Option<u64>,
    /// Whether they were Google's, which some models pay for once in a call.
    pub(crate) is_grounded: bool,
    /// What the provider says that the call has cost, or 0.
    pub(crate) ticks: u64,
    pub(crate) is_estimate: bool,
}

impl Receipt {
    /// Adds what an estimate has beyond the stated usage, as text.
    pub fn raised_to(mut self, estimate: Usage) -> Self {
        let input = estimate.input.saturating_sub(self.usage.input);
        let output = estimate.output.saturating_sub(self.usage.output);
        self.own.input += input;
        self.own.amounts[Item::Input] += input;
        self.own.amounts[Item::Output] += output;
        self.usage.input += input;
        self.usage.output += output;
        self.is_estimate = input + output > 0;
        self
    }
}
