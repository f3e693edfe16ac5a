//! `limit_id_idempotency_zone` and `limit_id_idempotency`

use super::zone::{self, RecordZone};
use crate::identity::Identity;
use crate::limits::Limits;
use crate::nginx::Conf;
use crate::state;
use crate::store::Stores;
use limit_id_identity::record::Keyring;
use limit_id_limiter::{
    clock::{DAY, MINUTE, SECOND},
    records::{MAX_BODY_BYTES, Retention},
    units,
};
use limit_id_policy::{
    config::params::{Params, defined_twice, duplicate},
    config::{Error, Host, Keep, Place, Result, Source, ZoneKey},
};
use std::rc::Rc;

const DEFAULT_MAX_RESPONSE: usize = 64 << 10;
const LONGEST_TIME: u64 = 365 * DAY;
const USE: &str = "limit_id_idempotency";

#[derive(Default)]
pub struct Main {
    pub(super) zones: Vec<Rc<RecordZone>>,
    lines: Vec<ZoneLine>,
    /// Each zone's name that a block has used.
    uses: Vec<(String, Place)>,
}

/// A zone whose key and store are not looked up yet.
struct ZoneLine {
    place: Place,
    key: String,
    name: String,
    size: usize,
    policy: Retention,
    max_response: usize,
    state: Keep,
    store: Option<String>,
}

#[derive(Clone, Default)]
pub struct Location {
    /// Once the block is merged.
    pub(super) zone: Option<Rc<RecordZone>>,
    pub(super) is_required: bool,
    /// Whether this very block says `off`.
    pub(super) is_turned_off: bool,
    /// Whether this very block names the zone.
    pub(super) is_written_here: bool,
    /// The error page for what `auth_request` denies here must take no key.
    pub(super) watches_denial: bool,
    zone_name: Option<String>,
}

impl Location {
    pub(super) fn merge(&mut self, conf: &Conf<'_>, main: &Main, outer: &Self) {
        if conf.is_part_of_location() {
            self.clone_from(outer);
        } else if !self.is_turned_off && self.zone_name.is_none() {
            self.zone_name = outer.zone_name.clone();
            self.is_required = outer.is_required;
        }
        self.watches_denial = !main.zones.is_empty() && conf.has_auth_request();
        self.zone = main
            .zones
            .iter()
            .find(|zone| Some(&zone.name) == self.zone_name.as_ref())
            .cloned();
    }
}

pub fn read_zone(
    conf: &mut Conf<'_>,
    main: &mut Main,
    _: &mut Location,
    words: &[&str],
) -> Result<()> {
    let usage = || "\"limit_id_idempotency_zone\" needs a KEY, then zone=NAME:SIZE".to_owned();
    let (&key, words) = words
        .split_first()
        .filter(|(key, _)| !key.is_empty() && !key.starts_with("zone="))
        .ok_or_else(usage)?;
    let mut params = Params::new(words);
    let (name, size) = params.zone_and_size(conf, "limit_id_idempotency_zone")?;
    let time = |text| units::duration(text).filter(|time| (SECOND..=LONGEST_TIME).contains(time));
    let policy = Retention {
        ttl: params
            .read("ttl", "a time from 1s to 1y, such as 24h", time)?
            .unwrap_or(DAY),
        lock_timeout: params
            .read("lock_timeout", "a time from 1s to 1y, such as 60s", time)?
            .unwrap_or(MINUTE),
        per_key: params.read("per_key", "a count of at least 1", |text| {
            u32::try_from(units::whole_number(text)?)
                .ok()
                .filter(|&count| count > 0)
        })?,
    };
    let max_response = params.read(
        "max_response",
        &format!("a size up to {}m", MAX_BODY_BYTES >> 20),
        |text| units::size(text).filter(|&size| size <= MAX_BODY_BYTES),
    )?;
    let state = params.take("state")?;
    let store = params.take("store")?;
    params.finish("ttl=, lock_timeout=, max_response=, per_key=, state= or store=")?;

    if let Some(first) = main.lines.iter().find(|other| other.name == name) {
        return Err(defined_twice("zone", name, &first.place));
    }
    let store = store.map(|it| it.value.to_owned());
    let state = match Keep::read(state) {
        // The store has the records.
        Keep::ByDefault if store.is_some() => Keep::Off,
        state => state,
    };
    state::declare(conf, &state)?;
    main.lines.push(ZoneLine {
        place: conf.place(),
        key: key.to_owned(),
        name: name.to_owned(),
        size,
        policy,
        max_response: max_response.unwrap_or(DEFAULT_MAX_RESPONSE),
        state,
        store,
    });
    Ok(())
}

