//! What a request's handler waits for while the request is parked.

use super::{Limits, LookupCall, StoreCall, WarningCall};
use crate::nginx::{OutOfMemory, Request};
use crate::queue::TurnWatch;
use std::cell::Cell;

/// With the redirects that were left. It is dropped with the request.
pub type Parking = Cell<Option<(Awaited, u32)>>;

pub enum Awaited {
    BodyOrTime,
    Store(StoreCall),
    Keys(LookupCall),
    Warnings(WarningCall),
    Turn { _watch: TurnWatch },
    TokenKeys,
    Record,
}

pub fn park(request: Request<'_>, awaited: Awaited) -> Result<(), OutOfMemory> {
    let ctx = request.ctx_or_new::<Limits>()?;
    let parking = match ctx.get() {
        Some(parking) => parking,
        None => request.pool().keep(Parking::default())?,
    };
    parking.set(Some((awaited, request.redirects_left())));
    ctx.set(Some(parking));
    Ok(())
}

/// `None` also if a redirect has broken the wait off, as to a `post_action`.
pub fn unpark(request: Request<'_>) -> Option<Awaited> {
    let (awaited, redirects_left) = request.ctx::<Limits>()?.get()?.take()?;
    (redirects_left == request.redirects_left()).then_some(awaited)
}
