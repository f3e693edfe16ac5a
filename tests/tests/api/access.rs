//! Who may use the API.

use limit_id_tests::{Config, Nginx, Request};
use std::io::{Read, Write};
use std::net::TcpStream;
use std::os::unix::net::UnixStream;

const ROUTES: [&str; 4] = ["/", "/metrics", "/zones", "/zones/z/keys/ip:127.0.0.1"];

fn site(server: &str) -> Nginx {
    Nginx::start(format!(
        "limit_id_key $address ip;
         limit_id_zone $address zone=z:64k quota=1/1h;
         server {{
             %listen%;
             {server}
             location / {{ limit_id zone=z; empty_gif; }}
             location /local/ {{ limit_id_api; }}
             location /write/ {{ limit_id_api write=on; }}
             location /remote/ {{ limit_id_api remote=on; }}
             location /guarded/ {{ limit_id_api remote=on; deny all; }}
         }}"
    ))
}

fn status_line(mut stream: impl Read + Write, request: &str) -> String {
    let mut response = String::new();
    stream.write_all(request.as_bytes()).unwrap();
    stream.read_to_string(&mut response).unwrap();
    response.lines().next().unwrap().to_owned()
}

#[test]
fn a_forwarded_request_needs_remote_on() {
    let nginx = site("");
    for route in ROUTES {
        assert_eq!(nginx.status(format!("/local{route}")), 200);
        for name in [
            "X-Forwarded-For",
            "forwarded",
            "X-Real-IP",
            "X-Forwarded-Proto",
            "Via",
            "CF-Connecting-IP",
        ] {
            let forwarded =
                |location| Request::get(&format!("{location}{route}")).header(name, "127.0.0.1");
            let refusal = nginx.send(forwarded("/local"));
            assert_eq!(refusal.status, 403, "{name}");
            assert!(
                refusal.json()["detail"]
                    .as_str()
                    .unwrap()
                    .contains("remote=on")
            );
            assert_eq!(nginx.status(forwarded("/remote")), 200, "{name}");
        }
    }
}

#[test]
fn the_real_peer_counts_and_not_what_realip_makes_of_it() {
    let nginx = site("set_real_ip_from 127.0.0.0/8; real_ip_header X-Caller;");
    assert_eq!(
        nginx.status(Request::get("/local/zones").header("X-Caller", "203.0.113.7")),
        200
    );
    assert_eq!(
        nginx.status(Request::get("/local/zones").from_address("127.0.0.9")),
        200
    );
}

#[test]
fn in_a_namespace_a_peer_that_is_not_on_loopback_needs_remote_on_whatever_realip_makes_of_it() {
    let mut nginx = site("set_real_ip_from 192.0.2.1; real_ip_header X-Caller;");
    nginx.stop();
    // The address exists only in a private network, which has no way out.
    let curl = "curl -s --noproxy '*' --interface 192.0.2.1 -H 'X-Caller: 127.0.0.1' -o /dev/null -w '%{http_code} '";
    let script = format!(
        "{curl} {}; {curl} {}",
        nginx.url("/local/zones"),
        nginx.url("/remote/zones")
    );
    let network = "ip link set lo up && ip address add 192.0.2.1/32 dev lo";
    assert_eq!(
        nginx.run_in_namespace(&["--net"], network, &script),
        "403 200 "
    );
}

#[test]
fn a_unix_socket_is_local_under_any_host_name() {
    let nginx = site("listen unix:%dir%/api.sock;");
    let socket = UnixStream::connect(nginx.dir().join("api.sock")).unwrap();
    assert_eq!(
        status_line(
            socket,
            "GET /local/zones HTTP/1.0\r\nHost: any.example\r\n\r\n"
        ),
        "HTTP/1.1 200 OK"
    );
}

#[test]
fn the_proxy_protocol_is_forwarding() {
    let nginx =
        Nginx::start("server { listen %address% proxy_protocol; location / { limit_id_api; } }");
    let request = "PROXY TCP4 203.0.113.7 127.0.0.1 5000 80\r\nGET /zones HTTP/1.0\r\n\r\n";
    assert_eq!(
        status_line(TcpStream::connect(nginx.address()).unwrap(), request),
        "HTTP/1.1 403 Forbidden"
    );
}

