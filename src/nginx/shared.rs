//! Shared memory zones, as slices of atomic words.

use super::module::module_tag;
use super::{Conf, ConfError, ERROR, OK, bytes, elements, guarded};
use limit_id_engine::lock::Word;
use ngx::ffi::*;
use std::ffi::c_void;

pub struct SharedMemory<'i> {
    pub words: &'static [Word],
    /// The last configuration's memory of this name, if the new one replaces it.
    pub replaced: Option<&'i [Word]>,
}

struct Zone {
    previous: *mut ngx_slab_pool_t,
    on_ready: Box<dyn Fn(SharedMemory<'_>) -> Option<()>>,
}

impl Conf<'_> {
    /// The smallest zone that nginx's allocator can set up.
    pub fn min_shared_size() -> usize {
        // SAFETY: nginx sets it as it starts.
        8 * unsafe { ngx_pagesize }
    }

    /// Asks for shared memory, which `on_ready` gets after the whole configuration is read. A reload
    /// keeps the memory if the name and size are the same.
    pub fn share(
        &self,
        name: &str,
        size: usize,
        on_ready: impl Fn(SharedMemory<'_>) -> Option<()> + 'static,
    ) -> Result<(), ConfError> {
        let zone: *const Zone = self.keep(Zone { previous: self.previous_pool(name), on_ready: Box::new(on_ready) })?;
        let mut name = self.string(name)?;
        // SAFETY: the name is in the configuration's pool, and the entry is ours to fill.
        let entry = unsafe { ngx_shared_memory_add(self.0, &mut name, size, module_tag()).as_mut() }
            .ok_or(ConfError::Logged)?;
        entry.init = Some(init);
        entry.data = zone.cast_mut().cast();
        Ok(())
    }

    /// Has nginx refuse the configuration after it has read all of it. Logs nothing.
    pub(super) fn fail_later(&self) -> Result<(), ConfError> {
        self.share("limit_id:refusal", Self::min_shared_size(), |_| None)
    }

    /// On a reload, the running configuration's memory of this name.
    pub fn previous_memory(&self, name: &str) -> Option<&[Word]> {
        // SAFETY: the old cycle's zones stay mapped until the new cycle is complete.
        unsafe { words(self.previous_pool(name)) }
    }

    fn previous_pool(&self, name: &str) -> *mut ngx_slab_pool_t {
        // SAFETY: the old cycle outlasts the reading of the new one. At start its list is zeros.
        unsafe {
            let Some(old) = self.cycle().old_cycle.as_ref() else { return std::ptr::null_mut() };
            let mut zones = elements::<ngx_shm_zone_t>(&old.shared_memory);
            zones
                .find(|&zone| bytes((*zone).shm.name) == name.as_bytes())
                .map_or(std::ptr::null_mut(), |zone| (*zone).shm.addr.cast())
        }
    }
}

/// # Safety
/// `pool` must be null, or a zone of this module that stays mapped for `'a`.
unsafe fn words<'a>(pool: *mut ngx_slab_pool_t) -> Option<&'a [Word]> {
    // SAFETY: `init` took all the pool's pages as one block, and all access to it is atomic.
    unsafe {
        if pool.is_null() || (*pool).data.is_null() {
            return None;
        }
        let size = (*pool).last.offset_from_unsigned((*pool).pages) * ngx_pagesize;
        Some(std::slice::from_raw_parts((*pool).data.cast(), size / size_of::<Word>()))
    }
}

unsafe extern "C" fn init(entry: *mut ngx_shm_zone_t, _: *mut c_void) -> ngx_int_t {
    // SAFETY: nginx passes an entry that `share` filled, with a slab pool at its address.
    unsafe {
        let (zone, pool) = (&*(*entry).data.cast::<Zone>(), (*entry).shm.addr.cast::<ngx_slab_pool_t>());
        let is_new = (*pool).data.is_null();
        if is_new {
            let size = (*pool).pfree * ngx_pagesize;
            let block = ngx_slab_alloc(pool, size);
            // A new mapping is zeros, unless a debug build has filled it with junk.
            if !block.is_null() && block.cast::<u8>().read() != 0 {
                block.write_bytes(0, size);
            }
            (*pool).data = block;
        }
        let replaced = words(zone.previous).filter(|_| is_new);
        let ready = words(pool).and_then(|words| guarded(None, || (zone.on_ready)(SharedMemory { words, replaced })));
        if ready.is_some() { OK } else { ERROR }
    }
}
