//! The engine's view of the simulated network.

use std::net::{Ipv4Addr, SocketAddr, SocketAddrV4};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use fastrand::Rng;
use ferrofab_core::{Access, Address, Error, ErrorKind, Fault, Registration, Result};
use ferrofab_engine::{
    DatagramSocket, LinkId, ListenerId, OneSided, Path, Posted, Sink, Timeouts, Transport,
};
use ferrofab_os::{Poller, Table};

use crate::connection::{EndId, Owner, RESET};
use crate::datagrams::{Mailbox, SimDatagrams};
use crate::memory::Region;
use crate::world::{Device, DeviceId, Shared, World, cut};

const KILLED: Fault = Fault::new(ErrorKind::Device, &"this simulated host was killed");
const FOREIGN: Fault = Fault::new(ErrorKind::InvalidArgument, &"the address is not this simulated host's");
const NO_PORT: Fault = Fault::new(ErrorKind::Exhausted, &"the host has no free port");

/// Issuers differ across networks too. Nothing in a run depends on their values.
static LAST_ISSUER: AtomicU64 = AtomicU64::new(1 << 62);

pub(crate) struct SimTransport {
    world: Shared,
    id: DeviceId,
    ip: Ipv4Addr,
    cable: u8,
    timeouts: Timeouts,
    /// Zero without one-sided access.
    issuer: u64,
    poller: Arc<Poller>,
    links: Table<EndId>,
    rng: Rng,
    bytes: Vec<u8>,
}

/// An incoming connection that no transport has.
pub(crate) struct Pending {
    world: Shared,
    end: EndId,
}

impl Pending {
    /// It does not once it is accepted, or its host is killed.
    fn waits(&self, world: &World) -> bool {
        world.connections.get(&self.end.0).is_some_and(|ends| ends[self.end.1].owner == Owner::Detached)
    }
}

impl Drop for Pending {
    fn drop(&mut self) {
        self.world.enter(|world| self.waits(world).then(|| world.close(self.end, true)));
    }
}

impl SimTransport {
    pub(crate) fn open(world: &Shared, (ip, cable): (Ipv4Addr, u8), timeouts: Timeouts) -> Result<Self> {
        let poller = Arc::new(Poller::new().map_err(|error| Error::os("making a descriptor", error))?);
        let device =
            Device { ip, ready: Vec::new(), signalled: false, armed: false, poller: Arc::clone(&poller) };
        let (id, rng, one_sided) = world.enter(|world| {
            let id = world.number();
            world.devices.insert(id, device);
            (id, Rng::with_seed(world.rng.u64(..)), world.conditions.one_sided)
        });
        let issuer = if one_sided { LAST_ISSUER.fetch_add(1, Ordering::Relaxed) } else { 0 };
        let (world, links) = (world.clone(), Table::default());
        Ok(Self { world, id, ip, cable, timeouts, issuer, poller, links, rng, bytes: Vec::new() })
    }

    /// Runs `step` unless the host has been killed.
    fn enter<R>(&self, step: impl FnOnce(&mut World) -> R) -> Result<R, Fault> {
        self.world.enter(|world| world.devices.contains_key(&self.id).then(|| step(world))).ok_or(KILLED)
    }

    fn on_link<R>(&self, link: LinkId, step: impl FnOnce(&mut World, EndId) -> R) -> Option<R> {
        let end = *self.links.get(link.0)?;
        self.enter(|world| step(world, end)).ok()
    }

    fn bind(&self, world: &mut World, address: Option<&Address>) -> Result<SocketAddrV4, Fault> {
        let own = |socket: &SocketAddr| socket.ip() == self.ip || socket.ip().is_unspecified();
        let port = address.map(|address| address.socket().filter(own).ok_or(FOREIGN)).transpose()?;
        match port.map_or(0, |socket| socket.port()) {
            0 => world.free_port(self.ip).ok_or(NO_PORT),
            port => Ok(SocketAddrV4::new(self.ip, port)),
        }
    }