#[test]
fn a_name_that_anyone_could_point_at_loopback_is_refused() {
    let nginx = Nginx::start(
        "server { %listen%; server_name first.example; location / { limit_id_api; } }
         server { listen %address%; server_name second.example *.own.example; location / { limit_id_api; } }",
    );
    let status = |host| nginx.status(Request::get("/zones").header("Host", host));
    for own in [
        "localhost:8080",
        "127.0.0.1:80",
        "[::1]:80",
        "web1",
        "a.localhost",
        "First.Example",
        "a.own.example",
    ] {
        assert_eq!(status(own), 200, "{own}");
    }
    for foreign in [
        "rebound.example",
        "127.0.0.1.rebound.example:80",
        "localhost.rebound.example",
    ] {
        assert_eq!(status(foreign), 403, "{foreign}");
    }
}

#[test]
fn another_site_may_link_to_the_api_and_do_nothing_else() {
    let nginx = site("");
    let fetch = |site, mode| {
        Request::get("/remote/")
            .header("Sec-Fetch-Site", site)
            .header("Sec-Fetch-Mode", mode)
    };
    assert_eq!(nginx.status(fetch("same-origin", "cors")), 200);
    assert_eq!(nginx.status(fetch("cross-site", "navigate")), 200);
    assert_eq!(nginx.status(fetch("cross-site", "no-cors")), 403);
    assert_eq!(nginx.status(fetch("same-site", "cors")), 403);

    let form =
        |origin| Request::post("/local/zones/z/lookup", "127.0.0.1").header("Origin", origin);
    assert_eq!(nginx.status(form("http://localhost")), 200);
    assert_eq!(nginx.status(form("http://localhost:3000")), 403);
    assert_eq!(nginx.status(form("null")), 403);
    assert_eq!(
        nginx.status(
            form("null")
                .header("Sec-Fetch-Site", "cross-site")
                .header("Sec-Fetch-Mode", "navigate")
        ),
        403
    );
}

#[test]
fn forgiving_needs_write_on() {
    let nginx = site("");
    nginx.exhaust("/");
    let forgive = |location| {
        nginx.send(Request::new(
            "DELETE",
            &format!("{location}/zones/z/keys/ip:127.0.0.1"),
        ))
    };
    for location in ["/local", "/remote"] {
        let refusal = forgive(location);
        assert!(
            refusal.status == 403 && refusal.text().contains("write=on"),
            "{refusal:?}"
        );
    }
    assert_eq!(nginx.status("/"), 429);
    assert_eq!(forgive("/write").status, 200);
    assert_eq!(nginx.status("/"), 200);
}

#[test]
fn the_access_rules_of_nginx_apply() {
    assert_eq!(site("").status("/guarded/zones"), 403);
}

#[test]
fn the_api_also_answers_through_if_and_limit_except_but_not_to_a_subrequest() {
    let nginx = Nginx::start(
        "limit_id_zone all zone=z:64k quota=1/1h;
         server {
             %listen%;
             location /limits/ {
                 limit_id_api;
                 if ($arg_tag) { add_header X-Tag 1; }
                 limit_except GET { allow 127.0.0.1; deny all; }
             }
             location /inner { auth_request /limits/zones; empty_gif; }
         }",
    );
    assert_eq!(nginx.send("/limits/zones/z?tag=1").json()["name"], "z");
    assert_eq!(
        nginx
            .send(Request::post("/limits/zones/z/lookup", "all"))
            .json()["spent"],
        0
    );
    assert_eq!(nginx.status("/inner"), 403);
}

#[test]
fn mistakes_in_the_directive_are_named() {
    for (location, words) in [
        ("/ { limit_id_api write=yes; }", ["write=yes", "on or off"]),
        ("/ { limit_id_api public; }", ["public", "remote="]),
        (
            "/ { limit_id_api; limit_id_api; }",
            ["limit_id_api", "duplicate"],
        ),
        ("~ ^/limits { limit_id_api; }", ["limit_id_api", "prefix"]),
        ("~ /limits { limit_id_api; }", ["limit_id_api", "prefix"]),
        ("= /metrics { limit_id_api; }", ["limit_id_api", "prefix"]),
        (
            "/ { limit_id_api; proxy_pass http://%upstream%; }",
            ["limit_id_api", "already"],
        ),
        ("@limits { limit_id_api; }", ["limit_id_api", "prefix"]),
        (
            "/ { proxy_pass http://%upstream%; limit_id_api; }",
            ["limit_id_api", "already"],
        ),
    ] {
        Config::new(format!("server {{ %listen%; location {location} }}")).assert_refused(&words);
    }
}
