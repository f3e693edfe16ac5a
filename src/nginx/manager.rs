//! Work outside the workers: in the master, and in nginx's cache manager process.

use super::log::write;
use super::module::main_of;
use super::{App, Conf, Level, Module, OK, bytes, guarded};
use ngx::ffi::*;
use std::ffi::{OsStr, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::{fmt, io};

const UPKEEP_MILLISECONDS: ngx_msec_t = 200;

/// A configuration as a whole. Its user and log are settled by the time shared memory is ready.
#[derive(Clone, Copy)]
pub struct Cycle(*const ngx_cycle_t);

impl Conf<'_> {
    pub fn whole(&self) -> Cycle {
        Cycle(self.cycle())
    }

    /// Resolves a file that nginx writes, from its prefix.
    pub fn data_path(&self, path: &str) -> io::Result<PathBuf> {
        // SAFETY: the prefix lasts as long as the cycle.
        std::path::absolute(Path::new(OsStr::from_bytes(unsafe { bytes(self.cycle().prefix) })).join(path))
    }
}

impl Cycle {
    /// Unlike [`log`](super::log()), reaches this configuration's `error_log` while nginx starts.
    pub fn log(self, level: Level, message: fmt::Arguments<'_>) {
        // SAFETY: a cycle is in its own pool, and always has a log.
        unsafe { write((*self.0).log, level, message) }
    }

    fn core(&self) -> &ngx_core_conf_t {
        // SAFETY: the core module's entry is made before a configuration is read.
        unsafe { &*(*(*self.0).conf_ctx.add(ngx_core_module.index)).cast() }
    }

    /// The workers' user, if this process is root and they are not.
    pub fn workers_user(self) -> Option<libc::uid_t> {
        // SAFETY: it has no preconditions.
        let is_root = unsafe { libc::geteuid() } == 0;
        Some(self.core().user).filter(|&user| is_root && user != 0 && self.core().master != 0)
    }

    /// Runs `work` with the workers' rights. As root, it could be led astray by links that they make.
    pub fn as_worker<T>(self, work: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
        let Some(user) = self.workers_user() else { return work() };
        let _root = Root::remember();
        // SAFETY: under root, nginx has set the user's name. The master has no other threads.
        let is_switched = unsafe {
            // Like a worker, go on with the old groups if this fails.
            libc::initgroups(self.core().username, self.core().group as _);
            libc::setegid(self.core().group) == 0 && libc::seteuid(user) == 0
        };
        if is_switched { work() } else { Err(io::Error::last_os_error()) }
    }
}

/// Gives the process its rights back when dropped.
struct Root {
    group: libc::gid_t,
    groups: Vec<libc::gid_t>,
    /// Linux stops dumping the core of a process that has changed its user.
    #[cfg(target_os = "linux")]
    dumpable: libc::c_int,
}

impl Root {
    fn remember() -> Self {
        // SAFETY: `getgroups` writes no more than it is told to, and the other calls only read.
        unsafe {
            let mut groups = vec![0; libc::getgroups(0, std::ptr::null_mut()).max(0) as usize];
            libc::getgroups(groups.len() as _, groups.as_mut_ptr());
            Self {
                group: libc::getegid(),
                groups,
                #[cfg(target_os = "linux")]
                dumpable: libc::prctl(libc::PR_GET_DUMPABLE),
            }
        }
    }
}

impl Drop for Root {
    fn drop(&mut self) {
        // SAFETY: `setgroups` gets the list's own length. The saved user is still root, so this is allowed.
        unsafe {
            libc::seteuid(0);
            libc::setegid(self.group);
            libc::setgroups(self.groups.len() as _, self.groups.as_ptr());
            #[cfg(target_os = "linux")]
            libc::prctl(libc::PR_SET_DUMPABLE, self.dumpable as libc::c_ulong);
        }
    }
}

/// Under `master_process off`, where there is no cache manager.
pub fn is_only_process() -> bool {
    // SAFETY: nginx writes it only as a process starts.
    unsafe { ngx_process as u32 == NGX_PROCESS_SINGLE }
}

/// Never fails, because that would end a master that reloads.
pub(super) unsafe extern "C" fn init_module(cycle: *mut ngx_cycle_t) -> ngx_int_t {
    // SAFETY: nginx passes the cycle that it has just read.
    unsafe {
        let Some(main) = main_of(cycle).filter(|_| ngx_test_config == 0) else { return OK };
        guarded((), || App::start_master(main));
        if App::needs_upkeep(main) && ask_for_manager(cycle).is_none() {
            Cycle(cycle).log(Level::Alert, format_args!("limit_id: no memory to start the cache manager"));
        }
    }
    OK
}

/// nginx starts the process if a path has a manager. It has made the paths' directories by now, so
/// this one needs no name.
///
/// # Safety
/// For `init_module`, with its cycle.
unsafe fn ask_for_manager(cycle: *mut ngx_cycle_t) -> Option<()> {
    // SAFETY: zeros are an empty path, and `paths` holds pointers to paths in the cycle's pool.
    unsafe {
        let path = ngx_pcalloc((*cycle).pool, size_of::<ngx_path_t>()).cast::<ngx_path_t>().as_mut()?;
        path.manager = Some(manage);
        *ngx_array_push(&raw mut (*cycle).paths).cast::<*mut ngx_path_t>().as_mut()? = path;
    }
    Some(())
}

unsafe extern "C" fn manage(_: *mut c_void) -> ngx_msec_t {
    if let Some(main) = super::module::running_main() {
        guarded((), || App::upkeep(main));
    }
    UPKEEP_MILLISECONDS
}

pub(super) unsafe extern "C" fn exit_master(cycle: *mut ngx_cycle_t) {
    // SAFETY: nginx passes the running cycle.
    if let Some(main) = unsafe { main_of(cycle) } {
        guarded((), || App::stop_master(main));
    }
}
