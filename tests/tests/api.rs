//! `limit_id_api`: who may use it, and what it serves.

mod access;
mod callers;
mod health;
mod keys;
mod metrics;
mod openapi;
mod page;
