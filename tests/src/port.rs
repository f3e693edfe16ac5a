use std::net::{Ipv4Addr, SocketAddr};

use socket2::{Domain, Socket, Type};

/// A loopback port that is kept for one server, also while that server is down.
///
/// The socket is bound but never listens. So the kernel hands the port to nobody else, while a
/// server that names it and sets `SO_REUSEADDR`, as nginx does, may listen on it.
pub struct Port {
    address: SocketAddr,
    _reservation: Socket,
}

impl Port {
    pub fn reserve() -> Self {
        let socket = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
        socket.set_reuse_address(true).unwrap();
        // On every address, because the demo also listens on 127.0.0.2, from which other tests
        // connect.
        let any_port = SocketAddr::from((Ipv4Addr::UNSPECIFIED, 0));
        socket.bind(&any_port.into()).unwrap();
        let number = socket.local_addr().unwrap().as_socket().unwrap().port();
        Self {
            address: (Ipv4Addr::LOCALHOST, number).into(),
            _reservation: socket,
        }
    }

    pub fn address(&self) -> SocketAddr {
        self.address
    }

    pub fn number(&self) -> u16 {
        self.address.port()
    }
}
