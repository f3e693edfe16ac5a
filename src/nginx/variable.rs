//! Reading nginx's variables, and defining new ones.

use super::phases::function;
use super::private::maps::note_empty_read;
use super::{Conf, ERROR, OK, OutOfMemory, Request, bytes, c, guarded, string};
use limit_id_policy::config::{Error, Template, Variable};
use ngx::ffi::*;

type Getter = Box<dyn for<'r> Fn(Request<'r>) -> Result<Option<&'r [u8]>, OutOfMemory>>;

pub trait NameGetter:
    for<'r> Fn(Request<'r>, &[u8]) -> Result<Option<&'r [u8]>, OutOfMemory> + Copy
{
}

impl<G: for<'r> Fn(Request<'r>, &[u8]) -> Result<Option<&'r [u8]>, OutOfMemory> + Copy> NameGetter
    for G
{
}

impl Conf<'_> {
    /// Notes that a feature has the variable of this index, which nginx gave.
    pub(super) fn hand_out(&self, index: usize) -> Variable {
        self.common()
            .variable_count
            .update(|count| count.max(index + 1));
        Variable(index)
    }

    pub(super) fn index_variable(&self, name: &str) -> Result<Variable, Error> {
        // SAFETY: the configuration is being read, and nginx copies the name.
        let index = unsafe { ngx_http_get_variable_index(self.raw, &mut self.string(name)?) };
        let index = usize::try_from(index).map_err(|_| Error::Logged)?;

        Ok(self.hand_out(index))
    }

    pub(super) fn compile(&self, text: &str) -> Result<Template, Error> {
        // SAFETY: zeros are how nginx's own callers start both structures, and the text and the
        // script are in the configuration's pool. `flushes` is null, or lists variables and ends in
        // -1.
        unsafe {
            let script: *mut ngx_http_complex_value_t = self.pool().put(std::mem::zeroed())?;
            let mut text = self.string(text)?;
            let mut compile = ngx_http_compile_complex_value_t {
                cf: self.raw,
                value: &mut text,
                complex_value: script,
                ..std::mem::zeroed()
            };
            if ngx_http_compile_complex_value(&mut compile) != OK {
                return Err(Error::Logged);
            }
            let mut variables = Vec::new();
            let mut index = (*script).flushes;
            while !index.is_null() && *index != usize::MAX {
                variables.push(self.hand_out(*index));
                index = index.add(1);
            }
            let mut scripts = self.common().scripts.borrow_mut();
            scripts.push(script);
            Ok(Template::Script(scripts.len() - 1, variables.into()))
        }
    }

    /// The names of all the variables that the configuration has used so far.
    pub fn used_variables(&self) -> Vec<String> {
        // SAFETY: the array holds the indexed variables, or is still zeros.
        unsafe {
            let variables = &(*self.core_main()).variables;
            let names = (0..variables.nelts).map(|index| {
                bytes((*variables.elts.cast::<ngx_http_variable_t>().add(index)).name)
            });
            names
                .map(|name| String::from_utf8_lossy(name).into_owned())
                .collect()
        }
    }

    /// Until the end of the `http` block, each variable that is defined.
    pub(super) fn definition(&self, name: &[u8]) -> Option<*mut ngx_http_variable_t> {
        // SAFETY: the array holds a key for each, whose value is the variable.
        unsafe {
            let keys = (*(*self.core_main()).variables_keys)
                .keys
                .as_slice::<ngx_hash_key_t>();
            keys.iter()
                .find(|key| bytes(key.key).eq_ignore_ascii_case(name))
                .map(|key| key.value.cast())
        }
    }

    pub fn is_defined(&self, name: &str) -> bool {
        self.definition(name.as_bytes()).is_some()
    }

    /// As those of `map`, `geo` and `set` are, and few of nginx's own.
    pub(super) fn is_changeable(&self, variable: Variable) -> bool {
        let definition = self
            .used_variables()
            .get(variable.0)
            .and_then(|name| self.definition(name.as_bytes()));
        // SAFETY: it is in the configuration's pool.
        definition.is_some_and(|it| unsafe { (*it).flags } & NGX_HTTP_VAR_CHANGEABLE as usize != 0)
    }

    /// Defines a variable whose value is worked out each time it is read. nginx may read it once
    /// for its length and again for its bytes, so it must not depend on what another process can
    /// change.
    pub fn define_variable(
        &self,
        name: &str,
        getter: impl for<'r> Fn(Request<'r>) -> Result<Option<&'r [u8]>, OutOfMemory> + 'static,
    ) -> Result<(), Error> {
        let getter = self.keep::<Getter>(Box::new(getter))?;
        self.add_variable(name, NGX_HTTP_VAR_NOCACHEABLE, get, getter as usize)
    }

    /// The same for one that only the configuration can name, and that takes no room in
    /// `variables_hash`.
    pub fn define_unlisted_variable(
        &self,
        name: &str,
        getter: impl for<'r> Fn(Request<'r>) -> Result<Option<&'r [u8]>, OutOfMemory> + 'static,
    ) -> Result<(), Error> {
        let flags = NGX_HTTP_VAR_NOCACHEABLE | NGX_HTTP_VAR_NOHASH;
        let getter = self.keep::<Getter>(Box::new(getter))?;
        self.add_variable(name, flags, get, getter as usize)
    }

    /// For every name with this start that nothing else defines. The function gets the whole name.
    pub fn define_variables_with_prefix<G: NameGetter>(
        &self,
        prefix: &str,
        _getter: G,
    ) -> Result<(), Error> {
        self.add_variable(
            prefix,
            NGX_HTTP_VAR_NOCACHEABLE | NGX_HTTP_VAR_PREFIX,
            get_by_name::<G>,
            0,
        )
    }

    /// Reserves a slot in every request. The space in the name keeps configurations from using it.
    pub(super) fn reserve_variable(&self) -> Result<Variable, Error> {
        const NAME: &str = "limit_id context";
        unsafe extern "C" fn refuse(
            _: *mut ngx_http_request_t,
            _: *mut ngx_http_variable_value_t,
            _: usize,
        ) -> ngx_int_t {
            ERROR
        }
        self.add_variable(NAME, NGX_HTTP_VAR_NOHASH, refuse, 0)?;
        self.index_variable(NAME)
    }

    fn add_variable(
        &self,
        name: &str,
        flags: u32,
        handler: unsafe extern "C" fn(
            *mut ngx_http_request_t,
            *mut ngx_http_variable_value_t,
            usize,
        ) -> ngx_int_t,
        data: usize,
    ) -> Result<(), Error> {
        let mut raw_name = self.string(name)?;
        // SAFETY: the configuration is being read, and the entry is ours to fill.
        let variable =
            unsafe { ngx_http_add_variable(self.raw, &mut raw_name, flags as usize).as_mut() }
                .ok_or(Error::Logged)?;
        if variable.get_handler.is_some() {
            return Err(format!("the variable \"${name}\" is already defined").into());
        }
        variable.get_handler = Some(handler);
        variable.data = data;
        Ok(())
    }
}

