//! `nginx-conf/idempotency.conf` does what its comments say.

use limit_id_tests::Example;

use super::*;

#[test]
fn the_example_replays_refuses_and_requires() {
    let Example { nginx, .. } = &mut Example::start_with_stand_in("idempotency.conf");
    let first = nginx.send(order("k"));
    assert_eq!(first.status, 201);
    assert_replays(&nginx.send(order("k")), &first);
    assert_ne!(nginx.send(order_by("bob", "/orders", "k")).body, first.body);
    assert_eq!(nginx.status(order("k").body("another")), 422);
    assert_eq!(
        nginx.status(Request::post("/orders", "").bearer("alice")),
        400
    );
    assert_eq!(nginx.send(order("second")).remaining("daily"), 999);
    nginx.restart();
    assert_replays(&nginx.send(order("k")), &first);
}
