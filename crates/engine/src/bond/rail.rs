//! What a provider tells the engine about one way to its peers.

use std::sync::Arc;

use ferrofab_core::{Address, Result};
use ferrofab_os::interfaces::Interface;

use super::way::{Erased, Way};
use crate::Transport;

pub(super) type Opener = Arc<dyn Fn() -> Result<Box<dyn Way>> + Send + Sync>;

pub(super) fn opener<T: Transport>(open: impl Fn() -> Result<T> + Send + Sync + 'static) -> Opener {
    Arc::new(move || Ok(Box::new(Erased(open()?))))
}

/// Rails reach only rails of their own medium.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum Medium {
    /// Whatever the provider's own transport is.
    Own,
    /// TCP.
    Tcp,
    /// RDMA, set up by `rdma_cm`.
    Verbs,
    /// RDMA, set up over TCP.
    VerbsOverTcp,
}

/// For ferrofab's own providers: an interface or a port, with a transport of its own in each domain.
#[derive(Clone)]
pub struct Rail {
    pub(super) name: Arc<str>,
    pub(super) medium: Medium,
    /// Where to listen, at any port.
    pub(super) address: Address,
    pub(super) open: Opener,
    /// Its network picks the peer's rail to dial.
    pub interface: Option<Interface>,
    /// The connections that each link has on it.
    pub connections: usize,
    /// It carries nothing while another does.
    pub spare: bool,
}

impl Rail {
    /// A rail with one connection for each link.
    pub fn new<T: Transport>(
        name: &str,
        medium: Medium,
        address: &Address,
        open: impl Fn() -> Result<T> + Send + Sync + 'static,
    ) -> Self {
        let any_port = address.socket().map(|mut socket| {
            socket.set_port(0);
            socket.into()
        });
        let address = any_port.unwrap_or_else(|| address.clone());
        Self {
            name: name.into(),
            medium,
            address,
            open: opener(open),
            interface: None,
            connections: 1,
            spare: false,
        }
    }
}

impl std::fmt::Debug for Rail {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Rail({} at {})", self.name, self.address)
    }
}
