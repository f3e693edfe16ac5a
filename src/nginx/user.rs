//! Working with the rights of the workers' user.

use super::{Conf, Cycle};
use ngx::ffi::{ngx_core_conf_t, ngx_core_module, ngx_test_config};
use std::io;

impl Conf<'_> {
    /// The workers' user, and whether that is sure. A `user` line may still follow the `http` block.
    pub fn likely_workers_user(&self) -> (libc::uid_t, bool) {
        // SAFETY: the core module's entry is made before a configuration is read. `getpwnam` gives
        // null or an entry, and the master has no other threads.
        unsafe {
            let core =
                &*(*self.cycle().conf_ctx.add(ngx_core_module.index)).cast::<ngx_core_conf_t>();
            if libc::geteuid() != 0 || core.master == 0 {
                return (libc::geteuid(), true);
            }
            if core.user != libc::uid_t::MAX {
                return (core.user, true);
            }
            let nobody = libc::getpwnam(c"nobody".as_ptr()).as_ref();
            (nobody.map_or(0, |it| it.pw_uid), false)
        }
    }
}

impl Cycle<'_> {
    /// Whether this is `nginx -t`.
    pub fn is_only_tested(self) -> bool {
        // SAFETY: nginx writes it only as it reads its command line.
        unsafe { ngx_test_config != 0 }
    }

    fn core(&self) -> &ngx_core_conf_t {
        // SAFETY: the core module's entry is made before a configuration is read.
        unsafe { &*(*(*self.common().cycle).conf_ctx.add(ngx_core_module.index)).cast() }
    }

    /// The workers' user, if this process is root and they are not.
    pub fn workers_user(self) -> Option<libc::uid_t> {
        // SAFETY: it has no preconditions.
        let is_root = unsafe { libc::geteuid() } == 0;
        Some(self.core().user).filter(|&user| is_root && user != 0 && self.core().master != 0)
    }

    /// Runs `work` with the workers' rights. As root, it could be led astray by links that they
    /// make.
    pub fn as_worker<T>(self, work: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
        let Some(user) = self.workers_user() else {
            return work();
        };
        let _root = Root::remember();
        // SAFETY: under root, nginx has set the user's name. The master has no other threads.
        let is_switched = unsafe {
            // Like a worker, go on with the old groups if this fails.
            libc::initgroups(self.core().username, self.core().group as _);
            libc::setegid(self.core().group) == 0 && libc::seteuid(user) == 0
        };
        if is_switched {
            work()
        } else {
            Err(io::Error::last_os_error())
        }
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
        // SAFETY: `setgroups` gets the list's own length. The saved user is still root, so this is
        // allowed.
        unsafe {
            libc::seteuid(0);
            libc::setegid(self.group);
            libc::setgroups(self.groups.len() as _, self.groups.as_ptr());
            #[cfg(target_os = "linux")]
            libc::prctl(libc::PR_SET_DUMPABLE, self.dumpable as libc::c_ulong);
        }
    }
}
