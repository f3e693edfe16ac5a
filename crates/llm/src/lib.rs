//! What a call to a language model may use, and what it did use.
//!
//! The [`Route`] of a request says how its body is read, as an [`Ask`]. A [`Meter`] then finds the
//! [`Usage`] in the response as it passes, and [`Prices`] turn that into money.

mod ask;
mod edit;
mod estimate;
mod events;
mod input;
mod meter;
mod object;
mod opening;
mod prices;
mod route;
mod scanner;
mod service;
mod settings;
mod usage;

pub use ask::Ask;
pub use edit::{Splice, lower_cap};
pub use events::Edit;
pub use meter::Meter;
pub use prices::{Price, Prices};
pub use route::{Endpoint, Format, Route, is_signed, needs_identity};
pub use service::{CacheLife, Label, Label as Tier, SearchSize, Service};
pub use settings::is_cap_field;

/// In tokens.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Usage {
    /// With the three below.
    pub input: u64,
    pub cache_reads: u64,
    pub cache_writes: u64,
    /// Those of the writes that are kept for an hour.
    pub long_cache_writes: u64,
    /// With reasoning.
    pub output: u64,
    /// As the response names it.
    pub tier: Option<Tier>,
}
