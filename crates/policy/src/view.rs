//! A request, as much of it as limits need.

use crate::config::{Key, Template, Variable, Zone};
use crate::identify::{Ids, Lack, Notes};
use limit_id_limiter::rule::Unit;
use std::borrow::Cow;
use std::fmt::Arguments;
use std::net::IpAddr;

/// The request's memory could not grow.
#[derive(Clone, Copy, Debug)]
pub struct OutOfMemory;

pub enum Body<'b> {
    Whole(Cow<'b, [u8]>),
    TooLarge,
    Unread,
    /// It was passed on, and not kept.
    Gone,
}

/// What it lends out lasts for `'r`, as long as the request.
pub trait View<'r>: Copy {
    /// Each as name and value.
    fn headers(self) -> impl Iterator<Item = (&'r [u8], &'r [u8])>;
    fn authorization(self) -> Option<&'r [u8]>;
    fn content_type(self) -> Option<&'r [u8]>;
    /// After a rewrite there are two, and the application may be given either.
    fn queries(self) -> impl Iterator<Item = &'r [u8]>;
    /// `None` on a Unix socket.
    fn client_address(self) -> Option<IpAddr>;
    fn method(self) -> &'r [u8];
    /// Decoded and normalized, as it stands after rewrites.
    fn path(self) -> &'r [u8];
    fn has_body(self) -> bool;
    fn body(&self, max_length: usize) -> Body<'_>;
    /// Empty if it has no value.
    fn variable(self, variable: Variable) -> &'r [u8];
    /// The same, without a `map` keeping what it has found.
    fn peek(self, variable: Variable) -> &'r [u8];
    fn evaluate(self, template: &Template) -> Result<&'r [u8], OutOfMemory>;
    /// Whether the application has accepted this credential of a key with `confirm=` or
    /// `rejections=`.
    fn is_confirmed(self, key: &Key, id: u64) -> bool;

    /// For a line of a log that has the key's label, and not what the client sent.
    fn logged_ids(self, _: &Key) -> Option<Ids<'r>> {
        None
    }

    /// For a line of a log, which has what a call to a model has used, and not its body.
    fn logged_use(self, _: Unit) -> Option<u64> {
        None
    }

    /// The variable that is being read has no value, and `set` may be copying it.
    fn note_lack(self, _: Lack) {}

    /// `None` until [`Self::notes_or_new`] is called.
    fn notes(self) -> Option<&'r Notes<'r>>;
    fn notes_or_new(self) -> Result<&'r Notes<'r>, OutOfMemory>;
    /// The value is never dropped.
    fn put<T>(self, value: T) -> Result<&'r mut T, OutOfMemory>;
    fn copy<T: Copy>(self, values: &[T]) -> Result<&'r mut [T], OutOfMemory>;
    fn fill<T: Copy>(
        self,
        count: usize,
        value: impl Fn(usize) -> T,
    ) -> Result<&'r mut [T], OutOfMemory>;

    /// Logs something that the operator must put right.
    fn fault(self, zone: Option<&Zone>, message: Arguments<'_>);
}
