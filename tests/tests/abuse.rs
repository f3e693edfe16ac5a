//! `sliding`, `distinct=`, `ban=`, `count=` and `forgive=`, in a node's memory and in a store.

mod bans;
mod config_errors;
mod distinct;
mod keeping;
mod sliding;
mod statuses;

use limit_id_tests::redis::{Redis, node};
use limit_id_tests::{Config, Nginx, Reply, Request, body};

/// The zone `z` is `KEY … LIMIT`, and the server has these `lines`. The upstream answers with the
/// header `Answer`.
fn http(zone: &str, lines: &str) -> String {
    format!(
        "limit_id_key $caller $arg_u ip;
         limit_id_key $account form=user as=lower;
         limit_id_zone {zone};
         server {{
             %listen%;
             add_header Type $limit_id_type always;
             {lines}
             location / {{ proxy_pass http://%upstream%; }}
             location /limits/ {{ limit_id off; limit_id_api write=on; }}
         }}"
    )
}

fn start_with(config: Config) -> Nginx {
    let nginx = config.start();
    nginx.upstream().reply_with(|request| {
        let reply = Reply::status(
            request
                .headers
                .get("Answer")
                .map_or(200, |status| status.parse().unwrap()),
        );
        if request.path.starts_with("/hold") {
            reply.held()
        } else {
            reply
        }
    });
    nginx
}

fn start(zone: &str, lines: &str) -> Nginx {
    start_with(Config::new(http(zone, lines)))
}

fn start_stored(redis: &Redis, workers: usize, zone: &str, lines: &str) -> Nginx {
    let config = node(
        &format!("{} timeout=30s", redis.url()),
        &http(&format!("{zone} store=fleet"), lines),
    );
    let nginx = start_with(config.workers(workers));
    crate::fleet::wait_until_up(&nginx);
    nginx
}

/// Runs a test on a local zone, and on a stored one.
fn in_both(workers: usize, zone: &str, lines: &str, test: impl Fn(&Nginx)) {
    test(&start_with(Config::new(http(zone, lines)).workers(workers)));
    let redis = Redis::start();
    test(&start_stored(&redis, workers, zone, lines));
    assert!(redis.script_calls() > 0);
}

fn login(account: impl std::fmt::Display, answer: u16) -> Request {
    body::form("/login", format!("user={account}")).header("Answer", &answer.to_string())
}

fn forgive(nginx: &Nginx) {
    assert_eq!(
        nginx.status(Request::new("DELETE", "/limits/zones/z/keys/ip:127.0.0.1")),
        200
    );
}

fn passed(nginx: &Nginx, count: usize, request: impl Fn(usize) -> Request) -> usize {
    nginx.connect().count_status(200, (0..count).map(request))
}
