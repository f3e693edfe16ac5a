//! A value that an operator has pasted, put through the code that reads a request.

use super::key::user_ids;
use super::label::user_name;
use super::sent::{Distinct, each_sent, each_spelling};
use super::{Caller, Ids, Notes};
use crate::config::{Key, Template, Variable, Zone};
use crate::{Body, OutOfMemory, View};
use limit_id_identity::{Class, spelling::bounded};
use std::fmt::Arguments;
use std::net::IpAddr;

/// The ids of a request that sent the text for the key: as its Authorization header, and then bare,
/// as any other source has it. Text that a request could not send has none.
pub fn ids_of_credential<'r>(
    caller: Caller<'r, impl View<'r>>,
    key: &'r Key,
    text: &[u8],
) -> [Vec<u64>; 2] {
    let Caller { request, hasher } = caller;
    let read = |is_bare: bool| {
        let mut ids = Distinct::default();
        let mut add = |value: &[u8]| ids.add(hasher.hash(Class::Sent, value));
        if is_bare {
            each_spelling(key, text, &mut bounded(&mut add)).ok()?;
        } else {
            each_sent(
                WithAuthorization(request, request.copy(text).ok()?),
                key,
                &mut add,
            )
            .ok()?;
        }
        Some(ids.into_ids(request).ok()?.as_slice().to_vec())
    };
    [false, true].map(|is_bare| read(is_bare).unwrap_or_default())
}

/// The ids of a request with this value in one of the key's variables, and the name in its label if
/// that shows one.
pub fn ids_of_name<'r>(
    caller: Caller<'r, impl View<'r>>,
    key: &Key,
    value: &[u8],
) -> (Vec<u64>, Option<Vec<u8>>) {
    let ids = user_ids(caller, key, value).unwrap_or(Ids::None);
    (
        ids.as_slice().to_vec(),
        user_name(value, key.spelling).map(Vec::from),
    )
}

/// A request that has nothing but that header. It lives in another's memory.
#[derive(Clone, Copy)]
struct WithAuthorization<'r, V>(V, &'r [u8]);

impl<'r, V: View<'r>> View<'r> for WithAuthorization<'r, V> {
    fn headers(self) -> impl Iterator<Item = (&'r [u8], &'r [u8])> {
        std::iter::empty()
    }

    fn authorization(self) -> Option<&'r [u8]> {
        Some(self.1)
    }

    fn content_type(self) -> Option<&'r [u8]> {
        None
    }

    fn queries(self) -> impl Iterator<Item = &'r [u8]> {
        std::iter::empty()
    }

    fn client_address(self) -> Option<IpAddr> {
        None
    }

    fn method(self) -> &'r [u8] {
        b"GET"
    }

    fn path(self) -> &'r [u8] {
        b"/"
    }

    fn has_body(self) -> bool {
        false
    }

    fn body(&self, _: usize) -> Body<'_> {
        Body::Gone
    }

    fn variable(self, _: Variable) -> &'r [u8] {
        b""
    }

    fn peek(self, _: Variable) -> &'r [u8] {
        b""
    }

    fn evaluate(self, _: &Template) -> Result<&'r [u8], OutOfMemory> {
        Ok(b"")
    }

    fn is_confirmed(self, _: &Key, _: u64) -> bool {
        false
    }

    fn notes(self) -> Option<&'r Notes<'r>> {
        None
    }

    fn notes_or_new(self) -> Result<&'r Notes<'r>, OutOfMemory> {
        Ok(self.0.put(Notes::default())?)
    }

    fn put<T>(self, value: T) -> Result<&'r mut T, OutOfMemory> {
        self.0.put(value)
    }

    fn copy<T: Copy>(self, values: &[T]) -> Result<&'r mut [T], OutOfMemory> {
        self.0.copy(values)
    }

    fn fill<T: Copy>(
        self,
        count: usize,
        value: impl Fn(usize) -> T,
    ) -> Result<&'r mut [T], OutOfMemory> {
        self.0.fill(count, value)
    }

    /// It is logged once in a process, which the first real request would then not do.
    fn fault(self, zone: Option<&Zone>, message: Arguments<'_>) {
        self.0.fault(zone, message)
    }
}
