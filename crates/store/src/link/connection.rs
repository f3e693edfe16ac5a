//! Connecting to a single server, a cluster, or the master that sentinels name.

use super::shards;
use crate::call::probe_key;
use crate::url::{Host, Topology};
use crate::{Call, Endpoint, Failure, Value};
use futures_util::future::{select_ok, try_join_all};
use redis::aio::MultiplexedConnection;
use redis::cluster::ClusterClientBuilder;
use redis::cluster_async::ClusterConnection;
use redis::io::tcp::TcpSettings;
use redis::{
    AsyncConnectionConfig, Client, Cmd, ConnectionAddr, ConnectionInfo, ErrorKind, IntoConnectionInfo,
    RedisConnectionInfo, RedisResult, ServerErrorKind, TlsCertificates, cmd,
};
use std::time::Duration;
use tokio::time::timeout;

pub(super) const CONNECT_TIMEOUT: Duration = Duration::from_secs(1);
/// Enough to follow a slot that is moving, and too few to outlast an outage.
const CLUSTER_RETRIES: u32 = 3;
const CLUSTER_RETRY_WAIT_MS: u64 = 10;
/// How many calls can go out in one write.
const PIPELINE_DEPTH: usize = 1024;

#[derive(Clone)]
pub(super) enum Connection {
    Server(MultiplexedConnection),
    Cluster(ClusterConnection),
}

impl Connection {
    async fn send(&mut self, command: &Cmd) -> RedisResult<Value> {
        match self {
            Self::Server(server) => command.query_async(server).await,
            Self::Cluster(cluster) => command.query_async(cluster).await,
        }
    }

    pub async fn run(&mut self, call: &Call) -> Result<Value, Failure> {
        match self.send(&call.by_digest).await {
            Err(error) if error.kind() == ErrorKind::Server(ServerErrorKind::NoScript) => {
                Ok(self.send(&call.by_source()).await?)
            }
            reply => Ok(reply?),
        }
    }

    /// Writes to every shard, which also finds a replica, a full server and a missing permission.
    pub async fn probe(&mut self) -> Result<(), Failure> {
        let keys = match self {
            Self::Server(_) => vec![probe_key(0)],
            Self::Cluster(cluster) => shards::probe_keys(cluster).await?,
        };
        let write = |key: String| {
            let mut connection = self.clone();
            async move { connection.send(cmd("SET").arg(key).arg(1).arg("PX").arg(1000)).await }
        };
        try_join_all(keys.into_iter().map(write)).await?;
        Ok(())
    }
}

pub(super) struct Dialer {
    endpoint: Endpoint,
    /// The sentinel that answered last, and the master that it named.
    informant: Option<(MultiplexedConnection, Host)>,
}

impl Dialer {
    pub fn new(endpoint: Endpoint) -> Self {
        Self { endpoint, informant: None }
    }

    pub async fn connect(&mut self) -> Result<Connection, Failure> {
        let server = match &self.endpoint.url.topology {
            Topology::Single => self.endpoint.url.hosts[0].clone(),
            Topology::Cluster => return Ok(Connection::Cluster(self.open_cluster().await?)),
            Topology::Sentinel(name) => self.find_master(&name.clone()).await?,
        };
        let settings = self.credentials().set_db(self.endpoint.url.database.into());
        Ok(Connection::Server(self.open(&server, settings).await?))
    }

    /// After a failover the old master may take writes for some seconds more, so no call would fail.
    pub async fn has_master_moved(&mut self) -> bool {
        let (Topology::Sentinel(name), Some((sentinel, master))) = (&self.endpoint.url.topology, &mut self.informant)
        else {
            return false;
        };
        let (name, known) = (name.clone(), master.clone());
        match timeout(CONNECT_TIMEOUT, ask_for_master(sentinel, &name)).await {
            Ok(Ok(Some(master))) => master != known,
            _ => self.find_master(&name).await.is_ok_and(|master| master != known),
        }
    }

