//! A configuration while nginx reads it.

use super::log::write;
use super::module::module_index;
use super::{Level, Main, OutOfMemory, Pool, Variable, bytes, c};
use ngx::ffi::*;
use std::ffi::{CStr, OsStr};
use std::fmt;
use std::marker::PhantomData;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

pub struct Conf<'c>(pub(super) *mut ngx_conf_t, PhantomData<&'c ()>);

/// A line of a configuration file.
#[derive(Clone, Debug)]
pub struct Place(String);

impl fmt::Display for Place {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.0)
    }
}

#[derive(Debug)]
pub enum ConfError {
    /// About the line that is being read, unless it names another.
    Message(String, Option<Place>),
    /// nginx has said what is wrong.
    Logged,
}

impl ConfError {
    /// Blames an earlier line.
    pub fn at(self, place: &Place) -> Self {
        match self {
            Self::Message(message, None) => Self::Message(message, Some(place.clone())),
            placed => placed,
        }
    }
}

impl From<String> for ConfError {
    fn from(message: String) -> Self {
        Self::Message(message, None)
    }
}

impl From<OutOfMemory> for ConfError {
    fn from(_: OutOfMemory) -> Self {
        Self::Logged
    }
}

/// The start of the auth_request module's location configuration, which no header declares. It has
/// not changed since nginx 1.5.4. Each element of `variables` starts with the variable's index.
#[repr(C)]
struct AuthRequestConf {
    uri: ngx_str_t,
    variables: *mut ngx_array_t,
}

impl Conf<'_> {
    /// # Safety
    /// `conf` must be in use for the `http` block while the result lives.
    pub(super) unsafe fn from_raw(conf: *mut ngx_conf_t) -> Self {
        Self(conf, PhantomData)
    }

    fn raw(&self) -> &ngx_conf_t {
        // SAFETY: it is live, and borrows end before the next call into nginx.
        unsafe { &*self.0 }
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

    pub(super) fn own_main(&self) -> *mut std::ffi::c_void {
        // SAFETY: every HTTP module has an entry.
        unsafe { *self.http().main_conf.add(module_index()) }
    }

    pub fn main(&self) -> &'static Main {
        // SAFETY: this module's entry is what `create_main` made.
        unsafe { &*self.own_main().cast() }
    }

    pub(super) fn pool(&self) -> Pool<'static> {
        // SAFETY: `'static` stands for the configuration, and this is its pool.
        unsafe { Pool::from_raw(self.cycle().pool) }
    }

    /// Keeps a value as long as the configuration.
    pub fn keep<T: 'static>(&self, value: T) -> Result<&'static T, OutOfMemory> {
        Ok(self.pool().keep(value)?)
    }

    /// A copy in the configuration's pool, followed by a NUL.
    pub(super) fn string(&self, text: &str) -> Result<ngx_str_t, OutOfMemory> {
        let copy = self.pool().zeroed(text.len() + 1)?;
        copy[..text.len()].copy_from_slice(text.as_bytes());
        Ok(ngx_str_t { len: text.len(), data: copy.as_mut_ptr() })
    }

    /// The directive that is being read and its arguments.
    pub(super) fn words(&self) -> Result<Vec<&'static str>, ConfError> {
        // SAFETY: `args` holds strings in the configuration's pool.
        let words = unsafe { (*self.raw().args).as_slice::<ngx_str_t>().iter().map(|&word| bytes(word)) };
        let text = |word| {
            str::from_utf8(word).map_err(|_| format!("\"{}\" is not UTF-8", String::from_utf8_lossy(word)).into())
        };
        words.map(text).collect()
    }

    pub fn place(&self) -> Place {
        // SAFETY: a file is being read, or the command line, which has an empty name.
        let (name, line) = unsafe { (bytes((*self.raw().conf_file).file.name), (*self.raw().conf_file).line) };
        Place(format!("{}:{line}", String::from_utf8_lossy(name)))
    }

    pub(super) fn report(&self, error: ConfError) {
        if let ConfError::Message(message, place) = error {
            let place = place.unwrap_or_else(|| self.place());
            self.log(Level::Emergency, format_args!("{message} in {place}"));
        }
    }

    pub fn log(&self, level: Level, message: fmt::Arguments<'_>) {
        // SAFETY: a configuration is always read with a log.
        unsafe { write(self.raw().log, level, message) }
    }

    /// Resolves a file that the operator provides, such as a key, beside nginx.conf.
    pub fn config_path(&self, path: &str) -> PathBuf {
        // SAFETY: the prefix lasts as long as the cycle.
        Path::new(OsStr::from_bytes(unsafe { bytes(self.cycle().conf_prefix) })).join(path)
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
            modules.iter().map(|&module| &*module).find(|module| CStr::from_ptr(module.name) == name)
        }
    }

    /// The location configuration of another module, for the block that is being merged.
    pub(super) fn location_of(&self, name: &CStr) -> Option<*mut std::ffi::c_void> {
        // SAFETY: every HTTP module has an entry.
        self.module(name).map(|module| unsafe { *self.http().loc_conf.add(module.ctx_index) })
    }

    /// Whether the block has `proxy_pass` or the like.
    pub fn has_content_handler(&self) -> bool {
        // SAFETY: it is live while the configuration is read.
        unsafe { (*self.core_location()).handler.is_some() }
    }

    pub(super) fn has_module(&self, name: &CStr) -> bool {
        self.module(name).is_some()
    }

    /// The variables that `auth_request_set` fills in the block that is being merged.
    pub fn auth_request_variables(&self) -> Vec<Variable> {
        let Some(conf) = self.location_of(c"ngx_http_auth_request_module") else { return Vec::new() };
        // SAFETY: see `AuthRequestConf`. That module merges before this one, which leaves
        // `variables` null or an array.
        unsafe {
            let conf = &*conf.cast::<AuthRequestConf>();
            if conf.uri.len == 0 || conf.variables.is_null() || conf.variables.addr() == usize::MAX {
                return Vec::new();
            }
            let array = &*conf.variables;
            (0..array.nelts)
                .map(|place| Variable(array.elts.byte_add(place * array.size).cast::<usize>().read()))
                .collect()
        }
    }
}
