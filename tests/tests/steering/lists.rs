use super::{in_both, passed, rows, set, start, succeed, user, write};
use limit_id_tests::{Config, Nginx, Request, wait_until};
use serde_json::json;

const ROW: [&str; 3] = ["label", "spent", "limit"];

/// A report follows a request's end, and a store's by some calls.
#[track_caller]
fn wait_for_rows(nginx: &Nginx, query: &str, expected: &[&str]) {
    wait_until(&format!("{expected:?}"), || {
        rows(nginx, &format!("zones/z/keys{query}"), &ROW) == expected
    });
}

#[test]
fn keys_are_listed_by_what_they_have_spent_with_their_own_limits() {
    in_both(
        "64k quota=$plan report_size=64k",
        "limit_id zone=z; limit_id_headers always;",
        |nginx| {
            let on = |name, plan| user(name).header("Plan", plan);
            assert_eq!(
                [user("a"), on("c", "free")].map(|it| passed(nginx, it)),
                [2, 12]
            );
            assert_eq!(
                (
                    nginx.statuses(on("b", "pro"), 3),
                    nginx.send(on("c", "free")).header("RateLimit")
                ),
                (vec![200; 3], None)
            );
            wait_for_rows(
                nginx,
                "",
                &["user:c 13 off", "user:b 3 5/day", "user:a 2 2/1h"],
            );
            wait_for_rows(nginx, "?min=0.8", &["user:a 2 2/1h"]);
            assert_eq!(
                succeed(nginx, "/limits/zones/z/keys/user:b")["limit"],
                "5/day"
            );
            set(nginx, "b", json!({"limit": "3/day"}));
            succeed(nginx, write("DELETE", "a", "", ""));
            assert_eq!(
                rows(nginx, "zones/z/keys?min=0.8", &ROW),
                ["user:b 3 3/day"]
            );
        },
    );
}

#[test]
fn the_previous_window_has_final_costs_whether_or_not_the_key_came_back() {
    in_both(
        "64k quota=100/4s report_size=64k",
        "limit_id zone=z cost=9 settle=$http_cost;",
        |nginx| {
            let spend = |name, cost| assert_eq!(nginx.status(user(name).header("Cost", cost)), 200);
            [("a", "5"), ("a", "2"), ("b", "20")]
                .into_iter()
                .for_each(|(name, cost)| spend(name, cost));
            wait_for_rows(
                nginx,
                "?window=previous",
                &["user:b 20 100/4s", "user:a 7 100/4s"],
            );
            spend("a", "1");
            wait_for_rows(nginx, "", &["user:a 1 100/4s"]);
            wait_for_rows(
                nginx,
                "?window=previous",
                &["user:b 20 100/4s", "user:a 7 100/4s"],
            );
        },
    );
}

#[test]
fn pages_hold_each_key_once_and_a_full_report_says_that_it_is_incomplete() {
    in_both(
        "1m quota=1/1h report_size=64k",
        "limit_id zone=z;",
        |nginx| {
            let (mut connection, mut labels, mut path) =
                (nginx.connect(), Vec::new(), "?limit=70".to_owned());
            assert_eq!(connection.count_status(200, (0..300).map(user)), 300);
            wait_until("300 keys", || rows(nginx, "zones/z/keys", &[]).len() == 300);
            while let page = nginx.send(format!("/limits/zones/z/keys{path}"))
                && labels.len() < 300
            {
                labels.extend(
                    page.json()["keys"]
                        .as_array()
                        .unwrap()
                        .iter()
                        .map(|key| key["label"].to_string()),
                );
                assert_eq!(
                    (
                        page.json()["incomplete"] == false,
                        page.header("Link").is_some()
                    ),
                    (true, labels.len() < 300)
                );
                path = page
                    .header("Link")
                    .and_then(|link| link[1..].split('>').next())
                    .unwrap_or_default()
                    .to_owned();
            }
            assert_eq!(
                labels
                    .into_iter()
                    .collect::<std::collections::HashSet<_>>()
                    .len(),
                300
            );
            assert_eq!(
                connection.count_status(429, (300..1500).flat_map(|n| [user(n), user(n)])),
                1200
            );
            wait_until("the list to say so", || {
                succeed(nginx, "/limits/zones/z/keys")["incomplete"] == true
            });
            assert_eq!(
                nginx
                    .send("/limits/zones/z/keys?format=csv")
                    .header("X-Incomplete"),
                Some("true")
            );
        },
    );
}

