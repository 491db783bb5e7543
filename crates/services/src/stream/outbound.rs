//! The writing direction: buffers that are filled, sent and come back, and the RMA that shares their queue.

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;

use ferrofab::{Buffer, Completion, Endpoint, Fault, Memory, Operation, Refused, SendOptions};

use super::waiting::{Direction, Patience, Waiting};

pub struct Outbound {
    pub waiting: Waiting,
    endpoint: Arc<dyn Endpoint>,
    /// The most bytes in a message: what both sides' buffers hold.
    pub chunk: usize,
    free: Vec<Buffer>,
    /// Filled, and refused for now.
    unsent: VecDeque<Memory>,
    in_flight: usize,
    failure: Option<Fault>,
    ended: bool,
    /// The context of the last RMA operation, and its completion.
    access: (u64, Option<Completion>),
}

impl Direction for Outbound {
    const DOING: &str = "writing";

    fn waiting(&mut self) -> &mut Waiting {
        &mut self.waiting
    }

    fn absorb(&mut self) {
        for done in self.waiting.batch.drain(..) {
            if done.operation == Operation::Send {
                self.in_flight -= 1;
                self.failure = self.failure.or(done.status.err());
                self.free.extend(done.into_buffer());
            } else if done.context == self.access.0 {
                self.access.1 = Some(done);
            }
        }
        while let Some(message) = self.unsent.pop_front() {
            match self.endpoint.send(message, &SendOptions::new()) {
                Ok(()) => self.in_flight += 1,
                Err(refused) if refused.fault.would_block() => return self.unsent.push_front(refused.memory),
                Err(refused) => self.failure = self.failure.or(Some(refused.fault)),
            }
        }
    }

    fn is_stalled(&self) -> bool {
        !self.unsent.is_empty()
    }
}

impl Outbound {
    pub fn new(waiting: Waiting, endpoint: Arc<dyn Endpoint>, free: Vec<Buffer>) -> Self {
        let (unsent, in_flight, failure, ended, access) = Default::default();
        Self {
            waiting,
            endpoint,
            chunk: free.first().map_or(0, Buffer::capacity),
            free,
            unsent,
            in_flight,
            failure,
            ended,
            access,
        }
    }

    fn check(&self) -> io::Result<()> {
        self.failure.map_or(Ok(()), |fault| Err(fault.into()))
    }

    fn send(&mut self, message: Memory) {
        self.unsent.push_back(message);
        self.absorb();
        self.collect();
    }

    /// Sends the bytes that `fill` puts at the start of a buffer, and returns how many.
    pub fn write_with(
        &mut self,
        patience: Patience,
        fill: impl FnOnce(&mut [u8]) -> io::Result<usize>,
    ) -> io::Result<usize> {
        if self.ended {
            return Err(io::Error::new(io::ErrorKind::BrokenPipe, "the stream was shut down for writing"));
        }
        self.until(patience, |this| !this.free.is_empty() || this.failure.is_some())?;
        self.check()?;
        let Some(mut buffer) = self.free.pop() else { return Ok(0) };
        buffer.resize(self.chunk);
        let filled = fill(&mut buffer).map(|count| count.min(self.chunk));
        match filled {
            Ok(count @ 1..) => {
                buffer.resize(count);
                self.send(buffer.into());
            }
            _ => self.free.push(buffer),
        }
        filled
    }

    /// Takes all of `bytes`, or as much as goes before an error, which the next call then meets.
    pub fn write(&mut self, bytes: &[u8], patience: Patience) -> io::Result<usize> {
        let mut rest = bytes;
        while !rest.is_empty() {
            match self.write_with(patience, |room| io::Read::read(&mut rest, room)) {
                Ok(_) => {}
                Err(error) if rest.len() == bytes.len() => return Err(error),
                Err(_) => return Ok(bytes.len() - rest.len()),
            }
        }
        // Nothing progresses a stream between calls, so a blocking write sees its bytes off. They are taken
        // whether or not that ends in time.
        if let Patience::Until(_) = patience {
            let _ = self.flush(patience);
        }
        Ok(bytes.len())
    }

    pub fn flush(&mut self, patience: Patience) -> io::Result<()> {
        self.until(patience, |this| {
            (this.in_flight == 0 && this.unsent.is_empty()) || this.failure.is_some()
        })?;
        self.check()
    }

    pub fn shutdown(&mut self, patience: Patience) -> io::Result<()> {
        if !std::mem::replace(&mut self.ended, true) {
            self.send(Memory::empty());
        }
        self.flush(patience)
    }

    /// Makes an RMA operation with the context that it is given, behind all that was written, and waits for it.
    pub fn access(
        &mut self,
        patience: Patience,
        post: impl FnOnce(&dyn Endpoint, u64) -> Result<(), Refused>,
    ) -> io::Result<Memory> {
        self.until(patience, |this| this.unsent.is_empty())?;
        self.access = (self.access.0 + 1, None);
        post(&*self.endpoint, self.access.0).map_err(|refused| refused.fault)?;
        self.until(patience, |this| this.access.1.is_some())?;
        Ok(self
            .access
            .1
            .take()
            .map(Completion::success)
            .transpose()?
            .map(|done| done.memory)
            .unwrap_or_default())
    }
}
