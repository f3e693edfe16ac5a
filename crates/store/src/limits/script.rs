//! The calls that the Lua files answer, and their replies.

use super::ZoneSpec;
use super::claim::{Shape, StoredClaim, StoredKey};
use super::turns::{Contender, Wish};
use crate::call::PREFIX;
use crate::outbox::Letter;
use crate::{Call, CallError, Result, Script, Value, from_redis_value};
use limit_id_limiter::{
    abuse::Ban,
    claim::{Outcome, Reading},
    rule::{Kind, Pace},
    table::{Entry, Taken},
    warning::{Warning, WarningAnswer},
};

pub(crate) static SCRIPT: Script = Script::new(concat!(
    include_str!("lua/counter.lua"),
    include_str!("lua/slots.lua"),
    include_str!("lua/turns.lua"),
    include_str!("lua/abuse.lua"),
    include_str!("lua/pardons.lua"),
    include_str!("lua/operations.lua"),
    include_str!("lua/report.lua")
));

fn call(operation: &str, key: StoredKey, zones: &[ZoneSpec]) -> Call {
    Call::new(&SCRIPT, &[key.name(zones)]).arg(operation)
}

/// The call that lands a letter unless that is marked as done, and the name of the mark.
pub(super) fn once(letter: &Letter) -> Option<(Call, String)> {
    let (mut keys, arguments) = Call::unpack(&letter.call)?;
    let mark = format!("{}:landed:{:x}", keys.first()?, letter.token);
    keys.push(mark.clone());
    let (operation, arguments) = arguments.split_first()?;
    let call = Call::new(&SCRIPT, &keys).arg("once").arg(arguments);
    Some((call.arg(*operation), mark))
}

pub(super) fn slot_name(token: u64, cost: u64) -> String {
    format!("{token:x}:{cost}")
}

/// As the script's `CLAIM`. Its text is a slot's name, or a hold's and the ban and values to check.
fn pack_claim(packed: &mut Vec<u8>, claim: &StoredClaim, zones: &[ZoneSpec]) {
    let (kind, [a, b, c]) = match claim.terms.shape {
        Shape::Rate { drain, unit } => ("rate\0", [drain, unit, 0]),
        Shape::Calendar { .. } => ("calendar\0", claim.bounds),
        Shape::Anchored => ("anchored\0", claim.bounds),
        Shape::FromFirstRequest { length } => ("window\0", [length, 0, 0]),
        Shape::Sliding { length } => ("sliding\0", [length, (length / 8).max(1), 0]),
        Shape::Concurrency => {
            let turn = claim.contender.map(|it| [it.node, it.held, 0]);
            ("concurrency\0", turn.unwrap_or_default())
        }
    };
    packed.extend(kind.as_bytes());
    for number in [
        claim.terms.capacity,
        a,
        b,
        c,
        claim.terms.period,
        claim.cost,
        claim.needs,
    ] {
        packed.extend((number as f64).to_le_bytes());
    }
    packed.push(claim.dry_run.into());
    packed.push(zones[claim.key.zone].has_forgive.into());
    if claim.hold.is_some() {
        packed.extend(format!("({})", slot_name(claim.receipt, claim.slot_size())).as_bytes());
    } else if claim.takes_slot() {
        packed.extend(slot_name(claim.receipt, claim.cost).as_bytes());
    }
    if let Some(abuse) = &claim.abuse {
        let Ban { time, max } = abuse.ban.unwrap_or(Ban { time: 0, max: 0 });
        packed.extend(format!("{time} {max} {}", u8::from(abuse.values.is_some())).as_bytes());
        for (id, _) in abuse.values.iter().flatten() {
            packed.extend(format!(" {id:x}").as_bytes());
        }
    }
    packed.push(0);
}

fn packed(claim: &StoredClaim, zones: &[ZoneSpec]) -> Vec<u8> {
    let mut packed = Vec::new();
    pack_claim(&mut packed, claim, zones);
    packed
}

/// Requests that one call decides in turn, each all or nothing.
#[derive(Default)]
pub(super) struct Requests {
    keys: Vec<String>,
    other_keys: Vec<String>,
    packed: Vec<u8>,
    /// For each claim, how many further numbers the reply has at its end.
    extra_numbers: Vec<usize>,
    /// How many of the claims may add to a rate or a quota.
    counts: usize,
}

