//! Connection events.

use std::any::Any;
use std::fmt;

use crate::{Address, EndpointId, Fault, Result};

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
    Connected {
        /// Which endpoint's.
        endpoint: EndpointId,
        /// On the side that connected, the private data given to `accept`.
        data: Vec<u8>,
    },
    /// The connection could not be made.
    Failed {
        /// Which endpoint's.
        endpoint: EndpointId,
        /// Why.
        fault: Fault,
        /// The private data given to `reject`.
        data: Vec<u8>,
    },
    /// The connection has ended.
    Shutdown {
        /// Which endpoint's.
        endpoint: EndpointId,
        /// Why, unless one side shut down or closed in good order.
        fault: Option<Fault>,
    },
    /// What the program wrote with [`EventQueue::write`](crate::EventQueue::write).
    User {
        /// The program's own.
        context: u64,
        /// The program's own.
        data: Vec<u8>,
    },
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
    pub peer: Address,
    /// The private data given to `connect`. A job key is proved after `accept`, so this is a stranger's.
    pub data: Vec<u8>,
    /// The provider's handle.
    pub pending: Box<dyn PendingConnection>,
}

impl ConnectionRequest {
    /// For providers.
    pub fn new(listener: EndpointId, peer: Address, data: Vec<u8>, pending: impl PendingConnection) -> Self {
        Self { listener, peer, data, pending: Box::new(pending) }
    }

    /// Refuses. The peer gets [`Event::Failed`] with `data`, or without it if it is too long.
    pub fn reject(self, data: &[u8]) -> Result<()> {
        self.pending.reject(data)
    }
}

impl fmt::Debug for ConnectionRequest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "ConnectionRequest(from {} with {} bytes)", self.peer, self.data.len())
    }
}
