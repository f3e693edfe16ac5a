//! A call to the upstream that outlives its client, so that the response can be recorded.

mod head;
mod relay;
mod waiting;

pub use relay::Ending;

use super::filters::next_header;
use super::phases::Global;
use super::{App, ERROR, Module, OutOfMemory, Request, bytes, c, elements, guarded, string};
use ngx::ffi::*;
use relay::Relay;
use std::cell::{Cell, RefCell};
use std::ffi::c_void;
use std::rc::Rc;

static NEXT_BODY: Global<ngx_http_output_body_filter_pt> = Global(Cell::new(None));
/// While there is none, the filters need not look at a request.
static OPEN_EXCHANGES: Global<usize> = Global(Cell::new(0));

/// One try to pass the request on.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Contact {
    Unreached,
    /// Some of the request went out, and no status came back.
    Unanswered,
    Answered(u16),
}

/// [`Module::exchange`] must lead to it until [`Module::on_exchange_end`] is called.
#[derive(Default)]
pub struct Exchange {
    /// Null once the request has ended.
    request: Cell<*mut ngx_http_request_t>,
    content_handler: Cell<ngx_http_handler_pt>,
    has_started: Cell<bool>,
    /// How many tries there were when the request became a GET for some page.
    tries_as_sent: Cell<Option<usize>>,
    accepted_encodings: RefCell<Vec<(*mut ngx_table_elt_t, ngx_str_t)>>,
    relay: Relay,
}

/// Keeps the rest of the response from the client until it is dropped. It may outlive the request.
pub struct Hold(Rc<Exchange>);

impl Drop for Hold {
    fn drop(&mut self) {
        // SAFETY: the pointer is null once the request has ended.
        unsafe { self.0.relay.release(self.0.request.get()) }
    }
}

impl Request<'_> {
    pub fn open_exchange(self) -> Result<Rc<Exchange>, OutOfMemory> {
        // SAFETY: the entry is ours to fill. nginx runs it once, after those of the request's upstreams.
        let cleanup = unsafe { ngx_http_cleanup_add(self.0, 0).as_mut() }.ok_or(OutOfMemory)?;
        let exchange = Rc::new(Exchange { request: Cell::new(self.0), ..Exchange::default() });
        cleanup.handler = Some(close);
        cleanup.data = Rc::into_raw(Rc::clone(&exchange)).cast_mut().cast();
        OPEN_EXCHANGES.0.update(|open| open + 1);
        Ok(exchange)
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

    fn tries(&self) -> &[ngx_http_upstream_state_t] {
        // SAFETY: it is null or an array of these.
        unsafe { self.raw().upstream_states.as_ref().map_or(&[], |states| states.as_slice()) }
    }
}

unsafe extern "C" fn close(exchange: *mut c_void) {
    // SAFETY: this is the reference that `open_exchange` gave up, and the request is still whole.
    unsafe {
        let exchange = Rc::from_raw(exchange.cast::<Exchange>());
        exchange.restore_encodings();
        let request = Request::from_raw(exchange.request.take());
        guarded((), || App::on_exchange_end(request));
    }
    OPEN_EXCHANGES.0.update(|open| open - 1);
}

impl Exchange {
    /// For each location that the request passes on its way to a content handler.
    pub fn enter_location(&self, request: Request<'_>) {
        if !request.is_post_or_patch() {
            self.tries_as_sent.set(self.tries_as_sent.get().or(Some(request.tries().len())));
        }
        let is_unwrapped = |handler| handler as *const () != handle_content as *const ();
        if request.raw().content_handler.is_some_and(is_unwrapped) {
            // SAFETY: the request is live, and has not reached its content phase.
            self.content_handler.set(unsafe { (*request.0).content_handler.replace(handle_content) });
        }
    }

    /// Whether a content handler has been given the request.
    pub fn has_started(&self) -> bool {
        self.has_started.get()
    }

    /// What became of each try, in order. `None` if the request was not meant for an upstream.
    pub fn contacts(&self, request: Request<'_>) -> Option<Vec<Contact>> {
        let tries = request.tries().iter().take(self.tries_as_sent.get().unwrap_or(usize::MAX));
        let contacts = tries.map(|state| match state.status {
            1.. if state.header_time != ngx_msec_t::MAX => Contact::Answered(state.status as u16),
            _ if state.bytes_sent > 0 => Contact::Unanswered,
            _ => Contact::Unreached,
        });
        (!request.raw().upstream.is_null()).then(|| contacts.collect())
    }

    /// For the header filter: copies up to `limit` bytes of the body, and has [`Module::on_response_whole`] called.
    pub fn listen(&self, request: Request<'_>, limit: usize) {
        // SAFETY: the request is live.
        unsafe { self.relay.listen(request.0, limit) }
    }

    /// For the header filter and [`Module::on_response_whole`].
    pub fn hold(self: &Rc<Self>) -> Hold {
        self.relay.hold();
        Hold(Rc::clone(self))
    }

