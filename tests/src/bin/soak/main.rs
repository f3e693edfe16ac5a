//! Mixed traffic through every feature, under faults and for a long time. `docs/soak.md` says what
//! is checked.

mod accounts;
mod application;
mod checks;
mod config;
mod faults;
mod features;
mod flood;
mod ledger;
mod memory;
mod options;
mod report;
mod storm;
mod traffic;

use std::process::ExitCode;
use std::thread;

use options::{Options, USAGE};
use report::Report;

type Trial = fn(&Options, &mut Report);

/// They run side by side, each with an nginx and a Redis of its own.
const TRIALS: [(&str, Trial); 4] = [
    ("Faults", storm::run),
    ("Accounts", accounts::run),
    ("Reloads", memory::over_reloads),
    ("Requests", memory::over_requests),
];

fn main() -> ExitCode {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    if arguments.iter().any(|argument| argument == "--help") {
        print!("{USAGE}");
        return ExitCode::SUCCESS;
    }
    match Options::parse(&arguments) {
        Ok(options) if soak(&options) => ExitCode::SUCCESS,
        Ok(_) => ExitCode::FAILURE,
        Err(error) => {
            eprintln!("scripts/soak: {error}");
            ExitCode::from(2)
        }
    }
}

fn soak(options: &Options) -> bool {
    println!("scripts/soak {options}");
    let reports = thread::scope(|scope| {
        let trials = TRIALS.map(|(title, trial)| {
            scope.spawn(move || Report::of(title, |report| trial(options, report)))
        });
        trials.map(|trial| trial.join().unwrap())
    });
    reports.iter().for_each(|report| print!("\n{report}"));
    let has_passed = reports.iter().all(Report::has_passed);
    println!(
        "\nThe soak {}.",
        if has_passed { "passed" } else { "FAILED" }
    );
    has_passed
}
