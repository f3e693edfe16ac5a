//! The module's quota rules hold.

use std::thread::sleep;
use std::time::Duration;

use jiff::{Timestamp, ToSpan, Zoned};
use limit_id_tests::assert_counts_down_from;

use super::{ALLOWED, ONE_AN_HOUR, installed, take, wait_in, within_a_minute};

#[test]
fn take_token_allows_so_many_a_minute_to_each_identity() {
    let (_postgres, mut db) = installed();
    let answers = within_a_minute(&mut db, |db, who| {
        db.run(&format!("select take_token('{who}', 2) from generate_series(1, 3); select take_token('not {who}', 2)"))
    });
    assert_eq!(answers, "t\nt\nf\nt");
    assert_eq!(db.run("select take_token('nobody', 0)"), "f");
}

#[test]
fn two_limits_never_share_a_counter() {
    let (_postgres, mut db) = installed();
    let answers = within_a_minute(&mut db, |db, who| {
        ["2", "2", "1", "1, 'mail'", "1, 'search'", "1, 'mail'"]
            .map(|limit| db.run(&format!("select take_token('{who}', {limit})")))
    });
    assert_eq!(answers, ["t", "t", "t", "t", "t", "f"]);

    let same_window = r#"[{"name": "a", "quota": "2/1h"}, {"name": "b", "quota": "2/1h"}]"#;
    assert_eq!(
        [
            db.run(&take("alice", same_window)),
            db.run(&take("alice", same_window))
        ],
        [ALLOWED; 2]
    );
}

#[test]
fn a_refusal_charges_no_limit_extends_no_window_and_adds_no_row() {
    let (_postgres, mut db) = installed();
    db.run(&take("alice", ONE_AN_HOUR));
    let before = db.run("select ctid, * from limit_id.budgets");
    let limits = r#"[{"name": "roomy", "quota": "9/1h"}, {"name": "hourly", "quota": "1/1h"},
                     {"name": "inbox", "quota": "9/1h", "identity": "bob@example.com"}]"#;
    for _ in 0..3 {
        assert_counts_down_from(3600, wait_in(&db.run(&take("alice", limits)), "hourly"));
    }
    assert_eq!(db.run("select ctid, * from limit_id.budgets"), before);
}

#[test]
fn the_limit_that_clears_last_is_named() {
    let (_postgres, mut db) = installed();
    let limits = r#"[{"name": "a", "quota": "1/1h"}, {"name": "b", "quota": "1/1d 30m"}, {"name": "c", "quota": "1/2h"},
                     {"name": "unspent", "quota": "2/1y"}]"#;
    assert_eq!(db.run(&take("alice", limits)), ALLOWED);
    assert_counts_down_from(88_200, wait_in(&db.run(&take("alice", limits)), "b"));
}

