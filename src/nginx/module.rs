//! The symbols that nginx loads, and the trait through which they reach the rest of the module.

use super::upstream::{Ending, Exchange};
use super::{
    App, Conf, ConfError, ERROR, Filtered, Flow, Location, Main, OK, OutOfMemory, Request, Variable, filters, guarded,
    string,
};
use ngx::ffi::*;
use std::ffi::{c_char, c_void};
use std::ptr::null_mut;

/// What nginx asks of the module, in the order in which it asks.
pub trait Module {
    type Main: Default + 'static;
    type Location: Default + 'static;
    /// Kept for a client's request across internal redirects.
    type Context<'r>: Default;
    /// Kept between the calls of [`Self::serve`] for one request.
    type Visit: Default + 'static;

    /// What is kept until a context is needed.
    type Ticket: Copy + 'static;

    const DIRECTIVES: &'static [Directive];

    fn define_variables(conf: &Conf<'_>) -> Result<(), ConfError>;
    /// The whole `http` block has been read.
    fn link(conf: &Conf<'_>) -> Result<(), ConfError>;
    fn merge(conf: &Conf<'_>, outer: &Self::Location, inner: &mut Self::Location) -> Result<(), ConfError>;
    fn install(conf: &Conf<'_>) -> Result<(), ConfError>;

    /// The configuration is accepted, and its workers are about to start. Not under `nginx -t`.
    fn start_master(main: &'static Self::Main);
    fn needs_upkeep(main: &'static Self::Main) -> bool;
    /// Several times a second in the cache manager process, which may block.
    fn upkeep(main: &'static Self::Main);
    /// Every other process has exited.
    fn stop_master(main: &'static Self::Main);

    fn start_worker(main: &'static Self::Main);
    fn stop_worker(main: &'static Self::Main);

    fn before_rewrite(request: Request<'_>) -> Flow;
    /// `return` is about to answer. [`Step::Fail`](super::Step::Fail) replaces that answer, and nothing can wait.
    fn on_return(request: Request<'_>) -> Flow;
    fn before_access(request: Request<'_>) -> Flow;
    fn after_access(request: Request<'_>) -> Flow;
    /// So many bytes of the body have arrived. [`Step::Fail`](super::Step::Fail) ends the request.
    fn on_body_part<'r>(request: Request<'r>, context: &'r Self::Context<'r>, length: u64) -> Flow;
    /// In a location that asked with [`Conf::serve_location`].
    fn serve(request: Request<'_>, visit: &Self::Visit) -> super::Step;

    /// Moves the request's tickets into its new context.
    fn redeem<'r>(
        request: Request<'r>,
        context: &Self::Context<'r>,
        tickets: &[Self::Ticket],
    ) -> Result<(), OutOfMemory>;
    fn watches_response(request: Request<'_>) -> bool;
    fn on_response_header(request: Request<'_>) -> Result<Filtered<'_>, OutOfMemory>;
    /// What [`Request::open_exchange`] gave.
    fn exchange(request: Request<'_>) -> Option<&Exchange>;
    /// See [`Exchange::listen`]. The client does not have the last byte yet.
    fn on_response_whole(request: Request<'_>, ending: Ending);
    /// The request of an exchange ends, however it does, and is about to be logged.
    fn on_exchange_end(request: Request<'_>);
    fn on_response_end(request: Request<'_>);
    /// See [`Request::release_at_end`].
    fn release(context: &Self::Context<'_>);
}

/// Where a directive may stand.
#[derive(Clone, Copy)]
pub enum Block {
    Http,
    Location,
    Any,
}

pub struct Directive {
    pub name: &'static str,
    pub block: Block,
    /// Gets the arguments, and checks their number itself.
    pub read: fn(&Conf<'_>, &mut Location, &[&'static str]) -> Result<(), ConfError>,
}

/// The module's part of a block.
pub(super) struct Located {
    pub location: Location,
    /// Differs between configurations, and a worker that is respawned after a failed reload must
    /// use its own, so it cannot be a global.
    pub context_variable: Variable,
}

/// The module's part of the `http` block. A pointer to it is also one to `main`.
#[repr(C)]
struct Whole {
    main: Main,
    context_variable: Variable,
}

const CONF_OK: *mut c_char = null_mut();
const CONF_ERROR: *mut c_char = std::ptr::without_provenance_mut(usize::MAX);
const COMMAND_COUNT: usize = App::DIRECTIVES.len() + 1;

static mut COMMANDS: [ngx_command_t; COMMAND_COUNT] = {
    let mut commands = [ngx_command_t::empty(); COMMAND_COUNT];
    let mut index = 0;
    while index < App::DIRECTIVES.len() {
        let blocks = match App::DIRECTIVES[index].block {
            Block::Http => NGX_HTTP_MAIN_CONF,
            Block::Location => NGX_HTTP_LOC_CONF,
            Block::Any => NGX_HTTP_MAIN_CONF | NGX_HTTP_SRV_CONF | NGX_HTTP_LOC_CONF,
        };
        let name = App::DIRECTIVES[index].name.as_bytes();
        assert!(name[name.len() - 1] == 0, "nginx compares names as C strings");
        commands[index] = ngx_command_t {
            name: string(name.split_at(name.len() - 1).0),
            type_: (blocks | NGX_CONF_ANY) as usize,
            set: Some(read_directive),
            conf: NGX_HTTP_LOC_CONF_OFFSET,
            offset: index,
            post: null_mut(),
        };
        index += 1;
    }
    commands
};

static HTTP_MODULE: ngx_http_module_t = ngx_http_module_t {
    preconfiguration: Some(preconfigure),
    postconfiguration: Some(postconfigure),
    create_main_conf: Some(create_main),
    init_main_conf: Some(link),
    create_srv_conf: None,
    merge_srv_conf: None,
    create_loc_conf: Some(create_location),
    merge_loc_conf: Some(merge),
};

#[unsafe(export_name = "ngx_http_limit_id_module")]
static mut MODULE: ngx_module_t = ngx_module_t {
    ctx: (&raw const HTTP_MODULE).cast_mut().cast(),
    commands: (&raw mut COMMANDS).cast(),
    type_: NGX_HTTP_MODULE as usize,
    init_process: Some(start_process),
    exit_process: Some(stop_process),
    init_module: Some(super::manager::init_module),
    exit_master: Some(super::manager::exit_master),
    ..ngx_module_t::default()
};

/// What nginx looks for in a dynamic module. nginx's own build writes these itself.
#[cfg(feature = "export-modules")]
mod exports {
    use super::*;
    use std::ptr::null;

    const NAME: *const c_char = c"ngx_http_limit_id_module".as_ptr();

    #[unsafe(export_name = "ngx_modules")]
    static mut MODULES: [*const ngx_module_t; 2] = [&raw const MODULE, null()];
    #[unsafe(export_name = "ngx_module_names")]
    static mut NAMES: [*const c_char; 2] = [NAME, null()];
    /// Puts the filters where they see a response's final status, but neither `add_header` nor gzip.
    #[unsafe(export_name = "ngx_module_order")]
    static mut ORDER: [*const c_char; 3] = [NAME, c"ngx_http_copy_filter_module".as_ptr(), null()];
}

#[inline]
pub(super) fn module_index() -> usize {
    // SAFETY: nginx writes it only while it reads a configuration, on this thread.
    unsafe { MODULE.ctx_index }
}

pub(super) fn module_tag() -> *mut c_void {
    (&raw mut MODULE).cast()
}

/// The running configuration, if it has an `http` block.
pub(super) fn running_main() -> Option<&'static Main> {
    // SAFETY: it is the running cycle.
    unsafe { main_of(ngx_cycle) }
}

/// # Safety
/// The cycle's configuration must have been read.
pub(super) unsafe fn main_of(cycle: *const ngx_cycle_t) -> Option<&'static Main> {
    // SAFETY: the `http` block's context is null or holds what `create_main` made.
    unsafe {
        let http = (*(*cycle).conf_ctx.add(ngx_http_module.index)).cast::<ngx_http_conf_ctx_t>().as_ref()?;
        (*http.main_conf.add(module_index())).cast::<Main>().as_ref()
    }
}

/// # Safety
/// `cf` must be in use for the `http` block.
unsafe fn configure(cf: *mut ngx_conf_t, step: impl FnOnce(&Conf<'_>) -> Result<(), ConfError>) -> bool {
    // SAFETY: the caller's promise.
    let conf = unsafe { Conf::from_raw(cf) };
    guarded(Err(ConfError::Logged), || step(&conf)).map_err(|error| conf.report(error)).is_ok()
}

unsafe extern "C" fn create_main(cf: *mut ngx_conf_t) -> *mut c_void {
    // SAFETY: only the pool is used, which is there from the start.
    let pool = unsafe { Conf::from_raw(cf) }.pool();
    pool.keep(Whole { main: Main::default(), context_variable: Variable(0) })
        .map_or(null_mut(), |whole| std::ptr::from_mut(whole).cast())
}

unsafe extern "C" fn create_location(cf: *mut ngx_conf_t) -> *mut c_void {
    // SAFETY: only the pool is used, which is there from the start.
    let pool = unsafe { Conf::from_raw(cf) }.pool();
    pool.keep(Located { location: Location::default(), context_variable: Variable(0) })
        .map_or(null_mut(), |located| std::ptr::from_mut(located).cast())
}

unsafe extern "C" fn preconfigure(cf: *mut ngx_conf_t) -> ngx_int_t {
    // SAFETY: nginx is about to read the `http` block. Nothing refers to the `Whole` yet.
    let succeeded = unsafe {
        configure(cf, |conf| {
            (*conf.own_main().cast::<Whole>()).context_variable = conf.reserve_variable()?;
            App::define_variables(conf)
        })
    };
    if succeeded { OK } else { ERROR }
}

unsafe extern "C" fn read_directive(
    cf: *mut ngx_conf_t,
    command: *mut ngx_command_t,
    located: *mut c_void,
) -> *mut c_char {
    // SAFETY: nginx passes one of `COMMANDS`, and this block's `Located`, which nothing else borrows.
    let succeeded = unsafe {
        let (directive, location) = (&App::DIRECTIVES[(*command).offset], &mut (*located.cast::<Located>()).location);
        configure(cf, |conf| (directive.read)(conf, location, &conf.words()?[1..]))
    };
    if succeeded { CONF_OK } else { CONF_ERROR }
}

unsafe extern "C" fn link(cf: *mut ngx_conf_t, _: *mut c_void) -> *mut c_char {
    // SAFETY: nginx has read the `http` block.
    if unsafe { configure(cf, App::link) } { CONF_OK } else { CONF_ERROR }
}

unsafe extern "C" fn merge(cf: *mut ngx_conf_t, outer: *mut c_void, inner: *mut c_void) -> *mut c_char {
    // SAFETY: nginx passes the `Located` of two different blocks. Requests only get merged blocks.
    let succeeded = unsafe {
        let (outer, inner) = (&*outer.cast::<Located>(), &mut *inner.cast::<Located>());
        configure(cf, |conf| {
            inner.context_variable = (*conf.own_main().cast::<Whole>()).context_variable;
            App::merge(conf, &outer.location, &mut inner.location)
        })
    };
    if succeeded { CONF_OK } else { CONF_ERROR }
}

unsafe extern "C" fn postconfigure(cf: *mut ngx_conf_t) -> ngx_int_t {
    // SAFETY: this is postconfiguration.
    let succeeded = unsafe {
        filters::install();
        // To fail here would leave the master half of the filters, for every worker that it respawns.
        configure(cf, App::install) || configure(cf, |conf| conf.fail_later())
    };
    if succeeded { OK } else { ERROR }
}

/// nginx's cache manager and loader start modules too.
fn is_worker() -> bool {
    // SAFETY: nginx writes it only as a process starts.
    matches!(unsafe { ngx_process } as u32, NGX_PROCESS_WORKER | NGX_PROCESS_SINGLE)
}

unsafe extern "C" fn start_process(_: *mut ngx_cycle_t) -> ngx_int_t {
    if let Some(main) = running_main().filter(|_| is_worker()) {
        guarded((), || App::start_worker(main));
    }
    OK
}

unsafe extern "C" fn stop_process(_: *mut ngx_cycle_t) {
    if let Some(main) = running_main().filter(|_| is_worker()) {
        guarded((), || App::stop_worker(main));
    }
}
