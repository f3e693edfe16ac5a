//! `limit_id_store`, and a zone's `store=` and `lease`.

use super::{Health, OnError, Store, Stored, Stores};
use crate::config::Location;
use crate::config::params::{Param, Params, read_file};
use crate::nginx::{Conf, ConfError};
use limit_id_engine::answer::{MAX_NAME_LENGTH, is_valid_name};
use limit_id_engine::clock::MINUTE;
use limit_id_engine::rule::Kind;
use limit_id_engine::units::duration;
use limit_id_store::{Endpoint, Url, Zone, redacted};
use std::time::Duration;

const DEFAULT_TIMEOUT: u64 = 100;

/// Any word may be a URL in the wrong place, so none is quoted without [`redacted`].
pub fn read(conf: &Conf<'_>, _: &mut Location, words: &[&'static str]) -> Result<(), ConfError> {
    let &[name, url, ref words @ ..] = words else {
        return Err("\"limit_id_store\" needs a NAME and a URL, such as redis://127.0.0.1:6379".to_owned().into());
    };
    if !is_valid_name(name) {
        let allowed = format!("1 to {MAX_NAME_LENGTH} printable ASCII characters, without \" \\ / or :");
        return Err(format!("invalid store name \"{}\": NAME is {allowed}", redacted(name)).into());
    }
    let mut params = Params::new(words);
    let is_allowed = |timeout: &u64| (1..=MINUTE).contains(timeout);
    let timeout = params.read("timeout", "a time from 1ms to 1m", |text| duration(text).filter(is_allowed))?;
    let timeout = timeout.unwrap_or(DEFAULT_TIMEOUT);
    let on_error = params.read("on_error", "local, allow or deny", OnError::named)?;
    let endpoint = read_endpoint(conf, url, timeout, params)?;

    let all = &conf.main().stores;
    let mut list = all.list.borrow_mut();
    if let Some(first) = list.iter().find(|other| other.name == name) {
        return Err(format!("duplicate store \"{name}\", first defined at {},", first.place).into());
    }
    let (index, place, health) = (list.len(), conf.place(), Health::share(conf, name)?);
    list.push(conf.keep(Store { name, on_error, timeout, index, place, endpoint, health, all })?);
    Ok(())
}

fn read_endpoint(conf: &Conf<'_>, url: &str, timeout: u64, mut params: Params) -> Result<Endpoint, ConfError> {
    let invalid_url = |why: &dyn std::error::Error| format!("invalid URL \"{}\": {why}", redacted(url));
    let mut endpoint = Endpoint::new(Url::parse(url).map_err(|why| invalid_url(&why))?, Duration::from_millis(timeout));
    if let Some(file) = params.take("password_file")? {
        endpoint.set_password(&read_file(conf, file.value)?).map_err(|why| file.invalid(why))?;
    }
    if let Some(file) = params.take("ca_file")? {
        endpoint.set_authorities(&read_file(conf, file.value)?).map_err(|why| file.invalid(why))?;
    }
    if let Some(word) = params.rest().first() {
        let allowed = "timeout=, on_error=, password_file= or ca_file=";
        return Err(format!("unknown parameter \"{}\": expected {allowed}", redacted(word)).into());
    }
    endpoint.check().map_err(|why| invalid_url(&why))?;
    Ok(endpoint)
}

impl OnError {
    fn named(name: &str) -> Option<Self> {
        match name {
            "local" => Some(Self::Local),
            "allow" => Some(Self::Allow),
            "deny" => Some(Self::Deny),
            _ => None,
        }
    }
}

/// The whole `http` block is read.
pub fn link(conf: &Conf<'_>) -> Result<(), ConfError> {
    match conf.main().stores.list.borrow().first() {
        Some(store) if conf.main().keying(conf)?.is_random => {
            let advice = "the same file on every node, so that they count a caller under the same key";
            let message = format!("the store \"{}\" needs \"limit_id_secret\": {advice}", store.name);
            Err(ConfError::from(message).at(&store.place))
        }
        _ => Ok(()),
    }
}

impl Stores {
    /// The store that `store=NAME` names, once the whole `http` block is read.
    pub fn find(&self, param: Param) -> Result<&'static Store, ConfError> {
        let found = self.list.borrow().iter().copied().find(|store| store.name == param.value);
        let why = "expected the NAME of a \"limit_id_store\"";
        found.ok_or_else(|| format!("invalid parameter \"store={}\": {why}", redacted(param.value)).into())
    }
}

pub fn link_zone(
    conf: &Conf<'_>,
    name: &str,
    kind: Kind,
    store: Option<Param>,
    lease: Option<Param>,
) -> Result<Option<Stored>, ConfError> {
    let stores = &conf.main().stores;
    let store = match (store, lease) {
        (None, None) => return Ok(None),
        (None, Some(lease)) => return Err(lease.invalid("it needs store=NAME")),
        (_, Some(lease)) if kind == Kind::Concurrency => return Err(lease.invalid("only rate and quota zones have it")),
        (Some(store), _) => stores.find(store)?,
    };
    let mut zones = stores.zones.borrow_mut();
    zones.push(Zone { store: store.index, name: name.to_owned(), kind, leases: lease.is_some() });
    Ok(Some(Stored { store, index: zones.len() - 1 }))
}
