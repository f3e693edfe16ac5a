//! Refunds and records beside each of nginx's features, over each version of HTTP, with a client
//! that stays or leaves.

use std::io::Write;

use limit_id_tests::{Config, Nginx, Port, Reply, Request, Response};

use crate::idempotency::by_hand::ByHand;
use crate::idempotency::{is_replay, order, retry};

/// Lines for the location, and what the application's head says besides.
const FEATURES: [(&str, &str); 14] = [
    ("proxy_pass http://app;", ""),
    (
        "proxy_pass http://app; proxy_cache cache; proxy_cache_methods POST; proxy_cache_key $request_id; proxy_cache_valid any 1m;",
        "",
    ),
    ("proxy_pass http://app; mirror /hold;", ""),
    (
        "proxy_pass http://app; mirror /hold; proxy_buffering off;",
        "",
    ),
    ("proxy_pass http://app; mirror /down;", ""),
    (
        "proxy_pass http://app; proxy_intercept_errors on; error_page 402 = /checked;",
        "",
    ),
    ("proxy_pass http://app; ssi on; ssi_types *;", ""),
    (
        "proxy_pass http://app; ssi on; ssi_types *; proxy_buffering off;",
        "",
    ),
    ("proxy_pass http://app; gzip on; gzip_types *;", ""),
    (
        "proxy_pass http://app; proxy_intercept_errors on; error_page 402 = /page;",
        "",
    ),
    ("proxy_pass http://app;", "X-Accel-Redirect: /page\r\n"),
    ("proxy_pass http://app;", "X-Accel-Redirect: /file\r\n"),
    ("proxy_pass http://second_try;", ""),
    ("grpc_pass %inner%;", ""),
];
const FIRST_PART: &str = r#"a<!--#include virtual="/hold" -->"#;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Client {
    Stays(u8),
    /// Closes its connection.
    Leaves(u8),
    /// Gives its stream up, and keeps the connection.
    Cancels(u8),
}

struct Scene {
    nginx: Nginx,
    application: ByHand,
    _ports: [Port; 2],
}

