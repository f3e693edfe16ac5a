//! The directives, and what the `http` block holds once they are read.
//!
//! A line may name a key, zone or store that is defined further down. So reading a directive only
//! checks and keeps it; [`Main::link`] resolves the names, and [`Location::merge`] inherits.

mod jwt;
mod key;
mod limit;
mod location;
pub mod params;
mod secret;
mod settings;
mod zone;

pub use key::{Key, Source};
pub use limit::{Limit, Plan};
pub use location::{Confirm, Limits, Location};
pub use params::Value;
pub use zone::{Allowance, Counted, Zone};

use crate::nginx::{Block, Conf, ConfError, Directive, Phase};
use crate::{api, idempotency, state, store, upkeep};
use limit_id_engine::identity::jwt::Verifier;
use limit_id_engine::identity::{Hasher, Secret};
use std::cell::{Cell, OnceCell, RefCell};

pub const DIRECTIVES: &[Directive] = &[
    Directive { name: "limit_id_key\0", block: Block::Http, read: key::read },
    Directive { name: "limit_id_jwt\0", block: Block::Http, read: jwt::read },
    Directive { name: "limit_id_secret\0", block: Block::Http, read: secret::read },
    Directive { name: "limit_id_zone\0", block: Block::Http, read: zone::read },
    Directive { name: "limit_id_store\0", block: Block::Http, read: store::read },
    Directive { name: "limit_id_idempotency_zone\0", block: Block::Http, read: idempotency::read_zone },
    Directive { name: "limit_id\0", block: Block::Any, read: limit::read },
    Directive { name: "limit_id_status\0", block: Block::Any, read: settings::read_status },
    Directive { name: "limit_id_dry_run\0", block: Block::Any, read: settings::read_dry_run },
    Directive { name: "limit_id_log_level\0", block: Block::Any, read: settings::read_log_level },
    Directive { name: "limit_id_headers\0", block: Block::Any, read: settings::read_headers },
    Directive { name: "limit_id_idempotency\0", block: Block::Any, read: idempotency::read_use },
    Directive { name: "limit_id_confirm\0", block: Block::Location, read: location::read_confirm },
    Directive { name: "limit_id_api\0", block: Block::Location, read: api::read },
];

/// What every id is made with.
pub struct Keying {
    pub secret: Secret,
    /// Without `limit_id_secret`.
    pub is_random: bool,
    pub hasher: Hasher,
}

#[derive(Default)]
pub struct Main {
    pub keys: RefCell<Vec<&'static Key>>,
    pub jwt: RefCell<Option<Verifier>>,
    pub stores: store::Stores,
    pub idempotency: idempotency::Zones,
    pub state: state::Files,
    pub upkeep: upkeep::Schedule,
    pub has_api: Cell<bool>,
    /// Only the phases that some location needs get a handler.
    pub phases: RefCell<Vec<Phase>>,
    /// The names of the keys that some location confirms.
    confirming: RefCell<Vec<String>>,
    fixed_secret: OnceCell<Secret>,
    keying: OnceCell<&'static Keying>,
    zone_lines: RefCell<Vec<zone::Line>>,
    zones: OnceCell<Vec<&'static Zone>>,
    limit_lines: RefCell<Vec<&'static limit::Line>>,
}

impl Main {
    pub fn link(&self, conf: &Conf<'_>) -> Result<(), ConfError> {
        let keying = self.keying(conf)?;
        store::link(conf)?;
        for key in self.keys.borrow().iter() {
            key.link(conf, keying).map_err(|error| error.at(&key.place))?;
        }
        let lines = self.zone_lines.take();
        let zones = lines.iter().map(|line| line.link(conf, keying).map_err(|error| error.at(&line.place)));
        let zones = zones.collect::<Result<_, _>>()?;
        self.zones.get_or_init(|| zones);
        for line in self.limit_lines.take() {
            line.link(conf).map_err(|error| error.at(&line.place))?;
        }
        idempotency::link(conf)
    }

    /// Not before [`Self::link`]: `limit_id_secret` and state files may be named on any line.
    pub fn keying(&self, conf: &Conf<'_>) -> Result<&'static Keying, ConfError> {
        if let Some(keying) = self.keying.get() {
            return Ok(keying);
        }
        let fixed = self.fixed_secret.get().copied();
        let secret = fixed.map_or_else(|| secret::of_this_node(conf), Ok)?;
        let keying = conf.keep(Keying { secret, is_random: fixed.is_none(), hasher: Hasher::new(&secret) })?;
        Ok(self.keying.get_or_init(|| keying))
    }

    pub fn zones(&self) -> &[&'static Zone] {
        self.zones.get().map_or(&[], Vec::as_slice)
    }

    pub fn zone(&self, name: &str) -> Option<&'static Zone> {
        self.zones().iter().copied().find(|zone| zone.name == name)
    }

    /// The key that `$name` stands for.
    pub fn key(&self, text: &str) -> Option<&'static Key> {
        let name = Conf::variable_name(text)?;
        self.keys.borrow().iter().copied().find(|key| key.name == name)
    }

    pub fn need_phase(&self, phase: Phase) {
        let mut phases = self.phases.borrow_mut();
        if !phases.contains(&phase) {
            phases.push(phase);
        }
    }
}
