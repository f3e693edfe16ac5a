//! Headless Chromium through `chromedriver`, and headless Firefox through its own Marionette
//! protocol.

use std::io::{BufRead, BufReader, Read, Write};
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
    marionette: Option<TcpStream>,
    home: TempDir,
}

impl Browser {
    fn launch(command: impl FnOnce(&Port, &TempDir) -> Command) -> Self {
        let (port, home) = (
            Port::reserve(),
            TempDir::with_prefix("limit-id-browser-").unwrap(),
        );
        std::fs::create_dir(home.path().join("downloads")).unwrap();
        let mut command = command(&port, &home);
        command
            .envs([("HOME", home.path()), ("TMPDIR", home.path())])
            .stdout(Stdio::null())
            .stderr(Stdio::null());
        let driver = command
            .process_group(0)
            .spawn()
            .expect("a browser is missing: scripts/test installs it");
        let browser = Self {
            driver,
            port,
            session: String::new(),
            marionette: None,
            home,
        };
        wait_until("the browser to listen", || {
            TcpStream::connect(browser.port.address()).is_ok()
        });
        browser
    }

    pub fn chromium() -> Self {
        let mut browser = Self::launch(|port, _| {
            let mut command = Command::new("chromedriver");
            command.arg(format!("--port={}", port.number()));
            command
        });
        let mut flags = FLAGS.map(String::from).to_vec();
        flags.push(format!(
            "--user-data-dir={}/profile",
            browser.home.path().display()
        ));
        if geteuid().is_root() {
            flags.push("--no-sandbox".into());
        }
        let prefs = json!({"download.default_directory": browser.home.path().join("downloads")});
        let options = json!({"goog:chromeOptions": {"args": flags, "prefs": prefs}, "goog:loggingPrefs": {"browser": "WARNING"}});
        let session = browser.command(("", ""), json!({"capabilities": {"alwaysMatch": options}}));
        browser.session = format!("/{}", session["sessionId"].as_str().unwrap());
        browser
    }

    pub fn firefox() -> Self {
        let mut browser = Self::launch(|port, home| {
            let settings = [
                ("marionette.port", json!(port.number())),
                ("network.dns.disabled", json!(true)),
                ("browser.download.folderList", json!(2)),
                ("browser.download.dir", json!(home.path().join("downloads"))),
                ("browser.download.alwaysOpenPanel", json!(false)),
            ];
            let lines = settings.map(|(name, value)| format!("user_pref({name:?}, {value});\n"));
            std::fs::write(home.path().join("user.js"), lines.concat()).unwrap();
            let mut command = Command::new("firefox-esr");
            command
                .args(["--headless", "--marionette", "--no-remote", "--profile"])
                .arg(home.path());
            command
        });
        // It greets one client at a time, and the probe of its port may still count as one.
        browser.marionette = Some(wait_for("Firefox to greet", || {
            TcpStream::connect(browser.port.address())
                .ok()
                .filter(|stream| read_message(stream).is_some())
        }));
        browser.command(("", "NewSession"), json!({}));
        browser
    }

    pub fn open(&self, url: &str) {
        self.command(("/url", "Navigate"), json!({"url": url}));
    }

    /// Runs the body of a function in the page, and awaits what it returns.
    pub fn run(&self, script: &str) -> Value {
        self.command(
            ("/execute/sync", "ExecuteScript"),
            json!({"script": script, "args": []}),
        )
    }

    /// The visible text of the first element that matches, once it contains `wanted`.
    #[track_caller]
    pub fn wait_for_text(&self, selector: &str, wanted: &str) -> String {
        let script = format!(
            "const found = document.querySelector({selector:?}); return found?.checkVisibility() && found.innerText"
        );
        wait_for(&format!("{wanted:?} in {selector}"), || {
            self.run(&script)
                .as_str()
                .filter(|text| text.contains(wanted))
                .map(String::from)
        })
    }

    pub fn click(&self, selector: &str) {
        self.act_on(selector, ("click", "ElementClick"), json!({}));
    }

    /// Replaces a field's text by typing.
    pub fn fill(&self, selector: &str, text: &str) {
        self.act_on(selector, ("clear", "ElementClear"), json!({}));
        self.press(selector, text);
    }

    /// Focuses an element and types. `\u{e007}` is Enter.
    pub fn press(&self, selector: &str, keys: &str) {
        self.act_on(
            selector,
            ("value", "ElementSendKeys"),
            json!({"text": keys}),
        );
    }

    /// A file that the page has had saved, once it is whole.
    #[track_caller]
    pub fn wait_for_download(&self, name: &str) -> String {
        let path = self.home.path().join("downloads").join(name);
        wait_for(&format!("{name} to be saved"), || {
            std::fs::read_to_string(&path)
                .ok()
                .filter(|text| text.ends_with('\n'))
        })
    }

    /// Chromium's warnings and errors since the last call, which include whatever the page's policy
    /// blocked.
    pub fn console(&self) -> Vec<String> {
        let entries = self
            .marionette
            .is_none()
            .then(|| self.command(("/se/log", ""), json!({"type": "browser"})));
        entries
            .iter()
            .flat_map(|all| all.as_array().unwrap())
            .map(|entry| entry["message"].to_string())
            .collect()
    }

    fn act_on(&self, selector: &str, (path, name): (&str, &str), mut parameters: Value) {
        let found = self.command(
            ("/element", "FindElement"),
            json!({"using": "css selector", "value": selector}),
        );
        let id = found
            .as_object()
            .unwrap()
            .values()
            .next()
            .unwrap()
            .as_str()
            .unwrap();
        parameters["id"] = id.into();
        // A driver would leave it behind a bar that stays at the top.
        self.run(&format!(
            "document.querySelector({selector:?}).scrollIntoView({{block: 'center'}})"
        ));
        self.command((&format!("/element/{id}/{path}"), name), parameters);
    }

    /// By its path in WebDriver and its name in Marionette.
    fn command(&self, (path, name): (&str, &str), parameters: Value) -> Value {
        let Some(mut stream) = self.marionette.as_ref() else {
            let request = Request::post(
                &format!("/session{}{path}", self.session),
                parameters.to_string(),
            );
            let response = Connection::open(self.port.address()).send(request);
            assert_eq!(response.status, 200, "{path}: {}", response.text());
            return response.json()["value"].take();
        };
        let message = json!([0, 1, format!("WebDriver:{name}"), parameters]).to_string();
        stream
            .write_all(format!("{}:{message}", message.len()).as_bytes())
            .unwrap();
        let mut reply = read_message(stream).expect("Firefox has gone");
        assert!(reply[2].is_null(), "{name}: {}", reply[2]);
        reply[3]["value"].take()
    }
}

/// `LENGTH:JSON`. Nothing follows it before the next command.
fn read_message(stream: &TcpStream) -> Option<Value> {
    let (mut reader, mut length) = (BufReader::new(stream), Vec::new());
    reader.read_until(b':', &mut length).ok()?;
    serde_json::from_reader(
        reader.take(
            str::from_utf8(&length)
                .ok()?
                .trim_end_matches(':')
                .parse()
                .ok()?,
        ),
    )
    .ok()
}

impl Drop for Browser {
    fn drop(&mut self) {
        // The group is the driver's own, and the browser's processes are in it.
        let _ = kill_process_group(Pid::from_child(&self.driver), Signal::KILL);
        let _ = self.driver.wait();
    }
}
