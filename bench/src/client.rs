//! A keep-alive HTTP client that reads only statuses, quick enough to send millions of requests.

use std::io::{self, BufRead, BufReader, BufWriter, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::thread;

use limit_id_tests::PATIENCE;

use crate::Result;

const BUFFER_SIZE: usize = 1 << 16;

/// Requests for a sending thread to produce.
pub trait Requests: ExactSizeIterator<Item = String> + Send + 'static {}

impl<T: ExactSizeIterator<Item = String> + Send + 'static> Requests for T {}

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
            stream: BufReader::with_capacity(BUFFER_SIZE, stream),
        })
    }

    pub fn send(&mut self, requests: &str) -> Result<()> {
        Ok(self.stream.get_mut().write_all(requests.as_bytes())?)
    }

    pub fn receive(&mut self) -> Result<Outcome> {
        Ok(self.receive_with_length()?.0)
    }

    /// Also gives the body's length.
    pub fn receive_with_length(&mut self) -> Result<(Outcome, u64)> {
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
        Ok((outcome, body_length))
    }

    /// Pipelines the requests, and counts those that pass.
    pub fn count_passed(&mut self, requests: impl Requests) -> Result<usize> {
        let count = requests.len();
        let mut writer = BufWriter::with_capacity(BUFFER_SIZE, self.stream.get_ref().try_clone()?);
        let sender = thread::spawn(move || {
            for request in requests {
                writer.write_all(request.as_bytes())?;
            }
            writer.flush()
        });
        let mut passed = 0;
        for _ in 0..count {
            passed += usize::from(self.receive()? == Outcome::Passed);
        }
        sender.join().map_err(|_| "the sender panicked")??;
        Ok(passed)
    }

    /// Pipelines requests that the measurement needs to pass.
    pub fn pass_all(&mut self, requests: impl Requests) -> Result<()> {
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
