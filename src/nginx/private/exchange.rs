//! A call to the upstream that may outlive its client, so that the response can be recorded or
//! metered.

mod client;
mod interim;
mod relay;
mod waiting;

use super::upstream::note_final_status;
use crate::nginx::filters::{WatchedBody, next_body, next_header, push};
use crate::nginx::{Contact, ERROR, OutOfMemory, Request, c, guarded};
use ngx::ffi::*;
use relay::Relay;
use std::cell::Cell;
use std::ffi::{CStr, c_void};
use std::ptr::null_mut;
use std::rc::Rc;

/// What the upstream gets in place of the client's values, if the response is recorded: a retry may
/// accept other encodings, and has its own deadline.
const HIDDEN: [(&str, &CStr); 2] = [("Accept-Encoding", c"identity"), ("grpc-timeout", c"24H")];

/// What becomes of a metered call if its client leaves now. One that is recorded runs on anyway.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum OnLeaving {
    /// At once, also where nginx would go on to fill its cache, or would wait for the next write.
    Cancel,
    /// The body filter still sees the response.
    RunOn,
}

pub struct Exchange {
    /// Null once the request has ended.
    request: Cell<*mut ngx_http_request_t>,
    content_handler: Cell<ngx_http_handler_pt>,
    has_started: Cell<bool>,
    is_recorded: Cell<bool>,
    /// `None` unless it is metered.
    on_leaving: Cell<Option<OnLeaving>>,
    has_broken_off: Cell<bool>,
    /// How many tries there were when the request became a GET for some page.
    tries_as_sent: Cell<Option<usize>>,
    relay: Relay,
    client: client::Client,
    interim: interim::Interim,
    _watched: WatchedBody,
}

/// Keeps the rest of the response from the client until it is dropped. It may outlive the request.
pub struct Hold(Rc<Exchange>);

impl Drop for Hold {
    fn drop(&mut self) {
        // SAFETY: the pointer is null once the request has ended.
        unsafe { self.0.relay.release(self.0.request.get()) }
    }
}

impl<'r> Request<'r> {
    /// The request's exchange, which is opened if there is none.
    pub fn open_exchange(self) -> Result<&'r Rc<Exchange>, OutOfMemory> {
        self.common_ctx_or_new()?
            .exchange
            .get_or_try_init(|| {
                let exchange: &Rc<_> = self.pool().keep(Rc::new(Exchange {
                    request: Cell::new(self.0),
                    content_handler: Cell::default(),
                    has_started: Cell::default(),
                    is_recorded: Cell::default(),
                    on_leaving: Cell::default(),
                    has_broken_off: Cell::default(),
                    tries_as_sent: Cell::default(),
                    relay: Relay::default(),
                    client: Default::default(),
                    interim: Default::default(),
                    _watched: WatchedBody::new(),
                }))?;
                // SAFETY: the entry is ours to fill. nginx runs it once, after those of the
                // request's upstreams.
                let cleanup =
                    unsafe { ngx_http_cleanup_add(self.0, 0).as_mut() }.ok_or(OutOfMemory)?;
                cleanup.handler = Some(close);
                cleanup.data = Rc::as_ptr(exchange).cast_mut().cast();
                Ok(exchange)
            })
            .copied()
    }

    pub fn exchange(self) -> Option<&'r Rc<Exchange>> {
        self.common_ctx()?.exchange.get().copied()
    }

    /// Whether the location has `proxy_pass` or the like.
    pub fn has_content_handler(self) -> bool {
        self.raw().content_handler.is_some()
    }

    /// Goes down by one with each internal redirect.
    pub fn redirects_left(self) -> u32 {
        // SAFETY: the request is live.
        unsafe { c::request_uri_changes(self.0) }
    }
}

/// Puts our function in the place of nginx's, which `theirs` keeps, unless it is there already.
fn displace<F: Copy + PartialEq>(slot: &mut Option<F>, ours: F, theirs: &Cell<Option<F>>) {
    if slot.is_some_and(|function| function != ours) {
        theirs.set(slot.replace(ours));
    }
}

/// Undoes [`displace`], unless nginx has put another function there since.
fn put_back<F: Copy + PartialEq>(slot: &mut Option<F>, ours: F, theirs: &Cell<Option<F>>) {
    if *slot == Some(ours) {
        *slot = theirs.get();
    }
}

unsafe extern "C" fn close(exchange: *mut c_void) {
    guarded((), || {
        // SAFETY: the request's pool still holds it.
        let exchange = unsafe { &*exchange.cast::<Exchange>() };
        // SAFETY: the request ends only after this.
        unsafe { exchange.client.stop_guarding(exchange.request.take()) };
    });
}

impl Exchange {
    /// Has it outlive its client, until the body's observers have seen the end.
    pub fn record(&self) {
        self.is_recorded.set(true);
    }

    pub fn is_recorded(&self) -> bool {
        self.is_recorded.get()
    }

