//! Listening, dialling and polling many sockets.

use std::io;
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use ferrofab_core::{Address, Error, ErrorKind, Fault, Result, Statistics};
use ferrofab_engine::{DatagramSocket, LinkId, ListenerId, Path, Sink, Transport};
use ferrofab_os::internal::{Naps, after_unlock};
use ferrofab_os::{Acceptors, Interest, Poller, Ready, Table, clock};
use socket2::{Domain, Socket, Type};

use crate::connection::{Connection, Scratch};
use crate::udp::Udp;
use crate::{Device, liveness};

/// Below this, a rendezvous would add a round trip that shows in the latency.
pub(crate) const EAGER_LIMIT: usize = 1 << 20;
/// While one socket has the traffic, the others are looked at once in this many polls.
const POLLS_PER_SWEEP: u32 = 32;
/// A socket that stays hot for this many sweeps, with nobody sleeping, leaves the epoll set. Being in it costs
/// each arriving segment a wake-up that nobody needs.
const SWEEPS_TO_LEAVE: u32 = 8;
/// The polls without traffic after which no socket is favoured.
const PATIENCE: u32 = 1 << 14;

/// The links of one domain.
pub struct TcpTransport {
    device: Device,
    poller: Poller,
    ready: Vec<Ready>,
    acceptors: Acceptors,
    connections: Table<Connection>,
    scratch: Scratch,
    /// The only socket that has had traffic lately. Reading it directly saves a call to epoll.
    hot: Option<LinkId>,
    /// The sweeps since it became hot. From [`SWEEPS_TO_LEAVE`] on, epoll does not watch it.
    hot_sweeps: u32,
    /// The last socket that had traffic.
    last: Option<LinkId>,
    idle_polls: u32,
    polls_to_sweep: u32,
    naps: Naps,
    timer_running: bool,
}

fn socket_address(address: &Address) -> io::Result<SocketAddr> {
    address.socket().ok_or_else(|| io::Error::new(io::ErrorKind::InvalidInput, "not an IP address"))
}

/// A dial that found nobody is final. One that was cut off is tried again.
fn dial_fault(error: &io::Error) -> Fault {
    let fault = Fault::os(&"cannot connect", error);
    match fault.kind() {
        ErrorKind::Exhausted | ErrorKind::PeerLost | ErrorKind::InUse | ErrorKind::TimedOut => fault,
        _ => fault.with_kind(ErrorKind::Unreachable),
    }
}

impl Device {
    pub(crate) fn configure(&self, socket: &Socket, address: SocketAddr) -> io::Result<()> {
        if let Some(size) = self.socket_buffer {
            socket.set_send_buffer_size(size)?;
            socket.set_recv_buffer_size(size)?;
        }
        // Accepted connections inherit it from their listener.
        match self.type_of_service {
            Some(class) if address.is_ipv4() => socket.set_tos_v4(class.into())?,
            Some(class) => socket.set_tclass_v6(class.into())?,
            None => {}
        }
        Ok(())
    }
}

impl TcpTransport {
    pub(crate) fn new(device: Device) -> Result<Self> {
        Ok(Self {
            device,
            poller: Poller::new().map_err(|error| Error::os("making an epoll set", error))?,
            ready: Vec::new(),
            acceptors: Acceptors::default(),
            connections: Table::default(),
            scratch: Scratch::default(),
            hot: None,
            hot_sweeps: 0,
            last: None,
            idle_polls: 0,
            polls_to_sweep: 0,
            naps: Naps::default(),
            timer_running: false,
        })
    }

    fn socket(&self, address: SocketAddr) -> io::Result<Socket> {
        let socket = Socket::new(Domain::for_address(address), Type::STREAM.nonblocking(), None)?;
        // The window scale is fixed by the first segment, so the sizes are set before it.
        self.device.configure(&socket, address)?;
        Ok(socket)
    }

    fn bound_socket(&self, address: SocketAddr) -> io::Result<Socket> {
        let socket = self.socket(address)?;
        // A restarted endpoint takes its port back while old connections linger.
        socket.set_reuse_address(address.port() != 0)?;
        socket.bind(&self.device.interface.scoped(address, self.device.pinned).into())?;
        socket.set_reuse_address(true)?;
        Ok(socket)
    }

