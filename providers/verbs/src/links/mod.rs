//! The queue pairs of a transport: their completions and their liveness.

mod ending;

use std::collections::VecDeque;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;

use ferrofab_core::{Access, ErrorKind, Fault, Statistics};
use ferrofab_engine::{LinkId, OneSided, Posted, Sink};
use ferrofab_os::Table;
use hashbrown::HashMap;

use crate::cache::{Cache, yielding};
use crate::inbox::{Inbox, OWN_BUFFERS, OwnInbox};
use crate::iwarp::Iwarp;
use crate::ledger::Ticket;
use crate::outbox::Outbox;
use crate::supplies::{Counts, Supplies};
use crate::sys::queue_pair::{QueuePair, Stage, Transition, Verb};
use crate::sys::queues::{BATCH, Completion, Queues};
use crate::{Device, faults};

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    Connecting,
    /// On iWARP, it waits for the first message of its dialler.
    Listening,
    Established,
    /// The queue pair is stopped, and the next poll reports the fault after what had arrived.
    Failed(Fault),
}

struct Link {
    pair: QueuePair,
    /// Declared after the queue pair, so that it outlives it.
    own_inbox: Option<OwnInbox>,
    /// Only kept with an inbox of its own.
    has_received: bool,
    outbox: Outbox,
    state: State,
    local: Option<SocketAddr>,
    /// The peer's device has been heard from since the last tick.
    heard: bool,
    /// The peer has been given remote access.
    admitted: bool,
    /// The queue pair has stopped, and holds no buffer of the shared queue.
    drained: bool,
    /// It holds no buffer of the shared queue that was posted before this.
    floor: Ticket,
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
    /// The completion queue has an entry for each shared receive buffer, the send budget, and this many links.
    room_for_links: usize,
    notifying: bool,
    /// `None` if each link has its own.
    inbox: Option<Inbox>,
    /// How many links are admitted.
    admitted: usize,
    /// The floors of the queue pairs that could not be destroyed.
    stuck_floors: Vec<Ticket>,
    /// Whether the device tells when a queue pair has drained, once that is known.
    drains: Option<bool>,
    device_gone: bool,
    supplies: Supplies,
    device: Arc<Device>,
}

/// The completion entries that a domain needs whatever its links, and those for each.
fn entries(device: &Device) -> (usize, usize) {
    let config = &device.config;
    // A link may have a send outstanding, and a buffer that the shared queue has replaced.
    (
        config.most_receive_buffers + config.send_budget,
        if device.shares_receives() { 2 } else { 1 + OWN_BUFFERS },
    )
}

impl Links {
    pub(crate) fn new(device: &Arc<Device>, cache: &Arc<Cache>, issuer: u64) -> io::Result<Self> {
        let config = &device.config;
        let (fixed, each) = entries(device);
        // Most devices with no shared receive queue cannot resize this one either.
        let lockable_links = || crate::settings::lockable_bytes() / (OWN_BUFFERS * config.buffer_size);
        let wanted = if device.shares_receives() { config.send_budget } else { lockable_links().min(1024) };
        let room_for_links = wanted.min((device.limits.completions - fixed) / each).max(1);
        let queues =
            Arc::new(Queues::new(&cache.domain, fixed + each * room_for_links, config.most_receive_buffers)?);
        Ok(Self {
            table: Table::default(),
            by_number: HashMap::new(),
            failed: Vec::new(),
            stuck: Vec::new(),
            backlog: VecDeque::with_capacity(2 * BATCH),
            room_for_links,
            notifying: false,
            supplies: Supplies::new(cache, issuer, config)?,
            inbox: device.shares_receives().then(|| Inbox::new(&queues, config)).transpose()?,
            admitted: 0,
            stuck_floors: Vec::new(),
            drains: None,
            device_gone: false,
            queues,
            device: Arc::clone(device),
        })
    }

    pub(crate) fn queues(&self) -> &Queues {
        &self.queues
    }

