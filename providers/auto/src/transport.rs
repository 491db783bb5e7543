//! Three transports as one: each link goes by shm if it can, and else by verbs if it can, and else by tcp.

use std::collections::VecDeque;
use std::os::fd::{AsFd, BorrowedFd};

use ferrofab_core::{Access, Address, Error, ErrorKind, Fault, Registration, Result, Statistics};
use ferrofab_engine::{
    DatagramSocket, LinkId, ListenerId, Local, OneSided, Path, Posted, Sink, Transport, is_shortage,
};
use ferrofab_os::internal::Pace;
use ferrofab_os::{Interest, Poller, Table};
use ferrofab_shm::ShmTransport;
use ferrofab_tcp::TcpTransport;
use ferrofab_verbs::VerbsTransport;

use crate::directions::Detour;
use crate::rdma::Rdma;
use crate::reasons;
use crate::routes::{Fresh, Routes, Tap, Way};

/// How many more polls look at tcp after it was last used. A look costs a system call, which
/// would be most of a local message's latency.
const WARMTH: u32 = 512;
/// While local traffic keeps coming, warm tcp is looked at once in this many polls.
const NETWORK_SHARE: u32 = 16;
/// The ports to try when any will do, but shm has the name of the one that the network gave.
const PORT_TRIES: usize = 16;
/// How many failed shm dials are remembered until their next attempt.
const MAX_UNSHARED: usize = 1024;

pub(crate) enum Pending {
    Shm(<ShmTransport as Transport>::Pending),
    Tcp(<TcpTransport as Transport>::Pending),
    Verbs(<VerbsTransport as Transport>::Pending),
}

pub(crate) struct AutoTransport {
    shm: ShmTransport,
    routes: Routes,
    pace: Pace,
    warmth: u32,
    rdma: Option<Box<Rdma>>,
    tcp: TcpTransport,
    uses_shm: bool,
    /// Listeners that answered by shm but could not share memory. The next dial to each skips shm.
    unshared: VecDeque<(Address, Fault)>,
    /// The dials by the network whose handshake has not ended, each with why it is not by shm.
    fallbacks: Table<(Address, Fault)>,
    poller: Poller,
}

/// Calls a method of whichever transport has the link.
macro_rules! routed {
    ($self:ident.$method:ident($link:ident $(, $argument:expr)*), $rdma:expr) => {
        match ($self.routes.way($link), $rdma) {
            (Way::Shm, _) => $self.shm.$method($link $(, $argument)*),
            (Way::Verbs, Some(rdma)) => rdma.verbs.$method($link $(, $argument)*),
            _ => $self.tcp.$method($link $(, $argument)*),
        }
    };
    ($self:ident.$method:ident($($argument:tt)*)) => { routed!($self.$method($($argument)*), &mut $self.rdma) };
}

impl AutoTransport {
    pub(crate) fn new(
        shm: ShmTransport,
        uses_shm: bool,
        tcp: TcpTransport,
        rdma: Option<Rdma>,
    ) -> Result<Self> {
        let watch_all = |poller: Poller| {
            let verbs = rdma.as_ref().map(|rdma| rdma.verbs.descriptor());
            let mut descriptors = [shm.descriptor(), tcp.descriptor()].into_iter().chain(verbs);
            descriptors.try_for_each(|each| poller.add(each, 0, Interest::Read)).map(|()| poller)
        };
        let poller =
            Poller::new().and_then(watch_all).map_err(|error| Error::os("making an epoll set", error))?;
        let (routes, pace, unshared, fallbacks) = Default::default();
        let rdma = rdma.map(Box::new);
        Ok(Self { shm, routes, pace, warmth: 0, rdma, tcp, uses_shm, unshared, fallbacks, poller })
    }

    fn verbs(&mut self) -> Option<&mut VerbsTransport> {
        self.rdma.as_mut().map(|rdma| &mut rdma.verbs)
    }

