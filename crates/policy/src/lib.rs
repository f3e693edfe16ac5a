//! What the directives mean, with no knowledge of nginx.
//!
//! [`config`] turns the words of directives into a checked configuration that never changes.
//! [`identify`] turns a [`View`] of a request into [`claim`]s, which the limiter decides, and
//! [`settle`] says what they cost once the response is known.

pub mod answer;
pub mod claim;
pub mod config;
pub mod identify;
pub mod report;
pub mod settle;
pub mod steer;
mod view;

pub use view::{Body, OutOfMemory, View};
