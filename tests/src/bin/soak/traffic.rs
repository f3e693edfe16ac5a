//! One feature's client. It sends volleys, so that the requests of a key race each other across
//! workers.

use std::io::ErrorKind;
use std::net::SocketAddr;
use std::thread;
use std::time::Duration;

use fastrand::Rng;
use limit_id_tests::{Connection, Http2, Nginx, Request, Response};

use crate::features::Feature;
use crate::ledger::{Arrival, Outcome, SharedLedger, Ticket, now};

const MAX_PAUSE_MILLIS: u64 = 500;
/// One client in so many leaves without its answer.
const LEAVER_ODDS: u8 = 10;

pub struct Client {
    pub feature: &'static Feature,
    ledger: SharedLedger,
    rng: Rng,
    server: SocketAddr,
    idle: Vec<Connection>,
    http2: Option<Http2>,
    volleys: u64,
}

struct Shot {
    ticket: usize,
    request: Request,
    leaves: bool,
}

impl Client {
    pub fn new(feature: &'static Feature, nginx: &Nginx, ledger: SharedLedger, rng: Rng) -> Self {
        let server = if feature.uses_http2 {
            nginx.http2_address()
        } else {
            nginx.address()
        };
        Self {
            feature,
            ledger,
            rng,
            server,
            idle: Vec::new(),
            http2: None,
            volleys: 0,
        }
    }

    pub fn send_until(&mut self, is_over: impl Fn() -> bool) {
        while !is_over() {
            self.send_volley(self.volleys / self.feature.volleys_per_key);
            self.volleys += 1;
            self.pause(MAX_PAUSE_MILLIS);
        }
    }

    /// Comes back with the latest keys, on new connections.
    pub fn send_again(&mut self) {
        self.idle.clear();
        let latest = self.volleys / self.feature.volleys_per_key;
        (latest.saturating_sub(2)..=latest).for_each(|key| self.send_volley(key));
    }

    fn send_volley(&mut self, key: u64) {
        let shots = (0..self.feature.volley)
            .map(|_| self.prepare(key))
            .collect();
        if self.feature.uses_http2 {
            self.send_over_http2(shots)
        } else {
            self.send_over_http1(shots)
        }
    }

    fn prepare(&mut self, key: u64) -> Shot {
        let mut ticket = Ticket::new(self.feature, key);
        let request = (self.feature.request)(&mut ticket, &mut self.rng);
        let mut ledger = self.ledger.lock();
        let number = ledger.tickets.len();
        ledger.tickets.push(ticket);
        ledger.steered.extend(ticket.steering.map(|_| number));
        let leaves = self.rng.u8(..LEAVER_ODDS) == 0;
        Shot {
            ticket: number,
            request: request.header("X-Ticket", &number.to_string()),
            leaves,
        }
    }

    fn send_over_http1(&mut self, shots: Vec<Shot>) {
        let mut sent = Vec::new();
        for shot in shots {
            let mut connection = self
                .idle
                .pop()
                .unwrap_or_else(|| Connection::open(self.server));
            let bytes = shot.request.to_bytes();
            let withheld = if shot.leaves {
                self.rng.usize(..3) / 2
            } else {
                0
            };
            // A failure shows when the answer is read.
            let _ = connection.try_write(&bytes[..bytes.len() - withheld]);
            sent.push((shot, connection));
        }
        self.pause(20);
        sent.extract_if(.., |(shot, _)| shot.leaves)
            .for_each(|(shot, _)| self.note(&shot, Outcome::Left));
        for (shot, mut connection) in sent {
            match connection.try_response() {
                Ok(response) => {
                    self.note_answer(&shot, &response);
                    self.idle.push(connection);
                }
                Err(error) if error.kind() == ErrorKind::WouldBlock => {
                    self.note(&shot, Outcome::TimedOut)
                }
                Err(_) => self.note(&shot, Outcome::Disconnected),
            }
        }
    }

    /// A stream that hangs makes the harness panic.
    fn send_over_http2(&mut self, shots: Vec<Shot>) {
        let connection = self
            .http2
            .take()
            .or_else(|| Http2::try_open(self.server).ok());
        let begin = |shot: &Shot| connection.as_ref()?.try_begin(&shot.request).ok();
        let mut sent: Vec<_> = shots.into_iter().map(|shot| (begin(&shot), shot)).collect();
        self.pause(20);
        for (stream, shot) in sent.extract_if(.., |(_, shot)| shot.leaves) {
            stream.into_iter().for_each(|stream| stream.reset());
            self.note(&shot, Outcome::Left);
        }
        let mut is_sound = true;
        for (stream, shot) in sent {
            match stream.and_then(|stream| stream.try_response().ok()) {
                Some(response) => self.note_answer(&shot, &response),
                None => {
                    is_sound = false;
                    self.note(&shot, Outcome::Disconnected);
                }
            }
        }
        self.http2 = connection.filter(|_| is_sound);
    }

    fn note_answer(&self, shot: &Shot, response: &Response) {
        let (status, at) = (response.status, now());
        let author = response
            .text()
            .trim_start_matches("id: ")
            .lines()
            .next()
            .and_then(|line| line.parse().ok());
        self.note(shot, Outcome::Answered { status, author, at });
        // Where there is no upstream, the client is the witness.
        if status == 200 && !self.feature.is_proxied() {
            self.ledger.lock().arrivals.push(Arrival {
                ticket: shot.ticket,
                arrived: at,
                ..Arrival::default()
            });
        }
    }

    fn note(&self, shot: &Shot, outcome: Outcome) {
        self.ledger.lock().tickets[shot.ticket].outcome = outcome;
    }

    fn pause(&mut self, max_millis: u64) {
        thread::sleep(Duration::from_millis(self.rng.u64(..max_millis)));
    }
}
