//! Safe wrappers over nginx's C API: the module's only unsafe code.
//!
//! Two lifetimes make them safe. `'r` is a request and its pool. `'static` stands for a
//! configuration, which nginx keeps until its last request has ended; nothing that outlives a
//! configuration may hold on to such a reference. Everything here runs on nginx's own thread.
#![allow(unsafe_code)]

mod body;
mod c;
mod conf;
pub mod content;
mod filters;
mod log;
pub mod manager;
mod module;
mod park;
mod phases;
mod pool;
mod process;
mod request;
mod response;
mod rewrite;
mod shared;
mod timer;
mod trace;
pub mod upstream;
mod variable;
pub mod wake;

pub use conf::{Conf, ConfError, Place};
pub use filters::Filtered;
pub use log::{Level, log};
pub use module::{Block, Directive, Module};
pub use phases::{Flow, Phase, Step};
pub use pool::{Pool, PoolVec, Room};
pub use process::{clock, process, refresh_clock};
pub use request::Request;
pub use shared::SharedMemory;
pub use timer::{at_end_of_turn, every};
pub use trace::Trace;
pub use variable::{Template, Variable};

use ngx::ffi::{ngx_int_t, ngx_list_t, ngx_str_t};
use std::panic::{AssertUnwindSafe, catch_unwind};

/// The one implementation of [`Module`], whose types nginx's untyped pointers hold.
type App = crate::LimitId;
type Main = <App as Module>::Main;
type Location = <App as Module>::Location;
type Context<'r> = <App as Module>::Context<'r>;
type Ticket = <App as Module>::Ticket;

const OK: ngx_int_t = ngx::ffi::NGX_OK as ngx_int_t;
const ERROR: ngx_int_t = ngx::ffi::NGX_ERROR as ngx_int_t;
const DONE: ngx_int_t = ngx::ffi::NGX_DONE as ngx_int_t;
const DECLINED: ngx_int_t = ngx::ffi::NGX_DECLINED as ngx_int_t;

/// A pool could not grow.
#[derive(Clone, Copy, Debug)]
pub struct OutOfMemory;

/// Runs code that nginx calls. A panic would abort the worker; here it fails only this call.
#[inline(always)]
fn guarded<T>(on_panic: T, call: impl FnOnce() -> T) -> T {
    catch_unwind(AssertUnwindSafe(call)).unwrap_or_else(|_| {
        log(Level::Alert, format_args!("limit_id: internal error, please report it"));
        on_panic
    })
}

/// # Safety
/// The string's bytes must stay valid and unchanged for `'a`.
#[inline]
unsafe fn bytes<'a>(string: ngx_str_t) -> &'a [u8] {
    if string.len == 0 {
        return &[];
    }
    // SAFETY: the caller's promise.
    unsafe { std::slice::from_raw_parts(string.data, string.len) }
}

/// For strings that nginx only reads.
#[inline]
const fn string(bytes: &[u8]) -> ngx_str_t {
    ngx_str_t { len: bytes.len(), data: bytes.as_ptr().cast_mut() }
}

/// # Safety
/// `list` must hold elements of type `T` and stay valid while the iterator is used.
#[inline]
unsafe fn elements<T>(list: *const ngx_list_t) -> impl Iterator<Item = *mut T> {
    // SAFETY: the caller's promise.
    let (mut part, mut index) = (unsafe { &raw const (*list).part }, 0);
    std::iter::from_fn(move || {
        // SAFETY: each part holds `nelts` elements, and links to the next part or to null.
        unsafe {
            while index >= (*part).nelts {
                (part, index) = (std::ptr::NonNull::new((*part).next)?.as_ptr(), 0);
            }
            index += 1;
            Some((*part).elts.cast::<T>().add(index - 1))
        }
    })
}
