//! What the table holds, and for how long.

use super::{ALLOWED, FILE, ONE_AN_HOUR, installed, take, wait_in};

#[test]
fn running_the_file_again_keeps_the_counters_and_the_grants() {
    let (_postgres, mut db) = installed();
    db.run("create role app; grant execute on function take_tokens to app");
    assert_eq!(db.run(&take("alice", ONE_AN_HOUR)), ALLOWED);
    db.run(FILE);
    wait_in(
        &db.run(&format!("set role app; {}", take("alice", ONE_AN_HOUR))),
        "hourly",
    );
}

#[test]
fn the_file_installs_as_windows_saves_it() {
    let postgres = limit_id_tests::postgres::Postgres::start();
    let mut db = postgres.session();
    db.run(&format!("\u{feff}{}", FILE.replace('\n', "\r\n")));
    assert_eq!(db.run(&take("alice", ONE_AN_HOUR)), ALLOWED);
}

#[test]
fn another_format_is_refused_and_left_alone() {
    let (_postgres, mut db) = installed();
    db.run("update limit_id.format set version = 2; drop function take_token");
    assert!(
        db.error(FILE)
            .contains("reads format 1, but the database holds format 2")
    );
    assert_eq!(db.run("select to_regproc('take_token') is null"), "t");
}

#[test]
fn an_identity_of_any_length_counts_and_is_not_stored() {
    let (_postgres, mut db) = installed();
    // Too long for an index entry, also when compressed.
    let long = db.run("select string_agg(md5(n::text), '') from generate_series(1, 400) as n");
    assert_eq!(db.run(&take(&long, ONE_AN_HOUR)), ALLOWED);
    assert_eq!(db.run(&take(&format!("{long}é\\"), ONE_AN_HOUR)), ALLOWED);
    wait_in(&db.run(&take(&long, ONE_AN_HOUR)), "hourly");
    assert_eq!(
        db.run("select max(pg_column_size(budgets)) < 200 from limit_id.budgets"),
        "t"
    );
}

#[test]
fn ended_rows_go_faster_than_new_ones_come_and_live_ones_stay() {
    let (_postgres, mut db) = installed();
    let add = |first: u32, last: u32, quota: &str| {
        format!(
            r#"select count(take_tokens(n::text, '[{{"name": "n", "quota": "{quota}"}}]'))
               from generate_series({first}, {last}) as n; select pg_sleep(0.01)"#
        )
    };
    db.run(&take(
        "alice",
        r#"[{"name": "hourly", "quota": "1/1h"}, {"name": "brief", "quota": "1/1ms"}]"#,
    ));
    db.run(&add(1, 2000, "1/1ms"));
    db.run(&add(2001, 4000, "1/1h"));
    assert_eq!(db.run("select count(*) from limit_id.budgets"), "2001");
    wait_in(&db.run(&take("alice", ONE_AN_HOUR)), "hourly");
}

#[test]
fn an_active_identity_sheds_its_ended_counters() {
    let (_postgres, mut db) = installed();
    db.run(&take("alice", r#"[{"name": "brief", "quota": "1/1ms"}]"#));
    db.run(&format!(
        "select pg_sleep(0.01); {}",
        take("alice", ONE_AN_HOUR)
    ));
    assert_eq!(
        db.run("select jsonb_object_keys(counters) from limit_id.budgets"),
        "hourly"
    );
}
