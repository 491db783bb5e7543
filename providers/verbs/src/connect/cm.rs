//! Setting links up through `rdma_cm`.
//!
//! The peer's program answers a request, so silence may mean a dead host or a program that is busy. A *probe*
//! tells them apart: it is a request to port 0, where nobody can listen, and a live kernel rejects it. On iWARP
//! there are no probes, and the device keeps the deadlines.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;

use ferrofab_core::{Error, ErrorKind, Fault, Result};
use ferrofab_engine::{LinkId, ListenerId};
use ferrofab_os::internal::after_unlock;
use ferrofab_os::{Interest, Poller};
use ferrofab_verbs_sys::rdma_cm_event_type::*;
use hashbrown::{HashMap, HashSet};
use zerocopy::IntoBytes;

use super::hello::{self, Hello};
use super::parts::{MORE, Part, Unfinished};
use super::{ABANDONED, Connector, MISPLACED, NO_ANSWER, Pending, Report, is_overdue, with_port};
use crate::links::Links;
use crate::settings::{BUFFER_UNIT, MIN_BUFFER};
use crate::sys::cm::{Channel, Event, Id, Key, Terms};
use crate::{Device, faults};

/// The private data that a request and a rejection carry.
const REQUEST_DATA: usize = 56;
const REJECTION_DATA: usize = 148;

/// The kernel's own limit.
const BACKLOG: u16 = 1024;

/// The most events in one poll.
const EVENTS: usize = 64;

/// The reasons for a rejection, as InfiniBand numbers them.
const NO_LISTENER: i32 = 8;
const BY_THE_PROGRAM: i32 = 28;

/// The ticks of silence before a probe, and before another. The first may come at once.
const PATIENCE: u32 = 2;

/// A probe names a queue pair that no connection has. A real one's would be taken for stale and disconnected.
const PROBE_QUEUE_PAIR: u32 = 1;

const TOO_OLD: Fault = Fault::new(
    ErrorKind::TooLarge,
    &"the listener runs the first release, which takes 44 bytes of private data on verbs",
);
const CUT_SHORT: Fault = Fault::new(
    ErrorKind::Rejected,
    &"the listener refused the connection, and went before all its private data had come",
);

/// What a dialler has to say in its current request.
#[derive(Clone)]
enum Message {
    Hello(Vec<u8>),
    /// This part of that greeting.
    Greeting(Part, Vec<u8>),
    /// It asks for this part of the listener's parting.
    Parting(Part),
}

impl Message {
    fn encode(&self) -> Vec<u8> {
        match self {
            Self::Hello(bytes) => bytes.clone(),
            Self::Greeting(part, whole) => part.encode(whole, REQUEST_DATA),
            Self::Parting(part) => part.as_bytes().to_vec(),
        }
    }
}

/// A connection request that has not been answered.
pub(super) struct Request {
    id: Id,
    peer_buffer: usize,
    reads: u8,
}

enum Phase {
    Incoming { peer_buffer: usize, reads: u8 },
    Dialling { message: Message, from: SocketAddr, to: SocketAddr },
    Accepting { peer_buffer: usize },
    Established,
}

struct Connection {
    id: Id,
    phase: Phase,
}

/// The peer of a link that is being dialled or accepted.
struct Watch {
    from: SocketAddr,
    to: SocketAddr,
    /// Ticks since its host was last heard from.
    silence: u32,
    probe: Option<Id>,
    /// The silence at which the probe's request went out.
    asked_at: Option<u32>,
    /// The connection manager has given up. A probe decides whether to try again.
    expired: bool,
}

#[derive(Clone, Copy)]
enum Owner {
    Listener(ListenerId),
    Link(LinkId),
    Probe(LinkId),
}

pub(super) struct Cm {
    owners: HashMap<Key, Owner>,
    listeners: HashMap<ListenerId, Id>,
    connections: HashMap<LinkId, Connection>,
    watches: HashMap<LinkId, Watch>,
    /// Listeners that have been warned about, so that a stranger cannot fill the log.
    warned: HashSet<ListenerId>,
    unfinished: Unfinished,
    channel: Arc<Channel>,
    device: Arc<Device>,
}

impl Cm {
    pub(super) fn new(device: &Arc<Device>, poller: &Poller) -> io::Result<Self> {
        let channel = Channel::new()?;
        poller.add(&*channel, super::TOKEN, Interest::Read)?;
        Ok(Self {
            owners: HashMap::new(),
            listeners: HashMap::new(),
            connections: HashMap::new(),
            watches: HashMap::new(),
            warned: HashSet::new(),
            unfinished: Unfinished::default(),
            channel,
            device: Arc::clone(device),
        })
    }

