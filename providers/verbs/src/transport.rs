//! The transport: links and their set-up behind one descriptor.
//!
//! A poll reads the completion queue, which needs no system call. It looks at connection and device events only now and
//! then, after a sleep, and on every poll while a link is being set up.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;
use std::{fmt, io};

use ferrofab_core::{Access, Address, Error, ErrorKind, Fault, Registration, Result, Statistics};
use ferrofab_engine::{DatagramSocket, LinkId, ListenerId, OneSided, Path, Posted, Sink, Transport};
use ferrofab_os::internal::{Naps, after_unlock};
use ferrofab_os::{Interest, Poller, Ready, clock};

use crate::cache::{Cache, yielding};
use crate::connect::{self, Connector, Pending, Report};
use crate::datagrams::{self, UnreliableDatagrams};
use crate::links::Links;
use crate::sys::Process;
use crate::sys::device::{Context, DeviceEvent};
use crate::sys::memory::{ProtectionDomain, Region};
use crate::ticker::Ticker;
use crate::{Device, NAME, faults};

const COMPLETIONS: u64 = connect::TOKEN + 1;
const DEVICE_EVENTS: u64 = connect::TOKEN + 2;

/// A spinning poll looks at the descriptors once in this many calls, and once in each tick of the kernel.
const POLLS_PER_CHECK: u32 = 4096;

/// Issuers count up from here, far from those of any provider that counts from 1.
static NEXT_ISSUER: AtomicU64 = AtomicU64::new(u64::from_be_bytes(*b"v\0\0\0\0\0\0\0"));

/// Reliable connected queue pairs on one port. [`Device::open`] makes one.
pub struct VerbsTransport {
    /// Made for the first link. It is dropped before the connector, so a peer hears of the end after it.
    links: Option<Links>,
    /// Made for the first link or registration.
    cache: Option<Arc<Cache>>,
    connector: Box<dyn Connector>,
    device: Arc<Device>,
    issuer: u64,
    process: Process,
    device_gone: bool,

    poller: Poller,
    ready: Vec<Ready>,
    polls_left: u32,
    naps: Naps,
    /// Somebody may be asleep on the descriptor.
    armed: bool,
    timer: Option<Duration>,
    setup_ticker: Ticker,
    keepalive_ticker: Ticker,
}

impl VerbsTransport {
    pub(crate) fn new(device: Device) -> Result<Self> {
        let device = Arc::new(device);
        let failed = |error| Error::os(format_args!("opening a transport on {}", device.name()), error);
        let poller = Poller::new().map_err(failed)?;
        Ok(Self {
            links: None,
            cache: None,
            connector: connect::connector(&device, &poller).map_err(failed)?,
            issuer: NEXT_ISSUER.fetch_add(1, Ordering::Relaxed),
            process: Process::current(),
            device_gone: false,
            poller,
            ready: Vec::with_capacity(4),
            polls_left: 0,
            naps: Naps::default(),
            armed: false,
            timer: None,
            setup_ticker: Ticker::new(connect::tick_period(&device)),
            keepalive_ticker: Ticker::new(device.config.timeouts.peer / 8),
            device,
        })
    }

    /// Has the next poll look at the descriptors.
    pub fn hurry(&mut self) {
        self.polls_left = 0;
    }

    /// Whether it has links, or is making one.
    #[inline]
    pub fn is_in_use(&self) -> bool {
        self.links.as_ref().is_some_and(|links| !links.is_empty())
    }

    /// Whether it has the queues that a link needs, or could make them now.
    pub fn can_link(&mut self) -> bool {
        self.usable().is_ok() && (self.links.is_some() || self.new_links().is_ok())
    }

    fn usable(&self) -> Result<(), Fault> {
        match (self.process.is_current(), self.device_gone) {
            (false, _) => Err(faults::FORKED),
            (_, true) => Err(faults::DEVICE_GONE),
            _ => Ok(()),
        }
    }

    /// The protection domain, with its cache.
    fn cache(&mut self) -> io::Result<Arc<Cache>> {
        if let Some(cache) = &self.cache {
            return Ok(Arc::clone(cache));
        }
        let Device { port, config, .. } = &*self.device;
        let open =
            || ProtectionDomain::new(Context::open(self.device.name())?, *port, config.relaxed_ordering);
        let domain = yielding(open)?;
        self.poller.add(domain.context().events(), DEVICE_EVENTS, Interest::Read)?;
        Ok(Arc::clone(self.cache.insert(Cache::new(domain, config.cache_size))))
    }

