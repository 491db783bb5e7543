//! The traits that every provider implements.
//!
//! Handles are `Arc<dyn Trait>`, `Send` and `Sync`, and keep alive what they depend on, so they can be
//! dropped in any order. Each trait extends `Any`, which is how a provider recognises its own handles.

mod domain;
mod endpoint;
mod fabric;
mod queue;

pub use domain::{AddressVector, Domain, Statistics, Window};
pub use endpoint::{Endpoint, SharedReceiveContext, SharedTransmitContext};
pub use fabric::{Fabric, PassiveEndpoint};
pub use queue::{CompletionQueue, Counter, EventQueue, Waitable};
