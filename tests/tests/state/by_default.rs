//! What is kept with no line asking for it, and `limit_id_state_path`.

use limit_id_tests::{Config, Nginx, Request, wait_until};
use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, symlink};

fn site(lines: &str) -> Config {
    Config::new(format!(
        "limit_id_key $caller $arg_k;
         {lines}
         server {{
             %listen%;
             location / {{ limit_id zone=z; empty_gif; }}
             location /limits/ {{ limit_id_api write=on; }}
         }}"
    ))
}

fn monthly(more: &str) -> Config {
    site(&format!(
        "limit_id_zone $caller zone=z:64k quota=2/month {more}"
    ))
}

/// Without the ending that tells nginx instances apart, and without the files beside them.
fn files(nginx: &Nginx, directory: &str) -> Vec<String> {
    let entries = fs::read_dir(nginx.dir().join(directory))
        .into_iter()
        .flatten();
    let name = |entry: std::io::Result<fs::DirEntry>| {
        let name = entry.ok()?.file_name().into_string().ok()?;
        let (zone, rest) = name.rsplit_once('@')?;
        (!name.ends_with(".owner") && !name.ends_with(".tmp"))
            .then(|| format!("{zone}{}", &rest[8..]))
    };
    let mut names = Vec::from_iter(entries.filter_map(name));
    names.sort();
    names
}

