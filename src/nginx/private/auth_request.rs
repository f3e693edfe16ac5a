//! What `auth_request_set` fills.

use crate::nginx::Conf;
use limit_id_policy::config::Variable;
use ngx::ffi::{ngx_array_t, ngx_str_t};

/// The start of the auth_request module's location configuration. Each element of `variables`
/// starts with the variable's index.
#[repr(C)]
struct AuthRequestConf {
    uri: ngx_str_t,
    variables: *mut ngx_array_t,
}

impl Conf<'_> {
    /// Of the block that is being merged.
    pub fn has_auth_request(&self) -> bool {
        let conf = self.location_of(c"ngx_http_auth_request_module");
        // SAFETY: see `AuthRequestConf`. That module merges before this one.
        conf.is_some_and(|conf| unsafe { (*conf.cast::<AuthRequestConf>()).uri.len != 0 })
    }

    /// The variables that `auth_request_set` fills in the block that is being merged.
    pub fn auth_request_variables(&self) -> Vec<Variable> {
        let Some(conf) = self.location_of(c"ngx_http_auth_request_module") else {
            return Vec::new();
        };
        // SAFETY: see `AuthRequestConf`. That module merges before this one, which leaves
        // `variables` null or an array.
        unsafe {
            let conf = &*conf.cast::<AuthRequestConf>();
            if conf.uri.len == 0 || conf.variables.is_null() || conf.variables.addr() == usize::MAX
            {
                return Vec::new();
            }
            let array = &*conf.variables;
            (0..array.nelts)
                .map(|place| array.elts.byte_add(place * array.size))
                .map(|element| self.hand_out(*element.cast()))
                .collect()
        }
    }
}
