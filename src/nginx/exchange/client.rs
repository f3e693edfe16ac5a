//! Keeps from nginx that the client has left, for as long as the response is awaited.
//!
//! Any part of nginx that sees a broken connection ends the whole request: a mirror as it finishes,
//! an error page, an include. So the connection's events and its writes pass through here first.
//!
//! Every unsafe function here needs the live request that the exchange belongs to.

use super::{Exchange, exchange_of};
use crate::nginx::{Global, OK, Request, at_end_of_turn, c, guarded, private};
use ngx::ffi::*;
use std::cell::{Cell, RefCell};
use std::ptr::null_mut;
use std::rc::Rc;

/// nginx's handler for both events of any request's connection.
static REQUEST_HANDLER: Global<ngx_event_handler_pt> = Global(Cell::new(None));

thread_local! {
    /// Those on their way to an error page, for which nginx puts its own handlers back.
    static UNGUARDED: RefCell<Vec<Rc<Exchange>>> = const { RefCell::new(Vec::new()) };
    static GUARD_SOON: Box<dyn Fn()> = Box::new(at_end_of_turn(|_| {
        for exchange in UNGUARDED.take().iter().filter(|exchange| !exchange.request.get().is_null()) {
            // SAFETY: the pointer is null once the request has ended.
            unsafe { exchange.guard(exchange.request.get()) }
        }
    }));
}

#[derive(Default)]
pub(super) struct Client {
    pub has_left: Cell<bool>,
    send_chain: Cell<ngx_send_chain_pt>,
    finalize_upstream: Cell<Option<unsafe extern "C" fn(*mut ngx_http_request_t, ngx_int_t)>>,
}

impl Client {
    /// After a content handler has run.
    pub unsafe fn watch_upstream(&self, r: *mut ngx_http_request_t) {
        // SAFETY: the request is live.
        unsafe {
            let theirs = private::live_upstream(r).and_then(|upstream| upstream.finalize_request);
            if theirs.is_some_and(|it| it as *const () != finalize_upstream as *const ()) {
                self.finalize_upstream
                    .set((*(*r).upstream).finalize_request.replace(finalize_upstream));
            }
        }
    }

    /// A connection may serve further requests.
    pub unsafe fn stop_guarding(&self, r: *mut ngx_http_request_t) {
        // SAFETY: the request is live.
        let connection = unsafe { (*r).connection };
        // SAFETY: so is its connection.
        unsafe {
            if (*connection)
                .send_chain
                .is_some_and(|it| it as *const () == send_chain as *const ())
            {
                (*connection).send_chain = self.send_chain.get();
            }
            if self.has_left.get() {
                c::connection_set_error(connection, true);
            }
        }
    }
}

impl Exchange {
    /// Again whenever nginx may have put its own functions back: for an error page, a subrequest's
    /// too, and with the head.
    pub(super) unsafe fn guard(&self, r: *mut ngx_http_request_t) {
        // SAFETY: the request is live, so its connection's events have nginx's handler for
        // requests, or this one.
        unsafe {
            if !self.is_awaited(r) {
                return;
            }
            let connection = (*r).connection;
            for event in [(*connection).read, (*connection).write] {
                if (*event)
                    .handler
                    .is_some_and(|it| it as *const () != on_event as *const ())
                {
                    REQUEST_HANDLER.0.set((*event).handler.replace(on_event));
                }
            }
            if (*connection)
                .send_chain
                .is_some_and(|it| it as *const () != send_chain as *const ())
            {
                self.client
                    .send_chain
                    .set((*connection).send_chain.replace(send_chain));
            }
            if c::connection_error(connection) {
                self.lose_client(r);
            }
        }
    }
}

unsafe extern "C" fn finalize_upstream(r: *mut ngx_http_request_t, status: ngx_int_t) {
    // SAFETY: nginx passes the live request in whose upstream `watch_upstream` put this function.
    guarded((), || unsafe {
        let Some(exchange) = Request::from_raw(r).exchange() else {
            return;
        };
        exchange
            .client
            .finalize_upstream
            .get()
            .inspect(|theirs| theirs(r, status));
        if status >= NGX_HTTP_SPECIAL_RESPONSE as ngx_int_t {
            UNGUARDED.with_borrow_mut(|exchanges| exchanges.push(Rc::clone(exchange)));
            GUARD_SOON.with(|guard_soon| guard_soon());
        }
    });
}

/// The main request of a connection that has one, and its exchange.
unsafe fn exchange_on<'r>(
    connection: *mut ngx_connection_t,
) -> Option<(*mut ngx_http_request_t, &'r Exchange)> {
    // SAFETY: the caller passes a connection whose `data` is a live request.
    unsafe {
        let r = (*(*connection).data.cast::<ngx_http_request_t>()).main;
        exchange_of(r).map(|exchange| (r, exchange))
    }
}

unsafe extern "C" fn on_event(event: *mut ngx_event_t) {
    // SAFETY: nginx passes an event of a request's connection, and replaces this handler when it
    // would its own.
    unsafe {
        let connection = (*event).data.cast::<ngx_connection_t>();
        if let Some((r, exchange)) =
            exchange_on(connection).filter(|&(r, exchange)| exchange.is_awaited(r))
        {
            let (has_left, write) = (private::has_client_left(r), (*connection).write);
            // What is left of `close` is the end of `worker_shutdown_timeout`.
            if !c::connection_close(connection) {
                if has_left {
                    guarded(OK, || exchange.lose_client(r));
                }
                // The request's body has been read, so a read could only find out that the client
                // is gone.
                if event != write {
                    if has_left {
                        c::post_event(write, &raw mut ngx_posted_events);
                    }
                    return ngx_http_block_reading(r);
                }
            }
        }
        REQUEST_HANDLER.0.get().inspect(|handler| handler(event));
    }
}

/// What is written for a client that has left, such as the output of a subrequest, goes nowhere.
unsafe extern "C" fn send_chain(
    connection: *mut ngx_connection_t,
    chain: *mut ngx_chain_t,
    limit: off_t,
) -> *mut ngx_chain_t {
    let failed = std::ptr::without_provenance_mut(usize::MAX);
    // SAFETY: `stop_guarding` takes this function away before the request ends. Nothing here can
    // panic.
    unsafe {
        let Some((r, exchange)) = exchange_on(connection) else {
            return failed;
        };
        if !exchange.client.has_left.get() {
            let rest = exchange
                .client
                .send_chain
                .get()
                .map_or(failed, |send| send(connection, chain, limit));
            if rest != failed || !exchange.is_awaited(r) {
                return rest;
            }
            exchange.client.has_left.set(true);
        }
        private::feign_ready_client(r);
        if private::has_queued_frames(connection) {
            return chain;
        }
        c::connection_set_buffered(
            connection,
            c::connection_buffered(connection) & !NGX_LOWLEVEL_BUFFERED,
        );
        ngx_chain_update_sent(chain, off_t::MAX);
    }
    null_mut()
}
