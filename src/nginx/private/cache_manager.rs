//! Work in nginx's cache manager process.

use ngx::ffi::*;

/// Has nginx start its cache manager process, which it does if a path has a manager. It has made
/// the paths' directories by now, so this one needs no name.
///
/// # Safety
/// For `init_module`, with its cycle.
pub unsafe fn add_manager(cycle: *mut ngx_cycle_t, manager: ngx_path_manager_pt) -> Option<()> {
    // SAFETY: zeros are an empty path, and `paths` holds pointers to paths in the cycle's pool.
    unsafe {
        let path = ngx_pcalloc((*cycle).pool, size_of::<ngx_path_t>()).cast::<ngx_path_t>();
        path.as_mut()?.manager = manager;
        let entry = ngx_array_push(&raw mut (*cycle).paths).cast::<*mut ngx_path_t>();
        *entry.as_mut()? = path;
    }
    Some(())
}
