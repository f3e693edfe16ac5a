//! The fast path to what [`decide`](super::decide) nearly always finds: every limit has room
//! without a delay, and no key must be forgotten. In any other case it changes nothing. It also
//! tells when a request's only rate is spent, so that a flood takes the lock once.

use crate::abuse::AbuseCheck;
use crate::claim::{Claim, Outcome, Reading};
use crate::clock::Clock;
use crate::lock::{self, Process};
use crate::rule::Rule;
use crate::table::step::{self, Step};
use crate::table::{Counter, Group, Slot, Table, share_id};

/// One rule at one cost, with all that can be worked out ahead of a request.
pub struct FastLimit<'c, T> {
    pub tag: T,
    rule: Rule<'c>,
    cost: u64,
    /// The cost in the rule's units.
    units: u64,
    /// The most that a key may have spent before.
    most_spent: u64,
}

/// A [`Claim`] in fewer words. It turns into one when that is needed.
pub struct FastClaim<'a, T> {
    pub limit: &'a FastLimit<'a, T>,
    table: &'a Table<'a>,
    pub id: u64,
    /// Of a key that is not banned, with at most one value.
    pub abuse: Option<&'a AbuseCheck<'a>>,
    progress: Progress<'a>,
}

#[derive(Clone, Copy)]
enum Progress<'a> {
    Open,
    Reserved(Reserved<'a>),
    /// The only claim of its request, and refused.
    Exceeded(Reading),
}

#[derive(Clone, Copy)]
struct Reserved<'a> {
    group: Group<'a>,
    slot: Slot<'a>,
    /// The slot for the worker's share of a concurrency key.
    share: Option<Slot<'a>>,
    /// Whether the slot holds the key, and only its state changes.
    is_update: bool,
    reading: Reading,
    after: u64,
}

impl<T> Clone for FastClaim<'_, T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for FastClaim<'_, T> {}

impl<'c, T> FastLimit<'c, T> {
    /// `None` for a cost of 0, and for one that cannot pass at once.
    pub fn new(tag: T, rule: Rule<'c>, cost: u64) -> Option<Self> {
        let most = if let Rule::Rate(bucket) = rule {
            bucket.capacity.min(bucket.undelayed)
        } else {
            rule.capacity()
        };
        let units = cost.checked_mul(rule.unit()).filter(|&units| units > 0)?;
        Some(Self {
            tag,
            rule,
            cost,
            units,
            most_spent: most.checked_sub(units)?,
        })
    }

    pub fn cost(&self) -> u64 {
        self.cost
    }
}

impl<'a, T> FastClaim<'a, T> {
    #[inline]
    pub fn new(limit: &'a FastLimit<'a, T>, table: &'a Table<'a>, id: u64) -> Self {
        Self {
            limit,
            table,
            id,
            abuse: None,
            progress: Progress::Open,
        }
    }

    /// Takes the key's lock, and keeps it if the cost fits.
    #[inline(always)]
    fn reserve(&mut self, is_alone: bool, clock: impl Fn() -> Clock, process: Process) -> bool {
        let Self {
            limit, table, id, ..
        } = *self;
        let (group, first_bucket) = (table.group(id), table.first_bucket(id));
        if !lock::try_acquire(group.lock(), process) {
            return self.reserve_after_wait(clock, process);
        }
        let found = table.find_from(first_bucket, id);
        // The commonest case, a known key's rate, needs no call.
        if let (Rule::Rate(bucket), Some(slot)) = (&limit.rule, found)
            && let before @ 1.. = slot.state()
            && table.is_at_pace(before, bucket.pace)
        {
            let now = group.advance_to(clock()).steady;
            let Step {
                reading,
                charged: after,
                ..
            } = step::rate(before, bucket.pace, limit.units, now);
            if reading.spent > limit.most_spent {
                lock::release(group.lock());
                if is_alone && self.abuse.is_none() && reading.spent + limit.units > bucket.capacity
                {
                    self.progress = Progress::Exceeded(reading);
                }
                return false;
            }
            self.progress = Progress::Reserved(Reserved {
                group,
                slot,
                share: None,
                is_update: true,
                reading,
                after,
            });
            return true;
        }
        self.reserve_any(found, group, clock, process.id)
    }

    #[cold]
    fn reserve_after_wait(&mut self, clock: impl Fn() -> Clock, process: Process) -> bool {
        let group = self.table.group(self.id);
        lock::acquire(group.lock(), process);
        self.reserve_any(self.table.find(self.id), group, clock, process.id)
    }

