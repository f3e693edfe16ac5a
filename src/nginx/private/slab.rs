//! A zone's memory, without nginx's allocator.

use limit_id_limiter::lock::Word;
use ngx::ffi::*;

/// Takes all the pages of a new zone as one block of zeros.
///
/// # Safety
/// `pool` must be a zone that nginx has just set up.
pub unsafe fn take_all_pages(pool: *mut ngx_slab_pool_t) {
    // SAFETY: the zone is set up, and no other process has it yet. The block has `size` bytes.
    unsafe {
        let size = (*pool).pfree * ngx_pagesize;
        let block = ngx_slab_alloc(pool, size);
        // A new mapping is zeros, unless a debug build has filled it with junk.
        if !block.is_null() && block.cast::<u8>().read() != 0 {
            block.write_bytes(0, size);
        }
        (*pool).data = block;
    }
}

/// # Safety
/// `pool` must be null, or a zone of this module that stays mapped for `'a`.
pub unsafe fn words<'a>(pool: *mut ngx_slab_pool_t) -> Option<&'a [Word]> {
    // SAFETY: `take_all_pages` made the block, and all access to it is atomic.
    unsafe {
        if pool.is_null() || (*pool).data.is_null() {
            return None;
        }
        let size = (*pool).last.offset_from_unsigned((*pool).pages) * ngx_pagesize;
        Some(std::slice::from_raw_parts(
            (*pool).data.cast(),
            size / size_of::<Word>(),
        ))
    }
}
