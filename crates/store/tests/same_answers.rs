//! Random requests get the same readings and outcomes from Redis as from a local table.

use limit_id_limiter::abuse::{AbuseCheck, Ban};
use limit_id_limiter::claim::{Claim, Outcome};
use limit_id_limiter::clock::{Clock, DAY};
use limit_id_limiter::decide::{Verdict, amend, decide};
use limit_id_limiter::lock::{Process, Word};
use limit_id_limiter::rule::{Bucket, Calendar, Kind, Quota, Rate, Rule};
use limit_id_limiter::table::{OnFull, Table};
use limit_id_store::{Endpoint, Link, StoredClaim, StoredLimits, Url, ZoneSpec};
use limit_id_tests::{PATIENCE, redis::Redis};
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed, TestRunner};
use std::cell::Cell;
use std::collections::BTreeSet;
use std::rc::Rc;
use std::time::SystemTime;

/// The last of them slides.
const KINDS: [Kind; 4] = [Kind::Rate, Kind::Quota, Kind::Concurrency, Kind::Quota];
const SLIDING: usize = 3;
const PROCESS: Process = Process::among_the_living(1);
/// A table counts rates from the machine's boot.
const BOOT: u64 = 1_700_000_000_000;

fn wall_time() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap().as_millis() as u64
}

/// Races ahead, so that no refusal is answered from memory.
fn racing_clock() -> Clock {
    thread_local!(static STEADY: Cell<u64> = const { Cell::new(0) });
    STEADY.set(STEADY.get() + DAY);
    Clock {
        steady: STEADY.get(),
        wall: 0,
    }
}

fn connect(redis: &Redis) -> Rc<StoredLimits> {
    let endpoint = Endpoint::new(Url::parse(&redis.url()).unwrap(), PATIENCE);
    let link = Link::start(vec![endpoint], || (), |_, _| ()).unwrap();
    let zones = [0, 1, 2, 3].map(|zone| ZoneSpec {
        store: 0,
        name: zone.to_string(),
        kind: KINDS[zone],
        unit: Default::default(),
        leases: false,
        slides: zone == SLIDING,
        has_plans: false,
        ban: None,
        has_forgive: zone % 2 == 1,
    });
    StoredLimits::new(link, zones.into(), racing_clock, || ()).unwrap()
}

fn plans(calendar: &Calendar) -> [Vec<Rule<'_>>; 4] {
    let rate =
        |(text, burst)| Rule::Rate(Bucket::new(Rate::parse(text).unwrap(), burst, None).unwrap());
    let quota = |text| Rule::Quota(Quota::parse(text, calendar).unwrap());
    [
        [
            ("1r/h", 4),
            ("7r/m", 9),
            ("300r/s", 2),
            ("1000003r/s", 5),
            ("1r/10y", 14_000),
        ]
        .map(rate)
        .into(),
        ["4/1h", "9/3ms", "6/second", "12/day", "5/month", "0/week"]
            .map(quota)
            .into(),
        [1, 4, 9].map(Rule::Concurrency).into(),
        ["9/1h", "5/1h", "12/16ms", "20/100ms"]
            .map(|text| Rule::Quota(Quota::parse(text, calendar).unwrap().sliding()))
            .into(),
    ]
}

/// A claim's zone, and its line's `kept`.
type Tag = (usize, u64);

#[derive(Clone, Debug)]
struct Line {
    plan: usize,
    cost_and_needs: (u64, u64),
    dry_run: bool,
    /// What is kept of the cost once the request has ended.
    kept: u64,
    values: BTreeSet<u64>,
}

/// Each turn of the event loop has some requests. Each of those has a line, or none, for each kind
/// of zone.
fn turns() -> impl Strategy<Value = Vec<Vec<[Option<Line>; 4]>>> {
    let costs = prop::sample::select(vec![(1, 1), (1, 1), (3, 3), (0, 1), (0, 0), (5, 0)]);
    let line = (
        0..60usize,
        costs,
        prop::bool::weighted(0.3),
        0..6u64,
        prop::collection::btree_set(0..12u64, 0..3),
    )
        .prop_map(|(plan, cost_and_needs, dry_run, kept, values)| Line {
            plan,
            cost_and_needs,
            dry_run,
            kept,
            values,
        });
    let request = prop::array::uniform4(prop::option::of(line));
    prop::collection::vec(
        prop_oneof![
            prop::collection::vec(request.clone(), 1),
            prop::collection::vec(request, 2..7)
        ],
        1..30,
    )
}