    fn adopt(&mut self, link: LinkId, socket: Socket) -> io::Result<&mut Connection> {
        socket.set_tcp_nodelay(true)?;
        liveness::keep_alive(&socket, self.device.timeouts.peer)?;
        self.poller.add(&socket, link.0.into(), Interest::Read)?;
        Ok(self.connections.insert(link.0, Connection::new(socket)))
    }

    fn dial(&mut self, link: LinkId, from: Option<&Address>, to: SocketAddr) -> io::Result<()> {
        let to = self.device.interface.scoped(to, self.device.pinned);
        let mut own = self.device.interface.address;
        own.set_port(0);
        let pinned = self.device.pinned
            && own.is_ipv4() == to.is_ipv4()
            && own.ip().is_loopback() == to.ip().is_loopback();
        let socket = match from {
            Some(from) => self.bound_socket(socket_address(from)?)?,
            None => self.socket(to)?,
        };
        if pinned && from.is_none() {
            // Choosing the port at the connect lets links to different peers share one.
            // An emulator may refuse it, which only uses ports up sooner.
            let _ = liveness::set_option(&socket, libc::IPPROTO_IP, libc::IP_BIND_ADDRESS_NO_PORT, 1);
            socket.bind(&own.into())?;
        }
        match socket.connect(&to.into()) {
            Err(error) if error.raw_os_error() != Some(libc::EINPROGRESS) => return Err(error),
            _ => {}
        }
        let deadline = clock::now() + self.device.timeouts.connect;
        self.adopt(link, socket)?.dialling_until = Some(deadline);
        Ok(())
    }

    fn take(&mut self, link: LinkId) -> Option<Connection> {
        if self.hot.take_if(|hot| *hot == link).is_some() {
            self.hot_sweeps = 0;
        }
        self.connections.remove(link.0).inspect(|connection| self.poller.remove(&connection.socket))
    }

    /// Has epoll watch for room exactly while there is none, and keeps the timer going while it is needed.
    #[inline]
    fn watch(&mut self, link: LinkId) {
        let Some(connection) = self.connections.get_mut(link.0) else { return };
        if connection.full != connection.watching_room {
            connection.watching_room = connection.full;
            // Changing an entry that exists needs no memory, and cannot fail.
            if self.hot != Some(link) || self.hot_sweeps < SWEEPS_TO_LEAVE {
                let _ = self.poller.modify(&connection.socket, link.0.into(), connection.interest());
            }
        }
        if !self.timer_running && (connection.unconfirmed || connection.full) {
            self.start_timer();
        }
    }

    /// Has epoll watch the hot socket again. If the kernel has no memory for that, it stays hot and out.
    fn rejoin(&mut self) -> bool {
        let out = self.hot.filter(|_| self.hot_sweeps >= SWEEPS_TO_LEAVE);
        let watch = |link: LinkId| {
            let connection = self.connections.get(link.0)?;
            self.poller.add(&connection.socket, link.0.into(), connection.interest()).err()
        };
        let joined = out.and_then(watch).is_none();
        if joined {
            self.hot_sweeps = 0;
        }
        joined
    }

    fn favour(&mut self, link: Option<LinkId>) {
        if self.hot != link && self.rejoin() {
            self.hot = link;
            self.idle_polls = 0;
        }
    }

    fn tick(&self) -> Duration {
        (self.device.timeouts.peer.min(self.device.timeouts.connect) / 16).min(Duration::from_secs(1))
    }

    fn start_timer(&mut self) {
        self.timer_running = true;
        self.poller.set_timer(Some(self.tick()));
    }

    /// Fails the dials and the links whose time is up. The timer stops once nothing is outstanding.
    fn on_timer(&mut self, sink: &mut impl Sink) {
        let (now, patience) = (clock::now(), self.device.timeouts.peer.saturating_sub(2 * self.tick()));
        self.acceptors.resume(&self.poller);
        let mut outstanding = false;
        let mut failed = Vec::new();
        for (link, connection) in self.connections.iter_mut() {
            if let Some(deadline) = connection.dialling_until {
                // The dial may have ended while nobody polled.
                if now >= deadline && connection.socket.peer_addr().is_err() {
                    failed.push((
                        link,
                        Fault::new(
                            ErrorKind::TimedOut,
                            &"the peer's host did not answer within connect_timeout",
                        ),
                    ));
                }
                outstanding = true;
            } else if connection.unconfirmed {
                connection.unconfirmed = liveness::unacknowledged(&connection.socket) > 0;
                if connection.unconfirmed && liveness::silence(&connection.socket) >= patience {
                    failed.push((link, liveness::SILENT));
                }
                outstanding |= connection.unconfirmed;
            }
        }
        for (link, fault) in failed {
            self.read(LinkId(link), sink);
            sink.closed(LinkId(link), fault);
        }
        self.timer_running = outstanding;
        self.poller.set_timer(outstanding.then(|| self.tick()));
    }

