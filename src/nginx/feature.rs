//! What a feature is, and the macro that makes one nginx module of all of them.

use super::{Conf, Cycle, Filtered, OutOfMemory, Passing, Request, ResponseEvent};
use limit_id_llm::Edit;
use limit_id_policy::{config::Result, report::Report};
use std::ffi::CStr;

/// A part of the module with directives, configuration and request state of its own. It is called
/// in the order of [`features!`](crate::features), so it may use what earlier features have linked
/// and merged.
#[allow(unused_variables)]
pub trait Feature: Sized + 'static {
    /// Its part of the `http` block. Like `Location`, it can change only while the configuration is
    /// read.
    type Main: Default + 'static;
    type Location: Default + 'static;
    /// Its part of a client's request, which lasts across internal redirects. It is never dropped.
    type Ctx<'r>: Default;

    const DIRECTIVES: &'static [Directive<Self>] = &[];

    /// Before the `http` block is read.
    fn preconfigure(conf: &mut Conf<'_>) -> Result<()> {
        Ok(())
    }

    /// The whole `http` block has been read.
    fn link(conf: &mut Conf<'_>, main: &mut Self::Main) -> Result<()> {
        Ok(())
    }

    fn merge(
        conf: &mut Conf<'_>,
        main: &mut Self::Main,
        outer: &Self::Location,
        inner: &mut Self::Location,
    ) -> Result<()> {
        Ok(())
    }

    /// Every module has merged every block.
    fn postconfigure(conf: &mut Conf<'_>, main: &mut Self::Main) -> Result<()> {
        Ok(())
    }

    fn on_process(cycle: Cycle<'_>, event: ProcessEvent) {}

    /// For the events that it asked for with [`Request::observe`].
    fn on_response(request: Request<'_>, event: ResponseEvent<'_>) {}

    /// May change the response, once every observer has seen its head as it was.
    fn filter_head(request: Request<'_>) -> Result<Filtered<'_>, OutOfMemory> {
        Ok(Filtered::Unchanged)
    }

    /// If it has asked with [`Request::filter_body`]. `None` changes nothing.
    fn filter_body(request: Request<'_>, passing: Passing<'_>) -> Option<Box<Edit>> {
        None
    }

    /// Adds its figures for the API.
    fn report(cycle: Cycle<'_>, report: &mut Report) {}
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ProcessEvent {
    /// The configuration is accepted, and its workers are about to start. Not under `nginx -t`.
    MasterStart,
    WorkerStart,
    /// Twice a second in each worker. See [`Conf::need_tick`].
    WorkerTick,
    /// Several times a second in the cache manager process, which may block. See
    /// [`Conf::need_upkeep`].
    Upkeep,
    /// Features get it last to first, so that each can still use those before it.
    WorkerStop,
    /// Every other process has exited.
    MasterStop,
}

/// Where a directive may stand, as the manual lists it.
#[derive(Clone, Copy)]
pub enum Context {
    Http,
    Location,
    Anywhere,
}

type Read<F> = fn(
    &mut Conf<'_>,
    &mut <F as Feature>::Main,
    &mut <F as Feature>::Location,
    &[&str],
) -> Result<()>;

/// Its reader gets the arguments, and checks their number itself.
pub struct Directive<F: Feature>(pub &'static CStr, pub Context, pub Read<F>);

/// All the features' parts, side by side.
pub trait Features: 'static {
    type Mains: Default + 'static;
    type Locations: Default + 'static;
    type Ctxs<'r>: Default;
    const HOOKS: &'static [Hooks];

    /// # Safety
    /// Only on nginx's thread.
    unsafe fn ctx_index() -> usize;
}

/// Finds one feature's parts among those of all.
///
/// # Safety
/// `All` must be the features of the one nginx module, with this feature's hooks at `INDEX`.
pub unsafe trait Registered: Feature {
    type All: Features;
    const INDEX: u32;

    fn main(all: &<Self::All as Features>::Mains) -> &Self::Main;
    fn main_mut(all: &mut <Self::All as Features>::Mains) -> &mut Self::Main;
    fn location(all: &<Self::All as Features>::Locations) -> &Self::Location;
    fn location_mut(all: &mut <Self::All as Features>::Locations) -> &mut Self::Location;
    fn ctx<'a, 'r>(all: &'a <Self::All as Features>::Ctxs<'r>) -> &'a Self::Ctx<'r>;
}

/// A feature's functions, without its types.
pub struct Hooks {
    pub(super) configure: unsafe fn(&mut Conf<'_>, super::module::ConfStep) -> Result<()>,
    pub(super) on_process: fn(Cycle<'_>, ProcessEvent),
    pub(super) on_response: fn(Request<'_>, ResponseEvent<'_>),
    pub(super) filter_head: fn(Request<'_>) -> Result<Filtered<'_>, OutOfMemory>,
    pub(super) report: fn(Cycle<'_>, &mut Report),
}

impl Hooks {
    pub const fn of<F: Registered>() -> Self {
        Self {
            configure: super::module::configure::<F>,
            on_process: F::on_process,
            // One observer's panic does not keep the event from the others.
            on_response: |request, event| super::guarded((), || F::on_response(request, event)),
            filter_head: F::filter_head,
            report: F::report,
        }
    }
}

/// Defines the nginx module, from each feature as `module::Type`.
#[macro_export]
macro_rules! features {
    ($($part:ident::$feature:ident),* $(,)?) => {
        #[allow(unsafe_code)]
        mod registry {
            use ngx::ffi::{ngx_command_t, ngx_http_module_t, ngx_module_t};
            use $crate::nginx::{Feature, Features, Hooks, Registered, module};
            $(use super::$part::$feature;)*

            pub struct All;
            enum Index { $($feature),* }
            #[derive(Default)]
            pub struct Mains { $($part: <$feature as Feature>::Main),* }
            #[derive(Default)]
            pub struct Locations { $($part: <$feature as Feature>::Location),* }
            #[derive(Default)]
            pub struct Ctxs<'r> { $($part: <$feature as Feature>::Ctx<'r>),* }

            impl Features for All {
                type Mains = Mains;
                type Locations = Locations;
                type Ctxs<'r> = Ctxs<'r>;
                const HOOKS: &'static [Hooks] = &[$(Hooks::of::<$feature>()),*];

                unsafe fn ctx_index() -> usize {
                    // SAFETY: nginx writes it only while it reads a configuration, on this thread.
                    unsafe { MODULE.ctx_index }
                }
            }

            $(
                // SAFETY: the module below is made of `All`, and can be defined only once.
                unsafe impl Registered for $feature {
                    type All = All;
                    const INDEX: u32 = Index::$feature as u32;

                    fn main(all: &Mains) -> &Self::Main { &all.$part }
                    fn main_mut(all: &mut Mains) -> &mut Self::Main { &mut all.$part }
                    fn location(all: &Locations) -> &Self::Location { &all.$part }
                    fn location_mut(all: &mut Locations) -> &mut Self::Location { &mut all.$part }
                    fn ctx<'a, 'r>(all: &'a <All as Features>::Ctxs<'r>) -> &'a Self::Ctx<'r> { &all.$part }
                }
            )*

            static mut COMMANDS: [ngx_command_t; 1 $(+ <$feature as Feature>::DIRECTIVES.len())*] = {
                let mut commands = [ngx_command_t::empty(); 1 $(+ <$feature as Feature>::DIRECTIVES.len())*];
                $(module::add_commands::<$feature>(&mut commands);)*
                commands
            };
            static HTTP_MODULE: ngx_http_module_t = module::http_module::<All>();
            #[unsafe(export_name = "ngx_http_limit_id_module")]
            static mut MODULE: ngx_module_t = module::module(&HTTP_MODULE, (&raw mut COMMANDS).cast());
            /// What nginx looks for in a dynamic module. nginx's own build writes it itself.
            #[cfg(feature = "export-modules")]
            #[unsafe(export_name = "ngx_modules")]
            static mut MODULES: [*const ngx_module_t; 2] = [&raw const MODULE, std::ptr::null()];
        }
    };
}
