//! The trial of equality: what two nodes' clients were served must be what every zone has counted and reported.
//!
//! A request is read to its end, so that the client knows its price; but see [`calls`]. A worker is killed only
//! when its last request is older than the 5 seconds that a crash may lose.

mod calls;

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::{Duration, Instant};

use fastrand::Rng;
use limit_id_tests::redis::Redis;
use limit_id_tests::{Config, Connection, Nginx, Reply, Request, wait_until};

use crate::options::Options;
use crate::report::Report;
use crate::storm::poll_until_none;

const WORKERS: usize = 2;
const CLIENTS_PER_NODE: usize = 4;
const KEYS_PER_ROUND: u64 = 3;
const LOST_IN_A_CRASH: Duration = Duration::from_secs(5);

/// A name and a limit. Each has a location of that name.
const ZONES: [(&str, &str); 13] = [
    ("local", "quota=1000000/1d"),
    ("local_resized", "quota=1000000/1d"),
    ("resized", "quota=1000000/1d store=lenient"),
    ("lenient", "quota=1000000/1d store=lenient"),
    ("strict", "quota=1000000/1d store=strict"),
    ("tight", "quota=25/1d store=lenient"),
    ("plans", "quota=$plan store=lenient"),
    ("sliding", "quota=1000000/1d sliding store=lenient"),
    ("leased", "quota=100000000/1d store=lenient lease"),
    ("beside", "quota=1000000/1d store=lenient"),
    ("local_calls_resized", "quota=100000000/1d unit=tokens"),
    (
        "calls_resized",
        "quota=100000000/1d unit=tokens store=lenient",
    ),
    ("calls_tight", "quota=3000/1d unit=tokens store=lenient"),
];

/// What was spent, by zone, key and node.
type Ledger = BTreeMap<(&'static str, u64), [u64; 2]>;

/// `size` is that of the resized zones, in megabytes.
fn config(redis: &Redis, size: u64) -> Config {
    let (url, mut zones, mut locations) = (redis.url(), String::new(), String::new());
    for (name, limit) in ZONES {
        // There, other limits refuse what this one has admitted.
        let others = if name == "beside" {
            "limit_id zone=slots; limit_id zone=gate;"
        } else {
            ""
        };
        let size = if name.ends_with("resized") { size } else { 1 };
        zones += &format!("limit_id_zone $who zone={name}:{size}m {limit} report_size={size}m;\n");
        let terms = if limit.contains("unit=") {
            "; limit_id_llm wait=100ms; proxy_buffering off"
        } else {
            "cost=$arg_cost settle=$arg_used refund=5xx"
        };
        locations += &format!(
            "location /{name} {{
                 limit_id zone={name} {terms};
                 {others}
                 proxy_pass http://%upstream%;
             }}\n"
        );
    }
    let http = format!(
        "limit_id_secret %dir%/secret;
         limit_id_store strict  {url} timeout=400ms on_error=deny;
         limit_id_store lenient {url} timeout=400ms on_error=local;
         limit_id_key $who $arg_who;
         map $arg_plan $plan {{ default 1000000/1d; }}
         limit_id_zone all zone=slots:1m concurrent=2 store=lenient;
         limit_id_zone all zone=gate:1m  quota=3/second store=strict;
         {zones}
         server {{ %listen%; access_log off; {locations} location /api/ {{ limit_id_api; }} }}"
    );
    Config::new(http)
        .workers(WORKERS)
        .file("secret", "the secret of one soak\n")
}

fn start(redis: &Redis, node: usize, ledger: &Arc<Mutex<Ledger>>) -> Nginx {
    let mut nginx = config(redis, 1).start();
    nginx.allow_fault("sendmsg() failed (32: Broken pipe)");
    let ledger = Arc::clone(ledger);
    nginx.upstream().reply_with(move |request| {
        let number = |name| request.headers.get(name).unwrap().parse::<u16>().unwrap();
        thread::sleep(Duration::from_millis(number("X-Work").into()));
        let Some((zone, key)) = request
            .headers
            .get("X-Account")
            .and_then(|it| it.split_once(' '))
        else {
            return Reply::status(number("X-Status"));
        };
        let (zone, _) = ZONES.into_iter().find(|&(name, _)| name == zone).unwrap();
        let (reply, price) = calls::answer(request);
        ledger
            .lock()
            .unwrap()
            .entry((zone, key.parse().unwrap()))
            .or_default()[node] += price;
        reply
    });
    nginx
}

