//! The trials of memory: no process may grow once it is warm.

use std::fs;

use limit_id_tests::redis::Redis;
use limit_id_tests::{Nginx, wait_until};

use crate::config::{self, Generation, Setting};
use crate::flood::{self, BATCH};
use crate::options::Options;
use crate::report::Report;
use crate::storm::{poll_until_none, zones_with_slots_held};

/// What is measured, and by how much it may grow: malloc's heap moves in steps of 128 kB. Resident
/// memory is only shown, because it includes the pages of zones and libraries that a process has
/// happened to touch.
const MEASURES: [(&str, Option<u64>); 6] = [
    ("RSS kB", None),
    ("PSS kB", None),
    ("private kB", Some(512)),
    // A heap keeps its length while a reload has left something near its end.
    ("mapped kB", Some(1024)),
    // A heap that grows after a fork may be listed as two.
    ("mappings", Some(2)),
    ("descriptors", Some(0)),
];
const WARM_UP_RELOADS: u64 = 12;
const WARM_UP_BATCHES: u64 = 100;
const ROLES: [&str; 3] = ["master", "workers", "cache manager"];

/// For each role, the largest of each measure among its processes.
type Sample = [[u64; MEASURES.len()]; ROLES.len()];

pub fn over_reloads(options: &Options, report: &mut Report) {
    let redis = Redis::start();
    let mut nginx = config::start(Setting::Memory, &redis);
    let mut reload = |count: u64| {
        // Counts down, so that both samples are of the same config.
        for step in (0..count as usize).rev() {
            let (size, limit) = (
                Generation::SIZES[step / 2 % 3],
                Generation::LIMITS[step % 3],
            );
            nginx.reload_with(config::build(
                Setting::Memory,
                Generation {
                    number: 0,
                    size,
                    limit,
                },
                &redis,
            ));
            if step % 10 == 5 {
                flood::send(nginx.address(), step as u64..step as u64 + 1, options.seed);
            }
        }
        sample_at_rest(&nginx)
    };
    let warm = reload(WARM_UP_RELOADS);
    reload(options.reloads);
    check_flat(
        &nginx,
        &warm,
        &format!("{} reloads", options.reloads),
        report,
    );
    report.check_error_log(nginx);
}

pub fn over_requests(options: &Options, report: &mut Report) {
    let redis = Redis::start();
    let nginx = config::start(Setting::Memory, &redis);
    let batches = options.requests.div_ceil(BATCH);
    flood::send(nginx.address(), 0..WARM_UP_BATCHES, options.seed);
    let warm = sample_at_rest(&nginx);
    flood::send(
        nginx.address(),
        WARM_UP_BATCHES..WARM_UP_BATCHES + batches,
        options.seed,
    );
    check_flat(
        &nginx,
        &warm,
        &format!("{} requests", batches * BATCH),
        report,
    );
    report.check(
        "every slot is free once the traffic has ended",
        poll_until_none(|| zones_with_slots_held(&nginx)),
    );
    report.check_error_log(nginx);
}

/// Connections may still be closing, so growth counts only if it stays.
fn check_flat(nginx: &Nginx, warm: &Sample, span: &str, report: &mut Report) {
    let mut last = *warm;
    let growth = poll_until_none(|| {
        last = sample_at_rest(nginx);
        ROLES
            .iter()
            .zip(warm)
            .zip(&last)
            .flat_map(|((role, warm), last)| growth(role, warm, last))
            .collect()
    });
    report.note(format!(
        "{:14}{}",
        "",
        MEASURES.map(|(name, _)| format!("{name:>18}")).concat()
    ));
    for ((role, warm), last) in ROLES.iter().zip(warm).zip(last) {
        let cells: String = warm
            .iter()
            .zip(last)
            .map(|(warm, last)| format!("{:>18}", format!("{warm} > {last}")))
            .collect();
        report.note(format!("{role:14}{cells}"));
    }
    report.check(&format!("memory is flat over {span}"), growth);
}

fn growth(role: &str, warm: &[u64], last: &[u64]) -> Vec<String> {
    let measures = MEASURES.iter().zip(warm.iter().zip(last));
    // It holds what each save changes, which grows until the zones with state files have filled.
    let saves = |name: &str| {
        if (role, name) == ("cache manager", "private kB") {
            512
        } else {
            0
        }
    };
    let grown = measures.filter(|&((name, slack), (warm, last))| {
        slack.is_some_and(|slack| *last > warm + slack + saves(name))
    });
    grown
        .map(|((name, _), (warm, last))| format!("{role}: {name} grew from {warm} to {last}"))
        .collect()
}

/// Waits until the old processes have gone, and each worker has its connections to the stores.
fn sample_at_rest(nginx: &Nginx) -> Sample {
    wait_until("the old processes to exit", || {
        nginx.child_pids().len() == nginx.worker_pids().len() + 1
    });
    wait_until("the workers to reach both stores", || {
        let log = nginx.error_log();
        let lines = log.lines_with("\" is up");
        let stores_reached = |pid| {
            lines
                .iter()
                .filter(|line| line.contains(&format!("] {pid}#")))
                .count()
        };
        nginx
            .worker_pids()
            .into_iter()
            .all(|pid| stores_reached(pid) >= 2)
    });
    [
        vec![nginx.master_pid()],
        nginx.worker_pids(),
        Vec::from_iter(nginx.cache_manager_pid()),
    ]
    .map(|pids| {
        let largest =
            |a: [u64; 6], b: [u64; 6]| std::array::from_fn(|index| a[index].max(b[index]));
        pids.into_iter().map(measure).reduce(largest).unwrap()
    })
}

fn measure(pid: u32) -> [u64; MEASURES.len()] {
    let read = |file| fs::read_to_string(format!("/proc/{pid}/{file}")).unwrap();
    let figures = read("status") + &read("smaps_rollup");
    let kilobytes = |name| {
        let value = figures
            .lines()
            .find_map(|line| line.strip_prefix(name))
            .unwrap();
        value.trim_end_matches("kB").trim().parse::<u64>().unwrap()
    };
    [
        kilobytes("Rss:"),
        kilobytes("Pss:"),
        kilobytes("Anonymous:") + kilobytes("VmSwap:"),
        kilobytes("VmSize:"),
        read("maps").lines().count() as u64,
        fs::read_dir(format!("/proc/{pid}/fd")).unwrap().count() as u64,
    ]
}
