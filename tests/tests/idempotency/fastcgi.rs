//! A FastCGI application.

use std::io::Write;
use std::net::TcpStream;

use limit_id_tests::Nginx;

use super::by_hand::ByHand;
use super::*;

const END_REQUEST: u8 = 3;
const STDIN: u8 = 5;
const STDOUT: u8 = 6;
const MODES: [&str; 3] = ["", "fastcgi_buffering off;", "fastcgi_keep_conn on;"];
const HEAD: &str = "Status: 201 Created\r\nContent-Type: text/plain\r\nLocation: /orders/1\r\n";

fn record(kind: u8, content: &[u8]) -> Vec<u8> {
    let [high, low] = (content.len() as u16).to_be_bytes();
    [&[1, kind, 0, 1, high, low, 0, 0], content].concat()
}

fn start(mode: &str) -> (Nginx, ByHand) {
    let application = ByHand::new();
    let nginx = Nginx::start(application.behind(&format!(
        "limit_id_key $caller authorization;
         limit_id_idempotency_zone $caller zone=orders:1m;
         server {{
             %listen%;
             limit_id_idempotency zone=orders;
             location / {{ try_files $uri /index.php; }}
             location = /index.php {{ fastcgi_pass %upstream%; {mode} }}
         }}"
    )));
    (nginx, application)
}

fn print(application: &ByHand, output: &str) -> TcpStream {
    let mut call = application.accept_until(&record(STDIN, b""));
    call.write_all(&record(STDOUT, output.as_bytes())).unwrap();
    call
}

fn end(mut call: TcpStream) {
    call.write_all(&[record(STDOUT, b""), record(END_REQUEST, &[0; 8])].concat())
        .unwrap();
}

#[test]
fn a_response_is_replayed_whether_or_not_the_client_waited() {
    for mode in MODES {
        let (nginx, application) = start(mode);
        for (key, rest) in [
            ("a", "\r\nmade"),
            ("b", "Content-Length: 4\r\n\r\nmade"),
            ("c", "\r\n"),
        ] {
            let mut client = nginx.begin(order(key));
            end(print(&application, &format!("{HEAD}{rest}")));
            let first = client.response();
            assert_eq!(
                (first.status, first.text()),
                (201, rest.rsplit('\n').next().unwrap())
            );
            assert_replays(&nginx.send(order(key)), &first);
        }
        let client = nginx.begin(order("left"));
        let mut call = application.accept_until(&record(STDIN, b""));
        drop(client);
        assert_eq!(nginx.status(order("left")), 409);
        call.write_all(&record(STDOUT, format!("{HEAD}\r\nmade").as_bytes()))
            .unwrap();
        end(call);
        assert_eq!(retry(&nginx, &order("left")).text(), "made");
    }
}

#[test]
fn an_application_that_dies_half_way_is_not_replayed() {
    for mode in MODES {
        let (nginx, application) = start(mode);
        let mut client = nginx.begin(order("k"));
        drop(print(&application, &format!("{HEAD}\r\nhalf")));
        // nginx itself may take the closed connection for the end.
        let _ = client.try_response();
        assert_eq!(nginx.status(order("k")), 409, "{mode}");
    }
}
