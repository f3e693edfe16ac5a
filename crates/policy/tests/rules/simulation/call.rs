//! A request in one of the simulation's workers.

use super::SLOTS;
use super::node::Worker;
use crate::request::{Node, Request};
use limit_id_limiter::clock::Clock;
use limit_id_limiter::lock::Process;
use limit_id_limiter::queue::{Locked, Queue};
use limit_id_limiter::state::Change;
use limit_id_limiter::table::{Entry, Table, Taken};
use limit_id_policy::admission::{Action, Admission, Driver, Notice, Phase, Watch};
use limit_id_policy::claim::Claim;
use limit_id_policy::config::{AbuseTable, Key, QueueTerms, Template, Variable, Zone};
use limit_id_policy::identify::Notes;
use limit_id_policy::steer::Overrides;
use limit_id_policy::{Body, OutOfMemory, View};
use std::fmt::Arguments;
use std::net::IpAddr;

const BUDGET: usize = 0;

thread_local! {
    /// For requests and for calls to a model, each without a store and with one.
    static CONFIGS: [[&'static Node; 2]; 2] = [
        ("quota=120/month", "cost=$cost settle=$used refund=5xx"),
        ("quota=6000/month unit=output_tokens", ""),
    ]
    .map(|(limit, terms)| ["", "store=fleet"].map(|store| Node::new(&format!(
        "limit_id_zone $user zone=budget:1m {limit} {store};
         limit_id_zone $user zone=slots:1m concurrent={SLOTS};
         / {{
             limit_id zone=budget {terms};
             limit_id zone=slots queue=3s max_queue=2;
         }}"
    ))));
}

pub fn id_of(user: &'static str) -> u64 {
    let request = CONFIGS.with(|it| it[0][0].request(&[("$user", user), ("$cost", "1")]));
    request.claims().ok().unwrap()[0].id
}

#[derive(Clone, Copy)]
pub struct Call {
    pub request: &'static Request,
    pub worker: &'static Worker,
}

impl Call {
    pub fn new(worker: &'static Worker, parts: &[(&'static str, &'static str)]) -> Self {
        let configs = CONFIGS.with(|it| it[usize::from(worker.world.has_calls)]);
        let request = configs[usize::from(worker.has_store)].request(parts);
        Self { request, worker }
    }

    pub fn enter(self, phase: Phase) -> Action<'static> {
        Admission::enter(self, self.request.node.config.block("/"), phase, false)
    }

    pub fn admitted(self) -> &'static Admission<'static> {
        self.request.admitted()
    }

    /// What it holds of its budget.
    pub fn held(self) -> u64 {
        let claims = self.admitted().claims().unwrap();
        let holds = claims.iter().filter_map(|claim| claim.hold);
        holds
            .filter(|it| it.is_taken())
            .map(|it| it.amount.get())
            .sum()
    }

    fn send(self, change: Change) {
        if let Change::Refund(id, _) = change {
            self.worker.memory.note_refund(id, self.clock());
        }
        self.worker.world.store.send(change, self.clock());
    }
}

