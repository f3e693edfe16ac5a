//! Headless Chromium, driven over WebDriver. `chromedriver` must be on the PATH.

use std::net::TcpStream;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};

use rustix::process::{Pid, Signal, geteuid, kill_process_group};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::{Connection, Port, Request, wait_for, wait_until};

const FLAGS: [&str; 9] = [
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-dev-shm-usage",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1, EXCLUDE localhost",
];

/// Dropping it ends the driver and the browser.
pub struct Browser {
    driver: Child,
    port: Port,
    session: String,
    home: TempDir,
}

impl Browser {
    pub fn start() -> Self {
        let (port, home) = (Port::reserve(), TempDir::with_prefix("limit-id-browser-").unwrap());
        let driver = Command::new("chromedriver")
            .arg(format!("--port={}", port.number()))
            .envs([("HOME", home.path()), ("TMPDIR", home.path())])
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .process_group(0)
            .spawn()
            .expect("chromedriver is missing: install chromium and chromium-driver");
        let mut browser = Self { driver, port, session: String::new(), home };
        wait_until("chromedriver to listen", || TcpStream::connect(browser.port.address()).is_ok());

        let mut flags = FLAGS.map(String::from).to_vec();
        flags.push(format!("--user-data-dir={}/profile", browser.home.path().display()));
        if geteuid().is_root() {
            flags.push("--no-sandbox".into());
        }
        let options = json!({"goog:chromeOptions": {"args": flags}, "goog:loggingPrefs": {"browser": "WARNING"}});
        let session = browser.command("", json!({"capabilities": {"alwaysMatch": options}}));
        browser.session = format!("/{}", session["sessionId"].as_str().unwrap());
        browser
    }

    pub fn open(&self, url: &str) {
        self.command("/url", json!({"url": url}));
    }

    /// Runs the body of a function in the page, and awaits what it returns.
    pub fn run(&self, script: &str) -> Value {
        self.command("/execute/sync", json!({"script": script, "args": []}))
    }

    /// The visible text of the first element that matches, once it contains `wanted`.
    #[track_caller]
    pub fn wait_for_text(&self, selector: &str, wanted: &str) -> String {
        let script = format!(
            "const found = document.querySelector({selector:?}); return found?.checkVisibility() && found.innerText"
        );
        wait_for(&format!("{wanted:?} in {selector}"), || {
            self.run(&script).as_str().filter(|text| text.contains(wanted)).map(String::from)
        })
    }

    pub fn click(&self, selector: &str) {
        self.command(&format!("{}/click", self.find(selector)), json!({}));
    }

    /// Replaces a field's text by typing.
    pub fn fill(&self, selector: &str, text: &str) {
        let field = self.find(selector);
        self.command(&format!("{field}/clear"), json!({}));
        self.command(&format!("{field}/value"), json!({"text": text}));
    }

    /// Warnings and errors since the last call, which include whatever the page's policy blocked.
    pub fn console(&self) -> Vec<String> {
        let entries = self.command("/se/log", json!({"type": "browser"}));
        entries.as_array().unwrap().iter().map(|entry| entry["message"].to_string()).collect()
    }

    fn find(&self, selector: &str) -> String {
        let found = self.command("/element", json!({"using": "css selector", "value": selector}));
        format!("/element/{}", found.as_object().unwrap().values().next().unwrap().as_str().unwrap())
    }

    fn command(&self, path: &str, parameters: Value) -> Value {
        let request = Request::post(&format!("/session{}{path}", self.session), parameters.to_string());
        let response = Connection::open(self.port.address()).send(request);
        assert_eq!(response.status, 200, "{path}: {}", response.text());
        response.json()["value"].take()
    }
}

impl Drop for Browser {
    fn drop(&mut self) {
        // The group is the driver's own, and the browser's processes are in it.
        let _ = kill_process_group(Pid::from_child(&self.driver), Signal::KILL);
        let _ = self.driver.wait();
    }
}
