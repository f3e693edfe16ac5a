//! Changes to several entries of a zone's overrides, which are made all or not at all.

use super::{KeyvalZone, Keyvals, MAX_TRIES, Purpose, Unwritten, run, too_small};
use crate::nginx::{self, Level, with_cycle};
use limit_id_limiter::keyval::{KeyvalEntry, LockedKeyval, RelayedBlock, Topic};
use limit_id_policy::steer::Steering;
use limit_id_store::{
    CallError,
    keyval::{Reply, StoredKeyval, Swapped},
};

/// What some fields hold, each of which is an id and a topic.
type Entries = Vec<Option<KeyvalEntry>>;

fn live(entry: Option<KeyvalEntry>) -> Option<KeyvalEntry> {
    entry.filter(|it| it.expiry > nginx::clock().wall)
}

/// What to write so that the fields hold `new`. Removals come last, so that a worker that dies
/// halfway loses nothing.
fn difference(
    fields: &[(u64, Topic)],
    old: &[Option<KeyvalEntry>],
    new: &[Option<KeyvalEntry>],
) -> Vec<KeyvalEntry> {
    let changed = fields
        .iter()
        .zip(old.iter().zip(new))
        .filter(|(_, (old, new))| old != new);
    let mut writes: Vec<_> = changed
        .map(|(&(id, topic), (_, new))| new.clone().unwrap_or(KeyvalEntry::removal(id, topic)))
        .collect();
    writes.sort_by_key(|it| it.expiry == 0);
    writes
}

fn write_all(keyval: &LockedKeyval<'_>, writes: &[KeyvalEntry]) -> Swapped {
    let now = nginx::clock().wall;
    if !keyval.has_room_for_all(writes, now) {
        return Swapped::Full;
    }
    for entry in writes {
        keyval.restore(entry, now);
        keyval.set_revision([0; 2]);
    }
    Swapped::Done
}

/// Takes an entry of a store's, which may be about a zone without one.
pub(super) fn follow_relayed_block(entry: &KeyvalEntry) -> Option<()> {
    let RelayedBlock { zone, id, block } = entry.read()?;
    let is_it = |it: &KeyvalZone| {
        it.purpose == Purpose::Overrides && it.zone == zone && it.stored.is_none()
    };
    let local = with_cycle(|cycle| {
        cycle
            .main_conf::<Keyvals>()
            .zones
            .iter()
            .find(|it| is_it(it))
            .cloned()
    })??;
    let result = local.local.with(|keyval| {
        let keyval = keyval.open(nginx::process());
        let old = Steering::TOPICS.map(|topic| live(keyval.get(id, topic)));
        let block = live(block.map(|(block, expiry)| KeyvalEntry::new(id, expiry, &block)));
        let new = Steering {
            block,
            ..Steering::of(&old)
        }
        .entries();
        write_all(
            &keyval,
            &difference(&Steering::TOPICS.map(|topic| (id, topic)), &old, &new),
        )
    })?;
    if result == Swapped::Full {
        local.note_miss(entry);
        nginx::log(Level::Error, format_args!("{}", too_small(zone)));
    }
    Some(())
}

impl KeyvalZone {
    /// As this node has it.
    pub fn steering(&self, id: u64) -> Steering {
        let read =
            |keyval: LockedKeyval<'_>| Steering::TOPICS.map(|topic| live(keyval.get(id, topic)));
        let entries = self
            .local
            .with(|keyval| read(keyval.open(nginx::process())));
        Steering::of(&entries.unwrap_or_default())
    }

    /// Has `change` edit the fields' live entries, whoever else writes meanwhile, and gives what it
    /// has made of them.
    pub async fn commit<E>(
        &self,
        fields: &[(u64, Topic)],
        change: impl Fn(&mut [Option<KeyvalEntry>]) -> Result<(), E>,
    ) -> Result<Result<Entries, E>, Unwritten> {
        self.catch_up().await?;
        for _ in 0..MAX_TRIES {
            let (found, deadline) = self.read_fields(fields).await?;
            let old: Entries = found.iter().cloned().map(live).collect();
            let mut new = old.clone();
            if let Err(refusal) = change(&mut new) {
                return Ok(Err(refusal));
            }
            let writes = difference(fields, &old, &new);
            let Some(first) = writes.first() else {
                return Ok(Ok(new));
            };
            match self.write_if(fields, &found, &writes, deadline).await? {
                Swapped::Changed => {}
                Swapped::Full => {
                    self.note_miss(first);
                    return Err(Unwritten::NoRoom);
                }
                Swapped::Done => {
                    // The next poll does it, if this fails.
                    _ = self.catch_up().await;
                    return Ok(Ok(new));
                }
            }
        }
        Err(Unwritten::NoStore)
    }

    /// With the deadline for a write that follows at once.
    async fn read_fields(&self, fields: &[(u64, Topic)]) -> Result<(Entries, u64), CallError> {
        let Some((store, keyval)) = &self.stored else {
            let here = fields.iter().map(|&(id, topic)| self.get_here(id, topic));
            return Ok((here.collect(), u64::MAX));
        };
        let Reply {
            now,
            entries,
            numbers: [],
        } = keyval.read_reply(run(store, keyval.read_fields(fields)).await?)?;
        Ok((entries, now + store.timeout))
    }

    /// If the fields still hold what was `found`.
    async fn write_if(
        &self,
        fields: &[(u64, Topic)],
        found: &[Option<KeyvalEntry>],
        writes: &[KeyvalEntry],
        deadline: u64,
    ) -> Result<Swapped, Unwritten> {
        let Some((store, stored)) = &self.stored else {
            let result = self.local.with(|keyval| {
                let keyval = keyval.open(nginx::process());
                let is_same =
                    |(&(id, topic), found): (_, &Option<_>)| keyval.get(id, topic) == *found;
                if fields.iter().zip(found).all(is_same) {
                    write_all(&keyval, writes)
                } else {
                    Swapped::Changed
                }
            });
            return Ok(result.unwrap_or(Swapped::Full));
        };
        let has_room = self.local.with(|keyval| {
            keyval
                .open(nginx::process())
                .has_room_for_all(writes, nginx::clock().wall)
        });
        if has_room != Some(true) {
            return Ok(Swapped::Full);
        }
        match run(store, stored.commit(fields, found, writes, deadline)).await {
            Err(failure) if failure.may_have_run() => match self.read_fields(fields).await {
                Ok((now, _)) if now == found => Err(Unwritten::NoStore),
                Ok((now, _))
                    if writes
                        .iter()
                        .all(|it| now.iter().flatten().any(|now| now == it)) =>
                {
                    Ok(Swapped::Done)
                }
                _ => Err(Unwritten::Unknown),
            },
            reply => StoredKeyval::read_swaps(reply?)?
                .pop()
                .ok_or(Unwritten::NoStore),
        }
    }
}
