//! Limits run before authentication and the body, and those that need either run after.

use limit_id_tests::body::{json, json_email};
use limit_id_tests::{Config, Nginx, Reply, Request};

/// Its `auth_request` accepts a token `USER-anything`, and names the user.
fn behind_auth(zones: &str, limits: &str) -> Config {
    Config::new(format!(
        r#"map $http_authorization $token_user {{ "~^Bearer (\w+)-" $1; }}
           limit_id_key $caller $user ip;
           limit_id_key $address ip;
           limit_id_key $to json=/email as=email;
           {zones}
           server {{
               %listen%;
               location / {{
                   auth_request /auth;
                   auth_request_set $user $upstream_http_x_user;
                   {limits}
                   add_header X-Label $caller always;
                   proxy_pass http://%upstream%;
               }}
               location = /auth {{
                   internal;
                   proxy_pass_request_body off;
                   proxy_set_header Content-Length "";
                   proxy_set_header X-User $token_user;
                   proxy_pass http://%upstream%;
               }}
           }}"#
    ))
}

fn start(config: Config) -> Nginx {
    let nginx = config.start();
    nginx.upstream().reply_with(|request| {
        match (request.path.as_str(), request.headers.get("X-User")) {
            ("/auth", Some(user)) => Reply::ok().header("X-User", user),
            ("/auth", None) => Reply::status(401),
            _ => Reply::ok(),
        }
    });
    nginx
}

fn as_user(token: &str) -> Request {
    Request::get("/").bearer(token)
}

#[test]
fn two_users_behind_one_address_have_a_budget_each_whatever_their_tokens() {
    let nginx = start(behind_auth(
        "limit_id_zone $caller zone=user:64k quota=2/1h after_auth;",
        "limit_id zone=user;",
    ));
    let statuses = ["alice-1", "alice-2", "alice-3", "bob-1", "bob-1", "nobody"]
        .map(|token| nginx.status(as_user(token)));
    assert_eq!(statuses, [200, 200, 429, 200, 200, 401]);
    assert_eq!(
        nginx.send(as_user("alice-4")).header("X-Label"),
        Some("user:alice")
    );
}

#[test]
fn a_plan_may_come_from_the_auth_service() {
    let zones = "map $user $plan { alice 3/1h; default 1/1h; }
                 limit_id_zone $caller zone=user:64k quota=$plan after_auth;
                 limit_id_zone $address zone=address:64k quota=100/1h;";
    let nginx = start(behind_auth(
        zones,
        "limit_id zone=address; limit_id zone=user;",
    ));
    assert_eq!(nginx.statuses(as_user("alice-1"), 4), [200, 200, 200, 429]);
    assert_eq!(nginx.statuses(as_user("bob-1"), 2), [200, 429]);
}

#[test]
fn forgetting_after_auth_is_not_silent() {
    let forgetful = [
        "limit_id_zone $caller zone=user:64k quota=2/1h;",
        "limit_id_zone $user zone=user:64k quota=2/1h;",
    ];
    for zone in forgetful {
        let config = behind_auth(zone, "limit_id zone=user;");
        let (Ok(output) | Err(output)) = config.check();
        if !output.contains("after_auth") {
            let nginx = start(config);
            nginx.send(as_user("alice-1"));
            nginx.wait_for_log("after_auth");
        }
    }
}

#[test]
fn a_request_that_fails_authentication_spends_only_the_first_stage() {
    let zones = "limit_id_zone $address zone=address:64k quota=3/1h; limit_id_zone $to zone=inbox:64k quota=1/1h;";
    let nginx = start(behind_auth(
        zones,
        "limit_id zone=address; limit_id zone=inbox;",
    ));
    assert_eq!(nginx.statuses(json_email("/", "a@x"), 2), [401, 401]);
    assert_eq!(nginx.status(json_email("/", "a@x").bearer("alice-1")), 200);
    assert_eq!(
        nginx
            .send(json_email("/", "b@x").bearer("alice-1"))
            .refused_by(),
        Some("address")
    );
}

#[test]
fn a_caller_refused_at_the_first_stage_is_not_authenticated_and_its_body_is_not_read() {
    let zones = "limit_id_zone $address zone=address:64k quota=1/1h; limit_id_zone $to zone=inbox:64k quota=9/1h;";
    let nginx = start(behind_auth(
        zones,
        "limit_id zone=address; limit_id zone=inbox;",
    ));
    assert_eq!(nginx.status(json_email("/", "a@x").bearer("alice-1")), 200);
    let body_never_comes = Request::new("POST", "/")
        .bearer("alice-1")
        .header("Content-Length", "1000");
    assert_eq!(nginx.status(body_never_comes), 429);
    assert_eq!(nginx.upstream().count(), 2);
}

#[test]
fn a_later_refusal_gives_back_quota_and_keeps_rate() {
    let zones = "limit_id_zone $address zone=daily:64k quota=10/1h;
                 limit_id_zone $address zone=pace:64k rate=1r/d;
                 limit_id_zone $caller zone=user:64k quota=10/1h after_auth;
                 limit_id_zone $to zone=inbox:64k quota=1/1h;";
    let limits = "limit_id zone=daily; limit_id zone=pace burst=9 nodelay; limit_id zone=user; limit_id zone=inbox;
                  limit_id_headers always;";
    let nginx = start(behind_auth(zones, limits));
    let send = |request: Request| nginx.send(request.bearer("alice-1"));
    let statuses = [
        json_email("/", "a@x"),
        json_email("/", "a@x"),
        json("/", "{"),
    ]
    .map(|request| send(request).status);
    assert_eq!(statuses, [200, 429, 400]);

    let last = send(json_email("/", "b@x"));
    assert_eq!(
        ["daily", "user", "pace"].map(|zone| last.remaining(zone)),
        [8, 8, 6]
    );
    assert_eq!(send(json_email("/", "b@x")).remaining("daily"), 8);
}

#[test]
fn a_body_key_in_the_access_log_reads_nothing_by_itself() {
    let nginx = Nginx::start(
        "limit_id_key $to json=/email as=email;
         limit_id_zone $to zone=inbox:64k quota=1/1h;
         log_format label '[$to]';
         server {
             %listen%;
             access_log labels.log label;
             location /free { return 204; }
             location / { set $too_early $to; limit_id zone=inbox; proxy_pass http://%upstream%; }
         }",
    );
    assert_eq!(
        ["/free", "/", "/"].map(|path| nginx.status(json_email(path, "a@x"))),
        [204, 200, 429]
    );
    let labels = nginx.wait_for_lines("labels.log", 3);
    assert!(
        !labels[0].contains("hash:") && labels[1].starts_with("[hash:") && labels[1] == labels[2],
        "{labels:?}"
    );
}