impl Driver<'static> for Call {
    fn admission(self) -> Option<&'static Admission<'static>> {
        self.request.admission()
    }

    fn admission_or_new(self) -> Result<&'static Admission<'static>, OutOfMemory> {
        self.request.admission_or_new()
    }

    fn clock(self) -> Clock {
        self.worker.world.clock.get()
    }

    fn process(self) -> Process {
        self.worker.process
    }

    fn table(self, zone: &Zone) -> Option<&'static Table<'static>> {
        let memory = self.worker.memory;
        Some(if zone.index == BUDGET {
            &memory.own.table
        } else {
            &memory.slots
        })
    }

    fn abuse_table(self, _: &Zone, _: AbuseTable) -> Option<&'static Table<'static>> {
        None
    }

    fn queue(self, zone: &Zone) -> Option<(&'static Queue<'static>, QueueTerms)> {
        let (_, terms) = self.request.queue(zone)?;
        let Worker { memory, holds, .. } = self.worker;
        Some((
            if zone.index == BUDGET {
                &holds.queue
            } else {
                &memory.queue
            },
            terms,
        ))
    }

    fn holds_table(self, _: &Zone) -> Option<&'static Table<'static>> {
        Some(&self.worker.holds.table)
    }

    fn hold_in_store(self, claim: &Claim<'static>) -> Option<u64> {
        Some(self.worker.world.store.hold(claim, self.worker))
    }

    fn release_in_store(self, _: &Claim<'static>, receipt: u64) {
        self.worker
            .world
            .store
            .release(|its_receipt, _| its_receipt == receipt);
    }

    fn with_queue<R>(
        self,
        zone: &Zone,
        key: Option<u64>,
        work: impl FnOnce(&mut Locked<'_, '_>) -> R,
    ) -> Option<R> {
        let (result, _) = self.queue(zone)?.0.with(self.process(), |queue| {
            let result = work(queue);
            if let Some(key) = key {
                let slots = self.worker.memory.slots.in_flight(key, self.process());
                queue.call(key, if zone.index == BUDGET { 0 } else { slots });
            }
            result
        });
        Some(result)
    }

    fn forgive(self, _: &Zone, _: u64) {
        unreachable!("no line has forgive=");
    }

    fn watch(self, _: Watch) -> Result<(), OutOfMemory> {
        Ok(())
    }

    fn notify(self, _: Notice<'_, 'static>) {}

    fn overrides(self, zone: &Zone) -> Option<Overrides<'static>> {
        (zone.index == BUDGET).then(|| Overrides {
            keyval: &self.worker.world.overrides,
            now: self.clock().wall,
            process: self.process(),
        })
    }

    fn seen_and_unsent(
        self,
        zone: &Zone,
    ) -> Option<(&'static Table<'static>, &'static Table<'static>)> {
        let memory = self.worker.memory;
        zone.store
            .is_some()
            .then_some((&memory.seen.table, &memory.own.table))
    }

    fn amend_in_store(self, claim: &Claim<'static>, cost: u64) {
        let entry = Entry::Quota {
            count: cost.abs_diff(claim.cost),
            end: claim.reading.window_end,
        };
        let change = if cost > claim.cost {
            Change::Charge
        } else {
            Change::Refund
        };
        self.send(change(claim.id, entry));
    }

    fn subtract_in_store(self, _: &Claim<'static>, taken: Taken) {
        self.send(Change::Refund(taken.id, taken.entry));
    }
}

impl View<'static> for Call {
    fn headers(self) -> impl Iterator<Item = (&'static [u8], &'static [u8])> {
        self.request.headers()
    }

    fn authorization(self) -> Option<&'static [u8]> {
        self.request.authorization()
    }

    fn content_type(self) -> Option<&'static [u8]> {
        self.request.content_type()
    }

    fn queries(self) -> impl Iterator<Item = &'static [u8]> {
        self.request.queries()
    }

    fn client_address(self) -> Option<IpAddr> {
        self.request.client_address()
    }

    fn method(self) -> &'static [u8] {
        self.request.method()
    }

    fn path(self) -> &'static [u8] {
        self.request.path()
    }

    fn has_body(self) -> bool {
        self.request.has_body()
    }

    fn body(&self, max_length: usize) -> Body<'_> {
        self.request.body(max_length)
    }

    fn variable(self, variable: Variable) -> &'static [u8] {
        self.request.variable(variable)
    }

    fn peek(self, variable: Variable) -> &'static [u8] {
        self.request.peek(variable)
    }

    fn evaluate(self, template: &Template) -> Result<&'static [u8], OutOfMemory> {
        self.request.evaluate(template)
    }

    fn is_confirmed(self, key: &Key, id: u64) -> bool {
        self.request.is_confirmed(key, id)
    }

    fn notes(self) -> Option<&'static Notes<'static>> {
        self.request.notes()
    }

    fn notes_or_new(self) -> Result<&'static Notes<'static>, OutOfMemory> {
        self.request.notes_or_new()
    }

    fn put<T>(self, value: T) -> Result<&'static mut T, OutOfMemory> {
        self.request.put(value)
    }

    fn copy<T: Copy>(self, values: &[T]) -> Result<&'static mut [T], OutOfMemory> {
        self.request.copy(values)
    }

    fn fill<T: Copy>(
        self,
        count: usize,
        value: impl Fn(usize) -> T,
    ) -> Result<&'static mut [T], OutOfMemory> {
        self.request.fill(count, value)
    }

    fn fault(self, zone: Option<&Zone>, message: Arguments<'_>) {
        self.request.fault(zone, message)
    }
}
