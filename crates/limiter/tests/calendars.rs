//! Calendar windows, held against GNU `date`: a window is a run of instants that it prints alike.

mod fixture;

use fixture::{START, Zone, request};
use limit_id_limiter::claim::Wait;
use limit_id_limiter::clock::{Clock, DAY, HOUR, MINUTE, SECOND};
use limit_id_limiter::rule::{Calendar, Kind, Period, Quota, Rule};
use limit_id_limiter::table::OnFull;
use std::io::Write;
use std::process::{Command, Stdio};

/// Every zone's offset is a multiple of this.
const STEP: u64 = 15 * MINUTE;
/// From January 2027 to April 2028: each change of the clocks, a new year and a leap day.
const STEPS: u64 = 470 * DAY / STEP;
const FORMATS: [(Period, &str); 4] = [
    (Period::Hour, "%FT%H%z"),
    (Period::Day, "%F"),
    (Period::Week, "%G-%V"),
    (Period::Month, "%Y-%m"),
];

fn instants() -> impl Iterator<Item = u64> {
    (0..STEPS).map(|step| START.wall + step * STEP)
}

/// A line for each instant, with a column for each of the formats.
fn printed_by_date(zone: &str) -> String {
    let mut date = Command::new("date")
        .env("TZ", zone)
        .args([
            "--file=-",
            &format!("+{}", FORMATS.map(|(_, format)| format).join(" ")),
        ])
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    let input: String = instants()
        .map(|instant| format!("@{}\n", instant / SECOND))
        .collect();
    let mut stdin = date.stdin.take().unwrap();
    std::thread::spawn(move || stdin.write_all(input.as_bytes()));
    let output = date.wait_with_output().unwrap();
    assert!(output.status.success());
    String::from_utf8(output.stdout).unwrap()
}

fn assert_windows_match_date(zone: &str) {
    let calendar = Calendar::named(zone).expect("the tzdata package is installed");
    let printed = printed_by_date(zone);
    for (column, (period, _)) in FORMATS.into_iter().enumerate() {
        let labels: Vec<_> = instants()
            .zip(printed.lines().map(|line| line.split(' ').nth(column)))
            .collect();
        let starts: Vec<_> = labels
            .windows(2)
            .filter(|pair| pair[0].1 != pair[1].1)
            .map(|pair| pair[1].0)
            .collect();
        assert!(starts.len() >= 14);
        let windows = || starts.windows(2).map(|pair| (pair[0], pair[1]));
        // One pass for each place in a window, so that no answer comes from the calendar's cache.
        for place in [|start, _| start, u64::midpoint, |_, end| end - 1] {
            for (start, end) in windows() {
                assert_eq!(
                    calendar.window(period, place(start, end)),
                    (start, end),
                    "{period:?} in {zone}"
                );
            }
        }
    }
}

#[test]
fn zones_without_daylight_saving() {
    [
        "UTC",
        "Asia/Shanghai",
        "Asia/Kathmandu",
        "Pacific/Kiritimati",
    ]
    .into_iter()
    .for_each(assert_windows_match_date);
}

#[test]
fn zones_whose_clocks_change_in_the_night() {
    ["America/New_York", "Europe/Berlin", "America/St_Johns"]
        .into_iter()
        .for_each(assert_windows_match_date);
}

#[test]
fn zones_whose_clocks_change_at_midnight() {
    [
        "America/Santiago",
        "America/Havana",
        "Africa/Cairo",
        "America/Nuuk",
    ]
    .into_iter()
    .for_each(assert_windows_match_date);
}

#[test]
fn zones_whose_clocks_change_by_half_an_hour_or_within_an_hour() {
    ["Australia/Lord_Howe", "Pacific/Chatham"]
        .into_iter()
        .for_each(assert_windows_match_date);
}

#[test]
fn a_daily_quota_lasts_through_a_day_of_25_hours() {
    let calendar = Calendar::named("Europe/Berlin").unwrap();
    let (zone, rule) = (
        Zone::new(Kind::Quota, 16),
        Rule::Quota(Quota::parse("1/day", &calendar).unwrap()),
    );
    let table = zone.table(OnFull::Evict);
    // 31 October 2027, 00:00 in Berlin.
    let midnight = Clock {
        wall: START.wall + 303 * DAY - 2 * HOUR,
        ..START
    };
    request(&table, &rule, 0, 1, midnight);
    assert_eq!(
        request(&table, &rule, 0, 1, midnight.after(DAY)).wait(),
        Wait::Milliseconds(HOUR)
    );
    assert!(!request(&table, &rule, 0, 1, midnight.after(25 * HOUR)).is_refused());
}

#[test]
fn only_real_zones_have_a_calendar() {
    for name in ["", "Mars/Olympus", "Etc/Unknown", "../UTC", "+08:00"] {
        assert!(Calendar::named(name).is_none(), "{name}");
    }
}
