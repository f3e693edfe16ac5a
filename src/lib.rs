//! An nginx module that limits requests by identity. `docs/architecture.md` is the map.

mod api;
mod confirm;
mod idempotency;
mod identity;
mod limits;
mod log;
mod memory;
mod nginx;
mod state;
mod store;

// Each may use those before it.
features![
    log::Log,
    state::State,
    identity::Identity,
    store::Stores,
    limits::Limits,
    confirm::Confirm,
    idempotency::Idempotency,
    api::Api,
];
