//! Drives a request's admission one action at a time, beside a model of a store.

use crate::request::{Node, Request};
use limit_id_limiter::claim::{Claim as AnyClaim, StoreAnswer};
use limit_id_limiter::clock::Clock;
use limit_id_limiter::decide::{amend, decide};
use limit_id_limiter::hold::Hold;
use limit_id_limiter::lock::Process;
use limit_id_limiter::queue::{Locked, Queue};
use limit_id_limiter::table::Table;
use limit_id_policy::OutOfMemory;
use limit_id_policy::admission::{
    Action, Admission, Arrival, Driver, Event, Notice, OnError, Phase, Watch,
};
use limit_id_policy::claim::Claim;
use limit_id_policy::config::{AbuseTable, QueueTerms, Zone, ZoneKey};
use limit_id_policy::report::Spending;

impl Driver<'static> for &'static Request {
    fn admission(self) -> Option<&'static Admission<'static>> {
        self.kept.get()
    }

    fn admission_or_new(self) -> Result<&'static Admission<'static>, OutOfMemory> {
        let kept = self.kept.get().unwrap_or_else(|| Box::leak(Box::default()));
        self.kept.set(Some(kept));
        Ok(kept)
    }

    fn clock(self) -> Clock {
        self.node.clock.get()
    }

    fn process(self) -> Process {
        Process::among_the_living(1)
    }

    fn table(self, zone: &Zone) -> Option<&'static Table<'static>> {
        self.node.tables.get(zone.index)
    }

    fn abuse_table(self, _: &Zone, _: AbuseTable) -> Option<&'static Table<'static>> {
        None
    }

    fn holds_table(self, zone: &Zone) -> Option<&'static Table<'static>> {
        Some(&self.node.holds[zone.index][0])
    }

    fn release_in_store(self, claim: &Claim<'static>, _: u64) {
        let [_, stored] = &self.node.holds[claim.tag.limit.zone.index];
        stored.release(claim.id, claim.hold.unwrap().amount.get(), self.process());
    }

    fn queue(self, zone: &Zone) -> Option<(&'static Queue<'static>, QueueTerms)> {
        let (queue, terms) = self.node.queues[zone.index].as_ref()?;
        Some((queue, *terms))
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
                let slots = self.node.counts(zone).in_flight(key, self.process());
                queue.call(key, if zone.unit().is_metered() { 0 } else { slots });
            }
            result
        });
        Some(result)
    }

    fn forgive(self, zone: &Zone, id: u64) {
        self.node.counts(zone).remove(id, self.process());
    }

    fn watch(self, _: Watch) -> Result<(), OutOfMemory> {
        Ok(())
    }

    fn notify(self, _: Notice<'_, 'static>) {}

    fn arrival(self) -> Arrival {
        match (self.part("error_page"), self.part("post_action")) {
            (_, Some(_)) => Arrival::AfterResponse,
            (Some(_), _) => Arrival::ErrorPage,
            _ => Arrival::Direct,
        }
    }

    fn has_suspect_token(self) -> bool {
        self.part("forged").is_some()
    }

    fn on_error(self, _: &Zone) -> OnError {
        let name = self.part("on_error").and_then(|it| str::from_utf8(it).ok());
        name.and_then(OnError::named).unwrap_or(OnError::Local)
    }

    fn amend_in_store(self, claim: &Claim<'static>, cost: u64) {
        // The store's own record of a slot is the worker's share, which a claim of 0 finds.
        let mut stored = [AnyClaim::new(
            (),
            self.node.counts(&claim.tag.limit.zone),
            claim.rule,
            claim.id,
            0,
        )];
        decide(&mut stored, self.clock(), self.process());
        let [mut stored] = stored;
        stored.cost = claim.cost;
        stored.reading = claim.reading;
        amend(&mut stored, cost, self.clock(), self.process());
    }
}

impl Node {
    fn counts(&'static self, zone: &Zone) -> &'static Table<'static> {
        let tables = if zone.store.is_some() {
            &self.stored
        } else {
            &self.tables
        };
        &tables[zone.index]
    }

