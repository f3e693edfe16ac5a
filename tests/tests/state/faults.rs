//! `state=` when the disk, the file or the configuration is not as it should be.

use limit_id_tests::{Config, Installation, Nginx, repository_root, wait_until};
use std::fs;
use std::io::{BufRead, BufReader};
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::time::{SystemTime, UNIX_EPOCH};

fn site(zone: &str) -> Config {
    Config::new(format!(
        "limit_id_key $caller arg=k;
         limit_id_zone $caller zone=z:1m {zone};
         server {{
             %listen%;
             location / {{ limit_id zone=z; empty_gif; }}
             location /limits/ {{ limit_id_api; }}
         }}"
    ))
}

/// A stopped nginx, whose file says that the key `a` is spent.
fn stopped() -> (Nginx, PathBuf) {
    let mut nginx = site("quota=1/1h state=z.state").start();
    assert_eq!(nginx.status("/?k=a"), 200);
    nginx.stop();
    let path = nginx.dir().join("z.state");
    (nginx, path)
}

fn set_aside(nginx: &Nginx) -> Vec<Vec<u8>> {
    let paths = fs::read_dir(nginx.dir())
        .unwrap()
        .map(|entry| entry.unwrap().path());
    paths
        .filter(|path| path.to_str().unwrap().contains(".damaged-"))
        .map(|path| fs::read(path).unwrap())
        .collect()
}

/// Writes the checksum that follows `bytes[section]`.
fn seal(bytes: &mut [u8], section: std::ops::Range<usize>) {
    let checksum = crc32fast::hash(&bytes[section.clone()]);
    bytes[section.end..][..4].copy_from_slice(&checksum.to_le_bytes());
}

#[test]
fn a_damaged_file_is_set_aside_and_logged_and_a_new_one_begins() {
    let damages: [fn(&mut Vec<u8>); 4] = [
        |bytes| bytes[90] ^= 1,
        |bytes| bytes.truncate(100),
        Vec::clear,
        |bytes| *bytes = b"some other file".into(),
    ];
    for damage in damages {
        let (mut nginx, path) = stopped();
        let mut bytes = fs::read(&path).unwrap();
        damage(&mut bytes);
        fs::write(&path, &bytes).unwrap();
        nginx.restart();
        assert!(nginx.wait_for_log("z.state.damaged-").contains("[error]"));
        assert_eq!(
            (nginx.status("/?k=a"), set_aside(&nginx)),
            (200, vec![bytes])
        );
        nginx.restart();
        assert_eq!(nginx.status("/?k=a"), 429);
    }
}

#[test]
fn a_config_test_leaves_the_files_alone() {
    let (nginx, path) = stopped();
    fs::write(&path, "damaged").unwrap();
    let mut test = Installation::get().command();
    let output = test
        .arg("-p")
        .arg(nginx.dir())
        .args(["-t", "-c", "nginx.conf", "-e", "stderr"])
        .output()
        .unwrap();
    assert!(output.status.success(), "{output:?}");
    assert_eq!(
        (
            fs::read_to_string(&path).unwrap().as_str(),
            set_aside(&nginx).len()
        ),
        ("damaged", 0)
    );
}

#[test]
fn a_file_of_a_newer_version_is_left_as_it_is() {
    let (mut nginx, path) = stopped();
    let mut bytes = fs::read(&path).unwrap();
    bytes[8] = 2;
    seal(&mut bytes, 0..12);
    fs::write(&path, &bytes).unwrap();
    nginx.restart();
    nginx.wait_for_log("format version 2");
    assert_eq!(nginx.statuses("/?k=a", 2), [200, 429]);
    nginx.stop();
    assert_eq!(
        (fs::read(&path).unwrap(), set_aside(&nginx).len()),
        (bytes, 0)
    );
}

#[test]
fn another_type_of_limit_or_another_secret_starts_afresh_and_says_so() {
    let with_secret = Config::new(
        "limit_id_secret secret;
         limit_id_zone $arg_k zone=z:1m quota=1/1h state=z.state;
         server { %listen%; location / { limit_id zone=z; empty_gif; } }",
    );
    let with_secret = with_secret.file("secret", "0123456789abcdef");
    for (config, words) in [
        (site("rate=1r/h state=z.state"), "another type of limit"),
        (with_secret, "another secret"),
    ] {
        let (mut nginx, _) = stopped();
        nginx.restart_with(config);
        nginx.wait_for_log(words);
        assert_eq!(nginx.status("/?k=a"), 200);
        nginx.restart();
        assert_eq!(nginx.status("/?k=a"), 429);
    }
}

#[test]
fn a_rate_drains_for_as_long_as_nginx_was_down() {
    let mut nginx = site("rate=1r/h state=z.state").start();
    assert_eq!(nginx.status("/?k=a"), 200);
    nginx.stop();
    let path = nginx.dir().join("z.state");
    let mut bytes = fs::read(&path).unwrap();
    let half_an_hour_ago = SystemTime::now()
        .duration_since(UNIX_EPOCH)
        .unwrap()
        .as_millis() as u64
        - 1_800_000;
    bytes[20..28].copy_from_slice(&half_an_hour_ago.to_le_bytes());
    seal(&mut bytes, 16..68);
    fs::write(&path, bytes).unwrap();
    nginx.restart();
    limit_id_tests::assert_counts_down_from(1800, nginx.send("/?k=a").number("Retry-After"));
}

