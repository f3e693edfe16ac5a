//! Collections in a request's own memory, which need no drop.

use crate::claim::Claim;
use crate::config::Zone;
use crate::{OutOfMemory, View};
use std::cell::Cell;
use std::ops::{Deref, DerefMut};

/// Most requests have one, which then takes no allocation of its own.
#[derive(Default)]
#[repr(u8)]
pub enum Claims<'r> {
    #[default]
    None,
    One(Claim<'r>),
    /// With how many of them are in use.
    Many(&'r mut [Claim<'r>], usize),
}

impl<'r> Claims<'r> {
    /// If it must grow, it makes room for at least `expected` more.
    #[inline(always)]
    pub fn push(
        &mut self,
        request: impl View<'r>,
        claim: Claim<'r>,
        expected: usize,
    ) -> Result<(), OutOfMemory> {
        match self {
            Self::None if expected == 1 => *self = Self::One(claim),
            Self::Many(room, length) if *length < room.len() => {
                room[*length] = claim;
                *length += 1;
            }
            _ => {
                let length = self.len();
                let room = request.fill(length + expected.max(length), |_| claim)?;
                if length > 0 {
                    room[..length].copy_from_slice(self);
                }
                *self = Self::Many(room, length + 1);
            }
        }
        Ok(())
    }

    pub fn retain(&mut self, keeps: impl Fn(&Claim<'r>) -> bool) {
        let mut kept = 0;
        for index in 0..self.len() {
            if keeps(&self[index]) {
                self.swap(kept, index);
                kept += 1;
            }
        }
        self.truncate(kept);
    }

    pub fn truncate(&mut self, kept: usize) {
        match self {
            Self::Many(_, length) => *length = kept.min(*length),
            _ if kept == 0 => *self = Self::None,
            _ => {}
        }
    }
}

impl<'r> Deref for Claims<'r> {
    type Target = [Claim<'r>];

    #[inline]
    fn deref(&self) -> &Self::Target {
        match self {
            Self::None => &[],
            Self::One(claim) => std::slice::from_ref(claim),
            Self::Many(room, length) => &room[..*length],
        }
    }
}

impl DerefMut for Claims<'_> {
    #[inline]
    fn deref_mut(&mut self) -> &mut Self::Target {
        match self {
            Self::None => &mut [],
            Self::One(claim) => std::slice::from_mut(claim),
            Self::Many(room, length) => &mut room[..*length],
        }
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