#[test]
fn text_stays_text_in_csv() {
    let nginx = start("64k quota=2/1h report_size=64k", "limit_id zone=z;");
    assert_eq!(nginx.status(user("x\",=1;@2")), 200);
    wait_until("the key", || {
        nginx
            .send("/limits/zones/z/keys?format=csv")
            .text()
            .contains("\r\nz,\"user:x\"\",=1;@2\",hash:")
    });
    for (note, cell) in [
        ("=1+1", "\"'=1+1\""),
        ("-2", "'-2"),
        ("@a", "\"'@a\""),
        ("+a\nb", "\"'+a\nb\""),
    ] {
        set(&nginx, "a", json!({"limit": "off", "note": note}));
        assert!(
            nginx
                .send("/limits/overrides?format=csv")
                .text()
                .ends_with(&format!(",{cell}\r\n")),
            "{note}"
        );
    }
}

#[test]
fn a_destination_is_never_listed_by_name() {
    let nginx = start(
        "64k quota=2/1h report_size=64k scope=destination",
        "limit_id zone=z;",
    );
    assert_eq!(passed(&nginx, user("alice")), 2);
    assert!(
        !set(&nginx, "alice", json!({"limit": "blocked"}))
            .to_string()
            .contains("alice")
    );
    for list in ["overrides", "zones/z/keys"] {
        assert!(rows(&nginx, list, &["label"])[0].starts_with("hash:"));
    }
}

#[test]
fn a_value_is_looked_up_in_every_zone_that_counts_it() {
    let nginx = Nginx::start(
        "limit_id_key $caller $http_user authorization;
         limit_id_key $address ip;
         map $http_user $rate { default 30r/h; }
         limit_id_zone $caller zone=daily:64k quota=5/day;
         limit_id_zone $caller zone=burst:64k rate=$rate;
         limit_id_zone $address zone=address:64k rate=1r/s;
         limit_id_zone all zone=global:64k quota=99/day;
         server {
             %listen%;
             location / { limit_id zone=burst; limit_id zone=global; empty_gif; }
             location /limits/ { limit_id_api; }
         }",
    );
    let found = |text: &str| {
        let keys = succeed(&nginx, Request::post("/limits/lookup", text))["keys"].take();
        let row = |key: &serde_json::Value| {
            ["zone", "read_as", "limit", "spent"]
                .map(|it| key[it].to_string())
                .join(" ")
        };
        keys.as_array()
            .unwrap()
            .iter()
            .map(row)
            .collect::<Vec<_>>()
            .join(", ")
            .replace('"', "")
    };
    assert_eq!(nginx.status(Request::get("/").bearer("token")), 200);
    assert_eq!(
        found("token"),
        "daily credential 5/day 0, burst credential 30r/h 1"
    );
    assert_eq!(
        found("new"),
        "daily user 5/day 0, daily credential 5/day 0, burst user $rate 0, burst credential $rate 0"
    );
}

#[test]
fn a_list_that_cannot_be_had_says_why() {
    let nginx = start("64k quota=2/1h", "limit_id zone=z;");
    for (path, status, words) in [
        ("zones/z/keys", 409, "report_size="),
        ("zones/z/keys?min=80%25", 400, "min"),
        ("zones/z/keys?window=last", 400, "window"),
        ("overrides?limit=0", 400, "limit"),
        ("bans?cursor=x", 400, "cursor"),
        ("bans?min=1", 400, "format, limit, cursor"),
    ] {
        let response = nginx.send(format!("/limits/{path}"));
        assert!(
            response.status == status && response.text().contains(words),
            "{path}: {}",
            response.text()
        );
    }
    Config::new("limit_id_zone all zone=z:64k rate=1r/s report_size=1m;")
        .assert_refused(&["report_size=1m", "quota"]);
}
