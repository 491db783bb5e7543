//! ferrofab over InfiniBand, RoCE and iWARP, through libibverbs and librdmacm.
//!
//! Programs get this provider from the `ferrofab` crate. Both libraries are loaded at run time, so it also runs on a host
//! that has neither.

mod cache;
mod connect;
mod datagrams;
mod device;
mod discovery;
mod faults;
mod inbox;
mod iwarp;
mod ledger;
mod links;
mod outbox;
mod ranking;
mod settings;
mod supplies;
mod sys;
mod ticker;
mod transport;

use ferrofab_core::settings::Setting;
use ferrofab_core::{Hints, Info, Provider, Result};

// These and `devices` are for auto, and are no public API.
#[doc(hidden)]
pub use device::Device;
#[doc(hidden)]
pub use transport::VerbsTransport;

const NAME: &str = "verbs";

/// The verbs provider.
#[derive(Clone, Copy, Debug, Default)]
pub struct Verbs;

impl Verbs {
    /// The devices that fit the source, destination and settings of `hints`, best first.
    ///
    /// There is at least one. With none, the error says why and what to do.
    #[doc(hidden)]
    pub fn devices(hints: &Hints) -> Result<Vec<Device>> {
        discovery::find(hints)
    }
}

impl Provider for Verbs {
    fn name(&self) -> &str {
        NAME
    }

    fn settings(&self) -> Vec<&'static Setting> {
        [&ferrofab_engine::settings(), settings::ALL].concat()
    }

    fn discover(&self, hints: &Hints) -> Result<Vec<Info>> {
        let offer = |device: Device| {
            let (name, interface) = (device.name().to_owned(), device.interface().clone());
            let (address, profile) = (interface.address.into(), device.profile());
            let mut info =
                ferrofab_engine::offer(NAME, &name, address, profile, &hints.settings, move || {
                    device.open()
                })?;
            info.fabric = interface.network;
            Ok(info)
        };
        Self::devices(hints)?.into_iter().map(offer).collect()
    }
}
