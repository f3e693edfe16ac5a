//! `warn=` and `$limit_id_warning`.

use limit_id_tests::redis::{Redis, node};
use limit_id_tests::{Config, Nginx, Reply, Request, in_parallel, wait_until};
use serde_json::json;

use super::{http, set, succeed, user, write};
use crate::fleet::wait_until_up;

/// Every request to the application has a line in `all.log`.
fn site(zone: &str, line: &str) -> String {
    let lines = format!("limit_id zone=z {line}; add_header Warning $limit_id_warning always;");
    let logs = "access_log all.log warning; access_log warnings.log warning if=$limit_id_warning;";
    let site = http(zone, &lines).replace("proxy_pass", &format!("{logs} proxy_pass"));
    format!("log_format warning '$caller $limit_id_warning'; {site}")
}

fn stored(redis: &Redis, zone: &str, line: &str) -> Nginx {
    let store = format!("{} timeout=30s", redis.url());
    let nginx = node(&store, &site(&format!("{zone} store=fleet"), line))
        .workers(2)
        .start();
    wait_until_up(&nginx);
    nginx
}

fn in_both(zone: &str, line: &str, test: impl Fn(&mut Nginx)) {
    test(&mut Config::new(site(zone, line)).workers(2).start());
    let redis = Redis::start();
    test(&mut stored(&redis, zone, line));
}

/// That of each of so many requests, with `-` for none.
fn warnings(nginx: &Nginx, request: Request, count: usize) -> String {
    let one = |_| {
        nginx
            .send(&request)
            .header("Warning")
            .unwrap_or("-")
            .to_owned()
    };
    Vec::from_iter((0..count).map(one)).join(" ")
}

/// Of the first so many requests, in any order.
fn logged(nginx: &Nginx, requests: usize) -> Vec<String> {
    let mut lines = nginx.wait_for_lines("all.log", requests);
    lines.retain(|it| it.contains('%'));
    lines.sort();
    lines
}

#[test]
fn each_share_warns_once_in_a_window_and_is_logged_and_counted() {
    for window in ["4/1h", "4/1h sliding", "4/1h ban=1h"] {
        in_both(&format!("64k quota={window} warn=100%,50%"), "", |nginx| {
            assert_eq!(warnings(nginx, user("ann"), 6), "- z:50% - z:100% - -");
            assert_eq!(warnings(nginx, user("bob"), 2), "- z:50%");
            assert_eq!(nginx.wait_for_lines("warnings.log", 3).len(), 3);
            let log = nginx.error_log();
            let lines = log.lines_with("a key has spent 100% of its quota in zone \"z\"");
            assert!(
                matches!(lines[..], [line] if line.contains("user:ann")),
                "{lines:?}"
            );
            let zone = succeed(nginx, "/limits/zones/z");
            assert_eq!(zone["warn"], json!({"shares": [50, 100], "warnings": 3}));
            let metrics = nginx.send("/limits/metrics");
            assert!(
                metrics
                    .text()
                    .contains("limit_id_warnings_total{zone=\"z\"} 3\n")
            );
        });
    }
}

#[test]
fn the_next_window_warns_again() {
    in_both("64k quota=1/1s warn=100%", "", |nginx| {
        for _ in 0..2 {
            wait_until("a warning", || warnings(nginx, user("ann"), 1) == "z:100%");
        }
    });
}

#[test]
fn a_share_is_of_the_keys_own_limit_also_in_a_dry_run() {
    let (zone, redis) = ("64k quota=$plan warn=50%,80%", Redis::start());
    for nginx in &[
        Nginx::start(site(zone, "dry_run")),
        stored(&redis, zone, "dry_run"),
    ] {
        assert_eq!(warnings(nginx, user("ann"), 3), "z:50% z:80% -");
        assert_eq!(
            warnings(nginx, user("bob").header("Plan", "free"), 2),
            "- -"
        );
        assert!(
            nginx
                .error_log()
                .contains("80% of its quota, dry run, in zone")
        );

        set(nginx, "cy", json!({"limit": "6/1h"}));
        succeed(nginx, write("POST", "cy", "/credit", json!({"amount": 4})));
        assert_eq!(warnings(nginx, user("cy"), 6), "- - - - z:50% -");
        // The first request to find it past a share may be one that is over the limit.
        set(nginx, "cy", json!({"limit": "1/1h"}));
        assert_eq!(warnings(nginx, user("cy"), 2), "z:80% -");
    }
}

