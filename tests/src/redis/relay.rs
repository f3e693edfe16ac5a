use std::io::{Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::thread;

use super::Redis;

/// What the network does with the bytes of one node.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Network {
    Works,
    LosesReplies,
    LosesAll,
    /// Each connection ends at once.
    IsCut,
}

struct State {
    network: Network,
    clients: Vec<TcpStream>,
    is_dropped: bool,
}

/// A way to a server that can fail while the server, and other ways to it, go on.
pub struct Relay {
    address: SocketAddr,
    state: Arc<Mutex<State>>,
}

impl Relay {
    pub fn to(redis: &Redis) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let (address, server) = (listener.local_addr().unwrap(), redis.address());
        let state = Arc::new(Mutex::new(State {
            network: Network::Works,
            clients: Vec::new(),
            is_dropped: false,
        }));
        let shared = Arc::clone(&state);
        thread::spawn(move || {
            for client in listener.incoming().flatten() {
                let mut state = shared.lock().unwrap();
                if state.is_dropped {
                    return;
                }
                if state.network != Network::IsCut
                    && let Ok(server) = TcpStream::connect(&server)
                {
                    copy(
                        &client,
                        &server,
                        &shared,
                        &[Network::Works, Network::LosesReplies],
                    );
                    copy(&server, &client, &shared, &[Network::Works]);
                    state.clients.push(client);
                }
            }
        });
        Self { address, state }
    }

    pub fn url(&self) -> String {
        format!("redis://{}", self.address)
    }

    pub fn set(&self, network: Network) {
        let mut state = self.state.lock().unwrap();
        state.network = network;
        if network == Network::IsCut {
            for client in state.clients.drain(..) {
                let _ = client.shutdown(Shutdown::Both);
            }
        }
    }
}

fn copy(from: &TcpStream, to: &TcpStream, state: &Arc<Mutex<State>>, when: &'static [Network]) {
    let (mut from, mut to) = (from.try_clone().unwrap(), to.try_clone().unwrap());
    let state = Arc::clone(state);
    thread::spawn(move || {
        let (mut bytes, mut has_lost) = ([0; 16_384], false);
        let _ = to.set_nodelay(true);
        while let Ok(length @ 1..) = from.read(&mut bytes) {
            // A stream has no gaps.
            has_lost |= !when.contains(&state.lock().unwrap().network);
            if !has_lost && to.write_all(&bytes[..length]).is_err() {
                break;
            }
        }
        let _ = to.shutdown(Shutdown::Both);
    });
}

impl Drop for Relay {
    fn drop(&mut self) {
        self.set(Network::IsCut);
        self.state.lock().unwrap().is_dropped = true;
        let _ = TcpStream::connect(self.address);
    }
}
