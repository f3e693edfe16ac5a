//! The metrics and their JSON form, also as Prometheus itself reads them.

use limit_id_tests::redis::node;
use limit_id_tests::{
    Config, Connection, Nginx, Port, body, in_parallel, repository_root, wait_for, wait_until,
};
use serde_json::json;
use std::fs::{self, File};
use std::net::TcpStream;
use std::process::{Child, Command, Stdio};

fn site(zone: &str, limit: &str) -> Config {
    Config::new(format!(
        "limit_id_key $caller arg=k;
         limit_id_zone $caller {zone};
         server {{
             %listen%;
             location / {{ limit_id zone=z {limit}; empty_gif; }}
             location /limits/ {{ limit_id_api; }}
         }}"
    ))
}

fn metric(nginx: &Nginx, series: &str) -> u64 {
    let response = nginx.send("/limits/metrics");
    let value = response
        .text()
        .lines()
        .find_map(|line| line.strip_prefix(series)?.strip_prefix(' '));
    value.expect(series).parse().unwrap()
}

fn requests(nginx: &Nginx, result: &str) -> u64 {
    metric(
        nginx,
        &format!("limit_id_requests_total{{zone=\"z\",result=\"{result}\"}}"),
    )
}

#[track_caller]
fn promtool(arguments: &[&str], input: impl Into<Stdio>) {
    let mut command = Command::new("promtool");
    let output = command
        .args(arguments)
        .stdin(input)
        .output()
        .expect("promtool is missing: install prometheus");
    assert!(
        output.status.success(),
        "{}",
        String::from_utf8_lossy(&[output.stdout, output.stderr].concat())
    );
}

#[test]
fn counters_are_exact_across_workers_reloads_and_a_resize() {
    let sized = |size| site(&format!("zone=z:{size} quota=300/1h"), "").workers(4);
    let mut nginx = sized("64k").start();
    for (round, size) in [(1, "64k"), (2, "1m"), (3, "1m")] {
        in_parallel(16, |_| {
            nginx.connect().count_status(200, (0..50).map(|_| "/?k=a"))
        });
        nginx.reload_with(sized(size));
        assert_eq!(
            [requests(&nginx, "passed"), requests(&nginx, "rejected")],
            [300, round * 800 - 300]
        );
    }
    assert_eq!(
        nginx.send("/limits/zones").json()["zones"][0]["most_refused"][0]["refused"],
        2100
    );
}

#[test]
fn delays_and_dry_runs_have_results_of_their_own() {
    let nginx = site("zone=z:64k rate=1r/h", "burst=2 dry_run").start();
    assert_eq!(nginx.statuses("/?k=a", 6), [200; 6]);
    let mut zone = nginx.send("/limits/zones").json()["zones"][0].take();
    assert_eq!(zone["most_refused"].take()[0]["refused"], 3);
    assert_eq!(
        zone["keys"]["capacity"].take(),
        metric(&nginx, "limit_id_keys_capacity{zone=\"z\"}")
    );
    assert!(zone["since"].take().as_str() > Some("2020"));
    let delays = zone["delay_seconds"].take();
    assert_eq!(delays["delayed"], 0.0);
    assert!((10_000.0..=10_800.0).contains(&delays["delayed_dry_run"].as_f64().unwrap()));
    let expected = json!({
        "name": "z", "type": "rate", "scope": "source", "limit": "1r/h", "unit": "requests", "store": null,
        "dry_run": true, "enforced": false, "most_refused": null, "llm": null, "queue": null, "bans": null, "values": null,
        "usage_reads": null, "warn": null, "anchor": null,
        "overrides": null, "report": null, "sliding": false, "on_full": "evict", "shared_id": null,
        "rejected_for": {"no_room": 0, "no_store": 0, "blocked": 0, "bad_request": 0, "error": 0},
        "dry_run_queue": null, "since": null, "delay_seconds": null,
        "requests": {"passed": 1, "delayed": 0, "rejected": 0, "delayed_dry_run": 2, "rejected_dry_run": 3},
        "keys": {"live": 1, "capacity": null, "forgotten": 0},
    });
    assert_eq!(zone, expected);
}

