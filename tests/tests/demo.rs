//! `scripts/run` serves a config, and the `curl` lines that it prints do what it says.

use std::fs::{self, Permissions};
use std::io::{BufRead, BufReader};
use std::net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};

use limit_id_tests::body::FORM;
use limit_id_tests::{
    Connection, Http3, Installation, Port, Request, Signal, repository_root, wait_for,
};
use rustix::process::{Pid, kill_process_group};
use tempfile::TempDir;

/// Links to the repository, in which `target/nginx/` holds the nginx and the module under test.
struct Checkout(TempDir);

impl Checkout {
    fn new() -> Self {
        let root = TempDir::with_prefix("limit-id-checkout-").unwrap();
        // Workers that root starts run as nobody, and their files are below it.
        fs::set_permissions(&root, Permissions::from_mode(0o755)).unwrap();
        fs::create_dir_all(root.path().join("target/nginx")).unwrap();
        fs::create_dir(root.path().join("tmp")).unwrap();
        for (link, target) in [
            ("scripts", &repository_root().join("scripts")),
            ("nginx-conf", &repository_root().join("nginx-conf")),
            ("target/nginx/nginx", &Installation::get().nginx),
            (
                "target/nginx/ngx_http_limit_id_module.so",
                &Installation::get().module,
            ),
        ] {
            symlink(target, root.path().join(link)).unwrap();
        }
        Self(root)
    }

    fn run_script(&self, port: u16, upstream_port: u16) -> Command {
        let mut command = Command::new(self.0.path().join("scripts/run"));
        command
            .args(["--no-build", "--port", &port.to_string()])
            .args(["--upstream-port", &upstream_port.to_string()])
            .env("TMPDIR", self.0.path().join("tmp"))
            .current_dir(&self.0);
        command
    }

    /// The one that the running script has made.
    fn certificate(&self) -> PathBuf {
        self.0
            .path()
            .join("tmp")
            .read_dir()
            .unwrap()
            .next()
            .unwrap()
            .unwrap()
            .path()
            .join("tls.pem")
    }
}

/// `scripts/run` in a process group of its own, as a shell would start it.
struct Run {
    script: Child,
    port: Port,
    _upstream_port: Port,
    curl_lines: Vec<String>,
    checkout: Checkout,
}

impl Run {
    fn start(arguments: &[&str]) -> Self {
        let (checkout, port, upstream_port) = (Checkout::new(), Port::reserve(), Port::reserve());
        let mut script = checkout
            .run_script(port.number(), upstream_port.number())
            .args(arguments)
            .process_group(0)
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let curl_lines: Vec<_> = BufReader::new(script.stdout.take().unwrap())
            .lines()
            .map(Result::unwrap)
            .take_while(|line| !line.starts_with("Serving"))
            .filter(|line| line.starts_with("  curl "))
            .collect();
        assert!(
            !curl_lines.is_empty(),
            "scripts/run {arguments:?} did not start"
        );
        Self {
            script,
            port,
            _upstream_port: upstream_port,
            curl_lines,
            checkout,
        }
    }

    /// Runs the `index`th printed line, and gives what it wrote to both streams.
    fn curl(&self, index: usize) -> String {
        let line = &self.curl_lines[index];
        let output = Command::new("sh")
            .args(["-c", &format!("{line} 2>&1")])
            .env("no_proxy", "*")
            .output()
            .unwrap();
        let text = String::from_utf8(output.stdout).unwrap();
        assert!(output.status.success(), "{line}: {text}");
        text
    }

    fn press_ctrl_c(&self) {
        kill_process_group(Pid::from_child(&self.script), Signal::INT).unwrap();
    }
}

impl Drop for Run {
    fn drop(&mut self) {
        if self.script.try_wait().unwrap().is_none() {
            self.press_ctrl_c();
            self.script.wait().unwrap();
        }
    }
}

const GREETING: &str = "Hello from the application.";

