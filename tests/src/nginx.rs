use std::fs;
use std::net::SocketAddr;
use std::path::Path;
use std::thread;

use rustix::process::Signal;

use crate::master::{Master, send_signal};
use crate::site::Site;
use crate::{
    Config, Connection, ErrorLog, Http2, Http3, Request, Response, Upstream, in_parallel, wait_for,
    wait_until,
};

/// A running nginx. Dropping it stops nginx gracefully, and fails the test if a request never
/// ends or the error log shows a fault that [`Nginx::allow_fault`] did not announce.
pub struct Nginx {
    // Before `site`, so that the processes end before their directory goes.
    master: Master,
    site: Site,
    config: Config,
    allowed_faults: Vec<String>,
}

/// Starting, stopping and signalling.
impl Nginx {
    pub fn start(config: impl Into<Config>) -> Self {
        let (site, config) = (Site::new(), config.into());
        let mut nginx = Self {
            master: Master::new(site.error_log()),
            site,
            config: config.clone(),
            allowed_faults: Vec::new(),
        };
        nginx.restart_with(config);
        nginx
    }

    /// Stops nginx if it runs, and starts it in the same directory and on the same ports.
    pub fn restart(&mut self) {
        self.restart_with(self.config.clone());
    }

    pub fn restart_with(&mut self, config: impl Into<Config>) {
        self.stop();
        self.config = config.into();
        self.site.write(&self.config);
        let mut command = self.site.command();
        command.envs(self.config.environment.iter().cloned());
        self.master.spawn(command);
        wait_until("nginx to start", || {
            assert!(!self.master.has_exited(), "nginx did not start");
            self.worker_pids().len() >= self.config.workers
        });
    }

    /// Reloads the same config.
    pub fn reload(&mut self) {
        self.reload_with(self.config.clone());
    }

    /// Returns once only new workers accept connections. The old ones may still be draining.
    pub fn reload_with(&mut self, config: impl Into<Config>) {
        assert!(self.try_reload_with(config), "nginx refused the reload");
    }

    /// Says whether nginx took the new config.
    pub fn try_reload_with(&mut self, config: impl Into<Config>) -> bool {
        let config = config.into();
        self.site.write(&config);
        let old_workers = self.worker_pids();
        let log_length = self.master.log_length();
        self.signal(Signal::HUP);
        let taken = wait_for("the reload", || {
            if self.master.log_after(log_length).contains("[emerg]") {
                return Some(false);
            }
            let workers = self.worker_pids();
            let all_new = workers.iter().all(|pid| !old_workers.contains(pid));
            (all_new && workers.len() >= config.workers).then_some(true)
        });
        if taken {
            self.config = config;
        }
        taken
    }

    /// Stops gracefully, which is when nginx reports leaked connections.
    pub fn stop(&mut self) {
        if !self.master.has_exited() {
            self.signal(Signal::QUIT);
            wait_until("nginx to finish its requests", || self.master.has_exited());
        }
    }

    /// `kill -9` of every process, as in a power cut.
    pub fn kill(&mut self) {
        self.master.kill();
    }

    /// `kill -9` of one worker. Returns once the master has replaced it.
    pub fn kill_worker(&mut self, pid: u32) {
        self.allow_fault(&format!("worker process {pid} exited on signal 9"));
        self.signal_process(pid, Signal::KILL);
        wait_until("a new worker", || {
            let workers = self.worker_pids();
            !workers.contains(&pid) && workers.len() >= self.config.workers
        });
    }

    pub fn signal(&self, signal: Signal) {
        self.signal_process(self.master_pid(), signal);
    }

    pub fn signal_process(&self, pid: u32, signal: Signal) {
        send_signal(pid, signal).unwrap();
    }

    pub fn master_pid(&self) -> u32 {
        self.master.pid()
    }

    /// The workers that accept connections: no draining worker, and no cache manager.
    pub fn worker_pids(&self) -> Vec<u32> {
        self.master
            .children(|child| child.kind == "worker" && !child.is_draining)
    }

    /// Every process below the master, oldest first.
    pub fn child_pids(&self) -> Vec<u32> {
        self.master.children(|_| true)
    }

    /// The newest one.
    pub fn cache_manager_pid(&self) -> Option<u32> {
        self.master
            .children(|child| child.kind == "cache manager")
            .pop()
    }
}

/// Files and logs.
impl Nginx {
    pub fn dir(&self) -> &Path {
        self.site.dir()
    }

    /// A text file below [`Nginx::dir`], such as `access.log`.
    pub fn read_file(&self, path: &str) -> String {
        fs::read_to_string(self.dir().join(path)).unwrap()
    }

    pub fn error_log(&self) -> ErrorLog {
        ErrorLog::read(&self.site.error_log())
    }

