//! Serving a location.

use super::phases::{function, take};
use super::{Conf, DONE, ERROR, OK, OutOfMemory, Request, Stop, bytes, c, guarded};
use ngx::ffi::*;
use std::net::{IpAddr, TcpStream};
use std::os::fd::FromRawFd;

/// The other end of the socket itself, whatever realip makes of it.
pub enum Peer {
    UnixSocket,
    Address(IpAddr),
    /// It speaks the PROXY protocol or QUIC, or has left.
    Unknown,
}

impl Conf<'_> {
    /// Has a function answer in this block.
    pub fn serve_location<H: Fn(Request<'_>) -> Stop + Copy + 'static>(&mut self, _handler: H) {
        // SAFETY: it is live while the configuration is read.
        let location = unsafe { &mut *self.core_location() };
        location.handler = Some(serve::<H>);
        // As with `proxy_pass`, `/limits` then leads to `location /limits/`.
        // SAFETY: the name is in the configuration's pool.
        unsafe { c::location_set_auto_redirect(location, bytes(location.name).ends_with(b"/")) };
    }

    /// `None` unless the block is a location that matches by prefix.
    pub fn location_prefix(&self) -> Option<&[u8]> {
        // SAFETY: it is live while the configuration is read, and its name is in the
        // configuration's pool.
        let (is_prefix, name) = unsafe {
            (
                c::location_is_prefix(self.core_location()),
                bytes((*self.core_location()).name),
            )
        };
        (is_prefix && name.starts_with(b"/")).then_some(name)
    }
}

unsafe extern "C" fn serve<H: Fn(Request<'_>) -> Stop + Copy>(
    r: *mut ngx_http_request_t,
) -> ngx_int_t {
    // SAFETY: nginx passes a live request, and drops one reference to it when this returns `DONE`.
    // `serve_location` had a value of the type.
    unsafe {
        let request = Request::from_raw(r);
        let step = guarded(Stop::Fail(500), || {
            if request.is_main() {
                function::<H>()(request)
            } else {
                Stop::Fail(403)
            }
        });
        if let Stop::Answered(result) = step {
            return result as ngx_int_t;
        }
        let main = (*r).main;
        c::request_set_count(main, c::request_count(main) + 1);
        let result = take(r, step);
        if result != DONE {
            c::request_set_count(main, c::request_count(main) - 1);
        }
        result
    }
}

impl<'r> Request<'r> {
    pub fn method_name(self) -> &'r [u8] {
        // SAFETY: the text lasts as long as the request.
        unsafe { bytes(self.raw().method_name) }
    }

    /// Decoded, normalized and rewritten: what chose the location.
    pub fn current_path(self) -> &'r [u8] {
        // SAFETY: the text lasts as long as the request.
        unsafe { bytes(self.raw().uri) }
    }

    /// As the client sent it, with nothing but its escapes decoded.
    pub fn decoded_original_path(self) -> Result<&'r [u8], OutOfMemory> {
        let path = self.pool().copy(self.original_path())?;
        let start = path.as_mut_ptr();
        let (mut end, mut source) = (start, start);
        // SAFETY: nginx decodes in place, and never writes more than it has read.
        let length = unsafe {
            ngx_unescape_uri(&mut end, &mut source, path.len(), 0);
            end.offset_from_unsigned(start)
        };
        Ok(&path[..length])
    }

    pub fn peer(self) -> Peer {
        // SAFETY: the connection is live. The stream only borrows its descriptor, and is never
        // dropped.
        unsafe {
            let connection = &*self.connection();
            if !connection.proxy_protocol.is_null() {
                return Peer::Unknown;
            }
            if i32::from((*(*connection.listening).sockaddr).sa_family) == libc::AF_UNIX {
                return Peer::UnixSocket;
            }
            let socket = std::mem::ManuallyDrop::new(TcpStream::from_raw_fd(connection.fd));
            socket.peer_addr().map_or(Peer::Unknown, |address| {
                Peer::Address(address.ip().to_canonical())
            })
        }
    }

    /// Whether a `server_name` matched, as opposed to the request falling to the default server.
    pub fn is_for_named_server(self) -> bool {
        // SAFETY: a request has the configuration of its address, and the core module's of its
        // server.
        let is_default = unsafe {
            let server = *self.raw().srv_conf.add(ngx_http_core_module.ctx_index);
            (*(*self.raw().http_connection).addr_conf).default_server == server.cast()
        };
        !is_default || self.host().eq_ignore_ascii_case(self.server_name())
    }

    /// Sends a whole response, with the headers that were added.
    pub fn send_content(
        self,
        status: u16,
        content_type: &'static str,
        body: &[u8],
    ) -> Result<Stop, OutOfMemory> {
        let body = self.pool().copy(body)?.as_mut_ptr_range();
        // SAFETY: zeros are an empty buffer.
        let buffer = self
            .pool()
            .put::<ngx_buf_t>(unsafe { std::mem::zeroed() })?;
        (buffer.start, buffer.end) = (body.start, body.end);
        (buffer.pos, buffer.last) = (body.start, body.end);
        // SAFETY: the request is live, the buffer is in its pool, and filters copy the chain's
        // link.
        let result = unsafe {
            c::buffer_set_temporary(buffer, !body.is_empty());
            c::buffer_end_response(buffer);
            let discarded = ngx_http_discard_request_body(self.0);
            if discarded != OK {
                return Ok(Stop::Answered(discarded as i32));
            }
            (*self.0).headers_out.status = status.into();
            (*self.0).headers_out.content_length_n = body.end.offset_from(body.start) as _;
            self.set_content_type(content_type.as_bytes());
            // nginx compares types without their parameters.
            (*self.0).headers_out.content_type_len =
                content_type.find(';').unwrap_or(content_type.len());
            // An `If-Match` is about what the request has changed, and not about this answer.
            c::request_set_disable_not_modified(self.0, true);
            let sent = ngx_http_send_header(self.0);
            if sent == ERROR || sent > OK || c::request_header_only(self.0) {
                return Ok(Stop::Answered(sent as i32));
            }
            let next = std::ptr::null_mut();
            ngx_http_output_filter(self.0, &mut ngx_chain_t { buf: buffer, next })
        };
        Ok(Stop::Answered(result as i32))
    }
}
