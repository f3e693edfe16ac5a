//! All that leans on what nginx does not promise to modules. Read each new nginx against this file.
//! `build/private.c` checks the layouts here that no header declares.

use super::body::in_memory;
use super::filters::{next_header, send};
use super::{Conf, OK, Request, bytes, c, string};
use limit_id_limiter::lock::Word;
use limit_id_policy::config::Variable;
use ngx::ffi::*;

use std::ptr::null_mut;

/// Among a connection's `buffered` bits, one that nginx does not use.
pub const SPARE_BUFFERED_BIT: u32 = 0x80;

/// As a request's `http_version`. Older headers do not name it.
pub const HTTP_3: ngx_uint_t = 3000;

/// The start of the auth_request module's location configuration. Each element of `variables`
/// starts with the variable's index.
#[repr(C)]
struct AuthRequestConf {
    uri: ngx_str_t,
    variables: *mut ngx_array_t,
}

/// The start of the headers filter's location configuration.
#[repr(C)]
struct HeadersConf {
    expires: [usize; 3],
    added: *mut ngx_array_t,
}

/// One `add_header`.
#[repr(C)]
struct AddedHeader {
    value: ngx_http_complex_value_t,
    name: ngx_str_t,
    handler_and_offset: [usize; 2],
    always: ngx_uint_t,
}

impl<'r> Request<'r> {
    /// The names of the `chosen` headers that `add_header` is about to put on the response.
    #[inline]
    pub fn headers_to_be_added(
        self,
        chosen: impl Fn(&[u8]) -> bool,
    ) -> impl Iterator<Item = &'r [u8]> {
        // SAFETY: see `HeadersConf`. A merged block has null or an array there, which outlasts the
        // request.
        let lines: &[AddedHeader] = unsafe {
            let index = ngx_http_headers_filter_module.ctx_index;
            let conf = (*self.raw().loc_conf.add(index)).cast::<HeadersConf>();
            (*conf).added.as_ref().map_or(&[], |added| added.as_slice())
        };
        // SAFETY: the name is in the configuration's pool, and nginx only reads the compiled value.
        lines.iter().filter_map(move |line| unsafe {
            let name = bytes(line.name);
            let applies = line.always != 0
                || matches!(self.status(), 200 | 201 | 204 | 206 | 301..=304 | 307 | 308);
            if !applies || !chosen(name) {
                return None;
            }
            let script = (&raw const line.value).cast_mut();
            let mut value = ngx_str_t::empty();
            let has_value =
                ngx_http_complex_value(self.0, script, &mut value) == OK && value.len > 0;
            has_value.then_some(name)
        })
    }
}

unsafe extern "C" {
    // Every nginx with HTTP has these.
    static mut ngx_http_headers_filter_module: ngx_module_t;
    static mut ngx_http_copy_filter_module: ngx_module_t;
}

/// Has the copy filter take the next body for the request's first, and ask anew what later filters
/// need.
///
/// # Safety
/// The request must be live, and all that the filter has passed on must be marked as sent.
pub unsafe fn reset_copy_filter(r: *mut ngx_http_request_t) {
    // SAFETY: the request is live. A request has a place for each module's context.
    unsafe { *(*r).ctx.add(ngx_http_copy_filter_module.ctx_index) = null_mut() }
}

impl Conf<'_> {
    /// The variables that `auth_request_set` fills in the block that is being merged.
    pub fn auth_request_variables(&self) -> Vec<Variable> {
        let Some(conf) = self.location_of(c"ngx_http_auth_request_module") else {
            return Vec::new();
        };
        // SAFETY: see `AuthRequestConf`. That module merges before this one, which leaves
        // `variables` null or an array.
        unsafe {
            let conf = &*conf.cast::<AuthRequestConf>();
            if conf.uri.len == 0 || conf.variables.is_null() || conf.variables.addr() == usize::MAX
            {
                return Vec::new();
            }
            let array = &*conf.variables;
            (0..array.nelts)
                .map(|place| array.elts.byte_add(place * array.size))
                .map(|element| self.hand_out(*element.cast()))
                .collect()
        }
    }

    /// What the rewrite module's directives compile to in the block that is being merged.
    fn rewrite_script(&self) -> Option<&ngx_array_t> {
        let conf = self.location_of(c"ngx_http_rewrite_module")?;
        // SAFETY: that module's configuration starts with its script, which is null or an array of
        // bytes.
        unsafe { (*conf.cast::<*const ngx_array_t>()).as_ref() }
    }

    /// Whether the rewrite module may answer in this block, by `return` or by a `rewrite` that
    /// redirects.
    pub fn may_return(&self) -> bool {
        // SAFETY: it only gives the address of a function, or null.
        let end_of_rewrite = unsafe { c::end_of_rewrite() };
        self.has_return()
            || end_of_rewrite.is_some_and(|function| self.has_instruction(function as *const ()))
    }

    /// Whether the block has a `return`, also one inside an `if`.
    pub fn has_return(&self) -> bool {
        self.has_instruction(ngx_http_script_return_code as *const ())
    }

    fn has_instruction(&self, function: *const ()) -> bool {
        let Some(script) = self.rewrite_script() else {
            return false;
        };
        // SAFETY: each instruction is aligned, and starts with its function. Instructions have
        // padding, which is why libc does the comparing.
        let is_at = |offset| unsafe {
            libc::memcmp(
                script.elts.byte_add(offset),
                (&raw const function).cast(),
                size_of::<usize>(),
            ) == 0
        };
        (0..script.nelts / size_of::<usize>()).any(|word| is_at(word * size_of::<usize>()))
    }
}

