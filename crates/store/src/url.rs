//! A store's URL. It may hold a password, so only [`redacted`] text ever goes into a message.

use percent_encoding::percent_decode_str;
use std::net::Ipv6Addr;

const SERVER_PORT: u16 = 6379;
const SENTINEL_PORT: u16 = 26379;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Topology {
    Single,
    Cluster,
    /// With the name under which the sentinels know the master.
    Sentinel(String),
}

pub(crate) type Host = (String, u16);

#[derive(Clone)]
pub struct Url {
    pub(crate) topology: Topology,
    pub(crate) uses_tls: bool,
    pub(crate) hosts: Vec<Host>,
    pub(crate) user: Option<String>,
    pub(crate) password: Option<String>,
    pub(crate) database: u16,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum BadUrl {
    #[error(
        "expected redis://, rediss://, redis+cluster://, rediss+cluster://, redis+sentinel:// or rediss+sentinel://"
    )]
    Scheme,
    #[error(
        "expected HOST or HOST:PORT, with an IPv6 address in brackets and a port from 1 to 65535"
    )]
    Host,
    #[error("several hosts need redis+cluster:// or redis+sentinel://")]
    SeveralHosts,
    #[error("expected USER:PASSWORD@, :PASSWORD@ or USER@ in UTF-8")]
    Credentials,
    #[error("expected a database number after the host, such as /0")]
    Database,
    #[error("a cluster has only database 0")]
    ClusterDatabase,
    #[error(
        "expected the master's name after the sentinels, as in redis+sentinel://h1:26379,h2:26379/NAME"
    )]
    MasterName,
    #[error("the URL takes no options; write them as parameters after it")]
    Options,
}

impl Url {
    /// Reads `SCHEME://[[USER][:PASSWORD]@]HOST[:PORT][,HOST[:PORT]...][/MASTER][/DATABASE]`.
    pub fn parse(text: &str) -> Result<Self, BadUrl> {
        let (scheme, rest) = text.split_once("://").ok_or(BadUrl::Scheme)?;
        let scheme = scheme.to_ascii_lowercase();
        let (protocol, layout) = scheme.split_at(scheme.find('+').unwrap_or(scheme.len()));
        let uses_tls = match protocol {
            "redis" | "valkey" => false,
            "rediss" | "valkeys" => true,
            _ => return Err(BadUrl::Scheme),
        };
        // The last `@` ends the password, so that one with `@` or `/` needs no escaping.
        let (credentials, rest) = rest.rsplit_once('@').unwrap_or(("", rest));
        let (user, password) = credentials.split_once(':').unwrap_or((credentials, ""));
        if rest.contains(['?', '#']) {
            return Err(BadUrl::Options);
        }
        let (hosts, path) = rest.split_once('/').unwrap_or((rest, ""));
        let (topology, database, port) = match (layout, path.split_once('/').unwrap_or((path, "")))
        {
            ("", _) => (Topology::Single, path, SERVER_PORT),
            ("+cluster", _) => (Topology::Cluster, path, SERVER_PORT),
            ("+sentinel", ("", _)) => return Err(BadUrl::MasterName),
            ("+sentinel", (master, database)) => (
                Topology::Sentinel(master.to_owned()),
                database,
                SENTINEL_PORT,
            ),
            _ => return Err(BadUrl::Scheme),
        };
        let hosts: Vec<Host> = hosts
            .split(',')
            .map(|text| host(text, port))
            .collect::<Option<_>>()
            .ok_or(BadUrl::Host)?;
        let database = if database.is_empty() {
            0
        } else {
            database.parse().map_err(|_| BadUrl::Database)?
        };
        match topology {
            Topology::Single if hosts.len() > 1 => Err(BadUrl::SeveralHosts),
            Topology::Cluster if database != 0 => Err(BadUrl::ClusterDatabase),
            _ => Ok(Self {
                topology,
                uses_tls,
                hosts,
                user: decoded(user)?,
                password: decoded(password)?,
                database,
            }),
        }
    }
}

fn host(text: &str, default_port: u16) -> Option<Host> {
    let (name, port) = match text.strip_prefix('[') {
        Some(bracketed) => bracketed
            .split_once(']')
            .filter(|(address, _)| address.parse::<Ipv6Addr>().is_ok())?,
        None => Some(text.split_at(text.find(':').unwrap_or(text.len())))
            .filter(|(name, _)| is_host_name(name))?,
    };
    let port = if port.is_empty() {
        default_port
    } else {
        port.strip_prefix(':')?.parse().ok()?
    };
    (port > 0).then(|| (name.to_owned(), port))
}

fn is_host_name(name: &str) -> bool {
    !name.is_empty()
        && name
            .bytes()
            .all(|byte| byte.is_ascii_alphanumeric() || b"-._".contains(&byte))
}

