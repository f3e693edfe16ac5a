//! What `add_header` will add, before it has.

use crate::nginx::{OK, Request, bytes};
use ngx::ffi::*;

unsafe extern "C" {
    // Every nginx with HTTP has it.
    static mut ngx_http_headers_filter_module: ngx_module_t;
}

/// The start of the headers filter's location configuration.
#[repr(C)]
struct HeadersConf {
    expires: [usize; 3],
    added: *mut ngx_array_t,
}

/// One `add_header`.
#[repr(C)]
struct AddedHeader {
    value: ngx_http_complex_value_t,
    name: ngx_str_t,
    handler_and_offset: [usize; 2],
    always: ngx_uint_t,
}

impl<'r> Request<'r> {
    /// The names of the `chosen` headers that `add_header` is about to put on the response.
    #[inline]
    pub fn headers_to_be_added(
        self,
        chosen: impl Fn(&[u8]) -> bool,
    ) -> impl Iterator<Item = &'r [u8]> {
        // SAFETY: see `HeadersConf`. A merged block has null or an array there, which outlasts the
        // request.
        let lines: &[AddedHeader] = unsafe {
            let index = ngx_http_headers_filter_module.ctx_index;
            let conf = (*self.raw().loc_conf.add(index)).cast::<HeadersConf>();
            (*conf).added.as_ref().map_or(&[], |added| added.as_slice())
        };
        // SAFETY: the name is in the configuration's pool, and nginx only reads the compiled value.
        lines.iter().filter_map(move |line| unsafe {
            let name = bytes(line.name);
            let applies = line.always != 0
                || matches!(self.status(), 200 | 201 | 204 | 206 | 301..=304 | 307 | 308);
            if !applies || !chosen(name) {
                return None;
            }
            let script = (&raw const line.value).cast_mut();
            let mut value = ngx_str_t::empty();
            let has_value =
                ngx_http_complex_value(self.0, script, &mut value) == OK && value.len > 0;
            has_value.then_some(name)
        })
    }
}
