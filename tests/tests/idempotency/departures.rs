//! The client goes away, and the upstream's answer is recorded all the same.

use std::io::Write;

use limit_id_tests::{Config, Installation, Nginx, Port, Reply};

use super::by_hand::ByHand;
use super::responses::{PROXY_MODES, shapes};
use super::*;

/// Returns once the only worker has seen everything that was sent to it before.
fn catch_up(nginx: &Nginx, request: &Request) {
    assert_eq!(nginx.statuses(request, 2), [409, 409]);
}

/// Begins the request, and leaves in one of three ways once `meanwhile` has run.
fn leave<T>(nginx: &Nginx, way: &str, request: &Request, meanwhile: impl FnOnce() -> T) -> T {
    if way == "close" {
        let _connection = nginx.begin(request);
        return meanwhile();
    }
    let connection = nginx.connect_http2();
    let stream = connection.begin(request);
    let result = meanwhile();
    if way == "reset the stream" {
        stream.reset();
        // Its answer shows that the reset has arrived.
        connection.send(order(""));
    }
    result
}

const WAYS: [&str; 3] = ["close", "reset the stream", "close HTTP/2"];

#[test]
fn a_client_that_leaves_before_the_answer_gets_the_replay() {
    for mode in PROXY_MODES {
        let nginx = Nginx::start(gateway("max_response=1m", mode).replace(":1m", ":4m"));
        for (index, reply) in shapes().into_iter().enumerate() {
            let held = reply.clone().held();
            nginx.upstream().reply_with(move |request| {
                if request.path == "/hold" {
                    held.clone()
                } else {
                    reply.clone()
                }
            });
            let expected = nginx.send(Request::post("/", ""));
            for way in WAYS {
                let request = order_by(&format!("{index}{way}"), "/hold", "k");
                leave(&nginx, way, &request, || {
                    nginx.upstream().wait_until_holding(1)
                });
                catch_up(&nginx, &request);
                nginx.upstream().release();
                assert_replays(&retry(&nginx, &request), &expected);
            }
        }
    }
}

fn after_early_hints(rest: &str) -> Reply {
    Reply::raw(format!(
        "HTTP/1.1 103 Early Hints\r\nLink: </a.css>; rel=preload\r\n\r\nHTTP/1.1 {rest}"
    ))
}

#[test]
fn early_hints_do_not_cut_the_call_of_a_client_that_left() {
    let nginx = Nginx::start(gateway(
        "",
        if Installation::get().has_early_hints() {
            "early_hints 1;"
        } else {
            ""
        },
    ));
    nginx
        .upstream()
        .reply_with(|_| after_early_hints("201 Created\r\nContent-Length: 4\r\n\r\ndone").held());
    for way in WAYS {
        let request = order_by(way, "/", "k");
        leave(&nginx, way, &request, || {
            nginx.upstream().wait_until_holding(1)
        });
        catch_up(&nginx, &request);
        nginx.upstream().release();
        let replay = retry(&nginx, &request);
        assert_eq!(
            (replay.status, replay.text(), is_replay(&replay)),
            (201, "done", true),
            "{way}"
        );
    }
    assert_eq!(nginx.upstream().count(), WAYS.len());
}

#[test]
fn the_status_after_early_hints_decides() {
    let nginx = Nginx::start(gateway(
        "",
        "location /next { internal; proxy_pass http://%upstream%; }",
    ));
    nginx
        .upstream()
        .reply_with(|request| match request.path.as_str() {
            "/denied" => after_early_hints("401 Unauthorized\r\nContent-Length: 0\r\n\r\n"),
            "/sent-on" => after_early_hints("200 OK\r\nX-Accel-Redirect: /next\r\n\r\n"),
            _ => Reply::ok(),
        });
    assert_eq!(nginx.statuses(order_at("/denied", "a"), 2), [401, 401]);
    let [first, replay] = [(); 2].map(|()| nginx.send(order_at("/sent-on", "b")));
    assert_replays(&replay, &first);
    assert_eq!(nginx.upstream().count(), 4);
}

