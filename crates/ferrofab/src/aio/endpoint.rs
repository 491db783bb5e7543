//! An endpoint whose posts are awaited, and how it gives up on a peer and closes.

use std::fmt;
use std::sync::{Arc, OnceLock};
use std::task::Poll;
use std::time::Duration;

use ferrofab_core::{
    Address, Atomic, EndpointConfig, EndpointType, Error, ErrorKind, Event, Fault, Memory, Operation, Peer,
    Pool, RecvOptions, Refused, Result, RmaOptions, SendOptions,
};

use super::closer::closes_stepwise;
use super::hub::Hub;
use super::mailbox::Member;
use super::operations::{Attempt, Posting};
use super::{Incoming, Pending};

pub(super) type Raw = dyn ferrofab_core::Endpoint;

const CLOSED: Fault = Fault::new(ErrorKind::Cancelled, &"the endpoint was closed");

/// An endpoint of a [`Driver`](super::Driver). Its posts are those of [`ferrofab::Endpoint`](crate::Endpoint), start
/// at once, and wait for room in place of saying that they would block. That wait counts towards a `timeout`. They are
/// never silent.
///
/// It closes when its last clone, [`Pending`] and [`Incoming`] are dropped. If that has to wait for a peer, it goes on
/// in the background, and the dropping thread waits for it only when that thread ends. To learn whether anything was
/// lost, await [`close`](Self::close).
#[derive(Clone)]
pub struct Endpoint(Arc<Inner>);

impl fmt::Debug for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Endpoint").field("id", &self.raw().id()).finish_non_exhaustive()
    }
}

struct Inner {
    /// Taken only by the drop.
    raw: Option<Arc<Raw>>,
    member: Member,
    is_msg: bool,
    hears_of_peers: bool,
}

impl Drop for Inner {
    fn drop(&mut self) {
        let hub = &self.member.hub;
        if let Some(raw) = self.raw.take() {
            hub.closer.dispose(raw, hub.domain.info());
        }
    }
}

/// An RDM peer that has closed or been lost, from [`Endpoint::peer_gone`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct PeerGone {
    /// Its entry, if it was in the address vector.
    pub peer: Option<Peer>,
    /// Where it listened.
    pub address: Address,
    /// [`PeerClosed`](ErrorKind::PeerClosed), or what broke the link.
    pub fault: Fault,
}

impl Endpoint {
    pub(super) fn open(hub: &Arc<Hub>, config: &EndpointConfig) -> Result<Self> {
        let is_msg = config.endpoint_type == EndpointType::Msg;
        let hears_of_peers = !is_msg
            && config.peer_events.as_ref().is_some_and(|events| Arc::ptr_eq(events, &hub.waitables.events));
        // Under the lock, no event is read before it has a mailbox.
        hub.with(|state| {
            let raw = hub.domain.endpoint(config)?;
            let member = Member::join(hub, state, raw.id());
            Ok(Self(Arc::new(Inner { raw: Some(raw), member, is_msg, hears_of_peers })))
        })
    }

    pub(super) fn member(&self) -> &Member {
        &self.0.member
    }

    pub(super) fn hub(&self) -> &Hub {
        &self.0.member.hub
    }

    pub(super) fn is_msg(&self) -> bool {
        self.0.is_msg
    }

    /// The endpoint itself, for its address, peeking and shutting down. What is posted through it completes
    /// on [`Driver::completion`](super::Driver::completion), and its context must not start with the bits `0xA5F1`.
    ///
    /// A clone that outlives this keeps the endpoint open, and dropping that clone blocks as usual.
    pub fn raw(&self) -> &Arc<Raw> {
        self.0.raw.as_ref().expect("only the drop takes it")
    }

    fn posting(
        &self,
        operation: Operation,
        peer: Option<Peer>,
        context: u64,
        timeout: Option<Duration>,
    ) -> Posting {
        Posting { operation, endpoint: self.member().id, peer, context, timeout, inbox: None }
    }

    fn submit(
        &self,
        posting: Posting,
        memory: Memory,
        mut post: impl FnMut(&Raw, Memory, Attempt) -> Result<(), Refused> + Send + 'static,
    ) -> Pending {
        let raw = Arc::clone(self.raw());
        let token = self.hub().submit(posting, memory, move |memory, attempt| post(&*raw, memory, attempt));
        Pending { endpoint: self.clone(), token }
    }

