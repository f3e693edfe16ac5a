//! Each feature: its config, its requests, and what it promises.

mod requests;
mod table;

pub use table::FEATURES;

use fastrand::Rng;
use limit_id_tests::Request;

use crate::ledger::Ticket;

pub struct Feature {
    /// Also names its location, and its zone if that has slots.
    pub name: &'static str,
    /// Its lines in `http {}`.
    pub http: &'static str,
    pub location: &'static str,
    pub promise: Promise,
    /// Makes a request, and notes on the ticket what is special about it.
    pub request: fn(&mut Ticket, &mut Rng) -> Request,
    /// How many requests are sent at once.
    pub volley: usize,
    /// After so many volleys the next key takes over.
    pub volleys_per_key: u64,
    pub uses_http2: bool,
}

/// What may reach the upstream for one key.
#[derive(Clone, Copy, PartialEq)]
pub enum Promise {
    /// In any span, one request, the burst and what the rate drains. A burst that is delayed counts
    /// as 0.
    Rate {
        per_second: u64,
        burst: u64,
    },
    /// So many in each calendar second.
    EachSecond(u64),
    /// So much in all, unless the ticket has a limit of its own.
    Total(u64),
    /// In all, the `%limit%` of the config that admitted the request.
    ReloadedTotal,
    /// So much in all, and its credit. Nothing once a block is answered.
    Steered(u64),
    AtOnce(usize),
    /// One run, however often it is retried.
    Once {
        lock_seconds: u64,
    },
    /// Nothing is refused.
    Open,
}

impl Feature {
    pub fn is_resized(&self) -> bool {
        self.http.contains("%size%")
    }

    pub fn outlasts_a_restart(&self) -> bool {
        self.http.contains("state=") || self.is_denied_without_store()
    }

    pub fn is_denied_without_store(&self) -> bool {
        self.http.contains("store=strict")
    }

    /// A token that comes before its provider's keys gets 503 too.
    pub fn may_be_unavailable(&self) -> bool {
        self.is_denied_without_store() || self.http.contains("limit_id_jwt")
    }

    /// False where nginx answers by itself.
    pub fn is_proxied(&self) -> bool {
        self.location.contains("proxy_pass") || self.location.contains("try_files")
    }
}
