//! An nginx that serves `empty_gif` behind each of some limiters.
//!
//! The tests' nginx does not fit here: it logs every request, and fails on the alerts of a full
//! stock zone.

use std::fs::{self, File};
use std::net::SocketAddr;
use std::path::Path;
use std::process::{Child, Command};

use limit_id_tests::{Installation, Port, Response, wait_for};
use rustix::process::{Pid, Signal, geteuid, kill_process};
use tempfile::TempDir;

use crate::Result;
use crate::client::Connection;

/// The lines that set up a limiter.
#[derive(Clone, Copy)]
pub struct Limiter<'a> {
    pub http: &'a str,
    pub location: &'a str,
}

impl Limiter<'_> {
    pub const NONE: Self = Self {
        http: "",
        location: "",
    };
}

pub struct Config<'a> {
    /// Each gets a server and a port of its own, so that finding the location costs the same for
    /// all.
    pub limiters: Vec<Limiter<'a>>,
    pub load_module: bool,
    /// With one worker, nginx runs as a single process.
    pub workers: usize,
    /// Adds a server for the API, and a master and a cache manager even to one worker.
    pub has_api: bool,
    pub connections: usize,
}

impl<'a> Config<'a> {
    pub fn new(limiters: &[Limiter<'a>]) -> Self {
        Self {
            limiters: limiters.to_vec(),
            load_module: true,
            workers: 1,
            has_api: false,
            connections: 512,
        }
    }

    pub fn with_api(limiters: &[Limiter<'a>]) -> Self {
        Self {
            has_api: true,
            ..Self::new(limiters)
        }
    }

    pub fn without_module() -> Self {
        Self {
            load_module: false,
            ..Self::new(&[Limiter::NONE])
        }
    }

    fn nginx_conf(&self, ports: &[Port], api: Option<&Port>) -> String {
        let load_module = if self.load_module {
            format!("load_module {:?};", Installation::get().module)
        } else {
            String::new()
        };
        let processes = match self.workers {
            // The worker's user must be able to write state files and profiles here.
            1 if self.has_api && geteuid().is_root() => "user root;".into(),
            1 if !self.has_api => "master_process off;".into(),
            workers => format!("worker_processes {workers};"),
        };
        // Off lets pipelined answers share packets, which halves a flood's time, but would stall a
        // race.
        let tcp_nodelay = if self.workers == 1 { "off" } else { "on" };
        let servers = self
            .limiters
            .iter()
            .zip(ports)
            .map(|(Limiter { http, location }, port)| {
                let address = port.address();
                format!(
                    "{http}
                 server {{
                     listen {address} reuseport backlog=4096;
                     location / {{ {location} empty_gif; }}
                 }}"
                )
            });
        let api = api.map(|port| {
            let locations =
                "location / { limit_id_api write=on; } location = /pid { return 200 $pid; }";
            format!("server {{ listen {}; {locations} }}", port.address())
        });
        // Without a master the worker would save state files itself, which the cache manager does.
        let is_alone = self.load_module && self.workers == 1 && !self.has_api;
        let state_path = if is_alone {
            "limit_id_state_path off;"
        } else {
            ""
        };
        let connections = self.connections;
        let servers = servers.chain(api).collect::<Vec<_>>().join("\n");
        format!(
            "{load_module}
             {processes}
             daemon off;
             pid nginx.pid;
             error_log error.log;
             events {{ worker_connections {connections}; }}
             http {{
                 access_log off;
                 {state_path}
                 keepalive_requests 100000000;
                 # One connection may wait for minutes while another fills a zone.
                 client_header_timeout 1h;
                 keepalive_timeout 1h;
                 keepalive_time 1d;
                 tcp_nodelay {tcp_nodelay};
                 {servers}
             }}"
        )
    }
}

/// Dropping it stops nginx and removes its directory.
pub struct Server {
    process: Child,
    ports: Vec<Port>,
    api: Option<Port>,
    directory: TempDir,
}

impl Server {
    pub fn start(config: &Config) -> Result<Self> {
        Self::launch(Command::new(&Installation::get().nginx), config)
    }

    /// Runs nginx as the last argument of `wrapper`.
    pub fn start_under(mut wrapper: Command, config: &Config) -> Result<Self> {
        wrapper.arg(&Installation::get().nginx);
        Self::launch(wrapper, config)
    }

    /// Runs any nginx.
    pub fn launch(mut command: Command, config: &Config) -> Result<Self> {
        let directory = TempDir::with_prefix("limit-id-bench-")?;
        let ports: Vec<_> = config.limiters.iter().map(|_| Port::reserve()).collect();
        let api = config.has_api.then(Port::reserve);
        fs::write(
            directory.path().join("nginx.conf"),
            config.nginx_conf(&ports, api.as_ref()),
        )?;
        let stderr = directory.path().join("stderr");
        let process = command
            .args(["-p", ".", "-c", "nginx.conf", "-e", "stderr"])
            .current_dir(&directory)
            .stderr(File::create(&stderr)?)
            .spawn()
            .map_err(|error| format!("cannot run {:?}: {error}", command.get_program()))?;

        let mut server = Self {
            process,
            ports,
            api,
            directory,
        };
        // nginx writes its pid once it listens.
        let started = wait_for("nginx to start", || match server.process.try_wait() {
            Ok(None) => server
                .directory()
                .join("nginx.pid")
                .exists()
                .then_some(true),
            _ => Some(false),
        });
        if !started {
            return Err(format!("nginx did not start: {}", fs::read_to_string(stderr)?).into());
        }
        Ok(server)
    }

    /// Connects to the server of the config's `limiter`th limiter.
    pub fn connect(&self, limiter: usize) -> Result<Connection> {
        Connection::open(self.address(limiter))
    }

    pub fn address(&self, limiter: usize) -> SocketAddr {
        self.ports[limiter].address()
    }

    pub fn ask_api(&self, path: &str) -> Response {
        limit_id_tests::Connection::open(self.api_address()).send(path)
    }

    pub fn api_address(&self) -> SocketAddr {
        self.api.as_ref().expect("the config has no API").address()
    }

    /// Of the process that serves requests, if there is one worker.
    pub fn pid(&self) -> u32 {
        self.api
            .as_ref()
            .and_then(|_| self.ask_api("/pid").text().parse().ok())
            .unwrap_or(self.process.id())
    }

    pub fn master_pid(&self) -> u32 {
        self.process.id()
    }

    pub fn directory(&self) -> &Path {
        self.directory.path()
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        if let Ok(None) = self.process.try_wait() {
            // Not SIGKILL, which would orphan the workers.
            let _ = kill_process(Pid::from_child(&self.process), Signal::TERM);
            let _ = self.process.wait();
        }
    }
}