    fn reserve_any(
        &mut self,
        found: Option<Slot<'a>>,
        group: Group<'a>,
        clock: impl Fn() -> Clock,
        worker: u32,
    ) -> bool {
        let Self {
            limit, table, id, ..
        } = *self;
        let now = table.time(group.advance_to(clock()));
        let Counter {
            slot: found,
            state: before,
            besides,
            ..
        } = if table.slides() {
            table.counter(id, &limit.rule, now)
        } else {
            Counter::in_slot(found)
        };
        let Step {
            mut reading,
            uncharged,
            charged,
        } = table.step(before, &limit.rule, limit.units, now);
        reading.spent += besides;
        let is_free = self
            .abuse
            .inspect(|it| it.find_new_values(id, reading))
            .and_then(AbuseCheck::new_values)
            == Some(0);
        let after = if is_free { uncharged } else { charged };
        let find_slots = || {
            let mut share = None;
            if let Rule::Concurrency(_) = limit.rule {
                let id = share_id(id, worker);
                share = Some(
                    table
                        .find(id)
                        .or_else(|| table.free_slot(id, now, |slot| Some(slot) == found))?,
                );
            }
            let slot = found.or_else(|| table.free_slot(id, now, |slot| Some(slot) == share))?;
            let is_update = before != 0 && share.is_none() && self.abuse.is_none();
            Some(Reserved {
                group,
                slot,
                share,
                is_update,
                reading,
                after,
            })
        };
        let reserved = if (is_free || reading.spent <= limit.most_spent) && after != 0 {
            find_slots()
        } else {
            None
        };
        match reserved {
            Some(reserved) => self.progress = Progress::Reserved(reserved),
            None => lock::release(group.lock()),
        }
        reserved.is_some()
    }

    #[inline(always)]
    fn commit(&self, process: Process) {
        let Progress::Reserved(Reserved {
            group,
            slot,
            is_update,
            after,
            ..
        }) = self.progress
        else {
            return;
        };
        if is_update {
            slot.set_state(after);
        } else {
            self.move_in(process);
        }
        group.count_pass();
        lock::release(group.lock());
    }

    fn move_in(&self, process: Process) {
        let Progress::Reserved(Reserved {
            slot,
            share,
            reading,
            after,
            ..
        }) = self.progress
        else {
            return;
        };
        if let Some(share) = share {
            self.table
                .grow_share(share, self.id, process.id, self.limit.cost);
        }
        self.table.write(slot, self.id, after);
        self.abuse
            .inspect(|abuse| abuse.mark_values(self.id, reading, true, process));
    }

    #[inline]
    pub fn holds_slot(&self) -> bool {
        matches!(
            self.progress,
            Progress::Reserved(Reserved { share: Some(_), .. })
        )
    }

    /// Then there is nothing left to decide.
    #[inline]
    pub fn is_exceeded(&self) -> bool {
        matches!(self.progress, Progress::Exceeded(_))
    }

    /// The claim that it stands for: charged if [`pass`] took it, and otherwise exceeded or still
    /// to be decided.
    #[inline]
    pub fn claim<U>(&self, tag: U) -> Claim<'a, U> {
        let mut claim = Claim::new(tag, self.table, &self.limit.rule, self.id, self.limit.cost);
        claim.abuse = self.abuse;
        match self.progress {
            Progress::Open => {}
            Progress::Reserved(Reserved {
                slot,
                share,
                reading,
                ..
            }) => {
                (claim.reading, claim.outcome, claim.slot, claim.share) =
                    (reading, Outcome::Charged, Some(slot), share);
                claim.count_new_values();
            }
            Progress::Exceeded(reading) => {
                (claim.reading, claim.outcome) = (reading, Outcome::Exceeded)
            }
        }
        claim
    }
}

/// Charges all the claims or none, and counts each in [`Table::fast_passes`]. They are of different
/// tables, in the order that [`decide`](super::decide) needs.
#[inline(always)]
pub fn pass<T>(
    claims: &mut [FastClaim<'_, T>],
    clock: impl Fn() -> Clock + Copy,
    process: Process,
) -> bool {
    let guard = UnlockOnPanic(claims, process.id);
    let passed = match guard.0 {
        // It stays in registers from its check to its charge.
        [only] => {
            let fits = only.reserve(true, clock, process);
            if fits {
                only.commit(process);
            }
            fits
        }
        _ => pass_several(guard.0, clock, process),
    };
    std::mem::forget(guard);
    passed
}

/// Apart from its caller, it has the registers to itself.
fn pass_several<T>(
    claims: &mut [FastClaim<'_, T>],
    clock: impl Fn() -> Clock + Copy,
    process: Process,
) -> bool {
    for claim in &mut *claims {
        if !claim.reserve(false, clock, process) {
            abandon(claims);
            return false;
        }
    }
    for claim in claims {
        claim.commit(process);
    }
    true
}

#[cold]
fn abandon<T>(claims: &mut [FastClaim<'_, T>]) {
    for claim in claims {
        if let Progress::Reserved(reserved) = std::mem::replace(&mut claim.progress, Progress::Open)
        {
            lock::release(reserved.group.lock());
        }
    }
}

/// A lock names its holder, so nothing need be noted on the way for a panic that never comes.
struct UnlockOnPanic<'s, 'a, T>(&'s mut [FastClaim<'a, T>], u32);

impl<T> Drop for UnlockOnPanic<'_, '_, T> {
    #[inline]
    fn drop(&mut self) {
        unlock_own(self.0, self.1);
    }
}

#[cold]
fn unlock_own<T>(claims: &[FastClaim<'_, T>], process_id: u32) {
    claims
        .iter()
        .for_each(|claim| lock::release_if_own(claim.table.group(claim.id).lock(), process_id));
}