/// Has nginx start its cache manager process, which it does if a path has a manager. It has made
/// the paths' directories by now, so this one needs no name.
///
/// # Safety
/// For `init_module`, with its cycle.
pub unsafe fn add_manager(cycle: *mut ngx_cycle_t, manager: ngx_path_manager_pt) -> Option<()> {
    // SAFETY: zeros are an empty path, and `paths` holds pointers to paths in the cycle's pool.
    unsafe {
        let path = ngx_pcalloc((*cycle).pool, size_of::<ngx_path_t>()).cast::<ngx_path_t>();
        path.as_mut()?.manager = manager;
        let entry = ngx_array_push(&raw mut (*cycle).paths).cast::<*mut ngx_path_t>();
        *entry.as_mut()? = path;
    }
    Some(())
}

/// Takes all the pages of a new zone as one block of zeros.
///
/// # Safety
/// `pool` must be a zone that nginx has just set up.
pub unsafe fn take_all_pages(pool: *mut ngx_slab_pool_t) {
    // SAFETY: the zone is set up, and no other process has it yet. The block has `size` bytes.
    unsafe {
        let size = (*pool).pfree * ngx_pagesize;
        let block = ngx_slab_alloc(pool, size);
        // A new mapping is zeros, unless a debug build has filled it with junk.
        if !block.is_null() && block.cast::<u8>().read() != 0 {
            block.write_bytes(0, size);
        }
        (*pool).data = block;
    }
}

/// # Safety
/// `pool` must be null, or a zone of this module that stays mapped for `'a`.
pub unsafe fn words<'a>(pool: *mut ngx_slab_pool_t) -> Option<&'a [Word]> {
    // SAFETY: `take_all_pages` made the block, and all access to it is atomic.
    unsafe {
        if pool.is_null() || (*pool).data.is_null() {
            return None;
        }
        let size = (*pool).last.offset_from_unsigned((*pool).pages) * ngx_pagesize;
        Some(std::slice::from_raw_parts(
            (*pool).data.cast(),
            size / size_of::<Word>(),
        ))
    }
}

/// The upstream that is at work on the request.
///
/// # Safety
/// The request must be live, and the borrow must end before the next call into nginx.
pub unsafe fn live_upstream<'a>(r: *mut ngx_http_request_t) -> Option<&'a ngx_http_upstream_t> {
    // SAFETY: a live request's `upstream` is null or in its pool.
    unsafe { (*r).upstream.as_ref() }.filter(|upstream| !upstream.cleanup.is_null())
}

/// The status that one try at an upstream got, if it got a whole head.
pub fn status_of_try(state: &ngx_http_upstream_state_t) -> Option<u16> {
    (state.status != 0 && state.header_time != ngx_msec_t::MAX).then_some(state.status as u16)
}

/// nginx puts an empty entry between the tries of one upstream and those of the next.
pub fn is_between_upstreams(state: &ngx_http_upstream_state_t) -> bool {
    state.peer.is_null() && state.connect_time == 0
}

/// After early hints, nginx leaves 103 as the status of the try. This puts the final one in its
/// place.
///
/// # Safety
/// The request must be live.
pub unsafe fn note_final_status(r: *mut ngx_http_request_t) {
    // SAFETY: the request is live. `state` is null or the latest of the request's tries.
    unsafe {
        if let Some(upstream) = (*r).upstream.as_ref()
            && let Some(state) = upstream.state.as_mut()
            && status_of_try(state) == Some(103)
        {
            state.status = upstream.headers_in.status_n;
        }
    }
}

