//! Fetching a provider's keys. It blocks, so it runs on a thread of its own.

use limit_id_identity::{
    Escaped,
    jwt::{KeyError, KeySet},
};
use limit_id_limiter::clock::{DAY, MINUTE, SECOND};
use limit_id_policy::config::jwt::is_loopback;
use std::sync::Arc;
use std::time::{Duration, Instant};
use ureq::Agent;
use ureq::http::header::{CACHE_CONTROL, LOCATION};
use ureq::tls::{Certificate, PemItem, TlsConfig, parse_pem};
use url::Url;

pub const MAX_BYTES: usize = 256 << 10;
/// For all the requests of one fetch.
pub const TIMEOUT: Duration = Duration::from_secs(5);
const MAX_REDIRECTS: usize = 3;
const USUAL_LIFETIME: u64 = 10 * MINUTE;

#[derive(Clone)]
pub struct Provider {
    pub url: Url,
    /// `None` for the system's.
    authorities: Option<Vec<Certificate<'static>>>,
}

pub struct Fetched {
    /// Holds at least one key.
    pub text: Vec<u8>,
    /// In milliseconds.
    pub lifetime: u64,
    pub faults: Vec<KeyError>,
}

impl Provider {
    /// `None` if the PEM holds no certificate.
    pub fn new(url: &Url, pem: Option<&[u8]>) -> Option<Self> {
        let certificate = |item| {
            if let Ok(PemItem::Certificate(it)) = item {
                Some(it)
            } else {
                None
            }
        };
        let read = |pem: &[u8]| {
            parse_pem(pem.strip_prefix("\u{feff}".as_bytes()).unwrap_or(pem))
                .map_while(certificate)
                .collect()
        };
        let authorities: Option<Vec<_>> = pem.map(read);
        if authorities.as_ref().is_some_and(Vec::is_empty) {
            return None;
        }
        Some(Self {
            url: url.clone(),
            authorities,
        })
    }

    pub fn trusts_the_same(&self, other: &Self) -> bool {
        let [ours, theirs] =
            [self, other].map(|source| source.authorities.iter().flatten().map(Certificate::der));
        ours.eq(theirs)
    }

    /// The error is fit for the log.
    pub fn fetch(self) -> Result<Fetched, String> {
        let agent = self.agent();
        let deadline = Instant::now() + TIMEOUT;
        let (mut text, mut lifetime) = get(&agent, self.url.clone(), deadline)?;
        let document = text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&text);
        if let Some(named) = serde_json::from_slice::<serde_json::Value>(document)
            .unwrap_or_default()["jwks_uri"]
            .as_str()
        {
            // A provider elsewhere may not point this machine at itself.
            let is_safe = |url: &Url| {
                if is_loopback(url) {
                    is_loopback(&self.url)
                } else {
                    url.scheme() == "https"
                }
            };
            let url = self
                .url
                .join(named)
                .ok()
                .filter(is_safe)
                .ok_or("its jwks_uri is not a public https:// URL")?;
            (text, lifetime) =
                get(&agent, url, deadline).map_err(|why| format!("its jwks_uri: {why}"))?;
        }
        let keys = KeySet::parse(&text, true).map_err(|why| match why {
            KeyError::UnknownFormat => {
                "the answer is neither keys nor a discovery document".to_owned()
            }
            why => why.to_string(),
        })?;
        Ok(Fetched {
            text,
            lifetime,
            faults: keys.faults,
        })
    }

    fn agent(&self) -> Agent {
        let of_system = || {
            rustls_native_certs::load_native_certs()
                .certs
                .iter()
                .map(|it| Certificate::from_der(it).to_owned())
                .collect()
        };
        #[expect(
            deprecated,
            reason = "it lacks only post-quantum key exchange, and the keys that we fetch are public"
        )]
        let tls = TlsConfig::builder()
            .root_certs(self.authorities.clone().unwrap_or_else(of_system).into())
            .unversioned_rustls_crypto_provider(Arc::new(rustls::crypto::ring::default_provider()));
        let config = Agent::config_builder()
            .tls_config(tls.build())
            .proxy(None)
            .max_redirects(0)
            .http_status_as_error(false);
        config
            .user_agent(concat!("limit_id/", env!("CARGO_PKG_VERSION")))
            .accept("application/json")
            .build()
            .into()
    }
}

/// The body, and for how long it holds.
fn get(agent: &Agent, mut url: Url, deadline: Instant) -> Result<(Vec<u8>, u64), String> {
    let explain = |error: ureq::Error| match error {
        ureq::Error::BodyExceedsLimit(_) => format!("the answer is over {MAX_BYTES} bytes"),
        error => Escaped(error.to_string().as_bytes()).to_string(),
    };
    for _ in 0..=MAX_REDIRECTS {
        let time_left = deadline
            .saturating_duration_since(Instant::now())
            .max(Duration::from_millis(1));
        let mut response = agent
            .get(url.as_str())
            .config()
            .timeout_global(Some(time_left))
            .build()
            .call()
            .map_err(explain)?;
        let header = |name| {
            response
                .headers()
                .get(name)
                .and_then(|value| value.to_str().ok())
        };
        match (response.status().as_u16(), header(LOCATION)) {
            (200, _) => {
                let lifetime = lifetime(header(CACHE_CONTROL).unwrap_or_default());
                return Ok((
                    response
                        .body_mut()
                        .with_config()
                        .limit(MAX_BYTES as u64)
                        .read_to_vec()
                        .map_err(explain)?,
                    lifetime,
                ));
            }
            (300..400, Some(target)) => {
                url = url
                    .join(target)
                    .ok()
                    .filter(|next| next.origin() == url.origin())
                    .ok_or("it redirects to another origin")?;
            }
            (status, _) => return Err(format!("the answer has the status {status}")),
        }
    }
    Err("it redirects too often".to_owned())
}

fn lifetime(cache_control: &str) -> u64 {
    let seconds = |directive: &str| match directive.trim().to_ascii_lowercase().as_str() {
        "no-cache" | "no-store" => Some(0),
        directive => directive
            .strip_prefix("max-age=")?
            .trim_matches('"')
            .parse::<u64>()
            .ok(),
    };
    let shortest = cache_control.split(',').filter_map(seconds).min();
    shortest.map_or(USUAL_LIFETIME, |seconds| {
        seconds.saturating_mul(SECOND).clamp(MINUTE, DAY)
    })
}