impl Requests {
    pub fn push<'a>(
        &mut self,
        claims: impl ExactSizeIterator<Item = &'a StoredClaim>,
        refused_in_dry_run: bool,
        zones: &[ZoneSpec],
    ) {
        self.packed.extend((claims.len() as f64).to_le_bytes());
        self.packed.push(refused_in_dry_run.into());
        for claim in claims {
            self.keys.push(claim.key.name(zones));
            if claim.contender.is_some() {
                self.other_keys.push(line_key(claim.key, zones));
            }
            if claim.hold.is_some() {
                self.other_keys.push(claim.key.slots_name(zones));
            }
            pack_claim(&mut self.packed, claim, zones);
            self.counts += usize::from(claim.adds_to_count());
            let values = claim
                .abuse
                .as_ref()
                .map(|abuse| abuse.values.as_ref().map_or(0, Vec::len));
            self.extra_numbers
                .push(usize::from(claim.hold.is_some()) + values.map_or(0, |values| 2 + values));
            self.other_keys
                .extend(values.iter().flat_map(|_| abuse_keys(claim.key, zones)));
        }
    }

    pub fn claims(&self) -> usize {
        self.keys.len()
    }

    /// The key in which the store keeps its reply, for [`Self::undo`].
    pub fn record(&self, token: u64, is_sharded: bool) -> Option<String> {
        let first = self.keys.first().filter(|_| self.counts > 0)?;
        let place = if is_sharded { first } else { PREFIX };
        Some(format!("{place}:decided:{token:x}"))
    }

    /// After the `deadline` on its own clock, the store answers with nothing but the time.
    pub fn call(&self, deadline: u64, record: Option<&str>) -> Call {
        let keys = if self.other_keys.is_empty() {
            &self.keys
        } else {
            &[&self.keys[..], &self.other_keys].concat()
        };
        Call::new(&SCRIPT, keys)
            .arg("decide")
            .arg(&self.packed)
            .arg(deadline)
            .arg(record)
    }

    /// Gives back whatever the call has charged the claim at this place, if it ever runs. The record
    /// goes with the last of these, so each claim that adds to a count needs one.
    pub fn undo(
        &self,
        place: usize,
        claim: &StoredClaim,
        record: &str,
        zones: &[ZoneSpec],
    ) -> Call {
        // Lua's indexes of the claim's answer, and of what stands before the flags of its values.
        let answer = 2 + 3 * place;
        let flags = 3 + 3 * self.claims() + self.extra_numbers[..place].iter().sum::<usize>();
        let values = values_of(claim, |_| true);
        Call::new(&SCRIPT, &keys_with_values(claim.key, &values, zones))
            .arg("undo")
            .arg(packed(claim, zones))
            .arg(record)
            .arg(&[answer, flags, self.counts])
            .arg(values)
    }

    /// Whether the store may have kept this reply.
    pub fn has_charges(&self, numbers: &[u64]) -> bool {
        let outcomes = numbers.iter().skip(3).step_by(3);
        outcomes.take(self.claims()).any(|&outcome| outcome == 1)
    }

    /// The reply's numbers start with the store's time.
    pub fn read<'n>(&self, numbers: &'n [u64]) -> Result<Vec<Answer<'n>>> {
        let length = 3 * self.claims() + self.extra_numbers.iter().sum::<usize>();
        let Some((&now, answers)) = numbers
            .split_first()
            .filter(|(_, answers)| answers.len() == length)
        else {
            return Err(if numbers.len() == 1 {
                CallError::TimedOut
            } else {
                CallError::unexpected_reply()
            });
        };
        let (answers, mut abuse) = answers.split_at(3 * self.claims());
        let answer = |(&[spent, window_end, outcome], &count): (&[u64; 3], &usize)| {
            let outcome = match outcome {
                0 => Outcome::Uncharged,
                1 => Outcome::Charged,
                3 => Outcome::Held,
                _ => Outcome::Exceeded,
            };
            (
                Reading {
                    spent,
                    window_end,
                    now,
                },
                outcome,
                abuse.split_off(..count).unwrap_or_default(),
            )
        };
        Ok(answers
            .as_chunks()
            .0
            .iter()
            .zip(&self.extra_numbers)
            .map(answer)
            .collect())
    }
}

/// The numbers are what others hold, and the result of the abuse check, for a claim that has those.
pub(super) type Answer<'n> = (Reading, Outcome, &'n [u64]);

/// A script must name each key that it touches.
fn abuse_keys(key: StoredKey, zones: &[ZoneSpec]) -> [String; 2] {
    [":ban", ":values"].map(|ending| key.name(zones) + ending)
}

fn line_key(key: StoredKey, zones: &[ZoneSpec]) -> String {
    key.name(zones) + ":waiting"
}

