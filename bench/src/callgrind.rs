//! Counts what requests cost in an nginx that runs under callgrind.

use std::fs;
use std::process::Command;

use crate::client::Outcome;
use crate::profile::Profile;
use crate::server::{Config, Server};
use crate::{Options, Result};

/// Enough that work done once a second or once a dump adds under one instruction to each.
const MEASURED_REQUESTS: usize = 4_000;

const VALGRIND_OPTIONS: [&str; 8] = [
    "--quiet",
    // Without it, vgdb cannot reach a forked worker.
    "--trace-children=yes",
    "--tool=callgrind",
    "--instr-atstart=no",
    "--collect-systime=yes",
    "--compress-strings=no",
    "--compress-pos=no",
    "--callgrind-out-file=callgrind.out",
];

/// The traffic to measure.
#[derive(Clone, Copy)]
pub struct Load {
    /// How many different requests there are. Each is sent once before counting starts.
    pub keys: usize,
    pub request: fn(key: usize) -> String,
    pub outcome: Outcome,
}

impl Load {
    /// The same requests, for a location that has no limit.
    pub fn unlimited(self) -> Self {
        Self {
            keys: self.keys.min(MEASURED_REQUESTS),
            outcome: Outcome::Passed,
            ..self
        }
    }
}

pub struct Callgrind<'a> {
    server: Server,
    options: &'a Options,
    dumps: usize,
    pid: u32,
}

impl<'a> Callgrind<'a> {
    pub fn start(config: &Config, options: &'a Options) -> Result<Self> {
        let mut valgrind = Command::new("valgrind");
        valgrind.args(VALGRIND_OPTIONS);
        let server = Server::start_under(valgrind, config)?;
        Ok(Self {
            pid: server.pid(),
            server,
            options,
            dumps: 0,
        })
    }

    /// Profiles the config's `limiter`th limiter. `name` names the file that `--profile` keeps.
    pub fn measure(&mut self, limiter: usize, load: Load, name: &str) -> Result<Profile> {
        let mut connection = self.server.connect(limiter)?;
        connection.count_passed((0..load.keys).map(load.request))?;

        // One at a time, as clients send them, and spread over all the keys.
        let stride = (load.keys / MEASURED_REQUESTS).max(1);
        let send = |requests: usize| -> Result<()> {
            for key in (0..requests).map(|index| index * stride % load.keys) {
                connection.send(&(load.request)(key))?;
                let outcome = connection.receive()?;
                if outcome != load.outcome {
                    return Err(format!(
                        "{name}: a request was {outcome:?}, not {:?}",
                        load.outcome
                    )
                    .into());
                }
            }
            Ok(())
        };
        let profile = Some(self.profile(name, send)?).filter(|profile| profile.shows_allocator);
        Ok(profile.ok_or("the profile does not show malloc: install libc's debug symbols")?)
    }

    pub fn server(&self) -> &Server {
        &self.server
    }

    /// Profiles one of the things that `send` does so many of.
    pub fn profile(
        &mut self,
        name: &str,
        mut send: impl FnMut(usize) -> Result<()>,
    ) -> Result<Profile> {
        self.command("instrumentation on")?;
        // Lets callgrind rebuild its call stack, which it lost while it was off.
        send(10)?;
        self.command("zero")?;
        send(MEASURED_REQUESTS)?;
        let text = self.dump()?;
        self.command("instrumentation off")?;

        if let Some(directory) = &self.options.profile_dir {
            fs::create_dir_all(directory)?;
            fs::write(directory.join(format!("{name}.callgrind")), &text)?;
        }
        Profile::parse(&text, MEASURED_REQUESTS)
    }

    fn dump(&mut self) -> Result<String> {
        self.command("dump")?;
        self.dumps += 1;
        Ok(fs::read_to_string(
            self.server
                .directory()
                .join(format!("callgrind.out.{}", self.dumps)),
        )?)
    }

    fn command(&self, command: &str) -> Result<()> {
        let output = Command::new("vgdb")
            .arg(format!("--pid={}", self.pid))
            .args(command.split(' '))
            .output()
            .map_err(|error| format!("cannot run vgdb: {error}"))?;
        if !output.status.success() {
            return Err(format!(
                "vgdb {command}: {}",
                String::from_utf8_lossy(&output.stderr)
            )
            .into());
        }
        Ok(())
    }
}
