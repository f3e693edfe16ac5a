//! Waking nginx's event loop from another thread.

use super::{Cycle, Global, OK, c, guarded, with_cycle};
use ngx::ffi::ngx_event_t;
use std::cell::Cell;
use std::io::{self, Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::ptr::null_mut;

struct Listener {
    socket: UnixStream,
    work: fn(Cycle<'_>),
}

static LISTENER: Global<Option<&'static Listener>> = Global(Cell::new(None));

/// The end that any thread may use.
pub struct Bell(UnixStream);

impl Bell {
    /// Has `work` called on nginx's thread after each [`Bell::ring`]. A process has one bell.
    pub fn install(work: fn(Cycle<'_>)) -> io::Result<Self> {
        let (socket, bell) = UnixStream::pair()?;
        socket.set_nonblocking(true)?;
        bell.set_nonblocking(true)?;
        let listener = Box::leak(Box::new(Listener { socket, work }));
        LISTENER.0.set(Some(listener));
        // SAFETY: the event module has started, and the descriptor is never closed.
        let added = unsafe { c::watch_descriptor(listener.socket.as_raw_fd(), Some(on_ring)) };
        if added == OK { Ok(Self(bell)) } else { Err(io::Error::other("nginx has no connection to spare")) }
    }

    pub fn ring(&self) {
        // A socket that is full will wake the loop anyway.
        let _ = (&self.0).write(&[0]);
    }
}

extern "C" fn on_ring(_: *mut ngx_event_t) {
    let Some(listener) = LISTENER.0.get() else { return };
    // The event is level-triggered, so what is left unread fires it again.
    let _ = (&listener.socket).read(&mut [0; 64]);
    guarded(None, || with_cycle(listener.work));
}

/// Threads that `start` spawns get no signal: nginx counts on signals to interrupt its own thread.
pub fn without_signals<T>(start: impl FnOnce() -> T) -> T {
    // SAFETY: zeros are a valid set, and both sets outlive the calls.
    unsafe {
        let (mut all, mut before) = (std::mem::zeroed(), std::mem::zeroed());
        libc::sigfillset(&mut all);
        libc::pthread_sigmask(libc::SIG_BLOCK, &all, &mut before);
        let result = start();
        libc::pthread_sigmask(libc::SIG_SETMASK, &before, null_mut());
        result
    }
}
