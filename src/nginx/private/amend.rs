//! Changing a request on its way to the upstream.

use crate::nginx::body::{buffers, in_memory, size_of_buffer};
use crate::nginx::{OutOfMemory, Request, bytes, c, elements, string};
use ngx::ffi::*;
use std::ffi::CStr;
use std::io;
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

    /// Puts `text` in the place of some bytes of a body that has been read, and copies no others.
    ///
    /// For a further try, the upstream module sends a file from its start again, and without gaps.
    /// So bytes in a file are overwritten, with spaces where `text` is too short.
    pub fn splice_body(self, place: Range<u64>, mut text: &[u8]) -> io::Result<()> {
        let pool = self.pool();
        let no_memory = |OutOfMemory| io::ErrorKind::OutOfMemory;
        let old_length = self.body_length();
        assert!(self.is_body_read() && place.start <= place.end && place.end <= old_length);
        // SAFETY: a body that is read has its structure, and buffers that last as long as the
        // request. Zeros are an empty buffer. A subrequest that has begun keeps the old structure.
        unsafe {
            let body = pool.put(*(*self.0).request_body).map_err(no_memory)?;
            let mut pieces = cut(body.bufs, 0..place.start);
            for piece in cut(body.bufs, place.clone()) {
                if in_memory(&piece).is_none() {
                    text = overwrite(&piece, text)?;
                    pieces.push(piece);
                }
            }
            if !text.is_empty() {
                let Range { start, end } = pool.copy(text).map_err(no_memory)?.as_mut_ptr_range();
                let mut inserted = ngx_buf_t {
                    start,
                    pos: start,
                    last: end,
                    end,
                    ..std::mem::zeroed()
                };
                c::buffer_set_temporary(&mut inserted, true);
                pieces.push(inserted);
            }
            pieces.extend(cut(body.bufs, place.end..old_length));
            let length = pieces.iter().map(size_of_buffer).sum();
            let mut chain: *mut ngx_chain_t = null_mut();
            for mut buffer in pieces.into_iter().rev() {
                c::buffer_set_last_buf(&mut buffer, chain.is_null());
                let buf = pool.put(buffer).map_err(no_memory)?;
                chain = pool
                    .put(ngx_chain_t { buf, next: chain })
                    .map_err(no_memory)?;
            }
            let digits = string(pool.number(length).map_err(no_memory)?);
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

/// Fills a piece of nginx's temporary file with the start of `text`, and gives the rest.
///
/// # Safety
/// The piece must have a file.
unsafe fn overwrite<'t>(piece: &ngx_buf_t, text: &'t [u8]) -> io::Result<&'t [u8]> {
    let size = size_of_buffer(piece) as usize;
    let (start, rest) = text.split_at(size.min(text.len()));
    let mut bytes = start.to_vec();
    bytes.resize(size, b' ');
    // SAFETY: nginx moves the file's offset as it writes, so it gets a copy. It fails on a closed
    // file.
    let written = unsafe {
        let mut file = *piece.file;
        ngx_write_file(&mut file, bytes.as_mut_ptr(), size, piece.file_pos)
    };
    if written == size as isize {
        Ok(rest)
    } else {
        Err(io::ErrorKind::WriteZero.into())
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