    fn accept_all(&mut self, listener: ListenerId, sink: &mut impl Sink) {
        for _ in 0..Acceptors::BATCH {
            match self.acceptors.accept(&self.poller, listener.0) {
                Ok(Some((socket, from))) => {
                    let Some(from) = from else { continue };
                    let link = sink.incoming(listener, from.into());
                    match self.adopt(link, socket) {
                        Ok(_) => _ = self.read(link, sink),
                        Err(error) => {
                            sink.closed(link, Fault::os(&"cannot set up an incoming connection", &error))
                        }
                    }
                }
                Ok(None) => return,
                Err(error) => {
                    after_unlock(move || tracing::warn!(%error, "cannot accept a connection for now"));
                    sink.crowded();
                    self.timer_running = true;
                    return self.poller.set_timer(Some(Acceptors::REST.min(self.tick())));
                }
            }
        }
    }

    /// Returns whether anything had arrived.
    #[inline]
    fn read(&mut self, link: LinkId, sink: &mut impl Sink) -> bool {
        let Some(connection) = self.connections.get_mut(link.0) else { return false };
        connection.receive(&mut self.scratch, link, sink).unwrap_or_else(|fault| {
            sink.closed(link, fault);
            false
        })
    }

    fn on_ready(&mut self, link: LinkId, ready: Ready, sink: &mut impl Sink) {
        let Some(connection) = self.connections.get_mut(link.0) else { return };
        if connection.dialling_until.take().is_some() {
            if let Ok(Some(error)) | Err(error) = connection.socket.take_error() {
                return sink.closed(link, dial_fault(&error));
            }
            // A dial to a free local port can be given that same port, and reach itself.
            if connection.socket.local_addr().ok() == connection.socket.peer_addr().ok() {
                return sink.closed(link, dial_fault(&io::Error::from_raw_os_error(libc::ECONNREFUSED)));
            }
        }
        let failed = connection.has_failed();
        if ready.writable && !failed {
            connection.full = false;
            self.watch(link);
        }
        if (ready.readable || failed) && self.read(link, sink) {
            let twice = self.last.replace(link).filter(|last| *last == link);
            self.favour(twice);
        }
    }

    #[inline(never)]
    fn sweep(&mut self, sink: &mut impl Sink) {
        self.polls_to_sweep = POLLS_PER_SWEEP;
        if let Some(connection) = self.hot.and_then(|hot| self.connections.get(hot.0)) {
            self.hot_sweeps = self.hot_sweeps.saturating_add(1);
            if self.hot_sweeps == SWEEPS_TO_LEAVE {
                self.poller.remove(&connection.socket);
            }
        }
        self.poller.poll(&mut self.ready);
        for index in 0..self.ready.len() {
            let ready = self.ready[index];
            if let Ok(link) = u32::try_from(ready.token) {
                self.on_ready(LinkId(link), ready, sink);
            } else if let Some(listener) = Acceptors::owner(ready.token) {
                self.accept_all(ListenerId(listener), sink);
            }
        }
        if self.ready.iter().any(|ready| ready.token == Poller::TIMER) {
            self.on_timer(sink);
        }
    }
}

// SAFETY: it has no one-sided access, and `poller` lives as long as it does.
unsafe impl Transport for TcpTransport {
    type Pending = Socket;

    fn listen(&mut self, listener: ListenerId, address: &Address) -> Result<Address> {
        let mut listen = || {
            let socket = self.bound_socket(socket_address(address)?)?;
            let bound = socket.local_addr()?.as_socket().ok_or(io::ErrorKind::InvalidInput)?;
            self.acceptors.listen(&self.poller, listener.0, socket)?;
            io::Result::Ok(self.device.interface.advertise(bound).into())
        };
        listen().map_err(|error| Error::os(format_args!("tcp cannot listen at {address}"), error))
    }

    fn unlisten(&mut self, listener: ListenerId) {
        self.acceptors.close(&self.poller, listener.0);
    }

