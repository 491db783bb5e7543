//! Connection events.

use std::any::Any;
use std::fmt;

use crate::{Address, EndpointId, Fault, Peer, Result};

/// An entry of an [`EventQueue`](crate::EventQueue).
///
/// Each `connect` or `accept` gives `Connected` or `Failed`. After `Connected` comes one `Shutdown`,
/// unless the endpoint is closed first.
#[derive(Debug)]
#[non_exhaustive]
pub enum Event {
    /// A peer asks a passive endpoint for a connection.
    ConnectionRequest(ConnectionRequest),
    /// The connection is ready.
    #[non_exhaustive]
    Connected {
        /// Which endpoint's.
        endpoint: EndpointId,
        /// On the side that connected, the private data given to `accept`.
        data: Vec<u8>,
    },
    /// The connection could not be made.
    #[non_exhaustive]
    Failed {
        /// Which endpoint's.
        endpoint: EndpointId,
        /// Why.
        fault: Fault,
        /// The private data given to `reject`.
        data: Vec<u8>,
    },
    /// The connection has ended.
    #[non_exhaustive]
    Shutdown {
        /// Which endpoint's.
        endpoint: EndpointId,
        /// Why, unless one side shut down or closed in good order.
        fault: Option<Fault>,
    },
    /// A peer of an RDM endpoint with [`peer_events`](crate::EndpointConfig::peer_events) has closed or been lost.
    #[non_exhaustive]
    PeerGone {
        /// Which endpoint's.
        endpoint: EndpointId,
        /// Its entry, if it is in the address vector.
        peer: Option<Peer>,
        /// Where it listened.
        address: Address,
        /// [`PeerClosed`](crate::ErrorKind::PeerClosed), or what broke the link.
        fault: Fault,
    },
    /// What the program wrote with [`EventQueue::write`](crate::EventQueue::write).
    #[non_exhaustive]
    User {
        /// The program's own.
        context: u64,
        /// The program's own.
        data: Vec<u8>,
    },
}

/// For providers.
impl Event {
    /// An [`Event::Connected`].
    pub fn connected(endpoint: EndpointId, data: Vec<u8>) -> Self {
        Self::Connected { endpoint, data }
    }

    /// An [`Event::Failed`].
    pub fn failed(endpoint: EndpointId, fault: Fault, data: Vec<u8>) -> Self {
        Self::Failed { endpoint, fault, data }
    }

    /// An [`Event::Shutdown`].
    pub fn shutdown(endpoint: EndpointId, fault: Option<Fault>) -> Self {
        Self::Shutdown { endpoint, fault }
    }

    /// An [`Event::PeerGone`].
    pub fn peer_gone(endpoint: EndpointId, peer: Option<Peer>, address: Address, fault: Fault) -> Self {
        Self::PeerGone { endpoint, peer, address, fault }
    }

    /// An [`Event::User`].
    pub fn user(context: u64, data: Vec<u8>) -> Self {
        Self::User { context, data }
    }
}

/// For providers: the connection behind a [`ConnectionRequest`]. Dropping it rejects.
pub trait PendingConnection: Any + Send + Sync {
    /// Rejects with private data.
    fn reject(self: Box<Self>, data: &[u8]) -> Result<()>;
}

/// A peer's wish to connect. Pass it to [`Endpoint::accept`](crate::Endpoint::accept) in any domain of the
/// fabric, or reject it. Dropping it rejects.
#[non_exhaustive]
pub struct ConnectionRequest {
    /// The passive endpoint that it came to.
    pub listener: EndpointId,
    /// Where it came from.
    pub peer_address: Address,
    /// The private data given to `connect`. A job key is proved after `accept`, so this is a stranger's.
    pub data: Vec<u8>,
    pending: Box<dyn PendingConnection>,
}

impl ConnectionRequest {
    /// For providers.
    pub fn new(
        listener: EndpointId,
        peer_address: Address,
        data: Vec<u8>,
        pending: impl PendingConnection,
    ) -> Self {
        Self { listener, peer_address, data, pending: Box::new(pending) }
    }

    /// For providers: the handle that was given to [`new`](Self::new).
    pub fn into_pending(self) -> Box<dyn PendingConnection> {
        self.pending
    }

    /// Refuses. The peer gets [`Event::Failed`] with `data`, or without it if it is too long.
    pub fn reject(self, data: &[u8]) -> Result<()> {
        self.pending.reject(data)
    }
}

impl fmt::Debug for ConnectionRequest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "ConnectionRequest(from {} with {} bytes)", self.peer_address, self.data.len())
    }
}