    /// # Safety
    ///
    /// `body` is readable.
    #[inline(never)]
    unsafe fn send_by_network(&mut self, link: LinkId, head: &[u8], body: *const [u8]) -> Option<usize> {
        if self.routes.way(link) == Way::Tcp {
            self.warmth = WARMTH;
        }
        // SAFETY: the caller's promise.
        unsafe { routed!(self.send_shared(link, head, body)) }
    }

    #[inline(never)]
    fn flush_network(&mut self, link: LinkId) {
        routed!(self.flush(link));
    }

    #[inline(never)]
    fn poll_tcp(&mut self, sink: &mut impl Sink) {
        let mut tap = Tap::new(sink, &mut self.routes, Way::Tcp);
        self.tcp.poll(&mut tap);
        if tap.heard {
            self.warmth = WARMTH;
        }
        self.routes.ungreeted.retain(|link| {
            self.tcp.flush(*link);
            self.tcp.held(*link) > 0
        });
        self.attend(sink);
    }

    /// Returns whether it had something.
    #[inline(never)]
    fn poll_verbs(&mut self, sink: &mut impl Sink) -> bool {
        let mut tap = Tap::new(sink, &mut self.routes, Way::Verbs);
        self.rdma.iter_mut().for_each(|rdma| rdma.verbs.poll(&mut tap));
        let heard = tap.heard;
        self.attend(sink);
        heard
    }

    #[inline]
    fn attend(&mut self, sink: &mut impl Sink) {
        if let Some(rdma) = self.rdma.as_mut().filter(|_| !self.routes.due.is_empty()) {
            rdma.attend(&mut self.tcp, &mut self.routes, sink);
            self.warmth = WARMTH;
        }
    }

    #[inline(never)]
    fn poll_everything(&mut self, sink: &mut impl Sink) {
        self.shm.poll_sockets(&mut Tap::new(sink, &mut self.routes, Way::Shm));
        self.poll_tcp(sink);
        if let Some(verbs) = self.verbs() {
            verbs.hurry();
            self.poll_verbs(sink);
        }
    }

    fn listen_on_network(&mut self, listener: ListenerId, address: &Address) -> Result<Address> {
        match &mut self.rdma {
            Some(rdma) if rdma.is_alone() => rdma.verbs.listen(listener, address),
            rdma => self.tcp.listen(listener, address).inspect(|bound| {
                rdma.iter_mut().for_each(|rdma| rdma.listen(listener, address, bound, &mut self.routes));
            }),
        }
    }

    fn unlisten_on_network(&mut self, listener: ListenerId) {
        self.routes.directions.remove(listener.0);
        self.tcp.unlisten(listener);
        self.verbs().into_iter().for_each(|verbs| verbs.unlisten(listener));
    }

    fn dial_network(
        &mut self,
        link: LinkId,
        from: Option<&Address>,
        to: &Address,
        greeting: &[u8],
    ) -> Result<(), Fault> {
        self.routes.set(link, Way::Tcp);
        self.warmth = WARMTH;
        if let Some(rdma) = &mut self.rdma {
            if rdma.is_alone() {
                self.routes.set(link, Way::Verbs);
                return rdma.verbs.connect(link, from, to, greeting);
            } else if rdma.enquire(
                (link, Detour::new(from, to, greeting)),
                &mut self.tcp,
                &mut self.routes,
            )? {
                return Ok(());
            }
        }
        self.tcp.connect(link, from, to, greeting)
    }
}

// SAFETY: one-sided access is all verbs's, which keeps those promises, and `poller` lives as long as this.
unsafe impl Transport for AutoTransport {
    type Pending = Pending;