    pub(crate) fn report(links: Option<&Self>, statistics: &mut Statistics) {
        links.map_or(&Counts::default(), |links| &links.supplies.counts).report(statistics);
        let buffers =
            |links: &Self| links.inbox.as_ref().map_or(OWN_BUFFERS * links.by_number.len(), Inbox::len);
        statistics.add("receive_buffers", links.map_or(0, buffers) as u64);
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
            let (fixed, each) = entries(&self.device);
            let room = (self.room_for_links * 2).min((self.device.limits.completions - fixed) / each);
            if room <= self.by_number.len() || self.queues.resize(fixed + each * room).is_err() {
                return Err(faults::TOO_MANY_LINKS);
            }
            self.room_for_links = room;
            // A request for notification might not outlive the old ring.
            if self.notifying {
                self.queues.notify().map_err(faults::allocation)?;
            }
        }
        let own_inbox = self.inbox.is_none().then(|| yielding(|| OwnInbox::new(&self.queues, config)));
        let own_inbox = own_inbox.transpose().map_err(faults::allocation)?;
        let depths = (config.send_depth, if own_inbox.is_some() { OWN_BUFFERS } else { 0 });
        let pair = yielding(|| QueuePair::new(&self.queues, depths, config.inline_size))
            .map_err(faults::allocation)?;
        let outbox = yielding(|| Outbox::new(pair.inline, &self.supplies)).map_err(faults::allocation)?;
        self.by_number.insert(pair.number, id);
        self.table.insert(
            id.0,
            Link {
                outbox,
                pair,
                own_inbox,
                has_received: false,
                state: State::Connecting,
                local: None,
                heard: true,
                admitted: false,
                drained: false,
                floor: self.inbox.as_ref().map_or(Ticket(0), |inbox| inbox.ledger.newest()),
                culprit: None,
            },
        );
        Ok(())
    }

    /// Readies a queue pair for the peer's, along the path that `path` describes. `reads` is how many reads and atomics
    /// each side may have outstanding.
    pub(crate) fn connect(
        &mut self,
        id: LinkId,
        (dialled, reads): (bool, u8),
        path: impl Fn(Stage) -> io::Result<Transition>,
    ) -> io::Result<()> {
        let link = self.table.get_mut(id.0).ok_or(io::ErrorKind::NotConnected)?;
        if self.device.limits.iwarp {
            link.pair.initialise(path(Stage::Initialised)?)?;
            link.outbox.iwarp = Some(Iwarp::new(dialled));
            link.outbox.admitted = true;
        } else {
            link.pair.connect(self.device.config.retries, reads, path)?;
        }
        let posted = link.own_inbox.as_ref().is_none_or(|inbox| inbox.post_all(&link.pair));
        if posted { Ok(()) } else { Err(io::Error::from_raw_os_error(libc::ENOMEM)) }
    }

    /// Both queue pairs are ready. The link may send, or on iWARP, if it was not `dialled`, once it has received.
    pub(crate) fn establish(
        &mut self,
        id: LinkId,
        dialled: bool,
        local: Option<SocketAddr>,
        peer_buffer: usize,
    ) {
        if let Some(link) = self.table.get_mut(id.0).filter(|link| link.state == State::Connecting) {
            let listens = self.device.limits.iwarp && !dialled && !link.has_received;
            link.state = if listens { State::Listening } else { State::Established };
            link.local = local;
            link.outbox.peer_buffer = peer_buffer;
            self.grant(id);
            self.flush(id);
        }
    }

    /// On iWARP, gives the peer back the buffers that it has used.
    fn grant(&mut self, id: LinkId) {
        self.transmit(id, |outbox, pair, supplies| {
            while outbox.iwarp.as_mut().is_some_and(Iwarp::grants) {
                outbox.signal(Verb::Send);
                outbox.flush(pair, supplies)?;
            }
            Ok(())
        });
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

    /// # Safety
    ///
    /// `body` is readable.
    #[inline]
    pub(crate) unsafe fn send(&mut self, id: LinkId, head: &[u8], body: *const [u8]) -> Option<usize> {
        // SAFETY: the caller's promise.
        self.transmit(id, |outbox, pair, supplies| unsafe { outbox.send(pair, supplies, head, body) })?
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

    pub(crate) fn in_transit(&mut self, id: LinkId) -> usize {
        self.transmit(id, Outbox::confirm);
        self.get(id).map_or(0, |link| link.outbox.in_transit())
    }

    /// Makes room for the peer's messages, gives it remote access, and tells its transport so.
    pub(crate) fn admit(&mut self, id: LinkId) {
        let Some(link) = self.table.get_mut(id.0) else { return };
        self.admitted += usize::from(!std::mem::replace(&mut link.admitted, true));
        if let Some(inbox) = &mut self.inbox {
            inbox.fit(&self.queues, &self.device.config, self.admitted);
        }
        if self.device.limits.iwarp {
            // Its queue pairs always have remote access.
            return;
        }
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
                self.supplies.counts.keepalives += 1;
                self.transmit(id, Outbox::probe);
            }
        }
        self.mend_inbox();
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
        if let Some(inbox) = &mut self.inbox {
            inbox.replenish(&self.queues);
        }
    }

    /// Gives a queue pair back a buffer of its own, in which it has received `len` bytes.
    fn post_again(&mut self, id: LinkId, ticket: Ticket, len: u32) {
        let Some(link) = self.table.get_mut(id.0) else { return };
        link.has_received = true;
        if link.state == State::Listening {
            link.state = State::Established;
        }
        if !link.own_inbox.as_ref().is_some_and(|inbox| inbox.post(&link.pair, ticket)) {
            self.fail(id, faults::STOPPED);
        } else if let Some(iwarp) = &mut link.outbox.iwarp {
            iwarp.received(len);
            self.grant(id);
        }
    }

    #[inline]
    fn handle(&mut self, completion: Completion, sink: &mut impl Sink) {
        let id = self.by_number.get(&completion.queue_pair).copied();
        let Some((id, link)) = id.and_then(|id| Some((id, self.table.get_mut(id.0)?))) else {
            return self
                .inbox
                .iter_mut()
                .zip(completion.ticket())
                .for_each(|(inbox, ticket)| _ = inbox.take(ticket));
        };
        link.heard = true;
        if let Some(ticket) = completion.ticket() {
            self.supplies.counts.receive_completions += 1;
            link.outbox.admitted |= completion.marked;
            link.floor = ticket;
            let own = link.own_inbox.as_ref().map(|inbox| inbox.describe(ticket));
            let buffer = own.or_else(|| self.inbox.as_mut()?.take(ticket)).filter(|_| completion.len > 0);
            if let Some(buffer) = buffer {
                // SAFETY: the range is inside a slab, which is initialised and outlives the call.
                unsafe { sink.received_shared(id, buffer.ptr, buffer.len.min(completion.len as usize)) };
            }
            if own.is_some() && completion.succeeded() {
                self.post_again(id, ticket, completion.len);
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
}
