//! Two transports as one: each link goes by shm if it can, and by the network if not.

use std::collections::VecDeque;
use std::os::fd::{AsFd, BorrowedFd};

use ferrofab_core::{Access, Address, Error, ErrorKind, Fault, Registration, Result, Statistics};
use ferrofab_engine::{LinkId, ListenerId, Local, OneSided, Path, Posted, Sink, Transport, is_shortage};
use ferrofab_os::internal::Pace;
use ferrofab_os::{Interest, Poller, Table};
use ferrofab_shm::ShmTransport;

use crate::reasons;
use crate::routes::{Routes, Tap};

/// How many more polls look at the network after it was last used. A look can cost a system call, which
/// would be most of a local message's latency.
const WARMTH: u32 = 512;
/// While local traffic keeps coming, a warm network is looked at once in this many polls.
const NETWORK_SHARE: u32 = 16;
/// The ports to try when any will do, but shm has the name of the one that the network gave.
const PORT_TRIES: usize = 16;
/// How many failed shm dials are remembered until their next attempt.
const MAX_UNSHARED: usize = 1024;

pub(crate) enum Pending<N: Transport> {
    Shm(<ShmTransport as Transport>::Pending),
    Network(N::Pending),
}

pub(crate) struct AutoTransport<N> {
    shm: ShmTransport,
    routes: Routes,
    pace: Pace,
    warmth: u32,
    network: N,
    network_eager_limit: usize,
    /// Listeners that answered by shm but could not share memory. The next dial to each skips shm.
    unshared: VecDeque<(Address, Fault)>,
    /// The dials by the network whose handshake has not ended, each with why it is not by shm.
    fallbacks: Table<(Address, Fault)>,
    poller: Poller,
}

/// Calls a method of whichever transport has the link.
macro_rules! routed {
    ($self:ident.$method:ident($link:ident $(, $argument:expr)*)) => {
        if $self.routes.by_network($link) {
            $self.network.$method($link $(, $argument)*)
        } else {
            $self.shm.$method($link $(, $argument)*)
        }
    };
}

impl<N: Transport> AutoTransport<N> {
    pub(crate) fn new(shm: ShmTransport, network: N, network_eager_limit: usize) -> Result<Self> {
        let watch_both = |poller: Poller| {
            poller.add(shm.descriptor(), 0, Interest::Read)?;
            poller.add(network.descriptor(), 0, Interest::Read).map(|()| poller)
        };
        let poller =
            Poller::new().and_then(watch_both).map_err(|error| Error::os("making an epoll set", error))?;
        let (routes, pace, unshared, fallbacks) = Default::default();
        Ok(Self { shm, routes, pace, warmth: 0, network, network_eager_limit, unshared, fallbacks, poller })
    }

    #[inline(never)]
    fn send_by_network(&mut self, link: LinkId, head: &[u8], body: &[u8]) -> Option<usize> {
        self.warmth = WARMTH;
        self.network.send(link, head, body)
    }

    #[inline(never)]
    fn poll_network(&mut self, sink: &mut impl Sink) {
        let mut tap = Tap { sink, routes: &mut self.routes, network: true, heard: false };
        self.network.poll(&mut tap);
        if tap.heard {
            self.warmth = WARMTH;
        }
    }

    #[inline(never)]
    fn poll_everything(&mut self, sink: &mut impl Sink) {
        self.shm.poll_sockets(&mut Tap { sink, routes: &mut self.routes, network: false, heard: false });
        self.poll_network(sink);
    }
}

// SAFETY: one-sided access is all the network's, which keeps those promises, and `poller` lives as long as this.
unsafe impl<N: Transport> Transport for AutoTransport<N> {
    type Pending = Pending<N>;

    fn listen(&mut self, listener: ListenerId, address: &Address) -> Result<Address> {
        let mut tries =
            if address.socket().is_some_and(|socket| socket.port() == 0) { PORT_TRIES } else { 1 };
        loop {
            let bound = self.network.listen(listener, address)?;
            let same_port = address.socket().zip(bound.socket()).map(|(mut wanted, bound)| {
                wanted.set_port(bound.port());
                wanted.into()
            });
            let Err(error) = self.shm.listen(listener, same_port.as_ref().unwrap_or(&bound)) else {
                return Ok(bound);
            };
            self.network.unlisten(listener);
            tries -= 1;
            if tries == 0 || error.kind() != ErrorKind::InUse {
                return Err(error);
            }
        }
    }

