//! A fabric library for HPC middleware: one set of traits over verbs, TCP and shared memory.
//!
//! [`open`] gives a [`Fabric`], and that a [`Domain`]. A domain makes [`Endpoint`]s, the
//! [`CompletionQueue`]s on which their operations end, and the [`AddressVector`]s that name their peers.
//! A buffer moves into an operation, and comes back in its [`Completion`].
//!
//! ```
#![doc = include_str!("../examples/tagged.rs")]
//! ```
#![forbid(unsafe_code)]
#![warn(missing_debug_implementations)]

pub mod aio;
mod discovery;
#[cfg(doctest)]
mod misuse;
mod names;

pub use discovery::{discover, open, providers};
pub use ferrofab_core::{
    Access, Address, AddressVector, Atomic, AtomicInteger, AtomicOp, AtomicWindow, Attributes, Buffer,
    Capabilities, Claim, Completion, CompletionLevel, CompletionQueue, ConnectionRequest, Counted, Counter,
    Datatype, Domain, DomainConfig, Element, Endpoint, EndpointConfig, EndpointId, EndpointType, Envelope,
    Error, ErrorKind, Event, EventQueue, Fabric, Fault, Hints, Info, Layout, Memory, Operation,
    PassiveEndpoint, Peek, Peer, Pod, Pool, Post, Provider, RecvOptions, Refused, Registration, Result,
    RmaOptions, ScalableContext, ScalableEndpoint, SendOptions, SharedBuffer, SharedReceiveContext,
    SharedTransmitContext, Sharing, Statistics, Stride, TrustedFabric, Waitable, Window, WindowConfig,
    WindowDescriptor, WordOp, settings,
};
#[doc(hidden)]
pub use ferrofab_core::{InPlaceQueue, open_consecutively};
pub use ferrofab_os::interruptible;
#[doc(hidden)]
pub use names::{ENVIRONMENT_ONLY, unknown_variables};
