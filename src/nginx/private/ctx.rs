//! What the module keeps with a client's request. It is in a variable's slot, which, unlike a
//! module's context in nginx, survives internal redirects.

use super::amend::Replaced;
use super::exchange::Exchange;
use super::rewrite::Returned;
use crate::nginx::body::BodyCap;
use crate::nginx::observer::Observers;
use crate::nginx::{Features, OutOfMemory, Pool, Registered, Request};
use ngx::ffi::ngx_http_variable_value_t;
use once_cell::unsync::OnceCell;
use std::cell::Cell;
use std::ffi::c_void;
use std::marker::PhantomData;
use std::rc::Rc;

/// A feature that can keep a list with a request without the cost of a whole context. One feature
/// at a time can.
pub trait Brief: Registered {
    type Item<'r>: Copy;
}

/// Overlays the variable's value, which starts as zeros. nginx looks only at its flags, the top
/// bits of `length`, which stay 0.
#[derive(Clone, Copy, Default)]
#[repr(C)]
struct Slot {
    /// Of a brief.
    length: u32,
    /// The index of the brief's feature, or [`WHOLE`].
    owner: u32,
    data: *const c_void,
}

/// The owner of a slot that holds a context.
const WHOLE: u32 = u32::MAX;

const _: () = assert!(
    size_of::<Slot>() == size_of::<ngx_http_variable_value_t>() && cfg!(target_endian = "little"),
    "limit_id needs a 64-bit, little-endian processor"
);

/// What belongs to no feature.
#[derive(Default)]
pub(in crate::nginx) struct CommonCtx<'r> {
    /// What the slot held before.
    brief: Cell<Slot>,
    pub observers: Observers<'r>,
    pub exchange: OnceCell<&'r Rc<Exchange>>,
    /// While the request is parked.
    pub returned: Cell<Option<Returned<'r>>>,
    pub denial: Cell<Option<std::num::NonZero<u16>>>,
    pub body_cap: Cell<Option<&'r BodyCap>>,
    pub replaced_headers: Cell<Option<&'r Replaced<'r>>>,
}

/// A pointer to it is also one to `common`.
#[derive(Default)]
#[repr(C)]
struct Ctx<'r, C> {
    common: CommonCtx<'r>,
    features: C,
}

pub(in crate::nginx) fn new<A: Features>(
    pool: Pool<'_>,
) -> Result<*const CommonCtx<'_>, OutOfMemory> {
    Ok(std::ptr::from_ref(pool.put_default::<Ctx<'_, A::Ctxs<'_>>>()?).cast())
}

/// A request's slot, when it was empty. Like the request's, its `'r` cannot shrink to that of a
/// local value.
#[derive(Clone, Copy)]
pub struct Blank<'r>(&'r Cell<Slot>, PhantomData<Request<'r>>);

impl<'r> Blank<'r> {
    /// Reading a variable may have made a context.
    #[inline]
    pub fn still(self) -> Option<Self> {
        self.0.get().data.is_null().then_some(self)
    }

    /// Takes the place of any context that was made meanwhile.
    #[inline]
    pub fn leave_brief<F: Brief>(self, items: &'r [F::Item<'r>]) {
        if let length @ 1.. = items.len() as u32 {
            self.0.set(Slot {
                length,
                owner: F::INDEX,
                data: items.as_ptr().cast(),
            });
        }
    }
}

impl<'r> Request<'r> {
    #[inline]
    fn slot(self) -> &'r Cell<Slot> {
        // SAFETY: a request has one slot for each indexed variable, and subrequests share them.
        unsafe {
            let slot = self
                .raw()
                .variables
                .byte_add((*self.raw_loc_conf::<()>()).ctx_offset);
            std::hint::assert_unchecked(!slot.is_null());
            &*slot.cast()
        }
    }

    /// `None` if some feature keeps anything with the request.
    #[inline]
    pub fn blank(self) -> Option<Blank<'r>> {
        Blank(self.slot(), PhantomData).still()
    }

    #[inline]
    fn raw_ctx(self) -> Option<*const c_void> {
        let Slot { owner, data, .. } = self.slot().get();
        (owner == WHOLE).then(|| {
            // SAFETY: only `new_ctx` gives a slot this owner.
            unsafe { std::hint::assert_unchecked(!data.is_null()) };
            data
        })
    }

    #[inline]
    fn raw_ctx_or_new(self) -> Result<*const c_void, OutOfMemory> {
        self.raw_ctx().map_or_else(|| self.new_ctx(), Ok)
    }

    fn new_ctx(self) -> Result<*const c_void, OutOfMemory> {
        let ctx = (self.cycle().common().new_ctx)(self.pool())?;
        let brief = self.slot().replace(Slot {
            length: 0,
            owner: WHOLE,
            data: ctx.cast(),
        });
        // SAFETY: it was just made.
        unsafe { (*ctx).brief.set(brief) };
        Ok(ctx.cast())
    }

    #[inline]
    pub(in crate::nginx) fn common_ctx(self) -> Option<&'r CommonCtx<'r>> {
        // SAFETY: `new` made it, in the pool that subrequests share.
        self.raw_ctx().map(|ctx| unsafe { &*ctx.cast() })
    }

    #[inline]
    pub(in crate::nginx) fn common_ctx_or_new(self) -> Result<&'r CommonCtx<'r>, OutOfMemory> {
        // SAFETY: as for `common_ctx`.
        self.raw_ctx_or_new().map(|ctx| unsafe { &*ctx.cast() })
    }

    /// `None` until some feature has needed its own.
    #[inline]
    pub fn ctx<F: Registered>(self) -> Option<&'r F::Ctx<'r>> {
        // SAFETY: as for `common_ctx`.
        self.raw_ctx().map(|ctx| unsafe { part::<F>(ctx) })
    }

    #[inline]
    pub fn ctx_or_new<F: Registered>(self) -> Result<&'r F::Ctx<'r>, OutOfMemory> {
        // SAFETY: as for `common_ctx`.
        self.raw_ctx_or_new().map(|ctx| unsafe { part::<F>(ctx) })
    }

    #[inline]
    pub fn brief<F: Brief>(self) -> &'r [F::Item<'r>] {
        match self
            .common_ctx()
            .map_or(self.slot(), |ctx| &ctx.brief)
            .get()
        {
            Slot {
                length: length @ 1..,
                owner,
                data,
                // SAFETY: `leave_brief` had this very feature's items, which last as long as the
                // request.
            } if owner == F::INDEX => unsafe {
                std::slice::from_raw_parts(data.cast(), length as usize)
            },
            _ => &[],
        }
    }

    /// For a request that has a context, and no brief in it.
    #[inline]
    pub fn leave_brief<F: Brief>(self, items: &'r [F::Item<'r>]) {
        self.common_ctx()
            .inspect(|ctx| Blank(&ctx.brief, PhantomData).leave_brief::<F>(items));
    }

    /// Once the feature has taken it into its context.
    pub fn drop_brief(self) {
        self.common_ctx()
            .inspect(|ctx| ctx.brief.set(Slot::default()));
    }
}

/// # Safety
/// `ctx` must be what [`new`] made for a request that lasts for `'r`.
#[inline]
unsafe fn part<'r, F: Registered>(ctx: *const c_void) -> &'r F::Ctx<'r> {
    // SAFETY: the caller's promise. `Registered` vouches for the type.
    F::ctx(unsafe { &(*ctx.cast::<Ctx<'r, <F::All as Features>::Ctxs<'r>>>()).features })
}
