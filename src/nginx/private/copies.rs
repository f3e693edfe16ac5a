//! Watches the variables that `set` and `auth_request_set` fill, for text that only stands in for a
//! value.
//!
//! Such a text is marked as not cacheable. nginx then calls the variable's handler for each read,
//! with the text still in place, and the wrapper here tells the [`Watcher`].

use super::maps::{Wrapped, note_empty_read};
use super::rewrite;
use crate::nginx::{Conf, OK, OutOfMemory, Request, c, guarded};
use limit_id_policy::config::Variable;
use limit_id_policy::identify::Lack;
use ngx::ffi::*;
use std::cell::Cell;

pub trait Watcher {
    /// The variable has been given this text, for lack of its value.
    fn on_stand_in(
        request: Request<'_>,
        variable: Variable,
        text: *const [u8],
        lack: Lack,
    ) -> Result<(), OutOfMemory>;

    /// Gives what the variable lacks, if its text is still such a one.
    fn on_read(request: Request<'_>, variable: Variable, text: *const [u8]) -> Option<Lack>;
}

#[derive(Clone, Copy)]
enum Setting {
    Nothing,
    /// `set` is working out its text, and has found this.
    Text(Option<Lack>),
}

thread_local! {
    static SETTING: Cell<Setting> = const { Cell::new(Setting::Nothing) };
}

/// The variable that is being read has no value, and `set` may be copying it.
#[inline]
pub fn note_lack(lack: Lack) {
    if let Setting::Text(None) = SETTING.get() {
        SETTING.set(Setting::Text(Some(lack)));
    }
}

/// What the rewrite module's directives compile to in one block.
#[derive(Clone, Copy)]
pub struct Script(*const ngx_array_t);

struct Watched {
    own: Wrapped,
    variable: Variable,
    is_filled_by_auth: bool,
}

type Instruction = unsafe extern "C" fn(*mut ngx_http_script_engine_t);

impl Conf<'_> {
    /// Of the block that is being merged.
    pub fn script_of_block(&self) -> Option<Script> {
        self.rewrite_script().map(|script| Script(script))
    }

    /// During postconfiguration, for the `scripts` of this configuration.
    pub fn watch_copies<W: Watcher>(
        &self,
        scripts: &[Script],
        filled_by_auth: &[Variable],
    ) -> Result<(), OutOfMemory> {
        for script in scripts {
            // SAFETY: it is in the configuration's pool, and no request runs it yet.
            unsafe { wrap_each_set::<W>(&*script.0) };
        }
        for (index, name) in self.used_variables().iter().enumerate() {
            let is_filled_by_auth = filled_by_auth.contains(&Variable(index));
            // SAFETY: nginx copies the handlers from the definitions after postconfiguration. What
            // `data` then points to is in the configuration's pool.
            unsafe {
                if let Some(definition) = self.definition(name.as_bytes()).map(|it| &mut *it)
                    && (is_filled_by_auth || definition.flags & NGX_HTTP_VAR_WEAK as usize != 0)
                    && let Some(own) = Wrapped::of(definition)
                {
                    let watched = self.pool().put(Watched {
                        own,
                        variable: Variable(index),
                        is_filled_by_auth,
                    })?;
                    definition.data = std::ptr::from_mut(watched) as usize;
                    definition.get_handler = Some(get::<W>);
                }
            }
        }
        Ok(())
    }
}

/// # Safety
/// The script must be the rewrite module's, and not running.
unsafe fn wrap_each_set<W: Watcher>(script: &ngx_array_t) {
    // Of the text that the next `set` or `if` uses, if that has variables.
    let mut start = None;
    // SAFETY: the places are within the script, and each function is replaced by one that calls it.
    unsafe {
        for place in rewrite::places(script) {
            let holds = |it: Instruction| rewrite::holds(place, it as *const ());
            let place = place.cast::<Instruction>();
            if holds(ngx_http_script_complex_value_code) {
                start = Some(place);
            } else if holds(ngx_http_script_if_code) || holds(ngx_http_script_var_set_handler_code)
            {
                start = None;
            } else if holds(ngx_http_script_set_var_code) {
                if let Some(start) = start.take() {
                    start.write(begin_set);
                }
                place.write(end_set::<W>);
            }
        }
    }
}

/// It tells one empty text from another.
fn place_of(text: ngx_str_t) -> *const [u8] {
    std::ptr::slice_from_raw_parts(text.data, text.len)
}

unsafe extern "C" fn begin_set(engine: *mut ngx_http_script_engine_t) {
    SETTING.set(Setting::Text(None));
    // SAFETY: this stands in that instruction's place.
    unsafe { ngx_http_script_complex_value_code(engine) }
}

unsafe extern "C" fn end_set<W: Watcher>(engine: *mut ngx_http_script_engine_t) {
    // SAFETY: this stands in the place of the instruction that it calls, which names an indexed
    // variable of a live request. A variable with our handler has a `Watched` as its data.
    unsafe {
        let index = (*(*engine).ip.cast::<ngx_http_script_var_code_t>()).index;
        ngx_http_script_set_var_code(engine);
        let setting = SETTING.replace(Setting::Nothing);
        let request = Request::from_raw((*engine).request);
        let core = request.cycle().common().core;
        let indexed = &(*core).variables.as_slice::<ngx_http_variable_t>()[index];
        // One with a name such as `$arg_…` has nginx's own handler, which would lose the text.
        if indexed.get_handler.map(|it| it as *const ()) != Some(get::<W> as *const ()) {
            return;
        }
        let watched = &*(indexed.data as *const Watched);
        let lack = match setting {
            _ if watched.is_filled_by_auth => Lack::Unfilled(watched.variable),
            Setting::Text(Some(lack)) => lack,
            Setting::Text(None) | Setting::Nothing => return,
        };
        let value = request.raw().variables.add(index);
        let text = place_of(c::variable_text(value));
        let note = || W::on_stand_in(request, watched.variable, text, lack);
        if guarded(Err(OutOfMemory), note).is_ok() {
            c::variable_make_volatile(value);
        }
    }
}

unsafe extern "C" fn get<W: Watcher>(
    r: *mut ngx_http_request_t,
    value: *mut ngx_http_variable_value_t,
    watched: usize,
) -> ngx_int_t {
    // SAFETY: nginx passes a live request, the variable's slot and what `watch_copies` kept.
    unsafe {
        let (request, watched) = (Request::from_raw(r), &*(watched as *const Watched));
        let is_unset = !c::variable_restore(value);
        if is_unset {
            let result = watched.own.call(r, value);
            if result != OK || !watched.is_filled_by_auth {
                return result;
            }
        }
        let (variable, text) = (watched.variable, place_of(c::variable_text(value)));
        let lack = guarded(None, || {
            if is_unset {
                W::on_stand_in(request, variable, text, Lack::Unfilled(variable)).ok()?;
            }
            W::on_read(request, variable, text)
        });
        if let Some(lack) = lack {
            c::variable_make_volatile(value);
            note_empty_read();
            note_lack(match lack {
                Lack::Unfilled(variable) => Lack::CopyOfUnfilled(variable),
                lack => lack,
            });
        }
        OK
    }
}
