//! The buffers of a response that are not yet passed on. Their owner reuses one once it is marked
//! as sent.
//!
//! Every unsafe function here needs the live request that the buffers belong to.

use crate::nginx::body::{buffers, in_memory, mark_sent, size_of_buffer};
use crate::nginx::{OK, OutOfMemory, c};
use ngx::ffi::*;
use std::cell::Cell;

/// A body over the limit goes through one buffer of this size, at the client's pace.
const SPARE_BYTES: usize = 32 << 10;

#[derive(Default)]
pub(super) struct Waiting {
    chain: Cell<*mut ngx_chain_t>,
    spare: Cell<*mut ngx_buf_t>,
}

impl Waiting {
    pub fn is_empty(&self) -> bool {
        self.chain.get().is_null()
    }

    pub unsafe fn add(
        &self,
        r: *mut ngx_http_request_t,
        chain: *mut ngx_chain_t,
    ) -> Result<(), OutOfMemory> {
        // SAFETY: the request is live, and nginx copies the links.
        if unsafe { ngx_chain_add_copy((*r).pool, self.chain.as_ptr(), chain) } == OK {
            Ok(())
        } else {
            Err(OutOfMemory)
        }
    }

    /// Gives the buffers themselves to a filter, which copies the links that it keeps.
    pub unsafe fn hand_over(
        &self,
        r: *mut ngx_http_request_t,
        filter: impl FnOnce(*mut ngx_chain_t) -> ngx_int_t,
    ) -> ngx_int_t {
        let handed = Self {
            chain: Cell::new(self.chain.take()),
            ..Self::default()
        };
        let result = filter(handed.chain.get());
        // SAFETY: the request is live.
        while unsafe { handed.take_first(r) }.is_some() {}
        result
    }

    /// The next piece to send: a copy of all the bytes, or of as many as the spare buffer takes
    /// once it is free.
    pub unsafe fn copy_some(
        &self,
        r: *mut ngx_http_request_t,
        takes_all: bool,
    ) -> Result<Option<*mut ngx_buf_t>, OutOfMemory> {
        // SAFETY: the request is live, the waiting buffers are unsent, and `end` bounds the piece.
        unsafe {
            let is_spare_in_use = self
                .spare
                .get()
                .as_ref()
                .is_some_and(|spare| size_of_buffer(spare) > 0);
            if self.chain.get().is_null() || is_spare_in_use {
                return Ok(None);
            }
            let size = buffers(self.chain.get()).map(size_of_buffer).sum::<u64>() as usize;
            if size == 0 {
                return Ok(self.take_first(r));
            }
            let piece = if takes_all {
                ngx_create_temp_buf((*r).pool, size)
            } else {
                self.spare(r)
            };
            let piece = piece.as_mut().ok_or(OutOfMemory)?;
            (piece.pos, piece.last) = (piece.start, piece.start);
            c::buffer_set_flush(piece, false);
            while let Some(link) = self.chain.get().as_ref() {
                let source = &mut *link.buf;
                let unsent = in_memory(source).unwrap_or_default();
                let room = piece.end.offset_from_unsigned(piece.last);
                let length = unsent.len().min(room);
                piece.last.copy_from_nonoverlapping(unsent.as_ptr(), length);
                piece.last = piece.last.add(length);
                c::buffer_set_flush(piece, c::buffer_flush(piece) || c::buffer_flush(source));
                if unsent.len() > room {
                    ngx_chain_update_sent(self.chain.get(), room as off_t);
                    break;
                }
                if let Some(buffer) = self.take_first(r) {
                    mark_sent(buffer);
                }
            }
            Ok(Some(piece))
        }
    }

    unsafe fn spare(&self, r: *mut ngx_http_request_t) -> *mut ngx_buf_t {
        // SAFETY: the request is live. `recycled` has later filters let go of it soon.
        unsafe {
            if self.spare.get().is_null()
                && let Some(spare) = ngx_create_temp_buf((*r).pool, SPARE_BYTES).as_mut()
            {
                c::buffer_set_recycled(spare, true);
                self.spare.set(spare);
            }
        }
        self.spare.get()
    }

    pub unsafe fn discard(&self, r: *mut ngx_http_request_t) {
        // SAFETY: the request is live, and no later filter has seen these buffers.
        unsafe {
            while let Some(buffer) = self.take_first(r) {
                mark_sent(buffer);
            }
        }
    }

    unsafe fn take_first(&self, r: *mut ngx_http_request_t) -> Option<*mut ngx_buf_t> {
        // SAFETY: the link is ours, and goes back to the pool as by `ngx_free_chain`.
        unsafe {
            let link = self.chain.get().as_mut()?;
            self.chain.set(link.next);
            link.next = (*(*r).pool).chain;
            (*(*r).pool).chain = link;
            Some(link.buf)
        }
    }
}
