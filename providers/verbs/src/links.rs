//! The queue pairs of a transport: their completions, their liveness and their end.

use std::collections::VecDeque;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use ferrofab_core::{Access, ErrorKind, Fault};
use ferrofab_engine::{LinkId, OneSided, Posted, Sink};
use ferrofab_os::Table;
use hashbrown::HashMap;

use crate::inbox::Inbox;
use crate::ledger::Ticket;
use crate::outbox::{Counts, Outbox, Supplies};
use crate::sys::memory::ProtectionDomain;
use crate::sys::queue_pair::{QueuePair, Verb};
use crate::sys::queues::{BATCH, Completion, Queues};
use crate::{Device, faults};

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    Connecting,
    Established,
    /// The queue pair is stopped, and the next poll reports the fault after what had arrived.
    Failed(Fault),
}

struct Link {
    pair: QueuePair,
    outbox: Outbox,
    state: State,
    local: Option<SocketAddr>,
    /// The peer's device has been heard from since the last tick.
    heard: bool,
    /// The peer has said that its queue pair allows remote access.
    admitted_by_peer: bool,
    /// A message was lost, so no later one may be delivered.
    gap: bool,
    /// The first request that failed: the token of its one-sided operation, if it is one.
    culprit: Option<Option<u32>>,
}

pub(crate) struct Links {
    /// By [`LinkId`]. Links are dropped first, so that no queue pair outlives a buffer.
    table: Table<Link>,
    by_number: HashMap<u32, LinkId>,
    failed: Vec<LinkId>,
    /// Links whose queue pair could not be destroyed.
    stuck: Vec<LinkId>,
    /// Completions that were taken from the device and not yet handled. None is of a destroyed queue pair.
    backlog: VecDeque<Completion>,
    queues: Arc<Queues>,
    /// The completion queue has an entry for each receive buffer, the send budget, and this many links.
    room_for_links: usize,
    notifying: bool,
    inbox: Inbox,
    supplies: Supplies,
    device: Arc<Device>,
}

impl Links {
    pub(crate) fn new(device: &Arc<Device>, domain: &Arc<ProtectionDomain>, issuer: u64) -> io::Result<Self> {
        let config = &device.config;
        let entries = config.receive_buffers + 2 * config.send_budget;
        let queues = Arc::new(Queues::new(domain, entries, config.receive_buffers)?);
        Ok(Self {
            table: Table::default(),
            by_number: HashMap::new(),
            failed: Vec::new(),
            stuck: Vec::new(),
            backlog: VecDeque::with_capacity(2 * BATCH),
            room_for_links: config.send_budget,
            notifying: false,
            supplies: Supplies::new(domain, issuer, config)?,
            inbox: Inbox::new(&queues, config)?,
            queues,
            device: Arc::clone(device),
        })
    }

    pub(crate) fn queues(&self) -> &Queues {
        &self.queues
    }

    pub(crate) fn counts(&self) -> &Counts {
        &self.supplies.counts
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.by_number.is_empty()
    }

    #[inline]
    fn get(&self, id: LinkId) -> Option<&Link> {
        self.table.get(id.0)
    }

    fn ids(&self) -> Vec<LinkId> {
        self.by_number.values().copied().collect()
    }

    pub(crate) fn pair(&self, id: LinkId) -> Option<&QueuePair> {
        Some(&self.get(id)?.pair)
    }

    pub(crate) fn local(&self, id: LinkId) -> Option<SocketAddr> {
        self.get(id)?.local
    }

    /// Makes the queue pair of a new link.
    pub(crate) fn open(&mut self, id: LinkId) -> Result<(), Fault> {
        // The completions of a link that was replaced would end the operations of the new one.
        if self.get(id).is_some() {
            return Err(Fault::new(ErrorKind::InvalidArgument, &"another link has that id"));
        }
        let config = &self.device.config;
        if self.by_number.len() >= self.room_for_links {
            let others = config.receive_buffers + config.send_budget;
            let room = (self.room_for_links * 2).min(self.device.limits.completions - others);
            if room <= self.by_number.len() || self.queues.resize(others + room).is_err() {
                return Err(faults::TOO_MANY_LINKS);
            }
            self.room_for_links = room;
            // A request for notification might not outlive the old ring.
            if self.notifying {
                self.queues.notify().map_err(faults::allocation)?;
            }
        }
        let pair = QueuePair::new(&self.queues, config.send_depth, config.inline_size)
            .map_err(faults::allocation)?;
        self.by_number.insert(pair.number, id);
        self.table.insert(
            id.0,
            Link {
                outbox: Outbox::new(pair.inline),
                pair,
                state: State::Connecting,
                local: None,
                heard: true,
                admitted_by_peer: false,
                gap: false,
                culprit: None,
            },
        );
        Ok(())
    }

