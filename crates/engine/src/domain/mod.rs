//! One domain: it routes each call and each arrival to the owner whose business it is.

mod datagrams;
mod endpoints;
mod receives;
mod transmits;
mod triggered;
mod vectors;

use std::time::Duration;

use ferrofab_core::{Address, Fault, Statistics};

use self::datagrams::Datagrams;
pub(crate) use self::receives::Poster;
use crate::amount::Amount;
use crate::channel::{Channels, Common, Endpoints};
use crate::completions::Queue;
use crate::settings::Config;
use crate::slab::Id;
use crate::triggers::Triggers;
use crate::{LinkId, ListenerId, Sink, Transport};

pub(crate) struct Domain {
    endpoints: Endpoints,
    channels: Channels,
    pub(crate) common: Common,
    /// How many messages have ever been claimed.
    claims: u64,
    datagrams: Datagrams,
    triggers: Triggers,
    /// How many reads, writes and atomics have been accepted.
    requests: [u64; 3],
}

impl Domain {
    pub(crate) fn new(config: Config, seed: [u8; 32]) -> Self {
        Self {
            endpoints: Endpoints::default(),
            channels: Channels::default(),
            common: Common::new(config, seed),
            claims: 0,
            datagrams: Datagrams::default(),
            triggers: Triggers::default(),
            requests: [0; 3],
        }
    }

    pub(crate) fn statistics(&self, into: &mut Statistics) {
        self.common.work.statistics(into);
        self.datagrams.statistics(into);
        ["rma_reads", "rma_writes", "atomics"]
            .into_iter()
            .zip(self.requests)
            .for_each(|(name, n)| into.add(name, n));
    }

    /// Lets the busy links write.
    #[inline(always)]
    pub(crate) fn serve(&mut self, transport: &mut impl Transport) {
        self.channels.serve(transport, &mut self.endpoints, &mut self.common);
    }

    /// Writes all that was held back, too.
    #[inline(always)]
    pub(crate) fn flush(&mut self, transport: &mut impl Transport) {
        self.channels.flush(transport, &mut self.endpoints, &mut self.common);
    }

    /// Takes in what has arrived, and answers it.
    #[inline(always)]
    fn poll(&mut self, transport: &mut impl Transport) {
        transport.poll(self);
        if !self.datagrams.sockets.is_empty() {
            self.poll_datagrams();
        }
        if self.common.agenda.has_timers() {
            self.channels.run_timers(transport, &mut self.common);
        }
        if !self.common.completions.deadlines.is_empty() {
            self.channels.run_deadlines(transport, &mut self.common);
        }
        self.serve(transport);
    }

    /// Sends what it can of the program's completed sends, as the process ends.
    pub(crate) fn exit(&mut self, transport: &mut impl Transport) {
        self.channels.exit(transport, &mut self.common);
    }

    pub(crate) fn progress(&mut self, transport: &mut impl Transport) {
        self.flush(transport);
        self.poll(transport);
    }

    /// Writes all that can be written, and says whether the transport's descriptor will announce the rest.
    pub(crate) fn prepare_to_sleep(&mut self, transport: &mut impl Transport) -> bool {
        self.flush(transport);
        !self.common.agenda.take_stirred()
            && transport.arm()
            && self.datagrams.sockets.iter_mut().all(|(_, socket)| socket.arm())
    }

    /// When progress is next due even if nothing arrives.
    pub(crate) fn next_deadline(&self) -> Option<Duration> {
        let of_link = self.common.agenda.next_deadline().map(|(deadline, _)| deadline);
        of_link
            .into_iter()
            .chain(self.common.completions.deadlines.next().map(|(deadline, _)| deadline))
            .min()
    }

    /// Progresses, and lets `read` take up to `max` entries from a queue that has some. Returns how many it took.
    #[inline(always)]
    pub(crate) fn read_queue(
        &mut self,
        transport: &mut impl Transport,
        id: Id<Queue>,
        max: usize,
        read: impl FnOnce(&mut Queue) -> usize,
    ) -> usize {
        self.flush(transport);
        if self.common.completions.queue(id).needs_poll(max) {
            self.poll(transport);
        }
        let queue = self.common.completions.queue(id);
        if queue.is_empty() {
            return 0;
        }
        let count = read(queue);
        if queue.has_charges() {
            self.refund(transport, id);
        }
        count
    }

    #[inline(never)]
    fn refund(&mut self, transport: &mut impl Transport, id: Id<Queue>) {
        while let Some(origin) = self.common.completions.queue(id).next_refund() {
            self.channels.release(origin, Amount::message(0), &mut self.common);
        }
        self.serve(transport);
    }
}

// SAFETY: a destination is part of memory that an operation, a window or a staging buffer owns, and only a call
// under the domain's lock, which the poll holds, can take it away.
unsafe impl Sink for Domain {
    fn incoming(&mut self, listener: ListenerId, from: Address) -> LinkId {
        let endpoint = Id::new(listener.0).expect("a listener that the engine named");
        self.endpoints[endpoint].vector().into_iter().for_each(|vector| self.catch_up(vector));
        self.channels.incoming(&mut self.endpoints[endpoint], from, &mut self.common).into()
    }

    fn crowded(&mut self) {
        self.common.agenda.note_crowded();
        self.channels.sweep_soon(true, &mut self.common);
    }

    #[inline(always)]
    unsafe fn received_shared(&mut self, link: LinkId, ptr: *const u8, len: usize) {
        let Some(link) = Id::new(link.0) else { return };
        // SAFETY: the caller's promise.
        unsafe { self.channels.receive(link, ptr, len, &mut self.endpoints, &mut self.common) }
    }

    #[inline]
    fn destination(&mut self, link: LinkId) -> Option<(*mut u8, usize)> {
        self.channels.destination(Id::new(link.0)?, &mut self.common)
    }

    unsafe fn placed(&mut self, link: LinkId, len: usize) {
        let Some(link) = Id::new(link.0) else { return };
        // SAFETY: the caller's promise.
        unsafe { self.channels.placed(link, len, &mut self.common) }
    }

    unsafe fn finished(&mut self, _: LinkId, token: u32, status: Result<(), Fault>) {
        self.channels.finished(token, status, &mut self.common);
    }

    fn closed(&mut self, link: LinkId, fault: Fault) {
        let Some(link) = Id::new(link.0) else { return };
        self.channels.closed(link, fault, &mut self.common);
    }
}
