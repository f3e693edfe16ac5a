//! One table of scenarios gets the same answers from a local table, a server, a lease and a
//! cluster.

use std::time::Instant;

use limit_id_tests::redis::{Cluster, Redis};
use limit_id_tests::{Nginx, Received, Reply, Response};

use super::one_node;

struct Scenario {
    name: &'static str,
    /// `%store%` marks the zones that move to the store, and `%lease%` those that may lease.
    zones: &'static str,
    location: &'static str,
    /// Queries with their status. The upstream answers with `status=`, and puts `used=` in
    /// `X-Used`.
    steps: &'static [(&'static str, u16)],
}

const SCENARIOS: &[Scenario] = &[
    Scenario {
        name: "a rate with a burst",
        zones: "limit_id_zone $arg_k zone=z:64k rate=1r/h %lease%;",
        location: "limit_id zone=z burst=2 nodelay;",
        steps: &[
            ("k=a", 200),
            ("k=a", 200),
            ("k=a", 200),
            ("k=a", 429),
            ("k=b", 200),
            ("k=", 200),
            ("k=a", 429),
        ],
    },
    Scenario {
        name: "a quota from the first request",
        zones: "limit_id_zone $arg_k zone=z:64k quota=2/1h %lease%;",
        location: "limit_id zone=z;",
        steps: &[
            ("k=a", 200),
            ("k=a", 200),
            ("k=a", 429),
            ("k=b", 200),
            ("k=a", 429),
        ],
    },
    Scenario {
        name: "a calendar quota in a time zone",
        zones: "limit_id_zone all zone=z:64k quota=2/month tz=Asia/Kathmandu scope=source %lease%;",
        location: "limit_id zone=z;",
        steps: &[("", 200), ("", 200), ("", 429)],
    },
    Scenario {
        name: "a slot is free once its request has ended",
        zones: "limit_id_zone $arg_k zone=z:64k concurrent=1 %store%;",
        location: "limit_id zone=z;",
        steps: &[("k=a", 200), ("k=a&status=500", 500), ("k=a", 200)],
    },
    Scenario {
        name: "a quota's plan changes, and what was spent stays spent",
        zones: "limit_id_zone $arg_k zone=z:64k quota=$arg_plan %lease%;",
        location: "limit_id zone=z;",
        steps: &[
            ("k=a&plan=1/1h", 200),
            ("k=a&plan=1/1h", 429),
            ("k=a&plan=3/1h", 200),
            ("k=a&plan=2/10m", 429),
            ("k=a&plan=off", 200),
            ("k=a&plan=3/1h", 200),
            ("k=a&plan=3/1h", 429),
            ("k=a&plan=junk", 500),
        ],
    },
    Scenario {
        name: "a rate's plan changes",
        zones: "limit_id_zone $arg_k zone=z:64k rate=$arg_plan %lease%;",
        location: "limit_id zone=z burst=$arg_burst nodelay;",
        steps: &[
            ("k=a&plan=1r/d&burst=1", 200),
            ("k=a&plan=1r/d&burst=1", 200),
            ("k=a&plan=1r/d&burst=1", 429),
            ("k=a&plan=1r/h&burst=1", 429),
            ("k=a&plan=1r/h&burst=2", 200),
            ("k=a&plan=1r/h&burst=2", 429),
        ],
    },
    Scenario {
        name: "costs, also one that can never fit",
        zones: "limit_id_zone $arg_k zone=z:64k quota=10/1h %lease%;",
        location: "limit_id zone=z cost=$arg_cost;",
        steps: &[
            ("k=a&cost=11", 429),
            ("k=a&cost=7", 200),
            ("k=a&cost=4", 429),
            ("k=a&cost=3", 200),
            ("k=a&cost=0", 200),
        ],
    },
    Scenario {
        name: "a settlement lowers a cost, or overdraws",
        zones: "limit_id_zone $arg_k zone=z:64k quota=10/1h %lease%;",
        location: "limit_id zone=z cost=5 settle=$upstream_http_x_used;",
        steps: &[
            ("k=a&used=1", 200),
            ("k=a&used=0", 200),
            ("k=a&used=30", 200),
            ("k=a", 429),
        ],
    },
    Scenario {
        name: "refunds of a quota and a rate",
        zones: "limit_id_zone $arg_k zone=q:64k quota=2/1h %lease%; limit_id_zone $arg_k zone=r:64k rate=1r/d %lease%;",
        location: "limit_id zone=q refund=5xx; limit_id zone=r burst=2 nodelay refund=502;",
        steps: &[
            ("k=a", 200),
            ("k=a&status=502", 502),
            ("k=a&status=500", 500),
            ("k=a", 200),
            ("k=a", 429),
        ],
    },
    Scenario {
        name: "all or nothing across identities",
        zones: "limit_id_zone $arg_k zone=user:64k quota=2/1h %lease%;
                limit_id_zone $arg_t zone=team:64k quota=3/2h %lease%;",
        location: "limit_id zone=user; limit_id zone=team;",
        steps: &[
            ("k=a&t=x", 200),
            ("k=a&t=x", 200),
            ("k=a&t=x", 429),
            ("k=b&t=x", 200),
            ("k=b&t=x", 429),
            ("k=b&t=y", 200),
            ("k=b&t=x", 429),
        ],
    },
    Scenario {
        name: "a stored refusal gives back a local charge",
        zones: "limit_id_zone $arg_k zone=user:64k quota=1/1h %lease%;
                limit_id_zone $arg_t zone=team:64k quota=3/1h;",
        location: "limit_id zone=user; limit_id zone=team;",
        steps: &[
            ("k=a&t=x", 200),
            ("k=a&t=x", 429),
            ("k=a&t=x", 429),
            ("k=b&t=x", 200),
            ("k=c&t=x", 200),
        ],
    },
    Scenario {
        name: "every value of a key is charged",
        zones: "limit_id_key $key arg=k; limit_id_zone $key zone=z:64k quota=1/1h %lease%;",
        location: "limit_id zone=z;",
        steps: &[
            ("k=a&k=b", 200),
            ("k=b", 429),
            ("k=c&k=a", 429),
            ("k=c", 200),
        ],
    },
    Scenario {
        name: "a later refusal gives back a quota and keeps a rate",
        zones: "limit_id_zone $arg_k zone=quota:64k quota=5/1h %lease%;
                limit_id_zone $arg_k zone=rate:64k  rate=1r/d %lease%;
                limit_id_zone $arg_t zone=late:64k  quota=1/1h after_auth %lease%;",
        location: "limit_id zone=quota; limit_id zone=rate burst=2 nodelay; limit_id zone=late;",
        steps: &[
            ("k=a&t=x", 200),
            ("k=a&t=x", 429),
            ("k=a&t=y", 200),
            ("k=a&t=z", 429),
        ],
    },
    Scenario {
        name: "a dry run changes nothing beside it",
        zones: "limit_id_zone $arg_k zone=trial:64k quota=1/1h %lease%;
                limit_id_zone $arg_k zone=real:64k  quota=3/1h %lease%;",
        location: "limit_id zone=trial dry_run; limit_id zone=real;",
        steps: &[("k=a", 200), ("k=a", 200), ("k=a", 200), ("k=a", 429)],
    },
    Scenario {
        name: "a zone is charged once across a redirect",
        zones: "limit_id_zone $arg_k zone=z:64k quota=2/1h %lease%;",
        location: "limit_id zone=z; location /app { try_files /none /then?$args; }",
        steps: &[("k=a", 200), ("k=a", 200), ("k=a", 429)],
    },
];

