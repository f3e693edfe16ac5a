//! Limits and records in Redis or Valkey, with no knowledge of nginx.
//!
//! A [`Link`] carries script [`Call`]s to a thread of its own and the replies back. [`Limits`]
//! decides claims through it, with the answers that a local table would give.

mod call;
pub mod census;
mod endpoint;
pub mod keyval;
mod limits;
mod link;
mod outbox;
mod records;
mod roster;
mod url;

pub use call::{Call, CallError, Result, Script, key};
pub use endpoint::{BadAccess, Endpoint};
pub use limits::{
    Contender, Decision, MAX_ROUND_TRIPS, Node, NodeMemory, Owed, StoredClaim, StoredLimits, TICK,
    Wish, ZoneSpec,
};
pub use link::{Event, Link};
pub use outbox::Outbox;
pub use records::StoredRecords;
pub use redis::{Value, from_redis_value};
pub use roster::Roster;
pub use url::{BadUrl, Url, redacted};
