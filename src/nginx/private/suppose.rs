//! What a text with variables would be for another request. nginx's own `map` and `geo` work it
//! out, from inputs that stand in for all that they would read of a request.

use crate::nginx::{OK, Request, bytes, c, string};
use limit_id_policy::config::{Template, Variable};
use ngx::ffi::*;
use std::cell::RefCell;
use std::net::IpAddr;

/// A variable that is made of no other.
#[derive(Clone)]
pub struct Input {
    pub variable: Variable,
    pub text: Vec<u8>,
}

#[derive(Clone, Copy)]
pub struct Supposition<'s> {
    /// For `geo`.
    pub client: IpAddr,
    /// Any other input is empty.
    pub inputs: &'s [Input],
    /// Inputs too, though a directive defines them.
    pub filled_by_auth: &'s [Variable],
}

struct StandIn<'s> {
    variable: Variable,
    text: Option<&'s [u8]>,
    lacking: &'s RefCell<Vec<Variable>>,
}

impl<'r> Request<'r> {
    fn definitions(self) -> &'r [ngx_http_variable_t] {
        // SAFETY: the array holds the indexed variables, and lasts as long as the configuration.
        unsafe { (*self.cycle().common().core).variables.as_slice() }
    }

    /// Without the `$`.
    pub fn name_of(self, variable: Variable) -> &'r str {
        let definition = self.definitions().get(variable.0);
        // SAFETY: the name is in the configuration's pool.
        definition
            .and_then(|it| str::from_utf8(unsafe { bytes(it.name) }).ok())
            .unwrap_or_default()
    }

    /// Whether the configuration reads a variable of this name.
    pub fn has_variable(self, name: &[u8]) -> bool {
        (0..self.definitions().len()).any(|it| {
            self.name_of(Variable(it))
                .as_bytes()
                .eq_ignore_ascii_case(name)
        })
    }

    /// Whether `set` fills it, from what only the request's location could tell.
    pub fn is_set(self, variable: Variable) -> bool {
        let definition = self.definitions().get(variable.0);
        definition.is_some_and(|it| it.flags as u32 & NGX_HTTP_VAR_WEAK != 0)
    }

    /// Whether `map`, `geo` or the like work it out. Those of `set` are weak.
    pub fn is_worked_out(self, variable: Variable) -> bool {
        let flags = self
            .definitions()
            .get(variable.0)
            .map_or(0, |it| it.flags as u32);
        flags & (NGX_HTTP_VAR_CHANGEABLE | NGX_HTTP_VAR_WEAK) == NGX_HTTP_VAR_CHANGEABLE
            && !matches!(self.name_of(variable), "args" | "limit_rate")
    }

    /// The text, and the inputs that were read but not given, in that order. The request keeps
    /// nothing of it but a regular expression's captures.
    pub fn suppose(
        self,
        template: &Template,
        supposition: Supposition<'_>,
    ) -> (Vec<u8>, Vec<Variable>) {
        let lacking = RefCell::default();
        let mut definitions = self.definitions().to_vec();
        let stand_in = |variable| {
            let input = supposition.inputs.iter().find(|it| it.variable == variable);
            // Captures may point into it afterwards.
            let text = input.and_then(|it| self.pool().copy(&it.text).ok());
            StandIn {
                variable,
                text: text.map(|it| &*it),
                lacking: &lacking,
            }
        };
        let stand_ins: Vec<_> = (0..definitions.len()).map(Variable).map(stand_in).collect();
        for (definition, it) in definitions.iter_mut().zip(&stand_ins) {
            if it.text.is_some()
                || !self.is_worked_out(it.variable)
                || supposition.filled_by_auth.contains(&it.variable)
            {
                definition.get_handler = Some(get);
                definition.data = std::ptr::from_ref(it) as usize;
            }
        }
        // SAFETY: zeros are an address, and a value that has not been read. Each pointer is put back
        // before what it points to goes, `guarded` does not unwind, and no event is handled
        // meanwhile. The text is copied while the values are there.
        let text = unsafe {
            let mut address: libc::sockaddr_in6 = std::mem::zeroed();
            match supposition.client {
                IpAddr::V4(client) => {
                    let address = &mut *(&raw mut address).cast::<libc::sockaddr_in>();
                    address.sin_family = libc::AF_INET as _;
                    address.sin_addr.s_addr = u32::from_ne_bytes(client.octets());
                }
                IpAddr::V6(client) => {
                    address.sin6_family = libc::AF_INET6 as _;
                    address.sin6_addr.s6_addr = client.octets();
                }
            }
            let mut values: Vec<ngx_http_variable_value_t> =
                vec![std::mem::zeroed(); definitions.len()];
            let (core, connection) = (self.cycle().common().core.cast_mut(), self.connection());
            let own = (
                (*core).variables.elts,
                (*self.0).variables,
                (*connection).sockaddr,
            );
            (*core).variables.elts = definitions.as_mut_ptr().cast();
            (*self.0).variables = values.as_mut_ptr();
            (*connection).sockaddr = (&raw mut address).cast();
            let text = crate::nginx::guarded(Vec::new(), || {
                self.evaluate(template).unwrap_or_default().to_vec()
            });
            (
                (*core).variables.elts,
                (*self.0).variables,
                (*connection).sockaddr,
            ) = own;
            // Such as what the regular expression of a location or a server captures.
            let absent =
                (0..values.len()).filter(|&it| c::variable_not_found(&raw const values[it]));
            lacking.borrow_mut().extend(absent.map(Variable));
            text
        };
        (text, lacking.take())
    }
}

unsafe extern "C" fn get(
    _: *mut ngx_http_request_t,
    value: *mut ngx_http_variable_value_t,
    stand_in: usize,
) -> ngx_int_t {
    // SAFETY: nginx passes a value to fill, and the data that `suppose` has put beside this handler.
    unsafe {
        let StandIn {
            variable,
            text,
            lacking,
        } = *(stand_in as *const StandIn<'_>);
        if let (None, Ok(mut lacking)) = (text, lacking.try_borrow_mut()) {
            lacking.push(variable);
        }
        c::variable_set(value, true, string(text.unwrap_or(b"")));
    }
    OK
}
