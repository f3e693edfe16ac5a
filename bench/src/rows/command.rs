//! `limit-id replay`, beside GoAccess on the same log.

use super::Row;
use crate::Result;
use crate::report::{Figures, Target};
use limit_id_tests::repository_root;
use std::io::{BufWriter, Write};
use std::path::Path;
use std::process::Command;
use tempfile::TempDir;

const LINES: u64 = 10_000_000;
const CALLERS: u64 = 20_000;
const LINES_A_SECOND: u64 = 200;
const CONFIG: &str = "limit_id_key $caller ip;
    limit_id_zone $caller zone=burst:10m rate=1r/s;
    limit_id_zone $caller zone=daily:10m quota=1000/day;
    limit_id_zone all zone=global:64k rate=1000r/s;
    server {
        limit_id zone=global burst=500 nodelay;
        location /api/ { limit_id zone=burst burst=10 nodelay; limit_id zone=daily; proxy_pass http://app; }
    }";

pub const ROWS: &[Row] = &[
    Row {
        name: "log-speed",
        description: "lines for a second of CPU that limit-id replays through three zones, over those of GoAccess",
        unit: "times",
        target: Target::AtLeast {
            must: 5.0,
            goal: 20.0,
        },
        measure: |_| speed(),
    },
    Row {
        name: "log-memory",
        description: "its peak memory for 10 million lines; in stock's column, for 1 million of the same callers",
        unit: "kB",
        target: Target::RatioAtMost {
            must: 1.2,
            goal: 1.0,
        },
        measure: |_| {
            Ok(Figures::compared(
                replay(&files(LINES)?)?.1,
                replay(&files(LINES / 10)?)?.1,
            ))
        },
    },
];

fn files(lines: u64) -> Result<TempDir> {
    let directory = TempDir::new()?;
    std::fs::write(directory.path().join("conf"), CONFIG)?;
    let mut log = BufWriter::new(std::fs::File::create(directory.path().join("log"))?);
    for line in 0..lines {
        let (second, random) = (
            line / LINES_A_SECOND,
            line.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 44,
        );
        // A few callers send much of it.
        let caller = (random * random * CALLERS) >> 40;
        let (address, time) = (
            format!("10.0.{}.{}", caller / 250, caller % 250),
            (second / 3600, second / 60 % 60, second % 60),
        );
        write!(
            log,
            "{address} - - [05/Jan/2026:{:02}:{:02}:{:02} +0000] ",
            time.0, time.1, time.2
        )?;
        writeln!(
            log,
            "\"GET /api/orders/{} HTTP/1.1\" 200 512 \"-\" \"Mozilla/5.0 (X11; Linux x86_64; rv:140.0) Firefox/140.0\"",
            line % 1000
        )?;
    }
    log.flush()?;
    Ok(directory)
}

/// Its seconds of CPU, and its peak memory in kB.
fn timed(files: &TempDir, program: &Path, arguments: &str) -> Result<(f64, f64)> {
    let output = Command::new("time")
        .args(["-f", "\n%U+%S %M"])
        .arg(program)
        .args(arguments.split(' '))
        .current_dir(files)
        .output()?;
    let text = String::from_utf8_lossy(&output.stderr);
    let figures = text
        .lines()
        .last()
        .and_then(|line| line.split_once(' '))
        .filter(|_| output.status.success());
    let (seconds, memory) =
        figures.ok_or_else(|| format!("{} failed: {text}", program.display()))?;
    Ok((
        seconds
            .split('+')
            .map(str::parse::<f64>)
            .sum::<std::result::Result<_, _>>()?,
        memory.parse()?,
    ))
}

fn replay(files: &TempDir) -> Result<(f64, f64)> {
    timed(
        files,
        &repository_root().join("target/nginx/limit-id"),
        "replay conf log",
    )
}

fn speed() -> Result<Figures> {
    let files = files(LINES)?;
    let (ours, _) = replay(&files)?;
    let (theirs, _) = timed(
        &files,
        "goaccess".as_ref(),
        "log --log-format=COMBINED --no-progress -o report.json",
    )?;
    let details = format!(
        "  {:.0} lines a second, and GoAccess {:.0}\n",
        LINES as f64 / ours,
        LINES as f64 / theirs
    );
    Ok(Figures {
        details,
        ..Figures::alone(theirs / ours)
    })
}