fn block(nginx: &Nginx, name: &str) -> serde_json::Value {
    let path = format!("/limits/zones/z/keys/user:{name}/override");
    nginx
        .send(Request::new("PUT", &path).body(r#"{"limit": "blocked"}"#))
        .json()
}

#[test]
fn a_restart_keeps_a_spent_quota_and_a_block() {
    let mut nginx = monthly(";").start();
    assert_eq!(nginx.statuses("/?k=a", 3), [200, 200, 429]);
    assert_eq!(nginx.status("/?k=b"), 200);
    assert!(block(&nginx, "b")["warning"].is_null());
    nginx.restart();
    assert_eq!([nginx.status("/?k=a"), nginx.status("/?k=b")], [429, 403]);
    assert_eq!(files(&nginx, "limit_id"), ["z", "z.overrides"]);
}

#[test]
fn so_it_does_with_plans_long_rates_bans_and_blocks_on_any_zone() {
    let plan = "map $arg_plan $plan { default 1/day; }";
    for limit in [
        "rate=1r/h",
        "quota=$plan",
        "quota=1/2m sliding",
        "rate=1r/s ban=1h",
    ] {
        let mut nginx = site(&format!("{plan} limit_id_zone $caller zone=z:64k {limit};")).start();
        nginx.exhaust("/?k=a");
        nginx.restart();
        assert!(nginx.send("/?k=a").number("Retry-After") > 0, "{limit}");
    }
    let mut nginx = site("limit_id_zone $caller zone=z:64k concurrent=1;").start();
    block(&nginx, "b");
    nginx.restart();
    assert_eq!(nginx.status("/?k=b"), 403);
}

#[test]
fn a_restart_keeps_what_was_spent_under_a_longer_override() {
    let mut nginx = site("limit_id_zone $caller zone=z:64k quota=9/second;").start();
    let path = "/limits/zones/z/keys/user:a/override";
    assert_eq!(
        nginx.status(Request::new("PUT", path).body(r#"{"limit": "1/1h"}"#)),
        200
    );
    assert_eq!(nginx.status("/?k=a"), 200);
    nginx.restart();
    assert_eq!(nginx.status("/?k=a"), 429);
}

#[test]
fn a_restart_keeps_accepted_credentials_and_records() {
    let mut nginx = Nginx::start(
        "limit_id_key $caller authorization ip confirm=64k;
         limit_id_idempotency_zone $caller zone=orders:1m;
         server {
             %listen%;
             location / { limit_id_confirm $caller; limit_id_idempotency zone=orders; proxy_pass http://%upstream%; }
             location /label { return 200 $caller; }
         }",
    );
    let order = Request::post("/", "x")
        .bearer("real")
        .header("Idempotency-Key", "1");
    assert_eq!(nginx.status(Request::get("/").bearer("real")), 200);
    assert_eq!(nginx.status(&order), 200);
    nginx.restart();
    assert!(
        nginx
            .send(Request::get("/label").bearer("real"))
            .text()
            .starts_with("hash:")
    );
    assert_eq!((nginx.status(&order), nginx.upstream().count()), (200, 2));
}

#[test]
fn a_config_with_nothing_to_keep_makes_no_file_and_no_process() {
    let mut nginx = Nginx::start(
        "limit_id_zone $binary_remote_addr zone=z:64k rate=1r/m;
         limit_id_zone $binary_remote_addr zone=c:64k concurrent=1;
         server { %listen%; location / { limit_id zone=z; limit_id zone=c; empty_gif; } }",
    );
    assert_eq!(nginx.statuses("/", 2), [200, 429]);
    nginx.stop();
    assert!(!nginx.error_log().contains("cache manager"));
    assert!(!nginx.dir().join("limit_id").exists());
}

#[test]
fn off_keeps_it_in_memory_alone() {
    for line in ["state=off;", "; limit_id_state_path off;"] {
        let mut nginx = monthly(line).start();
        nginx.exhaust("/?k=a");
        assert!(
            block(&nginx, "b")["warning"]
                .to_string()
                .contains("A restart")
        );
        nginx.restart();
        assert_eq!([nginx.status("/?k=a"), nginx.status("/?k=b")], [200, 200]);
        assert!(!nginx.dir().join("limit_id").exists() && !nginx.dir().join("off").exists());
    }
}

#[test]
fn another_directory_can_be_named_and_must_work() {
    let mut nginx = monthly("; limit_id_state_path kept;").start();
    nginx.exhaust("/?k=a");
    nginx.restart();
    assert_eq!(
        (nginx.status("/?k=a"), files(&nginx, "kept")),
        (429, vec!["z".to_owned()])
    );
    monthly("; limit_id_state_path no/such/parent;")
        .assert_refused(&["cannot write", "no/such/parent"]);
    monthly("; limit_id_state_path $dir;").assert_refused(&["$dir", "without variables"]);
    monthly("; limit_id_state_path a; limit_id_state_path b;").assert_refused(&["duplicate"]);
}

#[test]
fn a_default_that_others_could_write_is_not_used_and_everything_says_so() {
    for is_link in [false, true] {
        let mut nginx = monthly(";").start();
        nginx.exhaust("/?k=a");
        nginx.stop();
        let directory = nginx.dir().join("limit_id");
        if is_link {
            fs::rename(&directory, nginx.dir().join("elsewhere")).unwrap();
            symlink("elsewhere", &directory).unwrap();
        } else {
            fs::set_permissions(&directory, Permissions::from_mode(0o770)).unwrap();
        }
        nginx.restart();
        assert_eq!(nginx.status("/?k=a"), 200);
        let words = "a restart will lose what is kept for z, z/overrides";
        nginx.wait_for_log(words);
        let figures = nginx.send("/limits/zones").json();
        assert!(
            figures["state_files"][0]["fault"]
                .to_string()
                .contains(words)
        );
        let metrics = nginx.send("/limits/metrics");
        assert!(
            metrics
                .text()
                .contains("limit_id_state_at_risk{zone=\"z\"} 1")
        );
        assert!(
            block(&nginx, "b")["warning"]
                .to_string()
                .contains("A restart")
        );
    }
    let output = monthly(";").file("limit_id", "in the way").check().unwrap();
    assert!(
        output.contains("[warn]") && output.contains("it is not a directory"),
        "{output}"
    );
}

#[test]
fn two_configs_never_share_a_file() {
    let mut first = monthly(";").start();
    first.exhaust("/?k=a");
    first.stop();
    let shared = first.dir().join("limit_id");
    let mut second = monthly(&format!("; limit_id_state_path {};", shared.display())).start();
    assert_eq!(second.status("/?k=a"), 200);
    second.stop();
    first.restart();
    assert_eq!(first.status("/?k=a"), 429);
    assert_eq!(files(&first, "limit_id"), ["z", "z"]);
}

#[test]
fn the_file_of_a_zone_that_has_left_goes_once_all_in_it_has_expired() {
    let with = |zones: &[&str]| {
        let each = |line: fn(&&str) -> String| String::from_iter(zones.iter().map(line));
        Config::new(format!(
            "map $arg_plan $short {{ default 1/3s; }} map $arg_plan $long {{ default 1/day; }}
             limit_id_zone all zone=stays:64k quota=9/day; {}
             server {{ %listen%; location / {{ limit_id zone=stays; {} empty_gif; }} }}",
            each(|zone| format!("limit_id_zone all zone={zone}:64k quota=${zone};")),
            each(|zone| format!("limit_id zone={zone};")),
        ))
    };
    let mut nginx = with(&["long", "short"]).start();
    assert_eq!(nginx.status("/"), 200);
    let mut entries = fs::read_dir(nginx.dir().join("limit_id")).unwrap();
    let name = entries
        .next()
        .unwrap()
        .unwrap()
        .file_name()
        .into_string()
        .unwrap();
    let copy = format!(
        "limit_id/short{}.bak",
        &name[name.find('@').unwrap()..][..9]
    );
    nginx.stop();
    fs::copy(
        nginx.dir().join(copy.trim_end_matches(".bak")),
        nginx.dir().join(copy),
    )
    .unwrap();
    nginx.restart_with(with(&[]));
    wait_until("the file to go", || {
        files(&nginx, "limit_id") == ["long", "short.bak", "stays"]
    });
    nginx.restart_with(with(&["long"]));
    assert_eq!(nginx.status("/"), 429);
}