pub(super) fn wait(key: StoredKey, wish: Wish, zones: &[ZoneSpec]) -> Call {
    let Contender { node, held } = wish.contender;
    Call::new(&SCRIPT, &[key.name(zones), line_key(key, zones)])
        .arg("wait")
        .arg(&[node, held, wish.limit, wish.lifetime])
}

/// The `chosen` values of `distinct=`. It gets whether each is new.
fn values_of(claim: &StoredClaim, chosen: fn(bool) -> bool) -> Vec<String> {
    let values = claim.values().unwrap_or_default().iter();
    let values = values.filter(|(_, is_new)| chosen(*is_new));
    values.map(|(id, _)| format!("{id:x}")).collect()
}

fn keys_with_values(key: StoredKey, values: &[String], zones: &[ZoneSpec]) -> Vec<String> {
    let mut keys = vec![key.name(zones)];
    if !values.is_empty() {
        let [_, of_values] = abuse_keys(key, zones);
        keys.push(of_values);
    }
    keys
}

/// Adds a cost that was `made` at this time, whether or not it fits. With `distinct=`, the cost is
/// the values that the store finds new.
pub(super) fn charge(claim: &StoredClaim, cost: u64, made: u64, zones: &[ZoneSpec]) -> Call {
    let values = values_of(claim, |_| true);
    Call::new(&SCRIPT, &keys_with_values(claim.key, &values, zones))
        .arg("charge")
        .arg(&[cost, made, claim.window_end_at(made)])
        .arg(packed(claim, zones))
        .arg(values)
}

pub(super) fn give_back(claim: &StoredClaim, cost: u64, zones: &[ZoneSpec]) -> Call {
    let Reading {
        spent,
        window_end,
        now,
    } = claim.reading_after();
    let new = values_of(claim, |is_new| is_new);
    Call::new(&SCRIPT, &keys_with_values(claim.key, &new, zones))
        .arg("give_back")
        .arg(packed(claim, zones))
        .arg(&[cost, spent, now, window_end])
        .arg(new)
}

/// The operation is `add`, `subtract` or `refund`.
pub(super) fn carry(
    operation: &str,
    key: StoredKey,
    taken: Taken,
    now: u64,
    zones: &[ZoneSpec],
) -> Call {
    let counter = match taken.entry {
        Entry::Rate { pace, debt } => [debt, 0, pace.ticks_per_ms(), pace.ticks_per_request()],
        Entry::Quota { count, end } => [count, end, 0, 1],
        Entry::InFlight(_) => [0, 0, 0, 1],
    };
    let zone = &zones[key.zone];
    let layout = if zone.slides {
        "parts"
    } else if zone.has_plans {
        "plans"
    } else {
        "one"
    };
    call(operation, key, zones)
        .arg(&counter)
        .arg(taken.period)
        .arg(layout)
        .arg(zone.has_forgive.then_some(now))
}

/// What a lease's holder reports and asks for, in requests.
#[derive(Clone, Copy, Default)]
pub(super) struct Renewal {
    pub token: u64,
    /// The block that it has, and the window of that.
    pub held: u64,
    pub window_end: u64,
    pub used: u64,
    /// What it goes on using while it waits for the reply.
    pub kept: u64,
    /// For requests that are waiting.
    pub needed: u64,
    /// If there is plenty. 0 ends the lease.
    pub wanted: u64,
}

pub(super) fn lease(
    holder: u64,
    renewal: Renewal,
    claim: &StoredClaim,
    zones: &[ZoneSpec],
) -> Call {
    let Renewal {
        used,
        kept,
        needed,
        wanted,
        token,
        held,
        window_end,
    } = renewal;
    let keys = [claim.key.name(zones), renewal_mark(claim.key, token, zones)];
    Call::new(&SCRIPT, &keys)
        .arg("lease")
        .arg(format!("{holder:x}"))
        .arg(&[used, kept, needed, wanted])
        .arg(packed(claim, zones))
        .arg(&[held, window_end])
}

/// The key in which the store notes what a renewal has changed, until its holder has the reply.
pub(super) fn renewal_mark(key: StoredKey, token: u64, zones: &[ZoneSpec]) -> String {
    format!("{}:landed:{token:x}", key.name(zones))
}

/// Ends a lease whose renewal has no reply. So much was `unused` of the last block that is known.
pub(super) fn end_lease(
    holder: u64,
    renewal: Renewal,
    unused: u64,
    claim: &StoredClaim,
    zones: &[ZoneSpec],
) -> Call {
    let mark = renewal_mark(claim.key, renewal.token, zones);
    Call::new(&SCRIPT, &[claim.key.name(zones), mark])
        .arg("end_lease")
        .arg(format!("{holder:x}"))
        .arg(&[unused, renewal.window_end])
        .arg(packed(claim, zones))
}

