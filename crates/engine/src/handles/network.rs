//! What the domains and listeners of one fabric share.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use ferrofab_core::{EndpointId, Info, Result};

use crate::settings::Config;

pub(super) struct Network<T> {
    pub(super) info: Info,
    pub(super) config: Config,
    pub(super) open_transport: Arc<dyn Fn() -> Result<T> + Send + Sync>,
    pub(super) last_endpoint: AtomicU32,
}

impl<T> Network<T> {
    pub(super) fn new_endpoint_id(&self) -> EndpointId {
        loop {
            let id = EndpointId::from_raw(self.last_endpoint.fetch_add(1, Ordering::Relaxed));
            if id != EndpointId::NONE {
                return id;
            }
        }
    }
}
