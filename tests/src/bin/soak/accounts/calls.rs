//! Calls to a model. Its clients may leave, so here the provider keeps the bill.

use std::net::SocketAddr;

use fastrand::Rng;
use limit_id_tests::{Connection, Received, Reply, body};
use serde_json::json;

/// Each is a way for a call to go.
const COURSES: [&str; 7] = [
    "whole",
    "streamed",
    "refused",
    "overloaded",
    "dropped",
    "left",
    "cancelled",
];
/// The output that a stream has stated before it breaks off. A cancelled one has that cap too.
const FIRST_OUTPUT: u64 = 1;

pub fn send(server: SocketAddr, zone: &str, key: u64, rng: &mut Rng) {
    let course = rng.choice(COURSES).unwrap();
    let cap = if course == "cancelled" {
        FIRST_OUTPUT
    } else {
        rng.u64(1..2000)
    };
    let is_stream = !matches!(course, "whole" | "left");
    let call = json!({"model": "m", "max_tokens": cap, "stream": is_stream});
    let work = if rng.u8(..16) == 0 {
        rng.u16(..1000)
    } else {
        rng.u16(..40)
    };
    let request = body::json(&format!("/{zone}/messages?who={key}"), call.to_string())
        .header("X-Account", &format!("{zone} {key}"))
        .header("X-Course", course)
        .header("X-Input", &rng.u64(1..500).to_string())
        .header("X-Work", &work.to_string());
    let mut connection = Connection::open(server);
    match course {
        "left" => {
            connection.begin(request);
            std::thread::sleep(std::time::Duration::from_millis(rng.u64(..20)));
        }
        "cancelled" => {
            connection.begin(request);
            let status = connection.try_read_through("\r\n");
            if status.is_ok_and(|it| it.contains(" 200 ")) {
                connection.read_through("message_start");
            }
        }
        _ => drop(connection.try_send(request)),
    }
}

/// With what the call must pay.
pub fn answer(request: &Received) -> (Reply, u64) {
    let input: u64 = request.headers.get("X-Input").unwrap().parse().unwrap();
    let usage = |output: u64| json!({"input_tokens": input, "output_tokens": output});
    let event = |data| format!("data: {data}\n\n");
    let start = event(json!({"type": "message_start", "message": {"usage": usage(FIRST_OUTPUT)}}));
    let end = |output| {
        let delta = json!({"stop_reason": "end_turn"});
        event(json!({"type": "message_delta", "delta": delta, "usage": usage(output)}))
    };
    let stream = |text: String| {
        Reply::ok()
            .header("Content-Type", "text/event-stream")
            .body(text)
    };
    match request.headers.get("X-Course").unwrap() {
        "whole" | "left" => (
            Reply::ok().body(json!({"usage": usage(7)}).to_string()),
            input + 7,
        ),
        "streamed" => (stream(start + &end(7)), input + 7),
        "refused" => (Reply::status(529), 0),
        "overloaded" => {
            let error = json!({"type": "error", "error": {"type": "overloaded_error"}});
            (stream(event(error)), 0)
        }
        "dropped" => {
            let head = "HTTP/1.1 200 OK\r\nContent-Length: 9999\r\n\r\n";
            (Reply::raw(format!("{head}{start}")), input + FIRST_OUTPUT)
        }
        _ => {
            let reply = stream(start + &end(FIRST_OUTPUT));
            (reply.held_before("data: {\"delta"), input + FIRST_OUTPUT)
        }
    }
}
