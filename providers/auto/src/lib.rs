//! ferrofab's provider for whole jobs: one endpoint that reaches the peers on its host by shared memory, and
//! the rest by verbs or else tcp, under one matcher.

mod reasons;
mod routes;
mod transport;

use ferrofab_core::settings::Setting;
use ferrofab_core::{Capabilities, Error, ErrorKind, Hints, Info, Provider, Result};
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
    let options = ferrofab_shm::Options::read(&hints.settings)?;
    let (shm, network_eager_limit) = (Shm::profile(options), profile.eager_limit);
    profile.capabilities |= shm.capabilities;
    profile.thresholds.extend(shm.thresholds.into_iter().chain([network_eager_limit]));
    profile.eager_limit = shm.eager_limit;
    // A device's atomics are not atomic with those that the engine does for local peers.
    profile.device_atomics = false;
    let (address, home) = (interface.listen_address().into(), interface.clone());
    let open = move || {
        AutoTransport::new(
            ShmTransport::new(NAME, home.clone(), options)?,
            open_network()?,
            network_eager_limit,
        )
    };
    let mut info = ferrofab_engine::offer(NAME, &device, address, profile, &hints.settings, open)?;
    info.fabric = interface.network;
    // Remote peers do reach one-sided windows without their owner, but local ones need it for raw memory.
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

#[cfg(not(feature = "verbs"))]
fn over_verbs(_: &Hints) -> Result<Vec<Info>> {
    Err(Error::new(ErrorKind::Unsupported, "this build lacks the cargo feature `verbs`"))
}

fn over_tcp(hints: &Hints, verbs_refusal: Option<&Error>) -> Result<Vec<Info>> {
    let one = |device: ferrofab_tcp::Device| {
        let interface = device.interface().clone();
        let reason = verbs_refusal.filter(|_| !interface.address.ip().is_loopback()).map(reasons::for_tcp);
        offer(hints, (interface.name.clone(), interface), device.profile(), move || {
            reason.as_deref().into_iter().for_each(reasons::warn_of_tcp);
            device.open()
        })
    };
    Tcp::devices(hints)?.into_iter().map(one).collect()
}

impl Provider for Auto {
    fn name(&self) -> &str {
        NAME
    }

    fn settings(&self) -> Vec<&'static Setting> {
        let mut settings = [Tcp.settings(), Shm.settings()].concat();
        #[cfg(feature = "verbs")]
        settings.extend(ferrofab_verbs::Verbs.settings());
        settings.sort_by_key(|setting| setting.name);
        settings.dedup_by_key(|setting| setting.name);
        settings
    }

    fn discover(&self, hints: &Hints) -> Result<Vec<Info>> {
        let verbs = over_verbs(hints);
        let tcp = over_tcp(hints, verbs.as_ref().err());
        let (mut offers, mut refusal) = (Vec::new(), None);
        for network in [verbs, tcp] {
            match network {
                Ok(found) => offers.extend(found),
                Err(error) if error.kind() == ErrorKind::InvalidArgument => return Err(error),
                Err(error) => refusal = Some(error),
            }
        }
        refusal.filter(|_| offers.is_empty()).map_or(Ok(offers), Err)
    }

    fn notes(&self, hints: &Hints) -> Vec<String> {
        over_verbs(hints)
            .as_ref()
            .err()
            .map(reasons::for_tcp)
            .into_iter()
            .chain(reasons::for_no_shm())
            .collect()
    }
}