#[test]
fn a_client_that_leaves_in_the_middle_of_the_answer_does_not_cut_the_call() {
    for mode in PROXY_MODES
        .into_iter()
        .chain(["proxy_max_temp_file_size 0;"])
    {
        for (max_response, is_kept) in [("1m", true), ("1k", false)] {
            let upstream = ByHand::new();
            let config =
                gateway(&format!("max_response={max_response}"), mode).replace(":1m", ":4m");
            let nginx = Nginx::start(upstream.behind(&config));
            for way in WAYS {
                let (request, body) = (order_by(way, "/", "k"), pattern(900_000));
                let mut call = leave(&nginx, way, &request, || {
                    let mut call = upstream.accept();
                    call.write_all(b"HTTP/1.1 201 Created\r\nContent-Length: 900000\r\n\r\n")
                        .unwrap();
                    // More than an HTTP/2 client's window, so that some of it waits in nginx.
                    call.write_all(&body[..80_000]).unwrap();
                    catch_up(&nginx, &request);
                    call
                });
                call.write_all(&body[80_000..899_999]).unwrap();
                catch_up(&nginx, &request);
                call.write_all(&body[899_999..]).unwrap();
                let replay = retry(&nginx, &request);
                assert!(is_replay(&replay) && replay.status == 201, "{way}, {mode}");
                assert!(
                    replay.body == if is_kept { body } else { Vec::new() },
                    "{way}, {mode}"
                );
            }
        }
    }
}

#[test]
fn a_client_that_has_stopped_reading_does_not_hold_the_record_up() {
    for mode in PROXY_MODES {
        let nginx = Nginx::start(gateway("max_response=1m", mode).replace(":1m", ":4m"));
        nginx
            .upstream()
            .reply_with(|_| Reply::status(201).body(pattern(500_000)).held());
        let connection = nginx.connect_http2();
        let unread = connection.begin(order("k"));
        nginx.upstream().wait_until_holding(1);
        nginx.upstream().release();
        let replay = retry(&nginx, &order("k"));
        assert_replays(&replay, &unread.response());
    }
}

