//! Every test that runs through a real nginx, Redis or PostgreSQL.
//!
//! They are one program, so that it is linked once and all of them can wait at the same time.
//! `scripts/test --test NAME` runs one of these modules.
//! It holds back a test whose name starts with `alone_` until the others have ended.

mod abuse;
mod addresses;
mod all_or_nothing;
mod api;
mod axes;
mod command;
mod concurrency;
mod conditions;
mod config_errors;
mod credentials;
mod date;
mod demo;
mod doc_snippets;
mod dry_run;
mod early_reads;
mod error_pages;
mod examples;
mod fields;
mod fleet;
mod frozen_workers;
mod full_zones;
mod harness;
mod http3;
mod idempotency;
mod identities;
mod inheritance;
mod key_sources;
mod killed_workers;
mod llm;
mod logging;
mod manual;
mod matrix;
mod outcomes;
mod postgresql;
mod preflights;
mod queue;
mod quotas;
mod ratelimit_headers;
mod rates;
mod real_clients;
mod redirects;
mod refusal;
mod reload;
mod retry_after;
mod return_directive;
mod single_headers;
mod state;
mod steering;
mod stock_rules;