    /// The first line of the error log that contains `text`, once there is one.
    #[track_caller]
    pub fn wait_for_log(&self, text: &str) -> String {
        wait_for(&format!("a log line with {text:?}"), || {
            Some(self.error_log().lines_with(text).first()?.to_string())
        })
    }

    /// The lines of a file below [`Nginx::dir`], once it has `count` of them.
    #[track_caller]
    pub fn wait_for_lines(&self, path: &str, count: usize) -> Vec<String> {
        wait_for(&format!("{count} lines in {path}"), || {
            let lines: Vec<_> = self.read_file(path).lines().map(String::from).collect();
            (lines.len() >= count).then_some(lines)
        })
    }

    /// Lets alert, crit and emerg lines that contain `text` pass.
    pub fn allow_fault(&mut self, text: &str) {
        self.allowed_faults.push(text.to_owned());
    }

    /// The lines of the error log that show a fault which was not announced.
    pub fn faults(&self) -> Vec<String> {
        let is_allowed = |line: &str| self.allowed_faults.iter().any(|text| line.contains(text));
        self.error_log()
            .faults()
            .filter(|line| !is_allowed(line))
            .map(String::from)
            .collect()
    }
}

/// Traffic. A `&str` converts into a GET of that path.
impl Nginx {
    pub fn address(&self) -> SocketAddr {
        self.site.http1.address()
    }

    pub fn http2_address(&self) -> SocketAddr {
        self.site.http2.address()
    }

    pub fn url(&self, path: &str) -> String {
        format!("http://{}{path}", self.address())
    }

    /// The application behind `%upstream%`.
    pub fn upstream(&self) -> &Upstream {
        &self.site.upstream
    }

    pub fn connect(&self) -> Connection {
        Connection::open(self.address())
    }

    /// For a config whose `/worker` answers with `$pid`.
    pub fn connect_to(&self, worker: u32) -> Connection {
        crate::wait_for("a connection to that worker", || {
            // Several at once keep the first worker from taking them all.
            let mut connections = [(); 8].map(|()| self.connect()).into_iter();
            connections
                .find_map(|mut it| (it.send("/worker").text() == worker.to_string()).then_some(it))
        })
    }

    pub fn connect_http2(&self) -> Http2 {
        Http2::open(self.http2_address())
    }

    /// Needs [`Config::http3`].
    pub fn connect_http3(&self) -> Http3 {
        self.connect_http3_from("127.0.0.1")
    }

    pub fn connect_http3_from(&self, address: &str) -> Http3 {
        Http3::open(
            address.parse().unwrap(),
            self.site.http3(),
            &self.site.authority().path("ca.pem"),
        )
    }

    /// Sends a request on a new connection, without waiting for the answer.
    pub fn begin(&self, request: impl Into<Request>) -> Connection {
        let request = request.into();
        let mut connection = Connection::open_from(request.source, self.address());
        connection.begin(request);
        connection
    }

    /// Begins a request for a path below `/hold`, and returns once the upstream holds it.
    pub fn begin_held(&self, request: impl Into<Request>) -> Connection {
        let held_before = self.upstream().held();
        let connection = self.begin(request);
        self.upstream().wait_until_holding(held_before + 1);
        connection
    }

    /// One request on a new connection.
    pub fn send(&self, request: impl Into<Request>) -> Response {
        self.begin(request).response()
    }

    pub fn status(&self, request: impl Into<Request>) -> u16 {
        self.send(request).status
    }

    /// Sends the request `count` times, one after another.
    pub fn statuses(&self, request: impl Into<Request>, count: usize) -> Vec<u16> {
        let request = request.into();
        (0..count).map(|_| self.status(&request)).collect()
    }

    /// Repeats the request until it is refused with 429, and gives that refusal.
    #[track_caller]
    pub fn exhaust(&self, request: impl Into<Request>) -> Response {
        let request = request.into();
        wait_for("a refusal", || {
            Some(self.send(&request)).filter(|response| response.status == 429)
        })
    }

    /// Sends the request `count` times at once, each on its own connection.
    pub fn send_at_once(&self, request: impl Into<Request>, count: usize) -> Vec<Response> {
        let request = request.into();
        in_parallel(count, |_| self.send(&request))
    }

    /// Repeats the request until it is answered with `status`.
    #[track_caller]
    pub fn wait_for_status(&self, request: impl Into<Request>, status: u16) {
        let request = request.into();
        wait_until(&format!("status {status}"), || {
            self.status(&request) == status
        });
    }
}

impl Drop for Nginx {
    fn drop(&mut self) {
        if thread::panicking() {
            return;
        }
        self.upstream().release();
        self.stop();
        let faults = self.faults();
        assert!(faults.is_empty(), "faults in the error log: {faults:#?}");
    }
}