    fn access(
        &self,
        operation: Operation,
        mut options: RmaOptions,
        memory: Memory,
        post: impl Fn(&Raw, Memory, &RmaOptions) -> Result<(), Refused> + Send + 'static,
    ) -> Pending {
        options.silent = false;
        let posting = self.posting(operation, options.peer, options.context, options.timeout);
        self.submit(posting, memory, move |raw, memory, attempt| {
            options.timeout = attempt.timeout;
            post(raw, memory, &options.context(attempt.token))
        })
    }

    /// Sends the contents of `memory`.
    pub fn send(&self, memory: impl Into<Memory>, options: &SendOptions) -> Pending {
        let mut options = *options;
        options.silent = false;
        let posting = self.posting(Operation::Send, options.peer, options.context, options.timeout);
        self.submit(posting, memory.into(), move |raw, memory, attempt| {
            options.timeout = attempt.timeout;
            raw.send(memory, &options.context(attempt.token))
        })
    }

    /// Receives one message into the capacity of `memory`.
    pub fn recv(&self, memory: impl Into<Memory>, options: &RecvOptions) -> Pending {
        self.recv_for(None, memory.into(), *options)
    }

    pub(super) fn recv_for(&self, inbox: Option<u64>, memory: Memory, mut options: RecvOptions) -> Pending {
        options.silent = false;
        let posting = Posting {
            inbox,
            ..self.posting(Operation::Recv, options.peer, options.context, options.timeout)
        };
        self.submit(posting, memory, move |raw, memory, attempt| {
            let many = &"a multi-receive completes many times; post it through `raw`, and await `Driver::completion`";
            options.timeout = attempt.timeout;
            match options.multi {
                None => raw.recv(memory, &options.context(attempt.token)),
                Some(_) => Err(Refused::new(Fault::new(ErrorKind::InvalidArgument, many), memory)),
            }
        })
    }

    /// The messages that `options` match, each in a buffer of `pool`. It posts every buffer that is free, now and later,
    /// so give it a pool of its own.
    pub fn incoming(&self, pool: &Pool, options: &RecvOptions) -> Incoming {
        Incoming::open(self, pool, options)
    }

    /// Reads `len` bytes of a peer's window into `memory`.
    pub fn read(&self, memory: impl Into<Memory>, len: usize, options: &RmaOptions) -> Pending {
        self.access(Operation::Read, *options, memory.into(), move |raw, memory, options| {
            raw.read(memory, len, options)
        })
    }

    /// Writes the contents of `memory` into a peer's window.
    pub fn write(&self, memory: impl Into<Memory>, options: &RmaOptions) -> Pending {
        self.access(Operation::Write, *options, memory.into(), |raw, memory, options| {
            raw.write(memory, options)
        })
    }

    /// Applies an atomic operation to a peer's window.
    pub fn atomic(&self, atomic: &Atomic<'_>, options: &RmaOptions) -> Pending {
        self.apply(atomic, None, options)
    }

    /// Applies an atomic operation, and fills `result` with the elements as they were before.
    pub fn fetch_atomic(
        &self,
        atomic: &Atomic<'_>,
        result: impl Into<Memory>,
        options: &RmaOptions,
    ) -> Pending {
        self.apply(atomic, Some(result.into()), options)
    }

    fn apply(&self, atomic: &Atomic<'_>, result: Option<Memory>, options: &RmaOptions) -> Pending {
        let Atomic { op, datatype, .. } = *atomic;
        let fetches = result.is_some();
        let operands = atomic.operands.to_vec();
        let compare = atomic.compare.to_vec();
        self.access(Operation::Atomic, *options, result.unwrap_or_default(), move |raw, result, options| {
            let atomic = Atomic::from_bytes(op, datatype, &operands, &compare);
            match fetches {
                true => raw.fetch_atomic(&atomic, result, options),
                false => raw.atomic(&atomic, options).map_err(|fault| Refused::new(fault, result)),
            }
        })
    }

