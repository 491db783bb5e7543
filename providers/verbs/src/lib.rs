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
use ferrofab_core::{Error, ErrorKind, Hints, Info, Provider, Result};
use ferrofab_engine::{Rail, rail_names};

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
        let (mut devices, rails) = (discovery::find(hints)?, rail_names(&hints.settings)?);
        // The address that peers insert is on the first rail, unless something else chooses.
        devices
            .sort_by_key(|device| rails.iter().position(|name| device.is_named(name)).unwrap_or(usize::MAX));
        Ok(devices)
    }

    /// Every port that the setting `rails` could name.
    #[doc(hidden)]
    pub fn ports(hints: &Hints) -> Result<Vec<Device>> {
        let mut any = Hints::new();
        any.settings = hints.settings.clone();
        discovery::find(&any.set("verbs_device", "auto"))
    }

    fn named_rails(hints: &Hints) -> Result<Vec<Rail>> {
        let names = rail_names(&hints.settings)?;
        let ports = if names.is_empty() { Vec::new() } else { Self::ports(hints)? };
        let rail = |name: &String| {
            let is_it =
                |port: &&Device| port.is_named(name) || port.interface().name.eq_ignore_ascii_case(name);
            ports.iter().find(is_it).map(Device::rail).ok_or_else(|| {
                let active = Vec::from_iter(ports.iter().map(|port| format!("{}:{}", port.name, port.port)));
                let message = format!(
                    "the setting rails names {name:?}, but the active RDMA ports are {}",
                    active.join(", ")
                );
                Error::new(ErrorKind::Unsupported, message)
            })
        };
        names.iter().map(rail).collect()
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
        let named = Self::named_rails(hints)?;
        let offer = |device: Device| {
            let (name, interface) = (device.name().to_owned(), device.interface().clone());
            let (place, profile) = ((NAME, &*name, interface.address.into()), device.profile());
            let rails = if named.is_empty() { vec![device.rail()] } else { named.clone() };
            let mut info =
                ferrofab_engine::offer_with_rails(place, profile, &hints.settings, rails, move || {
                    device.open()
                })?;
            info.fabric = interface.network;
            Ok(info)
        };
        Self::devices(hints)?.into_iter().map(offer).collect()
    }
}
