//! Where each variable and key of a configuration gets its value, from a log of one format.

use crate::gaps::Gap;
use crate::log::format::Format;
use crate::site::Site;
use crate::site::maps::Map;
use limit_id_identity::{Hasher, fields::FieldName};
use limit_id_policy::config::{Field, Key, Source as KeySource, Variable};
use std::rc::Rc;

pub enum VariableSource {
    Column(usize),
    /// By `set` or a capture. Before that, it is empty.
    Assigned,
    Map(&'static Map, &'static [Gap]),
    Key(&'static Key),
    Field(&'static Field),
    Path,
    Query,
    HasQuery,
    Target,
    Method,
    BinaryAddress,
    Host,
    ServerName,
    Argument(String),
    Cookie(FieldName, usize),
    Lacking(Gap),
}

/// The variables that the command itself reads.
#[derive(Clone, Copy)]
pub enum Known {
    Request,
    RequestUri,
    RequestMethod,
    Uri,
    Args,
    RemoteAddr,
    Status,
    Host,
    HttpHost,
    ServerName,
    ServerPort,
    HttpAuthorization,
    ContentType,
    RequestBody,
    UpstreamAddr,
    Wait,
    Input,
    Cached,
    Output,
    Dollars,
}

const KNOWN: &str = "request request_uri request_method uri args remote_addr status host http_host server_name server_port \
    http_authorization content_type request_body upstream_addr limit_id_wait limit_id_llm_input limit_id_llm_cached \
    limit_id_llm_output limit_id_llm_usd";

pub struct Sources {
    pub site: &'static Site,
    pub format: &'static Format,
    pub hasher: Rc<Hasher>,
    pub of_variables: Vec<VariableSource>,
    /// By the keys' indexes. `Ok` has the column with the label of a key whose sources are not all
    /// logged.
    pub of_keys: Vec<Option<Result<usize, Gap>>>,
    known: Vec<Option<usize>>,
    pub headers: Vec<(&'static str, usize)>,
    /// The columns that say what a limiter did at the time.
    pub verdicts: Vec<usize>,
}

impl Sources {
    pub fn new(site: &'static Site, format: &'static Format) -> &'static Self {
        let names = site.names.names.borrow().clone();
        let mut sources = Self {
            site,
            format,
            hasher: site.keying().hasher,
            of_variables: Vec::new(),
            of_keys: Vec::new(),
            known: KNOWN.split(' ').map(|name| format.column(name)).collect(),
            headers: format
                .names()
                .zip(0..)
                .filter_map(|(name, column)| Some((name.strip_prefix("http_")?, column)))
                .collect(),
            verdicts: ["limit_id_status", "limit_req_status", "limit_conn_status"]
                .iter()
                .filter_map(|it| format.column(it))
                .collect(),
        };
        sources.of_variables = names
            .iter()
            .enumerate()
            .map(|(index, name)| sources.find(Variable(index), name))
            .collect();
        sources.of_keys = site.keys.iter().map(|key| sources.find_key(key)).collect();
        Box::leak(Box::new(sources))
    }

    pub fn column(&self, known: Known) -> Option<usize> {
        self.known[known as usize]
    }

    pub fn lacking(&self, name: &str, consequence: &str) -> Gap {
        let format = &self.format.name;
        let advice = match format.as_str() {
            "combined" => {
                format!(
                    "Log with: log_format limits '{} $msec $request_time \"${name}\"';",
                    self.format.text
                )
            }
            _ => format!("Add ' \"${name}\"' to log_format {format}."),
        };
        self.site
            .gaps
            .add(format!("The log lacks ${name}, so {consequence}. {advice}"))
    }

    fn find(&self, variable: Variable, name: &str) -> VariableSource {
        use VariableSource::*;
        let (site, column) = (self.site, self.format.column(name));
        let has = |known| self.column(known).is_some();
        if let Some(key) = site.keys.iter().find(|key| key.variable == variable) {
            return Key(key);
        } else if let Some((map, gaps)) = site.maps.get(&variable.0) {
            return Map(map, gaps);
        }
        let field = site
            .keys
            .fields
            .iter()
            .find(|field| field.variable == variable)
            .filter(|_| has(Known::RequestBody));
        let cookie = name
            .strip_prefix("cookie_")
            .zip(self.format.column("http_cookie"));
        match (name, column, field, cookie) {
            ("uri" | "document_uri", ..) => Path,
            ("args" | "query_string", ..) => Query,
            _ if site.names.assigned.borrow().contains(&variable.0) => Assigned,
            (_, Some(column), ..) => Column(column),
            (.., Some(field), _) => Field(field),
            (.., Some((name, column))) => Cookie(FieldName::new(name), column),
            ("is_args", ..) => HasQuery,
            ("request_uri", ..) => Target,
            ("request_method", ..) if has(Known::Request) => Method,
            ("binary_remote_addr", ..) if has(Known::RemoteAddr) => BinaryAddress,
            ("host", ..) if has(Known::HttpHost) || has(Known::ServerName) => Host,
            ("server_name", ..) => ServerName,
            _ if name.starts_with("arg_") => Argument(name["arg_".len()..].to_owned()),
            _ if name == "http_authorization"
                || name.starts_with("cookie_")
                || name.contains("key") && name.starts_with("http_") =>
            {
                let advice = "Do not log a credential: count it with limit_id_key, and log that key's variable, which is a hash";
                Lacking(site.gaps.add(format!(
                    "The log lacks ${name}, so it is taken to be empty. {advice}."
                )))
            }
            _ => Lacking(self.lacking(
                name.strip_prefix("binary_").unwrap_or(name),
                "it is taken to be empty",
            )),
        }
    }

    fn find_key(&self, key: &Key) -> Option<Result<usize, Gap>> {
        let (sent, has) = (&key.sent, |known| self.column(known).is_some());
        let has_source = |source: &KeySource| match *source {
            KeySource::User(variable) => {
                !matches!(self.of_variables[variable.0], VariableSource::Lacking(_))
            }
            KeySource::Address(_) => has(Known::RemoteAddr),
            KeySource::Sent => {
                (!sent.authorization && !sent.auth_name || has(Known::HttpAuthorization))
                    && sent.headers.iter().all(|it| {
                        self.format
                            .column(&format!("http_{}", it.to_lowercase().replace('-', "_")))
                            .is_some()
                    })
                    && (sent.cookies.is_empty() || self.format.column("http_cookie").is_some())
                    && (sent.body.is_none() || has(Known::RequestBody))
            }
        };
        let lacking = || {
            self.lacking(
                &key.name,
                "that key is read from those of its sources that the log has, if any",
            )
        };
        (!key.sources.iter().all(has_source))
            .then(|| self.format.column(&key.name).ok_or_else(lacking))
    }
}