    /// Both queue pairs are ready, so the link may send.
    pub(crate) fn establish(&mut self, id: LinkId, local: Option<SocketAddr>, peer_buffer: usize) {
        if let Some(link) = self.table.get_mut(id.0).filter(|link| link.state == State::Connecting) {
            link.state = State::Established;
            link.local = local;
            link.outbox.peer_buffer = peer_buffer;
            self.flush(id);
        }
    }

    /// Runs `step` if the link is established, and fails the link if the device refuses.
    #[inline]
    fn transmit<R>(
        &mut self,
        id: LinkId,
        step: impl FnOnce(&mut Outbox, &QueuePair, &mut Supplies) -> io::Result<R>,
    ) -> Option<R> {
        let link = self.table.get_mut(id.0).filter(|link| matches!(link.state, State::Established))?;
        let fault = |error| Fault::os(&"posting to the queue pair", &error).with_kind(ErrorKind::Device);
        step(&mut link.outbox, &link.pair, &mut self.supplies)
            .map_err(|error| self.fail(id, fault(error)))
            .ok()
    }

    #[inline]
    pub(crate) fn send(&mut self, id: LinkId, head: &[u8], body: &[u8]) -> Option<usize> {
        self.transmit(id, |outbox, pair, supplies| outbox.send(pair, supplies, head, body))?
    }

    #[inline]
    pub(crate) fn flush(&mut self, id: LinkId) {
        self.transmit(id, Outbox::flush);
    }

    /// # Safety
    ///
    /// The local range stays valid until [`Sink::finished`] or [`close`](Self::close).
    pub(crate) unsafe fn start(&mut self, id: LinkId, operation: &OneSided<'_>) -> Posted {
        // SAFETY: those are when the token comes out and when the queue pair is destroyed.
        let posted =
            self.transmit(id, |outbox, pair, supplies| unsafe { outbox.start(pair, supplies, operation) });
        posted.unwrap_or(Posted::Full)
    }

    #[inline]
    pub(crate) fn held(&self, id: LinkId) -> usize {
        self.get(id).map_or(0, |link| link.outbox.held())
    }

    pub(crate) fn in_transit(&self, id: LinkId) -> usize {
        self.get(id).map_or(0, |link| link.outbox.in_transit())
    }

    /// Gives the peer remote access, and tells its transport so.
    pub(crate) fn admit(&mut self, id: LinkId) {
        let Some(link) = self.table.get_mut(id.0) else { return };
        let atomics = if self.device.limits.atomics { Access::WORD_ATOMIC } else { Access::empty() };
        if let Err(error) = link.pair.allow(Access::READ | Access::WRITE | atomics) {
            // The queue pair has stopped. A poll reports that after the bytes that came before it.
            let fault = Fault::os(&"opening the queue pair to the peer", &error);
            return self.fail(id, fault.with_kind(ErrorKind::PeerLost));
        }
        link.outbox.signal(Verb::MarkedSend);
        self.flush(id);
    }

    /// Gives the device something to send on each link that has been silent since the last call.
    pub(crate) fn keep_alive(&mut self) {
        for id in self.ids() {
            let Some(link) = self.table.get_mut(id.0) else { continue };
            if !std::mem::take(&mut link.heard) && !link.outbox.is_busy() && link.state == State::Established
            {
                // Sends would use up the buffers of a peer that sleeps, and then hold up RMA. An empty write
                // needs no buffer and no key, but it does need remote access.
                let write = Verb::Write { address: 0, key: 0 };
                link.outbox.signal(if link.admitted_by_peer { write } else { Verb::Send });
                self.supplies.counts.keepalives += 1;
                self.flush(id);
            }
        }
    }