/// A reading that leaves this lease out, and the lease's new size.
pub(super) fn read_lease(reply: Value) -> Result<(Reading, u64)> {
    let [now, spent, window_end, granted] = from_redis_value(reply)?;
    Ok((
        Reading {
            spent,
            window_end,
            now,
        },
        granted,
    ))
}

/// After the `deadline` it might follow a slot's release, so it only answers with the time.
pub(super) fn hold(key: StoredKey, slots: &[String], deadline: u64, zones: &[ZoneSpec]) -> Call {
    let call = Call::new(&SCRIPT, &[key.slots_name(zones)]);
    call.arg("hold").arg(deadline).arg(slots)
}

pub(super) fn ban(key: StoredKey, until: u64, zones: &[ZoneSpec]) -> Call {
    let [name, _] = abuse_keys(key, zones);
    Call::new(&SCRIPT, &[name])
        .arg("ban")
        .arg(until)
        .arg(zones[key.zone].ban.map_or(0, |ban| ban.max))
}

/// Each period of a plan has its own.
fn warning_mark(claim: &StoredClaim, zones: &[ZoneSpec]) -> String {
    format!("{}:warned:{}", claim.key.name(zones), claim.terms.period)
}

/// With `shares`, the store works out from its own count which one is reached.
pub(super) fn warn(
    claim: &StoredClaim,
    reached: Warning,
    shares: &[u64],
    zones: &[ZoneSpec],
) -> Call {
    Call::new(
        &SCRIPT,
        &[claim.key.name(zones), warning_mark(claim, zones)],
    )
    .arg("warn")
    .arg(packed(claim, zones))
    .arg(&[reached.share, reached.end])
    .arg(shares)
}

pub(super) fn read_warning(reply: Value) -> Result<WarningAnswer> {
    let [share, end, before] = from_redis_value(reply)?;
    let reached = Warning { share, end };
    Ok(WarningAnswer { reached, before })
}

pub(super) fn unwarn(claim: &StoredClaim, answer: WarningAnswer, zones: &[ZoneSpec]) -> Call {
    Call::new(&SCRIPT, &[warning_mark(claim, zones)])
        .arg("unwarn")
        .arg(&[answer.reached.share, answer.before])
}

pub(super) fn release(key: StoredKey, slot: &str, zones: &[ZoneSpec]) -> Call {
    let call = Call::new(&SCRIPT, &[key.slots_name(zones)]);
    call.arg("release").arg(slot)
}

/// Clears what was charged `until` then, unless the store gets it after the `deadline`.
pub(super) fn forgive(key: StoredKey, until: u64, deadline: u64, zones: &[ZoneSpec]) -> Call {
    let [ban, values] = abuse_keys(key, zones);
    Call::new(&SCRIPT, &[key.name(zones), ban, values])
        .arg("forgive")
        .arg(&[deadline, until])
}

pub(super) fn look_up(key: StoredKey, zones: &[ZoneSpec]) -> Call {
    let keys = [key.name(zones), key.slots_name(zones)];
    Call::new(&SCRIPT, &keys)
        .arg("look_up")
        .arg(if zones[key.zone].slides {
            "sliding"
        } else {
            zones[key.zone].kind.name()
        })
}

/// With what is held.
pub(super) fn read_entry(reply: Value, kind: Kind) -> Result<(Option<Entry>, u64)> {
    let [counter @ .., held]: [u64; 5] = from_redis_value(reply)?;
    Ok((entry(counter, kind), held))
}

/// Asks for the counter of each plan, or each part of a sliding window.
pub(super) fn counters(key: StoredKey, zones: &[ZoneSpec]) -> Call {
    call("counters", key, zones)
}

pub(super) fn read_counters(reply: Value, kind: Kind) -> Result<Vec<Entry>> {
    let counters: Vec<[u64; 4]> = from_redis_value(reply)?;
    Ok(Vec::from_iter(
        counters.into_iter().filter_map(|it| entry(it, kind)),
    ))
}

fn entry([spent, end, drain, unit]: [u64; 4], kind: Kind) -> Option<Entry> {
    match kind {
        _ if spent == 0 => None,
        Kind::Rate => {
            Pace::from_bits(drain << 48 | unit).map(|pace| Entry::Rate { pace, debt: spent })
        }
        Kind::Quota => Some(Entry::Quota { count: spent, end }),
        Kind::Concurrency => Some(Entry::InFlight(spent)),
    }
}