/// `tests/fixtures/README.md` says what the files hold.
#[test]
fn version_1_files_still_load() {
    let mut nginx = Nginx::start("server { %listen%; }");
    for name in ["rates-v1.state", "quotas-v1.state"] {
        fs::copy(
            repository_root().join("tests/fixtures").join(name),
            nginx.dir().join(name),
        )
        .unwrap();
    }
    nginx.restart_with(
        "limit_id_key $caller $arg_user authorization ip;
         limit_id_zone $caller zone=rates:64k rate=1r/10y state=rates-v1.state;
         limit_id_zone $caller zone=quotas:64k quota=9/10y state=quotas-v1.state;
         server { %listen%; location / { limit_id_api; } }",
    );
    for zone in ["rates", "quotas"] {
        let spent = [
            "user:alice",
            "a-token-of-more-than-sixteen-bytes",
            "127.0.0.1",
            "user:bob",
        ]
        .map(|key| {
            nginx
                .send(limit_id_tests::Request::post(
                    &format!("/zones/{zone}/lookup"),
                    key,
                ))
                .json()["spent"]
                .take()
        });
        assert_eq!(spent, [1, 2, 3, 0], "{zone}");
    }
}

#[test]
fn in_a_namespace_a_full_disk_is_logged_and_stops_neither_traffic_nor_a_start_and_the_last_good_file_stays()
 {
    limit_id_tests::require_namespaces();
    // A small file system that only this process has mounted, and that ends with its input.
    let mount_point = tempfile::tempdir().unwrap();
    let script = r#"mount -t tmpfs -o size=64k tmpfs "$0" && echo mounted && read -r _"#;
    let mut holder = Command::new("unshare");
    holder
        .args(["--map-root-user", "--mount", "sh", "-c", script])
        .arg(mount_point.path());
    let mut holder = holder
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    BufReader::new(holder.stdout.take().unwrap())
        .lines()
        .next()
        .expect("unshare needs user namespaces")
        .unwrap();
    let disk = PathBuf::from(format!(
        "/proc/{}/root{}",
        holder.id(),
        mount_point.path().display()
    ));
    let same_user = if rustix::process::geteuid().is_root() {
        "user root;"
    } else {
        ""
    };

    let mut nginx = site(&format!("quota=1/1h state={}/z", disk.display()))
        .main(same_user)
        .start();
    assert_eq!(nginx.status("/?k=before"), 200);
    nginx.restart();
    // A save that is under way would free some room as it ends.
    wait_until("the first save", || {
        nginx.send("/limits/zones").json()["state_files"][0]["saved_at"].is_string()
    });
    fs::write(disk.join("filler"), vec![1; 1 << 20]).unwrap_err();
    let good = fs::read(disk.join("z")).unwrap();
    assert_eq!(nginx.statuses("/?k=during", 2), [200, 429]);
    assert!(
        nginx
            .wait_for_log("No space left on device")
            .contains("[error]")
    );
    assert_ne!(
        nginx.send("/limits/zones").json()["state_files"][0]["failures"],
        0
    );

    nginx.restart();
    assert_eq!(fs::read(disk.join("z")).unwrap(), good);
    assert_eq!(
        [nginx.status("/?k=before"), nginx.status("/?k=after")],
        [429, 200]
    );
    fs::remove_file(disk.join("filler")).unwrap();
    wait_until("a save", || fs::read(disk.join("z")).unwrap() != good);
    nginx.kill();
    nginx.restart();
    assert_eq!(nginx.status("/?k=after"), 429);

    nginx.stop();
    drop(holder.stdin.take());
    holder.wait().unwrap();
}

#[test]
fn a_path_that_cannot_be_written_fails_the_config_test() {
    for (state, words) in [
        ("state=/z.state", ["\"/z.state\"", "cannot write"]),
        (
            "state=no/such/directory",
            ["no/such/directory", "No such file"],
        ),
        ("state=nginx.conf/z", ["nginx.conf/z", "Not a directory"]),
        ("state=logs", ["logs", "not a regular file"]),
        ("state=z.tmp", ["state=z.tmp", "end in .tmp"]),
        ("state=", ["state=", "expected a file"]),
        ("state=$host", ["state=$host", "expected a file"]),
    ] {
        site(&format!("quota=1/1h {state}")).assert_refused(&words);
    }
    let twice = "limit_id_zone a zone=a:64k rate=1r/s state=z; limit_id_zone b zone=b:64k rate=1r/s state=%dir%/./z;";
    Config::new(twice).assert_refused(&["state=", "already"]);
}

#[test]
fn a_reload_that_fails_leaves_the_running_config_saving() {
    let mut nginx = site("quota=1/1h state=z.state").start();
    nginx.allow_fault("no/such/directory");
    let broken =
        "quota=1/1h state=z.state; limit_id_zone a zone=a:64k rate=1r/s state=no/such/directory";
    assert!(!nginx.try_reload_with(site(broken)));
    assert_eq!(nginx.status("/?k=a"), 200);
    nginx.restart();
    assert_eq!(nginx.status("/?k=a"), 429);
}

#[test]
fn a_link_in_place_of_a_draft_is_not_followed_by_the_master() {
    let (mut nginx, path) = stopped();
    let other = nginx.dir().join("other");
    fs::write(&other, "kept").unwrap();
    std::os::unix::fs::symlink(&other, path.with_extension("state.tmp")).unwrap();
    nginx.restart();
    nginx.wait_for_log("cannot save the state file");
    assert_eq!(nginx.status("/?k=a"), 429);
    nginx.stop();
    assert_eq!(fs::read_to_string(other).unwrap(), "kept");
}
