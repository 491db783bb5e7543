//! The reading direction: a ring of posted buffers, taken in the order that they were posted.

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;

use ferrofab::{Endpoint, ErrorKind, Fault, Memory, Operation, RecvOptions};

use super::waiting::{Direction, Patience, Waiting};

pub struct Inbound {
    pub waiting: Waiting,
    endpoint: Arc<dyn Endpoint>,
    /// Each is `None` while it is posted. Messages match in order, but may complete in any.
    slots: VecDeque<Option<Result<Memory, Fault>>>,
    /// The context of the first slot.
    first: u64,
    /// How much of the first slot has been read.
    offset: usize,
}

impl Direction for Inbound {
    const DOING: &str = "reading";

    fn waiting(&mut self) -> &mut Waiting {
        &mut self.waiting
    }

    fn absorb(&mut self) {
        for done in self.waiting.batch.drain(..).filter(|done| done.operation == Operation::Recv) {
            if let Some(slot) = self.slots.get_mut(done.context.wrapping_sub(self.first) as usize) {
                *slot = Some(done.status.map(|()| done.memory));
            }
        }
    }
}

impl Inbound {
    pub fn new(waiting: Waiting, endpoint: Arc<dyn Endpoint>, buffers: impl Iterator<Item = Memory>) -> Self {
        let mut inbound = Self { waiting, endpoint, slots: VecDeque::new(), first: 0, offset: 0 };
        buffers.for_each(|buffer| inbound.post(buffer));
        inbound
    }

    fn post(&mut self, buffer: Memory) {
        let options = RecvOptions::new().context(self.first + self.slots.len() as u64);
        self.slots.push_back(self.endpoint.recv(buffer, &options).err().map(|refused| Err(refused.fault)));
    }

    pub fn is_ready(&self) -> bool {
        !matches!(self.slots.front(), Some(None))
    }

    /// The next bytes, which are none at the stream's end.
    pub fn fill(&mut self, patience: Patience) -> io::Result<&[u8]> {
        self.until(patience, Self::is_ready)?;
        match self.slots.front() {
            Some(Some(Ok(message))) => Ok(&message.as_slice().unwrap_or_default()[self.offset..]),
            // A peer that ends the stream in good order says so first, so any other end has lost bytes.
            Some(Some(Err(fault))) if fault.kind() == ErrorKind::PeerClosed => {
                Err(fault.with_kind(ErrorKind::PeerLost).into())
            }
            Some(Some(Err(fault))) => Err((*fault).into()),
            _ => Ok(&[]),
        }
    }

    pub fn consume(&mut self, count: usize) {
        let Some(Some(Ok(message))) = self.slots.front_mut() else { return };
        self.offset = self.offset.saturating_add(count).min(message.len());
        if self.offset == message.len() && !message.is_empty() {
            let buffer = std::mem::take(message);
            self.slots.pop_front();
            self.first += 1;
            self.offset = 0;
            self.post(buffer);
        }
    }

    /// Waits for some bytes, and takes as many as are here and fit.
    pub fn read(&mut self, into: &mut [u8], patience: Patience) -> io::Result<usize> {
        let mut filled = 0;
        while filled < into.len() && (filled == 0 || matches!(self.slots.front(), Some(Some(Ok(_))))) {
            let count = io::Read::read(&mut self.fill(patience)?, &mut into[filled..])?;
            if count == 0 {
                break;
            }
            self.consume(count);
            filled += count;
        }
        Ok(filled)
    }
}
