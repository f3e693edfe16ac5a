//! nginx keeps the first value of a `map`. One that was made of a variable that had no value yet
//! would hide the real one from a limit, so it is worked out again, as if it said `volatile`.

use crate::nginx::{Conf, OK, OutOfMemory, c};
use limit_id_policy::config::Variable;
use ngx::ffi::*;
use std::cell::Cell;

thread_local! {
    static EMPTY_READS: Cell<u64> = const { Cell::new(0) };
}

/// One of the module's variables was read, and has no value.
#[inline]
pub(in crate::nginx) fn note_empty_read() {
    EMPTY_READS.set(EMPTY_READS.get().wrapping_add(1));
}

/// A variable's own handler and its argument.
struct Wrapped {
    handler: unsafe extern "C" fn(
        *mut ngx_http_request_t,
        *mut ngx_http_variable_value_t,
        usize,
    ) -> ngx_int_t,
    data: usize,
    filled_by_auth: *const [Variable],
}

impl Conf<'_> {
    /// During postconfiguration. It covers every variable that `map`, `geo` or their kin define.
    /// `filled_by_auth` are all those of `auth_request_set`.
    pub fn refresh_early_maps(&self, filled_by_auth: &[Variable]) -> Result<(), OutOfMemory> {
        let names = self.used_variables();
        let is_filled_by_auth = |name: &[u8]| {
            let mut filled = filled_by_auth.iter().filter_map(|it| names.get(it.0));
            filled.any(|it| it.as_bytes().eq_ignore_ascii_case(name))
        };
        let kept: &[Variable] = self.pool().copy(filled_by_auth)?;
        // Those of `set` are weak.
        let kind =
            (NGX_HTTP_VAR_CHANGEABLE | NGX_HTTP_VAR_NOCACHEABLE | NGX_HTTP_VAR_WEAK) as usize;
        // SAFETY: until the end of the `http` block, the array holds a key for each variable, whose
        // value is its definition. nginx copies the handlers from there after postconfiguration.
        // What `data` then points to is in the configuration's pool.
        unsafe {
            let keys = &(*(*self.core_main()).variables_keys).keys;
            for key in keys.as_slice::<ngx_hash_key_t>() {
                let variable = &mut *key.value.cast::<ngx_http_variable_t>();
                if let Some(handler) = variable.get_handler
                    && variable.flags & kind == NGX_HTTP_VAR_CHANGEABLE as usize
                    && variable.set_handler.is_none()
                    && !is_filled_by_auth(key.key.as_bytes())
                {
                    let wrapped = self.pool().put(Wrapped {
                        handler,
                        data: variable.data,
                        filled_by_auth: kept,
                    })?;
                    variable.data = std::ptr::from_mut(wrapped) as usize;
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
    // SAFETY: nginx passes a live request, a value to fill and what `refresh_early_maps` kept. The
    // request has a slot for each indexed variable, and one of zeros is unread.
    unsafe {
        let wrapped = &*(wrapped as *const Wrapped);
        let empty_slots = || {
            let slots = (*wrapped.filled_by_auth)
                .iter()
                .map(|it| (*r).variables.add(it.0));
            slots.filter(|&slot| c::variable_is_not_found(slot))
        };
        // Made unread again, they show whether this map reads them. The count keeps the earlier
        // read for a map that is reading this one.
        for slot in empty_slots() {
            slot.write_bytes(0, 1);
            note_empty_read();
        }
        let before = EMPTY_READS.get();
        let result = (wrapped.handler)(r, value, wrapped.data);
        if result == OK && (EMPTY_READS.get() != before || empty_slots().next().is_some()) {
            c::variable_make_volatile(value);
        }
        result
    }
}
