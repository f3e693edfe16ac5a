//! Reading a request.

use super::module::{self, LocConf};
use super::{Cycle, Features, Pool, Registered, bytes, c, elements};
use limit_id_policy::admission::Arrival;
use ngx::ffi::{
    NGX_HTTP_OPTIONS, NGX_HTTP_POST, ngx_connection_t, ngx_http_request_t, ngx_table_elt_t,
};
use ngx::http::{HttpModuleServerConf, NgxHttpCoreModule};
use std::marker::PhantomData;
use std::net::IpAddr;

/// A request, for the length of one call from nginx. What it lends out lives in the request's pool.
#[derive(Clone, Copy)]
pub struct Request<'r>(pub(super) *mut ngx_http_request_t, PhantomData<*mut &'r ()>);

impl<'r> Request<'r> {
    /// # Safety
    /// The request must be live, and must not be finalized during `'r`.
    #[inline]
    pub(super) unsafe fn from_raw(request: *mut ngx_http_request_t) -> Self {
        Self(request, PhantomData)
    }

    /// For reading a field on the spot. The borrow must end before the next call into nginx.
    #[inline]
    pub(super) fn raw(&self) -> &ngx_http_request_t {
        // SAFETY: the request is live, and only this thread touches it.
        unsafe { &*self.0 }
    }

    #[inline]
    pub(super) fn connection(self) -> *mut ngx_connection_t {
        self.raw().connection
    }

