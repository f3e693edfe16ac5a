//! What the directives mean, with no knowledge of nginx.
//!
//! [`config`] turns the words of directives into a checked configuration that never changes. The
//! [`admission`] takes a request through its limits: [`identify`] turns a [`View`] of it into
//! [`claim`]s, which the limiter decides. [`answer`] and [`report`] put the results into words.

pub mod admission;
pub mod answer;
pub mod claim;
pub mod config;
pub mod identify;
pub mod report;
pub mod settle;
pub mod steer;
mod view;

pub use view::{Body, OutOfMemory, View};