fn as_asked(request: &Received) -> Reply {
    let argument = |name| {
        request
            .path
            .split(['?', '&'])
            .find_map(|pair| pair.strip_prefix(name))
    };
    Reply::status(argument("status=").map_or(200, |status| status.parse().unwrap()))
        .header("X-Used", argument("used=").unwrap_or("none"))
}

impl Scenario {
    fn http(&self, store: &str, lease: &str) -> String {
        let zones = self
            .zones
            .replace("%store%", store)
            .replace("%lease%", &format!("{store} {lease}"));
        format!(
            "{zones}
             limit_id_headers always;
             add_header X-Status $limit_id_status always;
             server {{ %listen%; location / {{ {} proxy_pass http://%upstream%; }} }}",
            self.location
        )
    }

    fn play(&self, nginx: &Nginx) -> Vec<Response> {
        nginx.upstream().reply_with(as_asked);
        let responses: Vec<_> = self
            .steps
            .iter()
            .map(|(query, _)| nginx.send(format!("/app?{query}")))
            .collect();
        let statuses: Vec<_> = self
            .steps
            .iter()
            .zip(&responses)
            .map(|(step, got)| (step.0, got.status))
            .collect();
        assert_eq!(statuses, self.steps, "{}", self.name);
        responses
    }
}

/// All that a response says about limits, but for the times.
fn told(response: &Response) -> String {
    let names = [
        "X-Status",
        "X-RateLimit-Name",
        "X-RateLimit-Type",
        "X-Should-Retry",
        "RateLimit-Policy",
    ];
    let left: Vec<_> = response
        .policies("RateLimit")
        .iter()
        .map(|policy| policy.integer("r"))
        .collect();
    format!("{:?} {left:?}", names.map(|name| response.header(name)))
}

fn assert_same_answers(url: &str, servers: &[Redis], lease: &str) {
    for scenario in SCENARIOS {
        let (local_nginx, start) = (Nginx::start(scenario.http("", "")), Instant::now());
        let local = scenario.play(&local_nginx);
        let stored = scenario.play(&one_node(url, &scenario.http("store=fleet", lease)));
        // A calendar window's wait shrinks from one play to the next, and is rounded to seconds.
        let tolerance = start.elapsed().as_secs() + 1;
        for (step, (local, stored)) in local.iter().zip(&stored).enumerate() {
            assert_eq!(told(local), told(stored), "{}, step {step}", scenario.name);
            let waits = [local, stored].map(|got| {
                got.header("Retry-After")
                    .map_or(-1000, |wait| wait.parse().unwrap())
            });
            assert!(
                i64::abs_diff(waits[0], waits[1]) <= tolerance,
                "{}, step {step}: {waits:?}",
                scenario.name
            );
        }
        assert!(
            servers.iter().any(|server| server.script_calls() > 0),
            "{} was not stored",
            scenario.name
        );
        for server in servers {
            for key in server.cli(&["KEYS", "*"]).lines() {
                assert_ne!(server.cli(&["PTTL", key]), "-1", "{key} never expires");
            }
            server.cli(&["FLUSHALL"]);
            server.cli(&["CONFIG", "RESETSTAT"]);
        }
    }
}

#[test]
fn a_server_answers_as_a_local_table_does_and_every_key_expires() {
    let redis = Redis::start();
    assert_same_answers(&redis.url(), &[redis], "");
}

#[test]
fn zones_with_lease_answer_as_a_local_table_does() {
    let redis = Redis::start();
    assert_same_answers(&redis.url(), &[redis], "lease");
}

#[test]
fn a_cluster_answers_as_a_local_table_does() {
    let cluster = Cluster::start();
    assert_same_answers(&cluster.url(), &cluster.servers, "");
}

#[test]
fn a_client_that_waits_for_retry_after_passes_on_another_node() {
    let redis = Redis::start();
    let http = "limit_id_zone all zone=rate:64k  rate=1r/2s store=fleet;
                limit_id_zone all zone=quota:64k quota=1/3s store=fleet;
                server { %listen%; location / { limit_id zone=rate; limit_id zone=quota; empty_gif; } }";
    let (one, other) = (one_node(&redis.url(), http), one_node(&redis.url(), http));
    let refusal = one.exhaust("/");
    std::thread::sleep(std::time::Duration::from_secs(
        refusal.number("Retry-After") as u64,
    ));
    assert_eq!(other.status("/"), 200);
}

#[test]
fn a_stored_rate_delays_by_the_whole_fleets_queue() {
    let redis = Redis::start();
    let http = "limit_id_zone all zone=z:64k rate=1r/h store=fleet lease;
                server { %listen%; location / { limit_id zone=z burst=5; empty_gif; } }";
    let (one, other) = (one_node(&redis.url(), http), one_node(&redis.url(), http));
    assert_eq!(one.status("/"), 200);
    let _delayed = other.begin("/");
    other.wait_for_log("delaying request");
}

#[test]
fn return_is_counted_in_the_store_and_tells_the_fleets_remainder() {
    let redis = Redis::start();
    let http = "limit_id_zone $remote_addr zone=z:64k quota=4/1h store=fleet;
                limit_id_headers always;
                server {
                    %listen%;
                    location /status { limit_id zone=z; return 204; }
                    location /text   { limit_id zone=z; set $once \"$once!\"; return 200 hello$once; }
                    location /moved  { limit_id zone=z; return 301 /new; }
                }";
    let nodes = [one_node(&redis.url(), http), one_node(&redis.url(), http)];
    let answers = [
        nodes[0].send("/status"),
        nodes[1].send("/text"),
        nodes[0].connect_http2().send("/text"),
        nodes[1].send("/moved"),
    ];
    assert_eq!(
        answers.each_ref().map(|it| (it.status, it.remaining("z"))),
        [(204, 3), (200, 2), (200, 1), (301, 0)]
    );
    assert_eq!((answers[1].text(), answers[2].text()), ("hello!", "hello!"));
    for refusal in ["/status", "/text", "/moved"].map(|path| nodes[0].send(path)) {
        assert_eq!(
            (
                refusal.json()["status"].as_i64(),
                refusal.header("Location")
            ),
            (Some(429), None)
        );
    }
}

#[test]
fn a_stored_window_ends_on_the_second() {
    let redis = Redis::start();
    let nginx = one_node(
        &redis.url(),
        "limit_id_zone $arg_k zone=z:64k quota=1/day store=fleet;
         server { %listen%; location / { limit_id zone=z; empty_gif; } }",
    );
    for key in 0..100 {
        let problem = nginx.exhaust(format!("/?k={key}")).json();
        assert!(
            problem["reset_at"]
                .as_str()
                .unwrap()
                .ends_with("T00:00:00Z"),
            "{problem}"
        );
    }
}