    #[inline]
    pub fn pool(self) -> Pool<'r> {
        // SAFETY: the pool lives as long as the request.
        unsafe { Pool::from_raw(self.raw().pool) }
    }

    #[inline]
    pub fn is_main(self) -> bool {
        self.raw().main == self.0
    }

    /// The request that the client made.
    #[inline]
    pub fn main(self) -> Self {
        Self(self.raw().main, PhantomData)
    }

    /// Whether `error_page` sent the request here, or its response is already out (`post_action`).
    #[inline]
    pub fn is_error_page(self) -> bool {
        // SAFETY: the request is live.
        self.raw().err_status != 0 || unsafe { c::request_has_error_flag(self.0) }
    }

    #[inline]
    pub fn is_error_page_or_options(self) -> bool {
        self.is_options() || self.is_error_page()
    }

    /// What has brought the request to its location.
    #[inline]
    pub fn arrival(self) -> Arrival {
        if !self.is_error_page() {
            return Arrival::Direct;
        }
        // SAFETY: the request is live.
        let is_post_action = unsafe { c::request_post_action(self.0) };
        // `error_page` leaves here the status that the response must have: 0 for a bare `=`.
        match self.raw().err_status {
            _ if is_post_action || self.is_answered() => Arrival::AfterResponse,
            0 | 200..300 => Arrival::HandedOn,
            _ => Arrival::ErrorPage,
        }
    }

    #[inline]
    pub fn cycle(self) -> Cycle<'r> {
        // SAFETY: this module's entry is what `create_main` made, and nginx keeps it until its last
        // request ends.
        unsafe { Cycle::from_raw((*self.raw().main_conf.add(module::index())).cast()) }
    }

    #[inline]
    pub fn main_conf<F: Registered>(self) -> &'r F::Main {
        self.cycle().main_conf::<F>()
    }

    #[inline]
    pub fn loc_conf<F: Registered>(self) -> &'r F::Location {
        // SAFETY: as for `cycle`, with `create_location`. `Registered` vouches for the type.
        F::location(unsafe { &(*self.raw_loc_conf::<<F::All as Features>::Locations>()).features })
    }

    #[inline]
    pub(super) fn raw_loc_conf<L>(self) -> *const LocConf<L> {
        // SAFETY: every HTTP module has an entry.
        unsafe { *self.raw().loc_conf.add(module::index()) }.cast()
    }

    pub fn is_post(self) -> bool {
        self.raw().method == NGX_HTTP_POST as usize
    }

    #[inline]
    pub fn is_post_or_patch(self) -> bool {
        self.raw().method & (NGX_HTTP_POST | ngx::ffi::NGX_HTTP_PATCH) as usize != 0
    }

    /// In lower case and without the port. Empty if the client named none.
    pub fn host(self) -> &'r [u8] {
        // SAFETY: the text lasts as long as the request.
        unsafe { bytes(self.raw().headers_in.server) }
    }

    pub fn is_options(self) -> bool {
        self.raw().method == NGX_HTTP_OPTIONS as usize
    }

    /// Every header, as name and value.
    #[inline]
    pub fn headers(self) -> impl Iterator<Item = (&'r [u8], &'r [u8])> {
        // SAFETY: the list holds headers, whose text lasts as long as the request. If nginx failed
        // before it made the list, the list is zeros and so empty.
        unsafe {
            elements::<ngx_table_elt_t>(&raw const (*self.0).headers_in.headers)
                .map(|header| (bytes((*header).key), bytes((*header).value)))
        }
    }

    #[inline]
    pub fn headers_named(self, wanted: &str) -> impl Iterator<Item = &'r [u8]> {
        self.headers()
            .filter(move |(name, _)| name.eq_ignore_ascii_case(wanted.as_bytes()))
            .map(|(_, value)| value)
    }

    #[inline(always)]
    pub fn has_header(self, wanted: &str) -> bool {
        self.headers().any(|(name, _)| {
            name.len() == wanted.len() && name.eq_ignore_ascii_case(wanted.as_bytes())
        })
    }

    /// nginx refuses a request that has two.
    #[inline]
    pub fn authorization(self) -> Option<&'r [u8]> {
        self.value_of(self.raw().headers_in.authorization)
    }

    #[inline]
    pub fn content_type(self) -> Option<&'r [u8]> {
        self.value_of(self.raw().headers_in.content_type)
    }

    #[inline]
    fn value_of(self, header: *mut ngx_table_elt_t) -> Option<&'r [u8]> {
        // SAFETY: it is null or one of this request's headers.
        unsafe { header.as_ref().map(|header| bytes(header.value)) }
    }

    /// The query as it stands after rewrites.
    pub fn query(self) -> &'r [u8] {
        // SAFETY: the text lasts as long as the request.
        unsafe { bytes(self.raw().args) }
    }

    /// The path and query as the client sent them.
    pub fn original_uri(self) -> &'r [u8] {
        // SAFETY: the text lasts as long as the request.
        unsafe { bytes(self.main().raw().unparsed_uri) }
    }

    pub fn original_path(self) -> &'r [u8] {
        self.original_uri()
            .split(|byte| b"?#".contains(byte))
            .next()
            .unwrap_or_default()
    }

    pub fn original_query(self) -> &'r [u8] {
        self.original_uri()
            .splitn(2, |&byte| byte == b'?')
            .nth(1)
            .unwrap_or_default()
    }

    /// As the realip module left it. `None` on a Unix socket.
    #[inline]
    pub fn client_address(self) -> Option<IpAddr> {
        // SAFETY: a connection always has an address, as large as its family says.
        unsafe {
            let address = (*self.connection()).sockaddr;
            match i32::from((*address).sa_family) {
                libc::AF_INET => {
                    let address = &*address.cast::<libc::sockaddr_in>();
                    Some(address.sin_addr.s_addr.to_ne_bytes().into())
                }
                libc::AF_INET6 => {
                    let address = &*address.cast::<libc::sockaddr_in6>();
                    Some(address.sin6_addr.s6_addr.into())
                }
                _ => None,
            }
        }
    }

    pub(super) fn client_text(self) -> &'r [u8] {
        // SAFETY: the text is in the connection's pool or the request's.
        unsafe { bytes((*self.connection()).addr_text) }
    }

    pub(super) fn server_name(self) -> &'r [u8] {
        NgxHttpCoreModule::server_conf(self.raw())
            .map_or(&[], |server| server.server_name.as_bytes())
    }
}