    pub fn set_on_leaving(&self, request: Request<'_>, on_leaving: OnLeaving) {
        if self.on_leaving.replace(Some(on_leaving)) != Some(on_leaving) {
            // SAFETY: the request is live.
            unsafe { self.guard(request.0) }
        }
    }

    fn is_meter_waiting(&self) -> bool {
        self.on_leaving.get() == Some(OnLeaving::RunOn)
    }

    /// Whether the upstream has failed in the middle of its response. A timeout is not that.
    pub fn has_broken_off(&self) -> bool {
        self.has_broken_off.get()
    }

    /// For each location that the request passes on its way to a content handler.
    pub fn enter_location(&self, request: Request<'_>) {
        // SAFETY: the request is live.
        unsafe {
            note_final_status(request.0);
            self.guard(request.0);
        }
        if !request.is_post_or_patch() && self.tries_as_sent.get().is_none() {
            self.tries_as_sent.set(Some(request.tries().len()));
        }
        // SAFETY: the request is live, and has not reached its content phase.
        let slot = unsafe { &mut (*request.0).content_handler };
        displace(slot, handle_content, &self.content_handler);
    }

    /// Whether a content handler has been given the request.
    pub fn has_started(&self) -> bool {
        self.has_started.get()
    }

    /// What became of each try, in order. `None` if the request was not meant for an upstream.
    pub fn contacts(&self, request: Request<'_>) -> Option<Vec<Contact>> {
        // SAFETY: the request is live.
        unsafe { note_final_status(request.0) };
        if !request.has_had_upstream() {
            return None;
        }
        let count = self.tries_as_sent.get().unwrap_or(usize::MAX);
        Some(
            request
                .tries()
                .iter()
                .take(count)
                .map(Contact::of)
                .collect(),
        )
    }

    /// For an observer of the head, or of the end of the body.
    pub fn hold(self: &Rc<Self>) -> Hold {
        self.relay.hold();
        Hold(Rc::clone(self))
    }
}

/// # Safety
/// The request must be live during `'r`.
#[inline]
pub(in crate::nginx) unsafe fn exchange_of<'r>(r: *mut ngx_http_request_t) -> Option<&'r Exchange> {
    if !WatchedBody::any() {
        return None;
    }
    // SAFETY: the request is live during `'r`.
    let exchange = unsafe { Request::from_raw(r) }.exchange()?;
    (exchange.request.get() == r).then_some(exchange)
}

unsafe extern "C" fn handle_content(r: *mut ngx_http_request_t) -> ngx_int_t {
    // SAFETY: nginx passes a live request, and holds a reference to it until this returns. The body
    // is read, so an upstream has started by then.
    guarded(ERROR, || unsafe {
        let Some(exchange) = exchange_of(r) else {
            return ERROR;
        };
        for (name, value) in HIDDEN {
            if exchange.is_recorded.get()
                && Request::from_raw(r).replace_header(name, value).is_err()
            {
                return ERROR;
            }
        }
        exchange.has_started.set(true);
        let result = exchange
            .content_handler
            .get()
            .map_or(ERROR, |handler| handler(r));
        exchange.interim.skip_interim_heads(r);
        exchange.client.watch_upstream(r);
        exchange.guard(r);
        result
    })
}

/// # Safety
/// For the header filter, in place of the next one.
pub(in crate::nginx) unsafe fn pass_header(r: *mut ngx_http_request_t) -> ngx_int_t {
    // SAFETY: the request is live, and it is the next filter's turn.
    unsafe {
        match exchange_of(r) {
            Some(exchange) => exchange.pass_header(r),
            None => next_header(r),
        }
    }
}

/// # Safety
/// For the header filter, with a subrequest.
pub(in crate::nginx) unsafe fn pass_subrequests_header(r: *mut ngx_http_request_t) -> ngx_int_t {
    // SAFETY: the subrequest is live. A main request outlives its subrequests.
    unsafe {
        if let Some(exchange) = exchange_of((*r).main) {
            exchange.guard((*r).main);
        }
        next_header(r)
    }
}

/// # Safety
/// For the body filter, in place of the next one.
pub(in crate::nginx) unsafe fn pass_body(
    r: *mut ngx_http_request_t,
    chain: *mut ngx_chain_t,
) -> ngx_int_t {
    // SAFETY: the request is live, and it is the next filter's turn with this chain.
    unsafe {
        match exchange_of(r) {
            Some(exchange) => exchange.pass_body(r, chain),
            None => next_body(r, chain),
        }
    }
}

/// # Safety
/// As for [`pass_body`], with a part of which nothing is left.
pub(in crate::nginx) unsafe fn pass_nothing(r: *mut ngx_http_request_t) -> ngx_int_t {
    // SAFETY: the request is live, and it is the next filter's turn.
    unsafe {
        match exchange_of(r) {
            Some(exchange) if exchange.is_relaying(r) => exchange.pass_body(r, null_mut()),
            _ => push(r),
        }
    }
}