    /// An inject that can go now, without overtaking anything. `None` if it must go as a post.
    fn try_inject(
        &self,
        posting: Posting,
        inject: impl FnOnce() -> Result<(), Fault>,
    ) -> Option<Result<(), Fault>> {
        if posting.timeout.is_some() {
            return None;
        }
        let injected = self.hub().with(|state| (!state.operations.would_overtake(&posting)).then(inject));
        injected.filter(|outcome| !outcome.as_ref().is_err_and(Fault::would_block))
    }

    /// Sends a copy of `bytes`, when it is first polled. If there is no room, or with a `timeout`, it is a
    /// [`send`](Self::send) of that copy. If this is dropped, they may or may not be sent.
    pub async fn inject(&self, bytes: &[u8], options: &SendOptions) -> Result<(), Fault> {
        let posting = self.posting(Operation::Send, options.peer, options.context, options.timeout);
        match self.try_inject(posting, || self.raw().inject(bytes, options)) {
            Some(outcome) => outcome,
            None => self.send(bytes.to_vec(), options).await.status,
        }
    }

    /// As [`inject`](Self::inject), into a peer's window. If this is dropped, they may or may not be written.
    pub async fn inject_write(&self, bytes: &[u8], options: &RmaOptions) -> Result<(), Fault> {
        let posting = self.posting(Operation::Write, options.peer, options.context, options.timeout);
        match self.try_inject(posting, || self.raw().inject_write(bytes, options)) {
            Some(outcome) => outcome,
            None => self.write(bytes.to_vec(), options).await.status,
        }
    }

    /// As [`Endpoint::abort`](crate::Endpoint::abort). That peer's posts that still wait for room are cancelled too.
    pub fn abort(&self, peer: Option<Peer>) -> Result<(), Fault> {
        let aborted = Fault::new(ErrorKind::Cancelled, &"the program aborted the peer");
        let id = self.member().id;
        self.hub().with(|state| {
            self.raw().abort(peer)?;
            state
                .operations
                .fail_waiting(aborted, |each| each.endpoint == id && (self.is_msg() || each.peer == peer));
            Ok(())
        })
    }

    /// The next peer of an RDM endpoint that has closed or been lost, even if nothing was posted to it. It is cancel safe.
    ///
    /// It keeps 4,096 reports. If it had to drop some, one call fails as [`Exhausted`](ErrorKind::Exhausted). After
    /// [`close`](Self::close), it fails as [`Cancelled`](ErrorKind::Cancelled).
    pub async fn peer_gone(&self) -> Result<PeerGone> {
        if !self.0.hears_of_peers {
            return Err(Error::new(
                ErrorKind::Unsupported,
                "this endpoint does not tell its driver of lost peers",
            )
            .advise("open it from `Driver::rdm`, on a provider with `PEER_EVENTS`"));
        }
        let report = self.member().next(|mailbox| match mailbox.entries.pop_front() {
            Some(Event::PeerGone { peer, address, fault, .. }) => Some(Ok(PeerGone { peer, address, fault })),
            _ => std::mem::take(&mut mailbox.overflowed)
                .then(|| Err(Error::new(ErrorKind::Exhausted, "more peers went than could be reported"))),
        });
        report.await?
    }

    /// Closes it for every clone, as [`Endpoint::close`](crate::Endpoint::close) does, and tells if a peer may have missed
    /// a completed send.
    ///
    /// It is cancel safe: once it has been polled, the closing goes on, and another call waits for the rest of it.
    pub async fn close(&self) -> Result<()> {
        let hub = self.hub();
        let id = self.member().id;
        hub.with(|state| {
            state.operations.fail_waiting(CLOSED, |each| each.endpoint == id);
            state.end_mailbox(id, CLOSED);
        });
        if closes_stepwise(hub.domain.info()) {
            return hub.after_each_turn(|| self.raw().try_close()).await?;
        }
        let outcome = Arc::new(OnceLock::new());
        let for_thread = Arc::clone(&outcome);
        let raw = Arc::clone(self.raw());
        hub.closer.run(move || _ = for_thread.set(raw.close()));
        hub.after_each_turn(|| outcome.get().cloned().map_or(Poll::Pending, Poll::Ready)).await?
    }
}
