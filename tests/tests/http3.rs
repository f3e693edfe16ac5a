//! Limits and replays over HTTP/3, with aioquic as the client.
//!
//! These tests are marked as ignored, and `scripts/test` runs them on any nginx that has HTTP/3.

mod bodies;
mod examples;
mod limits;
mod replays;
