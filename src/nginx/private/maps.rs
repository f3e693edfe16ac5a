//! nginx keeps the first value of a `map`. One that was made of a variable that had no value yet
//! would hide the real one from a limit, so it is worked out again, as if it said `volatile`.

use crate::nginx::{Conf, OK, OutOfMemory, c};
use ngx::ffi::*;
use std::cell::Cell;

thread_local! {
    static EMPTY_READS: Cell<u64> = const { Cell::new(0) };
}

/// One of the module's variables, or one that it watches, was read, and has no value.
#[inline]
pub(in crate::nginx) fn note_empty_read() {
    EMPTY_READS.set(EMPTY_READS.get().wrapping_add(1));
}

/// A variable's own handler and its argument.
pub(super) struct Wrapped {
    handler: unsafe extern "C" fn(
        *mut ngx_http_request_t,
        *mut ngx_http_variable_value_t,
        usize,
    ) -> ngx_int_t,
    data: usize,
}

impl Wrapped {
    /// `None` unless the variable is one that a directive defines and nginx keeps.
    pub(super) fn of(variable: &ngx_http_variable_t) -> Option<Self> {
        let kind = variable.flags & (NGX_HTTP_VAR_CHANGEABLE | NGX_HTTP_VAR_NOCACHEABLE) as usize;
        let is_plain = kind == NGX_HTTP_VAR_CHANGEABLE as usize && variable.set_handler.is_none();
        Some(Self {
            handler: variable.get_handler.filter(|_| is_plain)?,
            data: variable.data,
        })
    }

    /// # Safety
    /// With what nginx has passed to the wrapper.
    pub(super) unsafe fn call(
        &self,
        r: *mut ngx_http_request_t,
        value: *mut ngx_http_variable_value_t,
    ) -> ngx_int_t {
        // SAFETY: the handler gets what nginx would have given it.
        unsafe { (self.handler)(r, value, self.data) }
    }
}

impl Conf<'_> {
    /// During postconfiguration. It covers every variable that `map`, `geo` or their kin define.
    pub fn refresh_early_maps(&self) -> Result<(), OutOfMemory> {
        // SAFETY: until the end of the `http` block, the array holds a key for each variable, whose
        // value is its definition. nginx copies the handlers from there after postconfiguration.
        // What `data` then points to is in the configuration's pool.
        unsafe {
            let keys = &(*(*self.core_main()).variables_keys).keys;
            for key in keys.as_slice::<ngx_hash_key_t>() {
                let variable = &mut *key.value.cast::<ngx_http_variable_t>();
                // Those of `set` are weak.
                if variable.flags & NGX_HTTP_VAR_WEAK as usize == 0
                    && let Some(wrapped) = Wrapped::of(variable)
                {
                    variable.data = std::ptr::from_mut(self.pool().put(wrapped)?) as usize;
                    variable.get_handler = Some(get);
                }
            }
        }
        Ok(())
    }
}

unsafe extern "C" fn get(
    r: *mut ngx_http_request_t,
    value: *mut ngx_http_variable_value_t,
    wrapped: usize,
) -> ngx_int_t {
    // SAFETY: nginx passes a live request, a value to fill and what `refresh_early_maps` kept.
    unsafe {
        let before = EMPTY_READS.get();
        let result = (*(wrapped as *const Wrapped)).call(r, value);
        if result == OK && EMPTY_READS.get() != before {
            c::variable_make_volatile(value);
        }
        result
    }
}