    /// What all keys have spent in each zone, and hold, such as `daily=1 budget=15+100`.
    pub fn spent(&'static self) -> String {
        let clock = self.clock.get();
        let of_zone = |zone: &Zone| {
            let table = self.counts(zone);
            let entries = match zone.counted {
                ZoneKey::Constant(id) => Vec::from_iter(table.get(id, clock)),
                _ => table.entries(clock).map(|(_, entry)| entry).collect(),
            };
            let spent = entries
                .into_iter()
                .map(|it| Spending::of(Some(it), clock).spent);
            let holds = &self.holds[zone.index][usize::from(zone.store.is_some())];
            let held = match zone.counted {
                ZoneKey::Constant(id) => Spending::of(holds.get(id, clock), clock).spent,
                _ => 0,
            };
            let text = format!("{}={}", zone.name, spent.sum::<u64>());
            if held > 0 {
                format!("{text}+{held}")
            } else {
                text
            }
        };
        Vec::from_iter(self.config.linked.zones.iter().map(|zone| of_zone(zone))).join(" ")
    }

    pub fn wait(&self, milliseconds: u64) {
        self.clock.set(self.clock.get().after(milliseconds));
    }
}

/// Each function gives the admission's next action in words.
impl Request {
    pub fn enter(&'static self, block: &str, phase: Phase) -> String {
        let block = self.node.config.block(block);
        let may_replay = self.part("Idempotency-Key").is_some();
        self.describe(Admission::enter(self, block, phase, may_replay))
    }

    /// Both phases of `/`, as far as it gets.
    pub fn arrive(&'static self) -> String {
        match self.enter("/", Phase::Preaccess) {
            pass if pass == "pass" => self.enter("/", Phase::Precontent),
            other => other,
        }
    }

    pub fn admitted(&self) -> &'static Admission<'static> {
        self.kept.get().unwrap()
    }

    pub fn wake(&'static self) -> String {
        self.describe(self.admitted().resume(self, Event::Woken))
    }

    pub fn set(&'static self, name: &'static str, value: &'static str) -> &'static Self {
        self.parts.borrow_mut().push((name, value));
        self
    }

    pub fn hear_store(&'static self) -> String {
        let mut claims = self.admitted().stored_claims().unwrap().0.to_vec();
        for claim in &mut claims {
            let zone = &claim.tag.limit.zone;
            claim.table = self.node.counts(zone);
            let in_store =
                |hold: &Hold<'_>| Hold::new(&self.node.holds[zone.index][1], hold.amount.get());
            claim.hold = claim.hold.map(|hold| &*Box::leak(Box::new(in_store(hold))));
        }
        decide(&mut claims, self.clock(), self.process());
        let answers: Vec<_> = claims.iter().map(answer_to).map(Some).collect();
        self.describe(self.admitted().resume(self, Event::StoreAnswered(&answers)))
    }

    fn describe(&self, action: Action<'_>) -> String {
        match action {
            Action::Pass => "pass".to_owned(),
            Action::Refuse => {
                let zone = self.admitted().summary().and_then(|it| it.zone).unwrap();
                format!(
                    "{} by {}",
                    self.admitted().refusal().unwrap().status,
                    zone.name
                )
            }
            Action::OutOfMemory => "out of memory".to_owned(),
            Action::ReadBody(_) => "read the body".to_owned(),
            Action::Sleep(time) => format!("sleep {time}"),
            Action::AskStore => "ask the store".to_owned(),
            Action::WaitForTurn(zone, _, time) => format!("wait {time} for {}", zone.name),
            Action::LookUpKeys(_) => "look up the keys".to_owned(),
            Action::WaitForKeys => "wait for keys".to_owned(),
            Action::AskAboutWarnings => "ask about warnings".to_owned(),
            Action::LookUpRecord => "look up the record".to_owned(),
        }
    }
}

/// A store's, for a claim that was decided in its table.
pub fn answer_to(claim: &Claim<'_>) -> StoreAnswer {
    StoreAnswer {
        reading: claim.reading,
        outcome: claim.outcome,
        receipt: 0,
        held: claim.hold.map_or(0, |hold| hold.others.get()),
        banned_until: 0,
        new_ban: 0,
        new_values: Vec::new(),
    }
}
