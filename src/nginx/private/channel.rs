//! A descriptor of the module's own in nginx's event loop.

use crate::nginx::{Cycle, OK, assert_thread, c, guarded, with_cycle};
use ngx::ffi::{ngx_connection_t, ngx_event_t};
use std::cell::Cell;
use std::fs::File;
use std::io::{self, Read};
use std::os::fd::{AsRawFd, OwnedFd};

struct Listener {
    source: File,
    work: fn(Cycle<'_>),
    next: Option<&'static Self>,
}

thread_local! {
static LISTENERS: Cell<Option<&'static Listener>> = const { Cell::new(None) };
}

/// Has `work` called whenever `source` has something to read. That takes one of the worker's
/// connections.
pub fn listen(source: OwnedFd, work: fn(Cycle<'_>)) -> io::Result<()> {
    assert_thread();
    let listener = Box::leak(Box::new(Listener {
        source: source.into(),
        work,
        next: LISTENERS.get(),
    }));
    LISTENERS.set(Some(listener));
    // SAFETY: the event module has started, and the descriptor is never closed.
    let added = unsafe { c::watch_descriptor(listener.source.as_raw_fd(), Some(on_readable)) };
    if added == OK {
        Ok(())
    } else {
        Err(io::Error::other("nginx has no connection to spare"))
    }
}

unsafe extern "C" fn on_readable(event: *mut ngx_event_t) {
    // SAFETY: the event is that of the connection that `listen` took, which is never closed.
    let descriptor = unsafe { (*(*event).data.cast::<ngx_connection_t>()).fd };
    let mut listeners = std::iter::successors(LISTENERS.get(), |listener| listener.next);
    let Some(listener) = listeners.find(|listener| listener.source.as_raw_fd() == descriptor)
    else {
        return;
    };
    // The event is level-triggered, so what is left unread fires it again.
    let _ = (&listener.source).read(&mut [0; size_of::<libc::signalfd_siginfo>()]);
    guarded(None, || with_cycle(listener.work));
}