    /// Posts again the receive buffers that were lost with the queue pairs of peers that are gone.
    pub(crate) fn recover_overdue(&mut self, now: Duration) {
        // With default retries, a sender gives a message up within a minute whatever its own deadline.
        let patience = (2 * self.device.config.timeouts.peer).max(Duration::from_secs(120));
        let overdue = self.inbox.ledger.overdue(now, patience);
        self.recover(overdue);
    }

    fn recover(&mut self, mut lost: Vec<Ticket>) {
        if !lost.is_empty() {
            self.collect();
            lost.retain(|ticket| self.backlog.iter().all(|each| each.ticket() != Some(*ticket)));
            self.supplies.counts.recovered_buffers += lost.len() as u64;
            lost.into_iter().for_each(|ticket| self.inbox.recover(ticket));
        }
        self.inbox.replenish(&self.queues);
    }

    #[cold]
    pub(crate) fn fail(&mut self, id: LinkId, fault: Fault) {
        if let Some(link) = self.table.get_mut(id.0).filter(|link| !matches!(link.state, State::Failed(_))) {
            link.state = State::Failed(fault);
            link.pair.stop();
            self.failed.push(id);
        }
    }

    pub(crate) fn fail_pair(&mut self, number: u32, fault: Fault) {
        if let Some(&id) = self.by_number.get(&number) {
            self.fail(id, fault);
        }
    }

    pub(crate) fn fail_all(&mut self, fault: Fault) {
        self.ids().into_iter().for_each(|id| self.fail(id, fault));
    }

    pub(crate) fn port_is_down(&self) -> bool {
        self.queues.domain.context().port(self.device.port).is_ok_and(|port| !port.is_active())
    }

    /// The port has gone down. If it is back already, the device's retries decide.
    pub(crate) fn lose_port(&mut self) {
        if self.port_is_down() {
            self.fail_all(faults::PORT_DOWN);
        }
    }

    /// In a forked child: ends every link without a word to the device.
    #[cold]
    pub(crate) fn disown(&mut self, sink: &mut impl Sink) {
        self.table = Table::default();
        self.by_number.drain().for_each(|(_, id)| sink.closed(id, faults::FORKED));
    }

    /// Whether `poll` has work that no descriptor shows.
    #[inline]
    pub(crate) fn has_work(&self) -> bool {
        !self.failed.is_empty() || !self.backlog.is_empty()
    }

    /// Asks for the next completion to be notified, and returns whether none has come before it.
    pub(crate) fn arm(&mut self) -> bool {
        if !self.notifying {
            self.notifying = self.queues.notify().is_ok();
        }
        self.queues.poll(|completion| self.backlog.push_back(completion));
        !self.has_work()
    }

    pub(crate) fn notified(&mut self) {
        self.queues.clear();
        self.notifying = false;
    }

    /// Empties the completion queue. It ends, since nothing is posted meanwhile.
    fn collect(&mut self) {
        while self.queues.poll(|completion| self.backlog.push_back(completion)) > 0 {}
    }

    #[inline]
    pub(crate) fn poll(&mut self, sink: &mut impl Sink) {
        self.queues.poll(|completion| self.backlog.push_back(completion));
        if !self.backlog.is_empty() {
            self.handle_backlog(sink);
        }
    }

    fn handle_backlog(&mut self, sink: &mut impl Sink) {
        while let Some(completion) = self.backlog.pop_front() {
            self.handle(completion, sink);
        }
        self.inbox.replenish(&self.queues);
    }

