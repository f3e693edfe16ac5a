use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::io::{BufRead, BufReader, Write};
use std::net::{Ipv4Addr, SocketAddr};
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{Receiver, channel};
use std::thread;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

use crate::{Headers, PATIENCE, Request, Response, repository_root};

/// An HTTP/3 connection, which aioquic makes in `tests/clients/http3.py`. Dropping it closes the
/// connection.
pub struct Http3 {
    client: Child,
    answers: Receiver<Value>,
    /// Answers that came while another was awaited.
    unclaimed: RefCell<HashMap<u64, Value>>,
    streams: Cell<u64>,
}

impl Http3 {
    /// `authority` is the file of the certificate to trust.
    pub fn open(source: Ipv4Addr, server: SocketAddr, authority: &Path) -> Self {
        let mut client = Command::new(repository_root().join("target/python/bin/python"))
            .arg(repository_root().join("tests/clients/http3.py"))
            .args([
                source.to_string(),
                server.ip().to_string(),
                server.port().to_string(),
            ])
            .arg(authority)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .expect("target/python is missing: scripts/test installs it");
        let (lines, (sender, answers)) = (
            BufReader::new(client.stdout.take().unwrap()).lines(),
            channel(),
        );
        thread::spawn(move || {
            lines
                .map(|line| serde_json::from_str(&line.unwrap()).unwrap())
                .try_for_each(|answer| sender.send(answer))
        });
        let connection = Self {
            client,
            answers,
            unclaimed: RefCell::default(),
            streams: Cell::new(0),
        };
        assert_eq!(connection.next_answer()["protocol"], "h3");
        connection
    }

    #[track_caller]
    pub fn send(&self, request: impl Into<Request>) -> Response {
        self.begin(request).response()
    }

    /// Sends the request `count` times, one after another.
    pub fn statuses(&self, request: impl Into<Request>, count: usize) -> Vec<u16> {
        let request = request.into();
        (0..count).map(|_| self.send(&request).status).collect()
    }

    /// Opens a stream without waiting for the answer. A chunked body goes in several frames, with
    /// no `Content-Length`.
    pub fn begin(&self, request: impl Into<Request>) -> Http3Stream<'_> {
        let mut request = request.into();
        let Some(body) = request.body.take() else {
            return self.open_stream(&request, true);
        };
        if request.chunk_size.is_none() {
            request
                .headers
                .push("Content-Length", &body.len().to_string());
        }
        let stream = self.open_stream(&request, false);
        let mut parts: Vec<_> = body
            .chunks(request.chunk_size.unwrap_or(usize::MAX))
            .collect();
        let last = parts.pop().unwrap_or_default();
        parts.into_iter().for_each(|part| stream.upload(part));
        stream.finish_upload(last);
        stream
    }

    /// Sends only the head, and leaves the body to [`Http3Stream::upload`].
    pub fn begin_upload(&self, request: impl Into<Request>) -> Http3Stream<'_> {
        self.open_stream(&request.into(), false)
    }

    fn open_stream(&self, request: &Request, is_whole: bool) -> Http3Stream<'_> {
        let mut headers = vec![
            (":method", request.method.as_str()),
            (":scheme", "https"),
            (":authority", "localhost"),
            (":path", request.path.as_str()),
        ];
        headers.extend(
            request
                .headers
                .0
                .iter()
                .map(|(name, value)| (name.as_str(), value.as_str())),
        );
        let stream = Http3Stream {
            connection: self,
            number: self.streams.replace(self.streams.get() + 1),
        };
        stream.command(json!({"headers": headers, "end": is_whole}));
        stream
    }

    #[track_caller]
    fn next_answer(&self) -> Value {
        self.answers
            .recv_timeout(PATIENCE)
            .expect("no answer came over HTTP/3")
    }
}

impl Drop for Http3 {
    fn drop(&mut self) {
        // Waiting closes its input, on which it tells nginx and ends.
        self.client.wait().unwrap();
    }
}

/// One request in flight on an [`Http3`] connection.
pub struct Http3Stream<'a> {
    connection: &'a Http3,
    number: u64,
}

impl Http3Stream<'_> {
    pub fn upload(&self, part: &[u8]) {
        self.command(json!({"data": BASE64_STANDARD.encode(part)}));
    }

    pub fn finish_upload(&self, part: &[u8]) {
        self.command(json!({"data": BASE64_STANDARD.encode(part), "end": true}));
    }

    /// The client gives up on this request, and keeps the connection.
    pub fn cancel(self) {
        self.command(json!({"cancel": true}));
    }

    #[track_caller]
    pub fn response(self) -> Response {
        let mut unclaimed = self.connection.unclaimed.borrow_mut();
        while !unclaimed.contains_key(&self.number) {
            let answer = self.connection.next_answer();
            unclaimed.insert(answer["stream"].as_u64().unwrap(), answer);
        }
        let mut answer = unclaimed.remove(&self.number).unwrap();
        assert!(
            answer["error"].is_null(),
            "no whole response came: {}",
            answer["error"]
        );
        let mut headers = Headers(serde_json::from_value(answer["headers"].take()).unwrap());
        let status = headers.get(":status").unwrap().parse().unwrap();
        headers.0.retain(|(name, _)| name != ":status");
        Response {
            status,
            headers,
            body: BASE64_STANDARD
                .decode(answer["body"].as_str().unwrap())
                .unwrap(),
        }
    }

    fn command(&self, mut command: Value) {
        command["stream"] = self.number.into();
        let mut input = self.connection.client.stdin.as_ref().unwrap();
        input
            .write_all(format!("{command}\n").as_bytes())
            .expect("the HTTP/3 client has ended");
    }
}
