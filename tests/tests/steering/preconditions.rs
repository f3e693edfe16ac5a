//! `Idempotency-Key` and `If-Match` on the API's writes.

use super::blocks::block;
use super::{in_both, passed, set, stored, succeed, user, write};
use limit_id_tests::redis::Redis;
use limit_id_tests::{Request, in_parallel};
use serde_json::{Value, json};

fn credit(amount: impl Into<Value>) -> Request {
    write("POST", "a", "/credit", json!({"amount": amount.into()}))
}

#[test]
fn a_repeated_credit_is_granted_once_on_any_node() {
    let redis = Redis::start();
    let nodes =
        [(); 2].map(|()| stored(&redis.url(), "64k quota=2/1h", "limit_id zone=z;").start());
    let request = credit(5).header("Idempotency-Key", "ticket-1");
    let answers = in_parallel(8, |n| nodes[n % 2].send(&request));
    assert!(
        answers
            .iter()
            .all(|it| it.status == 200 && it.json()["credit"] == 5)
    );
    assert_eq!(
        answers
            .iter()
            .filter(|it| it.header("Idempotent-Replayed").is_none())
            .count(),
        1
    );
    assert_eq!(
        nodes[1].status(credit(6).header("Idempotency-Key", "ticket-1")),
        422
    );
    assert_eq!(
        succeed(&nodes[1], credit(5).header("Idempotency-Key", "ticket-2"))["credit"],
        10
    );
}

#[test]
fn a_repeat_undoes_nothing_that_came_after_the_first() {
    in_both("64k quota=2/1h", "limit_id zone=z;", |nginx| {
        let forgive = write("DELETE", "a", "", "").header("Idempotency-Key", "1");
        for expected in [2, 0] {
            succeed(nginx, &forgive);
            assert_eq!(passed(nginx, user("a")), expected);
        }
        let request = block("PUT", "user:b", "").header("Idempotency-Key", "2");
        succeed(nginx, &request);
        succeed(nginx, block("DELETE", "user:b", ""));
        assert_eq!(succeed(nginx, &request)["block"], json!(null));
        assert_eq!(nginx.status(user("b")), 200);
    });
}

#[test]
fn a_write_on_an_old_answer_changes_nothing() {
    in_both("64k quota=2/1h", "limit_id zone=z;", |nginx| {
        let looks = [
            Request::get("/limits/zones/z/keys/user:a"),
            Request::post("/limits/lookup", "user:a"),
        ];
        let etags = || {
            looks
                .each_ref()
                .map(|it| nginx.send(it).header("ETag").unwrap().to_owned())
        };
        let writes = [
            credit(1),
            write("PUT", "a", "/override", json!({"limit": "9/1h"})),
            write("PUT", "a", "/override", json!({"limit": "blocked"})),
            block("PUT", "user:a", ""),
            write("DELETE", "a", "/override", ""),
            block("DELETE", "user:a", ""),
        ];
        for (index, change) in writes.iter().enumerate() {
            let etag = &etags()[index % 2];
            // What the key spends is no part of it.
            nginx.status(user("a"));
            let request = change
                .clone()
                .header("If-Match", etag)
                .header("Idempotency-Key", &index.to_string());
            assert_eq!(nginx.statuses(request, 2), [200; 2], "{index}");
            let now = etags();
            for stale in writes.iter().chain([&write("DELETE", "a", "", "")]) {
                assert_eq!(
                    nginx.status(stale.clone().header("If-Match", etag)),
                    412,
                    "{index}"
                );
            }
            assert_eq!(etags(), now);
        }
        let of_another = set(nginx, "b", json!({"limit": "off"}))["etag"].clone();
        assert_eq!(
            nginx.status(credit(1).header("If-Match", of_another.as_str().unwrap())),
            412
        );
        assert_eq!(nginx.status(credit(1).header("If-Match", "*")), 200);
        let racing = credit(1).header("If-Match", &format!("W/{}", etags()[0]));
        let statuses = in_parallel(6, |_| nginx.status(&racing));
        assert_eq!(statuses.iter().filter(|&&it| it == 200).count(), 1);
    });
}

#[test]
fn a_negative_amount_takes_back_no_more_than_was_given() {
    in_both("64k quota=2/1h", "limit_id zone=z;", |nginx| {
        succeed(nginx, credit("1,000"));
        assert_eq!(succeed(nginx, credit(-997))["credit"], 3);
        assert_eq!(passed(nginx, user("a")), 5);
        assert_eq!(succeed(nginx, credit("-9"))["credit"], 0);
        assert_eq!(nginx.status(credit("$5")), 400);
    });
}
