//! A request made of plain values, and tables to decide it in.

use crate::config::Config;
use limit_id_limiter::clock::Clock;
use limit_id_limiter::decide::decide;
use limit_id_limiter::lock::Word;
use limit_id_limiter::queue::Queue;
use limit_id_limiter::rule::Kind;
use limit_id_limiter::table::{OnFull, Table};
use limit_id_policy::admission::{Admission, Driver};
use limit_id_policy::claim::Claim;
use limit_id_policy::config::{Key, QueueTerms, Template, Variable, Zone};
use limit_id_policy::identify::{Failure, Identifier, Notes};
use limit_id_policy::{Body, OutOfMemory, View};
use std::cell::{Cell, RefCell};
use std::fmt::Arguments;
use std::net::IpAddr;

const START: Clock = Clock {
    steady: 86_400_000,
    wall: 1_798_761_600_000,
};

/// Everything is leaked, which a test can afford.
pub struct Node {
    pub config: &'static Config,
    pub clock: Cell<Clock>,
    pub tables: Vec<Table<'static>>,
    /// What a store would hold for each zone.
    pub stored: Vec<Table<'static>>,
    /// By zone: the node's holds, and the store's.
    pub holds: Vec<[Table<'static>; 2]>,
    pub queues: Vec<Option<(Queue<'static>, QueueTerms)>>,
}

pub struct Request {
    pub node: &'static Node,
    /// Headers, `$variables` and `body`. The last of a name counts.
    pub parts: RefCell<Vec<(&'static str, &'static str)>>,
    notes: Notes<'static>,
    pub faults: RefCell<Vec<String>>,
    pub kept: Cell<Option<&'static Admission<'static>>>,
}

fn words(count: usize) -> &'static [Word] {
    Vec::from_iter(std::iter::repeat_with(Word::default).take(count)).leak()
}

pub fn holds_table() -> Table<'static> {
    Table::new(words(4096), Kind::Concurrency, OnFull::Refuse).unwrap()
}

impl Node {
    pub fn new(text: &str) -> &'static Self {
        let config = Box::leak(Box::new(Config::new(text)));
        let zones = || config.linked.zones.iter();
        let tables = || {
            zones()
                .map(|zone| zone.memory.table(words(4096)).unwrap())
                .collect()
        };
        let queue = |zone: &Zone| {
            let for_holds = zone.unit().is_metered().then_some(QueueTerms::FOR_HOLDS);
            let terms = config
                .linked
                .queue_terms(&config.names, zone)
                .unwrap()
                .or(for_holds)?;
            let queue = Queue::new(words(Queue::words_for(100)))?;
            queue.set_limit(terms.limit?);
            Some((queue, terms))
        };
        Box::leak(Box::new(Self {
            clock: Cell::new(START),
            tables: tables(),
            stored: tables(),
            holds: zones().map(|_| [holds_table(), holds_table()]).collect(),
            queues: zones().map(|zone| queue(zone)).collect(),
            config,
        }))
    }

    pub fn request(&'static self, parts: &[(&'static str, &'static str)]) -> &'static Request {
        Box::leak(Box::new(Request {
            node: self,
            parts: RefCell::new(parts.to_vec()),
            notes: Notes::default(),
            faults: RefCell::default(),
            kept: Cell::default(),
        }))
    }
}

impl Request {
    /// On all the limits of the block called `/`.
    pub fn claims(&'static self) -> Result<Vec<Claim<'static>>, Failure<'static>> {
        let block = self.node.config.block("/");
        let mut identifier = Identifier::default();
        let mut claims = Vec::new();
        for limit in block.limits() {
            identifier.claims(self, block, limit, |claim| {
                claims.push(claim);
                Ok(())
            })?;
        }
        Ok(claims)
    }

    pub fn decided(&'static self) -> Vec<Claim<'static>> {
        let mut claims = self.claims().ok().unwrap();
        decide(&mut claims, self.clock(), self.process());
        claims
    }

    pub fn part(&self, wanted: &str) -> Option<&'static [u8]> {
        let parts = self.parts.borrow();
        let part = parts.iter().rfind(|(name, _)| *name == wanted);
        part.map(|(_, value)| value.as_bytes())
    }
}

impl View<'static> for &'static Request {
    fn headers(self) -> impl Iterator<Item = (&'static [u8], &'static [u8])> {
        self.parts
            .borrow()
            .clone()
            .into_iter()
            .map(|(name, value)| (name.as_bytes(), value.as_bytes()))
    }

    fn authorization(self) -> Option<&'static [u8]> {
        self.part("Authorization")
    }

    fn content_type(self) -> Option<&'static [u8]> {
        self.part("Content-Type")
    }

    fn queries(self) -> impl Iterator<Item = &'static [u8]> {
        self.part("$args").into_iter()
    }

    fn client_address(self) -> Option<IpAddr> {
        Some([203, 0, 113, 7].into())
    }

    fn method(self) -> &'static [u8] {
        b"POST"
    }

    fn path(self) -> &'static [u8] {
        self.part("$uri").unwrap_or(b"/")
    }

    fn has_body(self) -> bool {
        self.part("body").is_some()
    }

    fn body(&self, max_length: usize) -> Body<'_> {
        match self.part("body").unwrap() {
            b"unread" => Body::Unread,
            body if body.len() > max_length => Body::TooLarge,
            body => Body::Whole(body.into()),
        }
    }

    fn variable(self, variable: Variable) -> &'static [u8] {
        self.part(&format!(
            "${}",
            self.node.config.names.variables.borrow()[variable.0]
        ))
        .unwrap_or_default()
    }

    fn peek(self, variable: Variable) -> &'static [u8] {
        self.variable(variable)
    }

    fn evaluate(self, template: &Template) -> Result<&'static [u8], OutOfMemory> {
        Ok(template
            .variables()
            .iter()
            .flat_map(|&it| self.variable(it))
            .copied()
            .collect::<Vec<_>>()
            .leak())
    }

    fn is_confirmed(self, _: &Key, _: u64) -> bool {
        self.part("$confirmed").is_some()
    }

    fn notes(self) -> Option<&'static Notes<'static>> {
        Some(&self.notes)
    }

    fn notes_or_new(self) -> Result<&'static Notes<'static>, OutOfMemory> {
        Ok(&self.notes)
    }

    fn put<T>(self, value: T) -> Result<&'static mut T, OutOfMemory> {
        Ok(Box::leak(Box::new(value)))
    }

    fn copy<T: Copy>(self, values: &[T]) -> Result<&'static mut [T], OutOfMemory> {
        Ok(values.to_vec().leak())
    }

    fn fill<T: Copy>(
        self,
        count: usize,
        value: impl Fn(usize) -> T,
    ) -> Result<&'static mut [T], OutOfMemory> {
        Ok(Vec::from_iter((0..count).map(value)).leak())
    }

    fn fault(self, _: Option<&Zone>, message: Arguments<'_>) {
        self.faults.borrow_mut().push(message.to_string());
    }
}