    fn new_links(&mut self) -> io::Result<Links> {
        let cache = self.cache()?;
        let mut links = yielding(|| Links::new(&self.device, &cache, self.issuer))?;
        self.poller.add(links.queues().notifications(), COMPLETIONS, Interest::Read)?;
        // Whoever is asleep already must hear of the new queue's completions.
        links.arm();
        Ok(links)
    }

    /// Gives `link` a queue pair, and has the connector `start` on it.
    fn open_link(
        &mut self,
        link: LinkId,
        start: impl FnOnce(&mut dyn Connector, &mut Links) -> Result<(), Fault>,
    ) -> Result<(), Fault> {
        self.usable()?;
        let links = match self.links.take() {
            Some(links) => links,
            None => self.new_links().map_err(faults::allocation)?,
        };
        let links = self.links.insert(links);
        links.open(link)?;
        let outcome = start(&mut *self.connector, links).map_err(|fault| {
            links.close(link);
            if links.port_is_down() { faults::PORT_DOWN } else { fault }
        });
        self.check_soon();
        outcome
    }

    /// The links, unless they belong to the parent of this process.
    #[inline]
    fn links(&mut self) -> Option<&mut Links> {
        self.links.as_mut().filter(|_| self.process.is_current())
    }

    /// Has the next poll look at the descriptors and set the timer, and wakes a sleeper to make it.
    #[cold]
    fn check_soon(&mut self) {
        self.polls_left = 0;
        if self.armed {
            self.set_timer(Some(Duration::ZERO), Duration::ZERO);
        }
    }

    /// Wakes a sleeper if a call has left work that no descriptor shows.
    #[inline]
    fn announce(&mut self) {
        if self.armed && self.links.as_ref().is_some_and(Links::has_work) {
            self.check_soon();
        }
    }

    fn set_timer(&mut self, due: Option<Duration>, now: Duration) {
        if self.timer != due {
            self.timer = due;
            self.poller.set_timer(due.map(|due| due.saturating_sub(now)));
        }
    }

    fn schedule(&mut self, now: Duration) {
        let setup = self.setup_ticker.run(self.connector.is_busy(), now);
        let keepalive =
            self.keepalive_ticker.run(self.links.as_ref().is_some_and(|links| !links.is_empty()), now);
        self.set_timer(setup.into_iter().chain(keepalive).min(), now);
    }

    /// Everything that needs a system call.
    #[inline(never)]
    fn check(&mut self, sink: &mut impl Sink) {
        self.poller.poll(&mut self.ready);
        let is_ready = |token| self.ready.iter().any(|ready| ready.token == token);
        let [completions, device_events, connections] =
            [COMPLETIONS, DEVICE_EVENTS, connect::TOKEN].map(is_ready);
        if completions && let Some(links) = &mut self.links {
            links.notified();
        }
        if device_events || self.links.as_ref().is_some_and(Links::is_device_gone) {
            self.read_device_events();
        }
        self.cache.iter().for_each(|cache| cache.sweep());
        let now = clock::now();
        let mut report = Report { sink, links: self.links.as_mut(), device_gone: false };
        if connections {
            self.connector.poll(&mut report);
        }
        if self.setup_ticker.ticks(now) {
            self.connector.tick(&mut report);
        }
        if report.device_gone {
            self.lose_device();
        }
        if self.keepalive_ticker.ticks(now)
            && let Some(links) = &mut self.links
        {
            links.keep_alive();
            self.cache.iter().for_each(|cache| cache.forget_refusals());
        }
        self.schedule(now);
        self.armed = false;
        self.polls_left = if self.connector.is_busy() { 0 } else { POLLS_PER_CHECK };
    }

    fn read_device_events(&mut self) {
        let gone = match (&mut self.links, &self.cache) {
            (Some(links), _) => {
                links.read_events(None);
                links.is_device_gone()
            }
            (None, cache) => std::iter::from_fn(|| cache.as_ref()?.domain.context().next_event())
                .any(|event| matches!(event, DeviceEvent::Fatal)),
        };
        if gone && !self.device_gone {
            self.lose_device();
        }
    }

