//! The module as nginx loads it, and the calls by which nginx has it configured.

use super::cycle::{Common, HttpConf};
use super::{
    Conf, Context, ERROR, Features, OK, Registered, filters, guarded, phases, process, string,
};
use limit_id_policy::config::Result;
use ngx::ffi::*;
use std::ffi::{c_char, c_void};
use std::mem::take;
use std::ptr::null_mut;

const CONF_OK: *mut c_char = null_mut();
const CONF_ERROR: *mut c_char = std::ptr::without_provenance_mut(usize::MAX);

/// nginx keeps a module's index the same over reloads.
static mut INDEX: usize = 0;

/// What nginx looks for in a dynamic module. nginx's own build writes these itself.
#[cfg(feature = "export-modules")]
mod exports {
    use std::{ffi::c_char, ptr::null};

    const NAME: *const c_char = c"ngx_http_limit_id_module".as_ptr();

    #[unsafe(export_name = "ngx_module_names")]
    static mut NAMES: [*const c_char; 2] = [NAME, null()];
    /// Puts the filters where they see a response's final status, but neither `add_header` nor
    /// gzip.
    #[unsafe(export_name = "ngx_module_order")]
    static mut ORDER: [*const c_char; 3] = [NAME, c"ngx_http_copy_filter_module".as_ptr(), null()];
}

/// The module's part of a block. A pointer to it is also one to a `LocConf<()>`.
#[repr(C)]
pub(super) struct LocConf<L> {
    /// [`Common::ctx_variable`] again, in bytes and where a request finds it sooner.
    pub ctx_offset: usize,

    pub catches_return: bool,
    pub features: L,
}

#[derive(Clone, Copy)]
pub(super) enum ConfStep {
    Preconfigure,
    Link,
    /// With the outer block's [`LocConf`].
    Merge(*const c_void),
    Postconfigure,
}

pub const fn module(
    http: &'static ngx_http_module_t,
    commands: *mut ngx_command_t,
) -> ngx_module_t {
    ngx_module_t {
        ctx: std::ptr::from_ref(http).cast_mut().cast(),
        commands,
        type_: NGX_HTTP_MODULE as usize,
        init_module: Some(process::init_module),
        init_process: Some(process::init_process),
        exit_process: Some(process::exit_process),
        exit_master: Some(process::exit_master),
        ..ngx_module_t::default()
    }
}

pub const fn http_module<A: Features>() -> ngx_http_module_t {
    ngx_http_module_t {
        preconfiguration: Some(preconfigure),
        postconfiguration: Some(postconfigure),
        create_main_conf: Some(create_main::<A>),
        init_main_conf: Some(link),
        create_srv_conf: None,
        merge_srv_conf: None,
        create_loc_conf: Some(create_location::<A>),
        merge_loc_conf: Some(merge),
    }
}

/// Fills the first free places.
pub const fn add_commands<F: Registered>(commands: &mut [ngx_command_t]) {
    let (mut place, mut index) = (0, 0);
    while index < F::DIRECTIVES.len() {
        let blocks = match F::DIRECTIVES[index].1 {
            Context::Http => NGX_HTTP_MAIN_CONF,
            Context::Location => NGX_HTTP_LOC_CONF,
            Context::Anywhere => NGX_HTTP_MAIN_CONF | NGX_HTTP_SRV_CONF | NGX_HTTP_LOC_CONF,
        };
        while commands[place].set.is_some() {
            place += 1;
        }
        commands[place] = ngx_command_t {
            name: string(F::DIRECTIVES[index].0.to_bytes()),
            type_: (blocks | NGX_CONF_ANY) as usize,
            set: Some(read_directive::<F>),
            conf: NGX_HTTP_LOC_CONF_OFFSET,
            offset: index,
            post: null_mut(),
        };
        index += 1;
    }
}

/// # Safety
/// Only on nginx's thread.
#[inline]
pub(super) unsafe fn index() -> usize {
    // SAFETY: no other thread writes it.
    unsafe { INDEX }
}

/// Tells the module's shared memory from that of others.
pub(super) fn tag() -> *mut c_void {
    (&raw mut INDEX).cast()
}

unsafe extern "C" fn create_main<A: Features>(cf: *mut ngx_conf_t) -> *mut c_void {
    guarded(null_mut(), || {
        // SAFETY: nginx calls this, and has given the module its index.
        unsafe {
            super::note_thread();
            INDEX = A::ctx_index();
        }
        super::private::segment::read_environment();
        // SAFETY: only the cycle and its pool are used, which are there from the start.
        let (conf, cycle) = unsafe { (Conf::from_raw(cf), (*cf).cycle) };
        let http = HttpConf {
            common: Common::new::<A>(cycle),
            features: A::Mains::default(),
        };
        conf.keep(http).map_or(null_mut(), |http| http.cast())
    })
}

unsafe extern "C" fn create_location<A: Features>(cf: *mut ngx_conf_t) -> *mut c_void {
    guarded(null_mut(), || {
        // SAFETY: only the pool is used, which is there from the start.
        let conf = unsafe { Conf::from_raw(cf) };
        conf.keep(LocConf {
            ctx_offset: 0,

            catches_return: false,
            features: A::Locations::default(),
        })
        .map_or(null_mut(), |it| it.cast())
    })
}

