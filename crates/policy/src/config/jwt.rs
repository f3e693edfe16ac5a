//! `limit_id_jwt`

use super::params::{Param, Params, duplicate, read_file};
use super::{Host, Result, Variable};
use limit_id_identity::jwt::{Issuer, KeySet, MIN_SECRET};
use limit_id_limiter::{clock::HOUR, units::duration};
use std::rc::Rc;
use url::{Host as UrlHost, Url};

pub struct JwtDirective {
    pub issuer: Issuer,
    pub url: Option<Url>,
    /// PEM. Without it, the system's authorities are trusted.
    pub authorities: Option<Vec<u8>>,
    /// `None` for the Authorization header.
    pub token: Option<Variable>,
    pub warnings: Vec<String>,
    written_keys: String,
}

pub fn is_loopback(url: &Url) -> bool {
    url.host().is_some_and(|host| match host {
        UrlHost::Domain(name) => name == "localhost",
        UrlHost::Ipv4(address) => address.is_loopback(),
        UrlHost::Ipv6(address) => address.is_loopback(),
    })
}

/// Without a query, which may hold a credential.
pub fn shown(url: &Url) -> String {
    url.origin().ascii_serialization() + url.path()
}

fn read_url(text: &str) -> Result<Url> {
    let is_safe = |url: &Url| url.scheme() == "https" || url.scheme() == "http" && is_loopback(url);
    let url = Url::parse(text)
        .ok()
        .filter(|url| is_safe(url) && url.username().is_empty() && url.password().is_none());
    url.ok_or_else(|| {
        "invalid URL in keys=: expected https://, or http:// on loopback, with no user or password"
            .into()
    })
}

impl JwtDirective {
    pub fn read(host: &impl Host, words: &[&str], first: Option<&Self>) -> Result<Self> {
        let (audiences, words): (Vec<_>, Vec<_>) =
            words.iter().partition(|word| word.starts_with("audience="));
        let mut params = Params::new(&words);
        let some_text = |text: &str| Some(text.to_owned()).filter(|text| !text.is_empty());
        let audience = |word| {
            Params::new(&[word])
                .read("audience", "some text", some_text)
                .map(Option::unwrap_or_default)
        };
        let mut issuer = Issuer {
            name: params.read("issuer", "some text", some_text)?,
            audiences: audiences
                .into_iter()
                .map(audience)
                .collect::<Result<_, _>>()?,
            leeway: params
                .read("leeway", "a time up to 1h", |text| {
                    duration(text).filter(|&it| it <= HOUR)
                })?
                .unwrap_or(0),
            keys: None.into(),
        };
        let keys = params.take("keys")?;
        let token = params.take("token")?;
        let ca_file = params.take("ca_file")?;
        params.finish("keys=, issuer=, audience=, token=, leeway= or ca_file=")?;
        let keys = keys.ok_or("\"limit_id_jwt\" needs keys=FILE or keys=URL")?;
        let (url, mut warnings) = (
            keys.value
                .contains("://")
                .then(|| read_url(keys.value))
                .transpose()?,
            Vec::new(),
        );

        if url.is_some() && (issuer.name.is_none() || issuer.audiences.is_empty()) {
            return Err(
                "keys from a URL need issuer= and audience=, since a provider's keys sign for all its tenants,".into(),
            );
        }
        let is_ambiguous = |first: &Self| match (&first.issuer.name, &issuer.name) {
            (None, None) => first.written_keys != keys.value,
            (first, this) => first.is_none() || this.is_none(),
        };
        if first.is_some_and(is_ambiguous) {
            return Err(
                "each of several \"limit_id_jwt\" lines needs issuer=, so that none vouches for another's users,"
                    .into(),
            );
        }
        if let Some(ca_file) = ca_file.filter(|_| url.is_none()) {
            return Err(ca_file.invalid("it needs keys=URL"));
        }
        if url.is_none() {
            let set = KeySet::parse(&read_file(host, keys.value)?, false)
                .map_err(|why| keys.invalid(why))?;
            warnings.extend(
                set.faults
                    .iter()
                    .map(|why| format!("\"{}\": a key is passed over: {why}", keys.word)),
            );
            if set.has_short_secret() {
                let risk = "so anyone with a token may guess it and sign for other users";
                warnings.push(format!(
                    "\"{}\" has a shared secret under {MIN_SECRET} bytes, {risk}",
                    keys.word
                ));
            }
            issuer.keys = Some(Rc::new(set)).into();
        }
        if issuer.audiences.is_empty() {
            warnings.push(
                "\"limit_id_jwt\" has no audience=, so it accepts tokens that were issued for any other service".into(),
            );
        }
        let authorities = ca_file
            .map(|file| read_file(host, file.value))
            .transpose()?;
        let token = token.map(|token| read_token(host, token)).transpose()?;
        let repeats = |it: &Self| {
            (&it.issuer.name, &it.issuer.audiences, it.token)
                == (&issuer.name, &issuer.audiences, token)
        };
        if first.is_some_and(|first| first.written_keys == keys.value && repeats(first)) {
            return Err(duplicate("limit_id_jwt"));
        }
        Ok(Self {
            issuer,
            url,
            authorities,
            token,
            warnings,
            written_keys: keys.value.to_owned(),
        })
    }
}

fn read_token(host: &impl Host, param: Param<'_>) -> Result<Variable> {
    if param.value.contains("limit_id_") {
        return Err(param
            .invalid("expected a variable that holds the token, such as token=$cookie_session"));
    }
    param.variable(host)
}
