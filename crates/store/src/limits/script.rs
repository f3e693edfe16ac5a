//! The calls that the Lua files answer, and their replies.

use super::Zone;
use super::claim::{Key, Shape, StoredClaim};
use crate::{Call, Failure, Script, Value, from_redis_value};
use limit_id_engine::claim::{Outcome, Reading};
use limit_id_engine::rule::{Kind, Pace};
use limit_id_engine::table::{Entry, Taken};

static SCRIPT: Script = Script::new(concat!(
    include_str!("lua/counter.lua"),
    include_str!("lua/slots.lua"),
    include_str!("lua/operations.lua")
));

fn call(operation: &str, key: Key, zones: &[Zone]) -> Call {
    Call::new(&SCRIPT, &[key.name(zones)]).arg(operation)
}

pub(super) fn slot_name(token: u64, cost: u64) -> String {
    format!("{token:x}:{cost}")
}

/// As the script's `CLAIM`.
fn pack_claim(packed: &mut Vec<u8>, claim: &StoredClaim) {
    let (kind, [a, b, c]) = match claim.terms.shape {
        Shape::Rate { drain, unit } => ("rate\0", [drain, unit, 0]),
        Shape::Calendar { .. } => ("calendar\0", claim.bounds),
        Shape::FromFirstRequest { length } => ("window\0", [length, 0, 0]),
        Shape::Concurrency => ("concurrency\0", [0; 3]),
    };
    packed.extend(kind.as_bytes());
    for number in [claim.terms.capacity, a, b, c, claim.terms.period, claim.cost, claim.needs] {
        packed.extend((number as f64).to_le_bytes());
    }
    packed.push(claim.dry_run.into());
    if claim.takes_slot() {
        packed.extend(slot_name(claim.receipt, claim.cost).as_bytes());
    }
    packed.push(0);
}

fn packed(claim: &StoredClaim) -> Vec<u8> {
    let mut packed = Vec::new();
    pack_claim(&mut packed, claim);
    packed
}

/// Requests that one call decides in turn, each all or nothing.
#[derive(Default)]
pub(super) struct Requests {
    keys: Vec<String>,
    packed: Vec<u8>,
}

impl Requests {
    pub fn push<'a>(
        &mut self,
        claims: impl ExactSizeIterator<Item = &'a StoredClaim>,
        refused_in_dry_run: bool,
        zones: &[Zone],
    ) {
        self.packed.extend((claims.len() as f64).to_le_bytes());
        self.packed.push(refused_in_dry_run.into());
        for claim in claims {
            self.keys.push(claim.key.name(zones));
            pack_claim(&mut self.packed, claim);
        }
    }

    pub fn claims(&self) -> usize {
        self.keys.len()
    }

    /// After the `deadline` on its own clock, the store answers with nothing but the time.
    pub fn call(&self, deadline: u64) -> Call {
        Call::new(&SCRIPT, &self.keys).arg("decide").arg(&self.packed).arg(deadline)
    }
}

/// Charges the claim's cost, whether or not it fits.
pub(super) fn overdraw(claim: &StoredClaim, cost: u64, zones: &[Zone]) -> Call {
    let mut requests = Requests::default();
    requests.push(std::iter::once(&StoredClaim { cost, needs: 0, dry_run: false, ..*claim }), false, zones);
    requests.call(u64::MAX)
}

/// The reply's numbers start with the store's time.
pub(super) fn read_decision(numbers: &[u64], count: usize) -> Result<Vec<(Reading, Outcome)>, Failure> {
    let Some((&now, answers)) = numbers.split_first().filter(|(_, answers)| answers.len() == 3 * count) else {
        return Err(if numbers.len() == 1 { Failure::TimedOut } else { Failure::unexpected_reply() });
    };
    let answer = |&[spent, window_end, outcome]: &[u64; 3]| {
        let outcome = match outcome {
            0 => Outcome::Uncharged,
            1 => Outcome::Charged,
            _ => Outcome::Exceeded,
        };
        (Reading { spent, window_end, now }, outcome)
    };
    Ok(answers.as_chunks().0.iter().map(answer).collect())
}

pub(super) fn give_back(claim: &StoredClaim, cost: u64, zones: &[Zone]) -> Call {
    let Reading { spent, window_end, now } = claim.reading_after();
    call("give_back", claim.key, zones).arg(&[cost, spent, now, window_end]).arg(packed(claim))
}

pub(super) fn carry(key: Key, taken: Taken, has_plans: bool, token: u64, zones: &[Zone]) -> Call {
    let counter = match taken.entry {
        Entry::Rate { pace, debt } => [debt, 0, pace.ticks_per_ms(), pace.ticks_per_request()],
        Entry::Quota { count, end } => [count, end, 0, 1],
        Entry::InFlight(_) => [0, 0, 0, 1],
    };
    let keys = [key.name(zones), crate::key(key.id, &zones[key.zone].name, &format!("carried:{token:x}"))];
    Call::new(&SCRIPT, &keys).arg("carry").arg(&counter).arg(taken.period).arg(u8::from(has_plans))
}

/// What a lease's holder reports and asks for, in requests.
#[derive(Clone, Copy, Default)]
pub(super) struct Renewal {
    pub used: u64,
    /// What it goes on using while it waits for the reply.
    pub kept: u64,
    /// For requests that are waiting.
    pub needed: u64,
    /// If there is plenty. 0 ends the lease.
    pub wanted: u64,
}

pub(super) fn lease(holder: u64, renewal: Renewal, claim: &StoredClaim, zones: &[Zone]) -> Call {
    let Renewal { used, kept, needed, wanted } = renewal;
    call("lease", claim.key, zones).arg(format!("{holder:x}")).arg(&[used, kept, needed, wanted]).arg(packed(claim))
}

/// A reading that leaves this lease out, and the lease's new size.
pub(super) fn read_lease(reply: Value) -> Result<(Reading, u64), Failure> {
    let [now, spent, window_end, granted] = from_redis_value(reply)?;
    Ok((Reading { spent, window_end, now }, granted))
}

pub(super) fn hold(key: Key, slots: &[String], zones: &[Zone]) -> Call {
    call("hold", key, zones).arg(slots)
}

pub(super) fn release(key: Key, slot: &str, zones: &[Zone]) -> Call {
    call("release", key, zones).arg(slot)
}

pub(super) fn forgive(key: Key, zones: &[Zone]) -> Call {
    call("forgive", key, zones)
}

pub(super) fn look_up(key: Key, zones: &[Zone]) -> Call {
    call("look_up", key, zones).arg(zones[key.zone].kind.name())
}

pub(super) fn read_entry(reply: Value, kind: Kind) -> Result<Option<Entry>, Failure> {
    let [spent, end, drain, unit]: [u64; 4] = from_redis_value(reply)?;
    Ok(match kind {
        _ if spent == 0 => None,
        Kind::Rate => Pace::from_bits(drain << 48 | unit).map(|pace| Entry::Rate { pace, debt: spent }),
        Kind::Quota => Some(Entry::Quota { count: spent, end }),
        Kind::Concurrency => Some(Entry::InFlight(spent)),
    })
}
