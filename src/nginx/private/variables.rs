//! The values that a request keeps of its variables.

use crate::nginx::{Request, bytes, c};
use limit_id_policy::config::Variable;
use ngx::ffi::ngx_http_variable_t;

impl<'r> Request<'r> {
    /// As [`Self::variable`], but nothing keeps what reading it finds.
    pub fn peek(self, variable: Variable) -> &'r [u8] {
        // A context that was made meanwhile would be lost with the copy.
        if !self.has_slot_for(variable) || self.common_ctx_or_new().is_err() {
            return &[];
        }
        // SAFETY: it has a slot, and a value that was found lasts as long as the request.
        unsafe { bytes(c::variable_text(c::variable_peek(self.0, variable.0))) }
    }

    /// Has nginx work those with such a name out again, as what they show has changed.
    pub(in crate::nginx) fn forget_variables(self, is_outdated: impl Fn(&[u8]) -> bool) {
        // SAFETY: a request has a slot for each indexed variable. Zeros are a value that has not
        // been read.
        unsafe {
            let core = self.cycle().common().core;
            let variables = (*core).variables.as_slice::<ngx_http_variable_t>();
            for (index, variable) in variables.iter().enumerate() {
                if is_outdated(bytes(variable.name)) {
                    self.raw().variables.add(index).write(std::mem::zeroed());
                }
            }
        }
    }
}
