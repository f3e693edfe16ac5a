//! What stands in for nginx in a replay: one worker, its zones, its clock and its timers.

use super::memory::Memory;
use super::zones::ReplayZone;
use crate::sources::Sources;
use limit_id_limiter::clock::{Clock, DAY};
use rustc_hash::FxHashMap;
use std::cell::{Cell, RefCell};
use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::task::Poll;

/// Of those at one time, ends come first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Timer {
    End,
    /// It is called to a slot or displaced, or its time in the queue is up.
    Turn,
    Delay,
}

#[derive(Default)]
pub struct Worker {
    /// By the zones' indexes.
    pub(super) memory: Vec<Memory>,
    /// Likewise.
    pub(super) zones: RefCell<Vec<ReplayZone>>,
    pub(super) is_lifted: bool,
    /// Until when each credential is confirmed, by its key's index and its id.
    pub confirmed: RefCell<FxHashMap<(usize, u64), u64>>,
    start: Cell<u64>,
    now: Cell<u64>,
    /// Each with its time and its record's number.
    timers: RefCell<BinaryHeap<Reverse<(u64, Timer, u64)>>>,
}

impl Worker {
    pub(super) fn new(sources: &Sources, is_lifted: bool) -> Option<Self> {
        let all = sources.site.linked.zones.iter();
        let memory = all
            .clone()
            .map(|zone| Memory::new(sources, zone, is_lifted));
        Some(Self {
            memory: memory.collect::<Option<_>>()?,
            zones: RefCell::new(all.map(|zone| ReplayZone::new(zone)).collect()),
            is_lifted,
            ..Self::default()
        })
    }

    pub(super) fn start(&self) -> u64 {
        self.start.get()
    }

    pub(super) fn now(&self) -> u64 {
        self.now.get()
    }

    pub(super) fn clock(&self) -> Clock {
        Clock {
            steady: self.now() - self.start() + DAY,
            wall: self.now(),
        }
    }

    pub(super) fn advance_to(&self, time: u64) {
        if self.start() == 0 {
            self.start.set(time);
        }
        self.now.update(|now| now.max(time));
    }

    pub(super) fn set_timer(&self, time: u64, timer: Timer, number: u64) {
        self.timers
            .borrow_mut()
            .push(Reverse((time, timer, number)));
    }

    /// The time and the record of the first timer that is due by `end`.
    pub(super) fn next_event(&self, end: u64) -> Option<(u64, u64)> {
        let mut timers = self.timers.borrow_mut();
        let &Reverse((time, _, number)) = timers.peek().filter(|next| next.0.0 <= end)?;
        timers.pop();
        Some((time, number))
    }

    /// A turn ends early when it is called. Another wait outlasts the stale timer of a turn.
    pub(super) async fn wait_until(&self, time: u64, timer: Timer, number: u64) {
        self.set_timer(time, timer, number);
        let mut has_waited = false;
        std::future::poll_fn(|_| {
            if has_waited && (timer == Timer::Turn || self.now() >= time) {
                return Poll::Ready(());
            }
            has_waited = true;
            Poll::Pending
        })
        .await;
    }
}
