//! Zones that both masters of a binary upgrade share.
//!
//! nginx's own memory is anonymous, and ends at an `exec`. So such a zone's words are replaced by a
//! System V segment, which needs no file and no descriptor, and which the kernel frees with its last
//! user. A new master learns of it from its environment, as it does of the listening sockets.

use crate::nginx::OutOfMemory;
use libc::{IPC_PRIVATE, IPC_RMID, IPC_STAT, SHM_RDONLY, SHM_REMAP, c_int};
use limit_id_limiter::lock::Word;
use ngx::ffi::*;
use std::ffi::OsString;
use std::io;
use std::ptr::null_mut;
use std::sync::LazyLock;
use std::sync::atomic::Ordering::Relaxed;

const VARIABLE: &str = "LIMIT_ID_MEMORY_";

/// What two masters must agree on to share a zone.
#[derive(Clone, PartialEq, Eq)]
pub struct Label {
    pub name: String,
    pub size: usize,
    /// Tells apart builds that lay the zone out differently.
    pub layout: u64,
}

#[derive(Clone, Copy)]
pub struct Segment(c_int);

static IN_ENVIRONMENT: LazyLock<Vec<(Label, Segment)>> = LazyLock::new(|| {
    let parse = |(variable, value): (OsString, OsString)| {
        let id = variable.to_str()?.strip_prefix(VARIABLE)?;
        let (layout, rest) = value.to_str()?.split_once(':')?;
        let (size, name) = rest.split_once(':')?;
        let label = Label {
            name: name.to_owned(),
            size: size.parse().ok()?,
            layout: layout.parse().ok()?,
        };
        Some((label, Segment(id.parse().ok()?)))
    };
    std::env::vars_os().filter_map(parse).collect()
});

/// Before the `http` block is read, because the Perl module replaces the environment.
pub fn read_environment() {
    LazyLock::force(&IN_ENVIRONMENT);
}

/// The old master's, while a new one reads its first configuration.
pub fn inherited(cycle: &ngx_cycle_t) -> &'static [(Label, Segment)] {
    // SAFETY: the old cycle outlasts the reading of a new one, and nginx writes the flag only as it
    // starts.
    let (old, is_new_master) = unsafe { (cycle.old_cycle.as_ref(), ngx_inherited != 0) };
    let is_reload = old.is_some_and(|old| !old.conf_ctx.is_null());
    if is_new_master && !is_reload {
        &IN_ENVIRONMENT
    } else {
        &[]
    }
}

impl Segment {
    /// Puts a new one in the place of `words`.
    ///
    /// # Safety
    /// As for [`Self::map_over`].
    pub unsafe fn create(words: &[Word]) -> io::Result<Self> {
        // SAFETY: the calls take no pointer but a null one, and the caller vouches for `words`.
        unsafe {
            let segment = Self(libc::shmget(IPC_PRIVATE, size_of_val(words), 0o600));
            if segment.0 < 0 {
                return Err(io::Error::last_os_error());
            }
            let mapped = segment.map_over(words);
            // It goes with its last user. Until then Linux lets others map it.
            libc::shmctl(segment.0, IPC_RMID, null_mut());
            mapped.map(|()| segment)
        }
    }

    /// `None` unless this user has made it.
    fn size(self) -> Option<usize> {
        // SAFETY: zeros are a valid status, which the call fills.
        unsafe {
            let mut status = std::mem::zeroed::<libc::shmid_ds>();
            let is_found = libc::shmctl(self.0, IPC_STAT, &mut status) == 0;
            (is_found && status.shm_perm.cuid == libc::geteuid()).then_some(status.shm_segsz)
        }
    }

    /// nginx unmaps it with the zone.
    ///
    /// # Safety
    /// `words` must be whole pages of a new zone, which nothing has used yet.
    pub unsafe fn map_over(self, words: &[Word]) -> io::Result<()> {
        if self.size() != Some(size_of_val(words)) {
            return Err(io::ErrorKind::NotFound.into());
        }
        // SAFETY: it replaces just those pages, and any bits are valid words.
        match unsafe { libc::shmat(self.0, words.as_ptr().cast(), SHM_REMAP) } as isize {
            -1 => Err(io::Error::last_os_error()),
            _ => Ok(()),
        }
    }

    pub fn read(self) -> Option<Vec<u64>> {
        let length = self.size()? / size_of::<Word>();
        // SAFETY: the mapping has that many words, and lasts until they are copied. A relaxed load
        // of a word works on memory that is read-only.
        unsafe {
            let start = Some(libc::shmat(self.0, null_mut(), SHM_RDONLY))
                .filter(|&it| it as isize != -1)?;
            let words = std::slice::from_raw_parts(start.cast::<Word>(), length);
            let copy = words.iter().map(|word| word.load(Relaxed)).collect();
            libc::shmdt(start);
            Some(copy)
        }
    }

    /// Adds it to a new master's environment, as the `env` directive would.
    ///
    /// # Safety
    /// The cycle must be the one whose zones nginx is setting up.
    pub unsafe fn announce(self, label: &Label, cycle: &ngx_cycle_t) -> Result<(), OutOfMemory> {
        let variable = format!("{VARIABLE}{}", self.0);
        let text = format!(
            "{variable}={}:{}:{}\0",
            label.layout, label.size, label.name
        );
        // SAFETY: the core module's `env` holds strings whose length covers only the name, and
        // nothing else refers to it now. The text is copied into the cycle's pool.
        unsafe {
            let core = (*cycle.conf_ctx.add(ngx_core_module.index)).cast::<ngx_core_conf_t>();
            let copy = ngx_str_t::from_bytes(cycle.pool, text.as_bytes()).ok_or(OutOfMemory)?;
            let entry = ngx_array_push(&raw mut (*core).env).cast::<ngx_str_t>();
            *entry.as_mut().ok_or(OutOfMemory)? = ngx_str_t {
                len: variable.len(),
                ..copy
            };
        }
        Ok(())
    }
}
