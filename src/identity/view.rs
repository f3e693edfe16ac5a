//! nginx's request, as the policy sees it.

use super::{Identity, confirmed};
use crate::log;
use crate::nginx::{self, Request};
use limit_id_policy::{
    Body, OutOfMemory, View,
    config::{Key, Template, Variable, Zone},
    identify::{Lack, Notes},
};
use std::fmt::Arguments;
use std::net::IpAddr;

impl<'r> View<'r> for Request<'r> {
    fn headers(self) -> impl Iterator<Item = (&'r [u8], &'r [u8])> {
        Request::headers(self)
    }

    fn authorization(self) -> Option<&'r [u8]> {
        Request::authorization(self)
    }

    fn content_type(self) -> Option<&'r [u8]> {
        Request::content_type(self)
    }

    fn queries(self) -> impl Iterator<Item = &'r [u8]> {
        let (current, original) = (self.query(), self.original_query());
        std::iter::once(current).chain(Some(original).filter(|&original| original != current))
    }

    fn client_address(self) -> Option<IpAddr> {
        Request::client_address(self)
    }

    fn method(self) -> &'r [u8] {
        self.method_name()
    }

    fn path(self) -> &'r [u8] {
        self.current_path()
    }

    fn has_body(self) -> bool {
        Request::has_body(self)
    }

    fn body(&self, max_length: usize) -> Body<'_> {
        let is_read = self.is_body_read();
        if (if is_read {
            self.body_length()
        } else {
            self.announced_length()
        }) > max_length as u64
        {
            return Body::TooLarge;
        }
        if self.is_body_untouched() {
            return Body::Unread;
        }
        self.body_part(0, max_length)
            .ok()
            .filter(|_| is_read)
            .map_or(Body::Gone, Body::Whole)
    }

    #[inline(always)]
    fn variable(self, variable: Variable) -> &'r [u8] {
        Request::variable(self, variable)
    }

    fn peek(self, variable: Variable) -> &'r [u8] {
        Request::peek(self, variable)
    }

    #[inline]
    fn evaluate(self, template: &Template) -> Result<&'r [u8], OutOfMemory> {
        Request::evaluate(self, template)
    }

    fn is_confirmed(self, key: &Key, id: u64) -> bool {
        confirmed(self.cycle(), key)
            .is_some_and(|memory| memory.table.get(id, nginx::clock()).is_some())
    }

    fn note_lack(self, lack: Lack) {
        nginx::note_lack(lack);
    }

    fn notes(self) -> Option<&'r Notes<'r>> {
        self.ctx::<Identity>()
    }

    fn notes_or_new(self) -> Result<&'r Notes<'r>, OutOfMemory> {
        self.ctx_or_new::<Identity>()
    }

    fn put<T>(self, value: T) -> Result<&'r mut T, OutOfMemory> {
        self.pool().put(value)
    }

    fn copy<T: Copy>(self, values: &[T]) -> Result<&'r mut [T], OutOfMemory> {
        self.pool().copy(values)
    }

    #[inline(always)]
    fn fill<T: Copy>(
        self,
        count: usize,
        value: impl Fn(usize) -> T,
    ) -> Result<&'r mut [T], OutOfMemory> {
        self.pool().fill(count, value)
    }

    fn fault(self, zone: Option<&Zone>, message: Arguments<'_>) {
        log::fault(self, zone, message);
    }
}
