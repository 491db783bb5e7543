//! Making links, and polling only those that carry traffic.
//!
//! A link that has been quiet for a while is left out of polls, and its next message rings a doorbell, as it does for a
//! sleeper. A spinning poll looks for doorbells and new links only now and then. A program that sleeps between polls looks
//! each time.

mod local;

use std::io;
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::Duration;

use ferrofab_core::{Address, Error, ErrorKind, Fault, Result, Statistics};
use ferrofab_engine::{DatagramSocket, LinkId, ListenerId, Local, Path, Sink, Transport};
use ferrofab_os::interfaces::{self, Interface};
use ferrofab_os::internal::{Pace, after_unlock};
use ferrofab_os::{Acceptors, Interest, Poller, Ready, Table, clock};
use socket2::{SockAddr, Socket};

use crate::Options;
use crate::datagrams::LocalDatagrams;
use crate::link::{Link, Rings, SCRIBBLED, no_memory};
use crate::ring::{Pool, barrier};
use crate::segment::Segment;
use crate::socket::{self, packet};
use crate::windows::Heap;

/// Beyond this, the round trip of a rendezvous is lost in the time of the copy.
pub(crate) const EAGER_LIMIT: usize = 128 << 10;
/// A link that carries nothing for this long is no longer polled, and its peer rings a doorbell.
const IDLE_TIME: Duration = Duration::from_millis(10);
/// An arena gives back what its traffic has not called for during this long.
const TRIM_PERIOD: Duration = Duration::from_millis(500);
/// A message waits behind no more of a long transfer than this, and what is in the ring.
const CHUNK: usize = 128 << 10;
/// This many links are polled however idle they are.
const ALWAYS_POLLED: usize = 2;

fn on_this_host(address: &Address) -> io::Result<SocketAddr> {
    let is_here = |socket: &SocketAddr| socket.ip().is_unspecified() || interfaces::is_local(socket.ip());
    address.socket().filter(is_here).ok_or(io::ErrorKind::AddrNotAvailable.into())
}

/// The links of one domain.
pub struct ShmTransport {
    links: Table<Link>,
    /// The links whose rings every poll reads.
    active: Vec<u32>,
    /// The links whose last write found no room.
    blocked: Vec<u32>,
    pace: Pace,
    pruned_at: Duration,
    pool: Arc<Pool>,
    /// When arenas were last held to their share, and when their period last ended.
    balanced_at: Duration,
    trimmed_at: Duration,
    /// The poller's timer is running.
    timing: bool,
    /// Its shared windows, from the first on.
    heap: Option<Arc<Heap>>,
    /// Some link may be due an invitation.
    uninvited: bool,
    invited_at: Duration,
    options: Options,
    poller: Poller,
    ready: Vec<Ready>,
    acceptors: Acceptors,
    realm: &'static str,
    home: Interface,
    doorbells: u64,
    fetched_bytes: u64,
}

impl ShmTransport {
    /// A transport that meets only others of the same `realm`, and that names wildcard listeners by `home`.
    pub fn new(realm: &'static str, home: Interface, options: Options) -> Result<Self> {
        // Registering can take milliseconds, which belong in set-up.
        barrier::is_available();
        Ok(Self {
            links: Table::default(),
            active: Vec::new(),
            blocked: Vec::new(),
            pace: Pace::default(),
            pruned_at: Duration::ZERO,
            pool: Arc::default(),
            balanced_at: Duration::ZERO,
            trimmed_at: Duration::ZERO,
            timing: false,
            heap: None,
            uninvited: false,
            invited_at: Duration::ZERO,
            options,
            poller: Poller::new().map_err(|error| Error::os("making an epoll set", error))?,
            ready: Vec::new(),
            acceptors: Acceptors::default(),
            realm,
            home,
            doorbells: 0,
            fetched_bytes: 0,
        })
    }

