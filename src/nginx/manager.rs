//! Work outside the workers.

use ngx::ffi::{ngx_cycle_t, ngx_int_t};

pub(super) unsafe extern "C" fn init_module(_: *mut ngx_cycle_t) -> ngx_int_t {
    super::OK
}

pub(super) unsafe extern "C" fn exit_master(_: *mut ngx_cycle_t) {}