    /// A retry may accept other encodings, so the upstream is asked for none.
    fn hide_encodings(&self, request: Request<'_>) {
        self.restore_encodings();
        // SAFETY: the list holds this request's headers, whose text nginx only reads.
        unsafe {
            for header in elements::<ngx_table_elt_t>(&raw const (*request.0).headers_in.headers) {
                if bytes((*header).key).eq_ignore_ascii_case(b"Accept-Encoding") {
                    let accepted = std::mem::replace(&mut (*header).value, string(c"identity".to_bytes()));
                    self.accepted_encodings.borrow_mut().push((header, accepted));
                }
            }
        }
    }

    fn restore_encodings(&self) {
        for (header, accepted) in self.accepted_encodings.take() {
            // SAFETY: the list is emptied before the request's pool goes.
            unsafe { (*header).value = accepted };
        }
    }
}

/// # Safety
/// The request must be live during `'r`.
#[inline]
unsafe fn exchange_of<'r>(r: *mut ngx_http_request_t) -> Option<&'r Exchange> {
    if OPEN_EXCHANGES.0.get() == 0 {
        return None;
    }
    // SAFETY: the caller's promise.
    App::exchange(unsafe { Request::from_raw(r) }).filter(|exchange| exchange.request.get() == r)
}

/// The upstream that is at work on the request.
///
/// # Safety
/// The request must be live, and the borrow must end before the next call into nginx.
unsafe fn live_upstream<'a>(r: *mut ngx_http_request_t) -> Option<&'a ngx_http_upstream_t> {
    // SAFETY: the caller's promise.
    unsafe { (*r).upstream.as_ref() }.filter(|upstream| !upstream.cleanup.is_null())
}

/// Does what `proxy_ignore_client_abort` would, for this request alone.
unsafe extern "C" fn handle_content(r: *mut ngx_http_request_t) -> ngx_int_t {
    // SAFETY: nginx passes a live request, and holds a reference to it until this returns. The body
    // is read, so an upstream has started by then.
    unsafe {
        let Some(exchange) = exchange_of(r) else { return ERROR };
        exchange.has_started.set(true);
        exchange.hide_encodings(Request::from_raw(r));
        let result = exchange.content_handler.get().map_or(ERROR, |handler| handler(r));
        if let Some(upstream) = live_upstream(r).filter(|&upstream| !c::upstream_upgrade(upstream)) {
            if !c::upstream_header_sent(upstream) {
                (*r).write_event_handler = Some(ngx_http_request_empty_handler);
            }
            (*r).read_event_handler = Some(on_read_event);
        }
        result
    }
}

unsafe extern "C" fn on_read_event(r: *mut ngx_http_request_t) {
    // SAFETY: nginx passes a live request. HTTP/2 reports a reset stream by this event.
    unsafe {
        ngx_http_block_reading(r);
        if let Some(exchange) = exchange_of(r).filter(|_| c::connection_error((*r).connection)) {
            exchange.relay.lose_client(r);
            c::post_event((*(*r).connection).write, &raw mut ngx_posted_events);
        }
    }
}

/// # Safety
/// Only during postconfiguration.
pub(super) unsafe fn install() {
    // SAFETY: the caller's promise.
    NEXT_BODY.0.set(unsafe { (&raw mut ngx_http_top_body_filter).replace(Some(filter_body)) });
}

/// # Safety
/// For the header filter, in place of the next one.
pub(super) unsafe fn pass_header(r: *mut ngx_http_request_t) -> ngx_int_t {
    // SAFETY: the caller's promise.
    unsafe {
        let Some(exchange) = exchange_of(r) else { return next_header(r) };
        exchange.restore_encodings();
        guarded(ERROR, || exchange.relay.pass_header(r))
    }
}

#[inline]
unsafe fn next_body(r: *mut ngx_http_request_t, chain: *mut ngx_chain_t) -> ngx_int_t {
    // SAFETY: it is the next filter's turn with this request.
    NEXT_BODY.0.get().map_or(ERROR, |next| unsafe { next(r, chain) })
}

unsafe extern "C" fn filter_body(r: *mut ngx_http_request_t, chain: *mut ngx_chain_t) -> ngx_int_t {
    // SAFETY: nginx passes a live request and a part of its response.
    unsafe { NEXT_BODY.0.get().filter(|_| OPEN_EXCHANGES.0.get() == 0).unwrap_or(filter_watched_body)(r, chain) }
}

#[inline(never)]
unsafe extern "C" fn filter_watched_body(r: *mut ngx_http_request_t, chain: *mut ngx_chain_t) -> ngx_int_t {
    // SAFETY: as for `filter_body`.
    unsafe {
        match exchange_of(r) {
            Some(exchange) => guarded(ERROR, || exchange.relay.pass_body(r, chain)),
            None => next_body(r, chain),
        }
    }
}
