//! Who may call the functions, and the manual's examples.

use limit_id_tests::postgres::Postgres;

use super::{ALLOWED, FILE, ONE_AN_HOUR, installed, take, wait_in};

#[test]
fn no_role_may_call_without_a_grant_whatever_the_default_privileges() {
    let postgres = Postgres::start();
    let mut db = postgres.session();
    db.run(
        "create role anon; create role migrator;
         grant create on database postgres to migrator; grant create on schema public to migrator; set role migrator;
         alter default privileges in schema public grant all on functions to anon;
         alter default privileges grant all on schemas to anon;
         alter default privileges grant all on tables to anon",
    );
    db.run(FILE);
    assert_eq!(db.run("select take_token('alice', 5)"), "t");
    db.run("set role anon");
    for sql in [
        "select take_token('alice', 5)",
        &take("alice", ONE_AN_HOUR),
        "delete from limit_id.budgets",
    ] {
        assert!(db.error(sql).contains("permission denied"), "{sql}");
    }
}

#[test]
fn a_callers_own_tables_and_functions_do_not_stand_in_for_ours() {
    let (_postgres, mut db) = installed();
    db.run(
        "create role app; grant execute on function take_tokens to app; create schema own authorization app;
         set role app; set search_path = pg_temp, own, pg_catalog, public;
         create temp table budgets (id bytea primary key, counters jsonb, expires timestamptz);
         create function own.clock_timestamp() returns timestamptz language sql as $$ select timestamptz '2999-01-01' $$",
    );
    assert_eq!(db.run(&take("alice", ONE_AN_HOUR)), ALLOWED);
    assert_eq!(
        db.run("select count(*) from budgets; delete from budgets"),
        "0"
    );
    wait_in(&db.run(&take("alice", ONE_AN_HOUR)), "hourly");
    assert!(
        db.error("delete from limit_id.budgets")
            .contains("permission denied")
    );

    let definers = "select distinct proconfig from pg_proc where prosecdef";
    assert_eq!(db.run(definers), r#"{"search_path=pg_catalog, pg_temp"}"#);
    assert_eq!(
        db.run("reset role; select expires < now() + '2h' from limit_id.budgets"),
        "t"
    );
}

#[test]
fn the_manuals_examples_run_and_raise_what_postgrest_answers_with_429() {
    let (_postgres, mut db) = installed();
    db.run(
        "create role app; create role anon; create role authenticated; create role authenticator",
    );
    db.run("create role service_role");
    for block in include_str!("../../../docs/postgresql.md")
        .split("```sql\n")
        .skip(1)
    {
        db.run(block.split_once("```").unwrap().0);
    }

    // As PostgREST begins a request.
    let request = |access: &str| {
        format!(
            r#"begin {access}; set local role authenticated; set local request.jwt.claims = '{{"sub": "alice"}}';
               select private.limit_writes(); commit"#
        )
    };
    db.run("\\set VERBOSITY verbose\nselect");
    let mut errors = (0..200).filter_map(|_| {
        db.send(&request("read write"));
        db.answer().err()
    });
    let error = errors.next().expect("no write was refused");
    let json_after = |label: &str| -> serde_json::Value {
        serde_json::from_str(
            error
                .lines()
                .find_map(|line| line.strip_prefix(label))
                .expect(&error),
        )
        .unwrap()
    };
    let (body, response) = (json_after("ERROR:  PGRST: "), json_after("DETAIL:  "));
    assert!(
        body["code"].is_string() && body["message"].as_str().unwrap().contains("writes"),
        "{body}"
    );
    assert_eq!(response["status"], 429);
    assert!(
        (1..=60).contains(
            &response["headers"]["Retry-After"]
                .as_str()
                .unwrap()
                .parse::<u32>()
                .unwrap()
        )
    );
    db.run(&request("read only"));
    db.run("begin; set local role service_role; select private.limit_writes() from generate_series(1, 200); commit");
}