/// Only HTTP/2 can have both a length and trailers, and only its upstreams preserve their output.
///
/// # Safety
/// The request must be live.
pub unsafe fn may_add_trailers_to_length(r: *mut ngx_http_request_t) -> bool {
    // SAFETY: a live upstream has its configuration, which outlasts the request.
    unsafe {
        live_upstream(r).is_some_and(|upstream| {
            c::upstream_conf_preserve_output(upstream.conf)
                && c::upstream_conf_pass_trailers(upstream.conf)
        })
    }
}

/// Whether nginx has read the upstream's response to its end. `is_last` says that nginx thinks so.
///
/// # Safety
/// The request must be live.
pub unsafe fn has_read_response(r: *mut ngx_http_request_t, is_last: bool) -> bool {
    // SAFETY: a live request's upstream and that one's pipe are null or in its pool.
    unsafe {
        let Some(upstream) = (*r).upstream.as_ref() else {
            return false;
        };
        if !c::upstream_header_sent(upstream) {
            return false;
        }
        // FastCGI marks its end, though nginx also takes a closed connection for one.
        let may_just_close = bytes(upstream.schema) != b"fastcgi://";
        match upstream.pipe.as_ref() {
            Some(pipe) if c::upstream_buffering(upstream) => {
                c::pipe_upstream_done(pipe)
                    || may_just_close && c::pipe_upstream_eof(pipe) && pipe.length == -1
            }
            _ => is_last && (may_just_close || upstream.length == 0),
        }
    }
}

/// Whether the upstream that began the response has been given up. No last buffer follows then.
///
/// # Safety
/// The request must be live.
pub unsafe fn has_ended_upstream(r: *mut ngx_http_request_t) -> bool {
    // SAFETY: a live request's `upstream` is null or in its pool.
    unsafe {
        (*r).upstream
            .as_ref()
            .is_some_and(|it| c::upstream_header_sent(it))
            && live_upstream(r).is_none()
    }
}

/// Whether the client has cancelled its HTTP/3 stream, which shows on the write event alone.
///
/// # Safety
/// The request must be live.
pub unsafe fn is_cancelled_stream(r: *mut ngx_http_request_t) -> bool {
    // SAFETY: a live request has a connection with both events.
    unsafe { (*r).http_version == HTTP_3 && c::event_error((*(*r).connection).write) }
}

/// Whether the event tells of a client that is gone, or that has not read for `send_timeout`.
///
/// # Safety
/// The request must be live.
pub unsafe fn has_client_left(r: *mut ngx_http_request_t) -> bool {
    // SAFETY: a live request has a connection with both events.
    unsafe {
        let connection = (*r).connection;
        let write = (*connection).write;
        // A QUIC connection that closes orders its streams to end their requests at once, and then
        // waits for them. `worker_shutdown_timeout` gives the same order without the event's error.
        let is_quic_closed = (*r).http_version == HTTP_3
            && c::event_error((*connection).read)
            && c::connection_close(connection);
        if (*r).http_version == HTTP_3 {
            // A stream's reset sets it too, and must not make a later shutdown look like the
            // connection's close.
            c::event_set_error((*connection).read, false);
            if is_quic_closed {
                c::connection_set_close(connection, false);
            }
        }
        let has_timed_out = c::event_timedout(write) && !c::event_delayed(write);
        is_quic_closed || has_timed_out || c::connection_error(connection) || is_cancelled_stream(r)
    }
}

/// Has nginx take a client that has left for one that is there and always ready.
///
/// # Safety
/// The request must be a live main one, and from now on nothing may be written to its connection.
pub unsafe fn feign_ready_client(r: *mut ngx_http_request_t) {
    // SAFETY: a live request has a connection with both events. Nothing more is sent, so false
    // flags cannot lead to a write.
    unsafe {
        let write = (*(*r).connection).write;
        c::connection_set_error((*r).connection, false);
        // Before the head, a delay is a limit's, and leaving must not end it.
        if c::request_header_sent(r) || !c::event_delayed(write) {
            c::cancel_timer(write);
            c::event_set_delayed(write, false);
            c::event_set_timedout(write, false);
        }
        if c::request_header_sent(r) {
            // An include whose frames never go out would keep the turn to write for ever.
            (*(*r).connection).data = r.cast();
        }
        c::event_set_error(write, false);
        c::event_set_ready(write, true);
        if !(*r).stream.is_null() {
            c::event_set_active(write, false);
        }
    }
}