    /// Asks all sentinels at once, so that one that hangs costs no time.
    async fn find_master(&mut self, name: &str) -> Result<Host, Failure> {
        let hosts = self.endpoint.url.hosts.iter();
        let questions = hosts.map(|host| Box::pin(within(CONNECT_TIMEOUT, self.ask_sentinel(host, name))));
        let (informant, _) = select_ok(questions).await?;
        Ok(self.informant.insert(informant).1.clone())
    }

    async fn ask_sentinel(&self, host: &Host, name: &str) -> Result<(MultiplexedConnection, Host), Failure> {
        let mut sentinel = self.open(host, anonymous()).await?;
        let mut master = ask_for_master(&mut sentinel, name).await;
        // A sentinel without a password refuses one, so it gets the master's only if it asks.
        if master.as_ref().is_err_and(|error| error.code() == Some("NOAUTH")) {
            sentinel = self.open(host, self.credentials()).await?;
            master = ask_for_master(&mut sentinel, name).await;
        }
        let master = master?.ok_or_else(|| Failure::Error(format!("the sentinels know no master \"{name}\"")))?;
        Ok((sentinel, master))
    }

    async fn open(&self, host: &Host, settings: RedisConnectionInfo) -> RedisResult<MultiplexedConnection> {
        let info = self.info(host, settings)?;
        let client = match self.certificates() {
            Some(certificates) => Client::build_with_tls(info, certificates)?,
            None => Client::open(info)?,
        };
        let config = AsyncConnectionConfig::new()
            .set_connection_timeout(Some(CONNECT_TIMEOUT))
            .set_response_timeout(None)
            .set_pipeline_buffer_size(PIPELINE_DEPTH);
        client.get_multiplexed_async_connection_with_config(&config).await
    }

    async fn open_cluster(&self) -> RedisResult<ClusterConnection> {
        let seeds = self.endpoint.url.hosts.iter().map(|host| self.info(host, self.credentials()));
        let mut builder = ClusterClientBuilder::new(seeds.collect::<RedisResult<Vec<_>>>()?)
            .tcp_settings(without_delay())
            .connection_timeout(CONNECT_TIMEOUT)
            .response_timeout(self.endpoint.timeout.max(CONNECT_TIMEOUT))
            .retries(CLUSTER_RETRIES)
            .min_retry_wait(CLUSTER_RETRY_WAIT_MS / 2)
            .max_retry_wait(CLUSTER_RETRY_WAIT_MS);
        if let Some(certificates) = self.certificates() {
            builder = builder.certs(certificates);
        }
        builder.build()?.get_async_connection().await
    }

    fn info(&self, (host, port): &Host, settings: RedisConnectionInfo) -> RedisResult<ConnectionInfo> {
        let address = if self.endpoint.url.uses_tls {
            ConnectionAddr::TcpTls { host: host.clone(), port: *port, insecure: false, tls_params: None }
        } else {
            ConnectionAddr::Tcp(host.clone(), *port)
        };
        Ok(address.into_connection_info()?.set_redis_settings(settings).set_tcp_settings(without_delay()))
    }

    fn credentials(&self) -> RedisConnectionInfo {
        let settings = self.endpoint.url.user.iter().fold(anonymous(), RedisConnectionInfo::set_username);
        self.endpoint.url.password.iter().fold(settings, RedisConnectionInfo::set_password)
    }

    fn certificates(&self) -> Option<TlsCertificates> {
        Some(TlsCertificates { client_tls: None, root_cert: Some(self.endpoint.authorities.clone()?) })
    }
}

fn anonymous() -> RedisConnectionInfo {
    RedisConnectionInfo::default().set_skip_set_lib_name()
}

fn without_delay() -> TcpSettings {
    TcpSettings::default().set_nodelay(true)
}

async fn ask_for_master(sentinel: &mut MultiplexedConnection, name: &str) -> RedisResult<Option<Host>> {
    cmd("SENTINEL").arg("get-master-addr-by-name").arg(name).query_async(sentinel).await
}

pub(super) async fn within<T>(limit: Duration, work: impl Future<Output = Result<T, Failure>>) -> Result<T, Failure> {
    timeout(limit, work).await.unwrap_or(Err(Failure::TimedOut))
}
