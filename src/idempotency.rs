//! `Idempotency-Key`

use crate::config::{Location, Main};
use crate::context::Context;
use crate::nginx::{Conf, ConfError, Flow, OutOfMemory, Request};

/// In `Main`.
#[derive(Default)]
pub struct Zones {}

/// In a `Location`.
#[derive(Default)]
pub struct Use {}

impl Use {
    pub fn merge(&mut self, _: &Conf<'_>, _outer: &Self) -> Result<(), ConfError> {
        Ok(())
    }

    pub fn is_on(&self) -> bool {
        false
    }
}

/// In a request's `Context`: `Cell`s only, no drop. `request.pool().keep` holds what needs a drop.
#[derive(Default)]
pub struct Attempt<'r>(std::marker::PhantomData<&'r ()>);

/// `limit_id_idempotency_zone`
pub fn read_zone(_: &Conf<'_>, _: &mut Location, _: &[&'static str]) -> Result<(), ConfError> {
    Err("not supported".to_owned().into())
}

/// `limit_id_idempotency`
pub fn read_use(_: &Conf<'_>, _: &mut Location, _: &[&'static str]) -> Result<(), ConfError> {
    Err("not supported".to_owned().into())
}

pub fn define_variables(_: &Conf<'_>) -> Result<(), ConfError> {
    Ok(())
}

/// The whole `http` block is read. See `Counted::link`, `Main::keying` and `memory::name_for`.
pub fn link(_: &Conf<'_>) -> Result<(), ConfError> {
    Ok(())
}

pub fn start_worker(_: &'static Main) {}

/// Twice a second, in each worker.
pub fn tick(_: &'static Main) {}

/// Whether `look_up` has anything to do (a key, or `required`). Asked in both stages, of every request, so it must be cheap.
/// After access it is asked in every location, also where `Use` is off, as long as any location has it on.
#[inline]
pub fn applies(_: Request<'_>, _: &Use) -> bool {
    false
}

/// After the rate limits and before all others. It is called again after every wait (also those of later limits)
/// and every internal redirect, and also for error pages and once `context.answer` is set. Errors go through
/// `answer::problem` or `answer::failure`. A replay sets `context.is_replay`, and ends in `Step::Answered`.
/// `context.watches_response` has `on_response_header` called.
pub fn look_up(_: Request<'_>, _: &Use) -> Flow {
    Ok(())
}

/// Before the RateLimit headers are added. Not called for the module's own refusals.
pub fn on_response_header<'r>(_: Request<'r>, _: &'r Context<'r>) -> Result<(), OutOfMemory> {
    Ok(())
}
