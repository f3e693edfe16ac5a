//! An upstream whose every byte the test writes, at the moment it chooses.

use std::io::Read;
use std::net::{SocketAddr, TcpListener, TcpStream};

use limit_id_tests::{PATIENCE, wait_for};

pub struct ByHand(TcpListener);

impl ByHand {
    pub fn new() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        listener.set_nonblocking(true).unwrap();
        Self(listener)
    }

    pub fn address(&self) -> SocketAddr {
        self.0.local_addr().unwrap()
    }

    /// Puts this upstream in the place of the harness's.
    pub fn behind(&self, config: &str) -> String {
        config.replace("%upstream%", &self.address().to_string())
    }

    /// The next call, read up to and including `end`.
    pub fn accept_until(&self, end: &[u8]) -> TcpStream {
        let (mut stream, _) = wait_for("a call to the upstream", || self.0.accept().ok());
        stream.set_nonblocking(false).unwrap();
        stream.set_nodelay(true).unwrap();
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        stream.set_write_timeout(Some(PATIENCE)).unwrap();
        let (mut request, mut byte) = (Vec::new(), [0]);
        while !request.ends_with(end) {
            stream.read_exact(&mut byte).unwrap();
            request.extend(byte);
        }
        stream
    }

    /// The next HTTP request, which must have the JSON body of an order.
    pub fn accept(&self) -> TcpStream {
        self.accept_until(b"\"}")
    }
}
