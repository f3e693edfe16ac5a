//! `limit_id_idempotency_zone` and `limit_id_idempotency`

use super::zone::{self, Memory, Zone};
use crate::config::params::{Param, Params, duplicate};
use crate::config::{Counted, Location, Source};
use crate::nginx::{Conf, ConfError, Place};
use crate::state;
use limit_id_engine::clock::{DAY, MINUTE, SECOND};
use limit_id_engine::records::{Keyring, MAX_BODY_BYTES, Policy};
use limit_id_engine::report::IdempotencyReport;
use limit_id_engine::units;
use std::cell::{OnceCell, RefCell};

const DEFAULT_MAX_RESPONSE: usize = 64 << 10;
const LONGEST_TIME: u64 = 365 * DAY;
const USE: &str = "limit_id_idempotency";

/// In `Main`.
#[derive(Default)]
pub struct Zones {
    lines: RefCell<Vec<ZoneLine>>,
    zones: OnceCell<Vec<&'static Zone>>,
    uses: RefCell<Vec<&'static UseLine>>,
}

/// A zone whose key and store are not looked up yet.
struct ZoneLine {
    place: Place,
    key: &'static str,
    name: &'static str,
    size: usize,
    policy: Policy,
    max_response: usize,
    state: Option<&'static state::File>,
    store: Option<Param>,
}

struct UseLine {
    place: Place,
    name: &'static str,
    is_required: bool,
    zone: OnceCell<&'static Zone>,
}

/// In a `Location`.
#[derive(Clone, Copy, Default)]
pub struct Use {
    line: Option<&'static UseLine>,
    /// Whether this very block says `off`.
    pub(super) is_turned_off: bool,
}

impl Use {
    pub fn merge(&mut self, conf: &Conf<'_>, outer: &Self) {
        if conf.is_part_of_location() {
            *self = *outer;
        } else if !self.is_turned_off {
            self.line = self.line.or(outer.line);
        }
    }

    #[inline]
    pub fn is_on(&self) -> bool {
        self.line.is_some()
    }

    #[inline]
    pub(super) fn is_required(&self) -> bool {
        self.line.is_some_and(|line| line.is_required)
    }

    pub(super) fn zone(&self) -> Option<&'static Zone> {
        self.line?.zone.get().copied()
    }
}

impl Zones {
    pub fn is_empty(&self) -> bool {
        self.all().is_empty()
    }

    pub fn report(&self) -> Vec<IdempotencyReport> {
        self.all().iter().filter_map(|zone| zone.report()).collect()
    }

    pub(super) fn memories(&self) -> impl Iterator<Item = &Memory<'static>> {
        self.all().iter().filter_map(|zone| zone.memory.get())
    }

    fn all(&self) -> &[&'static Zone] {
        self.zones.get().map_or(&[], Vec::as_slice)
    }
}

pub fn read_zone(conf: &Conf<'_>, _: &mut Location, words: &[&'static str]) -> Result<(), ConfError> {
    let usage = || "\"limit_id_idempotency_zone\" needs a KEY, then zone=NAME:SIZE".to_owned();
    let (&key, words) =
        words.split_first().filter(|(key, _)| !key.is_empty() && !key.starts_with("zone=")).ok_or_else(usage)?;
    let mut params = Params::new(words);
    let (name, size) = params.zone_and_size("limit_id_idempotency_zone")?;
    let time = |text| units::duration(text).filter(|time| (SECOND..=LONGEST_TIME).contains(time));
    let policy = Policy {
        ttl: params.read("ttl", "a time from 1s to 1y, such as 24h", time)?.unwrap_or(DAY),
        lock_timeout: params.read("lock_timeout", "a time from 1s to 1y, such as 60s", time)?.unwrap_or(MINUTE),
        per_key: params.read("per_key", "a count of at least 1", |text| {
            u32::try_from(units::whole_number(text)?).ok().filter(|&count| count > 0)
        })?,
    };
    let max_response = params.read("max_response", &format!("a size up to {}m", MAX_BODY_BYTES >> 20), |text| {
        units::size(text).filter(|&size| size <= MAX_BODY_BYTES)
    })?;
    let (state, store) = (params.take("state")?, params.take("store")?);
    params.finish("ttl=, lock_timeout=, max_response=, per_key=, state= or store=")?;

    let mut lines = conf.main().idempotency.lines.borrow_mut();
    if let Some(first) = lines.iter().find(|other| other.name == name) {
        return Err(format!("duplicate zone \"{name}\", first defined at {},", first.place).into());
    }
    let state = state.map(|state| state::declare(conf, state)).transpose()?;
    let max_response = max_response.unwrap_or(DEFAULT_MAX_RESPONSE);
    lines.push(ZoneLine { place: conf.place(), key, name, size, policy, max_response, state, store });
    Ok(())
}