    /// Gives the sink what `end` has to report, if it is still this transport's.
    fn report(&mut self, end: EndId, sink: &mut impl Sink) -> Option<()> {
        let look = |world: &mut World| {
            let ends = world.connections.get(&end.0)?;
            Some((ends[end.1].owner, ends[0].public_address()))
        };
        let link = match self.enter(look).ok()?? {
            (Owner::Link(device, link), _) if device == self.id => link,
            (Owner::Listener(_, listener), from) => {
                let link = sink.incoming(listener, from);
                self.links.insert(link.0, end);
                self.enter(|world| world.end(end).owner = Owner::Link(self.id, link)).ok()?;
                link
            }
            _ => return None,
        };
        let mut bytes = std::mem::take(&mut self.bytes);
        bytes.clear();
        let news = self.enter(|world| world.collect(end, &mut bytes)).ok()?;
        for (token, status) in news.finished {
            // SAFETY: the request has left the wire, and was done in full if it succeeded.
            unsafe { sink.finished(link, token, status) };
        }
        self.deliver(link, &bytes, sink);
        self.bytes = bytes;
        news.fault.map(|fault| sink.closed(link, fault))
    }

    /// Cuts the bytes anywhere, and gives each piece to the sink in either of its ways.
    fn deliver(&mut self, link: LinkId, mut bytes: &[u8], sink: &mut impl Sink) {
        while !bytes.is_empty() {
            let mut len = cut(&mut self.rng, bytes.len());
            match self.rng.bool().then(|| sink.destination(link)).flatten() {
                // SAFETY: the bytes fit the destination, which the call before gave.
                Some((to, room)) => unsafe {
                    len = len.min(room);
                    to.copy_from_nonoverlapping(bytes.as_ptr(), len);
                    sink.placed(link, len);
                },
                None => sink.received(link, &bytes[..len]),
            }
            bytes = &bytes[len..];
        }
    }
}

// SAFETY: requests are served under the world's lock, under which `close` takes a link's requests off the wire
// and a release forgets its region. The poller lives as long as the transport.
unsafe impl Transport for SimTransport {
    type Pending = Pending;

    fn listen(&mut self, listener: ListenerId, address: &Address) -> Result<Address> {
        let listen = |world: &mut World| {
            let bound = self.bind(world, Some(address))?;
            if world.listeners.contains_key(&bound) {
                return Err(Fault::new(ErrorKind::InUse, &"another endpoint listens there"));
            }
            world.listeners.insert(bound, (self.id, listener));
            Ok(SocketAddr::from(bound).into())
        };
        self.enter(listen).flatten().map_err(|fault| {
            Error::new(
                fault.kind(),
                format!("sim cannot listen at {address}: {}", Error::from(fault).message()),
            )
        })
    }

    fn unlisten(&mut self, listener: ListenerId) {
        self.world.enter(|world| {
            world.listeners.retain(|_, owner| *owner != (self.id, listener));
            for end in world.select(|end, _| end.owner == Owner::Listener(self.id, listener)) {
                world.close(end, true);
            }
        });
    }

    fn connect(
        &mut self,
        link: LinkId,
        from: Option<&Address>,
        to: &Address,
        greeting: &[u8],
    ) -> Result<(), Fault> {
        let Some(SocketAddr::V4(to)) = to.socket() else {
            return Err(Fault::new(ErrorKind::Unreachable, &"simulated hosts have only IPv4 addresses"));
        };
        let dial = |world: &mut World| {
            let from = self.bind(world, from)?;
            Ok(world.dial(Owner::Link(self.id, link), ([from, to], self.cable), self.timeouts, greeting))
        };
        let end = self.enter(dial).flatten()?;
        self.links.insert(link.0, end);
        Ok(())
    }

    fn detach(&mut self, link: LinkId) -> Option<Pending> {
        let detached = self.on_link(link, |world, end| world.hand_over(end, Owner::Detached));
        let end = self.links.remove(link.0)?;
        detached.map(|()| Pending { world: self.world.clone(), end })
    }

    fn accept(&mut self, link: LinkId, pending: Pending) -> Result<(), Fault> {
        let accept = |world: &mut World| {
            pending.waits(world).then(|| {
                world.end(pending.end).timeouts = self.timeouts;
                world.hand_over(pending.end, Owner::Link(self.id, link));
            })
        };
        self.enter(accept)?.ok_or(RESET)?;
        self.links.insert(link.0, pending.end);
        Ok(())
    }

    fn reject(&mut self, link: LinkId, parting: &[u8]) {
        self.on_link(link, |world, end| world.force(end, parting));
    }

    fn close(&mut self, link: LinkId) -> bool {
        self.on_link(link, |world, end| {
            let lingers = self.issuer == 0 || !world.end(end).admitted;
            world.close(end, lingers);
        });
        self.links.remove(link.0);
        true
    }