pub fn read_use(
    conf: &mut Conf<'_>,
    main: &mut Main,
    location: &mut Location,
    words: &[&str],
) -> Result<()> {
    const ALLOWED: &str = "zone=NAME, with or without required, or off alone";
    if location.zone_name.is_some() || location.is_turned_off {
        return Err(duplicate(USE));
    }
    if matches!(words, [word] if word.eq_ignore_ascii_case("off")) {
        location.is_turned_off = true;
        return Ok(());
    }
    let mut params = Params::new(words);
    let zone = params.take("zone")?;
    let is_required = params.flag("required")?.is_some();
    params.finish(ALLOWED)?;
    let name = zone
        .ok_or_else(|| format!("\"{USE}\" needs {ALLOWED}"))?
        .value;
    main.uses.push((name.to_owned(), conf.place()));
    location.zone_name = Some(name.to_owned());
    location.is_required = is_required;
    location.is_written_here = true;
    Ok(())
}

impl Main {
    pub(super) fn link(&mut self, conf: &mut Conf<'_>) -> Result<()> {
        for line in self.lines.drain(..) {
            self.zones.push(Rc::new(
                line.link(conf).map_err(|error| error.at(&line.place))?,
            ));
        }
        let unknown = self
            .uses
            .iter()
            .find(|(name, _)| self.zones.iter().all(|zone| zone.name != *name));
        let Some((name, place)) = unknown else {
            return Ok(());
        };
        let message = format!(
            "unknown zone \"{name}\": expected the NAME of a \"limit_id_idempotency_zone\""
        );
        Err(Error::from(message).at(place))
    }
}

impl ZoneLine {
    fn link(&self, conf: &mut Conf<'_>) -> Result<RecordZone> {
        let name = &self.name;
        // Metrics tell zones apart by name alone.
        if conf.main_conf::<Limits>().zone(name).is_some() {
            return Err(
                format!("duplicate zone \"{name}\": a \"limit_id_zone\" has that name").into(),
            );
        }
        let identity = conf.main_conf::<Identity>();
        let keying = identity.keying()?;
        let owner = ZoneKey::link(conf, &self.key, &identity.keys, &keying.hasher)?;
        if let Some(key) = owner
            .keys()
            .iter()
            .find(|key| matches!(key.sources[..], [Source::Address(_)]))
        {
            let advice = "callers share addresses, so give it a credential or a user id";
            return Err(format!(
                "\"${}\" has only the source ip, which is never an owner: {advice}",
                key.name
            )
            .into());
        }
        if let Some(key) = owner.keys().iter().find(|key| key.sent.auth_name) {
            return Err(format!(
                "\"${}\" has the source auth_name, which is never an owner: \
                 anyone can claim a name",
                key.name
            )
            .into());
        }
        Ok(RecordZone {
            name: name.clone(),
            size: self.size,
            owner,
            policy: self.policy,
            max_response: self.max_response,
            keyring: Keyring::new(&keying.secret),
            store: self
                .store
                .as_deref()
                .map(|store| conf.main_conf::<Stores>().find(store))
                .transpose()?,
            memory: zone::share(
                conf,
                &keying,
                name,
                self.size,
                self.policy.ttl,
                &self.state,
                self.store.is_some(),
            )?,
            hasher: keying.hasher,
            moving: Default::default(),
        })
    }
}
