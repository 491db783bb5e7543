//! The traits, buffers and errors of ferrofab.
//!
//! Programs depend on the `ferrofab` crate, which re-exports this one and adds the providers.
#![warn(missing_debug_implementations)]

mod address;
mod atomic;
mod atomic_window;
mod completion;
mod config;
mod discovery;
mod error;
mod event;
mod memory;
mod options;
mod post;
mod scalable;
pub mod settings;
mod spelling;
mod text;
mod traits;
mod window;

pub use address::{Address, Peer};
pub use atomic::{Atomic, AtomicOp, Datatype, Element};
#[doc(hidden)]
pub use atomic_window::Pinned;
pub use atomic_window::{AtomicInteger, AtomicWindow};
pub use bytemuck::Pod;
pub use completion::{Claim, Completion, EndpointId, Envelope, Operation};
pub use config::{Counted, DomainConfig, EndpointConfig, EndpointType};
pub use discovery::{Attributes, Capabilities, Hints, Info, Provider};
pub use error::{Error, ErrorKind, Fault, Refused, Result};
pub use event::{ConnectionRequest, Event, PendingConnection};
pub use memory::{Buffer, Contents, Layout, Memory, Pool, Registration, Segment, SharedBuffer};
pub use options::{CompletionLevel, Peek, RecvOptions, RmaOptions, SendOptions, Stride};
pub use post::Post;
#[doc(hidden)]
pub use scalable::open_consecutively;
pub use scalable::{ScalableContext, ScalableEndpoint};
#[doc(hidden)]
pub use traits::InPlaceQueue;
pub use traits::{
    AddressVector, CompletionQueue, Counter, Domain, Endpoint, EventQueue, Fabric, PassiveEndpoint,
    SharedReceiveContext, SharedTransmitContext, Sharing, Statistics, TrustedFabric, Waitable, Window,
};
pub use window::{Access, WindowConfig, WindowDescriptor, WordOp};

/// Defines chainable setters: each is `name(arguments) => field = value`.
macro_rules! setters {
    ($($(#[$doc:meta])* $name:ident($($arg:ident: $ty:ty),*) => $field:ident = $value:expr;)*) => {$(
        $(#[$doc])*
        #[inline]
        #[must_use]
        pub fn $name(mut self $(, $arg: $ty)*) -> Self {
            self.$field = $value;
            self
        }
    )*};
}
pub(crate) use setters;