#[test]
fn a_reload_a_resize_and_a_restart_repeat_no_warning() {
    let config = |size| Config::new(site(&format!("{size} quota=10/1h warn=10%,60%"), ""));
    let mut nginx = config("64k").start();
    assert_eq!(warnings(&nginx, user("ann"), 1), "z:10%");
    nginx.reload();
    assert_eq!(warnings(&nginx, user("ann"), 1), "-");
    nginx.reload_with(config("128k"));
    assert_eq!(warnings(&nginx, user("ann"), 1), "-");
    nginx.restart();
    assert_eq!(warnings(&nginx, user("ann"), 3), "- - z:60%");
}

#[test]
fn a_cost_that_comes_with_the_response_warns_in_that_requests_log_line() {
    for line in [
        "settle=$upstream_http_cost",
        "settle=$body_bytes_sent",
        "count=2xx cost=45",
    ] {
        in_both("64k quota=100/1h warn=20%,40%,80%", line, |nginx| {
            nginx
                .upstream()
                .reply_with(|_| Reply::ok().header("Cost", "45").body([b'a'; 45]));
            // One connection, so that each request follows the log line of the one before.
            assert_eq!(nginx.connect().count_status(200, [&user("ann"); 3]), 3);
            assert_eq!(
                nginx.wait_for_lines("warnings.log", 2),
                ["user:ann z:20%,z:40%", "user:ann z:80%"],
                "{line}"
            );
            assert_eq!(logged(nginx, 3).len(), 2);
        });
    }
}

#[test]
fn a_settlement_is_logged_and_counted_where_nothing_reads_the_variable() {
    super::in_both(
        "64k quota=100/1h warn=80%",
        "limit_id zone=z settle=$http_cost;",
        |nginx| {
            assert_eq!(
                nginx.status(Request::new("HEAD", "/").header("Cost", "90")),
                200
            );
            nginx.wait_for_log("a key has spent 80%");
        },
    );
}

#[test]
fn a_fleet_warns_once() {
    let redis = Redis::start();
    let nodes = [(); 2].map(|()| stored(&redis, "64k quota=100/1h warn=10%,50%", ""));
    in_parallel(8, |it| nodes[it % 2].statuses(user("ann"), 10));
    let mut all = nodes.each_ref().map(|it| logged(it, 40)).concat().join(",");
    all.retain(|it| it.is_ascii_digit() || it == '%');
    assert!(["10%50%", "50%10%"].contains(&&*all), "{all}");
}

#[test]
fn of_settlements_that_pass_a_share_only_together_one_warns() {
    let redis = Redis::start();
    let nodes =
        [(); 2].map(|()| stored(&redis, "64k quota=100/1h warn=30%,80%", "settle=$http_cost"));
    let mut running = nodes.each_ref().map(|nginx| {
        nginx.upstream().reply_with(|_| Reply::ok().held());
        nginx.begin_held(user("ann").header("Cost", "45"))
    });
    nodes.iter().for_each(|nginx| nginx.upstream().release());
    assert!(running.iter_mut().all(|it| it.response().status == 200));
    let all = nodes.each_ref().map(|it| logged(it, 1)).concat().join(",");
    assert_eq!(
        [all.matches("30%").count(), all.matches("80%").count()],
        [1, 1],
        "{all}"
    );
}

