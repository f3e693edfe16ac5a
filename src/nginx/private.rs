//! All that leans on what nginx does not promise to modules. Read each new nginx against this file.
//! `build/private.c` checks the layouts here that no header declares.

use super::{Conf, bytes, c};
use limit_id_engine::lock::Word;
use limit_id_policy::config::Variable;
use ngx::ffi::*;
use std::ptr::null_mut;

/// Among a connection's `buffered` bits, one that nginx does not use.
pub const SPARE_BUFFERED_BIT: u32 = 0x80;

/// As a request's `http_version`. Older headers do not name it.
pub const HTTP_3: ngx_uint_t = 3000;

/// The start of the auth_request module's location configuration. Each element of `variables` starts
/// with the variable's index.
#[repr(C)]
struct AuthRequestConf {
    uri: ngx_str_t,
    variables: *mut ngx_array_t,
}

impl Conf<'_> {
    /// The variables that `auth_request_set` fills in the block that is being merged.
    pub fn auth_request_variables(&self) -> Vec<Variable> {
        let Some(conf) = self.location_of(c"ngx_http_auth_request_module") else { return Vec::new() };
        // SAFETY: see `AuthRequestConf`. That module merges before this one, which leaves
        // `variables` null or an array.
        unsafe {
            let conf = &*conf.cast::<AuthRequestConf>();
            if conf.uri.len == 0 || conf.variables.is_null() || conf.variables.addr() == usize::MAX {
                return Vec::new();
            }
            let array = &*conf.variables;
            let index = |place: usize| array.elts.byte_add(place * array.size).cast::<usize>().read();
            (0..array.nelts).map(|place| self.hand_out(index(place))).collect()
        }
    }

    /// Whether the block that is being merged has a `return`, also one inside an `if`.
    pub fn has_return(&self) -> bool {
        let Some(conf) = self.location_of(c"ngx_http_rewrite_module") else { return false };
        // SAFETY: that module's configuration starts with its script, which is null or an array of
        // bytes. Each instruction is aligned, and starts with its function. Instructions have
        // padding, which is why libc does the comparing.
        unsafe {
            let Some(script) = (*conf.cast::<*const ngx_array_t>()).as_ref() else { return false };
            let wanted = ngx_http_script_return_code as *const () as usize;
            let is_return = |offset| {
                libc::memcmp(script.elts.byte_add(offset), (&raw const wanted).cast(), size_of::<usize>()) == 0
            };
            (0..script.nelts / size_of::<usize>()).any(|word| is_return(word * size_of::<usize>()))
        }
    }
}

/// Where the rewrite module's handler is, or null. That module is the first to join its phase.
///
/// # Safety
/// Only during postconfiguration.
pub unsafe fn rewrite_handler(conf: &Conf<'_>) -> *mut ngx_http_handler_pt {
    // SAFETY: the caller's promise.
    let handlers = unsafe { &(*conf.core_main()).phases[ngx_http_phases_NGX_HTTP_REWRITE_PHASE as usize].handlers };
    let is_there = handlers.nelts > 0 && conf.location_of(c"ngx_http_rewrite_module").is_some();
    if is_there { handlers.elts.cast() } else { null_mut() }
}

/// Has nginx start its cache manager process, which it does if a path has a manager. It has made the
/// paths' directories by now, so this one needs no name.
///
/// # Safety
/// For `init_module`, with its cycle.
pub unsafe fn add_manager(cycle: *mut ngx_cycle_t, manager: ngx_path_manager_pt) -> Option<()> {
    // SAFETY: zeros are an empty path, and `paths` holds pointers to paths in the cycle's pool.
    unsafe {
        let path = ngx_pcalloc((*cycle).pool, size_of::<ngx_path_t>()).cast::<ngx_path_t>().as_mut()?;
        path.manager = manager;
        *ngx_array_push(&raw mut (*cycle).paths).cast::<*mut ngx_path_t>().as_mut()? = path;
    }
    Some(())
}

/// Takes all the pages of a new zone as one block of zeros.
///
/// # Safety
/// `pool` must be a zone that nginx has just set up.
pub unsafe fn take_all_pages(pool: *mut ngx_slab_pool_t) {
    // SAFETY: the caller's promise.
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
        Some(std::slice::from_raw_parts((*pool).data.cast(), size / size_of::<Word>()))
    }
}

/// The upstream that is at work on the request.
///
/// # Safety
/// The request must be live, and the borrow must end before the next call into nginx.
pub unsafe fn live_upstream<'a>(r: *mut ngx_http_request_t) -> Option<&'a ngx_http_upstream_t> {
    // SAFETY: the caller's promise.
    unsafe { (*r).upstream.as_ref() }.filter(|upstream| !upstream.cleanup.is_null())
}

/// The status that one try at an upstream got, if it got a whole head.
pub fn status_of_try(state: &ngx_http_upstream_state_t) -> Option<u16> {
    (state.status != 0 && state.header_time != ngx_msec_t::MAX).then_some(state.status as u16)
}

