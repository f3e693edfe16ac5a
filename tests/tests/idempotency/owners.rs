//! Whose record it is.

use limit_id_tests::{Nginx, Reply, Request};

use super::*;

fn owned_by(key: &str, owner: &str) -> Nginx {
    shop(format!(
        "limit_id_key $caller {key};
         limit_id_idempotency_zone {owner} zone=orders:1m;
         server {{ %listen%; limit_id_idempotency zone=orders; location / {{ proxy_pass http://%upstream%; }} }}"
    ))
}

fn anonymous() -> Request {
    Request::post("/orders", r#"{"title":"a book"}"#).header("Idempotency-Key", "k")
}

#[test]
fn another_owner_never_gets_the_record() {
    let nginx = owned_by("$http_x_user authorization header=X-API-Key", "$caller");
    let alice = nginx.send(order("k"));
    assert_replays(
        &nginx.send(anonymous().header("X-API-Key", "alice")),
        &alice,
    );
    let others = [
        order_by("bob", "/orders", "k"),
        order("k").header("X-API-Key", "bob"),
        anonymous().header("X-User", "alice"),
    ];
    for (other, number) in others.iter().zip(2..) {
        let first = nginx.send(other);
        assert_eq!(first.json()["order"], number);
        assert_replays(&nginx.send(other), &first);
    }
}

#[test]
fn an_address_is_no_owner() {
    for owner in ["$caller", "$host:$caller"] {
        let nginx = owned_by("authorization ip", owner);
        assert_problem(&nginx.send(anonymous()), 400, "credential");
        assert_eq!(nginx.status(Request::post("/orders", "no key")), 201);
    }
}

#[test]
fn an_unconfirmed_credential_owns_its_records() {
    for owner in ["$caller", "$host:$caller"] {
        let nginx = owned_by("authorization ip confirm=64k", owner);
        let alice = nginx.send(order("k"));
        assert_eq!(
            nginx.send(order_by("bob", "/orders", "k")).json()["order"],
            2
        );
        assert_replays(&nginx.send(order("k")), &alice);
    }
}

#[test]
fn any_text_with_variables_can_be_the_owner() {
    let nginx = owned_by("authorization", "$http_x_tenant");
    let first = nginx.send(order("k").header("X-Tenant", "a"));
    assert_replays(&nginx.send(anonymous().header("X-Tenant", "a")), &first);
    assert!(!is_replay(&nginx.send(order("k").header("X-Tenant", "b"))));
    assert_eq!(nginx.status(order("k")), 400);
}

#[test]
fn the_owner_can_come_from_the_body() {
    let nginx = owned_by("json=/account", "$caller");
    let first = nginx.send(anonymous().body(r#"{"account":1}"#));
    assert_replays(&nginx.send(anonymous().body(r#"{"account":1}"#)), &first);
    assert_eq!(
        nginx.send(anonymous().body(r#"{"account":2}"#)).json()["order"],
        2
    );
    assert_eq!(nginx.statuses(anonymous().body(r#"{"account":"#), 1), [400]);
}

#[test]
fn a_user_id_outlasts_a_token_and_a_caller_who_is_shut_out_gets_no_replay() {
    let nginx = Nginx::start(
        "limit_id_key $caller $user;
         limit_id_idempotency_zone $caller zone=orders:1m;
         server {
             %listen%;
             limit_id_idempotency zone=orders;
             location / {
                 auth_request /auth;
                 auth_request_set $user $upstream_http_x_user;
                 proxy_pass http://%upstream%;
             }
             location = /auth {
                 proxy_pass_request_body off;
                 proxy_set_header Content-Length '';
                 proxy_pass http://%upstream%;
             }
         }",
    );
    nginx.upstream().reply_with(|request| {
        match (request.path.as_str(), request.headers.get("Authorization")) {
            ("/auth", Some("Bearer revoked")) => Reply::status(401).header("X-User", "alice"),
            ("/auth", _) => Reply::ok().header("X-User", "alice"),
            _ => Reply::status(201).body("created"),
        }
    });
    let first = nginx.send(order_by("first", "/orders", "k"));
    assert_replays(&nginx.send(order_by("refreshed", "/orders", "k")), &first);
    assert_eq!(nginx.status(order_by("revoked", "/orders", "k")), 401);
}

#[test]
fn after_try_files_the_lookup_waits_for_the_last_locations_access_rules() {
    let nginx = shop(
        "limit_id_key $caller authorization;
         limit_id_idempotency_zone $caller zone=orders:1m;
         server {
             %listen%;
             location /    { limit_id_idempotency zone=orders; try_files /none @app; }
             location @app { deny 127.0.0.2; proxy_pass http://%upstream%; }
         }",
    );
    let first = nginx.send(order("k"));
    assert_replays(&nginx.send(order("k")), &first);
    assert_eq!(nginx.status(order("k").from_address("127.0.0.2")), 403);
}

#[test]
fn an_address_is_no_owner_through_a_map_either() {
    let nginx = shop(format!(
        "map $caller $owner {{ default $caller; }} {}",
        gateway("", "")
            .replace("authorization;", "authorization ip;")
            .replace("_zone $caller", "_zone $owner")
    ));
    assert_problem(&nginx.send(anonymous()), 400, "credential");
    assert_eq!(nginx.status(order("k")), 201);
}

#[test]
fn a_replay_does_not_confirm_a_credential_again() {
    let nginx = shop(
        gateway(
            "",
            "limit_id_confirm $caller; add_header X-Caller $caller always;",
        )
        .replace("authorization;", "authorization ip confirm=64k;"),
    );
    let is_confirmed =
        |response: Response| response.header("X-Caller").unwrap().starts_with("hash:");
    assert!(is_confirmed(nginx.send(order("k"))));
    nginx.upstream().reply_with(|_| Reply::status(401));
    assert!(!is_confirmed(nginx.send(order("revoked"))));
    let replay = nginx.send(order("k"));
    assert!(is_replay(&replay) && !is_confirmed(replay));
}

#[test]
fn an_error_page_that_leads_to_the_application_replays_unless_access_was_denied() {
    let nginx = shop(
        "limit_id_key $caller authorization;
         limit_id_idempotency_zone $caller zone=orders:1m;
         server {
             %listen%;
             limit_id_idempotency zone=orders;
             error_page 403 404 = @app;
             location /missing { try_files /none =404; }
             location /guarded { try_files /none @guard; }
             location /direct  { deny 127.0.0.2; proxy_pass http://%upstream%; }
             location @guard   { deny 127.0.0.2; proxy_pass http://%upstream%; }
             location @app     { proxy_pass http://%upstream%; }
         }",
    );
    for path in ["/missing", "/guarded", "/direct"] {
        let first = nginx.send(order_at(path, path));
        assert_replays(&nginx.send(order_at(path, path)), &first);
    }
    let shut_out = |path| nginx.send(order_at(path, path).from_address("127.0.0.2"));
    assert_problem(&shut_out("/guarded"), 403, "already run");
    assert_eq!(nginx.upstream().count(), 3);
    assert!(!is_replay(&shut_out("/direct")));
}

#[test]
fn a_line_that_is_written_where_an_error_page_leads_takes_the_key() {
    let nginx = shop(
        "limit_id_key $caller authorization;
         limit_id_idempotency_zone $caller zone=orders:1m;
         server {
             %listen%;
             error_page 403 418 = @app;
             location /jump   { return 418; }
             location /direct { deny 127.0.0.2; limit_id_idempotency zone=orders; proxy_pass http://%upstream%; }
             location @app    { limit_id_idempotency zone=orders; proxy_pass http://%upstream%; }
         }",
    );
    for path in ["/jump", "/direct"] {
        let first = nginx.send(order_at(path, path));
        assert_replays(&nginx.send(order_at(path, path)), &first);
    }
    let shut_out = order_at("/direct", "/direct").from_address("127.0.0.2");
    assert_eq!((nginx.status(shut_out), nginx.upstream().count()), (422, 2));
}

#[test]
fn an_inherited_line_takes_the_key_of_a_request_that_is_handed_on_but_not_of_a_login_page() {
    let nginx = shop(
        "limit_id_key $caller authorization;
         limit_id_idempotency_zone $caller zone=orders:1m;
         server {
             %listen%;
             limit_id_idempotency zone=orders;
             location /jump    { error_page 418 = @app; return 418; }
             location /guarded { error_page 403 = @app; auth_request /auth; proxy_pass http://%upstream%; }
             location = /auth  { internal; return 403; }
             location @app     { proxy_pass http://%upstream%; }
         }",
    );
    let first = nginx.send(order_at("/jump", "a"));
    assert_replays(&nginx.send(order_at("/jump", "a")), &first);
    nginx.send(order_at("/guarded", "b"));
    assert!(!is_replay(&nginx.send(order_at("/guarded", "b"))));
    assert_eq!(nginx.upstream().count(), 3);
}
