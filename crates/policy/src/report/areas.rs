//! The areas of shared memory that can fill up, and what it means when they do.

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Area {
    /// In the API and the metrics.
    pub name: &'static str,
    /// Follows "no room for more".
    pub holds: &'static str,
    /// Follows "so".
    pub when_full: &'static str,
    pub cure: &'static str,
    /// Whose it is.
    pub owner: &'static str,
}

/// How full an area is, in any unit.
#[derive(Clone, Copy, Default)]
pub struct Room {
    pub used: u64,
    pub capacity: u64,
    /// How often something has found no room, or was dropped to make some.
    pub lost: u64,
    /// Whether it may still be full, though `used` cannot tell.
    pub may_be_full: bool,
}

impl Room {
    pub fn new(used: u64, capacity: u64, lost: u64) -> Self {
        Self {
            used,
            capacity,
            lost,
            may_be_full: false,
        }
    }

    /// Rounded down.
    pub fn percent(self) -> u64 {
        (100 * self.used)
            .checked_div(self.capacity)
            .unwrap_or(0)
            .min(100)
    }

    /// A table can start to turn keys away, or to forget them, from four fifths.
    pub fn is_nearly_full(self) -> bool {
        self.percent() >= 75
    }
}

const MEND_STORE: &str = "Bring its store back.";

impl Area {
    pub const KEYS: Self = Self::of_zone("keys", "keys", "it forgets what callers have spent");
    pub const KEYS_OR_503: Self = Self::of_zone("keys", "keys", "it turns new keys away with 503");
    pub const VALUES: Self = Self::of_zone(
        "values",
        "values of distinct=",
        "it forgets some, and counts them again",
    );
    pub const BANS: Self = Self::of_zone("bans", "bans", "no new ban starts");
    pub const WARNINGS: Self = Self::of_zone(
        "warnings",
        "keys that have had a warning",
        "it forgets some, and may warn of them again",
    );
    pub const ANCHORS: Self = Self::of_zone(
        "anchors",
        "ends of months under anchor=",
        "a key whose day changes may get a short month",
    );
    pub const BAN_LIST: Self = Self::of_zone(
        "ban_list",
        "entries in its list of bans",
        "that list leaves some out",
    );
    pub const OVERRIDES: Self = Self::of_zone(
        "overrides",
        "overrides",
        "new overrides, blocks and credit do not hold",
    )
    .cured_by("End some, or give it a larger SIZE.");
    pub const REPORT: Self = Self::of_zone(
        "report",
        "rows in its usage report",
        "that report leaves keys out",
    )
    .cured_by("Raise report_size=.");
    pub const PLANS: Self = Self::of_zone(
        "plans",
        "plans of keys",
        "a look-up may not know a key's limit",
    );
    pub const SEEN: Self = Self::of_zone(
        "seen",
        "copies of its store's counts",
        "callers who have spent their limit can pass while the store is down",
    );
    pub const DOUBTS: Self = Self::of_zone(
        "doubts",
        "counts to check against its store",
        "some counts may stay inexact",
    );
    pub const REFUNDS: Self = Self::of_zone(
        "refunds",
        "refunds that wait for its store",
        "some are lost",
    )
    .cured_by(MEND_STORE);
    pub const PARDONS: Self = Self::of_zone(
        "pardons",
        "forgiven keys that wait for its store",
        "some stay unforgiven",
    )
    .cured_by(MEND_STORE);
    pub const NEW_BANS: Self = Self::of_zone(
        "new_bans",
        "bans that wait for its store",
        "other nodes never learn of some",
    )
    .cured_by(MEND_STORE);
    pub const HOLDS: Self = Self::of_zone(
        "holds",
        "holds of running calls",
        "calls at the same time can overspend",
    )
    .cured_by("Limit how many run at once.");
    pub const QUEUE: Self = Self::of_zone(
        "queue",
        "waiting requests",
        "it refuses some before their time is up",
    )
    .cured_by("Raise max_queue=, or the limit.");
    pub const HOLD_QUEUE: Self = Self::of_zone(
        "queue",
        "calls that wait for holds",
        "it refuses them at once",
    )
    .cured_by("Lower wait=.");
    pub const RECORDS: Self = Self::of_zone(
        "records",
        "idempotency records",
        "requests with a new Idempotency-Key get 503",
    )
    .cured_by("Give it a larger SIZE, or a shorter ttl=.");

    pub const CONFIRMED: Self = Self::of_key(
        "confirmed",
        "confirmed credentials",
        "it forgets some, which then count under their address",
    )
    .cured_by("Raise confirm=.");
    pub const ACCEPTED: Self = Self::of_key(
        "accepted",
        "accepted credentials",
        "it forgets some, which a flood from their address can then shut out",
    );
    pub const REJECTIONS: Self = Self::of_key(
        "rejections",
        "addresses with rejections",
        "it forgets some, which may then guess again",
    );
    pub const TRIALS: Self = Self::of_key(
        "trials",
        "new credentials on trial",
        "rejections= is inexact",
    );
    pub const REVOKED: Self = Self::of_key(
        "revoked",
        "revocations that wait for its store",
        "other nodes go on trusting some credentials",
    )
    .cured_by(MEND_STORE);

    pub const OUTBOX: Self = Self {
        owner: "store",
        ..Self::of_zone("outbox", "changes that wait for it", "some may be lost")
            .cured_by("Bring it back.")
    };

    const fn of_zone(name: &'static str, holds: &'static str, when_full: &'static str) -> Self {
        Self {
            name,
            holds,
            when_full,
            cure: "Give it a larger SIZE.",
            owner: "zone",
        }
    }

    const fn of_key(name: &'static str, holds: &'static str, when_full: &'static str) -> Self {
        Self {
            owner: "key",
            ..Self::of_zone(name, holds, when_full).cured_by("Give its largest zone a larger SIZE.")
        }
    }

    const fn cured_by(self, cure: &'static str) -> Self {
        Self { cure, ..self }
    }
}
