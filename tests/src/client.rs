use std::io::{self, BufReader, Read, Write};
use std::net::{Ipv4Addr, SocketAddr, TcpStream};

use socket2::{Domain, Socket, Type};

use crate::message::{MAX_HEADERS, read_body, read_head};
use crate::{Headers, PATIENCE, Request, Response};

/// An HTTP/1.1 connection that stays open. Dropping it is a client that leaves.
pub struct Connection {
    stream: BufReader<TcpStream>,
    sent_head_request: bool,
}

impl Connection {
    pub fn open(server: SocketAddr) -> Self {
        Self::open_from(Ipv4Addr::LOCALHOST, server)
    }

    pub fn open_from(source: Ipv4Addr, server: SocketAddr) -> Self {
        let socket = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
        if source != Ipv4Addr::LOCALHOST {
            socket.bind(&SocketAddr::from((source, 0)).into()).unwrap();
        }
        socket.connect(&server.into()).unwrap();
        let stream = TcpStream::from(socket);
        stream.set_nodelay(true).unwrap();
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        stream.set_write_timeout(Some(PATIENCE)).unwrap();
        Self {
            stream: BufReader::new(stream),
            sent_head_request: false,
        }
    }

    pub fn send(&mut self, request: impl Into<Request>) -> Response {
        self.try_send(request).expect("no whole response came")
    }

    pub fn try_send(&mut self, request: impl Into<Request>) -> io::Result<Response> {
        self.try_begin(request.into())?;
        self.try_response()
    }

    /// Sends the requests one after another, and counts those answered with `status`.
    pub fn count_status<R: Into<Request>>(
        &mut self,
        status: u16,
        requests: impl IntoIterator<Item = R>,
    ) -> usize {
        let statuses = requests.into_iter().map(|r| self.send(r).status);
        statuses.filter(|&answer| answer == status).count()
    }

    /// Sends a request without waiting for the answer.
    pub fn begin(&mut self, request: impl Into<Request>) {
        self.try_begin(request.into()).unwrap();
    }

    fn try_begin(&mut self, request: Request) -> io::Result<()> {
        self.sent_head_request = request.method == "HEAD";
        self.try_write(&request.to_bytes())
    }

    /// The next response, which may be an interim one such as 100 or 101.
    #[track_caller]
    pub fn response(&mut self) -> Response {
        self.try_response().expect("no whole response came")
    }

    pub fn try_response(&mut self) -> io::Result<Response> {
        let head = read_head(&mut self.stream)?;
        let mut fields = [httparse::EMPTY_HEADER; MAX_HEADERS];
        let mut parsed = httparse::Response::new(&mut fields);
        parsed.parse(&head).map_err(io::Error::other)?;
        let status = parsed.code.unwrap();
        let headers = Headers::from_parsed(parsed.headers);
        let body = if self.sent_head_request || matches!(status, 100..200 | 204 | 304) {
            Vec::new()
        } else if let Some(body) = read_body(&mut self.stream, &headers)? {
            body
        } else {
            let mut until_close = Vec::new();
            self.stream.read_to_end(&mut until_close)?;
            until_close
        };
        Ok(Response {
            status,
            headers,
            body,
        })
    }

    pub fn write(&mut self, bytes: &[u8]) {
        self.try_write(bytes).unwrap();
    }

    pub fn try_write(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.stream.get_mut().write_all(bytes)
    }

    /// Raw bytes, up to and with this text.
    pub fn read_through(&mut self, text: &str) -> String {
        self.try_read_through(text).unwrap()
    }

    pub fn try_read_through(&mut self, text: &str) -> io::Result<String> {
        let (mut bytes, mut byte) = (Vec::new(), [0]);
        while !bytes.ends_with(text.as_bytes()) {
            self.stream.read_exact(&mut byte)?;
            bytes.extend(byte);
        }
        Ok(String::from_utf8(bytes).unwrap())
    }

    pub fn read(&mut self, length: usize) -> Vec<u8> {
        let mut bytes = vec![0; length];
        self.stream.read_exact(&mut bytes).unwrap();
        bytes
    }
}