/// Whether HTTP/2 frames that are still queued point into the response's buffers.
///
/// # Safety
/// The connection must be live.
pub unsafe fn has_queued_frames(connection: *mut ngx_connection_t) -> bool {
    // SAFETY: it only reads a field of the live connection.
    unsafe { c::connection_buffered(connection) & NGX_HTTP_V2_BUFFERED != 0 }
}

/// Makes an HTTP upstream that has just read an interim head, such as a 103, ready for the next
/// head.
///
/// # Safety
/// The request must be live, with such an upstream. `reinit` is or calls that upstream's own
/// function.
pub unsafe fn expect_another_head(r: *mut ngx_http_request_t, reinit: ngx_http_handler_pt) -> bool {
    // SAFETY: the request is live, and has an upstream. This is what nginx does before it tries
    // another server.
    unsafe {
        let upstream = (*r).upstream;
        let head = &raw mut (*upstream).headers_in;
        head.write_bytes(0, 1);
        c::upstream_set_keepalive(upstream, false);
        (*head).content_length_n = -1;
        (*head).last_modified_time = -1;
        if let Some(state) = (*upstream).state.as_mut() {
            state.status = 0;
        }
        let init = |list| ngx_list_init(list, (*r).pool, 8, size_of::<ngx_table_elt_t>()) == OK;
        init(&raw mut (*head).headers)
            && init(&raw mut (*head).trailers)
            && reinit.is_some_and(|reinit| reinit(r) == OK)
    }
}

/// What a slow client left in the temporary file may be a gigabyte, which nginx would read back in
/// one go.
///
/// # Safety
/// The request must be live.
pub unsafe fn skip_temporary_file(r: *mut ngx_http_request_t) {
    // SAFETY: no thread is reading into the buffers. nginx refuses an empty buffer, so each keeps a
    // byte.
    unsafe {
        let Some(pipe) = live_upstream(r).and_then(|upstream| upstream.pipe.as_ref()) else {
            return;
        };
        if c::request_aio(r) {
            return;
        }
        for mut link in [pipe.busy, pipe.out] {
            while let Some(&ngx_chain_t { buf, next }) = link.as_ref() {
                if in_memory(&*buf).is_none() {
                    (*buf).file_pos = (*buf).file_pos.max((*buf).file_last - 1);
                }
                link = next;
            }
        }
    }
}

/// The upstream module's way to put a header into the fields where later filters look for it, which
/// differ between versions. `None` for a header that has no such field, or whose handler needs an
/// upstream.
pub fn header_copier<'r>(
    r: &'r ngx_http_request_t,
    name: &[u8],
) -> Option<&'r ngx_http_upstream_header_t> {
    use ngx::http::{HttpModuleMainConf, NgxHttpUpstreamModule};
    const INDEXED: [&str; 6] = [
        "cache-control",
        "content-encoding",
        "content-type",
        "etag",
        "expires",
        "server",
    ];
    let known = INDEXED
        .into_iter()
        .find(|known| name.eq_ignore_ascii_case(known.as_bytes()))?;
    let known = string(known.as_bytes());
    let copiers = (&raw const NgxHttpUpstreamModule::main_conf(r)?.headers_in_hash).cast_mut();
    // SAFETY: nginx only reads the hash and the name, and the hash holds these.
    unsafe {
        let key = ngx_hash_key(known.data, known.len);
        let found = ngx_hash_find(copiers, key, known.data, known.len);
        found.cast::<ngx_http_upstream_header_t>().as_ref()
    }
}

/// Whether a later filter or the connection still has some of the response.
///
/// # Safety
/// The request must be live.
pub unsafe fn has_unsent_output(r: *mut ngx_http_request_t) -> bool {
    // SAFETY: a live request has a connection. The copy filter comes before this module's.
    unsafe {
        c::connection_buffered((*r).connection) & !SPARE_BUFFERED_BIT != 0
            || c::request_buffered(r) & !NGX_HTTP_COPY_BUFFERED != 0
            || !(*r).postponed.is_null()
    }
}

/// # Safety
/// For the header filter, in place of the next one.
pub unsafe fn replace_built_in_page<'r>(request: Request<'r>, body: &'r [u8]) -> ngx_int_t {
    request.clear_content_length();
    // SAFETY: the head has not gone out, and the body lasts as long as the request.
    unsafe {
        let result = send(request.0, body, next_header);
        // Tells the code that is sending the built-in page to leave its body out.
        c::request_set_header_only(request.0, true);
        result
    }
}

impl Request<'_> {
    /// Whether a subrequest, such as a mirror, may go on after the response.
    #[inline]
    pub(super) fn is_shared(self) -> bool {
        // SAFETY: the request is live.
        unsafe { c::request_count(self.0) > 1 }
    }
}
