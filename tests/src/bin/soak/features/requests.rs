//! How each feature's requests are made, and what that notes on their tickets.

use fastrand::Rng;
use limit_id_tests::{Request, body, token};
use serde_json::json;

use crate::ledger::{Steering, Ticket};

pub fn plain(ticket: &mut Ticket, _: &mut Rng) -> Request {
    Request::get(&ticket.path()).header("X-Who", &ticket.who())
}

pub fn slow(ticket: &mut Ticket, rng: &mut Rng) -> Request {
    ticket.work_millis = rng.u64(10..150);
    plain(ticket, rng)
}

pub fn on_some_plan(ticket: &mut Ticket, rng: &mut Rng) -> Request {
    if rng.bool() {
        return plain(ticket, rng);
    }
    ticket.limit = Some(16);
    plain(ticket, rng).header("X-Plan", "paid")
}

pub fn failing_at_times(ticket: &mut Ticket, rng: &mut Rng) -> Request {
    if rng.u8(..5) == 0 {
        (ticket.status, ticket.weight) = (500, 0);
    }
    plain(ticket, rng)
}

/// A settlement may overdraw, so only what was both reserved and settled counts against the limit.
pub fn costly(ticket: &mut Ticket, rng: &mut Rng) -> Request {
    let (cost, settled) = (rng.u64(1..=5), rng.u64(1..=5));
    (ticket.settled, ticket.weight) = (settled, cost.min(settled));
    failing_at_times(ticket, rng).header("X-Cost", &cost.to_string())
}

pub fn to_one_mailbox(ticket: &mut Ticket, rng: &mut Rng) -> Request {
    let (path, who) = (ticket.path(), ticket.who());
    // Some bodies are large enough to go to a file.
    let padding = "x".repeat(if rng.u8(..8) == 0 { 40_000 } else { 10 });
    match rng.u8(..3) {
        0 => body::json(
            &path,
            json!({ "note": padding, "email": format!("{who}+tag@example.com") }).to_string(),
        ),
        1 => body::form(&path, format!("note={padding}&email={who}%40EXAMPLE.com")).chunked(1000),
        _ => body::multipart(
            &path,
            &[
                ("note", &padding),
                ("email", &format!("Name <{who}@example.com>")),
            ],
        ),
    }
}

pub fn with_some_token(ticket: &mut Ticket, rng: &mut Rng) -> Request {
    Request::get(&ticket.path()).bearer(&token::signed(
        &json!({ "iss": "file", "aud": "api", "sub": ticket.who(), "jti": rng.u8(..4) }),
    ))
}

/// Invented tokens share the next source's budget. The real one adds its own, once it is confirmed.
pub fn real_or_invented(ticket: &mut Ticket, rng: &mut Rng) -> Request {
    if rng.bool() {
        ticket.status = 401;
        return plain(ticket, rng).bearer(&format!("invented-{}", rng.u64(..)));
    }
    ticket.limit = Some(6 + 6);
    plain(ticket, rng).bearer(&ticket.who())
}

pub fn scrape(ticket: &mut Ticket, rng: &mut Rng) -> Request {
    match rng.u8(..4) {
        0 => Request::get("/api/"),
        1 => Request::get("/api/metrics"),
        2 => Request::get("/api/zones"),
        _ => Request::post("/api/zones/quota/lookup", ticket.who()),
    }
}

/// Half are retries of one of the 100 orders before.
pub fn order(ticket: &mut Ticket, rng: &mut Rng) -> Request {
    if rng.bool() {
        ticket.key -= rng.u64(..=ticket.key.min(100));
    }
    ticket.work_millis = rng.u64(..100);
    let who = ticket.who();
    Request::post(&ticket.path(), format!("order of {who}"))
        .header("X-Who", &who)
        .header("Idempotency-Key", &who)
}

pub fn with_issued_token(ticket: &mut Ticket, rng: &mut Rng) -> Request {
    Request::get(&ticket.path()).bearer(&token::issued(
        &json!({ "iss": "url", "aud": "api", "sub": ticket.who(), "jti": rng.u8(..4) }),
    ))
}

/// As [`costly`], with the output cap for the cost and the stated usage for the settlement.
pub fn to_a_model(ticket: &mut Ticket, rng: &mut Rng) -> Request {
    let cap = rng.u64(1..=5);
    ticket.settled = rng.u64(1..=5);
    ticket.weight = cap.min(ticket.settled);
    failing_at_times(ticket, rng);
    let call = json!({ "model": "m", "max_tokens": cap, "stream": true, "messages": [] });
    body::json(&(ticket.path() + "chat/completions"), call.to_string())
        .header("X-Who", &ticket.who())
}

/// Now and then the operator lists the keys, gives this one credit, or blocks it.
pub fn steered(ticket: &mut Ticket, rng: &mut Rng) -> Request {
    let keys = format!("/steer/zones/{}/keys", ticket.feature.name);
    let key = format!("{keys}/user:{}", ticket.who());
    let (steering, request) = match rng.u8(..32) {
        0 => (
            Steering::Block,
            Request::new("PUT", &(key + "/override")).body(r#"{"limit": "blocked"}"#),
        ),
        1 | 2 => (
            Steering::Credit,
            Request::post(&(key + "/credit"), r#"{"amount": 1}"#),
        ),
        3 => (Steering::List, Request::get(&(keys + "?limit=5"))),
        _ => return plain(ticket, rng),
    };
    ticket.steering = Some(steering);
    request
}
