//! `state=` over restarts, crashes and reloads.

use limit_id_tests::{
    Config, Nginx, Request, Signal, assert_counts_down_from, wait_until, wait_within,
};
use std::fs;
use std::os::unix::fs::MetadataExt;

/// Of a file without keys, and what one block and each key add.
const EMPTY_FILE: u64 = 80;
const BLOCK: u64 = 4;
const KEY: u64 = 24;

fn site(zone: &str) -> Config {
    Config::new(format!(
        "limit_id_key $caller arg=k;
         limit_id_zone $caller {zone} state=state/z;
         server {{
             %listen%;
             location / {{ limit_id zone=z; empty_gif; }}
             location /hold {{ limit_id zone=z cost=0 settle=$arg_cost; proxy_pass http://%upstream%; }}
             location /label {{ return 200 $caller; }}
             location /limits/ {{ limit_id_api write=on; }}
         }}"
    ))
}

fn count(nginx: &Nginx, status: u16) -> usize {
    nginx
        .connect()
        .count_status(status, (0..500).map(|n| format!("/?k={n}")))
}

fn has_saved(nginx: &Nginx, keys: u64) -> bool {
    fs::metadata(nginx.dir().join("state/z"))
        .is_ok_and(|file| file.len() == EMPTY_FILE + BLOCK + keys * KEY)
}

/// A crash may lose the last 5 seconds, and no more.
fn wait_until_saved(nginx: &Nginx, keys: u64) {
    wait_within(5, "a periodic save", || has_saved(nginx, keys));
}

#[test]
fn a_restart_keeps_counters_and_labels_without_a_fixed_secret() {
    for limit in ["quota=1/1h", "rate=1r/h"] {
        let mut nginx = site(&format!("zone=z:64k {limit}")).workers(2).start();
        let label = nginx.send("/label?k=1").body;
        assert_eq!(count(&nginx, 200), 500);
        for _ in 0..2 {
            nginx.restart();
            assert_eq!(count(&nginx, 429), 500);
            assert_counts_down_from(3600, nginx.send("/?k=1").number("Retry-After"));
            assert_eq!(nginx.send("/label?k=1").body, label);
        }
        assert_eq!(nginx.status("/?k=new"), 200);
    }
}

#[test]
fn a_restart_with_another_size_or_limit_keeps_what_was_spent() {
    let mut nginx = site("zone=z:64k quota=1/1h").start();
    assert_eq!(count(&nginx, 200), 500);
    for size in ["4m", "32k"] {
        nginx.restart_with(site(&format!("zone=z:{size} quota=1/1h")));
        assert_eq!(count(&nginx, 429), 500, "{size}");
    }
    nginx.restart_with(site("zone=z:64k quota=2/1h"));
    assert_eq!(nginx.statuses("/?k=1", 2), [200, 429]);
}

#[test]
fn a_fast_stop_saves_too() {
    let mut nginx = site("zone=z:64k quota=1/1h").start();
    assert_eq!(count(&nginx, 200), 500);
    nginx.signal(Signal::TERM);
    nginx.restart();
    assert_eq!(count(&nginx, 429), 500);
}

#[test]
fn a_clean_stop_saves_what_draining_requests_settle() {
    let mut nginx = site("zone=z:64k quota=5/1h").start();
    let mut held = nginx.begin_held("/hold?k=a&cost=4");
    nginx.signal(Signal::QUIT);
    wait_until("the worker to drain", || nginx.worker_pids().is_empty());
    nginx.upstream().release();
    assert_eq!(held.response().status, 200);
    nginx.restart();
    assert_eq!(nginx.statuses("/?k=a", 2), [200, 429]);
}

#[test]
fn counters_survive_kill_9_of_every_process_also_after_a_resizing_reload() {
    let mut nginx = site("zone=z:64k quota=1/1h").start();
    assert_eq!(nginx.status("/?k=early"), 200);
    nginx.reload_with(site("zone=z:1m quota=1/1h"));
    assert_eq!(count(&nginx, 200), 500);
    wait_until_saved(&nginx, 501);
    nginx.kill();
    nginx.restart();
    assert_eq!((count(&nginx, 429), nginx.status("/?k=early")), (500, 429));
}

#[test]
fn a_forgiven_key_stays_forgiven_over_a_reload_and_a_restart() {
    let mut nginx = site("zone=z:64k quota=1/1h").start();
    nginx.exhaust("/?k=a");
    nginx.restart();
    let label = nginx.send("/label?k=a");
    assert_eq!(
        nginx.status(Request::new(
            "DELETE",
            &format!("/limits/zones/z/keys/{}", label.text())
        )),
        200
    );
    nginx.reload();
    nginx.restart();
    assert_eq!(nginx.status("/?k=a"), 200);
}

#[test]
fn confirmed_credentials_survive_a_restart() {
    let mut nginx = Nginx::start(
        "limit_id_key $caller authorization ip confirm=64k state=confirmed;
         server {
             %listen%;
             location /login { limit_id_confirm $caller; proxy_pass http://%upstream%; }
             location /label { return 200 $caller; }
         }",
    );
    assert_eq!(
        nginx.status(Request::get("/login").bearer("accepted-token")),
        200
    );
    nginx.restart();
    assert!(
        nginx
            .send(Request::get("/label").bearer("accepted-token"))
            .text()
            .starts_with("hash:")
    );
    assert_eq!(
        nginx.send(Request::get("/label").bearer("made-up")).text(),
        "ip:127.0.0.1"
    );
    assert!(
        !fs::read(nginx.dir().join("confirmed"))
            .unwrap()
            .windows(8)
            .any(|bytes| bytes == b"accepted")
    );
}

#[test]
fn only_the_user_of_the_workers_can_read_the_files() {
    let mut nginx = site("zone=z:64k quota=1/1h").start();
    assert_eq!(nginx.status("/?k=a"), 200);
    let user = fs::metadata(nginx.dir().join("proxy_temp")).unwrap().uid();
    nginx.stop();
    for (path, mode) in [
        ("state", 0o700),
        ("state/z", 0o600),
        ("state/z.owner", 0o600),
    ] {
        let metadata = fs::metadata(nginx.dir().join(path)).unwrap();
        assert_eq!(
            (metadata.uid(), metadata.mode() & 0o777),
            (user, mode),
            "{path}"
        );
    }
}

#[test]
fn an_idle_zone_is_not_written_again() {
    let nginx = site("zone=z:64k rate=1r/h").start();
    assert_eq!(nginx.status("/?k=a"), 200);
    wait_until_saved(&nginx, 1);
    let modified = || {
        fs::metadata(nginx.dir().join("state/z"))
            .unwrap()
            .modified()
            .unwrap()
    };
    let checked_at = || nginx.send("/limits/zones").json()["state_files"][0]["saved_at"].take();
    let first_modified = modified();
    for _ in 0..2 {
        let last = checked_at();
        wait_until("the next check", || checked_at() != last);
    }
    assert_eq!(modified(), first_modified);
}

#[test]
fn in_a_namespace_a_reboot_starts_the_monotonic_clock_again_and_changes_no_wait() {
    for limit in ["quota=1/1h", "rate=1r/h"] {
        let mut nginx = site(&format!("zone=z:64k {limit}")).start();
        nginx.stop();
        // This nginx has been up for a month longer than the machine.
        let script = format!(
            "curl -fsS --noproxy '*' -o /dev/null '{}'",
            nginx.url("/?k=a")
        );
        nginx.run_in_namespace(&["--time", "--monotonic=2592000"], "true", &script);
        nginx.restart();
        assert_counts_down_from(3600, nginx.send("/?k=a").number("Retry-After"));
    }
}

#[test]
fn saving_goes_on_after_the_cache_manager_is_killed() {
    let mut nginx = site("zone=z:64k quota=1/1h").start();
    let manager = nginx
        .wait_for_log("start cache manager process")
        .rsplit(' ')
        .next()
        .unwrap()
        .parse()
        .unwrap();
    nginx.allow_fault("exited on signal 9");
    nginx.signal_process(manager, Signal::KILL);
    assert_eq!(count(&nginx, 200), 500);
    wait_until_saved(&nginx, 500);
}

#[test]
fn a_reload_can_add_or_move_the_file_and_loses_nothing() {
    let with = |state: &str| {
        format!(
            "limit_id_zone $arg_k zone=z:64k quota=1/1h {state};
             server {{ %listen%; location / {{ limit_id zone=z; empty_gif; }} }}"
        )
    };
    let mut nginx = Nginx::start(with(""));
    assert_eq!(nginx.status("/?k=a"), 200);
    for state in ["state=first", "state=second"] {
        nginx.reload_with(with(state));
        nginx.kill();
        nginx.restart();
        assert_eq!(nginx.status("/?k=a"), 429, "{state}");
    }
}

#[test]
fn a_deleted_file_is_written_again() {
    let nginx = site("zone=z:64k quota=1/1h").start();
    assert_eq!(nginx.status("/?k=a"), 200);
    wait_until_saved(&nginx, 1);
    for name in ["state/z", "state/z.owner"] {
        fs::remove_file(nginx.dir().join(name)).unwrap();
    }
    wait_within(3, "the file", || has_saved(&nginx, 1));
}

#[test]
fn a_single_process_saves_by_itself() {
    let mut nginx = site("zone=z:64k quota=1/1h")
        .main("master_process off;")
        .workers(0)
        .start();
    wait_until("nginx to listen", || {
        std::net::TcpStream::connect(nginx.address()).is_ok()
    });
    assert_eq!(count(&nginx, 200), 500);
    wait_until_saved(&nginx, 500);
    assert_eq!(nginx.status("/?k=last"), 200);
    nginx.restart();
    wait_until("nginx to listen", || {
        std::net::TcpStream::connect(nginx.address()).is_ok()
    });
    assert_eq!((count(&nginx, 429), nginx.status("/?k=last")), (500, 429));
}

#[test]
fn a_large_zone_saves_only_its_changes_and_a_crash_keeps_them() {
    let mut nginx = site("zone=z:1m quota=1/1h").start();
    let keys = |range: std::ops::Range<u32>| range.map(|n| format!("/?k={n}"));
    assert_eq!(nginx.connect().count_status(200, keys(0..4000)), 4000);
    let changes = nginx.dir().join("state/z.changes");
    let mut next = 4000;
    wait_until("a file of changes", || {
        next += u32::from(nginx.status(format!("/?k={next}")) == 200);
        std::thread::sleep(std::time::Duration::from_millis(300));
        changes.exists()
    });
    let (file, length) = (fs::read(nginx.dir().join("state/z")).unwrap(), || {
        fs::metadata(&changes).unwrap().len()
    });
    let label = nginx.send("/label?k=7").text().to_owned();
    assert_eq!(
        nginx.status(Request::new(
            "DELETE",
            &format!("/limits/zones/z/keys/{label}")
        )),
        200
    );
    for key in [90_001, 90_002] {
        let before = length();
        assert_eq!(nginx.status(format!("/?k={key}")), 200);
        wait_within(5, "a periodic save", || length() > before);
    }
    nginx.kill();
    assert!(fs::read(nginx.dir().join("state/z")).unwrap() == file);
    nginx.restart();
    assert_eq!(
        (
            nginx.status("/?k=7"),
            nginx.connect().count_status(200, keys(0..next))
        ),
        (200, 0)
    );
    nginx.stop();
    assert!(!changes.exists());
}

#[test]
fn many_files_share_one_descriptor_and_each_is_kept() {
    let each = |line: fn(usize) -> String| (0..50).map(line).collect::<String>();
    let mut nginx = Nginx::start(format!(
        "{} server {{ %listen%; {} }}",
        each(|n| format!("limit_id_zone all zone=z{n}:32k quota=1/1h state=state/{n};")),
        each(|n| format!("location = /{n} {{ limit_id zone=z{n}; empty_gif; }}"))
    ));
    let descriptors = fs::read_dir(format!("/proc/{}/fd", nginx.master_pid())).unwrap();
    let files = descriptors.filter_map(|entry| fs::read_link(entry.ok()?.path()).ok());
    assert_eq!(
        files
            .filter(|file| file.starts_with(nginx.dir().join("state")))
            .count(),
        1
    );
    for status in [200, 429] {
        assert_eq!(
            nginx
                .connect()
                .count_status(status, (0..50).map(|n| format!("/{n}"))),
            50
        );
        nginx.restart();
    }
}
