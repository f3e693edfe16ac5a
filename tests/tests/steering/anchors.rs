//! `anchor=`: months that start on each key's own day. Changes of month are replayed from a log in
//! `command/reports.rs`.

use jiff::{Timestamp, ToSpan, Zoned};
use limit_id_tests::redis::{Redis, node};
use limit_id_tests::{Config, Nginx, Request, wait_until};
use serde_json::{Value, json};

use super::{http, in_both, rows, set, stored, succeed, user, write};
use crate::fleet::wait_until_up;

const LINE: &str = "limit_id zone=z; location = /me { limit_id_usage zone=z; }";

/// The start of the day that is about so many days ahead. Its number is one that every month has.
fn ahead(days: i32, time_zone: &str) -> Zoned {
    let date = &Timestamp::now().in_tz(time_zone).unwrap() + days.days();
    let date = date.with().day(date.day().min(28)).build().unwrap();
    date.start_of_day().unwrap()
}

fn on(day: &Zoned, name: &str) -> Request {
    user(name).header("Day", &day.day().to_string())
}

fn time(value: &Value) -> Timestamp {
    value.as_str().unwrap().parse().unwrap()
}

/// By the refusal that ends the key's budget.
fn end(nginx: &Nginx, request: Request) -> Timestamp {
    let refusal = nginx.exhaust(request);
    let end = time(&refusal.json()["reset_at"]);
    let wait = end.as_second() - Timestamp::now().as_second();
    // The header stops at the longest wait that clients' timers can count.
    let longest = 2_147_483;
    let told = (wait - 2).min(longest)..=(wait + 60).min(longest);
    assert!(told.contains(&refusal.number("Retry-After")));
    end
}

#[test]
fn each_key_has_its_own_month_in_refusals_look_ups_reports_and_credit() {
    let zone = "64k quota=2/month anchor=$http_day tz=Asia/Shanghai report_size=64k";
    in_both(zone, LINE, |nginx| {
        let [soon, late] = [6, 16].map(|days| ahead(days, "Asia/Shanghai"));
        assert_eq!(end(nginx, on(&soon, "ann")), soon.timestamp());
        assert_eq!(end(nginx, on(&late, "bob")), late.timestamp());
        let key = succeed(nginx, "/limits/zones/z/keys/user:ann");
        assert_eq!(time(&key["clears_at"]), soon.timestamp());
        wait_until("the report", || {
            let mut rows = rows(nginx, "zones/z/keys", &["label", "spent", "window_ends_at"]);
            rows.sort();
            rows == [("ann", &soon), ("bob", &late)]
                .map(|(name, end)| format!("user:{name} 2 {}", end.timestamp()))
        });
        let own = succeed(nginx, Request::get("/me").header("User", "ann"));
        let left = soon.timestamp().as_second() - Timestamp::now().as_second();
        assert!((left - 2..left + 60).contains(&own["zones"]["z"]["reset"].as_i64().unwrap()));

        let credit = |name| write("POST", name, "/credit", json!({"amount": 1}));
        succeed(nginx, credit("ann"));
        nginx.wait_for_status(on(&soon, "ann"), 200);
        assert_eq!(end(nginx, on(&soon, "ann")), soon.timestamp());
        set(nginx, "bob", json!({"limit": "4/month"}));
        nginx.wait_for_status(on(&late, "bob"), 200);
        assert_eq!(end(nginx, on(&late, "bob")), late.timestamp());
        assert_eq!(nginx.status(credit("stranger")), 409);

        let first = end(nginx, user("cy")).in_tz("Asia/Shanghai").unwrap();
        assert_eq!((first.day(), first.hour()), (1, 0));
        assert_eq!(nginx.status(user("cy").header("Day", "32")), 500);
        assert_eq!(succeed(nginx, "/limits/zones/z")["anchor"], "$http_day");
    });
}

#[test]
fn a_changed_day_ends_no_open_window_even_of_a_key_that_was_forgiven() {
    for quota in ["2/month", "$http_quota"] {
        in_both(
            &format!("64k quota={quota} anchor=$http_day"),
            LINE,
            |nginx| {
                let [soon, old, late] = [5, 12, 19].map(|days| ahead(days, "UTC"));
                let on = |day| on(day, "ann").header("Quota", "2/month");
                assert_eq!(nginx.status(on(&old)), 200);
                assert_eq!(nginx.statuses(on(&soon), 2), [200, 429]);
                assert_eq!(end(nginx, on(&late)), old.timestamp());
                succeed(nginx, write("DELETE", "ann", "", ""));
                nginx.wait_for_status(on(&soon), 200);
                assert_eq!(end(nginx, on(&soon)), old.timestamp());
            },
        );
    }
}

