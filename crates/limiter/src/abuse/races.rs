//! Workers that race for one key's values, ban or sliding window. Run by `scripts/loom`.

use super::{AbuseCheck, Ban, banned_until};
use crate::claim::Claim;
use crate::clock::HOUR;
use crate::decide::decide;
use crate::decide::races::{NOW, Zone, passes, quota, race, worker};
use crate::lock::Process;
use crate::rule::{Kind, Quota, Rule, Window};
use std::cell::Cell;

const KEY: u64 = 1;

fn zone_and_marks() -> [Zone; 2] {
    [(); 2].map(|()| Zone::new(Kind::Quota))
}

/// Under a limit of one value.
fn uses([zone, marks]: &[Zone; 2], value: u64, process: Process) -> bool {
    let table = zone.table();
    let marks = marks.table();
    let values = [Cell::new(value << 8)];
    let rule = quota(1);
    let abuse = AbuseCheck {
        values: Some((&values, &marks)),
        ..AbuseCheck::default()
    };
    let mut claims = [Claim::new((), &table, &rule, KEY, 1)];
    claims[0].abuse = Some(&abuse);
    !decide(&mut claims, NOW, process).refused
}

#[test]
fn only_one_of_two_new_values_takes_the_last_place() {
    race(
        2,
        zone_and_marks,
        |zones, process| uses(zones, process.id.into(), process),
        |[zone, marks], passed| {
            assert_eq!(
                (passed, zone.count(KEY), marks.table().usage().live),
                (1, 1, 1)
            )
        },
    );
}

#[test]
fn one_new_value_in_two_requests_is_counted_once() {
    race(
        2,
        zone_and_marks,
        |zones, process| uses(zones, 7, process),
        |[zone, _], passed| assert_eq!((passed, zone.count(KEY)), (2, 1)),
    );
}

#[test]
fn two_refusals_at_once_start_one_ban_of_the_first_length() {
    race(
        2,
        || {
            let zones = zone_and_marks();
            assert!(passes(&[&zones[0]], quota(1), KEY, 1, worker(1)));
            zones
        },
        |[zone, bans], process| {
            let (table, bans, rule) = (zone.table(), bans.table(), quota(1));
            let abuse = AbuseCheck {
                ban: Some((
                    Ban {
                        time: HOUR,
                        max: 9 * HOUR,
                    },
                    &bans,
                )),
                ..AbuseCheck::default()
            };
            let mut claims = [Claim {
                abuse: Some(&abuse),
                ..Claim::new((), &table, &rule, KEY, 1)
            }];
            decide(&mut claims, NOW, process).refused && abuse.new_ban.get() > 0
        },
        |[_, bans], started| {
            assert_eq!(
                (started, banned_until(&bans.table(), KEY, NOW.wall)),
                (1, Some(NOW.wall + HOUR))
            )
        },
    );
}

#[test]
fn workers_on_either_side_of_an_eighth_share_a_sliding_window() {
    race(
        2,
        || Zone::new(Kind::Quota),
        |zone, process| {
            let table = zone.table().with_parts(true);
            let rule = Rule::Quota(
                Quota {
                    limit: 1,
                    window: Window::FromFirstRequest(HOUR),
                }
                .sliding(),
            );
            let clock = NOW.after(u64::from(process.id) * HOUR / 8);
            !decide(&mut [Claim::new((), &table, &rule, KEY, 1)], clock, process).refused
        },
        |_, passed| assert_eq!(passed, 1),
    );
}
