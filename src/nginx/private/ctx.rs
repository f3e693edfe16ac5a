//! What the module keeps with a client's request. It is in a variable's slot, which, unlike a
//! module's context in nginx, survives internal redirects.

use super::amend::Replaced;
use super::exchange::Exchange;
use super::rewrite::Returned;
use crate::nginx::body::BodyCap;
use crate::nginx::observer::Observers;
use crate::nginx::{Features, OutOfMemory, Pool, Registered, Request};
use limit_id_policy::admission::Admission;
use once_cell::unsync::OnceCell;
use std::cell::Cell;
use std::ffi::c_void;
use std::rc::Rc;

/// Most requests that meet a limit need nothing but this.
struct Root<'r> {
    admission: Admission<'r>,
    /// A [`Ctx`], or null.
    ctx: Cell<*const c_void>,
}

/// What belongs to no feature.
#[derive(Default)]
pub(in crate::nginx) struct CommonCtx<'r> {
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

impl<'r> Request<'r> {
    /// The `data` of the reserved variable's value, which starts as null. nginx never reads it,
    /// because the value is never marked as valid.
    #[inline]
    fn slot(self) -> &'r Cell<Option<&'r Root<'r>>> {
        // SAFETY: a request has a value for each indexed variable, and subrequests share them. Only
        // this function reaches the pointer, and what it puts there is in their one pool.
        unsafe {
            let offset = (*self.raw_loc_conf::<()>()).ctx_offset;
            &*(&raw mut (*self.raw().variables.byte_add(offset)).data).cast()
        }
    }

    #[inline(always)]
    fn root_or_new(self) -> Result<&'r Root<'r>, OutOfMemory> {
        let slot = self.slot();
        if let Some(root) = slot.get() {
            return Ok(root);
        }
        let root = self.pool().put(Root {
            admission: Admission::default(),
            ctx: Cell::new(std::ptr::null()),
        })?;
        slot.set(Some(root));
        Ok(root)
    }

    /// `None` until the request has met a limit, or some feature has needed its context.
    #[inline]
    pub fn admission(self) -> Option<&'r Admission<'r>> {
        Some(&self.slot().get()?.admission)
    }

    #[inline(always)]
    pub fn admission_or_new(self) -> Result<&'r Admission<'r>, OutOfMemory> {
        Ok(&self.root_or_new()?.admission)
    }

    #[inline]
    fn raw_ctx(self) -> Option<*const c_void> {
        Some(self.slot().get()?.ctx.get()).filter(|ctx| !ctx.is_null())
    }

    #[inline]
    fn raw_ctx_or_new(self) -> Result<*const c_void, OutOfMemory> {
        self.raw_ctx().map_or_else(|| self.new_ctx(), Ok)
    }

    fn new_ctx(self) -> Result<*const c_void, OutOfMemory> {
        let ctx = (self.cycle().common().new_ctx)(self.pool())?;
        self.root_or_new()?.ctx.set(ctx.cast());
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
}

/// # Safety
/// `ctx` must be what [`new`] made for a request that lasts for `'r`.
#[inline]
unsafe fn part<'r, F: Registered>(ctx: *const c_void) -> &'r F::Ctx<'r> {
    // SAFETY: `new` made a `Ctx` of all the features. `Registered` vouches for the type.
    F::ctx(unsafe { &(*ctx.cast::<Ctx<'r, <F::All as Features>::Ctxs<'r>>>()).features })
}
