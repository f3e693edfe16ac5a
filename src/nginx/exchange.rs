//! A call to the upstream that outlives its client, so that the response can be recorded.

mod relay;
mod waiting;

use super::filters::{WatchedBody, next_body, next_header};
use super::{ERROR, Global, OutOfMemory, Request, bytes, c, elements, guarded, private, string};
use ngx::ffi::*;
use relay::Relay;
use std::cell::{Cell, RefCell};
use std::ffi::c_void;
use std::rc::Rc;

/// nginx's handler for the read event of any request's connection.
static REQUEST_READ_HANDLER: Global<ngx_event_handler_pt> = Global(Cell::new(None));

/// One try to pass the request on.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Contact {
    Unreached,
    /// Some of the request went out, and no status came back.
    Unanswered,
    Answered(u16),
}

pub struct Exchange {
    /// Null once the request has ended.
    request: Cell<*mut ngx_http_request_t>,
    content_handler: Cell<ngx_http_handler_pt>,
    has_started: Cell<bool>,
    /// How many tries there were when the request became a GET for some page.
    tries_as_sent: Cell<Option<usize>>,
    accepted_encodings: RefCell<Vec<(*mut ngx_table_elt_t, ngx_str_t)>>,
    relay: Relay,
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
                    tries_as_sent: Cell::default(),
                    accepted_encodings: RefCell::default(),
                    relay: Relay::default(),
                    _watched: WatchedBody::new(),
                }))?;
                // SAFETY: the entry is ours to fill. nginx runs it once, after those of the request's upstreams.
                let cleanup = unsafe { ngx_http_cleanup_add(self.0, 0).as_mut() }.ok_or(OutOfMemory)?;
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

    fn tries(&self) -> &[ngx_http_upstream_state_t] {
        // SAFETY: it is null or an array of these.
        unsafe { self.raw().upstream_states.as_ref().map_or(&[], |states| states.as_slice()) }
    }
}

unsafe extern "C" fn close(exchange: *mut c_void) {
    guarded((), || {
        // SAFETY: the request's pool still holds it.
        let exchange = unsafe { &*exchange.cast::<Exchange>() };
        exchange.request.take();
        exchange.restore_encodings();
    });
}

impl Exchange {
    /// For each location that the request passes on its way to a content handler.
    pub fn enter_location(&self, request: Request<'_>) {
        // SAFETY: the request is live.
        unsafe { private::note_final_status(request.0) };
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
        // SAFETY: the request is live.
        unsafe { private::note_final_status(request.0) };
        let tries = request.tries().iter().take(self.tries_as_sent.get().unwrap_or(usize::MAX));
        let contacts = tries.map(|state| match private::status_of_try(state) {
            Some(status) => Contact::Answered(status),
            None if state.bytes_sent > 0 => Contact::Unanswered,
            None => Contact::Unreached,
        });
        (!request.raw().upstream.is_null()).then(|| contacts.collect())
    }

    /// For an observer of the head, or of the end of the body.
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
pub(super) unsafe fn exchange_of<'r>(r: *mut ngx_http_request_t) -> Option<&'r Exchange> {
    // SAFETY: the caller's promise.
    let request = WatchedBody::any().then(|| unsafe { Request::from_raw(r) })?;
    request.exchange().map(Rc::as_ref).filter(|exchange| exchange.request.get() == r)
}

unsafe extern "C" fn handle_content(r: *mut ngx_http_request_t) -> ngx_int_t {
    // SAFETY: nginx passes a live request, and holds a reference to it until this returns. The body
    // is read, so an upstream has started by then.
    guarded(ERROR, || unsafe {
        let Some(exchange) = exchange_of(r) else { return ERROR };
        exchange.has_started.set(true);
        exchange.hide_encodings(Request::from_raw(r));
        let result = exchange.content_handler.get().map_or(ERROR, |handler| handler(r));
        private::ignore_client_abort(r, Some(on_read_event));
        let read = (*(*r).connection).read;
        if (*r).http_version == private::HTTP_3
            && (*read).handler.is_some_and(|handler| handler as *const () != on_quic_read as *const ())
        {
            REQUEST_READ_HANDLER.0.set((*read).handler.replace(on_quic_read));
        }
        result
    })
}

/// Stands before nginx's handler, which would end the call together with the client's connection.
unsafe extern "C" fn on_quic_read(event: *mut ngx_event_t) {
    // SAFETY: nginx passes the read event of a request's connection. Nothing here can panic.
    unsafe {
        let stream = (*event).data.cast::<ngx_connection_t>();
        let r = (*(*stream).data.cast::<ngx_http_request_t>()).main;
        let is_calling = (*r).read_event_handler.is_some_and(|it| it as *const () == on_read_event as *const ());
        if is_calling && private::live_upstream(r).is_some() && private::soften_quic_close(stream) {
            on_read_event(r);
        } else if let Some(handler) = REQUEST_READ_HANDLER.0.get() {
            handler(event);
        }
    }
}

unsafe extern "C" fn on_read_event(r: *mut ngx_http_request_t) {
    // SAFETY: nginx passes a live request. HTTP/2 reports a reset stream by this event.
    guarded((), || unsafe {
        ngx_http_block_reading(r);
        if let Some(exchange) = exchange_of(r).filter(|_| c::connection_error((*r).connection)) {
            exchange.relay.lose_client(r);
            c::post_event((*(*r).connection).write, &raw mut ngx_posted_events);
        }
    });
}

/// # Safety
/// For the header filter, in place of the next one.
pub(super) unsafe fn pass_header(r: *mut ngx_http_request_t) -> ngx_int_t {
    // SAFETY: the caller's promise.
    unsafe {
        let Some(exchange) = exchange_of(r) else { return next_header(r) };
        exchange.restore_encodings();
        exchange.relay.pass_header(r)
    }
}

/// # Safety
/// For the body filter, in place of the next one.
pub(super) unsafe fn pass_body(r: *mut ngx_http_request_t, chain: *mut ngx_chain_t) -> ngx_int_t {
    // SAFETY: the caller's promise.
    unsafe { exchange_of(r).map_or_else(|| next_body(r, chain), |exchange| exchange.relay.pass_body(r, chain)) }
}
