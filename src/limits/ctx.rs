//! What the limits keep with a client's request. It lasts across internal redirects.

use super::StoreCall;
use crate::nginx::{OutOfMemory, Request};
use crate::queue::TurnWatch;
use limit_id_policy::admission::Admission;
use std::cell::Cell;

#[derive(Default)]
pub struct Ctx<'r> {
    pub admission: Admission<'r>,
    /// With the redirects that were left. The cell is dropped with the request.
    parked: Cell<Option<&'r ParkingPlace>>,
}

type ParkingPlace = Cell<Option<(Awaited, u32)>>;

/// What the request's handler waits for.
pub enum Awaited {
    BodyOrTime,
    Store(StoreCall),
    Turn(TurnWatch),
    Record,
}

impl<'r> Ctx<'r> {
    pub fn park(&self, request: Request<'r>, parked: Awaited) -> Result<(), OutOfMemory> {
        let place = match self.parked.get() {
            Some(place) => place,
            None => request.pool().keep(ParkingPlace::default())?,
        };
        place.set(Some((parked, request.redirects_left())));
        self.parked.set(Some(place));
        Ok(())
    }

    /// `None` also if a redirect has broken the wait off, as to a `post_action`.
    #[inline]
    pub fn unpark(&self, request: Request<'r>) -> Option<Awaited> {
        let (parked, redirects_left) = self.parked.get()?.take()?;
        (redirects_left == request.redirects_left()).then_some(parked)
    }
}
