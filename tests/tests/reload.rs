//! Counters across reloads.

use limit_id_tests::{Config, Nginx, Request, assert_counts_down_from};

/// One zone, defined by `zone`, that applies everywhere.
fn site(zone: &str) -> Config {
    Config::new(format!(
        "limit_id_key $caller arg=k ip;
         limit_id_zone {zone};
         server {{
             %listen%;
             location / {{ limit_id zone=z; empty_gif; }}
             location /hold {{ limit_id zone=z; proxy_pass http://%upstream%; }}
             location /label {{ return 200 $caller; }}
         }}"
    ))
}

fn keys() -> impl Iterator<Item = String> {
    (0..500).map(|n| format!("/?k={n}"))
}

#[test]
fn a_reload_keeps_counters_and_labels() {
    for limit in ["quota=1/1h", "rate=1r/h"] {
        let mut nginx = site(&format!("$caller zone=z:64k {limit}"))
            .workers(2)
            .start();
        let label = nginx.send("/label?k=a").body;
        assert_eq!(nginx.status("/?k=a"), 200);
        for _ in 0..3 {
            nginx.reload();
            assert_counts_down_from(3600, nginx.send("/?k=a").number("Retry-After"));
            assert_eq!(nginx.send("/label?k=a").body, label);
        }
        assert_eq!(nginx.status("/?k=b"), 200);
    }
}

#[test]
fn a_resize_keeps_counters() {
    for limit in ["quota=1/1h", "rate=1r/h"] {
        let sized = |size| site(&format!("$caller zone=z:{size} {limit}"));
        let mut nginx = sized("64k").start();
        assert_eq!(nginx.connect().count_status(200, keys()), 500);
        for size in ["1m", "32k", "100k"] {
            nginx.reload_with(sized(size));
            assert_eq!(nginx.connect().count_status(429, keys()), 500, "{size}");
        }
        assert_eq!(nginx.status("/?k=new"), 200);
    }
}

#[test]
fn shrinking_below_the_live_keys_keeps_those_that_spent_most() {
    let mut nginx = site("$caller zone=z:1m quota=3/1h").start();
    let light = (0..6000).map(|n| format!("/?k=light{n}"));
    assert_eq!(nginx.connect().count_status(200, light), 6000);
    for _ in 0..3 {
        assert_eq!(nginx.connect().count_status(200, keys()), 500);
    }
    nginx.reload_with(site("$caller zone=z:32k quota=3/1h"));
    assert_eq!(nginx.connect().count_status(429, keys()), 500);
}

#[test]
fn a_changed_quota_applies_at_once_and_what_was_spent_stays_spent() {
    let mut nginx = site("$caller zone=z:64k quota=2/1h").start();
    assert_eq!(nginx.statuses("/", 3), [200, 200, 429]);
    nginx.reload_with(site("$caller zone=z:64k quota=4/1h"));
    assert_eq!(nginx.status("/"), 200);
    nginx.reload_with(site("$caller zone=z:64k quota=1/1h"));
    assert_eq!(nginx.send("/").remaining("z"), 0);
    nginx.reload_with(site("$caller zone=z:64k quota=4/1h"));
    assert_eq!(nginx.statuses("/", 2), [200, 429]);
}

#[test]
fn a_changed_rate_drains_the_old_debt_at_the_new_pace() {
    let mut nginx = site("$caller zone=z:64k rate=1r/d").start();
    assert_eq!(nginx.statuses("/", 2), [200, 429]);
    nginx.reload_with(site("$caller zone=z:64k rate=1r/h"));
    assert_counts_down_from(3600, nginx.send("/").number("Retry-After"));
    nginx.reload_with(site("$caller zone=z:64k rate=10r/s"));
    nginx.wait_for_status("/", 200);
}

#[test]
fn a_changed_key_keeps_the_counters() {
    let mut nginx = site("$arg_k zone=z:64k quota=1/1h").start();
    assert_eq!(nginx.status("/?k=a"), 200);
    nginx.reload_with(site("$http_x_key zone=z:64k quota=1/1h"));
    assert_eq!(nginx.status(Request::get("/").header("X-Key", "a")), 429);
    assert_eq!(nginx.status("/?k=a"), 200);
}

#[test]
fn a_changed_limit_type_starts_empty() {
    let mut nginx = site("$caller zone=z:64k quota=1/1h").start();
    assert_eq!(nginx.statuses("/", 2), [200, 429]);
    nginx.reload_with(site("$caller zone=z:64k rate=1r/h"));
    assert_eq!(nginx.statuses("/", 2), [200, 429]);
    nginx.reload_with(site("$caller zone=z:64k concurrent=1"));
    assert_eq!(nginx.statuses("/", 2), [200, 200]);
    nginx.reload_with(site("$caller zone=z:128k quota=1/1h"));
    assert_eq!(nginx.statuses("/", 2), [200, 429]);
}

#[test]
fn a_slot_held_by_a_draining_worker_counts_until_its_request_ends() {
    let mut nginx = site("$caller zone=z:64k concurrent=1").start();
    let mut held = nginx.begin_held("/hold");
    nginx.reload();
    nginx.reload();
    assert_eq!(nginx.status("/"), 429);

    nginx.upstream().release();
    assert_eq!(held.response().status, 200);
    nginx.wait_for_status("/", 200);
}

#[test]
fn a_resize_leaks_no_slot_that_a_draining_worker_held() {
    let mut nginx = site("$caller zone=z:64k concurrent=1").start();
    let mut held = nginx.begin_held("/hold");
    nginx.reload_with(site("$caller zone=z:128k concurrent=1"));
    assert_eq!(nginx.statuses("/", 2), [429, 429]);
    nginx.upstream().release();
    assert_eq!(held.response().status, 200);

    nginx.wait_for_status("/", 200);
    let _held = nginx.begin_held("/hold");
    assert_eq!(nginx.status("/"), 429);
}

#[test]
fn a_draining_worker_does_not_disturb_a_zone_whose_type_changed() {
    let mut nginx = site("$caller zone=z:64k concurrent=1").start();
    let old_worker = nginx.worker_pids()[0];
    let mut held = nginx.begin_held("/hold");
    nginx.reload_with(site("$caller zone=z:64k quota=2/1h"));
    assert_eq!(nginx.status("/"), 200);

    nginx.upstream().release();
    assert_eq!(held.response().status, 200);
    drop(held);
    nginx.wait_for_log(&format!("worker process {old_worker} exited"));
    assert_eq!(nginx.statuses("/", 2), [200, 429]);
}

#[test]
fn a_delayed_request_is_answered_across_a_reload() {
    let mut nginx = Nginx::start(
        "limit_id_zone all zone=z:64k rate=20r/m;
         server { %listen%; location / { limit_id zone=z burst=1; empty_gif; } }",
    );
    assert_eq!(nginx.status("/"), 200);
    let mut delayed = nginx.begin("/");
    nginx.wait_for_log("delaying request");
    nginx.reload();
    assert_eq!(delayed.response().status, 200);
}

#[test]
fn a_reload_that_fails_leaves_the_running_counters_alone() {
    let mut nginx = site("$caller zone=z:64k quota=2/1h").start();
    assert_eq!(nginx.status("/"), 200);
    // nginx opens listening sockets after it has set up the new zones.
    nginx.allow_fault("bind()");
    assert!(!nginx.try_reload_with(
        "limit_id_zone $remote_addr zone=z:64k rate=1r/h;
         server { %listen%; listen unix:%dir%/missing/socket; }"
    ));
    assert_eq!(nginx.statuses("/", 2), [200, 429]);
    nginx.reload();
    assert_eq!(nginx.status("/"), 429);
}

#[test]
fn zones_may_come_and_go_around_one_that_stays() {
    let config = |others: &str| {
        format!(
            "{others}
             limit_id_key $caller arg=k;
             limit_id_zone $caller zone=stays:64k quota=1/1h;
             server {{ %listen%; location / {{ limit_id zone=stays; empty_gif; }} }}"
        )
    };
    let mut nginx = Nginx::start(config("limit_id_zone all zone=goes:64k rate=1r/h;"));
    assert_eq!(nginx.status("/?k=a"), 200);
    for others in ["", "limit_id_zone all zone=comes:64k concurrent=1;"] {
        nginx.reload_with(config(others));
        assert_eq!(nginx.status("/?k=a"), 429);
    }
}

#[test]
fn renaming_limit_req_takes_effect_by_reload() {
    let config = |directive: &str| {
        format!(
            "{directive}_zone $binary_remote_addr zone=one:1m rate=1r/m;
             server {{ %listen%; location / {{ {directive} zone=one burst=1 nodelay; empty_gif; }} }}"
        )
    };
    let mut nginx = Nginx::start(config("limit_req"));
    assert_eq!(nginx.statuses("/", 3), [200, 200, 503]);
    nginx.reload_with(config("limit_id"));
    assert_eq!(nginx.statuses("/", 3), [200, 200, 429]);
}

#[test]
fn a_worker_that_starts_after_a_refused_reload_has_all_of_nginxs_filters() {
    let config = |fault: &str| {
        Config::new(format!(
            "limit_id_key $caller ip;
             server {{ %listen%; {fault} location / {{ root %dir%; }} }}"
        ))
        .file("page", "text ".repeat(1000))
    };
    let mut nginx = config("").start();
    nginx.allow_fault("[emerg]");
    for fault in ["set $caller me;", "set $copy $limit_id_jwt_sub;"] {
        assert!(!nginx.try_reload_with(config(fault)));
        nginx.kill_worker(nginx.worker_pids()[0]);
        assert_eq!(
            nginx
                .send(Request::get("/page").header("Range", "bytes=0-3"))
                .text(),
            "text"
        );
        assert_eq!(
            nginx.status(Request::get("/page").header("If-None-Match", "*")),
            304
        );
    }
}

#[test]
fn a_reload_can_add_the_module_after_one_that_failed() {
    let site = |lines: &str| {
        format!(
            "limit_id_zone all zone=z:64k quota=1/1h;
             server {{ %listen%; location / {{ {lines} empty_gif; }} }}"
        )
    };
    let mut nginx = Config::new("server { %listen%; location / { empty_gif; } }")
        .without_module()
        .start();
    nginx.allow_fault("unknown directive");
    assert!(!nginx.try_reload_with(site("limit_idd zone=z;")));
    nginx.reload_with(site("limit_id zone=z;"));
    assert_eq!(nginx.statuses("/", 2), [200, 429]);
}

/// Whether the master maps a zone of about 64m.
fn has_large_zone(nginx: &Nginx) -> bool {
    let maps = std::fs::read_to_string(format!("/proc/{}/smaps", nginx.master_pid())).unwrap();
    let sizes = maps.lines().filter_map(|line| line.strip_prefix("Size:"));
    sizes
        .filter_map(|size| size.trim().strip_suffix(" kB")?.parse().ok())
        .any(|size| (65_000..=65_536).contains(&size))
}

#[test]
fn a_replaced_table_gives_up_its_slot_and_then_its_memory_however_its_worker_ends() {
    for is_killed in [false, true] {
        let mut nginx = site("$caller zone=z:64m concurrent=1").start();
        let (held, old) = (nginx.begin_held("/hold"), nginx.worker_pids()[0]);
        nginx.reload_with(site("$caller zone=z:64k concurrent=1"));
        nginx.reload();
        assert_eq!((nginx.status("/"), has_large_zone(&nginx)), (429, true));
        if is_killed {
            nginx.allow_fault("exited on signal 9");
            nginx.signal_process(old, limit_id_tests::Signal::KILL);
        } else {
            drop(held);
        }
        nginx.wait_for_status("/", 200);
        limit_id_tests::wait_until("the memory to go", || {
            nginx.reload();
            !has_large_zone(&nginx)
        });
    }
}
