//! Safe wrappers over nginx's C API: the module's only unsafe code.
//!
//! `'r` is a request and its pool, and `'c` is a time in which a configuration cannot end. Nothing
//! is lent out for longer. Nothing here knows a feature by name.
//!
//! Only nginx's thread may touch nginx, or a `static mut` here. A [`Request`], [`Cycle`] or
//! [`Conf`] cannot leave that thread, so it proves the thread at no cost. A safe function without
//! one either works on any thread, or panics on another.
#![allow(unsafe_code)]

mod body;
mod c;
mod clock;
mod conf;
pub mod content;
mod cycle;
mod editor;
mod feature;
mod filters;
mod log;
pub mod module;
mod observer;
mod outcome;
mod phases;
mod pool;
mod private;
mod process;
mod replay;
mod request;
mod response;
mod shared;
mod timer;
mod user;
mod variable;
pub mod wake;

pub use clock::{clock, refresh_clock};
pub use conf::Conf;
pub use cycle::{Cycle, with_cycle};
pub use editor::Passing;
pub use feature::{Context, Directive, Feature, Features, Hooks, ProcessEvent, Registered};
pub use filters::Filtered;
pub use limit_id_policy::OutOfMemory;
pub use limit_id_policy::config::Level;
pub use log::log;
pub use observer::{Ending, Interest, Responder, ResponseEvent};
pub use outcome::{Contact, Outcome};
pub use phases::{Flow, Phase, Stop};
pub use pool::Pool;
pub use private::copies::{Script, Watcher, note_lack};
pub use private::exchange;
pub use private::park::{Until, Waker};
pub use private::suppose::{Input, Supposition};
pub use process::process;
pub use request::Request;
pub use shared::{Layout, Previous, Shared, Unwatched};
pub use timer::{at_end_of_turn, every};

use ngx::core::Status;
use ngx::ffi::{ngx_int_t, ngx_list_t, ngx_str_t};
use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

const OK: ngx_int_t = Status::NGX_OK.0;
const ERROR: ngx_int_t = Status::NGX_ERROR.0;
const AGAIN: ngx_int_t = Status::NGX_AGAIN.0;
const DONE: ngx_int_t = Status::NGX_DONE.0;
const DECLINED: ngx_int_t = Status::NGX_DECLINED.0;

/// The thread that nginx runs on. A fork keeps its id.
static THREAD: AtomicUsize = AtomicUsize::new(0);

fn this_thread() -> usize {
    // SAFETY: it has no preconditions.
    unsafe { libc::pthread_self() as usize }
}

/// # Safety
/// Only in a call from nginx.
unsafe fn note_thread() {
    THREAD.store(this_thread(), Relaxed);
}

/// For a safe function that touches nginx's globals, and has no argument that proves the thread.
fn assert_thread() {
    assert!(
        THREAD.load(Relaxed) == this_thread(),
        "not on nginx's thread"
    );
}

/// Every function that nginx calls runs in this. A panic would abort the worker; here it fails only
/// the call.
#[inline]
fn guarded<T>(on_panic: T, call: impl FnOnce() -> T) -> T {
    catch_unwind(AssertUnwindSafe(call)).unwrap_or_else(|panic| {
        report(panic);
        on_panic
    })
}

#[cold]
fn report(_panic: Box<dyn Any + Send>) {
    log(
        Level::Alert,
        format_args!("limit_id: internal error, please report it"),
    );
}

/// # Safety
/// The string's bytes must stay valid and unchanged for `'a`.
#[inline]
unsafe fn bytes<'a>(string: ngx_str_t) -> &'a [u8] {
    if string.len == 0 {
        return &[];
    }
    // SAFETY: a string that is not empty points to `len` bytes, which stay unchanged for `'a`.
    unsafe { std::slice::from_raw_parts(string.data, string.len) }
}

/// For strings that nginx only reads.
#[inline]
const fn string(bytes: &[u8]) -> ngx_str_t {
    ngx_str_t {
        len: bytes.len(),
        data: bytes.as_ptr().cast_mut(),
    }
}

/// # Safety
/// `list` must hold elements of type `T` and stay valid while the iterator is used.
#[inline]
unsafe fn elements<T>(list: *const ngx_list_t) -> impl Iterator<Item = *mut T> {
    // SAFETY: the list is valid, and holds its first part itself.
    let (mut part, mut index) = (unsafe { &raw const (*list).part }, 0);
    std::iter::from_fn(move || {
        // SAFETY: each part holds `nelts` elements, and links to the next part or to null.
        unsafe {
            while index >= (*part).nelts {
                part = (*part).next.as_ref()?;
                index = 0;
            }
            index += 1;
            Some((*part).elts.cast::<T>().add(index - 1))
        }
    })
}