pub fn run(options: &Options, report: &mut Report) {
    let (redis, mut rng) = (Redis::start(), Rng::with_seed(options.seed));
    let ledger = Arc::new(Mutex::new(Ledger::new()));
    let mut nodes = [0, 1].map(|node| start(&redis, node, &ledger));
    let began = Instant::now();
    let mut rounds = 0;
    while rounds == 0 || began.elapsed() < options.duration {
        let servers = nodes.each_ref().map(Nginx::address);
        thread::scope(|scope| {
            // Dropped by a panic too, so that the clients always end.
            let running = Arc::new(());
            for client in 0..2 * CLIENTS_PER_NODE {
                let node = client % 2;
                let (running, mut rng, ledger) = (Arc::downgrade(&running), rng.fork(), &ledger);
                scope.spawn(move || {
                    while running.strong_count() > 0 {
                        let key = rounds * KEYS_PER_ROUND + rng.u64(..KEYS_PER_ROUND);
                        let (zone, _) = rng.choice(ZONES).unwrap();
                        // Only a busy key gets a lease.
                        let (zone, key) = if client < 2 || zone == "leased" {
                            ("leased", 0)
                        } else {
                            (zone, key)
                        };
                        if zone.contains("calls") {
                            calls::send(servers[node], zone, key, &mut rng);
                            continue;
                        }
                        let price = send(servers[node], zone, key, &mut rng);
                        ledger.lock().unwrap().entry((zone, key)).or_default()[node] += price;
                    }
                });
            }
            wait_until("the leased key to be busy", || {
                let spent = ledger.lock().unwrap().get(&("leased", 0)).copied();
                spent.is_some_and(|spent| spent.iter().all(|&it| it >= 100))
            });
            strike(&mut nodes, &redis, 2 + rounds % 2, &mut rng);
        });
        thread::sleep(LOST_IN_A_CRASH);
        for nginx in &mut nodes {
            nginx.upstream().release();
            nginx.kill_worker(rng.choice(nginx.worker_pids()).unwrap());
        }
        nodes[0].restart();
        resume(&redis);
        rounds += 1;
    }

    let ledger = ledger.lock().unwrap().clone();
    let total: u64 = ledger.values().flatten().sum();
    report.note(format!(
        "{total} spent on {} counts, in {rounds} rounds",
        ledger.len()
    ));
    let mut wrong = poll_until_none(|| differences(&nodes, &ledger));
    // A copy of a charge could still be on its way.
    thread::sleep(Duration::from_secs(1));
    if wrong.is_empty() {
        wrong = poll_until_none(|| differences(&nodes, &ledger));
    }
    report.check("every count equals what the clients were served", wrong);
    for nginx in nodes {
        report.check_error_log(nginx);
    }
}

/// Gives what the request must have cost.
fn send(server: SocketAddr, zone: &str, key: u64, rng: &mut Rng) -> u64 {
    let (cost, used) = (rng.u64(1..=5), rng.u64(1..=5));
    let status = if rng.u8(..4) == 0 { "500" } else { "200" };
    // Some are still running when the store goes or comes.
    let work = match rng.u8(..16) {
        _ if zone == "leased" => 4,
        0 => rng.u16(..1000),
        _ => rng.u16(..40),
    };
    let request = Request::get(&format!("/{zone}?who={key}&cost={cost}&used={used}"))
        .header("X-Status", status)
        .header("X-Work", &work.to_string());
    match Connection::open(server).try_send(request) {
        Ok(response) if response.status == 200 => used,
        // A worker that exits closes only connections whose request it has not read.
        _ => 0,
    }
}

/// Outages of any length, with reloads in and between them. Leaves the store hanging.
fn strike(nodes: &mut [Nginx; 2], redis: &Redis, size: u64, rng: &mut Rng) {
    let wait = |millis| thread::sleep(Duration::from_millis(millis));
    wait(500);
    pause(redis);
    wait(rng.u64(100..700));
    resume(redis);
    wait(rng.u64(..700));
    reload(&mut nodes[0], config(redis, size));
    pause(redis);
    wait(rng.u64(900..1500));
    reload(&mut nodes[1], config(redis, size));
    resume(redis);
    wait(rng.u64(700..1500));
    pause(redis);
    wait(rng.u64(900..1500));
}

fn reload(nginx: &mut Nginx, config: Config) {
    let old = nginx.worker_pids();
    nginx.reload_with(config);
    wait_until("the old workers to exit", || {
        !nginx.child_pids().iter().any(|pid| old.contains(pid))
    });
}

/// Unlike a signal, this never stops Redis between a call and its reply.
fn pause(redis: &Redis) {
    assert_eq!(redis.cli(&["CLIENT", "PAUSE", "600000", "WRITE"]), "OK");
}

fn resume(redis: &Redis) {
    assert_eq!(redis.cli(&["CLIENT", "UNPAUSE"]), "OK");
}

/// By zone and label.
fn used_by_key(nginx: &Nginx) -> BTreeMap<(&'static str, String), u64> {
    let mut used = BTreeMap::new();
    for (zone, _) in ZONES {
        let page = nginx
            .send(format!("/api/zones/{zone}/keys?limit=10000"))
            .json();
        for row in page["keys"].as_array().into_iter().flatten() {
            let label = row["label"].as_str().unwrap().to_owned();
            used.insert((zone, label), row["used"].as_u64().unwrap());
        }
    }
    used
}

fn differences(nodes: &[Nginx; 2], ledger: &Ledger) -> Vec<String> {
    let mut wrong = Vec::new();
    for (node, nginx) in nodes.iter().enumerate() {
        let mut connection = nginx.connect();
        let used = used_by_key(nginx);
        for (&(zone, key), spent) in ledger {
            let served = if zone.starts_with("local") {
                spent[node]
            } else {
                spent.iter().sum()
            };
            let answer = connection.send(format!("/api/zones/{zone}/keys/user:{key}"));
            let (counted, held) = (&answer.json()["spent"], &answer.json()["held"]);
            if *counted != served || *held != 0 {
                wrong.push(format!(
                    "{zone} key {key} on node {node}: {counted} with {held} held, and {served} was served"
                ));
            }
            let reported = used.get(&(zone, format!("user:{key}"))).unwrap_or(&0);
            if *reported != served {
                wrong.push(format!(
                    "{zone} key {key} on node {node}: {reported} is reported as used, and {served} was served"
                ));
            }
            if answer.headers.get("Connection") == Some("close") {
                connection = nginx.connect();
            }
        }
    }
    wrong
}
