//! The rows of the benchmark, one file per kind of measurement.

mod capacity;
mod instructions;
mod pardons;
mod race;
mod side_effects;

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
        side_effects::ROWS,
        capacity::ROWS,
        race::ROWS,
        pardons::ROWS,
    ]
    .into_iter()
    .flatten()
}
