//! Each node has a copy of a stored zone's overrides and of a key's confirmed credentials, so that
//! no request asks the store for them.
//!
//! One of its workers polls the fleet's revision, and fetches what has changed since the copy's. A
//! copy that is ahead of the store, as when that has restarted empty, is first added to it. Until a
//! new worker has seen a copy complete, each request has its own keys fetched ahead of the rest.

use super::{KeyvalZone, Keyvals, Purpose, run, too_small};
use crate::nginx::{self, Cycle, Level};
use crate::task;
use limit_id_limiter::keyval::{Confirmation, Keyval, KeyvalEntry, LockedKeyval, Subject};
use limit_id_policy::steer::Steering;
use limit_id_store::{
    CallError,
    keyval::{StoredKeyval, Swap},
};
use std::cell::{Cell, OnceCell};
use std::rc::Rc;

const POLL_MILLISECONDS: u64 = 250;
const SWAPS_A_CALL: usize = 200;

/// By store and purpose.
#[derive(Default)]
pub struct Copies(OnceCell<Vec<Rc<Polled>>>);

struct Polled {
    zones: Vec<Rc<KeyvalZone>>,
    is_polling: Cell<bool>,
}

pub fn start(cycle: Cycle<'_>) {
    let main = cycle.main_conf::<Keyvals>();
    let store_of = |zone: &Rc<KeyvalZone>| {
        zone.stored
            .as_ref()
            .map(|(store, _)| (store.name.clone(), zone.purpose as u8))
    };
    let mut copied: Vec<_> = main
        .zones
        .iter()
        .filter(|zone| zone.is_copied())
        .cloned()
        .collect();
    copied.sort_by_key(store_of);
    let polled = copied
        .chunk_by(|a, b| store_of(a) == store_of(b))
        .map(|zones| {
            Rc::new(Polled {
                zones: zones.to_vec(),
                is_polling: Cell::new(false),
            })
        });
    if !main.copies.0.get_or_init(|| polled.collect()).is_empty() {
        poll(cycle);
        nginx::every(POLL_MILLISECONDS, poll);
    }
}

fn all(cycle: Cycle<'_>) -> impl Iterator<Item = &Rc<Polled>> {
    cycle
        .main_conf::<Keyvals>()
        .copies
        .0
        .get()
        .into_iter()
        .flatten()
}

fn poll(cycle: Cycle<'_>) {
    for polled in all(cycle)
        .filter(|polled| !polled.is_polling.get())
        .cloned()
    {
        let take_turn = |keyval: &Keyval<'_>| {
            keyval.take_turn(nginx::clock().steady, POLL_MILLISECONDS * 4 / 5)
        };
        let is_loading = polled.zones.iter().any(|zone| !zone.is_loaded.get());
        if polled.zones[0].local.get(cycle).is_some_and(take_turn) || is_loading {
            polled.is_polling.set(true);
            task::spawn(async move {
                // The store's own line and metric tell of a failure.
                let _ = catch_up(&polled.zones.iter().map(Rc::as_ref).collect::<Vec<_>>()).await;
                polled.is_polling.set(false);
            });
        }
    }
}

/// For zones of one store and purpose.
async fn catch_up(zones: &[&KeyvalZone]) -> Result<(), CallError> {
    let Some((store, keyval)) = zones.first().and_then(|zone| zone.stored.as_ref()) else {
        return Ok(());
    };
    // Before the poll, so that no other worker's progress looks like the store's loss.
    let copies: Vec<_> = zones.iter().map(|zone| zone.copy_state()).collect();
    let head @ [epoch, number] = zones[0].poll().await?;
    // The store has gone back, which the other nodes must learn too.
    if copies
        .iter()
        .any(|(seen, _)| seen[0] == epoch && seen[1] > number)
    {
        run(store, keyval.renew(epoch)).await?;
    }
    for (zone, (seen, is_empty)) in zones.iter().zip(copies) {
        let is_ahead = seen[0] != epoch || seen[1] > number || epoch == 0;
        if is_ahead && !is_empty {
            zone.add_to_store().await?;
        }
        let is_level = seen == head && (is_empty || !is_ahead);
        if is_level || zone.fetch(seen, is_ahead).await? {
            zone.is_loaded.set(true);
        }
    }
    Ok(())
}

impl KeyvalZone {
    pub(super) fn is_copied(&self) -> bool {
        matches!(self.purpose, Purpose::Overrides | Purpose::Confirmed) && self.stored.is_some()
    }

    /// Before a write too, which must start from any entry that the store has lost.
    pub async fn catch_up(&self) -> Result<(), CallError> {
        if self.is_copied() {
            catch_up(&[self]).await
        } else {
            Ok(())
        }
    }

