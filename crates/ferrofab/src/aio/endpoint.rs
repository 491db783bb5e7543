//! Endpoints and listeners whose calls are awaited.

use std::collections::VecDeque;
use std::fmt;
use std::sync::Arc;

use ferrofab_core::{
    Address, Atomic, ConnectionRequest, EndpointId, Error, ErrorKind, Event, Fault, Memory, Operation,
    PassiveEndpoint, Peer, RecvOptions, Refused, Result, RmaOptions, SendOptions,
};

use super::Pending;
use super::hub::{Hub, Mailbox};

type Raw = dyn ferrofab_core::Endpoint;

/// The place of an endpoint's events in the hub.
struct Member {
    hub: Arc<Hub>,
    id: EndpointId,
}

impl Member {
    async fn next<R>(&self, take: impl Fn(&mut VecDeque<Event>) -> Option<R>) -> Result<R, Fault> {
        self.hub.next(|state| state.mailboxes.entry(self.id).or_default(), take).await
    }
}

impl Drop for Member {
    fn drop(&mut self) {
        drop(self.hub.with(|state| state.mailboxes.remove(&self.id)));
    }
}

/// An endpoint of a [`Driver`](super::Driver). Its posts are those of [`ferrofab::Endpoint`](crate::Endpoint), start
/// at once, and wait for room in place of saying that they would block. They are never silent.
///
/// It closes when its last clone and its last [`Pending`] are dropped. That blocks for as long as
/// [`close`](crate::Endpoint::close) does, which is only while a peer's host has not taken completed sends.
#[derive(Clone)]
pub struct Endpoint(Arc<(Arc<Raw>, Member)>);

/// Why a connection could not be made.
#[derive(Debug)]
#[non_exhaustive]
pub struct ConnectError {
    /// The cause.
    pub error: Error,
    /// The private data of a rejection.
    pub data: Vec<u8>,
}

impl fmt::Display for ConnectError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.error.fmt(f)
    }
}

impl std::error::Error for ConnectError {}

impl From<Error> for ConnectError {
    fn from(error: Error) -> Self {
        Self { error, data: Vec::new() }
    }
}

impl From<ConnectError> for Error {
    fn from(failure: ConnectError) -> Self {
        failure.error
    }
}

impl Endpoint {
    pub(super) fn new(hub: &Arc<Hub>, raw: Arc<Raw>) -> Self {
        let member = Member { hub: Arc::clone(hub), id: raw.id() };
        hub.with(|state| state.mailboxes.insert(member.id, Mailbox::default()));
        Self(Arc::new((raw, member)))
    }

    pub(super) fn hub(&self) -> &Hub {
        &self.0.1.hub
    }

    /// The endpoint itself, for its address, peeking and shutting down. What is posted through it completes
    /// on [`Driver::completion`](super::Driver::completion), and its context must not start with the bits `0xA5F1`.
    pub fn raw(&self) -> &Arc<Raw> {
        &self.0.0
    }

    fn submit(
        &self,
        (operation, towards, context): (Operation, Option<Option<Peer>>, u64),
        memory: Memory,
        post: impl Fn(&Raw, Memory, u64) -> Result<(), Refused> + Send + 'static,
    ) -> Pending {
        let (raw, lane) = (Arc::clone(self.raw()), (self.0.1.id, towards));
        let token = self
            .hub()
            .submit((operation, lane, context), memory, move |memory, token| post(&*raw, memory, token));
        Pending { endpoint: self.clone(), token }
    }

    fn access(
        &self,
        (operation, mut options): (Operation, RmaOptions),
        memory: Memory,
        post: impl Fn(&Raw, Memory, &RmaOptions) -> Result<(), Refused> + Send + 'static,
    ) -> Pending {
        options.silent = false;
        let what = (operation, Some(options.peer), options.context);
        self.submit(what, memory, move |raw, memory, token| post(raw, memory, &options.context(token)))
    }

    /// Sends the contents of `memory`.
    pub fn send(&self, memory: impl Into<Memory>, options: &SendOptions) -> Pending {
        let mut options = *options;
        options.silent = false;
        let what = (Operation::Send, Some(options.peer), options.context);
        self.submit(what, memory.into(), move |raw, memory, token| raw.send(memory, &options.context(token)))
    }

    /// Receives one message into the capacity of `memory`.
    pub fn recv(&self, memory: impl Into<Memory>, options: &RecvOptions) -> Pending {
        let mut options = *options;
        options.silent = false;
        self.submit((Operation::Recv, None, options.context), memory.into(), move |raw, memory, token| {
            let many = &"a multi-receive completes many times; post it through `raw`, and await `Driver::completion`";
            match options.multi {
                None => raw.recv(memory, &options.context(token)),
                Some(_) => Err(Refused::new(Fault::new(ErrorKind::InvalidArgument, many), memory)),
            }
        })
    }

