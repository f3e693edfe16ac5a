//! `state=` over a binary upgrade. nginx ignores USR2 unless it is a daemon, so these tests start
//! their own.

use super::draining::{Unfinished, Writes, http, spent, with_lists};
use limit_id_tests::redis::{Redis, node};
use limit_id_tests::{Installation, Nginx, Signal, model, wait_for, wait_until};
use rustix::process::{Pid, kill_process, kill_process_group};
use std::fs;
use std::process::{Command, Stdio};

struct Daemon {
    /// Stopped. It lends its directory, ports and clients.
    site: Nginx,
    /// The first master leads a group, which all later processes share.
    group: Pid,
}

impl Daemon {
    fn start() -> (Self, Pid) {
        let mut site = Nginx::start(
            "limit_id_zone $arg_k zone=z:64k quota=1/1h state=z.state;
             server {
                 listen %address%;
                 location / { limit_id zone=z; empty_gif; }
                 location /hold { proxy_pass http://%upstream%; }
             }",
        );
        site.stop();
        fs::remove_file(site.dir().join("z.state")).unwrap();
        Self::start_in(site)
    }

    fn start_with(config: impl Into<limit_id_tests::Config>) -> (Self, Pid) {
        let mut site = Nginx::start(config);
        site.stop();
        Self::start_in(site)
    }

    fn start_in(site: Nginx) -> (Self, Pid) {
        let mut command = Command::new(&Installation::get().nginx);
        command.arg("-p").arg(site.dir()).args([
            "-c",
            "nginx.conf",
            "-e",
            "error.log",
            "-g",
            "error_log error.log info;",
        ]);
        assert!(command.stderr(Stdio::null()).status().unwrap().success());
        let master = master_other_than(&site, None);
        (
            Self {
                site,
                group: master,
            },
            master,
        )
    }

    /// Returns the new master once only its workers accept connections.
    fn upgrade(&self, old: Pid) -> Pid {
        self.wait_for_worker(old);
        kill_process(old, Signal::USR2).unwrap();
        let new = master_other_than(&self.site, Some(old));
        self.wait_for_worker(new);
        new
    }

    fn wait_for_worker(&self, master: Pid) {
        self.child(master, "start cache manager process");
    }

    /// The latest one whose start the master has logged with this text.
    fn child(&self, master: Pid, text: &str) -> Pid {
        let author = format!("] {}#", master.as_raw_nonzero());
        wait_for(text, || {
            let log = self.site.error_log();
            let line = log
                .lines_with(text)
                .into_iter()
                .rfind(|line| line.contains(&author))?;
            Pid::from_raw(line.rsplit(' ').next()?.parse().ok()?)
        })
    }

    /// Sends a signal that ends the master's workers, and waits until they accept no more.
    fn drain(&self, master: Pid, signal: Signal) {
        let draining = || {
            self.site
                .error_log()
                .lines_with("gracefully shutting down")
                .len()
        };
        let before = draining();
        kill_process(master, signal).unwrap();
        wait_until("the worker to drain", || draining() > before);
    }

    fn spends(&self, key: &str) -> bool {
        self.site.status(format!("/?k={key}")) == 200
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        // Fails if they have all exited.
        let _ = kill_process_group(self.group, Signal::KILL);
    }
}

fn master_other_than(site: &Nginx, old: Option<Pid>) -> Pid {
    wait_for("a new master", || {
        let text = fs::read_to_string(site.dir().join("nginx.pid")).ok()?;
        Pid::from_raw(text.trim().parse().ok()?).filter(|&master| Some(master) != old)
    })
}

fn wait_for_exit(master: Pid) {
    let status = format!("/proc/{}/status", master.as_raw_nonzero());
    wait_until("the master to exit", || {
        fs::read_to_string(&status).map_or(true, |text| text.contains("(zombie)"))
    });
}

#[test]
fn the_new_master_starts_from_what_the_old_one_had_just_counted() {
    let (daemon, old) = Daemon::start();
    assert!(daemon.spends("before"));
    daemon.upgrade(old);
    daemon.drain(old, Signal::QUIT);
    assert!(!daemon.spends("before"));
    assert!(daemon.spends("after"));
}

#[test]
fn an_old_master_that_exits_leaves_the_file_of_the_new_one_alone() {
    let (daemon, old) = Daemon::start();
    let _held = daemon.site.begin_held("/hold");
    daemon.upgrade(old);
    daemon.drain(old, Signal::QUIT);
    let read = || fs::read(daemon.site.dir().join("z.state")).unwrap();
    let empty = read().len();
    assert!(daemon.spends("new"));
    let saved = wait_for("the new master's save", || {
        Some(read()).filter(|bytes| bytes.len() > empty)
    });
    daemon.site.upstream().release();
    wait_for_exit(old);
    assert_eq!(read(), saved);
}

#[test]
fn an_old_master_that_outlives_the_new_one_loses_none_of_its_counts() {
    let (mut daemon, old) = Daemon::start();
    let _held = daemon.site.begin_held("/hold");
    let new = daemon.upgrade(old);
    daemon.drain(old, Signal::QUIT);
    assert!(daemon.spends("new"));
    daemon.drain(new, Signal::QUIT);
    wait_for_exit(new);
    daemon.site.upstream().release();
    wait_for_exit(old);
    daemon.site.restart();
    assert!(!daemon.spends("new"));
}

#[test]
fn after_a_rollback_the_old_master_takes_over_the_counts_and_the_file() {
    let (mut daemon, old) = Daemon::start();
    assert!(daemon.spends("before"));
    let new = daemon.upgrade(old);
    daemon.drain(old, Signal::WINCH);
    assert!(daemon.spends("during"));
    daemon.drain(new, Signal::QUIT);
    daemon.site.wait_for_log("took over the state file");
    assert!(!daemon.spends("before") && !daemon.spends("during") && daemon.spends("after"));

    daemon.drain(old, Signal::QUIT);
    wait_for_exit(old);
    daemon.site.restart();
    assert!(!daemon.spends("before") && !daemon.spends("during") && !daemon.spends("after"));
}

fn counting_daemon() -> (Daemon, Pid) {
    Daemon::start_with(
        "limit_id_zone $arg_k zone=z:64k quota=100/1h;
         server {
             listen %address%;
             limit_id_headers always;
             location / { limit_id zone=z cost=$arg_cost; empty_gif; }
             location /hold { limit_id zone=z cost=10 settle=$arg_cost; proxy_pass http://%upstream%; }
         }",
    )
}

/// Gives what is left afterwards.
fn spend(daemon: &Daemon, key: &str, cost: u64) -> i64 {
    daemon
        .site
        .send(format!("/?k={key}&cost={cost}"))
        .remaining("z")
}

#[test]
fn what_the_old_workers_count_while_they_drain_reaches_the_new_ones() {
    let (daemon, old) = counting_daemon();
    let held = ["a&cost=25", "b&cost=1"].map(|it| daemon.site.begin_held(format!("/hold?k={it}")));
    daemon.upgrade(old);
    daemon.drain(old, Signal::QUIT);
    assert_eq!(spend(&daemon, "a", 2), 88);
    daemon.site.upstream().release();
    held.into_iter().for_each(|mut it| _ = it.response());
    wait_for_exit(old);
    assert_eq!(["a", "b"].map(|key| spend(&daemon, key, 1)), [72, 98]);
}

#[test]
fn nothing_is_lost_if_the_old_master_does_not_answer() {
    let (daemon, old) = counting_daemon();
    let manager = daemon.child(old, "start cache manager process");
    assert_eq!(spend(&daemon, "a", 1), 99);
    let is_saved = |entry: std::io::Result<fs::DirEntry>| {
        entry.unwrap().metadata().is_ok_and(|it| it.len() > 100)
    };
    wait_until("a save", || {
        fs::read_dir(daemon.site.dir().join("limit_id"))
            .unwrap()
            .any(is_saved)
    });
    kill_process(manager, Signal::STOP).unwrap();
    assert_eq!(spend(&daemon, "a", 2), 97);
    let mut held = daemon.site.begin_held("/hold?k=a&cost=25");
    daemon.upgrade(old);
    daemon.drain(old, Signal::QUIT);
    kill_process(manager, Signal::CONT).unwrap();
    daemon.site.upstream().release();
    held.response();
    wait_for_exit(old);
    wait_until("the counts", || spend(&daemon, "a", 0) == 72);
}

#[test]
fn a_rollback_adds_up_what_both_masters_have_counted() {
    let (daemon, old) = counting_daemon();
    assert_eq!(spend(&daemon, "a", 1), 99);
    let mut held = daemon.site.begin_held("/hold?k=a&cost=25");
    let new = daemon.upgrade(old);
    daemon.drain(old, Signal::WINCH);
    assert_eq!(spend(&daemon, "a", 4), 85);
    daemon.drain(new, Signal::QUIT);
    wait_for_exit(new);
    daemon.site.upstream().release();
    held.response();
    daemon.site.wait_for_log("took over the state file");
    assert_eq!(spend(&daemon, "a", 1), 69);
}

#[test]
fn overrides_bans_and_rows_of_the_old_workers_reach_the_new_ones() {
    let (daemon, old) = Daemon::start_with(with_lists("64k", ""));
    let writes = Writes::begin(&daemon.site);
    daemon.upgrade(old);
    daemon.drain(old, Signal::QUIT);
    writes.finish(&daemon.site);
    wait_for_exit(old);
    Writes::wait_until_all_show(&daemon.site);
}

#[test]
fn a_rollback_keeps_the_overrides_bans_and_rows_of_both_masters() {
    let (daemon, old) = Daemon::start_with(with_lists("64k", ""));
    let writes = Writes::begin(&daemon.site);
    let new = daemon.upgrade(old);
    daemon.drain(old, Signal::WINCH);
    writes.finish(&daemon.site);
    daemon.drain(new, Signal::QUIT);
    wait_for_exit(new);
    Writes::wait_until_all_show(&daemon.site);
}

fn slots(size: &str, queue: &str) -> String {
    format!(
        "limit_id_state_path off;
         limit_id_zone $arg_k zone=z:{size} concurrent=2;
         server {{
             listen %address%;
             limit_id zone=z;
             location / {{ empty_gif; }}
             location /hold {{ proxy_pass http://%upstream%; }}
             {queue}
         }}"
    )
}

/// As [`Daemon::upgrade`], for a config that has no cache manager. Only the new workers then accept.
fn replace_workers(daemon: &Daemon, old: Pid) {
    daemon.child(old, "start worker process ");
    kill_process(old, Signal::USR2).unwrap();
    let new = master_other_than(&daemon.site, Some(old));
    daemon.child(new, "start worker process ");
    daemon.drain(old, Signal::WINCH);
}

#[test]
fn the_workers_of_both_masters_share_their_slots() {
    for size in ["64k", "128k"] {
        let (daemon, old) = Daemon::start_with(slots("64k", ""));
        let site = &daemon.site;
        let (first, late) = (
            site.begin_held("/hold?k=a"),
            Unfinished::begin(site, "/?k=a"),
        );
        let config = site
            .read_file("nginx.conf")
            .replace("z:64k", &format!("z:{size}"));
        fs::write(site.dir().join("nginx.conf"), config).unwrap();
        replace_workers(&daemon, old);
        let _second = site.begin_held("/hold?k=a");
        assert_eq!((site.status("/?k=a"), late.finish()), (429, 429), "{size}");
        drop(first);
        site.wait_for_status("/?k=a", 200);
    }
}

#[test]
fn a_waiter_gets_the_slot_of_an_old_worker_that_is_killed() {
    let queue = "location /wait { limit_id zone=z queue=60s; empty_gif; }";
    let (mut daemon, old) = Daemon::start_with(slots("1m", queue));
    daemon.site.allow_fault("exited on signal 9");
    let site = &daemon.site;
    let _held = [(); 2].map(|()| site.begin_held("/hold?k=a"));
    let worker = daemon.child(old, "start worker process ");
    replace_workers(&daemon, old);
    let mut waiter = site.begin("/wait?k=a");
    assert_eq!(site.status("/?k=a"), 429);
    kill_process(worker, Signal::KILL).unwrap();
    assert_eq!(waiter.response().status, 200);
}

#[test]
fn a_refund_that_waits_for_the_store_is_passed_on_and_lands_once() {
    // The store keeps its data.
    let mut redis = Redis::with("appendonly yes\nappendfsync always");
    let http = http("64k rate=1r/h store=fleet").replace("cost=", "burst=99 nodelay cost=");
    let (daemon, old) = Daemon::start_with(node(&format!("{} timeout=30s", redis.url()), &http));
    let site = &daemon.site;
    site.wait_for_status("/limits/zones/z/keys/user:a", 200);
    let held = ["a&cost=25", "b&cost=1"].map(|it| site.begin_held(format!("/hold?k={it}")));
    redis.kill();
    daemon.upgrade(old);
    daemon.drain(old, Signal::QUIT);
    site.upstream().release();
    held.into_iter().for_each(|mut it| _ = it.response());
    wait_for_exit(old);
    redis.restart();
    wait_until("the counts", || {
        spent(site, ["a", "b"]) == [25, 1].map(Some)
    });
}

#[test]
fn an_upgrade_that_adds_or_removes_the_store_loses_no_settlement() {
    for [before, after] in [["1h;", "1h store=fleet;"], ["1h store=fleet;", "1h;"]] {
        let redis = Redis::start();
        let [before, after] = [before, after].map(|it| format!("quota=100/{it}"));
        let http = http(&format!("64k {}", before.trim_end_matches(';')));
        let (daemon, old) =
            Daemon::start_with(node(&format!("{} timeout=30s", redis.url()), &http));
        let site = &daemon.site;
        site.wait_for_status("/limits/zones/z/keys/user:a", 200);
        let held = ["a&cost=25", "b&cost=1"].map(|it| site.begin_held(format!("/hold?k={it}")));
        let config = site.read_file("nginx.conf").replace(&before, &after);
        fs::write(site.dir().join("nginx.conf"), config).unwrap();
        daemon.upgrade(old);
        daemon.drain(old, Signal::QUIT);
        wait_until("the charges", || {
            spent(site, ["a", "b"]) == [10, 10].map(Some)
        });
        site.upstream().release();
        held.into_iter().for_each(|mut it| _ = it.response());
        wait_for_exit(old);
        wait_until(&after, || spent(site, ["a", "b"]) == [25, 1].map(Some));
    }
}

#[test]
fn a_call_to_a_model_holds_and_is_charged_once_across_an_upgrade() {
    let (daemon, old) = Daemon::start_with(
        "limit_id_key $caller ip;
         limit_id_zone $caller zone=z:64k quota=1000/day unit=tokens;
         server {
             listen %address%;
             location / { limit_id zone=z; proxy_pass http://%upstream%; }
             location /limits/ { limit_id_api; }
         }",
    );
    let site = &daemon.site;
    let spent_and_held = || {
        let standing = site.send("/limits/zones/z/keys/ip:127.0.0.1").json();
        ["spent", "held"].map(|it| standing[it].clone())
    };
    site.upstream().reply_with(model::reply);
    let request = model::chat(serde_json::json!({"max_tokens": 596, "stream": true}));
    let mut call = site.begin_held(request.header("Hold", "all"));
    daemon.upgrade(old);
    daemon.drain(old, Signal::QUIT);
    assert_eq!(spent_and_held(), [0, 600]);
    site.upstream().release();
    assert_eq!(call.response().status, 200);
    drop(call);
    wait_for_exit(old);
    wait_until("the charge", || spent_and_held() == [17, 0]);
}

/// By rename, because a running nginx has the file mapped.
fn put_module(site: &Nginx, module: impl AsRef<std::path::Path>) {
    fs::copy(module, site.dir().join("next.so")).unwrap();
    fs::rename(
        site.dir().join("next.so"),
        site.dir()
            .join(Installation::get().module.file_name().unwrap()),
    )
    .unwrap();
}

#[test]
fn the_released_module_shares_a_store_with_this_one_and_hands_it_all_over() {
    let http = "limit_id_key $caller arg=k;
        limit_id_zone $caller zone=q:1m quota=2/30d state=q.state;
        limit_id_zone $caller zone=r:1m rate=1r/d state=r.state;
        limit_id_zone $caller zone=sq:1m quota=2/30d store=fleet;
        limit_id_zone $caller zone=sr:1m rate=1r/d store=fleet;
        limit_id_idempotency_zone $caller zone=i:1m state=i.state;
        limit_id_idempotency_zone $caller zone=si:1m store=fleet;
        server {
            listen %address%;
            proxy_set_header Connection close;
            location = /q { limit_id zone=q; empty_gif; }
            location = /r { limit_id zone=r burst=1 nodelay; empty_gif; }
            location = /sq { limit_id zone=sq; empty_gif; }
            location = /sr { limit_id zone=sr burst=1 nodelay; empty_gif; }
            location = /i { limit_id_idempotency zone=i; proxy_pass http://%upstream%; }
            location = /si { limit_id_idempotency zone=si; proxy_pass http://%upstream%; }
        }";
    let redis = Redis::start();
    let [mut site, peer] =
        [(); 2].map(|()| node(&format!("{} timeout=30s on_error=deny", redis.url()), http).start());
    site.stop();
    ["q", "r", "i"]
        .iter()
        .for_each(|name| _ = fs::remove_file(site.dir().join(format!("{name}.state"))));
    put_module(&site, std::env::var("LIMIT_ID_RELEASED").unwrap());
    let (daemon, old) = Daemon::start_in(site);
    let site = &daemon.site;
    let passed = |nginx: &Nginx, zone: &str, keys: &str| {
        nginx
            .connect()
            .count_status(200, (0..200).map(|n| format!("/{zone}?k={keys}{n}")))
    };
    let post = |zone: &str| {
        limit_id_tests::Request::post(&format!("/{zone}?k=a"), "order")
            .header("Idempotency-Key", "1")
    };
    site.wait_for_status("/sq?k=probe", 200);
    peer.wait_for_status("/sr?k=probe", 200);

    for zone in ["sq", "sr"] {
        assert_eq!(
            [site, &peer, site, &peer].map(|nginx| passed(nginx, zone, "shared")),
            [200, 200, 0, 0],
            "{zone}"
        );
    }
    assert_eq!(
        ["q", "r", "sq", "sr"].map(|zone| passed(site, zone, "kept")),
        [200; 4]
    );
    assert_eq!(
        [
            site.status(post("i")),
            site.status(post("si")),
            peer.status(post("si"))
        ],
        [200; 3]
    );

    put_module(site, &Installation::get().module);
    daemon.upgrade(old);
    daemon.drain(old, Signal::QUIT);
    site.wait_for_status("/sq?k=again", 200);
    assert_eq!(
        ["q", "r", "sq", "sr"].map(|zone| [(); 2].map(|()| passed(site, zone, "kept"))),
        [[200, 0]; 4]
    );
    assert_eq!([site.status(post("i")), site.status(post("si"))], [200; 2]);
    assert_eq!((site.upstream().count(), peer.upstream().count()), (2, 0));
}
