//! What the admission needs from the program that drives it. None of these calls may block.

use super::{Admission, Arrival, RejectionTables, Replaced, Watch};
use crate::claim::Claim;
use crate::config::{AbuseTable, Key, QueueTerms, Zone};
use crate::identify::{Copied, Failure};
use crate::steer::Overrides;
use crate::{OutOfMemory, View};
use limit_id_limiter::{
    clock::Clock,
    lock::{Process, Word},
    queue::Run,
    queue::{Locked, Queue},
    table::{Table, Taken},
    warning::Warning,
};

/// A request, and the worker that has it. The methods with a body suit a driver that has no store,
/// overrides, tokens or error pages.
pub trait Driver<'r>: View<'r> {
    /// `None` until the request has needed one.
    fn admission(self) -> Option<&'r Admission<'r>>;

    fn admission_or_new(self) -> Result<&'r Admission<'r>, OutOfMemory>;

    fn clock(self) -> Clock;
    fn process(self) -> Process;

    fn table(self, zone: &Zone) -> Option<&'r Table<'r>>;
    fn abuse_table(self, zone: &Zone, which: AbuseTable) -> Option<&'r Table<'r>>;
    fn queue(self, zone: &Zone) -> Option<(&'r Queue<'r>, QueueTerms)>;
    /// Runs `work` under the queue's lock. Then calls waiters to the free slots of `key`, if one is
    /// given, and wakes those whose turn has come.
    fn with_queue<R>(
        self,
        zone: &Zone,
        key: Option<u64>,
        work: impl FnOnce(&mut Locked<'_, '_>) -> R,
    ) -> Option<R>;
    /// Clears a key with its ban and its values, in the zone's store too.
    fn forgive(self, zone: &Zone, id: u64);

    /// Arranges to call the admission's `on_…` functions that these need.
    fn watch(self, watch: Watch) -> Result<(), OutOfMemory>;
    /// For counters and the log.
    fn notify(self, notice: Notice<'_, 'r>);

    /// Of a zone with `unit=`. Only a driver that reads calls from their bodies needs it.
    fn holds_table(self, _: &Zone) -> Option<&'r Table<'r>> {
        None
    }

    /// Whether this worker drains, and others count the zone in new memory.
    fn is_replaced(self, _: &Zone) -> bool {
        false
    }

    /// For a call that held so much: what its tries cost that nginx has timed out so far.
    fn cost_of_timeouts(self, _: &Zone, _hold: u64) -> u64 {
        0
    }

    /// For a call that has just been charged, before its hold ends.
    fn hold_until_passed_on(self, _: &Claim<'r>) {}

    /// Of a concurrency zone that a reload has resized.
    fn replaced_tables(self, _: &Zone) -> impl Iterator<Item = Replaced<'r>> {
        std::iter::empty()
    }

    /// Whether requests wait for this key in the queue of such a table. They go first.
    fn has_earlier_waiters(self, _: &Zone, _key: u64) -> bool {
        false
    }

    fn arrival(self) -> Arrival {
        Arrival::Direct
    }

    /// The early exit takes neither, and asks for both at once.
    fn is_error_page_or_options(self) -> bool {
        self.arrival() != Arrival::Direct || self.method() == b"OPTIONS"
    }

    /// In an error page's location: the application's status, if it gave one, and whether that is
    /// fresh.
    fn status_before_error_page(self) -> Option<(u16, bool)> {
        None
    }

    /// With the response: the status that the error page's location has given.
    fn status_of_error_page(self) -> Option<u16> {
        None
    }

    /// Whether an earlier location has passed the request on.
    fn has_had_upstream(self) -> bool {
        false
    }

    /// Whether it has a token that is still to be verified, while this worker meets bad ones.
    fn has_suspect_token(self) -> bool {
        false
    }

    /// Whether its token was read, and has a key id that a fetch may bring.
    fn awaits_keys(self) -> bool {
        false
    }