    fn new_id(&self) -> io::Result<Id> {
        Id::new(&self.channel, self.device.config.type_of_service)
    }

    /// An id that has started to look for `to`.
    fn resolving(&self, from: SocketAddr, to: SocketAddr) -> io::Result<Id> {
        let id = self.new_id()?;
        id.resolve_address(from, to, self.device.config.timeouts.connect)?;
        Ok(id)
    }

    fn is_on_this_port(&self, id: &Id) -> bool {
        id.binding().is_some_and(|bound| bound.device == self.device.name() && bound.port == self.device.port)
    }

    fn hello(&self, payload: &[u8], limit: usize) -> Result<Vec<u8>, Fault> {
        Hello { buffer_size: self.device.config.buffer_size, payload }.encode(limit)
    }

    fn terms<'a>(&self, queue_pair: u32, reads: u8, data: &'a [u8]) -> Terms<'a> {
        let retry_count = self.device.config.retries.count;
        Terms { queue_pair, reads, retry_count, shares_receives: self.device.shares_receives(), data }
    }

    fn insert(&mut self, link: LinkId, id: Id, phase: Phase) {
        self.owners.insert(id.key(), Owner::Link(link));
        self.connections.insert(link, Connection { id, phase });
    }

    fn remove(&mut self, link: LinkId) -> Option<Connection> {
        self.unwatch(link);
        self.connections.remove(&link).inspect(|connection| _ = self.owners.remove(&connection.id.key()))
    }

    fn watch(&mut self, link: LinkId, from: SocketAddr, to: SocketAddr) {
        let [from, to] = [from, to].map(|address| with_port(address, 0));
        self.watches
            .insert(link, Watch { from, to, silence: 0, probe: None, asked_at: None, expired: false });
    }

    fn unwatch(&mut self, link: LinkId) {
        self.end_probe(link);
        self.watches.remove(&link);
    }

    fn end_probe(&mut self, link: LinkId) {
        if let Some(watch) = self.watches.get_mut(&link)
            && let Some(probe) = watch.probe.take()
        {
            watch.asked_at = None;
            self.owners.remove(&probe.key());
        }
    }

    fn fail(&mut self, link: LinkId, fault: Fault, report: &mut Report<'_>) {
        match self.remove(link).map(|connection| connection.phase) {
            Some(Phase::Incoming { .. }) => report.sink.closed(link, fault),
            Some(_) => report.fail(link, fault),
            None => {}
        }
    }

    fn on_request(&mut self, listener: ListenerId, event: Event, report: &mut Report<'_>) {
        let Some((from, id)) = event.request.and_then(|id| Some((id.peer_address()?, id))) else { return };
        let whole;
        let hello = match Part::decode(&event.data, REQUEST_DATA) {
            None => Hello::decode(&event.data).ok(),
            Some((part, _)) if !part.is_of_greeting() => {
                let next = self.unfinished.continue_parting(&part, REJECTION_DATA);
                return id.reject(&next.unwrap_or_default()).unwrap_or(());
            }
            Some((part, payload)) => {
                whole = match self.unfinished.add(&part, payload) {
                    Some(Some(whole)) => whole,
                    Some(None) => return id.reject(&[MORE]).unwrap_or(()),
                    None => return,
                };
                let buffer_size = usize::from(part.buffer_units.get()) * BUFFER_UNIT;
                (buffer_size >= MIN_BUFFER).then_some(Hello { buffer_size, payload: &whole })
            }
        };
        let Some(Hello { buffer_size, payload }) = hello else {
            if self.warned.insert(listener) {
                after_unlock(move || tracing::warn!(%from, cause = %hello::FOREIGN, "refused a connection"));
            }
            // Another version can tell from our header why it was refused.
            let _ = id.reject(&self.hello(&[], REJECTION_DATA).unwrap_or_default());
            return;
        };
        let link = report.sink.incoming(listener, from.into());
        self.insert(link, id, Phase::Incoming { peer_buffer: buffer_size, reads: event.reads });
        report.sink.received(link, payload);
    }

    fn on_link_event(&mut self, link: LinkId, event: &Event, report: &mut Report<'_>) -> Result<(), Fault> {
        let Some(Connection { id, phase }) = self.connections.get(&link) else { return Ok(()) };
        let (config, reads) = (&self.device.config, self.device.limits.reads);
        let iwarp = self.device.limits.iwarp;
        let dialled = matches!(phase, Phase::Dialling { .. });
        let peer_buffer = match (event.kind, phase, report.links.as_deref_mut()) {
            (RDMA_CM_EVENT_ADDR_RESOLVED, ..) if !self.is_on_this_port(id) => {
                let reason = &"the route to the peer leaves from another RDMA port than the domain's";
                return Err(Fault::new(ErrorKind::Unreachable, reason));
            }
            (RDMA_CM_EVENT_ADDR_RESOLVED, ..) => {
                return id.resolve_route(config.timeouts.connect).map_err(no_route);
            }
            (RDMA_CM_EVENT_ROUTE_RESOLVED, Phase::Dialling { message, .. }, Some(links)) => {
                if iwarp {
                    links
                        .connect(link, (true, reads), |stage| id.transition(stage))
                        .map_err(faults::allocation)?;
                }
                let number = links.pair(link).ok_or(ABANDONED)?.number;
                return id.connect(&self.terms(number, reads, &message.encode())).map_err(no_route);
            }
            (RDMA_CM_EVENT_ADDR_ERROR | RDMA_CM_EVENT_ROUTE_ERROR, ..) => {
                return Err(no_route(io::Error::from_raw_os_error(event.status.saturating_abs())));
            }
            (RDMA_CM_EVENT_CONNECT_RESPONSE, Phase::Dialling { .. }, Some(links)) => {
                let peer_buffer = Hello::decode(&event.data)?.buffer_size;
                links
                    .connect(link, (true, reads.min(event.reads)), |stage| id.transition(stage))
                    .and_then(|()| id.establish())
                    .map_err(abandoned)?;
                peer_buffer
            }
            (RDMA_CM_EVENT_ESTABLISHED, Phase::Accepting { peer_buffer }, _) => *peer_buffer,
            (RDMA_CM_EVENT_ESTABLISHED, Phase::Dialling { .. }, _) if iwarp => {
                Hello::decode(&event.data)?.buffer_size
            }
            (RDMA_CM_EVENT_REJECTED, &Phase::Dialling { ref message, from, to }, _) => {
                let message = on_rejection(link, message, event, report)?;
                self.remove(link);
                // An iWARP queue pair serves one attempt.
                let links = report.links.as_deref_mut().ok_or(ABANDONED)?;
                links.close(link);
                let asked = links.open(link).and_then(|()| self.request(link, from, to, message));
                if let Err(fault) = asked {
                    links.close(link);
                    report.sink.closed(link, fault);
                }
                return Ok(());
            }
            (RDMA_CM_EVENT_UNREACHABLE, Phase::Dialling { .. }, _) if !iwarp => {
                self.watches.entry(link).and_modify(|watch| watch.expired = true);
                return Ok(());
            }
            (RDMA_CM_EVENT_REJECTED | RDMA_CM_EVENT_UNREACHABLE | RDMA_CM_EVENT_CONNECT_ERROR, ..) => {
                return Err(ABANDONED);
            }
            (RDMA_CM_EVENT_DISCONNECTED, ..) => return Err(faults::DISCONNECTED),
            _ => return Ok(()),
        };
        if let Some(links) = &mut report.links {
            links.establish(link, dialled, id.local_address(), peer_buffer);
        }
        self.connections.entry(link).and_modify(|connection| connection.phase = Phase::Established);
        self.unwatch(link);
        Ok(())
    }

    fn request(
        &mut self,
        link: LinkId,
        from: SocketAddr,
        to: SocketAddr,
        message: Message,
    ) -> Result<(), Fault> {
        let id = self.resolving(from, to).map_err(no_route)?;
        self.insert(link, id, Phase::Dialling { message, from, to });
        self.watch(link, from, to);
        Ok(())
    }

    fn on_probe_event(&mut self, link: LinkId, event: &Event) -> Result<(), Fault> {
        let terms = self.terms(PROBE_QUEUE_PAIR, 0, &[]);
        let Some(watch) = self.watches.get_mut(&link) else { return Ok(()) };
        let goes_on = match (event.kind, &watch.probe) {
            (RDMA_CM_EVENT_ADDR_RESOLVED, Some(id)) => {
                id.resolve_route(self.device.config.timeouts.connect).is_ok()
            }
            (RDMA_CM_EVENT_ROUTE_RESOLVED, Some(id)) => {
                watch.asked_at = Some(watch.silence);
                id.connect(&terms).is_ok()
            }
            (RDMA_CM_EVENT_REJECTED, _) if watch.expired => return Err(ABANDONED),
            (RDMA_CM_EVENT_REJECTED, _) => {
                watch.silence = 0;
                false
            }
            _ => false,
        };
        if !goes_on {
            self.end_probe(link);
        }
        Ok(())
    }
}

