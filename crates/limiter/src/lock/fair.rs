//! A yield under which loom's search ends. Left alone, it lets two waiters yield to each other for
//! ever, while the holder never runs.

use std::cell::Cell;

const YIELDS_EXPLORED: u32 = 2;

loom::thread_local! {
    static YIELDS: Cell<u32> = Cell::new(0);
}

/// After a worker's first few yields, the race runs to its end in one fair order.
pub fn yield_now() {
    if YIELDS.with(|yields| yields.replace(yields.get() + 1)) >= YIELDS_EXPLORED {
        loom::skip_branch();
    }
    loom::thread::yield_now();
}
