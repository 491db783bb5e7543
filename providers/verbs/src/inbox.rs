//! The buffers of the shared receive queue.

use std::io;

use crate::ledger::{Ledger, Ticket};
use crate::settings::Config;
use crate::sys::memory::Slab;
use crate::sys::queues::{BATCH, Queues};

pub(crate) struct Inbox {
    slab: Slab,
    /// Buffers that have been read, and wait to be posted together.
    idle: Vec<u32>,
    batch: usize,
    pub(crate) ledger: Ledger,
}

impl Inbox {
    pub(crate) fn new(queues: &Queues, config: &Config) -> io::Result<Self> {
        let count = config.receive_buffers;
        let slab = Slab::new(&queues.domain, count, config.buffer_size)?;
        let mut inbox =
            Self { slab, idle: (0..count as u32).collect(), batch: 1, ledger: Ledger::new(count) };
        inbox.replenish(queues);
        inbox.batch = (count / 16).clamp(1, BATCH);
        Ok(inbox)
    }

    /// Takes back a buffer whose completion has come, and returns its first `len` bytes, unless it had been given
    /// up for lost.
    ///
    /// They are never a slice: a peer that was only stalled can go on writing a buffer that was given up.
    #[inline]
    pub(crate) fn take(&mut self, ticket: Ticket, len: u32) -> Option<(*const u8, usize)> {
        self.ledger.redeem(ticket).then(|| {
            self.idle.push(ticket.buffer());
            (self.slab.buffer(ticket.buffer()).cast_const(), self.slab.buffer_size.min(len as usize))
        })
    }

    /// Takes back a buffer whose completion will never come.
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
            let taken = unsafe { queues.post_receives(&self.slab, tickets) };
            if taken < tickets.len() {
                return tickets[taken..].iter().for_each(|ticket| self.recover(*ticket));
            }
        }
    }
}
