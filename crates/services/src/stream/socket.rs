//! The stream itself.

use std::io::{self, BufRead, Read, Write};
use std::os::fd::BorrowedFd;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::Duration;

use ferrofab::{
    Address, CompletionQueue, Domain, Endpoint, EndpointConfig, Error, ErrorKind, Event, EventQueue, Fabric,
    Fault, Memory, RmaOptions, WindowDescriptor,
};

use super::inbound::Inbound;
use super::outbound::Outbound;
use super::waiting::{Patience, Waiting};
use super::{Options, PROTOCOL, buffer_size};
use crate::meeting;

/// How long dropping a blocking stream without a write timeout waits for what was written to leave.
const LINGER: Duration = Duration::from_secs(10);

/// In nanoseconds, or zero for none.
#[derive(Default)]
struct Timeout(AtomicU64);

impl Timeout {
    fn set(&self, timeout: Option<Duration>) {
        self.0
            .store(timeout.map_or(0, |timeout| timeout.as_nanos().clamp(1, u64::MAX.into()) as u64), Relaxed);
    }

    fn get(&self) -> Option<Duration> {
        Some(Duration::from_nanos(self.0.load(Relaxed))).filter(|timeout| !timeout.is_zero())
    }
}

/// A connection that carries bytes each way. `&Stream` reads and writes too, so one thread can do each.
///
/// A stream has a domain of its own, which moves only during its calls. So a blocking write returns once its
/// bytes have left, and after any other kind, [`flush`](Write::flush) until that succeeds. A timeout is an error
/// of the kind `TimedOut`, after which the stream carries on. Dropping it ends it in good order if all
/// that was written can leave in time, which for a nonblocking stream is at once. Otherwise the peer reads an error.
pub struct Stream {
    inbound: Mutex<Inbound>,
    outbound: Mutex<Outbound>,
    queues: [Arc<dyn CompletionQueue>; 2],
    timeouts: [Timeout; 2],
    nonblocking: AtomicBool,
    ended: OnceLock<Fault>,
    pub(super) endpoint: Arc<dyn Endpoint>,
    pub(super) events: Arc<dyn EventQueue>,
    domain: Arc<dyn Domain>,
    /// Declared last, so that it has the last reference to the endpoint.
    background: Option<Background>,
}

/// Closes an endpoint without blocking the thread that drops it.
struct Background {
    endpoint: Option<Arc<dyn Endpoint>>,
    domain: Arc<dyn Domain>,
}

impl Drop for Background {
    fn drop(&mut self) {
        if let Some(endpoint) = self.endpoint.take() {
            ferrofab::aio::close_in_background(endpoint, self.domain.info());
        }
    }
}

const READING: usize = 0;
const WRITING: usize = 1;

fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Stream {
    /// A stream that has its buffers, and no connection yet.
    pub(super) fn open(
        fabric: &dyn Fabric,
        options: &Options,
        address: Option<Address>,
    ) -> ferrofab::Result<Self> {
        let (domain, events, (count, size)) =
            (fabric.domain()?, fabric.event_queue()?, options.buffers_on(fabric));
        let queues = [domain.completion_queue()?, domain.completion_queue()?];
        let mut config = EndpointConfig::msg(&events, &queues[WRITING]).receive_queue(&queues[READING]);
        config.address = address;
        let (endpoint, pool) =
            (domain.endpoint(&config)?, domain.pool(size as usize, count.saturating_mul(2))?);
        let waiting =
            |way: usize| Waiting { queue: Arc::clone(&queues[way]), batch: Vec::with_capacity(count + 2) };
        let buffers = || std::iter::from_fn(|| pool.take()).take(count);
        Ok(Self {
            inbound: Inbound::new(waiting(READING), Arc::clone(&endpoint), buffers().map(Memory::from))
                .into(),
            outbound: Outbound::new(waiting(WRITING), Arc::clone(&endpoint), buffers().collect()).into(),
            queues,
            timeouts: Default::default(),
            nonblocking: AtomicBool::new(false),
            ended: OnceLock::new(),
            endpoint,
            events,
            domain,
            background: None,
        })
    }

    /// Readies it for an executor: neither its calls nor its drop wait for the peer.
    pub(super) fn never_block(&mut self) {
        self.set_nonblocking(true);
        self.background.get_or_insert_with(|| Background {
            endpoint: Some(Arc::clone(&self.endpoint)),
            domain: Arc::clone(&self.domain),
        });
    }

    /// Keeps messages within the peer's buffers.
    pub(super) fn limit(&self, size: usize) {
        let mut outbound = locked(&self.outbound);
        outbound.chunk = outbound.chunk.min(size);
    }

    /// Connects to a [`Listener`](super::Listener) at `host:port`.
    pub fn connect(address: &str, options: &Options) -> io::Result<Self> {
        let (fabric, address) = meeting::route(&options.hints, address)?;
        let local = options.hints.source.as_ref().map(|_| fabric.info().address.clone());
        let (stream, greeting) = (
            Self::open(&*fabric, options, local)?,
            PROTOCOL.greeting(&options.buffers_on(&*fabric).1.to_le_bytes()),
        );
        let answer = meeting::dial(
            (&*stream.endpoint, &*stream.events),
            (&address, &greeting),
            options.connect_timeout,
        )?;
        let stranger =
            || Error::new(ErrorKind::Protocol, format!("{address} does not speak {}", PROTOCOL.name));
        stream.limit(PROTOCOL.check(&answer).ok().and_then(buffer_size).ok_or_else(stranger)?);
        Ok(stream)
    }

    /// This side's address.
    pub fn local_address(&self) -> io::Result<Address> {
        Ok(self.endpoint.address()?)
    }

    /// The other side's.
    pub fn peer_address(&self) -> io::Result<Address> {
        Ok(self.endpoint.peer_address()?)
    }

    /// How long a read may wait for its first byte.
    pub fn set_read_timeout(&self, timeout: Option<Duration>) {
        self.timeouts[READING].set(timeout);
    }

    /// How long a write, a flush or an RMA operation may wait without getting any further.
    pub fn set_write_timeout(&self, timeout: Option<Duration>) {
        self.timeouts[WRITING].set(timeout);
    }

    /// Makes reads, writes, flushes and shutdowns fail as `WouldBlock` in place of waiting. After that error,
    /// their direction's descriptor becomes readable when the call is worth another try.
    pub fn set_nonblocking(&self, nonblocking: bool) {
        self.nonblocking.store(nonblocking, Relaxed);
    }

    /// What to poll, for reading, after a read would have blocked.
    pub fn read_descriptor(&self) -> io::Result<BorrowedFd<'_>> {
        Ok(self.queues[READING].descriptor()?)
    }

    /// What to poll, for reading, after a write, a flush or a shutdown would have blocked.
    pub fn write_descriptor(&self) -> io::Result<BorrowedFd<'_>> {
        Ok(self.queues[WRITING].descriptor()?)
    }

    fn patience(&self, way: usize) -> Patience {
        if self.nonblocking.load(Relaxed) {
            Patience::Never
        } else {
            Patience::Until(self.timeouts[way].get())
        }
    }

    /// Ends this side's writing, and flushes. The peer reads the end after the last byte, and can go on writing.
    pub fn shutdown(&self) -> io::Result<()> {
        locked(&self.outbound).shutdown(self.patience(WRITING))
    }

    /// Progresses without waiting, and fails if the connection has ended. Bytes that had arrived can still be read.
    pub fn check(&self) -> io::Result<()> {
        if let Some(Event::Shutdown { fault, .. }) = self.events.read() {
            self.ended.get_or_init(|| {
                fault.unwrap_or(Fault::new(ErrorKind::PeerClosed, &"the connection has ended"))
            });
        }
        self.ended.get().map_or(Ok(()), |fault| Err((*fault).into()))
    }

    /// Writes without a copy: `fill` gets a registered buffer, and says how much of its start to send. It does
    /// not wait for those bytes to leave, so the next can be made meanwhile.
    pub fn write_with(&self, fill: impl FnOnce(&mut [u8]) -> io::Result<usize>) -> io::Result<usize> {
        locked(&self.outbound).write_with(self.patience(WRITING), fill)
    }

    /// The stream's domain, for pools, and for windows that the peer reaches with the next two calls. An
    /// engine-served window is served while this side waits in a call, or calls [`check`](Self::check).
    pub fn domain(&self) -> &Arc<dyn Domain> {
        &self.domain
    }

    /// Reads `len` bytes at `offset` of a peer's window into `memory`, and gives that back. It always blocks.
    pub fn read_remote(
        &self,
        memory: impl Into<Memory>,
        len: usize,
        window: &WindowDescriptor,
        offset: u64,
    ) -> io::Result<Memory> {
        let (patience, at) = (Patience::Until(self.timeouts[WRITING].get()), RmaOptions::at(window, offset));
        locked(&self.outbound)
            .access(patience, |endpoint, context| endpoint.read(memory.into(), len, &at.context(context)))
    }

    /// Writes `memory` at `offset` of a peer's window, and gives it back once it is there. It always blocks.
    pub fn write_remote(
        &self,
        memory: impl Into<Memory>,
        window: &WindowDescriptor,
        offset: u64,
    ) -> io::Result<Memory> {
        let (patience, at) = (Patience::Until(self.timeouts[WRITING].get()), RmaOptions::at(window, offset));
        locked(&self.outbound)
            .access(patience, |endpoint, context| endpoint.write(memory.into(), &at.context(context)))
    }

    fn inbound(&mut self) -> &mut Inbound {
        self.inbound.get_mut().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Read for &Stream {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        locked(&self.inbound).read(into, self.patience(READING))
    }
}

impl Write for &Stream {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        locked(&self.outbound).write(bytes, self.patience(WRITING))
    }

    fn flush(&mut self) -> io::Result<()> {
        locked(&self.outbound).flush(self.patience(WRITING))
    }
}

impl Read for Stream {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        (&*self).read(into)
    }
}

/// Lends the registered buffer that the bytes arrived in, so nothing is copied.
impl BufRead for Stream {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        let patience = self.patience(READING);
        self.inbound().fill(patience)
    }

    fn consume(&mut self, count: usize) {
        self.inbound().consume(count);
    }
}

impl Write for Stream {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        (&*self).write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        (&*self).flush()
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        let patience = match self.patience(WRITING) {
            Patience::Until(None) => Patience::Until(Some(LINGER)),
            other => other,
        };
        // If this fails, the peer reads an error in place of the end.
        if self.endpoint.path(None).is_some() {
            let _ = locked(&self.outbound).shutdown(patience);
        }
    }
}

impl std::fmt::Debug for Stream {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Stream").field("peer", &self.peer_address().ok()).finish_non_exhaustive()
    }
}
