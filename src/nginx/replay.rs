//! From nginx's response to a record's, and back.

use super::filters::send;
use super::private::upstream::header_copier;
use super::{OK, OutOfMemory, Request, Stop, bytes, c, elements, string};
use limit_id_identity::record::{Field, Response};
use ngx::ffi::*;

/// # Safety
/// `list` must hold the headers or trailers of a response that lasts for `'r`, or be zeros.
unsafe fn fields<'r>(list: *const ngx_list_t) -> impl Iterator<Item = Field<'r>> {
    // SAFETY: the list holds headers that last for `'r`. A hash of 0 hides a header.
    unsafe {
        let shown = elements::<ngx_table_elt_t>(list).filter(|&header| (*header).hash != 0);
        shown.map(|header| (bytes((*header).key), bytes((*header).value)))
    }
}

impl<'r> Request<'r> {
    /// The status and headers as they stand, which later filters will change.
    pub fn response_head(self) -> Response<'r> {
        // SAFETY: the request is live, and the text lasts as long as it does.
        unsafe {
            let head = &(*self.0).headers_out;
            let content_type = Some((&b"Content-Type"[..], bytes(head.content_type)))
                .filter(|(_, it)| !it.is_empty());
            Response {
                status: self.status(),
                status_line: bytes(head.status_line),
                completes_location: !head.location.is_null(),
                headers: content_type
                    .into_iter()
                    .chain(self.response_headers())
                    .collect(),
                ..Response::default()
            }
        }
    }

    pub fn response_headers(self) -> impl Iterator<Item = Field<'r>> {
        // SAFETY: the request is live, and the text lasts as long as it does.
        unsafe { fields(&raw const (*self.0).headers_out.headers) }
    }

    pub fn response_trailers(self) -> Vec<Field<'r>> {
        // SAFETY: the request is live, and the text lasts as long as it does.
        unsafe { fields(&raw const (*self.0).headers_out.trailers).collect() }
    }

    /// Answers as if the upstream had just sent this.
    pub fn send_recorded(self, response: &Response<'r>) -> Result<Stop, OutOfMemory> {
        let r = self.0;
        // SAFETY: the request is live and unanswered. Each new entry is written whole.
        unsafe {
            let append = |list: *mut ngx_list_t, (name, value): Field<'r>| {
                let entry = ngx_list_push(list).cast::<ngx_table_elt_t>();
                if entry.is_null() {
                    return Err(OutOfMemory);
                }
                entry.write(self::entry(name, value));
                Ok(entry)
            };
            for &(name, value) in &response.headers {
                if self.add_indexed(name, value)? {
                    continue;
                }
                let header = append(&raw mut (*r).headers_out.headers, (name, value))?;
                if response.completes_location && name.eq_ignore_ascii_case(b"Location") {
                    (*r).headers_out.location = header;
                }
            }
            for &trailer in &response.trailers {
                append(&raw mut (*r).headers_out.trailers, trailer)?;
                c::request_set_expect_trailers(r, true);
            }
            self.set_status(response.status);
            (*r).headers_out.status_line = string(response.status_line);
            c::request_set_disable_not_modified(r, true);
            let body = response.body.unwrap_or_default();
            Ok(Stop::Answered(
                send(r, body, |r| ngx_http_send_header(r)) as i32
            ))
        }
    }

    fn add_indexed(self, name: &'r [u8], value: &'r [u8]) -> Result<bool, OutOfMemory> {
        let Some(&ngx_http_upstream_header_t {
            copy_handler: Some(add),
            conf,
            ..
        }) = header_copier(self.raw(), name)
        else {
            return Ok(false);
        };
        // The Content-Type handler looks one byte past the value.
        let copy = self.pool().zeroed(value.len() + 1)?;
        copy[..value.len()].copy_from_slice(value);
        // SAFETY: the request is live, and the handler copies the entry.
        let added = unsafe { add(self.0, &mut entry(name, &copy[..value.len()]), conf) };
        if added == OK {
            Ok(true)
        } else {
            Err(OutOfMemory)
        }
    }
}

fn entry(name: &[u8], value: &[u8]) -> ngx_table_elt_t {
    // SAFETY: zeros are valid for the other fields, some of which only some nginx versions have.
    ngx_table_elt_t {
        hash: 1,
        key: string(name),
        value: string(value),
        ..unsafe { std::mem::zeroed() }
    }
}
