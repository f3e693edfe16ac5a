//! What a call to a language model may use, and what it did use.
//!
//! The [`Route`] of a request says how its body is read, as an [`Ask`]. A [`Meter`] then finds the
//! [`Usage`] in the response as it passes, and a [`Price`] turns its [`Receipt`] into money.

mod ask;
mod edit;
mod estimate;
mod events;
mod figures;
mod frames;
mod input;
mod meter;
mod names;
mod object;
mod opening;
mod prices;
mod receipt;
mod route;
mod scanner;
mod service;
mod settings;
mod tools;
mod usage;

pub use ask::Ask;
pub use edit::{Splice, lower_cap};
pub use events::Edit;
pub use meter::Meter;
pub use prices::{Cost, Price, Prices};
pub use receipt::Receipt;
pub use route::{Endpoint, Format, Route, is_signed, needs_identity};
pub use service::{CacheLife, Label, SearchSize, Service};
pub use settings::is_cap_field;

/// In tokens.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Usage {
    /// With the two below.
    pub input: u64,
    pub cache_reads: u64,
    pub cache_writes: u64,
    /// With reasoning.
    pub output: u64,
}
