//! A configuration while nginx reads it.

use super::cycle::{Common, HttpConf};
use super::module::{self, LocConf};
use super::{Features, Level, OutOfMemory, Pool, Registered, c, log};
use limit_id_policy::config::{Error, Host, Place, Result, Template, Variable};
use ngx::ffi::*;
use std::ffi::{CStr, OsStr};
use std::marker::PhantomData;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::{fmt, io};

pub struct Conf<'c> {
    pub(super) raw: *mut ngx_conf_t,
    /// The index of the feature that it is lent to.
    pub(super) feature: u32,
    call: PhantomData<&'c ()>,
}

type Mains<F> = HttpConf<<<F as Registered>::All as Features>::Mains>;
type Locations<F> = LocConf<<<F as Registered>::All as Features>::Locations>;

fn path_of(text: &ngx_str_t) -> &Path {
    Path::new(OsStr::from_bytes(text.as_bytes()))
}

impl Conf<'_> {
    /// # Safety
    /// `raw` must be in use for the `http` block while the result lives, and by no other `Conf`.
    pub(super) unsafe fn from_raw(raw: *mut ngx_conf_t) -> Self {
        Self {
            raw,
            feature: 0,
            call: PhantomData,
        }
    }

    fn raw(&self) -> &ngx_conf_t {
        // SAFETY: it is live, and borrows end before the next call into nginx.
        unsafe { &*self.raw }
    }

    pub(super) fn cycle(&self) -> &ngx_cycle_t {
        // SAFETY: a configuration is always read for a cycle.
        unsafe { &*self.raw().cycle }
    }

    fn http(&self) -> &ngx_http_conf_ctx_t {
        // SAFETY: within the `http` block, this is the context.
        unsafe { &*self.raw().ctx.cast() }
    }

    pub(super) fn core_main(&self) -> *mut ngx_http_core_main_conf_t {
        // SAFETY: the core module's entry is its main configuration.
        unsafe { (*self.http().main_conf.add(ngx_http_core_module.ctx_index)).cast() }
    }

    pub(super) fn core_location(&self) -> *mut ngx_http_core_loc_conf_t {
        // SAFETY: the core module's entry is its location configuration.
        unsafe { (*self.http().loc_conf.add(ngx_http_core_module.ctx_index)).cast() }
    }

    pub(super) fn raw_main_conf<T>(&self) -> *mut T {
        // SAFETY: every HTTP module has an entry.
        unsafe { *self.http().main_conf.add(module::index()) }.cast()
    }

    pub(super) fn raw_loc_conf<T>(&self) -> *mut T {
        // SAFETY: every HTTP module has an entry.
        unsafe { *self.http().loc_conf.add(module::index()) }.cast()
    }

    pub(super) fn common(&self) -> &Common {
        // SAFETY: `create_main` made it. While it is read, every borrow of it goes through this
        // `Conf`.
        unsafe { &*self.raw_main_conf() }
    }

    pub(super) fn common_mut(&mut self) -> &mut Common {
        // SAFETY: as for `common`.
        unsafe { &mut *self.raw_main_conf() }
    }

    /// Another feature's part of the `http` block.
    pub fn main_conf<F: Registered>(&self) -> &F::Main {
        // SAFETY: as for `common`. `Registered` vouches for the type.
        F::main(unsafe { &(*self.raw_main_conf::<Mains<F>>()).features })
    }

    pub fn main_conf_mut<F: Registered>(&mut self) -> &mut F::Main {
        // SAFETY: as for `main_conf`.
        F::main_mut(unsafe { &mut (*self.raw_main_conf::<Mains<F>>()).features })
    }

    /// Another feature's part of the block that is being read or merged.
    pub fn loc_conf<F: Registered>(&self) -> &F::Location {
        // SAFETY: as for `main_conf`, with `create_location`.
        F::location(unsafe { &(*self.raw_loc_conf::<Locations<F>>()).features })
    }

    pub(super) fn loc_conf_mut<F: Registered>(&mut self) -> &mut F::Location {
        // SAFETY: as for `loc_conf`.
        F::location_mut(unsafe { &mut (*self.raw_loc_conf::<Locations<F>>()).features })
    }

    pub(super) fn pool(&self) -> Pool<'_> {
        // SAFETY: the pool outlasts the reading of its configuration.
        unsafe { Pool::from_raw(self.cycle().pool) }
    }

    /// Keeps a value as long as the configuration.
    pub(super) fn keep<T: 'static>(&self, value: T) -> Result<*mut T, OutOfMemory> {
        self.pool().keep(value).map(std::ptr::from_mut)
    }

    /// A copy in the configuration's pool, followed by a NUL.
    pub(super) fn string(&self, text: &str) -> Result<ngx_str_t, OutOfMemory> {
        let copy = self.pool().zeroed(text.len() + 1)?;
        copy[..text.len()].copy_from_slice(text.as_bytes());
        Ok(ngx_str_t {
            len: text.len(),
            data: copy.as_mut_ptr(),
        })
    }

    /// The directive that is being read and its arguments.
    pub(super) fn words(&self) -> Result<Vec<String>> {
        // SAFETY: `args` holds strings.
        let words = unsafe { (*self.raw().args).as_slice::<ngx_str_t>() };
        let text = |word: &ngx_str_t| {
            word.to_str().map(str::to_owned).map_err(|_| {
                format!(
                    "\"{}\" is not UTF-8",
                    String::from_utf8_lossy(word.as_bytes())
                )
                .into()
            })
        };
        words.iter().map(text).collect()
    }

    pub(super) fn report(&self, error: Error) {
        if let Error::Message(message, place) = error {
            let place = place.unwrap_or_else(|| self.place());
            self.log(Level::Emergency, format_args!("{message} in {place}"));
        }
    }

    pub fn log(&self, level: Level, message: fmt::Arguments<'_>) {
        // SAFETY: a configuration is always read with a log.
        unsafe { log::write(self.raw().log, level, message) }
    }

    /// Resolves a file that nginx writes, from its prefix.
    pub fn data_path(&self, path: &str) -> io::Result<PathBuf> {
        std::path::absolute(path_of(&self.cycle().prefix).join(path))
    }

    pub fn config_file(&self) -> PathBuf {
        let file = path_of(&self.cycle().conf_file);
        std::path::absolute(file).unwrap_or_else(|_| file.into())
    }

    /// The `client_body_temp_path` of the `http` block, once that is read. Only a server that
    /// inherits nginx's built-in one shows which that is. Failing that, it is any server's.
    pub fn client_body_temp_path(&self) -> Option<PathBuf> {
        // SAFETY: the core module has merged its blocks before any other links. Each server has its
        // context, and each path is null or in the configuration's pool.
        let path = unsafe {
            let servers = (*self.core_main())
                .servers
                .as_slice::<*const ngx_http_core_srv_conf_t>();
            let paths = servers.iter().filter_map(|&server| {
                let location = *(*(*server).ctx)
                    .loc_conf
                    .add(ngx_http_core_module.ctx_index);
                (*location.cast::<ngx_http_core_loc_conf_t>())
                    .client_body_temp_path
                    .as_ref()
            });
            let written = (*self.core_location()).client_body_temp_path.as_ref();
            written.or(paths.min_by_key(|path| !path.conf_file.is_null()))?
        };
        std::path::absolute(path_of(&path.name)).ok()
    }

    /// Has nginx run its cache manager process, for
    /// [`ProcessEvent::Upkeep`](super::ProcessEvent::Upkeep).
    pub fn need_upkeep(&mut self) {
        self.common_mut().needs_upkeep = true;
        self.need_tick();
    }

    /// For [`ProcessEvent::WorkerTick`](super::ProcessEvent::WorkerTick), and for anything that
    /// depends on the date, which only a worker that ticks keeps up with.
    pub fn need_tick(&self) {
        self.common().needs_tick.set(true);
    }

    /// Whether the block is an `if` or a `limit_except`, which nginx treats as a nested location.
    pub fn is_part_of_location(&self) -> bool {
        // SAFETY: it is live while the configuration is read.
        unsafe { c::location_noname(self.core_location()) }
    }

    pub fn is_location(&self) -> bool {
        // SAFETY: it is live while the configuration is read. Only locations have a name.
        unsafe { (*self.core_location()).name.len != 0 }
    }

    fn module(&self, name: &CStr) -> Option<&ngx_module_t> {
        // SAFETY: the cycle lists `modules_n` modules, each with a name.
        unsafe {
            let modules = std::slice::from_raw_parts(self.cycle().modules, self.cycle().modules_n);
            modules
                .iter()
                .map(|&module| &*module)
                .find(|module| CStr::from_ptr(module.name) == name)
        }
    }

    /// The location configuration of another module, for the block that is being merged.
    pub(super) fn location_of(&self, name: &CStr) -> Option<*mut std::ffi::c_void> {
        // SAFETY: every HTTP module has an entry.
        self.module(name)
            .map(|module| unsafe { *self.http().loc_conf.add(module.ctx_index) })
    }

    /// Whether the block has `proxy_pass` or the like.
    pub fn has_content_handler(&self) -> bool {
        // SAFETY: it is live while the configuration is read.
        unsafe { (*self.core_location()).handler.is_some() }
    }
}

impl Host for Conf<'_> {
    fn place(&self) -> Place {
        // SAFETY: a file is being read, or the command line, which has an empty name.
        let file = unsafe { &*self.raw().conf_file };
        let name = String::from_utf8_lossy(file.file.name.as_bytes());
        Place(format!("{name}:{}", file.line))
    }

    fn variable(&self, name: &str) -> Result<Variable> {
        self.index_variable(name)
    }

    fn is_derived(&self, variable: Variable) -> bool {
        self.is_changeable(variable)
    }

    fn used_variable(&self, is_wanted: impl Fn(&str) -> bool) -> Option<Variable> {
        let index = self.used_variables().iter().position(|it| is_wanted(it))?;
        Some(self.hand_out(index))
    }

    fn script(&self, text: &str) -> Result<Template> {
        self.compile(text)
    }

    fn config_path(&self, path: &str) -> PathBuf {
        path_of(&self.cycle().conf_prefix).join(path)
    }

    /// What nginx's allocator needs to set a zone up.
    fn min_zone_size(&self) -> usize {
        // SAFETY: nginx sets it as it starts.
        8 * unsafe { ngx_pagesize }
    }
}
