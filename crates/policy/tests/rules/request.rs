//! A request made of plain values, and tables to decide it in.

use crate::config::Config;
use limit_id_limiter::clock::Clock;
use limit_id_limiter::decide::decide;
use limit_id_limiter::lock::{Process, Word};
use limit_id_limiter::table::Table;
use limit_id_policy::claim::Claim;
use limit_id_policy::config::{Key, Stage, Template, Variable, Zone};
use limit_id_policy::identify::{Failure, Identifier, Notes, Tables};
use limit_id_policy::{Body, OutOfMemory, View};
use std::cell::RefCell;
use std::fmt::Arguments;
use std::net::IpAddr;

const NOW: Clock = Clock {
    steady: 86_400_000,
    wall: 1_798_761_600_000,
};

/// Everything is leaked, which a test can afford.
pub struct Node {
    pub config: &'static Config,
    tables: Vec<Table<'static>>,
}

pub struct Request {
    node: &'static Node,
    /// Headers, `$variables` and `body`.
    parts: Vec<(&'static str, &'static str)>,
    notes: Notes<'static>,
    pub faults: RefCell<Vec<String>>,
}

impl Node {
    pub fn new(text: &str) -> &'static Self {
        let config = Box::leak(Box::new(Config::new(text)));
        let table = |zone: &Zone| {
            let words = std::iter::repeat_with(Word::default)
                .take(4096)
                .collect::<Vec<_>>()
                .leak();
            Table::new(words, zone.memory.kind, zone.memory.on_full).unwrap()
        };
        Box::leak(Box::new(Self {
            tables: config.linked.zones.iter().map(|zone| table(zone)).collect(),
            config,
        }))
    }

    pub fn request(&'static self, parts: &[(&'static str, &'static str)]) -> &'static Request {
        let (notes, faults) = Default::default();
        Box::leak(Box::new(Request {
            node: self,
            parts: parts.to_vec(),
            notes,
            faults,
        }))
    }
}

impl Request {
    /// On all the limits of the block called `/`.
    pub fn claims(&'static self) -> Result<Vec<Claim<'static>>, Failure<'static>> {
        let (block, mut identifier, mut claims) = (
            self.node.config.block("/"),
            Identifier::default(),
            Vec::new(),
        );
        for limit in block.limits(Stage::All) {
            identifier.claims(
                self,
                (block, limit),
                Tables {
                    counts: &self.node.tables[limit.zone.index],
                    abuse_tables: |_| None,
                    overrides: None,
                },
                |claim| {
                    claims.push(claim);
                    Ok(())
                },
            )?;
        }
        Ok(claims)
    }

    pub fn decided(&'static self) -> Vec<Claim<'static>> {
        let mut claims = self.claims().ok().unwrap();
        decide(&mut claims, NOW, Process::among_the_living(1));
        claims
    }

    fn part(&self, wanted: &str) -> Option<&'static [u8]> {
        self.parts
            .iter()
            .find(|(name, _)| *name == wanted)
            .map(|(_, value)| value.as_bytes())
    }
}

impl View<'static> for &'static Request {
    fn headers(self) -> impl Iterator<Item = (&'static [u8], &'static [u8])> {
        self.parts
            .iter()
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

    fn fault(self, _: Option<&Zone>, message: Arguments<'_>) {
        self.faults.borrow_mut().push(message.to_string());
    }
}
