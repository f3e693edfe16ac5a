use super::{in_both, passed, set, start, succeed, user, write};
use limit_id_tests::{Request, in_parallel};
use serde_json::json;
use std::time::Duration;

fn credit(name: &str, amount: u64) -> Request {
    write("POST", name, "/credit", format!("{{\"amount\": {amount}}}"))
}

#[test]
fn credits_add_up_also_when_they_race() {
    for limit in ["2/1h", "2/month", "$plan", "2/1h sliding"] {
        in_both(&format!("64k quota={limit}"), "limit_id zone=z;", |nginx| {
            assert_eq!(passed(nginx, user("a")), 2);
            assert_eq!(in_parallel(9, |_| nginx.status(credit("a", 1))), [200; 9]);
            assert_eq!((passed(nginx, user("a")), passed(nginx, user("b"))), (9, 2));
        });
    }
}

#[test]
fn a_credit_ends_with_its_window() {
    in_both("64k quota=1/3s", "limit_id zone=z;", |nginx| {
        assert_eq!(succeed(nginx, credit("a", 3))["remaining"], 4);
        assert_eq!(passed(nginx, user("a")), 4);
        std::thread::sleep(Duration::from_secs(
            nginx.send(user("a")).number("Retry-After") as u64,
        ));
        assert_eq!(passed(nginx, user("a")), 1);
    });
}

#[test]
fn a_credit_that_could_do_nothing_is_refused() {
    for (zone, words) in [
        ("64k rate=1r/s", "Only a quota"),
        ("64k quota=$plan", "no open window"),
    ] {
        let refusal = start(zone, "limit_id zone=z;").send(credit("a", 1));
        assert!(
            refusal.status == 409 && refusal.text().contains(words),
            "{}",
            refusal.text()
        );
    }
}

#[test]
fn a_credit_counts_only_in_the_window_that_it_was_granted_in() {
    for zone in ["64k quota=2/9h", "64k quota=2/9h sliding"] {
        in_both(zone, "limit_id zone=z;", |nginx| {
            let end_override = |name| succeed(nginx, write("DELETE", name, "/override", ""));
            assert_eq!(passed(nginx, user("a")), 2);
            succeed(nginx, credit("a", 5));
            assert_eq!(set(nginx, "a", json!({"limit": "1/1h"}))["credit"], 0);
            assert_eq!(passed(nginx, user("a")), 1);
            assert_eq!(nginx.status(credit("a", 1)), 409);
            assert_eq!(set(nginx, "a", json!({"limit": "3/9h"}))["credit"], 5);
            assert_eq!(end_override("a")["credit"], 5);
            assert_eq!(passed(nginx, user("a")), 4);

            set(nginx, "b", json!({"limit": "1/1h"}));
            assert_eq!(succeed(nginx, credit("b", 7))["remaining"], 8);
            assert_eq!(passed(nginx, user("b")), 8);
            assert_eq!(end_override("b")["credit"], 0);
            assert_eq!(passed(nginx, user("b")), 0);
            assert_eq!(succeed(nginx, credit("b", 1))["credit"], 1);
        });
    }
}