fn no_route(error: io::Error) -> Fault {
    let reason = &"finding an RDMA path to the peer (check its address, and that its host is up)";
    Fault::os(reason, &error).with_kind(ErrorKind::Unreachable)
}

fn nobody_listens() -> Fault {
    let refused = io::Error::from_raw_os_error(libc::ECONNREFUSED);
    Fault::os(&"nobody listens on that RDMA port number", &refused).with_kind(ErrorKind::Unreachable)
}

fn abandoned(error: io::Error) -> Fault {
    Fault::os(&"completing the connection, which the peer may have given up", &error)
        .with_kind(ErrorKind::PeerLost)
}

/// Passes on the parting in the rejection of `message`. Returns what to say next, or else why the dial ends.
fn on_rejection(
    link: LinkId,
    message: &Message,
    event: &Event,
    report: &mut Report<'_>,
) -> Result<Message, Fault> {
    // iWARP gives an error number, which does not tell whether anybody listens.
    let said =
        (event.status == BY_THE_PROGRAM || event.status < 0) && event.data.iter().any(|byte| *byte != 0);
    match (message, Part::decode(&event.data, REJECTION_DATA)) {
        (Message::Parting(_), _) if !said => Err(CUT_SHORT),
        _ if !said && (event.status == NO_LISTENER || event.status < 0) => Err(nobody_listens()),
        // A full backlog, a dropped request and a listener that ends all reject with no data.
        _ if !said => Err(ABANDONED),
        (Message::Greeting(part, whole), _) if event.data[0] == MORE => {
            Ok(Message::Greeting(part.next(REQUEST_DATA).ok_or(hello::FOREIGN)?, whole.clone()))
        }
        (_, Some((part, payload))) if !part.is_of_greeting() && !payload.is_empty() => {
            report.sink.received(link, payload);
            part.next(REJECTION_DATA).map(Message::Parting).ok_or(ABANDONED)
        }
        _ => {
            let parting = Hello::decode(&event.data)?.payload;
            report.sink.received(link, parting);
            Err(if parting.is_empty() && matches!(message, Message::Greeting(..)) {
                TOO_OLD
            } else {
                ABANDONED
            })
        }
    }
}

