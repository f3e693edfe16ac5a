//! Variables that are read before they have their value. A limit must not take one for empty.
//!
//! nginx does not tell what a `map` reads. So a limit first *probes* it, and waits for a later stage
//! if that touches the body or what `auth_request_set` fills. `set` cannot wait: its copy keeps what
//! the original lacked, and tells that to each limit that reads it.

use super::{Failure, Notes};
use crate::config::{Key, Limit, Variable, Zone};
use crate::{OutOfMemory, View};
use std::cell::Cell;

/// Why a variable does not have its value.
#[derive(Clone, Copy)]
pub enum Lack {
    /// `auth_request_set` has not filled this one.
    Unfilled(Variable),
    /// It was made of such a one.
    CopyOfUnfilled(Variable),
    /// The `required` key with this index has none.
    Required(usize),
    /// It comes with the body, or from the limits themselves.
    Later,
}

#[derive(Default)]
pub struct EarlyReads<'r> {
    /// What `auth_request_set` is still to fill, while the first stage is checked.
    pub awaited: Cell<&'r [Variable]>,
    is_probing: Cell<bool>,
    has_read_awaited: Cell<bool>,
    lacking: Cell<Option<&'r Lacking<'r>>>,
}

struct Lacking<'r> {
    variable: Variable,
    /// What stands in for the value. The lack ends when the variable is given a text elsewhere.
    text: *const [u8],
    lack: Lack,
    next: Option<&'r Self>,
}

impl<'r> EarlyReads<'r> {
    pub fn of(request: impl View<'r>) -> Result<&'r Self, OutOfMemory> {
        let slot = &request.notes_or_new()?.early_reads;
        let reads = match slot.get() {
            Some(reads) => reads,
            None => request.put(Self::default())?,
        };
        slot.set(Some(reads));
        Ok(reads)
    }

    pub fn note(
        &self,
        request: impl View<'r>,
        variable: Variable,
        text: *const [u8],
        lack: Lack,
    ) -> Result<(), OutOfMemory> {
        self.lacking.set(Some(request.put(Lacking {
            variable,
            text,
            lack,
            next: self.lacking.get(),
        })?));
        Ok(())
    }

    pub fn lack_of(&self, variable: Variable, text: *const [u8]) -> Option<Lack> {
        let mut all = std::iter::successors(self.lacking.get(), |it| it.next);
        let found = all.find(|it| it.variable == variable && std::ptr::eq(it.text, text));
        found.map(|it| it.lack)
    }

    pub fn note_unfilled(&self, variable: Variable) {
        if self.awaited.get().contains(&variable) {
            self.has_read_awaited.set(true);
        }
    }
}

impl<'r> Notes<'r> {
    /// Tells a limit that is reading a field's variable why that has no value. `false` if no limit
    /// is.
    pub fn tell_probe(&self, failure: &'r Failure<'r>) -> bool {
        if self.is_probing() {
            self.failure.set(Some(failure));
        }
        self.is_probing()
    }

    pub(super) fn is_probing(&self) -> bool {
        self.early_reads.get().is_some_and(|it| it.is_probing.get())
    }
}

/// A KEY that is reading a copy of this key fails as if it read the key itself.
pub fn note_missing<'r>(request: impl View<'r>, key: &'r Key) -> Result<(), OutOfMemory> {
    let failure = request.put(Failure::Missing(key))?;
    request.notes_or_new()?.failure.set(Some(failure));
    Ok(())
}

/// Reads a variable so that no `map` keeps what it finds, and says what kept it from its value.
pub(super) fn peek<'r>(
    request: impl View<'r>,
    variable: Variable,
) -> Result<(&'r [u8], Option<Failure<'r>>), OutOfMemory> {
    let (failure, reads) = (&request.notes_or_new()?.failure, EarlyReads::of(request)?);
    let earlier = failure.take();
    reads.has_read_awaited.set(false);
    reads.is_probing.set(true);
    let value = request.peek(variable);
    reads.is_probing.set(false);
    let fresh = failure.replace(earlier).copied();
    let unfilled = reads.has_read_awaited.get().then_some(Failure::NeedsAuth);
    Ok((value, unfilled.or(fresh)))
}

/// A body that cannot be read is refused, or sending one would be a way round the limit.
pub(super) fn probe<'r>(
    request: impl View<'r>,
    limit: &Limit,
    variable: Variable,
) -> Result<&'r [u8], Failure<'r>> {
    let (value, failure) = peek(request, variable)?;
    match (failure, request.notes_or_new()?.failure.get()) {
        // An `if` may have tested a key that had no value yet.
        (None, Some(Failure::NeedsBody(reader))) if value.is_empty() => {
            Err(read_before_body(request, reader.name, &limit.zone))
        }
        (None | Some(Failure::Missing(_)), _) => Ok(value),
        (Some(failure), _) => Err(failure),
    }
}

#[cold]
pub(super) fn read_before_body<'r>(request: impl View<'r>, name: &str, zone: &Zone) -> Failure<'r> {
    let why = "\"set\" and \"if\" cannot wait for it, so name the key in the limit or in a map";
    request.fault(
        Some(zone),
        format_args!("\"${name}\" was read before the body: {why}"),
    );
    Failure::Misconfigured
}