#[test]
fn a_month_outlives_a_reload_a_resize_a_restart_and_a_new_store() {
    let [old, new] = [12, 5].map(|days| ahead(days, "UTC"));
    for quota in ["2/month", "$http_quota"] {
        let redis = Redis::start();
        let config = |more: &str| {
            let http = http(&format!("{more} quota={quota} anchor=$http_day"), LINE);
            node(&format!("{} timeout=30s", redis.url()), &http)
        };
        let on = |day| on(day, "ann").header("Quota", "2/month");
        let mut nginx = config("64k").start();
        assert_eq!(end(&nginx, on(&old)), old.timestamp());
        let check = |nginx: &Nginx| {
            assert_eq!(nginx.status(on(&new)), 429);
            assert_eq!(end(nginx, on(&new)), old.timestamp());
        };
        nginx.reload_with(config("128k"));
        check(&nginx);
        nginx.restart();
        check(&nginx);
        nginx.restart_with(config("128k store=fleet"));
        check(&nginx);
    }
}

#[test]
fn a_fleet_keeps_one_window_also_through_an_outage() {
    let mut redis = Redis::start();
    let [old, new] = [12, 5].map(|days| ahead(days, "UTC"));
    let http = http("64k quota=3/month anchor=$http_day store=fleet", LINE);
    let nodes = [(); 2].map(|()| node(&format!("{} timeout=30s", redis.url()), &http).start());
    nodes.iter().for_each(wait_until_up);
    assert_eq!(nodes[0].status(on(&old, "ann")), 200);
    assert_eq!(nodes[1].status(on(&new, "ann")), 200);
    redis.kill();
    assert_eq!(nodes[1].statuses(on(&new, "ann"), 2), [200, 429]);
    assert_eq!(end(&nodes[1], on(&new, "ann")), old.timestamp());
}

#[test]
fn a_store_makes_the_window_after_a_change_last_28_days() {
    let redis = Redis::start();
    let nginx = stored(&redis.url(), "64k quota=1/month anchor=$http_day", LINE).start();
    let day = ahead(6, "UTC");
    assert_eq!(nginx.status(Request::get("/me").header("User", "ann")), 200);
    // As if its window had ended a minute ago, by another day.
    let id = succeed(&nginx, "/limits/zones/z/keys/user:ann")["id"].take();
    let id = id.as_str().unwrap().trim_start_matches("hash:");
    let ended = (Timestamp::now() - 1.minute()).as_millisecond().to_string();
    redis.cli(&[
        "SET",
        &format!("limit_id:1:{{{id}}}:z:quota:anchored"),
        &ended,
    ]);
    assert_eq!(end(&nginx, on(&day, "ann")), (&day + 1.month()).timestamp());
}

#[test]
fn an_anchor_without_months_fails_the_config() {
    for (zone, why) in [
        ("rate=1r/s anchor=$http_day", "by calendar month"),
        ("concurrent=$http_n anchor=$http_day", "by calendar month"),
        ("quota=5/week anchor=$http_day", "by calendar month"),
        ("quota=5/30d anchor=$http_day", "by calendar month"),
        ("quota=$plan sliding anchor=$http_day", "starts on no day"),
        ("quota=5/month anchor=32", "from 1 to 31"),
        (
            "quota=5/month anchor=$http_day scope=destination",
            "would tell them apart",
        ),
    ] {
        Config::new(http(&format!("64k {zone}"), "")).assert_refused(&[why]);
    }
}

#[test]
fn an_override_with_another_window_is_what_a_caller_sees_and_is_warned_of() {
    let zone = "64k quota=10/month anchor=$http_day warn=50%";
    in_both(zone, LINE, |nginx| {
        let day = ahead(12, "UTC");
        let me = || Request::get("/me").header("User", "ann");
        let own = || {
            let zone = &succeed(nginx, me())["zones"]["z"];
            json!([zone["limit"], zone["spent"]])
        };
        set(nginx, "ann", json!({"limit": "4/1h"}));
        assert_eq!(nginx.statuses(on(&day, "ann"), 2), [200; 2]);
        assert_eq!(own(), json!([4, 2]));
        assert!(nginx.wait_for_log("spent 50%").contains("user:ann"));

        succeed(nginx, write("DELETE", "ann", "/override", ""));
        assert_eq!(own(), json!([10, 2]));
        assert_eq!(end(nginx, on(&day, "ann")), day.timestamp());
        assert_eq!(nginx.error_log().lines_with("spent 50%").len(), 2);

        succeed(
            nginx,
            Request::new("PUT", "/limits/blocks/user:ann").body("{}"),
        );
        nginx.wait_for_status(me(), 403);
    });
}
