//! Lets one feature read a response's body as it passes, and take bytes out of it.
//!
//! What stays of a buffer goes on in that buffer, so a slow client still holds the upstream back.

use super::body::{in_memory, mark_sent, raw_buffers, size_of_buffer};
use super::filters::WatchedBody;
use super::private::upstream::has_ended_upstream;
use super::{ERROR, OutOfMemory, Registered, Request, c};
use limit_id_llm::Edit;
use ngx::ffi::*;
use std::cell::{Cell, RefCell};
use std::ptr::null_mut;

#[derive(Clone, Copy)]
pub enum Passing<'p> {
    Part(&'p [u8]),
    /// The client does not have the last byte yet. What the feature gives as [`Edit::before`] is
    /// added.
    End {
        is_whole: bool,
    },
}

/// What becomes of a buffer's bytes, and what follows them.
type Change = (Option<Box<Edit>>, Option<Box<Edit>>);

pub(super) struct Editor {
    filter: fn(Request<'_>, Passing<'_>) -> Option<Box<Edit>>,
    /// The bytes that are still to come, or `u64::MAX`. `None` after the end.
    left: Cell<Option<u64>>,
    /// The buffers that it has added, with their bytes. One that has been sent is used again.
    own: RefCell<Vec<(*mut ngx_buf_t, Vec<u8>)>>,
    _watched: WatchedBody,
}

impl Request<'_> {
    /// On seeing the head: has [`Feature::filter_body`](super::Feature::filter_body) called, before
    /// any observer sees the body. A feature that `may_shorten` it takes its length away.
    pub fn filter_body<F: Registered>(self, may_shorten: bool) -> Result<(), OutOfMemory> {
        let length = u64::try_from(self.raw().headers_out.content_length_n);
        let editor = Editor {
            filter: F::filter_body,
            left: Cell::new(Some(length.unwrap_or(u64::MAX))),
            own: RefCell::default(),
            _watched: WatchedBody::new(),
        };
        self.common_ctx_or_new()?
            .observers
            .editor
            .set(Some(self.pool().keep(editor)?));
        // SAFETY: the request is live.
        unsafe {
            c::request_set_filter_need_in_memory(self.0, true);
            c::request_set_allow_ranges(self.0, false);
        }
        if may_shorten {
            self.clear_content_length();
        }
        Ok(())
    }
}

impl Editor {
    /// Has `pass` send on what is left of the chain, which may be nothing.
    ///
    /// # Safety
    /// `chain` must be the part of the request's response that the body filter was given.
    #[inline]
    pub unsafe fn edit(
        &self,
        request: Request<'_>,
        chain: *mut ngx_chain_t,
        pass: impl FnOnce(Option<*mut ngx_chain_t>) -> ngx_int_t,
    ) -> ngx_int_t {
        // SAFETY: no later filter has seen the chain, so its buffers are this one's to change.
        unsafe {
            let first_changed =
                raw_buffers(chain).find_map(|buffer| Some((buffer, self.show(request, &*buffer)?)));
            let Some((buffer, change)) = first_changed else {
                return pass(Some(chain));
            };
            self.edit_from(request, chain, buffer, change)
                .map_or(ERROR, |mut links| {
                    pass((!links.is_empty()).then_some(links.as_mut_ptr()))
                })
        }
    }

    /// # Safety
    /// As for [`Self::edit`]. The buffers up to `first` have been shown, and only that one changes.
    #[cold]
    unsafe fn edit_from(
        &self,
        request: Request<'_>,
        chain: *mut ngx_chain_t,
        first: *mut ngx_buf_t,
        change: Change,
    ) -> Result<Vec<ngx_chain_t>, OutOfMemory> {
        // SAFETY: no later filter has seen the buffers. No borrow of a buffer lasts into its
        // change.
        unsafe {
            let mut rest = raw_buffers(chain);
            let mut edited: Vec<_> = rest
                .by_ref()
                .take_while(|&buffer| buffer != first)
                .collect();
            edited.extend(self.apply(request, first, change)?.into_iter().flatten());
            for buffer in rest {
                match self.show(request, &*buffer) {
                    None => edited.push(buffer),
                    Some(change) => {
                        edited.extend(self.apply(request, buffer, change)?.into_iter().flatten())
                    }
                }
            }
            Ok(linked(edited))
        }
    }

