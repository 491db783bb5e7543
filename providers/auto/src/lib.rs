//! ferrofab's provider for whole jobs: one endpoint that reaches the peers on its host by shared memory, and
//! the rest by verbs or else tcp, under one matcher.

mod routes;
mod transport;

use ferrofab_core::settings::Setting;
use ferrofab_core::{Capabilities, ErrorKind, Hints, Info, Provider, Result};
use ferrofab_engine::{Profile, Transport};
use ferrofab_os::interfaces::Interface;
use ferrofab_shm::{Shm, ShmTransport};
use ferrofab_tcp::Tcp;
use transport::AutoTransport;

const NAME: &str = "auto";

/// The auto provider.
#[derive(Clone, Copy, Debug, Default)]
pub struct Auto;

/// An offer of shared memory beside one device of a network.
fn offer<N: Transport>(
    hints: &Hints,
    (device, interface): (String, Interface),
    mut profile: Profile,
    open_network: impl Fn() -> Result<N> + Send + Sync + 'static,
) -> Result<Info> {
    let (shm, network_eager_limit) = (Shm::profile(), profile.eager_limit);
    profile.thresholds.extend(shm.thresholds.into_iter().chain([network_eager_limit]));
    profile.eager_limit = shm.eager_limit;
    // A device's atomics are not atomic with those that the engine does for local peers.
    profile.device_atomics = false;
    let (address, home) = (interface.listen_address().into(), interface.clone());
    let open = move || {
        AutoTransport::new(ShmTransport::new(NAME, home.clone())?, open_network()?, network_eager_limit)
    };
    let mut info = ferrofab_engine::offer(NAME, &device, address, profile, &hints.settings, open)?;
    info.fabric = interface.network;
    // Remote peers do reach one-sided windows without their owner, but local ones need it to progress.
    info.capabilities -= Capabilities::ONE_SIDED;
    Ok(info)
}

#[cfg(feature = "verbs")]
fn over_verbs(hints: &Hints) -> Result<Vec<Info>> {
    let one = |device: ferrofab_verbs::Device| {
        offer(hints, (device.name().to_owned(), device.interface().clone()), device.profile(), move || {
            device.open()
        })
    };
    ferrofab_verbs::Verbs::devices(hints)?.into_iter().map(one).collect()
}

fn over_tcp(hints: &Hints) -> Result<Vec<Info>> {
    let one = |device: ferrofab_tcp::Device| {
        let interface = device.interface().clone();
        offer(hints, (interface.name.clone(), interface), device.profile(), move || device.open())
    };
    Tcp::devices(hints)?.into_iter().map(one).collect()
}

impl Provider for Auto {
    fn name(&self) -> &str {
        NAME
    }

    fn settings(&self) -> Vec<&'static Setting> {
        let mut settings = Tcp.settings();
        #[cfg(feature = "verbs")]
        settings.extend(ferrofab_verbs::Verbs.settings());
        settings.sort_by_key(|setting| setting.name);
        settings.dedup_by_key(|setting| setting.name);
        settings
    }

    fn discover(&self, hints: &Hints) -> Result<Vec<Info>> {
        let networks = [
            #[cfg(feature = "verbs")]
            over_verbs(hints),
            over_tcp(hints),
        ];
        let (mut offers, mut refusal) = (Vec::new(), None);
        for network in networks {
            match network {
                Ok(found) => offers.extend(found),
                Err(error) if error.kind() == ErrorKind::InvalidArgument => return Err(error),
                Err(error) => refusal = Some(error),
            }
        }
        refusal.filter(|_| offers.is_empty()).map_or(Ok(offers), Err)
    }
}
