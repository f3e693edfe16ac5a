use super::{forgive, in_both, login, passed};
use limit_id_tests::{Request, body, in_parallel};

const ACCOUNTS: &str = "$caller zone=z:64k quota=5/hour distinct=$account";

#[test]
fn many_accounts_are_stopped_and_many_tries_at_one_are_not() {
    in_both(1, ACCOUNTS, "limit_id zone=z;", |nginx| {
        assert_eq!(
            passed(nginx, 200, |n| login(["alice", "ALICE"][n % 2], 200)),
            200
        );
        assert_eq!(passed(nginx, 200, |n| login(n, 200)), 4);
        assert_eq!(
            [login("alice", 200), login("", 200), Request::get("/")].map(|it| nginx.status(it)),
            [200; 3]
        );
        assert_eq!(
            nginx.status(login("bob", 200).from_address("127.0.0.2")),
            200
        );
        forgive(nginx);
        assert_eq!(passed(nginx, 9, |n| login(n, 200)), 5);
    });
}

#[test]
fn every_value_of_a_body_counts_all_or_nothing() {
    in_both(1, ACCOUNTS, "limit_id zone=z;", |nginx| {
        let statuses = [
            "user=a&user=b&user=c&user=a",
            "user=c&user=d&user=e&user=f",
            "user=f&user=g",
            "user=d",
        ];
        assert_eq!(
            statuses.map(|form| nginx.status(body::form("/", form))),
            [200, 429, 200, 429]
        );
    });
}

#[test]
fn a_value_that_is_refunded_is_new_again() {
    in_both(1, ACCOUNTS, "limit_id zone=z refund=3xx;", |nginx| {
        assert!((0..9).all(|n| nginx.status(login(n, 302)) == 302));
        assert_eq!(passed(nginx, 9, |n| login(n, 200)), 5);
    });
}

#[test]
fn with_count_only_the_accounts_that_failed_count() {
    in_both(1, ACCOUNTS, "limit_id zone=z count=401;", |nginx| {
        assert_eq!(passed(nginx, 9, |n| login(n, 200)), 9);
        assert_eq!(
            [0, 0, 1, 2, 3, 4, 5, 0].map(|n| nginx.status(login(n, 401))),
            [401, 401, 401, 401, 401, 401, 429, 401]
        );
    });
}

#[test]
fn workers_that_race_count_each_value_once() {
    in_both(
        3,
        "$caller zone=z:64k quota=20/1h distinct=$arg_page",
        "limit_id zone=z;",
        |nginx| {
            assert_eq!(
                in_parallel(8, |_| passed(nginx, 30, |n| Request::get(&format!(
                    "/?page={n}"
                )))),
                [20; 8]
            );
        },
    );
}

#[test]
fn a_refund_leaves_a_value_that_another_request_has_had_for_free() {
    in_both(
        1,
        "$caller zone=z:64k quota=1/1h distinct=$arg_v",
        "limit_id zone=z refund=2xx;",
        |nginx| {
            let mut refunded = nginx.begin_held("/hold?v=a");
            assert_eq!(
                nginx.status(limit_id_tests::Request::get("/?v=a").header("Answer", "401")),
                401
            );
            nginx.upstream().release();
            assert_eq!(
                (refunded.response().status, nginx.status("/?v=b")),
                (200, 429)
            );
        },
    );
}
