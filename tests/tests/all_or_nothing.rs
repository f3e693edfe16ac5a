//! A request is charged to every limit or to none, exactly, also when workers race.

use std::collections::HashSet;
use std::thread;
use std::time::Duration;

use limit_id_tests::{Config, Nginx, in_parallel, wait_until};

const CLIENTS: usize = 16;

#[test]
fn a_refusal_charges_no_other_limit_wherever_it_stands() {
    let nginx = Nginx::start(
        "limit_id_zone $arg_gate zone=gate:64k quota=1/1h;
         limit_id_zone $arg_k zone=rate:64k rate=1r/h;
         limit_id_zone $arg_k zone=quota:64k quota=1/1h;
         limit_id_zone $arg_k zone=slots:64k concurrent=1;
         server {
             %listen%;
             location /first {
                 limit_id zone=gate; limit_id zone=rate; limit_id zone=quota; limit_id zone=slots;
                 empty_gif;
             }
             location /last {
                 limit_id zone=rate; limit_id zone=quota; limit_id zone=slots; limit_id zone=gate;
                 empty_gif;
             }
         }",
    );
    assert_eq!(nginx.status("/first?gate=shut"), 200);
    assert_eq!(nginx.statuses("/first?gate=shut&k=1", 3), [429; 3]);
    assert_eq!(nginx.statuses("/last?gate=shut&k=1", 3), [429; 3]);
    assert_eq!(nginx.statuses("/last?k=1", 2), [200, 429]);
}

#[test]
fn a_refusal_opens_no_window() {
    let nginx = Nginx::start(
        "limit_id_zone $arg_gate zone=gate:64k quota=1/1m;
         limit_id_zone $arg_k zone=z:64k quota=1/1h;
         limit_id_headers always;
         server { %listen%; location / { limit_id zone=z; limit_id zone=gate; empty_gif; } }",
    );
    assert_eq!(nginx.status("/?gate=shut"), 200);
    assert_eq!(nginx.status("/?gate=shut&k=1"), 429);
    thread::sleep(Duration::from_millis(2100));
    let opening = nginx.send("/?k=1").policy("RateLimit", "z");
    assert_eq!(opening.integer("t"), Some(3600));
}

#[test]
fn racing_workers_admit_exactly_the_limit_of_one_hot_key() {
    let nginx = Config::new(
        "limit_id_zone all zone=z:64k quota=2000/1h;
         server { %listen%; location / { limit_id zone=z; add_header X-Worker $pid; empty_gif; } }",
    )
    .workers(4)
    .start();
    let mut workers = in_parallel(CLIENTS, |_| {
        let mut connection = nginx.connect();
        let responses = (0..250).map(|_| connection.send("/"));
        let passed = responses.filter(|response| response.status == 200);
        passed.map(|r| r.number("X-Worker")).collect::<Vec<_>>()
    })
    .concat();
    assert_eq!(workers.len(), 2000);
    assert!(workers.drain(..).collect::<HashSet<_>>().len() > 1);
}

#[test]
fn racing_workers_keep_three_limits_exact_in_either_order() {
    const KEYS: usize = 1000;
    let nginx = Config::new(
        "limit_id_zone $arg_k zone=quota:1m quota=3/1h;
         limit_id_zone $arg_k zone=rate:1m rate=1r/d;
         limit_id_zone all zone=total:64k quota=100000/1h scope=source;
         server {
             %listen%;
             location /0 {
                 limit_id zone=total; limit_id zone=rate burst=3 nodelay; limit_id zone=quota;
                 empty_gif;
             }
             location /1 {
                 limit_id zone=quota; limit_id zone=rate burst=3 nodelay; limit_id zone=total;
                 empty_gif;
             }
             location /rate { limit_id zone=rate burst=3 nodelay; empty_gif; }
             location /total { limit_id zone=total; limit_id_headers always; empty_gif; }
         }",
    )
    .workers(4)
    .start();

    let passes = in_parallel(CLIENTS, |client| {
        let mut connection = nginx.connect();
        let passes =
            |key: &usize| connection.send(format!("/{}?k={key}", client % 2)).status == 200;
        (0..KEYS).filter(passes).collect::<Vec<_>>()
    });

    let mut passes_per_key = [0; KEYS];
    for key in passes.concat() {
        passes_per_key[key] += 1;
    }
    assert_eq!(passes_per_key, [3; KEYS]);
    let charged = 100_000 - nginx.send("/total").remaining("total");
    assert_eq!(charged as usize, 3 * KEYS + 1);
    let each_key = || (0..KEYS).map(|key| format!("/rate?k={key}"));
    assert_eq!(nginx.connect().count_status(200, each_key()), KEYS);
    assert_eq!(nginx.connect().count_status(429, each_key()), KEYS);
}

#[test]
fn racing_requests_with_overlapping_values_never_deadlock_or_overshoot() {
    let nginx = Config::new(
        "limit_id_key $caller arg=k;
         limit_id_zone $caller zone=z:64k quota=1000/1h;
         server { %listen%; location / { limit_id zone=z; empty_gif; } }",
    )
    .workers(4)
    .start();
    let orders = ["/?k=a&k=b&k=c", "/?k=c&k=b&k=a", "/?k=b&k=c&k=a"];
    let passed = in_parallel(CLIENTS, |client| {
        nginx.connect().count_status(200, [orders[client % 3]; 150])
    });
    assert_eq!(passed.iter().sum::<usize>(), 1000);
}

#[test]
fn racing_workers_hand_out_exactly_the_slots() {
    let nginx = Config::new(
        "limit_id_zone all zone=slots:64k concurrent=10;
         server { %listen%; location / { limit_id zone=slots; proxy_pass http://%upstream%; } }",
    )
    .workers(4)
    .start();
    let mut clients = in_parallel(40, |_| nginx.begin("/hold"));
    wait_until("every request to be held or refused", || {
        nginx.upstream().held() + nginx.read_file("access.log").lines().count() == 40
    });
    assert_eq!(nginx.upstream().held(), 10);

    nginx.upstream().release();
    let statuses = clients.iter_mut().map(|client| client.response().status);
    assert_eq!(statuses.filter(|&status| status == 429).count(), 30);
}
