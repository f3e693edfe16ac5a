//! The command line, from which the help, the completions and the man page are made.

use clap::{Args, Parser, Subcommand};
use std::path::PathBuf;

const EXAMPLES: &str = "Examples:
  limit-id replay /etc/nginx/nginx.conf /var/log/nginx/access.log*
  limit-id replay new.conf access.log --against old.conf --fail-above 1%
  limit-id suggest /etc/nginx/nginx.conf /var/log/nginx/access.log*
  limit-id explain /etc/nginx/nginx.conf https://example.com/api/orders";

/// Replays an access log through the limits of an nginx configuration
#[derive(Parser)]
#[command(name = "limit-id", version, after_help = EXAMPLES)]
pub struct Arguments {
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Subcommand)]
pub enum Command {
    /// Shows whom the configuration would have refused
    #[command(after_help = EXAMPLES)]
    Replay(Replaying),
    /// Prints the tightest limits that refuse none of 99%, 99.9% and all of each zone's callers
    #[command(after_help = EXAMPLES)]
    Suggest(Input),
    /// Shows which limits apply in each location, or to one URL
    #[command(after_help = EXAMPLES)]
    Explain {
        /// nginx.conf, or a file with the output of nginx -T
        conf: PathBuf,
        /// A whole URL, or a path
        url: Option<String>,
    },
    /// Prints completions for a shell
    Completions { shell: clap_complete::Shell },
    /// Prints the man page
    Man,
}

#[derive(Args)]
pub struct Input {
    /// nginx.conf, or a file with the output of nginx -T
    pub conf: PathBuf,
    /// Access logs in any order, plain or gzip; - is standard input
    #[arg(default_value = "-", value_name = "LOG")]
    pub logs: Vec<PathBuf>,
    /// The name of a log_format, or its text; by default the one that fits the log best
    #[arg(long)]
    pub format: Option<String>,
    /// The name or port of the server that all requests went to
    #[arg(long, value_name = "NAME")]
    pub server: Option<String>,
    /// How long a request may have taken; longer ones are replayed late
    #[arg(long, default_value = "2m", value_name = "TIME", value_parser = time)]
    pub longest: u64,
    /// Prints JSON, for scripts
    #[arg(long)]
    pub json: bool,
}

#[derive(Args)]
pub struct Replaying {
    #[command(flatten)]
    pub input: Input,
    /// Prints only a line for each request: its time, path, $limit_id_status and zone
    #[arg(long)]
    pub each: bool,
    /// Shows what changes from this older configuration
    #[arg(long, value_name = "OLD")]
    pub against: Option<PathBuf>,
    /// Exits with 1 if more than this share of requests is refused; with --against, newly refused
    #[arg(long, value_name = "PERCENT", value_parser = percentage)]
    pub fail_above: Option<f64>,
    /// How many callers to name for each zone
    #[arg(long, default_value_t = 5, value_name = "N")]
    pub top: usize,
}

fn time(text: &str) -> Result<u64, &'static str> {
    limit_id_limiter::units::duration(text).ok_or("expected a time, such as 10m")
}

fn percentage(text: &str) -> Result<f64, &'static str> {
    text.strip_suffix('%')
        .and_then(|it| it.parse().ok())
        .filter(|it| (0.0..=100.0).contains(it))
        .ok_or("expected a percentage, such as 1%")
}
