//! What workers do while they drain reaches their successors once, with a state file or without.

use crate::fleet::wait_until_up;
use limit_id_tests::redis::{Redis, node};
use limit_id_tests::{Config, Connection, Nginx, Request, wait_until};

pub fn http(zone: &str) -> String {
    format!(
        "limit_id_key $caller $arg_k;
         map $arg_plan $plan {{ default 100/1h; }}
         limit_id_zone $caller zone=z:{zone};
         server {{
             listen %address%;
             location / {{ limit_id zone=z cost=$arg_cost; empty_gif; }}
             location /hold {{ limit_id zone=z cost=10 settle=$arg_cost; proxy_pass http://%upstream%; }}
             location /limits/ {{ limit_id_api write=on; }}
         }}"
    )
}

pub fn spent(nginx: &Nginx, keys: [&str; 2]) -> [Option<u64>; 2] {
    keys.map(|key| {
        nginx
            .send(format!("/limits/zones/z/keys/user:{key}"))
            .json()["spent"]
            .as_u64()
    })
}

/// A request that a running worker has all but the end of.
pub struct Unfinished(Connection, Vec<u8>);

impl Unfinished {
    pub fn begin(nginx: &Nginx, request: impl Into<Request>) -> Self {
        let mut bytes = [Request::get("/limits/zones"), request.into()]
            .map(|it| it.to_bytes())
            .concat();
        let (mut connection, end) = (nginx.connect(), bytes.split_off(bytes.len() - 2));
        connection.write(&bytes);
        assert_eq!(connection.response().status, 200);
        Self(connection, end)
    }

    pub fn finish(mut self) -> u16 {
        self.0.write(&self.1);
        self.0.response().status
    }
}

/// Has old workers settle `a` at 25 and `b` at 1, after reloads with these zones.
fn settle_after(configs: &[Config], meanwhile: impl Fn(&Nginx)) -> Nginx {
    let mut nginx = configs[0].clone().workers(2).start();
    let old = nginx.worker_pids();
    if nginx.read_file("nginx.conf").contains("store=") {
        wait_until_up(&nginx);
    }
    let held = ["a&cost=25", "b&cost=1"].map(|it| nginx.begin_held(format!("/hold?k={it}")));
    for config in &configs[1..] {
        nginx.reload_with(config.clone());
    }
    meanwhile(&nginx);
    nginx.upstream().release();
    for mut connection in held {
        assert_eq!(connection.response().status, 200);
    }
    wait_for_exit(&nginx, &old);
    nginx
}

fn wait_for_exit(nginx: &Nginx, workers: &[u32]) {
    wait_until("the old workers to exit", || {
        nginx.child_pids().iter().all(|it| !workers.contains(it))
    });
}

#[test]
fn settlements_need_no_state_file_to_reach_a_new_table() {
    let zones: [&[&str]; 6] = [
        &[
            "64k quota=100/1h state=off",
            "128k quota=100/1h state=off",
            "64k quota=100/1h state=off",
        ],
        &["64k quota=100/1m", "128k quota=100/1m"],
        &["64k quota=100/1m", "64k quota=100/1m sliding"],
        &["64k quota=100/1h state=off", "64k quota=$plan"],
        &[
            "64k quota=100/1h",
            "128k quota=100/1h",
            "128k quota=100/1h state=off",
        ],
        &["64k quota=100/1h", "128k quota=100/1h state=z"],
    ];
    for zones in zones {
        // With an API that writes, even a brief zone has a file.
        let config = |zone: &&str| Config::new(http(zone).replace("write=on", ""));
        let nginx = settle_after(&Vec::from_iter(zones.iter().map(config)), |nginx| {
            assert_eq!(nginx.status("/?k=a&cost=2"), 200);
        });
        wait_until(&format!("the counts of {zones:?}"), || {
            spent(&nginx, ["a", "b"]) == [27, 1].map(Some)
        });
    }
}

#[test]
fn settlements_land_once_though_a_reload_has_added_or_removed_the_store() {
    for zone in [
        "64k quota=100/1h",
        "64k quota=$plan state=off",
        "64k rate=1r/h",
    ] {
        for stores in [["", "store=fleet"], ["store=fleet", ""]] {
            let redis = Redis::start();
            let site = |store: &str| {
                let burst = if zone.contains("rate") {
                    "burst=99 nodelay cost="
                } else {
                    "cost="
                };
                let http = http(&format!("{zone} {store}")).replace("cost=", burst);
                node(&format!("{} timeout=30s", redis.url()), &http)
            };
            let wait_for_counts = |nginx: &Nginx, counts: [u64; 2]| {
                wait_until(&format!("{counts:?} in {zone} after {stores:?}"), || {
                    spent(nginx, ["a", "b"]) == counts.map(Some)
                });
            };
            // A look-up has the store told of the charges.
            let mut nginx =
                settle_after(&stores.map(site), |nginx| wait_for_counts(nginx, [10, 10]));
            wait_for_counts(&nginx, [25, 1]);
            assert_eq!(nginx.status("/?k=a&cost=2"), 200);
            nginx.reload_with(site(stores[0]));
            wait_for_counts(&nginx, [27, 1]);
        }
    }
}

#[test]
fn a_nodes_copy_counts_a_draining_workers_settlement_once() {
    for zone in ["quota=100/1h", "quota=$plan", "quota=100/1h sliding"] {
        let redis = Redis::start();
        let site = |size: &str, store: &str| {
            let http = http(&format!("{size} {zone} {store}"));
            node(&format!("{} timeout=30s", redis.url()), &http)
        };
        let mut nginx = site("64k", "store=fleet").start();
        let old = nginx.worker_pids();
        let mut held = nginx.begin_held("/hold?k=a&cost=25");
        // It keeps the old worker, so that a new one hears of the settlement from the store first.
        let late = Unfinished::begin(&nginx, "/limits/zones");
        nginx.reload_with(site("128k", "store=fleet"));
        redis.cli(&["CONFIG", "SET", "slowlog-log-slower-than", "0"]);
        redis.cli(&["CONFIG", "SET", "slowlog-max-len", "9999"]);
        nginx.upstream().release();
        assert_eq!(held.response().status, 200);
        wait_until("the store's count", || {
            spent(&nginx, ["a", "b"])[0] == Some(25)
        });
        assert_eq!((nginx.status("/?k=a&cost=10"), late.finish()), (200, 200));
        drop(held);
        wait_for_exit(&nginx, &old);
        wait_until("the store to be asked again", || {
            redis
                .cli(&["SLOWLOG", "GET", "9999"])
                .contains("\ncounters\n")
        });
        nginx.restart_with(site("128k", ""));
        assert_eq!(spent(&nginx, ["a", "b"])[0], Some(35), "{zone}");
    }
}

#[test]
fn what_draining_workers_owe_a_failed_store_counts_once_after_it_is_removed() {
    let mut redis = Redis::start();
    let url = redis.url();
    let site = |store: &str| node(&url, &http(&format!("64k quota=100/1h {store}")));
    let mut nginx = site("store=fleet").start();
    wait_until_up(&nginx);
    redis.kill();
    let old = nginx.worker_pids();
    let mut held = nginx.begin_held("/hold?k=a&cost=25");
    let late = Unfinished::begin(&nginx, "/?k=b&cost=7");
    nginx.reload_with(site(""));
    nginx.upstream().release();
    assert_eq!((held.response().status, late.finish()), (200, 200));
    drop(held);
    wait_for_exit(&nginx, &old);
    let is_whole = |nginx: &Nginx| spent(nginx, ["a", "b"]) == [25, 7].map(Some);
    wait_until("the node's counts", || is_whole(&nginx));
    redis.restart();
    nginx.reload_with(site("store=fleet"));
    wait_until("the store's counts", || is_whole(&nginx));
}

#[test]
fn a_worker_that_goes_on_draining_keeps_nothing_back() {
    for state in ["state=off", ""] {
        let site = |size: &str| http(&format!("{size} quota=100/1h {state}"));
        let mut nginx = Nginx::start(site("64k"));
        let _stays = nginx.begin_held("/hold?k=a");
        let late = Unfinished::begin(&nginx, "/?k=b&cost=7");
        nginx.reload_with(site("128k"));
        assert_eq!(late.finish(), 200);
        wait_until("the count", || {
            spent(&nginx, ["a", "b"]) == [10, 7].map(Some)
        });
    }
}

#[test]
fn a_plain_rate_gets_its_draining_workers_counts_with_no_file_and_no_further_process() {
    let site = |size: &str| {
        format!(
            "limit_id_state_path off;
             limit_id_zone $arg_k zone=z:{size} rate=1r/h;
             server {{
                 %listen%;
                 location / {{ limit_id zone=z cost=$arg_cost; empty_gif; }}
                 location /limits/ {{ return 200; }}
                 limit_id_headers always;
             }}"
        )
    };
    let mut nginx = Nginx::start(site("64k"));
    let (old, late) = (
        nginx.worker_pids(),
        Unfinished::begin(&nginx, "/?k=a&cost=1"),
    );
    nginx.reload_with(site("128k"));
    assert_eq!(late.finish(), 200);
    wait_for_exit(&nginx, &old);
    wait_until("the count", || {
        nginx.send("/?k=a&cost=0").remaining("z") == 0
    });
    assert_eq!(nginx.child_pids().len(), 1);
}

#[test]
fn a_record_needs_no_state_file_to_reach_a_resized_zone() {
    let site = |size: &str| {
        format!(
            "limit_id_idempotency_zone $arg_k zone=i:{size} state=off;
             server {{ %listen%; location / {{ limit_id_idempotency zone=i; proxy_pass http://%upstream%; }} }}"
        )
    };
    let order = || Request::post("/hold?k=a", "order").header("Idempotency-Key", "1");
    let mut nginx = Nginx::start(site("1m"));
    let mut held = nginx.begin_held(order());
    nginx.reload_with(site("2m"));
    nginx.upstream().release();
    assert_eq!(held.response().status, 200);
    drop(held);
    nginx.wait_for_status(order(), 200);
    assert_eq!(nginx.upstream().count(), 1);
}

pub fn with_lists(size: &str, more: &str) -> String {
    http(&format!(
        "{size} quota=100/1h ban=1h report_size={size} {more}"
    ))
}

fn write(method: &str, key: &str, route: &str, body: &str) -> Request {
    Request::new(method, &format!("/limits/zones/z/keys/user:{key}/{route}")).body(body)
}

fn block(key: &str) -> Request {
    write("PUT", key, "override", r#"{"limit": "blocked"}"#)
}

fn lift(key: &str) -> Request {
    write("DELETE", key, "override", "")
}

fn credit(amount: u64) -> Request {
    write(
        "POST",
        "credited",
        "credit",
        &format!(r#"{{"amount": {amount}}}"#),
    )
}

/// Changes to a zone's overrides, bans and report, which the running workers have yet to make.
pub struct Writes(Vec<(Unfinished, u16)>);

impl Writes {
    pub fn begin(nginx: &Nginx) -> Self {
        let spend = |it| Request::get(&format!("/?k={it}"));
        for request in [
            block("lifted-by-old"),
            block("lifted-by-new"),
            spend("banned&cost=100"),
            spend("credited&cost=1"),
            credit(1),
        ] {
            assert_eq!(nginx.status(request), 200);
        }
        let requests = [
            (block("blocked"), 200),
            (lift("lifted-by-old"), 200),
            (credit(10), 200),
            (spend("banned&cost=1"), 429),
            (spend("late&cost=7"), 200),
        ];
        Self(Vec::from(
            requests.map(|(it, status)| (Unfinished::begin(nginx, it), status)),
        ))
    }

    /// Once other workers accept connections, which make some changes too.
    pub fn finish(self, nginx: &Nginx) {
        assert_eq!(
            [lift("lifted-by-new"), credit(100)].map(|it| nginx.status(it)),
            [200; 2]
        );
        for (request, status) in self.0 {
            assert_eq!(request.finish(), status);
        }
    }

    pub fn wait_until_all_show(nginx: &Nginx) {
        let labels = |path: &str| {
            let page = nginx.send(format!("/limits/{path}")).json();
            let rows = page
                .as_object()
                .unwrap()
                .values()
                .find_map(|it| it.as_array());
            Vec::from_iter(rows.unwrap().iter().map(|it| it["label"].clone()))
        };
        wait_until("the overrides", || labels("overrides") == ["user:blocked"]);
        wait_until("the ban", || labels("bans") == ["user:banned"]);
        wait_until("the report", || {
            labels("zones/z/keys") == ["user:banned", "user:late", "user:credited"]
        });
        wait_until("the credit", || {
            nginx.send("/limits/zones/z/keys/user:credited").json()["remaining"] == 210
        });
    }
}

#[test]
fn overrides_bans_and_rows_reach_a_resized_zone() {
    for state in ["", "state=off"] {
        let mut nginx = Config::new(with_lists("64k", state)).workers(2).start();
        let (old, writes) = (nginx.worker_pids(), Writes::begin(&nginx));
        nginx.reload_with(with_lists("128k", state));
        writes.finish(&nginx);
        wait_for_exit(&nginx, &old);
        Writes::wait_until_all_show(&nginx);
    }
}

#[test]
fn a_row_that_both_sides_have_written_has_their_sum() {
    let configs = ["64k", "128k"].map(|size| Config::new(with_lists(size, "")));
    let nginx = settle_after(&configs, |nginx| {
        assert_eq!(
            ["/?k=a&cost=2", "/?k=b&cost=2"].map(|it| nginx.status(it)),
            [200; 2]
        );
    });
    wait_until("the row", || {
        let page = nginx.send("/limits/zones/z/keys").json();
        page["keys"][0]["used"] == 27 && page["keys"][1]["used"] == 3
    });
}
