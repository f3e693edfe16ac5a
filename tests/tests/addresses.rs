//! The `ip` source.

use limit_id_tests::{Nginx, Request};

fn forwarded_for(address: &str) -> Request {
    Request::get("/").header("X-Forwarded-For", address)
}

#[test]
fn each_address_has_its_own_budget_and_a_forwarding_header_buys_nothing() {
    let nginx = Nginx::start(
        "limit_id_key $caller ip;
         limit_id_zone $caller zone=z:64k quota=1/1h;
         server { %listen%; location / { limit_id zone=z; empty_gif; } }",
    );
    assert_eq!(nginx.status("/"), 200);
    assert_eq!(nginx.status(forwarded_for("203.0.113.7")), 429);
    let neighbour = Request::get("/").from_address("127.0.0.2");
    assert_eq!(nginx.statuses(neighbour, 2), [200, 429]);
}

#[test]
fn labels_show_the_address_cut_to_its_prefix() {
    let nginx = Nginx::start(
        r#"limit_id_key $usual ip;
           limit_id_key $wide ip=24/48;
           server {
               %listen%;
               set_real_ip_from 127.0.0.1;
               real_ip_header X-Forwarded-For;
               return 200 "$usual $wide";
           }"#,
    );
    for (address, labels) in [
        ("203.0.113.7", "ip:203.0.113.7 ip:203.0.113.0/24"),
        ("::ffff:203.0.113.7", "ip:203.0.113.7 ip:203.0.113.0/24"),
        ("2001:db8:0:5::1", "ip:2001:db8:0:5::/64 ip:2001:db8::/48"),
    ] {
        assert_eq!(nginx.send(forwarded_for(address)).text(), labels);
    }
}

#[test]
fn addresses_within_a_prefix_share_a_budget() {
    let nginx = Nginx::start(
        "limit_id_key $caller ip=23/64;
         limit_id_zone $caller zone=z:64k quota=1/1h;
         server {
             %listen%;
             set_real_ip_from 127.0.0.1;
             real_ip_header X-Forwarded-For;
             location / { limit_id zone=z; empty_gif; }
         }",
    );
    for (address, status) in [
        ("203.0.112.1", 200),
        ("203.0.113.255", 429),
        ("::ffff:203.0.113.7", 429),
        ("203.0.114.1", 200),
        ("2001:db8::1", 200),
        ("2001:db8::ffff:ffff:ffff:ffff", 429),
        ("2001:db8:0:1::1", 200),
    ] {
        assert_eq!(nginx.status(forwarded_for(address)), status, "{address}");
    }
}

#[test]
fn realip_in_a_location_runs_before_the_limits() {
    let nginx = Nginx::start(
        "limit_id_key $caller ip;
         limit_id_zone $caller zone=z:64k quota=1/1h;
         server {
             %listen%;
             location / {
                 set_real_ip_from 127.0.0.1;
                 real_ip_header X-Forwarded-For;
                 limit_id zone=z;
                 empty_gif;
             }
         }",
    );
    assert_eq!(nginx.statuses(forwarded_for("203.0.113.7"), 2), [200, 429]);
    assert_eq!(nginx.statuses(forwarded_for("203.0.113.8"), 2), [200, 429]);
}

#[test]
fn a_client_on_a_unix_socket_is_served() {
    let nginx = Nginx::start(
        "limit_id_key $caller ip;
         limit_id_zone $caller zone=z:64k quota=5/1h;
         server { listen unix:%dir%/socket; location / { limit_id zone=z; empty_gif; } }
         server { %listen%; location / { proxy_pass http://unix:%dir%/socket; } }",
    );
    assert_eq!(nginx.status("/"), 200);
}

#[test]
fn binary_remote_addr_is_one_key_whether_or_not_something_has_read_it_before() {
    let nginx = Nginx::start(
        "limit_id_zone $binary_remote_addr zone=z:64k quota=2/1h;
         server {
             %listen%;
             set_real_ip_from 127.0.0.1;
             real_ip_header X-Forwarded-For;
             limit_id zone=z;
             location /     { empty_gif; }
             location /read { set $read $binary_remote_addr; empty_gif; }
         }",
    );
    for address in ["203.0.113.7", "203.0.113.8", "2001:db8::1"] {
        let status = |path| nginx.status(Request::get(path).header("X-Forwarded-For", address));
        assert_eq!(
            ["/", "/read", "/", "/read"].map(status),
            [200, 200, 429, 429]
        );
    }
}
