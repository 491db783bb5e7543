//! Datagrams, on one unreliable queue pair. `rdma_cm` finds the queue pair that is at an address.

use std::collections::{HashMap, VecDeque};
use std::io;
use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use ferrofab_core::{Access, Address, ErrorKind, Fault};
use ferrofab_engine::{DatagramSocket, Received};
use ferrofab_os::{Interest, Poller, clock};
use ferrofab_verbs_sys::rdma_cm_event_type::*;

use crate::ledger::Ticket;
use crate::sys::Process;
use crate::sys::cm::{Channel, Event, Id, Key, Terms};
use crate::sys::datagram_pair::{DatagramPair, Destination, ROUTE_HEADER};
use crate::sys::memory::{ProtectionDomain, Slab};
use crate::sys::queue_pair::Stage;
use crate::sys::queues::{BATCH, Completion, Receive};
use crate::{Device, connect, faults};

/// A packet starts with its sender's address, after a byte with the length of that.
const SENDER: usize = 32;
/// A packet that is longer than its buffer would stop the queue pair, and a peer's MTU may be larger than ours.
const LARGEST_MTU: usize = 4096;
const SEND_BUFFERS: u32 = 32;
const RECEIVE_BUFFERS: u32 = 96;
/// The packets that wait for a buffer, and those that wait for each address to be found.
const BACKLOG: usize = 256;
/// An address that is in use is looked up again after this long, since its owner may have restarted.
const FRESH_FOR: Duration = Duration::from_secs(2);
/// How long closing waits for the packets that have not left.
const PARTING_TIME: Duration = Duration::from_millis(500);

/// What the engine may send at once, or zero where there are no datagrams.
pub(crate) fn max_packet(device: &Device) -> usize {
    if device.limits.iwarp || device.connects_over_tcp() { 0 } else { (128 << device.state.mtu) - SENDER }
}

#[derive(Default)]
struct Route {
    destination: Option<Arc<Destination>>,
    stale_at: Duration,
    asking: bool,
    waiting: Vec<Vec<u8>>,
}

pub(crate) struct UnreliableDatagrams {
    /// Declared first, so that the device stops before what it uses is freed.
    pair: DatagramPair,
    /// By send buffer, where the packet in it is going.
    sending: Vec<Option<Arc<Destination>>>,
    /// The send buffers, and then the receive buffers.
    slab: Slab,
    outgoing: VecDeque<(Arc<Destination>, Vec<u8>)>,
    arrived: VecDeque<Completion>,
    routes: HashMap<SocketAddr, Route>,
    questions: HashMap<Key, (Id, SocketAddr)>,
    _listener: Id,
    channel: Arc<Channel>,
    /// The tick of the kernel in which the channel was last read.
    looked_at: Option<Duration>,
    armed: bool,
    /// A request has failed, after which the queue pair does nothing.
    stopped: bool,
    address: SocketAddr,
    device: Arc<Device>,
    process: Process,
}

impl UnreliableDatagrams {
    pub(crate) fn bind(
        device: &Arc<Device>,
        domain: &Arc<ProtectionDomain>,
        address: SocketAddr,
        poller: &Poller,
    ) -> io::Result<Self> {
        let channel = Channel::new()?;
        let listener = Id::for_datagrams(&channel, None)?;
        listener.bind(address)?;
        let is_here =
            listener.binding().is_some_and(|it| it.device == device.name() && it.port == device.port);
        let address = listener.local_address().filter(|_| is_here).ok_or(io::ErrorKind::AddrNotAvailable)?;
        let (count, size) = (SEND_BUFFERS + RECEIVE_BUFFERS, ROUTE_HEADER + LARGEST_MTU);
        let slab = Slab::new(domain, count as usize, size, Access::empty())?;
        let pair = DatagramPair::new(
            domain,
            SEND_BUFFERS,
            RECEIVE_BUFFERS,
            listener.transition(Stage::Initialised)?,
        )?;
        listener.listen(u16::MAX)?;
        for descriptor in [channel.as_fd(), pair.queues.notifications()] {
            poller.add(descriptor, Poller::WAKER, Interest::Read)?;
        }
        let socket = Self {
            pair,
            sending: vec![None; SEND_BUFFERS as usize],
            slab,
            outgoing: VecDeque::new(),
            arrived: VecDeque::new(),
            routes: HashMap::new(),
            questions: HashMap::new(),
            _listener: listener,
            channel,
            looked_at: None,
            armed: false,
            stopped: false,
            address,
            device: Arc::clone(device),
            process: Process::current(),
        };
        (SEND_BUFFERS..count).for_each(|index| socket.offer(index));
        Ok(socket)
    }

    fn offer(&self, index: u32) {
        let Slab { buffer_size: len, key, .. } = self.slab;
        // SAFETY: the buffer is registered, and is not looked at until its completion.
        unsafe {
            self.pair.post_receive(Receive {
                ticket: Ticket(index.into()),
                ptr: self.slab.buffer(index),
                len,
                key,
            })
        }
    }

    /// Takes events and completions, and gives the device the packets that wait.
    fn turn(&mut self) {
        let now = Some(clock::coarse());
        if std::mem::replace(&mut self.looked_at, now) != now || !self.questions.is_empty() {
            for _ in 0..BACKLOG {
                let Some(event) = self.channel.next_event() else { break };
                self.on_event(event);
            }
        }
        self.pair.queues.poll(|done| {
            self.stopped |= !done.succeeded();
            match done.ticket() {
                Some(_) => self.arrived.extend(done.succeeded().then_some(done)),
                None => self.sending[done.id as usize] = None,
            }
        });
        while let Some(index) = self.sending.iter().position(Option::is_none)
            && let Some((destination, packet)) = self.outgoing.pop_front()
        {
            let buffer = self.slab.buffer(index as u32);
            assert!(packet.len() <= self.slab.buffer_size);
            // SAFETY: the packet fits a buffer that is free. That and the destination are kept until the completion.
            let posted = unsafe {
                buffer.copy_from_nonoverlapping(packet.as_ptr(), packet.len());
                self.pair.post_send(index as u32, &destination, (buffer, packet.len(), self.slab.key))
            };
            self.sending[index] = posted.ok().map(|()| destination);
        }
    }

