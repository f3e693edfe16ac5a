use std::net::Ipv4Addr;

use crate::Headers;
use crate::message::encode;

/// A request to send. Its path and headers go out exactly as given.
#[derive(Clone, Debug)]
pub struct Request {
    pub(crate) method: String,
    pub(crate) path: String,
    pub(crate) headers: Headers,
    pub(crate) body: Option<Vec<u8>>,
    pub(crate) source: Ipv4Addr,
    pub(crate) chunk_size: Option<usize>,
}

impl Request {
    pub fn new(method: &str, path: &str) -> Self {
        Self {
            method: method.to_owned(),
            path: path.to_owned(),
            headers: Headers::default(),
            body: None,
            source: Ipv4Addr::LOCALHOST,
            chunk_size: None,
        }
    }

    pub fn get(path: &str) -> Self {
        Self::new("GET", path)
    }

    pub fn post(path: &str, body: impl Into<Vec<u8>>) -> Self {
        Self::new("POST", path).body(body)
    }

    /// The opening handshake of a WebSocket.
    pub fn websocket(path: &str) -> Self {
        Self::get(path)
            .header("Connection", "Upgrade")
            .header("Upgrade", "websocket")
            .header("Sec-WebSocket-Version", "13")
            .header("Sec-WebSocket-Key", "AAAAAAAAAAAAAAAAAAAAAA==")
    }

    /// Adds a field, also when one of that name is there already.
    pub fn header(mut self, name: &str, value: &str) -> Self {
        self.headers.push(name, value);
        self
    }

    pub fn bearer(self, token: &str) -> Self {
        self.header("Authorization", &format!("Bearer {token}"))
    }

    pub fn body(mut self, body: impl Into<Vec<u8>>) -> Self {
        self.body = Some(body.into());
        self
    }

    /// Sends the body in chunks of `size` bytes.
    pub fn chunked(mut self, size: usize) -> Self {
        self.chunk_size = Some(size);
        self
    }

    /// The client's address, in 127.0.0.0/8, when the request opens a connection of its own.
    pub fn from_address(mut self, address: &str) -> Self {
        self.source = address.parse().unwrap();
        self
    }

    pub fn to_bytes(&self) -> Vec<u8> {
        let mut headers = self.headers.clone();
        if headers.all("Host").is_empty() {
            headers.push("Host", "localhost");
        }
        let line = format!("{} {} HTTP/1.1", self.method, self.path);
        encode(&line, &headers, self.body.as_deref(), self.chunk_size)
    }
}

impl From<&str> for Request {
    fn from(path: &str) -> Self {
        Self::get(path)
    }
}

impl From<String> for Request {
    fn from(path: String) -> Self {
        Self::get(&path)
    }
}

impl From<&Request> for Request {
    fn from(request: &Request) -> Self {
        request.clone()
    }
}
