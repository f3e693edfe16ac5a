//! One node loses its way to the store, which goes on for the others.

use std::thread::sleep;
use std::time::Duration;

use limit_id_tests::redis::{Network, Redis, Relay, node};
use limit_id_tests::{Nginx, Reply, Request, body, wait_until};

use super::{DOWN, start, wait_until_up};

struct Fleet {
    /// Reaches the store through the relay.
    near: Nginx,
    other: Nginx,
    relay: Relay,
    redis: Redis,
}

/// Its zone is keyed by the form's `user`. Its upstream answers with the status that the path starts with.
fn member(store: &str, zone: &str, line: &str) -> Nginx {
    let http = format!(
        "map $arg_p $plan {{ default 100/1h; }}
         limit_id_key $user form=user;
         limit_id_zone $user zone=z:1m {zone} scope=source store=fleet;
         server {{
             %listen%;
             proxy_read_timeout 10m;
             location /        {{ limit_id zone=z {line}; proxy_pass http://%upstream%; }}
             location /limits/ {{ limit_id_api; }}
         }}"
    );
    let nginx = start(node(store, &http));
    nginx.upstream().reply_with(|request| {
        let reply = Reply::status(request.path[1..4].parse().unwrap());
        if request.path.contains("hold") {
            reply.held()
        } else {
            reply
        }
    });
    nginx
}

fn by_ann(path: &str) -> Request {
    body::form(path, "user=ann")
}

impl Fleet {
    fn new(zone: &str, line: &str) -> Self {
        Self::with("", zone, line)
    }

    fn with(on_error: &str, zone: &str, line: &str) -> Self {
        let redis = Redis::start();
        let relay = Relay::to(&redis);
        Self {
            near: member(
                &format!("{} timeout=30s {on_error}", relay.url()),
                zone,
                line,
            ),
            other: member(&format!("{} timeout=30s", redis.url()), zone, line),
            relay,
            redis,
        }
    }

    fn cut(&self) {
        let downs = || self.near.error_log().lines_with(DOWN).len();
        let before = downs();
        self.relay.set(Network::IsCut);
        wait_until("the store to be down", || downs() > before);
    }

    /// Returns once the store has all that the node owed it about Ann: a look-up sends that ahead.
    fn mend(&self) {
        self.relay.set(Network::Works);
        wait_until_up(&self.near);
        spent(&self.near);
    }

    fn wait_for_count(&self, count: u64) {
        wait_until(&format!("a count of {count}"), || {
            spent(&self.other) == count
        });
    }
}

fn spent(nginx: &Nginx) -> u64 {
    spent_by(nginx, "ann")
}

fn spent_by(nginx: &Nginx, user: &str) -> u64 {
    let answer = nginx.send(Request::post("/limits/zones/z/lookup", user));
    answer.json()["spent"].as_u64().unwrap()
}

#[test]
fn a_decision_whose_reply_is_lost_counts_once() {
    for (zone, line) in [
        ("quota=100/1h", ""),
        ("quota=$plan", ""),
        ("quota=100/1h sliding", ""),
        ("quota=100/1h distinct=$arg_v", ""),
        ("rate=1r/d", "burst=99 nodelay"),
    ] {
        let fleet = Fleet::new(zone, line);
        assert_eq!(fleet.near.status(by_ann("/200?v=1")), 200);
        fleet.relay.set(Network::LosesReplies);
        let mut waiting = ["/200?v=2", "/200?v=3"].map(|it| fleet.near.begin(by_ann(it)));
        fleet.wait_for_count(3);
        fleet.cut();
        assert_eq!(waiting.each_mut().map(|it| it.response().status), [200; 2]);
        fleet.mend();
        assert_eq!(spent(&fleet.other), 3, "{zone}");
    }
}

#[test]
fn a_decision_whose_reply_is_lost_costs_a_denied_request_nothing() {
    let fleet = Fleet::with("on_error=deny", "quota=100/1h distinct=$arg_v", "");
    assert_eq!(fleet.near.status(by_ann("/200?v=1")), 200);
    fleet.relay.set(Network::LosesReplies);
    let mut waiting = fleet.near.begin(by_ann("/200?v=2"));
    fleet.wait_for_count(2);
    fleet.cut();
    assert_eq!(waiting.response().status, 503);
    fleet.mend();
    assert_eq!(spent(&fleet.other), 1);
    assert_eq!(fleet.other.status(by_ann("/200?v=2")), 200);
    assert_eq!(spent(&fleet.other), 2);
}

#[test]
fn the_store_keeps_the_ids_of_an_outage_for_minutes_and_no_others() {
    let fleet = Fleet::new("quota=9000/1h", "cost=5 settle=$arg_used");
    let traffic = || {
        let calls = (0..100).map(|n| by_ann(&format!("/200?used={}", 3 + n % 2 * 4)));
        assert_eq!(fleet.near.connect().count_status(200, calls), 100);
    };
    traffic();
    fleet.wait_for_count(500);
    wait_until("the ids to go", || fleet.redis.marks().is_empty());
    fleet.cut();
    traffic();
    fleet.mend();
    traffic();
    fleet.wait_for_count(1500);
    wait_until("the ids to go", || {
        let is_brief = |mark: &String| {
            let left: i64 = fleet.redis.cli(&["PTTL", mark]).parse().unwrap();
            (0..=600_000).contains(&left)
        };
        let marks = fleet.redis.marks();
        marks.len() < 5 && marks.iter().all(is_brief)
    });
}

#[test]
fn a_long_outage_crowds_out_no_change() {
    let mut fleet = Fleet::new("quota=100/1h", "cost=10 settle=$arg_used forgive=204");
    assert_eq!(fleet.near.status(body::form("/200", "user=bo")), 200);
    let mut held =
        ["/200/hold?used=3", "/200/hold?used=14"].map(|it| fleet.near.begin_held(by_ann(it)));
    fleet.cut();
    // More than the outbox holds.
    let sign_ins = (0..10_000).map(|n| body::form("/204", format!("user={n}")));
    assert_eq!(fleet.near.connect().count_status(204, sign_ins), 10_000);
    assert_eq!(fleet.near.status(body::form("/204", "user=bo")), 204);
    fleet.near.upstream().release();
    assert_eq!(held.each_mut().map(|it| it.response().status), [200; 2]);
    fleet.near.restart();
    fleet.mend();
    assert_eq!(spent(&fleet.other), 3 + 14);
    wait_until("the pardon", || spent_by(&fleet.other, "bo") == 0);
}

#[test]
fn the_log_tells_of_pardons_that_their_zone_has_no_room_for() {
    let mut redis = Redis::start();
    let http = "limit_id_key $user form=user;
                limit_id_zone $user zone=z:32k quota=9/1h store=fleet;
                server { %listen%; location / { limit_id zone=z count=401 forgive=200; proxy_pass http://%upstream%; } }";
    let nginx = start(node(&redis.url(), http));
    redis.kill();
    let (mut client, mut users) = (nginx.connect(), 0..);
    wait_until("the log line", || {
        let sign_ins = users
            .by_ref()
            .take(200)
            .map(|n| body::form("/", format!("user={n}")));
        assert_eq!(client.count_status(200, sign_ins), 200);
        nginx.error_log().contains("so some are lost")
    });
}

#[test]
fn refunded_values_cannot_fill_the_outbox() {
    let mut fleet = Fleet::new("quota=4/1h distinct=$arg_v", "refund=5xx");
    assert_eq!(fleet.other.status(by_ann("/200?v=first")), 200);
    fleet.cut();
    let failures = (0..7000).map(|n| by_ann(&format!("/500?v={n}")));
    assert_eq!(fleet.near.connect().count_status(500, failures), 7000);
    assert_eq!(fleet.near.status(by_ann("/200?v=kept")), 200);
    fleet.near.restart();
    assert!(!fleet.near.error_log().contains("so some are lost"));
    fleet.mend();
    assert_eq!(spent(&fleet.other), 2);
}

#[test]
fn a_late_pardon_spares_what_other_nodes_have_counted_since() {
    for (zone, line) in [
        ("quota=100/1h", "count=401"),
        ("quota=100/1h sliding", ""),
        ("quota=100/1h distinct=$arg_v", "count=401"),
        ("rate=1r/d", "burst=99 nodelay"),
    ] {
        let fleet = Fleet::new(zone, &format!("{line} forgive=200"));
        let fail = |nginx: &Nginx, value: u64| {
            assert_eq!(nginx.status(by_ann(&format!("/401?v={value}"))), 401);
        };
        fail(&fleet.near, 1);
        fleet.wait_for_count(1);
        fleet.cut();
        fail(&fleet.other, 2);
        fail(&fleet.other, 3);
        fleet.wait_for_count(3);
        // A node knows the store's time only to within a round trip, however slow that was.
        sleep(Duration::from_secs(2));
        assert_eq!(fleet.near.status(by_ann("/200")), 200);
        sleep(Duration::from_millis(2));
        fail(&fleet.other, 4);
        fail(&fleet.other, 5);
        fleet.wait_for_count(5);
        fleet.mend();
        assert_eq!(spent(&fleet.other), 2, "{zone}");
        if zone.contains("distinct") {
            fail(&fleet.other, 5);
            fail(&fleet.other, 1);
            assert_eq!(spent(&fleet.other), 3);
        }
    }
}

#[test]
fn a_late_change_stays_out_of_the_next_window() {
    let line = "cost=10 settle=$arg_used";
    let mut fleet = Fleet::new("quota=100/2s", line);
    // Its window is still open at the end, however long this takes.
    fleet.other = member(
        &format!("{} timeout=30s", fleet.redis.url()),
        "quota=100/1h",
        line,
    );
    let mut held =
        ["/200/hold?used=3", "/200/hold?used=50"].map(|it| fleet.near.begin_held(by_ann(it)));
    fleet.relay.set(Network::LosesAll);
    fleet.near.upstream().release();
    assert_eq!(held.each_mut().map(|it| it.response().status), [200; 2]);
    fleet.cut();
    sleep(Duration::from_millis(2100));
    assert_eq!(fleet.other.status(by_ann("/200")), 200);
    fleet.mend();
    assert_eq!(spent(&fleet.other), 10);
}

#[test]
fn a_value_counts_once_on_either_side_of_an_outage() {
    for line in ["", "count=200"] {
        let fleet = Fleet::new("quota=4/1h distinct=$arg_v", line);
        let status = |nginx: &Nginx, value: u64| nginx.status(by_ann(&format!("/200?v={value}")));
        assert_eq!([1, 1].map(|it| status(&fleet.near, it)), [200; 2]);
        fleet.wait_for_count(1);
        fleet.cut();
        assert_eq!(status(&fleet.other, 2), 200);
        let alone = [1, 2, 3, 4, 1, 5].map(|it| status(&fleet.near, it));
        assert_eq!(alone, [200, 200, 200, 200, 200, 429], "{line}");
        fleet.mend();
        assert_eq!(spent(&fleet.other), 4);
        assert_eq!(
            [3, 4, 5].map(|it| status(&fleet.other, it)),
            [200, 200, 429]
        );
    }
}