    fn ask(&mut self, (from, to): (SocketAddr, SocketAddr)) -> io::Result<()> {
        let id = Id::for_datagrams(&self.channel, self.device.config.type_of_service)?;
        id.resolve_address(from, to, self.device.config.timeouts.connect)?;
        self.questions.insert(id.key(), (id, to));
        Ok(())
    }

    fn on_event(&mut self, Event { key, kind, request, answer, .. }: Event) {
        let terms = Terms {
            queue_pair: self.pair.number(),
            reads: 0,
            retry_count: 0,
            shares_receives: false,
            data: &[],
        };
        if let Some(request) = request {
            // If this fails, the peer asks again.
            let _ = request.accept(&terms);
        }
        let Some((id, to)) = self.questions.get(&key) else { return };
        let goes_on = match kind {
            RDMA_CM_EVENT_ADDR_RESOLVED => id.resolve_route(self.device.config.timeouts.connect).is_ok(),
            RDMA_CM_EVENT_ROUTE_RESOLVED => id.connect(&terms).is_ok(),
            _ => false,
        };
        if goes_on {
            return;
        }
        let route = self.routes.entry(*to).or_default();
        self.questions.remove(&key);
        route.asking = false;
        let found =
            answer.and_then(|answer| Destination::new(&self.pair.queues.domain, answer).ok()).map(Arc::new);
        let waiting = std::mem::take(&mut route.waiting);
        if let Some(destination) = found {
            route.stale_at = clock::coarse() + FRESH_FOR;
            self.outgoing.extend(waiting.into_iter().map(|packet| (Arc::clone(&destination), packet)));
            route.destination = Some(destination);
        }
    }

    /// The sender and the engine's packet.
    fn parse(bytes: &[u8]) -> Option<(Address, &[u8])> {
        let (sender, packet) = bytes.get(ROUTE_HEADER..)?.split_first_chunk::<SENDER>()?;
        Some((Address::from_bytes(sender.get(1..=sender[0].into())?).ok()?, packet))
    }
}

impl DatagramSocket for UnreliableDatagrams {
    fn address(&self) -> Address {
        self.address.into()
    }

    fn send(&mut self, to: &Address, packet: &[u8]) -> Result<bool, Fault> {
        self.process.is_current().then_some(()).ok_or(faults::FORKED)?;
        if self.stopped {
            return Err(Fault::new(
                ErrorKind::Device,
                &"the device has stopped this datagram endpoint; open another",
            ));
        }
        let ends = connect::dial_addresses(&self.device, Some(&self.address()), to)?;
        let route = self.routes.entry(ends.1).or_default();
        if !route.asking && clock::coarse() >= route.stale_at {
            let no_path = |error| Fault::os(&"finding an RDMA path to the peer", &error);
            self.ask(ends).map_err(no_path)?;
            self.routes.entry(ends.1).or_default().asking = true;
        }
        let sender = self.address().to_bytes();
        let mut whole = [&[sender.len() as u8][..], &sender].concat();
        whole.resize(SENDER, 0);
        whole.extend_from_slice(packet);
        match self.routes.entry(ends.1).or_default() {
            Route { destination: Some(destination), .. } if self.outgoing.len() < BACKLOG => {
                self.outgoing.push_back((Arc::clone(destination), whole));
            }
            Route { destination: None, waiting, .. } if waiting.len() < BACKLOG => waiting.push(whole),
            _ => return Ok(false),
        }
        self.turn();
        Ok(true)
    }

    fn receive(&mut self, into: &mut [u8]) -> Received {
        if !self.process.is_current() {
            return Received::Nothing;
        }
        if std::mem::take(&mut self.armed) {
            self.pair.queues.clear();
            self.looked_at = None;
        }
        self.turn();
        let Some(done) = self.arrived.pop_front() else { return Received::Nothing };
        let index = done.ticket().map_or(0, |ticket| ticket.0 as u32);
        // SAFETY: the device has filled so much of the buffer, and gets it back only after this.
        let bytes = unsafe {
            std::slice::from_raw_parts(self.slab.buffer(index), self.slab.buffer_size.min(done.len as usize))
        };
        let received = Self::parse(bytes).map_or(Received::Junk, |(from, packet)| {
            let len = packet.len().min(into.len());
            into[..len].copy_from_slice(&packet[..len]);
            Received::From(from, len)
        });
        self.offer(index);
        received
    }

    fn arm(&mut self) -> bool {
        if self.process.is_current() {
            self.armed = true;
            // A device that refuses this has gone, and brings nothing more.
            let _ = self.pair.queues.notify();
            (0..(SEND_BUFFERS + RECEIVE_BUFFERS) / BATCH as u32).for_each(|_| self.turn());
        }
        self.arrived.is_empty() || !self.process.is_current()
    }
}

impl Drop for UnreliableDatagrams {
    fn drop(&mut self) {
        let start = Instant::now();
        let is_busy = |this: &Self| {
            this.sending.iter().any(Option::is_some)
                || this.routes.values().any(|route| !route.waiting.is_empty())
        };
        while self.process.is_current() && is_busy(self) && start.elapsed() < PARTING_TIME {
            self.turn();
            std::thread::yield_now();
        }
    }
}