#[test]
fn the_call_also_survives_in_the_location_that_an_error_page_leads_to() {
    let closed = Port::reserve();
    let config = "limit_id_key $caller authorization;
         limit_id_idempotency_zone $caller zone=orders:1m;
         server {
             %listen%;
             location / {
                 limit_id_idempotency zone=orders;
                 error_page 502 = @backup;
                 proxy_pass http://%closed%;
             }
             location @backup { proxy_pass http://%upstream%; }
         }";
    let nginx = shop(config.replace("%closed%", &closed.address().to_string()));
    let request = order_at("/hold", "k");
    drop(nginx.begin_held(&request));
    catch_up(&nginx, &request);
    nginx.upstream().release();
    assert!(is_replay(&retry(&nginx, &request)));
}

#[test]
fn a_client_that_leaves_during_its_upload_takes_no_key() {
    let nginx = shop(gateway("", ""));
    let bytes = order("k").to_bytes();
    nginx.connect().write(&bytes[..bytes.len() - 1]);
    assert_eq!(nginx.send(order("k")).json()["order"], 1);
}

#[test]
fn a_client_that_times_out_does_not_cut_the_call() {
    for mode in ["proxy_buffering off;", "proxy_max_temp_file_size 0;", ""] {
        let upstream = ByHand::new();
        let nginx =
            Nginx::start(upstream.behind(&gateway("", &format!("send_timeout 200ms; {mode}"))));
        for protocol in ["1", "2"] {
            let (request, http2) = (order(protocol), nginx.connect_http2());
            let _unread = if protocol == "1" {
                Ok(nginx.begin(&request))
            } else {
                Err(http2.begin(&request))
            };
            let mut call = upstream.accept();
            // More than the sockets on the way can hold.
            write!(
                call,
                "HTTP/1.1 201 Created\r\nContent-Length: {}\r\n\r\n",
                24 << 20
            )
            .unwrap();
            call.write_all(&vec![0; 24 << 20]).unwrap();
            let replay = retry(&nginx, &request);
            assert_eq!(
                (replay.status, replay.header("Idempotent-Body-Omitted")),
                (201, Some("true")),
                "{mode}"
            );
        }
    }
}

#[test]
fn a_client_that_leaves_while_a_rate_limit_delays_it_takes_no_key() {
    let zone = "limit_id_zone $arg_slow zone=slow:64k rate=1r/d after_auth;";
    let nginx = shop(zone.to_owned() + &gateway("", "limit_id zone=slow burst=1;"));
    assert_eq!(nginx.status("/?slow=1"), 201);
    let delayed = nginx.begin(order_at("/orders?slow=1", "k"));
    nginx.wait_for_log("delaying request");
    drop(delayed);
    assert_eq!(nginx.send(order("k")).json()["order"], 2);
}

#[test]
fn a_client_that_leaves_much_of_the_answer_in_a_temporary_file_gets_the_replay() {
    let upstream = ByHand::new();
    let nginx = Nginx::start(upstream.behind(&gateway("", "")));
    for way in WAYS {
        let request = order_by(way, "/", "k");
        let mut call = leave(&nginx, way, &request, || {
            let mut call = upstream.accept();
            write!(
                call,
                "HTTP/1.1 201 Created\r\nContent-Length: {}\r\n\r\n",
                (24 << 20) + 1
            )
            .unwrap();
            call.write_all(&vec![0; 24 << 20]).unwrap();
            call
        });
        catch_up(&nginx, &request);
        call.write_all(b"!").unwrap();
        assert_eq!(
            retry(&nginx, &request).header("Idempotent-Body-Omitted"),
            Some("true"),
            "{way}"
        );
    }
}

#[test]
fn a_response_that_breaks_off_after_its_client_has_left_ends_the_request() {
    let application = ByHand::new();
    let mut nginx = Nginx::start(application.behind(&gateway("", "")));
    for (ended, way) in (1..).zip(WAYS) {
        let call = leave(&nginx, way, &order(way), || {
            let mut call = application.accept();
            call.write_all(b"HTTP/1.1 200 OK\r\nContent-Length: 99999999\r\n\r\n")
                .unwrap();
            // More than the client's socket takes.
            call.write_all(&vec![b'a'; 12 << 20]).unwrap();
            call
        });
        catch_up(&nginx, &order(way));
        drop(call);
        limit_id_tests::wait_until("the request to end", || {
            nginx
                .error_log()
                .text()
                .matches("outcome is unknown")
                .count()
                == ended
        });
    }
    // A request that never ended would hold this up.
    nginx.stop();
}

#[test]
fn an_include_that_an_http2_client_never_takes_does_not_hold_up_the_call() {
    let application = ByHand::new();
    let lines = "ssi on; ssi_types *; proxy_max_temp_file_size 0; location /large { root .; }";
    let config = application.behind(&gateway("max_response=1m", lines).replace(":1m", ":4m"));
    let nginx = Config::new(config)
        .file("large", "i".repeat(4 << 20))
        .start();
    for way in &WAYS[1..] {
        let mut call = leave(&nginx, way, &order(way), || {
            let mut call = application.accept();
            call.write_all(b"HTTP/1.1 200 OK\r\nContent-Type: text/plain\r\n\r\n<!--#include virtual=\"/large\" -->")
                .unwrap();
            call.write_all(&[b'a'; 9000]).unwrap();
            catch_up(&nginx, &order(way));
            call
        });
        call.write_all(&vec![b'b'; 300_000]).unwrap();
        drop(call);
        assert!(is_replay(&retry(&nginx, &order(way))), "{way}");
    }
}

#[test]
fn a_client_that_resets_its_stream_does_not_skip_a_delay() {
    let lines =
        "location /next { internal; limit_id zone=slow burst=9; proxy_pass http://%upstream%; }";
    let mut nginx = Nginx::start(format!(
        "limit_id_zone all zone=slow:64k rate=1r/m; {}",
        gateway("", lines)
    ));
    let redirect = Reply::ok().header("X-Accel-Redirect", "/next");
    nginx.upstream().reply_with(move |request| {
        if request.path == "/next" {
            Reply::ok()
        } else {
            redirect.clone()
        }
    });
    assert_eq!(nginx.status(order("first")), 200);
    leave(&nginx, "reset the stream", &order("second"), || {
        nginx.wait_for_log("delaying request")
    });
    catch_up(&nginx, &order("second"));
    catch_up(&nginx, &order("second"));
    assert_eq!(
        nginx
            .upstream()
            .requests()
            .iter()
            .filter(|request| request.path == "/next")
            .count(),
        1
    );
    nginx.kill();
}
