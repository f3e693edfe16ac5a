//! Zones with `store=`, through real nginx nodes and real Redis servers.

mod access;
mod api;
mod carrying;
mod cluster;
mod config_errors;
mod example;
mod failures;
mod leases;
mod outages;
mod partitions;
mod proxies;
mod races;
mod round_trips;
mod same_answers;
mod secrets;
mod sentinel;
mod slots;

use limit_id_tests::redis::{Redis, node};
use limit_id_tests::{Config, Nginx, in_parallel, wait_until};

const UP: &str = "limit_id: store \"fleet\" is up";
const DOWN: &str = "limit_id: store \"fleet\" is down";

/// A store whose calls do not time out on a loaded machine, and whose failures cannot pass for
/// answers.
fn patient(url: &str) -> String {
    format!("{url} timeout=30s on_error=deny")
}

/// Returns once every worker has reached the store.
fn start(config: Config) -> Nginx {
    let nginx = config.start();
    wait_until_up(&nginx);
    nginx
}

pub fn wait_until_up(nginx: &Nginx) {
    let is_up = |pid: u32| {
        let (log, author) = (nginx.error_log(), format!("] {pid}#"));
        let health = log.lines_with("limit_id: store \"fleet\" is ");
        health
            .iter()
            .rfind(|line| line.contains(&author))
            .is_some_and(|line| line.contains(UP))
    };
    wait_until("the store to be up", || {
        nginx.worker_pids().into_iter().all(is_up)
    });
}

fn one_node(url: &str, http: &str) -> Nginx {
    start(node(&patient(url), http))
}

fn three_nodes(url: &str, http: &str) -> [Nginx; 3] {
    std::array::from_fn(|_| start(node(&patient(url), http).workers(2)))
}

/// Sends `total` requests for `path(n)` over ten connections to each node, and counts those that
/// pass.
fn race(nodes: &[Nginx], total: usize, path: impl Fn(usize) -> String + Sync) -> usize {
    let clients = 10 * nodes.len();
    let passed = in_parallel(clients, |client| {
        let mut connection = nodes[client % nodes.len()].connect();
        let statuses = (client..total)
            .step_by(clients)
            .map(|n| connection.send(path(n)).status);
        statuses
            .inspect(|status| assert!([200, 429].contains(status), "{status}"))
            .filter(|&s| s == 200)
            .count()
    });
    passed.into_iter().sum()
}

/// Has the server hold back script calls until [`resume`]. Unlike a frozen one, it tells when one
/// has come.
pub fn pause(redis: &Redis) {
    assert_eq!(redis.cli(&["CLIENT", "PAUSE", "60000", "WRITE"]), "OK");
}

pub fn resume(redis: &Redis) {
    assert_eq!(redis.cli(&["CLIENT", "UNPAUSE"]), "OK");
}

/// The call may be queued behind a health probe, which is a write too.
pub fn wait_for_held_call(redis: &Redis) {
    wait_until("a call to reach Redis", || {
        let is_held = |client: &str| client.contains(" flags=b ");
        let bytes = |client: &str| -> usize {
            let field = |name| {
                client
                    .split(' ')
                    .find_map(|word| word.strip_prefix(name)?.parse::<usize>().ok())
            };
            field("qbuf=").unwrap() + field("argv-mem=").unwrap()
        };
        // A probe is smaller than any script call.
        redis
            .cli(&["CLIENT", "LIST"])
            .lines()
            .any(|client| is_held(client) && bytes(client) > 100)
    });
}
