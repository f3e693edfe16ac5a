//! Reading nginx's variables, and defining new ones.

use super::{Conf, ConfError, ERROR, OK, OutOfMemory, Request, bytes, c, guarded, string};
use ngx::ffi::*;

/// An indexed variable.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Variable(pub(super) usize);

/// Text with variables in it.
#[derive(Clone, Copy)]
pub struct Template(Form);

#[derive(Clone, Copy)]
enum Form {
    /// Needs no copy of the value.
    Single(Variable),
    Script(*mut ngx_http_complex_value_t),
}

impl Template {
    pub fn variables(self) -> Vec<Variable> {
        match self.0 {
            Form::Single(variable) => vec![variable],
            // SAFETY: `flushes` is null, or lists the script's variables and ends in -1.
            Form::Script(script) => unsafe {
                let indexes = (*script).flushes;
                let listed = (0..).map_while(|place| (!indexes.is_null()).then(|| *indexes.add(place)));
                listed.take_while(|&index| index != usize::MAX).map(Variable).collect()
            },
        }
    }
}

/// The name in `$name` or `${name}`, if that is all of `text`.
pub(super) fn name_in(text: &str) -> Option<&str> {
    let name = text.strip_prefix('$')?;
    let name = name.strip_prefix('{').and_then(|name| name.strip_suffix('}')).unwrap_or(name);
    let is_capture = name.starts_with(|first: char| first.is_ascii_digit());
    (!name.is_empty() && !is_capture && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_'))
        .then_some(name)
}

type Getter = Box<dyn for<'r> Fn(Request<'r>) -> Result<Option<&'r [u8]>, OutOfMemory>>;

impl Conf<'_> {
    /// The name in `$name`, in lower case as nginx compares them.
    pub fn variable_name(text: &str) -> Option<String> {
        name_in(text).map(str::to_ascii_lowercase)
    }

    pub fn variable(&self, name: &str) -> Result<Variable, ConfError> {
        let mut name = self.string(name)?;
        // SAFETY: the configuration is being read, and nginx copies the name.
        let index = unsafe { ngx_http_get_variable_index(self.0, &mut name) };
        usize::try_from(index).map(Variable).map_err(|_| ConfError::Logged)
    }

    pub fn template(&self, text: &str) -> Result<Template, ConfError> {
        if let Some(name) = name_in(text) {
            return Ok(Template(Form::Single(self.variable(name)?)));
        }
        // SAFETY: zeros are how nginx's own callers start both structures, and the text and the
        // script are in the configuration's pool.
        unsafe {
            let script: *mut ngx_http_complex_value_t = self.pool().put(std::mem::zeroed())?;
            let mut text = self.string(text)?;
            let mut compile = ngx_http_compile_complex_value_t {
                cf: self.0,
                value: &mut text,
                complex_value: script,
                ..std::mem::zeroed()
            };
            if ngx_http_compile_complex_value(&mut compile) == OK {
                Ok(Template(Form::Script(script)))
            } else {
                Err(ConfError::Logged)
            }
        }
    }

    /// The names of all the variables that the configuration has used so far.
    pub fn used_variables(&self) -> Vec<String> {
        // SAFETY: the array holds the indexed variables, or is still zeros.
        unsafe {
            let variables = &(*self.core_main()).variables;
            let names = (0..variables.nelts)
                .map(|index| bytes((*variables.elts.cast::<ngx_http_variable_t>().add(index)).name));
            names.map(|name| String::from_utf8_lossy(name).into_owned()).collect()
        }
    }

    /// Defines a variable whose value is worked out each time it is read. nginx may read it once
    /// for its length and again for its bytes, so it must not depend on what another process can change.
    pub fn define_variable(
        &self,
        name: &str,
        getter: impl for<'r> Fn(Request<'r>) -> Result<Option<&'r [u8]>, OutOfMemory> + 'static,
    ) -> Result<(), ConfError> {
        let getter: *const Getter = self.keep::<Getter>(Box::new(getter))?;
        self.add_variable(name, NGX_HTTP_VAR_NOCACHEABLE, get, getter as usize)
    }

    /// Reserves a slot in every request. The space in the name keeps configurations from using it.
    pub(super) fn reserve_variable(&self) -> Result<Variable, ConfError> {
        const NAME: &str = "limit_id context";
        unsafe extern "C" fn refuse(
            _: *mut ngx_http_request_t,
            _: *mut ngx_http_variable_value_t,
            _: usize,
        ) -> ngx_int_t {
            ERROR
        }
        self.add_variable(NAME, NGX_HTTP_VAR_NOHASH, refuse, 0)?;
        self.variable(NAME)
    }

    fn add_variable(
        &self,
        name: &str,
        flags: u32,
        handler: unsafe extern "C" fn(*mut ngx_http_request_t, *mut ngx_http_variable_value_t, usize) -> ngx_int_t,
        data: usize,
    ) -> Result<(), ConfError> {
        let mut raw_name = self.string(name)?;
        // SAFETY: the configuration is being read, and the entry is ours to fill.
        let variable = unsafe { ngx_http_add_variable(self.0, &mut raw_name, flags as usize).as_mut() }
            .ok_or(ConfError::Logged)?;
        if variable.get_handler.is_some() {
            return Err(format!("the variable \"${name}\" is already defined").into());
        }
        (variable.get_handler, variable.data) = (Some(handler), data);
        Ok(())
    }
}

unsafe extern "C" fn get(
    r: *mut ngx_http_request_t,
    value: *mut ngx_http_variable_value_t,
    getter: usize,
) -> ngx_int_t {
    // SAFETY: nginx passes a live request, a value to fill and the getter that `define_variable` kept.
    unsafe {
        let Ok(text) = guarded(Err(OutOfMemory), || (*(getter as *const Getter))(Request::from_raw(r))) else {
            return ERROR;
        };
        c::variable_set(value, text.is_some(), string(text.unwrap_or_default()));
    }
    OK
}

impl<'r> Request<'r> {
    /// The variable's value; empty if it has none.
    #[inline]
    pub fn variable(self, variable: Variable) -> &'r [u8] {
        // SAFETY: a request has one slot for each indexed variable of its configuration. A value
        // that was found lasts as long as the request.
        unsafe { bytes(c::variable_text(ngx_http_get_flushed_variable(self.0, variable.0))) }
    }

    /// Whether anything has read or set the variable yet.
    pub fn has_touched(self, variable: Variable) -> bool {
        // SAFETY: a request has one slot for each indexed variable of its configuration.
        unsafe { c::variable_is_set(self.raw().variables.add(variable.0)) }
    }

    #[inline]
    pub fn evaluate(self, template: Template) -> Result<&'r [u8], OutOfMemory> {
        match template.0 {
            Form::Single(variable) => Ok(self.variable(variable)),
            // SAFETY: the script is compiled, and its result is in the request's pool or the configuration's.
            Form::Script(script) => unsafe {
                let mut value = ngx_str_t::empty();
                if ngx_http_complex_value(self.0, script, &mut value) == OK {
                    Ok(bytes(value))
                } else {
                    Err(OutOfMemory)
                }
            },
        }
    }
}
