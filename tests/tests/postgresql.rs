//! `sql/take_token.sql` on a real PostgreSQL.

mod access;
mod quotas;
mod sessions;
mod storage;

use limit_id_tests::postgres::{Postgres, Session};

const FILE: &str = include_str!("../../sql/take_token.sql");
const ALLOWED: &str = "t||";
const ONE_AN_HOUR: &str = r#"[{"name": "hourly", "quota": "1/1h"}]"#;

fn installed() -> (Postgres, Session) {
    let postgres = Postgres::start();
    let mut session = postgres.session();
    session.run(FILE);
    (postgres, session)
}

/// Answers `allowed|refused_by|retry_after`.
fn take(identity: &str, limits: &str) -> String {
    format!("select * from take_tokens('{identity}', '{limits}');")
}

/// The seconds to wait, in an answer that must be a refusal by that limit.
#[track_caller]
fn wait_in(answer: &str, limit: &str) -> i64 {
    let seconds = answer.strip_prefix(&format!("f|{limit}|"));
    seconds
        .unwrap_or_else(|| panic!("{answer:?} is no refusal by {limit}"))
        .parse()
        .unwrap()
}

/// Repeats `steps`, with a new identity, if the minute changed under them.
fn within_a_minute<T>(session: &mut Session, mut steps: impl FnMut(&mut Session, &str) -> T) -> T {
    loop {
        let minute = session.run("select date_trunc('minute', now())");
        let outcome = steps(session, &minute);
        if minute == session.run("select date_trunc('minute', now())") {
            return outcome;
        }
    }
}
