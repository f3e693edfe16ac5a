//! The nginx config that holds every feature.

use limit_id_tests::redis::Redis;
use limit_id_tests::{Config, Nginx, token};

use crate::features::FEATURES;

/// Short enough for most freezes to outlast it.
const STORE_TIMEOUT: &str = "250ms";

/// What a reload changes.
#[derive(Clone, Copy)]
pub struct Generation {
    pub number: usize,
    /// `%size%`, in megabytes.
    pub size: u64,
    /// `%limit%`
    pub limit: u64,
}

impl Generation {
    pub const FIRST: Self = Self {
        number: 0,
        size: 3,
        limit: 10,
    };
    pub const SIZES: [u64; 3] = [3, 4, 5];
    pub const LIMITS: [u64; 3] = [10, 5, 15];
}

#[derive(Clone, Copy)]
pub enum Setting {
    /// The upstream keeps the ledger, and the store is given up on quickly.
    Faults,
    /// nginx is its own upstream, which is much faster, and waits for the store.
    Memory,
}

pub fn start(setting: Setting, redis: &Redis) -> Nginx {
    let mut nginx = build(setting, Generation::FIRST, redis).start();
    // Stock nginx says this when its master writes to a process that is just exiting.
    nginx.allow_fault("sendmsg() failed (32: Broken pipe)");
    nginx
}

pub fn build(setting: Setting, generation: Generation, redis: &Redis) -> Config {
    let (application, timeout, provider) = match setting {
        Setting::Faults => ("%upstream%", STORE_TIMEOUT, "http://%address%/provider"),
        // A fetch's thread maps memory in whichever worker has it, which would look like growth.
        Setting::Memory => ("unix:%dir%/application.sock", "30s", "public_keys"),
    };
    let (url, number, public_keys) = (redis.url(), generation.number, token::PUBLIC_KEYS);
    let zones: String = FEATURES
        .iter()
        .map(|feature| format!("{}\n", feature.http))
        .collect();
    let locations: String = FEATURES
        .iter()
        .map(|feature| format!("location /{}/ {{ {} }}\n", feature.name, feature.location))
        .collect();
    let http = format!(
        r#"limit_id_secret %dir%/secret;
           limit_id_store strict  {url} timeout={timeout} on_error=deny;
           limit_id_store lenient {url} timeout={timeout} on_error=local;
           limit_id_key $who header=X-Who;
           {zones}
           {BULK_ZONES}
           upstream app {{ server {application} max_fails=0; }}
           server {{
               %listen%;
               access_log off;
               proxy_http_version 1.1;
               proxy_set_header X-Served "$pid {number} $msec $request_time";
               {locations}
               {BULK_LOCATIONS}
               location /steer/ {{ limit_id_api write=on; }}
               location = /provider {{ return 200 '{public_keys}'; }}
               location = /auth {{
                   internal;
                   proxy_pass_request_body off;
                   proxy_set_header Content-Length "";
                   proxy_pass http://app;
               }}
               location @redirected {{ limit_id zone=redirect; limit_id zone=redirected; proxy_pass http://app; }}
           }}
           server {{
               listen unix:%dir%/application.sock;
               access_log off;
               add_header X-User $http_x_who;
               add_header X-Settle 1;
               return 200 ok;
           }}"#
    );
    let http = http
        .replace("%size%", &format!("{}m", generation.size))
        .replace("%limit%", &generation.limit.to_string());
    let config = Config::new(http.replace("%provider%", provider))
        .workers(2)
        .file("secret", "the secret of one soak\n");
    config
        .file("keys", token::KEYS)
        .file("public_keys", public_keys)
}

/// For the flood. They are small, so that fresh keys keep them full.
const BULK_ZONES: &str = "
    limit_id_key  $address ip;
    limit_id_zone $address zone=bulk_address:64k rate=1000000r/s;
    limit_id_zone $who     zone=bulk_rate:256k   rate=1r/m;
    limit_id_zone $who     zone=bulk_quota:256k  quota=100/day state=%dir%/bulk.state;
    limit_id_zone $who     zone=bulk_slots:64k   concurrent=10;
    limit_id_zone all      zone=bulk_lease:64k   quota=1000000/second store=strict lease;";

const BULK_LOCATIONS: &str = "
    location = /bulk/0 { limit_id zone=bulk_rate burst=5 nodelay; empty_gif; }
    location = /bulk/1 { limit_id zone=bulk_address burst=1000000 nodelay; limit_id zone=bulk_quota; empty_gif; }
    location = /bulk/2 { limit_id zone=bulk_quota; limit_id zone=bulk_slots; limit_id_headers always; empty_gif; }
    location = /bulk/3 { limit_id zone=bulk_lease; empty_gif; }
    location = /bulk/count { return 200 $connection_requests; }";
