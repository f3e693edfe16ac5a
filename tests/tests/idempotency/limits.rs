//! Idempotency beside limits: only rates and counts of failures run before the lookup.

use limit_id_tests::{Nginx, Request};

use super::*;

fn limited(zones: &str, limits: &str) -> Nginx {
    shop(format!("{zones} {}", gateway("", limits)))
}

#[test]
fn the_retry_of_the_post_that_spent_the_last_of_a_quota_is_replayed() {
    for zone in [
        "limit_id_zone $caller zone=z:64k quota=1/1h;",
        "limit_id_zone $caller zone=z:64k quota=1/1h after_auth;",
        "limit_id_key $mailbox json=/title as=email; limit_id_zone $mailbox zone=z:64k quota=1/1h;",
    ] {
        let nginx = limited(zone, "limit_id zone=z;");
        let first = nginx.send(order("k"));
        assert_replays(&nginx.send(order("k")), &first);
        // The refusal frees its key, so the retry is no 409.
        assert_eq!(nginx.statuses(order("next"), 2), [429, 429]);
        assert_eq!(
            nginx.status(Request::post("/", r#"{"title":"a book"}"#).bearer("alice")),
            429
        );
        assert_eq!(nginx.upstream().count(), 1);
    }
}

#[test]
fn replays_and_refusals_of_a_key_spend_no_quota_and_need_no_slot() {
    let nginx = limited(
        "limit_id_zone $caller zone=daily:64k quota=3/1h; limit_id_zone $caller zone=slots:64k concurrent=1;",
        "limit_id zone=daily; limit_id zone=slots;",
    );
    let first = nginx.send(order("done"));
    let mut running = nginx.begin_held(order_at("/hold", "k"));
    assert_replays(&nginx.send(order("done")), &first);
    let statuses = [order_at("/hold", "k"), order("k"), order(""), order("new")]
        .map(|request| nginx.status(request));
    assert_eq!(statuses, [409, 422, 400, 429]);
    nginx.upstream().release();
    running.response();
    nginx.wait_for_status(order("new"), 201);
    assert_eq!(
        nginx.send(order("one too many")).refused_by(),
        Some("daily")
    );
}

#[test]
fn a_replay_is_held_to_the_rate_and_carries_fresh_headers() {
    for stage in ["", "after_auth"] {
        let nginx = limited(
            &format!("limit_id_zone $caller zone=burst:64k rate=1r/d {stage};"),
            "limit_id zone=burst burst=2 nodelay; limit_id_headers always;",
        );
        let responses = [(); 4].map(|()| nginx.send(order("k")));
        assert_eq!(
            responses
                .each_ref()
                .map(|response| response.remaining("burst")),
            [2, 1, 0, 0]
        );
        assert_eq!(
            responses.each_ref().map(|response| response.status),
            [201, 201, 201, 429]
        );
        assert_eq!(
            responses.each_ref().map(is_replay),
            [false, true, true, false]
        );
    }
}

#[test]
fn a_key_does_not_get_a_request_past_a_quota_in_any_location() {
    let nginx = shop(
        "limit_id_key $caller authorization;
         limit_id_zone $caller zone=daily:64k quota=1/1h;
         limit_id_idempotency_zone $caller zone=orders:1m;
         server {
             %listen%;
             limit_id_idempotency zone=orders;
             location /      { limit_id zone=daily; try_files /none @app; }
             location /off   { limit_id zone=daily; try_files /none @off; }
             location /inner { try_files /none @limited; }
             location /gone  { limit_id zone=daily; try_files /none =404; proxy_pass http://%upstream%; }
             location @app     { proxy_pass http://%upstream%; }
             location @off     { limit_id_idempotency off; proxy_pass http://%upstream%; }
             location @limited { limit_id zone=daily; proxy_pass http://%upstream%; }
         }",
    );
    for (path, statuses) in [
        ("/", [201, 201, 429]),
        ("/inner", [201, 201, 429]),
        ("/off", [201, 429, 429]),
        ("/gone", [404, 429, 429]),
    ] {
        assert_eq!(
            ["a", "a", "b"].map(|key| nginx.status(order_by(path, path, key))),
            statuses,
            "{path}"
        );
    }
}

#[test]
fn a_quota_in_a_later_location_without_the_directive_does_not_refuse_the_replay() {
    let nginx = shop(
        "limit_id_key $caller authorization;
         limit_id_zone $caller zone=daily:64k quota=1/1h;
         limit_id_idempotency_zone $caller zone=orders:1m;
         server {
             %listen%;
             location /    { limit_id_idempotency zone=orders; try_files /none @app; }
             location @app { limit_id zone=daily; proxy_pass http://%upstream%; }
         }",
    );
    assert_eq!(
        ["a", "a", "b"].map(|key| nginx.status(order(key))),
        [201, 201, 429]
    );
}

#[test]
fn a_key_buys_no_free_guesses_at_a_password() {
    let nginx = shop(
        Config::new(
            "limit_id_key $caller authorization;
             limit_id_zone $remote_addr zone=guesses:64k quota=2/1h;
             limit_id_idempotency_zone $caller zone=orders:1m;
             server {
                 %listen%;
                 location / {
                     auth_basic shop;
                     auth_basic_user_file %dir%/users;
                     limit_id zone=guesses refund=2xx,3xx;
                     limit_id_idempotency zone=orders;
                     proxy_pass http://%upstream%;
                 }
             }",
        )
        .file("users", "a:{PLAIN}b\n"),
    );
    let attempt = |basic: &str| {
        Request::post("/", "")
            .header("Authorization", basic)
            .header("Idempotency-Key", "k")
    };
    assert_eq!(nginx.statuses(attempt("Basic YTpi"), 3), [201; 3]);
    assert_eq!(nginx.statuses(attempt("Basic YTpj"), 3), [401, 401, 429]);
}
