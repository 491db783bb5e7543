//! ferrofab's protocol, written once over thin transports.
//!
//! A provider implements [`Transport`], which makes links and moves bytes, and calls [`offer`] from its
//! discovery. It then has every trait of `ferrofab-core`: MSG and RDM endpoints, shared contexts, tag
//! matching, rendezvous, flow control, RMA, atomics, counters and waiting.

mod handles;
mod limits;
mod matching;
mod profile;
mod protocol;
mod settings;
mod slab;
mod transport;
mod wire;

pub use handles::offer;
pub use profile::Profile;
pub use settings::{Timeouts, settings};
pub use transport::{
    Action, GREETING_OVERHEAD, LinkId, ListenerId, MAX_HEAD, OneSided, PARTING_OVERHEAD, Path, Posted, Sink,
    Transport,
};
// For ferrofab's own providers. They may change in any release.
#[doc(hidden)]
pub use {settings::has_job_key, wire::HEADER as FRAME_HEADER};