pub fn read_use(conf: &Conf<'_>, location: &mut Location, words: &[&'static str]) -> Result<(), ConfError> {
    const ALLOWED: &str = "zone=NAME, with or without required, or off alone";
    let used = &mut location.idempotency;
    if used.is_on() || used.is_turned_off {
        return Err(duplicate(USE));
    }
    if matches!(words, [word] if word.eq_ignore_ascii_case("off")) {
        used.is_turned_off = true;
        return Ok(());
    }
    let mut params = Params::new(words);
    let (zone, is_required) = (params.take("zone")?, params.flag("required")?.is_some());
    params.finish(ALLOWED)?;
    let name = zone.ok_or_else(|| format!("\"{USE}\" needs {ALLOWED}"))?.value;
    let line = conf.keep(UseLine { place: conf.place(), name, is_required, zone: OnceCell::new() })?;
    conf.main().idempotency.uses.borrow_mut().push(line);
    used.line = Some(line);
    Ok(())
}

/// The whole `http` block is read.
pub fn link(conf: &Conf<'_>) -> Result<(), ConfError> {
    let all = &conf.main().idempotency;
    let zones = all.lines.take().into_iter().map(|line| line.link(conf).map_err(|error| error.at(&line.place)));
    let zones: Vec<_> = zones.collect::<Result<_, _>>()?;
    for UseLine { place, name, zone, .. } in all.uses.take() {
        let unknown = || format!("unknown zone \"{name}\": expected the NAME of a \"limit_id_idempotency_zone\"");
        let found = zones.iter().find(|zone| zone.name == *name).ok_or_else(|| ConfError::from(unknown()).at(place))?;
        zone.get_or_init(|| found);
    }
    all.zones.get_or_init(|| zones);
    Ok(())
}

impl ZoneLine {
    fn link(&self, conf: &Conf<'_>) -> Result<&'static Zone, ConfError> {
        let Self { name, size, policy, max_response, .. } = *self;
        let (main, keying) = (conf.main(), conf.main().keying(conf)?);
        // Metrics tell zones apart by name alone.
        if main.zone(name).is_some() {
            return Err(format!("duplicate zone \"{name}\": a \"limit_id_zone\" has that name").into());
        }
        let owner = Counted::link(conf, self.key, &keying.hasher)?;
        if let Some(key) = owner.keys().iter().find(|key| matches!(key.sources[..], [Source::Address(_)])) {
            let advice = "callers share addresses, so give it a credential or a user id";
            return Err(format!("\"${}\" has only the source ip, which is never an owner: {advice}", key.name).into());
        }
        Ok(conf.keep(Zone {
            name,
            size,
            owner,
            policy,
            max_response,
            hasher: &keying.hasher,
            keyring: Keyring::new(&keying.secret),
            store: self.store.map(|store| main.stores.find(store)).transpose()?,
            memory: zone::share(conf, name, size, self.state)?,
        })?)
    }
}