    fn listen(&mut self, listener: ListenerId, address: &Address) -> Result<Address> {
        let mut tries =
            if address.socket().is_some_and(|socket| socket.port() == 0) { PORT_TRIES } else { 1 };
        loop {
            let bound = self.listen_on_network(listener, address)?;
            if !self.uses_shm {
                return Ok(bound);
            }
            let same_port = address.socket().zip(bound.socket()).map(|(mut wanted, bound)| {
                wanted.set_port(bound.port());
                wanted.into()
            });
            let Err(error) = self.shm.listen(listener, same_port.as_ref().unwrap_or(&bound)) else {
                return Ok(bound);
            };
            self.unlisten_on_network(listener);
            tries -= 1;
            if tries == 0 || error.kind() != ErrorKind::InUse {
                return Err(error);
            }
        }
    }

    fn unlisten(&mut self, listener: ListenerId) {
        // In this order, no local peer finds the network's listener alone.
        self.unlisten_on_network(listener);
        self.shm.unlisten(listener);
    }

    fn connect(
        &mut self,
        link: LinkId,
        from: Option<&Address>,
        to: &Address,
        greeting: &[u8],
    ) -> Result<(), Fault> {
        self.pace.hurry();
        if !self.uses_shm {
            return self.dial_network(link, from, to, greeting);
        }
        let unshared = self
            .unshared
            .iter()
            .position(|(address, _)| address == to)
            .and_then(|at| self.unshared.remove(at));
        let fault = match unshared {
            Some((_, fault)) => fault,
            None => match self.shm.connect(link, from, to, greeting) {
                Ok(()) => {
                    self.routes.set(link, Way::Shm);
                    self.routes.fresh.insert(link.0, Fresh::Attempt(to.clone(), None));
                    return Ok(());
                }
                // These pass, and the engine dials again.
                Err(busy) if busy.kind() == ErrorKind::PeerLost || is_shortage(busy) => return Err(busy),
                Err(fault) => fault,
            },
        };
        self.dial_network(link, from, to, greeting)?;
        self.fallbacks.insert(link.0, (to.clone(), fault));
        Ok(())
    }

    fn detach(&mut self, link: LinkId) -> Option<Pending> {
        self.routes.fresh.remove(link.0);
        match self.routes.way(link) {
            Way::Shm => self.shm.detach(link).map(Pending::Shm),
            Way::Tcp => self.tcp.detach(link).map(Pending::Tcp),
            Way::Verbs => self.verbs()?.detach(link).map(Pending::Verbs),
        }
    }

    fn accept(&mut self, link: LinkId, pending: Pending) -> Result<(), Fault> {
        let no_port = Fault::new(ErrorKind::Device, &"the accepting domain could not open its RDMA port");
        let (way, accepted) = match pending {
            Pending::Shm(pending) => (Way::Shm, self.shm.accept(link, pending)),
            Pending::Tcp(pending) => (Way::Tcp, self.tcp.accept(link, pending)),
            Pending::Verbs(pending) => (Way::Verbs, self.verbs().ok_or(no_port)?.accept(link, pending)),
        };
        self.routes.set(link, way);
        accepted
    }

    fn reject(&mut self, link: LinkId, parting: &[u8]) {
        routed!(self.reject(link, parting));
    }

    fn is_rejecting(&self, link: LinkId) -> bool {
        routed!(self.is_rejecting(link), &self.rdma)
    }

    fn close(&mut self, link: LinkId) -> bool {
        self.fallbacks.remove(link.0);
        self.routes.ungreeted.retain(|other| *other != link);
        if let Some(Fresh::Attempt(address, Some(fault))) = self.routes.fresh.remove(link.0)
            && !self.shm.has_memory(link)
        {
            self.unshared.truncate(MAX_UNSHARED);
            self.unshared.push_front((address, fault));
        }
        routed!(self.close(link))
    }

    fn path(&self, link: LinkId) -> Path {
        routed!(self.path(link), &self.rdma)
    }

    #[inline(always)]
    fn send(&mut self, link: LinkId, head: &[u8], body: &[u8]) -> Option<usize> {
        // SAFETY: a slice is readable.
        unsafe { self.send_shared(link, head, body) }
    }