unsafe extern "C" fn get(
    r: *mut ngx_http_request_t,
    value: *mut ngx_http_variable_value_t,
    getter: usize,
) -> ngx_int_t {
    // SAFETY: nginx passes a live request, a value to fill and the getter that `define_variable`
    // kept.
    unsafe { fill(value, || (*(getter as *const Getter))(Request::from_raw(r))) }
}

unsafe extern "C" fn get_by_name<G: NameGetter>(
    r: *mut ngx_http_request_t,
    value: *mut ngx_http_variable_value_t,
    name: usize,
) -> ngx_int_t {
    // SAFETY: for a prefix, nginx passes the variable's name in the getter's place.
    // `define_variables_with_prefix` had a value of the type.
    unsafe {
        fill(value, || {
            function::<G>()(Request::from_raw(r), bytes(*(name as *const ngx_str_t)))
        })
    }
}

/// # Safety
/// `value` must be nginx's to fill, and the text must last as long as its request.
#[inline]
unsafe fn fill<'r>(
    value: *mut ngx_http_variable_value_t,
    read: impl FnOnce() -> Result<Option<&'r [u8]>, OutOfMemory>,
) -> ngx_int_t {
    let Ok(text) = guarded(Err(OutOfMemory), read) else {
        return ERROR;
    };
    if text.is_none() {
        note_empty_read();
    }
    // SAFETY: the value is nginx's to fill, and the text lasts as long as its request.
    unsafe { c::variable_set(value, text.is_some(), string(text.unwrap_or_default())) };
    OK
}

impl<'r> Request<'r> {
    /// A request has one slot for each indexed variable of its configuration.
    #[inline]
    pub(super) fn has_slot_for(self, variable: Variable) -> bool {
        variable.0 < self.cycle().common().variable_count.get()
    }

    /// The variable's value; empty if it has none.
    #[inline(always)]
    pub fn variable(self, variable: Variable) -> &'r [u8] {
        if !self.has_slot_for(variable) {
            return &[];
        }
        // SAFETY: it has a slot, and a value that was found lasts as long as the request.
        unsafe { bytes(c::request_variable(self.0, variable.0)) }
    }

    #[inline]
    pub fn evaluate(self, template: &Template) -> Result<&'r [u8], OutOfMemory> {
        match *template {
            Template::Single(variable) => Ok(self.variable(variable)),
            Template::Script(index, _) => self.run_script(index),
        }
    }

    #[cold]
    fn run_script(self, index: usize) -> Result<&'r [u8], OutOfMemory> {
        let script = self.cycle().common().scripts.borrow()[index];
        let mut value = ngx_str_t::empty();
        // SAFETY: the script is compiled, and its result is in the request's pool or the
        // configuration's.
        unsafe {
            if ngx_http_complex_value(self.0, script, &mut value) == OK {
                Ok(bytes(value))
            } else {
                Err(OutOfMemory)
            }
        }
    }
}
