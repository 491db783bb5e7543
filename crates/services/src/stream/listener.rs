//! Accepting streams. Handshakes run side by side, so a peer that stalls in one holds up no other.

use std::collections::VecDeque;
use std::fmt;
use std::io;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use ferrofab::{Address, ConnectionRequest, Event, EventQueue, Fabric, PassiveEndpoint};

use super::waiting::sleep;
use super::{Options, PROTOCOL, Stream, buffer_size};

/// Each has a stream's buffers, so there are few.
const MOST_HANDSHAKES: usize = 8;
/// How long a handshake keeps its place while requests wait.
pub(super) const GRACE: Duration = Duration::from_secs(5);

/// Where streams are accepted. Peers that connect wait until [`accept`](Self::accept) is called.
pub struct Listener {
    /// Oldest first, with when each began.
    handshakes: VecDeque<(Stream, Instant)>,
    passive: Arc<dyn PassiveEndpoint>,
    events: Arc<dyn EventQueue>,
    fabric: Arc<dyn Fabric>,
    options: Options,
    /// Whether an executor has it, and so drops the streams whose handshakes are given up.
    pub(super) never_blocks: bool,
}

impl fmt::Debug for Listener {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Listener").field("address", &self.address()).finish_non_exhaustive()
    }
}

impl Listener {
    /// Listens at `host` or `host:port`. Without a port it takes a free one.
    pub fn bind(address: &str, options: &Options) -> io::Result<Self> {
        let fabric = ferrofab::open(&options.hints.clone().source(address))?;
        let events = fabric.event_queue()?;
        let passive = fabric.listen(None, &events)?;
        Ok(Self {
            handshakes: VecDeque::new(),
            passive,
            events,
            fabric,
            options: options.clone(),
            never_blocks: false,
        })
    }

    /// The address that peers connect to.
    pub fn address(&self) -> Address {
        self.passive.address()
    }

    /// Waits for a peer that speaks the protocol and has the job key. Others are rejected, and told why.
    ///
    /// It fails if there are no resources for a stream. That peer is rejected, and the listener carries on.
    pub fn accept(&mut self) -> io::Result<Stream> {
        loop {
            match self.try_accept()? {
                Some(stream) => return Ok(stream),
                None => sleep(&self.descriptors()?, self.crowded().then_some(GRACE))?,
            }
        }
    }

    fn start(&mut self, request: ConnectionRequest) -> io::Result<()> {
        let Some((request, size)) = PROTOCOL.admit(request, buffer_size) else { return Ok(()) };
        let mut stream = Stream::open(&*self.fabric, &self.options, None)?;
        if self.never_blocks {
            stream.never_block();
        }
        stream.limit(size);
        stream
            .endpoint
            .accept(request, &PROTOCOL.greeting(&self.options.buffers_on(&*self.fabric).1.to_le_bytes()))?;
        self.handshakes.push_back((stream, Instant::now()));
        Ok(())
    }

    /// Whether requests must wait for a handshake to end or to run out of time.
    pub(super) fn crowded(&self) -> bool {
        self.handshakes.len() == MOST_HANDSHAKES
    }

    /// After `None`, sleep on the [`descriptors`](Self::descriptors), for a limited time if it is crowded.
    pub(super) fn try_accept(&mut self) -> io::Result<Option<Stream>> {
        loop {
            let ended = self
                .handshakes
                .iter()
                .enumerate()
                .find_map(|(at, (stream, _))| Some((at, stream.events.read()?)));
            if let Some((at, event)) = ended {
                match (self.handshakes.remove(at), event) {
                    (Some((stream, _)), Event::Connected { .. }) => return Ok(Some(stream)),
                    _ => continue,
                }
            }
            if self.crowded() && self.handshakes[0].1.elapsed() >= GRACE {
                self.handshakes.pop_front();
            }
            if !self.crowded()
                && let Some(Event::ConnectionRequest(request)) = self.events.read()
            {
                self.start(request)?;
            } else if self
                .queues()
                .try_fold(true, |armed, events| Ok::<_, io::Error>(armed && events.arm()?))?
            {
                return Ok(None);
            }
        }
    }

    fn queues(&self) -> impl Iterator<Item = &Arc<dyn EventQueue>> {
        self.handshakes
            .iter()
            .map(|(stream, _)| &stream.events)
            .chain((!self.crowded()).then_some(&self.events))
    }

    pub(super) fn descriptors(&self) -> io::Result<Vec<BorrowedFd<'_>>> {
        self.queues().map(|events| Ok(events.descriptor()?)).collect()
    }
}
