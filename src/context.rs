//! What the module knows of a client's request. It lasts across internal redirects.

use crate::config::{Limit, Location, Zone};
use crate::nginx::{OutOfMemory, Pool, Room};
use crate::{answer, idempotency, identify, store};
use limit_id_engine::claim::Claim;
use limit_id_engine::decide::Verdict;
use limit_id_engine::lock::Word;
use limit_id_engine::stats::Status;
use limit_id_engine::table::lane;
use std::cell::Cell;

#[derive(Clone, Copy)]
pub struct Tag {
    pub limit: &'static Limit,
    /// Where the charge was made, so that it can be amended there.
    pub receipt: store::Receipt,
}

/// One value of a key, held against one limit.
pub type Charge<'r> = Claim<'r, Tag>;

pub struct LaneTag {
    pub limit: &'static Limit,
    pub reader: identify::Reader,
    /// This worker's count of the requests that the zone passed.
    pub passed: &'static Word,
}

pub type Lane = lane::Lane<'static, LaneTag>;

/// All that is kept of a charge until something needs the request's context.
pub type Ticket = lane::Ticket<'static, LaneTag>;

/// A stage with the verdict on its claims so far.
#[derive(Clone, Copy)]
pub struct OpenStage {
    /// The index of its first charge.
    pub start: usize,
    pub verdict: Verdict,
}

#[derive(Default)]
pub struct Context<'r> {
    charges: Cell<&'r mut [Charge<'r>]>,
    /// Where the latest stage ran.
    pub location: Cell<Option<&'static Location>>,
    /// One whose local claims are reserved while its store decides.
    pub open_stage: Cell<Option<OpenStage>>,
    pub status: Cell<Option<Status>>,
    /// The limit that `status` is about, with its `Retry-After`.
    pub named: Cell<Option<(&'static Zone, Option<u64>)>>,
    /// Once this is set, nothing more is checked or charged.
    pub answer: Cell<Option<&'r answer::Answer<'r>>>,
    /// Has the header filter called.
    pub watches_response: Cell<bool>,
    /// Whether the response is a recorded one, which tells nothing of the credential as it is now.
    pub is_replay: Cell<bool>,
    pub frees_slots: Cell<bool>,
    /// The location with `limit_id_confirm` that the request entered last.
    pub confirming: Cell<Option<&'static Location>>,
    pub keys: identify::Notes<'r>,
    pub store: store::Waiting<'r>,
    pub idempotency: idempotency::Attempt<'r>,
}

impl<'r> Context<'r> {
    /// Lends out the charges of all stages. Meanwhile a nested call sees none.
    #[inline(always)]
    pub fn with_charges<R>(&self, work: impl FnOnce(&mut [Charge<'r>]) -> R) -> R {
        let charges = self.charges.take();
        let result = work(charges);
        self.charges.set(charges);
        result
    }

    /// Adds a stage's charges, and gives the index of the first.
    #[inline(always)]
    pub fn add_charges(&self, pool: Pool<'r>, new: &'r mut [Charge<'r>]) -> Result<usize, OutOfMemory> {
        let start = self.with_charges(|earlier| earlier.len());
        self.charges.set(if start == 0 { new } else { self.with_charges(|earlier| joined(pool, earlier, new))? });
        Ok(start)
    }

    #[inline]
    pub fn has_charges(&self) -> bool {
        self.with_charges(|charges| !charges.is_empty())
    }

    /// Takes over the charges of a first stage that passed by the shortcut.
    pub fn start_with(&self, room: Room<'r, Charge<'r>>, tickets: &[Ticket]) {
        if !tickets.is_empty() {
            self.charges.set(charges_of(tickets, room));
            self.raise_status(Status::Passed, None);
        }
    }

    /// Keeps the most severe status of all stages.
    #[inline]
    pub fn raise_status(&self, status: Status, named: Option<(&'static Zone, Option<u64>)>) {
        if self.status.get() <= Some(status) {
            self.status.set(Some(status));
            self.named.set(named);
        }
    }
}

#[inline(always)]
pub fn charges_of<'r>(tickets: &[Ticket], mut room: Room<'r, Charge<'r>>) -> &'r mut [Charge<'r>] {
    for ticket in tickets {
        room.push(ticket.claim(Tag { limit: ticket.lane.tag.limit, receipt: store::Receipt::default() }));
    }
    room.into_slice()
}

#[cold]
fn joined<'r>(pool: Pool<'r>, earlier: &[Charge<'r>], new: &[Charge<'r>]) -> Result<&'r mut [Charge<'r>], OutOfMemory> {
    let mut all = pool.room_for(earlier.len() + new.len())?;
    earlier.iter().chain(new).for_each(|&charge| all.push(charge));
    Ok(all.into_slice())
}

/// The charges of each limit: several if the request carried several values for its key.
#[inline]
pub fn by_limit<'c, 'r>(charges: &'c [Charge<'r>]) -> impl Iterator<Item = &'c [Charge<'r>]> {
    charges.chunk_by(|a, b| std::ptr::eq(a.tag.limit, b.tag.limit))
}