#[test]
fn keys_stop_counting_as_live_once_they_expire() {
    let nginx = site("zone=z:1m quota=1/1s", "").start();
    assert_eq!(
        nginx
            .connect()
            .count_status(200, (0..200).map(|n| format!("/?k={n}"))),
        200
    );
    // Their second, and then 5 more.
    limit_id_tests::wait_within(6, "the keys to be swept", || {
        metric(&nginx, "limit_id_keys{zone=\"z\"}") == 0
    });
}

#[test]
fn a_flood_of_keys_shows_as_forgotten_keys_and_adds_no_series() {
    let nginx = site("zone=z:32k quota=1/1h", "").start();
    let series = || nginx.send("/limits/metrics").text().lines().count();
    let before = series();
    nginx
        .connect()
        .count_status(200, (0..6000).map(|n| format!("/?k={}", n / 2)));
    let [live, capacity, forgotten] = ["keys", "keys_capacity", "forgotten_keys_total"]
        .map(|name| metric(&nginx, &format!("limit_id_{name}{{zone=\"z\"}}")));
    assert_eq!((live, live + forgotten, series()), (capacity, 3000, before));
}

#[test]
fn a_scrape_does_not_walk_the_zone() {
    let nginx = site("zone=z:1024m quota=1/1h", "").start();
    assert!(metric(&nginx, "limit_id_keys_capacity{zone=\"z\"}") > 65_000_000);
    assert_eq!(nginx.status("/limits/zones"), 200);
    // Reading a page of shared memory maps it.
    let status = fs::read_to_string(format!("/proc/{}/status", nginx.worker_pids()[0])).unwrap();
    let mapped = status
        .lines()
        .find_map(|line| line.strip_prefix("RssShmem:"))
        .unwrap();
    assert!(
        mapped.trim_end_matches("kB").trim().parse::<u64>().unwrap() < 10_000,
        "{mapped}"
    );
}

#[test]
fn promtool_accepts_every_metric_and_the_alert_rules_of_the_manual() {
    let store = Port::reserve();
    let nginx = Config::new(format!(
        "limit_id_secret secret;
         limit_id_store fleet redis://{};
         limit_id_key $caller authorization ip confirm=64k state=confirmed.state;
         limit_id_zone $caller 'zone=odd{{name}}:64k' rate=1r/s state=rate.state;
         limit_id_zone $caller zone=stored:64k quota=1/day store=fleet report_size=64k ban=1h distinct=$uri;
         limit_id_key $token authorization ip;
         limit_id_zone $token zone=bounded:64k rate=1r/s;
         limit_id_idempotency_zone $caller zone=orders:1m;
         server {{ %listen%; location / {{ limit_id_api; }} }}",
        store.address()
    ))
    .file("secret", "0123456789abcdef")
    .start();
    let metrics = nginx.send("/metrics");
    assert_eq!(
        metrics.header("Content-Type"),
        Some("text/plain; version=0.0.4; charset=utf-8")
    );
    let path = nginx.dir().join("checked");
    fs::write(&path, &metrics.body).unwrap();
    promtool(&["check", "metrics"], File::open(&path).unwrap());

    let manual = |page| fs::read_to_string(repository_root().join("docs").join(page)).unwrap();
    let (operations, api) = (manual("operations.md"), manual("api.md"));
    let rules = operations
        .split_once("```yaml\n")
        .unwrap()
        .1
        .split_once("```")
        .unwrap()
        .0;
    fs::write(&path, rules).unwrap();
    promtool(&["check", "rules", path.to_str().unwrap()], Stdio::null());

    let families: Vec<_> = metrics
        .text()
        .lines()
        .filter_map(|line| line.strip_prefix("# TYPE ")?.split(' ').next())
        .collect();
    for name in rules
        .split(|c: char| !c.is_ascii_lowercase() && c != '_')
        .filter(|word| word.starts_with("limit_id_"))
    {
        assert!(
            families.contains(&name),
            "an alert rule reads {name}, which is no metric"
        );
    }
    families.iter().for_each(|name| {
        assert!(
            api.contains(&format!("`{name}`")),
            "{name} is not in docs/api.md"
        )
    });
}