#[test]
fn a_log_line_waits_for_the_store_whatever_makes_the_response() {
    let redis = Redis::start();
    let http = "limit_id_key $caller $http_user;
         limit_id_zone $caller zone=z:64k quota=100/1h warn=80% store=fleet;
         limit_id_idempotency_zone $caller zone=once:1m;
         proxy_cache_path cache keys_zone=cache:64k;
         log_format warning '$limit_id_warning';
         server {
             %listen%;
             access_log all.log warning;
             limit_id zone=z settle=$http_cost;
             location /       { proxy_pass http://%upstream%; }
             location /return { limit_id zone=z settle=$http_cost; return 200 ok; }
             location /empty  { limit_id zone=z settle=$http_cost; return 204; }
             location /cached { proxy_cache cache; proxy_cache_valid 1h; proxy_pass http://%upstream%; }
             location /mirror { mirror /; proxy_pass http://%upstream%; }
             location /once   { limit_id_idempotency zone=once; proxy_pass http://%upstream%; }
             location /gone   { error_page 404 /; }
         }";
    let nginx = node(&format!("{} timeout=30s", redis.url()), http).start();
    let http2 = nginx.connect_http2();
    let mut count = 0;
    for path in [
        "/", "/return", "/empty", "/cached", "/mirror", "/once", "/gone",
    ] {
        for protocol in 1..=2 {
            count += 1;
            let request = match path {
                "/once" => Request::post(path, "a").header("Idempotency-Key", "k"),
                _ => Request::get(path),
            };
            let request = request
                .header("User", &count.to_string())
                .header("Cost", "90");
            let response = match protocol {
                1 => nginx.send(request),
                _ => http2.send(request),
            };
            assert!(matches!(response.status, 200 | 204 | 404), "{path}");
            let lines = nginx.wait_for_lines("all.log", count);
            assert_eq!(lines[count - 1], "z:80%", "{path} over HTTP/{protocol}");
        }
    }
}

#[test]
fn the_warning_of_a_response_that_breaks_off_is_left_to_the_next_request() {
    let redis = Redis::start();
    let nginx = stored(&redis, "64k quota=100/1h warn=80%", "settle=$http_cost");
    nginx.upstream().reply_with(|_| Reply::ok().held());
    drop(nginx.begin_held(user("ann").header("Cost", "90")));
    assert_eq!(logged(&nginx, 1), [""; 0]);
    nginx.upstream().reply_with(|_| Reply::ok());
    wait_until("the warning", || {
        assert_eq!(nginx.status(user("ann").header("Cost", "0")), 200);
        nginx.read_file("warnings.log") == "user:ann z:80%\n"
    });
}

#[test]
fn so_is_one_whose_client_leaves_while_the_store_is_asked() {
    let redis = Redis::start();
    let http = site("64k quota=2000/1h warn=1% store=fleet lease", "");
    let nginx = node(&format!("{} timeout=30s", redis.url()), &http).start();
    let mut round = 0;
    // A lease nearly always decides the 20th request, which then has only its warning to ask about.
    wait_until("a warning to be handed back", || {
        round += 1;
        assert_eq!(nginx.connect().count_status(200, [&user(round); 19]), 19);
        redis.freeze();
        drop(nginx.begin(user(round)));
        nginx.wait_for_lines("all.log", 20 * round);
        redis.thaw();
        // The first follows the store's answer, and the second what the node has made of that.
        for _ in 0..2 {
            succeed(&nginx, format!("/limits/zones/z/keys/user:{round}"));
        }
        let mut marks = redis
            .keys()
            .into_iter()
            .filter(|it| it.contains(":warned:"));
        marks.any(|it| redis.cli(&["GET", &it]).trim() == "0")
    });
    assert_eq!(warnings(&nginx, user(round), 2), "z:1% -");
}

#[test]
fn a_client_may_leave_while_its_log_line_waits_for_the_store() {
    let redis = Redis::start();
    let nginx = stored(&redis, "64k quota=100/1h warn=80%", "settle=$http_cost");
    nginx.upstream().reply_with(|_| Reply::ok().held());
    let mut client = nginx.begin_held(user("ann").header("Cost", "90"));
    redis.freeze();
    nginx.upstream().release();
    assert_eq!(client.response().status, 200);
    drop(client);
    redis.thaw();
    assert_eq!(logged(&nginx, 1), ["user:ann z:80%"]);
}

#[test]
fn a_node_warns_alone_while_its_store_is_down_and_tells_it_afterwards() {
    let redis = Redis::start();
    let start = || stored(&redis, "64k quota=10/1h warn=20%,40%", "");
    let first = start();
    assert_eq!(warnings(&first, user("ann"), 2), "- z:20%");
    redis.cli(&["CONFIG", "SET", "maxmemory", "1"]);
    assert_eq!(warnings(&first, user("ann"), 3), "- z:40% -");
    redis.cli(&["CONFIG", "SET", "maxmemory", "0"]);
    wait_until("the store to know of the warning", || {
        let mut marks = redis
            .keys()
            .into_iter()
            .filter(|it| it.ends_with(":warned:0"));
        marks.any(|it| redis.cli(&["GET", &it]).trim() == "40")
    });
    assert_eq!(warnings(&start(), user("ann"), 2), "- -");
}

#[test]
fn shares_that_make_no_sense_fail_the_config() {
    for (zone, why) in [
        ("rate=1r/s warn=80%", "only quota zones"),
        ("concurrent=5 warn=80%", "only quota zones"),
        ("quota=5/day warn=80", "from 1% to 100%"),
        ("quota=5/day warn=0%", "from 1% to 100%"),
        ("quota=5/day warn=50%,101%", "from 1% to 100%"),
        ("quota=5/day warn=$share", "from 1% to 100%"),
    ] {
        Config::new(site(&format!("64k {zone}"), "")).assert_refused(&[why]);
    }
}
