use super::Redis;
use crate::{Port, wait_until};

const SLOTS: usize = 16_384;

/// Three shards.
pub struct Cluster {
    /// The three masters, then any replicas.
    pub servers: Vec<Redis>,
    bus_ports: Vec<Port>,
    settings: String,
}

impl Cluster {
    pub fn start() -> Self {
        Self::with("")
    }

    /// With more lines of each server's `redis.conf`.
    pub fn with(settings: &str) -> Self {
        let mut cluster = Self {
            servers: Vec::new(),
            bus_ports: Vec::new(),
            settings: settings.to_owned(),
        };
        for shard in 0..3 {
            let (first, last) = (shard * SLOTS / 3, (shard + 1) * SLOTS / 3 - 1);
            let server = cluster.launch();
            server.cli(&["CLUSTER", "SET-CONFIG-EPOCH", &(shard + 1).to_string()]);
            server.cli(&[
                "CLUSTER",
                "ADDSLOTSRANGE",
                &first.to_string(),
                &last.to_string(),
            ]);
            cluster.join(server);
        }
        cluster.wait_until_whole();
        cluster
    }

    fn launch(&mut self) -> Redis {
        let bus = Port::reserve();
        let server = Redis::with(&format!(
            "cluster-enabled yes\ncluster-port {}\n{}",
            bus.number(),
            self.settings
        ));
        self.bus_ports.push(bus);
        server
    }

    fn join(&mut self, server: Redis) {
        for (known, bus) in self.servers.iter().zip(&self.bus_ports) {
            server.cli(&[
                "CLUSTER",
                "MEET",
                "127.0.0.1",
                &known.port().to_string(),
                &bus.number().to_string(),
            ]);
        }
        self.servers.push(server);
    }

    fn wait_until_whole(&self) {
        let is_whole = |server: &Redis| {
            server
                .cli(&["CLUSTER", "INFO"])
                .contains("cluster_state:ok")
        };
        wait_until("the cluster to form", || self.servers.iter().all(is_whole));
    }

    /// Adds a replica of a shard to [`Cluster::servers`], and waits until all know it.
    pub fn add_replica(&mut self, shard: usize) {
        let (master, replica) = (self.servers[shard].cli(&["CLUSTER", "MYID"]), self.launch());
        self.join(replica);
        let replica = self.servers.last().unwrap();
        wait_until("the replica to meet its master", || {
            replica.cli(&["CLUSTER", "REPLICATE", &master]) == "OK"
        });
        wait_until_replicating(replica);
        let knows_it = |server: &Redis| {
            server
                .cli(&["CLUSTER", "NODES"])
                .contains(&format!("slave {master}"))
        };
        wait_until("the replica to be known", || {
            self.servers.iter().all(knows_it)
        });
        self.wait_until_whole();
    }

    pub fn url(&self) -> String {
        format!("redis+cluster://{}", addresses(&self.servers[..3]))
    }
}

/// A master named `main`, one replica, and two sentinels.
pub struct Sentinel {
    /// The first master, and the replica.
    pub servers: [Redis; 2],
    pub sentinels: [Redis; 2],
}

impl Sentinel {
    /// Ready for a failover. A sentinel learns of the replica and of its peer through the master,
    /// so not once that is dead.
    pub fn start() -> Self {
        let group = Self::with("", "");
        let knows_all = |sentinel: &Redis| {
            sentinel
                .cli(&["SENTINEL", "REPLICAS", "main"])
                .contains("\nok\n")
                && !sentinel.cli(&["SENTINEL", "SENTINELS", "main"]).is_empty()
        };
        wait_until("the sentinels to know the replica and each other", || {
            group.sentinels.iter().all(knows_all)
        });
        group
    }

    /// With more lines of the servers' and of the sentinels' config.
    pub fn with(server_settings: &str, sentinel_settings: &str) -> Self {
        let master = Redis::with(server_settings);
        let replica = Redis::with(&format!(
            "{server_settings}\nreplicaof 127.0.0.1 {}",
            master.port()
        ));
        wait_until_replicating(&replica);
        let settings = format!(
            "sentinel monitor main 127.0.0.1 {} 2\n{sentinel_settings}",
            master.port()
        );
        Self {
            servers: [master, replica],
            sentinels: std::array::from_fn(|_| Redis::launch(&settings, true)),
        }
    }

    /// Has the replica promoted, whether the master lives or not. Returns once both sentinels name
    /// it.
    pub fn fail_over(&self) {
        wait_until("the failover", || {
            self.sentinels[0].cli(&["SENTINEL", "FAILOVER", "main"]) == "OK"
        });
        let port = self.servers[1].port().to_string();
        let names_it = |sentinel: &Redis| {
            sentinel
                .cli(&["SENTINEL", "GET-MASTER-ADDR-BY-NAME", "main"])
                .ends_with(&port)
        };
        wait_until("the new master", || self.sentinels.iter().all(names_it));
    }

    pub fn url(&self) -> String {
        format!("redis+sentinel://{}/main", addresses(&self.sentinels))
    }
}

fn addresses(servers: &[Redis]) -> String {
    servers
        .iter()
        .map(Redis::address)
        .collect::<Vec<_>>()
        .join(",")
}

fn wait_until_replicating(replica: &Redis) {
    wait_until("the replica", || {
        replica
            .cli(&["INFO", "replication"])
            .contains("master_link_status:up")
    });
}
