//! Making and ending MSG connections.

use std::fmt;
use std::sync::Arc;

use ferrofab_core::{Address, ConnectionRequest, Error, Event, Fault, PassiveEndpoint, Result};

use super::Endpoint;
use super::hub::Hub;
use super::mailbox::Member;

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
        let outcome = self.member().next(|mailbox| match mailbox.entries.front()? {
            Event::Connected { data, .. } => Some(Ok(data.clone())),
            Event::Failed { fault, data, .. } => {
                Some(Err(ConnectError { error: (*fault).into(), data: data.clone() }))
            }
            _ => None,
        });
        outcome.await.map_err(Error::from)?
    }

    /// Waits for a MSG connection to end, and fails unless it did so in good order. It is cancel safe.
    ///
    /// After this side's [`close`](Self::close), it fails as [`Cancelled`](crate::ErrorKind::Cancelled).
    pub async fn ended(&self) -> Result<(), Fault> {
        let outcome = self.member().next(|mailbox| match mailbox.entries.back()? {
            Event::Shutdown { fault, .. } => Some(fault.map_or(Ok(()), Err)),
            Event::Failed { fault, .. } => Some(Err(*fault)),
            _ => None,
        });
        outcome.await?
    }
}

/// A passive endpoint of a [`Driver`](super::Driver). Dropping it refuses the requests that wait.
pub struct Listener(Arc<dyn PassiveEndpoint>, Member);

impl fmt::Debug for Listener {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Listener").field("address", &self.address()).finish_non_exhaustive()
    }
}

impl Listener {
    pub(super) fn open(hub: &Arc<Hub>, address: Option<&Address>) -> Result<Self> {
        // Under the lock, no request is read before it has a mailbox.
        hub.with(|state| {
            let raw = hub.fabric.listen(address, &hub.waitables.events)?;
            let member = Member::join(hub, state, raw.id());
            Ok(Self(raw, member))
        })
    }

    /// The address that peers connect to.
    pub fn address(&self) -> Address {
        self.0.address()
    }

    /// The next request, to pass to [`Endpoint::accept`] or to reject. It is cancel safe.
    pub async fn request(&self) -> Result<ConnectionRequest> {
        let request = self.1.next(|mailbox| match mailbox.entries.pop_front()? {
            Event::ConnectionRequest(request) => Some(request),
            _ => None,
        });
        Ok(request.await?)
    }
}
