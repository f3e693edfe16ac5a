//! Shaping a response's status and headers.

use super::module;
use super::{OutOfMemory, Request, bytes, c, elements, string};
use ngx::ffi::{ngx_list_push, ngx_table_elt_t};
use std::ptr::null_mut;

impl<'r> Request<'r> {
    #[inline]
    pub fn status(self) -> u16 {
        self.raw().headers_out.status as u16
    }

    /// Whether the response's head is out, as it is for `post_action`.
    pub fn is_answered(self) -> bool {
        // SAFETY: the request is live.
        unsafe { c::request_header_sent(self.0) }
    }

    pub fn set_status(self, status: u16) {
        // SAFETY: the request is live.
        unsafe {
            (*self.0).headers_out.status = status.into();
            (*self.0).headers_out.status_line.len = 0;
            (*self.0).err_status = 0;
        }
    }

    #[inline]
    pub fn add_header(self, name: &'r [u8], value: &'r [u8]) -> Result<(), OutOfMemory> {
        // SAFETY: the list holds headers, and the new one is written whole: zeros are valid for the
        // fields that only some nginx versions have.
        unsafe {
            let header =
                ngx_list_push(&raw mut (*self.0).headers_out.headers).cast::<ngx_table_elt_t>();
            if header.is_null() {
                return Err(OutOfMemory);
            }
            header.write(ngx_table_elt_t {
                hash: 1,
                key: string(name),
                value: string(value),
                ..std::mem::zeroed()
            });
        }
        Ok(())
    }

    /// Hides every response header of this name.
    pub fn remove_header(self, name: &[u8]) {
        // SAFETY: the list holds this response's headers; a hash of 0 hides a header.
        unsafe {
            for header in elements::<ngx_table_elt_t>(&raw const (*self.0).headers_out.headers) {
                if (*header).hash != 0 && bytes((*header).key).eq_ignore_ascii_case(name) {
                    (*header).hash = 0;
                }
            }
        }
    }

    pub fn set_content_type(self, content_type: &'r [u8]) {
        // SAFETY: the request is live, and nginx only reads the text.
        let headers = unsafe { &mut (*self.0).headers_out };
        headers.content_type = string(content_type);
        headers.content_type_len = content_type.len();
        headers.content_type_lowcase = null_mut();
    }

    pub(super) fn clear_content_length(self) {
        // SAFETY: it is null or a header of this response; a hash of 0 hides a header.
        unsafe {
            (*self.0).headers_out.content_length_n = -1;
            if let Some(header) = std::mem::take(&mut (*self.0).headers_out.content_length).as_mut()
            {
                header.hash = 0;
            }
        }
    }

    /// Takes back the `Location` of a redirect that will not be sent.
    pub fn clear_location(self) {
        // SAFETY: it is null or a header of this response; a hash of 0 hides a header.
        unsafe {
            if let Some(location) = std::mem::take(&mut (*self.0).headers_out.location).as_mut() {
                location.hash = 0;
            }
        }
    }

    /// Sets a mark that an internal redirect wipes.
    pub fn mark(self) {
        // SAFETY: this is the module's own context slot, and a mark is never dereferenced.
        unsafe { *self.raw().ctx.add(module::index()) = self.0.cast() }
    }

    pub fn is_marked(self) -> bool {
        // SAFETY: this is the module's own context slot.
        unsafe { !(*self.raw().ctx.add(module::index())).is_null() }
    }
}
