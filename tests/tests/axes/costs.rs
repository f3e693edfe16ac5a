//! A cost is reserved up front, and then settled or refunded.

use limit_id_tests::body::form;
use limit_id_tests::{Config, Connection, Nginx, Reply, Request, wait_until};

/// The application answers with the request's `Status` and `Used` headers. `/left` costs nothing.
fn start(limit: &str, parameters: &str) -> Nginx {
    let nginx = Config::new(format!(
        "limit_id_key $caller form=user ip;
         limit_id_zone $caller zone=budget:64k {limit} scope=source;
         server {{
             %listen%;
             limit_id_headers always;
             location / {{ limit_id zone=budget {parameters}; proxy_pass http://%upstream%; }}
             location /left {{ limit_id zone=budget cost=0; empty_gif; }}
         }}"
    ))
    .workers(2)
    .start();
    nginx.upstream().reply_with(|request| {
        let mut reply = Reply::status(
            request
                .headers
                .get("Status")
                .map_or(200, |status| status.parse().unwrap()),
        );
        if let Some(used) = request.headers.get("Used") {
            reply = reply.header("Used", used);
        }
        if request.path == "/hold" {
            reply.held()
        } else {
            reply
        }
    });
    nginx
}

const SETTLED: &str = "cost=400 settle=$upstream_http_used";

/// A request is settled just after its last byte, so the next on its connection sees the result.
fn left(connection: &mut Connection) -> i64 {
    connection.send("/left").remaining("budget")
}

/// Sends `count` at once, and gives the statuses, sorted, once all have been held or refused.
fn race(nginx: &Nginx, request: &Request, count: usize) -> Vec<u16> {
    let logged = || nginx.read_file("access.log").lines().count();
    let before = logged();
    let connections: Vec<_> = (0..count).map(|_| nginx.begin(request)).collect();
    wait_until("each request to be held or refused", || {
        nginx.upstream().held() + logged() - before >= count
    });
    nginx.upstream().release();
    let mut statuses: Vec<_> = connections
        .into_iter()
        .map(|mut connection| connection.response().status)
        .collect();
    statuses.sort_unstable();
    statuses
}

#[test]
fn two_of_five_parallel_calls_fit_and_settling_them_frees_the_rest() {
    let nginx = start("quota=1000/1h", SETTLED);
    assert_eq!(
        race(&nginx, &Request::get("/hold").header("Used", "100"), 5),
        [200, 200, 429, 429, 429]
    );
    wait_until("both to be settled", || left(&mut nginx.connect()) == 800);
}

#[test]
fn thirty_parallel_bad_logins_get_three_tries_and_good_ones_cost_nothing() {
    let nginx = start("quota=3/1h", "refund=2xx,3xx");
    let login = |path, status| form(path, "user=alice").header("Status", status);
    let mut connection = nginx.connect();
    assert_eq!(
        ["200", "302"]
            .repeat(5)
            .iter()
            .filter(|status| connection.send(login("/", status)).status < 400)
            .count(),
        10
    );
    nginx.wait_for_lines("access.log", 10);
    wait_until("the last refund", || {
        nginx.send(form("/left", "user=alice")).remaining("budget") == 3
    });
    drop(connection);

    let tried = race(&nginx, &login("/hold", "401"), 30)
        .iter()
        .filter(|&&status| status == 401)
        .count();
    assert_eq!((tried, nginx.status(login("/", "200"))), (3, 429));
}

#[test]
fn a_settlement_that_is_no_number_leaves_the_cost() {
    let nginx = start("quota=10000/1h", SETTLED);
    let mut connection = nginx.connect();
    connection.send("/");
    for used in ["many", "-5", "0"] {
        connection.send(Request::get("/").header("Used", used));
    }
    assert_eq!(left(&mut connection), 10000 - 3 * 400);
}

#[test]
fn a_settlement_may_overdraw_and_the_debt_stands() {
    let mut nginx = start("quota=$http_plan", SETTLED);
    let call = |plan| {
        Request::get("/")
            .header("Plan", plan)
            .header("Used", "5000")
    };
    let mut connection = nginx.connect();
    assert_eq!(
        ["1000/1h", "5399/1h"].map(|plan| connection.send(call(plan)).status),
        [200, 429]
    );
    nginx.reload();
    assert_eq!(
        ["5399/1h", "5400/1h"].map(|plan| nginx.status(call(plan))),
        [429, 200]
    );
}

#[test]
fn only_the_listed_statuses_are_refunded() {
    let nginx = start("quota=100/1h", "cost=10 refund=5xx,404");
    let mut connection = nginx.connect();
    for (status, expected) in [
        ("500", 100),
        ("503", 100),
        ("404", 100),
        ("403", 90),
        ("200", 80),
    ] {
        connection.send(Request::get("/").header("Status", status));
        assert_eq!(left(&mut connection), expected, "after {status}");
    }
}

#[test]
fn a_guesser_who_hangs_up_gets_no_refund() {
    let nginx = start("quota=3/1h", "refund=2xx,3xx");
    drop(nginx.begin_held("/hold"));
    nginx.wait_for_lines("access.log", 1);
    assert_eq!(left(&mut nginx.connect()), 2);
}

#[test]
fn a_refund_never_credits_a_later_window() {
    let nginx = start("quota=$http_plan", "refund=5xx");
    let call = |path, plan| Request::get(path).header("Plan", plan);
    let mut slow = nginx.begin_held(call("/hold", "1/1s").header("Status", "500"));
    wait_until("the window to end", || {
        nginx.send(call("/left", "1/1s")).remaining("budget") == 1
    });
    assert_eq!(nginx.status(call("/", "1/1h")), 200);
    nginx.upstream().release();
    assert_eq!(
        [slow.response().status, slow.send(call("/", "1/1h")).status],
        [500, 429]
    );
}

#[test]
fn a_rate_takes_costs_and_refunds_too() {
    let nginx = start("rate=1r/d", "burst=9 nodelay cost=4 refund=5xx");
    let mut connection = nginx.connect();
    let statuses = ["200", "500", "500", "200", "200"].map(|status| {
        connection
            .send(Request::get("/").header("Status", status))
            .status
    });
    assert_eq!(statuses, [200, 500, 500, 200, 429]);
}

#[test]
fn a_cost_may_be_a_variable_and_one_that_can_never_fit_says_so() {
    let nginx = start("quota=100/1h", "cost=$arg_n");
    assert_eq!(
        ["/?n=60", "/?n=41", "/?n=40"].map(|path| nginx.status(path)),
        [200, 429, 200]
    );
    let never = nginx.send("/?n=101");
    assert_eq!(
        (
            never.status,
            never.header("X-Should-Retry"),
            never.header("Retry-After")
        ),
        (429, Some("false"), None)
    );
}

#[test]
fn a_malformed_cost_is_never_free() {
    let nginx = start("quota=100/1h", "cost=$arg_n");
    for path in ["/?n=-1", "/?n=some", "/?n=99999999999999999999999"] {
        assert_ne!(nginx.status(path), 200, "{path}");
    }
    nginx.wait_for_log("\"some\"");
    assert_eq!(nginx.upstream().count(), 0);
}
