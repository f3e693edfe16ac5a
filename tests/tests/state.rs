//! What outlasts nginx.

mod by_default;
mod changes;
mod faults;
mod restarts;
mod upgrade;
