//! Everything that happened: what clients sent and got, what the upstream received, and the faults.

use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{SystemTime, UNIX_EPOCH};

use crate::config::Generation;
use crate::features::Feature;

/// Microseconds since 1970, on the clock that nginx and Redis read too.
pub type Time = u64;
pub const MILLISECOND: Time = 1000;
pub const SECOND: Time = 1000 * MILLISECOND;

pub fn now() -> Time {
    SystemTime::now()
        .duration_since(UNIX_EPOCH)
        .unwrap()
        .as_micros() as Time
}

/// One request. Its place in [`Ledger::tickets`] travels with it as `X-Ticket`.
#[derive(Clone, Copy)]
pub struct Ticket {
    pub feature: &'static Feature,
    pub key: u64,
    /// The least that it stays charged, if it passes.
    pub weight: u64,
    /// Its limit, where that is not the feature's.
    pub limit: Option<u64>,
    /// How the upstream answers.
    pub status: u16,
    pub settled: u64,
    pub work_millis: u64,
    /// For a request to the API.
    pub steering: Option<Steering>,
    pub outcome: Outcome,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Steering {
    Block,
    /// Of 1.
    Credit,
    List,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Outcome {
    Pending,
    /// `author` is the ticket for which the upstream wrote this answer.
    Answered {
        status: u16,
        author: Option<usize>,
        at: Time,
    },
    Left,
    Disconnected,
    TimedOut,
}

impl Ticket {
    pub fn new(feature: &'static Feature, key: u64) -> Self {
        let outcome = Outcome::Pending;
        Self {
            feature,
            key,
            weight: 1,
            limit: None,
            status: 200,
            settled: 1,
            work_millis: 0,
            steering: None,
            outcome,
        }
    }

    pub fn path(&self) -> String {
        format!("/{}/", self.feature.name)
    }

    pub fn who(&self) -> String {
        format!("key{}", self.key)
    }

    pub fn answered_at(&self) -> Option<Time> {
        match self.outcome {
            Outcome::Answered { at, .. } => Some(at),
            _ => None,
        }
    }
}

/// A request that nginx let through. It was decided between `began` and `arrived`.
#[derive(Clone, Copy, Default)]
pub struct Arrival {
    pub ticket: usize,
    pub worker: u32,
    pub generation: usize,
    /// By its worker's cached clock, which is what limits go by.
    pub began: Time,
    pub arrived: Time,
    /// The upstream was still working on it at this time.
    pub worked_until: Time,
}

#[derive(Default)]
pub struct Ledger {
    pub tickets: Vec<Ticket>,
    /// The numbers of the tickets that steer.
    pub steered: Vec<usize>,
    pub arrivals: Vec<Arrival>,
    /// By number, each with a time before nginx was told of it.
    pub generations: Vec<(Generation, Time)>,
    pub killed_workers: Vec<u32>,
}

impl Ledger {
    /// Those of this kind that were sent for the same key as `ticket`.
    pub fn steerings(&self, ticket: &Ticket, kind: Steering) -> impl Iterator<Item = &Ticket> {
        let wanted = (ticket.key, ticket.feature.name, Some(kind));
        let all = self.steered.iter().map(|&number| &self.tickets[number]);
        all.filter(move |it| (it.key, it.feature.name, it.steering) == wanted)
    }

    /// When the memory that this request was counted in began to be replaced by a resize.
    pub fn replaced_at(&self, arrival: &Arrival) -> Option<Time> {
        let is_resized = self.tickets[arrival.ticket].feature.is_resized();
        let generations = &self.generations[arrival.generation..];
        generations
            .iter()
            .find(|(later, _)| is_resized && later.size != generations[0].0.size)
            .map(|&(_, at)| at)
    }
}

#[derive(Clone, Default)]
pub struct SharedLedger(Arc<Mutex<Ledger>>);

impl SharedLedger {
    pub fn lock(&self) -> MutexGuard<'_, Ledger> {
        self.0.lock().unwrap()
    }
}