fn decoded(text: &str) -> Result<Option<String>, BadUrl> {
    let text = percent_decode_str(text)
        .decode_utf8()
        .map_err(|_| BadUrl::Credentials)?;
    Ok(Some(text.into_owned()).filter(|text| !text.is_empty()))
}

/// A URL, well formed or not, with `***` wherever a password could stand.
pub fn redacted(url: &str) -> String {
    let is_scheme = |scheme: &str| {
        scheme
            .bytes()
            .all(|byte| byte.is_ascii_alphanumeric() || byte == b'+')
    };
    let scheme_length = url
        .find("://")
        .filter(|&end| is_scheme(&url[..end]))
        .map_or(0, |end| end + "://".len());
    let (scheme, rest) = url.split_at(scheme_length);
    let (credentials, rest) = match rest.rsplit_once('@') {
        // That `@` may itself be in a `?password=`.
        Some((before, _)) if before.contains('?') => return format!("{scheme}***"),
        Some((_, after)) => ("***@", after),
        None => ("", rest),
    };
    // Where the host was forgotten, a password stands in the port's place.
    let hides_password = |&(index, character): &(usize, char)| match character {
        '?' | '#' | '=' => true,
        ':' => {
            let port = rest[index + 1..]
                .split([',', '/', '?'])
                .next()
                .unwrap_or_default();
            let is_in_brackets = rest[..index].rfind('[') > rest[..index].rfind(']');
            !is_in_brackets && (port.len() > 5 || !port.bytes().all(|byte| byte.is_ascii_digit()))
        }
        _ => false,
    };
    match rest.char_indices().find(hides_password) {
        Some((index, _)) => format!("{scheme}{credentials}{}***", &rest[..=index]),
        None => format!("{scheme}{credentials}{rest}"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn hosts(url: &Url) -> Vec<(&str, u16)> {
        url.hosts
            .iter()
            .map(|(name, port)| (name.as_str(), *port))
            .collect()
    }

    #[test]
    fn every_layout_is_read_with_its_default_port() {
        let single = Url::parse("rediss://app:p%40ss/w@rd@[::1]/3").unwrap();
        assert_eq!(
            (single.user.as_deref(), single.password.as_deref()),
            (Some("app"), Some("p@ss/w@rd"))
        );
        assert_eq!(
            (hosts(&single), single.database, single.uses_tls),
            (vec![("::1", 6379)], 3, true)
        );

        let cluster = Url::parse("redis+cluster://:pw@a:7000,b/").unwrap();
        assert_eq!(hosts(&cluster), [("a", 7000), ("b", 6379)]);
        assert_eq!((cluster.topology, cluster.user), (Topology::Cluster, None));

        let sentinel = Url::parse("valkey+sentinel://a,b:1/main/2").unwrap();
        assert_eq!(hosts(&sentinel), [("a", 26379), ("b", 1)]);
        assert_eq!(
            (sentinel.topology, sentinel.database),
            (Topology::Sentinel("main".into()), 2)
        );
    }

    #[test]
    fn mistakes_are_told_apart() {
        for (text, error) in [
            ("localhost:6379", BadUrl::Scheme),
            ("redis+ring://a", BadUrl::Scheme),
            ("redis://", BadUrl::Host),
            ("redis://a:0", BadUrl::Host),
            ("redis://a:65536", BadUrl::Host),
            ("redis://::1", BadUrl::Host),
            ("redis+cluster://a,", BadUrl::Host),
            ("redis://a,b", BadUrl::SeveralHosts),
            ("redis://:%ff@a", BadUrl::Credentials),
            ("redis://a/x", BadUrl::Database),
            ("redis+cluster://a/1", BadUrl::ClusterDatabase),
            ("redis+sentinel://a/", BadUrl::MasterName),
            ("redis://a?db=1", BadUrl::Options),
        ] {
            assert_eq!(Url::parse(text).err(), Some(error), "{text}");
        }
    }

    #[test]
    fn a_password_is_hidden_wherever_it_stands() {
        for (text, shown) in [
            ("redis://app:secret@a:99999/0", "redis://***@a:99999/0"),
            ("redis://:se@cr/et@a", "redis://***@a"),
            ("redis://app:secret", "redis://app:***"),
            ("redis://a:1?password=secret", "redis://a:1?***"),
            ("redis://a?password=sec@ret", "redis://***"),
            ("app:sec://ret@a", "***@a"),
            ("password=secret", "password=***"),
            ("http://[::1]:6379,b:1", "http://[::1]:6379,b:1"),
        ] {
            assert_eq!(redacted(text), shown);
        }
    }
}
