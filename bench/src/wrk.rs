//! Throughput, as `wrk` measures it.

use std::net::SocketAddr;
use std::process::Command;

use crate::Result;

pub const SECONDS: f64 = 2.0;

/// [`SECONDS`] of one thread on 32 connections. Every response must be a success.
pub fn requests_a_second(address: SocketAddr, header: &str) -> Result<f64> {
    let output = Command::new("wrk")
        .args([
            "--threads=1",
            "--connections=32",
            &format!("--duration={SECONDS}s"),
            "--header",
            header,
        ])
        .arg(format!("http://{address}/"))
        .output()
        .map_err(|error| format!("cannot run wrk: {error}"))?;
    let report = String::from_utf8_lossy(&output.stdout);
    let rate = report
        .lines()
        .find_map(|line| line.strip_prefix("Requests/sec:")?.trim().parse().ok());
    rate.filter(|_| !report.contains("Non-2xx"))
        .ok_or_else(|| format!("wrk: {report}").into())
}

pub fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}
