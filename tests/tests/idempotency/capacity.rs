//! A full zone refuses new keys, and keeps every record.

use limit_id_tests::{Nginx, Reply, assert_counts_down_from};

use super::*;

/// Sends `request(0)`, `request(1)` and so on. Gives how many were accepted, and the refusal.
pub fn fill(nginx: &Nginx, request: impl Fn(String) -> Request) -> (usize, Response) {
    let mut connection = nginx.connect();
    let mut responses = (0..2000).map(|index| (index, connection.send(request(index.to_string()))));
    responses
        .find(|(_, response)| response.status != 201)
        .expect("no refusal")
}

pub fn assert_per_key_is_two(nginx: &Nginx) {
    let (accepted, refusal) = fill(nginx, |key| order(&key));
    assert_eq!(accepted, 2);
    assert_problem(&refusal, 429, "as many");
    assert_counts_down_from(24 * 3600, refusal.number("Retry-After"));
    assert_eq!(refusal.header("X-Should-Retry"), Some("false"));
    assert!(is_replay(&nginx.send(order("0"))));
    assert_eq!(nginx.status(order_by("bob", "/", "0")), 201);
}

/// For a zone of 64k.
pub fn assert_owners_get_a_tenth_each(nginx: &Nginx) {
    nginx
        .upstream()
        .reply_with(|_| Reply::status(201).body(pattern(150)));
    let (share, refusal) = fill(nginx, |key| order(&key));
    assert_eq!(refusal.status, 429);
    let (others, refusal) = fill(nginx, |owner| order_by(&owner, "/", "k"));
    assert!(
        share > 5 && (6 * share..=10 * share).contains(&others),
        "{share} and {others}"
    );
    assert_problem(&refusal, 503, "room");
    assert_counts_down_from(24 * 3600, refusal.number("Retry-After"));
    assert!((0..share).all(|key| is_replay(&nginx.send(order(&key.to_string())))));
    assert!((0..others).all(|owner| is_replay(&nginx.send(order_by(
        &owner.to_string(),
        "/",
        "k"
    )))));
}

/// For a zone of 64k whose key has `confirm=`.
pub fn assert_unconfirmed_owners_share_a_tenth(nginx: &Nginx) {
    nginx.send(Request::get("/login").bearer("alice"));
    let (invented, refusal) = fill(nginx, |owner| order_by(&owner, "/", "k"));
    assert!((5..40).contains(&invented), "{invented}");
    assert_problem(&refusal, 429, "not yet accepted");
    assert_eq!(nginx.status(order("k")), 201);
}

pub fn small(zone: &str) -> String {
    gateway(zone, "").replace(":1m", ":64k")
}

pub fn small_with_confirm(zone: &str) -> String {
    gateway(
        zone,
        "location /login { limit_id_confirm $caller; proxy_pass http://%upstream%; }",
    )
    .replace(":1m", ":64k")
    .replace("authorization;", "authorization ip confirm=64k;")
}

pub fn assert_a_response_without_room_loses_only_its_body(nginx: &Nginx) {
    nginx.upstream().reply_with(|_| {
        Reply::status(201)
            .header("Location", "/1")
            .body(pattern(100_000))
    });
    let [first, replay] = [(); 2].map(|()| nginx.send(order("large")));
    assert!(first.body == pattern(100_000) && replay.body.is_empty());
    assert_eq!(
        (replay.status, replay.header("Location")),
        (201, Some("/1"))
    );
    assert_eq!(replay.header("Idempotent-Body-Omitted"), Some("true"));
}

pub fn assert_expired_records_make_room(nginx: &Nginx) {
    for key in ["a", "b", "c"] {
        nginx.wait_for_status(order(key), 201);
    }
    assert_eq!(nginx.upstream().count(), 3);
}

#[test]
fn per_key_bounds_an_owners_records() {
    assert_per_key_is_two(&shop(small("per_key=2")));
}

#[test]
fn an_owner_gets_a_tenth_and_a_full_zone_drops_nothing() {
    assert_owners_get_a_tenth_each(&shop(small("")));
}

#[test]
fn invented_credentials_cannot_crowd_out_a_confirmed_one() {
    assert_unconfirmed_owners_share_a_tenth(&shop(small_with_confirm("")));
}

#[test]
fn a_response_without_room_loses_only_its_body() {
    assert_a_response_without_room_loses_only_its_body(&shop(small("max_response=1m")));
}

#[test]
fn expired_records_make_room() {
    assert_expired_records_make_room(&shop(small("ttl=1s per_key=1")));
}

#[test]
fn expired_records_free_their_memory_without_any_request() {
    let nginx = shop(gateway("ttl=1s", "location /api/ { limit_id_api; }"));
    assert_eq!(
        nginx
            .connect()
            .count_status(201, (0..200).map(|key| order(&key.to_string()))),
        200
    );
    limit_id_tests::wait_until("an empty zone", || {
        nginx.send("/api/zones").json()["idempotency"][0]["records"] == 0
    });
}
