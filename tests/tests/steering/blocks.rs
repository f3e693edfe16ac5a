//! A caller's block, in every zone and on every node.

use super::{in_both, passed, rows, set, succeed, user, write};
use limit_id_tests::redis::{Redis, node};
use limit_id_tests::{Config, Request, wait_until};
use serde_json::json;

pub fn block(method: &str, label: &str, body: impl ToString) -> Request {
    Request::new(method, &format!("/limits/blocks/{label}")).body(body.to_string())
}

const ROUTES: [&str; 3] = ["/first", "/second", "/mapped"];

/// Each route has its own zone. `first` is added to that zone's line.
fn three_zones(first: &str, api: &str) -> String {
    format!(
        "limit_id_key $caller $http_user ip;
         map $http_other $mapped {{ default $caller; 1 ''; }}
         limit_id_zone $caller zone=first:64k quota=9999/1h {first};
         limit_id_zone $caller zone=second:64k concurrent=9;
         limit_id_zone $mapped zone=mapped:64k quota=9999/1h state=mapped;
         limit_id_zone all zone=all:64k quota=9999/1h;
         server {{
             %listen%;
             location /first {{ limit_id zone=first; limit_id zone=all; empty_gif; }}
             location /second {{ limit_id zone=second; empty_gif; }}
             location /mapped {{ limit_id zone=mapped; empty_gif; }}
             location /limits/ {{ limit_id_api {api}; }}
         }}"
    )
}

fn get(route: &str, name: &str) -> Request {
    Request::get(route).header("User", name)
}