    /// What to make of a call to a model for which this zone's KEY is empty. `None` lets it pass.
    fn why_anonymous(self, _: &Zone) -> Option<Failure<'r>> {
        Some(Failure::Anonymous)
    }

    /// What to make of a `required` key that has no value. `None` leaves its limit out.
    fn why_missing(self, key: &'r Key) -> Option<Failure<'r>> {
        Some(Failure::Missing(key))
    }

    /// `None` leaves the key's credentials unbounded.
    fn rejection_tables(self, _: &Key) -> Option<RejectionTables<'r>> {
        None
    }

    /// Arranges to [conclude](super::Presented::conclude) each of the request's credentials when
    /// its status is known, or, if it `has_trial`, however the request ends.
    fn watch_credentials(self, _has_trial: bool) -> Result<(), OutOfMemory> {
        Ok(())
    }

    /// Lets `limit-id suggest` lift a claim's limit before it is decided.
    fn adjust(self, _: &mut Claim<'r>) {}

    /// For a call to a model that has passed: asks for a response whose usage can be read.
    fn prepare_call(self) -> Result<(), OutOfMemory> {
        Ok(())
    }

    /// `None` if the zone has none.
    fn overrides(self, _: &Zone) -> Option<Overrides<'r>> {
        None
    }

    /// Whether this node's copy may still lack what the store has, while that can be asked.
    fn is_loading(self, _: Copied<'_>) -> bool {
        false
    }

    fn on_error(self, _: &Zone) -> OnError {
        OnError::Local
    }

    /// For a stored rate or quota: what the store said last, and what it has not been told.
    fn seen_and_unsent(self, _: &Zone) -> Option<(&'r Table<'r>, &'r Table<'r>)> {
        None
    }

    /// A word that the node's workers share for this key of a stored zone. Keys may share one.
    fn stamp(self, _: &Zone, _id: u64) -> Option<&'r Word> {
        None
    }

    /// Sends the store a new cost for a claim that it has charged. This and the following land
    /// once, also if the store is down now.
    fn amend_in_store(self, _: &Claim<'r>, _cost: u64) {}

    /// Refunds a part of what this node has counted alone, and has sent already.
    fn subtract_in_store(self, _: &Claim<'r>, _: Taken) {}

    /// For values of `distinct=` that this node has counted alone. The store counts those that are
    /// new to it too. False if it cannot be told.
    fn charge_values_in_store(self, _: &Claim<'r>) -> bool {
        false
    }

    /// For a hold that the store knows by this receipt.
    fn release_in_store(self, _: &Claim<'r>, _receipt: u64) {}

    /// For a slot or a hold that this node has given alone. Gives the receipt by which to release it.
    fn hold_in_store(self, _: &Claim<'r>) -> Option<u64> {
        None
    }

    /// For a warning that this node has given alone, so that no other repeats it.
    fn warn_in_store(self, _: &Claim<'r>, _: Warning) {}

    /// Arranges to call [`Admission::on_last_part`].
    fn watch_last_part(self) -> Result<(), OutOfMemory> {
        Ok(())
    }

    /// For a ban that this node has started alone.
    fn ban_in_store(self, _: &Claim<'r>, _until: u64) {}
}

/// What becomes of a claim that its store does not answer.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum OnError {
    Local,
    Allow,
    Deny,
}

impl OnError {
    pub fn named(name: &str) -> Option<Self> {
        match name {
            "local" => Some(Self::Local),
            "allow" => Some(Self::Allow),
            "deny" => Some(Self::Deny),
            _ => None,
        }
    }
}

#[derive(Clone, Copy)]
pub enum Notice<'n, 'r> {
    /// All the claims of a stage, whether it passed or not. Those that pass the early exit are
    /// counted by their tables instead.
    Decided {
        claims: &'n [Claim<'r>],
        may_delay: bool,
    },
    /// Of a stage's refused claims, the one that clears last. The dry runs have their own.
    Refused(&'n Claim<'r>),
    /// Likewise the one with the longest delay.
    Delayed(&'n Claim<'r>),
    /// A request of a dry run ends, whose line has `queue=`.
    RanUnqueued(&'r Zone, Run),
    /// The request is refused, though no limit is exceeded.
    Failed(Option<&'r Zone>, Failure<'r>),
    FailedInDryRun(&'r Zone, Failure<'r>),
    StoreDown(&'r Zone),
    /// The credential is not accepted, and its address has had all its rejections.
    RejectionsSpent {
        key: &'r Key,
        dry_run: bool,
    },
    /// `limit_id_usage` has met a credential that is not accepted.
    Rejection(&'r Key),
    /// It has read the caller's standing in this zone.
    StandingRead(&'r Zone),
    /// The claim's key is past this percentage of `warn=`, for the first time in its window.
    Warned(&'n Claim<'r>, u64),
    /// An error page has led a refused request to further limits.
    AskedAfresh,
    /// A request that may cost money which the zone cannot see, under `other=refuse`.
    UnmeteredCall {
        zone: &'r Zone,
        dry_run: bool,
    },
}