struct Prometheus(Child);

impl Drop for Prometheus {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

#[test]
fn prometheus_scrapes_the_counters_and_answers_each_query_of_the_dashboard() {
    let scrape = "scrape_configs:
      - {job_name: nginx, scrape_interval: 1s, metrics_path: /limits/metrics, static_configs: [targets: ['%address%']]}";
    let http = "limit_id_zone $arg_k zone=z:64k quota=2/1h ban=1h report_size=64k state=z.state;
                limit_id_zone $arg_k zone=stored:64k quota=2/1h store=fleet;
                limit_id_zone all zone=tokens:64k quota=99/1h unit=tokens;
                limit_id_zone all zone=dollars:64k quota=99/1h unit=usd;
                limit_id_zone all zone=slots:1m concurrent=1;
                limit_id_idempotency_zone $arg_k zone=orders:1m;
                limit_id_llm prices=prices.json;
                server {
                    %listen%;
                    location / { limit_id zone=z; limit_id zone=slots queue=1s; empty_gif; }
                    location /limits/ { limit_id_api; }
                }";
    let (no_store, prices) = (
        Port::reserve(),
        r#"{"default": {"input_cost_per_token": 1, "output_cost_per_token": 1}}"#,
    );
    let config = node(&format!("redis://{}", no_store.address()), http).file("prices.json", prices);
    let nginx = config.file("prometheus.yml", scrape).start();
    assert_eq!(nginx.statuses("/?k=a", 5), [200, 200, 429, 429, 429]);
    let port = Port::reserve();
    let mut command = Command::new("prometheus");
    command
        .arg("--config.file=prometheus.yml")
        .arg("--storage.tsdb.path=tsdb");
    command
        .arg(format!("--web.listen-address={}", port.address()))
        .current_dir(nginx.dir())
        .stderr(Stdio::null());
    let _prometheus = Prometheus(command.spawn().expect("prometheus is missing"));

    wait_until("Prometheus to listen", || {
        TcpStream::connect(port.address()).is_ok()
    });
    let first_value = |query: &str| {
        let request = body::form(
            "/api/v1/query",
            format!("query={}", query.replace('+', "%2B")),
        );
        wait_for(&format!("a result of {query}"), || {
            let response = Some(Connection::open(port.address()).send(&request))
                .filter(|it| it.status != 503)?;
            assert_eq!(response.status, 200, "{query}: {}", response.text());
            response.json().pointer("/data/result/0/value/1").cloned()
        })
    };
    assert_eq!(
        first_value(r#"limit_id_requests_total{zone="z",result="rejected"}"#),
        "3"
    );

    let dashboard =
        fs::read_to_string(repository_root().join("docs/grafana-dashboard.json")).unwrap();
    let dashboard: serde_json::Value = serde_json::from_str(&dashboard).unwrap();
    let targets = dashboard["panels"]
        .as_array()
        .unwrap()
        .iter()
        .flat_map(|it| it["targets"].as_array().unwrap());
    let filled = |target: &serde_json::Value| {
        target["expr"]
            .as_str()
            .unwrap()
            .replace("$__rate_interval", "1m")
            .replace("$zone", ".*")
            .replace("$instance", ".*")
    };
    assert!(
        targets
            .filter(|target| first_value(&filled(target)).is_string())
            .count()
            > 10
    );
}
