//! Zones that are counted in Redis.

use crate::config::params::Param;
use crate::config::{Location, Main, Zone};
use crate::context::Charge;
use crate::nginx::{Conf, ConfError, Request};
use limit_id_engine::decide::Verdict;
use limit_id_engine::rule::Kind;

/// In `Main`.
#[derive(Default)]
pub struct Stores {}

/// In a `Zone` with `store=`.
#[derive(Clone, Copy)]
pub struct Stored {}

/// Where a charge was made. The default is the zone's local table.
#[derive(Clone, Copy, Default)]
pub struct Receipt(u64);

impl Receipt {
    pub fn is_local(self) -> bool {
        self.0 == 0
    }
}

/// In a request's `Context`: `Cell`s only, no drop. `request.pool().keep` holds what needs a drop.
#[derive(Default)]
pub struct Waiting<'r>(std::marker::PhantomData<&'r ()>);

#[derive(Clone, Copy)]
pub enum Progress {
    /// `decide` is called again with the same claims once `request.waker()` wakes it, or after so many milliseconds.
    Waiting(u64),
    /// Every claim has its reading and outcome. One that was never asked, or passes under
    /// `on_error=allow`, keeps `reading.now == 0` and `Outcome::Uncharged`.
    Decided(Verdict),
    /// The store of this enforced zone is down with `on_error=deny`, and no claim is charged.
    Denied(&'static Zone),
}

/// `limit_id_store`
pub fn read(_: &Conf<'_>, _: &mut Location, _: &[&'static str]) -> Result<(), ConfError> {
    Err("\"limit_id_store\" is not supported".to_owned().into())
}

/// A zone's `store=` and `lease`, once the whole `http` block is read. `conf.main().keying(conf)` tells whether there is a `limit_id_secret`.
pub fn link_zone(
    _: &Conf<'_>,
    store: Option<Param>,
    lease: Option<Param>,
    _: Kind,
) -> Result<Option<Stored>, ConfError> {
    store.or(lease).map_or(Ok(None), |param| Err(param.invalid("not supported")))
}

pub fn start_worker(_: &'static Main) {}

/// Twice a second, in each worker.
pub fn tick(_: &'static Main) {}

pub fn stop_worker(_: &'static Main) {}

/// Decides a stage's stored claims, which may be of several stores, by zone name and then id. `verdict`
/// is that of the local claims, which are reserved. The result includes it. The caller gives back local
/// claims that the result does not admit. `claim.table` is the zone's local table, for `on_error=local`.
/// If the request ends while it waits, this is not called again. Charged slots get `amend(_, 0)` as the request ends.
pub fn decide<'r>(_: Request<'r>, _: &Waiting<'r>, _: &mut [Charge<'r>], verdict: Verdict) -> Progress {
    Progress::Decided(verdict)
}

/// Changes what a charge with a store's receipt costs, from `charge.cost`.
pub fn amend(_: &Charge<'_>, _cost: u64) {}
