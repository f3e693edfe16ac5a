//! Collections in a request's own memory, which need no drop.

use crate::claim::Claim;
use crate::config::Zone;
use crate::{OutOfMemory, View};
use std::cell::Cell;
use std::ops::{Deref, DerefMut};

#[derive(Default)]
pub struct Claims<'r> {
    room: &'r mut [Claim<'r>],
    length: usize,
}

impl<'r> Claims<'r> {
    /// If it must grow, it makes room for at least `expected` more.
    #[inline]
    pub fn push(
        &mut self,
        request: impl View<'r>,
        claim: Claim<'r>,
        expected: usize,
    ) -> Result<(), OutOfMemory> {
        if let Some(free) = self.room.get_mut(self.length) {
            *free = claim;
        } else {
            let room = request.repeat(claim, self.length + expected.max(self.length))?;
            if self.length > 0 {
                room[..self.length].copy_from_slice(self.room);
            }
            self.room = room;
        }
        self.length += 1;
        Ok(())
    }

    pub fn truncate(&mut self, length: usize) {
        self.length = self.length.min(length);
    }
}

impl<'r> Deref for Claims<'r> {
    type Target = [Claim<'r>];

    #[inline]
    fn deref(&self) -> &Self::Target {
        &self.room[..self.length]
    }
}

impl DerefMut for Claims<'_> {
    #[inline]
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut self.room[..self.length]
    }
}

#[derive(Default)]
pub struct ZoneSet<'r>(Cell<Option<&'r Member<'r>>>);

struct Member<'r> {
    zone: usize,
    next: Option<&'r Self>,
}

impl<'r> ZoneSet<'r> {
    pub fn contains(&self, zone: &Zone) -> bool {
        std::iter::successors(self.0.get(), |it| it.next).any(|it| it.zone == zone.index)
    }

    /// Whether the zone is new to it.
    pub fn insert(&self, request: impl View<'r>, zone: &Zone) -> Result<bool, OutOfMemory> {
        if self.contains(zone) {
            return Ok(false);
        }
        let next = self.0.get();
        self.0.set(Some(request.put(Member {
            zone: zone.index,
            next,
        })?));
        Ok(true)
    }
}
