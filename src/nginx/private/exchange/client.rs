//! Keeps from nginx that the client has left, for as long as the response is awaited. A metered call
//! that is not awaited ends with its client.
//!
//! Any part of nginx that sees a broken connection ends the whole request: a mirror as it finishes,
//! an error page, an include. So the connection's events and its writes pass through here first.
//!
//! Every unsafe function here needs the live request that the exchange belongs to.

use super::{Exchange, OnLeaving, displace, exchange_of, put_back};
use crate::nginx::body::mark_sent;
use crate::nginx::private::connection::{
    feign_ready_client, has_client_left, has_failed_client, has_queued_frames,
};
use crate::nginx::private::upstream::live_upstream;
use crate::nginx::{OK, Request, at_end_of_turn, c, guarded};
use ngx::ffi::*;
use std::cell::{Cell, RefCell};
use std::ptr::null_mut;
use std::rc::Rc;

thread_local! {
    /// Those on their way to an error page, for which nginx puts its own handlers back.
    static UNGUARDED: RefCell<Vec<Rc<Exchange>>> = const { RefCell::new(Vec::new()) };
    static GUARD_SOON: Box<dyn Fn()> = Box::new(at_end_of_turn(|_| {
        for exchange in UNGUARDED.take() {
            let r = exchange.request.get();
            if !r.is_null() {
                // SAFETY: the pointer is null once the request has ended.
                unsafe { exchange.guard(r) }
            }
        }
    }));
}

#[derive(Default)]
pub(super) struct Client {
    pub has_left: Cell<bool>,
    /// What [`on_event`] has displaced, in the order of [`events`].
    event_handlers: [Cell<ngx_event_handler_pt>; 2],
    send_chain: Cell<ngx_send_chain_pt>,
    finalize_upstream: Cell<Option<unsafe extern "C" fn(*mut ngx_http_request_t, ngx_int_t)>>,
}

unsafe fn events(connection: *mut ngx_connection_t) -> [*mut ngx_event_t; 2] {
    // SAFETY: it is the connection of a live request.
    unsafe { [(*connection).read, (*connection).write] }
}

impl Client {
    /// After a content handler has run.
    pub unsafe fn watch_upstream(&self, r: *mut ngx_http_request_t) {
        // SAFETY: the request is live.
        unsafe {
            if live_upstream(r).is_some() {
                let slot = &mut (*(*r).upstream).finalize_request;
                displace(slot, finalize_upstream, &self.finalize_upstream);
            }
        }
    }

    /// Gives the connection its functions back, because it may outlive the request.
    pub unsafe fn stop_guarding(&self, r: *mut ngx_http_request_t) {
        // SAFETY: the request is live, and so is its connection.
        unsafe {
            let connection = (*r).connection;
            for (event, theirs) in events(connection).into_iter().zip(&self.event_handlers) {
                put_back(&mut (*event).handler, on_event, theirs);
            }
            put_back(&mut (*connection).send_chain, send_chain, &self.send_chain);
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
            let is_awaited = self.is_awaited(r);
            if !is_awaited && !self.ends_with_client(r) {
                return;
            }
            let connection = (*r).connection;
            let client = &self.client;
            for (event, theirs) in events(connection).into_iter().zip(&client.event_handlers) {
                displace(&mut (*event).handler, on_event, theirs);
            }
            if !is_awaited {
                return;
            }
            displace(
                &mut (*connection).send_chain,
                send_chain,
                &client.send_chain,
            );
            if c::connection_error(connection) {
                self.lose_client(r);
            }
        }
    }

    /// Whether an upstream is at work on a call that is to be cancelled.
    unsafe fn ends_with_client(&self, r: *mut ngx_http_request_t) -> bool {
        // SAFETY: the request is live, and a live upstream has its configuration.
        self.on_leaving.get() == Some(OnLeaving::Cancel)
            && unsafe {
                !self.is_awaited(r)
                    && live_upstream(r).is_some_and(|it| (*it.conf).ignore_client_abort == 0)
            }
    }
}

unsafe extern "C" fn finalize_upstream(r: *mut ngx_http_request_t, status: ngx_int_t) {
    // SAFETY: nginx passes the live request in whose upstream `watch_upstream` put this function.
    guarded((), || unsafe {
        let Some(exchange) = Request::from_raw(r).exchange() else {
            return;
        };
        // A buffered response that times out is a 502 too.
        let upstream = (*r).upstream;
        let peer = (*upstream).peer.connection.as_ref();
        exchange.has_broken_off.set(
            status == NGX_HTTP_BAD_GATEWAY as ngx_int_t
                && c::upstream_header_sent(upstream)
                && !peer.is_some_and(|peer| c::event_timedout(peer.read)),
        );
        if let Some(theirs) = exchange.client.finalize_upstream.get() {
            theirs(r, status);
        }
        if status >= NGX_HTTP_SPECIAL_RESPONSE as ngx_int_t {
            UNGUARDED.with_borrow_mut(|exchanges| exchanges.push(Rc::clone(exchange)));
            GUARD_SOON.with(|guard_soon| guard_soon());
        }
    });
}

/// # Safety
/// The connection's `data` must be a live request.
unsafe fn main_request(connection: *mut ngx_connection_t) -> *mut ngx_http_request_t {
    // SAFETY: every request points to its main one.
    unsafe { (*(*connection).data.cast::<ngx_http_request_t>()).main }
}

unsafe extern "C" fn on_event(event: *mut ngx_event_t) {
    // SAFETY: nginx passes an event of a request's connection. `stop_guarding` takes this handler
    // away before that request ends.
    unsafe {
        let connection = (*event).data.cast::<ngx_connection_t>();
        let r = main_request(connection);
        // The request's pool may go before this returns.
        let Some(exchange) = Request::from_raw(r).exchange().cloned() else {
            return;
        };
        let write = (*connection).write;
        if exchange.request.get() == r && exchange.is_awaited(r) {
            let has_left = has_client_left(r);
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
        let Some(theirs) = exchange.client.event_handlers[usize::from(event == write)].get() else {
            return;
        };
        theirs(event);
        if exchange.request.get() == r && exchange.ends_with_client(r) && has_failed_client(r) {
            if (*r).headers_out.status == 0 {
                (*r).headers_out.status = NGX_HTTP_CLIENT_CLOSED_REQUEST as ngx_uint_t;
            }
            // This has nginx end the request at once, as `worker_shutdown_timeout` does.
            c::connection_set_error(connection, true);
            c::connection_set_close(connection, true);
            theirs(event);
        }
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
        let r = main_request(connection);
        let Some(exchange) = exchange_of(r) else {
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
        feign_ready_client(r);
        if has_queued_frames(r) {
            return chain;
        }
        c::connection_set_buffered(
            connection,
            c::connection_buffered(connection) & !NGX_LOWLEVEL_BUFFERED,
        );
        // HTTP/2 puts a shadow in the place of a buffer whose start it has sent.
        if let Some(first) = chain.as_ref().map(|link| link.buf)
            && !(*r).stream.is_null()
            && (*first)
                .shadow
                .as_ref()
                .is_some_and(|it| it.last == (*first).last)
        {
            mark_sent((*first).shadow);
        }
        ngx_chain_update_sent(chain, off_t::MAX);
    }
    null_mut()
}
