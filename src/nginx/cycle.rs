//! A configuration that has been read, which nginx calls a cycle.

use super::phases::Handlers;
use super::private::ctx::CommonCtx;
use super::shared::OnCommit;
use super::{
    Features, Hooks, Level, OutOfMemory, Pool, ProcessEvent, Registered, guarded, log, module,
};
use limit_id_policy::report::Report;
use ngx::ffi::*;
use std::cell::{Cell, RefCell};
use std::fmt::Arguments;
use std::marker::PhantomData;

/// The module's part of the `http` block. A pointer to it is also one to `common`.
#[repr(C)]
pub(super) struct HttpConf<M> {
    pub common: Common,
    pub features: M,
}

/// What belongs to no feature.
pub(super) struct Common {
    pub cycle: *const ngx_cycle_t,
    pub core: *const ngx_http_core_main_conf_t,
    pub hooks: &'static [Hooks],
    pub new_ctx: for<'r> fn(Pool<'r>) -> Result<*const CommonCtx<'r>, OutOfMemory>,
    /// The variable whose slot holds a request's context.
    pub ctx_variable: usize,
    /// Every variable that a feature has been given is below this.
    pub variable_count: Cell<usize>,

    pub scripts: RefCell<Vec<*mut ngx_http_complex_value_t>>,
    pub handlers: Handlers,
    pub on_commit: Vec<OnCommit>,
    pub needs_upkeep: bool,
    /// Or, in a worker, whether it has begun to tick all the same.
    pub needs_tick: Cell<bool>,
}

impl Common {
    pub fn new<A: Features>(cycle: *const ngx_cycle_t) -> Self {
        Self {
            cycle,
            core: std::ptr::null(),
            hooks: A::HOOKS,
            new_ctx: super::private::ctx::new::<A>,
            ctx_variable: 0,
            variable_count: Cell::new(0),

            scripts: RefCell::default(),
            handlers: Handlers::default(),
            on_commit: Vec::new(),
            needs_upkeep: false,
            needs_tick: Cell::new(false),
        }
    }
}

/// `'c` is one call from nginx, or a request. What must last longer is in an `Rc`.
#[derive(Clone, Copy)]
pub struct Cycle<'c>(*const Common, PhantomData<&'c Common>);

/// For code that the event loop calls back. `None` without an `http` block.
pub fn with_cycle<R>(work: impl FnOnce(Cycle<'_>) -> R) -> Option<R> {
    super::assert_thread();
    // SAFETY: it is the running cycle, which nginx replaces only between calls to modules.
    unsafe { Cycle::of(ngx_cycle) }.map(work)
}

impl<'c> Cycle<'c> {
    /// # Safety
    /// `http` must be what `create_main` made, read to its end, and must last for `'c`.
    #[inline]
    pub(super) unsafe fn from_raw(http: *const Common) -> Self {
        Self(http, PhantomData)
    }

    /// # Safety
    /// The cycle must last for `'c`. If it has a configuration, that must have been read.
    pub(super) unsafe fn of(cycle: *const ngx_cycle_t) -> Option<Self> {
        // SAFETY: the `http` block's context is null or holds what `create_main` made.
        unsafe {
            let modules = std::ptr::NonNull::new((*cycle).conf_ctx)?;
            let http = modules.add(ngx_http_module.index).read();
            let http = http.cast::<ngx_http_conf_ctx_t>().as_ref()?;
            Some(Self::from_raw(
                (*http.main_conf.add(module::index())).cast(),
            ))
        }
    }

    #[inline]
    pub(super) fn common(self) -> &'c Common {
        // SAFETY: it lasts for `'c`, and no longer changes.
        unsafe { &*self.0 }
    }

    #[inline]
    pub fn main_conf<F: Registered>(self) -> &'c F::Main {
        // SAFETY: as for `common`. `Registered` vouches for the type.
        F::main(unsafe { &(*self.0.cast::<HttpConf<<F::All as Features>::Mains>>()).features })
    }

    /// Unlike [`log()`](super::log()), reaches this configuration's `error_log` while nginx starts.
    pub fn log(self, level: Level, message: Arguments<'_>) {
        // SAFETY: a cycle always has a log.
        unsafe { log::write((*self.common().cycle).log, level, message) }
    }

    /// The figures of every feature.
    pub fn report(self) -> Report {
        let mut report = Report::default();
        for hooks in self.common().hooks {
            (hooks.report)(self, &mut report);
        }
        report
    }

    /// One feature's panic does not keep the event from the others.
    pub(super) fn announce(self, event: ProcessEvent) {
        let hooks = self.common().hooks.iter();
        let tell = |hooks: &Hooks| guarded((), || (hooks.on_process)(self, event));
        if event == ProcessEvent::WorkerStop {
            hooks.rev().for_each(tell)
        } else {
            hooks.for_each(tell)
        }
    }
}
