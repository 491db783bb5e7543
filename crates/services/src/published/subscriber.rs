//! The side that pulls.

use std::fmt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use ferrofab::{
    Access, CompletionQueue, Domain, Endpoint, EndpointConfig, Hints, Memory, Refused, Result, RmaOptions,
    WindowDescriptor,
};

use super::MEMORY;
use crate::meeting::{self, Protocol, time_left};

/// A publisher answers from a thread of its own, so one that takes this long is stopped.
const ANSWER: Duration = Duration::from_secs(60);

/// A connection to a [`Publisher`](super::Publisher). Its calls block, and fail once the publisher has closed or died.
pub struct Subscriber {
    endpoint: Arc<dyn Endpoint>,
    queue: Arc<dyn CompletionQueue>,
    domain: Arc<dyn Domain>,
    window: WindowDescriptor,
    timeout: Option<Duration>,
    /// The context of the last operation. One that timed out may still complete.
    last: u64,
}

impl fmt::Debug for Subscriber {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Subscriber")
            .field("size", &self.size())
            .field("writable", &self.is_writable())
            .finish_non_exhaustive()
    }
}

impl Subscriber {
    /// Connects to the publisher at `host:port`, which has a minute to answer.
    pub fn connect(address: &str, hints: &Hints) -> Result<Self> {
        Self::open(address, hints, &MEMORY)
    }

    pub(super) fn open(address: &str, hints: &Hints, protocol: &Protocol) -> Result<Self> {
        let (fabric, address) = meeting::route(hints, address)?;
        let (domain, events) = (fabric.domain()?, fabric.event_queue()?);
        let queue = domain.completion_queue()?;
        let endpoint = domain.endpoint(&EndpointConfig::msg(&events, &queue))?;
        let answer =
            meeting::dial((&*endpoint, &*events), (&address, &protocol.greeting(&[])), Some(ANSWER))?;
        Ok(Self {
            endpoint,
            queue,
            domain,
            window: WindowDescriptor::from_bytes(&answer)?,
            timeout: None,
            last: 0,
        })
    }

    /// The published bytes, as the publisher states them.
    pub fn size(&self) -> u64 {
        self.window.len
    }

    /// Whether [`write`](Self::write) is allowed.
    pub fn is_writable(&self) -> bool {
        self.window.access.contains(Access::WRITE)
    }

    /// The subscriber's domain, for its statistics, and for pools, which on verbs save a registration for each read.
    pub fn domain(&self) -> &Arc<dyn Domain> {
        &self.domain
    }

    /// How long a read or a write may take. Without a limit, it outwaits a publisher that is stopped.
    pub fn set_timeout(&mut self, timeout: Option<Duration>) {
        self.timeout = timeout;
    }

    fn access(
        &mut self,
        offset: u64,
        post: impl FnOnce(&dyn Endpoint, &RmaOptions) -> Result<(), Refused>,
    ) -> Result<Memory> {
        self.last += 1;
        post(&*self.endpoint, &RmaOptions::at(&self.window, offset).context(self.last))?;
        let start = Instant::now();
        loop {
            let done = self.queue.next(time_left(start, self.timeout, "reaching the published memory")?)?;
            if let Some(done) = done.filter(|done| done.context == self.last) {
                return Ok(done.success()?.memory);
            }
        }
    }

    /// Pulls `len` bytes at `offset` into `memory`, and gives that back.
    pub fn read_into(&mut self, memory: impl Into<Memory>, len: usize, offset: u64) -> Result<Memory> {
        self.access(offset, |endpoint, options| endpoint.read(memory.into(), len, options))
    }

    /// Pulls `len` bytes at `offset`.
    pub fn read(&mut self, offset: u64, len: usize) -> Result<Vec<u8>> {
        self.window.permits(Access::READ, offset, len as u64)?;
        let memory = self.read_into(super::room(len)?, len, offset)?;
        Ok(memory.into_buffer().map(ferrofab::Buffer::into_vec).unwrap_or_default())
    }

    /// Writes the contents of `memory` at `offset`, and gives it back once they are there.
    pub fn write(&mut self, memory: impl Into<Memory>, offset: u64) -> Result<Memory> {
        self.access(offset, |endpoint, options| endpoint.write(memory.into(), options))
    }
}
