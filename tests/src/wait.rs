use std::sync::Barrier;
use std::thread;
use std::time::{Duration, Instant};

/// How long anything may take before a test gives up. Generous, for loaded machines and valgrind.
pub const PATIENCE: Duration = Duration::from_secs(40);

const POLL_INTERVAL: Duration = Duration::from_millis(10);

/// Polls until `probe` gives a value.
#[track_caller]
pub fn wait_for<T>(what: &str, mut probe: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + PATIENCE;
    loop {
        if let Some(value) = probe() {
            return value;
        }
        assert!(Instant::now() < deadline, "gave up waiting for {what}");
        thread::sleep(POLL_INTERVAL);
    }
}

/// Polls until `condition` holds.
#[track_caller]
pub fn wait_until(what: &str, mut condition: impl FnMut() -> bool) {
    wait_for(what, || condition().then_some(()));
}

/// Runs `job(0)` to `job(count - 1)` on threads that start together. Results come in that order.
pub fn in_parallel<T: Send>(count: usize, job: impl Fn(usize) -> T + Sync) -> Vec<T> {
    let (start, job) = (&Barrier::new(count), &job);
    thread::scope(|scope| {
        let threads: Vec<_> = (0..count)
            .map(|index| {
                scope.spawn(move || {
                    start.wait();
                    job(index)
                })
            })
            .collect();
        threads.into_iter().map(|thread| thread.join().expect("a parallel job failed")).collect()
    })
}

/// Asserts that `seconds` is what remains of a wait of `start` seconds that began in this test.
#[track_caller]
pub fn assert_counts_down_from(start: i64, seconds: i64) {
    let least = (start - PATIENCE.as_secs() as i64).max(1);
    assert!((least..=start).contains(&seconds), "{seconds} is not what remains of {start} seconds");
}
