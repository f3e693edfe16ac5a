//! The command line.

use std::fmt;
use std::time::Duration;

pub const USAGE: &str =
    "Usage: scripts/soak [--no-build] [--short] [--seconds N] [--reloads N] [--requests N] [--seed N]

Sends traffic through every feature while it kills workers, reloads and freezes Redis, and checks what the
upstream received. Beside that, it checks that memory stays flat. See docs/soak.md.

  --no-build    test what target/nginx/ already holds
  --seconds N   how long traffic runs under faults (600)
  --reloads N   over how many reloads memory must stay flat (1000)
  --requests N  over how many requests memory must stay flat (10000000)
  --seed N      chooses the requests and the faults, but not their timing (random)
  --short       the same as --seconds 10 --reloads 30 --requests 200000 --seed 1
";

pub struct Options {
    pub duration: Duration,
    pub reloads: u64,
    pub requests: u64,
    pub seed: u64,
}

impl Options {
    pub fn parse(arguments: &[String]) -> Result<Self, String> {
        let mut options = if arguments.iter().any(|argument| argument == "--short") {
            Self {
                duration: Duration::from_secs(10),
                reloads: 30,
                requests: 200_000,
                seed: 1,
            }
        } else {
            let seed = fastrand::u64(..1_000_000);
            Self {
                duration: Duration::from_secs(600),
                reloads: 1000,
                requests: 10_000_000,
                seed,
            }
        };
        let mut arguments = arguments.iter();
        while let Some(name) = arguments.next() {
            let mut number = || {
                let value = arguments.next().map_or("", String::as_str);
                let number = value.parse::<u32>().map(u64::from);
                number.map_err(|_| {
                    format!(
                        "{name} takes a whole number up to {}, not \"{value}\"",
                        u32::MAX
                    )
                })
            };
            match name.as_str() {
                "--short" => {}
                "--seconds" => options.duration = Duration::from_secs(number()?),
                "--reloads" => options.reloads = number()?,
                "--requests" => options.requests = number()?,
                "--seed" => options.seed = number()?,
                _ => return Err(format!("unknown option \"{name}\": see --help")),
            }
        }
        Ok(options)
    }
}

impl fmt::Display for Options {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let Self {
            duration,
            reloads,
            requests,
            seed,
        } = self;
        write!(
            formatter,
            "--seconds {} --reloads {reloads} --requests {requests} --seed {seed}",
            duration.as_secs()
        )
    }
}
