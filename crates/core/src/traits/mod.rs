//! The traits that every provider implements.
//!
//! Handles are `Arc<dyn Trait>`, `Send` and `Sync`, and keep alive what they depend on, so they can be
//! dropped in any order. Each trait extends `Any`, which is how a provider recognises its own handles.

mod domain;
mod endpoint;
mod fabric;
mod queue;

pub use domain::{AddressVector, Domain, Sharing, Statistics, Window};
pub use endpoint::{Endpoint, SharedReceiveContext, SharedTransmitContext};
pub use fabric::{Fabric, PassiveEndpoint, TrustedFabric};
pub use queue::{CompletionQueue, Counter, EventQueue, InPlaceQueue, Waitable};

use crate::{PendingConnection, Provider};

/// Lets a program derive `Debug` on what holds a handle. None of these takes a lock or progresses.
macro_rules! debug {
    ($($name:ident $(($detail:ident))?),*) => {$(
        impl std::fmt::Debug for dyn $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.debug_tuple(stringify!($name))$(.field(&self.$detail()))?.finish()
            }
        }
    )*};
}
debug!(Fabric(info), Domain(info), Endpoint(id), PassiveEndpoint(id), Provider(name));
debug!(InPlaceQueue, PendingConnection, Waitable);
debug!(
    AddressVector,
    CompletionQueue, Counter, EventQueue, SharedReceiveContext, SharedTransmitContext, Window
);
