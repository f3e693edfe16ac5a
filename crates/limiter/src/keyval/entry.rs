//! The entries of a keyval. Their bytes are in the postcard format, and state files and stores keep
//! them.

use serde::{Deserialize, Serialize};

const VERSION: u8 = 1;
/// The expiry of what stays.
pub const NEVER: u64 = u64::MAX;
/// In bytes. A key with a longer label is shown by its hash.
pub const MAX_LABEL: usize = 256;
pub const MAX_NOTE: usize = 1000;
/// In the place of a limit.
pub const BLOCKED: &str = "blocked";
/// Where an [`Override`] waits while a block has its topic: a block in one zone, and a limit.
pub const SET_ASIDE: [Topic; 2] = [Topic(6), Topic(7)];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Topic(pub u8);

impl Topic {
    /// Marks a node's own record of what it has written to a store.
    pub const SENT_BIT: u8 = 0x80;
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct KeyvalEntry {
    pub id: u64,
    pub topic: Topic,
    /// In milliseconds since 1970.
    pub expiry: u64,
    pub bytes: Vec<u8>,
}

/// What an entry can hold. An empty label stands for the key's hash.
pub trait Subject<'e>: Serialize + Deserialize<'e> {
    const TOPIC: Topic;

    fn from_bytes(bytes: &'e [u8]) -> Option<Self> {
        postcard::from_bytes(bytes).ok()
    }

    fn to_bytes(&self) -> Vec<u8> {
        postcard::to_allocvec(self).unwrap_or_default()
    }
}

/// The start of an [`Override`], which is all that a request reads.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Replacement<'e> {
    /// As a plan would give it, or `blocked`.
    pub limit: &'e str,
    pub burst: Option<u64>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Override<'e> {
    pub terms: Replacement<'e>,
    /// In seconds since 1970.
    pub set_at: u64,
    pub label: &'e str,
    pub note: &'e str,
}

/// A caller's block. It starts as an override whose limit is [`BLOCKED`], and is on that topic, so
/// a request reads no more for it.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct CallerBlock<'e> {
    #[serde(borrow)]
    pub as_override: Override<'e>,
    /// The id of the caller's label, which is the same in every zone.
    pub caller: u64,
}

/// What each node is to make of a key in one of its zones without a store. It is in a stored zone.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct RelayedBlock<'e> {
    pub zone: &'e str,
    pub id: u64,
    /// With its expiry. `None` ends the block.
    pub block: Option<(CallerBlock<'e>, u64)>,
}

/// Says that the API has made the write with some `Idempotency-Key`. It holds that write's hash.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Receipt(pub u64);

/// A count, for the window that ends with the entry.
#[derive(Clone, Copy, Debug, Default, Hash, Serialize, Deserialize)]
pub struct Credit {
    pub amount: u64,
    /// That window's `Quota::period`, or one of the constants.
    pub period: u64,
}

impl Credit {
    /// Of an entry that has only its amount.
    pub const ANY_PERIOD: u64 = 0;
    /// Of a plan that was not known, and so of no override.
    pub const PLANS_PERIOD: u64 = 1;

    /// What it adds to a window of this period. Windows of another would each spend it again.
    pub fn in_window(self, period: u64, is_overridden: bool) -> u64 {
        let applies = match self.period {
            Self::ANY_PERIOD => true,
            Self::PLANS_PERIOD => !is_overridden,
            own => own == period,
        };
        if applies { self.amount } else { 0 }
    }
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Confirmation;

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct BanNote<'e> {
    pub label: &'e str,
    pub is_dry_run: bool,
}

impl<'e> Subject<'e> for Override<'e> {
    const TOPIC: Topic = Topic(1);
}

impl<'e> Subject<'e> for Replacement<'e> {
    const TOPIC: Topic = Override::TOPIC;
}

impl<'e> Subject<'e> for CallerBlock<'e> {
    const TOPIC: Topic = Override::TOPIC;
}

impl Subject<'_> for Receipt {
    const TOPIC: Topic = Topic(8);
}

impl<'e> Subject<'e> for RelayedBlock<'e> {
    const TOPIC: Topic = Topic(9);
}

impl Subject<'_> for Credit {
    const TOPIC: Topic = Topic(2);

    fn from_bytes(bytes: &[u8]) -> Option<Self> {
        let (amount, rest) = postcard::take_from_bytes(bytes).ok()?;
        let period = postcard::from_bytes(rest).unwrap_or(Self::ANY_PERIOD);
        Some(Self { amount, period })
    }
}

impl<'e> Subject<'e> for BanNote<'e> {
    const TOPIC: Topic = Topic(3);
}

/// How a store knows this node, and the number of its additions to a report that the node has seen.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Attendance {
    pub node: u64,
    pub tally: u64,
}

impl Subject<'_> for Attendance {
    const TOPIC: Topic = Topic(10);
}

/// A report may lack something until this entry ends.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Gap;

impl Subject<'_> for Gap {
    const TOPIC: Topic = Topic(11);
}

impl Subject<'_> for Confirmation {
    const TOPIC: Topic = Topic(5);
}

impl KeyvalEntry {
    pub fn new<'e, S: Subject<'e>>(id: u64, expiry: u64, subject: &S) -> Self {
        Self {
            id,
            topic: S::TOPIC,
            expiry,
            bytes: subject.to_bytes(),
        }
    }

    /// Writing this removes the key's entry on that topic.
    pub fn removal(id: u64, topic: Topic) -> Self {
        Self {
            id,
            topic,
            expiry: 0,
            bytes: Vec::new(),
        }
    }

    /// `None` if it is on another topic.
    pub fn read<'e, S: Subject<'e>>(&'e self) -> Option<S> {
        if self.topic != S::TOPIC {
            return None;
        }
        self.read_on_any_topic()
    }

    /// For one that may be [`SET_ASIDE`].
    pub fn read_on_any_topic<'e, S: Subject<'e>>(&'e self) -> Option<S> {
        S::from_bytes(&self.bytes)
    }

    pub fn is_block(&self) -> bool {
        self.read()
            .is_some_and(|it: Replacement<'_>| it.limit == BLOCKED)
    }

    pub fn encode(&self, flavor: u8) -> Vec<u8> {
        [
            &[VERSION, flavor, self.topic.0][..],
            &self.id.to_le_bytes(),
            &self.expiry.to_le_bytes(),
            &self.bytes,
        ]
        .concat()
    }

    pub fn decode(bytes: &[u8], flavor: u8) -> Option<Self> {
        let (&[VERSION, its_flavor, topic], bytes) = bytes.split_first_chunk()? else {
            return None;
        };
        let (id, bytes) = bytes.split_first_chunk()?;
        let (expiry, bytes) = bytes.split_first_chunk()?;
        let [id, expiry] = [*id, *expiry].map(u64::from_le_bytes);
        (its_flavor == flavor).then(|| Self {
            id,
            topic: Topic(topic),
            expiry,
            bytes: bytes.to_vec(),
        })
    }
}
