//! What the module keeps with a client's request. It is in a variable's slot, which, unlike a
//! module's context, survives internal redirects.

use super::{App, Context, Module, OutOfMemory, Request, Ticket, guarded};
use ngx::ffi::ngx_http_variable_value_t;
use std::ffi::c_void;
use std::marker::PhantomData;

#[derive(Clone, Copy)]
pub enum Trace<'r> {
    Nothing,
    /// At least one.
    Tickets(&'r [Ticket]),
    Context(&'r Context<'r>),
}

/// Overlays the variable's value, which starts as zeros. nginx never reads it: nothing can name the variable.
#[repr(C)]
struct Slot {
    /// 0 if `data` is null or a context.
    tickets: u32,
    data: *const c_void,
}

const _: () = assert!(size_of::<Slot>() == size_of::<ngx_http_variable_value_t>());

pub struct BlankTrace<'r>(*mut Slot, PhantomData<Request<'r>>);

impl<'r> BlankTrace<'r> {
    /// Keeps the tickets for a context that is made later.
    #[inline(always)]
    pub fn leave(self, tickets: &'r [Ticket]) {
        if let count @ 1.. = tickets.len() as u32 {
            // SAFETY: the slot is this module's, and the tickets last as long as the request.
            unsafe { *self.0 = Slot { tickets: count, data: tickets.as_ptr().cast() } };
        }
    }
}

impl<'r> Request<'r> {
    #[inline(always)]
    fn slot(self) -> *mut Slot {
        // SAFETY: a request has one slot for each indexed variable, and subrequests share them.
        unsafe { self.raw().variables.add(self.located().context_variable.0).cast() }
    }

    #[inline(always)]
    pub fn trace(self) -> Trace<'r> {
        // SAFETY: only this file writes the slot, and only with what lives in the request's pool.
        unsafe {
            match *self.slot() {
                Slot { data, .. } if data.is_null() => Trace::Nothing,
                Slot { tickets: 0, data } => Trace::Context(&*data.cast()),
                Slot { tickets, data } => Trace::Tickets(std::slice::from_raw_parts(data.cast(), tickets as usize)),
            }
        }
    }

    #[inline(always)]
    pub fn blank_trace(self) -> Option<BlankTrace<'r>> {
        if let Trace::Nothing = self.trace() { Some(BlankTrace(self.slot(), PhantomData)) } else { None }
    }

    /// Only once something has needed it.
    #[inline(always)]
    pub fn context(self) -> Option<&'r Context<'r>> {
        if let Trace::Context(context) = self.trace() { Some(context) } else { None }
    }

    #[inline]
    pub fn context_or_new(self) -> Result<&'r Context<'r>, OutOfMemory> {
        self.context().map_or_else(|| self.new_context(), Ok)
    }

    #[inline(never)]
    fn new_context(self) -> Result<&'r Context<'r>, OutOfMemory> {
        let context: &Context<'r> = self.pool().put(Context::default())?;
        if let Trace::Tickets(tickets) = self.trace() {
            App::redeem(self, context, tickets)?;
        }
        // SAFETY: the slot is this module's, and the context lives in the pool that subrequests share.
        unsafe { *self.slot() = Slot { tickets: 0, data: std::ptr::from_ref(context).cast() } };
        Ok(context)
    }

    /// Has [`Module::release`] called when the request ends, however it does.
    pub fn release_at_end(self) -> Result<(), OutOfMemory> {
        unsafe extern "C" fn release(context: *mut c_void) {
            // SAFETY: nginx runs a pool's cleanups before it frees the pool's memory.
            guarded((), || App::release(unsafe { &*context.cast::<Context<'_>>() }));
        }
        let context = std::ptr::from_ref(self.context_or_new()?);
        // SAFETY: the context is in this pool.
        unsafe { self.pool().on_destroy(release, context.cast_mut().cast()) }
    }
}