    /// The fleet's revision.
    pub(super) async fn poll(&self) -> Result<[u64; 2], CallError> {
        let (store, keyval) = self.stored.as_ref().ok_or(CallError::Down)?;
        StoredKeyval::read_poll(run(store, keyval.poll()).await?)
    }

    /// The copy's revision, and whether it is empty.
    fn copy_state(&self) -> ([u64; 2], bool) {
        self.local
            .with(|keyval| (keyval.open(nginx::process()).revision(), keyval.is_empty()))
            .unwrap_or(([0; 2], true))
    }

    /// What the store has on a key stands, even if that is a removal.
    async fn add_to_store(&self) -> Result<(), CallError> {
        let mut cursor = Some(0);
        while let Some(start) = cursor {
            let (entries, next, _) = self.scan(start).await?;
            let swaps: Vec<_> = entries
                .into_iter()
                .map(|new| Swap { old: None, new })
                .collect();
            // Even an empty call lets other requests run.
            for swaps in swaps
                .chunks(SWAPS_A_CALL)
                .chain(swaps.is_empty().then_some(&[][..]))
            {
                self.swap(swaps, u64::MAX).await?;
            }
            cursor = Some(next).filter(|&next| next != 0);
        }
        Ok(())
    }

    fn copy(&self, keyval: &LockedKeyval<'_>, entry: &KeyvalEntry) {
        match &self.confirmed {
            Some(confirmed) => confirmed.copy(entry),
            None => {
                keyval.restore(entry, nginx::clock().wall);
                super::commit::follow_relayed_block(entry);
            }
        }
    }

    /// Whether the copy may lack what the store has, while that can be asked.
    pub fn is_loading(&self) -> bool {
        !self.is_loaded.get() && self.stored.as_ref().is_some_and(|it| !it.0.is_down())
    }

    /// The most that [`Self::fetch_keys`] takes.
    pub fn timeout(&self) -> u64 {
        self.stored
            .as_ref()
            .map_or(0, |(store, _)| 2 * store.timeout)
    }

    /// Copies what the store has on these keys.
    pub async fn fetch_keys(&self, ids: &[u64]) -> Result<(), CallError> {
        let (store, stored) = self.stored.as_ref().ok_or(CallError::Down)?;
        // After a reload the copy is complete, and a whole node's requests need run no script.
        if self.poll().await? == self.copy_state().0 {
            return Ok(());
        }
        let topics: &[_] = match self.purpose {
            Purpose::Overrides => &Steering::TOPICS,
            _ => &[Confirmation::TOPIC],
        };
        let reply = stored.read_reply(run(store, stored.read_with_revision(ids, topics)).await?)?;
        let [epoch, number] = reply.numbers;
        let apply = |keyval: &Keyval<'_>| {
            let open = keyval.open(nginx::process());
            let [own_epoch, own_number] = open.revision();
            // A copy that has got further meanwhile has these entries, or later ones.
            if own_epoch != epoch || own_number < number {
                for entry in reply.entries.iter().flatten() {
                    self.copy(&open, entry);
                }
            }
        };
        self.local.with(apply).ok_or(CallError::Down)
    }

    /// Whether the copy has reached the store's revision.
    async fn fetch(&self, mut seen: [u64; 2], from_the_start: bool) -> Result<bool, CallError> {
        let Some((store, stored)) = &self.stored else {
            return Ok(true);
        };
        let mut since = if from_the_start { [0; 2] } else { seen };
        loop {
            let reply = stored.read_reply(run(store, stored.changes_since(since)).await?)?;
            let [epoch, number, has_more] = reply.numbers;
            if since[1] != 0 && since[0] != epoch {
                return Ok(false);
            }
            let apply = |keyval: &Keyval<'_>| {
                let open = keyval.open(nginx::process());
                let misses = keyval.fill().misses;
                // Otherwise another worker has got further, and these entries may be outdated.
                if open.revision() == seen {
                    for entry in reply.entries.iter().flatten() {
                        self.copy(&open, entry);
                    }
                    open.set_revision([epoch, number]);
                }
                (open.revision(), keyval.fill().misses > misses)
            };
            let (reached, has_missed) = self.local.with(apply).ok_or(CallError::Down)?;
            if has_missed {
                nginx::log(Level::Error, format_args!("{}", too_small(&self.zone)));
            }
            if reached[0] != epoch || reached[1] >= number && has_more == 0 {
                return Ok(reached[0] == epoch);
            }
            seen = reached;
            since = reached;
        }
    }
}