#[test]
fn a_window_opens_at_the_first_request_and_later_ones_do_not_move_it() {
    let (_postgres, mut db) = installed();
    let ends = [(); 2].map(|()| {
        assert_eq!(
            db.run(&take("alice", r#"[{"name": "n", "quota": "2/1h"}]"#)),
            ALLOWED
        );
        db.run("select counters -> 'n' -> 'ends' from limit_id.budgets")
    });
    assert_eq!(ends[0], ends[1]);
}

#[test]
fn waiting_retry_after_suffices_also_within_one_transaction() {
    let (_postgres, mut db) = installed();
    db.run("begin");
    for quota in ["1/second", "1/1s500ms"] {
        let call = take(quota, &format!(r#"[{{"name": "n", "quota": "{quota}"}}]"#));
        let refusal = (0..1000)
            .map(|_| db.run(&call))
            .find(|answer| answer != ALLOWED)
            .unwrap();
        let seconds = wait_in(&refusal, "n");
        assert!((1..=2).contains(&seconds), "{refusal}");
        sleep(Duration::from_secs(seconds as u64));
        assert_eq!(db.run(&call), ALLOWED);
    }
}

#[test]
fn a_changed_limit_applies_at_once_and_what_was_spent_stays_spent() {
    let (_postgres, mut db) = installed();
    let mut under = |quota: &str| {
        db.run(&take(
            "alice",
            &format!(r#"[{{"name": "plan", "quota": "{quota}"}}]"#),
        ))
    };
    assert_eq!([under("1/1h"), under("2/1h")], [ALLOWED; 2]);
    assert_counts_down_from(3600, wait_in(&under("2/1d"), "plan"));
    assert_counts_down_from(60, wait_in(&under("2/1m"), "plan"));
    assert_eq!(under("0/1s"), "f|plan|");
    sleep(Duration::from_secs(1));
    assert_eq!(under("2/1s"), ALLOWED);
    sleep(Duration::from_secs(1));
    assert_counts_down_from(3600, wait_in(&under("2/1h"), "plan"));
}

#[test]
fn a_cost_is_charged_whole_and_one_that_can_never_fit_has_no_wait() {
    let (_postgres, mut db) = installed();
    let mut pay = |cost: u32| {
        db.run(&take(
            "alice",
            &format!(r#"[{{"name": "n", "quota": "10/1h", "cost": {cost}}}]"#),
        ))
    };
    assert_eq!(pay(11), "f|n|");
    assert_eq!([pay(0), pay(7)], [ALLOWED; 2]);
    assert_counts_down_from(3600, wait_in(&pay(4), "n"));
    assert_eq!([pay(3), pay(0)], [ALLOWED; 2]);
}

#[test]
fn times_read_as_nginx_reads_them() {
    let (_postgres, mut db) = installed();
    for (time, seconds) in [
        ("90", 90),
        ("120000ms", 120),
        ("1h30", 3630),
        ("1M1w", 37 * 86_400),
        ("10y", 315_360_000),
    ] {
        let call = take(time, &format!(r#"[{{"name": "n", "quota": "1/{time}"}}]"#));
        assert_eq!(db.run(&call), ALLOWED);
        assert_counts_down_from(seconds, wait_in(&db.run(&call), "n"));
    }
}

#[test]
fn a_day_ends_in_the_limits_time_zone_whatever_the_sessions() {
    let (_postgres, mut db) = installed();
    db.run("set timezone = 'America/New_York'; set datestyle = 'German'");
    for (tz, setting) in [("UTC", ""), ("Asia/Shanghai", r#", "tz": "Asia/Shanghai""#)] {
        let (wait, midnight) = within_a_minute(&mut db, |db, who| {
            let now = Timestamp::now().in_tz(tz).unwrap();
            let call = take(
                who,
                &format!(r#"[{{"name": "{tz}", "quota": "1/day"{setting}}}]"#),
            );
            db.run(&call);
            (
                db.run(&call),
                start_of_next("day", &now).as_second() - now.timestamp().as_second(),
            )
        });
        assert_counts_down_from(midnight, wait_in(&wait, tz));
    }
}

#[test]
fn calendar_windows_end_rightly_through_a_year_of_clock_changes() {
    let (_postgres, mut db) = installed();
    // Clocks change at night, at midnight in either direction, just before midnight, and by half an
    // hour.
    let zones = [
        "Europe/Berlin",
        "America/Havana",
        "America/Santiago",
        "America/Nuuk",
        "Australia/Lord_Howe",
    ];
    for tz in zones.into_iter().chain(["Asia/Kathmandu"]) {
        for period in ["minute", "hour", "day", "week", "month"] {
            let rows = db.run(&format!(
                "select second, extract(epoch from limit_id.window_end('{period}', '{tz}', to_timestamp(second)))::bigint
                 from generate_series(1704067200, 1735689600, 3600 * 7 + 900) as second"
            ));
            for (moment, end) in rows.lines().map(|row| row.split_once('|').unwrap()) {
                let moment = Timestamp::from_second(moment.parse().unwrap())
                    .unwrap()
                    .in_tz(tz)
                    .unwrap();
                assert_eq!(
                    end,
                    start_of_next(period, &moment).as_second().to_string(),
                    "the {period} of {moment}"
                );
            }
        }
    }
}

fn start_of_next(period: &str, moment: &Zoned) -> Timestamp {
    let today = moment.date();
    let day = match period {
        "minute" => return moment.timestamp() + (60 - moment.second()).seconds(),
        "hour" => return start_of_next("minute", moment) + (59 - moment.minute()).minutes(),
        "day" => today + 1.day(),
        "week" => today + (7 - today.weekday().to_monday_zero_offset()).days(),
        _ => today.last_of_month() + 1.day(),
    };
    day.to_zoned(moment.time_zone().clone())
        .unwrap()
        .timestamp()
}

#[test]
fn a_mistake_gets_an_error_that_names_it() {
    let (_postgres, mut db) = installed();
    let too_many = format!("[{}0]", "0,".repeat(64));
    for (limits, words) in [
        (r#"{"name": "n", "quota": "1/1h"}"#, "must be a JSON array"),
        (&too_many, "at most 64"),
        ("[5]", "must be an object"),
        (
            r#"[{"name": "n", "quota": "1/day", "timezone": "UTC"}]"#,
            r#"perhaps "tz""#,
        ),
        (r#"[{"quota": "1/1h"}]"#, r#"needs a "name""#),
        (r#"[{"name": "n"}]"#, "invalid quota NULL"),
        (
            r#"[{"name": "n", "quota": "1/1h", "cost": -1}]"#,
            "invalid cost '-1'",
        ),
        (
            r#"[{"name": "n", "quota": "1/1h", "identity": null}]"#,
            "identity is null",
        ),
        (
            r#"[{"name": "n", "quota": "1/1h", "tz": "Asia/Shanghai"}]"#,
            "needs a calendar quota",
        ),
        (
            r#"[{"name": "n", "quota": "1/day", "tz": "UTC+8"}]"#,
            "invalid tz 'UTC+8'",
        ),
        (
            r#"[{"name": "n", "quota": "1/day", "tz": "Mars/Olympus"}]"#,
            r#""Mars/Olympus" not recognized"#,
        ),
        (
            r#"[{"name": "n", "quota": "1/1h"}, {"name": "n", "quota": "9/day"}]"#,
            "two limits are named 'n'",
        ),
    ] {
        let error = db.error(&take("alice", limits));
        assert!(error.contains(words), "{limits}: {error}");
    }
    for quota in [
        "5",
        "-1/day",
        "1/fortnight",
        "1/0s",
        "1/11y",
        "1/1m1h",
        "1/1.5h",
        "1/99999999999999999999999y",
    ] {
        let error = db.error(&take(
            "alice",
            &format!(r#"[{{"name": "n", "quota": "{quota}"}}]"#),
        ));
        assert!(
            error.contains(&format!("invalid quota '{quota}'")),
            "{error}"
        );
    }
    for (call, words) in [
        ("take_token(null, 5)", "the identity is null or empty"),
        ("take_token('', 5)", "the identity is null or empty"),
        ("take_token('alice', null)", "invalid quota 'null/minute'"),
        ("take_tokens('alice', null)", "must be a JSON array"),
    ] {
        let error = db.error(&format!("select {call}"));
        assert!(error.contains(words), "{call}: {error}");
    }
    assert_eq!(db.run("select count(*) from limit_id.budgets"), "0");
}

#[test]
fn a_counter_that_an_earlier_release_wrote_goes_on_counting() {
    let (_postgres, mut db) = installed();
    db.run(
        "insert into limit_id.budgets select sha256('alice'),
           jsonb_build_object('plan', jsonb_build_object('spent', 2, 'ends', ends)), ends
         from (select now() + '30 minutes' as ends) as window_",
    );
    let mut under = |quota: &str| {
        db.run(&take(
            "alice",
            &format!(r#"[{{"name": "plan", "quota": "{quota}"}}]"#),
        ))
    };
    assert_eq!([under("1/1s"), under("3/1h")], [ALLOWED; 2]);
    assert_counts_down_from(1800, wait_in(&under("3/1h"), "plan"));
}
