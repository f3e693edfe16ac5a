//! What a node's workers share in order to keep one store exact.

use super::Stores;
use crate::nginx::{self, Conf, Cycle, Layout, Shared, with_cycle};
use crate::state::{self, Contents};
use limit_id_limiter::lock::{Process, Word};
use limit_id_limiter::rule::Kind;
use limit_id_limiter::state::Persistent;
use limit_id_policy::config::{self, Error, Keep, Keying};
use limit_id_store::{Node, NodeMemory, Outbox, Roster};
use std::cell::Cell;
use std::sync::atomic::Ordering::SeqCst;

const LAYOUT_VERSION: u32 = 1;
/// Keys that share one are only checked more often.
const STAMPS: usize = 4096;

pub struct OutboxLayout;

impl Layout for OutboxLayout {
    type Over<'m> = Outbox<'m>;

    fn shorten<'a, 'm: 'a>(over: &'a Outbox<'m>) -> &'a Outbox<'a> {
        over
    }
}

impl Contents for Shared<OutboxLayout> {
    fn get<'c>(&'c self, cycle: Cycle<'c>) -> Option<Box<dyn Persistent + 'c>> {
        Some(Box::new(*self.get(cycle)?))
    }
}

fn name(store: &str, content: &str) -> String {
    format!("limit_id:{store}:{content}:v{LAYOUT_VERSION}")
}

pub struct Memory {
    outbox: Shared<OutboxLayout>,
    is_kept: Cell<bool>,
    /// Of the configuration, counted from the start.
    generation: Cell<u64>,
    /// The stamps, the newest generation, and then the roster.
    words: Shared<[Word]>,
}

impl Memory {
    pub fn share(conf: &Conf<'_>, store: &str) -> Result<Self, Error> {
        Ok(Self {
            outbox: conf.share::<OutboxLayout>(&name(store, "outbox"), Outbox::BYTES, |it| {
                Outbox::new(it.words)
            })?,
            is_kept: Cell::new(false),
            generation: Cell::new(0),
            words: conf
                .share::<[Word]>(&name(store, "roster"), Roster::BYTES, |it| Some(it.words))?,
        })
    }

    /// The outbox is kept over a restart, beside the first of the store's zones that has anything
    /// to keep.
    pub fn keep_for(
        &self,
        conf: &mut Conf<'_>,
        keying: &Keying,
        store: &str,
        zone: &config::Zone,
    ) -> Result<(), Error> {
        let (state, title) = (
            zone.memory.state.beside("outbox"),
            format!("{store}/outbox"),
        );
        let is_brief = zone.memory.kind == Kind::Concurrency || zone.memory.state == Keep::Brief;
        if is_brief && zone.ban.is_none()
            || state::file_of(conf, &state, &title).is_none()
            || self.is_kept.replace(true)
        {
            return Ok(());
        }
        state::declare(conf, &state)?;
        let names = (&*title, &*name(store, "outbox"));
        state::keep(conf, &state, keying, names, self.outbox.clone())
    }

    fn newest_generation<'c>(&'c self, cycle: Cycle<'c>) -> Option<&'c Word> {
        self.words.get(cycle)?.get(STAMPS)
    }

    /// In the master, before a configuration's workers start.
    pub fn begin_generation(&self, cycle: Cycle<'_>) {
        if let Some(newest) = self.newest_generation(cycle) {
            self.generation.set(newest.fetch_add(1, SeqCst) + 1);
        }
    }

    /// Whether a reload may have moved this worker's unsent counts to a table of another size.
    pub fn is_outdated(&self, cycle: Cycle<'_>) -> bool {
        self.newest_generation(cycle)
            .is_some_and(|newest| newest.load(SeqCst) != self.generation.get())
    }

    /// Lets the refunds of outdated workers go, once all that they may be of is in the outbox.
    pub fn release_refunds(&self, cycle: Cycle<'_>, has_unsent: impl FnOnce() -> bool) {
        if let Some(outbox) = self.outbox.get(cycle).filter(|it| !it.is_empty())
            && !self.is_outdated(cycle)
            && !has_unsent()
        {
            outbox.release(nginx::clock(), nginx::process());
        }
    }

    pub fn stamp<'c>(&'c self, cycle: Cycle<'c>, id: u64) -> Option<&'c Word> {
        self.words.get(cycle)?.get(id as usize % STAMPS)
    }

    /// A worker that was killed as it counted has left its stamp odd.
    pub fn even_out_stamps(&self, cycle: Cycle<'_>) {
        for word in self
            .words
            .get(cycle)
            .iter()
            .flat_map(|it| it.iter().take(STAMPS))
        {
            let _ = word.fetch_update(SeqCst, SeqCst, |it| (it % 2 == 1).then_some(it + 1));
        }
    }

    fn get<'c>(&'c self, cycle: Cycle<'c>) -> Option<NodeMemory<'c>> {
        Some(NodeMemory {
            outbox: *self.outbox.get(cycle)?,
            roster: Roster::new(self.words.get(cycle)?.get(STAMPS + 1..)?),
        })
    }
}

pub struct ThisNode;

impl Node for ThisNode {
    fn lend(&self, store: usize, work: &mut dyn FnMut(NodeMemory<'_>, Process)) {
        with_cycle(|cycle| {
            if let Some(memory) = cycle.main_conf::<Stores>().stores[store].memory.get(cycle) {
                work(memory, nginx::process());
            }
        });
    }
}
