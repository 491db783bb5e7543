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

pub mod aio;
mod discovery;
#[cfg(doctest)]
mod misuse;
#[cfg(not(feature = "verbs"))]
mod no_verbs;

pub use discovery::{discover, open, providers};
pub use ferrofab_core::*;
