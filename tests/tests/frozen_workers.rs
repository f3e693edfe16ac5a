//! A process that stops while it holds a lock.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::time::Duration;

use limit_id_tests::{Config, Nginx, Signal, wait_until};

use crate::idempotency::{gateway, is_replay, order, shop};

fn config(size: &str) -> Config {
    Config::new(gateway("", "").replace(":1m", size)).workers(2)
}

/// Freezes a worker, and writes its id into the zone's lock. The zone's counts of outcomes show
/// where that is.
fn freeze_with_lock(nginx: &Nginx) -> u32 {
    for key in 0..10 {
        nginx.send(order(&(key % 7).to_string()));
    }
    let (master, holder) = (nginx.master_pid(), nginx.worker_pids()[0]);
    nginx.signal_process(holder, Signal::STOP);
    wait_until("it to stop", || stat(holder)[0] == "T");
    let memory = File::options()
        .read(true)
        .write(true)
        .open(format!("/proc/{master}/mem"))
        .unwrap();
    let maps = fs::read_to_string(format!("/proc/{master}/maps")).unwrap();
    let lock = maps
        .lines()
        .filter(|line| line.contains(" rw-s "))
        .find_map(|line| {
            let bounds: Vec<_> = line
                .split([' ', '-'])
                .take(2)
                .map(|hex| u64::from_str_radix(hex, 16).unwrap())
                .collect();
            let mut bytes = vec![0; (bounds[1] - bounds[0]) as usize];
            memory.read_exact_at(&mut bytes, bounds[0]).ok()?;
            let words: Vec<u64> = bytes
                .as_chunks()
                .0
                .iter()
                .map(|&word| u64::from_le_bytes(word))
                .collect();
            Some(
                bounds[0]
                    + 8 * (words
                        .windows(5)
                        .position(|counts| counts == [7, 0, 0, 3, 0])?
                        as u64
                        + 12),
            )
        });
    memory
        .write_all_at(&u64::from(holder).to_le_bytes(), lock.unwrap())
        .unwrap();
    holder
}

/// From the state on.
fn stat(pid: u32) -> Vec<String> {
    fs::read_to_string(format!("/proc/{pid}/stat"))
        .unwrap()
        .rsplit(')')
        .next()
        .unwrap()
        .split_whitespace()
        .map(String::from)
        .collect()
}

#[test]
fn a_waiter_names_a_frozen_holder_and_sleeps_until_that_is_gone() {
    let mut nginx = shop(config(":1m"));
    nginx.allow_fault("waiting for a lock");
    let holder = freeze_with_lock(&nginx);
    let waiter = nginx.worker_pids()[1];
    assert!(
        nginx
            .wait_for_log("waiting for a lock")
            .contains(&format!("the process {holder} holds"))
    );
    let is_asleep = |_: &u32| {
        std::thread::sleep(Duration::from_millis(3));
        stat(waiter)[0] == "S"
    };
    wait_until("the waiter to sleep", || {
        (0..10).filter(is_asleep).count() >= 5
    });
    nginx.kill_worker(holder);
    assert!(is_replay(&nginx.send(order("0"))));
}

#[test]
fn a_resize_is_refused_while_the_holder_is_frozen_and_does_not_wait_for_one_that_dies() {
    let mut nginx = shop(config(":1m"));
    [
        "waiting for a lock",
        "cannot be resized",
        "exited on signal 9",
    ]
    .into_iter()
    .for_each(|text| nginx.allow_fault(text));
    let holder = freeze_with_lock(&nginx);
    assert!(!nginx.try_reload_with(config(":2m")));

    // The master reaps no child while it reads a configuration.
    nginx.signal(Signal::HUP);
    wait_until("the second reload", || {
        nginx.error_log().lines_with(": reconfiguring").len() == 2
    });
    nginx.signal_process(holder, Signal::KILL);
    nginx.wait_for_log(&format!("worker process {holder} exited on signal 9"));
    assert!(is_replay(&nginx.send(order("0"))));
}
