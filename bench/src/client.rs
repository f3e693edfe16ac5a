//! A keep-alive HTTP client that reads only statuses, quick enough to send millions of requests.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpStream};

use limit_id_tests::PATIENCE;

use crate::Result;

/// Requests in flight on a connection. A batch fits the socket buffers, so writing never
/// waits for a server that is itself waiting for us to read.
pub const BATCH: usize = 64;

/// A request whose bearer token is `length` bytes long, and differs for each `key`.
pub fn bearer_request(key: usize, length: usize) -> String {
    let padding = "k".repeat(length.saturating_sub(10));
    format!("GET / HTTP/1.1\r\nHost: bench\r\nAuthorization: Bearer {padding}{key:010}\r\n\r\n")
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Outcome {
    Passed,
    Refused,
}

pub struct Connection {
    stream: BufReader<TcpStream>,
}

impl Connection {
    pub fn open(address: SocketAddr) -> Result<Self> {
        let stream = TcpStream::connect(address)?;
        stream.set_nodelay(true)?;
        stream.set_read_timeout(Some(PATIENCE))?;
        Ok(Self {
            stream: BufReader::with_capacity(1 << 16, stream),
        })
    }

    pub fn send(&mut self, requests: &str) -> Result<()> {
        Ok(self.stream.get_mut().write_all(requests.as_bytes())?)
    }

    pub fn receive(&mut self) -> Result<Outcome> {
        let mut line = String::with_capacity(128);
        self.read_line(&mut line)?;
        let outcome = match line.split(' ').nth(1) {
            Some("200") => Outcome::Passed,
            Some("429" | "503") => Outcome::Refused,
            _ => return Err(format!("unexpected response {line:?}").into()),
        };
        let mut body_length = None;
        while line != "\r\n" {
            self.read_line(&mut line)?;
            if let Some(value) = line.strip_prefix("Content-Length:") {
                body_length = Some(value.trim().parse()?);
            }
        }
        let body_length = body_length.ok_or("a response has no Content-Length")?;
        io::copy(&mut self.stream.by_ref().take(body_length), &mut io::sink())?;
        Ok(outcome)
    }

    /// Pipelines the requests, and counts those that pass.
    pub fn count_passed(&mut self, mut requests: impl Iterator<Item = String>) -> Result<usize> {
        let mut passed = 0;
        loop {
            let batch: Vec<String> = requests.by_ref().take(BATCH).collect();
            if batch.is_empty() {
                return Ok(passed);
            }
            self.send(&batch.concat())?;
            for _ in &batch {
                passed += usize::from(self.receive()? == Outcome::Passed);
            }
        }
    }

    /// Pipelines requests that the measurement needs to pass.
    pub fn pass_all(&mut self, requests: impl ExactSizeIterator<Item = String>) -> Result<()> {
        let sent = requests.len();
        match self.count_passed(requests)? {
            passed if passed == sent => Ok(()),
            passed => Err(format!("{sent} requests should pass, but {passed} did").into()),
        }
    }

    fn read_line(&mut self, line: &mut String) -> Result<()> {
        line.clear();
        match self.stream.read_line(line)? {
            0 => Err("nginx closed the connection".into()),
            _ => Ok(()),
        }
    }
}
