//! Receive buffers: those of the shared queue, which grows with the links, or else each link's own.

use std::io;

use ferrofab_core::Access;

use crate::ledger::{INDEX_BITS, Ledger, Ticket};
use crate::settings::Config;
use crate::sys::memory::Slab;
use crate::sys::queue_pair::QueuePair;
use crate::sys::queues::{BATCH, Queues, Receive};

/// The buffers of a link on a device with no shared queue. On iWARP its peer counts on this number.
pub(crate) const OWN_BUFFERS: usize = 64;

/// The buffers of the shared receive queue.
pub(crate) struct Inbox {
    slabs: Vec<Slab>,
    /// By buffer: its slab, and its index there.
    places: Vec<(u32, u32)>,
    /// Buffers that have been read, and wait to be posted together.
    idle: Vec<u32>,
    batch: usize,
    pub(crate) ledger: Ledger,
}

impl Inbox {
    pub(crate) fn new(queues: &Queues, config: &Config) -> io::Result<Self> {
        let mut inbox =
            Self { slabs: Vec::new(), places: Vec::new(), idle: Vec::new(), batch: 1, ledger: Ledger::new() };
        inbox.add(queues, config.receive_buffers, config.buffer_size)?;
        inbox.batch = (config.receive_buffers / 16).clamp(1, BATCH);
        Ok(inbox)
    }

    pub(crate) fn len(&self) -> usize {
        self.places.len()
    }

    fn add(&mut self, queues: &Queues, count: usize, size: usize) -> io::Result<()> {
        let slab = self.slabs.len() as u32;
        self.slabs.push(Slab::new(&queues.domain, count, size, Access::empty())?);
        self.idle.extend((self.len()..self.len() + count).map(|buffer| buffer as u32));
        self.places.extend((0..count as u32).map(|index| (slab, index)));
        self.ledger.grow(self.len());
        self.replenish(queues);
        Ok(())
    }

    /// Grows to hold what `links` peers have credit for, and the frames that need none, as far as it may. Buffers that the
    /// device has kept are replaced.
    pub(crate) fn fit(&mut self, queues: &Queues, config: &Config, links: usize) {
        let Config { receive_buffers: first, most_receive_buffers: most, buffer_size, .. } = *config;
        let slack = first.div_ceil(8);
        let wanted = (first + links.saturating_sub(1) * (first + slack)).min(most);
        let ceiling = (2 * most).min(1 << INDEX_BITS);
        let missing = (wanted + self.ledger.overtaken([]).count()).min(ceiling).saturating_sub(self.len());
        if missing >= slack {
            // Without the memory, peers are told that the queue is not ready, and try again.
            _ = self.add(queues, missing, buffer_size);
        }
    }

    #[inline]
    fn describe(&self, ticket: Ticket) -> Receive {
        let (slab, index) = self.places[ticket.buffer() as usize];
        let slab = &self.slabs[slab as usize];
        Receive { ticket, ptr: slab.buffer(index), len: slab.buffer_size, key: slab.key }
    }

    /// Takes back a buffer whose completion has come. It is not posted again before [`replenish`](Self::replenish).
    #[inline]
    pub(crate) fn take(&mut self, ticket: Ticket) -> Option<Receive> {
        self.ledger.redeem(ticket).then(|| {
            self.idle.push(ticket.buffer());
            self.describe(ticket)
        })
    }

    /// Takes back a buffer that no queue pair holds, and whose completion will never come.
    pub(crate) fn recover(&mut self, ticket: Ticket) {
        if self.ledger.write_off(ticket) {
            self.idle.push(ticket.buffer());
        }
    }

    /// Posts the idle buffers, once there is a batch of them.
    #[inline]
    pub(crate) fn replenish(&mut self, queues: &Queues) {
        while self.idle.len() >= self.batch {
            let mut tickets = [Ticket(0); BATCH];
            let tickets = &mut tickets[..self.idle.len().min(BATCH)];
            for (ticket, buffer) in tickets.iter_mut().zip(self.idle.drain(..self.idle.len().min(BATCH))) {
                *ticket = self.ledger.issue(buffer);
            }
            // SAFETY: the inbox never makes a reference to a buffer.
            let taken = unsafe { queues.post_receives(tickets.iter().map(|ticket| self.describe(*ticket))) };
            if taken < tickets.len() {
                return tickets[taken..].iter().for_each(|ticket| self.recover(*ticket));
            }
        }
    }
}

/// The buffers of one queue pair, which must not outlive them. A ticket is only an index.
pub(crate) struct OwnInbox(Slab);

impl OwnInbox {
    pub(crate) fn new(queues: &Queues, config: &Config) -> io::Result<Self> {
        Slab::new(&queues.domain, OWN_BUFFERS, config.buffer_size, Access::empty()).map(Self)
    }

    #[inline]
    pub(crate) fn describe(&self, ticket: Ticket) -> Receive {
        Receive { ticket, ptr: self.0.buffer(ticket.buffer()), len: self.0.buffer_size, key: self.0.key }
    }

    /// Returns whether the device took it.
    pub(crate) fn post(&self, pair: &QueuePair, ticket: Ticket) -> bool {
        // SAFETY: the inbox never makes a reference to a buffer.
        unsafe { pair.post_receives([self.describe(ticket)].into_iter()) == 1 }
    }

    pub(crate) fn post_all(&self, pair: &QueuePair) -> bool {
        (0..OWN_BUFFERS as u64).all(|index| self.post(pair, Ticket(index)))
    }
}
