//! What outlasts nginx.

mod by_default;
mod changes;
mod draining;
mod faults;
mod restarts;
mod upgrade;
