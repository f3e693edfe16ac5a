//! The request's body.

use super::{Flow, OutOfMemory, Request, Stop, c};
use ngx::ffi::{ngx_buf_t, ngx_chain_t, ngx_read_file};
use std::borrow::Cow;
use std::cell::Cell;
use std::io;

/// Gives the [`Step::Fail`] for a body that is over so many bytes.
type OnExcess = fn(Request<'_>, usize) -> Stop;

pub(super) struct BodyCap {
    max_length: usize,
    arrived: Cell<u64>,
    on_excess: OnExcess,
}

/// # Safety
/// The chain and its buffers must stay valid and unchanged for `'a`.
pub(super) unsafe fn buffers<'a>(chain: *mut ngx_chain_t) -> impl Iterator<Item = &'a ngx_buf_t> {
    // SAFETY: the chain stays valid for `'a`, and each link has a buffer.
    unsafe { raw_buffers(chain).map(|buffer| &*buffer) }
}

/// # Safety
/// The links must stay valid and unchanged while the iterator is used.
#[inline]
pub(super) unsafe fn raw_buffers(
    mut chain: *mut ngx_chain_t,
) -> impl Iterator<Item = *mut ngx_buf_t> {
    std::iter::from_fn(move || {
        // SAFETY: each link is valid, and points to the next or to null.
        let link = unsafe { chain.as_ref() }?;
        chain = link.next;
        Some(link.buf)
    })
}

/// The buffer's bytes, if it has them in memory.
pub(super) fn in_memory(buffer: &ngx_buf_t) -> Option<&[u8]> {
    // SAFETY: in such a buffer, `pos` to `last` is readable.
    unsafe {
        if !c::buffer_is_in_memory(buffer) || buffer.pos.is_null() {
            return None;
        }
        let length = buffer.last.offset_from_unsigned(buffer.pos);
        Some(std::slice::from_raw_parts(buffer.pos, length))
    }
}

pub(super) fn size_of_buffer(buffer: &ngx_buf_t) -> u64 {
    match in_memory(buffer) {
        Some(bytes) => bytes.len() as u64,
        None => (buffer.file_last - buffer.file_pos) as u64,
    }
}

/// Lets its owner use it again.
///
/// # Safety
/// The buffer must be live.
pub(super) unsafe fn mark_sent(buffer: *mut ngx_buf_t) {
    // SAFETY: the buffer is live, and each position stays within it.
    unsafe { ((*buffer).pos, (*buffer).file_pos) = ((*buffer).last, (*buffer).file_last) }
}

impl<'r> Request<'r> {
    /// Whether the client announced a body that nginx has not thrown away.
    pub fn has_body(self) -> bool {
        let headers = &self.raw().headers_in;
        // SAFETY: the request is live.
        unsafe {
            (headers.content_length_n > 0 || c::headers_chunked(headers))
                && !c::request_discard_body(self.0)
        }
    }

    /// Whether the client announced a body that nginx has thrown away, as it does for `return`.
    pub fn has_dropped_body(self) -> bool {
        let is_length = |digits: &[u8]| digits.iter().any(|&digit| digit != b'0');
        !self.has_body() && self.headers_named("Content-Length").any(is_length)
    }

    /// The Content-Length, which a chunked body has only once it is read.
    pub fn announced_length(self) -> u64 {
        self.raw().headers_in.content_length_n.max(0) as u64
    }

    /// Whether all of the body is there. [`Until::BodyIsRead`](super::Until::BodyIsRead) fetches
    /// it.
    pub fn is_body_read(self) -> bool {
        // SAFETY: it is null or this request's body.
        unsafe {
            self.raw()
                .request_body
                .as_ref()
                .is_some_and(|body| body.rest <= 0)
                && !c::request_request_body_no_buffering(self.0)
        }
    }

    /// Whether nothing has begun to read the body.
    pub fn is_body_untouched(self) -> bool {
        self.raw().request_body.is_null()
    }

    /// Whether [`Until::BodyIsRead`](super::Until::BodyIsRead) has work to do. Even an empty body
    /// may end late.
    pub fn awaits_body(self) -> bool {
        // SAFETY: the request is live.
        self.is_body_untouched() && !unsafe { c::request_discard_body(self.0) }
    }

    /// Cuts a body of unknown length short as it is read. `None` lifts that.
    pub fn cap_body(self, cap: Option<(usize, OnExcess)>) -> Result<(), OutOfMemory> {
        let cap = match cap {
            Some((max_length, on_excess)) => Some(&*self.pool().put(BodyCap {
                max_length,
                arrived: Cell::new(0),
                on_excess,
            })?),
            None => None,
        };
        self.common_ctx_or_new()?.body_cap.set(cap);
        Ok(())
    }

    /// `length` gives the bytes that have just arrived.
    #[inline]
    pub(super) fn check_body_cap(self, length: impl FnOnce() -> u64) -> Flow {
        let Some(ctx) = self.common_ctx() else {
            return Ok(());
        };
        let Some(cap) = ctx.body_cap.get() else {
            return Ok(());
        };
        cap.arrived.set(cap.arrived.get() + length());
        if cap.arrived.get() <= cap.max_length as u64 {
            return Ok(());
        }
        ctx.body_cap.set(None);
        Err((cap.on_excess)(self, cap.max_length))
    }

    fn body_buffers(&self) -> impl Iterator<Item = &ngx_buf_t> {
        // SAFETY: the buffers last as long as the request, and sending them upstream uses copies.
        unsafe {
            buffers(
                self.raw()
                    .request_body
                    .as_ref()
                    .map_or(std::ptr::null_mut(), |body| body.bufs),
            )
        }
    }

    pub fn body_length(self) -> u64 {
        self.body_buffers().map(size_of_buffer).sum()
    }

    /// Up to `length` bytes of the body from `offset`, out of memory or nginx's temporary file.
    pub fn body_part(&self, mut offset: u64, length: usize) -> io::Result<Cow<'_, [u8]>> {
        let mut part = Cow::Borrowed(&[][..]);
        for buffer in self.body_buffers() {
            let size = size_of_buffer(buffer);
            let wanted = size
                .saturating_sub(offset)
                .min((length - part.len()) as u64) as usize;
            match in_memory(buffer) {
                _ if wanted == 0 => {}
                Some(bytes) if part.is_empty() => {
                    part = Cow::Borrowed(&bytes[offset as usize..][..wanted])
                }
                Some(bytes) => part
                    .to_mut()
                    .extend_from_slice(&bytes[offset as usize..][..wanted]),
                None => append_from_file(part.to_mut(), buffer, offset, wanted)?,
            }
            offset = offset.saturating_sub(size);
        }
        Ok(part)
    }
}

fn append_from_file(
    part: &mut Vec<u8>,
    buffer: &ngx_buf_t,
    offset: u64,
    length: usize,
) -> io::Result<()> {
    // SAFETY: a buffer with content that is not in memory has a file. nginx moves the file's offset
    // as it reads, so it gets a copy.
    let mut file = unsafe { *buffer.file };
    // An upstream closes it once the response begins, unless this module had the body read.
    if file.fd < 0 {
        return Err(io::ErrorKind::NotFound.into());
    }
    let start = part.len();
    part.try_reserve(length)?;
    part.resize(start + length, 0);
    let position = buffer.file_pos + offset as libc::off_t;
    // SAFETY: the file is open, and `part` has room.
    let read = unsafe { ngx_read_file(&mut file, part[start..].as_mut_ptr(), length, position) };
    if read == length as isize {
        Ok(())
    } else {
        Err(io::ErrorKind::UnexpectedEof.into())
    }
}
