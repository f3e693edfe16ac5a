//! `count=` and `forgive=`.

use super::{in_both, login, start};
use limit_id_tests::{Request, body};

fn answered(path: &str, status: u16) -> Request {
    Request::get(path).header("Answer", &status.to_string())
}

#[test]
fn a_scanner_is_shut_out_and_a_browser_that_loads_many_files_at_once_is_not() {
    in_both(
        1,
        "$caller zone=z:64k quota=20/1m ban=10m..1d",
        "limit_id zone=z count=404;",
        |nginx| {
            let mut assets: Vec<_> = (0..100).map(|_| nginx.begin("/hold")).collect();
            nginx.upstream().wait_until_holding(100);
            nginx.upstream().release();
            assert!(
                assets
                    .iter_mut()
                    .all(|asset| asset.response().status == 200)
            );
            assert_eq!(nginx.statuses(answered("/", 404), 20), [404; 20]);
            assert_eq!(nginx.send("/").number("Retry-After"), 600);
        },
    );
}

#[test]
fn it_counts_what_nginx_answers_itself_but_not_the_modules_refusals() {
    let nginx = start(
        "$caller zone=z:64k quota=8/1h; limit_id_zone all zone=never:64k quota=$arg_q",
        "limit_id zone=z count=4xx cost=2;
         location /file { root %dir%; } location /gone { return 404; } location /closed { deny all; }
         location /auth { auth_request /no; } location = /no { return 401; }
         location /refused { limit_id zone=never; }",
    );
    assert_eq!(nginx.statuses("/refused?q=0/1h", 9), [429; 9]);
    assert_eq!(
        ["/file", "/gone", "/closed", "/auth", "/"].map(|path| nginx.status(path)),
        [404, 404, 403, 401, 429]
    );
}

#[test]
fn an_idempotency_key_buys_no_free_guess() {
    let nginx = start(
        "$caller zone=z:64k quota=2/1h; limit_id_idempotency_zone $caller zone=once:1m",
        "limit_id zone=z count=401; limit_id_idempotency zone=once; auth_request /no; location = /no { return 401; }",
    );
    let guess = |n: u8| Request::post("/?u=a", "x").header("Idempotency-Key", &n.to_string());
    assert_eq!([1, 2, 3].map(|n| nginx.status(guess(n))), [401, 401, 429]);
}

#[test]
fn a_full_zone_that_refuses_lets_nobody_go_uncounted() {
    let mut nginx = start(
        "$caller zone=z:32k quota=1/1h on_full=refuse",
        "limit_id zone=z count=204; location /x { return 204; }",
    );
    nginx.allow_fault("give it more memory");
    let passed = nginx
        .connect()
        .count_status(204, (0..6000).map(|n| format!("/x?u={}", n / 2)));
    assert_eq!(
        nginx.send("/limits/zones").json()["zones"][0]["keys"]["live"],
        passed
    );
}

const GUESSES: &str = "\"$caller $account\" zone=z:64k quota=5/1h";

#[test]
fn a_good_login_forgets_the_failures_before_it() {
    for charge in ["", "count=401", "refund=2xx"] {
        in_both(
            1,
            GUESSES,
            &format!("limit_id zone=z {charge} forgive=2xx;"),
            |nginx| {
                let answers = [401, 401, 401, 401, 200, 401, 401, 401, 401, 401];
                assert_eq!(
                    answers.map(|answer| nginx.status(login("alice", answer))),
                    answers
                );
                assert_eq!(
                    [
                        nginx.status(login("mallory", 200)),
                        nginx.status(login("alice", 200))
                    ],
                    [200, 429]
                );
            },
        );
    }
}

#[test]
fn only_a_fresh_answer_for_one_named_account_forgives() {
    let of_alice = |method| {
        Request::new(method, "/")
            .header("Content-Type", "application/x-www-form-urlencoded")
            .body("user=alice")
    };
    let replayed = login("alice", 200)
        .header("Idempotency-Key", "1")
        .header("Owner", "a");
    for (guess, good) in [
        (login("alice", 401), of_alice("GET")),
        (login("alice", 401), of_alice("OPTIONS")),
        (
            login("alice", 401),
            body::form("/", "user=mallory&user=alice"),
        ),
        (login("alice", 401), replayed.clone()),
        (login("", 401), login("", 200)),
    ] {
        let zones = format!(
            "{GUESSES}; limit_id_key $owner header=Owner; limit_id_idempotency_zone $owner zone=once:1m"
        );
        let nginx = start(
            &zones,
            "limit_id zone=z count=401 forgive=2xx; limit_id_idempotency zone=once;",
        );
        assert_eq!(nginx.status(&replayed), 200);
        assert_eq!(
            (nginx.statuses(&guess, 4), nginx.status(good)),
            (vec![401; 4], 200)
        );
        assert_eq!(nginx.statuses(&guess, 2), [401, 429]);
    }
}