    fn lose_device(&mut self) {
        self.device_gone = true;
        // The descriptors of a removed device are readable for ever.
        if let Some(cache) = self.cache.take() {
            let device = self.device.name().to_owned();
            after_unlock(move || tracing::warn!(device, "{}", faults::DEVICE_GONE));
            self.poller.remove(cache.domain.context().events());
        }
        if let Some(links) = &mut self.links {
            self.poller.remove(links.queues().notifications());
            links.fail_all(faults::DEVICE_GONE);
        }
    }
}

// SAFETY: an operation is reported only after its completion or once its queue pair is destroyed, and `close`
// returns whether that worked. The device checks peers against the rights of each region, and the transport's
// own buffers have none but what iWARP demands. The poller lives as long as the transport.
unsafe impl Transport for VerbsTransport {
    type Pending = Pending;

    fn listen(&mut self, listener: ListenerId, address: &Address) -> Result<Address> {
        self.usable()?;
        Ok(self.connector.listen(listener, connect::listen_address(&self.device, address)?)?.into())
    }

    fn bind_datagrams(&mut self, address: &Address) -> Result<Box<dyn DatagramSocket>> {
        self.usable()?;
        if datagrams::max_packet(&self.device) == 0 {
            let why = "verbs has datagram endpoints only through rdma_cm, and not on iWARP";
            return Err(Error::new(ferrofab_core::ErrorKind::Unsupported, why));
        }
        let address = connect::listen_address(&self.device, address)?;
        let bound = self.cache().and_then(|cache| {
            yielding(|| UnreliableDatagrams::bind(&self.device, &cache.domain, address, &self.poller))
        });
        Ok(Box::new(bound.map_err(|error| Error::os(format_args!("verbs cannot bind {address}"), error))?))
    }

    fn unlisten(&mut self, listener: ListenerId) {
        if self.process.is_current() {
            self.connector.unlisten(listener);
        }
    }

    fn connect(
        &mut self,
        link: LinkId,
        from: Option<&Address>,
        to: &Address,
        greeting: &[u8],
    ) -> Result<(), Fault> {
        let (from, to) = connect::dial_addresses(&self.device, from, to)?;
        self.open_link(link, |connector, _| connector.dial(link, from, to, greeting))
    }

    fn detach(&mut self, link: LinkId) -> Option<Pending> {
        self.process.is_current().then(|| self.connector.detach(link))?
    }

    fn accept(&mut self, link: LinkId, pending: Pending) -> Result<(), Fault> {
        self.open_link(link, |connector, links| connector.accept(link, pending, links))
    }

    fn reject(&mut self, link: LinkId, parting: &[u8]) {
        if self.process.is_current() {
            self.connector.reject(link, parting);
        }
    }

    fn is_rejecting(&self, link: LinkId) -> bool {
        self.connector.is_rejecting(link)
    }

    fn close(&mut self, link: LinkId) -> bool {
        if !self.process.is_current() {
            // The device knows only the parent's copy of the memory.
            return true;
        }
        let released = self.links().is_none_or(|links| links.close(link));
        self.connector.close(link);
        // Other links may have been waiting for its buffers.
        self.check_soon();
        released
    }

    fn path(&self, link: LinkId) -> Path {
        let mut path = Path::new(NAME);
        path.local = self.links.as_ref().and_then(|links| links.local(link)).map(Address::from);
        path.chunk = 64 << 10;
        path.eager_limit = Some(crate::device::EAGER_LIMIT);
        path.one_sided = true;
        path
    }

    #[inline]
    fn send(&mut self, link: LinkId, head: &[u8], body: &[u8]) -> Option<usize> {
        // SAFETY: a slice is readable.
        unsafe { self.send_shared(link, head, body) }
    }

    #[inline]
    unsafe fn send_shared(&mut self, link: LinkId, head: &[u8], body: *const [u8]) -> Option<usize> {
        // SAFETY: the caller's promise.
        let taken = unsafe { self.links()?.send(link, head, body) };
        self.announce();
        taken
    }

    #[inline]
    fn flush(&mut self, link: LinkId) {
        if let Some(links) = self.links() {
            links.flush(link);
            self.announce();
        }
    }