#[test]
fn redis_and_a_local_table_agree() {
    let (redis, calendar) = (Redis::start(), Calendar::named("Asia/Kathmandu").unwrap());
    let (limits, plans, id) = (connect(&redis), plans(&calendar), Cell::new(0));
    let config = Config {
        cases: 150,
        rng_seed: RngSeed::Fixed(5),
        failure_persistence: None,
        ..Config::default()
    };
    let bans = prop::option::weighted(
        0.3,
        prop::sample::select(vec![(1, 0), (2, 9), (3_600_000, 0)]),
    );
    let cases = (turns(), any::<bool>(), bans, prop::bool::weighted(0.3));
    let result = TestRunner::new(config).run(&cases, |(turns, has_plans, ban, is_distinct)| {
        let memory: [[Vec<Word>; 3]; 4] =
            std::array::from_fn(|_| [(); 3].map(|()| (0..4096).map(|_| Word::new(0)).collect()));
        let table = |zone: usize, part: usize, kind| {
            Table::new(&memory[zone][part], kind, OnFull::Evict).unwrap()
        };
        let tables = [0, 1, 2, 3].map(|zone| {
            table(zone, 0, KINDS[zone])
                .with_plans(has_plans)
                .with_parts(zone == SLIDING)
        });
        let sides = [0, 1, 2, 3].map(|zone| [1, 2].map(|part| table(zone, part, Kind::Quota)));
        id.update(|id| id + 1);
        for requests in &turns {
            let values_of = |line: &Option<Line>| {
                line.iter()
                    .flat_map(|it| &it.values)
                    .map(|value| Cell::new(2 * value))
                    .collect()
            };
            let values: Vec<[Vec<_>; 4]> = requests
                .iter()
                .map(|lines| lines.each_ref().map(values_of))
                .collect();
            let abuse: Vec<_> = (values.iter())
                .map(|values| {
                    [0, 1, 2, 3].map(|zone| AbuseCheck {
                        ban: ban.map(|(time, max)| (Ban { time, max }, &sides[zone][0])),
                        values: (is_distinct && zone != 0)
                            .then_some((&values[zone][..], &sides[zone][1])),
                        ..AbuseCheck::default()
                    })
                })
                .collect();
            let claims_of = |request: usize| {
                let claim = |zone: usize| {
                    let line = requests[request][zone].as_ref()?;
                    let rule = &plans[zone][line.plan % plans[zone].len()];
                    let mut claim = Claim::new(
                        (zone, line.kept),
                        &tables[zone],
                        rule,
                        id.get(),
                        line.cost_and_needs.0,
                    );
                    (claim.needs, claim.dry_run) = (line.cost_and_needs.1, line.dry_run);
                    claim.abuse = Some(&abuse[request][zone])
                        .filter(|it| zone != 2 && (ban.is_some() || it.values.is_some()));
                    Some(claim)
                };
                (0..4).filter_map(claim).collect()
            };
            compare_turn(&limits, (0..requests.len()).map(claims_of).collect())?;
        }
        Ok(())
    });
    result.unwrap();
}

/// Asks Redis first, and then the tables at the time that Redis read.
fn compare_turn(
    limits: &Rc<StoredLimits>,
    mut requests: Vec<Vec<Claim<'_, Tag>>>,
) -> Result<(), TestCaseError> {
    let stored_claim = |claim: &Claim<'_, Tag>| {
        StoredClaim::new(
            claim.tag.0,
            claim,
            Clock {
                steady: 0,
                wall: wall_time(),
            },
        )
    };
    let decisions: Vec<_> = requests
        .iter()
        .map(|claims| {
            limits.decide(
                claims.iter().map(stored_claim).collect(),
                Verdict::default(),
            )
        })
        .collect();
    limits.flush();
    limits.link().drain(PATIENCE);
    for (place, (claims, decision)) in requests.iter_mut().zip(&decisions).enumerate() {
        // The tables would get an earlier request's refund before the next request, and Redis after
        // it.
        compare(
            limits,
            claims,
            &decision.take().unwrap(),
            place + 1 == decisions.len(),
        )?;
    }
    Ok(())
}

fn compare(
    limits: &Rc<StoredLimits>,
    claims: &mut [Claim<'_, Tag>],
    stored_claims: &[StoredClaim],
    ends: bool,
) -> Result<(), TestCaseError> {
    let Some(now) = stored_claims
        .first()
        .map(|stored_claim| stored_claim.reading.now)
    else {
        return Ok(());
    };
    prop_assert!(
        stored_claims
            .iter()
            .all(|stored_claim| !stored_claim.failed)
    );

    let clock = Clock {
        steady: now - BOOT,
        wall: now,
    };
    let figures = |claim: &Claim<'_, Tag>| {
        let end = claim.reading.window_end;
        (
            claim.outcome,
            claim.cost,
            claim.reading.spent,
            end,
            claim.abuse.map(|abuse| abuse.new_ban.take()),
        )
    };
    let from_store = |(&(mut claim), stored): (&Claim<'_, Tag>, &StoredClaim)| {
        claim.take_answer(&stored.answer().unwrap());
        if stored.banned_until() > 0 {
            claim.note_ban(stored.banned_until(), now);
        }
        figures(&claim)
    };
    let expected: Vec<_> = claims.iter().zip(stored_claims).map(from_store).collect();
    decide(claims, clock, PROCESS);
    prop_assert_eq!(claims.iter().map(figures).collect::<Vec<_>>(), expected);
    for (claim, stored_claim) in claims.iter_mut().zip(stored_claims) {
        let local = claim.reading;
        let (is_slot, kept) = (claim.rule.kind() == Kind::Concurrency, claim.tag.1);
        // Whether a window that is about to end still takes a refund depends on the millisecond.
        let ends_soon = claim.rule.kind() == Kind::Quota
            && local.window_end - now < PATIENCE.as_millis() as u64;
        if ends && claim.outcome == Outcome::Charged && kept < claim.cost && !ends_soon {
            let kept = if is_slot || claim.abuse.is_some() {
                0
            } else {
                kept
            };
            limits.amend(stored_claim, kept);
            amend(claim, kept, clock, PROCESS);
        }
    }
    Ok(())
}
