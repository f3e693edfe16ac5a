//! What a node's workers share in order to keep one store exact.

use super::Stores;
use crate::nginx::{self, Conf, Cycle, Layout, Shared, with_cycle};
use crate::state::{self, Contents};
use limit_id_limiter::{
    clock::Clock,
    lock::{Process, Word},
    rule::Kind,
    state::{Courier, Handover, Persistent},
    table::Entry,
};
use limit_id_policy::config::{self, Host, Keep, Keying, Result};
use limit_id_policy::report::{Area, Room};
use limit_id_store::{Node, NodeMemory, Outbox, Owed, Roster};
use std::cell::Cell;
use std::io;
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

struct KeptOutbox {
    outbox: Shared<OutboxLayout>,
    successor: Shared<[Word]>,
}

impl Contents for KeptOutbox {
    fn get<'c>(&'c self, cycle: Cycle<'c>) -> Option<Box<dyn Persistent + 'c>> {
        Some(Box::new(*self.outbox.get(cycle)?))
    }

    fn handover<'c>(&'c self, cycle: Cycle<'c>) -> Option<Box<dyn Handover + 'c>> {
        Some(Box::new(OutboxHandover {
            outbox: *self.outbox.get(cycle)?,
            successor: self.successor.get(cycle)?.first()?,
        }))
    }
}

/// Letters that are passed on leave the outbox. A copy that stayed might be sent long after the
/// store has forgotten that it has landed.
struct OutboxHandover<'m> {
    outbox: Outbox<'m>,
    successor: &'m Word,
}

impl Handover for OutboxHandover<'_> {
    fn contents(&self) -> &dyn Persistent {
        &self.outbox
    }

    fn successor_word(&self) -> &Word {
        self.successor
    }

    fn pass_on(&self, clock: Clock, process: Process, send: Courier<'_>) -> io::Result<()> {
        let letters = self.outbox.letters(process, |_, _| true);
        if !letters.is_empty() {
            send(&|output| self.outbox.save(clock, process, &mut |_, _| true, output))?;
        }
        for letter in letters {
            self.outbox.note_landed(letter.token, process);
        }
        Ok(())
    }
}

fn name(store: &str, content: &str) -> String {
    format!("limit_id:{store}:{content}:v{LAYOUT_VERSION}")
}

pub struct Memory {
    outbox: Shared<OutboxLayout>,
    is_kept: Cell<bool>,
    /// The stamps, and then the roster.
    words: Shared<[Word]>,
}

impl Memory {
    pub fn share(conf: &Conf<'_>, store: &str) -> Result<Self> {
        let outbox = conf.share::<OutboxLayout>(&name(store, "outbox"), Outbox::BYTES, |it| {
            Outbox::new(it.words)
        })?;
        Ok(Self {
            outbox: outbox.watch(conf, (store, Area::OUTBOX), |outbox| {
                let [used, capacity] = outbox.fill();
                Room::new(used, capacity, 0)
            }),
            is_kept: Cell::new(false),
            words: conf.share_words(&name(store, "roster"), Roster::BYTES)?,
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
    ) -> Result<()> {
        let state = zone.memory.state.beside("outbox");
        let title = format!("{store}/outbox");
        let is_brief = zone.memory.kind == Kind::Concurrency || zone.memory.state == Keep::Brief;
        if is_brief && zone.ban.is_none()
            || state::file_of(conf, &state, &title).is_none()
            || self.is_kept.replace(true)
        {
            return Ok(());
        }
        state::declare(conf, &state)?;
        let names = (&*title, &*name(store, "outbox"));
        let kept = KeptOutbox {
            outbox: self.outbox.clone(),
            successor: conf.share_words(&name(store, "successor"), conf.min_zone_size())?,
        };
        state::keep(conf, &state, keying, names, kept)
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

    pub fn get<'c>(&'c self, cycle: Cycle<'c>) -> Option<NodeMemory<'c>> {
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

    fn keep(&self, zone: usize, owed: Owed, id: u64, entry: Entry) -> bool {
        with_cycle(|cycle| cycle.main_conf::<Stores>().zones[zone].keep(cycle, owed, id, entry))
            == Some(true)
    }
}
