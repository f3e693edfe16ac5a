//! An nginx module that limits requests by identity. `docs/architecture.md` is the map.

mod admission;
mod api;
mod census;
mod confirm;
mod cutoff;
mod early_reads;
mod fields;
mod health;
mod idempotency;
mod identity;
mod keyval;
mod limits;
mod llm;
mod log;
mod memory;
mod nginx;
mod queue;
mod resize;
mod state;
mod store;
mod task;
mod tokens;

// Each may use those before it.
features![
    log::Log,
    state::State,
    identity::Identity,
    tokens::Tokens,
    store::Stores,
    keyval::Keyvals,
    queue::Queues,
    llm::Llm,
    limits::Limits,
    resize::Resizes,
    idempotency::Idempotency,
    census::Census,
    early_reads::EarlyReads,
    admission::Admissions,
    fields::Fields,
    confirm::Confirm,
    // The others add their memory to these two.
    memory::Tables,
    health::Health,
    cutoff::Cutoff,
    api::Api,
];
