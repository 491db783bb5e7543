//! The [`Transport`]: listeners and links, behind one descriptor.

use std::ffi::OsStr;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::ffi::OsStrExt;

use ferrofab_core::{Address, Error, ErrorKind, Fault, Result};
use ferrofab_engine::{LinkId, ListenerId, Path, Sink, Transport};
use ferrofab_os::{Acceptors, Poller, Ready, Table};
use socket2::{Domain, SockAddr, Socket, Type};

use crate::link::Link;

pub struct Sockets {
    poller: Poller,
    listeners: Acceptors,
    links: Table<Link>,
    staging: usize,
    ready: Vec<Ready>,
    buffer: Vec<u8>,
}

impl Sockets {
    pub fn new(staging: usize) -> Result<Self> {
        let poller = Poller::new().map_err(|error| Error::os("cannot make an epoll set", error))?;
        let (listeners, links) = Default::default();
        Ok(Self { poller, listeners, links, staging, ready: Vec::new(), buffer: Vec::new() })
    }

    fn add(&mut self, id: LinkId, socket: Socket) -> Result<(), Fault> {
        let link =
            Link::new(id, socket, &self.poller).map_err(|e| Fault::os(&"cannot watch a socket", &e))?;
        self.links.insert(id.0, link);
        Ok(())
    }

    fn take_connection(&mut self, listener: ListenerId, sink: &mut impl Sink) {
        match self.listeners.accept::<Socket>(&self.poller, listener.0) {
            Ok(Some((socket, _))) => {
                let Ok(from) = socket.peer_addr() else { return };
                let link = sink.incoming(listener, address_of(&from));
                if let Err(fault) = self.add(link, socket) {
                    sink.closed(link, fault);
                }
            }
            Ok(None) => {}
            // Out of descriptors. The listener stays readable, so it rests until the timer is due.
            Err(_) => {
                self.poller.set_timer(Some(Acceptors::REST));
                sink.crowded();
            }
        }
    }
}

// SAFETY: it has no one-sided access, so it keeps no pointer and gives peers no memory. The descriptor is the
// poller's, which lives as long as the transport.
unsafe impl Transport for Sockets {
    type Pending = Socket;

    fn listen(&mut self, listener: ListenerId, address: &Address) -> Result<Address> {
        let name = name_of(address)?;
        let mut listen = || {
            let socket = new_socket()?;
            socket.bind(&name)?;
            let bound = address_of(&socket.local_addr()?);
            self.listeners.listen(&self.poller, listener.0, socket).map(|()| bound)
        };
        listen().map_err(|error| Error::os(format!("cannot listen on {address}"), error))
    }

    fn unlisten(&mut self, listener: ListenerId) {
        self.listeners.close(&self.poller, listener.0);
    }

    fn connect(
        &mut self,
        link: LinkId,
        _: Option<&Address>,
        to: &Address,
        greeting: &[u8],
    ) -> Result<(), Fault> {
        let socket = new_socket().map_err(|error| Fault::os(&"cannot make a socket", &error))?;
        // An empty name asks the kernel for one, which is how the listener tells its diallers apart.
        let named = SockAddr::unix("").and_then(|any| socket.bind(&any));
        named.map_err(|error| Fault::os(&"cannot name a socket", &error))?;
        // The kernel answers at once, and tells of a peer's death too, so this transport needs no deadline.
        socket.connect(&name_of(to)?).map_err(|error| match error.kind() {
            io::ErrorKind::WouldBlock => Fault::new(ErrorKind::PeerLost, &"the listener's backlog is full"),
            _ => Fault::os(&"cannot connect", &error),
        })?;
        self.add(link, socket)?;
        self.send(link, greeting, &[]);
        self.flush(link);
        Ok(())
    }

    fn detach(&mut self, link: LinkId) -> Option<Socket> {
        self.links.remove(link.0)?.into_socket(&self.poller)
    }

    fn accept(&mut self, link: LinkId, socket: Socket) -> Result<(), Fault> {
        self.add(link, socket)
    }

    fn reject(&mut self, link: LinkId, parting: &[u8]) {
        // Nothing has been written yet, so the socket has room.
        self.send(link, parting, &[]);
        self.flush(link);
    }

    fn close(&mut self, link: LinkId) -> bool {
        // What was written is in the peer's socket already, and still arrives.
        drop(self.detach(link));
        true
    }

    fn path(&self, link: LinkId) -> Path {
        let mut path = Path::new(crate::NAME);
        path.gathers = true;
        path.local = self
            .links
            .get(link.0)
            .and_then(|link| link.socket.local_addr().ok())
            .map(|name| address_of(&name));
        path
    }

    fn send(&mut self, link: LinkId, head: &[u8], body: &[u8]) -> Option<usize> {
        self.links.get_mut(link.0)?.send(head, body, self.staging, &self.poller)
    }

    fn flush(&mut self, link: LinkId) {
        if let Some(link) = self.links.get_mut(link.0) {
            link.flush(&self.poller);
        }
    }

    fn held(&self, link: LinkId) -> usize {
        self.links.get(link.0).map_or(0, Link::held)
    }

    fn poll(&mut self, sink: &mut impl Sink) {
        self.poller.poll(&mut self.ready);
        while let Some(Ready { token, readable, writable, .. }) = self.ready.pop() {
            if token == Poller::TIMER {
                self.poller.set_timer(None);
                self.listeners.resume(&self.poller);
            } else if let Some(listener) = Acceptors::owner(token) {
                self.take_connection(ListenerId(listener), sink);
            } else if let Some(link) = self.links.get_mut(token as u32) {
                if writable {
                    link.writable(&self.poller);
                }
                if readable {
                    self.buffer.resize(64 << 10, 0);
                    link.readable(&mut self.buffer, &self.poller, sink);
                }
            }
        }
    }

    fn descriptor(&self) -> BorrowedFd<'_> {
        self.poller.as_fd()
    }
}

fn new_socket() -> io::Result<Socket> {
    Socket::new(Domain::UNIX, Type::STREAM.nonblocking(), None)
}

/// A leading zero byte makes a name abstract. Binding to no name at all picks a free one.
fn name_of(address: &Address) -> Result<SockAddr, Fault> {
    let foreign = Fault::new(ErrorKind::InvalidArgument, &"the address is not the name of a Unix socket");
    let name = address.as_opaque().ok_or(foreign)?;
    let name = if name.is_empty() { Vec::new() } else { [b"\0", name].concat() };
    SockAddr::unix(OsStr::from_bytes(&name)).map_err(|_| foreign)
}

fn address_of(name: &SockAddr) -> Address {
    Address::opaque(name.as_abstract_namespace().unwrap_or_default()).expect("a name has at most 107 bytes")
}
