//! Setting links up over TCP, for RDMA ports with no IP address.
//!
//! The two sides swap [`Card`]s. The socket then stays open and silent, and its end is the link's.

use std::io::{self, Read};
use std::net::{Shutdown, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use ferrofab_core::{Error, ErrorKind, Fault, Result};
use ferrofab_engine::{LinkId, ListenerId};
use ferrofab_os::internal::CloseOnFork;
use ferrofab_os::{Acceptors, Interest, Poller, Ready};
use hashbrown::HashMap;
use socket2::{Domain, Socket, TcpKeepalive, Type};
use zerocopy::{FromZeros, IntoBytes};

use super::card::{self, Card, Kind};
use super::hello::{FOREIGN, MAX_PAYLOAD};
use super::{ABANDONED, Connector, MISPLACED, NO_ANSWER, Pending, Report, is_overdue};
use crate::links::Links;
use crate::{Device, faults};

/// A request that has not been answered.
pub(super) struct Request {
    socket: CloseOnFork<Socket>,
    card: Card,
}

enum Phase {
    /// The request has not come yet.
    Stranger,
    Incoming,
    /// The TCP connection is being made. The number is of the ticks so far.
    Connecting(Vec<u8>, u32),
    /// This card has gone out, as a request.
    Dialling(Card),
    Accepting,
    Established,
}

struct Connection {
    socket: CloseOnFork<Socket>,
    phase: Phase,
    /// The peer's last card, or the first `filled` bytes of its next.
    card: Card,
    filled: usize,
    /// What came of its payload in an earlier card.
    start: Vec<u8>,
}

pub(super) struct Tcp {
    poller: Poller,
    ready: Vec<Ready>,
    listeners: Acceptors,
    /// A listener rests, since no descriptor was left for what waits on it.
    paused: bool,
    connections: HashMap<LinkId, Connection>,
    /// How many connections are being dialled or accepted.
    unfinished: usize,
    device: Arc<Device>,
}

impl Phase {
    fn is_unfinished(&self) -> bool {
        matches!(self, Self::Connecting(..) | Self::Dialling(_) | Self::Accepting)
    }
}

impl Connection {
    fn new(socket: CloseOnFork<Socket>, phase: Phase) -> Self {
        Self { socket, phase, card: Card::new_zeroed(), filled: 0, start: Vec::new() }
    }

    fn write(&self, card: &Card) -> Result<(), Fault> {
        let sent = self.socket.send_with_flags(card.as_bytes(), libc::MSG_NOSIGNAL).map_err(broken)?;
        if sent == size_of::<Card>() { Ok(()) } else { Err(ABANDONED) }
    }

    /// Writes a card with a payload of any length, and returns it.
    fn say(&self, device: &Device, kind: Kind, queue_pair: u32, mut payload: &[u8]) -> Result<Card, Fault> {
        while payload.len() > card::PAYLOAD {
            self.write(&Card::new(device, Kind::More, 0, &payload[..card::PAYLOAD])?)?;
            payload = &payload[card::PAYLOAD..];
        }
        let card = Card::new(device, kind, queue_pair, payload)?;
        self.write(&card).map(|()| card)
    }

    /// Reads on, and returns whether the card is whole.
    fn read(&mut self) -> Result<bool, Fault> {
        match (&*self.socket).read(&mut self.card.as_mut_bytes()[self.filled..]) {
            Ok(0) => return Err(faults::DISCONNECTED),
            Ok(len) => self.filled += len,
            Err(error) if matches!(error.kind(), io::ErrorKind::WouldBlock | io::ErrorKind::Interrupted) => {}
            Err(error) => return Err(broken(error)),
        }
        let whole = self.filled == size_of::<Card>();
        let plausible = Card::may_start_with(&self.card.as_bytes()[..self.filled]);
        self.filled %= size_of::<Card>();
        if plausible { Ok(whole) } else { Err(FOREIGN) }
    }
}

fn broken(error: io::Error) -> Fault {
    Fault::os(&"the link's TCP connection broke", &error).with_kind(ErrorKind::PeerLost)
}

fn not_connected(error: io::Error) -> Fault {
    let fault = Fault::os(&"connecting over TCP (verbs_connect=tcp)", &error);
    let kept = matches!(fault.kind(), ErrorKind::Exhausted | ErrorKind::PeerLost);
    if kept { fault } else { fault.with_kind(ErrorKind::Unreachable) }
}

fn new_socket(address: SocketAddr) -> io::Result<Socket> {
    Socket::new(Domain::for_address(address), Type::STREAM.nonblocking(), None)
}

/// Connects the link's queue pair, which `own` describes, to that of `peer`.
fn connect_pair(
    links: &mut Links,
    (link, dialled): (LinkId, bool),
    own: &Card,
    peer: &Card,
    device: &Device,
) -> Result<(), Fault> {
    let route = own.route(peer, device);
    let connected =
        links.connect(link, (dialled, own.reads.min(peer.reads)), |stage| Ok(route.transition(stage)));
    connected.map_err(|error| {
        let reason =
            &"finding an RDMA path to the peer's port (check verbs_device and verbs_gid_index on both sides)";
        Fault::os(reason, &error).with_kind(ErrorKind::Unreachable)
    })
}

impl Tcp {
    pub(super) fn new(device: &Arc<Device>, outer: &Poller) -> io::Result<Self> {
        let poller = Poller::new()?;
        outer.add(&poller, super::TOKEN, Interest::Read)?;
        Ok(Self {
            poller,
            ready: Vec::new(),
            listeners: Acceptors::default(),
            paused: false,
            connections: HashMap::new(),
            unfinished: 0,
            device: Arc::clone(device),
        })
    }

    /// Has the kernel notice a silent host, which the device cannot do until the link is established.
    fn keep_alive(&self, socket: &Socket) -> io::Result<()> {
        let deadline = self.device.config.timeouts.peer.min(Duration::from_secs(24 * 3600));
        let period = (deadline / 4).max(Duration::from_secs(1));
        socket.set_tcp_keepalive(&TcpKeepalive::new().with_time(period).with_interval(period))?;
        // The window never shuts on so few bytes, so this cannot end a link whose peer is only busy.
        socket.set_tcp_user_timeout(Some(deadline))
    }

    fn insert(&mut self, link: LinkId, connection: Connection) -> io::Result<()> {
        let connecting = matches!(connection.phase, Phase::Connecting(..));
        let interest = if connecting { Interest::ReadWrite } else { Interest::Read };
        self.poller.add(&connection.socket, link.0.into(), interest)?;
        self.unfinished += usize::from(connection.phase.is_unfinished());
        self.connections.insert(link, connection);
        Ok(())
    }

    fn remove(&mut self, link: LinkId) -> Option<Connection> {
        let connection = self.connections.remove(&link)?;
        self.poller.remove(&connection.socket);
        self.unfinished -= usize::from(connection.phase.is_unfinished());
        Some(connection)
    }

    fn fail(&mut self, link: LinkId, fault: Fault, report: &mut Report<'_>) {
        match self.connections.get(&link).map(|connection| &connection.phase) {
            Some(Phase::Stranger | Phase::Incoming) => report.sink.closed(link, fault),
            Some(_) => report.fail(link, fault),
            None => {}
        }
        self.close(link);
    }

    fn resume(&mut self) {
        if std::mem::take(&mut self.paused) {
            self.poller.set_timer(None);
        }
        self.listeners.resume(&self.poller);
    }

    fn on_listener(&mut self, id: ListenerId, report: &mut Report<'_>) {
        for _ in 0..Acceptors::BATCH {
            let Ok(accepted) = self.listeners.accept(&self.poller, id.0) else {
                self.paused = true;
                self.poller.set_timer(Some(Acceptors::REST));
                return report.sink.crowded();
            };
            let Some((socket, from)) = accepted else { return };
            let Some(from) = from else { continue };
            let socket = CloseOnFork::new(socket);
            let link = report.sink.incoming(id, from.into());
            let outcome = self
                .keep_alive(&socket)
                .and_then(|()| self.insert(link, Connection::new(socket, Phase::Stranger)));
            if let Err(error) = outcome {
                report.sink.closed(link, broken(error));
            }
        }
    }

    fn on_connection(&mut self, link: LinkId, report: &mut Report<'_>) -> Result<(), Fault> {
        let Some(connection) = self.connections.get_mut(&link) else { return Ok(()) };
        let dialled = !matches!(connection.phase, Phase::Accepting);
        if let Phase::Connecting(greeting, _) = &connection.phase {
            connection.socket.take_error().ok().flatten().map_or(Ok(()), Err).map_err(not_connected)?;
            let pair = report.links.as_ref().and_then(|links| links.pair(link)).ok_or(ABANDONED)?;
            let card = connection.say(&self.device, Kind::Request, pair.number, greeting)?;
            connection.phase = Phase::Dialling(card);
            self.poller.modify(&connection.socket, link.0.into(), Interest::Read).map_err(broken)?;
            return self.keep_alive(&self.connections[&link].socket).map_err(broken);
        }
        if !connection.read()? {
            return Ok(());
        }
        let (kind, hello) = connection.card.read()?;
        match (&connection.phase, kind) {
            (Phase::Stranger | Phase::Dialling(_), Kind::More) if connection.start.is_empty() => {
                connection.start = hello.payload.to_vec();
                return Ok(());
            }
            (Phase::Stranger, Kind::Request) => {
                report.sink.received(link, &[&connection.start, hello.payload].concat());
                connection.phase = Phase::Incoming;
                return Ok(());
            }
            (Phase::Dialling(_), Kind::Rejection) => {
                report.sink.received(link, &[&connection.start, hello.payload].concat());
                return Err(ABANDONED);
            }
            (Phase::Dialling(own), Kind::Acceptance) => {
                let links = report.links.as_deref_mut().ok_or(ABANDONED)?;
                connect_pair(links, (link, true), own, &connection.card, &self.device)?;
                connection.say(&self.device, Kind::Ready, 0, &[])?;
            }
            (Phase::Accepting, Kind::Ready) => {}
            _ => return Err(FOREIGN),
        }
        if let Some(links) = &mut report.links {
            let local = connection.socket.local_addr().ok().and_then(|address| address.as_socket());
            links.establish(link, dialled, local, hello.buffer_size);
        }
        connection.phase = Phase::Established;
        self.unfinished -= 1;
        Ok(())
    }
}

impl Connector for Tcp {
    fn listen(&mut self, listener: ListenerId, address: SocketAddr) -> Result<SocketAddr> {
        let mut listen = || {
            let socket = new_socket(address)?;
            socket.set_reuse_address(true)?;
            socket.bind(&address.into())?;
            let bound = socket.local_addr()?.as_socket().unwrap_or(address);
            self.listeners.listen(&self.poller, listener.0, socket).map(|()| bound)
        };
        listen().map_err(|error| Error::os(format_args!("listening on {address}"), error))
    }

    fn unlisten(&mut self, listener: ListenerId) {
        self.listeners.close(&self.poller, listener.0);
    }

    fn dial(&mut self, link: LinkId, from: SocketAddr, to: SocketAddr, greeting: &[u8]) -> Result<(), Fault> {
        if greeting.len() > MAX_PAYLOAD {
            return Err(super::hello::TOO_LONG);
        }
        let socket = CloseOnFork::new(new_socket(to).map_err(not_connected)?);
        match socket.bind(&from.into()).and_then(|()| socket.connect(&to.into())) {
            Err(error) if error.raw_os_error() != Some(libc::EINPROGRESS) => {
                return Err(not_connected(error));
            }
            _ => {}
        }
        let phase = Phase::Connecting(greeting.to_vec(), 0);
        self.insert(link, Connection::new(socket, phase)).map_err(not_connected)
    }

    fn detach(&mut self, link: LinkId) -> Option<Pending> {
        let Connection { socket, phase: Phase::Incoming, card, filled: 0, .. } = self.remove(link)? else {
            return None;
        };
        Some(Pending(super::Request::Tcp(Request { socket, card })))
    }

    fn accept(&mut self, link: LinkId, pending: Pending, links: &mut Links) -> Result<(), Fault> {
        let super::Request::Tcp(Request { socket, card }) = pending.0 else { return Err(MISPLACED) };
        let pair = links.pair(link).ok_or(ABANDONED)?;
        let own = Card::new(&self.device, Kind::Acceptance, pair.number, &[])?;
        connect_pair(links, (link, false), &own, &card, &self.device)?;
        let connection = Connection::new(socket, Phase::Accepting);
        connection.write(&own)?;
        self.insert(link, connection).map_err(broken)
    }

    fn reject(&mut self, link: LinkId, parting: &[u8]) {
        if let Some(connection) = self.connections.get(&link) {
            // It fails if the dialler has gone.
            let _ = connection.say(&self.device, Kind::Rejection, 0, parting);
        }
    }

    fn close(&mut self, link: LinkId) {
        if let Some(connection) = self.remove(link) {
            let _ = connection.socket.shutdown(Shutdown::Write);
            self.resume();
        }
    }

    fn poll(&mut self, report: &mut Report<'_>) {
        let mut ready = std::mem::take(&mut self.ready);
        self.poller.poll(&mut ready);
        // Listeners come last, so that no new link is taken for one that was ready under the same id.
        ready.sort_unstable_by_key(|each| each.token);
        for &Ready { token, .. } in &ready {
            let link = LinkId(token as u32);
            if token == Poller::TIMER {
                self.resume();
            } else if let Some(listener) = Acceptors::owner(token) {
                self.on_listener(ListenerId(listener), report);
            } else if let Err(fault) = self.on_connection(link, report) {
                self.fail(link, fault, report);
            }
        }
        self.ready = ready;
    }

    fn is_busy(&self) -> bool {
        self.unfinished > 0 || self.paused
    }

    fn tick(&mut self, report: &mut Report<'_>) {
        self.resume();
        let overdue = self.connections.iter_mut().filter_map(|(link, connection)| {
            let Phase::Connecting(_, ticks) = &mut connection.phase else { return None };
            *ticks += 1;
            is_overdue(&self.device, *ticks).then_some(*link)
        });
        for link in overdue.collect::<Vec<_>>() {
            self.fail(link, NO_ANSWER, report);
        }
    }
}
