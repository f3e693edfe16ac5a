//! Destinations from the body, verified identities, plans and costs.

mod body_transports;
mod config_errors;
mod confirm;
mod costs;
mod destinations;
mod examples;
mod express;
mod jwt;
mod plans;
mod stages;
mod unreadable_bodies;