#[test]
fn the_demo_refuses_a_burst_and_curl_waits_it_out() {
    let demo = Run::start(&[]);
    let burst = demo.curl(0);
    assert_eq!(burst.matches(GREETING).count(), 3, "{burst}");
    assert!(
        burst.contains(r#""violated-policies":["burst"]"#),
        "{burst}"
    );

    let retried = demo.curl(1);
    assert!(
        retried.contains("error: 429") && retried.contains(GREETING),
        "{retried}"
    );
}

#[test]
fn the_demo_refuses_a_spent_day_to_that_key_alone() {
    let demo = Run::start(&[]);
    // Twice, in case midnight falls within the first.
    let day = demo.curl(2) + &demo.curl(2);
    assert!(
        day.contains(GREETING) && day.contains("X-RateLimit-Name: daily"),
        "{day}"
    );
    assert!(demo.curl(3).contains(GREETING));
}

#[test]
fn the_demo_serves_the_status_page_with_its_refusals() {
    let demo = Run::start(&[]);
    demo.curl(0);
    let get = |path: &str| Connection::open(demo.port.address()).send(path);
    assert!(
        get("/limits/")
            .text()
            .contains("<title>limit_id status</title>")
    );
    assert_eq!(get("/limits/zones/burst").json()["requests"]["rejected"], 2);
}

#[test]
fn the_demo_replays_an_order() {
    let demo = Run::start(&[]);
    let [first, second] = [4, 4].map(|index| demo.curl(index));
    assert!(
        first.contains("Created order") && !first.contains("Idempotent-Replayed"),
        "{first}"
    );
    assert!(second.contains("Idempotent-Replayed: true"), "{second}");
    assert_eq!(second.lines().last(), first.lines().last());
}

#[test]
#[ignore = "needs an nginx with HTTP/3"]
fn the_demo_and_signup_are_served_with_one_budget_over_every_version_of_http() {
    for (config, path) in [
        ("nginx-conf/demo.conf", "/burst"),
        ("nginx-conf/signup.conf", "/signup"),
    ] {
        let (run, body) = (Run::start(&[config]), "email=sam@gmail.com");
        let (tls, certificate) = (
            SocketAddr::from(([127, 0, 0, 2], run.port.number())),
            run.checkout.certificate(),
        );
        let http3 = Http3::open(Ipv4Addr::LOCALHOST, tls, &certificate);
        let curl = |origin: String| {
            let mut curl = Command::new("curl");
            curl.args([
                "--noproxy",
                "*",
                "-sS",
                "-o",
                "/dev/null",
                "-w",
                "%{http_version} %{http_code}",
                "-d",
                body,
            ]);
            String::from_utf8(
                curl.arg("--cacert")
                    .arg(&certificate)
                    .arg(origin + path)
                    .output()
                    .unwrap()
                    .stdout,
            )
            .unwrap()
        };
        let over_each = || {
            let over_http3 = format!(
                "3 {}",
                http3
                    .send(Request::post(path, body).header("Content-Type", FORM))
                    .status
            );
            [
                curl(format!("http://{}", run.port.address())),
                curl(format!("https://{tls}")),
                over_http3,
            ]
        };
        assert_eq!(over_each(), ["1.1 200", "2 200", "3 200"], "{config}");
        assert_eq!(over_each(), ["1.1 429", "2 429", "3 429"], "{config}");
    }
}

#[test]
fn ctrl_c_stops_the_demo() {
    let mut demo = Run::start(&[]);
    demo.press_ctrl_c();
    assert!(wait_for("the script to end", || demo.script.try_wait().unwrap()).success());
    assert!(TcpStream::connect(demo.port.address()).is_err());
}

#[test]
fn every_config_runs_as_it_is_and_answers_its_curl_lines() {
    for entry in repository_root().join("nginx-conf").read_dir().unwrap() {
        let path = entry.unwrap().path();
        if path
            .extension()
            .is_some_and(|extension| extension == "conf")
            && !path.ends_with("demo.conf")
        {
            let example = Run::start(&[path.to_str().unwrap()]);
            for (index, line) in example.curl_lines.iter().enumerate() {
                let output = example.curl(index);
                // nginx's own error pages are the only HTML here.
                assert!(
                    !output.is_empty() && !output.contains("<html>"),
                    "{line}: {output}"
                );
            }
        }
    }
}

#[test]
fn a_taken_port_is_reported_with_a_way_out() {
    let (taken, upstream_port) = (TcpListener::bind("127.0.0.1:0").unwrap(), Port::reserve());
    let output = Checkout::new()
        .run_script(taken.local_addr().unwrap().port(), upstream_port.number())
        .output()
        .unwrap();
    let message = String::from_utf8(output.stderr).unwrap();
    assert!(!output.status.success());
    assert!(
        message.contains("Address already in use") && message.contains("--port"),
        "{message}"
    );
}
