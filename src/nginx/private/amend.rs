//! Changing a request on its way to the upstream.

use crate::nginx::body::{buffers, in_memory, size_of_buffer};
use crate::nginx::{OutOfMemory, Request, bytes, c, elements, string};
use ngx::ffi::*;
use std::ffi::CStr;
use std::ops::Range;
use std::ptr::null_mut;

/// What the client sent in a header.
pub struct Replaced<'r> {
    header: *mut ngx_table_elt_t,
    sent: ngx_str_t,
    replacement: ngx_str_t,
    earlier: Option<&'r Replaced<'r>>,
}

impl<'r> Request<'r> {
    /// Gives every header of this name another value, but for the filters of the response's head
    /// and for the log. The caller must observe the head and the end.
    pub fn replace_header(self, name: &str, value: &'static CStr) -> Result<(), OutOfMemory> {
        let replaced = &self.common_ctx_or_new()?.replaced_headers;
        // SAFETY: the list holds this request's headers, whose text nginx only reads.
        unsafe {
            let headers = elements::<ngx_table_elt_t>(&raw const (*self.0).headers_in.headers);
            for header in
                headers.filter(|&header| bytes((*header).key).eq_ignore_ascii_case(name.as_bytes()))
            {
                replaced.set(Some(self.pool().put(Replaced {
                    header,
                    sent: (*header).value,
                    replacement: string(value.to_bytes()),
                    earlier: replaced.get(),
                })?));
            }
        }
        self.show_replacements(true);
        Ok(())
    }

    /// Or else what the client sent. nginx's cache picks a variant by them both before and after
    /// the head.
    #[inline]
    pub(in crate::nginx) fn show_replacements(self, is_shown: bool) {
        let latest = self.common_ctx().and_then(|ctx| ctx.replaced_headers.get());
        for replaced in std::iter::successors(latest, |replaced| replaced.earlier) {
            // SAFETY: the header is in the request's pool.
            let header = unsafe { &mut *replaced.header };
            header.value = if is_shown {
                replaced.replacement
            } else {
                replaced.sent
            };
            // SAFETY: as is its name.
            self.forget_header_variable(unsafe { bytes(header.key) });
        }
    }

    #[cold]
    fn forget_header_variable(self, header: &[u8]) {
        let in_variable = |&byte: &u8| {
            if byte == b'-' {
                b'_'
            } else {
                byte.to_ascii_lowercase()
            }
        };
        self.forget_variables(|name| {
            name.strip_prefix(b"http_")
                .is_some_and(|it| it.iter().copied().eq(header.iter().map(in_variable)))
        });
    }

    /// Puts `text` in the place of some bytes of a body that has been read. What was lent out of
    /// the old body stays.
    pub fn splice_body(self, mut place: Range<u64>, text: &[u8]) -> Result<(), OutOfMemory> {
        let pool = self.pool();
        let old_length = self.body_length();
        let mut text = text.to_vec();
        assert!(
            self.is_body_read()
                && place.start <= place.end
                && place.end <= old_length
                && !text.is_empty()
        );
        // For a further try, the upstream module sends a file from its start again, and without
        // gaps.
        if !place.is_empty() {
            text.extend_from_slice(
                &self
                    .body_part(place.end, usize::MAX)
                    .map_err(|_| OutOfMemory)?,
            );
            place.end = old_length;
        }
        let text = pool.copy(&text)?;
        // SAFETY: a body that is read has its structure, and buffers that last as long as the
        // request. Zeros are an empty buffer. A subrequest that has begun keeps the old structure.
        unsafe {
            let body = pool.put(*(*self.0).request_body)?;
            let Range { start, end } = text.as_mut_ptr_range();
            let mut inserted = ngx_buf_t {
                start,
                pos: start,
                last: end,
                end,
                ..std::mem::zeroed()
            };
            c::buffer_set_temporary(&mut inserted, true);
            let before = cut(body.bufs, 0..place.start);
            let after = cut(body.bufs, place.end..old_length);
            let mut chain: *mut ngx_chain_t = null_mut();
            for mut buffer in [before, vec![inserted], after].concat().into_iter().rev() {
                c::buffer_set_last_buf(&mut buffer, chain.is_null());
                chain = pool.put(ngx_chain_t {
                    buf: pool.put(buffer)?,
                    next: chain,
                })?;
            }
            let length = old_length - (place.end - place.start) + text.len() as u64;
            let digits = string(pool.number(length)?);
            body.bufs = chain;
            (*self.0).request_body = body;
            (*self.0).headers_in.content_length_n = length as off_t;
            if let Some(header) = (*self.0).headers_in.content_length.as_mut() {
                header.value = digits;
            }
        }
        self.forget_variables(|name| {
            matches!(
                name,
                b"content_length" | b"http_content_length" | b"request_body"
            )
        });
        Ok(())
    }
}

/// Copies of the buffers that hold these bytes of a chain, cut to them.
///
/// # Safety
/// The chain must be valid.
unsafe fn cut(chain: *mut ngx_chain_t, wanted: Range<u64>) -> Vec<ngx_buf_t> {
    let mut offset = 0;
    // SAFETY: the chain is valid, and is only read.
    let pieces = unsafe { buffers(chain) }.filter_map(|buffer| {
        let size = size_of_buffer(buffer);
        let from = wanted.start.saturating_sub(offset);
        let to = wanted.end.saturating_sub(offset).min(size);
        offset += size;
        let mut piece = *buffer;
        if let Some(bytes) = in_memory(buffer) {
            let kept = bytes.get(from as usize..to as usize)?.as_ptr_range();
            (piece.pos, piece.last) = (kept.start.cast_mut(), kept.end.cast_mut());
            // A further try sends from here.
            piece.start = piece.pos;
        }
        piece.file_pos = buffer.file_pos + from as off_t;
        piece.file_last = buffer.file_pos + to as off_t;
        (from < to).then_some(piece)
    });
    pieces.collect()
}