    fn unlisten(&mut self, listener: ListenerId) {
        // In this order, no local peer finds the network's listener alone.
        self.network.unlisten(listener);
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
        let unshared = self
            .unshared
            .iter()
            .position(|(address, _)| address == to)
            .and_then(|at| self.unshared.remove(at));
        let fault = match unshared {
            Some((_, fault)) => fault,
            None => match self.shm.connect(link, from, to, greeting) {
                Ok(()) => {
                    self.routes.set(link, false);
                    self.routes.attempts.insert(link.0, (to.clone(), None));
                    return Ok(());
                }
                // These pass, and the engine dials again.
                Err(busy) if busy.kind() == ErrorKind::PeerLost || is_shortage(busy) => return Err(busy),
                Err(fault) => fault,
            },
        };
        self.routes.set(link, true);
        self.warmth = WARMTH;
        self.network.connect(link, from, to, greeting)?;
        self.fallbacks.insert(link.0, (to.clone(), fault));
        Ok(())
    }

    fn detach(&mut self, link: LinkId) -> Option<Pending<N>> {
        if self.routes.by_network(link) {
            self.network.detach(link).map(Pending::Network)
        } else {
            self.shm.detach(link).map(Pending::Shm)
        }
    }

    fn accept(&mut self, link: LinkId, pending: Pending<N>) -> Result<(), Fault> {
        self.routes.set(link, matches!(pending, Pending::Network(_)));
        match pending {
            Pending::Shm(pending) => self.shm.accept(link, pending),
            Pending::Network(pending) => self.network.accept(link, pending),
        }
    }

    fn reject(&mut self, link: LinkId, parting: &[u8]) {
        routed!(self.reject(link, parting));
    }

    fn close(&mut self, link: LinkId) -> bool {
        self.fallbacks.remove(link.0);
        if let Some((address, Some(fault))) = self.routes.attempts.remove(link.0)
            && !self.shm.has_memory(link)
        {
            self.unshared.truncate(MAX_UNSHARED);
            self.unshared.push_front((address, fault));
        }
        routed!(self.close(link))
    }

    fn path(&self, link: LinkId) -> Path {
        let mut path = routed!(self.path(link));
        path.eager_limit.get_or_insert(self.network_eager_limit);
        path
    }

    #[inline(always)]
    fn send(&mut self, link: LinkId, head: &[u8], body: &[u8]) -> Option<usize> {
        if self.routes.by_network(link) {
            self.send_by_network(link, head, body)
        } else {
            self.shm.send(link, head, body)
        }
    }

    unsafe fn send_shared(&mut self, link: LinkId, head: &[u8], body: *const [u8]) -> Option<usize> {
        if self.routes.by_network(link) {
            self.warmth = WARMTH;
        }
        // SAFETY: the caller's promise.
        unsafe { routed!(self.send_shared(link, head, body)) }
    }

    #[inline(always)]
    fn flush(&mut self, link: LinkId) {
        routed!(self.flush(link));
    }

    #[inline(always)]
    fn held(&self, link: LinkId) -> usize {
        routed!(self.held(link))
    }

    fn in_transit(&mut self, link: LinkId) -> usize {
        routed!(self.in_transit(link))
    }

    #[inline(always)]
    fn poll(&mut self, sink: &mut impl Sink) {
        let found = self.shm.poll_rings(self.pace.is_spinning(), sink);
        if self.pace.is_due(found) {
            self.poll_everything(sink);
        } else if self.warmth > 0 {
            self.warmth -= 1;
            if !found || self.warmth.is_multiple_of(NETWORK_SHARE) {
                self.poll_network(sink);
            }
        }
    }

    fn descriptor(&self) -> BorrowedFd<'_> {
        self.poller.as_fd()
    }

    fn arm(&mut self) -> bool {
        self.pace.hurry();
        self.shm.arm() && self.network.arm()
    }

    fn admit(&mut self, link: LinkId) -> Result<(), Fault> {
        self.routes.attempts.remove(link.0);
        // Until now, the peer may just not have been up.
        if let Some((peer, fault)) = self.fallbacks.remove(link.0) {
            reasons::warn_of_network(peer, self.network.path(link).name, fault);
        }
        routed!(self.admit(link))
    }

    fn issuer(&self) -> u64 {
        self.network.issuer()
    }

    unsafe fn register(
        &mut self,
        ptr: *mut u8,
        len: usize,
        writable: bool,
        remote: Access,
    ) -> Result<Registration> {
        // SAFETY: the caller's promise.
        unsafe { self.network.register(ptr, len, writable, remote) }
    }

    unsafe fn post(&mut self, link: LinkId, operation: &OneSided<'_>) -> Posted {
        self.warmth = WARMTH;
        // SAFETY: the caller's promise.
        unsafe { routed!(self.post(link, operation)) }
    }

    #[inline(always)]
    fn local(&mut self) -> Option<&mut dyn Local> {
        self.shm.local()
    }

    fn statistics(&self, statistics: &mut Statistics) {
        self.shm.statistics(statistics);
        self.network.statistics(statistics);
    }
}