    #[inline]
    fn held(&self, link: LinkId) -> usize {
        self.links.as_ref().map_or(0, |links| links.held(link))
    }

    fn in_transit(&mut self, link: LinkId) -> usize {
        let bytes = self.links().map_or(0, |links| links.in_transit(link));
        self.announce();
        bytes
    }

    #[inline]
    fn poll(&mut self, sink: &mut impl Sink) {
        if !self.process.is_current() {
            return self.links.iter_mut().for_each(|links| links.disown(sink));
        }
        if self.polls_left == 0 || self.naps.is_due(true) {
            self.check(sink);
        } else {
            self.polls_left -= 1;
        }
        if let Some(links) = &mut self.links {
            links.poll(sink);
            if links.has_work() {
                links.report_failures(sink, |link| self.connector.close(link));
            }
        }
    }

    fn descriptor(&self) -> BorrowedFd<'_> {
        self.poller.as_fd()
    }

    fn arm(&mut self) -> bool {
        if !self.process.is_current() {
            return true;
        }
        // A link that was opened since the last check has no deadline yet. A wake-up that is owed stays.
        if self.polls_left == 0 && !self.armed {
            self.schedule(clock::now());
        }
        self.armed = true;
        self.polls_left = 0;
        self.links.as_mut().is_none_or(Links::arm)
    }

    fn admit(&mut self, link: LinkId) -> Result<(), Fault> {
        if let Some(links) = self.links() {
            links.admit(link);
            self.announce();
        }
        Ok(())
    }

    fn issuer(&self) -> u64 {
        self.issuer
    }

    unsafe fn register(
        &mut self,
        ptr: *mut u8,
        len: usize,
        writable: bool,
        remote: Access,
    ) -> Result<Registration> {
        self.usable()?;
        if len == 0 {
            // Devices refuse an empty region, and no operation touches one.
            // SAFETY: the issuer is ours, and an empty range needs no key.
            return Ok(unsafe { Registration::new(self.issuer, 0, 0, || true) });
        }
        let register = |cache: Arc<Cache>| {
            // SAFETY: the caller keeps the range until the registration, which owns the region, is released.
            yielding(|| unsafe { Region::new(&cache.domain, ptr, len, writable, remote) })
        };
        let region = self.cache().and_then(register);
        let region = region.map_err(|error| {
            let what = format!("registering {len} bytes with {}", self.device.name());
            if faults::lacks_locked_memory(&error) {
                Error::new(ErrorKind::Exhausted, format!("{what}: {error}"))
                    .advise("raise the limit on locked memory (`ulimit -l`), or register less")
            } else {
                Error::os(what, error)
            }
        })?;
        let local = region.local_key().into();
        let remote = if remote.is_empty() { Registration::NO_KEY } else { region.remote_key() };
        // SAFETY: the issuer is ours, and the keys hold for as long as the closure owns the region.
        Ok(unsafe { Registration::new(self.issuer, local, remote, move || region.release()) })
    }

    unsafe fn expose(&mut self, ptr: *mut u8, len: usize) -> Option<Registration> {
        // SAFETY: the caller keeps the range until the registration is released, and a peer's late read finds pinned pages.
        let region =
            unsafe { self.cache.as_ref().filter(|_| self.usable().is_ok())?.get(ptr, len, Access::READ) }?;
        let (local, remote) = (region.local_key().into(), region.remote_key());
        let release = move || {
            drop(region);
            true
        };
        // SAFETY: the issuer is ours, and the keys hold for as long as the closure shares the region.
        Some(unsafe { Registration::new(self.issuer, local, remote, release) })
    }

    unsafe fn post(&mut self, link: LinkId, operation: &OneSided<'_>) -> Posted {
        // SAFETY: the caller's promise is the same.
        let posted = self.links().map_or(Posted::Full, |links| unsafe { links.start(link, operation) });
        self.announce();
        posted
    }

    fn statistics(&self, statistics: &mut Statistics) {
        Links::report(self.links.as_ref(), statistics);
        Cache::report(self.cache.as_deref().filter(|_| self.process.is_current()), statistics);
    }
}

impl fmt::Debug for VerbsTransport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "VerbsTransport({} port {})", self.device.name(), self.device.port)
    }
}