    /// Reads `len` bytes of a peer's window into `memory`.
    pub fn read(&self, memory: impl Into<Memory>, len: usize, options: &RmaOptions) -> Pending {
        self.access((Operation::Read, *options), memory.into(), move |raw, memory, options| {
            raw.read(memory, len, options)
        })
    }

    /// Writes the contents of `memory` into a peer's window.
    pub fn write(&self, memory: impl Into<Memory>, options: &RmaOptions) -> Pending {
        self.access((Operation::Write, *options), memory.into(), |raw, memory, options| {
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
        let (op, datatype, fetches) = (atomic.op, atomic.datatype, result.is_some());
        let (operands, compare) = (atomic.operands.to_vec(), atomic.compare.to_vec());
        self.access((Operation::Atomic, *options), result.unwrap_or_default(), move |raw, result, options| {
            let atomic = Atomic::from_bytes(op, datatype, &operands, &compare);
            match fetches {
                true => raw.fetch_atomic(&atomic, result, options),
                false => raw.atomic(&atomic, options).map_err(|fault| Refused::new(fault, result)),
            }
        })
    }

    /// An inject that can go now, without overtaking anything. `None` if it cannot.
    fn try_inject(
        &self,
        peer: Option<Peer>,
        inject: impl FnOnce() -> Result<(), Fault>,
    ) -> Option<Result<(), Fault>> {
        let injected = self.hub().with(|state| (!state.has_backlog((self.0.1.id, Some(peer)))).then(inject));
        injected.filter(|outcome| !outcome.as_ref().is_err_and(Fault::would_block))
    }

    /// Sends a copy of `bytes`, when it is first polled. If this is dropped, they may or may not be sent.
    pub async fn inject(&self, bytes: &[u8], options: &SendOptions) -> Result<(), Fault> {
        match self.try_inject(options.peer, || self.raw().inject(bytes, options)) {
            Some(outcome) => outcome,
            None => self.send(bytes.to_vec(), options).await.status,
        }
    }

    /// As [`inject`](Self::inject), into a peer's window.
    pub async fn inject_write(&self, bytes: &[u8], options: &RmaOptions) -> Result<(), Fault> {
        match self.try_inject(options.peer, || self.raw().inject_write(bytes, options)) {
            Some(outcome) => outcome,
            None => self.write(bytes.to_vec(), options).await.status,
        }
    }

    /// Connects a new MSG endpoint, and gives the listener's private data. Dropping this does not stop the
    /// attempt; dropping the endpoint does.
    pub async fn connect(&self, address: &Address, data: &[u8]) -> Result<Vec<u8>, ConnectError> {
        self.raw().connect(address, data)?;
        self.connected().await
    }

    /// Connects a new MSG endpoint to the peer that asked. Dropping this is as for [`connect`](Self::connect).
    pub async fn accept(&self, request: ConnectionRequest, data: &[u8]) -> Result<(), ConnectError> {
        self.raw().accept(request, data)?;
        self.connected().await.map(drop)
    }

    async fn connected(&self) -> Result<Vec<u8>, ConnectError> {
        let outcome = self.0.1.next(|events| match events.front()? {
            Event::Connected { data, .. } => Some(Ok(data.clone())),
            Event::Failed { fault, data, .. } => {
                Some(Err(ConnectError { error: (*fault).into(), data: data.clone() }))
            }
            _ => None,
        });
        outcome.await.map_err(Error::from)?
    }

    /// Waits for a MSG connection to end, and fails unless it did so in good order. It is cancel safe.
    pub async fn ended(&self) -> Result<(), Fault> {
        let outcome = self.0.1.next(|events| match events.back()? {
            Event::Shutdown { fault, .. } => Some(fault.map_or(Ok(()), Err)),
            Event::Failed { fault, .. } => Some(Err(*fault)),
            _ => None,
        });
        outcome.await?
    }
}

/// A passive endpoint of a [`Driver`](super::Driver). Dropping it refuses the requests that wait.
pub struct Listener(Arc<dyn PassiveEndpoint>, Member);

impl Listener {
    pub(super) fn open(hub: &Arc<Hub>, address: Option<&Address>) -> Result<Self> {
        // Under the lock, no request is read before it has a mailbox.
        hub.with(|state| {
            let raw = hub.fabric.listen(address, &hub.waitables.events)?;
            state.mailboxes.insert(raw.id(), Mailbox::default());
            let member = Member { hub: Arc::clone(hub), id: raw.id() };
            Ok(Self(raw, member))
        })
    }

    /// The address that peers connect to.
    pub fn address(&self) -> Address {
        self.0.address()
    }

    /// The next request, to pass to [`Endpoint::accept`] or to reject. It is cancel safe.
    pub async fn request(&self) -> Result<ConnectionRequest> {
        let request = self.1.next(|events| match events.pop_front()? {
            Event::ConnectionRequest(request) => Some(request),
            _ => None,
        });
        Ok(request.await?)
    }
}
