//! `state=`: counters that outlast nginx.

mod faults;
mod restarts;
mod upgrade;
