//! Counting, with no knowledge of nginx, HTTP or models. Time is always an argument.
//!
//! [`decide`] holds [`claim`]s against [`rule`]s in a shared [`table`].

pub mod abuse;
pub mod claim;
pub mod clock;
pub mod decide;
pub mod hold;
pub mod keyval;
pub mod lock;
pub mod queue;
pub mod records;
pub mod rule;
pub mod state;
pub mod stats;
pub mod table;
pub mod units;
pub mod warning;