/// After early hints, nginx leaves 103 as the status of the try. This puts the final one in its place.
///
/// # Safety
/// The request must be live.
pub unsafe fn note_final_status(r: *mut ngx_http_request_t) {
    // SAFETY: the caller's promise. `state` is null or the latest of the request's tries.
    unsafe {
        if let Some(upstream) = (*r).upstream.as_ref()
            && let Some(state) = upstream.state.as_mut().filter(|state| status_of_try(state) == Some(103))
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
    // SAFETY: the caller's promise.
    unsafe {
        live_upstream(r).is_some_and(|upstream| {
            c::upstream_conf_preserve_output(upstream.conf) && c::upstream_conf_pass_trailers(upstream.conf)
        })
    }
}

/// Whether nginx has read the upstream's response to its end. `is_last` says that nginx thinks so.
///
/// # Safety
/// The request must be live.
pub unsafe fn has_read_response(r: *mut ngx_http_request_t, is_last: bool) -> bool {
    // SAFETY: the caller's promise.
    unsafe {
        let Some(upstream) = (*r).upstream.as_ref().filter(|&upstream| c::upstream_header_sent(upstream)) else {
            return false;
        };
        // FastCGI marks its end, though nginx also takes a closed connection for one.
        let may_just_close = bytes(upstream.schema) != b"fastcgi://";
        match upstream.pipe.as_ref().filter(|_| c::upstream_buffering(upstream)) {
            Some(pipe) => {
                c::pipe_upstream_done(pipe) || may_just_close && c::pipe_upstream_eof(pipe) && pipe.length == -1
            }
            None => is_last && (may_just_close || upstream.length == 0),
        }
    }
}

/// Takes away the upstream's checks for a client that has left, as `proxy_ignore_client_abort` would.
///
/// # Safety
/// The request must be live, and its content handler must just have run.
pub unsafe fn ignore_client_abort(r: *mut ngx_http_request_t, on_read_event: ngx_http_event_handler_pt) {
    // SAFETY: the caller's promise.
    unsafe {
        if let Some(upstream) = live_upstream(r).filter(|&upstream| !c::upstream_upgrade(upstream)) {
            if !c::upstream_header_sent(upstream) {
                (*r).write_event_handler = Some(ngx_http_request_empty_handler);
            }
            (*r).read_event_handler = on_read_event;
        }
    }
}

/// Whether the client has cancelled its HTTP/3 stream, which shows on the write event alone.
///
/// # Safety
/// The request must be live.
pub unsafe fn is_cancelled_stream(r: *mut ngx_http_request_t) -> bool {
    // SAFETY: the caller's promise.
    unsafe { (*r).http_version == HTTP_3 && c::event_error((*(*r).connection).write) }
}

/// A QUIC connection that closes orders its streams to end their requests at once. This turns the
/// order into a plain error, and says if there was one. The connection waits for the stream.
///
/// # Safety
/// `stream` must be the live connection of an HTTP/3 request.
pub unsafe fn soften_quic_close(stream: *mut ngx_connection_t) -> bool {
    // SAFETY: the caller's promise. `worker_shutdown_timeout` sets `close` without the event's error.
    unsafe {
        let is_closed = c::connection_close(stream) && c::event_error((*stream).read);
        // A stream's reset sets it too, and must not make a later shutdown look like the connection's close.
        c::event_set_error((*stream).read, false);
        if is_closed {
            c::connection_set_close(stream, false);
            c::connection_set_error(stream, true);
        }
        is_closed
    }
}

/// Has the upstream take a client that has left for one that is always ready.
///
/// # Safety
/// The request must be live.
pub unsafe fn feign_ready_client(r: *mut ngx_http_request_t) {
    // SAFETY: the caller's promise. With `error` set, nothing more is written to the connection.
    unsafe {
        let write = (*(*r).connection).write;
        c::connection_set_error((*r).connection, true);
        c::cancel_timer(write);
        c::event_set_delayed(write, false);
        c::event_set_timedout(write, false);
        c::event_set_ready(write, true);
        if !(*r).stream.is_null() {
            c::event_set_active(write, false);
        }
    }
}

/// What a slow client left in the temporary file may be a gigabyte, which nginx would read back in one go.
///
/// # Safety
/// The request must be live.
pub unsafe fn skip_temporary_file(r: *mut ngx_http_request_t) {
    // SAFETY: no thread is reading into the buffers. nginx refuses an empty buffer, so each keeps a byte.
    unsafe {
        let pipe = live_upstream(r).filter(|_| !c::request_aio(r)).and_then(|upstream| upstream.pipe.as_ref());
        for mut link in pipe.into_iter().flat_map(|pipe| [pipe.busy, pipe.out]) {
            while let Some(&ngx_chain_t { buf, next }) = link.as_ref() {
                if super::body::in_memory(&*buf).is_none() {
                    (*buf).file_pos = (*buf).file_pos.max((*buf).file_last - 1);
                }
                link = next;
            }
        }
    }
}

/// The upstream module's way to put a header into the fields where later filters look for it, which
/// differ between versions. `None` for a header that has no such field, or whose handler needs an upstream.
pub fn header_copier<'r>(r: &'r ngx_http_request_t, name: &[u8]) -> Option<&'r ngx_http_upstream_header_t> {
    use ngx::http::{HttpModuleMainConf, NgxHttpUpstreamModule};
    const INDEXED: [&str; 6] = ["cache-control", "content-encoding", "content-type", "etag", "expires", "server"];
    let known =
        super::string(INDEXED.into_iter().find(|known| name.eq_ignore_ascii_case(known.as_bytes()))?.as_bytes());
    let copiers = (&raw const NgxHttpUpstreamModule::main_conf(r)?.headers_in_hash).cast_mut();
    // SAFETY: nginx only reads the hash and the name, and the hash holds these.
    unsafe {
        let found = ngx_hash_find(copiers, ngx_hash_key(known.data, known.len), known.data, known.len);
        found.cast_const().cast::<ngx_http_upstream_header_t>().as_ref()
    }
}
