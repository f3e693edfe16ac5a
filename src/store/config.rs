//! `limit_id_store`, and a zone's `store=`.

use super::{Health, Main, Memory, OnError, Store};
use crate::identity::Identity;
use crate::nginx::Conf;
use limit_id_limiter::{clock::MINUTE, units::duration};
use limit_id_policy::{
    answer::{MAX_NAME_LENGTH, is_valid_name},
    config::params::{Params, defined_twice, read_file},
    config::{Error, Host, Result},
};
use limit_id_store::{BadAccess, Endpoint, Url, redacted};
use std::rc::Rc;
use std::time::Duration;

const DEFAULT_TIMEOUT: u64 = 100;

/// Any word may be a URL in the wrong place, so none is quoted without [`redacted`].
pub fn read(conf: &mut Conf<'_>, main: &mut Main, (): &mut (), words: &[&str]) -> Result<()> {
    let &[name, url, ref words @ ..] = words else {
        return Err(
            "\"limit_id_store\" needs a NAME and a URL, such as redis://127.0.0.1:6379".into(),
        );
    };
    if !is_valid_name(name) {
        let allowed =
            format!("1 to {MAX_NAME_LENGTH} printable ASCII characters, without \" \\ / or :");
        return Err(format!(
            "invalid store name \"{}\": NAME is {allowed}",
            redacted(name)
        )
        .into());
    }
    let mut params = Params::new(words);
    let is_allowed = |timeout: &u64| (1..=MINUTE).contains(timeout);
    let timeout = params.read("timeout", "a time from 1ms to 1m", |text| {
        duration(text).filter(is_allowed)
    })?;
    let timeout = timeout.unwrap_or(DEFAULT_TIMEOUT);
    let on_error = params.read("on_error", "local, allow or deny", OnError::named)?;
    let endpoint = read_endpoint(conf, url, timeout, params)?;

    if let Some(first) = main.stores.iter().find(|other| other.name == name) {
        return Err(defined_twice("store", name, &first.place));
    }

    main.stores.push(Rc::new(Store {
        name: name.to_owned(),
        on_error,
        timeout,
        index: main.stores.len(),
        place: conf.place(),
        endpoint,
        health: Health::share(conf, name)?,
        memory: Memory::share(conf, name)?,
    }));
    Ok(())
}

fn read_endpoint(
    conf: &Conf<'_>,
    url: &str,
    timeout: u64,
    mut params: Params<'_>,
) -> Result<Endpoint> {
    let invalid_url =
        |why: &dyn std::error::Error| format!("invalid URL \"{}\": {why}", redacted(url));
    let mut endpoint = Endpoint::new(
        Url::parse(url).map_err(|why| invalid_url(&why))?,
        Duration::from_millis(timeout),
    );
    if let Some(file) = params.take("password_file")? {
        endpoint
            .set_password(&read_file(conf, file.value)?)
            .map_err(|why| file.invalid(why))?;
    }
    if let Some(file) = params.take("ca_file")? {
        endpoint
            .set_authorities(&read_file(conf, file.value)?)
            .map_err(|why| file.invalid(why))?;
    }
    match (params.take("cert_file")?, params.take("key_file")?) {
        (Some(certificate), key) => {
            let key = key.unwrap_or(certificate);
            let identity = endpoint.set_identity(
                &read_file(conf, certificate.value)?,
                &read_file(conf, key.value)?,
            );
            identity.map_err(|why| {
                if why == BadAccess::Key {
                    key
                } else {
                    certificate
                }
                .invalid(why)
            })?;
        }
        (None, Some(key)) => return Err(key.invalid("it needs cert_file=")),
        (None, None) => {}
    }
    if let Some(word) = params.rest().first() {
        let allowed = "timeout=, on_error=, password_file=, ca_file=, cert_file= or key_file=";
        return Err(format!(
            "unknown parameter \"{}\": expected {allowed}",
            redacted(word)
        )
        .into());
    }
    endpoint.check().map_err(|why| invalid_url(&why))?;
    Ok(endpoint)
}

pub fn require_secret(conf: &Conf<'_>, main: &Main) -> Result<()> {
    match main.stores.first() {
        Some(store) if conf.main_conf::<Identity>().keying()?.is_random => {
            let advice =
                "the same file on every node, so that they count a caller under the same key";
            let message = format!(
                "the store \"{}\" needs \"limit_id_secret\": {advice}",
                store.name
            );
            Err(Error::from(message).at(&store.place))
        }
        _ => Ok(()),
    }
}

impl Main {
    /// The store that `store=NAME` names, once the whole `http` block is read.
    pub fn find(&self, name: &str) -> Result<Rc<Store>> {
        let why = "expected the NAME of a \"limit_id_store\"";
        let found = self.stores.iter().find(|store| store.name == name).cloned();
        found.ok_or_else(|| format!("invalid parameter \"store={}\": {why}", redacted(name)).into())
    }
}
