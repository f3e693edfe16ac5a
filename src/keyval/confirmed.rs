//! Keeps a node's accepted credentials in step with a store.
//!
//! A confirmation that fails to reach the store is sent again at the credential's next success. A
//! revocation has no next time. So the node notes it, sends it until the store has it, and sends it
//! again if the store comes back with an earlier confirmation.

use super::KeyvalZone;
use crate::memory::SharedTable;
use crate::nginx::{self, Cycle};
use crate::task;
use limit_id_limiter::{
    clock::HOUR,
    keyval::{Confirmation, KeyvalEntry, Subject},
    stats::Status,
    table::Entry,
};
use std::cell::Cell;
use std::rc::Rc;

/// A confirmation lasts so much longer in a store, so it is written no more often than this.
const SHARED_LONGER: u64 = HOUR;
/// The counter that goes up with each revocation to send.
const NEWS: Status = Status::Rejected;

pub(super) struct Confirmed {
    accepted: SharedTable,
    /// Each ends when a confirmation of the same moment would, which tells the later of the two.
    revoked: SharedTable,
    /// [`NEWS`], as it stood before this worker last sent all that was unsent.
    sent_through: Cell<Option<u64>>,
    is_sending: Cell<bool>,
}

/// A revocation's count in its table, which forgets the lowest first.
#[derive(Clone, Copy)]
enum Revocation {
    /// Most likely of an invented credential. It is sent only if the store turns out to know that.
    OfUnknown = 1,
    Sent,
    Unsent,
}

impl Confirmed {
    pub fn new(accepted: SharedTable, revoked: SharedTable) -> Self {
        Self {
            accepted,
            revoked,
            sent_through: Cell::new(None),
            is_sending: Cell::new(false),
        }
    }

    fn mark(&self, id: u64, revocation: Revocation, end: u64) {
        let count = revocation as u64;
        let entry = Entry::Quota { count, end };
        let (clock, process) = (nginx::clock(), nginx::process());
        self.revoked.with(|revoked| {
            match revocation {
                Revocation::Sent => revoked.table.merge(id, entry, |_, new| new, clock, process),
                _ => revoked.table.put(id, entry, clock, process),
            }
            if let Revocation::Unsent = revocation {
                revoked.count(NEWS);
            }
        });
    }

    fn revoked_until(&self, id: u64) -> Option<u64> {
        match self.revoked.with(|it| it.table.get(id, nginx::clock()))?? {
            Entry::Quota { end, .. } => Some(end),
            _ => None,
        }
    }

    /// Takes an entry of the store's.
    pub fn copy(&self, &KeyvalEntry { id, expiry, .. }: &KeyvalEntry) {
        let (clock, process) = (nginx::clock(), nginx::process());
        if expiry == 0 {
            self.accepted.with(|it| it.table.remove(id, process));
        } else if let Some(end) = self.revoked_until(id).filter(|&end| end >= expiry) {
            self.mark(id, Revocation::Unsent, end);
        } else {
            let entry = Entry::Quota {
                count: 1,
                end: expiry,
            };
            self.accepted
                .with(|it| it.table.put(id, entry, clock, process));
        }
    }
}

impl KeyvalZone {
    /// Tells the store of a credential that this node has accepted until `end`.
    pub fn confirm(self: &Rc<Self>, id: u64, end: u64) {
        if let Some(Confirmed { revoked, .. }) = &self.confirmed {
            revoked.with(|it| it.table.remove(id, nginx::process()));
        }
        let zone = Rc::clone(self);
        let entry = KeyvalEntry::new(id, end + SHARED_LONGER, &Confirmation);
        task::spawn(async move { _ = zone.update(id, entry.topic, |_| entry.clone()).await });
    }

    /// For a credential that has got 401, and would otherwise have been accepted until `end`.
    pub fn revoke(self: &Rc<Self>, id: u64, end: u64, was_known: bool) {
        let Some(confirmed) = &self.confirmed else {
            return;
        };
        let end = end + SHARED_LONGER;
        if !was_known {
            confirmed.mark(id, Revocation::OfUnknown, end);
            return;
        }
        confirmed.mark(id, Revocation::Unsent, end);
        let zone = Rc::clone(self);
        task::spawn(async move { _ = zone.send_revocation(id, end).await });
    }

    async fn send_revocation(&self, id: u64, end: u64) -> Option<()> {
        let unless_later = |found: Option<&KeyvalEntry>| match found {
            Some(later) if later.expiry > end => later.clone(),
            _ => KeyvalEntry::removal(id, Confirmation::TOPIC),
        };
        self.update(id, Confirmation::TOPIC, unless_later)
            .await
            .ok()?;
        let confirmed = self.confirmed.as_ref()?;
        // It may have been accepted again meanwhile, or revoked once more.
        if confirmed.revoked_until(id) == Some(end) {
            confirmed.mark(id, Revocation::Sent, end);
        }
        Some(())
    }

    /// For each worker's tick.
    pub(super) fn send_revocations(self: &Rc<Self>, cycle: Cycle<'_>) -> Option<()> {
        let (confirmed, (store, _)) = self.confirmed.as_ref().zip(self.stored.as_ref())?;
        let revoked = confirmed.revoked.get(cycle)?;
        let news = Some(revoked.requests(NEWS));
        if news == confirmed.sent_through.get() || store.is_down() || confirmed.is_sending.get() {
            return None;
        }
        let if_unsent = |(id, entry)| match entry {
            Entry::Quota { count, end } if count == Revocation::Unsent as u64 => Some((id, end)),
            _ => None,
        };
        let unsent: Vec<_> = revoked
            .table
            .entries(nginx::clock())
            .filter_map(if_unsent)
            .collect();
        confirmed.is_sending.set(true);
        let zone = Rc::clone(self);
        task::spawn(async move {
            let mut is_done = true;
            for (id, end) in unsent {
                is_done = is_done && zone.send_revocation(id, end).await.is_some();
            }
            if let Some(confirmed) = &zone.confirmed {
                confirmed.sent_through.set(news.filter(|_| is_done));
                confirmed.is_sending.set(false);
            }
        });
        Some(())
    }
}