impl Connector for Cm {
    fn listen(&mut self, listener: ListenerId, address: SocketAddr) -> Result<SocketAddr> {
        let failed = |error| Error::os(format_args!("listening on {address} with rdma_cm"), error);
        let id = self.new_id().map_err(failed)?;
        match id.bind(address) {
            Err(error) if error.kind() == io::ErrorKind::AddrInUse => return Err(failed(error)),
            Ok(()) if !address.ip().is_loopback() && self.is_on_this_port(&id) => {}
            _ => {
                let (name, own) = (self.device.name(), self.device.interface().address.ip());
                let message = format!("cannot listen on {address}, which is not an address of {name}");
                return Err(Error::new(ErrorKind::InvalidArgument, message).advise(format_args!("use {own}")));
            }
        }
        id.listen(BACKLOG).map_err(failed)?;
        let bound = id.local_address().unwrap_or(address);
        self.owners.insert(id.key(), Owner::Listener(listener));
        self.listeners.insert(listener, id);
        Ok(bound)
    }

    fn unlisten(&mut self, listener: ListenerId) {
        self.warned.remove(&listener);
        if let Some(id) = self.listeners.remove(&listener) {
            self.owners.remove(&id.key());
        }
    }

    fn dial(&mut self, link: LinkId, from: SocketAddr, to: SocketAddr, greeting: &[u8]) -> Result<(), Fault> {
        if to.ip().is_loopback() {
            let reason = &"RDMA cannot use a loopback address; dial the address of the RDMA interface";
            return Err(Fault::new(ErrorKind::Unreachable, reason));
        }
        let message = match self.hello(greeting, REQUEST_DATA) {
            Ok(hello) => Message::Hello(hello),
            Err(fault) if greeting.len() > hello::MAX_PAYLOAD => return Err(fault),
            Err(_) => {
                let ticket = ferrofab_os::random().map_err(|error| Fault::os(&"drawing a ticket", &error))?;
                let units = (self.device.config.buffer_size / BUFFER_UNIT) as u16;
                Message::Greeting(Part::of_greeting(ticket, greeting.len(), units), greeting.to_vec())
            }
        };
        self.request(link, from, to, message)
    }

