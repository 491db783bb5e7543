//! The fabric, and the listeners that belong to it.

use std::any::Any;
use std::sync::Arc;

use crate::{Address, Domain, DomainConfig, EndpointId, EventQueue, Info, Result};

/// One provider on one network.
pub trait Fabric: Any + Send + Sync {
    /// What discovery said of it.
    fn info(&self) -> &Info;

    /// Opens a domain with manual progress.
    fn domain(&self) -> Result<Arc<dyn Domain>> {
        self.domain_with(&DomainConfig::new())
    }

    /// Opens a domain.
    fn domain_with(&self, config: &DomainConfig) -> Result<Arc<dyn Domain>>;

    /// Opens an event queue.
    fn event_queue(&self) -> Result<Arc<dyn EventQueue>>;

    /// Listens for MSG connections at `address`, or else at [`Info::address`]. Requests arrive on `events`.
    fn listen(
        &self,
        address: Option<&Address>,
        events: &Arc<dyn EventQueue>,
    ) -> Result<Arc<dyn PassiveEndpoint>>;

    /// `Some(self)`, if borrowed memory may be posted on it, as on the engine's fabrics and every built-in provider's. An answer
    /// of another type, such as a wrapper might pass on, counts as `None`.
    fn trusted(&self) -> Option<&dyn TrustedFabric> {
        None
    }
}

/// A fabric that safe interfaces, such as a job's groups, may lend a program's own slices to.
///
/// # Safety
///
/// Whatever is opened on it keeps to the terms of [`Memory::raw`](crate::Memory::raw). It writes only the memory of an
/// operation that is meant to write. Each post that it accepts has at most one completion, with that post's context and
/// memory, and by then it has let go of that memory.
pub unsafe trait TrustedFabric: Fabric {}

/// A listener. It needs no domain. Dropping it refuses the requests that are not yet accepted.
pub trait PassiveEndpoint: Any + Send + Sync {
    /// Names it in connection requests.
    fn id(&self) -> EndpointId;

    /// The address that peers connect to.
    fn address(&self) -> Address;
}
