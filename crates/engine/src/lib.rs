//! ferrofab's protocol, written once over thin transports.

mod profile;
mod settings;
mod transport;

pub use profile::Profile;
pub use settings::{Timeouts, settings};
pub use transport::*;
