//! When each limit is decided.

use crate::config::Config;
use limit_id_policy::config::Stage;

fn api() -> Config {
    Config::new(
        "limit_id_key $to json=/email as=email;
         limit_id_zone all   zone=a_stored:1m rate=9r/s store=fleet;
         limit_id_zone all   zone=daily:1m    quota=5/day;
         limit_id_zone all   zone=failures:1m quota=5/1h;
         limit_id_zone $to   zone=mailbox:1m  quota=3/1h;
         limit_id_zone $user zone=user:1m     rate=1r/s after_auth;
         / {
             limit_id zone=user;
             limit_id zone=mailbox;
             limit_id zone=failures refund=2xx,3xx;
             limit_id zone=daily refund=5xx;
             limit_id zone=a_stored;
         }",
    )
}

#[test]
fn a_limit_is_late_if_it_reads_the_body_or_says_after_auth() {
    assert_eq!(api().zones("/", Stage::Late), ["mailbox", "user"]);
}

#[test]
fn local_zones_come_first_in_the_order_of_their_locks() {
    assert_eq!(
        api().zones("/", Stage::Early),
        ["daily", "failures", "a_stored"]
    );
}

#[test]
fn a_replay_meets_only_rates_and_counts_of_failures() {
    assert_eq!(
        api().zones("/", Stage::EarlyForReplay),
        ["failures", "a_stored"]
    );
    assert_eq!(
        api().zones("/", Stage::ForReplay),
        ["failures", "user", "a_stored"]
    );
}