    #[inline]
    fn handle(&mut self, completion: Completion, sink: &mut impl Sink) {
        let id = self.by_number.get(&completion.queue_pair).copied();
        let Some((id, link)) = id.and_then(|id| Some((id, self.table.get_mut(id.0)?))) else {
            return discard(&mut self.inbox, &completion);
        };
        link.heard = true;
        if let Some(ticket) = completion.ticket() {
            self.supplies.counts.receive_completions += 1;
            link.admitted_by_peer |= completion.marked;
            match self.inbox.take(ticket, completion.len) {
                // SAFETY: the range is inside the inbox's slab, which is initialised and outlives the call.
                Some((ptr, len @ 1..)) if !link.gap => unsafe { sink.received_shared(id, ptr, len) },
                None if completion.succeeded() => {
                    link.gap = true;
                    self.fail(id, faults::TOO_SLOW);
                }
                _ => {}
            }
        } else if link.culprit.is_none() {
            self.supplies.counts.signalled_completions += 1;
            // Requests end in order, and a failure is always signalled, so all before this one succeeded.
            let next = completion.id + u64::from(completion.succeeded());
            // SAFETY: the operation's last request has succeeded, and any bounce buffer has been copied.
            link.outbox.retire(next, &mut self.supplies, |token| unsafe { sink.finished(id, token, Ok(())) });
            if !completion.succeeded() {
                link.culprit = Some(link.outbox.oldest_token());
            } else if link.outbox.is_behind() {
                self.flush(id);
            }
        }
        if !completion.succeeded() {
            self.fail_with_status(id, &completion);
        }
    }

    /// A status says more than an event that was read before it, unless it only says "flushed".
    #[cold]
    fn fail_with_status(&mut self, id: LinkId, completion: &Completion) {
        let fault = faults::status(completion.status);
        self.fail(id, fault);
        let vague = [faults::STOPPED, faults::DISCONNECTED].map(State::Failed);
        if let Some(link) = self.table.get_mut(id.0).filter(|link| vague.contains(&link.state))
            && fault != faults::STOPPED
        {
            link.state = State::Failed(fault);
        }
    }

    /// Ends the links that have failed, after all that they had received. `ended` hears of each.
    #[cold]
    pub(crate) fn report_failures(&mut self, sink: &mut impl Sink, mut ended: impl FnMut(LinkId)) {
        let port_down = !self.failed.is_empty() && self.port_is_down();
        while !self.failed.is_empty() {
            let failed = std::mem::take(&mut self.failed);
            self.collect();
            self.handle_backlog(sink);
            for id in failed {
                let Some(&Link { state: State::Failed(fault), culprit, .. }) = self.get(id) else { continue };
                let fault = if port_down && fault != faults::DEVICE_GONE { faults::PORT_DOWN } else { fault };
                if !self.destroy(id) {
                    self.stuck.push(id);
                } else if let Some(Some(token)) = culprit {
                    // SAFETY: the queue pair is gone.
                    unsafe { sink.finished(id, token, Err(fault)) };
                }
                ended(id);
                // Only the operation at fault has a bad key or right. To all else, the link has broken.
                let blamed = matches!(fault.kind(), ErrorKind::BadKey | ErrorKind::AccessDenied);
                sink.closed(id, if blamed { fault.with_kind(ErrorKind::PeerLost) } else { fault });
            }
        }
    }

    /// Forgets a link, and returns whether the device has let go of all that was posted on it.
    pub(crate) fn close(&mut self, id: LinkId) -> bool {
        self.failed.retain(|each| *each != id);
        let stuck = self.stuck.iter().position(|each| *each == id).map(|at| self.stuck.swap_remove(at));
        self.destroy(id) && stuck.is_none()
    }

    fn destroy(&mut self, id: LinkId) -> bool {
        let Some(Link { pair, outbox, .. }) = self.table.remove(id.0) else {
            return true;
        };
        let number = pair.number;
        self.by_number.remove(&number);
        pair.stop();
        // Some drivers drop a queue pair's completions when it is destroyed, and receive buffers with them.
        self.collect();
        let released = pair.release();
        // After this, none is left for a later link with the same id or number to inherit.
        self.collect();
        self.backlog.retain(|completion| {
            let stale = completion.queue_pair == number;
            if stale {
                discard(&mut self.inbox, completion);
            }
            !stale
        });
        self.recover(if released && self.is_empty() { self.inbox.ledger.overtaken() } else { Vec::new() });
        if released {
            outbox.dissolve(&mut self.supplies);
        } else {
            self.room_for_links -= 1;
            std::mem::forget(outbox);
        }
        released
    }
}

/// Drops a completion that concerns no link.
fn discard(inbox: &mut Inbox, completion: &Completion) {
    if let Some(ticket) = completion.ticket() {
        inbox.take(ticket, 0);
    }
}
