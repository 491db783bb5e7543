//! The fabric: what discovery offers, and what opening it gives.

use std::sync::Arc;
use std::sync::atomic::AtomicU32;

use ferrofab_core::settings::Settings;
use ferrofab_core::{
    Address, Capabilities, Domain, DomainConfig, EndpointType, EventQueue, Fabric, Info, PassiveEndpoint,
    Result, TrustedFabric,
};

use super::domain::DomainHandle;
use super::events::{EventHandle, ListenerHandle};
use super::network::Network;
use super::shared::Shared;
use crate::bond::{Bonding, Medium, Plan, Rail};
use crate::limits::{MAX_ATOMIC, MAX_INJECT, MAX_MESSAGE, MAX_PARTS};
use crate::settings::Config;
use crate::{Profile, Transport};

/// An offer of the whole API over the transports that `open` makes, one for each domain and listener.
///
/// Endpoints listen at `address` unless they name another. It fails if one of the engine's
/// [`settings`](crate::settings) is bad.
pub fn offer<T: Transport>(
    provider: &str,
    device: &str,
    address: Address,
    profile: Profile,
    settings: &Settings,
    open: impl Fn() -> Result<T> + Send + Sync + 'static,
) -> Result<Info> {
    let open = Arc::new(open);
    let for_rail = Arc::clone(&open);
    let is_remote = profile.capabilities.contains(Capabilities::REMOTE_COMM);
    let rail = is_remote.then(|| Rail::new(device, Medium::Own, &address, move || for_rail()));
    offer_with_rails((provider, device, address), profile, settings, Vec::from_iter(rail), move || open())
}

/// For ferrofab's own providers: as [`offer`], with the rails by which links resume and spread if the settings say so.
pub fn offer_with_rails<T: Transport>(
    place: (&str, &str, Address),
    profile: Profile,
    settings: &Settings,
    rails: Vec<Rail>,
    open: impl Fn() -> Result<T> + Send + Sync + 'static,
) -> Result<Info> {
    let config = Config::read(settings, profile)?;
    match Plan::is_wanted(&config, &rails) {
        true => Ok(describe_bonded(place, Plan::new(&config, rails, open), config)),
        false => Ok(describe(place, config, open)),
    }
}

/// It has no type parameter, so every provider shares this copy of the engine.
fn describe_bonded(place: (&str, &str, Address), plan: Arc<Plan>, mut config: Config) -> Info {
    // A bond carries only frames, so windows must not leave anything to the device.
    config.profile.capabilities -= Capabilities::ONE_SIDED;
    config.profile.device_atomics = false;
    config.profile.bad_access_breaks_link = false;
    describe(place, config, move || Bonding::open(&plan))
}

fn describe<T: Transport>(
    (provider, device, address): (&str, &str, Address),
    config: Config,
    open: impl Fn() -> Result<T> + Send + Sync + 'static,
) -> Info {
    let open_transport = Arc::new(open);
    let for_fabric = config.clone();
    let mut info = Info::new(provider, device, address, move |info| {
        let network = Network {
            info: info.clone(),
            config: for_fabric.clone(),
            open_transport: open_transport.clone(),
            last_endpoint: AtomicU32::new(0),
        };
        Ok(Arc::new(FabricHandle(Arc::new(network))))
    });
    let transports = Capabilities::LOCAL_COMM
        | Capabilities::REMOTE_COMM
        | Capabilities::ONE_SIDED
        | Capabilities::LOCAL_ONE_SIDED;
    info.capabilities = (Capabilities::all() - transports) | (config.profile.capabilities & transports);
    info.endpoint_types = vec![EndpointType::Rdm, EndpointType::Msg];
    info.endpoint_types.extend((config.profile.max_packet > 0).then_some(EndpointType::Dgram));
    if info.address.socket().is_none() {
        info.capabilities -= Capabilities::SCALABLE;
    }
    let limits = &mut info.attributes;
    limits.max_datagram = config.profile.max_packet.saturating_sub(crate::datagram::HEADER);
    limits.max_message = MAX_MESSAGE;
    limits.max_inject = MAX_INJECT;
    limits.max_atomic = MAX_ATOMIC;
    limits.max_parts = MAX_PARTS;
    limits.max_private_data = config.profile.max_private_data;
    limits.max_eager = config.eager_limit.unwrap_or(config.profile.eager_limit);
    limits.transmit_depth = config.transmit_depth;
    limits.receive_depth = config.receive_depth;
    limits.bad_access_breaks_link = config.profile.bad_access_breaks_link;
    limits.device_windows = config.profile.capabilities.contains(Capabilities::ONE_SIDED);
    limits.thresholds = config.profile.thresholds;
    limits.thresholds.extend([config.reserve.bytes].into_iter().chain(config.chunk_size));
    limits.thresholds.sort_unstable();
    limits.thresholds.dedup();
    info
}

struct FabricHandle<T>(Arc<Network<T>>);

// SAFETY: the engine holds every post's memory until it completes the post. Safe code in a transport sees only slices.
unsafe impl<T: Transport> TrustedFabric for FabricHandle<T> {}

impl<T: Transport> Fabric for FabricHandle<T> {
    fn trusted(&self) -> Option<&dyn TrustedFabric> {
        Some(self)
    }

    fn info(&self) -> &Info {
        &self.0.info
    }

    fn domain_with(&self, config: &DomainConfig) -> Result<Arc<dyn Domain>> {
        let shared = Shared::open(&self.0)?;
        if config.auto_progress {
            shared.start_progress_thread()?;
        }
        Ok(Arc::new(DomainHandle(shared)))
    }

    fn event_queue(&self) -> Result<Arc<dyn EventQueue>> {
        Ok(Arc::new(EventHandle::new(self.0.config.spin_time)?))
    }

    fn listen(
        &self,
        address: Option<&Address>,
        events: &Arc<dyn EventQueue>,
    ) -> Result<Arc<dyn PassiveEndpoint>> {
        Ok(Arc::new(ListenerHandle::open(&self.0, address.unwrap_or(&self.0.info.address), events)?))
    }
}