    #[inline]
    fn show(&self, request: Request<'_>, buffer: &ngx_buf_t) -> Option<Change> {
        let left = self.left.get()?;
        let part = in_memory(buffer).unwrap_or_default();
        let edit = if part.is_empty() {
            None
        } else {
            (self.filter)(request, Passing::Part(part))
        };
        let left = left.saturating_sub(part.len() as u64);
        // SAFETY: the buffer and the request are live. An upstream that fails leaves with an empty
        // flush.
        let (is_whole, is_cut_short) = unsafe {
            let is_empty_flush = part.is_empty() && c::buffer_flush(buffer);
            (
                left == 0 || c::buffer_last_buf(buffer),
                is_empty_flush && has_ended_upstream(request.0),
            )
        };
        let has_ended = is_whole || is_cut_short;
        self.left.set((!has_ended).then_some(left));
        let added = if has_ended {
            (self.filter)(request, Passing::End { is_whole })
        } else {
            None
        };
        (edit.is_some() || added.is_some()).then_some((edit, added))
    }

    /// # Safety
    /// The buffer must be one of the response that no later filter has seen.
    #[cold]
    unsafe fn apply(
        &self,
        request: Request<'_>,
        buffer: *mut ngx_buf_t,
        (edit, added): Change,
    ) -> Result<[Option<*mut ngx_buf_t>; 4], OutOfMemory> {
        // SAFETY: no later filter has seen the buffer. The range is checked against the buffer's
        // bytes. Zeros are an empty buffer.
        unsafe {
            let part = in_memory(&*buffer).unwrap_or_default();
            let Edit { before, kept } = edit.map_or(
                Edit {
                    before: Vec::new(),
                    kept: 0..part.len(),
                },
                |edit| *edit,
            );
            let before = self.buffer_of(request, before)?;
            let added = self.buffer_of(request, added.unwrap_or_default().before)?;
            if part.is_empty() {
                return Ok([added, Some(buffer), None, None]);
            }
            let kept = part[kept].as_ptr_range();
            let mut last = None;
            if c::buffer_last_buf(buffer) {
                let end: *mut ngx_buf_t = request.pool().put(std::mem::zeroed())?;
                c::buffer_end_response(end);
                c::buffer_set_last_buf(buffer, false);
                last = Some(end);
            }
            if kept.is_empty() {
                mark_sent(buffer);
            } else {
                ((*buffer).pos, (*buffer).last) = (kept.start.cast_mut(), kept.end.cast_mut());
                c::buffer_set_in_file(buffer, false);
            }
            Ok([before, (!kept.is_empty()).then_some(buffer), added, last])
        }
    }

    fn buffer_of(
        &self,
        request: Request<'_>,
        mut bytes: Vec<u8>,
    ) -> Result<Option<*mut ngx_buf_t>, OutOfMemory> {
        if bytes.is_empty() {
            return Ok(None);
        }
        let mut own = self.own.borrow_mut();
        // SAFETY: the buffers are in the request's pool, and nothing refers to one that is sent.
        // Zeros are an empty buffer. The bytes stay where they are until it is used again or the
        // pool goes.
        unsafe {
            let buffer = match own
                .iter()
                .position(|&(buffer, _)| size_of_buffer(&*buffer) == 0)
            {
                Some(sent) => own.swap_remove(sent).0,
                None => request.pool().put(std::mem::zeroed())?,
            };
            let std::ops::Range { start, end } = bytes.as_mut_ptr_range();
            buffer.write(ngx_buf_t {
                start,
                pos: start,
                last: end,
                end,
                ..std::mem::zeroed()
            });
            c::buffer_set_temporary(buffer, true);
            c::buffer_set_flush(buffer, true);
            own.push((buffer, bytes));
            Ok(Some(buffer))
        }
    }
}

/// Later filters copy the links that they keep.
fn linked(buffers: Vec<*mut ngx_buf_t>) -> Vec<ngx_chain_t> {
    let mut links: Vec<_> = buffers
        .into_iter()
        .map(|buf| ngx_chain_t {
            buf,
            next: null_mut(),
        })
        .collect();
    let first = links.as_mut_ptr();
    for index in 1..links.len() {
        // SAFETY: both are in the vector, which does not grow again.
        unsafe { (*first.add(index - 1)).next = first.add(index) };
    }
    links
}
