//! Waking nginx's event loop from another thread or another worker.

use super::Cycle;
use super::private::channel::listen;
use std::io::{self, Write};
use std::mem::ManuallyDrop;
use std::os::fd::{FromRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::ptr::null_mut;

/// nginx has no use for it, and a process that does not expect it ignores it.
const SIGNAL: libc::c_int = libc::SIGURG;

/// Has `work` called after each [`wake_worker`]. A signal reaches the workers of every
/// configuration, where a descriptor would have to be older than all of them.
pub fn listen_to_workers(work: fn(Cycle<'_>)) -> io::Result<()> {
    // SAFETY: zeros are a valid set, which outlives the calls. A descriptor that `signalfd` gives
    // is new.
    let source = unsafe {
        let mut signals = std::mem::zeroed();
        libc::sigaddset(&mut signals, SIGNAL);
        libc::pthread_sigmask(libc::SIG_BLOCK, &signals, null_mut());
        let descriptor = libc::signalfd(-1, &signals, libc::SFD_NONBLOCK | libc::SFD_CLOEXEC);
        if descriptor < 0 {
            return Err(io::Error::last_os_error());
        }
        OwnedFd::from_raw_fd(descriptor)
    };
    listen(source, work)
}

/// It may be lost, as when that worker runs as another user.
pub fn wake_worker(id: u32) {
    if let Ok(id @ 1..) = libc::pid_t::try_from(id) {
        // SAFETY: the call touches no memory.
        unsafe { libc::kill(id, SIGNAL) };
    }
}

/// The end that any thread may use. It is never closed, or the other end would be readable for
/// ever.
pub struct Bell(ManuallyDrop<UnixStream>);

impl Bell {
    /// Has `work` called on nginx's thread after each [`Bell::ring`].
    pub fn install(work: fn(Cycle<'_>)) -> io::Result<Self> {
        let (socket, bell) = UnixStream::pair()?;
        socket.set_nonblocking(true)?;
        bell.set_nonblocking(true)?;
        listen(socket.into(), work).map(|()| Self(ManuallyDrop::new(bell)))
    }

    pub fn ring(&self) {
        // A socket that is full will wake the loop anyway.
        let _ = (&*self.0).write(&[0]);
    }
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
