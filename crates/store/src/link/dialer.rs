//! Connecting to a single server, the master that sentinels name, or one node of a cluster.

use super::connection::{Connection, within};
use crate::url::{Host, Topology};
use crate::{CallError, Endpoint, Result};
use futures_util::future::select_ok;
use redis::aio::MultiplexedConnection;
use redis::io::AsyncDNSResolver;
use redis::io::tcp::TcpSettings;
use redis::{
    AsyncConnectionConfig, Client, ClientTlsConfig, ConnectionAddr, IntoConnectionInfo,
    RedisConnectionInfo, RedisFuture, RedisResult, TlsCertificates, cmd,
};
use std::net::{IpAddr, SocketAddr};
use std::rc::Rc;
use std::time::Duration;
use tokio::time::timeout;

pub(super) const CONNECT_TIMEOUT: Duration = Duration::from_secs(1);
/// How many calls can go out in one write.
const PIPELINE_DEPTH: usize = 1024;

pub(super) struct Dialer {
    endpoint: Rc<Endpoint>,
    /// A cluster's node, and the host name that it announces beside its address.
    node: Option<(Host, Option<String>)>,
    /// The sentinel that answered last, and the master that it named.
    informant: Option<(MultiplexedConnection, Host)>,
}

/// Finds any name at one address.
struct Pinned(IpAddr);

impl AsyncDNSResolver for Pinned {
    fn resolve<'a, 'b: 'a>(
        &'a self,
        _: &'b str,
        port: u16,
    ) -> RedisFuture<'a, Box<dyn Iterator<Item = SocketAddr> + Send + 'a>> {
        Box::pin(async move { Ok(Box::new(std::iter::once(SocketAddr::new(self.0, port))) as _) })
    }
}

impl Dialer {
    pub fn new(endpoint: &Rc<Endpoint>, node: Option<(Host, Option<String>)>) -> Self {
        Self {
            endpoint: Rc::clone(endpoint),
            node,
            informant: None,
        }
    }

    pub fn is_for_cluster(&self) -> bool {
        self.node.is_some()
    }

    pub async fn connect(&mut self) -> Result<Connection> {
        let (server, name) = match (self.node.clone(), &self.endpoint.url.topology) {
            (Some(node), _) => node,
            (None, Topology::Sentinel(name)) => (self.find_master(&name.clone()).await?, None),
            (None, _) => (self.endpoint.url.hosts[0].clone(), None),
        };
        let settings = || self.credentials().set_db(self.endpoint.url.database.into());
        let failure = match self.open(&server, settings()).await {
            Ok(connection) => return Ok(Connection(connection)),
            Err(error) => CallError::from(error),
        };
        // Clusters and sentinels announce addresses, while certificates bear names.
        if let Ok(address) = server.0.parse()
            && failure.to_string().contains("not valid for name")
        {
            let named = self.endpoint.url.hosts.iter().map(|(name, _)| name.clone());
            for name in name
                .into_iter()
                .chain(named)
                .filter(|name| name.parse::<IpAddr>().is_err())
            {
                let config = connection_config().set_dns_resolver(Pinned(address));
                if let Ok(connection) = self.open_with(&(name, server.1), settings(), &config).await
                {
                    return Ok(Connection(connection));
                }
            }
        }
        Err(failure)
    }

    /// After a failover the old master may take writes for some seconds more, so no call would
    /// fail.
    pub async fn has_master_moved(&mut self) -> bool {
        let (Topology::Sentinel(name), Some((sentinel, master))) =
            (&self.endpoint.url.topology, &mut self.informant)
        else {
            return false;
        };
        let name = name.clone();
        let known = master.clone();
        match timeout(CONNECT_TIMEOUT, ask_for_master(sentinel, &name)).await {
            Ok(Ok(Some(master))) => master != known,
            _ => self
                .find_master(&name)
                .await
                .is_ok_and(|master| master != known),
        }
    }

    /// Asks all sentinels at once, so that one that hangs costs no time.
    async fn find_master(&mut self, name: &str) -> Result<Host> {
        let hosts = self.endpoint.url.hosts.iter();
        let questions =
            hosts.map(|host| Box::pin(within(CONNECT_TIMEOUT, self.ask_sentinel(host, name))));
        let (informant, _) = select_ok(questions).await?;
        Ok(self.informant.insert(informant).1.clone())
    }

    async fn ask_sentinel(&self, host: &Host, name: &str) -> Result<(MultiplexedConnection, Host)> {
        let mut sentinel = self.open(host, anonymous()).await?;
        let mut master = ask_for_master(&mut sentinel, name).await;
        // A sentinel without a password refuses one, so it gets the master's only if it asks.
        if master
            .as_ref()
            .is_err_and(|error| error.code() == Some("NOAUTH"))
        {
            sentinel = self.open(host, self.credentials()).await?;
            master = ask_for_master(&mut sentinel, name).await;
        }
        let master = master?
            .ok_or_else(|| CallError::Error(format!("the sentinels know no master \"{name}\"")))?;
        Ok((sentinel, master))
    }

    async fn open(
        &self,
        host: &Host,
        settings: RedisConnectionInfo,
    ) -> RedisResult<MultiplexedConnection> {
        self.open_with(host, settings, &connection_config()).await
    }

    async fn open_with(
        &self,
        (host, port): &Host,
        settings: RedisConnectionInfo,
        config: &AsyncConnectionConfig,
    ) -> RedisResult<MultiplexedConnection> {
        let Endpoint {
            url,
            authorities,
            identity,
            ..
        } = &*self.endpoint;
        let address = if url.uses_tls {
            ConnectionAddr::TcpTls {
                host: host.clone(),
                port: *port,
                insecure: false,
                tls_params: None,
            }
        } else {
            ConnectionAddr::Tcp(host.clone(), *port)
        };
        let without_delay = TcpSettings::default().set_nodelay(true);
        let info = address
            .into_connection_info()?
            .set_redis_settings(settings)
            .set_tcp_settings(without_delay);
        let client = if authorities.is_some() || identity.is_some() {
            let client_tls = identity
                .clone()
                .map(|(client_cert, client_key)| ClientTlsConfig {
                    client_cert,
                    client_key,
                });
            Client::build_with_tls(
                info,
                TlsCertificates {
                    client_tls,
                    root_cert: authorities.clone(),
                },
            )?
        } else {
            Client::open(info)?
        };
        client
            .get_multiplexed_async_connection_with_config(config)
            .await
    }

    fn credentials(&self) -> RedisConnectionInfo {
        let settings = self
            .endpoint
            .url
            .user
            .iter()
            .fold(anonymous(), RedisConnectionInfo::set_username);
        self.endpoint
            .url
            .password
            .iter()
            .fold(settings, RedisConnectionInfo::set_password)
    }
}

fn connection_config() -> AsyncConnectionConfig {
    AsyncConnectionConfig::new()
        .set_connection_timeout(Some(CONNECT_TIMEOUT))
        .set_response_timeout(None)
        .set_pipeline_buffer_size(PIPELINE_DEPTH)
}

fn anonymous() -> RedisConnectionInfo {
    RedisConnectionInfo::default().set_skip_set_lib_name()
}

async fn ask_for_master(
    sentinel: &mut MultiplexedConnection,
    name: &str,
) -> RedisResult<Option<Host>> {
    cmd("SENTINEL")
        .arg("get-master-addr-by-name")
        .arg(name)
        .query_async(sentinel)
        .await
}
