use std::cell::OnceCell;
use std::sync::Barrier;
use std::thread;
use std::time::{Duration, Instant};

use crate::Installation;

/// How long anything may take before a test gives up. Generous, for loaded machines and valgrind.
pub const PATIENCE: Duration = Duration::from_secs(40);

/// What a busy machine may add to a promised time.
const GRACE: Duration = Duration::from_secs(2);
/// The same under valgrind or an emulator.
const WRAPPED_GRACE: Duration = Duration::from_secs(15);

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

/// Polls until `condition` holds, which the manual promises within so many seconds from now.
#[track_caller]
pub fn wait_within(seconds: u64, what: &str, mut condition: impl FnMut() -> bool) {
    let grace = if Installation::is_wrapped() {
        WRAPPED_GRACE
    } else {
        GRACE
    };
    let deadline = Instant::now() + Duration::from_secs(seconds) + grace;
    wait_until(what, || {
        // Read first, so that a slow probe is not held against the server.
        let is_late = Instant::now() > deadline;
        let holds = condition();
        assert!(
            holds || !is_late,
            "waited over {seconds} seconds, and {grace:?} more, for {what}"
        );
        holds
    });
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
        threads
            .into_iter()
            .map(|thread| thread.join().expect("a parallel job failed"))
            .collect()
    })
}

thread_local! {
    /// When this thread's test first started a server.
    static BEGINNING: OnceCell<Instant> = const { OnceCell::new() };
}

pub(crate) fn note_beginning() {
    BEGINNING.with(|beginning| _ = beginning.get_or_init(Instant::now));
}

/// Asserts that `seconds` is what remains of a wait of `start` seconds that began in this test.
/// It may have shrunk by the time that the test has taken, and by a second of rounding.
#[track_caller]
pub fn assert_counts_down_from(start: i64, seconds: i64) {
    let beginning = BEGINNING
        .with(|beginning| beginning.get().copied())
        .expect("this thread has started no server");
    let passed = (beginning.elapsed() + Duration::from_secs(1))
        .min(PATIENCE)
        .as_secs();
    let least = (start - passed as i64).max(1);
    assert!(
        (least..=start).contains(&seconds),
        "{seconds} is not what remains of {start} seconds after {passed}"
    );
}