    /// Reads the rings, with no system call. Returns whether any had something.
    #[inline(always)]
    pub fn poll_rings(&mut self, spinning: bool, sink: &mut impl Sink) -> bool {
        let mut found = false;
        for &number in &self.active {
            if let Some(link) = self.links.get_mut(number)
                && link.rings.as_ref().is_some_and(|rings| rings.reader.is_ready())
            {
                link.read_ring(LinkId(number), spinning, sink);
                found = true;
            }
        }
        found
    }

    /// Looks for new links, doorbells and deaths, which takes a system call.
    #[inline(never)]
    pub fn poll_sockets(&mut self, sink: &mut impl Sink) {
        self.poller.poll(&mut self.ready);
        for index in 0..self.ready.len() {
            let token = self.ready[index].token;
            if let Ok(number) = u32::try_from(token) {
                self.read_socket(number, sink);
            } else if let Some(listener) = Acceptors::owner(token) {
                self.accept_all(ListenerId(listener), sink);
            } else if token == Poller::TIMER {
                self.timing = false;
                self.poller.set_timer(None);
                self.acceptors.resume(&self.poller);
            }
        }
        self.blocked.retain(|&number| {
            let writer =
                self.links.get(number).and_then(|link| link.rings.as_ref()).map(|rings| &rings.writer);
            if writer.is_some_and(|writer| writer.corrupt) {
                sink.closed(LinkId(number), SCRIBBLED);
            }
            writer.is_some_and(|writer| writer.blocked)
        });
        if self.active.len() > ALWAYS_POLLED && clock::coarse() >= self.pruned_at + IDLE_TIME {
            self.prune();
        }
        if self.pool.has_claimants() {
            self.trim();
        }
        if self.owes_invitations() && clock::coarse() >= self.invited_at + IDLE_TIME {
            self.invite_again();
        }
    }

    fn owes_invitations(&self) -> bool {
        self.uninvited && self.heap.is_some()
    }

    fn trim(&mut self) {
        let now = clock::coarse();
        let period = now >= self.trimmed_at + TRIM_PERIOD;
        if period || (now >= self.balanced_at + IDLE_TIME && self.pool.take_refusal()) {
            self.balanced_at = now;
            self.trimmed_at = if period { now } else { self.trimmed_at };
            self.links
                .iter_mut()
                .filter_map(|(_, link)| link.rings.as_mut())
                .for_each(|rings| rings.writer.trim(period));
        }
    }

    /// Whether the two sides of a link have come to share memory.
    pub fn has_memory(&self, link: LinkId) -> bool {
        self.links.get(link.0).is_some_and(|link| link.rings.is_some())
    }

    /// Makes the writers of the polled links that pass `test` look for a sleeper again.
    fn end_waivers(&mut self, test: impl Fn(&Link) -> bool) {
        let mut waived = false;
        for &number in &self.active {
            let rings =
                self.links.get_mut(number).filter(|link| test(link)).and_then(|link| link.rings.as_mut());
            waived |= rings.is_some_and(|rings| rings.reader.end_waiver());
        }
        if waived {
            barrier::fence_writers();
        }
    }

    fn prune(&mut self) {
        self.pruned_at = clock::coarse();
        self.end_waivers(|link| !link.used);
        self.active.retain(|&number| {
            let Some(link) = self.links.get_mut(number) else { return false };
            link.active = std::mem::take(&mut link.used)
                || link.rings.as_ref().is_some_and(|rings| !rings.reader.arm());
            link.active
        });
    }

    fn activate(&mut self, number: u32) {
        if let Some(link) = self.links.get_mut(number).filter(|link| link.rings.is_some() && !link.active) {
            link.active = true;
            link.used = true;
            self.active.push(number);
        }
    }

    fn read_socket(&mut self, number: u32, sink: &mut impl Sink) {
        if let Some(link) = self.links.get_mut(number) {
            link.read_socket(LinkId(number), &self.pool, sink);
            self.activate(number);
        }
    }

