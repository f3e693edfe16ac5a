//! From a line of the log to all that deciding it needs later, when the line is gone.

use super::tally::{Caller, Counts};
use super::zones::Zone;
use crate::request::Request;
use crate::site::scopes::Scope;
use crate::sources::{Known, Source};
use crate::words::harmless;
use limit_id_limiter::queue::Place;
use limit_id_limiter::stats::Status;
use limit_id_policy::View;
use limit_id_policy::claim::{Claim, Tag};
use limit_id_policy::config::{self, Block, Counted, Limit, Stage, Template};
use limit_id_policy::identify::{
    Failure, Identifier, Tables, counted_cost, label_of, names_one_account,
};
use limit_id_policy::settle::final_cost;
use std::collections::VecDeque;

/// What a request asks of one limit. The claim's receipt is its place in [`Job::notes`].
pub enum Ask {
    Claim(Claim<'static>),
    /// The request gets an error in its place.
    Fails(&'static Limit),
    /// Ends a stage.
    Decide(Stage),
}

pub struct Note {
    pub caller: usize,
    pub plan: usize,
    pub fair: (u64, u64),
    /// What the response makes of its cost.
    pub final_cost: Option<u64>,
    pub forgives: bool,
}

#[derive(Default)]
pub struct Job {
    /// The record's.
    pub number: u64,
    pub start: u64,
    pub duration: u64,
    /// Whether that holds a delay of unknown length.
    pub was_delayed: bool,
    pub was_refused: bool,
    pub answer: u16,
    pub asks: VecDeque<(&'static Block, Ask)>,
    pub notes: Vec<Note>,
    /// Those that have been decided, and from `open` on those of the stage that is under way.
    pub claims: Vec<Claim<'static>>,
    pub open: usize,
    /// Its zone and place in a queue.
    pub turn: Option<(usize, Place)>,
    /// Since when it waits, and its ticket.
    pub waiting: Option<(u64, u64)>,
    pub status: Option<(Status, Option<&'static config::Zone>)>,
    /// Each with its key's index, and until when it is confirmed.
    pub confirmations: Vec<((usize, u64), u64)>,
}

impl Job {
    pub fn raise(&mut self, status: Status, zone: Option<&'static config::Zone>) {
        self.status = self
            .status
            .filter(|(known, _)| *known > status)
            .or(Some((status, zone)));
    }

    pub fn meet<'r>(
        &mut self,
        request: &'r Request<'r>,
        (scope, returns): (&'static Scope, bool),
        zones: &mut [Zone],
        is_lifted: bool,
    ) {
        let (block, mut identifier) = (&scope.block, Identifier::default());
        let stages: &[Stage] = match returns {
            true => &[Stage::Return, Stage::QueuedForReturn],
            false if scope.checks_access && matches!(self.answer, 401 | 403) => {
                &[Stage::Early, Stage::Slots]
            }
            false => &[Stage::Early, Stage::Slots, Stage::Late, Stage::Queued],
        };
        for &stage in stages.iter().filter(|&&stage| block.has(stage)) {
            for limit in block
                .limits(stage)
                .filter(|limit| !limit.is_for_reservations())
            {
                let zone = &mut zones[limit.zone.index];
                zone.gaps
                    .iter()
                    .for_each(|&gap| request.sources.site.gaps.touch(gap));
                let abuse_tables = zone.abuse_tables;
                let tables = Tables {
                    counts: zone.table,
                    abuse_tables: |which| abuse_tables[which as usize].map(|it| -> &'r _ { it }),
                    overrides: None,
                };
                let found = identifier.claims(request, (block, limit), tables, |claim| {
                    let claim = self.keep(request, limit, claim, zone, is_lifted);
                    self.asks.push_back((block, Ask::Claim(claim)));
                    Ok(())
                });
                match found {
                    // The log's lack of it is no fault of the request's.
                    Err(Failure::Missing(key))
                        if matches!(request.sources.of_keys[key.index], Some(Err(_))) => {}
                    Err(_) => self.asks.push_back((block, Ask::Fails(limit))),
                    Ok(()) => {}
                }
            }
            self.asks.push_back((block, Ask::Decide(stage)));
        }
    }

    fn keep<'r>(
        &mut self,
        request: &'r Request<'r>,
        limit: &'static Limit,
        claim: Claim<'r>,
        zone: &mut Zone,
        is_lifted: bool,
    ) -> Claim<'static> {
        let (plan, tally) = (zone.plan_of(claim.rule, is_lifted), &mut zone.tally);
        let caller = *tally.by_id.entry(claim.id).or_insert_with(|| {
            tally.callers.push(Caller {
                label: label(request, &limit.zone, claim.id).into(),
                counts: Counts::default(),
                first_refused: 0,
            });
            tally.callers.len() - 1
        });
        if limit.needs_status() && self.answer == 0 {
            request.sources.site.gaps.touch(
                request
                    .sources
                    .lacking("status", "nothing is refunded, counted or forgiven"),
            );
        }
        let final_cost = match limit.count.has(self.answer) {
            true => Some(counted_cost(request, limit)),
            false if limit.is_metered() => request.logged_use(limit.zone.unit()),
            false => final_cost(request, limit),
        };
        let forgives = limit.forgive.has(self.answer) && names_one_account(request, &limit.zone);
        let tag = Tag {
            receipt: self.notes.len() as u64,
            ..Tag::of(limit)
        };
        self.notes.push(Note {
            caller,
            plan,
            fair: claim.tag.fair.copied().unwrap_or((0, 1)),
            final_cost,
            forgives,
        });
        let mut kept = Claim::new(
            tag,
            zone.table,
            zone.plans[plan].applied,
            claim.id,
            claim.cost,
        );
        (kept.needs, kept.dry_run, kept.abuse) = (
            claim.needs,
            claim.dry_run,
            claim.abuse.map(|it| zone.borrow_abuse(it)),
        );
        kept
    }
}

/// As the module shows it, and with an address where that would be only a hash.
fn label<'r>(request: &'r Request<'r>, zone: &'r config::Zone, id: u64) -> String {
    let (sources, address) = (request.sources, harmless(request.logged(Known::RemoteAddr)));
    let own = || harmless(label_of(request, zone, id).unwrap_or_default());
    match &zone.counted {
        Counted::Constant(_) => "everyone".to_owned(),
        Counted::Key(key) => match sources.of_keys[key.index] {
            Some(Ok(column)) => harmless(request.column(column)),
            _ => own(),
        },
        Counted::Text(template, _) => {
            let is_binary = matches!(template, Template::Single(it) if matches!(sources.of_variables[it.0], Source::BinaryAddress));
            let text = request.evaluate(template).unwrap_or_default();
            let octets = <[u8; 4]>::try_from(text)
                .map(Into::into)
                .or(<[u8; 16]>::try_from(text).map(Into::into));
            let is_address = is_binary
                || text.strip_prefix(b"ip:").unwrap_or(text) == address.as_bytes()
                || octets.ok() == request.client_address();
            if is_address {
                format!("ip:{address}")
            } else {
                format!("{}, first from {address}", own())
            }
        }
    }
}
