//! A line of the log and its [`Worker`](super::Worker), as the admission sees them.

use super::tally::{Caller, Counts};
use super::worker::Timer;
use crate::request::Request;
use crate::sources::{Known, VariableSource};
use crate::words::harmless;
use limit_id_limiter::{
    abuse,
    claim::Outcome,
    clock::Clock,
    lock::Process,
    queue::{Locked, Queue},
    stats::Status,
    table::Table,
};
use limit_id_policy::{
    OutOfMemory, View,
    admission::{Admission, Driver, Notice, Watch},
    claim::{self, Claim, by_limit},
    config::{AbuseTable, Key, QueueTerms, Template, Zone, ZoneKey},
    identify::{Failure, label_of},
};

const FULL: &str = "A zone is full, and forgets keys or turns them away. Give it more memory.";

impl<'r> Driver<'r> for &'r Request<'r> {
    fn admission(self) -> Option<&'r Admission<'r>> {
        self.admission.get()
    }

    fn admission_or_new(self) -> Result<&'r Admission<'r>, OutOfMemory> {
        if let Some(kept) = self.admission.get() {
            return Ok(kept);
        }
        let kept = &*self.put(Admission::default())?;
        self.admission.set(Some(kept));
        Ok(kept)
    }

    fn clock(self) -> Clock {
        self.worker.clock()
    }

    fn process(self) -> Process {
        Process::among_the_living(1)
    }

    fn table(self, zone: &Zone) -> Option<&'r Table<'r>> {
        let memory = &self.worker.memory[zone.index];
        for &gap in &memory.gaps {
            self.sources.site.gaps.touch(gap);
        }
        Some(&memory.table)
    }

    fn abuse_table(self, zone: &Zone, which: AbuseTable) -> Option<&'r Table<'r>> {
        self.worker.memory[zone.index].abuse_tables[which as usize].as_ref()
    }

    fn queue(self, zone: &Zone) -> Option<(&'r Queue<'r>, QueueTerms)> {
        let (queue, terms) = self.worker.memory[zone.index].queue.as_ref()?;
        Some((queue, *terms))
    }

    fn with_queue<R>(
        self,
        zone: &Zone,
        key: Option<u64>,
        work: impl FnOnce(&mut Locked<'_, '_>) -> R,
    ) -> Option<R> {
        let worker = self.worker;
        let memory = &worker.memory[zone.index];
        let (result, _) = self.queue(zone)?.0.with(self.process(), |queue| {
            let result = work(queue);
            if let Some(key) = key {
                queue.call(key, memory.table.in_flight(key, self.process()));
            }
            for place in queue.take_news() {
                if let Some(&number) = memory.waiters.borrow().get(&place) {
                    worker.set_timer(worker.now(), Timer::Turn, number);
                }
            }
            result
        });
        Some(result)
    }

    fn forgive(self, zone: &Zone, id: u64) {
        let memory = &self.worker.memory[zone.index];
        let beside =
            [AbuseTable::Bans, AbuseTable::Values].map(|which| self.abuse_table(zone, which));
        abuse::forgive(
            [&memory.table].into_iter(),
            beside,
            id,
            self.clock(),
            self.process(),
        );
    }

    fn watch(self, watch: Watch) -> Result<(), OutOfMemory> {
        if watch.status && self.status() == 0 {
            let gap = self
                .sources
                .lacking("status", "nothing is refunded, counted or forgiven");
            self.sources.site.gaps.touch(gap);
        }
        if self.method() == b"OPTIONS" {
            self.sources.site.gaps.note(
                "A log does not tell a CORS preflight from another OPTIONS, so no quota is given back.",
            );
        }
        self.watch.update(|earlier| Watch {
            end: earlier.end || watch.end,
            ..watch
        });
        Ok(())
    }

    fn notify(self, notice: Notice<'_, 'r>) {
        match notice {
            Notice::Decided { claims, may_delay } => {
                for claims in by_limit(claims) {
                    count_decided(self, claims, may_delay);
                }
            }
            Notice::Failed(Some(zone), _) => count(self, zone, Status::Rejected),
            Notice::FailedInDryRun(zone, _) => count(self, zone, Status::RejectedDryRun),
            Notice::Warned(claim, share) => {
                let zone = &mut self.worker.zones.borrow_mut()[claim.tag.limit.zone.index];
                *zone.tally.warnings.entry(share).or_default() += 1;
            }
            _ => {}
        }
    }

    /// The log's lack of it is no fault of the request's.
    fn why_missing(self, key: &'r Key) -> Option<Failure<'r>> {
        let is_unlogged = matches!(self.sources.of_keys[key.index], Some(Err(_)));
        (!is_unlogged).then_some(Failure::Missing(key))
    }

    fn why_anonymous(self, _: &Zone) -> Option<Failure<'r>> {
        self.sources.site.gaps.note(
            "A call to a model gets 401 if its KEY is empty. Here it passes, since the log may only lack that value.",
        );
        None
    }

    fn adjust(self, claim: &mut Claim<'r>) {
        if self.worker.is_lifted
            && let Some(zone) = self
                .worker
                .zones
                .borrow_mut()
                .get_mut(claim.tag.limit.zone.index)
        {
            claim.rule = zone.lift(claim.rule);
        }
    }
}

fn count(request: &Request<'_>, zone: &Zone, status: Status) {
    let worker = request.worker;
    let tally = &mut worker.zones.borrow_mut()[zone.index].tally;
    tally.counts.add(status);
    if matches!(status, Status::Rejected | Status::RejectedDryRun) {
        tally.chart.add(worker.now() - worker.start(), 1);
    }
}

/// Unlike the module's metrics, a replay also counts a request that another limit has refused.
fn count_decided<'r>(request: &'r Request<'r>, claims: &[Claim<'r>], may_delay: bool) {
    let limit = claims[0].tag.limit;

    let status = |claim| claim::status(claim, may_delay);
    count(
        request,
        &limit.zone,
        claims.iter().map(status).max().unwrap_or(Status::Passed),
    );
    let zone = &mut request.worker.zones.borrow_mut()[limit.zone.index];
    for claim in claims {
        let tally = &mut zone.tally;
        let index = *tally.by_id.entry(claim.id).or_insert(tally.callers.len());
        if index == tally.callers.len() {
            tally.callers.push(Caller {
                label: label(request, &limit.zone, claim.id).into(),
                counts: Counts::default(),
                first_refused: 0,
            });
        }
        let caller = &mut tally.callers[index];
        caller.counts.add(status(claim));
        if claim.is_refused() && caller.first_refused == 0 {
            caller.first_refused = request.worker.now();
        }
        if claim.evicts || claim.outcome == Outcome::Full {
            request.sources.site.gaps.note(FULL);
        }
        zone.note_peak(claim, index);
    }
}

/// As the module shows it, and with an address where that would be only a hash.
fn label<'r>(request: &'r Request<'r>, zone: &'r Zone, id: u64) -> String {
    let (sources, address) = (request.sources, harmless(request.logged(Known::RemoteAddr)));
    let own = || harmless(label_of(request, zone, id).unwrap_or_default());
    match &zone.counted {
        ZoneKey::Constant(_) => "everyone".to_owned(),
        ZoneKey::Key(key) => match sources.of_keys[key.index] {
            Some(Ok(column)) => harmless(request.column(column)),
            _ => own(),
        },
        ZoneKey::Text(template, _) => {
            let is_binary = matches!(template, Template::Single(it) if matches!(sources.of_variables[it.0], VariableSource::BinaryAddress));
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
