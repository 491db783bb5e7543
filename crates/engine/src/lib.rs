//! ferrofab's protocol, written once over thin transports.
//!
//! A provider implements [`Transport`], which makes links and moves bytes, and calls [`offer`] from its
//! discovery. It then has every trait of `ferrofab-core`: MSG and RDM endpoints, shared contexts, tag
//! matching, rendezvous, flow control, RMA, atomics, counters and waiting.
//!
//! Inside, each piece of state has one owner, and imports point down: `handles`, `domain`, `channel`, then `link`,
//! `matcher` and `windows`, then `completions` and `wire`. Below `handles`, nothing makes a system call or reads a
//! clock but through its transport.

mod amount;
mod bindings;
mod bond;
mod channel;
mod completions;
mod datagram;
mod deadlines;
mod domain;
mod endpoint;
mod faults;
mod handles;
mod index;
mod limits;
mod link;
mod local;
mod matcher;
mod names;
mod ports;
mod profile;
mod remotes;
mod roster;
mod secrets;
mod settings;
mod slab;
mod staging;
mod stride;
#[cfg(test)]
mod testing;
mod transport;
mod triggers;
mod vector;
mod windows;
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
pub use {
    bond::Medium, bond::Rail, datagram::DatagramSocket, datagram::HEADER as DATAGRAM_HEADER,
    datagram::Received, faults::is_shortage, handles::offer_with_rails, local::Fetched, local::Local,
    local::SharedWindow, settings::has_job_key, settings::rail_names, transport::ENQUIRY,
    wire::HEADER as FRAME_HEADER,
};