    fn accept_all(&mut self, listener: ListenerId, sink: &mut impl Sink) {
        for _ in 0..Acceptors::BATCH {
            match self.acceptors.accept::<Socket>(&self.poller, listener.0) {
                Ok(Some((socket, _))) if !socket::is_same_user(&socket) => {
                    after_unlock(|| tracing::warn!("refused a connection from another user"))
                }
                Ok(Some((socket, _))) => {
                    let Ok(from) = socket.peer_addr() else { continue };
                    let link = sink.incoming(listener, self.address_of(&from));
                    match self.adopt(link, Link::new(socket, false, None)) {
                        Ok(()) => self.read_socket(link.0, sink),
                        Err(fault) => sink.closed(link, fault),
                    }
                }
                Ok(None) => return,
                Err(error) => {
                    after_unlock(move || tracing::warn!(%error, "cannot accept a connection for now"));
                    sink.crowded();
                    self.timing = true;
                    return self.poller.set_timer(Some(Acceptors::REST));
                }
            }
        }
    }

    fn address_of(&self, name: &SockAddr) -> Address {
        self.home.advertise(socket::address_in(name).unwrap_or(self.home.address)).into()
    }

    fn adopt(&mut self, id: LinkId, link: Link) -> Result<(), Fault> {
        self.poller
            .add(&link.socket, id.0.into(), Interest::Read)
            .map_err(|error| Fault::os(&"cannot watch the link's socket", &error))?;
        self.links.insert(id.0, link);
        self.activate(id.0);
        Ok(())
    }

    fn take(&mut self, id: LinkId) -> Option<Link> {
        let link = self.links.remove(id.0)?;
        self.shut_out(&link);
        self.poller.remove(&link.socket);
        if link.active {
            self.active.retain(|number| *number != id.0);
        }
        self.blocked.retain(|number| *number != id.0);
        Some(link)
    }

    #[cold]
    fn note_blocked(&mut self, id: LinkId) {
        if !self.blocked.contains(&id.0) {
            self.blocked.push(id.0);
        }
    }
}

fn dial_fault(error: io::Error) -> Fault {
    match error.kind() {
        // The listener's backlog is full, or it has just gone.
        io::ErrorKind::WouldBlock => {
            Fault::new(ErrorKind::PeerLost, &"the listener has too many connections waiting")
        }
        _ => Fault::os(&"cannot connect", &error),
    }
}

// SAFETY: it posts and registers nothing, and `poller` lives as long as it does.
unsafe impl Transport for ShmTransport {
    type Pending = Socket;

    fn listen(&mut self, listener: ListenerId, address: &Address) -> Result<Address> {
        let mut listen = || {
            let (socket, bound) = socket::bind_listener(self.realm, on_this_host(address)?)?;
            self.acceptors.listen(&self.poller, listener.0, socket)?;
            io::Result::Ok(self.home.advertise(bound).into())
        };
        listen().map_err(|error| Error::os(format_args!("shm cannot listen at {address}"), error))
    }

    fn bind_datagrams(&mut self, address: &Address) -> Result<Box<dyn DatagramSocket>> {
        let bound =
            on_this_host(address).and_then(|address| LocalDatagrams::bind(&self.home, address, &self.poller));
        Ok(Box::new(bound.map_err(|error| Error::os(format_args!("shm cannot bind {address}"), error))?))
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
        let elsewhere =
            Fault::new(ErrorKind::Unreachable, &"the peer is on another host, and shm reaches only this one");
        let to = to.socket().filter(|to| interfaces::is_local(to.ip())).ok_or(elsewhere)?;
        let from = from.and_then(Address::socket).unwrap_or(SocketAddr::new(self.home.address.ip(), 0));
        let socket = socket::connect(self.realm, from, to).map_err(dial_fault)?;
        if !socket::is_same_user(&socket) {
            return Err(Fault::new(ErrorKind::Unauthorised, &"the listener belongs to another user"));
        }
        socket::send(&socket, packet::BYTES, greeting, None).map_err(dial_fault)?;
        self.pace.hurry();
        self.adopt(link, Link::new(socket, true, None))
    }

