//! Concurrent sessions and transactions.

use limit_id_tests::in_parallel;

use super::{ALLOWED, ONE_AN_HOUR, installed, take, wait_in};

#[test]
fn racing_sessions_pass_exactly_the_limit_and_never_deadlock() {
    let (postgres, mut db) = installed();
    let limits = [
        r#"{"name": "tight", "quota": "100/1h", "identity": "a"}"#,
        r#"{"name": "roomy", "quota": "999/1h", "identity": "b"}"#,
        r#"{"name": "roomy", "quota": "999/1h", "identity": "c"}"#,
    ];
    let passed = in_parallel(9, |index| {
        let mut limits = limits;
        limits.rotate_left(index % 3);
        let (mut session, call) = (
            postgres.session(),
            take("unused", &format!("[{}]", limits.join(","))),
        );
        (0..40).filter(|_| session.run(&call) == ALLOWED).count()
    });
    assert_eq!(passed.iter().sum::<usize>(), 100);
    assert_eq!(
        db.run("select value -> 'spent' from limit_id.budgets, jsonb_each(counters)"),
        "100\n100\n100"
    );
}

#[test]
fn separate_calls_for_one_identity_in_opposite_orders_do_not_deadlock() {
    let (postgres, mut first) = installed();
    let mut second = postgres.session();
    first.run("begin; select take_token('alice', 5)");
    second.send("begin; select take_token('alice', 100); select take_token('alice', 5); commit");
    postgres.wait_until_blocked(1);
    assert_eq!(first.run("select take_token('alice', 100); commit"), "t");
    assert_eq!(second.answer().unwrap(), "t\nt");
}

#[test]
fn a_rollback_refunds_the_token_to_the_session_that_waits_for_it() {
    let (postgres, mut first) = installed();
    let mut second = postgres.session();
    assert_eq!(
        first.run(&format!("begin; {}", take("alice", ONE_AN_HOUR))),
        ALLOWED
    );
    second.send(&take("alice", ONE_AN_HOUR));
    postgres.wait_until_blocked(1);
    first.run("rollback");
    assert_eq!(second.answer().unwrap(), ALLOWED);
    wait_in(&first.run(&take("alice", ONE_AN_HOUR)), "hourly");
}

#[test]
fn an_open_transaction_holds_up_no_other_identity_not_even_an_ended_one() {
    let (postgres, mut first) = installed();
    first.run(&take("bob", r#"[{"name": "n", "quota": "1/1ms"}]"#));
    first.run(&format!(
        "select pg_sleep(0.01); begin; {}",
        take("alice", ONE_AN_HOUR)
    ));
    assert_eq!(postgres.session().run(&take("bob", ONE_AN_HOUR)), ALLOWED);
}

#[test]
fn an_old_snapshot_cannot_spend_a_token_twice() {
    let (postgres, mut db) = installed();
    let mut stale = postgres.session();
    stale.run("begin isolation level repeatable read; select 1");
    assert_eq!(db.run(&take("alice", ONE_AN_HOUR)), ALLOWED);
    assert!(
        stale
            .error(&take("alice", ONE_AN_HOUR))
            .contains("could not serialize")
    );
}