    #[inline(always)]
    unsafe fn send_shared(&mut self, link: LinkId, head: &[u8], body: *const [u8]) -> Option<usize> {
        // SAFETY: the caller's promise.
        unsafe {
            match self.routes.way(link) {
                Way::Shm => self.shm.send_shared(link, head, body),
                _ => self.send_by_network(link, head, body),
            }
        }
    }

    #[inline(always)]
    fn flush(&mut self, link: LinkId) {
        match self.routes.way(link) {
            Way::Shm => self.shm.flush(link),
            _ => self.flush_network(link),
        }
    }

    #[inline(always)]
    fn held(&self, link: LinkId) -> usize {
        routed!(self.held(link), &self.rdma)
    }

    fn in_transit(&mut self, link: LinkId) -> usize {
        routed!(self.in_transit(link))
    }

    #[inline(always)]
    fn poll(&mut self, sink: &mut impl Sink) {
        let mut found = self.shm.poll_rings(self.pace.is_spinning(), sink);
        if self.rdma.as_ref().is_some_and(|rdma| rdma.verbs.is_in_use()) {
            found |= self.poll_verbs(sink);
        }
        if self.pace.is_due(found) {
            self.poll_everything(sink);
        } else if self.warmth > 0 {
            self.warmth -= 1;
            if !found || self.warmth.is_multiple_of(NETWORK_SHARE) {
                self.poll_tcp(sink);
            }
        }
    }

    fn descriptor(&self) -> BorrowedFd<'_> {
        self.poller.as_fd()
    }

    fn arm(&mut self) -> bool {
        self.pace.hurry();
        self.shm.arm() && self.tcp.arm() && self.verbs().is_none_or(Transport::arm)
    }

    fn admit(&mut self, link: LinkId) -> Result<(), Fault> {
        self.routes.fresh.remove(link.0);
        // Until now, the peer may just not have been up.
        if let Some((peer, fault)) = self.fallbacks.remove(link.0) {
            reasons::warn_of_network(peer, self.path(link).name, fault);
        }
        routed!(self.admit(link))
    }

    fn issuer(&self) -> u64 {
        self.rdma.as_ref().map_or(0, |rdma| rdma.verbs.issuer())
    }

    /// Memory that the device will not take is reached by frames.
    unsafe fn register(
        &mut self,
        ptr: *mut u8,
        len: usize,
        writable: bool,
        remote: Access,
    ) -> Result<Registration> {
        let rdma = self.rdma.as_mut().filter(|rdma| rdma.may_register());
        // SAFETY: the caller's promise.
        let made = rdma.map(|rdma| unsafe { rdma.verbs.register(ptr, len, writable, remote) });
        Ok(made.and_then(|made| made.map_err(reasons::warn_of_memory).ok()).unwrap_or_default())
    }

    unsafe fn expose(&mut self, ptr: *mut u8, len: usize) -> Option<Registration> {
        // SAFETY: the caller's promise.
        unsafe { self.verbs()?.expose(ptr, len) }
    }

    unsafe fn post(&mut self, link: LinkId, operation: &OneSided<'_>) -> Posted {
        // SAFETY: the caller's promise.
        unsafe { routed!(self.post(link, operation)) }
    }

    #[inline(always)]
    fn local(&mut self) -> Option<&mut dyn Local> {
        if self.uses_shm { self.shm.local() } else { None }
    }

    /// Only UDP reaches every peer from one socket.
    fn bind_datagrams(&mut self, address: &Address) -> Result<Box<dyn DatagramSocket>> {
        self.tcp.bind_datagrams(address)
    }

    fn statistics(&self, statistics: &mut Statistics) {
        self.shm.statistics(statistics);
        self.tcp.statistics(statistics);
        self.rdma.iter().for_each(|rdma| rdma.verbs.statistics(statistics));
    }
}
