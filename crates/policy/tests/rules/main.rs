//! What the directives mean, without an nginx.

mod admission;
mod claims;
mod config;
mod driver;
mod early_exit;
mod errors;
mod inheritance;
mod request;
mod settlement;
mod simulation;