    fn path(&self, link: LinkId) -> Path {
        let mut path = Path::new("sim");
        path.local = self.on_link(link, |world, end| world.end(end).public_address());
        path.one_sided = self.issuer != 0;
        path.lingers = self.issuer == 0;
        path
    }

    fn send(&mut self, link: LinkId, head: &[u8], body: &[u8]) -> Option<usize> {
        self.on_link(link, |world, end| world.send(end, head, body))?
    }

    fn flush(&mut self, link: LinkId) {
        self.on_link(link, World::flush);
    }

    fn held(&self, link: LinkId) -> usize {
        // What a killed host held never leaves.
        self.on_link(link, |world, end| world.end(end).held).unwrap_or(usize::MAX)
    }

    fn in_transit(&mut self, link: LinkId) -> usize {
        self.on_link(link, |world, end| world.end(end).in_transit()).unwrap_or(0)
    }

    fn poll(&mut self, sink: &mut impl Sink) {
        let ready = self.world.enter(|world| {
            let device = world.devices.get_mut(&self.id)?;
            if world.paused.contains(&self.ip) {
                return Some(Vec::new());
            }
            device.signalled = false;
            Some(std::mem::take(&mut device.ready))
        });
        match ready {
            Some(ready) => ready.into_iter().for_each(|end| _ = self.report(end, sink)),
            None => {
                self.poller.set_timer(None);
                self.links.iter_mut().for_each(|(link, _)| sink.closed(LinkId(link), KILLED));
            }
        }
    }

    fn descriptor(&self) -> BorrowedFd<'_> {
        self.poller.as_fd()
    }

    fn arm(&mut self) -> bool {
        self.enter(|world| world.arm(self.id)).unwrap_or_else(|_| self.links.iter_mut().next().is_none())
    }

    fn admit(&mut self, link: LinkId) -> Result<(), Fault> {
        self.on_link(link, |world, end| world.end(end).admitted = true).ok_or(KILLED)
    }

    fn issuer(&self) -> u64 {
        self.issuer
    }

    unsafe fn register(&mut self, ptr: *mut u8, len: usize, _: bool, access: Access) -> Result<Registration> {
        if self.issuer == 0 {
            return Ok(Registration::default());
        }
        let region =
            Region { device: self.id, start: ptr.expose_provenance() as u64, len: len as u64, access };
        let key = self.enter(|world| {
            let key = world.number();
            world.regions.insert(key, region);
            key
        })?;
        let world = self.world.clone();
        let release = move || {
            world.enter(|world| world.regions.remove(&key));
            true
        };
        // SAFETY: the issuer is ours, and the device knows the key until `release`.
        Ok(unsafe { Registration::new(self.issuer, key, key, release) })
    }

    unsafe fn post(&mut self, link: LinkId, operation: &OneSided<'_>) -> Posted {
        // SAFETY: the caller's promise.
        self.on_link(link, |world, end| unsafe { world.post(end, operation) }).unwrap_or(Posted::Full)
    }

    fn bind_datagrams(&mut self, address: &Address) -> Result<Box<dyn DatagramSocket>> {
        let address = self.enter(|world| {
            let address = self.bind(world, Some(address))?;
            if world.mailboxes.get(&address).is_some_and(|taken| world.devices.contains_key(&taken.device)) {
                return Err(Fault::new(ErrorKind::InUse, &"another datagram endpoint has that address"));
            }
            world.mailboxes.insert(address, Mailbox { device: self.id, packets: Default::default() });
            Ok(address)
        })??;
        Ok(Box::new(SimDatagrams { world: self.world.clone(), device: self.id, address }))
    }

    fn is_short_of_descriptors(&self) -> bool {
        false
    }

    fn now(&self) -> Duration {
        self.world.enter(|world| world.now)
    }

    fn skip(&mut self, most: Option<Duration>) -> Option<Duration> {
        self.world.enter(|world| world.skip(most))
    }

    fn entropy(&mut self) -> std::io::Result<[u8; 32]> {
        Ok(std::array::from_fn(|_| self.rng.u8(..)))
    }
}

impl Drop for SimTransport {
    fn drop(&mut self) {
        self.world.enter(|world| {
            world.devices.remove(&self.id);
            world.listeners.retain(|_, (device, _)| *device != self.id);
            for end in world.select(|end, _| end.device() == Some(self.id)) {
                world.close(end, true);
            }
        });
    }
}
