use std::io::{self, BufReader, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::{Arc, Condvar, Mutex, MutexGuard};
use std::thread;

use crate::message::{MAX_HEADERS, encode, read_body, read_head};
use crate::{Headers, wait_until};

/// A request as the upstream got it.
#[derive(Clone, Debug)]
pub struct Received {
    pub method: String,
    /// With the query.
    pub path: String,
    pub headers: Headers,
    pub body: Vec<u8>,
}

/// What the upstream does with a request.
#[derive(Clone)]
pub struct Reply {
    status: u16,
    headers: Headers,
    body: Vec<u8>,
    chunk_size: Option<usize>,
    raw: Option<Vec<u8>>,
    /// Before which of its bytes it waits.
    held_before: Option<&'static str>,
}

impl Reply {
    pub fn status(status: u16) -> Self {
        Self {
            status,
            headers: Headers::default(),
            body: Vec::new(),
            chunk_size: None,
            raw: None,
            held_before: None,
        }
    }

    pub fn ok() -> Self {
        Self::status(200).body("ok")
    }

    /// Accepts a WebSocket upgrade, then echoes bytes until the other side closes.
    pub fn websocket() -> Self {
        Self::status(101)
            .header("Connection", "Upgrade")
            .header("Upgrade", "websocket")
    }

    /// Writes exactly these bytes and closes: a response cut short, or none at all.
    pub fn raw(bytes: impl Into<Vec<u8>>) -> Self {
        Self {
            raw: Some(bytes.into()),
            ..Self::ok()
        }
    }

    pub fn header(mut self, name: &str, value: &str) -> Self {
        self.headers.push(name, value);
        self
    }

    pub fn body(mut self, body: impl Into<Vec<u8>>) -> Self {
        self.body = body.into();
        self
    }

    /// Sends the body in chunks of `size` bytes.
    pub fn chunked(mut self, size: usize) -> Self {
        self.chunk_size = Some(size);
        self
    }

    /// Waits for the next [`Upstream::release`] before answering.
    pub fn held(self) -> Self {
        self.held_before("")
    }

    /// The same, after it has sent all that comes before this text.
    pub fn held_before(mut self, text: &'static str) -> Self {
        self.held_before = Some(text);
        self
    }

    fn usual(request: &Received) -> Self {
        if request.headers.get("Upgrade") == Some("websocket") {
            Self::websocket()
        } else if request.path.starts_with("/hold") {
            Self::ok().held()
        } else {
            Self::ok()
        }
    }

    fn into_bytes(mut self) -> Vec<u8> {
        if let Some(raw) = self.raw {
            return raw;
        }
        let body = (self.status != 101).then_some(self.body.as_slice());
        if body.is_some() {
            self.headers.push("Connection", "close");
        }
        let line = format!("HTTP/1.1 {} Scripted", self.status);
        encode(&line, &self.headers, body, self.chunk_size)
    }
}

/// An application on loopback that records its requests.
///
/// Until [`Upstream::reply_with`] says otherwise it answers `200 ok`, holds requests for paths that
/// start with `/hold`, and accepts WebSockets.
pub struct Upstream {
    address: SocketAddr,
    shared: Arc<Shared>,
}

type Script = Arc<dyn Fn(&Received) -> Reply + Send + Sync>;

#[derive(Default)]
struct Shared {
    state: Mutex<State>,
    released: Condvar,
}

#[derive(Default)]
struct State {
    script: Option<Script>,
    received: Vec<Received>,
    held: usize,
    releases: usize,
    is_closed: bool,
}

impl Upstream {
    pub fn start() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let upstream = Self {
            address: listener.local_addr().unwrap(),
            shared: Arc::default(),
        };
        let shared = Arc::clone(&upstream.shared);
        thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                if shared.state().is_closed {
                    return;
                }
                let shared = Arc::clone(&shared);
                // An error here is nginx hanging up, which tests bring about on purpose.
                thread::spawn(move || shared.serve(&stream));
            }
        });
        upstream
    }

    pub fn address(&self) -> SocketAddr {
        self.address
    }

    pub fn reply_with(&self, script: impl Fn(&Received) -> Reply + Send + Sync + 'static) {
        self.shared.state().script = Some(Arc::new(script));
    }

    pub fn requests(&self) -> Vec<Received> {
        self.shared.state().received.clone()
    }

    pub fn count(&self) -> usize {
        self.shared.state().received.len()
    }

    /// How many requests wait for [`Upstream::release`], whether or not nginx still wants them.
    pub fn held(&self) -> usize {
        self.shared.state().held
    }

    #[track_caller]
    pub fn wait_until_holding(&self, count: usize) {
        wait_until(&format!("the upstream to hold {count} requests"), || {
            self.held() >= count
        });
    }

    /// Answers every request that is held now.
    pub fn release(&self) {
        let mut state = self.shared.state();
        state.held = 0;
        state.releases += 1;
        self.shared.released.notify_all();
    }
}

impl Drop for Upstream {
    fn drop(&mut self) {
        self.shared.state().is_closed = true;
        self.release();
        // Wakes the accepting thread, so that it ends.
        let _ = TcpStream::connect(self.address);
    }
}

impl Shared {
    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    fn serve(&self, mut stream: &TcpStream) -> io::Result<()> {
        let mut reader = BufReader::new(stream);
        let request = read_request(&mut reader)?;
        let (script, releases) = {
            let mut state = self.state();
            state.received.push(request.clone());
            (state.script.clone(), state.releases)
        };
        let reply = script.map_or_else(|| Reply::usual(&request), |script| script(&request));
        let (is_upgrade, held_before, bytes) =
            (reply.status == 101, reply.held_before, reply.into_bytes());
        let pause = held_before.and_then(|text| {
            (0..=bytes.len()).find(|&at| bytes[at..].starts_with(text.as_bytes()))
        });
        if let Some(pause) = pause {
            stream.write_all(&bytes[..pause])?;
            self.wait_for_release(releases);
        }
        stream.write_all(&bytes[pause.unwrap_or(0)..])?;
        if is_upgrade {
            io::copy(&mut reader, &mut stream)?;
        }
        Ok(())
    }

    fn wait_for_release(&self, releases: usize) {
        let mut state = self.state();
        state.held += usize::from(state.releases == releases);
        drop(self.released.wait_while(state, |s| s.releases == releases));
    }
}

fn read_request(reader: &mut BufReader<&TcpStream>) -> io::Result<Received> {
    let head = read_head(reader)?;
    let mut fields = [httparse::EMPTY_HEADER; MAX_HEADERS];
    let mut parsed = httparse::Request::new(&mut fields);
    parsed.parse(&head).map_err(io::Error::other)?;
    let headers = Headers::from_parsed(parsed.headers);
    Ok(Received {
        method: parsed.method.unwrap().to_owned(),
        path: parsed.path.unwrap().to_owned(),
        body: read_body(reader, &headers)?.unwrap_or_default(),
        headers,
    })
}
