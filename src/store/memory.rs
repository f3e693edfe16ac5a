//! What a node's workers share in order to keep one store exact.

use super::Stores;
use crate::nginx::{self, Conf, Cycle, Layout, Shared, with_cycle};
use limit_id_limiter::lock::{Process, Word};
use limit_id_policy::config::Error;
use limit_id_store::{Node, NodeMemory, Outbox, Roster};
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

pub struct Memory {
    outbox: Shared<OutboxLayout>,
    /// The stamps, and then the roster.
    words: Shared<[Word]>,
}

impl Memory {
    pub fn share(conf: &Conf<'_>, store: &str) -> Result<Self, Error> {
        let name = |content| format!("limit_id:{store}:{content}:v{LAYOUT_VERSION}");
        Ok(Self {
            outbox: conf.share::<OutboxLayout>(&name("outbox"), Outbox::BYTES, |it| {
                Outbox::new(it.words)
            })?,
            words: conf.share::<[Word]>(&name("roster"), Roster::BYTES, |it| Some(it.words))?,
        })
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
            roster: Roster::new(self.words.get(cycle)?.get(STAMPS..)?),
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
