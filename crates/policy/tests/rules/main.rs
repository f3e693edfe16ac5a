//! What the directives mean, without an nginx.

mod claims;
mod config;
mod errors;
mod inheritance;
mod request;
mod settlement;
mod stages;
