//! Finding a worker's requests by its connections, so that none has to join a list, and ending one
//! from outside its own events.

use crate::nginx::{Cycle, Request, c, guarded};
use ngx::ffi::ngx_http_request_t;
use std::ffi::c_void;

impl Cycle<'_> {
    /// Each client's request that this worker has, in every version of HTTP.
    pub fn each_request(self, mut visit: impl FnMut(Request<'_>)) {
        type Visit<'v> = &'v mut dyn FnMut(Request<'_>);
        unsafe extern "C" fn call(r: *mut ngx_http_request_t, visit: *mut c_void) {
            // SAFETY: the request is live, and `visit` is the one below.
            guarded((), || unsafe {
                (*visit.cast::<Visit<'_>>())(Request::from_raw(r))
            });
        }
        let mut visit: Visit<'_> = &mut visit;
        // SAFETY: this is nginx's thread, and no safe function ends a request or a connection.
        unsafe { c::visit_requests(Some(call), (&raw mut visit).cast()) }
    }
}

impl Request<'_> {
    /// Ends the request later in this turn of the event loop. Other streams of its connection go
    /// on. Does nothing, and gives false, while the upstream's response must run to its end.
    pub fn cut_off(self) -> bool {
        // SAFETY: the request is live, and its exchange belongs to it.
        unsafe {
            let is_awaited =
                super::exchange::exchange_of(self.0).is_some_and(|it| it.is_awaited(self.0));
            if !is_awaited {
                c::request_cut_off(self.0);
            }
            !is_awaited
        }
    }

    /// Whether its client is gone, or it is cut off.
    pub fn is_ending(self) -> bool {
        // SAFETY: the request is live.
        unsafe { c::connection_error(self.connection()) }
    }
}
