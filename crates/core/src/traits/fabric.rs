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
}

/// A listener. It needs no domain. Dropping it refuses the requests that are not yet accepted.
pub trait PassiveEndpoint: Any + Send + Sync {
    /// Names it in connection requests.
    fn id(&self) -> EndpointId;

    /// The address that peers connect to.
    fn address(&self) -> Address;
}