#[test]
fn a_block_holds_in_every_zone_and_over_a_restart() {
    let mut nginx = Config::new(three_zones("state=first", "write=on"))
        .workers(2)
        .start();
    assert_eq!(nginx.status(get("/mapped", "a/b")), 200);
    let answer = succeed(
        &nginx,
        block(
            "PUT",
            "user:a%2Fb",
            json!({"note": "fraud", "ttl": "7 days"}),
        ),
    );
    assert!(
        answer["seen"] == true && answer["block"]["ends_at"].is_string(),
        "{answer}"
    );
    assert_eq!(ROUTES.map(|it| nginx.status(get(it, "a/b"))), [403; 3]);
    assert_eq!(ROUTES.map(|it| nginx.status(get(it, "b"))), [200; 3]);
    assert_eq!(
        rows(&nginx, "blocks", &["label", "note", "zones"]),
        ["user:a/b fraud [first,second,mapped]"]
    );
    assert_eq!(rows(&nginx, "overrides", &[]).len(), 0);
    nginx.wait_for_log(r#"blocked a caller, note: "fraud""#);

    nginx.restart();
    assert_eq!(
        ["/first", "/mapped"].map(|it| nginx.status(get(it, "a/b"))),
        [403; 2]
    );
    let id = &rows(&nginx, "blocks", &["id"])[0];
    assert_eq!(
        succeed(&nginx, block("DELETE", id, ""))["block"],
        json!(null)
    );
    assert_eq!(ROUTES.map(|it| nginx.status(get(it, "a/b"))), [200; 3]);
    assert_eq!(rows(&nginx, "blocks", &[]).len(), 0);
}

#[test]
fn no_answer_claims_a_zone_that_a_block_does_not_reach() {
    let zones = three_zones("", "write=on");
    let mut nginx = Config::new(&zones).start();
    assert_eq!(nginx.status(get("/mapped", "a")), 200);
    succeed(&nginx, block("PUT", "user:a", ""));
    let more = "limit_id_zone $caller zone=new:64k quota=9/1h;
                limit_id_zone $caller$uri zone=joined:64k quota=9/1h;
                server {
                    location /new { limit_id zone=new; limit_id zone=joined; empty_gif; }";
    nginx.reload_with(Config::new(zones.replace("server {", more)));
    assert_eq!(nginx.status(get("/new", "a")), 200);
    assert!(succeed(&nginx, "/limits/zones/new/keys/user:a")["block"].is_null());
    assert_eq!(
        rows(&nginx, "blocks", &["zones"]),
        ["[first,second,mapped]"]
    );
    let answer = succeed(&nginx, block("PUT", "user:a", ""));
    assert_eq!(
        answer["unsearched"],
        json!([{"zone": "joined", "needs": ["$caller", "$uri"]}])
    );
    assert_eq!(nginx.status(get("/new", "a")), 403);
}

#[test]
fn a_block_reaches_other_nodes_also_in_their_zones_without_a_store() {
    let redis = Redis::start();
    let url = format!("{} timeout=30s", redis.url());
    let start = |api| {
        node(&url, &three_zones("store=fleet", api))
            .workers(2)
            .start()
    };
    let (writer, other) = (start("write=on"), start(""));
    succeed(&writer, block("PUT", "user:a", ""));
    assert_eq!(ROUTES.map(|it| writer.status(get(it, "a"))), [403; 3]);
    let late = start("write=on");
    for nginx in [&other, &late] {
        ROUTES
            .iter()
            .for_each(|it| nginx.wait_for_status(get(it, "a"), 403));
    }
    succeed(&late, block("DELETE", "user:a", ""));
    for nginx in [&writer, &other, &late] {
        ROUTES
            .iter()
            .for_each(|it| nginx.wait_for_status(get(it, "a"), 200));
    }
}

#[test]
fn a_raised_limit_is_back_when_each_block_has_ended() {
    in_both("64k quota=2/1h", "limit_id zone=z;", |nginx| {
        set(
            nginx,
            "a",
            json!({"limit": "5/1h", "note": "n".repeat(1000)}),
        );
        let key = set(
            nginx,
            "a",
            json!({"limit": "blocked", "note": "n".repeat(1000)}),
        );
        assert_eq!(key["set_aside"]["limit"], "5/1h");
        succeed(nginx, block("PUT", "user:a", ""));
        assert_eq!(rows(nginx, "overrides", &["limit"]), ["blocked", "5/1h"]);
        // An override lifts no caller's block.
        let key = succeed(nginx, write("DELETE", "a", "/override", ""));
        assert!(
            key["override"]["limit"] == "5/1h" && key["block"]["label"] == "user:a",
            "{key}"
        );
        set(nginx, "a", json!({"limit": "6/1h"}));
        assert_eq!(nginx.status(user("a")), 403);
        succeed(nginx, block("DELETE", "user:a", ""));
        assert_eq!(passed(nginx, user("a")), 6);

        for (name, block) in [
            ("b", block("PUT", "user:b", json!({"ttl": "300ms"}))),
            (
                "c",
                write(
                    "PUT",
                    "c",
                    "/override",
                    json!({"limit": "blocked", "ttl": "300ms"}),
                ),
            ),
        ] {
            set(nginx, name, json!({"limit": "5/1h"}));
            succeed(nginx, block);
            wait_until("the block's end", || nginx.status(user(name)) == 200);
            assert_eq!(passed(nginx, user(name)), 4);
            succeed(nginx, write("DELETE", name, "/override", ""));
        }
        assert_eq!(rows(nginx, "overrides", &["label"]), ["user:a"]);
    });
}

#[test]
fn a_block_that_makes_no_sense_is_told_why() {
    let lines = "limit_id_zone $binary_remote_addr zone=z:64k rate=1r/s;
                 server { %listen%; location /limits/ { limit_id_api write=on; } location /read/ { limit_id_api; } }";
    let nginx = Config::new(lines).start();
    for (request, status, words) in [
        (block("PUT", "s3cret", ""), 400, "label"),
        (block("PUT", "user:a", ""), 409, "No zone"),
        (
            block("PUT", "ip:192.0.2.1", json!({"ttl": "7"})),
            400,
            "unit",
        ),
        (
            block("PUT", "ip:192.0.2.1", json!({"limit": "off"})),
            400,
            "limit",
        ),
        (block("POST", "ip:192.0.2.1", ""), 405, "PUT"),
        (
            Request::new("PUT", "/read/blocks/ip:192.0.2.1"),
            403,
            "write=on",
        ),
    ] {
        let answer = nginx.send(request);
        let text = answer.text();
        assert!(
            answer.status == status && text.contains(words) && !text.contains("s3cret"),
            "{text}"
        );
    }
    assert_eq!(rows(&nginx, "blocks", &[]).len(), 0);
}

#[test]
fn a_block_in_an_outage_holds_in_the_zones_without_a_store() {
    let mut redis = Redis::start();
    let store = format!("{} timeout=30s", redis.url());
    let nginx = node(&store, &three_zones("store=fleet", "write=on")).start();
    redis.kill();
    let request = block("PUT", "user:a", "").header("Idempotency-Key", "ticket-1");
    let answer = nginx.send(request.clone());
    let text = answer.text();
    assert!(
        answer.status == 503 && text.contains(r#"on other nodes and in the zone \"first\", and"#),
        "{text}"
    );
    let statuses = |name| ["/second", "/mapped"].map(|it| nginx.status(get(it, name)));
    assert_eq!((statuses("a"), statuses("b")), ([403; 2], [200; 2]));

    redis.restart();
    nginx.wait_for_status(request, 200);
    for route in ROUTES {
        nginx.wait_for_status(get(route, "a"), 403);
    }
}
