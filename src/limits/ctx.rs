//! What the limits know of a client's request. It lasts across internal redirects.

use super::fast::{FastClaim, full_claims};
use super::{Limits, answer, stored, waiting};
use crate::nginx::{OutOfMemory, Pool, Request, Room};
use limit_id_limiter::decide::Verdict;
use limit_id_limiter::stats::Status;
use limit_id_policy::claim::Claim;
use limit_id_policy::config::{Settings, Zone};
use std::cell::Cell;

/// A stage with the verdict on its claims so far.
#[derive(Clone, Copy)]
pub struct OpenStage {
    /// The index of its first claim.
    pub start: usize,
    pub verdict: Verdict,
}

struct LeftOut<'r> {
    zone: usize,
    next: Option<&'r Self>,
}

#[derive(Default)]
pub struct Ctx<'r> {
    claims: Cell<Option<&'r mut [Claim<'r>]>>,
    /// Of the location where the latest stage ran.
    pub(super) settings: Cell<Option<&'r Settings>>,
    /// A stage whose local claims are reserved while its store decides.
    pub(super) pending: Cell<Option<&'r stored::Pending>>,
    pub(super) waiting: Cell<Option<&'r waiting::Waiting>>,
    /// Milliseconds, in all queues.
    pub(super) waited: Cell<u64>,
    pub(super) status: Cell<Option<Status>>,
    /// The zone that `status` is about.
    pub(super) named: Cell<Option<&'r Zone>>,
    pub(super) retry_after: Cell<Option<u64>>,
    /// Once this is set, nothing more is checked or charged.
    pub(super) answer: Cell<Option<&'r answer::Answer<'r>>>,
    /// See [`defer`](super::defer).
    pub(super) is_deferred: Cell<bool>,
    /// Whether this node has decided a claim in its store's place.
    pub(super) is_counted_alone: Cell<bool>,
    /// The zones that passed the request though they could not count it, so that none notes that
    /// twice.
    left_out: Cell<Option<&'r LeftOut<'r>>>,
}

impl<'r> Ctx<'r> {
    /// With the claims that the fast path has left.
    #[inline]
    pub(super) fn of(request: Request<'r>) -> Result<&'r Self, OutOfMemory> {
        let ctx = request.ctx_or_new::<Limits>()?;
        if !request.brief::<Limits>().is_empty() {
            ctx.take_brief(request)?;
        }
        Ok(ctx)
    }

    #[cold]
    fn take_brief(&self, request: Request<'r>) -> Result<(), OutOfMemory> {
        let passed = request.brief::<Limits>();
        self.start_with(request.pool().room_for(passed.len())?, passed);
        request.drop_brief();
        Ok(())
    }

    /// Takes over the claims of a first stage that passed on the fast path.
    pub(super) fn start_with(&self, room: Room<'r, Claim<'r>>, passed: &[FastClaim<'r>]) {
        if !passed.is_empty() {
            self.claims.set(Some(full_claims(passed, room)));
            self.raise_status(Status::Passed, None, None);
        }
    }

    /// Lends out the claims of all stages. Meanwhile a nested call sees none.
    #[inline]
    pub(super) fn with_claims<R>(&self, work: impl FnOnce(&mut [Claim<'r>]) -> R) -> R {
        let mut claims = self.claims.take();
        let result = work(claims.as_deref_mut().unwrap_or_default());
        self.claims.set(claims);
        result
    }

    #[inline]
    pub(super) fn claim_count(&self) -> usize {
        self.with_claims(|claims| claims.len())
    }

    /// Adds a stage's claims, and gives the index of the first.
    #[inline]
    pub(super) fn add_claims(
        &self,
        pool: Pool<'r>,
        new: &'r mut [Claim<'r>],
    ) -> Result<usize, OutOfMemory> {
        let start = self.claim_count();
        self.claims.set(Some(if start == 0 {
            new
        } else {
            self.with_claims(|earlier| joined(pool, earlier, new))?
        }));
        Ok(start)
    }

    pub(super) fn has_left_out(&self, zone: &Zone) -> bool {
        std::iter::successors(self.left_out.get(), |it| it.next).any(|it| it.zone == zone.index)
    }

    pub(super) fn leave_out(&self, pool: Pool<'r>, zone: &Zone) {
        if let Ok(latest) = pool.put(LeftOut {
            zone: zone.index,
            next: self.left_out.get(),
        }) {
            self.left_out.set(Some(latest));
        }
    }

    /// Keeps the most severe status of all stages.
    #[inline]
    pub(super) fn raise_status(
        &self,
        status: Status,
        named: Option<&'r Zone>,
        retry_after: Option<u64>,
    ) {
        if self.status.get() <= Some(status) {
            self.status.set(Some(status));
            self.named.set(named);
            self.retry_after.set(retry_after);
        }
    }
}

#[cold]
fn joined<'r>(
    pool: Pool<'r>,
    earlier: &[Claim<'r>],
    new: &[Claim<'r>],
) -> Result<&'r mut [Claim<'r>], OutOfMemory> {
    let mut all = pool.room_for(earlier.len() + new.len())?;
    earlier.iter().chain(new).for_each(|&claim| all.push(claim));
    Ok(all.into_slice())
}