    fn detach(&mut self, link: LinkId) -> Option<Pending> {
        let Connection { id, phase: Phase::Incoming { peer_buffer, reads } } = self.remove(link)? else {
            return None;
        };
        Some(Pending(super::Request::Cm(Request { id, peer_buffer, reads })))
    }

    fn accept(&mut self, link: LinkId, pending: Pending, links: &mut Links) -> Result<(), Fault> {
        let super::Request::Cm(Request { mut id, peer_buffer, reads }) = pending.0 else {
            return Err(MISPLACED);
        };
        if !self.is_on_this_port(&id) {
            return Err(MISPLACED);
        }
        let (from, to) = id.local_address().zip(id.peer_address()).ok_or(ABANDONED)?;
        let (number, hello) = (links.pair(link).ok_or(ABANDONED)?.number, self.hello(&[], REQUEST_DATA)?);
        let reads = reads.min(self.device.limits.reads);
        id.migrate(&self.channel)
            .and_then(|()| links.connect(link, (false, reads), |stage| id.transition(stage)))
            .and_then(|()| id.accept(&self.terms(number, reads, &hello)))
            .map_err(abandoned)?;
        self.insert(link, id, Phase::Accepting { peer_buffer });
        self.watch(link, from, to);
        Ok(())
    }

    fn reject(&mut self, link: LinkId, parting: &[u8]) {
        let Some(connection) = self.remove(link) else { return };
        let data = self.hello(parting, REJECTION_DATA).ok().or_else(|| {
            let ticket = ferrofab_os::random().ok()?;
            Some(self.unfinished.start_parting(link, ticket, parting, REJECTION_DATA))
        });
        // It fails if the dialler has gone.
        let _ = connection.id.reject(&data.unwrap_or_default());
    }

    fn is_rejecting(&self, link: LinkId) -> bool {
        self.unfinished.has_parting(link)
    }

    fn close(&mut self, link: LinkId) {
        self.unfinished.close(link);
        self.remove(link);
    }

    fn poll(&mut self, report: &mut Report<'_>) {
        for _ in 0..EVENTS {
            let Some(event) = self.channel.next_event() else { break };
            let removed = event.kind == RDMA_CM_EVENT_DEVICE_REMOVAL;
            report.device_gone |= removed;
            // An id with no owner has been detached. Accepting it finds out what became of it.
            let (link, outcome) = match self.owners.get(&event.key).copied() {
                None => continue,
                Some(Owner::Listener(listener)) if removed => {
                    let device = self.device.name().to_owned();
                    after_unlock(move || tracing::warn!(device, "a listener's RDMA device was removed"));
                    self.unlisten(listener);
                    continue;
                }
                Some(Owner::Listener(listener)) => {
                    self.on_request(listener, event, report);
                    continue;
                }
                Some(Owner::Link(link) | Owner::Probe(link)) if removed => (link, Err(faults::DEVICE_GONE)),
                Some(Owner::Link(link)) => (link, self.on_link_event(link, &event, report)),
                Some(Owner::Probe(link)) => (link, self.on_probe_event(link, &event)),
            };
            if let Err(fault) = outcome {
                self.fail(link, fault, report);
            }
        }
    }

    fn is_busy(&self) -> bool {
        !self.watches.is_empty()
    }

    fn tick(&mut self, report: &mut Report<'_>) {
        if self.device.limits.iwarp {
            return;
        }
        for link in self.watches.keys().copied().collect::<Vec<_>>() {
            let Some(watch) = self.watches.get_mut(&link) else { continue };
            watch.silence += 1;
            let (from, to) = (watch.from, watch.to);
            // The kernel repeats a lost request only after seconds, which may be past the deadline.
            let lost = watch.asked_at.is_some_and(|at| watch.silence >= at + PATIENCE);
            if is_overdue(&self.device, watch.silence) {
                self.fail(link, NO_ANSWER, report);
            } else if watch.silence >= PATIENCE
                && (watch.probe.is_none() || lost)
                && let Ok(probe) = self.resolving(from, to)
            {
                self.end_probe(link);
                self.owners.insert(probe.key(), Owner::Probe(link));
                self.watches.entry(link).and_modify(|watch| watch.probe = Some(probe));
            }
        }
    }
}