    fn detach(&mut self, link: LinkId) -> Option<Socket> {
        self.take(link).map(|link| link.socket.into_inner())
    }

    fn accept(&mut self, link: LinkId, socket: Socket) -> Result<(), Fault> {
        let (segment, file) = Segment::create().map_err(|error| {
            // A bare end would look like a listener that has gone, and the dialler would keep trying.
            let errno = error.raw_os_error().and_then(|errno| errno.try_into().ok()).unwrap_or(0);
            let _ = socket::send(&socket, packet::NO_MEMORY, &[errno], None);
            no_memory(&"cannot make the link's memory", &error)
        })?;
        socket::send(&socket, packet::MEMORY, &[], Some(file.as_fd()))
            .map_err(|error| Fault::os(&"cannot pass the link's memory", &error))?;
        self.adopt(link, Link::new(socket, false, Some(Rings::new(segment, &self.pool))))
    }

    fn reject(&mut self, link: LinkId, parting: &[u8]) {
        // If this fails, the dialler has gone.
        self.links.get(link.0).map(|link| socket::send(&link.socket, packet::BYTES, parting, None));
    }

    fn close(&mut self, link: LinkId) -> bool {
        // A forked child may hold the descriptor too, and must not keep the link alive.
        self.take(link).map(|link| link.socket.shutdown(std::net::Shutdown::Both));
        self.acceptors.resume(&self.poller);
        true
    }

    fn path(&self, link: LinkId) -> Path {
        let mut path = Path::new("shm");
        path.eager_limit = Some(EAGER_LIMIT);
        path.lingers = true;
        path.chunk = CHUNK;
        path.local = self
            .links
            .get(link.0)
            .and_then(|link| link.socket.local_addr().ok())
            .map(|name| self.address_of(&name));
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
        let taken = unsafe { self.links.get_mut(link.0)?.rings.as_mut()?.writer.write_shared(head, body) };
        if taken != Some(body.len()) {
            self.note_blocked(link);
        }
        taken
    }

    #[inline(always)]
    fn flush(&mut self, link: LinkId) {
        if let Some(link) = self.links.get_mut(link.0)
            && link.rings.as_mut().is_some_and(|rings| rings.writer.flush())
        {
            link.ring_doorbell();
            self.doorbells += 1;
        }
    }

    #[inline(always)]
    fn poll(&mut self, sink: &mut impl Sink) {
        let found = self.poll_rings(self.pace.is_spinning(), sink);
        if self.pace.is_due(found) {
            self.poll_sockets(sink);
        }
    }

    fn descriptor(&self) -> BorrowedFd<'_> {
        self.poller.as_fd()
    }

    fn arm(&mut self) -> bool {
        self.pace.hurry();
        self.end_waivers(|_| true);
        let has_chores = self.pool.has_claimants() || self.owes_invitations();
        if has_chores && !std::mem::replace(&mut self.timing, true) {
            // The coarse clock runs behind.
            self.poller.set_timer(Some(TRIM_PERIOD + IDLE_TIME));
        }
        let links = &mut self.links;
        let mut all = |numbers: &[u32], arm: fn(&mut Rings) -> bool| {
            numbers
                .iter()
                .all(|number| links.get_mut(*number).and_then(|link| link.rings.as_mut()).is_none_or(arm))
        };
        all(&self.active, |rings| rings.reader.arm())
            && all(&self.blocked, |rings| {
                !rings.writer.corrupt && (!rings.writer.blocked || rings.writer.arm())
            })
    }

    #[inline(always)]
    fn local(&mut self) -> Option<&mut dyn Local> {
        Some(self)
    }

    fn statistics(&self, statistics: &mut Statistics) {
        statistics.add("shm_wakeups", self.doorbells);
        statistics.add("shm_fetched_bytes", self.fetched_bytes);
        statistics.add("shm_links_polled", self.active.len() as u64);
    }
}
