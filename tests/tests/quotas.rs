//! `quota=` zones: calendar windows, and windows that open at the first request.

use std::thread;
use std::time::Duration;

use jiff::civil::{Time, Weekday};
use jiff::{Timestamp, ToSpan, Zoned};
use limit_id_tests::{Nginx, Response, assert_counts_down_from};

fn reset_at(refusal: &Response) -> Timestamp {
    refusal.json()["reset_at"]
        .as_str()
        .unwrap()
        .parse()
        .unwrap()
}

/// Spends a calendar quota and gives the end of its window, having checked that it is the next one.
fn window_end(limit: &str, time_zone: &str, length: jiff::Span) -> Zoned {
    let nginx = Nginx::start(format!(
        "limit_id_zone all zone=z:64k {limit};
         server {{ %listen%; location / {{ limit_id zone=z; empty_gif; }} }}"
    ));
    let before = Timestamp::now();
    let refusal = nginx.exhaust("/");
    let after = Timestamp::now();

    let end = reset_at(&refusal).in_tz(time_zone).unwrap();
    assert!(end.timestamp() > before - 1.second(), "{limit}: {end}");
    assert!((&end - length).timestamp() <= after, "{limit}: {end}");
    let wait = refusal.json()["retry_after"].as_i64().unwrap();
    let counted_from = end.timestamp().as_second() - wait;
    assert!((before.as_second() - 1..=after.as_second()).contains(&counted_from));
    end
}

#[test]
fn minutes_and_hours_end_on_the_clock() {
    assert_eq!(window_end("quota=1/minute", "UTC", 1.minute()).second(), 0);
    let end = window_end("quota=1/hour", "UTC", 1.hour());
    assert_eq!((end.minute(), end.second()), (0, 0));
}

#[test]
fn a_day_ends_at_midnight_utc() {
    let end = window_end("quota=1/day", "UTC", 1.day());
    assert_eq!(end.time(), Time::midnight());
}

#[test]
fn a_week_ends_as_monday_begins() {
    let end = window_end("quota=1/week", "UTC", 1.week());
    assert_eq!(
        (end.weekday(), end.time()),
        (Weekday::Monday, Time::midnight())
    );
}

#[test]
fn a_month_ends_as_the_first_begins() {
    let end = window_end("quota=1/month", "UTC", 1.month());
    assert_eq!((end.day(), end.time()), (1, Time::midnight()));
}

#[test]
fn tz_moves_the_window_to_local_time() {
    let end = window_end("quota=1/day tz=Asia/Shanghai", "Asia/Shanghai", 1.day());
    assert_eq!(end.time(), Time::midnight());
    let end = window_end("quota=1/hour tz=Asia/Kolkata", "Asia/Kolkata", 1.hour());
    assert_eq!(end.minute(), 0);
    let new_york = "America/New_York";
    let end = window_end("quota=1/month tz=America/New_York", new_york, 1.month());
    assert_eq!((end.day(), end.time()), (1, Time::midnight()));
}

#[test]
fn a_calendar_quota_comes_back_in_the_next_window() {
    let nginx = Nginx::start(
        "limit_id_zone all zone=z:64k quota=1/second;
         server { %listen%; location / { limit_id zone=z; empty_gif; } }",
    );
    assert_eq!(nginx.exhaust("/").number("Retry-After"), 1);
    nginx.wait_for_status("/", 200);
}

#[test]
fn a_window_of_any_nginx_time_opens_at_the_first_request() {
    for (window, seconds) in [("90s", 90), ("1h30m", 5400), ("2d", 172_800)] {
        let nginx = Nginx::start(format!(
            "limit_id_zone all zone=z:64k quota=3/{window};
             server {{ %listen%; location / {{ limit_id zone=z; empty_gif; }} }}"
        ));
        assert_eq!(nginx.statuses("/", 4), [200, 200, 200, 429]);
        assert_counts_down_from(seconds, nginx.send("/").number("Retry-After"));
    }
}

#[test]
fn later_requests_do_not_extend_a_window() {
    let nginx = Nginx::start(
        "limit_id_zone $arg_k zone=z:64k quota=2/1h;
         server { %listen%; location / { limit_id zone=z; empty_gif; } }",
    );
    assert_eq!(nginx.status("/?k=early"), 200);
    thread::sleep(Duration::from_millis(2100));
    assert_eq!(nginx.statuses("/?k=early", 3), [200, 429, 429]);
    let late = nginx.exhaust("/?k=late");

    let early = nginx.send("/?k=early");
    assert!(early.number("Retry-After") <= 3598);
    assert!(reset_at(&early) < reset_at(&late));
}

#[test]
fn a_client_that_keeps_asking_gets_in_when_the_window_ends() {
    let nginx = Nginx::start(
        "limit_id_zone all zone=z:64k quota=2/2s;
         server { %listen%; location / { limit_id zone=z; empty_gif; } }",
    );
    assert!(nginx.exhaust("/").number("Retry-After") <= 2);
    nginx.wait_for_status("/", 200);
}