impl Scene {
    fn new(feature: &str, has_http3: bool) -> Self {
        let (application, ports) = (ByHand::new(), [Port::reserve(), Port::reserve()]);
        let (app, [closed, inner]) = (application.address(), ports.each_ref().map(Port::address));
        let http = format!(
            "proxy_cache_path cache keys_zone=cache:1m;
             upstream app {{ server {app}; }}
             upstream second_try {{ server {closed} max_fails=0; server {app} backup; }}
             limit_id_idempotency_zone all zone=orders:1m per_key=99;
             limit_id_zone $remote_addr zone=paid:64k quota=999/1h;
             server {{
                 %listen%;
                 location /orders {{ limit_id_idempotency zone=orders; limit_id zone=paid refund=402; {feature} }}
                 location /hold   {{ internal; proxy_pass_request_body off; proxy_set_header Content-Length ''; proxy_pass http://%upstream%; }}
                 location /page   {{ internal; proxy_pass http://%upstream%; }}
                 location /down   {{ internal; proxy_pass http://{closed}; }}
                 location /checked {{ internal; auth_request /hold; proxy_pass http://%upstream%; }}
                 location /file   {{ internal; root .; aio threads; }}
                 location /left   {{ limit_id zone=paid cost=0; limit_id_headers always; empty_gif; }}
             }}
             server {{ listen {inner} http2; location / {{ proxy_buffering off; proxy_pass http://app; }} }}"
        );
        let config =
            Config::new(http.replace("%inner%", &inner.to_string())).file("file", "from a file");
        let nginx = if has_http3 { config.http3() } else { config }.start();
        Self {
            nginx,
            application,
            _ports: ports,
        }
    }

    /// Has the client make the request, and do as it does once `meanwhile` has run.
    fn visit(
        &self,
        client: Client,
        request: &Request,
        meanwhile: impl FnOnce(),
        finish: impl FnOnce(),
    ) -> Option<Response> {
        // Its answer shows that the only worker has seen what came before.
        let ping = Request::get("/left");
        macro_rules! with_streams {
            ($connection:expr, $cancel:ident) => {{
                let connection = $connection;
                let stream = connection.begin(request);
                meanwhile();
                match client {
                    Client::Stays(_) => {
                        finish();
                        return Some(stream.response());
                    }
                    Client::Cancels(_) => {
                        stream.$cancel();
                        connection.send(&ping);
                        finish();
                        return None;
                    }
                    Client::Leaves(_) => {}
                }
            }};
        }
        match client {
            Client::Stays(1) | Client::Leaves(1) => {
                let mut connection = self.nginx.begin(request);
                meanwhile();
                if client == Client::Stays(1) {
                    finish();
                    return Some(connection.response());
                }
            }
            Client::Stays(2) | Client::Leaves(2) | Client::Cancels(2) => {
                with_streams!(self.nginx.connect_http2(), reset)
            }
            _ => with_streams!(self.nginx.connect_http3(), cancel),
        }
        self.nginx.statuses(ping, 2);
        finish();
        None
    }

    /// The application answers 402 in three parts, of which it has sent some when the client does
    /// as it does.
    fn try_with(&self, client: Client, head: &str, is_midway: bool) {
        let Self {
            nginx, application, ..
        } = self;
        let request = order(&format!("{client:?} {is_midway}")).header("Accept-Encoding", "gzip");
        nginx.upstream().reply_with(|request| {
            if request.path == "/hold" {
                Reply::ok().held()
            } else {
                Reply::ok()
            }
        });
        let start = format!(
            "HTTP/1.1 402 No\r\n{head}Connection: close\r\nContent-Type: text/plain\r\nContent-Length: {}\r\n\r\n{FIRST_PART}",
            FIRST_PART.len() + 9001
        );
        let call = std::cell::OnceCell::new();
        // nginx hangs up on an answer whose body it does not want.
        let write = |bytes: &[u8]| {
            let _ = (&mut call.get_or_init(|| application.accept())).write_all(bytes);
            nginx.statuses("/left", 2);
        };
        let finish = || {
            write(if is_midway { b"" } else { start.as_bytes() });
            write(&[b'b'; 9000]);
            nginx.upstream().reply_with(|_| Reply::ok());
            nginx.upstream().release();
            write(b"");
            write(b"c");
        };
        let first = self.visit(
            client,
            &request,
            || write(if is_midway { start.as_bytes() } else { b"" }),
            finish,
        );
        let replay = retry(nginx, &request);
        assert!(is_replay(&replay), "{client:?}, midway: {is_midway}");
        assert!(first.is_none_or(|first| first.status == replay.status
            && first.body.is_empty() == replay.body.is_empty()));
        assert_eq!(
            nginx.send("/left").remaining("paid"),
            999,
            "{client:?}, midway: {is_midway}"
        );
    }
}

fn try_all(clients: &[Client], has_http3: bool) {
    for (feature, head) in FEATURES {
        println!("{feature} {head}");
        let scene = Scene::new(feature, has_http3);
        for &client in clients {
            [false, true]
                .into_iter()
                .for_each(|is_midway| scene.try_with(client, head, is_midway));
        }
    }
}

#[test]
fn over_http_1_a_request_runs_once_and_the_applications_status_decides() {
    try_all(&[Client::Stays(1), Client::Leaves(1)], false);
}

#[test]
fn over_http_2_a_request_runs_once_and_the_applications_status_decides() {
    try_all(
        &[Client::Stays(2), Client::Leaves(2), Client::Cancels(2)],
        false,
    );
}

#[test]
#[ignore = "needs an nginx with HTTP/3"]
fn over_http_3_a_request_runs_once_and_the_applications_status_decides() {
    try_all(
        &[Client::Stays(3), Client::Leaves(3), Client::Cancels(3)],
        true,
    );
}
