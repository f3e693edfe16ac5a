//! The rows of the benchmark, one file per kind of measurement.

mod abuse;
mod bodies;
mod capacity;
mod command;
mod everyday;
mod idempotency;
mod instructions;
mod llm;
mod pardons;
mod queue;
mod race;
mod side_effects;
mod slow_bodies;
mod state;
mod steering;
mod store;
mod timing;

use crate::report::{Figures, Target};
use crate::{Options, Result};

pub struct Row {
    /// Selects the row on the command line.
    pub name: &'static str,
    pub description: &'static str,
    pub unit: &'static str,
    pub target: Target,
    pub measure: fn(&Options) -> Result<Figures>,
}

pub fn all() -> impl Iterator<Item = &'static Row> {
    [
        instructions::ROWS,
        everyday::ROWS,
        side_effects::ROWS,
        capacity::ROWS,
        race::ROWS,
        pardons::ROWS,
        timing::ROWS,
        idempotency::ROWS,
        store::ROWS,
        state::ROWS,
        bodies::ROWS,
        slow_bodies::ROWS,
        llm::ROWS,
        queue::ROWS,
        abuse::ROWS,
        steering::ROWS,
        command::ROWS,
    ]
    .into_iter()
    .flatten()
}