/// # Safety
/// `cf` must be in use for the `http` block.
unsafe fn guarded_conf(
    cf: *mut ngx_conf_t,
    work: impl FnOnce(&mut Conf<'_>) -> Result<()>,
) -> bool {
    // SAFETY: `cf` is in use for the `http` block until this returns, and has no other `Conf`.
    let mut conf = unsafe { Conf::from_raw(cf) };
    guarded(false, || {
        work(&mut conf).map_err(|error| conf.report(error)).is_ok()
    })
}

/// Lends a feature its own parts. Meanwhile they are not in `conf`, where it reaches those of the
/// others.
fn with_parts<F: Registered>(
    conf: &mut Conf<'_>,
    work: impl FnOnce(&mut Conf<'_>, &mut F::Main, &mut F::Location) -> Result<()>,
) -> Result<()> {
    let mut main = take(conf.main_conf_mut::<F>());
    let mut location = take(conf.loc_conf_mut::<F>());
    conf.feature = F::INDEX;
    let result = work(conf, &mut main, &mut location);
    *conf.main_conf_mut::<F>() = main;
    *conf.loc_conf_mut::<F>() = location;
    result
}

/// # Safety
/// The outer block of a merge must be another than the one that `conf` is at.
pub(super) unsafe fn configure<F: Registered>(conf: &mut Conf<'_>, step: ConfStep) -> Result<()> {
    with_parts::<F>(conf, |conf, main, location| match step {
        ConfStep::Preconfigure => F::preconfigure(conf),
        ConfStep::Link => F::link(conf, main),
        ConfStep::Merge(outer) => {
            // SAFETY: `create_location` made it, and nothing changes it during the merge.
            let outer = unsafe { &*outer.cast::<LocConf<<F::All as Features>::Locations>>() };
            F::merge(conf, main, F::location(&outer.features), location)
        }
        ConfStep::Postconfigure => F::postconfigure(conf, main),
    })
}

/// # Safety
/// As for [`configure`].
unsafe fn configure_all(conf: &mut Conf<'_>, step: ConfStep) -> Result<()> {
    for hooks in conf.common().hooks {
        // SAFETY: a merge's outer block is not the one that `conf` is at.
        unsafe { (hooks.configure)(conf, step)? };
    }
    Ok(())
}

unsafe extern "C" fn preconfigure(cf: *mut ngx_conf_t) -> ngx_int_t {
    // SAFETY: nginx is about to read the `http` block.
    let succeeded = unsafe {
        guarded_conf(cf, |conf| {
            super::clock::share_date()?;
            conf.common_mut().core = conf.core_main();
            conf.common_mut().ctx_variable = conf.reserve_variable()?.0;
            configure_all(conf, ConfStep::Preconfigure)
        })
    };
    if succeeded { OK } else { ERROR }
}

unsafe extern "C" fn read_directive<F: Registered>(
    cf: *mut ngx_conf_t,
    command: *mut ngx_command_t,
    _: *mut c_void,
) -> *mut c_char {
    // SAFETY: nginx passes a command that `add_commands` made for this feature.
    let succeeded = unsafe {
        guarded_conf(cf, |conf| {
            let read = F::DIRECTIVES[(*command).offset].2;
            let words = conf.words()?;
            let arguments: Vec<_> = words[1..].iter().map(String::as_str).collect();
            with_parts::<F>(conf, |conf, main, location| {
                read(conf, main, location, &arguments)
            })
        })
    };
    if succeeded { CONF_OK } else { CONF_ERROR }
}

unsafe extern "C" fn link(cf: *mut ngx_conf_t, _: *mut c_void) -> *mut c_char {
    // SAFETY: nginx has read the `http` block.
    if unsafe { guarded_conf(cf, |conf| configure_all(conf, ConfStep::Link)) } {
        CONF_OK
    } else {
        CONF_ERROR
    }
}

unsafe extern "C" fn merge(
    cf: *mut ngx_conf_t,
    outer: *mut c_void,
    inner: *mut c_void,
) -> *mut c_char {
    // SAFETY: nginx passes two different blocks, and `cf` is at the inner one. Requests only get
    // merged blocks.
    let succeeded = unsafe {
        guarded_conf(cf, |conf| {
            (*inner.cast::<LocConf<()>>()).ctx_offset =
                conf.common().ctx_variable * size_of::<ngx_http_variable_value_t>();
            configure_all(conf, ConfStep::Merge(outer))
        })
    };
    if succeeded { CONF_OK } else { CONF_ERROR }
}

unsafe extern "C" fn postconfigure(cf: *mut ngx_conf_t) -> ngx_int_t {
    // SAFETY: this is postconfiguration.
    let succeeded = unsafe {
        let install = |conf: &mut Conf<'_>| {
            filters::install();
            configure_all(conf, ConfStep::Postconfigure)?;
            Ok(phases::install(conf)?)
        };
        // To fail here would leave the master half of the filters, for every worker that it
        // respawns.
        guarded_conf(cf, install) || guarded_conf(cf, |conf| conf.fail_later())
    };
    if succeeded { OK } else { ERROR }
}
