//! The upstream: it enters each request in the ledger, and answers as the ticket says.

use std::thread;
use std::time::Duration;

use limit_id_tests::{Received, Reply};
use serde_json::json;

use crate::ledger::{Arrival, MILLISECOND, SharedLedger, now};

pub fn serve(ledger: &SharedLedger, request: &Received) -> Reply {
    let arrived = now();
    let header = |name| request.headers.get(name).unwrap();
    if request.path == "/auth" {
        return Reply::ok().header("X-User", header("X-Who"));
    }
    // Without their points, `$msec` and `$request_time` are milliseconds.
    let served: Vec<u64> = header("X-Served")
        .split(' ')
        .map(|word| word.replace('.', "").parse().unwrap())
        .collect();
    let [worker, generation, proxied_at, age] = served[..] else {
        panic!("X-Served is {served:?}")
    };
    let number = header("X-Ticket").parse().unwrap();
    let ticket = ledger.lock().tickets[number];
    ledger.lock().arrivals.push(Arrival {
        ticket: number,
        worker: worker as u32,
        generation: generation as usize,
        began: (proxied_at - age) * MILLISECOND,
        arrived,
        worked_until: now() + ticket.work_millis * MILLISECOND,
    });
    thread::sleep(Duration::from_millis(ticket.work_millis));
    if request.path.ends_with("/completions") {
        let usage = json!({ "choices": [], "usage": { "prompt_tokens": 1, "completion_tokens": ticket.settled } });
        let events = format!("id: {number}\n\ndata: {usage}\n\ndata: [DONE]\n\n");
        return Reply::status(ticket.status)
            .header("Content-Type", "text/event-stream")
            .body(events);
    }
    Reply::status(ticket.status)
        .header("X-Settle", &ticket.settled.to_string())
        .body(number.to_string())
}