    fn connect(
        &mut self,
        link: LinkId,
        from: Option<&Address>,
        to: &Address,
        greeting: &[u8],
    ) -> Result<(), Fault> {
        socket_address(to).and_then(|to| self.dial(link, from, to)).map_err(|error| dial_fault(&error))?;
        if let Some(connection) = self.connections.get_mut(link.0) {
            connection.greet(greeting);
        }
        self.watch(link);
        self.polls_to_sweep = 0;
        Ok(())
    }

    fn detach(&mut self, link: LinkId) -> Option<Socket> {
        self.take(link).map(|connection| connection.socket.into_inner())
    }

    fn accept(&mut self, link: LinkId, socket: Socket) -> Result<(), Fault> {
        self.adopt(link, socket)
            .map(drop)
            .map_err(|error| Fault::os(&"cannot take over the connection", &error))
    }

    fn reject(&mut self, link: LinkId, parting: &[u8]) {
        self.send(link, &[], parting);
        self.flush(link);
    }

    fn close(&mut self, link: LinkId) -> bool {
        if let Some(connection) = self.take(link) {
            connection.close(&mut self.scratch);
            self.acceptors.resume(&self.poller);
        }
        true
    }

    fn path(&self, link: LinkId) -> Path {
        let mut path = Path::new("tcp");
        let local = self
            .connections
            .get(link.0)
            .and_then(|connection| connection.socket.local_addr().ok()?.as_socket());
        path.local = local.map(Address::from);
        path.eager_limit = Some(EAGER_LIMIT);
        path.lingers = true;
        path.gathers = true;
        path
    }

    #[inline(always)]
    fn send(&mut self, link: LinkId, head: &[u8], body: &[u8]) -> Option<usize> {
        // SAFETY: a slice is readable.
        unsafe { self.send_shared(link, head, body) }
    }

    #[inline(always)]
    unsafe fn send_shared(&mut self, link: LinkId, head: &[u8], body: *const [u8]) -> Option<usize> {
        // SAFETY: the caller's promise.
        let taken = unsafe { self.connections.get_mut(link.0)?.send(&mut self.scratch, head, body) };
        self.watch(link);
        taken
    }

    #[inline]
    fn flush(&mut self, link: LinkId) {
        if let Some(connection) = self.connections.get_mut(link.0) {
            connection.flush(&mut self.scratch);
            self.watch(link);
        }
    }

    #[inline]
    fn held(&self, link: LinkId) -> usize {
        self.connections.get(link.0).map_or(0, Connection::held)
    }

    fn in_transit(&mut self, link: LinkId) -> usize {
        self.connections
            .get(link.0)
            .map_or(0, |connection| connection.held() + liveness::unacknowledged(&connection.socket))
    }

    #[inline]
    fn poll(&mut self, sink: &mut impl Sink) {
        self.scratch.polls += 1;
        // The clock keeps a program that polls rarely from putting off the other sockets for long.
        if self.hot.is_none() || self.polls_to_sweep == 0 || self.naps.is_due(self.idle_polls > 0) {
            self.sweep(sink);
            if self.hot_sweeps < SWEEPS_TO_LEAVE {
                return;
            }
        }
        let Some(hot) = self.hot else { return };
        self.polls_to_sweep -= 1;
        self.idle_polls = if self.read(hot, sink) { 0 } else { self.idle_polls + 1 };
        // Trying the write again is as cheap as asking whether there is room.
        if let Some(connection) =
            self.connections.get_mut(hot.0).filter(|connection| connection.full && !connection.has_failed())
        {
            connection.full = false;
            self.idle_polls = 0;
        }
        if self.idle_polls > PATIENCE {
            self.favour(None);
        }
    }

    fn descriptor(&self) -> BorrowedFd<'_> {
        self.poller.as_fd()
    }

    fn arm(&mut self) -> bool {
        self.polls_to_sweep = 0;
        self.rejoin()
    }

    fn bind_datagrams(&mut self, address: &Address) -> Result<Box<dyn DatagramSocket>> {
        let bound =
            socket_address(address).and_then(|address| Udp::bind(&self.device, address, &self.poller));
        Ok(Box::new(bound.map_err(|error| Error::os(format_args!("UDP cannot bind {address}"), error))?))
    }

    fn statistics(&self, statistics: &mut Statistics) {
        statistics.add("socket_reads", self.scratch.reads);
        statistics.add("socket_writes", self.scratch.writes);
    }
}
